"""A task's data, and the small values that go with it.

There are two classes for a task. A `TaskRow` is all that the ledger stores, and is what storage
and the actors pass around. A `TaskRecord` is the public part of one, and is all that a user's code
is ever given. Neither is a subclass of the other, so the type checker finds a row that leaks.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple, TypeVar, final

import attrs

from creche.model import session_keys, validation
from creche.model.enums import (
    ACTIVE,
    DeliveryStatus,
    NotifyPolicy,
    Runtime,
    Scope,
    Status,
    TerminalOutcome,
    Waiting,
)
from creche.model.errors import InvalidInput
from creche.model.ids import SHORT


class Owner(NamedTuple):
    """Whose a task is. A system owner never equals a session with the same key."""

    scope: Scope
    key: str


def _channel(value: str) -> str:
    return validation.name(value, "a channel's name").lower()


def _address(value: str | None) -> str | None:
    return validation.optional_name(value, "an origin's address")


def _thread(value: str | int | None) -> str | int | None:
    return validation.integer(value, "thread_id") if isinstance(value, int) else _address(value)


@final
@attrs.frozen
class Origin:
    """Where a request came from, and so where its notices are sent."""

    channel: str = attrs.field(converter=_channel)
    to: str | None = attrs.field(default=None, converter=_address)
    account_id: str | None = attrs.field(default=None, converter=_address)
    thread_id: str | int | None = attrs.field(default=None, converter=_thread)

    def completed_from(self, route: Origin | None) -> Origin:
        """Fill a missing ``to``, with its thread, or account from a route on the same channel."""
        if route is None or route.channel != self.channel:
            return self
        unaddressed = self.to is None and self.thread_id is None
        return Origin(
            self.channel,
            self.to or route.to,
            self.account_id or route.account_id,
            route.thread_id if unaddressed else self.thread_id,
        )


# Not slotted: a row is copied at every change, and a dict copies twenty times as fast as slots.
# An instance's dict may leave out a field that is at its default, which is a class attribute.
@attrs.frozen(kw_only=True, slots=False, repr=False)
class TaskFields:
    """What a `TaskRecord` and a `TaskRow` have in common."""

    # OpenClaw's fields, in its order.
    task_id: str
    runtime: Runtime
    task_kind: str | None = None
    source_id: str | None = None
    requester_session_key: str
    owner_key: str
    scope_kind: Scope
    child_session_key: str | None = None
    parent_flow_id: str | None = None
    parent_task_id: str | None = None
    agent_id: str | None = None
    requester_agent_id: str | None = None
    run_id: str | None = None
    #: JSON text; ``execution_owner`` gives the value.
    execution_owner_json: str | None = None
    label: str | None = None
    task: str
    status: Status = Status.QUEUED
    delivery_status: DeliveryStatus = DeliveryStatus.PENDING
    notify_policy: NotifyPolicy
    created_at: int
    started_at: int | None = None
    ended_at: int | None = None
    last_event_at: int | None = None
    cleanup_after: int | None = None
    tool_use_count: int | None = None
    last_tool_name: str | None = None
    error: str | None = None
    progress_summary: str | None = None
    terminal_summary: str | None = None
    terminal_outcome: TerminalOutcome | None = None
    #: JSON text; ``detail`` gives the value.
    detail_json: str | None = None
    requester_origin: Origin | None = None
    last_notified_event_at: int | None = None

    # What was asked for.
    #: The name of the definition to run. A reported task has none.
    definition: str | None = None
    lane: str | None = None
    priority: int = 0
    key: str | None = None
    exclusive: str | None = None
    #: The earliest that it may begin, if it was spawned with ``at``, ``delay`` or ``debounce``.
    start_at: int | None = None
    debounce: float | None = None
    resume: bool = False
    timeout: float | None = None
    #: How long the final notice waits in the inbox before it is sent to the channel instead.
    ack_timeout: float | None = None
    #: Its lane is a ``Remote``, which runs it somewhere else.
    remote: bool = False
    #: What the host's ``Tracer`` captured from its spawner.
    trace: str | None = None
    #: The task that this one is a retry of.
    retry_of: str | None = None
    #: Its parent waits for it, and cancels it.
    attached: bool = False

    # Where it stands.
    #: Rises with every change.
    revision: int = 0
    #: Rises with every retry and every crash, but not when a stopping host gives the task back.
    attempt: int = 1
    #: When the present run began or, for a remote task, when its lane accepted it.
    run_at: int | None = None
    waiting_on: Waiting | None = None
    #: The name of the sleep or signal, or the short id of the task, that it waits for.
    waiting_for: str | None = None
    #: When the wait runs out.
    wake_at: int | None = None
    #: Since when it, or an ancestor, has been paused. A step that was running may still be.
    paused_at: int | None = None
    cancel_requested_at: int | None = None
    cancel_reason: str | None = None
    #: Why the ``Backing`` did not cancel it when last asked.
    cancel_refusal: str | None = None
    #: It was told to stop, and nothing proves that all of its work did.
    stop_unconfirmed: bool = False
    #: The status that it takes as soon as its children have ended.
    verdict: Status | None = None
    #: What its session is told in place of ``error``, which may quote a secret.
    reason: str | None = None
    #: The task that is a retry of this one.
    retried_as: str | None = None
    #: Why the last host to claim it could not read its arguments, and left it for another.
    unreadable: str | None = None

    @property
    def short_id(self) -> str:
        return self.task_id[-SHORT:]

    @property
    def active(self) -> bool:
        return self.status in ACTIVE

    @property
    def paused(self) -> bool:
        return self.paused_at is not None

    @property
    def has_result(self) -> bool:
        """It succeeded, and was not blocked."""
        blocked = self.terminal_outcome is TerminalOutcome.BLOCKED
        return self.status is Status.SUCCEEDED and not blocked

    @property
    def supervised(self) -> bool:
        return self.definition is not None and not self.remote

    @property
    def backing(self) -> str:
        """The name of the ``Backing`` that answers for it, unless it is supervised."""
        return remote_backing(self.lane or "") if self.remote else self.runtime

    @property
    def owner(self) -> Owner:
        return Owner(self.scope_kind, self.owner_key)

    @property
    def execution_owner(self) -> Any:
        """The ``host``, ``pid`` and ``startIdentity`` of the process that ran an imported task."""
        return json.loads(self.execution_owner_json or "null")

    @property
    def detail(self) -> Any:
        """What OpenClaw's runtime kept with an imported task, such as a cron run's report."""
        return json.loads(self.detail_json or "null")

    @property
    def seen_at(self) -> int:
        """The last sign of life."""
        return self.last_event_at or self.started_at or self.created_at

    @property
    def due_at(self) -> int | None:
        """For a run of one of creche's own cron jobs, the time that it was due."""
        if self.definition and self.runtime is Runtime.CRON and self.run_id is not None:
            return int(self.run_id.rpartition(":")[2])
        return None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.task_id} {self.label or self.task!r} {self.status}>"


