"""Let one async function serve trio and asyncio callers. It imports nothing of asyncio."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, TypeVarTuple, cast

import trio

from creche.model.errors import InvalidInput

T = TypeVar("T")
Class = TypeVar("Class", bound=type)
Args = TypeVarTuple("Args")
Function = TypeVar("Function", bound=Callable[..., Coroutine[Any, Any, Any]])


class ToTrio(Protocol):
    token: trio.lowlevel.TrioToken

    async def to_trio(self, fn: Callable[[], Awaitable[T]], /) -> T: ...


class HostLoop(ToTrio, Protocol):
    """The bridge of the host that an object belongs to."""

    def serves_this_run(self) -> bool: ...


class AsyncioBody(ToTrio, Protocol):
    async def checkpoint(self) -> None: ...

    def post(self, fn: Callable[[], None]) -> bool: ...


class CallsBack(Protocol):
    async def call_back(self, fn: Callable[[*Args], Any], *args: *Args) -> Any: ...


#: In an asyncio body, the way that its calls take into trio.
current_body: ContextVar[AsyncioBody | None] = ContextVar("creche_asyncio_body", default=None)
#: In a trio task that makes a call for an asyncio task, the way back to that task.
current_crossing: ContextVar[CallsBack | None] = ContextVar("creche_crossing", default=None)


def either_loop(fn: Function) -> Function:
    """Called from asyncio, the function runs under trio.

    An asyncio body has its own way there. Any other caller takes the ``_bridge`` of the first
    argument, which is the `application_bridge` of the trio run that made that object.
    """

    name = fn.__name__.lstrip("_")

    @functools.wraps(fn)
    async def forward(*args: Any, **kwargs: Any) -> Any:
        home: HostLoop | None = getattr(args[0], "_bridge", None) if args else None
        if trio.lowlevel.in_trio_task():
            if home is not None and not home.serves_this_run():
                raise InvalidInput(
                    f"{name} belongs to a host that was opened with creche.aio; call it "
                    "from asyncio, or open the one host inside the block of the other"
                )
            return await fn(*args, **kwargs)
        body = current_body.get()
        way = body if body is not None and (home is None or home.token is body.token) else home
        if way is None:
            raise InvalidInput(
                f"{name} was called from outside trio; in an asyncio program, "
                "open the host with creche.aio.open_host"
            )
        return await way.to_trio(functools.partial(fn, *args, **kwargs))

    return cast(Function, forward)


def methods_on_either_loop(cls: Class) -> Class:
    """Put `either_loop` on each public async method that the class itself defines."""
    for name, method in list(vars(cls).items()):
        if inspect.iscoroutinefunction(method) and not name.startswith("_"):
            setattr(cls, name, either_loop(method))
    return cls


async def call_user(fn: Callable[[*Args], Any], *args: *Args) -> Any:
    """Call a function that a caller passed in, on that caller's loop, and await it if need be."""
    if (crossing := current_crossing.get()) is not None:
        return await crossing.call_back(fn, *args)
    value = fn(*args)
    return await value if inspect.isawaitable(value) else value
