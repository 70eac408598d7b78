"""The rows of a task's journal: its steps, sleeps, waits and children."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from creche.model import amounts, journal
from creche.model.amounts import Amounts
from creche.model.enums import StepStatus
from creche.model.journal import Entry, Key, StepRecord
from creche.model.task import TaskRow
from creche.model.transitions import Recorded
from creche.model.values.codec import plain_json
from creche.storage import accounts
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction

_COLUMNS = """
    kind, name, occurrence, status, digest, position, error, tries, started_at, ended_at, lead,
    time_left
"""
_PUT = f"REPLACE INTO entries (task_id, {_COLUMNS}, value) VALUES ({', '.join('?' * 14)})"
_AT = "task_id = ? AND kind = ? AND name = ? AND occurrence = ?"
#: A step's outcome may be large, so `load` leaves it out, and `values` reads it when needed.
_ON_DEMAND = "kind = 'step' AND position IS NOT NULL AND status != 'abandoned'"
#: Leaves out the rows of `show`, which are for operators alone.
FOR_REPLAY = "NOT (kind = 'step' AND status = 'running' AND digest IS NULL)"
_IN_ORDER = "ORDER BY position NULLS LAST, rowid"


def put(tx: Transaction, task_id: str, entry: Entry) -> None:
    key, status, digest, position, value, *rest, time_left = entry
    left = json.dumps(time_left) if time_left else None
    tx.append(_PUT, (task_id, *key, status, digest, position, *rest, left, value))


def record(tx: Transaction, task: TaskRow, entry: Entry, about: str | None = None) -> TaskRow:
    """Add an entry for a task that this host runs. ``about`` names it in the history."""
    put(tx, task.task_id, entry)
    kind = _HISTORY.get((entry.key.kind, entry.status))
    if kind is not None:
        return tx.apply(task, Recorded(kind, about or entry.key.name))
    if entry.position is not None and (task.unloadable or task.was_parked):
        return tx.adjust(task, unloadable=False, was_parked=False)  # a branch is about to go on
    return task


def show(tx: Transaction, task_id: str, entry: Entry) -> None:
    """List a try of a step as under way.

    A step with no entry gets a row with no digest, which no replay is given. With a digest it could
    take the place of an earlier call's outcome, if that call's inputs have come to be the same.
    """
    # After a storage error, this may come later than the end of the try.
    tx.write(
        f"""
        INSERT INTO entries (task_id, kind, name, occurrence, status, tries, started_at)
        VALUES (?, ?, ?, ?, 'running', ?, ?)
        ON CONFLICT DO UPDATE
        SET (status, tries, started_at, value) = ('running', ?5, ?6, NULL)
        WHERE position IS NULL AND (tries < ?5 OR NOT {FOR_REPLAY})
        """,
        (task_id, *entry.key, entry.tries, entry.started_at),
    )


#: The kind of history that an entry makes, if any.
_HISTORY = {
    (journal.STEP, StepStatus.SUCCEEDED): "step",
    (journal.STEP, StepStatus.FAILED): "step_failed",
    (journal.STEP, StepStatus.RETRYING): "step_retrying",
    (journal.STEP, StepStatus.ABANDONED): "step_abandoned",
    (journal.STEP, StepStatus.INTERRUPTED): "step_interrupted",
    (journal.SLEEP, StepStatus.RUNNING): "sleep",
    (journal.SIGNAL, StepStatus.RUNNING): "asked",
    (journal.SIGNAL, StepStatus.SUCCEEDED): "answer",
    (journal.SIGNAL, StepStatus.FAILED): "no_answer",
    (journal.CHILD, StepStatus.SUCCEEDED): "child",
}


def load(db: Source, task_id: str, *, shown: bool = False) -> tuple[list[Entry], dict[Key, int]]:
    """A task's entries in order, and the sizes of the values that were left out of them.

    With ``shown`` it also has the rows of `show`, and so every step that `steps` lists.
    """
    query = f"""
        SELECT {_COLUMNS}, iif({_ON_DEMAND}, NULL, value), iif({_ON_DEMAND}, octet_length(value), 0)
        FROM entries WHERE task_id = ? AND (? OR {FOR_REPLAY}) {_IN_ORDER}
    """
    found = [(_entry_of(row[:-1]), row[-1]) for row in db.execute(query, (task_id, shown))]
    return [entry for entry, _ in found], {entry.key: size for entry, size in found if size}


def whole(db: Source, task_id: str) -> list[Entry]:
    """A task's entries in order, with every value."""
    query = f"SELECT {_COLUMNS}, value FROM entries WHERE task_id = ? AND {FOR_REPLAY} {_IN_ORDER}"
    return list(map(_entry_of, db.execute(query, (task_id,))))