@final
@attrs.frozen(kw_only=True, slots=False, repr=False)
class TaskRecord(TaskFields):
    """One task at one revision. Times are epoch milliseconds, and durations seconds."""

    #: It is parked in the ledger alone, and no host has it in memory.
    unloaded: bool = False


@final
@attrs.frozen(kw_only=True, slots=False, repr=False)
class TaskRow(TaskFields):
    """A task's whole row, with the bookkeeping that only creche reads. Users get `public`."""

    #: It was spawned by a name that no host has published yet. This lists the fields that will take
    #: their values from the definition.
    defaults_due: str | None = None
    #: The host that is running it.
    holder: str | None = None
    #: The host that put it in the queue, and that waits for it before closing.
    queued_by: str | None = None
    #: Milliseconds of its timeout that earlier runs of this attempt used.
    time_used: int = 0
    #: Rises whenever a host takes it, and so tells one run from the next.
    claims: int = 0
    #: The hosts that could not read its arguments, with a space after each.
    refused_by: str | None = None
    #: It has had a row among the waits.
    has_waits: bool = False
    #: It is parked, and a replay would restore all that it has in memory.
    unloadable: bool = False
    #: Its last run ended parked, and it has done nothing new since.
    was_parked: bool = False
    #: It is unloaded with cleanup still to do, so a cancel or a timeout must load it again.
    cleans_up: bool = False
    #: While it is unloaded, the ledger's uptime at which its timeout ends.
    expires_at: int | None = None
    #: When it was cut off in mid-run.
    interrupted_at: int | None = None
    failures: int = 0
    #: Crashes since its journal last grew.
    crashes: int = 0
    #: Signals ever sent to it.
    signals: int = 0
    #: Progress reports ever made.
    reports: int = 0
    open_children: int = 0
    #: Its flow is a one-task flow, derived from this record.
    heads_flow: bool = False
    #: Some host has had a ``Backing`` for it, so silence alone does not make it lost.
    backed: bool = False
    #: When its ``Backing`` began to answer `Gone`.
    gone_at: int | None = None
    #: Its final notice has yet to be received.
    unreceived: bool = False
    #: For a retry, the task that began its chain of retries.
    first_try: str | None = None
    #: It was paused by name, and not just as a descendant.
    pause_root: bool = False
    #: The budget that it was spawned with, as its account stores that.
    budget: str | None = None
    #: It or an ancestor has had a budget, so each of its steps asks for admission.
    budgeted: bool = False
    #: One of its steps has made a reservation.
    has_reserved: bool = False

    @property
    def first_id(self) -> str:
        """Names what it shares with its retries: an account, and a directory of files."""
        return self.first_try or self.task_id

    def time_used_by(self, moment: int) -> int:
        """Milliseconds of its timeout that are used by ``moment``. None is while it is paused."""
        until = min(moment, self.paused_at or moment)
        return self.time_used + max(0, until - (self.run_at or until))

    @property
    def unloaded(self) -> bool:
        """It is parked in the ledger alone, and no host has it in memory."""
        parked = self.status is Status.RUNNING and self.waiting_on not in (None, Waiting.LANE)
        return parked and self.holder is None and self.verdict is None and not self.remote

    def public(self) -> TaskRecord:
        fields = self.__dict__.copy()
        for name in _BOOKKEEPING.intersection(fields):
            del fields[name]
        if self.waiting_on is not None and self.unloaded:
            fields["unloaded"] = True
        return from_fields(TaskRecord, fields)


