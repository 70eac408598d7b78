"""Slots: whether a running task is working or waiting, and so whether it counts against its lane.

A lane runs only so many tasks at once, and each of those has one of its slots. A task that only
waits gives its slot up, or a parent could fill the lane that its child is queued in.

A body can have concurrent branches. Each is at *work* (after `LaneSlot.begin_work`: a step or a
command), in a *wait* (inside `LaneSlot.park`: for a time, a signal, other tasks or admission), or
in code of its own. A wait inside a piece of work suspends that piece. So the state of the run is::

    working      It has its slot. Either no branch waits, or some branch is at work.
    parked       Some branch waits, and none is at work. It has no slot.
    regaining    It is no longer parked. New work, and the end of a wait, block until it has a slot.

The body changes the state, by entering and leaving work and waits, but it writes no row for that.
The `LaneSlot` tells the dispatcher that it is unsaved, and the next commit ends with the operation
that `LaneSlot.request` gives. That opens and closes the rows of the waits, and frees or asks for
the slot.

Say a body calls ``ctx.sleep``. One commit journals the sleep, opens its row and starts a queued
task in the freed slot. When the time has come, another commit closes the row and asks for a slot.
The sleep returns once the task's record shows that it has one.

A resumable run that is parked is *dormant* while none of its waits is over. If a replay would also
give back all that it holds, it is *unloadable*, and the dispatcher ends it after a while.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Awaitable, Callable, Collection, Container, Iterator
from contextvars import ContextVar, Token
from typing import Protocol, TypeVar, TypeVarTuple

import attrs
import trio
import trio_util

from creche.actors.branches.tracking import Branches
from creche.actors.registry import Registry
from creche.actors.timers.wall_clock import Clock
from creche.model.end_of_run import Stop
from creche.model.enums import Waiting
from creche.model.errors import StorageError
from creche.model.task import TaskRow
from creche.model.transitions import Park
from creche.model.waits import Wait
from creche.storage import signals, waits
from creche.storage.db.transaction import Operation, Transaction
from creche.storage.signals import Signal

T = TypeVar("T")
Args = TypeVarTuple("Args")

#: With more waits than this, a task is not examined at each change to see if it could be unloaded.
_EXAMINED = 64


class SlotOwner(Protocol):
    """What a slot needs of its task's actor."""

    record: TaskRow
    stopping: Stop | None
    over: bool
    branches: Branches | None

    def save_slot_soon(self) -> None: ...
    def reset_limits(self) -> None: ...


@attrs.define(eq=False)
class Waiter:
    """A branch that is in a wait."""

    wait: Wait
    #: Whether what it waits for has come, although its branch may not have run since.
    ready: Callable[[], bool] | None = None
    #: For a wait for tasks: their ids, and the addresses of its rows, one for each.
    tasks: Container[str] = ()
    addresses: Collection[str] = ()
    #: For a wait for a signal: takes the signal that the ledger has for it.
    deliver: Callable[[Signal], None] | None = None
    #: For a wait for a signal: raises `InvalidInput` for JSON that does not fit its type.
    check: Callable[[str], object] | None = None
    branch: trio.lowlevel.Task = attrs.field(factory=trio.lowlevel.current_task)
    #: The innermost piece of work that it is in.
    work: Work | None = attrs.field(default=None, init=False)

    def is_over(self, now: int) -> bool:
        overdue = self.wait.deadline is not None and now >= self.wait.deadline
        return overdue or (self.ready is not None and self.ready())

    def rows(self) -> list[tuple[Wait, str | None]]:
        if not self.addresses:
            return [(self.wait, None)]
        return [(attrs.evolve(self.wait, id=f"{self.wait.id}/{to}"), to) for to in self.addresses]


@attrs.define(eq=False)
class Work:
    """A piece of work of some task, and the piece that it is inside."""

    slot: LaneSlot
    #: The journal's prefix for the names used here.
    path: str
    outer: Work | None
    #: Waits that were begun inside it and have yet to end.
    waits: int = 0
    ended: bool = False
    #: The scope of its time limit; and while a pause has stopped that, the seconds left.
    limit: trio.CancelScope | None = None
    time_left: float | None = None
    #: Whether an unloading would lose it.
    pins: bool = True
    token: Token[Work | None] = attrs.field(init=False)

    @property
    def busy(self) -> bool:
        return not (self.waits or self.ended)


#: The innermost piece of work that the running code is in.
current_work: ContextVar[Work | None] = ContextVar("creche_work", default=None)


