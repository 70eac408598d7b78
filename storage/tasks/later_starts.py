"""Tasks that start later: at a time, after a delay, or once a burst of calls is over.

Such a task is queued, and waits for its *start*. Its `wake_at` is an alarm like any other, so it
needs no host until then. `release` moves it to its lane's queue.

Debounced tasks share their key. At most one of them is *gathering*: it has not begun, so each new
call replaces its arguments and puts off its start. A call that finds none makes one. They also
take turns, or a run with old arguments could finish after one with new: only one is past its start
at a time, and another whose time has come is *held*, with no alarm, until that one ends.
"""

from __future__ import annotations

from typing import Any

from creche.model.enums import Waiting
from creche.model.errors import Conflict
from creche.model.task import TaskRow
from creche.model.transitions import AwaitTurn, Debounce, Wake
from creche.storage.db.transaction import Transaction
from creche.storage.tasks import payloads

_SHARING_KEY = """
    INDEXED BY tasks_debounced WHERE scope_kind = ? AND owner_key = ? AND key = ?
    AND debounce IS NOT NULL AND ended_at IS NULL ORDER BY seq
"""


def sharing_key(tx: Transaction, task: TaskRow) -> list[TaskRow]:
    """The active debounced tasks that have ``task``'s key, oldest first."""
    return [] if task.debounce is None else tx.tasks(_SHARING_KEY, (*task.owner, task.key))


def must_wait(tx: Transaction, draft: TaskRow) -> bool:
    """Whether a new task is to wait for its start."""
    return (draft.start_at or 0) > tx.now or bool(sharing_key(tx, draft))


def join_burst(tx: Transaction, draft: TaskRow, arguments: str) -> TaskRow | None:
    """Give a debounced call to the task that is gathering those of its key, if there is one."""
    task = next(filter(is_gathering, sharing_key(tx, draft)), None)
    if task is None:
        return None
    if (tie := _tie(task)) is not None and tie != _tie(draft):
        raise Conflict(
            f"the key {draft.key!r} is gathering calls in task {task.short_id}, which would be "
            f"cancelled with {tie}; use another key, or spawn every such call from the session or "
            "with detach=True"
        )
    payloads.replace(tx, task.task_id, payloads.ARGUMENTS, arguments)
    task = tx.apply(task, Debounce(draft))
    pass_turn(tx, task)  # it may have been past its start, and waiting for a slot
    return task


def is_gathering(task: TaskRow) -> bool:
    """It has not begun, here or in a remote lane, and does not continue a task that had."""
    begun = task.started_at is not None or task.remote or task.retry_of is not None
    return task.debounce is not None and not begun


def release(tx: Transaction, task: TaskRow) -> None:
    """A task's time has come. Queue it for a slot, unless another with its key has the turn."""
    ahead = next((t for t in sharing_key(tx, task) if t.waiting_on is not Waiting.START), None)
    tx.apply(task, Wake() if ahead is None else AwaitTurn(ahead.short_id))


def pass_turn(tx: Transaction, task: TaskRow) -> None:
    """A debounced task has ended or been put off, so one that was held may go."""
    for other in sharing_key(tx, task):
        if other.waiting_on is Waiting.START and other.wake_at is None:
            release(tx, other)


def kept_by_retry(task: TaskRow) -> dict[str, Any]:
    """A retry starts no sooner than ``task`` might have, and takes turns with the same tasks."""
    key = None if task.debounce is None else task.key  # any other key names only one task
    return {"start_at": task.start_at, "debounce": task.debounce, "key": key}


def _tie(task: TaskRow) -> str | None:
    """What else a cancel of ``task`` may come from."""
    if task.attached:
        return f"its parent {task.parent_task_id}"
    if task.parent_flow_id is not None and not task.heads_flow:
        return f"its flow {task.parent_flow_id}"
    return None
