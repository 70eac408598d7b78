"""A body's concurrent branches: which there are, what blocks them, and their deadlines."""

from __future__ import annotations

import contextvars
import enum
import math
import sys
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

import trio
from trio.lowlevel import Task

from creche.actors.branches.pacer import Pacer
from creche.actors.branches.start_order import StartOrder

T = TypeVar("T")


class BlockedIn(enum.Enum):
    """What a branch is waiting in. ``None`` stands for a sleep, I/O or anything else."""

    #: The end of its own branches, as at the end of a nursery's block.
    BRANCHES = enum.auto()
    #: A lock, a semaphore or a limiter.
    LOCK = enum.auto()
    #: A channel or a queue, an event or a condition.
    MESSAGE = enum.auto()


class Deadline(Protocol):
    """A cancel scope or a timeout of the body's own."""

    @property
    def deadline(self) -> float:
        """On trio's clock."""

    @deadline.setter
    def deadline(self, value: float) -> None: ...


class Branches(Protocol):
    """Those of one run. The *caller* is the branch for which the current trio task makes a call."""

    def run(self, body: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Run the body, as the root."""

    @property
    def caller_is_root(self) -> bool: ...

    @property
    def caller_is_alone(self) -> bool:
        """It is the root, and no other branch is running."""

    @property
    def are_starting(self) -> bool:
        """Some have yet to take their first step, and could be overtaken."""

    def handling(self) -> BaseException | None:
        """The exception that the caller is handling."""

    def deadlines(self) -> Sequence[Deadline]:
        """Those around the caller, from the inside out."""

    def is_twin(self, call: Hashable) -> bool:
        """Note a call, and say whether a concurrent branch has made the same."""

    def lead(self) -> float:
        """Seconds since the caller, or the branch that started it, was given an outcome."""

    def note_outcome(self) -> None: ...

    def blocked(self, held: Collection[Task]) -> set[BlockedIn | None]:
        """What they are waiting in, but for those whose calls are made by the ``held`` tasks."""

    def end_sleep(self, lead: float) -> bool:
        """Wake the branch whose plain sleep ends when its `lead` is this, if just one's does."""

    def are_parked(self, waiting: Collection[Task]) -> bool:
        """Whether each is in one of these calls or waits for the others, with no deadline."""

    def begin_library_run(self) -> Callable[[], AbstractContextManager[None]]:
        """Called on the body's own loop. See `Context.begin_library_run`."""

    def when_settled(self, callback: Callable[[], None]) -> None:
        """Call back once they have done all that they can at once."""


_WAITS_IN = {
    trio.Lock.acquire.__code__: BlockedIn.LOCK,
    trio.Semaphore.acquire.__code__: BlockedIn.LOCK,
    trio.CapacityLimiter.acquire_on_behalf_of.__code__: BlockedIn.LOCK,
    trio.MemoryReceiveChannel.receive.__code__: BlockedIn.MESSAGE,
    trio.MemorySendChannel.send.__code__: BlockedIn.MESSAGE,
    trio.Condition.wait.__code__: BlockedIn.MESSAGE,
    trio.Event.wait.__code__: BlockedIn.MESSAGE,
}
_SLEEP = trio.sleep_until.__code__

#: Each nursery that is open around some code, and the trio task through which that code is in it.
_Place = dict[trio.Nursery, Task]

_last_outcome: contextvars.ContextVar[float] = contextvars.ContextVar("creche_last_outcome")


class TrioBranches:
    """The trio tasks under the current one, which runs a body inside ``scope``."""

    __slots__ = ("_pacer", "_places", "_root", "_scope", "_starts")

    def __init__(self, scope: trio.CancelScope, pacer: Pacer) -> None:
        self._root = trio.lowlevel.current_task()
        self._scope = scope
        self._pacer = pacer
        self._starts = StartOrder()
        self._places: dict[Hashable, tuple[Task, _Place]] = {}
        self.note_outcome()

    def run(self, body: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        return body()

    @property
    def caller_is_root(self) -> bool:
        return trio.lowlevel.current_task() is self._root

    @property
    def caller_is_alone(self) -> bool:
        return self.caller_is_root and not self._root.child_nurseries

    @property
    def are_starting(self) -> bool:
        return self._starts.pending

    def handling(self) -> BaseException | None:
        return sys.exception()

    def deadlines(self) -> Sequence[Deadline]:
        if trio.current_effective_deadline() == math.inf:
            return ()
        scopes = scopes_within(trio.lowlevel.current_task(), self._scope)
        return [scope for scope in scopes if scope.deadline < math.inf]

    def is_twin(self, call: Hashable) -> bool:
        me, here = trio.lowlevel.current_task(), self._place()
        user, before = self._places.get(call, (me, here))
        self._places[call] = me, here
        # `task_status.started` moves a task to another nursery, but keeps its own calls in order.
        return user is not me and any(before.get(n, task) is not task for n, task in here.items())

    def lead(self) -> float:
        now = trio.current_time()
        return now - _last_outcome.get(now)

    def note_outcome(self) -> None:
        _last_outcome.set(trio.current_time())

    def blocked(self, held: Collection[Task]) -> set[BlockedIn | None]:
        return {_blocked_in(task) for task in self._tree() if task not in held}

    def end_sleep(self, lead: float) -> bool:
        sleeps = [
            scope
            for task in self._tree()
            if any(frame.f_code is _SLEEP for frame, _ in task.iter_await_frames())
            for scope in scopes_within(task, self._scope)[:1]
            if accounts_for(lead, scope.deadline - task.context.get(_last_outcome, -math.inf))
        ]
        if len(sleeps) != 1 or sleeps[0].cancel_called:
            return False
        sleeps[0].cancel()
        return True

    def are_parked(self, waiting: Collection[Task]) -> bool:
        found = 0
        for task in self._tree():
            if task in waiting:
                found += 1
                scopes = scopes_within(task, self._scope)
                if any(scope.shield or scope.deadline < math.inf for scope in scopes):
                    return False
            elif not task.child_nurseries or _blocked_in(task) is not BlockedIn.BRANCHES:
                return False
        return found == len(waiting)

    def when_settled(self, callback: Callable[[], None]) -> None:
        self._pacer.when_settled(
            lambda: self.when_settled(callback) if self.are_starting else callback()
        )

    def begin_library_run(self) -> Callable[[], AbstractContextManager[None]]:
        return nullcontext

    def _tree(self) -> Iterator[Task]:
        left = [self._root]
        while left:
            yield (task := left.pop())
            left += (child for nursery in task.child_nurseries for child in nursery.child_tasks)

    def _place(self) -> _Place:
        task = trio.lowlevel.current_task()
        place = dict.fromkeys(task.child_nurseries, task)
        while task is not self._root and (nursery := task.parent_nursery) is not None:
            place[nursery] = task
            task = nursery.parent_task
            place = dict.fromkeys(task.child_nurseries, task) | place
        return place


def accounts_for(lead: float, seconds: float) -> bool:
    """Whether a branch that sleeps until so many ``seconds`` into its lead does little else."""
    return abs(lead - seconds) <= min(1, lead / 4)


def _blocked_in(task: Task) -> BlockedIn | None:
    codes = [frame.f_code for frame, _ in task.iter_await_frames()]
    if any(code.co_qualname == "NurseryManager.__aexit__" for code in codes):
        # Once the last has ended, it is about to run.
        return BlockedIn.BRANCHES if any(n.child_tasks for n in task.child_nurseries[-1:]) else None
    return next(filter(None, map(_WAITS_IN.get, codes)), None)


def scopes_within(task: Task, outer: trio.CancelScope) -> list[trio.CancelScope]:
    """The cancel scopes inside ``outer`` that can cancel ``task``, from the inside out.

    trio has no public way to list them, and this is creche's one use of its private parts outside
    `creche.testing`.
    """
    scopes: list[trio.CancelScope] = []
    status = task._cancel_status
    while status._scope is not outer and status.parent is not None:
        scopes.append(status._scope)
        if status._scope.shield:
            break
        status = status.parent
    return scopes
