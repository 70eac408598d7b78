"""Check the options with which a spawn asks for a later start."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from creche.model import validation
from creche.model.errors import InvalidInput

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def moment(value: object, subject: str) -> int:
    """An aware datetime as epoch milliseconds, rounded up so that nothing starts early."""
    if not isinstance(value, datetime):
        raise InvalidInput(
            f"{subject} must be a datetime with a time zone, not {type(value).__name__}; "
            "for a time from now, use delay="
        )
    if value.utcoffset() is None:
        raise InvalidInput(
            f"{subject} has no time zone, so {value} could mean any of several times; give it "
            "tzinfo=datetime.UTC, or call .astimezone() if it is in this machine's zone"
        )
    return -((_EPOCH - value) // _MILLISECOND)


def pause(value: object, subject: str) -> float:
    """Seconds, given as a number or a ``timedelta``."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return validation.duration(seconds, subject)


def with_start(fields: Mapping[str, Any], now: int) -> dict[str, Any]:
    """A draft's fields, with the checked ``at``, ``delay`` or ``debounce`` made a ``start_at``."""
    first, *others = (name for name in ("at", "delay", "debounce") if name in fields)
    if others:
        raise InvalidInput(f"{first}= and {others[0]}= each say when the task starts; give one")
    if first == "debounce" and "key" not in fields:
        raise InvalidInput("debounce= needs a key=, which says which calls are one burst")
    if first == "debounce" and "exclusive" in fields:
        raise InvalidInput(
            "exclusive= would drop a call that comes during a run; leave it out, since the runs "
            "of one debounced key never overlap"
        )
    start_at = fields["at"] if first == "at" else now + validation.millis(fields[first])
    kept = {name: value for name, value in fields.items() if name not in ("at", "delay")}
    return kept | {"start_at": start_at}
