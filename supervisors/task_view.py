"""What a host and a session can both do. A session is confined to its own tasks."""

from __future__ import annotations

import builtins
import functools
import itertools
from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

import attrs

from creche.actors.asyncio_bridge.either_loop import methods_on_either_loop
from creche.actors.asyncio_bridge.host_bridges import HostBridges
from creche.actors.environment import Environment
from creche.actors.registry import Registry
from creche.actors.remote import RemoteFollower
from creche.actors.sweeper import Sweeper
from creche.actors.timers.wall_clock import Clock
from creche.model import validation
from creche.model.cron import CronJob
from creche.model.enums import FlowStatus, NotifyPolicy, Runtime, Scope, Status
from creche.model.flows import FlowRecord
from creche.model.journal import StepRecord
from creche.model.notices import Notice, Undelivered
from creche.model.reports.waits import WaitReport
from creche.model.settings import Settings
from creche.model.task import CancelResult, Owner, TaskEvent, TaskRecord, TaskRow
from creche.model.values import codec
from creche.model.waits import Question
from creche.storage import cron, flows, journal_entries, notices, signals, undelivered, wait_reports
from creche.storage.db.ledger import Source
from creche.storage.tasks import pages, payloads, queries
from creche.storage.tasks.list_filters import Filter, words_of
from creche.storage.tasks.retry import go_on
from creche.supervisors import cancel, inbox_and_events
from creche.supervisors.cancel import Canceller
from creche.supervisors.flows import FlowHandle
from creche.supervisors.handles import Handles, TaskHandle
from creche.supervisors.signals import FROM_CODE, SignalSender
from creche.supervisors.spawn import Spawner
from creche.supervisors.task_controls import Controls

if TYPE_CHECKING:
    from creche.actors.asyncio_bridge.bridge import Bridge

T = TypeVar("T")
Deps_co = TypeVar("Deps_co", covariant=True)


@attrs.frozen(kw_only=True)
class ViewParts:
    """What a host and its sessions hand their work to."""

    registry: Registry
    spawner: Spawner
    canceller: Canceller
    handles: Handles
    signals: SignalSender
    remote_follower: RemoteFollower
    sweeper: Sweeper
    bridges: HostBridges
    clock: Clock
    environment: Environment
    settings: Settings


