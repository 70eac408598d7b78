"""A task's actor: it runs the body, commits how that ended, and makes the delivery attempts.

The actor exists while its task has something to do, and otherwise the task is only rows. The
dispatcher makes one from the task's record when a commit claims the task for this host (`run`), or
when a notice is due and the task has no actor (`deliver`). An actor has at most one run, so a retry
or a reload gets a new one.

A run goes through these states::

    running --------------------------------> over --> concluded
       |                                       ^
       +-- stop() --> stopping ----------------+
                         |
                         +-- grace is spent --> given up

- *stopping*: a cancel, a time limit, unloading or the host's closing has cancelled the body. The
  first reason decides the outcome, and the settlement grace begins.
- *over*: the body has returned or raised. The actor posts the conclusion to the registry.
- *concluded*: that commit is published, and the dispatcher drops the actor.
- *given up*: the body outlived its grace, so the record ends without it, as ``stop_unconfirmed``.
"""

from __future__ import annotations

import contextlib
import functools
import math
import random
from collections.abc import Awaitable, Callable
from typing import Protocol

import attrs
import trio

from creche.actors.branches.tracking import Branches
from creche.actors.delivery import Channels
from creche.actors.logs import logger
from creche.actors.registry import Registry
from creche.actors.run import conclusion, isolation
from creche.actors.run.grace import Grace
from creche.actors.run.slots import LaneSlot
from creche.actors.run.time_limits import TimeLimits
from creche.actors.timers.alarm_heap import Alarm, Alarms
from creche.actors.timers.wall_clock import Clock
from creche.model import end_of_run, outcomes
from creche.model.end_of_run import AttemptEnd, Stop
from creche.model.enums import Status
from creche.model.errors import StorageError
from creche.model.settings import Retry, Settings
from creche.model.task import Outcome, TaskRow
from creche.storage.db.transaction import Operation, RunStart
from creche.storage.outbox import PendingSend


class Policy(Protocol):
    """What a definition says about its runs."""

    @property
    def retry(self) -> Retry | None: ...
    @property
    def idle_timeout(self) -> float | None: ...


class Supervisor(Protocol):
    """What a task's actor needs of the dispatcher."""

    registry: Registry
    clock: Clock
    alarms: Alarms
    nursery: trio.Nursery
    settings: Settings
    random: random.Random
    on_interrupt: Callable[[KeyboardInterrupt], None]

    def holds(self, actor: TaskActor) -> bool: ...
    def dismiss(self, actor: TaskActor) -> None: ...
    def save_slot_soon(self, actor: TaskActor) -> None: ...


#: Runs a task's function. It gives None if it has called `TaskActor.decline`.
Body = Callable[["TaskActor", RunStart], Awaitable[Outcome | None]]

SHUTDOWN = Stop(Outcome(Status.CANCELLED, error="Its host stopped."), releases=True)
UNLOAD = Stop(Outcome(Status.CANCELLED, error="It did not unload within the grace."), releases=True)


@functools.lru_cache(maxsize=1)  # a cascade gives all of its tasks the same reason
def _cancelled(reason: str | None) -> Stop:
    return Stop(Outcome(Status.CANCELLED, error=reason))


