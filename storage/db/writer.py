"""Group commit: run a batch of operations in one transaction, with one sync of the disk.

The registry actor collects the operations that arrive while a commit is in progress, and passes
them to `Writer.commit` as the next batch. That takes SQLite's write lock, runs each operation in
turn, starts queued tasks in any free slots, and commits. So 64 spawns at once cost one sync.

An operation that raises before it has written anything fails alone. If it raises after a write, the
whole transaction is rolled back, and each operation is run again in a transaction of its own. An
operation must therefore have no effect outside the transaction.

Other processes write to the same ledger. When SQLite's `data_version` shows that one has, the
writer drops its cache and reads the new history, so that its host hears of their changes too.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import apsw
import outcome

from creche.model.enums import Scope
from creche.model.errors import StorageError, UnusableLedger
from creche.model.settings import Settings
from creche.model.task import Owner
from creche.storage import admission
from creche.storage.db.ledger import Displaced, Ledger
from creche.storage.db.task_cache import TaskCache
from creche.storage.db.transaction import (
    ALARMS,
    HISTORY,
    INBOXES,
    JOBS,
    OUTBOX,
    CommitChanges,
    Operation,
    RunStart,
    Transaction,
)
from creche.storage.lanes import Lanes

Results = list["outcome.Outcome[Any]"]

#: SQLite objects to one statement or its values, and there is nothing wrong with the ledger.
_REFUSALS = (apsw.ConstraintError, apsw.TooBigError, apsw.MismatchError, apsw.BindingsError)
#: A new chunk is no news to those who follow the history.
_NO_CHUNKS = {"chunks": 0}


class Committed(NamedTuple):
    #: One for each operation.
    results: Results
    #: One for each transaction that committed.
    changes: list[CommitChanges]

    @property
    def wrote(self) -> bool:
        return any(item.wrote for item in self.changes)


class _Spoilt(Exception):
    """An operation failed after it had written, so the transaction must be rolled back."""


class Writer:
    """The one writing connection of a host. Every method blocks, and one runs at a time."""

    def __init__(
        self,
        ledger: Ledger,
        *,
        settings: Settings,
        lanes: Lanes,
        clock: Callable[[], int],
    ) -> None:
        self._ledger = ledger
        self._settings = settings
        self._lanes = lanes
        self._clock = clock
        self._db = ledger.open_writer()
        #: Set once the ledger proves unusable. Nothing is written after that.
        self.fault: UnusableLedger | None = None
        self._cache = TaskCache()
        # The data_version and the cursors as of the last commit. A version of None means that the
        # commit failed, and may or may not have reached the disk.
        self._version: int | None = None
        self._cursors: dict[str, int] | None = None

    def commit(self, operations: Sequence[Operation[Any]]) -> Committed:
        """Run ``operations`` together, then fill the lanes. Gives a result for each."""
        try:
            if self.fault is not None:
                raise self.fault
            with self._ledger.explained():
                results, changes = self._attempt(operations)
            return Committed(results, [changes])
        except _Spoilt as spoilt:
            if len(operations) == 1:
                return Committed([outcome.Error(spoilt.__cause__ or spoilt)], [])
            # Retry one by one. A savepoint for each operation would slow down every batch.
            singly = [self.commit([operation]) for operation in operations]
            return Committed([c.results[0] for c in singly], [n for c in singly for n in c.changes])
        except StorageError as error:
            if isinstance(error, UnusableLedger):
                self.fault = error
            return Committed([outcome.Error(_copy(error)) for _ in operations], [])

    def checkpoint(self) -> None:
        if self.fault is None:
            self._ledger.checkpoint(self._db)

    def rewrite(self) -> None:
        if self.fault is not None:
            raise _copy(self.fault)
        self._ledger.rewrite(self._db)

    def close(self) -> None:
        self._ledger.close_writer(self._db, sound=isinstance(self.fault, Displaced | None))

    def _attempt(self, operations: Sequence[Operation[Any]]) -> tuple[Results, CommitChanges]:
        db = self._db
        seen, self._version = self._version, None
        try:
            db.execute("BEGIN IMMEDIATE")
            tx = Transaction(
                db,
                now=self._clock(),
                settings=self._settings,
                lanes=self._lanes,
                cache=self._cache,
            )
            [(version,)] = db.execute("PRAGMA data_version")
            if version != seen:
                self._catch_up(tx, in_doubt=seen is None)
            results = [_run(operation, tx) for operation in operations]
            if any(isinstance(result, outcome.Error) for result in results):
                db.close_cursors()
            self._finish(tx)
            cursors = dict(db.execute("SELECT name, seq FROM sqlite_sequence"))
            db.execute("COMMIT")
            # After the commit, since a file may go at any moment until then.
            self._ledger.require_in_place(db)
        except _REFUSALS as error:
            refusal = StorageError(f"the ledger {self._ledger.path} refused a change: {error}")
            raise _Spoilt from refusal
        finally:
            if sys.exception() is not None:
                db.close_cursors()
            if db.in_transaction:
                db.execute("ROLLBACK")
        tx.changes.wrote = tx.writes > 0
        if self._cursors is None or cursors | _NO_CHUNKS != self._cursors | _NO_CHUNKS:
            tx.changes.notify(HISTORY)
        self._version, self._cursors = version, cursors
        self._cache.trim(tx.host, tx.touched)
        return results, tx.changes

    def _finish(self, tx: Transaction) -> None:
        try:
            admission.review(tx)
            self._lanes.fill(tx)
            admission.review(tx)  # filling may end a task that was away for too long
            tx.finish()
        except (apsw.Error, OSError, StorageError):
            raise
        except BaseException as error:
            # Writes are buffered, so a value that SQLite cannot bind may fail only now.
            raise _Spoilt from error

    def _catch_up(self, tx: Transaction, *, in_doubt: bool) -> None:
        """Add to ``tx.changes`` what other processes have committed since this one last looked.

        With ``in_doubt``, this writer's own last commit failed or it has made none. A commit that
        reports an error may still have reached the disk, so nothing in memory is trusted.
        """
        self._ledger.version(self._db)
        self._cache.clear()
        tx.changes.missed_news = self._has_missed_news(tx)
        self._lanes.review(tx, recount=in_doubt or tx.changes.missed_news)
        tx.changes.notify(INBOXES, OUTBOX, ALARMS, JOBS)
        if self._cursors is None:
            return
        for scope, key in tx.execute(
            "SELECT DISTINCT scope_kind, session_key FROM notices NOT INDEXED WHERE seq > ?",
            (self._cursors.get("notices", 0),),
        ):
            tx.changes.notify(Owner(Scope(scope), key))
        for (task_id,) in tx.execute(
            "SELECT DISTINCT task_id FROM chunks NOT INDEXED WHERE seq > ?",
            (self._cursors.get("chunks", 0),),
        ):
            tx.changes.streams[task_id] = []
        changed: dict[str, bool] = {}
        for task_id, ending in tx.execute(
            "SELECT task_id, kind = status FROM history WHERE seq > ? ORDER BY seq",
            (self._cursors.get("history", 0),),
        ):
            changed[task_id] = changed.pop(task_id, False) or ending
        for task_id, ended in changed.items():
            record = tx.task(task_id)
            if record is not None:
                tx.changes.records[task_id] = record
                if ended:
                    tx.changes.endings[task_id] = None
                self._lanes.note(record)
                if in_doubt and record.holder == tx.host and record.supervised:
                    # A claim that was reported to have failed may have committed.
                    tx.changes.starts[task_id] = RunStart(None)

    def _has_missed_news(self, tx: Transaction) -> bool:
        """The history is numbered with no gaps, so a gap is of a task that has been deleted."""
        query = """
            SELECT seq - ?1 > (SELECT count(*) FROM history WHERE seq > ?1)
            FROM sqlite_sequence WHERE name = 'history'
        """
        seen = self._cursors
        return seen is not None and (1,) in list(tx.execute(query, (seen.get("history", 0),)))


def _run(operation: Operation[Any], tx: Transaction) -> outcome.Outcome[Any]:
    writes = tx.writes
    try:
        return outcome.Value(operation(tx))
    except apsw.Error:
        raise
    except BaseException as error:
        if tx.writes != writes:
            raise _Spoilt from error
        return outcome.Error(error)


def _copy(error: StorageError) -> StorageError:
    """Give each caller its own exception, since a shared one would collect every traceback."""
    copy = type(error)(*error.args)
    copy.__cause__ = error.__cause__
    return copy
