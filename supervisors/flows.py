"""A handle on a flow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar, Unpack, final

from creche.actors.asyncio_bridge.either_loop import methods_on_either_loop
from creche.actors.asyncio_bridge.host_bridges import HostBridges
from creche.actors.registry import Registry
from creche.model import text, validation
from creche.model.enums import FlowStatus, NotifyPolicy, Scope
from creche.model.errors import InvalidInput
from creche.model.flows import FlowCancelResult, FlowRecord
from creche.model.task import Owner, TaskRecord
from creche.model.values import codec
from creche.storage import flows
from creche.storage.tasks.retry import in_flow
from creche.supervisors.cancel import Canceller
from creche.supervisors.definitions import Call
from creche.supervisors.handles import TaskHandle
from creche.supervisors.spawn import Spawner, SpawnOptions

if TYPE_CHECKING:
    from creche.actors.asyncio_bridge.bridge import Bridge

T = TypeVar("T")
Deps_co = TypeVar("Deps_co", covariant=True)


class FlowUpdate(TypedDict, total=False):
    """A field that is left out stays as it is, and ``None`` clears it."""

    #: Raise `Conflict` unless the flow is still at this revision.
    expected_revision: int | None
    current_step: str | None
    #: Any JSON.
    state: object


class FlowObstacle(FlowUpdate, total=False):
    blocked_task_id: str | None
    blocked_summary: str | None


@final
@methods_on_either_loop
class FlowHandle(Generic[Deps_co]):
    """A flow. Once it is closed or being cancelled, any other change raises `Conflict`.

    A one-task flow follows its task, so it can only be read, cancelled and retried.
    """

    def __init__(
        self,
        flow: FlowRecord,
        registry: Registry,
        spawner: Spawner,
        canceller: Canceller,
        bridges: HostBridges,
    ) -> None:
        self._registry = registry
        self._spawner = spawner
        self._canceller = canceller
        self._bridges = bridges
        self._id = flow.flow_id
        self._owner = Owner(Scope.SESSION, flow.owner_key)
        self._origin = flow.requester_origin
        self._notify = flow.notify_policy

    @property
    def _bridge(self) -> Bridge | None:
        return self._bridges.current

    @property
    def id(self) -> str:
        return self._id

    async def get(self) -> FlowRecord:
        return await self._registry.read(lambda db: flows.owned(db, self.id, self._owner))

    async def tasks(
        self, *, limit: int | None = None, oldest_first: bool = False
    ) -> list[TaskRecord]:
        """The flow's tasks, children too, by default newest first."""
        most = None if limit is None else validation.integer(limit, "limit", least=1)
        return await self._registry.read(
            lambda db: [
                task.public()
                for task in flows.tasks_of(db, self.id, oldest_first=oldest_first, limit=most)
            ]
        )

    async def spawn(self, call: Call[Deps_co, T], **options: Unpack[SpawnOptions]) -> TaskHandle[T]:
        """Like `Session.spawn`, with the flow's owner and origin."""
        request = await self._spawner.prepare(
            call,
            options,
            self._owner,
            self._spawner.checked_origin(self._origin),
            parent_flow_id=self.id,
            # ``done_only`` is every flow's default, so it is not passed on: it would override the
            # default of a runtime whose tasks are silent.
            notify=None if self._notify is NotifyPolicy.DONE_ONLY else self._notify,
        )
        return await self._spawner.submit(request)

    async def retry(self, token: str | None = None) -> TaskHandle[Any]:
        """Run a failed, timed-out, lost or blocked task again from the start, as a new task.

        With no ``token``, it is the newest such task. A blocked flow becomes ``running``.
        """
        which = validation.optional_name(token, "token")
        self._spawner.require_accepting()
        new_id = self._spawner.new_id()
        record = await self._registry.commit(
            lambda tx: in_flow(tx, self.id, self._owner, which, new_id)
        )
        return await self._spawner.handles.of(record)

    async def cancel(self, *, reason: str | None = None) -> FlowCancelResult:
        """Cancel every task of the flow, and return once they have ended.

        The request is kept: it refuses later spawns, and is carried out after a restart.
        """
        return await self._canceller.cancel_flow(self.id, self._owner, reason)

    async def set_waiting(self, wait: object = ..., **update: Unpack[FlowObstacle]) -> FlowRecord:
        """Become ``waiting`` for ``wait`` (any JSON), or ``blocked`` if an obstacle is named."""
        blocked = update.get("blocked_task_id") or update.get("blocked_summary")
        given = update if wait is ... else {**update, "wait": wait}
        return await self._update(FlowStatus.BLOCKED if blocked else FlowStatus.WAITING, given)

    async def resume(
        self, status: FlowStatus | str = FlowStatus.QUEUED, **update: Unpack[FlowUpdate]
    ) -> FlowRecord:
        """Become ``queued`` or ``running``, and forget any wait or obstacle."""
        if FlowStatus(status) not in (FlowStatus.QUEUED, FlowStatus.RUNNING):
            raise InvalidInput(f"a flow resumes as queued or running, not as {status}")
        return await self._update(FlowStatus(status), update)

    async def finish(self, **update: Unpack[FlowUpdate]) -> FlowRecord:
        return await self._update(FlowStatus.SUCCEEDED, update)

    async def fail(self, reason: str | None = None, **update: Unpack[FlowObstacle]) -> FlowRecord:
        """Close as ``failed``. ``reason`` is short for ``blocked_summary``."""
        given = update if reason is None else {"blocked_summary": reason, **update}
        return await self._update(FlowStatus.FAILED, given)

    def __repr__(self) -> str:
        return f"<FlowHandle {self.id}>"

    async def _update(self, status: FlowStatus, given: Mapping[str, Any]) -> FlowRecord:
        changes: dict[str, Any] = {"status": status, "expected_revision": None}
        for name, value in given.items():
            if name in ("state", "wait"):
                convert = self._registry.environment.convert
                changes[f"{name}_json"] = await convert(codec.dump, value, f"the flow's {name}")
            elif name in _PLAIN:
                changes[name] = None if value is None else _PLAIN[name](value, name)
            else:
                raise TypeError(f"a flow has no field {name!r}; use state, {', '.join(_PLAIN)}")
        return await self._registry.commit(
            lambda tx: flows.update(tx, self.id, self._owner, **changes)
        )


_PLAIN: dict[str, Any] = {
    "expected_revision": validation.integer,
    "current_step": validation.label,
    "blocked_task_id": validation.optional_name,
    "blocked_summary": lambda value, name: text.summary(validation.prose(value, name)),
}
