"""Recovers what dead hosts left, and removes what has been kept for long enough."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Awaitable

import trio

from creche.actors.environment import Environment
from creche.actors.processes.stop import stop_trees
from creche.actors.registry import SLICE, Registry
from creche.actors.remote import RemoteFollower
from creche.actors.reported import ReportedMonitor
from creche.actors.session_cleanup import SessionCleanup
from creche.actors.timers.wall_clock import Clock
from creche.model.errors import StorageError
from creche.model.reports.maintenance import Maintenance
from creche.model.settings import Settings, backoff
from creche.storage import artifacts, host_locks, hosts, maintenance, process_trees, purge
from creche.storage.db.ledger import Source
from creche.storage.hosts import Incarnation
from creche.storage.tasks import recovery

logger = logging.getLogger("creche")

#: The most rows that one transaction of housekeeping deals with.
_PER_COMMIT = 25
#: The most ids that it keeps in memory.
_BACKLOG = 10_000


class Sweeper:
    def __init__(
        self,
        registry: Registry,
        *,
        reported_monitor: ReportedMonitor | None,
        remote_follower: RemoteFollower,
        session_cleanup: SessionCleanup,
        environment: Environment,
        clock: Clock,
        settings: Settings,
    ) -> None:
        self.sweeps = 0
        self._registry = registry
        self._reported_monitor = reported_monitor
        self._remote_follower = remote_follower
        self._session_cleanup = session_cleanup
        self._environment = environment
        self._clock = clock
        self._settings = settings
        self._sweeping = trio.Lock()

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        interval, failures = self._settings.sweep_interval, 0
        while True:
            began = trio.current_time()
            try:
                await self._registry.commit(hosts.heartbeat)
                await self.recover()  # ahead of any backlog of pruning
                await self.sweep(apply=True)
                self._registry.checkpoint_soon()
            except StorageError as error:
                failures += 1
                logger.warning("a sweep failed, and will be tried again: %s", error)
                await trio.sleep(backoff(failures, min(1.0, interval), interval))
            else:
                failures = 0
                await trio.sleep_until(began + interval)

    async def sweep(self, *, apply: bool) -> Maintenance:
        """One pass. Without ``apply`` it only counts, and calls no hook but ``Backing.check``."""
        async with self._sweeping:
            self._clock.check()
            now, settings = self._clock.cautious_now(), self._settings
            if apply:
                # Pruning comes first, so that it sees the ledger as a preview does.
                chores = maintenance.chores(now, settings)
                report = Maintenance(**{name: await self._do(c) for name, c in chores.items()})
                report.reconciled = await self.recover()
                try:
                    await self.erase()
                except StorageError as error:
                    logger.warning("the next sweep will try again to erase files: %s", error)
            else:
                report = await self._registry.read(
                    lambda db: maintenance.preview(db, now, settings, self._registry.ledger)
                )
            if self._reported_monitor is not None:
                await self._reported_monitor.sweep(report, apply=apply)
            if apply:
                await self._remote_follower.sweep()
                report.sessions_closed = await self._session_cleanup.repair()
            self.sweeps += apply
            return report

    async def erase(self) -> None:
        """Do what commits have left to be done to files: delete directories, and rewrite."""
        registry, failures, names = self._registry, dict[str, str](), [""]
        while names := await registry.read(
            functools.partial(artifacts.discarded, after=names[-1], limit=_BACKLOG)
        ):
            delete = functools.partial(artifacts.delete, registry.ledger, names)
            failures |= await self._environment.run(delete)
            if gone := [name for name in names if name not in failures]:
                await registry.commit(functools.partial(artifacts.forget, names=gone))
        if (due := await registry.read(purge.rewrite_due)) is not None:
            await registry.rewrite()
            await registry.commit(lambda tx: purge.rewritten(tx, due))
        if failures:
            raise StorageError(next(iter(failures.values())))

    async def recover(self) -> int:
        """Clear up after every dead host. Gives the number of tasks that they held."""
        ledger = self._registry.ledger

        def find_dead(db: Source) -> list[Incarnation]:
            host_locks.discard_orphans(ledger, {host.host_id for host in hosts.registered(db)})
            return maintenance.dead_hosts(db, ledger)

        return sum(
            [await self._recover_host(dead) for dead in await self._registry.read(find_dead)]
        )

    async def _recover_host(self, dead: Incarnation) -> int:
        registry = self._registry
        # A dead host writes no more, so what is read here is all that it left.
        orphans, leftovers = await registry.read(
            lambda db: (
                recovery.orphans(db, dead.host_id),
                process_trees.leftovers(db, dead.host_id),
            )
        )
        kill_at = trio.current_time() + self._settings.kill_grace
        unconfirmed = set()
        if not await stop_trees([tree for _, tree in leftovers], kill_at=kill_at):
            unconfirmed = {
                task_id
                for task_id, tree in leftovers
                if not await stop_trees([tree], kill_at=kill_at)
            }
        adopted = 0
        for start in range(0, len(orphans), SLICE):
            some = orphans[start : start + SLICE]
            adopted += await registry.commit(
                functools.partial(recovery.adopt, dead=dead, task_ids=some, unconfirmed=unconfirmed)
            )
        if await registry.commit(lambda tx: hosts.unregister(tx, dead.host_id)):
            await self._environment.run(lambda: host_locks.discard(registry.ledger, dead.host_id))
        return adopted

    async def _do(self, chore: maintenance.Chore) -> int:
        """Deal with all that is due, a few rows to a commit. Gives how many there were."""
        registry, (due, do) = self._registry, chore

        def commit(some: list[str]) -> Awaitable[int]:
            return registry.commit(lambda tx: do(tx, some))

        total = 0
        while True:
            # Finding what is due takes no write lock, so ``do`` must look at each row again.
            ids = await registry.read(lambda db: list(itertools.islice(due(db), _BACKLOG)))
            done = sum(
                [await commit(ids[i : i + _PER_COMMIT]) for i in range(0, len(ids), _PER_COMMIT)]
            )
            total += done
            if len(ids) < _BACKLOG or not done:
                return total
