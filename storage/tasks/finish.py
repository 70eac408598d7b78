"""End a task: write its final status and result, post its notice, and tell its parent.

A parent cannot end before its children. If its own work is over first, `hold` stores its outcome,
and it needs no actor from then on. The commit that ends its last child ends the parent too, in
whichever process that happens.
"""

from __future__ import annotations

import functools
import json

import attrs

from creche.model import validation
from creche.model.end_of_run import account
from creche.model.enums import Runtime, Status
from creche.model.notices import announces_end
from creche.model.task import Outcome, TaskRow
from creche.model.transitions import (
    End,
    Hold,
    Note,
)
from creche.storage import flows, journal_entries, notices, waits
from creche.storage.db.transaction import JOBS, Transaction
from creche.storage.tasks import later_starts, payloads


def note_late(tx: Transaction, record: TaskRow, outcome: Outcome) -> None:
    """Add to the history an outcome that arrived after the task had ended."""
    tx.apply(record, Note("late_result", detail=account(outcome)))


def end_now(tx: Transaction, record: TaskRow, outcome: Outcome, at: int | None) -> TaskRow:
    """End a task with no active children, and each ancestor that was waiting only for it."""
    ended = child = _close(tx, record, outcome, at)
    leaving = record.active
    while leaving and child.attached:
        assert child.parent_task_id is not None
        parent = tx.task(child.parent_task_id)
        if parent is None:
            break
        parent = tx.adjust(parent, open_children=parent.open_children - 1)
        if child.stop_unconfirmed and (
            parent.cancel_requested_at is not None or parent.verdict not in (None, Status.SUCCEEDED)
        ):
            parent = tx.adjust(parent, stop_unconfirmed=True)
        if parent.open_children or parent.verdict is None:
            break
        verdict = held_outcome(tx, parent)
        if parent.runtime is Runtime.CRON and verdict.status is Status.SUCCEEDED:
            # What a cron run says while its subagents are still at work is only interim.
            final = _final_text(tx, parent, outcome)
            verdict = attrs.evolve(verdict, summary=final or verdict.summary)
        child = _close(tx, parent, verdict, None)
    return ended


def _close(tx: Transaction, before: TaskRow, outcome: Outcome, at: int | None) -> TaskRow:
    # A lost task with recorded steps gets the full retention, so that a retry can reuse them.
    lost = outcome.status is Status.LOST and not journal_entries.has_steps(tx, before.task_id)
    retention = tx.settings.lost_retention if lost else tx.settings.retention
    record = tx.apply(before, End(outcome, validation.millis(retention)), at=at)
    tx.changes.endings[record.task_id] = outcome.result
    waits.close_all(tx, record)
    tx.defer(waits.end_joins, waits.end_joins)
    if outcome.result is not None:
        payloads.put(tx, record.task_id, payloads.RESULT, outcome.result)
    if announces_end(before):
        record = notices.announce_end(tx, record, outcome)
    if record.debounce is not None:
        later_starts.pass_turn(tx, record)
    if record.runtime is Runtime.CRON:
        tx.write("UPDATE jobs SET held_by = NULL WHERE held_by = ?", (record.task_id,))
        tx.changes.notify(JOBS)  # the next run may have been waiting for this one
    flow_id = record.parent_flow_id
    if flow_id is not None and not record.heads_flow:
        tx.defer(flow_id, functools.partial(flows.close_if_cancelled, flow_id=flow_id))
    return record


def hold(tx: Transaction, record: TaskRow, outcome: Outcome) -> None:
    """Store a parent's outcome until its children have ended."""
    payloads.put(tx, record.task_id, payloads.VERDICT, json.dumps(attrs.asdict(outcome)))
    tx.apply(record, Hold(outcome.status))
    waits.close_all(tx, record)


def held_outcome(tx: Transaction, record: TaskRow) -> Outcome:
    """The outcome that `hold` stored."""
    stored = payloads.get(tx, record.task_id, payloads.VERDICT)
    assert stored is not None
    return Outcome(**json.loads(stored) | {"ended_at": None})


def _final_text(tx: Transaction, root: TaskRow, last: Outcome) -> str | None:
    """The last summary among ``root``'s descendants. ``last`` is the outcome of the last to end."""
    if last.status is not Status.SUCCEEDED:
        return f"Its last subagent ended {last.status}."
    if last.summary and last.summary.strip():
        return last.summary
    latest = tx.execute(
        """
        WITH RECURSIVE tree (id) AS (
            SELECT ?1 UNION SELECT task_id FROM tasks, tree WHERE parent_task_id = id AND attached)
        SELECT terminal_summary FROM tree CROSS JOIN tasks ON task_id = id
        WHERE id != ?1 AND status = 'succeeded' AND terminal_summary IS NOT NULL AND ended_at >= ?2
        ORDER BY ended_at DESC, seq DESC LIMIT 1
        """,
        (root.task_id, root.seen_at),
    )
    return next((summary for (summary,) in list(latest)), None)
