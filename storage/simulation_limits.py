"""The queries with which a simulation checks budgets, rates, pauses, lanes and streams."""

import json
from typing import NamedTuple

from creche.model.amounts import Amounts
from creche.storage.db.ledger import Source


class Standing(NamedTuple):
    """What may hold a task back, and what it holds."""

    #: The id of its first try, which names its account.
    account: str
    lane: str | None
    in_slot: bool
    claims: int
    start_at: int | None
    reservations: int
    #: The budget of its own account, as JSON.
    budget: str | None


class HeldStep(NamedTuple):
    task_id: str
    kind: str
    #: The account or the rate that it waits for.
    address: str
    #: Its wait is over, and it has yet to ask again.
    woken: bool
    reserve: Amounts


def parsed(text: str | None) -> Amounts:
    return json.loads(text) if text else {}


def standing(db: Source, task_id: str) -> Standing:
    query = """
        SELECT coalesce(first_try, task_id), lane, holder IS NOT NULL AND waiting_on IS NULL,
            claims, start_at, (SELECT count(*) FROM reservations WHERE task_id = ?1),
            (SELECT budget FROM accounts WHERE account_id = coalesce(first_try, ?1))
        FROM tasks WHERE task_id = ?1
    """
    [found] = db.execute(query, (task_id,))
    return Standing(*found)


def lineage(db: Source, task_id: str) -> list[str]:
    """The first tries of a task and of its ancestors, as far as none has been pruned."""
    query = """
        WITH RECURSIVE line (id) AS (
            SELECT ? UNION SELECT parent_task_id FROM line CROSS JOIN tasks ON task_id = id)
        SELECT coalesce(first_try, task_id) FROM line CROSS JOIN tasks ON task_id = id
    """
    return [first for (first,) in db.execute(query, (task_id,))]


def accounts_over(db: Source, task_id: str) -> list[str]:
    """The accounts that the ledger has over a task or any of its ancestors."""
    query = """
        WITH RECURSIVE line (id) AS (
            SELECT value FROM json_each(?) UNION
            SELECT parent FROM line CROSS JOIN accounts ON account_id = id WHERE parent NOT NULL)
        SELECT id FROM line
    """
    return [found for (found,) in db.execute(query, (json.dumps(lineage(db, task_id)),))]


def spent(db: Source, account_id: str) -> Amounts:
    query = "SELECT max(spent) FROM accounts WHERE account_id = ?"
    [(text,)] = db.execute(query, (account_id,))
    return parsed(text)


def all_spent(db: Source) -> dict[str, Amounts]:
    query = "SELECT account_id, spent FROM accounts"
    return {account_id: parsed(text) for account_id, text in db.execute(query)}


def purges(db: Source) -> int:
    """A number that rises with each commit of a purge."""
    query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'rewrites_due'"
    [(number,)] = db.execute(query)
    return int(number)


def reservations(db: Source) -> list[tuple[str, Amounts]]:
    query = "SELECT task_id, amounts FROM reservations"
    return [(task_id, parsed(text)) for task_id, text in db.execute(query)]


def accounts_with_reservations(db: Source) -> list[str]:
    query = "SELECT account_id FROM accounts WHERE reserved IS NOT NULL"
    return [account_id for (account_id,) in db.execute(query)]


def paused_by_name(db: Source) -> set[str]:
    query = "SELECT coalesce(first_try, task_id) FROM tasks WHERE pause_root"
    return {first for (first,) in db.execute(query)}


def is_marked_paused(db: Source, task_id: str) -> bool:
    query = "SELECT 1 FROM tasks WHERE task_id = ? AND paused_at IS NOT NULL"
    return bool(list(db.execute(query, (task_id,))))


def held_steps(db: Source) -> list[HeldStep]:
    """Oldest first."""
    query = """
        SELECT task_id, kind, address, state = 'over', need -> 0 -> 0 FROM waits
        WHERE kind IN ('budget', 'rate', 'pause') AND state != 'closed' ORDER BY turn, seq
    """
    return [HeldStep._make((*found, parsed(need))) for *found, need in db.execute(query)]


def rate_figures(db: Source, name: str) -> tuple[int, int]:
    """Its count, and its period in milliseconds."""
    [(count, per)] = db.execute("SELECT count, per FROM rates WHERE name = ?", (name,))
    return count, per


def rate_had_room(db: Source, name: str, since: int) -> bool:
    query = """
        SELECT held_until <= ?2
            AND count > (SELECT count(*) FROM rate_starts WHERE rate = name AND at > ?2 - per)
        FROM rates WHERE name = ?1
    """
    [(room,)] = db.execute(query, (name, since))
    return bool(room)


def chunks(db: Source, task_id: str) -> list[tuple[str | None, bool, str]]:
    """Each row's step, whether that begins again there, and its values as lines of JSON."""
    query = "SELECT step, restart, lines FROM chunks WHERE task_id = ? ORDER BY cursor"
    return list(db.execute(query, (task_id,)))
