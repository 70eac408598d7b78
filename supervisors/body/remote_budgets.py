"""``ctx.charge``, and the admission of steps under a budget, on a remote worker.

A charge is journalled, so it reaches the ledger with the journal at the latest. Under a budget,
each step asks the host first, and each charge waits until the host has counted it.
"""

from __future__ import annotations

import trio

from creche.actors.run.slots import Waiter
from creche.model.amounts import Amounts
from creche.model.enums import Waiting
from creche.model.journal import Entry
from creche.model.waits import Wait
from creche.supervisors.body.remote_waits import host_of, journal_of
from creche.supervisors.body.run import Run, Try


async def charge(run: Run, spent: Amounts, inside: Try | None, entry: Entry | None) -> None:
    host_of(run, "charge")
    step, reservations = (inside.key.label, inside.reservations()) if inside else (None, ())
    given = {"id": run.new_id(), "spent": spent, "step": step, "reservations": reservations}
    await journal_of(run).record_charge(given, *([] if entry is None else [entry]))


async def admit(this: Try) -> None:
    """Wait until every budget over the task has room for the step."""
    run, request_id = this.run, this.run.new_id()
    host = host_of(run, "step under a budget")
    await trio.lowlevel.checkpoint_if_cancelled()
    number = await journal_of(run).run_number()

    async def ask() -> None:
        await host.request(
            "admit",
            request_id,
            id=request_id,
            run=number,
            reserve=this.reserve,
            within=this.reservations(),
            cleanup=run.actor.stopping is not None,
        )

    try:
        await host.park(Waiter(Wait(id=request_id, on=Waiting.BUDGET)), ask)
    except trio.Cancelled:
        release(run, request_id)
        raise
    this.admission = request_id


def release(run: Run, request_id: str) -> None:
    """Give back a step's reservation, or its place among those that wait for the budget."""
    host = host_of(run, "step under a budget")

    async def tell() -> None:
        with run.actor.grace.settling():
            await host.post("release", request_id, id=request_id)

    host.start_soon(tell)
