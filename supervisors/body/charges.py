"""``ctx.charge``.

A replay does not enter a step that has ended, so a charge inside one is simply counted. A charge by
the body itself is made again in every replay, and so has an entry in the journal.
"""

from __future__ import annotations

import trio

from creche.model import amounts
from creche.model.amounts import Amounts
from creche.model.enums import StepStatus
from creche.model.errors import InvalidInput
from creche.model.journal import CHARGE, Entry
from creche.model.values import digest as digests
from creche.storage import accounts, journal_entries
from creche.storage.db.transaction import Transaction
from creche.supervisors.body import remote_budgets
from creche.supervisors.body.run import Run, Try


async def in_step(this: Try, spent: Amounts) -> None:
    with trio.CancelScope(shield=True):
        await commit_charge(this.run, spent, this, None)


async def in_body(run: Run, spent: Amounts) -> None:
    replay = run.replay

    async def commit(entry: Entry) -> Entry:
        await commit_charge(run, spent, None, entry)
        return entry

    with trio.CancelScope(shield=not replay.suspending):
        call = await replay.begin(CHARGE, "", digests.of_inputs([sorted(spent.items())]))
        if call.is_recorded:
            return await replay.repeat_or_raise(call, lambda _: None)
        try:
            await replay.finish(call, StepStatus.SUCCEEDED, None, commit=commit)
        except InvalidInput as error:
            await replay.fail(call, error)
            raise
    return None


async def commit_charge(run: Run, spent: Amounts, inside: Try | None, entry: Entry | None) -> None:
    """Commit a charge and, with it, the ``entry`` that keeps it from being made again."""
    task_id, charge_id = run.task.task_id, run.new_id()
    step, reservations = (inside.key.label, inside.reservations()) if inside else (None, ())

    def charge(tx: Transaction, again: bool) -> None:
        # What a step has spent counts even if its task has ended without it.
        task = tx.task(task_id) if entry is None else tx.held(task_id)
        if task is not None and not (again and accounts.was_charged(tx, task, charge_id)):
            accounts.charge(tx, task, charge_id, spent, step, reservations)
            if entry is not None:
                journal_entries.record(tx, task, entry)

    if run.task.remote:
        await remote_budgets.charge(run, spent, inside, entry)
    else:
        await run.commit(charge)
    if run.tracer is not None:
        run.tracer.charged(run.actor.record.public(), amounts.public(spent))
