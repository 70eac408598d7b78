"""Fires the cron jobs whose definitions this host has."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from creche.actors.environment import Environment
from creche.model.cron import CronJob, Defaults, run_of
from creche.model.ids import Ids
from creche.model.task import TaskRow
from creche.storage import cron
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction
from creche.storage.lane_queue import Intake
from creche.storage.lanes import Lanes

logger = logging.getLogger("creche")


class Scheduler:
    """The query and the operation for `commit_when_due`. They run on the storage threads."""

    def __init__(
        self, definitions: Mapping[str, Defaults], lanes: Lanes, environment: Environment
    ) -> None:
        self._definitions = definitions
        self._lanes = lanes
        self._able = cron.Runnable(list(definitions), [*lanes.slots, *lanes.remote], lanes.serves)
        self._ids = Ids(environment.random)
        self._now = environment.now
        self._warned: set[str] = set()

    def next_due(self, db: Source) -> int | None:
        return cron.next_due(db, self._able, self._now()) if self._firing else None

    def fire(self, tx: Transaction) -> None:
        if self._firing:
            cron.fire(tx, self._able, self._draft)

    @property
    def _firing(self) -> bool:
        # A host that is closing fires nothing more. The next host does.
        return self._lanes.intake is Intake.ALL

    def _draft(self, job: CronJob, due: int, now: int) -> TaskRow:
        if job.warning is not None and job.warning not in self._warned:
            self._warned.add(job.warning)
            logger.warning("the cron job %r still fires, but %s", job.job_id, job.warning)
        defaults, run_id = self._definitions[job.definition], f"cron:{job.job_id}:{due}"
        return run_of(job, defaults, task_id=self._ids.new(now), run_id=run_id, now=now)
