"""One transaction, shared by a batch of operations.

An operation is a function of a `Transaction`. It reads tasks under the write lock, so it never acts
on a stale one, and changes them through `Transaction.apply`. Writes are buffered, and flushed to
SQLite in bulk: before an operation runs SQL of its own, and at the commit.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, Unpack

import apsw
import attrs

from creche.model import text
from creche.model.chunks import Batch
from creche.model.errors import Conflict
from creche.model.settings import Settings
from creche.model.task import TaskRow, from_fields
from creche.model.transitions import Changes, Disallowed, Event, PlainData, require_plain, rule
from creche.storage.db import bulk_writes, rows
from creche.storage.db.ledger import Source
from creche.storage.db.task_cache import TaskCache

if TYPE_CHECKING:
    from creche.storage.lanes import Lanes

T = TypeVar("T")
Operation = Callable[["Transaction"], T]

#: Topics: what a commit may have changed, for those who wait on it. An `Owner` is one too,
#: and stands for that owner's inbox.
HISTORY, INBOXES, OUTBOX, ALARMS, JOBS = "history", "inboxes", "outbox", "alarms", "jobs"

_OF_RUN = "SELECT task_id FROM tasks WHERE run_id = ? AND definition IS NULL ORDER BY seq"
_LOG = "INSERT INTO history (task_id, at, kind, status, attempt, detail) VALUES (?, ?, ?, ?, ?, ?)"
_TALLY = """
    INSERT INTO tallies VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET tasks = tasks + excluded.tasks
"""


class RunStart(NamedTuple):
    """Passed from the commit that claims a task to the actor that will run it."""

    #: Its arguments, if it has no journal to replay. With ``None``, the run reads both itself.
    arguments: str | None


@attrs.define
class CommitChanges:
    """What a host learns from a commit, its own changes and other processes' alike."""

    #: The latest revision of each task that changed.
    records: dict[str, TaskRow] = attrs.field(factory=dict)
    #: The tasks that this host is to start.
    starts: dict[str, RunStart] = attrs.field(factory=dict)
    #: The tasks that ended, with their results where that saves their waiters a read.
    endings: dict[str, str | None] = attrs.field(factory=dict)
    #: Another process has deleted tasks, as in a purge, before this one heard their last news.
    missed_news: bool = False
    #: The watched tasks that were then found to be gone.
    deleted: list[str] = attrs.field(factory=list)
    #: The tasks whose streams have grown, with the last of the chunks if this host wrote them.
    streams: dict[str, list[Batch]] = attrs.field(factory=dict)
    #: A dict for its order, which a simulation must be able to repeat.
    topics: dict[Hashable, None] = attrs.field(factory=dict)
    wrote: bool = False

    def notify(self, *topics: Hashable) -> None:
        for topic in topics:
            self.topics[topic] = None


