"""A task's family, over which budgets and pauses hold: its retries, and all their descendants.

Unlike a cancel, these reach detached children too.
"""

from __future__ import annotations

import json
from collections.abc import Iterator

from creche.model.task import TaskRow
from creche.storage.db import rows
from creche.storage.db.transaction import Transaction


def tries(tx: Transaction, first_id: str) -> list[TaskRow]:
    """A task and its retries, oldest first, but for any that have been pruned."""
    return tx.tasks("WHERE task_id = ?1 OR first_try = ?1 ORDER BY seq", (first_id,))


def latest_try(tx: Transaction, first_id: str) -> TaskRow | None:
    first = tx.task(first_id)
    if first is not None and first.retried_as is None:
        return first
    return next(reversed(tries(tx, first_id)), None)


def active(tx: Transaction, task: TaskRow, *, past_pauses: bool = True) -> list[TaskRow]:
    """The active tasks of the family that creche runs.

    Unless ``past_pauses``, it leaves out the families of descendants that were paused by name.
    """
    roots = json.dumps([each.task_id for each in tries(tx, task.first_id)])
    return tx.tasks(
        f"""
        WHERE task_id IN (
            WITH RECURSIVE family (id) AS (
                SELECT value FROM json_each(?1) UNION
                SELECT task_id FROM family CROSS JOIN tasks ON parent_task_id = id
                WHERE ?2 OR NOT pause_root)
            SELECT id FROM family)
        AND +{rows.IS_ACTIVE} AND definition IS NOT NULL
        """,
        (roots, past_pauses),
    )


def ancestors(tx: Transaction, task: TaskRow) -> Iterator[TaskRow]:
    while (parent := tx.task(task.parent_task_id)) is not None:
        yield (task := parent)
