"""What a host and a client can both tell of the ledger as a whole."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

from creche.actors.asyncio_bridge.either_loop import methods_on_either_loop
from creche.model import validation
from creche.model.admission import RateReport
from creche.model.cron import CronJob
from creche.model.errors import InvalidInput
from creche.model.reports.capacity import HostReport, LaneReport
from creche.model.reports.status import Summary
from creche.model.reports.throughput import MOST_PERIODS, Throughput
from creche.storage import capacity, cron, rates, reports, throughput
from creche.supervisors.task_view import View

Deps_co = TypeVar("Deps_co", covariant=True)


@methods_on_either_loop
class LedgerView(View[Deps_co]):
    """A view of every session."""

    @property
    def state_dir(self) -> Path:
        """The directory of the ledger, as an absolute path."""
        return self._registry.ledger.directory

    async def summary(self) -> Summary:
        """The counts of `status` alone, which cost the same however long the queues are."""
        return await self._registry.read(reports.summary)

    async def jobs(self, *, start: int = 0, limit: int | None = None) -> list[CronJob]:
        """Every owner's cron jobs, the soonest due first, passing over the first ``start``."""
        first = validation.integer(start, "start", least=0)
        most = -1 if limit is None else validation.integer(limit, "limit", least=1)
        return await self._registry.read(lambda db: cron.listing(db, None, first, most))

    async def hosts(self) -> list[HostReport]:
        """The open hosts, and the dead ones that no sweep has cleared up after, oldest first."""
        return await self._registry.read(lambda db: capacity.of_hosts(db, self._registry.ledger))

    async def lanes(self) -> list[LaneReport]:
        """Each lane that a live host serves or in which a task waits for a slot, by name."""
        return await self._registry.read(lambda db: capacity.of_lanes(db, self._registry.ledger))

    async def rates(self) -> list[RateReport]:
        """Each rate that a host has had, by name."""
        now = self._clock.now()
        return await self._registry.read(lambda db: rates.reports(db, now))

    async def throughput(self, *, period: float = 60, periods: int = 60) -> list[Throughput]:
        """How many tasks ended in each of the last ``periods`` of ``period`` seconds.

        They are given oldest first, and the last is still under way.
        """
        length = validation.millis(validation.duration(period, "period"))
        count = validation.integer(periods, "periods", least=1, most=MOST_PERIODS)
        if not 0 < length * count < 2**53:
            raise InvalidInput(f"period must be from a millisecond to a century; got {period!r}")
        now = self._clock.now()
        return await self._registry.read(lambda db: throughput.until(db, now, length, count))
