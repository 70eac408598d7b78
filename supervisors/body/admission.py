"""Before a step or a command starts: ask the ledger if it may, and park until it does."""

from __future__ import annotations

import trio

from creche.actors.run.slots import Waiter, Work
from creche.model.admission import hold_asked_by
from creche.model.validation import millis
from creche.model.waits import Wait
from creche.storage import accounts, admission
from creche.storage.admission import Admitted, Request
from creche.storage.db.transaction import Transaction
from creche.storage.rates import Rates
from creche.supervisors.body import remote_budgets
from creche.supervisors.body.run import Try


async def begin(this: Try, path: str | None) -> Work:
    """Begin a piece of work once it is admitted. Afterwards, call `settle` and end the work."""
    actor, host = this.run.actor, this.run.task.host
    if host is not None:
        if host.budgeted:  # with no budget over it, a reservation has nothing to hold
            await remote_budgets.admit(this)
        return await actor.slot.begin_work(path)
    while True:
        work = await actor.slot.begin_work(path)
        if this.thread is not None:
            try:
                await this.thread.take()
            except BaseException:
                actor.slot.end_work(work)
                raise
        # Most steps need no commit: the task's own record shows that nothing can hold them.
        if not (this.rate or this.reserve or actor.record.budgeted or actor.record.paused):
            return work
        request_id = this.run.new_id()
        with actor.slot.expecting(request_id) as over:
            try:
                answer = await this.run.environment.observe(_ask(this, request_id), "ask", "", this)
            except BaseException:
                _step_back(this, work)
                raise
            if isinstance(answer, Admitted):
                this.admission, this.start_by = request_id, answer.start_by
                return work
            _step_back(this, work)
            await actor.slot.park(Waiter(answer, over.is_set), over.wait)


def _step_back(this: Try, work: Work) -> None:
    this.run.actor.slot.end_work(work)
    if this.thread is not None:
        this.thread.give_back()


def is_overtaken(this: Try) -> bool:
    """Whether a pause has come since it was admitted, while it waited for a commit."""
    actor = this.run.actor
    return actor.record.paused and actor.stopping is None


def started(this: Try) -> None:
    """Its function is about to be called. If that is late, its rate must count from now."""
    rate, start_id, was = this.rate, this.admission, this.start_by
    if rate and start_id and was is not None and (now := this.run.clock.now()) >= was:
        this.run.registry.post_ahead(
            lambda tx: tx.shared(Rates).redate(rate, start_id, was, now + 1)
        )


def settle(this: Try, error: BaseException | None = None) -> None:
    """Its function has returned or raised ``error``. This commits no later than its outcome."""
    run, rate, reservation = this.run, this.rate, this.reservation
    this.admission = None
    if this.thread is not None:
        this.thread.give_back()
    if rate is not None and error and (seconds := hold_asked_by(error)):
        until = run.clock.now() + millis(seconds)
        run.registry.post_ahead(lambda tx: tx.shared(Rates).hold(rate, until))
    if reservation is not None and run.task.remote:
        remote_budgets.release(run, reservation)
    elif reservation is not None:
        task_id = run.task.task_id

        def release(tx: Transaction) -> None:
            if task := tx.task(task_id):
                accounts.release(tx, task, reservation)

        run.registry.post_ahead(release)


async def _ask(this: Try, request_id: str) -> Admitted | Wait:
    run = this.run
    cleanup = run.actor.stopping is not None
    request = Request(request_id, this.rate, this.reserve, this.reservations(), cleanup)

    def admit(tx: Transaction, again: bool) -> Admitted | Wait:
        return admission.admit(tx, tx.held(run.task.task_id), request, again=again)

    await trio.lowlevel.checkpoint_if_cancelled()
    # It must hear the answer, or a reservation or a wait would be left with no owner.
    with trio.CancelScope(shield=True):
        answer = await run.commit(admit)
    return answer  # noqa: RET504 - mypy takes a cancel scope to swallow errors
