"""Count the tasks that ended in each period, from the index of their ends."""

from __future__ import annotations

from creche.model.enums import FAILURES, Status
from creche.model.reports.throughput import Throughput
from creche.storage.db.ledger import Source

_ENDED = """
    SELECT count(*) FROM tasks INDEXED BY tasks_by_end
    WHERE status = ? AND ended_at >= ? AND ended_at < ? AND cleanup_after IS NOT NULL
"""
_BLOCKED = """
    SELECT (ended_at - ?1) / ?2, count(*) FROM tasks INDEXED BY tasks_blocked
    WHERE terminal_outcome = 'blocked' AND status = 'succeeded' AND ended_at >= ?1
        AND cleanup_after IS NOT NULL
    GROUP BY 1
"""


def until(db: Source, now: int, period: int, periods: int) -> list[Throughput]:
    """Oldest first. Periods begin at multiples of their length, and the last one holds ``now``."""
    first = (now // period - periods + 1) * period
    blocked = dict(db.execute(_BLOCKED, (first, period)))

    def counted(number: int) -> Throughput:
        start = first + number * period

        def ended(status: Status) -> int:
            [(count,)] = db.execute(_ENDED, (status, start, start + period))
            return int(count)

        return Throughput(
            start=start,
            end=start + period,
            succeeded=ended(Status.SUCCEEDED) - blocked.get(number, 0),
            blocked=blocked.get(number, 0),
            failures=sum(map(ended, FAILURES)),
            cancelled=ended(Status.CANCELLED),
        )

    return list(map(counted, range(periods)))
