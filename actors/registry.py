"""Group commit: the registry is the only writer in its host, and commits many operations at once.

A commit waits for the disk, and that takes about as long for a hundred changes as for one. So
nobody else writes. A caller hands the registry an *operation*, a function of a `Transaction`, and
the operation goes through these states::

    waiting    In the mailbox. If its caller is cancelled, it is withdrawn and never runs.
    taken      In the batch that is being committed. If its caller is cancelled now, it still
               commits, and only the answer is dropped.
    answered   Its caller has its value or its exception.

Callers add to the mailbox, with `Registry.commit` or `Registry.post`. All else is done by the loop
in `Registry.run`, one *turn* after another:

1. Take the waiting operations, and add the listener's own as the last.
2. Run them in one transaction, on a thread. Meanwhile the mailbox fills for the next turn.
3. Publish the changes: to the listener, which starts and stops task actors, then to the watches of
   each task, then to those who wait on a topic.
4. Answer the callers. So when `commit` returns, the change is durable and the host has acted on it.

Say 64 callers spawn at once. One turn inserts 64 tasks, waits for the disk once, starts an actor
for each task that got a slot, and wakes the callers. The outcomes of those tasks and the callers'
next spawns then share a turn. A lone caller gets a turn to itself, with no wait for others.
"""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, Protocol, TypeVar, TypeVarTuple

import outcome
import trio
import trio_util

from creche.actors.environment import Environment
from creche.actors.readers import Readers
from creche.actors.subscriptions import Subscriptions
from creche.actors.subscriptions import Watch as Watch
from creche.model.errors import HostClosed, NotFound, StorageError, UnusableLedger
from creche.model.settings import Settings, backoff
from creche.model.task import TaskRow
from creche.storage.db.ledger import Ledger, Source
from creche.storage.db.transaction import CommitChanges, Operation, RunStart
from creche.storage.db.writer import Writer
from creche.storage.tasks import queries

T = TypeVar("T")
Args = TypeVarTuple("Args")

logger = logging.getLogger("creche")

#: The most operations in a commit, and the most changes published without yielding.
SLICE = 256
#: The most tasks stopped without yielding. So few free their exceptions and tracebacks before the
#: garbage collector's threshold is reached, so even a very large cancel causes no full collection.
STOP_SLICE = 16
#: A topic: any transaction has ended, even one that changed nothing.
TURN = "turn"


class CommitListener(Protocol):
    """What the registry tells of each commit: in a host, its `SupervisionTree`."""

    @property
    def crashed(self) -> bool:
        """An actor has died, so nothing more may be written."""

    def before_commit(self) -> Operation[object] | None:
        """An operation to run at the end of the batch that is about to begin."""

    def changed(self, record: TaskRow, start: RunStart | None, *, ended: bool) -> None: ...

    def after_commit(self, *, committed: bool) -> None:
        """A batch is over, and all its changes are published."""

    def on_fatal_error(self, error: StorageError) -> None:
        """The ledger cannot be written to any more."""


class Poster(Protocol):
    """A caller of `Registry.post`."""

    def commit_failed(self, operation: Operation[None]) -> None:
        """``operation`` raised, or its commit failed."""


