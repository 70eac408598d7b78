"""`Session`: spawn, schedule and manage the tasks of one owner, such as a conversation."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from typing import Any, TypeVar, Unpack, final, overload

from creche.actors.asyncio_bridge.either_loop import methods_on_either_loop
from creche.model import validation
from creche.model.cron import CronJob, plan
from creche.model.enums import Missed, NotifyPolicy, Scope
from creche.model.errors import Conflict, InvalidInput
from creche.model.flows import FlowRecord
from creche.model.task import Origin, Owner
from creche.model.values import codec
from creche.storage import cron, flows, purge, reports
from creche.storage.tasks.cancel import reset_session
from creche.supervisors import spawn
from creche.supervisors.definitions import Call
from creche.supervisors.flows import FlowHandle
from creche.supervisors.handles import TaskHandle
from creche.supervisors.spawn import SpawnOptions
from creche.supervisors.task_view import View, ViewParts

T = TypeVar("T")
Deps_co = TypeVar("Deps_co", covariant=True)


@final
@methods_on_either_loop
class Session(View[Deps_co]):
    """The tasks, flows and notices of one owner. Those of any other look absent."""

    _owner: Owner

    def __init__(self, parts: ViewParts, owner: Owner, origin: Origin | None) -> None:
        super().__init__(parts, owner)
        self._origin = origin

    @property
    def key(self) -> str:
        return self._owner.key

    @overload
    async def spawn(
        self, call: Call[Deps_co, T], **options: Unpack[SpawnOptions]
    ) -> TaskHandle[T]: ...

    @overload
    async def spawn(
        self,
        call: str,
        arguments: Mapping[str, object] | None = None,
        **options: Unpack[SpawnOptions],
    ) -> TaskHandle[Any]: ...

    async def spawn(
        self,
        call: Call[Deps_co, Any] | str,
        arguments: Mapping[str, object] | None = None,
        **options: Unpack[SpawnOptions],
    ) -> TaskHandle[Any]:
        """Commit a task, which starts as soon as its lane has room.

        Give a `Call`, or a definition's name and its ``arguments`` as parsed JSON.

        If this call is cancelled or raises `StorageError`, the task may exist all the same.
        Spawn under a ``key`` to be able to repeat it safely.

        Raises:
            InvalidInput: The call or an option cannot be stored or run.
            Conflict: ``key`` belongs to a different call.
            HostClosed: The host is stopping.
        """
        spawner, what = self._parts.spawner, spawn.call_of(call, arguments)
        request = await spawner.prepare(what, options, self._owner, await self._route())
        return await spawner.submit(request)

    async def schedule(
        self,
        job_id: str,
        expr: str,
        call: Call[Deps_co, object],
        *,
        tz: str | datetime.tzinfo = "UTC",
        notify: NotifyPolicy | str | None = None,
        missed: Missed | str = Missed.ONCE,
        overlap: bool = False,
        label: str | None = None,
        timeout: float | None = None,
        lane: str | None = None,
        priority: int = 0,
    ) -> CronJob:
        """Run ``call`` as a ``cron`` task at each time of ``expr``, in place of any job of this id.

        Scheduling the same times again, as a host does at every start, loses none of them.

        Args:
            expr: Five fields, six with seconds first, or a shorthand such as ``@daily``.
            tz: An IANA time zone.
            notify: The default is silent.
            missed: What becomes of times that passed while the job could not run.
            overlap: Whether a run may start while the one before is still active.
        """
        job_id, expr = validation.name(job_id, "job_id"), validation.name(expr, "expr")
        options: SpawnOptions = {"label": label, "timeout": timeout, "lane": lane}
        request = await self._parts.spawner.prepare(call, options, self._owner, await self._route())
        if not isinstance(overlap, bool):
            raise InvalidInput(f"overlap must be True or False; got {overlap!r}")
        zone, first = await self._parts.environment.run(lambda: plan(expr, tz, self._clock.now()))
        job = CronJob(
            job_id=job_id,
            owner_key=self.key,
            scope_kind=self._owner.scope,
            expr=expr,
            tz=zone,
            definition=call.definition.name,
            requester_origin=request.draft.requester_origin,
            notify=NotifyPolicy(NotifyPolicy.SILENT if notify is None else notify),
            label=request.draft.label,
            timeout=timeout,
            lane=None if lane is None else request.draft.lane,
            priority=validation.integer(priority, "priority"),
            missed=Missed(missed),
            overlap=overlap,
            next_at=first,
        )
        return await self._registry.commit(lambda tx: cron.upsert(tx, job, request.arguments))

    async def unschedule(self, job_id: str) -> bool:
        """Remove a job, and say whether there was one. A run that is under way goes on."""
        job_id = validation.name(job_id, "job_id")
        return await self._registry.commit(lambda tx: cron.remove(tx, self._owner, job_id))

    async def jobs(self) -> list[CronJob]:
        """The session's cron jobs, the soonest due first."""
        return await self._registry.read(lambda db: cron.listing(db, self._owner))

    async def create_flow(
        self,
        goal: str,
        *,
        controller_id: str = "creche/session",
        notify: NotifyPolicy | str | None = None,
        current_step: str | None = None,
        state: object = None,
    ) -> FlowHandle[Deps_co]:
        """Begin a flow whose status you manage. ``notify`` is the default for its tasks."""
        if self._owner.scope is not Scope.SESSION:
            raise InvalidInput("a flow belongs to a session; use host.session, not host.system")
        if not (goal := validation.prose(goal, "goal").strip()):
            raise InvalidInput("goal must not be blank")
        convert, subject = self._registry.environment.convert, "the flow's state"
        flow = FlowRecord(
            flow_id=self._parts.spawner.new_id(),
            owner_key=self.key,
            requester_origin=await self._route(),
            controller_id=validation.name(controller_id, "controller_id"),
            notify_policy=NotifyPolicy(NotifyPolicy.DONE_ONLY if notify is None else notify),
            goal=goal,
            current_step=validation.label(current_step, "current_step"),
            state_json=None if state is None else await convert(codec.dump, state, subject),
            created_at=(now := self._clock.now()),
            updated_at=now,
        )
        return self._flow_handle(await self._registry.commit(lambda tx: flows.save(tx, flow)))

    async def board(self) -> str:
        """The session's active and recent tasks, as text for a chat's ``/tasks``."""
        now, settings = self._clock.now(), self._parts.settings
        return await self._registry.read(
            lambda db: reports.board(db, now, settings, self._registry.ledger, self._owner)
        )

    async def reset(self) -> None:
        """Cancel the session's tasks and flows and drop its notices, in one commit.

        Returns once the work has stopped. Nothing more is heard of it.
        """
        active = await self._registry.commit(lambda tx: reset_session(tx, self._owner))
        await self._parts.canceller.wait_stopped(active)

    async def purge(self) -> None:
        """Stop the session's work, and delete its tasks, flows, notices, jobs, usage and files.

        It returns once no trace of them is left in the ledger's files. That takes a rewrite of the
        ledger, during which no host can commit. If it fails or is cut off, call it again.

        Raises:
            Conflict: A `Backing` would not stop one of its tasks, or a remote lane has not deleted
                its copy of one.
        """
        commit, owner, left = self._registry.commit, self._owner, None
        while left is not False:
            if left is None:  # at first, and if a task has been spawned meanwhile
                active = await commit(lambda tx: purge.stop(tx, owner))
                if refusals := await self._parts.canceller.wait_stopped(active):
                    raise Conflict(f"a task would not stop, so the purge stopped: {refusals[0]}")
                await self._parts.remote_follower.forget(owner)
            left = await commit(lambda tx: purge.delete_some(tx, owner))
        await self._parts.sweeper.erase()

    def __repr__(self) -> str:
        return f"<Session {self.key!r} ({self._owner.scope})>"

    async def _route(self) -> Origin | None:
        if self._origin is None:
            return None
        return await self._parts.spawner.route(self._owner, self._origin)
