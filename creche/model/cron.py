"""When a cron job is due, and which of its times become runs."""

from __future__ import annotations

import datetime
import functools
import itertools
import math
import re
import zoneinfo
from collections.abc import Iterator, Mapping
from typing import Protocol, final

import attrs
import cronsim

from creche.model import validation
from creche.model.enums import Missed, NotifyPolicy, Runtime, Scope
from creche.model.errors import InvalidInput
from creche.model.task import Origin, Owner, TaskRow, draft

_SHORTHANDS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_RANGES = {
    "second": "0-59",
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31, in a month that has the day",
    "month": "1-12 or JAN-DEC",
    "day-of-week": "0-7 or SUN-SAT",
}
_LONG_NAME = re.compile(
    "january|february|march|april|june|july|august|september|october|november|december"
    "|sunday|monday|tuesday|wednesday|thursday|friday|saturday"
)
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


class Timetable:
    """The times of one expression in one zone, as epoch milliseconds."""

    def __init__(self, expr: str, tz: str) -> None:
        self._zone = zoneinfo.ZoneInfo(tz)
        fields = _fields(expr)
        try:
            parsed = cronsim.CronSim(" ".join(fields), datetime.datetime(2000, 1, 1))
        except cronsim.CronSimError as error:
            field = str(error).removeprefix("Bad ")
            raise InvalidInput(
                f"the cron expression {expr!r} has a bad {field} field; it takes {_RANGES[field]}, "
                "and a range must run from low to high"
            ) from None
        # cronsim keeps a fixed time of day right across DST only if it has five fields.
        self._minutes = " ".join(fields[-5:])
        self._seconds = sorted(parsed.seconds)

    def after(self, moment: int) -> Iterator[int]:
        start = datetime.datetime.fromtimestamp(moment // 60_000 * 60 - 1, self._zone)
        for minute in cronsim.CronSim(self._minutes, start):
            for second in self._seconds:
                # In the hour that repeats, cronsim can offer the first of the two again.
                if (time := (int(minute.timestamp()) + second) * 1000) > moment:
                    moment = time
                    yield time

    def first_after(self, moment: int) -> int | None:
        return next(self.after(moment), None)

    def latest(self, earliest: int, now: int) -> int:
        """The last time up to ``now``, given an ``earliest`` one, without visiting all between."""
        reach = 1000
        while now - reach > earliest:
            if times := list(itertools.takewhile(now.__ge__, self.after(now - reach))):
                return times[-1]
            reach *= 2
        return max(itertools.takewhile(now.__ge__, self.after(earliest)), default=earliest)


def step(job: CronJob, now: int) -> tuple[int | None, int | None]:
    """For a job that is due: the time to run for, if any, and its new ``next_at``."""
    assert job.next_at is not None
    times = Timetable(job.expr, job.tz)
    due = job.next_at if job.missed is Missed.ALL else times.latest(job.next_at, now)
    skipped = job.missed is Missed.SKIP and now - due > _LATE
    return None if skipped else due, times.first_after(due)


def zone_named(tz: object) -> str:
    """The IANA name for ``tz``, in whatever letter case it was typed. This reads files."""
    if isinstance(tz, zoneinfo.ZoneInfo) or tz is datetime.UTC:
        tz = str(tz)
    typed = validation.name(tz, "tz").replace(" ", "_")
    if typed.lower() not in _zones():
        _zones.cache_clear()  # the system may have had new zones since
    if typed.lower() not in _zones():
        raise InvalidInput(f"tz must be an IANA time zone, such as 'Europe/Paris'; got {tz!r}")
    return _zones()[typed.lower()]


@functools.cache
def _zones() -> Mapping[str, str]:
    # "localtime" is a link to the machine's own zone, which two hosts need not agree on.
    return {name.lower(): name for name in zoneinfo.available_timezones() - {"localtime"}}


def _fields(expr: str) -> list[str]:
    if expr.startswith("@") and expr.lower() not in _SHORTHANDS:
        raise InvalidInput(f"unknown cron shorthand {expr!r}; use one of: {', '.join(_SHORTHANDS)}")
    lower = expr.lower()
    fields = _LONG_NAME.sub(lambda name: name[0][:3], _SHORTHANDS.get(lower, lower)).split()
    if len(fields) not in (5, 6):
        raise InvalidInput(
            f"the cron expression {expr!r} has {len(fields)} fields; it needs five (minute, hour, "
            "day-of-month, month, day-of-week), or six with seconds first"
        )
    # Sunday is both 0 and 7, and cronsim reads "sat-sun" as 6-0.
    fields[-1] = re.sub(r"(?<!sun)(?<!0)-(sun|0)\b", "-7", fields[-1])
    # Quartz, where six fields come from, writes "?" for a day that does not matter.
    return ["*" if field == "?" else field for field in fields]
