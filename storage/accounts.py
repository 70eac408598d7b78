"""Accounts: what tasks have spent and reserved, and their budgets.

Accounts form a tree. A task's is under its parent's or its session's, and a session's is under the
ledger's. A charge is added to every account on that path, so any total is one row to read. A retry
shares the account of the task that it goes on from.

A task has no account until it or a descendant is charged, or it comes under a budget.
"""

from __future__ import annotations

import collections
import json
from collections.abc import Collection, Iterable, Sequence

import msgspec

from creche.model import amounts
from creche.model.admission import Account
from creche.model.amounts import Amounts
from creche.model.errors import InvalidInput
from creche.model.task import Owner, TaskRow
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction

LEDGER = ""

_READ = "SELECT parent, spent, reserved, budget, highest, told FROM accounts WHERE account_id = ?"
_WRITE = """
    INSERT INTO accounts VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
    SET spent = excluded.spent, reserved = excluded.reserved, budget = excluded.budget,
        highest = excluded.highest, told = excluded.told
"""
_CHARGE = "INSERT INTO charges VALUES (?, ?, ?, ?)"


def of_session(owner: Owner) -> str:
    return f"{owner.scope}:{owner.key}"


def to_text(given: Amounts) -> str | None:
    return msgspec.json.encode(given).decode() if given else None


def from_text(text: str | None) -> Amounts:
    return msgspec.json.decode(text) if text else {}


def get(db: Source, account_id: str) -> Account | None:
    for parent, *texts, told in list(db.execute(_READ, (account_id,))):
        spent, reserved, budget, highest = map(from_text, texts)
        return Account(account_id, parent, spent, reserved, budget, highest, bool(told))
    return None


class Accounts:
    """The accounts that one transaction uses. Each is written once, at the end."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._read = tx.cached_accounts
        self._changed: dict[str, Account] = {}

    def get(self, account_id: str) -> Account | None:
        if account_id not in self._read:
            self._read[account_id] = get(self._tx.unflushed, account_id)
        return self._read[account_id]

    def path(self, task: TaskRow) -> list[Account]:
        """The task's account and all those above it. Any that is missing is opened."""
        path, account = [], self.get(task.first_id) or self._open(task)
        while account.parent is not None:
            path.append(account)
            above = self.get(account.parent)
            assert above is not None
            account = above
        return [*path, account]

    def changed(self, *accounts: Account) -> None:
        self._tx.writes += 1
        self._changed.update((account.account_id, account) for account in accounts)
        self._tx.defer(Accounts, lambda _: self.flush())

    def flush(self) -> None:
        """Call this before SQL of your own on the accounts."""
        for a in self._changed.values():
            texts = map(to_text, (a.spent, a.reserved, a.budget, a.highest))
            self._tx.append(_WRITE, (a.account_id, a.parent, *texts, a.told))
        self._changed.clear()

    def forget(self) -> None:
        """Call this after such SQL has changed any."""
        self._read.clear()

    def _open(self, task: TaskRow) -> Account:
        # Up to the first that exists, without recursion: a chain of tasks can be long.
        ids, above = [task.first_id], task
        while (parent := self._tx.task(above.parent_task_id)) is not None:
            ids.append((above := parent).first_id)
            if self.get(parent.first_id) is not None:
                break
        else:
            ids += [of_session(task.owner), LEDGER]
        for account_id, over in zip(ids, [*ids[1:], None], strict=True):
            if self.get(account_id) is None:
                self._read[account_id] = opened = Account(account_id, over)
                self.changed(opened)
        own = self._read[task.first_id]
        assert own is not None
        return own


def charge(
    tx: Transaction,
    task: TaskRow,
    charge_id: str,
    spent: Amounts,
    step: str | None,
    reservations: Sequence[str],
) -> None:
    """Count ``spent``, and take it off the ``reservations`` of the steps that it was made in."""
    book = tx.shared(Accounts)
    path = book.path(task)
    totals = [amounts.plus(account.spent, spent) for account in path]
    if len(totals[-2]) > amounts.UNITS:
        raise InvalidInput(f"a session can be charged in at most {amounts.UNITS} units")
    for account, total in zip(path, totals, strict=True):
        account.spent = total
    book.changed(*path)
    tx.append(_CHARGE, (task.first_id, charge_id, step, to_text(spent) or "{}"))
    for reservation_id in reservations:
        if before := reserved_by(tx, task, [reservation_id]):
            _reserve(tx, task, reservation_id, before, amounts.minus(before, spent))


