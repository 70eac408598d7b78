"""Tasks of a remote lane: spawned like any other, and from then on reported by their `Remote`."""

from collections.abc import Sequence

import attrs

from creche.model import text
from creche.model.enums import Status
from creche.model.journal import Entry
from creche.model.task import Outcome, Owner, TaskRow
from creche.model.transitions import HandOver, Note, Progress, RemoteRetry
from creche.storage import journal_entries, notices, remote_budgets, remote_requests, reported
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction
from creche.storage.tasks import after_run, finish, payloads
from creche.storage.tasks.retention import IRREGULAR


def unfinished(db: Source) -> tuple[list[TaskRow], list[TaskRow]]:
    """Those that are active, and those that were cancelled while nobody could reach them."""
    active = f"INDEXED BY tasks_reported WHERE {reported.ELSEWHERE} AND remote"
    unconfirmed = f"INDEXED BY tasks_irregular WHERE {IRREGULAR} AND remote AND stop_unconfirmed"
    return list(rows.select(db, active)), list(rows.select(db, unconfirmed))


def unfetched(db: Source) -> list[str]:
    """Those that have ended, and whose journals are not in the ledger. It reads every task."""
    query = f"""
        SELECT task_id FROM tasks AS t WHERE remote AND ended_at IS NOT NULL AND NOT EXISTS (
            SELECT 1 FROM journal WHERE task_id = t.task_id AND kind = '{payloads.FETCHED}')
    """
    return [task_id for (task_id,) in db.execute(query)]


def owned_by(db: Source, owner: Owner) -> list[TaskRow]:
    return list(rows.select(db, "WHERE scope_kind = ? AND owner_key = ? AND +remote", owner))


def keep_journal(tx: Transaction, task_id: str, fetched: Sequence[Entry] | None) -> None:
    """Store what a task's `Remote` recorded, or with ``None``, that this is not known."""
    if (record := tx.task(task_id)) is None:
        return
    if fetched is None:
        tx.write("DELETE FROM journal WHERE task_id = ? AND kind = ?", (task_id, payloads.FETCHED))
        return
    for entry in fetched:
        journal_entries.put(tx, task_id, entry)
    remote_requests.give_back_unread(tx, record, fetched)
    remote_budgets.count_journalled(tx, record, fetched)
    payloads.put(tx, task_id, payloads.FETCHED, "true")


def handed_over(tx: Transaction, task_id: str) -> None:
    """Record that the `Remote` has the task. It is not started again, even if that forgets it."""
    if (record := tx.task(task_id)) and record.run_at is None:
        tx.apply(record, HandOver())


def report(
    tx: Transaction, task_id: str, progress: str | None, attempt: int, started_at: int | None
) -> None:
    """Record whatever is new in a report. Every host that follows the task sends the same ones."""
    record = tx.task(task_id)
    if record is None or not record.active or record.verdict is not None:
        return
    record = _taken_up(tx, record)
    if record.status is Status.QUEUED:
        reported.start(tx, record, _plausible(tx, record, started_at), Progress(), None)
    if attempt > record.attempt:
        tx.apply(record, RemoteRetry(attempt))
    if progress is not None and text.summary(text.detail(progress)) != record.progress_summary:
        notices.progress(tx, record, Progress(progress))


def decline(tx: Transaction, task_id: str, why: str) -> None:
    """A worker has left the task for one that can run it."""
    record = tx.task(task_id)
    if record is not None and record.active and record.unreadable != (said := text.detail(why)):
        tx.apply(record, Note("declined", {"unreadable": said}, said))


def _taken_up(tx: Transaction, record: TaskRow) -> TaskRow:
    if record.unreadable is None:
        return record
    return tx.apply(record, Note("taken_up", {"unreadable": None}))


def collect(tx: Transaction, task_id: str, outcome: Outcome) -> None:
    record = tx.task(task_id)
    if record is None or not record.active or record.verdict is not None:
        return
    ended_at = _plausible(tx, record, outcome.ended_at)
    after_run.finish_run(tx, record, attrs.evolve(outcome, ended_at=ended_at), None)


def confirm_stop(tx: Transaction, task_id: str, outcome: Outcome) -> None:
    """The `Remote` has at last confirmed an unconfirmed cancel. The work ended with ``outcome``."""
    record = tx.task(task_id)
    if record is None or not record.stop_unconfirmed:
        return
    record = tx.apply(record, Note("stop_confirmed", {"stop_unconfirmed": False}))
    if outcome.status is not record.status:
        finish.note_late(tx, record, outcome)


def _plausible(tx: Transaction, record: TaskRow, moment: int | None) -> int | None:
    """Clamp a time from another machine's clock to between the task's creation and now."""
    return None if moment is None else max(record.created_at, min(moment, tx.now))
