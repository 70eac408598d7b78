"""Prune tasks and flows that are past their retention. Each query reads only rows that are due."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

from creche.model.enums import Status
from creche.model.settings import Settings
from creche.model.task import TaskRow
from creche.model.transitions import Note
from creche.model.validation import millis
from creche.storage import accounts, artifacts, flows
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction

_CLOSED = "('succeeded', 'failed', 'cancelled', 'lost')"
_OPEN = "('queued', 'running', 'waiting', 'blocked')"
#: The condition of the index ``tasks_irregular``.
IRREGULAR = """(delivery_status = 'failed' OR stop_unconfirmed
    OR cleanup_after IS NULL AND status != 'queued' AND status != 'running')"""
_UNSTAMPED = f"{IRREGULAR} AND cleanup_after IS NULL AND NOT {rows.IS_ACTIVE}"

# These conditions are about the task `t`, and take the values of `_times`.
_ENDED = "coalesce(t.ended_at, t.last_event_at, t.started_at, t.created_at)"
# A run may be reported long after it ended, and its notice is only as old as the report, or as
# its latest redelivery.
_ANNOUNCED = """(
    SELECT max(at) FROM history WHERE task_id = t.task_id AND kind IN (t.status, 'redelivered'))"""
# A task that is active, or may be retried, can yet replay the children in its journal, even those
# that a key found. It keeps an older one only for its own retention, so that no two keep each other
# for ever. An open flow may yet be asked about its tasks, and a budget that holds active work
# to be raised.
_EXPIRED = f"""
    NOT {rows.IS_ACTIVE}
    AND coalesce(t.cleanup_after, {_ENDED} + iif(t.status = 'lost', ?3, ?2)) <= ?1
    AND (NOT EXISTS (SELECT 1 FROM notices WHERE task_id = t.task_id)
        OR coalesce({_ANNOUNCED}, {_ENDED}) <= ?1 - ?4)
    AND NOT EXISTS (SELECT 1 FROM tasks WHERE task_id = t.parent_task_id AND {rows.IS_ACTIVE})
    AND NOT EXISTS (
        SELECT 1 FROM entries AS e CROSS JOIN tasks AS p USING (task_id)
        WHERE e.kind = 'child' AND e.value = t.task_id AND (p.ended_at IS NULL
        OR (p.seq < t.seq OR p.cleanup_after > ?1)
        AND (p.status != 'succeeded' OR p.terminal_outcome = 'blocked')))
    AND NOT EXISTS (
        SELECT 1 FROM flows AS f WHERE f.flow_id = t.parent_flow_id AND (f.status IN {_OPEN}
        OR f.blocked_task_id = t.task_id AND coalesce(f.ended_at, f.updated_at) > ?1 - ?2))
    AND NOT (t.budgeted AND t.retried_as IS NULL AND EXISTS (
        WITH RECURSIVE under (id) AS (
            SELECT account_id FROM accounts
            WHERE account_id = coalesce(t.first_try, t.task_id) AND budget IS NOT NULL
            UNION ALL SELECT account_id FROM under CROSS JOIN accounts ON parent = id)
        SELECT 1 FROM under CROSS JOIN tasks ON task_id = id OR first_try = id
        WHERE ended_at IS NULL))
