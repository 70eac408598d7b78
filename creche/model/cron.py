"""A cron job, and which of its times become runs."""

from __future__ import annotations

import math
from typing import Protocol, final

import attrs

from creche.model import cron_expression
from creche.model.cron_times import Timetable, zone_named
from creche.model.enums import Missed, NotifyPolicy, Runtime, Scope
from creche.model.errors import InvalidInput
from creche.model.task import Origin, Owner, TaskRow, draft

# A run counts as missed once it is this many milliseconds late. A brief stall is less.
_LATE = 60_000


@final
@attrs.frozen(kw_only=True)
class CronJob:
    """A call that is spawned on a schedule."""

    job_id: str
    owner_key: str
    scope_kind: Scope
    expr: str
    tz: str
    definition: str
    requester_origin: Origin | None
    notify: NotifyPolicy
    label: str | None
    #: Overrides the definition's timeout. Infinity means none.
    timeout: float | None
    lane: str | None
    priority: int
    missed: Missed
    overlap: bool
    #: When it is next due, which may be in the past. ``None`` if it is paused or never due again.
    next_at: int | None
    #: The time that its latest run was due, and that run's task.
    last_at: int | None = None
    last_task_id: str | None = None
    paused: bool = False
    #: Why `schedule` would refuse its expression today. The job fires as it always has.
    warning: str | None = None

    @property
    def owner(self) -> Owner:
        return Owner(self.scope_kind, self.owner_key)


class Defaults(Protocol):
    """What a run takes from its definition when it starts, and not when its job is scheduled."""

    @property
    def resume(self) -> bool: ...
    @property
    def timeout(self) -> float | None: ...
    @property
    def lane(self) -> str: ...


def run_of(job: CronJob, defaults: Defaults, *, task_id: str, run_id: str, now: int) -> TaskRow:
    """A new run of a job. Its ``run_id`` ends with the time that it was due."""
    timeout = defaults.timeout if job.timeout is None else job.timeout
    return draft(
        task_id=task_id,
        owner=job.owner,
        runtime=Runtime.CRON,
        notify=job.notify,
        now=now,
        source_id=job.job_id,
        run_id=run_id,
        label=job.label or job.job_id,
        task=job.definition,
        definition=job.definition,
        resume=defaults.resume,
        timeout=None if timeout == math.inf else timeout,
        lane=job.lane or defaults.lane,
        priority=job.priority,
        exclusive=None if job.overlap else f"cron:{job.job_id}",
        requester_origin=job.requester_origin,
    )


def next_from(job: CronJob, now: int) -> int | None:
    """When a job is due if it starts afresh. A clock that was set back repeats no time."""
    if job.paused:
        return None
    return Timetable(job.expr, job.tz).first_after(max(now, job.last_at or 0))


def plan(expr: str, tz: object, now: int) -> tuple[str, int]:
    """Check a new schedule, and give its zone's name and its first time. This may read files."""
    zone = zone_named(tz)
    if problem := cron_expression.parse(expr).problem:
        raise InvalidInput(problem)
    if (first := Timetable(expr, zone).first_after(now)) is None:
        raise InvalidInput(f"the cron expression {expr!r} never comes due; check its days")
    return zone, first


def step(job: CronJob, now: int) -> tuple[int | None, int | None]:
    """For a job that is due: the time to run for, if any, and its new ``next_at``."""
    assert job.next_at is not None
    times = Timetable(job.expr, job.tz)
    due = job.next_at if job.missed is Missed.ALL else times.latest(job.next_at, now)
    skipped = job.missed is Missed.SKIP and now - due > _LATE
    return None if skipped else due, times.first_after(due)
