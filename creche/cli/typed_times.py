"""Read a time of day or a date as people type it."""

from __future__ import annotations

import re
import zoneinfo
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo

from creche.model.cron_times import zone_named
from creche.model.errors import InvalidInput

_TYPED = re.compile(
    r"""
    (?: (?P<day> \d{4}-\d\d-\d\d | today | tomorrow ) (?: t | \s+at\s+ | \s+ ) )?
    (?P<hour> \d\d? ) (?: : (?P<minute> \d\d ) (?: : (?P<second> \d\d (?: [.,]\d+ )? ) )? )?
    \s* (?: (?P<half> [ap]m ) \b )? \s* (?P<zone> [a-z+-] .* )?
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_OFFSET = re.compile(r"(?:utc|gmt)? ?([+-])([01]?\d)(?::?([0-5]\d))?", re.IGNORECASE)
_EXAMPLES = "'2030-01-31 09:00 Europe/Oslo', 2030-01-31T08:00Z or 'tomorrow 9am local'"


def moment(typed: str, option: str, now: int) -> datetime:
    """An aware datetime. A time with no date is the next such after ``now``."""
    found = _TYPED.fullmatch(typed.strip())
    if not found or not (found["minute"] or found["half"]):
        raise InvalidInput(f"{option} takes a time and a zone, such as {_EXAMPLES}; got {typed!r}")
    if not found["zone"]:
        raise InvalidInput(
            f"{option} {typed!r} has no time zone; add UTC, an offset such as +01:00, a name such "
            "as Europe/Oslo, or local"
        )
    zone, word = _zone(found["zone"], option), (found["day"] or "").lower()
    present = datetime.fromtimestamp(now / 1000, zone)
    try:
        clock = _clock(found)
        if word[:1].isdigit():
            day = date.fromisoformat(word)
        else:
            next_day = word == "tomorrow" or (not word and clock <= present.time())
            day = present.date() + timedelta(days=next_day)
        wall = datetime.combine(day, clock, zone)
        first, second = (wall.replace(fold=fold).timestamp() for fold in (0, 1))
        if first == second:
            return wall if zone else wall.astimezone()
    except (ValueError, OverflowError) as error:
        raise InvalidInput(f"{option} {typed!r} is no real time: {error}") from None
    how = "comes twice" if first < second else "is skipped"
    raise InvalidInput(f"{option} {typed!r} {how} as the clocks change; give it with an offset")


def _clock(found: re.Match[str]) -> time:
    hour = int(found["hour"])
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("with am or pm, the hour must be from 1 to 12")
        hour = hour % 12 + 12 * (found["half"].lower() == "pm")
    return time.fromisoformat(f"{hour:02}:{found['minute'] or '00'}:{found['second'] or '00'}")


def _zone(typed: str, option: str) -> tzinfo | None:
    """``None`` is this machine's zone."""
    if typed.lower() == "local":
        return None
    if typed.lower() in ("z", "utc", "gmt"):
        return UTC
    if offset := _OFFSET.fullmatch(typed):
        ahead = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(ahead if offset[1] == "+" else -ahead)
    # An abbreviation is refused: EST is a zone too, but not the one of New York in the summer.
    if "/" in typed:
        try:
            return zoneinfo.ZoneInfo(zone_named(typed))
        except InvalidInput:
            pass
    raise InvalidInput(
        f"{option} has the unknown time zone {typed!r}; use UTC, an offset such as +01:00, a name "
        "such as Europe/Oslo, or local"
    )
