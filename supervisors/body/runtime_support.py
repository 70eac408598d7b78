"""What a runtime, such as the one for commands, needs from the task that it runs in."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator

import trio

from creche.model import validation
from creche.model.journal import Key
from creche.model.processes import ProcessTree
from creche.model.transitions import Note
from creche.storage import process_trees
from creche.supervisors.body import admission
from creche.supervisors.body.run import Run, Try, current_try


class Supervision:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._registry = run.registry
        self._actor = run.actor
        self._task_id = run.actor.record.task_id

    @property
    def has_stream(self) -> bool:
        return not self._run.task.remote

    def new_marker(self) -> str:
        return self._run.new_id()

    async def track(self, tree: ProcessTree) -> None:
        """Commit a process tree, so that the next host can find it after a crash."""
        await self._registry.commit_retrying(
            lambda tx: process_trees.track(tx, self._task_id, tree)
        )

    async def untrack(self, tree: ProcessTree, *, stopped: bool) -> None:
        """Forget a tree. If it has not ``stopped``, the task's record says so for good."""
        await self._registry.commit_retrying(
            lambda tx: process_trees.untrack(tx, self._task_id, tree, stopped=stopped)
        )

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """Hold the task's lane slot, except during a wait that is begun inside.

        Outside any step it is admitted as a step is, and has a place of its own in the stream.
        """
        run, slot = self._run, self._actor.slot
        if (this := run.innermost_try()) is not None:
            work = await slot.begin_work()
        else:
            this = Try(run, Key("process", "(process)", run.bare_work), None)
            run.bare_work += 1
            work = await admission.begin(this, None)
            while admission.is_overtaken(this):
                slot.end_work(work)
                work = await admission.begin(this, None)
        token = current_try.set(this)
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            yield
        finally:
            current_try.reset(token)
            slot.end_work(work)

    def kill_at(self) -> float:
        """When to send KILL, on trio's clock, if TERM is sent now."""
        return self._actor.kill_at()

    def touch(self) -> None:
        """Reset the idle timeout, with no commit."""
        self._actor.slot.touch()

    async def set_child_session(self, key: str) -> None:
        key = validation.name(key, "a child session's key")
        change = Note("child_session", {"child_session_key": key}, key)
        await self._registry.commit_retrying(lambda tx: tx.apply(tx.held(self._task_id), change))
