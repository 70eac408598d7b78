"""The times of a cron expression in a time zone.

cronsim walks a plain calendar, with no zone. Each reading of the clock that it gives is then placed
in the zone, where it may come once, twice or never. So no shift is special, whatever its size.
"""

from __future__ import annotations

import datetime
import difflib
import functools
import heapq
import zoneinfo
from collections.abc import Iterator, Mapping

import cronsim

from creche.model import cron_expression, validation
from creche.model.errors import InvalidInput

_MINUTE = datetime.timedelta(minutes=1)


class Timetable:
    """The times of one expression in one zone, as epoch milliseconds."""

    def __init__(self, expr: str, tz: str) -> None:
        self._zone = zoneinfo.ZoneInfo(tz)
        self._expression = cron_expression.parse(expr)

    def first_after(self, moment: int) -> int | None:
        for minute in self._minutes_from(moment // 60_000 * 60):
            for second in self._expression.seconds:
                if (time := (minute + second) * 1000) > moment:
                    return time
        return None

    def latest(self, earliest: int, now: int) -> int:
        """The last time up to ``now``, given an ``earliest`` one, without visiting all between."""
        probe = earliest  # mostly no time was missed, and this one look shows it
        while earliest < now:
            time = self.first_after(probe)
            if time is not None and time <= now:
                earliest = time
            else:
                now = probe
            probe = (earliest + now) // 2
        return earliest

    def _minutes_from(self, start: int) -> Iterator[int]:
        """The minutes that match, in order, as epoch seconds. The first may be before ``start``."""
        # Begin a second early, before any gap that ends at the start, and further back by as much
        # as the clocks are about to go back.
        reading = datetime.datetime.fromtimestamp(start - 1, self._zone)
        first, second = self._folds(reading)
        begin = reading.replace(tzinfo=None) - datetime.timedelta(seconds=second - first)
        repeats: list[int] = []
        for reading in cronsim.CronSim(self._expression.minutes, begin):
            first, second = self._folds(reading)
            if self._expression.fixed:
                while first > second:
                    reading += _MINUTE
                    first, second = self._folds(reading)
            elif first > second:
                continue
            elif first < second:
                heapq.heappush(repeats, second)
            while repeats and repeats[0] < first:
                yield heapq.heappop(repeats)
            yield first
        yield from sorted(repeats)

    def _folds(self, reading: datetime.datetime) -> tuple[int, int]:
        """When a reading first comes, and when it last does. In a gap, the first is the greater."""
        first, second = (reading.replace(tzinfo=self._zone, fold=fold) for fold in (0, 1))
        return int(first.timestamp()), int(second.timestamp())


def zone_named(tz: object) -> str:
    """The IANA name for ``tz``, in whatever letter case it was typed. This may read files."""
    if isinstance(tz, zoneinfo.ZoneInfo) or tz is datetime.UTC:
        tz = str(tz)
    typed = validation.name(tz, "tz").replace(" ", "_").lower()
    if typed == "utc":
        return "UTC"  # listing the zones opens hundreds of files
    if typed not in _zones():
        _zones.cache_clear()  # the system may have had new zones since
    if typed in _zones():
        return _zones()[typed]
    near = [key for key in _zones() if key.endswith(f"/{typed}")]
    near += difflib.get_close_matches(typed, _zones(), n=1, cutoff=0.9) if "/" in typed else []
    example = _zones()[min(near)] if near else "Europe/Paris"
    raise InvalidInput(f"tz must be an IANA time zone, such as {example!r}; got {tz!r}")


@functools.cache
def _zones() -> Mapping[str, str]:
    # "localtime" is a link to the machine's own zone, which two hosts need not agree on.
    return {name.lower(): name for name in zoneinfo.available_timezones() - {"localtime"}}
