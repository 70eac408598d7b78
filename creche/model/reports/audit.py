"""What is wrong with a task or a flow, and how much it matters."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, final

import attrs

from creche.model.enums import FlowStatus, Status, SyncMode, Word
from creche.model.flows import FlowRecord
from creche.model.settings import Settings
from creche.model.task import TaskRecord
from creche.model.validation import millis


class Severity(Word):
    WARN = "warn"
    ERROR = "error"


class FindingKind(Word):
    TASK = "task"
    TASK_FLOW = "task_flow"


class AuditCode(Word):
    STALE_QUEUED = "stale_queued"
    STALE_RUNNING = "stale_running"
    LOST = "lost"
    DELIVERY_FAILED = "delivery_failed"
    MISSING_CLEANUP = "missing_cleanup"
    INCONSISTENT_TIMESTAMPS = "inconsistent_timestamps"
    MISSING_DEFINITION = "missing_definition"
    MISSING_LANE = "missing_lane"
    HOLDER_DEAD = "holder_dead"
    STOP_UNCONFIRMED = "stop_unconfirmed"
    UNREADABLE = "unreadable"
    UNREADABLE_ARGUMENTS = "unreadable_arguments"
    RESTORE_FAILED = "restore_failed"
    STALE_WAITING = "stale_waiting"
    STALE_BLOCKED = "stale_blocked"
    CANCEL_STUCK = "cancel_stuck"
    MISSING_LINKED_TASKS = "missing_linked_tasks"
    BLOCKED_TASK_MISSING = "blocked_task_missing"


#: The codes that OpenClaw lacks.
OWN_CODES = (
    AuditCode.MISSING_DEFINITION,
    AuditCode.MISSING_LANE,
    AuditCode.HOLDER_DEAD,
    AuditCode.STOP_UNCONFIRMED,
    AuditCode.UNREADABLE,
    AuditCode.UNREADABLE_ARGUMENTS,
)
_CODES = {
    FindingKind.TASK: (
        AuditCode.STALE_QUEUED,
        AuditCode.STALE_RUNNING,
        AuditCode.LOST,
        AuditCode.DELIVERY_FAILED,
        AuditCode.MISSING_CLEANUP,
        AuditCode.INCONSISTENT_TIMESTAMPS,
        *OWN_CODES,
    ),
    FindingKind.TASK_FLOW: (
        AuditCode.RESTORE_FAILED,
        AuditCode.STALE_RUNNING,
        AuditCode.STALE_WAITING,
        AuditCode.STALE_BLOCKED,
        AuditCode.CANCEL_STUCK,
        AuditCode.MISSING_LINKED_TASKS,
        AuditCode.BLOCKED_TASK_MISSING,
        AuditCode.INCONSISTENT_TIMESTAMPS,
    ),
}
_STALE_FLOWS = {
    FlowStatus.RUNNING: (Severity.ERROR, AuditCode.STALE_RUNNING),
    FlowStatus.WAITING: (Severity.WARN, AuditCode.STALE_WAITING),
    FlowStatus.BLOCKED: (Severity.WARN, AuditCode.STALE_BLOCKED),
}


@final
@attrs.frozen(kw_only=True)
class Finding:
    """One thing wrong with one task or flow. A row that cannot be read has neither record."""

    kind: FindingKind
    severity: Severity
    code: AuditCode
    detail: str
    age_ms: int | None = None
    #: The id of the task or flow.
    token: str
    task: TaskRecord | None = None
    flow: FlowRecord | None = None

    @property
    def status(self) -> Status | FlowStatus | None:
        record = self.task or self.flow
        return record.status if record else None


@final
@attrs.frozen(kw_only=True)
class AuditSummary:
    total: int
    warnings: int
    errors: int
    #: Every code of its kind, zeros included.
    by_code: Mapping[AuditCode, int]

    @classmethod
    def of(
        cls, findings: Iterable[Finding], kind: FindingKind | str = FindingKind.TASK
    ) -> AuditSummary:
        """Count the findings about tasks or, with ``"task_flow"``, those about flows."""
        kind = FindingKind(kind)
        return tally(kind, ((f.severity, f.code, 1) for f in findings if f.kind is kind))


def tally(kind: FindingKind, counts: Iterable[tuple[Severity, AuditCode, int]]) -> AuditSummary:
    by_code = dict.fromkeys(_CODES[kind], 0)
    levels: collections.Counter[Severity] = collections.Counter()
    for severity, code, count in counts:
        by_code[code] += count
        levels[severity] += count
    return AuditSummary(
        total=levels.total(),
        warnings=levels[Severity.WARN],
        errors=levels[Severity.ERROR],
        by_code=by_code,
    )


class Signs(NamedTuple):
    """The facts about a task that the audit's rules use. Equal ones can be counted together."""

    status: str
    #: It waits for something, other than its turn in the queue.
    parked: bool
    #: It is in the queue of a lane, as a new task or as one that has been woken.
    in_queue: bool
    #: The definition and lane that a host must have to take it, if it still needs a host.
    definition: str | None
    lane: str | None
    holder: str | None
    #: It has shown no life for as long as its status allows.
    overdue: bool
    undelivered: bool
    unstamped: bool
    unconfirmed: bool
    started_early: bool
    ended_early: bool
    has_end: bool
    #: The last host to claim it could not read its arguments.
    declined: bool