def values(db: Source, task_id: str, keys: Sequence[Key]) -> dict[Key, str]:
    query = """
        SELECT wanted.key, entries.value FROM json_each(?2) AS wanted CROSS JOIN entries
        WHERE task_id = ?1 AND kind = wanted.value ->> 0 AND name = wanted.value ->> 1
            AND occurrence = wanted.value ->> 2
    """
    return {keys[n]: value for n, value in db.execute(query, (task_id, json.dumps(keys)))}


def get(db: Source, task_id: str, key: Key) -> Entry | None:
    found = db.execute(f"SELECT {_COLUMNS}, value FROM entries WHERE {_AT}", (task_id, *key))
    return next(map(_entry_of, list(found)), None)


def steps(
    db: Source, task: TaskRow, start: int = 0, limit: int | None = None, *, values: bool = True
) -> list[StepRecord]:
    """A negative ``start`` counts from the end."""
    task_id, own = task.task_id, "FROM entries WHERE task_id = ?1 AND kind = 'step'"
    if start < 0:
        [(start,)] = db.execute(f"SELECT max(0, count(*) + ?2) {own}", (task_id, start))
    query = f"""
        SELECT {_COLUMNS}, iif(?4 AND status = 'succeeded', value, NULL) FROM entries
        WHERE rowid IN (SELECT rowid {own} {_IN_ORDER} LIMIT ?3 OFFSET ?2) {_IN_ORDER}
    """
    found = list(map(_entry_of, db.execute(query, (task_id, start, limit or -1, values))))
    labels = [entry.key.label for entry in found] if start or limit else None
    return step_records(found, start, accounts.spent_by_step(db, task, labels))


def step_records(
    entries: Iterable[Entry], first: int = 0, spent: Mapping[str | None, Amounts] = {}
) -> list[StepRecord]:
    """The steps among entries that are in order. Their positions count from ``first``."""
    return [
        StepRecord(
            position=position,
            name=step.key.name,
            status=step.status,
            value=plain_json(step.value or "null") if step.status is StepStatus.SUCCEEDED else None,
            error=step.error,
            tries=step.tries,
            started_at=step.started_at,
            ended_at=step.ended_at,
            label=step.key.label,
            usage=amounts.public(spent.get(step.key.label, {})),
        )
        for position, step in enumerate((e for e in entries if e.key.kind == journal.STEP), first)
    ]


def has_steps(db: Source, task_id: str) -> bool:
    query = f"SELECT 1 FROM entries WHERE task_id = ? AND kind = 'step' AND {FOR_REPLAY}"
    return rows.exists(db, query, (task_id,))


def copy(tx: Transaction, source: str, target: str, *, without: Iterable[Key] = ()) -> None:
    """Give the task ``target`` the journal of ``source``. The values never leave SQLite."""
    tx.write(
        f"""
        INSERT INTO entries (task_id, {_COLUMNS}, value) SELECT ?2, {_COLUMNS}, value FROM entries
        WHERE task_id = ?1 AND {FOR_REPLAY} AND (kind, name, occurrence) NOT IN (
            SELECT value ->> 0, value ->> 1, value ->> 2 FROM json_each(?3))
        ORDER BY rowid
        """,
        (source, target, json.dumps(list(without))),
    )


def _entry_of(row: Sequence[Any]) -> Entry:
    kind, name, occurrence, status, digest, position, *rest, left, value = row
    entry = Entry(Key(kind, name, occurrence), StepStatus(status), digest, position, value, *rest)
    return entry._replace(time_left=tuple(json.loads(left))) if left else entry