class Registry:
    def __init__(
        self,
        ledger: Ledger,
        writer: Writer,
        readers: Readers,
        *,
        environment: Environment,
        settings: Settings,
    ) -> None:
        self.ledger = ledger
        self.closed = False
        self.commits = 0
        self._writer = writer
        self._readers = readers
        self.environment = environment
        self._settings = settings
        self._subscriptions = Subscriptions()
        # Each caller has at most one operation here, so the mailbox needs no limit of its own.
        self._mailbox: dict[trio.lowlevel.Task | Poster, Operation[Any]] = {}
        self._taken: dict[trio.lowlevel.Task | Poster, Operation[Any]] = {}
        # Makers of the operations that go first in the next commit, and those that have failed.
        self._ahead: list[Callable[[], Operation[None]]] = []
        self._failed_ahead: list[Operation[None]] = []
        self._rewrites: list[Callable[[outcome.Outcome[None]], None]] = []
        self._turn_wanted = trio_util.AsyncBool(False)
        self._checkpoint_due = False
        self._closing_since: float | None = None
        self._fault: StorageError | None = None
        self._listener: CommitListener | None = None

    @property
    def waiting(self) -> int:
        return len(self._mailbox) + len(self._taken)

    @trio.lowlevel.enable_ki_protection
    async def commit(self, operation: Operation[T]) -> T:
        """Run ``operation`` in a transaction, and return once that is durable and published.

        If the caller is cancelled after the transaction has begun, it commits all the same.
        """
        self.require_open()
        caller = trio.lowlevel.current_task()
        self._mailbox[caller] = operation
        self._turn_wanted.value = True

        def withdraw(_: object) -> trio.lowlevel.Abort:
            self._mailbox.pop(caller, None)
            self._taken.pop(caller, None)
            return trio.lowlevel.Abort.SUCCEEDED

        result: T = await trio.lowlevel.wait_task_rescheduled(withdraw)
        return result

    def post(self, poster: Poster, operation: Operation[None]) -> None:
        """Like `commit`, without waiting. ``poster`` must have no other operation under way."""
        self._mailbox[poster] = operation
        self._turn_wanted.value = True

    def post_ahead(self, operation: Operation[None]) -> None:
        """Run ``operation`` first in the next commit, and again until one succeeds.

        So it is durable no later than anything that is committed after this call.
        """
        self.prepare_ahead(lambda: operation)

    def prepare_ahead(self, prepare: Callable[[], Operation[None]]) -> None:
        """Like `post_ahead`, for an operation that is made only as that commit begins."""
        self._ahead.append(prepare)
        self._turn_wanted.value = True

    @property
    def failing(self) -> bool:
        """What was posted ahead has failed to commit, and is waiting to be tried again."""
        return bool(self._failed_ahead) and self._fault is None

    async def rewrite(self) -> None:
        """Have the ledger rewritten between two commits. Callers at one time share a rewrite."""
        self.require_open()
        results: list[outcome.Outcome[None]] = []
        self._rewrites.append(results.append)
        self._turn_wanted.value = True
        while not results:
            self.require_open()
            await self.next(TURN).wait()
        if isinstance(results[0], outcome.Error):
            raise StorageError(str(results[0].error))

    def commit_retrying(self, operation: Operation[T]) -> Awaitable[T]:
        """Like `commit`, but retry after storage errors. ``operation`` must be safe to repeat."""
        return self.retry_storage(self.commit, operation)

    async def retry_storage(self, call: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """Repeat ``call`` for as long as it meets a storage error.

        Once the host is closing, the tries end with the grace, or a full disk would hang it.
        """
        failures, since = 0, 0.0
        while True:
            try:
                return await call(*args)
            except StorageError as error:
                failures += 1
                if failures == 1:
                    since = trio.current_time()
                    logger.debug("a call failed, and will be tried again: %s", error)
                if self._closing_since is not None:
                    began = max(since, self._closing_since)
                    if trio.current_time() >= began + self._settings.settlement_grace:
                        self._report_fatal(error)
                if self._fault is not None:
                    raise
            await trio.sleep(backoff(failures, 0.05, 1.0))

    @trio.lowlevel.enable_ki_protection
    async def read(self, query: Callable[[Source], T]) -> T:
        """Run ``query`` on a snapshot, off the loop."""
        self.require_open()
        try:
            return await self._readers.read(query)
        except UnusableLedger as error:
            self._writer.fault = error
            self._report_fatal(error)
            raise

    def follow(self, record: TaskRow) -> Watch:
        """Watch a task from now on. If ``record`` may be out of date, call `refresh` too."""
        return self._subscriptions.follow(record)

    async def refresh(self, *watches: Watch) -> None:
        """Bring up to date watches that were begun from records of unknown age."""
        if not watches:
            return
        records = await self.read(lambda db: queries.latest(db, [w.record for w in watches]))
        for watch, record in zip(watches, records, strict=True):
            if record is None:
                raise NotFound(f"task {watch.record.short_id} has been pruned")
            watch.advance(record)

    async def wait_changed(self, watch: Watch) -> None:
        self.require_open()
        changed = trio.Event()
        watch.listeners.append(changed.set)
        try:
            await changed.wait()
        finally:
            watch.listeners.remove(changed.set)

    def next(self, topic: Hashable) -> trio.Event:
        """An event that is set at the next commit that concerns ``topic``, or at closing."""
        event = self._subscriptions.next(topic)
        if self.closed:
            event.set()
        return event

    def announce(self, topic: Hashable) -> None:
        """Wake those who wait on ``topic``, for a change that no commit made."""
        self._subscriptions.announce(topic)

    def catch_up(self) -> None:
        """Have a transaction soon, which brings in what other processes have committed."""
        self._turn_wanted.value = True

    def checkpoint_soon(self) -> None:
        self._checkpoint_due = True
        self._turn_wanted.value = True

    def begin_closing(self) -> None:
        """From now on, `retry_storage` gives up after the settlement grace."""
        if self._closing_since is None:
            self._closing_since = trio.current_time()

    def require_open(self) -> None:
        if self.closed:
            raise HostClosed("this host is closed; use it inside its `async with open_host` block")

    @trio.lowlevel.enable_ki_protection
    async def run(self, listener: CommitListener) -> None:
        self._listener = listener
        try:
            await self._serve(listener)
        finally:
            self.shut()

    def shut(self) -> None:
        """Answer all who are waiting, and all who call from now on, with `HostClosed`."""
        self.closed = True
        for caller in (*self._taken, *self._mailbox):
            if isinstance(caller, trio.lowlevel.Task):
                refusal = HostClosed("the host closed before this call was answered")
                trio.lowlevel.reschedule(caller, outcome.Error(refusal))
        self._taken.clear()
        self._mailbox.clear()
        self._subscriptions.wake_all()

    async def close(self) -> None:
        """Close the connections. `run` has ended, or never began."""
        self.shut()
        await self._readers.drain()
        await self.environment.run(self._disconnect)

    async def _serve(self, listener: CommitListener) -> None:
        failing = False
        while True:
            # Those whom the last commit woke are about to write again. Let them join this one.
            for _ in range(4):
                await trio.lowlevel.checkpoint()
            if not (self._mailbox or self._turn_wanted.value):
                await self._turn_wanted.wait_value(True)
                await trio.lowlevel.checkpoint()
            if listener.crashed:
                return
            self._turn_wanted.value = False
            error = await self._turn(listener)
            if error is not None and not failing:
                logger.warning("%s", error)
            failing = error is not None
            if self._checkpoint_due:
                await self._checkpoint()
            if self._rewrites:
                await self._rewrite()

    def _disconnect(self) -> None:
        self._readers.disconnect()
        try:
            self._writer.close()
        except StorageError as error:
            # All that was acknowledged is in the WAL, where the next host will find it.
            logger.warning("the last checkpoint failed: %s", error)

    async def _turn(self, listener: CommitListener) -> StorageError | None:
        if len(self._mailbox) <= SLICE:
            self._taken, self._mailbox = self._mailbox, {}
        else:
            first = list(itertools.islice(self._mailbox, SLICE))
            self._taken = {caller: self._mailbox.pop(caller) for caller in first}
        callers = list(self._taken)
        ahead = [*self._failed_ahead, *[prepare() for prepare in self._ahead]]
        self._ahead = []
        operations = [*ahead, *self._taken.values(), listener.before_commit() or _nothing]
        transaction = functools.partial(self._writer.commit, operations)
        results, changes = await self.environment.commit(transaction)
        for item in changes:
            await self._publish(item, listener)
        if self.closed:
            return None  # `shut` has answered the callers
        failure: StorageError | None = None
        try:
            results.pop().unwrap()
        except StorageError as error:
            failure = error
        if isinstance(failure, UnusableLedger):
            self._report_fatal(failure)
        self._failed_ahead = [op for op, got in zip(ahead, results, strict=False) if _failed(got)]
        listener.after_commit(committed=failure is None and not self._failed_ahead)
        for caller, result in zip(callers, results[len(ahead) :], strict=True):
            if (operation := self._taken.pop(caller, None)) is None:
                continue
            if isinstance(caller, trio.lowlevel.Task):
                trio.lowlevel.reschedule(caller, result)
            elif type(result) is outcome.Error:
                caller.commit_failed(operation)
        self._subscriptions.announce(TURN)
        return failure

    async def _publish(self, changes: CommitChanges, listener: CommitListener) -> None:
        self.commits += changes.wrote
        watches = self._subscriptions.watches
        for count, (task_id, record) in enumerate(changes.records.items(), start=1):
            ended = task_id in changes.endings
            listener.changed(record, changes.starts.get(task_id), ended=ended)
            if (watch := watches.get(task_id)) is not None:
                if ended:
                    watch.result = changes.endings[task_id]
                watch.advance(record)
            stopping = record.cancel_requested_at is not None and not ended
            if count % (STOP_SLICE if stopping else SLICE) == 0:
                await trio.lowlevel.checkpoint()
        for task_id, batches in changes.streams.items():
            if (watch := watches.get(task_id)) is not None:
                watch.stream_grew(batches)
        for task_id in changes.deleted:
            if (watch := watches.get(task_id)) is not None:
                watch.end_unheard()
        if changes.missed_news:
            active = [w.record.task_id for w in watches.values() if w.stored and w.record.active]
            self.post_ahead(lambda tx: tx.changes.deleted.extend(queries.missing(tx, active)))
        for topic in changes.topics:
            self._subscriptions.announce(topic)

    async def _checkpoint(self) -> None:
        self._checkpoint_due = False
        try:
            await self.environment.run(self._writer.checkpoint)
        except StorageError as error:
            logger.warning("a checkpoint failed, and will be tried again: %s", error)

    async def _rewrite(self) -> None:
        callers, self._rewrites = self._rewrites, []
        result: outcome.Outcome[None] = outcome.Value(None)
        try:
            await self.environment.run(self._writer.rewrite)
        except StorageError as error:
            result = outcome.Error(error)
        for tell in callers:
            tell(result)
        self._subscriptions.announce(TURN)

    def _report_fatal(self, error: StorageError) -> None:
        if self._fault is None and self._listener is not None:
            self._fault = error
            self._listener.on_fatal_error(error)


def _failed(result: outcome.Outcome[object]) -> bool:
    try:
        result.unwrap()
    except StorageError:
        return True
    return False


def _nothing(_: object) -> None:
    pass
