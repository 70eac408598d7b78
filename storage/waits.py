"""One row for each thing that a task waits for: a time, a signal, other tasks, or admission.

A row is *open* from the commit in which the body begins to wait. It is *over* once what it waits
for has come: `signals.send` gave it a value, an awaited task ended, or a step that was held may ask
again. A deadline is not marked, since every reader can see that it has passed.

The commit that journals the outcome *closes* the wait, which deletes the row. A question's row
stays, so that a late answer can be told from one that is meant for a later question.

Rows outlive hosts. So a parked task needs no host: it is *unloaded*, and whichever commit ends one
of its waits puts it back in the queue, where a host claims it and replays it.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from typing import NamedTuple

from creche.model.enums import Waiting
from creche.model.task import TaskRow
from creche.model.transitions import Park, Requeue, Signalled, Unload, Wake
from creche.model.validation import millis
from creche.model.waits import Wait
from creche.storage import notices, uptime
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction

#: The condition of a wait that has not ended by the time ``?1``.
IS_OPEN = "state = 'open' AND (deadline IS NULL OR deadline > ?1)"

#: The kinds of wait in which a step is held back. See `creche.model.admission`.
_ADMISSIONS = "('budget', 'rate', 'pause')"

_OPEN = """
    INSERT INTO waits (
        wait_id, task_id, kind, name, address, created_at, deadline, prompt, schema,
        turn, session, need)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING
"""


class QueuePlace(NamedTuple):
    """Where a step stands among those that wait for one budget or rate."""

    number: int | None = None
    #: For a rate, whose step it is.
    session: str | None = None
    #: For a budget, JSON of its `Need`, and of the id of the outermost reservation around it.
    need: str | None = None


def open_wait(
    tx: Transaction,
    task: TaskRow,
    wait: Wait,
    address: str | None = None,
    schema: str | None = None,
    *,
    turn: QueuePlace = QueuePlace(),  # noqa: B008 - a tuple
) -> TaskRow:
    """``address`` is what ends it: a signal, a task, `children_of` one, an account or a rate."""
    about = (wait.id, task.task_id, wait.on, wait.name, address)
    tx.append(_OPEN, (*about, tx.now, wait.deadline, wait.prompt, schema, *turn))
    if wait.on is Waiting.CHILDREN:
        tx.defer(end_joins, end_joins)  # another process may have ended the task just now
    return task if task.has_waits else tx.adjust(task, has_waits=True)


def children_of(task_id: str) -> str:
    """The address of a wait that any of the task's children can end."""
    return f"{task_id}/children"


def close(tx: Transaction, task_id: str, wait_ids: Collection[str]) -> None:
    if wait_ids:
        chosen = "wait_id IN (SELECT value FROM json_each(?2)) AND +task_id = ?1"
        _close(tx, chosen, (task_id, json.dumps(list(wait_ids))))


def close_all(tx: Transaction, task: TaskRow, *, but: Iterable[str] = ()) -> None:
    if task.has_waits:
        others = (
            "task_id = ?1 AND state IN ('open', 'over')"
            " AND wait_id NOT IN (SELECT value FROM json_each(?2))"
        )
        _close(tx, others, (task.task_id, json.dumps(list(but))))


def forget_unjournalled(tx: Transaction, task: TaskRow) -> None:
    """Waits for tasks or admission have no entry for a replay to find them by. It opens others."""
    if task.has_waits:
        unjournalled = f"""
            task_id = ?1 AND state IN ('open', 'over')
            AND (kind = 'children' OR kind IN {_ADMISSIONS})
        """
        _close(tx, unjournalled, (task.task_id,), review=False)


def _close(tx: Transaction, which: str, bindings: tuple[str, ...], *, review: bool = True) -> None:
    returned = tx.write(
        f"""
        UPDATE waits SET state = 'closed' WHERE {which}
        RETURNING wait_id, prompt IS NOT NULL, kind, iif(turn IS NULL, NULL, address)
        """,
        bindings,
    )
    for *_, kind, address in returned:
        if review and address is not None:
            tx.review(kind, address)  # the next in turn may have been waiting behind it
    closed = [row[:2] for row in returned]
    notices.withdraw_prompts(tx, [wait_id for wait_id, is_question in closed if is_question])
    if plain := [wait_id for wait_id, is_question in closed if not is_question]:
        chosen = "wait_id IN (SELECT value FROM json_each(?))"
        tx.write(f"DELETE FROM waits WHERE {chosen}", (json.dumps(plain),))
        # A signal that such a wait has not read goes back in the queue of its name.
        tx.write(f"UPDATE signals SET wait_id = NULL WHERE {chosen}", (json.dumps(plain),))


