"""The filters of a listing, as SQL. A host's `list` and `creche list` both use them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from creche.model import validation
from creche.model.enums import Runtime, Status
from creche.model.errors import InvalidInput
from creche.model.task import Owner

_MOST_WORDS = 100
NEWEST = "ORDER BY created_at DESC, seq DESC"
_SEARCHED = """lower(concat_ws(' ',
    task_id, run_id, owner_key, child_session_key, label, task, definition,
    progress_summary, error, terminal_summary
))"""
_UNDER = """seq IN (
    WITH RECURSIVE root (id) AS (SELECT ?), tree (seq, id) AS (
        SELECT seq, task_id FROM root CROSS JOIN tasks ON task_id = id
        UNION SELECT seq, task_id FROM root CROSS JOIN tasks
            ON parent_flow_id = id AND parent_flow_id != task_id
        UNION SELECT tasks.seq, task_id FROM tree CROSS JOIN tasks ON parent_task_id = id)
    SELECT seq FROM tree)"""


class Filter(NamedTuple):
    """A task must meet every condition that is given. Times are epoch milliseconds."""

    owner: Owner | None = None
    #: An owner's key, in either scope.
    owner_key: str | None = None
    #: One status, or any of several.
    status: Status | tuple[Status, ...] | None = None
    blocked: bool | None = None
    runtime: Runtime | None = None
    definition: str | None = None
    #: Each must appear, in any case.
    words: Sequence[str] = ()
    #: It has an open question at this time.
    asking_at: int | None = None
    ended_since: int | None = None
    ended_before: int | None = None
    lane: str | None = None
    holder: str | None = None
    #: The id of a task or a flow: that task, that flow's tasks, and all their descendants.
    under: str | None = None
    #: The time and the row of the task that the page follows.
    after: tuple[int, int | None] | None = None
    oldest_first: bool = False

    def clauses(self) -> tuple[str, list[Any]]:
        """What follows ``FROM tasks``, in order, and its bindings."""
        scope, key = self.owner or (None, None)
        # With these, a plus sign keeps SQLite from walking an index of the whole ledger.
        plus = "+" if self.under or self.holder or self.blocked else ""
        tests: list[tuple[str, object]] = [
            ("scope_kind = ?", scope),
            (f"{plus}owner_key = ?", key),
            (f"{plus}owner_key = ?", self.owner_key),
            ("lane = ?", self.lane),
            ("holder = ?", self.holder),
            (_UNDER, self.under),
            ("runtime = ?", self.runtime),
            ("definition = ?", self.definition),
            ("ended_at >= ?", self.ended_since),
            ("ended_at < ?", self.ended_before),
            *((f"{_SEARCHED} GLOB ?", _pattern(word)) for word in self.words),
        ]
        if self.asking_at is not None:
            from creche.storage.signals import ASKING  # `creche list` has no need to import this

            asking = f"task_id IN (SELECT task_id FROM {ASKING.replace('?1', '?')})"
            tests.append((asking, self.asking_at))
        given = [(test, value) for test, value in tests if value is not None]
        conditions = ["TRUE", *(test for test, _ in given)]
        if self.status is not None:
            statuses = self.status if isinstance(self.status, tuple) else (self.status,)
            conditions.append(f"{plus}status IN ({', '.join(repr(str(s)) for s in statuses)})")
            if Status.SUCCEEDED not in statuses:
                conditions.append("status != 'succeeded'")  # the condition of its index
        if self.blocked is not None:
            conditions.append(f"terminal_outcome {'=' if self.blocked else 'IS NOT'} 'blocked'")
        time = "+created_at" if self.under or self.holder else "created_at"
        way, beyond = ("ASC", ">") if self.oldest_first else ("DESC", "<")
        if self.after is not None:
            # Without its row, the tasks of that millisecond may be given again, and none is missed.
            at, seq = self.after
            tie = "TRUE" if seq is None else f"seq {beyond} {seq:d}"
            conditions.append(f"{time} {beyond}= {at:d} AND (created_at != {at:d} OR {tie})")
        order = f"ORDER BY {time} {way}, seq {way}"
        return f"WHERE {' AND '.join(conditions)} {order}", [value for _, value in given]


def words_of(text: str | None) -> list[str]:
    words = (validation.optional_name(text, "text") or "").split()
    if len(words) > _MOST_WORDS:
        raise InvalidInput(f"text has {len(words):,} words; the limit is {_MOST_WORDS}")
    return words


def _pattern(word: str) -> str:
    """A GLOB that finds ``word`` in any case. SQLite's lower() and LIKE know only ASCII."""

    def either(char: str) -> str:
        if char.isascii():
            return f"[{char}]" if char in "*?[" else char.lower()
        cases = "Σσς" if char in "Σσς" else {char, char.lower(), char.upper()}
        return f"[{''.join(case for case in cases if len(case) == 1)}]"

    return f"*{''.join(map(either, word))}*"
