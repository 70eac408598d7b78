"""Records as JSON, with OpenClaw's keys in OpenClaw's order."""

from __future__ import annotations

import enum
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from creche.model.admission import Rate, RateReport
from creche.model.chunks import Chunk
from creche.model.cron import CronJob
from creche.model.enums import StepStatus
from creche.model.errors import InvalidInput
from creche.model.flows import FlowRecord
from creche.model.journal import StepRecord
from creche.model.notices import Notice, Undelivered
from creche.model.reports.audit import OWN_CODES, AuditSummary, Finding
from creche.model.reports.capacity import HostReport, LaneReport
from creche.model.reports.status import StatusReport, Summary
from creche.model.reports.throughput import Throughput
from creche.model.reports.waits import WaitReport
from creche.model.task import DEFAULTS, Origin, TaskEvent, TaskRecord
from creche.model.waits import Question, Wait

Shaped = (
    TaskRecord
    | FlowRecord
    | Finding
    | Summary
    | AuditSummary
    | StatusReport
    | TaskEvent
    | Notice
    | Undelivered
    | CronJob
    | Origin
    | Question
    | Wait
    | WaitReport
    | StepRecord
    | Chunk
    | Rate
    | RateReport
    | HostReport
    | LaneReport
    | Throughput
)


def as_json(value: Shaped) -> dict[str, Any]:
    """``value`` as plain JSON data, as the CLI prints it. What is absent has no key."""
    shape = _SHAPES.get(type(value))
    if shape is None:
        known = ", ".join(kind.__name__ for kind in _SHAPES)
        raise InvalidInput(f"as_json takes one of {known}; got {type(value).__name__}")
    return shape(value)


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)


def _names(kind: type) -> list[str]:
    return [field.name for field in attrs.fields(kind)]


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return str(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # JSON has no infinity
    if isinstance(value, str | int):
        return value
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, Mapping):
        return {str(word): count for word, count in value.items()}
    return as_json(value)


def _fields(*names: str) -> Callable[[Any], dict[str, Any]]:
    keys = [(name, _camel(name)) for name in names]
    return lambda record: {
        key: _plain(value) for name, key in keys if (value := getattr(record, name)) is not None
    }


_OPENCLAW = _names(TaskRecord)[: _names(TaskRecord).index("requester_origin")]
_EXTRAS = (
    "requester_origin",
    "definition",
    "lane",
    "priority",
    "key",
    "exclusive",
    "start_at",
    "debounce",
    "resume",
    "timeout",
    "remote",
    "attempt",
    "waiting_on",
    "waiting_for",
    "wake_at",
    "paused_at",
    "cancel_requested_at",
    "cancel_reason",
    "cancel_refusal",
    "stop_unconfirmed",
    "retry_of",
    "retried_as",
    "unreadable",
)
# Each field, its key, and the value at which it is left out.
_TASK = [
    *((name, _camel(name.removesuffix("_json")), None) for name in _OPENCLAW),
    *((name, _camel(name), DEFAULTS[name]) for name in _EXTRAS),
]


def _task(task: TaskRecord) -> dict[str, Any]:
    shape = {
        key: value if type(value) in (str, int) else _plain(value)
        for name, key, absent in _TASK
        if (value := getattr(task, name)) != absent
    }
    for key in ("executionOwner", "detail"):
        if key in shape:
            shape[key] = json.loads(shape[key])
    return shape


_flow_fields = _fields(*_names(FlowRecord))
_summary_fields = _fields(*_names(Summary))
_status_fields = _fields(
    "headline", "issues", *(name for name in _names(StatusReport) if not name.endswith("usage"))
)
_audit_fields = _fields(*_names(AuditSummary))
_chunk_fields = _fields("cursor", "step", "restart")
_step_fields = _fields(*(name for name in _names(StepRecord) if name != "value"))


def _step(step: StepRecord) -> dict[str, Any]:
    # A step may well have returned None, and that is not the same as having no value.
    value = {"value": step.value} if step.status is StepStatus.SUCCEEDED else {}
    return _step_fields(step) | value


def _summary(summary: Summary) -> dict[str, Any]:
    # OpenClaw has no such count, so its key is there only when it matters.
    return {key: n for key, n in _summary_fields(summary).items() if n or key != "blocked"}


def _status(report: StatusReport) -> dict[str, Any]:
    shape = _status_fields(report)
    if report.usage:
        shape["usage"] = dict(report.usage)
    for task in filter(None, (*shape["active"], *shape["recent"], shape.get("focus"))):
        if usage := report.task_usage.get(task["taskId"]):
            task["usage"] = dict(usage)
    return shape


def _flow(flow: FlowRecord) -> dict[str, Any]:
    shape = _flow_fields(flow)
    return shape | {k: json.loads(shape[k]) for k in ("stateJson", "waitJson") if k in shape}


def _audit(summary: AuditSummary) -> dict[str, Any]:
    counts = {str(code): n for code, n in summary.by_code.items() if n or code not in OWN_CODES}
    return _audit_fields(summary) | {"byCode": counts}


_SHAPES: Mapping[type, Callable[[Any], dict[str, Any]]] = {
    TaskRecord: _task,
    FlowRecord: _flow,
    Finding: _fields(
        "kind", "severity", "code", "detail", "age_ms", "status", "token", "task", "flow"
    ),
    Summary: _summary,
    AuditSummary: _audit,
    StepRecord: _step,
    Chunk: lambda chunk: _chunk_fields(chunk) | {"value": chunk.value},
    Question: _fields("short_id", *_names(Question)),
    Undelivered: _fields("why", *_names(Undelivered)),
    StatusReport: _status,
    **{
        kind: _fields(*_names(kind))
        for kind in (
            TaskEvent,
            Notice,
            CronJob,
            Origin,
            Wait,
            WaitReport,
            HostReport,
            LaneReport,
            Rate,
            RateReport,
            Throughput,
        )
    },
}
