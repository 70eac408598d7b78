"""Read what tasks and sessions have been charged, for the status, the board and the listings."""

from __future__ import annotations

import json
from collections.abc import Iterable

from creche.model.task import Owner
from creche.storage import accounts
from creche.storage.db.ledger import Source


def of_tasks(db: Source, task_ids: Iterable[str]) -> dict[str, dict[str, float]]:
    """By id, each task's total with its retries and descendants. One with none has no entry."""
    query = """
        SELECT task_id, account_id FROM json_each(?) CROSS JOIN tasks ON task_id = value
        CROSS JOIN accounts ON account_id = coalesce(first_try, task_id)
    """
    account_of = dict(db.execute(query, (json.dumps(list(task_ids)),)))
    spent = accounts.spent_in(db, account_of.values())
    return {task_id: spent[account] for task_id, account in account_of.items() if account in spent}


def of_owner(db: Source, owner: Owner | None) -> dict[str, float]:
    """A session's total or, with no owner, the ledger's."""
    account = accounts.LEDGER if owner is None else accounts.of_session(owner)
    return accounts.spent_in(db, [account]).get(account, {})
