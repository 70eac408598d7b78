"""Act on the outcome of a run: retry, requeue or unload the task, or else end it.

`creche.model.end_of_run` chooses among these. Here the choice meets what only the ledger knows: a
cancel that was requested meanwhile, and children that are still active.
"""

from __future__ import annotations

from collections.abc import Callable

import attrs

from creche.model.end_of_run import overruled
from creche.model.enums import Status
from creche.model.task import Outcome, TaskRow
from creche.model.transitions import (
    Backoff,
    Decline,
    Requeue,
    Unload,
)
from creche.storage import accounts, waits
from creche.storage.db.transaction import Transaction
from creche.storage.tasks import cancel, finish

#: An event that keeps a task active after a run, or ``None`` to end it.
Instead = Requeue | Backoff | Decline | Unload | None


def conclude(
    tx: Transaction,
    run: TaskRow,
    outcome: Outcome,
    instead: Callable[[Transaction, TaskRow], Instead],
    *,
    late: bool,
) -> None:
    """Record the end of a run on this host. ``instead`` says whether the task goes on.

    ``late`` means that the task may have been ended without waiting for this run, and the outcome
    then goes in its history. Otherwise, an ended task means that an earlier try of this commit
    succeeded, and nothing is written.
    """
    record = tx.task(run.task_id)
    if record is None:
        return
    if record.holder == tx.host and record.claims == run.claims:
        finish_run(tx, record, outcome, instead(tx, record))
    elif late and not record.active:
        finish.note_late(tx, record, outcome)


def finish_run(tx: Transaction, record: TaskRow, outcome: Outcome, instead: Instead) -> TaskRow:
    """Apply ``instead``, unless a cancel or an unconfirmed stop forbids another run; else end."""
    if isinstance(instead, Backoff):
        waits.forget_unjournalled(tx, record)  # or it would be offered room that it cannot use
    # One that is unloaded was offered no room, or it would have had to ask again.
    if record.has_reserved or (record.budgeted and not isinstance(instead, Unload)):
        accounts.release_all(tx, record)
    if isinstance(instead, Unload) and record.cancel_requested_at is not None and instead.cleans_up:
        cancel.stop_if_unattended(tx, tx.apply(record, instead))
        return tx.latest(record)
    if record.cancel_requested_at is not None:
        # Work that finished before it heard of the cancel keeps its result.
        agreed = outcome.status is Status.CANCELLED and outcome.error == record.cancel_reason
        if not agreed and outcome.status not in (Status.SUCCEEDED, Status.TIMED_OUT):
            outcome = attrs.evolve(
                outcome, status=Status.CANCELLED, error=record.cancel_reason, reason=None
            )
    elif instead is not None and not (outcome.unconfirmed or record.stop_unconfirmed):
        return tx.apply(record, instead)
    return end(tx, record, outcome)


def end(tx: Transaction, record: TaskRow, outcome: Outcome, *, at: int | None = None) -> TaskRow:
    """End a task now or, if it has children left, as soon as they have ended."""
    record = tx.latest(record)
    if not record.open_children:
        return finish.end_now(tx, record, outcome, at)
    finish.hold(tx, record, outcome)
    if outcome.status is not Status.SUCCEEDED:
        reason = f"Its parent task ended {outcome.status}."
        cancel.cancel_children(tx, record, reason)
    return tx.latest(record)


def time_out_waiting(tx: Transaction, record: TaskRow) -> None:
    """A parent's time ran out while it waited for its children."""
    error = f"Timed out after {record.timeout:g} s, waiting for its children."
    end(
        tx,
        record,
        overruled(finish.held_outcome(tx, record), Outcome(Status.TIMED_OUT, error=error)),
    )
