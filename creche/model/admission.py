"""The one rule that says whether a step may start now: `decide`.

Three things can hold a step back, and are looked at in this order: a pause, each budget over its
task, and its rate. The rate is last so that a step which cannot start uses none of it. A step that
is held waits, as for anything else, in a row of the ledger. When the cause may have passed, the
wait is over and the step asks again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, final

import attrs

from creche.model import amounts, outcomes, validation
from creche.model.amounts import Amounts
from creche.model.enums import Waiting
from creche.model.errors import InvalidInput
from creche.model.settings import RetryAfter


@final
@attrs.frozen
class Rate:
    """No more than ``count`` steps start in any ``per`` seconds, over all hosts of a ledger."""

    count: int
    per: float = attrs.field(default=1.0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        validation.integer(self.count, "a rate's count", least=1)
        if validation.duration(self.per, "a rate's per") == 0:
            raise InvalidInput("a rate's per must be more than zero seconds")


@final
@attrs.frozen(kw_only=True)
class RateReport:
    """How one rate stands."""

    name: str
    rate: Rate
    #: The steps that have started in the last period, or have been told that they may.
    started: int
    waiting: int
    #: In epoch milliseconds, until when a `RetryAfter` holds it.
    held_until: int | None


@attrs.define
class Account:
    """What a task has spent, with its retries and its descendants; or a session; or the ledger."""

    account_id: str
    #: The account that everything here counts against too.
    parent: str | None
    spent: Amounts = attrs.field(factory=dict)
    #: Set aside by steps that are running.
    reserved: Amounts = attrs.field(factory=dict)
    budget: Amounts = attrs.field(factory=dict)
    #: The most that the budget has been, in the units that have been capped from the start.
    highest: Amounts = attrs.field(factory=dict)
    #: Its session has been told that this budget is used up.
    told: bool = False


class Need(NamedTuple):
    """What a step needs of each budget over it."""

    reserve: Amounts
    #: What the steps around it have set aside. It may use that.
    enclosing: Amounts


class Held(NamedTuple):
    on: Waiting
    #: For a budget, whose it is.
    account: Account | None = None


def decide(
    need: Need, accounts: Iterable[Account], *, paused: bool, rate_is_full: bool, cleanup: bool
) -> Held | None:
    """What holds a step back, if anything does.

    The ``cleanup`` of a task that is being stopped has only the settlement grace. So no pause
    holds it, and no budget does unless it reserves.

    Raises:
        InvalidInput: It reserves more than a whole budget.
    """
    capped = [a for a in accounts if a.budget] if need.reserve or not cleanup else []
    for account in capped:
        _require_possible(need.reserve, account)
    if paused and not cleanup:
        return Held(Waiting.PAUSE)
    # Name a budget that is used up before one that is only reserved, so that the session is told.
    for is_short in (is_used_up, lacks_room):
        for account in capped:
            if is_short(account, need):
                return Held(Waiting.BUDGET, account)
    return Held(Waiting.RATE) if rate_is_full else None


def is_used_up(account: Account, need: Need) -> bool:
    """Whether only a higher budget could let the step start."""
    return any(left < 0 for _, left in _left_after(account, need))


def lacks_room(account: Account, need: Need) -> bool:
    """Like `is_used_up`, and also while other steps have reserved what it needs."""
    reserved, enclosing = account.reserved, need.enclosing
    return any(
        left < reserved.get(unit, 0) - enclosing.get(unit, 0)
        for unit, left in _left_after(account, need)
    )


def _left_after(account: Account, need: Need) -> Iterator[tuple[str, int]]:
    for unit, cap in account.budget.items():
        # A step that reserves nothing still needs there to be some room.
        yield unit, cap - account.spent.get(unit, 0) - (need.reserve.get(unit) or 1)


def _require_possible(reserve: Amounts, account: Account) -> None:
    # Judged by the highest, so that to lower a budget holds the work and does not fail it.
    for unit, wanted in reserve.items():
        if wanted > account.highest.get(unit, wanted):
            asked, cap = (
                amounts.in_words(amounts.public({unit: n[unit]})) for n in (reserve, account.budget)
            )
            raise InvalidInput(
                f"a step reserves {asked}, which is more than the whole budget of {cap}; "
                "reserve less, or raise the budget"
            )


def start_allowance(per: int) -> int:
    """Milliseconds for which a step's start is dated ahead, since it comes after its commit."""
    return max(1, min(50, per // 100))


def hold_asked_by(error: BaseException) -> float | None:
    """The seconds for which a step's error holds its rate: a `RetryAfter`, or a 429 with one."""
    cause: Any = outcomes.first_cause(error)
    if isinstance(cause, RetryAfter):
        return cause.seconds
    # The errors of httpx and the model SDKs have a response. pydantic-ai's are like one.
    with contextlib.suppress(Exception):
        response = getattr(cause, "response", cause)
        if response.status_code == 429:
            return RetryAfter(response.headers["retry-after"]).seconds
    return None