class Transaction:
    def __init__(
        self,
        db: apsw.Connection,
        *,
        now: int,
        settings: Settings,
        lanes: Lanes,
        cache: TaskCache,
    ) -> None:
        self.now = now
        self.settings = settings
        self.lanes = lanes
        self.host = lanes.host
        self.changes = CommitChanges()
        #: Counts writes, so that the writer can tell whether a failed operation had made any.
        self.writes = 0
        #: The tasks that were read or written.
        self.touched: set[str] = set()
        #: The budgets and rates whose waits are to be looked at, by kind and address.
        self.to_review: dict[tuple[str, str], None] = {}
        self.cached_accounts = cache.accounts
        self._db = db
        self._shared: dict[Callable[[Transaction], Any], Any] = {}
        self._known = cache.tasks
        self._runs = cache.runs
        # Buffered writes: new tasks, changes to stored tasks, and rows of other tables.
        self._added: dict[str, None] = {}
        self._changed: dict[str, Changes] = {}
        self._appends: dict[str, list[Sequence[Any]]] = collections.defaultdict(list)
        self._tallies: dict[tuple[str, str], int] = collections.defaultdict(int)
        self._deferred: dict[Hashable, Operation[object]] = {}

    def task(self, task_id: str | None) -> TaskRow | None:
        if task_id is None:
            return None
        record = self._known.get(task_id)
        if record is None:
            record = next(rows.select(self._db, "WHERE task_id = ?", (task_id,)), None)
            if record is not None:
                self._known[task_id] = record
                self.touched.add(task_id)
        return record

    def tasks(self, clauses: str, bindings: Sequence[Any] = ()) -> list[TaskRow]:
        """Like `rows.select`, but a task that is in the cache is not read again."""
        ids = [
            task_id for (task_id,) in self.execute(f"SELECT task_id FROM tasks {clauses}", bindings)
        ]
        return [record for record in map(self.task, ids) if record is not None]

    def run(self, run_id: str) -> list[TaskRow]:
        """The reported tasks with this run id, oldest first. Does not flush buffered writes."""
        ids = self._runs.get(run_id)
        if ids is None:
            ids = self._runs[run_id] = tuple([i for (i,) in self._db.execute(_OF_RUN, (run_id,))])
        return [record for record in map(self.task, ids) if record is not None]

    @property
    def unflushed(self) -> Source:
        """For queries that must not flush buffered writes: of tables that only `write` changes."""
        return self._db

    def latest(self, record: TaskRow) -> TaskRow:
        """``record``, which was read in this transaction, with any changes made since."""
        return self._known.get(record.task_id, record)

    def held(self, task_id: str) -> TaskRow:
        """The task, if this host is its holder. Otherwise raises `Conflict`."""
        record = self.task(task_id)
        if record is None or record.holder != self.host:
            raise Conflict(f"task {task_id} has ended or moved on; this host no longer runs it")
        return record

    def add(self, record: TaskRow, kind: str = "created") -> None:
        if record.run_id is not None and record.definition is None:
            earlier = self._runs.get(record.run_id)
            if earlier is None:
                earlier = tuple(task.task_id for task in self.run(record.run_id))
            self._runs[record.run_id] = (*earlier, record.task_id)
        self._added[record.task_id] = None
        self._tallies[record.status, record.runtime] += 1
        self._known[record.task_id] = record
        self.touched.add(record.task_id)
        self._log(record, kind, None)

    def apply(self, record: TaskRow, event: Event, *, at: int | None = None) -> TaskRow:
        """Change a task by the transition table, and log the change. A refusal is a `Conflict`."""
        before = self._known.get(record.task_id, record)
        # The wall clock can go back, but a task's times do not.
        changes = rule(
            before, event, max(self.now, before.last_event_at or 0) if at is None else at
        )
        if isinstance(changes, Disallowed):
            raise Conflict(changes.reason)
        after = self._change(before, changes)
        if after.status is not before.status or after.runtime is not before.runtime:
            self._tallies[before.status, before.runtime] -= 1
            self._tallies[after.status, after.runtime] += 1
        self._log(after, *event.entry())
        return after

    def adjust(self, record: TaskRow, **fields: Unpack[PlainData]) -> TaskRow:
        """Change `PlainData` and write no history, as for a counter that goes with an event."""
        require_plain(fields)
        after = self._change(self.latest(record), dict(fields))
        self.writes += 1
        if after.task_id in self.changes.records:
            self.changes.records[after.task_id] = after
        return after

    def remove(self, record: TaskRow) -> None:
        """Delete a task, with its history, journal and notices."""
        self.write("DELETE FROM tasks WHERE task_id = ?", (record.task_id,))
        self._tallies[record.status, record.runtime] -= 1
        self._known.pop(record.task_id, None)
        self._runs.pop(record.run_id or "", None)

    def execute(self, sql: str, bindings: Sequence[Any] = (), /) -> Iterable[Any]:
        """Run a query. Finish with its rows before making a change."""
        self._flush()
        return self._db.execute(sql, bindings)

    def write(self, sql: str, bindings: Sequence[Any] = ()) -> list[Any]:
        """Change a table other than ``tasks``, and give any rows that the statement returns."""
        self.writes += 1
        return list(self.execute(sql, bindings))

    def append(self, sql: str, bindings: Sequence[Any]) -> None:
        """Buffer the insert of a row. Order is kept only among uses of the same statement."""
        self.writes += 1
        self._appends[sql].append(bindings)

    def defer(self, key: Hashable, operation: Operation[object]) -> None:
        """Run ``operation`` before the commit, once however often it is deferred under ``key``."""
        self._deferred[key] = operation

    def shared(self, kind: Callable[[Transaction], T]) -> T:
        """The one ``kind`` that this transaction's operations share, to read a hot row once."""
        if kind not in self._shared:
            self._shared[kind] = kind(self)
        found: T = self._shared[kind]
        return found

    def review(self, kind: str, address: str) -> None:
        """Before the commit, see whether steps that wait for this budget or rate may start."""
        self.to_review[kind, address] = None

    def finish(self) -> None:
        while self._deferred:
            self._deferred.pop(next(iter(self._deferred)))(self)
        self._flush()
        tallies = [(*kind, change) for kind, change in self._tallies.items() if change]
        bulk_writes.write(self._db, _TALLY, tallies)

    def _change(self, before: TaskRow, changes: Changes) -> TaskRow:
        task_id = before.task_id
        after = self._known[task_id] = from_fields(TaskRow, before.__dict__ | changes)
        if task_id in self._changed:
            self._changed[task_id].update(changes)
        elif task_id not in self._added:
            self._changed[task_id] = changes
            self.touched.add(task_id)
        return after

    def _log(self, record: TaskRow, kind: str, detail: str | None) -> None:
        task_id, changes = record.task_id, self.changes.records
        changes.pop(task_id, None)  # they are kept in the order of last changes
        changes[task_id] = record
        if record.lane is not None:
            self.lanes.note(record)
        if record.holder is None and (record.wake_at or record.expires_at) is not None:
            self.changes.notify(ALARMS)
        at = max(self.now, record.last_event_at or 0)
        detail = detail and text.detail(detail)
        self.writes += 1
        self._appends[_LOG].append((task_id, at, kind, record.status, record.attempt, detail))

    def _flush(self) -> None:
        if not (self._changed or self._appends):
            return
        # SQLite maintains an index only if the statement names one of its columns.
        updates: dict[tuple[str, ...], list[Changes]] = collections.defaultdict(list)
        for task_id, changes in self._changed.items():
            updates[tuple(changes)].append(changes)
            changes["task_id"] = task_id
        for names, group in updates.items():
            sql, pack = bulk_writes.update_tasks(names)
            bulk_writes.write(self._db, sql, list(map(pack, group)))
        # Row order is queue order, so only consecutive tasks with the same columns share a
        # statement.
        added = [self._known[task_id].__dict__ for task_id in self._added]
        for names, neighbours in itertools.groupby(added, key=tuple):
            sql, pack = bulk_writes.insert_tasks(names)
            bulk_writes.write(self._db, sql, list(map(pack, neighbours)))
        for sql, bindings in self._appends.items():
            bulk_writes.write(self._db, sql, bindings)
        self._changed.clear()
        self._added.clear()
        self._appends.clear()
