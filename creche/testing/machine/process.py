"""One host's simulated process: its way to the disk and the world, until it is killed."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import apsw
import trio

from creche.actors.environment import Environment
from creche.model.errors import StorageError
from creche.model.lanes import Lane
from creche.model.notices import Notice
from creche.model.plugins import Tracer
from creche.model.task import TaskRecord
from creche.model.values.codec import codec_for
from creche.storage.db.ledger import Ledger
from creche.storage.db.writer import Committed
from creche.supervisors.body.run import Run, current_run, current_try
from creche.testing import replays
from creche.testing.invariants import DURABLE, NEVER_WAITS, NO_LEAKS
from creche.testing.machine.asyncio_loop import VirtualLoop
from creche.testing.machine.disk import Mount
from creche.testing.machine.faults import Fault
from creche.testing.machine.threads import Killed
from creche.testing.machine.world import Crash
from creche.testing.trio_internals import Kill, scopes_around

if TYPE_CHECKING:
    from creche.testing.machine.world import World

T = TypeVar("T")

# A real host polls for the commits of others this often.
_POLL = 0.05
_FEW = 32
# SQLite's default for a PASSIVE checkpoint, which it gives up to whoever sets a WAL hook.
_CHECKPOINT_PAGES = 1000
# A commit's own failures come from the files, and these statements cannot otherwise fail.
_INFALLIBLE = ("COMMIT", "ROLLBACK", "RELEASE")
_WRITES = ("INSERT", "UPDATE", "DELETE", "REPLACE")


class Process(Environment):
    def __init__(self, world: World, role: str) -> None:
        world.hosts_opened += 1
        self.name = f"{role} {world.hosts_opened}"
        self.random = random.Random(world.random.getrandbits(64))
        #: Around the whole of its ``open_host``.
        self.scope = trio.CancelScope()
        self.host_id: str | None = None
        #: It runs tasks, and its block has begun and not ended.
        self.serving = False
        #: The latest of the witness's versions that it has been told of.
        self.heard = 0
        self._world = world
        self._outer = list(scopes_around(trio.lowlevel.current_task()))
        self._kill: Kill | None = None
        self._loop: VirtualLoop | None = None
        self._connections: list[apsw.Connection] = []
        self._own_commits = 0
        self._off_loop = False
        self._inspecting = False
        self._mount = Mount(world.disk, self._gate)
        self.vfs = self._mount.name
        world.processes.append(self)

    @property
    def dead(self) -> bool:
        return self._kill is not None

    def note(self, what: str) -> None:
        self._world.timeline.note(what, self.name)

    def is_within(self, other: Process) -> bool:
        return other is self or other.scope in self._outer

    @contextlib.contextmanager
    def serve(self, *, visitor: bool, lanes: Mapping[str, object]) -> Iterator[None]:
        """Around the block of a host."""
        shared = self._world.witness.limits.shared
        shared[self] = {k: v.slots for k, v in lanes.items() if isinstance(v, Lane) and v.shared}
        self.serving = not visitor
        try:
            yield
        finally:
            self.serving = False
            del shared[self]

    def kill(self) -> None:
        """Cut the host off, and then unwind it. Its lock is freed before any time passes."""
        if not self.dead:
            self.note("crashes")
            self._world.witness.died(self.name)
            self._kill = Kill(self.scope)
            if self._loop is not None and not self._loop.is_closed():
                self._loop.cancel_all()
            self._disconnect()

    def close(self) -> None:
        if self._kill is not None:
            self._kill.close()
        else:
            self.note("is closed")
            if self._mount.open_files:
                self._world.witness.broken(NO_LEAKS, f"{self.name} left the ledger open")
                self._disconnect()
        self._mount.unregister()
        self._world.processes.remove(self)
        if self.host_id is not None:
            self._world.departed.add(self.host_id)

    def inspect(self, look: Callable[[apsw.Connection], T]) -> T:
        """Read the ledger with no fault in the way."""
        self._inspecting = True
        try:
            return look(self._connections[0])
        finally:
            self._inspecting = False

    # The host's environment.

    def now(self) -> int:
        return self._world.clock.now()

    def reserve(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    async def run(self, blocking: Callable[[], T]) -> T:
        await self._dawdle()
        try:
            return self._block(blocking)
        except StorageError:
            await self._stop_if_dead()
            raise
        finally:
            await self._dawdle()

    async def commit(self, transaction: Callable[[], Committed]) -> Committed:
        await self._dawdle()
        self._world.transactions += 1
        await self._crash_if_planned(after=False)
        self._connections[0].set_wal_hook(self._committed)
        committed = self._block(transaction)
        version = self._world.witness.limits.version
        await self._crash_if_planned(after=True)
        await self._dawdle()
        await self._stop_if_dead()
        # A host lets its bodies run while it publishes a long list of changes.
        if committed.changes and sum(len(item.records) for item in committed.changes) < _FEW:
            self.heard = version
        return committed

    def host_named(self, host_id: str) -> None:
        self.host_id = host_id

    def observe(self, call: Awaitable[T], kind: str, name: str, *inputs: Any) -> Awaitable[T]:
        witness = self._world.witness
        if kind == "body":
            actor, fn = inputs
            return witness.watch_body(call, actor, fn, lambda: self.dead)
        if kind == "send":
            witness.questions.sent(name, *inputs)
            return call
        if kind == "spend":
            return witness.limits.charge(call, self, *inputs)
        if kind == "emit":
            return self._emit(call, *inputs)
        if kind == "ask":
            self._asking(inputs[0].run, witness.limits.version)
            return call
        if kind == "step":
            # Unless it goes on to ask the ledger, a step starts by what its host has heard.
            self._asking(current_run.get(), self.heard)
        if kind == "recall":
            return replays.watch_recall(call, name)
        return replays.watch_call(call, kind, name, inputs)

    async def run_asyncio(self, task_status: trio.TaskStatus[asyncio.AbstractEventLoop]) -> None:
        self._loop = self._world.new_loop(lambda: self.dead)
        task_status.started(self._loop)
        await self._loop.serve()

    async def watch(self, ledger: Ledger, on_change: Callable[[], None]) -> None:
        heard = None
        while True:
            changed, news = self._world.changed, len(self._world.commits) - self._own_commits
            # A real host is told of its own commits too. They are no news, so here it seldom is.
            if news != heard or self._world.random.random() < 0.1:
                on_change()
            heard = news
            await changed.wait()
            # Told at once of its own commit that seemed to fail, a host would try again at once.
            if self._world.latency or self._world.faults.lasting:
                await trio.sleep(self._world.random.uniform(0, _POLL))

    def _asking(self, run: Run | None, version: int) -> None:
        task_id = None if run is None or self.dead else run.task.task_id
        self._world.witness.limits.asking(self, task_id, version)

    async def _emit(self, call: Awaitable[T], run: Run, value: object) -> T:
        result = await call
        self._world.witness.streams.emitted(run, codec_for(Any).encode(value, "a chunk"))
        return result

    async def _dawdle(self) -> None:
        """Let the loop go on for a while, as it does while a thread is at the disk."""
        world = self._world
        for _ in range(1 + (world.random.random() < 0.25) * world.random.randrange(6)):
            await trio.lowlevel.cancel_shielded_checkpoint()
        if world.latency and not self.dead:
            # A kill cuts the wait short, but what was opened must still reach whoever closes it.
            with contextlib.suppress(trio.Cancelled), trio.CancelScope(shield=True):
                await trio.sleep(world.dawdling(world.latency / 2 * world.random.random() ** 4))

    async def _crash_if_planned(self, *, after: bool) -> None:
        world = self._world
        for power in (False, True):
            if Crash(world.transactions, after, power) in world.crashes:
                world.crash([self], power=power)
        await self._stop_if_dead()

    async def _stop_if_dead(self) -> None:
        if self.dead:
            await trio.sleep_forever()

    def _block(self, blocking: Callable[[], T]) -> T:
        self._world.tick()
        connected = bool(self._connections)
        apsw.connection_hooks.append(self._connected)
        self._off_loop = True
        try:
            result = blocking()
        finally:
            self._off_loop = False
            apsw.connection_hooks.remove(self._connected)
            if not connected:  # a client first reads the settings, on a connection of its own
                self._connections = list(filter(_is_open, self._connections))
        if self._connections and not connected:
            self.inspect(self._world.witness.connected)
        return result

    # SQLite's callbacks.

    def _connected(self, db: apsw.Connection) -> None:
        if db.open_vfs == self.vfs:
            self._connections.append(db)
            db.exec_trace = self._executing

    def _executing(self, _: object, sql: str, __: object) -> bool:
        if not (self._inspecting or sql.startswith(_INFALLIBLE)):
            writes = sql.lstrip().startswith(_WRITES)
            self._gate(sql, Fault.BUSY, Fault.IO, *[Fault.FULL] * writes)
        return True

    def _gate(self, operation: str, *faults: Fault) -> None:
        if self._inspecting:
            return
        if self.dead:
            raise apsw.IOError("the process is dead")
        if not self._off_loop:
            self._world.witness.broken(NEVER_WAITS, f"{operation} ran on the loop")
        self._world.faults.strike(operation, *faults)

    def _committed(self, db: apsw.Connection, _: str, pages: int) -> int:
        world = self._world
        if not world.disk.log_is_synced:
            world.witness.broken(DURABLE, "a commit returned before it was synced")
        self.inspect(lambda db: world.witness.committed(db, self.name))
        world.announce_commit()
        world.faults.strike("commit", Fault.LANDED)
        self._own_commits += 1
        if pages >= _CHECKPOINT_PAGES:
            with contextlib.suppress(apsw.Error):
                db.wal_checkpoint()
        return apsw.SQLITE_OK

    def _disconnect(self) -> None:
        """Let go of the files as the kernel would, with no checkpoint."""
        self._inspecting = True
        for db in self._connections:
            with contextlib.suppress(apsw.ConnectionClosedError):
                db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
                db.close(True)
        self._inspecting = False


def _is_open(db: apsw.Connection) -> bool:
    with contextlib.suppress(apsw.ConnectionClosedError):
        return bool(db.filename)
    return False


class Border(Tracer):
    """Where a host calls out to bodies, steps and channels. A dead one gets no further."""

    def __init__(self, process: Process, world: World, inner: Tracer | None) -> None:
        self._process = process
        self._world = world
        self._inner = inner or _NoTracer()

    def capture(self) -> str | None:
        return self._inner.capture()

    def headers(self) -> Mapping[str, str]:
        return getattr(self._inner, "headers", dict)()

    def charged(self, task: TaskRecord, spent: Mapping[str, float], /) -> None:
        self._world.witness.limits.charged()
        if hasattr(self._inner, "charged"):
            self._inner.charged(task, spent)

    @contextlib.contextmanager
    def attempt(self, task: TaskRecord, /) -> Iterator[Any]:
        self._require_alive()
        name, host_id = self._process.name, self._process.host_id
        with self._world.witness.body(task, name, host_id), self._inner.attempt(task):
            yield

    @contextlib.contextmanager
    def step(self, task: TaskRecord, name: str, /) -> Iterator[Any]:
        self._require_alive()
        self._process.note(f"{task.short_id} runs the step {name!r}")
        this = current_try.get()
        assert this is not None
        admitted = self._world.witness.limits.step(self._process, this)
        with replays.watch_try(), admitted, self._inner.step(task, name):
            yield

    @contextlib.contextmanager
    def delivery(self, task: TaskRecord, notice: Notice, /) -> Iterator[Any]:
        self._require_alive()
        self._process.note(f"{task.short_id} sends its {notice.kind} notice")
        with self._inner.delivery(task, notice):
            yield

    def _require_alive(self) -> None:
        if self._process.dead:
            raise Killed


class _NoTracer(Tracer):
    pass
