"""Run a body on an asyncio loop, and keep track of the asyncio tasks that it starts.

asyncio does not link a task to the one that created it, so the loop is given a task factory that
does, around any that it has. Each call that the body makes of creche is a `Crossing` into trio,
where the journal and the replay work as they do for a trio body.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import itertools
import sys
import weakref
from collections.abc import Awaitable, Callable, Collection, Container, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import attrs
import trio

from creche.actors.asyncio_bridge.bridge import Bridge, Crossing
from creche.actors.asyncio_bridge.either_loop import current_body, current_crossing
from creche.actors.branches import asyncio_frames as frames
from creche.actors.branches.pacer import Pacer
from creche.actors.branches.tracking import BlockedIn, Deadline, accounts_for
from creche.actors.run.grace import Grace

T = TypeVar("T")

#: The turns of the asyncio loop in which a branch is taken to have done what it can at once.
_TURNS = 12
_BODY_ENDED = "the body has ended"


@attrs.define(eq=False)
class _Branch:
    #: Weak, since a branch is remembered after its end, and its task holds its result and context.
    task: weakref.ref[asyncio.Task[Any]]
    parent: _Branch | None
    #: A step's function started it, as a client does for its connections.
    in_step: bool
    #: By the body's count of events.
    began: int
    ended: int | None = None
    #: When it was last given an outcome, on trio's clock.
    last_outcome: float = 0
    #: Its calls that are under way. A later one is inside the function of the one before.
    calls: list[_CallIntoTrio[Any]] = attrs.field(factory=list)

    def lineage(self) -> Iterator[_Branch]:
        branch: _Branch | None = self
        while branch is not None:
            yield branch
            branch = branch.parent

    @property
    def waits_for(self) -> trio.lowlevel.Task | None:
        """The trio task of the call that it is waiting in."""
        return next((c.trio_task for c in self.calls[-1:] if not c.calling_back), None)


@attrs.frozen(eq=False)
class _HeldUp:
    """A library's run, which ``owner`` began at ``since``, can go on only when ``by`` does."""

    owner: _Branch
    since: int
    by: _Branch

    def covers(self, task: asyncio.Task[Any], branch: _Branch) -> bool:
        if self.owner not in branch.lineage():
            return False
        return branch in self.by.lineage() or (
            branch.began > self.since and frames.blocked_in(task) is BlockedIn.MESSAGE
        )


class _CallIntoTrio(Crossing[T]):
    def __init__(self, bridge: Bridge, fn: Callable[[], Awaitable[T]], branch: _Branch) -> None:
        super().__init__(bridge, fn)
        self.branch = branch
        self.handling = sys.exception()
        self.alone = False
        self.timeouts: list[Any] = []

    def on_suspended(self) -> None:
        for branch in self.branch.lineage():
            if (task := branch.task()) is None:
                break
            if branch is not self.branch and frames.blocked_in(task) is not BlockedIn.BRANCHES:
                break  # a timeout around whatever it does meanwhile is not around this call
            self.timeouts += frames.timeouts_of(task)


