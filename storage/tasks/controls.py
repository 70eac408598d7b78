"""Pause a task's family, or give it a budget; and pass both on to new tasks.

Each active task of the family is marked in the one commit. So a step can tell from its own task's
record whether it has to ask for admission at all.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from creche.model import amounts
from creche.model.amounts import Amounts
from creche.model.errors import Conflict
from creche.model.task import TaskRow, from_fields
from creche.model.transitions import Note, Pause, Unpause
from creche.storage import accounts, admission, uptime, waits
from creche.storage.accounts import Accounts
from creche.storage.db.transaction import OUTBOX, Transaction
from creche.storage.tasks import families

_INSTEAD = {
    "pause": "wait for its end, or cancel it",
    "budget": "give such work its budget as it is spawned",
}


def pause(tx: Transaction, task: TaskRow) -> TaskRow:
    family = _controllable(task, families.active(tx, task), "pause")
    if not family:
        raise Conflict(f"task {task.short_id} is {task.status}, so there is nothing to pause")
    for each in families.tries(tx, task.first_id):
        tx.adjust(each, pause_root=True)
    event = Pause(uptime.at(tx, tx.now))
    waits.end_admissions(tx, [tx.apply(each, event) for each in family if not each.paused])
    for each in family:
        if each.budgeted and each.has_waits:
            accounts.review_budgets(tx, each)  # it may have been offered room that others can use
    return tx.latest(task)


def unpause(tx: Transaction, task: TaskRow) -> TaskRow:
    above = _paused_above(tx, task)
    if above is not None and not task.pause_root:
        raise Conflict(
            f"task {task.short_id} is paused as a descendant of task {above.short_id}; "
            "unpause that one"
        )
    for each in families.tries(tx, task.first_id):
        tx.adjust(each, pause_root=False)
    if above is None:
        family = [each for each in families.active(tx, task, past_pauses=False) if each.paused]
        event = Unpause(uptime.at(tx, tx.now))
        waits.end_admissions(tx, [tx.apply(each, event) for each in family])
    return tx.latest(task)


def set_budget(tx: Transaction, task: TaskRow, budget: Amounts) -> None:
    family = _controllable(task, families.active(tx, task) if budget else [], "budget")
    book = tx.shared(Accounts)
    account = book.path(task)[0]
    account.highest = {u: max(n, budget[u]) for u, n in account.highest.items() if u in budget}
    account.budget, account.told = budget, False
    book.changed(account)
    said = amounts.in_words(amounts.public(budget)) or "none"
    for each in families.tries(tx, task.first_id):
        tx.apply(each, Note("budget", {"budgeted": each.budgeted or bool(budget)}, said))
        stale = "DELETE FROM notices WHERE task_id = ? AND kind = 'budget' RETURNING 1"
        if tx.write(stale, (each.task_id,)):
            tx.changes.notify(OUTBOX)
    for each in map(tx.latest, family):
        book.path(each)  # so that no pruning of a task between the two can part them
        if not each.budgeted:
            tx.apply(each, Note("budget", {"budgeted": True}, f"that of task {task.short_id}"))
    admission.budget_changed(tx, account.account_id)


def inherit(tx: Transaction, draft: TaskRow) -> TaskRow:
    """A new task, under the pause and the budgets of its parent and of the task that it retries."""
    parent, old = tx.task(draft.parent_task_id), tx.task(draft.retry_of)
    book, paused = tx.shared(Accounts), parent is not None and parent.paused
    budgeted = draft.budget is not None or (parent is not None and parent.budgeted)
    fields: dict[str, Any] = {}
    if old is not None:
        fields.update(first_try=old.first_id, pause_root=old.pause_root)
        paused = old.pause_root or _paused_above(tx, draft) is not None
        budgeted = any(account.budget for account in book.path(old))
        if not draft.attached:
            # Whoever retries it may not know that it has no room.
            for account in (told := [each for each in book.path(old) if each.told]):
                account.told = False
            book.changed(*told)
    if paused:
        fields["paused_at"] = tx.now
    if budgeted:
        fields["budgeted"] = True
    draft = from_fields(TaskRow, vars(draft) | fields)
    if budgeted:
        account = book.path(draft)[0]
        if old is None and draft.budget is not None:
            account.budget = account.highest = accounts.from_text(draft.budget)
            book.changed(account)
    return draft


def _paused_above(tx: Transaction, task: TaskRow) -> TaskRow | None:
    return next((each for each in families.ancestors(tx, task) if each.pause_root), None)


def _controllable(task: TaskRow, family: Iterable[TaskRow], control: str) -> list[TaskRow]:
    if task.definition is None:
        raise Conflict(f"task {task.short_id} is not run by creche, so no {control} can hold it")
    for each in (members := list(family)):
        # A remote task asks for admission only if it was handed over with a budget.
        if each.remote and each.verdict is None and not (control == "budget" and each.budgeted):
            raise Conflict(
                f"task {each.short_id} is in the remote lane {each.lane!r}, where no {control} "
                f"can reach it now; {_INSTEAD[control]}"
            )
    return members
