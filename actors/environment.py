"""All that a host takes from the machine: the time, chance, and a way to block."""

from __future__ import annotations

import contextvars
import functools
import random
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

import trio

from creche.actors import threads
from creche.actors.asyncio_bridge.application import application_bridge
from creche.model.values import allowance
from creche.storage.db.ledger import Ledger
from creche.storage.db.writer import Committed

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
Args = TypeVarTuple("Args")

_POLL = 0.05


class Environment:
    """The real machine. `creche.testing` stands a simulated one in its place."""

    #: The SQLite VFS to open the ledger with.
    vfs: str | None = None

    def __init__(self) -> None:
        self.random = random.Random()

    def now(self) -> int:
        """The wall clock, in epoch milliseconds. It is called from any thread."""
        return time.time_ns() // 1_000_000

    def reserve(self) -> AbstractContextManager[None]:
        """Entered for the life of each host. It keeps what `run` needs in order never to fail."""
        return threads.keep_spare()

    async def run(self, blocking: Callable[[], T]) -> T:
        """Run ``blocking`` off the loop, to its end. Cancellation does not cut the wait short."""
        return await threads.run(blocking)

    async def commit(self, transaction: Callable[[], Committed]) -> Committed:
        """Like `run`, for a write transaction."""
        return await self.run(transaction)

    async def convert(self, work: Callable[[*Args], T], *args: *Args) -> T:
        """Write or read values: at once, or on a thread if they turn out to be large.

        ``work`` may be begun twice. This is no checkpoint, and a cancel does not cut it short.
        """
        try:
            return allowance.within(work, *args)
        except allowance.Exceeded:
            pass
        context = contextvars.copy_context()
        with trio.CancelScope(shield=True):
            async with self._converting:
                result = await self.run(lambda: context.run(work, *args))
        return result

    @functools.cached_property
    def _converting(self) -> trio.Lock:
        """One at a time: more threads would finish no sooner, and each would delay the loop."""
        return trio.Lock()

    def host_named(self, host_id: str) -> None:
        """Told the host's id before the host opens. Only a simulation has a use for it."""

    def observe(self, call: Awaitable[T], kind: str, name: str, *inputs: object) -> Awaitable[T]:
        """Each body, each call of one and each signal goes through this, for a simulation."""
        return call

    async def run_asyncio(self, task_status: trio.TaskStatus[asyncio.AbstractEventLoop]) -> None:
        """Provide the loop for asyncio bodies, until cancelled."""
        # asyncio is slow to import.
        from creche.actors.asyncio_bridge.asyncio_thread import open_asyncio_thread

        if (application := application_bridge()) is not None:
            task_status.started(application.loop)
            return
        async with open_asyncio_thread() as loop:
            task_status.started(loop)
            await trio.sleep_forever()

    async def watch(self, ledger: Ledger, on_change: Callable[[], None]) -> None:
        """Call ``on_change`` soon after any process commits, until cancelled."""
        token, stop = trio.lowlevel.current_trio_token(), threading.Event()

        def tell() -> None:
            token.run_sync_soon(on_change, idempotent=True)

        job = threads.ThreadJob(lambda: ledger.poll(tell, period=_POLL, stop=stop))
        while True:
            try:
                job.start()
                break
            except RuntimeError:
                # Polling would take the spare thread for good. Until it has one, assume a change.
                on_change()
            await trio.sleep(_POLL)
        try:
            await job.done.wait()
        finally:
            stop.set()
            with trio.CancelScope(shield=True):
                await job.done.wait()
        job.result.unwrap()
