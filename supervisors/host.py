"""``open_host``, and the `Host` that it gives."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack, final, overload

import attrs
import trio

from creche.actors.asyncio_bridge.either_loop import methods_on_either_loop
from creche.actors.cancel_handles import CancelHandle
from creche.actors.delivery import Send
from creche.actors.environment import Environment
from creche.model import validation
from creche.model.admission import Rate
from creche.model.enums import Runtime, Scope
from creche.model.errors import InvalidInput
from creche.model.lanes import Lane
from creche.model.plugins import Backing, Channel, Remote, Sessions, Tracer
from creche.model.reports.audit import Finding
from creche.model.reports.maintenance import Maintenance
from creche.model.reports.status import StatusReport
from creche.model.settings import Settings
from creche.model.task import Origin, Owner, TaskEvent
from creche.storage import reports
from creche.storage.reported import Selector
from creche.supervisors import inbox_and_events
from creche.supervisors.definitions import Definition
from creche.supervisors.host_options import Configuration
from creche.supervisors.ledger_view import LedgerView
from creche.supervisors.reported.lifecycle import Lifecycle, LifecyclePlugin
from creche.supervisors.session import Session
from creche.supervisors.supervision_tree import SupervisionTree, cause_in

Deps = TypeVar("Deps")
Deps_co = TypeVar("Deps_co", covariant=True)


@final
@attrs.frozen(kw_only=True)
class HostStatistics:
    """A host's own state in memory. `Host.status` describes the ledger."""

    host_id: str
    #: Tasks that it holds: working, parked or settling.
    tasks_held: int
    #: Slots in use, by lane.
    slots_used: Mapping[str, int]
    #: Calls that are waiting for a commit.
    writes_waiting: int
    sends_under_way: int
    #: Transactions that wrote something.
    commits: int
    sweeps: int
    stopping: bool


@final
@methods_on_either_loop
class Host(LedgerView[Deps_co]):
    """An open state directory, with every session's tasks in view. Get one from `open_host`."""

    def __init__(self, tree: SupervisionTree) -> None:
        super().__init__(tree.views, None)
        self._tree = tree
        self._actors = tree.actors

    @property
    def lifecycle(self) -> Lifecycle:
        """Where to report work that runs elsewhere."""
        return self._tree.lifecycle

    def session(self, key: str, *, origin: Origin | None = None) -> Session[Deps_co]:
        """A session's own view. Its tasks announce to ``origin``, or else to its inbox."""
        return self._view(Scope.SESSION, validation.name(key, "a session key"), origin)

    def system(self, owner: str, *, origin: Origin | None = None) -> Session[Deps_co]:
        """Like `session`, for the host's own work. It is silent by default."""
        return self._view(Scope.SYSTEM, validation.name(owner, "a system owner"), origin)

    def events(self, *, after: int | None = None) -> AsyncIterator[TaskEvent]:
        """Every change to a task, by any process, after a `TaskEvent.cursor` or from the first."""
        cursor = 0 if after is None else validation.integer(after, "after", least=0)
        return inbox_and_events.events(self._registry, self._parts.bridges, cursor)

    def cancel_handle(
        self, run_id: str, *, runtime: Runtime | str | None = None, session_key: str | None = None
    ) -> AbstractAsyncContextManager[CancelHandle]:
        """Treat a block as the work of a reported run, such as one of the host's own cron.

        A cancel from any process, or a stop, cancels the block, which then has the settlement
        grace to clean up and report an outcome. If it reports none, the run ends ``cancelled``.
        While the block lasts, the run is never lost.
        """
        run = Selector(
            validation.name(run_id, "run_id"),
            None if runtime is None else Runtime(runtime),
            validation.optional_name(session_key, "session_key"),
        )
        keeping, bridge = self._actors.cancel_handles.keep(run), self._bridge
        return keeping if trio.lowlevel.in_trio_task() or bridge is None else bridge.enter(keeping)

    async def audit(self) -> list[Finding]:
        """What is wrong with any task or flow: errors first, and then the oldest."""
        now, settings = self._clock.now(), self._parts.settings
        return await self._registry.read(
            lambda db: reports.audit(db, now, settings, self._registry.ledger)
        )

    async def status(self) -> StatusReport:
        """Counts of the tasks and findings. Its cost does not grow with ended or unloaded tasks."""
        now, settings = self._clock.now(), self._parts.settings
        return await self._registry.read(
            lambda db: reports.status(db, now, settings, self._registry.ledger)
        )

    async def maintenance(self, *, apply: bool = False) -> Maintenance:
        """Sweep now or, without ``apply``, count what a sweep would do."""
        return await self._actors.sweeper.sweep(apply=apply)

    async def keep_sweeping(self) -> None:
        """Sweep every ``sweep_interval`` until cancelled, as every host but a visitor does."""
        await self._actors.sweeper.run()

    def stop(self, *, drain: float = 0) -> None:
        """Start nothing new, let running work go on for ``drain`` seconds, and then cancel it.

        The ``open_host`` block is cancelled once that work has settled. Queued tasks stay, and
        resumable ones go back in the queue. A second call can shorten the drain. Any thread may
        call it.
        """
        limit = validation.time_limit(drain, "drain")
        tree, seconds = self._tree, float("inf") if limit is None else limit
        if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is tree.token:
            tree.stop(seconds)
            return
        tree.stopping = True  # so that the caller's next spawn is refused
        with contextlib.suppress(trio.RunFinishedError):
            tree.token.run_sync_soon(tree.stop, seconds)

    def statistics(self) -> HostStatistics:
        tree = self._tree
        return HostStatistics(
            host_id=tree.host_id,
            tasks_held=len(self._actors.dispatcher.actors),
            slots_used={lane: tree.lanes.used[lane] for lane in tree.lanes.slots},
            writes_waiting=self._registry.waiting,
            sends_under_way=self._actors.outbox.sends_under_way,
            commits=self._registry.commits,
            sweeps=self._actors.sweeper.sweeps,
            stopping=tree.stopping,
        )

    def __repr__(self) -> str:
        return f"<Host {self._tree.host_id} on {self._registry.ledger.directory}>"

    def _view(self, scope: Scope, key: str, origin: Origin | None) -> Session[Deps_co]:
        self._registry.require_open()
        return Session(self._parts, Owner(scope, key), origin)