class Abilities(NamedTuple):
    """What one live host can run."""

    definitions: Collection[str]
    lanes: Collection[str]


Problem = tuple[Severity, AuditCode, str]


def task_problems(task: Signs, live: Mapping[str, Abilities]) -> Iterator[Problem]:
    warn, error = Severity.WARN, Severity.ERROR
    queued, running = task.status == Status.QUEUED, task.status == Status.RUNNING
    if task.in_queue and task.overdue and not task.parked:
        yield warn, AuditCode.STALE_QUEUED, "queued task has not advanced recently"
    if running and task.overdue and not (task.parked or task.in_queue):
        yield error, AuditCode.STALE_RUNNING, "running task appears stuck"
    if task.status == Status.LOST:
        yield error if task.overdue or task.unstamped else warn, AuditCode.LOST, "task was lost"
    elif task.unstamped and not (queued or running):
        yield warn, AuditCode.MISSING_CLEANUP, "terminal task is missing cleanupAfter"
    if task.undelivered:
        yield warn, AuditCode.DELIVERY_FAILED, "terminal update delivery failed"

    if task.started_early:
        yield warn, AuditCode.INCONSISTENT_TIMESTAMPS, "startedAt is earlier than createdAt"
    elif task.ended_early:
        yield warn, AuditCode.INCONSISTENT_TIMESTAMPS, "endedAt is earlier than startedAt"
    elif task.has_end and (queued or running):
        detail = f"{task.status} task should not already have endedAt"
        yield warn, AuditCode.INCONSISTENT_TIMESTAMPS, detail

    if task.lane is not None:
        yield from placement_problems(task.definition, task.lane, live)
    if task.declined:
        yield warn, AuditCode.UNREADABLE_ARGUMENTS, "a host cannot read its arguments"
    if task.holder is not None and task.holder not in live:
        yield error, AuditCode.HOLDER_DEAD, "its host died; the next sweep will recover it"
    if task.unconfirmed:
        yield error, AuditCode.STOP_UNCONFIRMED, "it was told to stop, and its work may not have"


def placement_problems(
    definition: str | None, lane: str, live: Mapping[str, Abilities]
) -> Iterator[Problem]:
    """What keeps every live host from taking a task. A remote task needs only its lane."""
    able = [host for host in live.values() if definition in (None, *host.definitions)]
    if not able and definition is not None:
        detail = f"no open host has the definition {definition!r}"
        yield Severity.WARN, AuditCode.MISSING_DEFINITION, detail
    elif not any(lane in host.lanes for host in able):
        detail = f"no open host that could run it has the lane {lane!r}"
        yield Severity.WARN, AuditCode.MISSING_LANE, detail