@methods_on_either_loop
class View(Controls, Generic[Deps_co]):
    """A *token* is a task's id, its short id, its run id, or a session key for its newest task."""

    def __init__(self, parts: ViewParts, owner: Owner | None) -> None:
        self._parts = parts
        self._registry = parts.registry
        self._clock = parts.clock
        self._owner = owner

    @property
    def _bridge(self) -> Bridge | None:
        return self._parts.bridges.current

    async def get(self, token: str) -> TaskRecord | None:
        row = await self._find(token)
        return None if row is None else row.public()

    async def _find(self, token: str) -> TaskRow | None:
        token = validation.name(token, "token")
        return await self._registry.read(lambda db: queries.find(db, token, self._owner))

    async def list(
        self,
        *,
        status: Status | str | Iterable[Status | str] | None = None,
        blocked: bool | None = None,
        runtime: Runtime | str | None = None,
        definition: str | None = None,
        lane: str | None = None,
        owner_key: str | None = None,
        host_id: str | None = None,
        under: str | None = None,
        text: str | None = None,
        asking: bool = False,
        oldest_first: bool = False,
        after: str | TaskRecord | None = None,
        limit: int | None = None,
    ) -> builtins.list[TaskRecord]:
        """Tasks, newest first.

        Args:
            status: One status, or any of several.
            blocked: Only those that are blocked or, if false, only those that are not.
            host_id: Only those that this host holds.
            under: The token of a task or a flow: only that task, that flow's tasks, and all their
                descendants, detached ones too.
            after: The last task of the page before, as its record or its token.
            text: Words that must all appear, in any case, among a task's ids, sessions, title,
                definition, progress, error and summary. No index helps with this.
            asking: Only those that have an open `question`.
        """
        which = Filter(
            owner=self._owner,
            status=_statuses(status),
            blocked=blocked,
            definition=_name(definition, "definition"),
            lane=_name(lane, "lane"),
            owner_key=_name(owner_key, "owner_key"),
            holder=_name(host_id, "host_id"),
            oldest_first=oldest_first,
            runtime=None if runtime is None else Runtime(runtime),
            words=words_of(text),
            asking_at=self._clock.now() if asking else None,
        )
        most, root = _limit(limit), _name(under, "under")
        last = after if isinstance(after, TaskRecord) else _name(after, "after")

        def query(db: Source) -> builtins.list[TaskRecord]:
            page = which._replace(
                under=root and pages.root_id(db, root, self._owner),
                after=None if last is None else pages.place_of(db, last, self._owner),
            )
            return queries.listing(db, page, most)

        return await self._registry.read(query)

    @overload
    async def waits(self, tasks: str | TaskRecord, /) -> WaitReport: ...  # type: ignore[overload-overlap]

    @overload
    async def waits(self, tasks: Iterable[str | TaskRecord], /) -> builtins.list[WaitReport]: ...

    async def waits(
        self, tasks: str | TaskRecord | Iterable[str | TaskRecord], /
    ) -> WaitReport | builtins.list[WaitReport]:
        """What a task is waiting for now, and whether its host is dead; or that of each of many.

        A token that names no task raises `NotFound`. A record of a task that has since been
        pruned gets an empty report.
        """
        if isinstance(tasks, str | TaskRecord) or not isinstance(tasks, Iterable):
            return (await self.waits([tasks]))[0]
        owner = self._owner
        given = [t if isinstance(t, TaskRecord) else validation.name(t, "token") for t in tasks]

        def query(db: Source) -> builtins.list[WaitReport]:
            named = (queries.require(db, t, owner) if isinstance(t, str) else t for t in given)
            ids = [task.task_id for task in named]
            found = wait_reports.of_tasks(db, self._registry.ledger, self._clock.now(), ids, owner)
            return [found[task_id] for task_id in ids]

        return await self._registry.read(query)

    async def handle(self, token: str) -> TaskHandle[Any]:
        """A handle on a task, whoever spawned it. Raises `NotFound` on a miss."""
        token = validation.name(token, "token")
        record = await self._registry.read(lambda db: queries.require(db, token, self._owner))
        return await self._parts.handles.of(record)

    async def history(
        self,
        token: str,
        *,
        kinds: str | Iterable[str] | None = None,
        progress: bool = True,
        before: int | None = None,
        limit: int | None = None,
    ) -> builtins.list[TaskEvent]:
        """Every change to a task, oldest first. Raises `NotFound` on a miss.

        Args:
            kinds: Only events of these kinds.
            progress: If false, progress reports are left out.
            before: Only those before this `TaskEvent.cursor`.
            limit: Only the last so many.
        """
        read = functools.partial(
            queries.history,
            kinds=None if kinds is None else [validation.name(k, "a kind") for k in _each(kinds)],
            progress=progress,
            before=None if before is None else validation.integer(before, "before", least=1),
            limit=_limit(limit),
        )
        return await self._about(token, lambda db, task: read(db, task.task_id))

    async def cancel(self, token: str, *, reason: str | None = None) -> CancelResult:
        """Cancel a task and its descendants, and return once they have ended.

        A queued task ends at once. A running one, in whichever process, has the settlement grace;
        if its host is dead, its processes are killed first. A task that finishes before it hears
        of the cancel keeps its result. The cancel stands even if this call is itself cancelled
        after its commit.
        """
        record = await self._find(token)
        if record is None:
            return cancel.NOT_FOUND
        return await self._parts.canceller.cancel(record, reason)

    async def steps(
        self, token: str, *, start: int = 0, limit: int | None = None, values: bool = True
    ) -> builtins.list[StepRecord]:
        """A task's steps in the order that they ended, and then any that have not.

        Those of an active remote task are fetched from its lane, by a host that has it.

        Args:
            start: The position of the first to give. A negative one counts from the end.
            values: If false, no value is read, and each is ``None``.

        Raises:
            NotFound: There is no such task.
            CrecheError: Its lane is out of reach.
        """
        start, most = validation.integer(start, "start"), _limit(limit)
        record = await self._about(token, lambda _, task: task)
        if (fetched := await self._parts.remote_follower.journal_of(record)) is not None:
            entries = fetched if values else [entry._replace(value=None) for entry in fetched]
            return journal_entries.step_records(entries)[start:][:most]
        return await self._registry.read(
            lambda db: journal_entries.steps(db, record, start, most, values=values)
        )

    async def arguments(self, token: str) -> dict[str, Any]:
        """What a task was called with, as plain JSON by name. A reported task has nothing."""
        given: dict[str, Any] = await self._about(
            token, lambda db, task: codec.plain_json(payloads.arguments_of(db, task.task_id))
        )
        return given

    async def retry(self, token: str, *, from_step: str | int | None = None) -> TaskHandle[Any]:
        """Go on with a task that failed, timed out, was lost, was cancelled or is blocked.

        The new task keeps the old one's finished steps, answers and children, and redoes the
        failure that ended it. Any host that has its definition may run it.

        Args:
            from_step: Also run again this step, and all that ended after it: the first step of
                this name, or the one with this `StepRecord.position`.

        Raises:
            NotFound: There is no such task.
            Conflict: It is active or has a result, may still be running, or was retried already.
        """
        parts, token = self._parts, validation.name(token, "token")
        if isinstance(from_step, int):
            from_step = validation.integer(from_step, "from_step", least=0)
        elif from_step is not None:
            from_step = validation.name(from_step, "from_step")
        parts.spawner.require_accepting()
        await parts.remote_follower.fetch_if_ended(await self._about(token, lambda _, task: task))
        new_id = parts.spawner.new_id()
        record = await self._registry.commit(
            lambda tx: go_on(tx, queries.require(tx, token, self._owner), new_id, from_step)
        )
        return await parts.handles.of(record)

    async def pause_job(self, job: str | CronJob) -> CronJob:
        """Keep a cron job from firing, until `unpause_job`. A run that is under way goes on.

        Raises:
            NotFound: There is no such job.
            Conflict: Several owners have a job of this id. Pass the `CronJob`, or ask its session.
        """
        return await self._registry.commit(
            lambda tx: cron.set_paused(tx, cron.require(tx, job, self._owner), True)
        )

    async def unpause_job(self, job: str | CronJob) -> CronJob:
        """Let a cron job go on from its next time. The times in its pause are not made up for."""
        return await self._registry.commit(
            lambda tx: cron.set_paused(tx, cron.require(tx, job, self._owner), False)
        )

    async def run_job(self, job: str | CronJob) -> TaskHandle[Any]:
        """Run a cron job now, even a paused one. Its schedule stays as it is.

        Raises:
            Conflict: A run is active, and the job does not allow overlap.
        """
        self._parts.spawner.require_accepting()
        new_id = self._parts.spawner.new_id()
        record = await self._registry.commit(
            lambda tx: cron.run_now(tx, cron.require(tx, job, self._owner), new_id)
        )
        return await self._parts.handles.of(record)

    async def questions(
        self,
        token: str | None = None,
        *,
        prompted: bool = False,
        start: int = 0,
        limit: int | None = None,
    ) -> builtins.list[Question]:
        """The unanswered waits for a signal, oldest first: a task's, or with no token, all.

        Args:
            prompted: Only those that have a prompt.
            start: How many to pass over.
        """
        read = functools.partial(
            signals.questions,
            now=self._clock.now(),
            prompted=prompted,
            start=validation.integer(start, "start", least=0),
            limit=_limit(limit) or -1,
        )
        if token is None:
            return await self._registry.read(lambda db: read(db, owner=self._owner))
        return await self._about(token, lambda db, task: read(db, task_id=task.task_id))

    async def question(self, token: str) -> Question | None:
        """The oldest of a task's `questions`."""
        now = self._clock.now()
        asked = await self._about(
            token, lambda db, task: signals.questions(db, now, task_id=task.task_id, limit=1)
        )
        return asked[0] if asked else None

    async def answer(self, question_id: str, value: object, *, via: str = FROM_CODE) -> None:
        """Answer one `Question`, and no other. The history says that it came through ``via``.

        Raises:
            NotFound: There is no such question.
            Conflict: It has been answered, or its wait is over.
            InvalidInput: ``value`` does not fit its schema.
        """
        await self._parts.signals.answer(self._owner, question_id, value, via)

    async def signal(
        self,
        token: str,
        name: str,
        value: object = None,
        *,
        answering: str | None = None,
        key: str | None = None,
        may_answer: bool = True,
        via: str = FROM_CODE,
    ) -> None:
        """Send ``value`` to the task's ``wait_signal(name)`` or ``take_signals(name)``.

        A session's key names its task that waits for this signal, or else its newest top-level one.

        Args:
            answering: A `Question.id`. It answers that wait and no other.
            key: However often the same signal is sent under it, the task gets it once.
            may_answer: If false, no wait with a prompt takes it, now or later. This is for a
                sender who may steer a task but not approve it, such as a model.

        Raises:
            NotFound: There is no such task.
            Conflict: It has ended, or the signal could be taken for the answer to another question.
            InvalidInput: It is waiting for a value of another type.
        """
        await self._parts.signals.signal(
            self._owner, token, name, value, answering, key, via, may_answer=may_answer
        )

    async def set_notify(self, token: str, policy: NotifyPolicy | str) -> TaskRecord:
        """Change what a task announces from now on."""
        chosen = NotifyPolicy(policy)
        return (
            await self._change(token, lambda tx, task: notices.set_policy(tx, task, chosen))
        ).public()

    async def flow(self, token: str) -> FlowHandle[Deps_co]:
        """A flow by its id, its short id, or its owner's key. Raises `NotFound` on a miss."""
        token = validation.name(token, "token")
        flow = await self._registry.read(lambda db: pages.flow_named(db, token, self._owner))
        return self._flow_handle(flow)

    async def flows(
        self,
        *,
        status: FlowStatus | str | None = None,
        managed: bool = False,
        after: str | None = None,
        limit: int | None = None,
    ) -> builtins.list[FlowRecord]:
        """Flows, newest first: all or only the ``managed``, and ``after`` the token of one."""
        wanted = None if status is None else FlowStatus(status)
        most, owner, token = _limit(limit), self._owner, _name(after, "after")

        def query(db: Source) -> builtins.list[FlowRecord]:
            if owner is not None and owner.scope is not Scope.SESSION:
                return []
            last = None if token is None else pages.flow_named(db, token, owner)
            found = flows.newest_first(
                db, owner.key if owner else None, wanted, only_managed=managed, after=last
            )
            return [*itertools.islice(found, most)]

        return await self._registry.read(query)

    async def notices(self, *, limit: int | None = None) -> builtins.list[Notice]:
        """The notices in the inbox now, oldest first."""
        most = _limit(limit) or -1
        found = await self._registry.read(lambda db: notices.in_inbox(db, self._owner, limit=most))
        return [notice for _, notice in found]

    def inbox(self) -> AsyncIterator[Notice]:
        """Every unacknowledged notice, and then each new one, until the host closes."""
        return inbox_and_events.inbox(self._registry, self._parts.bridges, self._owner)

    async def ack(self, notice: Notice) -> None:
        """Take a notice out of the inbox for good. Doing so twice is harmless."""
        await inbox_and_events.ack(self._registry, notice, self._owner)

    async def undelivered(self, *, after: int = 0, limit: int = 100) -> builtins.list[Undelivered]:
        """The notices that a channel has yet to take or that went to the inbox, oldest first.

        Args:
            after: The ``cursor`` of the last on the page before.
        """
        now, after = self._clock.now(), validation.integer(after, "after", least=0)
        limit = validation.integer(limit, "limit", least=1)
        return await self._registry.read(
            lambda db: undelivered.page(db, now, self._owner, after=after, limit=limit)
        )

    async def redeliver(self, token: str) -> TaskRecord:
        """Send a task's final notice again, with all its tries. The task does not run again.

        A notice that still waits keeps its key. One that was received or dismissed gets a new one.

        Raises:
            NotFound: There is no such task.
            Conflict: It is active, was silent, or has nobody to tell.
        """
        return (await self._change(token, undelivered.redeliver)).public()

    async def dismiss(self, token: str) -> TaskRecord:
        """Drop an ended task's undelivered notices, and cancel a send that is under way.

        Raises:
            NotFound: There is no such task.
            Conflict: It has no final notice, or that was delivered.
        """
        return (await self._change(token, undelivered.dismiss)).public()

    def _flow_handle(self, flow: FlowRecord) -> FlowHandle[Deps_co]:
        parts = self._parts
        return FlowHandle(flow, parts.registry, parts.spawner, parts.canceller, parts.bridges)


def _name(given: str | None, subject: str) -> str | None:
    return None if given is None else validation.name(given, subject)


def _each(given: str | Iterable[str]) -> Iterable[str]:
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else given


def _statuses(given: str | Iterable[str] | None) -> tuple[Status, ...] | None:
    return None if given is None else tuple(map(Status, _each(given)))


def _limit(limit: int | None) -> int | None:
    return None if limit is None else validation.integer(limit, "limit", least=1)
