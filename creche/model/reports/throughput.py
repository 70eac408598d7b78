"""How many tasks ended in each period of time, and how."""

from __future__ import annotations

from typing import final

import attrs

MOST_PERIODS = 1000


@final
@attrs.frozen(kw_only=True)
class Throughput:
    """The tasks that ended in one period. Those that have been pruned are not counted."""

    #: The period is from ``start`` up to ``end``, in epoch milliseconds.
    start: int
    end: int
    #: With a result, and so not blocked.
    succeeded: int
    blocked: int
    #: Failed, timed out or lost.
    failures: int
    cancelled: int
