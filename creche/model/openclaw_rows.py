"""What OpenClaw's rows mean as records. A row that makes no sense raises `InvalidInput`."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from creche.model import validation
from creche.model.enums import (
    ACTIVE,
    DeliveryStatus,
    FlowStatus,
    NotifyPolicy,
    Runtime,
    Scope,
    Status,
    SyncMode,
    TerminalOutcome,
)
from creche.model.errors import InvalidInput
from creche.model.flows import FlowRecord
from creche.model.task import DEFAULTS, Origin, TaskRow, from_fields
from creche.model.text import masked
from creche.model.transitions import order_times

#: A row's values by column name. An older file lacks some columns.
Row = Mapping[str, Any]

#: The controller of a one-task flow whose task is gone, and that is kept as a managed one.
TASKLESS = "openclaw/task-mirrored"

_LOST_RETENTION = 86_400_000
_TASK_TEXTS = (
    "task_kind",
    "source_id",
    "parent_flow_id",
    "parent_task_id",
    "agent_id",
    "requester_agent_id",
    "label",
    "last_tool_name",
    "error",
    "progress_summary",
)
_TASK_KEYS = ("run_id", "child_session_key")
_TASK_TIMES = ("started_at", "ended_at", "last_event_at", "cleanup_after")
_PROCESS = {
    "host": "execution_owner_host",
    "pid": "execution_owner_pid",
    "startIdentity": "execution_owner_start_identity",
}


class Columns(NamedTuple):
    """What is read of one table. Every release has had the columns that are ``needed``."""

    needed: Sequence[str]
    optional: Sequence[str]


TABLES = {
    "task_runs": Columns(
        ("task_id", "runtime", "task", "status", "delivery_status", "notify_policy", "created_at"),
        (
            *("scope_kind", "owner_key", "requester_session_key", "terminal_outcome"),
            *("terminal_summary", "tool_use_count", "detail_json"),
            *(*_TASK_TEXTS, *_TASK_KEYS, *_TASK_TIMES, *_PROCESS.values()),
        ),
    ),
    "task_delivery_state": Columns(
        ("task_id",), ("requester_origin_json", "last_notified_event_at")
    ),
    "flow_runs": Columns(
        ("flow_id", "status", "notify_policy", "goal", "created_at", "updated_at"),
        (
            *("shape", "sync_mode", "owner_key", "owner_session_key", "controller_id", "revision"),
            *("current_step", "blocked_task_id", "blocked_summary", "state_json", "wait_json"),
            *("cancel_requested_at", "ended_at", "requester_origin_json"),
        ),
    ),
}


def task_of(row: Row, *, legacy: bool) -> TaskRow:
    """The task, but for its origin and its detail."""
    outcome, tools = _text(row, "terminal_outcome"), row.get("tool_use_count")
    process = {key: row[name] for key, name in _PROCESS.items() if row.get(name) is not None}
    fields = DEFAULTS | {
        **{name: _text(row, name) for name in _TASK_TEXTS},
        **{name: moment(row, name) for name in _TASK_TIMES},
        **{name: validation.optional_name(row.get(name), name) for name in _TASK_KEYS},
        "task_id": _id(row, "task_id"),
        "runtime": Runtime(_required(row, "runtime")),
        "task": _prose(row, "task"),
        "status": Status(_required(row, "status")),
        "delivery_status": DeliveryStatus(_required(row, "delivery_status")),
        "notify_policy": NotifyPolicy(_required(row, "notify_policy")),
        "created_at": _required_moment(row, "created_at"),
        "terminal_outcome": outcome and TerminalOutcome(outcome),
        # An empty summary is a result: the run chose to say nothing.
        "terminal_summary": _text(row, "terminal_summary") or row.get("terminal_summary"),
        "tool_use_count": tools and validation.integer(tools, "tool_use_count", least=0),
        "execution_owner_json": json.dumps(process) if len(process) == len(_PROCESS) else None,
    }
    scope = Scope(_text(row, "scope_kind") or Scope.SESSION)
    requester = validation.optional_name(row.get("requester_session_key"), "requester_session_key")
    owner = validation.optional_name(row.get("owner_key"), "owner_key") or requester
    if owner is None and (scope is Scope.SESSION or row.get("owner_key") is None):
        scope = Scope.SYSTEM
        owner = f"system:{fields['runtime']}:{fields['source_id'] or fields['task_id']}"
    elif legacy and owner and owner.startswith("system:"):
        scope = Scope.SYSTEM
    fields.update(
        error=(error := _text(row, "error")) and masked(error),
        scope_kind=scope,
        owner_key=owner or "",
        requester_session_key="" if scope is Scope.SYSTEM else requester or owner,
    )
    if fields["status"] not in ACTIVE and fields["ended_at"] is None:
        fields["ended_at"] = fields["last_event_at"] or fields["created_at"]
    order_times(from_fields(TaskRow, fields.copy()), fields)
    task = from_fields(TaskRow, fields)
    if task.status is Status.LOST and task.cleanup_after is not None:
        # OpenClaw caps the cleanup time of a lost task whenever it reads one. creche caps it once,
        # here.
        latest = (task.ended_at or task.seen_at) + _LOST_RETENTION
        return attrs.evolve(task, cleanup_after=min(task.cleanup_after, latest))
    return task


def flow_of(row: Row) -> FlowRecord:
    """The flow, but for its origin."""
    shape = SyncMode.TASK_MIRRORED if row.get("shape") == "single_task" else SyncMode.MANAGED
    mode = SyncMode(_text(row, "sync_mode") or shape)
    restored = "core/legacy-restored" if mode is SyncMode.MANAGED else None
    owner = _text(row, "owner_key") or _text(row, "owner_session_key")
    return FlowRecord(
        flow_id=_id(row, "flow_id"),
        sync_mode=mode,
        owner_key=validation.name(owner or "", "owner_key"),
        controller_id=_text(row, "controller_id") or restored,
        revision=validation.integer(row.get("revision") or 0, "revision", least=0),
        status=FlowStatus(_required(row, "status")),
        notify_policy=NotifyPolicy(_required(row, "notify_policy")),
        goal=_prose(row, "goal"),
        current_step=_text(row, "current_step"),
        blocked_task_id=_text(row, "blocked_task_id"),
        blocked_summary=_text(row, "blocked_summary"),
        state_json=_json(row, "state_json"),
        wait_json=_json(row, "wait_json"),
        cancel_requested_at=moment(row, "cancel_requested_at"),
        created_at=_required_moment(row, "created_at"),
        updated_at=_required_moment(row, "updated_at"),
        ended_at=moment(row, "ended_at"),
    )


def detail_of(row: Row) -> str | None:
    """A task's detail. A cron run's repeats its errors, so they are masked there too."""

    def mask(value: Any, within_error: bool) -> Any:
        if isinstance(value, dict):
            return {
                key: mask(item, within_error or "error" in key.lower() or key == "diagnostics")
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [mask(item, within_error) for item in value]
        return masked(value) if within_error and isinstance(value, str) else value

    text = _json(row, "detail_json")
    try:
        return text and json.dumps(mask(json.loads(text), False), separators=(",", ":"))
    except RecursionError:
        raise InvalidInput("detail_json is nested too deeply") from None


def origin_of(row: Row) -> Origin | None:
    given = json.loads(_json(row, "requester_origin_json") or "null")
    if not given:
        return None
    if not isinstance(given, dict) or not given.get("channel"):
        raise InvalidInput("requester_origin_json names no channel")
    return Origin(given["channel"], given.get("to"), given.get("accountId"), given.get("threadId"))


def link(flow: FlowRecord, tasks: Sequence[TaskRow]) -> tuple[FlowRecord | None, list[TaskRow]]:
    """A flow and its tasks as creche holds them. A one-task flow folds into its task."""
    linked = [
        attrs.evolve(task, requester_origin=flow.requester_origin or task.requester_origin)
        if task.owner == (Scope.SESSION, flow.owner_key)
        else task
        for task in sorted(tasks, key=lambda task: (task.created_at, task.task_id))
    ]
    if flow.sync_mode is SyncMode.MANAGED:
        return flow, linked
    for place, task in enumerate(linked):
        if task.owner == (Scope.SESSION, flow.owner_key):
            linked[place] = attrs.evolve(
                task,
                heads_flow=True,
                revision=flow.revision,
                cancel_requested_at=flow.cancel_requested_at,
                cancel_reason=None if flow.cancel_requested_at is None else "Flow cancelled.",
            )
            return None, linked
    return attrs.evolve(flow, sync_mode=SyncMode.MANAGED, controller_id=TASKLESS), linked


def moment(row: Row, name: str) -> int | None:
    value = row.get(name)
    if isinstance(value, float) and math.isfinite(value):
        value = int(value)  # JavaScript has one kind of number
    return validation.moment(value, name)


def _required(row: Row, name: str) -> Any:
    if row.get(name) is None:
        raise InvalidInput(f"it has no {name}")
    return row[name]


def _required_moment(row: Row, name: str) -> int:
    _required(row, name)
    return moment(row, name) or 0


def _id(row: Row, name: str) -> str:
    return validation.name(_required(row, name), name)


def _prose(row: Row, name: str) -> str:
    return validation.prose(_required(row, name), name)


def _text(row: Row, name: str) -> str | None:
    return None if row.get(name) in (None, "") else _prose(row, name)


def _json(row: Row, name: str) -> str | None:
    text = _text(row, name)
    try:
        json.dumps(json.loads(text or "null"), allow_nan=False)
    except (ValueError, RecursionError):
        raise InvalidInput(f"{name} is not JSON") from None
    return text
