"""Wait for several tasks: for all, for the first, or for each as it ends."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Generic, TypeVar, final

import outcome
import trio

from creche.actors.asyncio_bridge.either_loop import either_loop
from creche.model.errors import InvalidInput
from creche.model.task import TaskRecord
from creche.model.values.digest import of_text
from creche.supervisors.body import task_waits
from creche.supervisors.handles import TaskHandle

T = TypeVar("T")

_PER_TURN = 256


@final
class _AsCompleted(Generic[T]):
    def __init__(self, handles: Iterable[TaskHandle[T]]) -> None:
        self._left = {handle.id: handle for handle in _checked(handles)}
        self._all = dict(self._left)
        self._digest = of_text(" ".join(sorted(self._left)))
        self._addresses = task_waits.addresses(
            [handle._watch.record for handle in self._left.values()]
        )
        self._ended: dict[str, None] = {}
        self._sorted: collections.deque[str] = collections.deque()
        self._bell = trio.Event()
        self._listeners: dict[str, Callable[[], None]] = {}
        self._listening = False
        self._bridge = next((handle._bridge for handle in self._all.values()), None)

    def _listen(self) -> None:
        """Start to watch the tasks. The constructor cannot: it may be on asyncio's thread."""
        self._listening = True
        for task_id, handle in self._left.items():
            self._handles = handle._handles
            listener = self._listeners[task_id] = functools.partial(self._look_at, handle)
            handle._watch.listeners.append(listener)
            listener()

    def __aiter__(self) -> _AsCompleted[T]:
        return self

    async def __anext__(self) -> TaskHandle[T]:
        if not self._left:
            if trio.lowlevel.in_trio_task():
                await task_waits.briefly(trio.lowlevel.checkpoint)
            raise StopAsyncIteration
        return await self._take()

    @either_loop
    async def first(self) -> TaskHandle[T]:
        with contextlib.closing(self):
            return await self._take()

    @either_loop
    async def results(self, given: list[TaskHandle[T]]) -> list[T]:
        """Wait for all. Raises `TaskFailed` as soon as one has no result."""
        read: list[outcome.Outcome[list[T]]] = []

        def decode() -> list[T]:
            return [self._all[handle.id]._fetched_result() for handle in given]

        async def wait() -> TaskRecord | None:
            await task_waits.briefly(trio.lowlevel.checkpoint)
            while self._left:
                if not (ended := await self._next()).has_result:
                    return ended
                # No other branch can see these being taken, so they need no turn of the loop each.
                for _ in range(min(_PER_TURN, len(self._sorted))):
                    record = self._left.pop(self._sorted.popleft())._watch.record
                    if not record.has_result:
                        return record.public()
            for handle in self._all.values():
                await handle._fetch()
            if given:
                read.append(
                    await outcome.acapture(self._handles.registry.environment.convert, decode)
                )
            return None

        with contextlib.closing(self):
            await task_waits.join(self._digest, wait, raises=True)
        return read[0].unwrap() if given else []

    @either_loop
    async def _take(self) -> TaskHandle[T]:
        ended = await task_waits.join(f"{self._digest} {len(self._left)}", self._next)
        assert ended is not None
        return self._all[ended.task_id]

    async def _next(self) -> TaskRecord:
        if not self._listening:
            self._listen()
        await task_waits.briefly(trio.lowlevel.checkpoint)
        if not self._sorted:
            if not self._ended:
                await task_waits.parked(
                    None,
                    self._left,
                    self._addresses,
                    lambda: bool(self._ended),
                    self._until_one_ends,
                )
            ended = list(self._ended)
            if len(ended) > 1:
                # A replay must meet them in the order that the first run did.
                ended = await task_waits.briefly(self._handles.in_order_of_ending, ended)
            for task_id in ended:
                del self._ended[task_id]
            self._sorted.extend(ended)
        return self._left.pop(self._sorted.popleft())._watch.record.public()

    def close(self) -> None:
        for task_id, listener in self._listeners.items():
            self._left[task_id]._watch.listeners.remove(listener)
        self._listeners.clear()

    def _look_at(self, handle: TaskHandle[T]) -> None:
        if handle._has_ended():
            handle._watch.listeners.remove(self._listeners.pop(handle.id))
            self._ended[handle.id] = None
        self._bell.set()

    async def _until_one_ends(self) -> None:
        while not self._ended:
            self._handles.registry.require_open()
            self._bell = trio.Event()
            await self._bell.wait()


def as_completed(handles: Iterable[TaskHandle[T]]) -> AsyncIterator[TaskHandle[T]]:
    """Each handle as its task ends, however it ends. It is safe to ``break`` out of."""
    return _AsCompleted(handles)


async def wait_first(handles: Iterable[TaskHandle[T]]) -> TaskHandle[T]:
    """The handle of the first task to end. The others go on."""
    if not (given := _checked(handles)):
        raise InvalidInput("wait_first needs at least one handle")
    return await _AsCompleted(given).first()


async def gather(handles: Iterable[TaskHandle[T]]) -> list[T]:
    """The results of all the tasks, in the order given.

    Raises:
        TaskFailed: As soon as one of them ends without a result. The others go on.
    """
    given = _checked(handles)
    if not (given or trio.lowlevel.in_trio_task()):
        # Under asyncio, only a handle says which host to call, and there is none.
        return []
    return await _AsCompleted(given).results(given)


def _checked(handles: Iterable[TaskHandle[T]]) -> list[TaskHandle[T]]:
    if not isinstance(handles, Iterable):
        raise InvalidInput(f"expected a list of handles, not {type(handles).__name__}")
    given = list(handles)
    if strays := [item for item in given if not isinstance(item, TaskHandle)]:
        for stray in filter(inspect.iscoroutine, strays):
            stray.close()
        raise InvalidInput(
            f"expected handles, not {type(strays[0]).__name__}; "
            "get each with `await ctx.spawn(...)`, or with a session's spawn"
        )
    return given
