"""Find tasks, flows and history. Given an owner, a query sees nothing else."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from creche.model.enums import Scope, Status
from creche.model.errors import Conflict, InvalidInput, NotFound
from creche.model.flows import FlowRecord, mirror
from creche.model.task import Owner, TaskEvent, TaskRecord, TaskRow
from creche.storage import flows, waits
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.tasks.list_filters import NEWEST, Filter

R = TypeVar("R", TaskRow, FlowRecord)

_SHORT_ID = re.compile(r"[0-9a-fA-F]{8}")


def find(db: Source, token: str, owner: Owner | None = None) -> TaskRow | None:
    """The task with this id, run id or short id, or the newest of this owner or child session."""

    def matching(condition: str, order: str) -> list[TaskRow]:
        # The plus signs keep SQLite from choosing to walk through all of the owner's tasks.
        whose = "" if owner is None else "AND +scope_kind = ?2 AND +owner_key = ?3"
        query = f"SELECT {rows.COLUMNS} FROM tasks WHERE {condition} {whose} {order}"
        return [rows.task_of(row) for row in db.execute(query, (token, *(owner or ())))]

    found = matching("task_id IN (?1, lower(?1))", "LIMIT 1") or matching(
        "run_id = ?1" if owner is None else "run_id = ?1 AND owner_key = ?3",
        "ORDER BY runtime = 'cli', +created_at, +seq LIMIT 1",
    )
    if not found:
        if owner is None or owner.key == token:
            found += matching("owner_key = ?1", f"{NEWEST} LIMIT 1")
        found += matching("child_session_key = ?1", f"{NEWEST} LIMIT 1")
    if found:
        return max(found, key=lambda task: (task.created_at, task.task_id))
    if _SHORT_ID.fullmatch(token):
        return _only(token, matching("substr(task_id, -8) = lower(?1)", "LIMIT 2"))
    return None


def require(db: Source, token: str, owner: Owner | None = None) -> TaskRow:
    record = find(db, token, owner)
    if record is None:
        raise NotFound(f"Task not found: {token}")
    return record


def signalled(db: Source, now: int, token: str, name: str, owner: Owner | None) -> TaskRow:
    """The task that a signal is for.

    A session's key names its task that waits for the signal, or else its newest top-level task.
    """
    task = require(db, token, owner)
    if token != task.owner_key or token in (task.task_id, task.run_id):
        return task
    session = "scope_kind = ?2 AND owner_key = ?3"
    waiting = f"""
        WHERE {session} AND {rows.IS_ACTIVE} AND has_waits AND EXISTS (
            SELECT 1 FROM waits
            WHERE address = ?4 AND task_id = tasks.task_id AND kind = 'signal' AND {waits.IS_OPEN})
        AND cancel_requested_at IS NULL {NEWEST} LIMIT 10
    """
    found = list(rows.select(db, waiting, (now, *task.owner, name.casefold())))
    if len(found) > 1:
        raise Conflict(
            f"more than one task of {token} waits for the signal {name!r}; name one by its id: "
            + ", ".join(each.short_id for each in found)
        )
    top_level = f"WHERE {session} AND parent_task_id IS NULL {NEWEST} LIMIT 1"
    return next(iter(found or rows.select(db, top_level, (now, *task.owner))), task)


def by_id(db: Source, task_id: str) -> TaskRow | None:
    return next(rows.select(db, "WHERE task_id = ?", (task_id,)), None)


def by_ids(db: Source, task_ids: Sequence[str]) -> list[TaskRow]:
    chosen = "WHERE task_id IN (SELECT value FROM json_each(?))"
    return list(rows.select(db, chosen, (json.dumps(task_ids),)))


def latest(db: Source, records: Sequence[TaskRow]) -> list[TaskRow | None]:
    """The tasks as they stand. Only the rows of those that have changed are read whole."""
    query = "SELECT task_id, revision FROM json_each(?) CROSS JOIN tasks ON task_id = value"
    revisions = dict(db.execute(query, (json.dumps([record.task_id for record in records]),)))
    return [r if revisions.get(r.task_id) == r.revision else by_id(db, r.task_id) for r in records]


def missing(db: Source, task_ids: Sequence[str]) -> list[str]:
    query = """
        SELECT value FROM json_each(?) WHERE NOT EXISTS (SELECT 1 FROM tasks WHERE task_id = value)
    """
    return [task_id for (task_id,) in db.execute(query, (json.dumps(task_ids),))]


def still_active(db: Source, records: Sequence[TaskRow]) -> list[TaskRow]:
    query = f"""
        SELECT each.key FROM json_each(?) AS each CROSS JOIN tasks ON task_id = value
        WHERE {rows.IS_ACTIVE}
    """
    return [records[i] for (i,) in db.execute(query, (json.dumps([r.task_id for r in records]),))]


def without_result(db: Source, task_ids: Sequence[str], *, blocked: bool) -> list[str]:
    """Those known to have stopped without success. With ``blocked``, the blocked ones too."""
    query = """
        SELECT task_id FROM json_each(?) CROSS JOIN tasks ON task_id = value
        WHERE ended_at IS NOT NULL AND NOT stop_unconfirmed
        AND (status != 'succeeded' OR ? AND terminal_outcome IS 'blocked')
    """
    return [task_id for (task_id,) in db.execute(query, (json.dumps(task_ids), blocked))]


def find_flow(db: Source, token: str, owner: Owner | None = None) -> FlowRecord | None:
    """The flow with this id or short id, or the newest of this owner."""

    def visible(found: Iterable[FlowRecord | None]) -> list[FlowRecord]:
        return [f for f in found if f and owner in (None, (Scope.SESSION, f.owner_key))]

    found = visible([flows.get(db, token) or flows.get(db, token.lower())]) or visible(
        [next(flows.newest_first(db, token), None)]
    )
    if found or not _SHORT_ID.fullmatch(token):
        return found[0] if found else None
    short = (token.lower(),)
    found = visible(flows.select(db, "WHERE substr(flow_id, -8) = ?", short))
    # A one-task flow has the id of its first task, unless it was imported or that task pruned.
    first = "WHERE substr(task_id, -8) = ? AND parent_flow_id = task_id"
    found += visible(flows.get(db, task.task_id) for task in list(rows.select(db, first, short)))
    if not found:
        linked = "WHERE parent_flow_id != task_id AND substr(parent_flow_id, -8) = ? AND heads_flow"
        found = visible(map(mirror, rows.select(db, f"INDEXED BY tasks_by_flow {linked}", short)))
    return _only(token, found)


def listing(db: Source, which: Filter, limit: int | None = None) -> list[TaskRecord]:
    clauses, bindings = which.clauses()
    # Told the limit, SQLite merges the ranges of several statuses without sorting all of each.
    # The margin is for rows that cannot be read.
    found = rows.select_public(db, f"{clauses} LIMIT {limit + 20 if limit else -1}", bindings)
    return list(itertools.islice(found, limit))


def signal_waits_begun(db: Source, token: str, task: TaskRow) -> int:
    """How many waits for a signal there have been, among all the tasks that ``token`` has named."""
    named = """task_id IN (
        SELECT task_id FROM tasks
        WHERE task_id = ?1 OR run_id = ?2 OR owner_key = ?2 OR child_session_key = ?2)"""
    # A question that a replay has reworded keeps its row and may lose its entry, and a wait with
    # no prompt keeps only its entry.
    [(count,)] = db.execute(
        f"""
        SELECT max(
            (SELECT count(*) FROM entries WHERE {named} AND kind = 'signal'),
            (SELECT count(*) FROM waits WHERE {named} AND +kind = 'signal'))
        """,
        (task.task_id, token),
    )
    return int(count)


def held_ids(db: Source) -> set[str]:
    """The tasks that some host holds."""
    query = "SELECT task_id FROM tasks WHERE holder IS NOT NULL"
    return {task_id for (task_id,) in db.execute(query)}


def active_of(db: Source, owner: Owner) -> list[TaskRow]:
    """An owner's queued and running tasks, oldest first."""
    clauses = (
        f"WHERE scope_kind = ? AND owner_key = ? AND {rows.IS_ACTIVE} ORDER BY created_at, seq"
    )
    return list(rows.select(db, clauses, owner))


