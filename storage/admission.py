"""Let a step start, or give it a wait; and end those waits when their cause may have passed.

`creche.model.admission` has the rule. `admit` applies it under the write lock, so a reservation and
a rate's start are counted in the commit that allows them. Whatever may make room names the budget
or rate to `Transaction.review`, and `review` looks at their waits once, at the end of the commit.
"""

from __future__ import annotations

import json
from typing import NamedTuple

import attrs

from creche.model import amounts
from creche.model import notices as wording
from creche.model.admission import Account, Need, decide, is_used_up, lacks_room
from creche.model.amounts import Amounts
from creche.model.enums import Waiting
from creche.model.task import TaskRow
from creche.model.waits import Wait
from creche.storage import accounts, notices, waits
from creche.storage.accounts import Accounts
from creche.storage.db.transaction import Transaction
from creche.storage.rates import Rates
from creche.storage.tasks import families

#: For a budget's waits, in place of a turn: a step inside one that has reserved goes first, since
#: the others may be waiting for that very reservation.
_ENCLOSED, _PLAIN = 0, 1
#: Added to the turn of a wait that only a new budget can end, so that no review reads it till then.
_SET_ASIDE = 2
_WAITING = "kind = 'budget' AND address = ?1 AND state = 'open'"


class Request(NamedTuple):
    """One try of a step, asking to start."""

    #: It names the wait, or else the reservation and the rate's start.
    id: str
    rate: str | None
    reserve: Amounts
    #: The reservations of the steps around it.
    within: tuple[str, ...]
    #: Its task is being stopped.
    cleanup: bool


class Admitted(NamedTuple):
    #: With a rate, the time by which the step is counted as having started.
    start_by: int | None


def admit(tx: Transaction, task: TaskRow, request: Request, *, again: bool) -> Admitted | Wait:
    """``again``: an earlier try of this very operation may have been committed."""
    if again:
        waits.close(tx, task.task_id, [request.id])
        accounts.release(tx, task, request.id)
    rate, rates = request.rate, tx.shared(Rates)
    need = Need(request.reserve, accounts.reserved_by(tx, task, request.within))
    held = decide(
        need,
        tx.shared(Accounts).path(task) if task.budgeted else (),
        paused=task.paused,
        rate_is_full=rate is not None and rates.is_full(rate, task),
        cleanup=request.cleanup,
    )
    if held is None:
        if request.reserve:
            accounts.reserve(tx, task, request.id, request.reserve)
        return Admitted(None if rate is None else rates.start(rate, task, request.id))
    # It may have been offered room that it cannot use, or hold room that others wait for.
    if task.budgeted and (task.has_waits or need.enclosing):
        accounts.review_budgets(tx, task)
    if held.account is not None:
        return _wait_for_budget(tx, task, request, held.account, need)
    if held.on is Waiting.PAUSE or rate is None:
        waits.open_wait(tx, task, wait := Wait(id=request.id, on=held.on))
        return wait
    wait = Wait(id=request.id, on=held.on, name=rate)
    turn = waits.QueuePlace(rates.next_turn(rate, task), session=accounts.of_session(task.owner))
    waits.open_wait(tx, task, wait, rate, turn=turn)
    tx.review(Waiting.RATE, rate)
    return wait


def _wait_for_budget(
    tx: Transaction, task: TaskRow, request: Request, account: Account, need: Need
) -> Wait:
    capped = families.latest_try(tx, account.account_id) or task
    wait = Wait(id=request.id, on=Waiting.BUDGET, name=capped.short_id)
    stored = json.dumps([need, request.within[-1] if need.enclosing else None])
    turn = waits.QueuePlace(_ENCLOSED if need.enclosing else _PLAIN, need=stored)
    waits.open_wait(tx, task, wait, account.account_id, turn=turn)
    if is_used_up(account, need):
        _tell(tx, account)
    return wait


def review(tx: Transaction) -> None:
    while tx.to_review:
        kind, address = key = next(iter(tx.to_review))
        del tx.to_review[key]
        if kind == Waiting.RATE:
            tx.shared(Rates).review(address)
        elif (account := tx.shared(Accounts).get(address)) is not None:
            _review_budget(tx, account)


def budget_changed(tx: Transaction, account_id: str) -> None:
    """Look again at all its waits, even those for which it was used up."""
    update = f"UPDATE waits SET turn = turn - {_SET_ASIDE} WHERE {_WAITING}"
    tx.write(f"{update} AND turn >= {_SET_ASIDE}", (account_id,))
    tx.review(Waiting.BUDGET, account_id)


def _review_budget(tx: Transaction, account: Account) -> None:
    """End the waits of as many steps as there is room for, oldest first. Each then asks again."""
    query = f"""
        SELECT wait_id, need FROM waits WHERE {_WAITING} AND turn < {_SET_ASIDE} ORDER BY turn, seq
    """
    offered, chosen, too_large = attrs.evolve(account), [], []
    stalled: dict[str, Amounts] = {}
    for wait_id, text in tx.execute(query, (account.account_id,)):
        fields, outermost = json.loads(text)
        need = Need(*fields)
        if not lacks_room(offered, need):
            offered.reserved = amounts.plus(offered.reserved, need.reserve)
            chosen.append(wait_id)
        elif is_used_up(account, need):
            too_large.append(wait_id)
            if is_used_up(account, Need({}, {})):
                break
        elif need.enclosing:
            stalled[outermost] = need.enclosing
        else:
            break
    waits.end(tx, chosen)
    if too_large:
        these = "wait_id IN (SELECT value FROM json_each(?))"
        update = f"UPDATE waits SET turn = turn + {_SET_ASIDE} WHERE {these}"
        tx.write(update, (json.dumps(too_large),))
    # If all that is reserved belongs to steps that wait here themselves, none will be given back.
    to_come = amounts.minus(account.reserved, amounts.total(stalled.values()))
    if too_large or (stalled and not chosen and not to_come):
        _tell(tx, account)


def _tell(tx: Transaction, account: Account) -> None:
    """No notify policy silences this, since the work would then wait for ever."""
    if not account.told and (task := families.latest_try(tx, account.account_id)):
        account.told = True
        tx.shared(Accounts).changed(account)
        task = tx.adjust(task, revision=task.revision + 1)  # which is in the notice's key
        notice = wording.out_of_budget(task, account.spent, account.budget)
        notices.post(tx, notice, wording.channel_of(task))
