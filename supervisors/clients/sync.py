"""`Client`: a client for plain code. Each method blocks, and forwards to its async twin."""

from __future__ import annotations

import builtins
import collections
import math
import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, final, overload

import trio

from creche.model import validation
from creche.model.chunks import Chunk
from creche.model.cron import CronJob
from creche.model.enums import Scope
from creche.model.errors import HostClosed
from creche.model.notices import Notice
from creche.model.plugins import Tracer
from creche.model.reports.waits import WaitReport
from creche.model.task import Origin, Owner, TaskEvent, TaskRecord, TaskRow
from creche.supervisors import spawn
from creche.supervisors.chunk_stream import ChunkStream, cursor_of
from creche.supervisors.clients.asynchronous import AsyncClient
from creche.supervisors.clients.connections import PerProcess
from creche.supervisors.clients.supervision_tree import configuration
from creche.supervisors.definitions import Call
from creche.supervisors.handles import AnyDefinition, TaskHandle
from creche.supervisors.host import Host, directory_of
from creche.supervisors.session import Session
from creche.supervisors.spawn import SpawnOptions
from creche.supervisors.task_view import View

P = ParamSpec("P")
T = TypeVar("T")
Result_co = TypeVar("Result_co", covariant=True)

#: The least timeout of a feed, in seconds, so that it can read the items that are already there.
_FIRST_READ = 0.1


def _blocking(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[_SyncView, P], T]:
    """The method of the same name on the async twin, with its signature and docstring."""
    name = method.__name__

    def forward(self: _SyncView, /, *args: P.args, **kwargs: P.kwargs) -> T:
        value: T = self._call(lambda twin: getattr(twin, name)(*args, **kwargs))
        return value

    forward.__name__, forward.__doc__ = name, method.__doc__
    vars(forward)["__wrapped__"] = method
    return forward


def _seconds(timeout: float | None) -> float:
    limit = validation.time_limit(timeout, "timeout")
    return math.inf if limit is None else limit


class _Shared:
    """State shared by a client, its sessions and handles. It closes when all are dropped."""

    def __init__(self, state_dir: str | os.PathLike[str], tracer: Tracer | None) -> None:
        self.directory = directory_of(state_dir).expanduser().absolute()
        self.config = configuration(tracer)
        self.connections = PerProcess(self.directory, tracer)
        weakref.finalize(self, self.connections.finalize)

    def call(self, fn: Callable[[AsyncClient], Awaitable[T]]) -> T:
        return self.connections.get().thread().call(fn)


@final
class SyncHandle(Generic[Result_co]):
    """A `TaskHandle` for plain code. A ``timeout`` raises `TimeoutError`, and the task goes on."""

    def __init__(
        self, shared: _Shared, record: TaskRow, definition: AnyDefinition | None = None
    ) -> None:
        self._shared = shared
        self._record = record
        self._definition = definition

    @property
    def id(self) -> str:
        return self._record.task_id

    def wait(self, *, timeout: float | None = None) -> TaskRecord:
        """Wait for the task to end, and give its final record."""
        return self._once_ended(TaskHandle.wait, timeout)

    def result(self, *, timeout: float | None = None) -> Result_co:
        """Wait, and give what the task returned. Raises `TaskFailed` if it has no result."""
        return self._once_ended(TaskHandle[Result_co].result, timeout)

    def result_json(self, *, timeout: float | None = None) -> Any:
        """Like `result`, but as plain JSON."""
        return self._once_ended(TaskHandle.result_json, timeout)

    def cancel(self, *, reason: str | None = None) -> TaskRecord:
        """Cancel the task and its descendants, and give its record once it has ended."""
        return self._call(lambda handle: handle.cancel(reason=reason))

    def stream(self, *, after: int | None = None, timeout: float | None = None) -> Iterator[Chunk]:
        """The task's chunks, until it ends.

        If none comes for ``timeout`` seconds it raises `TimeoutError`, and can be asked again.
        """
        return _Chunks(self, cursor_of(after), _seconds(timeout))

    def __repr__(self) -> str:
        return f"<SyncHandle {self.id}>"

    def _call(self, fn: Callable[[TaskHandle[Result_co]], Awaitable[T]]) -> T:
        async def call(client: AsyncClient) -> T:
            return await fn(
                await client._parts.handles.of(self._record, definition=self._definition)
            )

        return self._shared.call(call)

    def _once_ended(
        self, fn: Callable[[TaskHandle[Result_co]], Awaitable[T]], timeout: float | None
    ) -> T:
        limit = _seconds(timeout)

        async def call(handle: TaskHandle[Result_co]) -> T:
            with trio.move_on_after(limit):
                await handle.wait()
            if (record := handle._watch.record).active:
                raise TimeoutError(
                    f"task {record.short_id} is still {record.status} after {limit:g} seconds"
                )
            return await fn(handle)

        return self._call(call)


