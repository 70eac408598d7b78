"""A host from opening to closing: its nurseries, what runs in each, and the order of shutdown.

`SupervisionTree._serve` nests four nurseries. The innermost closes first, so each can rely on those
outside it::

    services          the registry, the alarms, and the watch for other processes' commits
      task_actors     the tasks' actors with their bodies, and the outbox
        plugin_calls  calls to `Backing`, `Remote` and `Sessions`, and the cancel handles
          timers      the deadlines of waits, cron jobs and the sweeper

Other code only asks for shutdown, by calling `leave` or `stop`. `SupervisionTree.run` takes the
host through these states::

    opening     Lock, register in the ledger, and recover the tasks of dead hosts.
    open        Take any work.
    draining    Let work finish. After `leave` (the ``open_host`` block has ended) that is all that
                can run. After `stop`, spawns are refused, and it lasts for ``drain`` seconds.
    halting     Cancel the bodies that are left. Each has the settlement grace, and then its task
                has ended or is given back.
    finishing   Let plugin calls end and try each notice that is due, within one more grace.
    closed      Once the last body has returned, leave the ledger and unlock.

Say ``host.stop(drain=5)`` finds a task that needs 2 seconds more, and a resumable one that needs an
hour. The first succeeds. After 5 seconds the second is cancelled and goes back in the queue. The
first one's notice gets a try if it has had none, and the ``open_host`` block is cancelled.

No actor is restarted, since its memory may be half changed. When one raises, trio cancels its
nursery, `_crash` runs, and the host goes down as if it had been killed: it writes nothing
more, answers every waiter, stops the bodies and unlocks. The next host recovers the work.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path

import trio

from creche.actors.asyncio_bridge.host_bridges import HostBridges
from creche.actors.cron import Scheduler
from creche.actors.environment import Environment
from creche.actors.logs import log_ending, log_raise
from creche.actors.readers import Readers
from creche.actors.registry import Registry
from creche.actors.shared_lanes import watch_other_hosts
from creche.actors.task import SHUTDOWN
from creche.actors.timers.ledger_deadlines import commit_when_due
from creche.actors.timers.wall_clock import Clock
from creche.model.errors import HostClosed, StorageError
from creche.model.ids import Ids
from creche.model.task import TaskRow
from creche.storage import definitions, host_locks, hosts, rates, uptime
from creche.storage.db.ledger import Ledger
from creche.storage.db.transaction import ALARMS, JOBS, Operation, RunStart, Transaction
from creche.storage.db.writer import Writer
from creche.storage.lane_queue import Intake
from creche.storage.lanes import Lanes
from creche.storage.process_identity import birth_of
from creche.storage.tasks import alarms
from creche.supervisors import spawn
from creche.supervisors.host_options import Configuration
from creche.supervisors.reported.ledger_lifecycle import LedgerLifecycle
from creche.supervisors.task_view import ViewParts
from creche.supervisors.wiring import Actors, wire

logger = logging.getLogger("creche")


class SupervisionTree:
    """Starts a host's actors, tells them of each commit, and closes them in order."""

    registry: Registry
    actors: Actors
    views: ViewParts

    def __init__(self, directory: Path, config: Configuration, environment: Environment) -> None:
        self.config = config
        self.settings = settings = config.settings
        self.environment = environment
        self.token = trio.lowlevel.current_trio_token()
        self.clock = Clock(environment.now)
        self._ids = Ids(environment.random)
        self.host_id = self._new_id()
        environment.host_named(self.host_id)
        self.ledger = Ledger(directory, busy_timeout=settings.busy_timeout, vfs=environment.vfs)
        self.lanes = Lanes(
            self.host_id,
            config.slots,
            remote=config.remotes,
            serves=config.serves,
            session_slots=settings.session_slots,
            definitions=config.definitions,
            shared=config.shared,
        )
        self._ledger_lifecycle = LedgerLifecycle(self.clock, config.tracer)
        self.lifecycle = config.lifecycle(self._ledger_lifecycle)
        #: The scope of the ``open_host`` block.
        self.block = trio.CancelScope()
        #: Set when the host is ready for use, or has failed to become so.
        self.opened = trio.Event()
        self.closed = trio.Event()
        #: What made the host stop of its own accord, for ``open_host`` to raise.
        self.failure: BaseException | None = None
        self.stopping = False
        self._closing = trio.Event()
        self._drain = trio.CancelScope()
        # Shields the actors: cancelled from outside, they could not commit their outcomes. The
        # ``open_host`` block turns its cancellation into a call of `stop`.
        self._guard = trio.CancelScope(shield=True)
        self._registered = False
        self._finished = False
        self._crashed = False
        self._task_actors: trio.Nursery | None = None

    def _new_id(self) -> str:
        return self._ids.new(self.clock.now())

    def _require_accepting(self) -> None:
        self.registry.require_open()
        if self.stopping:
            raise HostClosed("this host is stopping, and takes no new work")

    def leave(self) -> None:
        """Close once all that can run has run."""
        if not self._closing.is_set():
            self.actors.dispatcher.narrow(Intake.OWN)
            self.registry.begin_closing()
            self._closing.set()

    @trio.lowlevel.enable_ki_protection
    def stop(self, drain: float = 0) -> None:
        """Refuse new work, and stop what is still running after ``drain`` seconds."""
        self.stopping = True
        self._closing.set()
        self._drain.deadline = min(self._drain.deadline, trio.current_time() + drain)
        if self.opened.is_set() and not self.closed.is_set():
            self.actors.dispatcher.narrow(Intake.NEEDED if drain else Intake.NONE)
            self.registry.begin_closing()
            self.registry.catch_up()

    def _stop_at_once(self) -> None:
        """Like `stop`, if something else has cancelled the bodies. They do not count as failed."""
        self.actors.dispatcher.mark_all_stopping()
        self.stop()

    def fail(self, error: BaseException) -> None:
        """Stop at once, and have ``open_host`` raise ``error``."""
        self.failure = self.failure or error
        self.stop()

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        with self._guard:
            try:
                async with contextlib.AsyncExitStack() as files:
                    files.enter_context(self.environment.reserve())
                    await self._open_files(files)
                    await self._serve()
            except StorageError as error:
                self.failure = self.failure or error
            except BaseException as error:
                if isinstance(error, GeneratorExit) or _is_cancelled():
                    raise  # the whole process is going, as in a simulated kill
                cause = cause_in(error) or error
                log_raise(f"an actor of host {self.host_id}", cause, logging.ERROR)
                self.failure = self.failure or cause
                self.block.cancel()
            finally:
                self.closed.set()
                self.opened.set()

    # `CommitListener`, for the registry.

    @property
    def crashed(self) -> bool:
        # trio cancels the bodies before `_serve` gets the error. What they raise at that
        # cancellation must not be recorded as their outcome.
        task_actors = self._task_actors
        return self._crashed or (task_actors is not None and task_actors.cancel_scope.cancel_called)

    def before_commit(self) -> Operation[object] | None:
        return self.actors.dispatcher.before_commit()

    def changed(self, record: TaskRow, start: RunStart | None, *, ended: bool) -> None:
        self.actors.dispatcher.changed(record, start)
        if not self._finished:
            if not record.supervised:
                self.actors.reported_monitor.changed(record)
                self.actors.cancel_handles.changed(record)
            if record.remote:
                self.actors.remote_follower.changed(record)
            if ended:
                log_ending(record)
                self.actors.session_cleanup.ended(record)

    def after_commit(self, *, committed: bool) -> None:
        self.actors.dispatcher.after_commit(committed=committed)

    def on_fatal_error(self, error: StorageError) -> None:
        self.actors.dispatcher.mark_all_stopping()  # before the error reaches any body
        self.fail(error)

    async def _open_files(self, files: contextlib.AsyncExitStack) -> None:
        run, ledger = self.environment.run, self.ledger

        def connect() -> tuple[Writer, Readers, Callable[[], None]]:
            with contextlib.ExitStack() as on_error:
                writer = Writer(
                    ledger, settings=self.settings, lanes=self.lanes, clock=self.clock.now
                )
                on_error.callback(writer.close)
                readers = Readers(ledger, self.environment)
                on_error.callback(readers.disconnect)
                lock = host_locks.acquire(ledger, self.host_id)
                on_error.pop_all()
            return writer, readers, lock.release

        writer, readers, release = await run(connect)

        def unlock() -> None:
            try:
                # While the ledger names this host, others need the unlocked file to see it is dead.
                if not self._registered:
                    host_locks.discard(ledger, self.host_id)
            finally:
                release()

        self.registry = Registry(
            ledger, writer, readers, environment=self.environment, settings=self.settings
        )
        files.push_async_callback(run, unlock)
        files.push_async_callback(self.registry.close)

    async def _serve(self) -> None:
        async with trio.open_nursery() as services:
            async with trio.open_nursery() as task_actors:
                async with trio.open_nursery() as plugin_calls:
                    self._task_actors = task_actors
                    self._wire(services, task_actors, plugin_calls)
                    services.start_soon(self.registry.run, self)
                    services.start_soon(self.clock.run)
                    services.start_soon(self.actors.dispatcher.alarms.run)
                    async with trio.open_nursery() as timers:
                        try:
                            await self._work(services, task_actors, timers)
                        except BaseException as error:
                            await self._crash(error, services, task_actors, plugin_calls, timers)
                            raise
                        timers.cancel_scope.cancel()
                    # Every task has ended or been given back. Plugin calls and notices share
                    # one more grace.
                    deadline = trio.current_time() + self.settings.settlement_grace
                    plugin_calls.cancel_scope.deadline = deadline
                    self._finished = True
                if self.opened.is_set():
                    await self.actors.outbox.finish(deadline)
                    self.block.cancel()
            # Only now have the bodies that shield themselves returned.
            await self._unregister()
            services.cancel_scope.cancel()
        if self._crashed:
            # An actor died and no nursery raised. Only `trio.Cancelled` is absorbed like that.
            raise RuntimeError("an actor of this host raised a trio.Cancelled that was not its own")

    async def _work(
        self, services: trio.Nursery, task_actors: trio.Nursery, timers: trio.Nursery
    ) -> None:
        """Open, run until told to close, and settle every record that this host holds."""
        try:
            await self._open(services, task_actors, timers)
            await self._closing.wait()
            with self._drain:
                await self.actors.dispatcher.wait_quiet()
                if self.stopping:
                    await self.actors.cancel_handles.wait_settled()
        except StorageError as error:
            self.fail(error)
        self.stopping = True
        self.actors.cancel_handles.halt()
        await self.actors.dispatcher.halt()
        await self.actors.cancel_handles.wait_settled()
        self.actors.remote_follower.halt()

    async def _crash(self, error: BaseException, *nurseries: trio.Nursery) -> None:
        """Stop all that the nurseries would wait for. They raise the cause once they close."""
        if isinstance(error, GeneratorExit) or not self._guard.shield:
            return  # the whole process is going; only a simulated kill lifts the shield
        logger.error("host %s has lost an actor, and is stopping its work", self.host_id)
        self._crashed = self._finished = True
        self.stop()
        self.actors.dispatcher.mark_all_stopping()
        for actor in self.actors.dispatcher.actors.values():
            if actor.stopping is SHUTDOWN:
                actor.interrupt()  # which bounds its cleanup by the grace
        self.actors.cancel_handles.halt()
        self.registry.shut()
        for nursery in nurseries:
            nursery.cancel_scope.cancel()
        self.block.cancel()
        # Keep the nurseries open for one more turn, since a caller whose commit was just answered
        # may yet start a task in one.
        await trio.lowlevel.cancel_shielded_checkpoint()

    def _wire(
        self, services: trio.Nursery, task_actors: trio.Nursery, plugin_calls: trio.Nursery
    ) -> None:
        self.actors, self.views = wire(
            self.config,
            self.environment,
            self.registry,
            task_actors=task_actors,
            plugin_calls=plugin_calls,
            bridges=HostBridges(self.environment, services, task_actors),
            lanes=self.lanes,
            clock=self.clock,
            lifecycle=self.lifecycle,
            ledger_lifecycle=self._ledger_lifecycle,
            new_id=self._new_id,
            require_accepting=self._require_accepting,
            stop_at_once=self._stop_at_once,
            fail=self.fail,
        )

    async def _open(
        self, services: trio.Nursery, task_actors: trio.Nursery, timers: trio.Nursery
    ) -> None:
        me = hosts.Incarnation(
            host_id=self.host_id,
            pid=os.getpid(),
            birth=await self.environment.run(lambda: birth_of(os.getpid())),
            seen_at=self.clock.now(),
            definitions=list(self.config.definitions),
            lanes=list(self.config.lanes),
            backings=list(self.config.authorities),
        )
        published = list(map(spawn.published, self.config.definitions.values()))
        # Set first, since a commit that reports an error may have been written all the same.
        self._registered = True

        def register(tx: Transaction) -> None:
            hosts.register(tx, me)
            definitions.publish(tx, published, lasting=not self.config.visitor)
            rates.publish(tx, self.config.rates)
            if not self.config.visitor:
                hosts.leave_settings(tx)

        await self.registry.commit(register)
        # Recover before taking queued work. A queued task may be the child of one that is about to
        # be marked lost.
        adopted = await self.actors.sweeper.recover()
        if self.stopping:
            return
        scheduler = Scheduler(self.config.definitions, self.lanes, self.environment)

        def overdue(tx: Transaction) -> None:
            uptime.resume(tx)
            alarms.ring_alarms(tx)
            scheduler.fire(tx)

        await self.actors.dispatcher.open(overdue)
        services.start_soon(self.environment.watch, self.ledger, self.registry.catch_up)
        services.start_soon(self.actors.dispatcher.keep_committing)
        task_actors.start_soon(
            self.actors.outbox.run
        )  # it must end before the host leaves the ledger
        timer = functools.partial(commit_when_due, self.registry, self.clock)
        timers.start_soon(timer, ALARMS, alarms.next_alarm, alarms.ring_alarms)
        timers.start_soon(timer, JOBS, scheduler.next_due, scheduler.fire)
        bidding = self.actors.dispatcher.bidding
        timers.start_soon(watch_other_hosts, bidding, self.registry, self.actors.sweeper)
        if not self.config.visitor:
            timers.start_soon(self.actors.sweeper.run)
        logger.info("host %s is open; it took over %d tasks of dead hosts", self.host_id, adopted)
        self.opened.set()

    async def _unregister(self) -> None:
        def leave(tx: Transaction) -> bool:
            if self.opened.is_set():
                uptime.keep(tx)
            return hosts.unregister(tx, self.host_id)

        try:
            gone = await self.registry.commit(leave)
        except StorageError as error:
            logger.warning("the next host will clear up after this one: %s", error)
        else:
            self._registered = not gone
            logger.info("host %s is closed", self.host_id)


def cause_in(error: BaseException) -> BaseException | None:
    """The first exception in ``error`` that does not merely follow from the host's closing."""
    if isinstance(error, BaseExceptionGroup):
        causes = map(cause_in, error.exceptions)
        return next((cause for cause in causes if cause is not None), None)
    return None if isinstance(error, trio.Cancelled | HostClosed) else error


def _is_cancelled() -> bool:
    return trio.current_effective_deadline() == -math.inf
