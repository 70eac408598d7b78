"""Delete all that a session has.

SQLite leaves old copies of rows in free pages, in the gaps of pages that are in use, and in the
WAL. So a purge also marks the ledger as due for a *rewrite*, which `Ledger.rewrite` makes. The mark
stays until that is done, so after a crash the next sweep does it.
"""

from __future__ import annotations

from creche.model.enums import Scope
from creche.model.task import Origin, Owner, TaskRow
from creche.storage import accounts, notices, rates
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import JOBS, Transaction
from creche.storage.tasks import cancel, queries, retention

_OWNED = "WHERE scope_kind = ?1 AND owner_key = ?2"
_PER_COMMIT = 100


def count(db: Source, owner: Owner) -> dict[str, int]:
    query = f"""
        SELECT (SELECT count(*) FROM tasks {_OWNED}), (SELECT count(*) FROM jobs {_OWNED}),
            (SELECT count(*) FROM flows WHERE ?1 = 'session' AND owner_key = ?2),
            (SELECT count(*) FROM accounts WHERE account_id = ?3)
    """
    [found] = db.execute(query, (*owner, accounts.of_session(owner)))
    return dict(zip(("tasks", "jobs", "flows", "usage totals"), found, strict=True))


def stop(tx: Transaction, owner: Owner) -> list[TaskRow]:
    """Remove the session's jobs and cancel its work. Gives the tasks that were active."""
    tx.write(f"DELETE FROM jobs {_OWNED}", owner)
    tx.changes.notify(JOBS)
    return cancel.reset_session(tx, owner)


def delete_some(tx: Transaction, owner: Owner) -> bool | None:
    """Gives whether any task is left; or ``None`` if one is active, and must be stopped first."""
    if queries.active_of(tx, owner):
        return None
    tx.write("INSERT INTO rewrites_due DEFAULT VALUES")
    # The newest first, so that no task outlives its parent.
    ids = f"SELECT task_id FROM tasks {_OWNED} ORDER BY created_at DESC LIMIT {_PER_COMMIT}"
    some = tx.tasks(f"WHERE task_id IN ({ids})", owner)
    retention.remove(tx, some)
    for origin in {task.requester_origin for task in some if task.requester_origin}:
        _forget_errors(tx, origin)
    rates.forget_tasks(tx, [task.task_id for task in some])
    if len(some) == _PER_COMMIT:
        return True
    notices.drop_all(tx, owner)
    accounts.close_session(tx, owner)
    if owner.scope is Scope.SESSION:
        tx.write("DELETE FROM flows WHERE owner_key = ?", (owner.key,))
    return False


def _forget_errors(tx: Transaction, origin: Origin) -> None:
    """Its row may quote a channel's errors. Other sessions may share it, so its hold stays."""
    tx.write(
        """
        UPDATE recipients SET held_for = NULL, gone = iif(gone IS NULL, NULL, 'it is gone')
        WHERE channel = ? AND recipient = ?
        """,
        (origin.channel, notices.recipient_of(origin)),
    )


def rewrite_due(db: Source) -> int | None:
    """A number to pass to `rewritten`, if a rewrite is due."""
    [(number,)] = db.execute("SELECT max(seq) FROM rewrites_due")
    return None if number is None else int(number)


def rewritten(tx: Transaction, number: int) -> None:
    tx.write("DELETE FROM rewrites_due WHERE seq <= ?", (number,))