def task_finding(task: TaskRecord, problem: Problem, now: int) -> Finding:
    severity, code, detail = problem
    ageless = code is AuditCode.INCONSISTENT_TIMESTAMPS
    if code is AuditCode.UNREADABLE_ARGUMENTS:
        detail = f"{detail}: {task.unreadable}"
    return Finding(
        kind=FindingKind.TASK,
        severity=severity,
        code=code,
        detail=(code is AuditCode.LOST and (task.error or "").strip()) or detail,
        age_ms=None if ageless else max(0, now - task.seen_at),
        token=task.task_id,
        task=task,
    )


def unreadable(kind: FindingKind, token: str, detail: str) -> Finding:
    code = AuditCode.UNREADABLE if kind is FindingKind.TASK else AuditCode.RESTORE_FAILED
    return Finding(kind=kind, severity=Severity.ERROR, code=code, detail=detail, token=token)


class Links(NamedTuple):
    """What the rules ask about a flow's tasks."""

    any: bool
    active: bool
    #: Its ``blocked_task_id`` is one of them.
    blocker: bool
    #: It has active tasks, and each of them is waiting for something.
    parked: bool = False


def flow_findings(
    flow: FlowRecord, links: Links, now: int, settings: Settings
) -> Iterator[Finding]:
    def finding(severity: Severity, code: AuditCode, detail: str, since: int | None) -> Finding:
        return Finding(
            kind=FindingKind.TASK_FLOW,
            severity=severity,
            code=code,
            detail=detail,
            age_ms=None if since is None else max(0, now - since),
            token=flow.flow_id,
            flow=flow,
        )

    warn, updated_at, asked_at = Severity.WARN, flow.updated_at, flow.cancel_requested_at
    stale = flow.status in _STALE_FLOWS and now - updated_at >= millis(settings.stale_running)
    if stale and (flow.status is FlowStatus.BLOCKED or not links.parked):
        detail = f"{flow.status} TaskFlow has not advanced recently"
        yield finding(*_STALE_FLOWS[flow.status], detail, updated_at)
    idle = not (flow.closed or links.active)
    if idle and asked_at is not None and now - asked_at >= millis(settings.stale_cancel):
        detail = "cancel-requested TaskFlow has no active child tasks but is still nonterminal"
        yield finding(warn, AuditCode.CANCEL_STUCK, detail, asked_at)
    explained = flow.blocked_task_id or flow.blocked_summary or flow.wait is not None
    if stale and flow.sync_mode is SyncMode.MANAGED and not (links.any or explained):
        severity = _STALE_FLOWS[flow.status][0]
        detail = "managed TaskFlow has no linked tasks or wait state"
        yield finding(severity, AuditCode.MISSING_LINKED_TASKS, detail, updated_at)
    if flow.blocked_task_id and not links.blocker:
        detail = f"blocked TaskFlow points at missing task {flow.blocked_task_id}"
        yield finding(warn, AuditCode.BLOCKED_TASK_MISSING, detail, updated_at)
    if disorder := _disorder(flow):
        yield finding(warn, AuditCode.INCONSISTENT_TIMESTAMPS, disorder, None)


def _disorder(flow: FlowRecord) -> str | None:
    if flow.updated_at < flow.created_at:
        return "updatedAt is earlier than createdAt"
    if flow.ended_at is not None and flow.ended_at < flow.updated_at:
        earlier_than = "createdAt" if flow.ended_at < flow.created_at else "updatedAt"
        return f"endedAt is earlier than {earlier_than}"
    return None


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Errors first, and then the oldest."""

    def rank(finding: Finding) -> tuple[bool, int, int]:
        record = finding.task or finding.flow
        age = -1 if finding.age_ms is None else finding.age_ms
        return finding.severity is Severity.WARN, -age, record.created_at if record else 0

    return sorted(findings, key=rank)