class _Chunks:
    """Iterates over a task's stream. It crosses to the client's thread once for each page."""

    def __init__(self, handle: SyncHandle[Any], after: int, limit: float) -> None:
        self._handle = handle
        self._after = after
        self._limit = limit
        self._ahead: collections.deque[Chunk] = collections.deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if not self._ahead:
            self._ahead.extend(self._handle._call(self._page))
        if not self._ahead:
            raise StopIteration
        self._after = self._ahead[0].cursor
        return self._ahead.popleft()

    async def _page(self, handle: TaskHandle[Any]) -> list[Chunk]:
        parts = handle._handles
        with trio.move_on_after(max(self._limit, _FIRST_READ)):
            stream = ChunkStream(parts.registry, parts.bridges, handle._watch, self._after)
            return await stream.page()
        raise TimeoutError(f"nothing came in {self._limit:g} seconds")


class _Feed(Generic[T]):
    """Iterates over an async feed, which ``reopen`` begins after the last item that was given."""

    def __init__(
        self,
        shared: _Shared,
        reopen: Callable[[AsyncClient, T | None], AsyncIterator[T]],
        timeout: float | None,
    ) -> None:
        self._shared = shared
        self._reopen = reopen
        self._limit = _seconds(timeout)
        self._last: T | None = None
        self._source: tuple[AsyncClient, AsyncIterator[T]] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self._shared.call(self._next)
        except (StopAsyncIteration, HostClosed):
            raise StopIteration from None

    async def _next(self, client: AsyncClient) -> T:
        if self._source is None or self._source[0] is not client:  # as after a fork
            self._source = client, self._reopen(client, self._last)
        with trio.move_on_after(max(self._limit, _FIRST_READ)):
            self._last = item = await anext(self._source[1])
            return item
        raise TimeoutError(f"nothing came in {self._limit:g} seconds")


class _SyncView:
    """The methods of `View`."""

    _shared: _Shared

    get = _blocking(View.get)
    list = _blocking(View.list)
    history = _blocking(View.history)
    steps = _blocking(View.steps)
    arguments = _blocking(View.arguments)
    questions = _blocking(View.questions)
    question = _blocking(View.question)
    answer = _blocking(View.answer)
    signal = _blocking(View.signal)
    cancel = _blocking(View.cancel)
    set_notify = _blocking(View.set_notify)
    pause_job = _blocking(View.pause_job)
    unpause_job = _blocking(View.unpause_job)
    flows = _blocking(View.flows)
    notices = _blocking(View.notices)
    ack = _blocking(View.ack)
    undelivered = _blocking(View.undelivered)
    redeliver = _blocking(View.redeliver)
    dismiss = _blocking(View.dismiss)
    usage = _blocking(View.usage)
    budget = _blocking(View.budget)
    set_budget = _blocking(View.set_budget)
    pause = _blocking(View.pause)
    unpause = _blocking(View.unpause)
    chunks = _blocking(View.chunks)
    artifacts = _blocking(View.artifacts)

    @overload
    def waits(self, tasks: str | TaskRecord, /) -> WaitReport: ...  # type: ignore[overload-overlap]

    @overload
    def waits(self, tasks: Iterable[str | TaskRecord], /) -> builtins.list[WaitReport]: ...

    def waits(self, tasks: Any, /) -> WaitReport | builtins.list[WaitReport]:
        """What a task is waiting for now, or each of many."""
        # A lazy iterable, such as a query of an ORM, must run on the caller's thread.
        if isinstance(tasks, Iterable) and not isinstance(tasks, str):
            many: builtins.list[str | TaskRecord] = [*tasks]
            return self._call(lambda twin: twin.waits(many))
        one: str | TaskRecord = tasks
        return self._call(lambda twin: twin.waits(one))

    def handle(self, token: str) -> SyncHandle[Any]:
        """A handle on a task, whoever spawned it. Raises `NotFound` on a miss."""
        return self._handle(lambda twin: twin.handle(token))

    def retry(self, token: str, *, from_step: str | int | None = None) -> SyncHandle[Any]:
        """Go on with a task that ended without a result, as a new task."""
        return self._handle(lambda twin: twin.retry(token, from_step=from_step))

    def run_job(self, job: str | CronJob) -> SyncHandle[Any]:
        """Run a cron job now, even a paused one."""
        return self._handle(lambda twin: twin.run_job(job))

    def inbox(self, *, timeout: float | None = None) -> Iterator[Notice]:
        """Every unacknowledged notice, and then each new one, until the client closes.

        If none comes for ``timeout`` seconds it raises `TimeoutError`, and can be asked again.
        """
        return _Feed(self._shared, lambda client, _: self._twin(client).inbox(), timeout)

    def _twin(self, client: AsyncClient) -> View[Any]:
        return client

    def _call(self, fn: Callable[[View[Any]], Awaitable[T]]) -> T:
        return self._shared.call(lambda client: fn(self._twin(client)))

    def _handle(self, fn: Callable[[View[Any]], Awaitable[TaskHandle[Any]]]) -> SyncHandle[Any]:
        return SyncHandle(self._shared, self._call(fn)._watch.record)