def in_order_of_ending(db: Source, task_ids: Iterable[str]) -> list[str]:
    """Ended tasks, in the order of their commits. Unlike times, that has no ties."""

    def position(task_id: str) -> int:
        [(seq,)] = db.execute(
            "SELECT coalesce(min(seq), 0) FROM history WHERE task_id = ? AND kind = status",
            (task_id,),
        )
        return int(seq)

    return sorted(task_ids, key=position)


def history(
    db: Source,
    task_id: str,
    *,
    kinds: Sequence[str] | None = None,
    progress: bool = True,
    before: int | None = None,
    limit: int | None = None,
) -> list[TaskEvent]:
    """The last ``limit`` of the events that match, oldest first."""
    clauses = """
        WHERE task_id = ?1 AND seq < ?2 AND (?3 OR kind != 'progress')
        AND (?4 = 'null' OR kind IN (SELECT value FROM json_each(?4))) ORDER BY seq DESC LIMIT ?5
    """
    bindings = (task_id, before or 2**62, progress, json.dumps(kinds), limit or -1)
    return _events(db, clauses, bindings)[::-1]


def events(db: Source, *, after: int, limit: int) -> list[TaskEvent]:
    return _events(db, "WHERE seq > ? ORDER BY seq LIMIT ?", (after, limit))


def _events(db: Source, clauses: str, bindings: Sequence[Any]) -> list[TaskEvent]:
    query = f"SELECT seq, task_id, at, kind, status, attempt, detail FROM history {clauses}"
    return [
        TaskEvent(seq, task_id, at, kind, Status(status), attempt, detail)
        for seq, task_id, at, kind, status, attempt, detail in db.execute(query, bindings)
    ]


def _only(token: str, found: Sequence[R]) -> R | None:
    if len(found) > 1:
        raise InvalidInput(f"the short id {token} is ambiguous; use the whole id")
    return found[0] if found else None
