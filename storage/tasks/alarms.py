"""Deadlines of the tasks that no host holds: a later start, a sleep, a backoff or a timeout.

A task that a host holds has its timers in that host's memory. For any other, the deadline is in
its row, and whichever host is open when it passes acts on it here.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import attrs

from creche.model.enums import Status, Waiting
from creche.model.task import TaskRow
from creche.model.transitions import Wake
from creche.storage import rates, uptime, waits
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction
from creche.storage.tasks import after_run, cancel, later_starts

#: The most tasks that one commit wakes. The loop then begins to replay them all in one turn.
_SLICE = 32
_ALARMED = "WHERE wake_at IS NOT NULL AND holder IS NULL"


def next_alarm(db: Source) -> int | None:
    first = next((record.wake_at for record in _alarmed(db)), None)
    moments = (first, uptime.next_expiry(db), rates.next_due(db))
    return min((moment for moment in moments if moment is not None), default=None)


def ring_alarms(tx: Transaction) -> None:
    """Deal with a few of the tasks that no host holds and whose time has come."""
    due = itertools.takewhile(lambda task: (task.wake_at or 0) <= tx.now, _alarmed(tx))
    for record in map(tx.latest, list(itertools.islice(due, _SLICE))):
        if record.unloaded:
            waits.wake(tx, record)
        elif record.verdict is Status.SUCCEEDED:
            after_run.time_out_waiting(tx, record)
        elif record.cancel_requested_at is not None:
            cancel.stop_if_unattended(tx, attrs.evolve(record, cleans_up=False))
        elif record.waiting_on is Waiting.BACKOFF:
            tx.apply(record, Wake())
        elif record.waiting_on is Waiting.START:
            later_starts.release(tx, record)
    expired = "WHERE expires_at IS NOT NULL AND expires_at <= ? ORDER BY expires_at LIMIT ?"
    for record in tx.tasks(expired, (uptime.at(tx, tx.now), _SLICE)):
        waits.wake(tx, record)
    rates.review_due(tx)


def has_work_ahead(tx: Transaction) -> bool:
    """Whether an alarm is due now, or a task that failed on this host has yet to be tried again."""
    query = "SELECT 1 FROM tasks WHERE waiting_on = 'backoff' AND holder IS NULL AND queued_by = ?"
    due = next_alarm(tx)
    return (due is not None and due <= tx.now) or rows.exists(tx, query, (tx.host,))


def _alarmed(db: Source) -> Iterator[TaskRow]:
    return rows.select(db, f"{_ALARMED} ORDER BY wake_at")
