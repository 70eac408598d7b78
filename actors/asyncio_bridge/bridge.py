"""Calls between trio and an asyncio loop, be it on a thread of creche's own or the application's.

A call from asyncio runs as a trio task while its caller waits. If the caller is cancelled, so is
the trio task, and the caller waits for it to unwind. The trio task can `Crossing.call_back`: the
waiting caller then runs a function in its own asyncio task, which is how the function of a step
comes to see the caller's timeouts, pools and context variables.
"""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Generic, TypeVar, TypeVarTuple

import outcome
import trio

from creche.actors.asyncio_bridge.either_loop import current_body, current_crossing
from creche.model.errors import HostClosed

T = TypeVar("T")
Args = TypeVarTuple("Args")

_QUIET_TURNS = 100
_UNSET: Any = object()


class _Mailbox:
    """Runs callbacks on another loop, in order. A burst of them wakes that loop once."""

    def __init__(self, wake: Callable[[Callable[[], None]], object]) -> None:
        self._wake = wake
        self._callbacks: collections.deque[tuple[Callable[..., object], tuple[object, ...]]]
        self._callbacks = collections.deque()
        self._woken = False

    def add(self, fn: Callable[..., object], *args: object) -> None:
        """It waits for the next `send`."""
        self._callbacks.append((fn, args))

    def send(self) -> None:
        if self._callbacks and not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # the loop has ended
                self._wake(self._run)

    def _run(self) -> None:
        self._woken = False
        for _ in range(len(self._callbacks)):
            fn, args = self._callbacks.popleft()
            fn(*args)


class _EachTurn(trio.abc.Instrument):
    """Sends a mailbox as each turn of trio's loop ends, for as long as it is in use.

    The other thread would take the GIL at the first wake, and then find just one callback.
    """

    def __init__(self, mailbox: _Mailbox) -> None:
        self._mailbox = mailbox
        self._turns_left = 0

    def keep_on(self) -> None:
        if not self._turns_left:
            trio.lowlevel.add_instrument(self)
        self._turns_left = _QUIET_TURNS

    def before_io_wait(self, timeout: float) -> None:
        self._mailbox.send()
        self._turns_left -= 1
        if not self._turns_left:
            trio.lowlevel.remove_instrument(self)

    def after_run(self) -> None:
        self._mailbox.send()