class LaneSlot:
    __slots__ = (
        "_actor",
        "_busy",
        "_calls",
        "_clock",
        "_expected",
        "_nursery",
        "_reading",
        "_refreshed",
        "_registry",
        "_requests",
        "_saved",
        "_saving",
        "_signals_read",
        "_to_save",
        "_work",
        "touched",
        "unsaved",
        "waiters",
    )

    def __init__(
        self, actor: SlotOwner, registry: Registry, clock: Clock, nursery: trio.Nursery
    ) -> None:
        #: By the ids of their waits, oldest first.
        self.waiters: collections.OrderedDict[str, Waiter] = collections.OrderedDict()
        #: When the task last showed progress, on trio's clock.
        self.touched = -math.inf
        #: Its state or its waits have changed, and that is not yet committed.
        self.unsaved = False
        self._actor = actor
        self._registry = registry
        self._clock = clock
        self._nursery = nursery
        # Open pieces of work that pin the task in memory, and those that no wait has suspended.
        self._work = self._busy = 0
        # Calls of `attend` that are under way.
        self._calls = 0
        # Made on demand, since most runs never wait for their slot.
        self._refreshed: trio_util.RepeatedEvent | None = None
        # Waiters whose rows are to be opened or closed: by the next commit, and by the present.
        self._to_save: list[Waiter] = []
        self._saving: list[Waiter] = []
        # How many calls of `request` there have been, and the last of them that was committed.
        self._requests = self._saved = 0
        # The record's count of signals when they were last read, and whether a read is under way.
        self._signals_read = actor.record.signals
        self._reading = False
        # An event for each wait for admission, by its id. It is set once the wait is over.
        self._expected: dict[str, trio.Event] = {}

    @property
    def parked(self) -> bool:
        return bool(self.waiters) and not self._busy

    @property
    def resting(self) -> bool:
        """It is parked or regaining its slot. That time does not count as idle."""
        return self.parked or self.unsaved or self._actor.record.waiting_on is not None

    @property
    def dormant(self) -> bool:
        """It can do nothing now, and would lose nothing by moving to another host."""
        now = self._clock.now()
        return (
            self._actor.record.resume
            and self._actor.stopping is None
            and self.parked
            and not (self._calls or self._reading)
            and not any(waiter.is_over(now) for waiter in self.waiters.values())
        )

    @property
    def unloadable(self) -> bool:
        """Its rows say all that it waits for, and a replay would give back all that it holds."""
        return not self.unsaved and self.dormant and self._holds_nothing()

    def touch(self) -> None:
        self.touched = trio.current_time()

    @property
    def path(self) -> str | None:
        """The journal's prefix for the names that the running code uses, if it is inside work."""
        work = self._current_work()
        return None if work is None else work.path

    async def begin_work(self, path: str | None = None) -> Work:
        """Begin a piece of work, once the task has its slot. Pass it to `end_work` afterwards."""
        outer = self._current_work()
        work = Work(self, path or (outer.path if outer else ""), outer)
        work.token = current_work.set(work)
        self._work += 1
        self._count_work(+1)
        if self.resting:
            try:
                await self._regain()
            except BaseException:
                self.end_work(work)
                raise
        self.touch()
        return work

    def allow_unloading(self, work: Work) -> None:
        """A replay can begin this piece again, so a wait inside it need not keep the task."""
        self._work -= work.pins
        work.pins = False

    def end_work(self, work: Work) -> None:
        self.touch()
        # A wait that it began may go on, in a nursery from outside it.
        self._count_work(-work.busy)
        self._work -= work.pins
        work.ended = True
        current_work.reset(work.token)
        del work.token  # it refers to the context, which would make a cycle

    @contextlib.contextmanager
    def expecting(self, wait_id: str) -> Iterator[trio.Event]:
        """An event for when a wait's row is over. Enter this before the commit that opens it."""
        self._expected[wait_id] = over = trio.Event()
        try:
            yield over
        finally:
            del self._expected[wait_id]

    async def attend(self, call: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """Make a brief call that needs no slot, but that a closing host must wait for.

        It is repeated after a storage error, so that none fails the body. That must be safe.
        """
        self._calls += 1
        try:
            return await self._registry.retry_storage(call, *args)
        finally:
            self._calls -= 1
            self.touch()
            if self.waiters and not self._calls:
                self._registry.catch_up()  # the host may now find the task dormant

    async def park(self, waiter: Waiter, until: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """A wait: go without a slot during ``until``, and return once the task has one again.

        A wait that is cancelled raises at once, since the very task that it gave up on may be
        holding the slot. The next piece of work waits for the slot instead.
        """
        work = waiter.work = self._current_work()
        self.waiters[waiter.wait.id] = waiter
        self._count_wait(waiter, work, +1)
        try:
            result = await until(*args)
        finally:
            del self.waiters[waiter.wait.id]
            self._count_wait(waiter, work, -1)
        await self._regain()
        return result

    def pause_changed(self) -> None:
        for waiter in self.waiters.values():
            work = waiter.work
            while work is not None:
                self._keep_time(work)
                work = work.outer

    def ask_again(self) -> None:
        """End every wait for admission, so that its step asks afresh."""
        for over in self._expected.values():
            over.set()

    def forget(self, wait: Wait) -> None:
        """Close the row of a wait that ended while no host had the task."""
        self._to_save.append(Waiter(wait))
        self._actor.save_slot_soon()

    def request(self) -> Operation[None]:
        """The operation that brings the task's rows into line with its waits as they are now."""
        run = self._actor.record
        self._requests += 1
        self._saving, self._to_save = self._to_save, []
        changed = dict.fromkeys(self._saving)
        opened = [row for w in changed if self.waiters.get(w.wait.id) is w for row in w.rows()]
        closed = [row.id for w in changed if w.wait.id not in self.waiters for row, _ in w.rows()]
        park = self._park()
        # A wait for a signal opens its own row, in an operation that may not have run yet.
        listening = (
            [w.wait.id for w in self.waiters.values() if w.deliver]
            if park and park.unloadable
            else []
        )

        def save(tx: Transaction) -> None:
            task = tx.task(run.task_id)
            if task is None or task.holder != tx.host or task.claims != run.claims:
                return
            waits.close(tx, task.task_id, closed)
            for wait, address in opened:
                task = waits.open_wait(tx, task, wait, address)
            if park is not None and not waits.all_exist(tx, listening):
                tx.lanes.park(tx, task, attrs.evolve(park, unloadable=False))
            else:
                tx.lanes.park(tx, tx.latest(task), park)

        return save

    def after_commit(self, *, committed: bool) -> None:
        """The commit that had the last `request` is over."""
        if committed:
            self._saved = self._requests
            if self._refreshed is not None:
                self._refreshed.set()
        else:
            self._to_save[:0] = self._saving
        self._saving = []

    def refresh(self, *, moved: bool) -> None:
        """The record or `unsaved` has changed; ``moved`` if it may have gained or lost its slot."""
        if moved and self._is_live():
            self.touch()
            self._actor.reset_limits()
        if self._refreshed is not None:
            self._refreshed.set()
        listening = self.waiters or self._expected
        if self._actor.record.signals > self._signals_read and listening and not self._reading:
            self._reading = True
            self._nursery.start_soon(self._deliver_signals, self._actor.record.task_id)

    @trio.lowlevel.enable_ki_protection
    async def _deliver_signals(self, task_id: str) -> None:
        """Read the signals that have come, and wake only the waits that they are for.

        If each wait read for itself at each signal, n waits would take n² reads.
        """
        registry = self._registry
        with contextlib.suppress(StorageError):  # the host is failing with it
            while self._actor.record.signals > self._signals_read and not self._actor.over:
                self._signals_read = self._actor.record.signals
                found, over = await registry.retry_storage(
                    registry.read,
                    lambda db: (signals.answered(db, task_id), waits.over(db, task_id)),
                )
                for wait_id in over:
                    if wait_id in self._expected:
                        self._expected[wait_id].set()
                for wait_id, signal in found:
                    if (waiter := self.waiters.get(wait_id)) and waiter.deliver:
                        waiter.deliver(signal)
        self._reading = False
        registry.catch_up()

    def _park(self) -> Park | None:
        """What the record should say that the task waits for: the oldest of its waits."""
        if not self.parked:
            return None
        wait = next(iter(self.waiters.values())).wait
        unloadable = (
            self._actor.record.resume
            and len(self.waiters) <= _EXAMINED
            and self._holds_nothing()
            and not any(w.ready() for w in self.waiters.values() if w.addresses and w.ready)
        )
        return Park(wait.on, wait.name, wait.deadline, unloadable)

    def _holds_nothing(self) -> bool:
        """Every branch is in a wait, or at the end of a nursery, with no deadline or shield."""
        branches, waiting = self._actor.branches, {w.branch for w in self.waiters.values()}
        return branches is not None and not self._work and branches.are_parked(waiting)

    def _current_work(self) -> Work | None:
        work = current_work.get()
        return work if work is not None and work.slot is self else None

    async def _regain(self) -> None:
        since = self._requests
        while self.resting and not self.parked and self._is_live():
            # This branch's change is saved. It must not wait for those of other branches too,
            # which may keep entering and leaving waits.
            if self._saved > since and self._actor.record.waiting_on is None:
                return
            if self._refreshed is None:
                self._refreshed = trio_util.RepeatedEvent()
            await self._refreshed.wait()

    def _keep_time(self, work: Work) -> None:
        """A step's time limit stops while its task is paused and it is in a wait."""
        if (limit := work.limit) is None or work.ended:
            return
        stopped = work.waits and self._actor.record.paused
        if stopped and work.time_left is None:
            work.time_left, limit.deadline = limit.deadline - trio.current_time(), math.inf
        elif not stopped and work.time_left is not None:
            limit.deadline, work.time_left = trio.current_time() + work.time_left, None

    def _count_work(self, change: int) -> None:
        self._busy += change
        if self.waiters:
            self._save_soon()

    def _count_wait(self, waiter: Waiter, work: Work | None, change: int) -> None:
        while work is not None:
            was_busy = work.busy
            work.waits += change
            self._busy += work.busy - was_busy
            self._keep_time(work)
            work = work.outer
        # The wait of a run that is stopped stays open, for the run that follows.
        if waiter.wait.on is not Waiting.SIGNAL and self._is_live():
            self._to_save.append(waiter)
        self._save_soon()

    def _save_soon(self) -> None:
        if self._is_live():
            self.unsaved = True
            self._actor.save_slot_soon()

    def _is_live(self) -> bool:
        """False once the run is stopping: its grace is short, so cleanup never waits for a slot."""
        return self._actor.stopping is None and not self._actor.over
