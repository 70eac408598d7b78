"""A body's waits for other tasks. Outside a body they are plain waits.

How a task ended is in the ledger, so an entry for the wait is needed only to keep its order among
branches, to abandon it again, or to note that the body has seen a failure: a retry spawns again
just the children whose failures the body has not dealt with.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Container
from typing import TypeVar, TypeVarTuple

import trio

from creche.actors.run.slots import Waiter
from creche.model.enums import StepStatus, Waiting
from creche.model.errors import TaskFailed
from creche.model.journal import JOIN
from creche.model.task import TaskRecord, TaskRow
from creche.model.waits import Wait
from creche.storage.waits import children_of
from creche.supervisors.body.run import Run, current_run

T = TypeVar("T")
Args = TypeVarTuple("Args")


def _run() -> Run | None:
    run = current_run.get()
    return None if run is None or run.actor.ended else run


async def join(
    about: str, wait: Callable[[], Awaitable[TaskRecord | None]], *, raises: bool = False
) -> TaskRecord | None:
    """Journal ``wait``, which gives the task that ended it. ``about`` says which wait it is.

    Raises:
        TaskFailed: If it ``raises``, and that task has no result.
    """
    if (run := _run()) is None:
        ended = await wait()
        if raises and ended is not None and not ended.has_result:
            raise TaskFailed(ended)
        return ended
    return await run.environment.observe(_join(run, about, wait, raises=raises), JOIN, about)


async def _join(
    run: Run, about: str, wait: Callable[[], Awaitable[TaskRecord | None]], *, raises: bool
) -> TaskRecord | None:
    replay = run.replay
    call = await replay.begin(JOIN, "", f"|{about}", may_guess=False)
    if call.is_recorded:
        ended = None
        try:
            # Before its turn, so that no later outcome overtakes it while it reads the ledger.
            if call.entry.status is not StepStatus.ABANDONED:
                with trio.CancelScope(shield=True):
                    ended = await wait()
        except Exception:
            await replay.repeat(call, str)
            raise
        await replay.repeat(call, str)
    else:
        try:
            ended = await wait()
        except trio.Cancelled as error:
            await replay.fail(call, error)
            raise
        failed = ended is not None and not ended.has_result
        if (failed or call.branched or call.scopes) and run.actor.stopping is None:
            status = StepStatus.FAILED if failed else StepStatus.SUCCEEDED
            await replay.finish(call, status, ended and ended.task_id)
        else:
            replay.skip(call)
    if raises and ended is not None and not ended.has_result:
        raise replay.blame(call, TaskFailed(ended))
    return ended


def addresses(awaited: Collection[TaskRow]) -> list[str]:
    """The addresses for the rows of a wait. One serves for all the body's own children."""
    run = current_run.get()
    if run is None or len(awaited) == 1:
        return [task.task_id for task in awaited]
    me = run.task.task_id
    found = (
        children_of(me) if task.parent_task_id == me else task.task_id
        for task in awaited
        if task.active
    )
    return list(dict.fromkeys(found))


async def parked(
    name: str | None,
    tasks: Container[str],
    rows: Collection[str],
    ready: Callable[[], bool],
    until: Callable[[], Awaitable[None]],
) -> None:
    if (run := _run()) is None:
        await until()
    else:
        run.actor.caught_up()
        wait = Wait(id=run.new_id(), on=Waiting.CHILDREN, name=name)
        await (run.task.host or run.actor.slot).park(Waiter(wait, ready, tasks, rows), until)


async def following(task: TaskRow, changed: trio.Event) -> None:
    """Wait for more of a task's stream. A body gives up its slot, unless that task has one."""
    if (run := _run()) is None or (task.holder is not None and task.waiting_on is None):
        await changed.wait()
        return
    # As a piece of work it is never unloaded, which would hold back the chunks until the end.
    work, ids = await run.actor.slot.begin_work(), (task.task_id,)
    try:
        await parked(task.short_id, ids, ids, changed.is_set, changed.wait)
    finally:
        run.actor.slot.end_work(work)


async def briefly(call: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    run = _run()
    return await (call(*args) if run is None else run.actor.slot.attend(call, *args))