class HostOptions(TypedDict, total=False):
    #: By the name that an `Origin` gives.
    channels: Mapping[str, Channel | Send] | None
    #: By runtime.
    backings: Mapping[Any, Backing] | None
    sessions: Sessions | None
    lifecycle: LifecyclePlugin | None
    #: Each lane's slots, or the `Remote` that runs its tasks. ``"default"`` has 1,000 slots.
    lanes: Mapping[str, int | Lane | Remote] | None
    #: By the name that a step gives as its ``rate``. They hold over all hosts of the ledger.
    rates: Mapping[str, Rate] | None
    tracer: Tracer | None
    settings: Settings | None
    #: For a short-lived tool: it sweeps only when asked, and never marks a reported task lost.
    visitor: bool
    #: A session's key. The host leaves other owners' queued tasks and cron jobs to other hosts.
    serves: str | None
    #: The source of time, chance and threads. `creche.testing` passes a simulated one.
    environment: Environment | None


@overload
def open_host(
    state_dir: str | os.PathLike[str],
    *,
    tasks: Iterable[Definition[Deps, ..., object]] = ...,
    deps: Deps,
    **options: Unpack[HostOptions],
) -> AbstractAsyncContextManager[Host[Deps]]: ...


@overload
def open_host(
    state_dir: str | os.PathLike[str],
    *,
    tasks: Iterable[Definition[None, ..., object]] = ...,
    **options: Unpack[HostOptions],
) -> AbstractAsyncContextManager[Host[None]]: ...


def open_host(
    state_dir: str | os.PathLike[str],
    *,
    tasks: Iterable[Definition[Any, ..., object]] = (),
    deps: object = None,
    **options: Unpack[HostOptions],
) -> AbstractAsyncContextManager[Host[Any]]:
    """Open the ledger in ``state_dir``, recover what dead hosts left, and run queued ``tasks``.

    Leaving the block waits, as a nursery does, for the work that can run now. An exception, a
    cancellation or Ctrl-C in the block means `Host.stop`, and then goes on its way unwrapped.

    Raises:
        StorageError: The ledger cannot be opened, proves damaged, or would not take the last
            outcomes within the settlement grace.
        BaseException: Whatever killed one of the host's actors. The next host recovers the work.
    """
    directory = directory_of(state_dir)
    if unknown := options.keys() - HostOptions.__optional_keys__:
        raise TypeError(f"open_host() got an unexpected keyword argument {min(unknown)!r}")
    config = Configuration(
        definitions=tasks,
        deps=deps,
        channels=options.get("channels"),
        backings=options.get("backings"),
        sessions=options.get("sessions"),
        lifecycle=options.get("lifecycle"),
        lanes=options.get("lanes"),
        rates=options.get("rates"),
        tracer=options.get("tracer"),
        settings=options.get("settings"),
        visitor=options.get("visitor", False),
        serves=options.get("serves"),
    )
    return opened(SupervisionTree, directory, config, options.get("environment") or Environment())


def directory_of(state_dir: str | os.PathLike[str]) -> Path:
    path = os.fspath(state_dir) if isinstance(state_dir, os.PathLike) else state_dir
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        raise InvalidInput(f"state_dir must be the path of a directory; got {state_dir!r}")
    return Path(path)


@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def opened(
    kind: type[SupervisionTree], directory: Path, config: Configuration, environment: Environment
) -> AsyncIterator[Host[Any]]:
    await trio.lowlevel.checkpoint()
    tree = kind(directory, config, environment)
    # The block's exception is raised after the nursery has closed, so that it is not wrapped in an
    # exception group.
    raised: BaseException | None = None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(tree.run)
        try:
            await tree.opened.wait()
            if not tree.closed.is_set():
                with tree.block:
                    yield Host(tree)
                tree.leave()
                await tree.closed.wait()
        except BaseException as error:
            raised = error
            tree.stop()
            with trio.CancelScope(shield=True):
                while not tree.closed.is_set():
                    # A second Ctrl-C cannot hurry a stop that is already bounded by the grace.
                    with contextlib.suppress(KeyboardInterrupt):
                        await tree.closed.wait()
    if tree.failure is not None and (raised is None or cause_in(raised) is None):
        raise tree.failure
    if raised is not None:
        raise raised
