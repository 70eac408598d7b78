"""How much JSON may be written or read on an event loop, where other tasks wait meanwhile.

The size of a value is not known until it has been walked. So a caller on a loop tries its work
`within` an allowance, which the writer and the parser `spend`. If that runs out, the work stops
with `Exceeded`, and the caller does it again on a thread, where there is no limit.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")

#: Characters of JSON. This many take about 15 ms to store, if they are all small objects.
LARGE = 256 * 1024

_left: ContextVar[list[int] | None] = ContextVar("creche_allowance", default=None)


class Exceeded(BaseException):
    """It is no `Exception`, which would be taken for a class's own code refusing a value."""


def within(work: Callable[[*Args], T], *args: *Args) -> T:
    token = _left.set([LARGE])
    try:
        return work(*args)
    finally:
        _left.reset(token)


def spend(size: int) -> None:
    if left := _left.get():
        left[0] -= size
        if left[0] <= 0:
            raise Exceeded
