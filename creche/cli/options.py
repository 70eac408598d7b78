"""Check the options that several commands take."""

import re
from typing import TypeVar

from creche.model.enums import Word
from creche.model.errors import InvalidInput

W = TypeVar("W", bound=Word)

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86_400),
    "ms": 0.001,
}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_AMOUNT = rf"({_NUMBER}) ?({'|'.join(_UNITS)})(?![a-z]) ?"


def word(kind: type[W], typed: str | None) -> W | None:
    """A filter's value. As in OpenClaw, a blank one is no filter."""
    return kind(typed) if typed and typed.strip() else None


def checked_limit(limit: int | None) -> int | None:
    if limit is not None and limit < 1:
        raise InvalidInput("--limit must be a positive integer, for example --limit 25.")
    return limit and min(limit, 2**62)


def seconds(typed: str, option: str, *, allow_zero: bool = False) -> float:
    """A number of seconds, or amounts with their units, as in ``1h30m`` or ``2 days``."""
    text = typed.strip().lower()
    text += "s" if re.fullmatch(_NUMBER, text) else ""
    total = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, text))
    if not re.fullmatch(f"(?:{_AMOUNT})+", text) or not (allow_zero or total):
        what = "a time" if allow_zero else "a time above zero"
        raise InvalidInput(f"{option} takes {what}, such as 30, 90s, 5m or 2h; got {typed!r}")
    return total