@final
class SyncSession(_SyncView):
    """A `Session` for plain code."""

    def __init__(self, shared: _Shared, owner: Owner, origin: Origin | None) -> None:
        self._shared = shared
        self._owner = owner
        self._origin = shared.config.origin(origin)

    @property
    def key(self) -> str:
        return self._owner.key

    @overload
    def spawn(self, call: Call[Any, T], **options: Unpack[SpawnOptions]) -> SyncHandle[T]: ...

    @overload
    def spawn(
        self,
        call: str,
        arguments: Mapping[str, object] | None = None,
        **options: Unpack[SpawnOptions],
    ) -> SyncHandle[Any]: ...

    def spawn(
        self,
        call: Call[Any, Any] | str,
        arguments: Mapping[str, object] | None = None,
        **options: Unpack[SpawnOptions],
    ) -> SyncHandle[Any]:
        """Like `Session.spawn`. It commits on the caller's own thread."""
        shared, what = self._shared, spawn.call_of(call, arguments)
        connections = shared.connections.get()
        task_id, now = connections.new_id()
        request = spawn.request_for(
            shared.config, task_id, now, what, options, self._owner, self._origin, {}
        )
        writer = connections.writer()
        if request.definition is None:
            request.check(writer.commit(request.look_up))
        return SyncHandle(shared, writer.commit(request.place), request.definition)

    schedule = _blocking(Session[Any].schedule)
    unschedule = _blocking(Session.unschedule)
    jobs = _blocking(Session.jobs)
    board = _blocking(Session.board)
    reset = _blocking(Session.reset)
    purge = _blocking(Session.purge)

    def __repr__(self) -> str:
        return f"<SyncSession {self.key!r} ({self._owner.scope})>"

    def _twin(self, client: AsyncClient) -> Session[Any]:
        return Session(client._parts, self._owner, self._origin)


@final
class Client(_SyncView):
    """Gives work to the hosts of ``state_dir``, and follows it. It never runs a task.

    Threads may share one, and so may a process and those that it forks. It opens the ledger at its
    first use, and closes at the end of a ``with`` block, at `close`, or when the process exits.
    """

    def __init__(self, state_dir: str | os.PathLike[str], *, tracer: Tracer | None = None) -> None:
        self._shared = _Shared(state_dir, tracer)

    def session(self, key: str, *, origin: Origin | None = None) -> SyncSession:
        """A session's own view. Its tasks announce to ``origin``, or else to its inbox."""
        owner = Owner(Scope.SESSION, validation.name(key, "a session key"))
        return SyncSession(self._shared, owner, origin)

    def system(self, owner: str, *, origin: Origin | None = None) -> SyncSession:
        """Like `session`, for the application's own work. It is silent by default."""
        system = Owner(Scope.SYSTEM, validation.name(owner, "a system owner"))
        return SyncSession(self._shared, system, origin)

    def events(
        self, *, after: int | None = None, timeout: float | None = None
    ) -> Iterator[TaskEvent]:
        """Every change to a task after a `TaskEvent.cursor`, with a ``timeout`` as in `inbox`."""

        def reopen(client: AsyncClient, last: TaskEvent | None) -> AsyncIterator[TaskEvent]:
            return client.events(after=after if last is None else last.cursor)

        return _Feed(self._shared, reopen, timeout)

    jobs = _blocking(Host.jobs)
    audit = _blocking(Host.audit)
    status = _blocking(Host.status)
    summary = _blocking(Host.summary)
    hosts = _blocking(Host.hosts)
    lanes = _blocking(Host.lanes)
    rates = _blocking(Host.rates)
    throughput = _blocking(Host.throughput)

    @property
    def state_dir(self) -> Path:
        return self._shared.directory

    def close(self) -> None:
        """Close this process's connections. No task is cancelled."""
        self._shared.connections.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client on {self._shared.directory}>"
