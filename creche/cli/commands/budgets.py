"""``creche usage``, ``creche budget`` and ``creche rates``."""

import decimal
import re
from collections.abc import Mapping
from typing import NamedTuple

from creche.cli.formatting import instant
from creche.cli.invocation import Cli
from creche.cli.tables import show_table
from creche.cli.terminal import say, say_json
from creche.cli.tokens import task_named
from creche.model import amounts, validation
from creche.model.admission import Account
from creche.model.enums import Scope
from creche.model.errors import InvalidInput
from creche.model.reports.as_json import as_json
from creche.model.task import Owner, TaskRow
from creche.storage import accounts
from creche.storage import rates as stored_rates
from creche.storage.db.ledger import Source

_CAP = re.compile(r"([^=]+?)\s*=\s*(\S+)\s*")
# A comma is taken only where it cannot be a decimal one.
_NUMBER = re.compile(r"(\d[\d_]*|[1-9]\d{0,2}(,\d{3}){2,}|(?=\.\d))(\.\d*)?(e[-+]?\d{1,2})?")


class Spending(NamedTuple):
    spent: Mapping[str, float]
    budget: Mapping[str, float]


def spending_of(db: Source, account_id: str) -> Spending:
    account = accounts.get(db, account_id) or Account(account_id, None)
    return Spending(amounts.public(account.spent), amounts.public(account.budget))


def usage(
    token: str | None = None, /, *, session: str | None = None, json: bool = False, cli: Cli
) -> None:
    """Show what a task and its descendants have been charged; or a session; or all sessions.

    Args:
        token: A task's id, short id or run id, or a session key for its newest task.
        session: A session's key, for the total of all its tasks.
        json: Print JSON.
    """
    if token is not None and session is not None:
        raise InvalidInput("give a task or --session, not both")

    def query(db: Source) -> Spending:
        if token is not None:
            return spending_of(db, task_named(db, token).first_id)
        if session is None:
            return spending_of(db, accounts.LEDGER)
        owner = Owner(Scope.SESSION, validation.name(session, "--session"))
        return spending_of(db, accounts.of_session(owner))

    _show(cli.read(query), json=json)


async def budget(token: str, /, *caps: str, json: bool = False, cli: Cli) -> None:
    """Show a task's budget, or change it in some units. The others stay as they are.

    Args:
        token: A task's id, short id or run id, or a session key for its newest task.
        caps: Such as usd=5 or tokens=200000. With usd=none, that unit has no cap.
        json: Print JSON.
    """
    changes = parse_caps(*caps)

    def query(db: Source) -> tuple[TaskRow, Spending]:
        task = task_named(db, token)
        return task, spending_of(db, task.first_id)

    task, before = cli.read(query)
    if changes:
        merged = {**before.budget, **changes}
        async with cli.open_host() as host:
            await host.set_budget(task.task_id, {u: n for u, n in merged.items() if n is not None})
    _show(cli.read(lambda db: spending_of(db, task.first_id)), json=json)


def parse_caps(*typed: str) -> dict[str, decimal.Decimal | None]:
    """``unit=amount`` pairs, where the amount ``none`` gives ``None``."""
    text, caps = " ".join(typed).strip().casefold(), dict[str, decimal.Decimal | None]()
    if _CAP.sub("", text):
        raise InvalidInput(f"write a budget as unit=amount, as in usd=5; got {text!r}")
    for unit, amount in _CAP.findall(text):
        amount = amount.removesuffix(",")
        if unit in caps:
            raise InvalidInput(f"the budget names the unit {unit!r} twice")
        if amount != "none" and not _NUMBER.fullmatch(amount):
            raise InvalidInput(
                f"the budget for {unit} must be a number such as 2.50 or 1500, with no sign or "
                f"comma, or none; got {amount!r}"
            )
        caps[unit] = None if amount == "none" else decimal.Decimal(re.sub("[,_]", "", amount))
    return caps


def rates(*, json: bool = False, cli: Cli) -> None:
    """List the rates, with how many steps have started in each lately and how many wait.

    Args:
        json: Print JSON.
    """
    found = cli.read(lambda db: stored_rates.reports(db, cli.now()))
    if json:
        say_json({"count": len(found), "rates": list(map(as_json, found))})
        return
    say(f"Rates: {len(found)}")
    show_table(
        {
            "Rate": [report.name for report in found],
            "Started": [str(report.started) for report in found],
            "Waiting": [str(report.waiting) for report in found],
            "Held until": [instant(report.held_until) for report in found],
            "Allows": [f"{r.rate.count} in {r.rate.per:g}s" for r in found],
        }
    )


def _show(spending: Spending, *, json: bool) -> None:
    if json:
        say_json({"usage": spending.spent, "budget": spending.budget})
        return
    say(f"Usage: {amounts.in_words(spending.spent) or 'none'}")
    if spending.budget:
        say(f"Budget: {amounts.in_words(spending.budget)}")