"""
# Between them these cover all that can have expired, and each is one range of an index.
_CANDIDATES = (
    "unreceived = 0 AND cleanup_after <= ?1",
    "unreceived = 1 AND cleanup_after <= min(?1, ?1 - ?4 + max(?2, ?3))",
    _UNSTAMPED,
)
_FLOW_TASKS = (
    "SELECT 1 FROM tasks AS t WHERE parent_flow_id = old.flow_id AND parent_flow_id != task_id"
)


def _times(now: int, settings: Settings) -> tuple[int, ...]:
    windows = (settings.retention, settings.lost_retention, settings.notice_retention)
    return (now, *map(millis, windows))


def _ids(db: Source, query: str, bindings: tuple[object, ...]) -> Iterator[str]:
    return (found for (found,) in db.execute(query, bindings))


def expired(db: Source, now: int, settings: Settings) -> Iterator[str]:
    """The tasks that can be pruned."""
    for candidates in _CANDIDATES:
        query = f"SELECT task_id FROM tasks AS t WHERE {candidates} AND {_EXPIRED}"
        yield from _ids(db, query, _times(now, settings))


def prune(tx: Transaction, task_ids: list[str], now: int) -> int:
    """Remove those of the tasks that have still expired. Gives how many."""
    query = f"""
        SELECT task_id FROM tasks AS t
        WHERE task_id IN (SELECT value FROM json_each(?5)) AND {_EXPIRED}
    """
    due = list(_ids(tx, query, (*_times(now, tx.settings), json.dumps(task_ids))))
    remove(tx, records := [record for record in map(tx.task, due) if record is not None])
    return len(records)


def remove(tx: Transaction, records: list[TaskRow]) -> None:
    """Delete ended tasks, and each account and directory that no retry of theirs still uses."""
    for record in map(tx.latest, records):
        # A one-task flow goes with its head, and nothing may point at either afterwards.
        if record.heads_flow and record.parent_flow_id is not None:
            for member in flows.tasks_of(tx, record.parent_flow_id):
                if member.task_id != record.task_id:
                    tx.adjust(member, parent_flow_id=None)
        # Its children move up, so that a pause or a budget from above still reaches them.
        heir = tx.task(record.retried_as) or tx.task(record.parent_task_id)
        for child in tx.tasks("WHERE parent_task_id = ?", (record.task_id,)):
            if heir is not None and child.supervised:
                tx.adjust(child, parent_task_id=heir.task_id, attached=False)
            elif child.attached:
                tx.adjust(child, parent_task_id=None, attached=False)
        tx.remove(record)
    query = """
        SELECT DISTINCT value FROM json_each(?)
        WHERE NOT EXISTS (SELECT 1 FROM tasks WHERE task_id = value OR first_try = value)
    """
    unused = list(_ids(tx, query, (json.dumps([record.first_id for record in records]),)))
    accounts.close(tx, unused)
    # An imported task's id is from outside, and must never be taken for a path.
    ours = {record.first_id for record in records if record.supervised}
    artifacts.discard(tx, [name for name in unused if name in ours])


def unstamped(db: Source, now: int, settings: Settings) -> Iterator[str]:
    """Ended tasks with no ``cleanup_after`` that have not expired. Only an import makes them."""
    query = f"SELECT task_id FROM tasks AS t WHERE {_UNSTAMPED} AND NOT ({_EXPIRED})"
    return _ids(db, query, _times(now, settings))


def stamp(tx: Transaction, task_ids: list[str]) -> int:
    settings = tx.settings
    records = [task for task in map(tx.task, task_ids) if task and task.cleanup_after is None]
    for record in records:
        kept = settings.lost_retention if record.status is Status.LOST else settings.retention
        cleanup_after = (record.ended_at or record.seen_at) + millis(kept)
        tx.apply(record, Note("stamped", {"cleanup_after": cleanup_after}))
    return len(records)


def expired_flows(db: Source, now: int, settings: Settings) -> Iterator[str]:
    """Closed flows that are past their time, as are any tasks that they still have."""
    query = f"""
        SELECT flow_id FROM flows AS old
        WHERE status IN {_CLOSED} AND coalesce(ended_at, updated_at) <= ?1 - ?2
        AND NOT EXISTS ({_FLOW_TASKS} AND NOT ({_EXPIRED}))
    """
    return _ids(db, query, _times(now, settings))


def prune_flows(tx: Transaction, flow_ids: list[str]) -> int:
    delete = (
        f"DELETE FROM flows AS old WHERE flow_id = ? AND NOT EXISTS ({_FLOW_TASKS}) RETURNING 1"
    )
    return sum(len(tx.write(delete, (flow_id,))) for flow_id in flow_ids)


def stuck_flows(db: Source) -> Iterable[str]:
    """Flows that were told to cancel and have no task left to end them. They come from imports."""
    requested = flows.select(db, f"WHERE status IN {_OPEN} AND cancel_requested_at IS NOT NULL")
    return [f.flow_id for f in list(requested) if not flows.has_active_tasks(db, f.flow_id)]


def finish_cancels(tx: Transaction, flow_ids: list[str]) -> int:
    return sum(flows.close_if_cancelled(tx, flow_id) for flow_id in flow_ids)