def remote_backing(lane: str) -> str:
    return f"lane:{lane}"


DEFAULTS = {
    field.name: field.default
    for field in attrs.fields(TaskRow)
    if field.default is not attrs.NOTHING
}
_BOOKKEEPING = frozenset(attrs.fields_dict(TaskRow).keys() - attrs.fields_dict(TaskFields).keys())
for _name, _default in DEFAULTS.items():
    setattr(TaskRow if _name in _BOOKKEEPING else TaskFields, _name, _default)
TaskRecord.unloaded = False

AnyTask = TypeVar("AnyTask", bound=TaskFields)


def from_fields(kind: type[AnyTask], fields: dict[str, Any]) -> AnyTask:
    """A task with these fields, and the rest at their defaults. It takes over the dict."""
    task = object.__new__(kind)
    object.__setattr__(task, "__dict__", fields)
    return task


@final
@attrs.frozen
class Outcome:
    """How a run ended."""

    status: Status = attrs.field(converter=Status)
    #: The final text, whole.
    summary: str | None = attrs.field(default=None, kw_only=True)
    error: str | None = attrs.field(default=None, kw_only=True)
    terminal_outcome: TerminalOutcome | None = attrs.field(
        default=None, converter=attrs.converters.optional(TerminalOutcome), kw_only=True
    )
    ended_at: int | None = attrs.field(default=None, kw_only=True)
    #: What the notice says in place of ``error``, where that may hold more than it should tell.
    reason: str | None = attrs.field(default=None, kw_only=True)
    #: For the task's history alone: a traceback, or a result that came too late.
    detail: str | None = attrs.field(default=None, kw_only=True)
    #: The return value, as JSON.
    result: str | None = attrs.field(default=None, kw_only=True)
    unconfirmed: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.status in ACTIVE:
            raise InvalidInput(f"{self.status} is not a status that a task can end with")


@final
@attrs.frozen
class TaskEvent:
    """One committed change to one task."""

    #: Pass this as ``after`` to get the changes that follow.
    cursor: int
    task_id: str
    at: int
    kind: str
    #: The status after the change.
    status: Status
    attempt: int
    detail: str | None


@final
@attrs.frozen(kw_only=True)
class CancelResult:
    """What came of a cancel. ``reason`` says why nothing was cancelled."""

    found: bool
    cancelled: bool
    reason: str | None = None
    task: TaskRecord | None = None

    def __bool__(self) -> bool:
        return self.cancelled


_CONVERSATIONAL = frozenset({Runtime.SUBAGENT, Runtime.ACP})


def draft(
    *,
    task_id: str,
    owner: Owner,
    runtime: Runtime,
    notify: NotifyPolicy | None,
    now: int,
    **fields: Any,
) -> TaskRow:
    """A new, queued task: the fields given, and the rest as their owner and runtime imply."""
    scope, key = owner
    given, session = fields.get, scope is Scope.SESSION
    delivery = given("delivery_status")
    if delivery is None:
        heard = session or (bool(key) and notify not in (None, NotifyPolicy.SILENT))
        delivery = DeliveryStatus.PENDING if heard else DeliveryStatus.NOT_APPLICABLE
    announced = (
        session and runtime in _CONVERSATIONAL and delivery is not DeliveryStatus.NOT_APPLICABLE
    )
    if announced and given("parent_flow_id") is None:
        fields["parent_flow_id"], fields["heads_flow"] = task_id, True
    requester = (given("requester_session_key") or key) if session else ""
    asker = session_keys.agent_of(key) or session_keys.agent_of(requester)
    child = given("child_session_key")
    return from_fields(
        TaskRow,
        {
            **fields,
            "task_id": task_id,
            "runtime": runtime,
            "requester_session_key": requester,
            "owner_key": key,
            "scope_kind": scope,
            "agent_id": given("agent_id") or (child and session_keys.agent_of(child)) or asker,
            "requester_agent_id": given("requester_agent_id") or asker,
            "status": Status.QUEUED,
            "delivery_status": delivery,
            "notify_policy": notify
            or (NotifyPolicy.DONE_ONLY if announced else NotifyPolicy.SILENT),
            "created_at": now,
            "last_event_at": now,
        },
    )
