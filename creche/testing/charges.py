"""Adds up the charges that bodies make, and holds the ledger's accounts to those sums.

A charge that has returned must be in each account over its task, and one that has only begun may
be. So with no crash in the middle of a charge, the two bounds meet.
"""

from __future__ import annotations

import collections
from collections.abc import Callable

import attrs

from creche.model import amounts
from creche.model.amounts import Amounts
from creche.storage import simulation_limits as queries
from creche.storage.db.ledger import Source

COUNTED = "Each charge is counted once"

_LEDGER = ""


@attrs.define(eq=False)
class _Bounds:
    least: Amounts = attrs.field(factory=dict)
    most: Amounts = attrs.field(factory=dict)


@attrs.define(eq=False)
class Charge:
    task_id: str
    spent: Amounts
    #: It cannot be the replay of an earlier one.
    is_new: bool
    over: dict[str, _Bounds]


class Charges:
    def __init__(self, broken: Callable[[str, str, str], None]) -> None:
        self._broken = broken
        self._accounts: dict[str, _Bounds] = collections.defaultdict(_Bounds)
        self._under_way: set[Charge] = set()
        self._purges: int | None = None

    def at_least(self, account_id: str) -> Amounts:
        return self._accounts[account_id].least

    def committed(self, db: Source) -> None:
        """Take the ledger's word for what it had at first, and for what a purge has left."""
        if self._purges is not None and not self._accounts:
            return
        if (purges := queries.purges(db)) != self._purges:
            first, self._purges, totals = self._purges is None, purges, queries.all_spent(db)
            for account_id in {*totals, *self._accounts}:
                if first or account_id == _LEDGER or account_id not in totals:
                    total = totals.get(account_id, {})
                    more = [c.spent for c in self._under_way if account_id in c.over]
                    self._accounts[account_id] = _Bounds(total, amounts.total([total, *more]))

    def begin(self, db: Source, task_id: str, session: str, spent: Amounts, new: bool) -> Charge:
        ids = dict.fromkeys([*queries.accounts_over(db, task_id), session, _LEDGER])
        charge = Charge(task_id, spent, new, {each: self._accounts[each] for each in ids})
        for bounds in charge.over.values():
            bounds.most = amounts.plus(bounds.most, spent)
        self._under_way.add(charge)
        return charge

    def returned(self, db: Source, charge: Charge, session: str) -> None:
        self._under_way.discard(charge)
        if line := queries.lineage(db, charge.task_id):
            for account_id in (*line, session, _LEDGER):
                if charge.is_new and (bounds := charge.over.get(account_id)):
                    bounds.least = amounts.plus(bounds.least, charge.spent)
                self.check(db, account_id, charge.task_id)

    def check(self, db: Source, account_id: str, task_id: str) -> None:
        bounds, total = self._accounts[account_id], queries.spent(db, account_id)
        if amounts.minus(bounds.least, total):
            limit = f"though {in_words(bounds.least)} was charged"
        elif amounts.minus(total, bounds.most):
            limit = f"though only {in_words(bounds.most)} was charged"
        else:
            return
        whose = account_id or "the ledger"
        self._broken(COUNTED, f"has {in_words(total)} in the account of {whose}, {limit}", task_id)


def in_words(given: Amounts) -> str:
    return amounts.in_words(amounts.public(given)) or "nothing"
