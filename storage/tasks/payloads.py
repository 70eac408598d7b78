"""A task's arguments and result, which are stored apart from its row because they may be large."""

from __future__ import annotations

import json
from collections.abc import Sequence

from creche.model.task import TaskRow
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import RunStart, Transaction

#: Larger arguments are not read under the write lock.
_SMALL = 16_384

ARGUMENTS, RESULT = "arguments", "result"
#: The outcome of a parent that waits for its children.
VERDICT = "verdict"
#: A task's final text, where its record has it only on one line and it is not the result.
SUMMARY = "summary"
#: A remote task has it once its entries have been brought into the ledger.
FETCHED = "fetched"

# The commonest values take no row.
_UNWRITTEN = {ARGUMENTS: "{}", RESULT: "null"}
_PUT = "REPLACE INTO journal VALUES (?, ?, ?, ?, ?)"


def put(tx: Transaction, task_id: str, kind: str, value: str) -> None:
    if value != _UNWRITTEN.get(kind):
        tx.append(_PUT, (task_id, kind, "", 0, value))


def replace(tx: Transaction, task_id: str, kind: str, value: str) -> None:
    tx.write("DELETE FROM journal WHERE task_id = ? AND kind = ?", (task_id, kind))
    put(tx, task_id, kind, value)


def get(db: Source, task_id: str, kind: str) -> str | None:
    query = "SELECT value FROM journal WHERE task_id = ? AND kind = ?"
    found = list(db.execute(query, (task_id, kind)))
    return found[0][0] if found else _UNWRITTEN.get(kind)


def small_results(db: Source, task_ids: Sequence[str]) -> dict[str, str]:
    """The results that these tasks have if they succeeded, but for any that is large."""
    query = """
        SELECT ids.value, coalesce(journal.value, ?3) FROM json_each(?1) AS ids
        LEFT JOIN journal ON task_id = ids.value AND kind = 'result'
        WHERE coalesce(octet_length(journal.value), 0) <= ?2
    """
    return dict(db.execute(query, (json.dumps(task_ids), _SMALL, _UNWRITTEN[RESULT])))


def arguments_of(db: Source, task_id: str) -> str:
    return get(db, task_id, ARGUMENTS) or _UNWRITTEN[ARGUMENTS]


def is_at_hand(db: Source, record: TaskRow) -> bool:
    """Whether the ledger has a task's journal. A remote task's is fetched after it ends."""
    return not record.remote or get(db, record.task_id, FETCHED) is not None


def start_of(db: Source, record: TaskRow) -> RunStart:
    """Read small arguments as a task is claimed, which saves its first run a separate read."""
    if record.started_at is not None or record.retry_of is not None:
        return RunStart(None)
    query = """
        SELECT iif(octet_length(value) <= ?, value, NULL) FROM journal
        WHERE task_id = ? AND kind = 'arguments'
    """
    found = list(db.execute(query, (_SMALL, record.task_id)))
    return RunStart(found[0][0] if found else _UNWRITTEN[ARGUMENTS])