def was_charged(db: Source, task: TaskRow, charge_id: str) -> bool:
    query = "SELECT 1 FROM charges WHERE account_id = ? AND charge_id = ?"
    return rows.exists(db, query, (task.first_id, charge_id))


def reserve(tx: Transaction, task: TaskRow, reservation_id: str, wanted: Amounts) -> None:
    _reserve(tx, task, reservation_id, {}, wanted)
    if not task.has_reserved:
        tx.adjust(task, has_reserved=True)


def reserved_by(tx: Transaction, task: TaskRow, reservations: Iterable[str]) -> Amounts:
    query = "SELECT amounts FROM reservations WHERE task_id = ? AND reservation_id = ?"
    return amounts.total(
        from_text(text)
        for reservation_id in reservations
        for (text,) in tx.unflushed.execute(query, (task.task_id, reservation_id))
    )


def release(tx: Transaction, task: TaskRow, reservation_id: str) -> None:
    """Give back what a step has left of its reservation."""
    _reserve(tx, task, reservation_id, reserved_by(tx, task, [reservation_id]), {})


def release_all(tx: Transaction, task: TaskRow) -> None:
    """Its run is over, however it ended. Steps that it was ahead of may now start."""
    query = "SELECT reservation_id FROM reservations WHERE task_id = ?"
    for (reservation_id,) in list(tx.unflushed.execute(query, (task.task_id,))):
        release(tx, task, reservation_id)
    review_budgets(tx, task)


def review_budgets(tx: Transaction, task: TaskRow) -> None:
    """Have the steps that wait for the budgets over ``task`` looked at before the commit."""
    for account in tx.shared(Accounts).path(task):
        if account.budget:
            tx.review("budget", account.account_id)


def _reserve(
    tx: Transaction, task: TaskRow, reservation_id: str, before: Amounts, after: Amounts
) -> None:
    book, key = tx.shared(Accounts), (task.task_id, reservation_id)
    if after:
        tx.write("REPLACE INTO reservations VALUES (?, ?, ?)", (*key, to_text(after)))
    else:
        tx.write("DELETE FROM reservations WHERE task_id = ? AND reservation_id = ?", key)
    # A session and the ledger have no budget.
    for account in book.path(task)[:-2]:
        account.reserved = amounts.minus(amounts.plus(account.reserved, after), before)
        book.changed(account)
    if not after:
        review_budgets(tx, task)


def spent_in(db: Source, account_ids: Collection[str]) -> dict[str, dict[str, float]]:
    """The totals of those of the accounts that have any."""
    query = """
        SELECT account_id, spent FROM json_each(?) CROSS JOIN accounts ON account_id = value
        WHERE spent IS NOT NULL
    """
    found = db.execute(query, (json.dumps(list(account_ids)),))
    return {account_id: amounts.public(from_text(text)) for account_id, text in found}


def spent_by_step(
    db: Source, task: TaskRow, labels: Sequence[str] | None = None
) -> dict[str | None, Amounts]:
    """What a task was charged itself, by the step that it was in: any, or one of ``labels``."""
    by_step = collections.defaultdict(list)
    query = """
        SELECT step, amounts FROM charges
        WHERE account_id = ?1 AND (?2 = 'null' OR step IN (SELECT value FROM json_each(?2)))
    """
    for step, text in db.execute(query, (task.first_id, json.dumps(labels))):
        by_step[step].append(from_text(text))
    return {step: amounts.total(parts) for step, parts in by_step.items()}


def close(tx: Transaction, account_ids: Collection[str]) -> None:
    """Delete the accounts of tasks that are gone. Those below move up, and no total changes."""
    book = tx.shared(Accounts)
    book.flush()
    existing = "SELECT account_id FROM json_each(?) CROSS JOIN accounts ON account_id = value"
    for account in list(tx.execute(existing, (json.dumps(list(account_ids)),))):
        tx.write(
            """
            UPDATE accounts SET parent = (SELECT parent FROM accounts WHERE account_id = ?1)
            WHERE parent = ?1
            """,
            account,
        )
        tx.write("DELETE FROM accounts WHERE account_id = ?", account)
        tx.write("DELETE FROM charges WHERE account_id = ?", account)
    book.forget()


def close_session(tx: Transaction, owner: Owner) -> None:
    """Delete a session's account, and take what it spent off the ledger's."""
    book = tx.shared(Accounts)
    if (session := book.get(of_session(owner))) and (ledger := book.get(LEDGER)):
        ledger.spent = amounts.minus(ledger.spent, session.spent)
        book.changed(ledger)
        close(tx, [session.account_id])