class Bridge:
    """Make it under trio. Calls from asyncio run in ``nursery``, until `close`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, nursery: trio.Nursery) -> None:
        self.loop = loop
        self.token = trio.lowlevel.current_trio_token()
        self.closed = False
        self._nursery = nursery
        self._to_trio = _Mailbox(self.token.run_sync_soon)
        # Not in the poster's context, which the callbacks of other tasks would then share.
        self._no_context = contextvars.Context()
        wake = functools.partial(loop.call_soon_threadsafe, context=self._no_context)
        self._to_asyncio = _Mailbox(wake)
        self._each_turn = _EachTurn(self._to_asyncio)
        self._trio_thread = threading.get_ident()
        self._after_turn: list[tuple[Callable[[], object] | None, Callable[[], object]]] = []

    def close(self) -> None:
        self.closed = True

    def serves_this_run(self) -> bool:
        """Under trio."""
        return self.token is trio.lowlevel.current_trio_token()

    def tell_trio(self, fn: Callable[[*Args], object], *args: *Args) -> None:
        """From any thread. ``fn`` must not raise."""
        self._to_trio.add(fn, *args)
        self._to_trio.send()

    def tell_trio_after_turn(
        self, fn: Callable[[], object], *, first: Callable[[], object] | None = None
    ) -> None:
        """Under asyncio, once the tasks that are ready have run, so that trio is woken once."""
        if not self._after_turn:
            self.loop.call_soon(self._end_turn, context=self._no_context)
        self._after_turn.append((first, fn))

    def _end_turn(self) -> None:
        due, self._after_turn = self._after_turn, []
        for first, fn in due:
            if first is not None:
                first()
            self._to_trio.add(fn)
        self._to_trio.send()

    def tell_asyncio(self, fn: Callable[[*Args], object], *args: *Args) -> None:
        """From any thread. ``fn`` must not raise."""
        self._to_asyncio.add(fn, *args)
        if threading.get_ident() == self._trio_thread and trio.lowlevel.in_trio_task():
            self._each_turn.keep_on()
        else:
            self._to_asyncio.send()

    async def to_trio(self, fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """From asyncio, await ``fn(*args)`` under trio."""
        return await Crossing[T](self, functools.partial(fn, *args)).wait()

    async def to_asyncio(
        self,
        fn: Callable[[*Args], Awaitable[T]],
        *args: *Args,
        wait_stopped: Callable[[trio.Event], Awaitable[None]] = trio.Event.wait,
    ) -> T:
        """From trio, await ``fn(*args)`` in an asyncio task.

        A cancel is passed on, and then ``wait_stopped`` waits for the event of the task's end.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if self.closed or self.loop.is_closed():
            raise HostClosed("the bridge to asyncio is closed")
        done, context = trio.Event(), contextvars.copy_context()
        tasks: list[asyncio.Task[outcome.Outcome[T]]] = []

        async def call() -> T:
            return await fn(*args)

        async def capture() -> outcome.Outcome[T]:
            return await outcome.acapture(call)  # or a SystemExit would stop the loop

        def start() -> None:
            # An application's task factory need not take a context.
            tasks.append(context.run(self.loop.create_task, capture()))
            tasks[0].add_done_callback(lambda _: self.tell_trio_after_turn(done.set))

        self.tell_asyncio(start)
        try:
            await done.wait()
        except trio.Cancelled:
            self.tell_asyncio(lambda: tasks[0].cancel())
            with trio.CancelScope(shield=True):
                await wait_stopped(done)
            if tasks[0].cancelled() or _is_cancellation(tasks[0].result()):
                raise
        return tasks[0].result().unwrap()

    @contextlib.asynccontextmanager
    async def enter(self, manager: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
        """From asyncio, be inside a context manager of trio's.

        The manager sees what the block raises, and may swallow it. If it cancels its block, the
        asyncio task is cancelled, as by an `asyncio.timeout`.
        """
        held, limit = _Held(self, manager), asyncio.timeout(None)
        value = await Crossing(self, functools.partial(held.open, self._nursery)).wait()
        try:
            async with limit:
                try:
                    held.interrupt_with(limit)
                    yield value
                finally:
                    held.interrupt_with(None)
        except BaseException as error:
            interrupted = limit.expired() and isinstance(error, TimeoutError)
            if not await self._leave(held, None if interrupted else error):
                raise
        else:
            await self._leave(held, None)

    async def _leave(self, held: _Held[T], raised: BaseException | None) -> bool:
        return await Crossing(self, functools.partial(held.close, raised)).wait()

    def start_soon(self, context: contextvars.Context, fn: Callable[[], Awaitable[None]]) -> bool:
        """Under trio. False if it is too late."""
        if self.closed:
            return False
        try:
            context.run(self._nursery.start_soon, fn)
        except RuntimeError:  # the nursery is closed
            return False
        return True


def _is_cancellation(result: outcome.Outcome[Any]) -> bool:
    return isinstance(result, outcome.Error) and isinstance(result.error, asyncio.CancelledError)


class _Held(Generic[T]):
    """A trio task that stays inside a context manager, since one task must enter and leave it."""

    def __init__(self, bridge: Bridge, manager: AbstractAsyncContextManager[T]) -> None:
        self._bridge = bridge
        self._manager = manager
        self._limit: asyncio.Timeout | None = None
        self._interrupted = False
        self._scope = trio.CancelScope()
        self._left, self._ended = trio.Event(), trio.Event()
        self._entered = False
        self._raised: BaseException | None = None
        self._failure: BaseException | None = None

    # Under asyncio.

    def interrupt_with(self, limit: asyncio.Timeout | None) -> None:
        self._limit = limit
        if self._interrupted:
            self._interrupt()

    def _interrupt(self) -> None:
        self._interrupted = True
        if self._limit is not None:
            self._limit.reschedule(0)

    # Under trio.

    async def open(self, nursery: trio.Nursery) -> T:
        return await nursery.start(self._hold)  # type: ignore[no-any-return]

    async def close(self, raised: BaseException | None) -> bool:
        """Gives whether the manager swallowed ``raised``."""
        cancelled = isinstance(raised, asyncio.CancelledError | GeneratorExit)
        if cancelled:
            self._scope.cancel()
        else:
            self._raised = raised
        self._left.set()
        try:
            await self._ended.wait()
        except trio.Cancelled:
            self._scope.cancel()
            with trio.CancelScope(shield=True):
                await self._ended.wait()
            if self._failure is None:
                raise
        if self._failure is not None and self._failure is not raised:
            raise self._failure
        return self._failure is None and not cancelled

    async def _hold(self, task_status: trio.TaskStatus[T]) -> None:
        # Or each task that the manager starts would call back to the one that entered it.
        current_crossing.set(None)
        current_body.set(None)
        try:
            with self._scope:
                async with self._manager as value:
                    self._entered = True
                    task_status.started(value)
                    await self._block()
        except BaseException as error:
            if not self._entered or isinstance(error, trio.Cancelled):
                raise
            self._failure = error
        finally:
            self._ended.set()

    async def _block(self) -> None:
        try:
            await self._left.wait()
        except trio.Cancelled:
            self._bridge.tell_asyncio(self._interrupt)
            with trio.CancelScope(shield=True):
                await self._left.wait()
            if self._raised is None:
                raise
        if self._raised is not None:
            raise self._raised
        if self._scope.cancel_called:
            await trio.lowlevel.checkpoint()


class _Callback:
    """A function that the trio side wants its caller to run."""

    def __init__(self, fn: Callable[[], Any]) -> None:
        self.fn = fn
        self.context = contextvars.copy_context()
        self.done = trio.Event()
        #: It stays ``None`` if the function was cancelled.
        self.result: outcome.Outcome[Any] | None = None
        self.withdrawn = False
        self.limit: asyncio.Timeout | None = None

    def withdraw(self) -> None:
        self.withdrawn = True
        if self.limit is not None:
            self.limit.reschedule(0)


class Crossing(Generic[T]):
    """One call from asyncio into trio."""

    def __init__(self, bridge: Bridge, fn: Callable[[], Awaitable[T]]) -> None:
        #: The trio task that makes the call, while that is under way.
        self.trio_task: trio.lowlevel.Task | None = None
        #: The caller is running a function for it.
        self.calling_back = False
        self._bridge = bridge
        self._fn = fn
        self._scope: trio.CancelScope | None = None
        self._cancelled: asyncio.CancelledError | None = None
        self._messages: collections.deque[_Callback | outcome.Outcome[T]] = collections.deque()
        self._arrival: asyncio.Future[None] | None = None
        self._last: trio.Event | None = None

    # Under asyncio.

    async def wait(self) -> T:
        if self._bridge.closed:
            raise _closed()
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        if loop is not self._bridge.loop:
            raise RuntimeError("this host belongs to another asyncio loop; use it from that one")
        start = functools.partial(self._start, contextvars.copy_context())
        self._bridge.tell_trio_after_turn(start, first=self.on_suspended)
        while isinstance(message := await self._receive(), _Callback):
            await self._run(message, task)
        if isinstance(message, outcome.Error) and _is_only_trios_cancel(message.error):
            raise self._cancelled or asyncio.CancelledError()
        if self._cancelled is not None:
            # The call had its outcome first. As in trio, the cancel comes at the next await.
            loop.call_soon(_cancel_again, task, task.cancelling())
        return message.unwrap()

    def on_suspended(self) -> None:
        """The caller has just begun to wait, so its frames can be looked at."""

    async def _receive(self) -> _Callback | outcome.Outcome[T]:
        while not self._messages:
            self._arrival = self._bridge.loop.create_future()
            try:
                if self._cancelled is None:
                    await self._arrival
                else:  # anyio cancels again at every turn of the loop, which would spin
                    with _anyio_shield():
                        await self._arrival
            except asyncio.CancelledError as error:
                self._cancel(error)
        return self._messages.popleft()

    def _cancel(self, error: asyncio.CancelledError) -> None:
        if self._cancelled is None:
            self._cancelled = error
            self._bridge.tell_trio_after_turn(self._cancel_scope)

    def _arrive(self, message: _Callback | outcome.Outcome[T]) -> None:
        self._messages.append(message)
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    async def _run(self, callback: _Callback, task: asyncio.Task[Any]) -> None:
        if not (callback.withdrawn or self._cancelled):
            self.calling_back, cancels = True, task.cancelling()
            borrowed = _set_variables(callback.context)
            try:
                async with asyncio.timeout(None) as callback.limit:
                    value = callback.fn()
                    callback.result = outcome.Value(
                        await value if inspect.isawaitable(value) else value
                    )
            except asyncio.CancelledError as error:
                if task.cancelling() > cancels:
                    self._cancel(error)
                else:  # it awaited some other task, which was cancelled
                    failure = concurrent.futures.CancelledError("it awaited a cancelled task")
                    callback.result = outcome.Error(failure)
            except GeneratorExit:
                raise
            except BaseException as error:
                if not (callback.withdrawn and isinstance(error, TimeoutError)):
                    callback.result = outcome.Error(error)
            for token in borrowed:
                token.var.reset(token)
            self.calling_back, callback.limit = False, None
        self._bridge.tell_trio_after_turn(callback.done.set)

    # Under trio.

    def _start(self, context: contextvars.Context) -> None:
        self._scope = trio.CancelScope()
        if not self._bridge.start_soon(context, self._call):
            self._bridge.tell_asyncio(self._arrive, outcome.Error(_closed()))

    def _cancel_scope(self) -> None:
        if self._scope is not None:
            self._scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def _call(self) -> None:
        assert self._scope is not None
        self.trio_task = trio.lowlevel.current_task()
        current_crossing.set(self)
        with self._scope:
            result = await outcome.acapture(self._fn)
        self.trio_task = None  # its context leads back here, and holds the caller's variables
        self._bridge.tell_asyncio(self._arrive, result)

    async def call_back(self, fn: Callable[[*Args], Any], *args: *Args) -> Any:
        """Have the caller run ``fn(*args)``, and await what that gives if need be."""
        while self._last is not None and not self._last.is_set():
            await self._last.wait()  # the caller runs one at a time
        callback = _Callback(functools.partial(fn, *args))
        self._last = callback.done
        self._bridge.tell_asyncio(self._arrive, callback)
        try:
            await callback.done.wait()
        except trio.Cancelled:
            self._bridge.tell_asyncio(callback.withdraw)
            with trio.CancelScope(shield=True):
                await callback.done.wait()
            if callback.result is None:
                raise
        if callback.result is None:
            return await trio.lowlevel.checkpoint()  # which raises, unless this is cleanup
        return callback.result.unwrap()


def _is_only_trios_cancel(error: BaseException) -> bool:
    """A call that has a nursery, as a command does, raises its cancellation in a group."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1] is None
    return isinstance(error, trio.Cancelled)


def _closed() -> HostClosed:
    return HostClosed("this host is closed; use it inside its `async with open_host` block")


def _cancel_again(task: asyncio.Task[Any], requests: int) -> None:
    """Unless whoever asked has since taken it back, as a timeout does when its block ends."""
    if not task.done() and task.cancelling() >= requests > 0:
        task.uncancel()
        task.cancel()


def _anyio_shield() -> AbstractContextManager[object]:
    anyio = sys.modules.get("anyio")
    return contextlib.nullcontext() if anyio is None else anyio.CancelScope(shield=True)


def _set_variables(context: contextvars.Context) -> list[contextvars.Token[Any]]:
    return [var.set(value) for var, value in context.items() if var.get(_UNSET) is not value]
