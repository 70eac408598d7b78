"""The ledger's files: create them, check them, connect to them, and explain their errors."""

import contextlib
import errno
import fcntl
import os
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import apsw

from creche.model.errors import StorageError, UnusableLedger
from creche.storage.db import schema
from creche.storage.db.connection import MISMATCHED, Connection, signals_deferred
from creche.storage.db.file_locks import make_unique

T = TypeVar("T")

FILE = "ledger.sqlite"
LOCKS = "hosts"
ARTIFACTS = "artifacts"
# Earlier versions can corrupt a WAL that two processes checkpoint.
_OLDEST_SQLITE = (3, 51, 3)
# Opening must not slow down as the ledger grows. Past this size, damage shows when it is read.
_CHECKED_WHOLE = 8 * 1024 * 1024


class Displaced(UnusableLedger):
    """A file of the ledger was deleted, moved or replaced. The open files are undamaged."""


class OlderFormat(StorageError):
    """The ledger must be migrated before it can be read."""


class Source(Protocol):
    """Something to query: a connection, or a transaction, which sees its own writes."""

    def execute(self, sql: str, bindings: Sequence[Any] = (), /) -> Iterable[Any]: ...


class Ledger:
    """One state directory. Every method blocks."""

    def __init__(self, directory: Path, *, busy_timeout: float, vfs: str | None = None) -> None:
        self.directory = directory.expanduser().absolute()
        self.path = self.directory / FILE
        self._busy_timeout = busy_timeout
        self._vfs = vfs

    def open_writer(
        self, *, before_migrating: Callable[[Source], None] | None = None
    ) -> Connection:
        """Connect for writing, creating or migrating the ledger first if need be.

        ``before_migrating`` runs under the migration's write lock, and may raise to prevent it.
        """
        with self.explained():
            if tuple(map(int, apsw.sqlite_lib_version().split("."))) < _OLDEST_SQLITE:
                raise StorageError(f"SQLite {apsw.sqlite_lib_version()} is too old; upgrade apsw")
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.path.exists():
                self._create()
        with self._connecting() as db:
            if self.path.stat().st_size <= _CHECKED_WHOLE:
                self.check_pages(db)
            self._make_private()
            db.pragma("journal_mode", "wal")
            db.pragma("synchronous", "full")
            db.pragma("fullfsync", True)  # on macOS, a plain fsync stops at the drive's cache
            db.pragma("foreign_keys", True)
            # Or a wide statement would keep its undo log in a file, outside the state directory.
            db.pragma("temp_store", "memory")
            db.pragma("wal_autocheckpoint", 2000)
            db.pragma("journal_size_limit", 16 * 1024 * 1024)
            db.transaction_mode = "IMMEDIATE"
            if self.version(db) < len(schema.MIGRATIONS):
                with db:
                    if before_migrating and self.version(db) < len(schema.MIGRATIONS):
                        before_migrating(db)
                    schema.migrate(db)
        return db

    def open_reader(self, *, any_format: bool = False) -> Connection:
        with self._connecting() as db:
            db.pragma("query_only", True)
            if not any_format and self.version(db) < len(schema.MIGRATIONS):
                raise OlderFormat(
                    f"{self.path} is in an older format; `creche maintenance --apply` upgrades it"
                )
        return db

    def read(self, db: apsw.Connection, query: Callable[[Source], T]) -> T:
        """Run ``query`` on one snapshot."""
        with self.explained(), db:
            try:
                answer = query(db)
            except BaseException:
                if isinstance(db, Connection):  # an empty ledger in memory is read only once
                    db.close_cursors()
                raise
        return answer

    def poll(self, on_change: Callable[[], None], *, period: float, stop: threading.Event) -> None:
        """Call ``on_change`` soon after any commit, until ``stop`` is set."""
        while not stop.wait(period):
            # The writer meets any lasting fault too, and reports it.
            with (
                contextlib.suppress(StorageError, apsw.Error),
                contextlib.closing(self.open_reader()) as db,
            ):
                seen = None
                while not stop.is_set():
                    [(version,)] = db.execute("PRAGMA data_version")
                    if version != seen:
                        seen = version
                        on_change()
                    stop.wait(period)

    def checkpoint(self, db: apsw.Connection) -> None:
        """Empty the WAL, unless someone is using it. SQLite's own PASSIVE checkpoints go on."""
        # Behind a reader, TRUNCATE would hold the write lock for the whole busy timeout.
        db.set_busy_handler(None)
        try:
            with self.explained(), contextlib.suppress(apsw.BusyError):
                db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
        finally:
            db.set_busy_handler(self._patience())

    def rewrite(self, db: apsw.Connection) -> None:
        """Build every page afresh and empty the WAL, so that no deleted row is left in either."""
        with self.explained():
            # The copy is as large as the ledger. SQLite unlinks its file before it writes to it.
            db.pragma("temp_store", "file")
            try:
                db.execute("VACUUM")
            finally:
                db.pragma("temp_store", "memory")
            db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)

    def require_in_place(self, db: Connection) -> None:
        """Raise unless the next host to open this directory would find what ``db`` commits."""
        if (cause := db.displacement()) is not None:
            raise Displaced(
                f"{cause} while this host had the ledger open, so new work would be lost; "
                "stop every host before you move, delete or restore a ledger"
            )

    def close_writer(self, db: Connection, *, sound: bool) -> None:
        """Call after all readers have closed. Unless ``sound``, the files are left untouched."""
        with self.explained(), contextlib.closing(db):
            db.tidy = sound = not db.abandon_if_overwritten() and sound
            if sound and db.displacement() is None:
                self.checkpoint(db)
            elif sound:
                # Worth waiting for: a database that was moved gets its last commits, those in a
                # deleted WAL are saved, and none is left to be replayed into a replacement.
                db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)

    def version(self, db: apsw.Connection) -> int:
        version: int = db.pragma("user_version")
        if version > len(schema.MIGRATIONS):
            raise UnusableLedger(
                f"{self.path} is in format {version}, from a newer release of creche; "
                f"this one reads up to format {len(schema.MIGRATIONS)}, so upgrade creche"
            )
        return version

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Raise the failures of SQLite and the file system as `StorageError`."""
        try:
            # A simulated connection calls no function of ours, and is always on the main thread.
            with contextlib.nullcontext() if self._vfs else signals_deferred():
                yield
        except apsw.NotADBError as error:
            raise self._foreign() from error
        except apsw.CorruptError as error:
            raise self._damaged(str(error)) from error
        except (apsw.Error, OSError) as error:
            if getattr(error, "extendedresult", None) == MISMATCHED:
                raise Displaced(
                    f"a file of the ledger {self.path} was deleted, moved or replaced under a "
                    "host that is still open; stop that host first"
                ) from None
            advice = next((text for kind, text in _ADVICE if isinstance(error, kind)), "")
            raise StorageError(f"cannot use the ledger {self.path}: {error}{advice}") from error

    @contextlib.contextmanager
    def _connecting(self) -> Iterator[Connection]:
        with self.explained(), contextlib.ExitStack() as on_error:
            # SQLite would take an empty file for a new database, and delete the WAL beside it.
            if self.path.stat().st_size == 0:
                raise self._damaged("the file is empty")
            db = Connection(str(self.path), vfs=self._vfs)
            on_error.callback(db.close)
            # Only `close_writer` may fold what a crashed host left in the WAL into the file.
            try:
                db.tidy = os.stat(f"{db.filename}-wal").st_size == 0
            except FileNotFoundError:
                db.tidy = True
            db.set_busy_handler(self._patience())
            # Otherwise a statement with a bound LIMIT, for one, is planned anew at every use.
            db.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)
            if db.pragma("application_id") != schema.APPLICATION_ID:
                raise self._foreign()
            self.version(db)
            yield db
            on_error.pop_all()

    def _create(self) -> None:
        """Build the ledger aside and link it in, so that no process ever sees half of one."""
        with tempfile.TemporaryDirectory(prefix=f"{FILE}-new-", dir=self.directory) as scratch:
            draft = Path(scratch, FILE)
            draft.touch(mode=0o600)
            draft.write_bytes(schema.blank_ledger())
            with contextlib.closing(apsw.Connection(str(draft))) as db:
                make_unique(db)
                db.pragma("journal_mode", "wal")
            sync(draft)
            with contextlib.suppress(FileExistsError):
                os.link(draft, self.path)
        for directory in (self.directory, self.directory.parent):
            with contextlib.suppress(PermissionError):
                sync(directory)

    def _make_private(self) -> None:
        entries = list(self.directory.iterdir())
        ours = [
            path
            for path in entries
            if path.name in (LOCKS, ARTIFACTS) or path.name.startswith(FILE)
        ]
        # Do not restrict the mode of a directory that holds other files too, such as /tmp.
        for path in [*ours, self.directory] if ours == entries else ours:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                mode = stat.S_IMODE(path.stat().st_mode)
                if mode & 0o077:
                    path.chmod(mode & ~0o077)

    def check_pages(self, db: apsw.Connection) -> None:
        # A row that breaks a CHECK is one bad row, and the rest of the ledger is still of use.
        db.pragma("ignore_check_constraints", True)
        [(verdict,)] = db.execute("PRAGMA quick_check(1)").fetchall()
        db.pragma("ignore_check_constraints", False)
        if verdict != "ok":
            raise self._damaged(" ".join(str(verdict).split()))

    def _patience(self) -> Callable[[int], bool]:
        """A busy handler. SQLite's own waits so long between tries that other writers starve it."""
        since = 0.0

        def keep_waiting(tries: int) -> bool:
            nonlocal since
            if tries == 0:
                since = time.monotonic()
            time.sleep(0.001)
            return time.monotonic() - since < self._busy_timeout

        return keep_waiting

    def _foreign(self) -> UnusableLedger:
        return UnusableLedger(
            f"{self.path} is not a creche ledger, or its header is damaged; "
            "choose another state directory, or move the file away"
        )

    def _damaged(self, how: str) -> UnusableLedger:
        return UnusableLedger(
            f"the ledger {self.path} is damaged ({how}) and was left untouched; "
            "restore a backup, or move it away to start afresh"
        )


def sync(path: Path) -> None:
    """Make a file, or the names in a directory, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "darwin":
            # A plain fsync stops at the drive's cache. Some file systems have nothing better.
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                    raise
            else:
                return
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


_ADVICE = (
    (apsw.FullError, "; free some disk space"),
    (apsw.BusyError, "; another process is holding its write lock"),
    (apsw.ReadOnlyError, "; the state directory must be writable"),
    (PermissionError, "; the state directory must be writable"),
    (FileExistsError, "; the state directory must be a directory"),
    (NotADirectoryError, "; the state directory must be a directory"),
)
