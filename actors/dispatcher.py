"""Makes the actors of tasks, and supervises those that have a run on this host.

A run starts only when a commit that claims its task is published (`Dispatcher.changed`). So a
caller that is cancelled in the middle of a spawn cannot leave a task claimed and not running. The
dispatcher also saves the runs' slots with each commit, unloads the runs that stay parked, and stops
them all when the host closes.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Mapping

import trio
import trio_util

from creche.actors.branches import start_order
from creche.actors.registry import STOP_SLICE, TURN, Registry
from creche.actors.run.abandoned_generators import guard_generators
from creche.actors.run.isolation import Isolation
from creche.actors.task import SHUTDOWN, UNLOAD, Body, Policy, TaskActor
from creche.actors.timers.alarm_heap import Alarm, Alarms
from creche.actors.timers.wall_clock import Clock
from creche.model.end_of_run import Stop
from creche.model.enums import Status
from creche.model.errors import StorageError
from creche.model.settings import Settings
from creche.model.task import Outcome, TaskRow
from creche.model.validation import millis
from creche.storage.db.transaction import HISTORY, Operation, RunStart, Transaction
from creche.storage.lane_queue import Intake
from creche.storage.lanes import Lanes
from creche.storage.tasks import alarms

_EVICTED = Stop(Outcome(Status.CANCELLED, error="Another host took it over."))


class Dispatcher:
    def __init__(
        self,
        registry: Registry,
        lanes: Lanes,
        nursery: trio.Nursery,
        *,
        policies: Mapping[str, Policy],
        body: Body,
        on_interrupt: Callable[[KeyboardInterrupt], None],
        clock: Clock,
        settings: Settings,
        chance: random.Random,
    ) -> None:
        self.registry = registry
        self.clock = clock
        #: On trio's clock, for graces, time limits and unloading. Most of them stop a task.
        self.alarms = Alarms(per_turn=STOP_SLICE)
        self.nursery = nursery
        self.settings = settings
        self.random = chance
        self.on_interrupt = on_interrupt
        #: One for each task whose record names this host as its holder.
        self.actors: dict[str, TaskActor] = {}
        #: Some task here waits for other hosts to leave it a slot in a shared lane.
        self.bidding = trio_util.AsyncBool(False)
        guard_generators()
        trio.lowlevel.add_instrument(start_order.SPAWNS)
        self._isolation = Isolation(nursery)
        self._lanes = lanes
        self._policies = policies
        self._body = body
        self._halted = False
        # The runs whose slots are to be saved by the next commit, and by the one under way.
        self._to_save: dict[TaskActor, None] = {}
        self._saving: dict[TaskActor, None] = {}
        self._needs_commit = trio_util.AsyncBool(False)
        self._last_busy: TaskActor | None = None
        # One for each resumable run that is parked.
        self._unload_alarms: dict[TaskActor, Alarm | None] = {}

    def changed(self, record: TaskRow, start: RunStart | None) -> None:
        """A commit has changed a task: start, inform or dismiss its actor."""
        actor = self.actors.get(record.task_id)
        ours = record.holder == self._lanes.host
        if actor is not None and not (ours and actor.claim.claims == record.claims):
            actor.stop(_EVICTED)
            self.dismiss(actor)
        elif actor is not None:
            actor.see(record)
            return
        if ours and start is not None:
            assert record.definition is not None
            actor = TaskActor(self, record)
            self.actors[record.task_id] = actor
            if self._halted or (record.cancel_requested_at is not None and not record.cleans_up):
                actor.give_back()
            else:
                actor.see(record)
                policy = self._policies[record.definition]
                run = functools.partial(actor.run, self._body, start, policy)
                self._isolation.start_soon(run, record.definition)

    def actor_of(self, record: TaskRow) -> TaskActor:
        """The actor that is running the task here, or else one made from its record."""
        return self.actors.get(record.task_id) or TaskActor(self, record)

    def holds(self, actor: TaskActor) -> bool:
        return self.actors.get(actor.record.task_id) is actor

    def dismiss(self, actor: TaskActor) -> None:
        if self.holds(actor):
            del self.actors[actor.record.task_id]
            actor.drop_slot()
            if self._unload_alarms:
                self.alarms.unset(self._unload_alarms.pop(actor, None))

    # Slots

    def save_slot_soon(self, actor: TaskActor) -> None:
        self._to_save[actor] = None
        self._needs_commit.value = True

    def before_commit(self) -> Operation[None] | None:
        """The operation that saves the slots. It shares a commit with each new wait's entry."""
        if not self.actors:
            self._to_save.clear()
            return None
        self._saving, self._to_save = self._to_save, {}
        requests = [actor.slot.request() for actor in self._saving]

        def save_slots(tx: Transaction) -> None:
            for request in requests:
                request(tx)
            # A parent must not lose the slot that its child frees to a task from the queue.
            for child in [
                r for r in tx.changes.records.values() if r.parent_task_id and not r.active
            ]:
                parent = self.actors.get(child.parent_task_id or "")
                if parent and parent.awaits(child.task_id):
                    record = tx.task(parent.record.task_id)
                    if record and record.holder == tx.host:
                        tx.lanes.park(tx, record, None)

        return save_slots

    def after_commit(self, *, committed: bool) -> None:
        if not committed:
            self._to_save = self._saving | self._to_save
        for actor in self._saving:
            actor.slot.after_commit(committed=committed)
            self._time_unloading(actor)
            if actor not in self._to_save:
                actor.slot.unsaved = False
                actor.slot.refresh(moved=True)
        self._saving = {}
        self.bidding.value = bool(self._lanes.shared.bidding)
        self._needs_commit.value = bool(self._to_save) or self._lanes.stirred or not committed

    @trio.lowlevel.enable_ki_protection
    async def keep_committing(self) -> None:
        """Ask for a commit whenever slots are to be saved, or the last left a lane to fill."""
        while True:
            await self._needs_commit.wait_value(True)
            try:
                await self.registry.commit_retrying(lambda _: None)
            except StorageError:
                return  # the host is failing with this error

    # Unloading

    def _time_unloading(self, actor: TaskActor) -> None:
        """Count `Settings.unload_after` from now, if the run is parked and could be resumed."""
        self.alarms.unset(self._unload_alarms.pop(actor, None))
        if actor.record.resume and actor.slot.parked and self.holds(actor):
            due = trio.current_time() + self.settings.unload_after
            unload = functools.partial(self._unload, actor)
            self._unload_alarms[actor] = self.alarms.set(due, unload)

    def _unload(self, actor: TaskActor) -> None:
        """Unload the run, unless it holds something or is soon to wake: then look again later."""
        soon = self.clock.now() + millis(self.settings.unload_after)
        waiters = actor.slot.waiters.values()
        if actor.slot.unloadable and not any(waiter.is_over(soon) for waiter in waiters):
            actor.stop(UNLOAD)
        elif actor.stopping is None:
            self._time_unloading(actor)

    # Opening and closing

    async def open(self, overdue: Operation[None]) -> None:
        """Begin to take queued work. ``overdue`` queues what came due while no host was open."""

        def admit(tx: Transaction) -> None:
            tx.lanes.intake = Intake.ALL
            tx.lanes.review(tx)
            overdue(tx)

        await self.registry.commit(admit)

    def narrow(self, intake: Intake) -> None:
        """From now on, take only this much of the queued work."""
        if not self._halted:
            self._lanes.intake = intake

    async def wait_quiet(self) -> None:
        """Wait until every run is dormant, and no work that this host must finish is queued."""
        while True:
            if self._all_dormant():
                changes = self.registry.next(HISTORY)
                # A commit and not a read, so that it follows any spawn whose caller was cancelled.
                owes = await self.registry.commit_retrying(alarms.has_work_ahead)
                if changes.is_set():
                    continue
                owes = (owes or self.bidding.value) and self._lanes.intake is Intake.OWN
                if not (owes or self._needs_commit.value) and self._all_dormant():
                    return
            await self.registry.next(TURN).wait()

    def mark_all_stopping(self) -> None:
        """The first half of `halt`. A body that raises after this counts as stopped, not failed."""
        self._halted = True
        self._lanes.intake = Intake.NONE
        for actor in self.actors.values():
            actor.mark_stopping(SHUTDOWN)

    async def halt(self) -> None:
        """Stop every body, and wait until each task's record has ended or been given back."""
        # All are marked before any is cancelled, or a parent could fail from its child's cancel.
        self.mark_all_stopping()
        self._isolation.close()
        stopping = [actor for actor in self.actors.values() if actor.stopping is SHUTDOWN]
        for count, actor in enumerate(stopping, start=1):
            actor.interrupt()
            if count % STOP_SLICE == 0:
                await trio.lowlevel.checkpoint()
        # A commit that is under way may yet claim a task.
        self.registry.catch_up()
        await self.registry.next(TURN).wait()
        while self.actors:
            await self.registry.next(TURN).wait()

    def _all_dormant(self) -> bool:
        # The last to be busy mostly still is, which saves a walk past all those parked.
        busy = self._last_busy
        if busy is None or not self.holds(busy) or busy.dormant:
            busy = next((actor for actor in self.actors.values() if not actor.dormant), None)
        self._last_busy = busy
        return busy is None
