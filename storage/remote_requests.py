"""The ledger's side of a remote task's waits for signals, and of its spawns.

Its journal is elsewhere, so an effect here cannot share a commit with its entry. Instead the worker
journals an id first, and the effect commits with a *receipt* under that id. A request that comes
again, from a replay or through another host, gets what the receipt says.

An id only moves on: from unknown to open to settled. So requests may be served in any order. To
ask again, the worker takes a new id.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

from creche.model.enums import StepStatus, Waiting
from creche.model.journal import SIGNAL, TAKE, Entry
from creche.model.task import TaskRow
from creche.model.transitions import Note, Park, Signalled, Unpark
from creche.model.waits import Wait
from creche.storage import signals, waits
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction

_SIGNAL_ROW = "seq, name, sent_at, may_answer, value"


def receipt(db: Source, task_id: str, call_id: str) -> Any:
    query = "SELECT value FROM journal WHERE task_id = ? AND kind = 'receipt' AND name = ?"
    return next(
        (json.loads(value) for (value,) in list(db.execute(query, (task_id, call_id)))), None
    )


def keep_receipt(tx: Transaction, task_id: str, call_id: str, value: object) -> None:
    tx.write(
        "REPLACE INTO journal VALUES (?, 'receipt', ?, 0, ?)", (task_id, call_id, json.dumps(value))
    )


def listen(
    tx: Transaction, task: TaskRow, wait: Wait, takes: str, *, alone: bool, note: str, room: int
) -> list[str] | None:
    """Open a wait. Once it is over, gives its one value, or none if it ran out of time."""
    if (kept := receipt(tx, task.task_id, wait.id)) is not None:
        return [value for *_, value in kept]
    if not rows.exists(tx, "SELECT 1 FROM waits WHERE wait_id = ?", (wait.id,)):
        about = wait.name if wait.prompt is None else f"{wait.name}: {wait.prompt}"
        task = tx.apply(task, Note("asked", detail=about))
    while True:
        heard = signals.listen(tx, tx.latest(task), wait, takes, alone=alone, note=note)
        if heard is True:
            if alone:
                park(tx, task, wait)
            return None
        if heard is False or _size(heard.value) <= room:
            break
        signals.reject(tx, task, heard, why := _too_large(room))
        note = f"(The last answer did not fit: {why})"
    taken = _move_to_receipt(tx, task, wait.id, [heard.seq] if heard else [])
    tx.apply(task, Note("answer" if taken else "no_answer", detail=wait.name))
    close(tx, task, wait.id)
    return taken


def take(tx: Transaction, task: TaskRow, call_id: str, name: str, room: int) -> list[str]:
    """The oldest queued signals of a name, as many as fit in ``room``."""
    if (kept := receipt(tx, task.task_id, call_id)) is not None:
        return [value for *_, value in kept]
    chosen, left = [], room
    for signal in signals.queued(tx, task.task_id, name):
        if (size := _size(signal.value)) > room:
            signals.reject(tx, task, signal, _too_large(room))
        elif (left := left - size) >= 0:
            chosen.append(signal.seq)
    return _move_to_receipt(tx, task, call_id, chosen)


def reject(tx: Transaction, task: TaskRow, wait_id: str, why: str) -> None:
    """Drop the value that a wait was given, since it does not fit the annotation on the worker."""
    if receipt(tx, task.task_id, wait_id):
        keep_receipt(tx, task.task_id, wait_id, [])
        # So that the question, asked again, can still be answered by its name.
        tx.write("UPDATE waits SET answered = FALSE WHERE wait_id = ?", (wait_id,))
        tx.apply(task, Note("signal_rejected", detail=why))


def withdraw(tx: Transaction, task: TaskRow, call_id: str, heir: str) -> None:
    """Settle a call whose reply the body will not see, and give back any signals that it took.

    An answer is kept for ``heir``, the id under which the same question may be asked again.
    """
    asked = "SELECT 1 FROM waits WHERE wait_id = ? AND prompt IS NOT NULL"
    keeper = heir if rows.exists(tx, asked, (call_id,)) else None
    for row in receipt(tx, task.task_id, call_id) or ():
        tx.write(
            f"INSERT INTO signals (task_id, wait_id, {_SIGNAL_ROW}) VALUES (?, ?, ?, ?, ?, ?, ?)",
            (task.task_id, call_id, *row),
        )
    keep_receipt(tx, task.task_id, call_id, [])
    unread = tx.write(
        "UPDATE signals SET wait_id = ? WHERE wait_id = ? RETURNING name", (keeper, call_id)
    )
    close(tx, task, call_id)
    if unread and task.active:
        tx.apply(task, Signalled("signal", unread[0][0]))  # the task's other waits look again


def give_back_unread(tx: Transaction, task: TaskRow, entries: Iterable[Entry]) -> None:
    """Leave for a retry the signals that were taken for calls whose outcomes were not recorded."""
    for entry in entries:
        unfinished = entry.status in (StepStatus.RUNNING, StepStatus.ABANDONED)
        if unfinished and entry.key.kind in (SIGNAL, TAKE) and entry.value:
            kept = json.loads(entry.value)
            for call_id in filter(None, (kept.get("withdrawn"), kept["id"])):
                withdraw(tx, task, call_id, kept["id"])


def park(tx: Transaction, task: TaskRow, wait: Wait) -> None:
    """Show on the task's record what it waits for. Its deadline is no alarm for a host to ring."""
    task = tx.latest(task)
    if (task.waiting_on, task.waiting_for) != (wait.on, wait.name):
        tx.apply(task, Park(wait.on, wait.name))


def close(tx: Transaction, task: TaskRow, wait_id: str) -> None:
    waits.close(tx, task.task_id, [wait_id])
    task, others = tx.latest(task), "SELECT 1 FROM waits WHERE task_id = ? AND state = 'open'"
    parked = task.active and task.waiting_on not in (None, Waiting.CHILDREN)
    if parked and not rows.exists(tx, others, (task.task_id,)):
        tx.apply(task, Unpark())


def _move_to_receipt(
    tx: Transaction, task: TaskRow, call_id: str, chosen: Sequence[int]
) -> list[str]:
    query = f"""
        DELETE FROM signals WHERE seq IN (SELECT value FROM json_each(?)) RETURNING {_SIGNAL_ROW}
    """
    taken = sorted(tx.write(query, (json.dumps(chosen),)))
    keep_receipt(tx, task.task_id, call_id, taken)
    return [value for *_, value in taken]


def _size(value: str) -> int:
    """As a text in a reply, which is itself sent as a text."""
    return len(json.dumps(json.dumps(value)))


def _too_large(room: int) -> str:
    return f"a remote task can be sent at most {room:,} bytes at once"
