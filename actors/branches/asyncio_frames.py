"""What a suspended asyncio task is waiting in, and the timeouts that are open around it.

asyncio lists neither, so both are read from the task's coroutines.
"""

from __future__ import annotations

import asyncio
import gc
import math
import os
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import trio

from creche.actors.asyncio_bridge.bridge import Bridge
from creche.actors.branches.tracking import BlockedIn

_WAITS_IN = {
    asyncio.TaskGroup.__aexit__.__code__: BlockedIn.BRANCHES,
    asyncio.Lock.acquire.__code__: BlockedIn.LOCK,
    asyncio.Semaphore.acquire.__code__: BlockedIn.LOCK,
    asyncio.Queue.get.__code__: BlockedIn.MESSAGE,
    asyncio.Queue.put.__code__: BlockedIn.MESSAGE,
    asyncio.Condition.wait.__code__: BlockedIn.MESSAGE,
    asyncio.Event.wait.__code__: BlockedIn.MESSAGE,
}
_SHIELD_CALLBACKS = asyncio.shield.__code__.co_consts
_OWN_CODE = os.path.dirname(__file__) + os.sep
_ASKS_A_GENERATOR = ("async_generator_asend", "async_generator_athrow", "anext_awaitable")
_EXITS = ("__aexit__", "__exit__")


class _Suspended(NamedTuple):
    """A coroutine, or an async generator that is being asked for its next value."""

    owner: object
    code: types.CodeType
    awaiting: object


def _chain(task: asyncio.Task[Any]) -> Iterator[_Suspended]:
    """From the outside in."""
    awaited: object = task.get_coro()
    while True:
        while type(awaited).__name__ in _ASKS_A_GENERATOR:
            awaited = gc.get_referents(awaited)[0]
        if isinstance(awaited, types.CoroutineType):
            link = _Suspended(awaited, awaited.cr_code, awaited.cr_await)
        elif isinstance(awaited, types.AsyncGeneratorType):
            link = _Suspended(awaited, awaited.ag_code, awaited.ag_await)
        else:
            return
        yield link
        awaited = link.awaiting


def _future_of(chain: list[_Suspended]) -> asyncio.Future[Any] | None:
    """What ``await future`` leaves behind is an iterator, which refers to the future."""
    held = gc.get_referents(chain[-1].awaiting) if chain else ()
    return next((future for future in held if isinstance(future, asyncio.Future)), None)


def _is_gathering(future: asyncio.Future[Any]) -> bool:
    return type(future).__name__ == "_GatheringFuture"


def _pending(futures: Iterable[Any]) -> list[asyncio.Future[Any]]:
    """Those that are not done, with each ``gather`` replaced by what it gathers."""
    return [
        leaf
        for future in futures
        if not future.done()
        for leaf in (_pending(future._children) if _is_gathering(future) else [future])
    ]


def blocked_in(task: asyncio.Task[Any]) -> BlockedIn | None:
    chain = list(_chain(task))
    if (future := _future_of(chain)) is None or future.done():
        return None  # it is about to run
    for link in chain:
        if found := _WAITS_IN.get(link.code):
            return found
    return BlockedIn.BRANCHES if isinstance(future, asyncio.Task) or _is_gathering(future) else None


def joined_by(task: asyncio.Task[Any]) -> Collection[asyncio.Future[Any]] | None:
    """What it waits for, if it awaits a task or a ``gather``."""
    future = _future_of(list(_chain(task)))
    joins = future is not None and (isinstance(future, asyncio.Task) or _is_gathering(future))
    return _pending([future]) if joins else None


def watched_by(task: asyncio.Task[Any]) -> Collection[asyncio.Future[Any]]:
    """What it waits for in an `asyncio.wait` with no timeout. A cancel leaves those running."""
    chain = list(_chain(task))
    if (waiter := _future_of(chain)) is None or waiter.done():
        return ()
    for owner, code, _ in chain:
        if code is asyncio.wait.__code__ and (frame := getattr(owner, "cr_frame", None)):
            match dict(frame.f_locals):
                case {"fs": set(futures), "timeout": None}:
                    return _pending(list(futures))
    return ()


def shielded_by(task: asyncio.Task[Any]) -> Collection[asyncio.Future[Any]]:
    """What it waits for through `asyncio.shield`. Only a callback's closure refers to that."""
    return [
        inner
        for callback in gc.get_referents(_future_of(list(_chain(task))))
        if type(callback) is types.FunctionType and callback.__code__ in _SHIELD_CALLBACKS
        for cell in callback.__closure__ or ()
        if isinstance(inner := cell.cell_contents, asyncio.Task)
    ]


class Sleep(NamedTuple):
    #: On the loop's clock.
    deadline: float
    future: asyncio.Future[Any]
    result: object

    def end(self) -> None:
        if not self.future.done():
            self.future.set_result(self.result)


def sleep_of(task: asyncio.Task[Any]) -> Sleep | None:
    """The `asyncio.sleep` that it is in."""
    for owner, code, _ in _chain(task):
        if code is asyncio.sleep.__code__ and (frame := getattr(owner, "cr_frame", None)):
            match dict(frame.f_locals):
                case {"h": timer, "future": future, "result": result} if not future.done():
                    return Sleep(timer.when(), future, result)
    return None


def timeouts_of(task: asyncio.Task[Any]) -> list[Any]:
    """Its timeouts and anyio's cancel scopes that have a deadline, from the inside out."""
    found: list[Any] = []
    for owner, code, _ in _chain(task):
        # Each call of a body comes here. Code with no exception table has no ``with`` block.
        if code.co_exceptiontable and not code.co_filename.startswith(_OWN_CODE):
            found += _entered(owner)
    return [scope for scope in reversed(found) if _when(scope) < math.inf]


def _entered(frame: object) -> Iterator[object]:
    """A ``with`` block keeps the exit method of its manager on the stack of its frame."""
    for held in gc.get_referents(frame):
        if type(held) is types.MethodType and getattr(held, "__name__", "") in _EXITS:
            manager = held.__self__
            if isinstance(manager, asyncio.Timeout) or _is_anyio_scope(manager):
                yield manager
            elif isinstance(inner := getattr(manager, "gen", None), types.GeneratorType):
                yield from _entered(inner)  # as in ``anyio.fail_after``


def _is_anyio_scope(manager: object) -> bool:
    cls = type(manager)
    return cls.__name__ == "CancelScope" and cls.__module__.startswith("anyio.")


def _when(scope: Any) -> float:
    when = scope.when() if isinstance(scope, asyncio.Timeout) else scope.deadline
    return math.inf if when is None else float(when)


class TimeoutDeadline:
    """One of `timeouts_of`, as the trio side sees it."""

    def __init__(self, scope: Any, bridge: Bridge) -> None:
        self._scope = scope
        self._bridge = bridge

    @property
    def deadline(self) -> float:
        return trio.current_time() + _when(self._scope) - self._bridge.loop.time()

    @deadline.setter
    def deadline(self, value: float) -> None:
        self._bridge.tell_asyncio(self._bring_forward, value - trio.current_time())

    def _bring_forward(self, seconds: float) -> None:
        scope, when = self._scope, self._bridge.loop.time() + seconds
        if when >= _when(scope):
            return
        if not isinstance(scope, asyncio.Timeout):
            scope.deadline = when
        elif not scope.expired():
            try:
                scope.reschedule(when)
            except RuntimeError:  # its block has ended
                return