class TaskActor:
    __slots__ = (
        "_catch_up_alarm",
        "_catching_up",
        "_declined",
        "_deferred",
        "_given_up",
        "_grace_alarm",
        "_last_wait",
        "_limits",
        "_open_waits",
        "_sends",
        "_slot",
        "_supervisor",
        "branches",
        "claim",
        "cleans_up",
        "error",
        "failed_step",
        "grace",
        "on_stop",
        "outcome",
        "over",
        "record",
        "stopping",
    )

    def __init__(self, supervisor: Supervisor, record: TaskRow) -> None:
        #: The latest published revision, and the one with which this run began.
        self.record = self.claim = record
        #: Why the body is being stopped, if it is.
        self.stopping: Stop | None = None
        #: The body has returned or raised; and if so, with what.
        self.over = False
        self.outcome: Outcome | None = None
        self.error: BaseException | None = None
        #: The name of the step that raised the body's error.
        self.failed_step: str | None = None
        self.grace = Grace(supervisor.settings.settlement_grace)
        #: Those of the body, while it runs.
        self.branches: Branches | None = None
        #: Called when the body is cancelled, and when it ends.
        self.on_stop: Callable[[], None] | None = None
        #: The body skipped some cleanup, because a later run is to go on with the task.
        self.cleans_up = False
        self._supervisor = supervisor
        self._slot: LaneSlot | None = None
        self._limits: TimeLimits | None = None
        self._grace_alarm: Alarm | None = None
        # The scope in which `give_up` waits for the body one last time.
        self._last_wait: trio.CancelScope | None = None
        self._given_up = False
        # A task that was unloaded with cleanup to do must replay as far as its wait before it is
        # stopped, or the cleanup would never run. Until then, a stop is deferred.
        self._catching_up = record.cleans_up
        self._deferred: Stop | None = None
        self._catch_up_alarm: Alarm | None = None
        # The ids of its waits' rows, if it was stopped at a point where it could be unloaded.
        self._open_waits: list[str] | None = None
        self._declined: str | None = None
        # The delivery attempts under way.
        self._sends: dict[PendingSend, trio.CancelScope] = {}

    @property
    def ended(self) -> bool:
        """The record has ended or moved on, or is about to, so the body may do no more for it."""
        return self.over or self._given_up or not self._supervisor.holds(self)

    # Running

    @trio.lowlevel.enable_ki_protection
    async def run(self, body: Body, start: RunStart, policy: Policy) -> bool:
        """Gives whether the body raised nothing, and so has left this trio task sound."""
        self._start_limits(policy.idle_timeout)
        task = trio.lowlevel.current_task()
        try:
            with self.grace.scope:
                self.outcome = await body(self, start)
            isolation.require_closed(task)
        except BaseException as caught:
            if self._is_teardown(outcomes.first_cause(caught), task):
                raise
            raised = isolation.explain(caught, task)
            error = self.error = outcomes.first_cause(raised)
            self.outcome = outcomes.outcome_of(raised, step=self.failed_step)
            if isinstance(error, KeyboardInterrupt):
                # Ctrl-C lands in whichever code is running, but it is meant for the host.
                self.stopping = self.stopping or SHUTDOWN
                self._supervisor.on_interrupt(error)
        finally:
            self._end()
        operation = self._conclusion(policy.retry)
        if self._supervisor.holds(self):
            # No need to wait for the commit: a closing host waits for each actor that it holds.
            self._supervisor.registry.post(self, operation)
        else:
            await self._commit(operation)
        return self.error is None

    def see(self, record: TaskRow) -> None:
        """Take a new revision of the record, and stop the body if that asks for a cancel."""
        moved = self.record.waiting_on is not record.waiting_on
        pause_changed, self.record = record.paused_at != self.record.paused_at, record
        if pause_changed and self._limits is not None:
            self._limits.set_paused(record.paused)
        if pause_changed and self._slot is not None:
            self._slot.pause_changed()
        if record.cancel_requested_at is not None and self.stopping is None:
            self._stop_once_caught_up(_cancelled(record.cancel_reason))
        if self._slot is not None:
            self._slot.refresh(moved=moved)

    def _start_limits(self, idle_timeout: float | None) -> None:
        if self.stopping is None and (self.record.timeout is not None or idle_timeout is not None):
            idle = None if idle_timeout is None else (idle_timeout, self.slot)
            alarms = self._supervisor.alarms
            self._limits = TimeLimits(alarms, self.record, idle, self._stop_once_caught_up)

    def _cancel_limits(self) -> None:
        if self._limits is not None:
            self._limits.cancel()
            self._limits = None

    def _end(self) -> None:
        self.over = True
        self.branches = None
        if self.on_stop is not None:
            self.on_stop()
            self.on_stop = None
        self.caught_up()
        self._cancel_limits()
        self._supervisor.alarms.unset(self._grace_alarm)
        if self._last_wait is not None:
            self._last_wait.cancel()

    def _is_teardown(self, error: BaseException, task: trio.lowlevel.Task) -> bool:
        """Whether ``error`` means that the host is going down.

        Its type does not tell, since a body can raise a `trio.Cancelled` that it got elsewhere.
        """
        if isinstance(error, GeneratorExit):
            return not isolation.is_running(task)  # the garbage collector is closing the coroutine
        return isinstance(error, trio.Cancelled) and trio.current_effective_deadline() == -math.inf

    # Waiting

    @property
    def slot(self) -> LaneSlot:
        # Made on demand: it refers back to this, and cycles make work for the garbage collector.
        if self._slot is None:
            supervisor = self._supervisor
            self._slot = LaneSlot(self, supervisor.registry, supervisor.clock, supervisor.nursery)
        return self._slot

    def drop_slot(self) -> None:
        """Break that cycle, unless the body may still use the slot."""
        if self.over:
            self._slot = None

    @property
    def dormant(self) -> bool:
        return self._slot is not None and self._slot.dormant

    def awaits(self, task_id: str) -> bool:
        """Whether the body waits for that task.

        This runs on the writer's thread, so it must not make the slot: the loop may be making one.
        """
        slot = self._slot
        return slot is not None and any(
            task_id in w.tasks for w in tuple(dict.values(slot.waiters))
        )

    def save_slot_soon(self) -> None:
        self._supervisor.save_slot_soon(self)

    def reset_limits(self) -> None:
        if self._limits is not None:
            self._limits.reset()

    # Stopping

    def stop(self, reason: Stop) -> None:
        """Cancel the body, and start the settlement grace."""
        if self.mark_stopping(reason):
            self.interrupt()

    def mark_stopping(self, reason: Stop) -> bool:
        """The first half of `stop`: decide the outcome. Gives False if it was decided already."""
        if self.stopping is not None or self.over:
            return False
        if reason.releases and self._slot is not None and self._slot.unloadable:
            self._open_waits = [row.id for w in self._slot.waiters.values() for row, _ in w.rows()]
        self.stopping = reason
        self._cancel_limits()
        return True

    def interrupt(self) -> None:
        """The second half of `stop`: cancel the body."""
        assert self.stopping is not None
        if not self.over:
            stop = self.stopping
            released = "unloaded" if stop is UNLOAD else "host_stopped"
            self.grace.begin(released if stop.releases else stop.outcome.status)
            suspending = stop.releases and self.record.resume
            if self.grace.in_cleanup and self._slot is not None and not suspending:
                # The steps that are still held are shielded cleanup, which nothing may hold now.
                self._slot.ask_again()
            if self.on_stop is not None:
                self.on_stop()
            if self._grace_alarm is None:
                self._grace_alarm = self._supervisor.alarms.set(self.grace.ends, self._give_up_soon)

    def kill_at(self) -> float:
        """When a process that is sent TERM now must be sent KILL, on trio's clock."""
        return min(self.grace.ends, trio.current_time() + self._supervisor.settings.kill_grace)

    def caught_up(self) -> bool:
        """The replay has come to where the last run left off. True if that stops the run."""
        self._catching_up = False
        if (deferred := self._deferred) is not None:
            self._deferred = None
            self._supervisor.alarms.unset(self._catch_up_alarm)
            self.stop(deferred)
        return deferred is not None

    def _stop_once_caught_up(self, reason: Stop) -> None:
        if not self._catching_up:
            self.stop(reason)
        elif self._deferred is None:
            self._deferred = reason
            # A replay that never gets there is stopped all the same.
            limit = trio.current_time() + self._supervisor.settings.settlement_grace
            self._catch_up_alarm = self._supervisor.alarms.set(limit, self.caught_up)

    def _give_up_soon(self) -> None:
        self._supervisor.nursery.start_soon(self.give_up)

    @trio.lowlevel.enable_ki_protection
    async def give_up(self) -> None:
        """The grace is over. Unless the body ends now, its record ends without it."""
        with trio.CancelScope() as self._last_wait:
            if not self.over:
                await self.grace.wait_spent()
        if not self.over:
            assert self.stopping is not None
            self._given_up = True
            unconfirmed = attrs.evolve(self.stopping.outcome, unconfirmed=True)
            await self._commit(self._conclude(AttemptEnd(unconfirmed)))

    # Concluding

    def give_back(self) -> None:
        """In place of `run`, if a cancel or the host's halt came at the same time as the claim."""
        self.over = True
        released = AttemptEnd(SHUTDOWN.outcome, released=True)
        self._supervisor.registry.post(self, self._conclude(released))

    def decline(self, why: str) -> None:
        """Leave the task for a host that can read its arguments."""
        self._declined = why

    def commit_failed(self, operation: Operation[None]) -> None:
        """The registry calls this if the conclusion that was posted did not commit."""
        if self._supervisor.holds(self):
            self._supervisor.nursery.start_soon(self._commit, operation)

    def _conclusion(self, retry: Retry | None) -> Operation[None]:
        record, name = self.record, self.record.definition or ""
        if self._declined is not None:
            logger.warning(
                "task %s (%s) is left for a host that can read it", record.short_id, name
            )
            return conclusion.decline(self.claim, self._declined, late=self._is_late())
        pause = functools.partial(
            conclusion.pause_after,
            retry=retry,
            failures=record.failures + 1,
            chance=self._supervisor.random,
            name=name,
        )
        end = end_of_run.after_run(
            self.outcome, self.error, self.stopping, resume=record.resume, pause=pause
        )
        if end.retry_after is not None:
            status = end.outcome.status
            logger.info("task %s (%s) %s, and will be retried", record.short_id, name, status)
        return self._conclude(end)

    def _conclude(self, end: AttemptEnd) -> Operation[None]:
        return conclusion.conclude(
            self.claim,
            end,
            late=self._is_late(),
            open_waits=self._open_waits,
            cleans_up=self.cleans_up,
        )

    def _is_late(self) -> bool:
        return self.over and (self._given_up or not self._supervisor.holds(self))

    @trio.lowlevel.enable_ki_protection
    async def _commit(self, operation: Operation[None]) -> None:
        try:
            await self._supervisor.registry.commit_retrying(operation)
        except StorageError:
            # The host is failing with this error. The next one will recover the task.
            self._supervisor.dismiss(self)
            self._supervisor.registry.catch_up()  # wakes `Dispatcher.halt`, to see that it is gone

    # Delivering

    def deliver(
        self, send: PendingSend, channels: Channels, nursery: trio.Nursery, done: Callable[[], None]
    ) -> None:
        """Start an attempt to send a notice of this task. ``done`` is called however it ends."""
        self._sends[send] = trio.CancelScope()
        nursery.start_soon(self._deliver, send, channels, done)

    def call_off(self, send: PendingSend) -> None:
        """Cancel the attempt, if it is still under way: its notice has been dropped."""
        if (scope := self._sends.get(send)) is not None:
            scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def _deliver(
        self, send: PendingSend, channels: Channels, done: Callable[[], None]
    ) -> None:
        try:
            # The retries end in an error only if the host is failing with it.
            with self._sends[send], contextlib.suppress(StorageError):
                await self._supervisor.registry.commit_retrying(await channels.try_to_send(send))
        finally:
            del self._sends[send]
            done()
