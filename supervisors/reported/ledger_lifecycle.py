"""The default `Lifecycle`, which writes to the ledger."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from creche.actors.asyncio_bridge.either_loop import methods_on_either_loop
from creche.actors.asyncio_bridge.host_bridges import HostBridges
from creche.actors.registry import Registry
from creche.actors.timers.wall_clock import Clock
from creche.model import agent_events, text, validation
from creche.model.enums import (
    DeliveryStatus,
    NotifyPolicy,
    Runtime,
    Scope,
    Status,
    TerminalOutcome,
)
from creche.model.errors import InvalidInput
from creche.model.plugins import Tracer
from creche.model.reported import checked_error
from creche.model.task import CancelResult, Outcome, Owner, TaskRecord, TaskRow, draft, from_fields
from creche.model.transitions import Note, Progress
from creche.storage import reported
from creche.storage.db.transaction import Transaction
from creche.storage.reported import Selector
from creche.storage.tasks import finish
from creche.supervisors.cancel import Canceller
from creche.supervisors.reported.lifecycle import (
    Ending,
    Lifecycle,
    NewRun,
    Report,
    RunningRun,
    Started,
    Which,
)
from creche.supervisors.spawn import Spawner

if TYPE_CHECKING:
    from creche.actors.asyncio_bridge.bridge import Bridge


def _word(words: Callable[[Any], object]) -> Callable[[Any, str], object]:
    return lambda value, _: words(value)


_NAMES = (
    "run_id",
    "owner_key",
    "requester_session_key",
    "session_key",
    "child_session_key",
    "parent_flow_id",
    "parent_task_id",
    "task_kind",
    "source_id",
    "agent_id",
    "exclusive",
)
#: How the value of each keyword is checked.
_CHECKS: dict[str, Callable[[Any, str], object]] = {
    **dict.fromkeys(_NAMES, validation.optional_name),
    **dict.fromkeys(("started_at", "ended_at", "last_event_at"), validation.moment),
    **dict.fromkeys(("progress_summary", "event_summary", "terminal_summary"), validation.prose),
    "requester_agent_id": lambda value, name: (
        (validation.optional_name(value, name) or "").lower() or None
    ),
    "label": validation.label,
    "ack_timeout": validation.time_limit,
    "prefer_metadata": _word(bool),
    "requester_origin": lambda value, _: value,
    "runtime": _word(Runtime),
    "scope_kind": _word(Scope),
    "notify_policy": _word(NotifyPolicy),
    "delivery_status": _word(DeliveryStatus),
    "terminal_outcome": _word(TerminalOutcome),
}


def _checked(fields: Mapping[str, object], shape: Any) -> dict[str, Any]:
    if not fields:
        return {}
    if unknown := fields.keys() - shape.__optional_keys__:
        known = ", ".join(sorted(shape.__optional_keys__))
        raise TypeError(f"unexpected keyword {min(unknown)!r}; this call takes {known}")
    return {name: _CHECKS[name](value, name) for name, value in fields.items() if value is not None}


def _new_run(fields: Mapping[str, object], shape: Any) -> dict[str, Any]:
    """The checked fields of a new task, with its ``owner`` worked out."""
    given = _checked(fields, shape)
    key = given.pop("owner_key", None) or given.get("requester_session_key") or ""
    # A blank key is most likely a mistake. It must not quietly make a system task, whose notices no
    # session gets.
    named = any(fields.get(name) is not None for name in ("owner_key", "requester_session_key"))
    scope = given.pop("scope_kind", Scope.SESSION if named else Scope.SYSTEM)
    if scope is Scope.SESSION and not key:
        raise InvalidInput('owner_key must not be blank, unless scope_kind is "system"')
    return given | {"owner": Owner(scope, key)}


def _optional_prose(value: object, subject: str) -> str | None:
    return None if value is None else validation.prose(value, subject)


@methods_on_either_loop
class LedgerLifecycle(Lifecycle):
    """Made before the ledger is opened, so that a bad ``lifecycle=`` is refused first."""

    def __init__(self, clock: Clock, tracer: Tracer) -> None:
        self._clock = clock
        self._tracer = tracer

    def connect(
        self, registry: Registry, spawner: Spawner, canceller: Canceller, bridges: HostBridges
    ) -> None:
        """Call this once the ledger is open, before any other method."""
        self._registry = registry
        self._spawner = spawner
        self._canceller = canceller
        self._bridges = bridges

    @property
    def _bridge(self) -> Bridge | None:
        return self._bridges.current

    async def create_queued(
        self, *, runtime: Runtime | str, task: str, **fields: Unpack[NewRun]
    ) -> TaskRecord:
        return await self._create(runtime, task, _new_run(fields, NewRun))

    async def create_running(
        self, *, runtime: Runtime | str, task: str, **fields: Unpack[RunningRun]
    ) -> TaskRecord:
        given = _new_run(fields, RunningRun)
        started_at = given.pop("started_at", self._clock.now())
        return await self._create(
            runtime,
            task,
            given,
            status=Status.RUNNING,
            started_at=started_at,
            last_event_at=given.pop("last_event_at", started_at),
            progress_summary=text.summary(text.detail(given.pop("progress_summary", ""))),
        )

    async def start(self, run_id: str, **fields: Unpack[Started]) -> list[TaskRecord]:
        given = _checked(fields, Started)
        news = Progress(given.get("progress_summary"), given.get("event_summary"))
        started_at, at = given.get("started_at"), given.get("last_event_at")
        return await self._each(
            run_id, given, lambda tx, task: reported.start(tx, task, started_at, news, at)
        )

    async def progress(
        self,
        run_id: str,
        summary: str | None = None,
        *,
        event_summary: str | None = None,
        **fields: Unpack[Report],
    ) -> list[TaskRecord]:
        given = _checked(fields, Report)
        news = Progress(
            _optional_prose(summary, "summary"), _optional_prose(event_summary, "event_summary")
        )
        at = given.get("last_event_at")
        return await self._each(run_id, given, lambda tx, t: reported.progress(tx, t, news, at))

    async def finalize(
        self,
        run_id: str,
        status: Status | str,
        *,
        error: str | None = None,
        **fields: Unpack[Ending],
    ) -> list[TaskRecord]:
        given = _checked(fields, Ending)
        outcome = Outcome(
            Status(status),
            summary=given.get("terminal_summary"),
            error=None if error is None else checked_error(error, "error"),
            terminal_outcome=given.get("terminal_outcome"),
            ended_at=given.get("ended_at"),
        )
        at = given.get("last_event_at")

        def finalize(tx: Transaction, task: TaskRow) -> TaskRow | None:
            if task.active and "progress_summary" in given:
                task = tx.apply(task, Progress(given["progress_summary"]), at=at)
            return reported.finalize(tx, task, outcome, at)

        return await self._each(run_id, given, finalize)

    async def set_delivery_status(
        self,
        run_id: str,
        status: DeliveryStatus | str,
        *,
        error: str | None = None,
        **which: Unpack[Which],
    ) -> list[TaskRecord]:
        chosen = DeliveryStatus(status)
        cause = None if error is None else text.detail(checked_error(error, "error"))
        return await self._each(
            run_id,
            _checked(which, Which),
            lambda tx, task: reported.set_delivery_status(tx, task, chosen, cause),
        )

    async def cancel(self, task_id: str, *, reason: str | None = None) -> CancelResult:
        return await self._canceller.cancel_task(validation.name(task_id, "task_id"), reason)

    async def agent_event(
        self, run_id: str, event: Mapping[str, Any], **which: Unpack[Which]
    ) -> list[TaskRecord]:
        data = (event.get("data") or {}) if isinstance(event, Mapping) else None
        if not isinstance(data, Mapping) or not isinstance(event.get("stream"), str):
            raise InvalidInput('an agent event looks like {"stream": "lifecycle", "data": {...}}')
        stream = event["stream"]
        error = text.masked(said) if isinstance(said := data.get("error"), str) else None
        lifecycle = data if stream == "lifecycle" else {}
        started_at = validation.moment(lifecycle.get("startedAt"), "startedAt")
        ended_at = validation.moment(lifecycle.get("endedAt"), "endedAt")
        tool = agent_events.tool_begun(data) if stream == "tool" else None
        outcome = None
        if status := agent_events.ending(lifecycle):
            cause = error or agent_events.cause(lifecycle, status)
            outcome = Outcome(status, error=cause, ended_at=ended_at)

        def apply(tx: Transaction, task: TaskRow) -> TaskRow | None:
            if not task.active:
                if outcome is not None and outcome.status is not task.status:
                    finish.note_late(tx, task, outcome)
                return None
            if lifecycle.get("phase") == "start":
                return reported.start(tx, task, started_at, Progress(), None)
            if started_at is not None:
                task = tx.apply(task, Note("agent_event", {"started_at": started_at}))
            if outcome is not None:
                return reported.finalize(tx, task, outcome)
            if stream == "error" and error is not None:
                tx.apply(task, Note("error", {"error": text.detail(error)}, error))
            if tool is not None:
                tx.adjust(task, tool_use_count=(task.tool_use_count or 0) + 1, last_tool_name=tool)
            return reported.touch(tx, task)

        given = _checked({"session_key": event.get("sessionKey"), **which}, Which)
        return await self._each(run_id, given, apply)

    async def _create(
        self, runtime: Runtime | str, task: str, given: dict[str, Any], **state: Any
    ) -> TaskRecord:
        prefer_metadata = given.pop("prefer_metadata", False)
        origin = given.pop("requester_origin", None)
        record = draft(
            task_id=self._spawner.new_id(),
            runtime=Runtime(runtime),
            task=validation.prose(task, "task"),
            notify=given.pop("notify_policy", None),
            requester_origin=await self._spawner.route(given["owner"], origin),
            now=self._clock.now(),
            trace=self._tracer.capture(),
            **given,
        )
        return await self._registry.commit(
            lambda tx: reported.create(
                tx,
                from_fields(TaskRow, vars(record) | state),
                prefer_metadata=prefer_metadata,
                wants_delivery=given.get("delivery_status") is DeliveryStatus.PENDING,
            ).public()
        )

    def _each(
        self,
        run_id: str,
        given: Mapping[str, Any],
        change: Callable[[Transaction, TaskRow], TaskRow | None],
    ) -> Awaitable[list[TaskRecord]]:
        run = Selector(
            validation.name(run_id, "run_id"), given.get("runtime"), given.get("session_key")
        )

        def apply(tx: Transaction) -> list[TaskRecord]:
            return [
                new.public()
                for task in reported.select(tx, run)
                if (new := change(tx, tx.latest(task)))
            ]

        return self._registry.commit(apply)