class AsyncioBranches:
    """The `Branches` of an asyncio body. Those methods are for trio, and so is `run`."""

    def __init__(
        self, bridge: Bridge, grace: Grace, pacer: Pacer, on_exit: Callable[[], None] | None
    ) -> None:
        """``on_exit`` is called if the application cancels every task of its loop."""
        self._on_exit = on_exit
        self.token = bridge.token
        self._bridge = bridge
        self._grace = grace
        self._pacer = pacer
        self._over = False
        self._in_body = True
        self._began = trio.current_time()
        self._events = itertools.count(1)
        # The asyncio thread changes this, so trio goes through copies.
        self._live: dict[asyncio.Task[Any], _Branch] = {}
        self._calls: dict[Hashable, tuple[_Branch, int]] = {}
        self._held_up: list[_HeldUp] = []

    async def run(self, body: Callable[[], Awaitable[T]]) -> T:
        """A cancel reaches the body once, as asyncio's own do, and again as the grace ends."""
        try:
            return await self._bridge.to_asyncio(self._run, body, wait_stopped=self._wait_stopped)
        finally:
            self._over = True

    async def _wait_stopped(self, done: trio.Event) -> None:
        with self._grace.settling():
            return await done.wait()
        self._bridge.tell_asyncio(self._cancel_all)
        return await done.wait()

    # Under asyncio.

    async def _run(self, body: Callable[[], Awaitable[T]]) -> T:
        root, loop = asyncio.current_task(), self._bridge.loop
        assert root is not None
        if not isinstance(factory := loop.get_task_factory(), _Factory):
            loop.set_task_factory(_Factory(factory))
        watch = self._on_exit and asyncio.Task(self._watch_for_exit(self._on_exit))
        current_body.set(self)
        current_crossing.set(None)
        self._live[root] = _Branch(weakref.ref(root), None, False, 0, last_outcome=self._began)
        returned = False
        try:
            value = await body()
            returned = True
            return value
        finally:
            del self._live[root]
            self._in_body = False
            if watch is not None and not watch.cancelling():
                watch.cancel(_BODY_ENDED)
            await self._stop_the_rest(returned=returned)

    async def _watch_for_exit(self, on_exit: Callable[[], None]) -> None:
        """Nobody else knows this task, so whoever cancels it is cancelling all, as at an exit.

        trio must hear of that first, or it would take the body's cancel for one of its own.
        """
        try:
            await asyncio.Future()
        except asyncio.CancelledError as error:
            if error.args != (_BODY_ENDED,):
                self._bridge.tell_trio(on_exit)

    async def _stop_the_rest(self, *, returned: bool) -> None:
        """`asyncio.gather` leaves the siblings of a failure running, and so may the body."""
        left = [
            task
            for task, branch in self._live.items()
            if branch.calls or not (returned or branch.in_step)
        ]
        for task in left:
            task.cancel()
        while left and not all(task.done() for task in left):
            try:
                await asyncio.wait(left)
            except asyncio.CancelledError:
                continue  # the task is not over until they are

    def _cancel_all(self) -> None:
        for task, branch in list(self._live.items()):
            if not branch.in_step:
                task.cancel()

    def started(self, task: asyncio.Task[Any]) -> _Branch:
        current = asyncio.current_task()
        parent = self._live.get(current) if current is not None and current is not task else None
        branch = self._live[task] = _Branch(
            weakref.ref(task),
            parent,
            in_step=current_crossing.get() is not None,
            began=next(self._events),
            last_outcome=parent.last_outcome if parent else self._began,
        )
        task.add_done_callback(self._ended, context=contextvars.Context())
        return branch

    def begin_library_run(self) -> Callable[[], AbstractContextManager[None]]:
        """See `Context.begin_library_run`."""
        owner, since = self._caller(), next(self._events)

        @contextlib.contextmanager
        def held_up() -> Iterator[None]:
            self._held_up.append(held := _HeldUp(owner, since, self._caller()))
            try:
                yield
            finally:
                self._held_up.remove(held)

        return held_up

    def has(self, task: asyncio.Task[Any]) -> bool:
        return task in self._live

    def _ended(self, task: asyncio.Task[Any]) -> None:
        if branch := self._live.pop(task, None):
            branch.ended = next(self._events)

    def _caller(self) -> _Branch:
        task = asyncio.current_task()
        assert task is not None
        # An eager task calls before its factory returns, and `asyncio.Task()` has no factory.
        return self._live.get(task) or self.started(task)

    async def to_trio(self, fn: Callable[[], Awaitable[T]], /) -> T:
        branch = self._caller()
        call = _CallIntoTrio(self._bridge, fn, branch)
        call.alone = branch.began == 0 and len(self._live) == 1
        branch.calls.append(call)
        try:
            return await call.wait()
        finally:
            branch.calls.remove(call)

    async def checkpoint(self) -> None:
        await asyncio.sleep(0)

    def post(self, fn: Callable[[], None]) -> bool:
        """Have trio call ``fn`` before it hears anything later from the body, such as its end.

        It gives false where that cannot be promised: after the body, or on another loop.
        """
        if possible := self._in_body and asyncio.get_running_loop() is self._bridge.loop:
            self._bridge.tell_trio(fn)
        return possible

    def _after_turns(self, turns: int, callback: Callable[[], None]) -> None:
        if turns:
            self._bridge.loop.call_soon(self._after_turns, turns - 1, callback)
        else:
            self._bridge.tell_trio(self._after_asyncio, callback)

    # Under trio.

    def _after_asyncio(self, callback: Callable[[], None]) -> None:
        if not self._over:  # or the host may have closed, and its pacer with it
            self._pacer.when_settled(callback)

    @property
    def _call(self) -> _CallIntoTrio[Any]:
        call = current_crossing.get()
        assert isinstance(call, _CallIntoTrio)
        return call

    @property
    def caller_is_root(self) -> bool:
        return self._call.branch.began == 0

    @property
    def caller_is_alone(self) -> bool:
        return self._call.alone

    @property
    def are_starting(self) -> bool:
        return False  # asyncio runs its tasks in order

    def handling(self) -> BaseException | None:
        return self._call.handling

    def deadlines(self) -> Sequence[Deadline]:
        return [frames.TimeoutDeadline(scope, self._bridge) for scope in self._call.timeouts]

    def is_twin(self, call: Hashable) -> bool:
        me, now = self._call.branch, next(self._events)
        user, then = self._calls.get(call, (me, now))
        self._calls[call] = me, now
        # From where their lines part, the one must have ended before the other began.
        mine, theirs = list(me.lineage()), list(user.lineage())
        while mine and theirs and mine[-1] is theirs[-1]:
            del mine[-1], theirs[-1]
        ended, began = theirs[-1].ended if theirs else then, mine[-1].began if mine else now
        return ended is None or ended > began

    def lead(self) -> float:
        return trio.current_time() - self._call.branch.last_outcome

    def note_outcome(self) -> None:
        self._call.branch.last_outcome = trio.current_time()

    def blocked(self, held: Collection[trio.lowlevel.Task]) -> set[BlockedIn | None]:
        live, found = dict(self._live), set[BlockedIn | None]()
        watching = False
        for task, branch in live.items():
            if branch.waits_for in held:
                continue
            if branch.calls:
                found.add(None)
            elif _are_among(frames.watched_by(task) or frames.shielded_by(task), live):
                watching = True
            else:
                found.add(_blocked_in(task, live))
        # A timeout could end such a wait. It would cut off no call, so no entry tells of it.
        if watching and any(map(frames.timeouts_of, live)):
            found.add(None)
        return found

    def end_sleep(self, lead: float) -> bool:
        ahead = trio.current_time() - self._bridge.loop.time()
        sleeps = [
            sleep
            for task, branch in list(self._live.items())
            if (sleep := frames.sleep_of(task))
            and accounts_for(lead, sleep.deadline + ahead - branch.last_outcome)
        ]
        if len(sleeps) == 1:
            self._bridge.tell_asyncio(sleeps[0].end)
        return len(sleeps) == 1

    def are_parked(self, waiting: Collection[trio.lowlevel.Task]) -> bool:
        branches = {task: b for task, b in list(self._live.items()) if b.calls or not b.in_step}
        return bool(branches) and all(
            (
                # This is asked only when any step whose function is running is reentrant.
                branch.waits_for in waiting or any(c.calling_back for c in branch.calls[-1:])
                if branch.calls
                else _blocked_in(task, branches) is BlockedIn.BRANCHES
                or _are_among(frames.watched_by(task), branches)
                or any(held.covers(task, branch) for held in list(self._held_up))
            )
            and not frames.timeouts_of(task)
            for task, branch in branches.items()
        )

    def when_settled(self, callback: Callable[[], None]) -> None:
        self._pacer.when_settled(
            lambda: self._bridge.tell_asyncio(self._after_turns, _TURNS, callback)
        )


def _are_among(awaited: Collection[asyncio.Future[Any]], branches: Container[Any]) -> bool:
    return bool(awaited) and all(future in branches for future in awaited)


def _blocked_in(task: asyncio.Task[Any], branches: Container[Any]) -> BlockedIn | None:
    """A wait for any task but these ``branches``, such as the application's, is like I/O."""
    joined = frames.joined_by(task)
    return frames.blocked_in(task) if joined is None or _are_among(joined, branches) else None


class _Factory:
    """Tells a body of the tasks that it creates, and leaves every other task alone."""

    def __init__(self, inner: Callable[..., Any] | None) -> None:
        self._inner = inner

    def __call__(self, loop: asyncio.AbstractEventLoop, coro: Any, /, **options: Any) -> Any:
        if self._inner is None:
            task = asyncio.Task(coro, loop=loop, **options)
        else:
            task = self._inner(loop, coro, **options)
        body = current_body.get()
        if isinstance(body, AsyncioBranches) and not body.has(task):
            body.started(task)
        return task