def all_exist(db: Source, wait_ids: Collection[str]) -> bool:
    query = """
        SELECT count(*) FROM json_each(?) CROSS JOIN waits ON wait_id = value
        WHERE state != 'closed'
    """
    return not wait_ids or list(db.execute(query, (json.dumps(list(wait_ids)),))) == [
        (len(wait_ids),)
    ]


def was_still_parked(db: Source, task: TaskRow) -> bool:
    """Whether its last run was cut off on the way back to a wait that was still not over."""
    query = f"""
        SELECT 1 FROM waits WHERE task_id = ?2 AND {IS_OPEN} UNION ALL
        SELECT 1 FROM tasks WHERE parent_task_id = ?2 AND (ended_at IS NULL OR ended_at > ?1)
    """
    return task.was_parked and rows.exists(db, query, (task.interrupted_at, task.task_id))


def unloading(
    tx: Transaction, task: TaskRow, instead: Requeue, *, cleans_up: bool
) -> Unload | Requeue:
    """The event that leaves a parked task to its rows; or ``instead``, if a wait has ended."""
    query = """
        SELECT state, kind, name, deadline FROM waits
        WHERE task_id = ? AND state IN ('open', 'over')
        ORDER BY state = 'open', deadline NULLS LAST, seq LIMIT 1
    """
    match list(tx.execute(query, (task.task_id,))):
        case [("open", kind, name, deadline)]:
            up = None if task.timeout is None else uptime.mark(tx)
            return Unload(Park(Waiting(kind), name, deadline), instead, up, cleans_up)
    return instead


def end(tx: Transaction, wait_ids: Collection[str]) -> None:
    """Tell the steps in these waits to ask again for admission."""
    if wait_ids:
        _end(tx, "wait_id IN (SELECT value FROM json_each(?))", wait_ids)


def end_admissions(tx: Transaction, tasks: Iterable[TaskRow]) -> None:
    """Like `end`, for every step of these tasks that is held."""
    chosen = f"task_id IN (SELECT value FROM json_each(?)) AND +kind IN {_ADMISSIONS}"
    _end(tx, f"{chosen} AND state = 'open'", [task.task_id for task in tasks if task.has_waits])


def _end(tx: Transaction, which: str, ids: Collection[str]) -> None:
    update = f"UPDATE waits SET state = 'over' WHERE {which} RETURNING task_id, kind"
    for task_id, kind in dict(tx.write(update, (json.dumps(list(ids)),))).items():
        if (task := tx.task(task_id)) is not None and (task.holder is not None or task.remote):
            tx.apply(task, Signalled("wait_over", kind))
        elif task is not None:
            wake(tx, task)


def over(db: Source, task_id: str) -> list[str]:
    query = "SELECT wait_id FROM waits WHERE task_id = ? AND state = 'over'"
    return [wait_id for (wait_id,) in db.execute(query, (task_id,))]


def wake(tx: Transaction, task: TaskRow, *, until: int | None = None) -> None:
    """Queue a task for a host to load, if it is unloaded."""
    if not (task := tx.latest(task)).unloaded:
        return
    used = None
    if task.timeout is not None and task.expires_at is not None:
        used = millis(task.timeout) - task.expires_at + uptime.at(tx, tx.now)
    tx.apply(task, Wake(used, until))
    withdraw_prompts(tx, task)


def withdraw_prompts(tx: Transaction, task: TaskRow) -> None:
    """Drop the prompts that have run out or, of a task that is being cancelled, all."""
    if task.has_waits:
        query = """
            SELECT wait_id FROM waits
            WHERE task_id = ? AND state = 'open' AND prompt IS NOT NULL AND (deadline <= ? OR ?)
        """
        cancelled = tx.latest(task).cancel_requested_at is not None
        found = tx.execute(query, (task.task_id, tx.now, cancelled))
        notices.withdraw_prompts(tx, [wait_id for (wait_id,) in found])


def end_joins(tx: Transaction) -> None:
    """End the waits for the tasks that have ended in this transaction, or just before it."""
    ended = [tx.changes.records[task_id] for task_id in tx.changes.endings]
    addresses = {task.task_id for task in ended}
    addresses.update(children_of(task.parent_task_id) for task in ended if task.parent_task_id)
    for (task_id,) in tx.write(
        """
        UPDATE waits SET state = 'over'
        WHERE address IN (SELECT value FROM json_each(?)) AND +kind = 'children' RETURNING task_id
        """,
        (json.dumps(sorted(addresses)),),
    ):
        if task := tx.task(task_id):
            wake(tx, task)
