"""Check the plain values that callers pass. Each function returns the clean value."""

import math

from creche.model.errors import InvalidInput
from creche.model.text import storable

#: Of a stored value. It is here so that a command which only lists need not import the codec.
MAX_BYTES = 16 * 1024 * 1024
NAME_LIMIT = 4096
# A thousand years. It keeps every deadline within SQLite's integers and datetime's range.
_LONGEST = 1000 * 365 * 86400


def _string(value: object, subject: str, limit: int) -> str:
    if not isinstance(value, str):
        raise InvalidInput(f"{subject} must be a str, not {type(value).__name__}")
    if len(value) > limit:
        raise InvalidInput(f"{subject} has {len(value):,} characters; the limit is {limit:,}")
    return value


def prose(value: object, subject: str) -> str:
    """Text for people to read."""
    return storable(_string(value, subject, MAX_BYTES))


def label(value: object, subject: str = "label") -> str | None:
    """A short text that may be left out."""
    if value is None:
        return None
    return storable(_string(value, subject, NAME_LIMIT)).strip() or None


def optional_name(value: object, subject: str) -> str | None:
    """Like `name`, but ``None`` and a blank both mean that there is none."""
    if value is None:
        return None
    text = _string(value, subject, NAME_LIMIT).strip()
    # Mending a name could make two different names equal.
    if "\0" in text or not (text.isascii() or storable(text) == text):
        raise InvalidInput(f"{subject} must not contain NUL or a lone surrogate")
    return text or None


def name(value: object, subject: str) -> str:
    """Text that identifies something, without the spaces around it."""
    text = optional_name(value, subject)
    if text is None:
        _string(value, subject, NAME_LIMIT)
        raise InvalidInput(f"{subject} must not be blank")
    return text


def duration(value: object, subject: str) -> float:
    """Seconds."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InvalidInput(f"{subject} must be a number of seconds, not {type(value).__name__}")
    if not 0 <= value <= _LONGEST:
        raise InvalidInput(f"{subject} must be zero or more seconds, and finite; got {value}")
    return float(value)


def time_limit(value: object, subject: str) -> float | None:
    """Seconds, where ``None`` and infinity both mean no limit."""
    return None if value is None or value == math.inf else duration(value, subject)


def integer(value: object, subject: str, *, least: int = -(2**62), most: int = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise InvalidInput(f"{subject} must be an int, not {type(value).__name__}")
    if value < least:
        raise InvalidInput(f"{subject} must be at least {least}; got {value}")
    if value > most:
        raise InvalidInput(f"{subject} must be at most {most}")
    return value


def moment(value: object, subject: str) -> int | None:
    """Epoch milliseconds, which may be left out."""
    if value is None:
        return None
    return integer(value, f"{subject} (epoch milliseconds)", least=0, most=_LONGEST * 1000)


def millis(seconds: float) -> int:
    return math.ceil(seconds * 1000)
