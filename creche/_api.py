"""Every public name of the package."""

from creche.actors.cancel_handles import CancelHandle
from creche.actors.trace_headers import trace_headers
from creche.model.admission import Rate, RateReport
from creche.model.chunks import Chunk
from creche.model.cron import CronJob
from creche.model.end_of_run import AttemptEnd, after_crash
from creche.model.enums import (
    DeliveryStatus,
    FlowStatus,
    Loop,
    Missed,
    NoticeKind,
    NotifyPolicy,
    Runtime,
    Scope,
    Status,
    StepStatus,
    SyncMode,
    TerminalOutcome,
    Waiting,
)
from creche.model.errors import (
    Blocked,
    Conflict,
    CrecheError,
    Failure,
    HostClosed,
    InvalidInput,
    NotFound,
    SignalTimeout,
    StepInterrupted,
    StorageError,
    TaskFailed,
    UnusableLedger,
)
from creche.model.flows import FlowCancelResult, FlowRecord
from creche.model.journal import StepRecord, has_outcome
from creche.model.lanes import Lane
from creche.model.notices import Notice, NoticeState, SendFailed, Undelivered
from creche.model.plugins import (
    Alive,
    Assignment,
    Backing,
    Channel,
    ChildSession,
    Gone,
    Remote,
    Sessions,
    Tracer,
)
from creche.model.reports.as_json import as_json
from creche.model.reports.audit import AuditCode, AuditSummary, Finding, FindingKind, Severity
from creche.model.reports.capacity import HostReport, LaneReport
from creche.model.reports.maintenance import Maintenance
from creche.model.reports.status import StatusReport, Summary
from creche.model.reports.throughput import Throughput
from creche.model.reports.tracebacks import without_own_frames
from creche.model.reports.waits import WaitReport, describe_wait
from creche.model.settings import Retry, RetryAfter, Settings
from creche.model.task import CancelResult, Origin, Outcome, TaskEvent, TaskRecord
from creche.model.typed_answers import answer_hint, parse_answer
from creche.model.values.codec import is_storable
from creche.model.values.custom_types import StoredAs
from creche.model.waits import Question, Wait
from creche.supervisors.acp.asking import ask_permission
from creche.supervisors.acp.client import Agent, open_agent, prompt_agent
from creche.supervisors.acp.jsonrpc import AgentError
from creche.supervisors.acp.permissions import PermissionOption, PermissionRequest
from creche.supervisors.body.context import Context, current_context
from creche.supervisors.body.host_link import RequestLink
from creche.supervisors.body.remote_journal import Link
from creche.supervisors.clients.asynchronous import AsyncClient, open_client
from creche.supervisors.clients.sync import Client, SyncHandle, SyncSession
from creche.supervisors.commands.process_tree import CommandNotStarted
from creche.supervisors.commands.run import CommandFailed, CommandResult, run_command
from creche.supervisors.definitions import Call, Definition
from creche.supervisors.fan_out import as_completed, gather, wait_first
from creche.supervisors.flows import FlowHandle
from creche.supervisors.handles import TaskHandle
from creche.supervisors.host import Host, HostStatistics, open_host
from creche.supervisors.remote_runner import Attempt, Runner, open_runner
from creche.supervisors.reported.lifecycle import (
    Ending,
    Lifecycle,
    LifecycleWrapper,
    NewRun,
    Report,
    RunningRun,
    Started,
    Which,
)
from creche.supervisors.session import Session
from creche.supervisors.task_decorator import task

__all__ = [
    "Agent",
    "AgentError",
    "Alive",
    "Assignment",
    "AsyncClient",
    "Attempt",
    "AttemptEnd",
    "AuditCode",
    "AuditSummary",
    "Backing",
    "Blocked",
    "Call",
    "CancelHandle",
    "CancelResult",
    "Channel",
    "ChildSession",
    "Chunk",
    "Client",
    "CommandFailed",
    "CommandNotStarted",
    "CommandResult",
    "Conflict",
    "Context",
    "CrecheError",
    "CronJob",
    "Definition",
    "DeliveryStatus",
    "Ending",
    "Failure",
    "Finding",
    "FindingKind",
    "FlowCancelResult",
    "FlowHandle",
    "FlowRecord",
    "FlowStatus",
    "Gone",
    "Host",
    "HostClosed",
    "HostReport",
    "HostStatistics",
    "InvalidInput",
    "Lane",
    "LaneReport",
    "Lifecycle",
    "LifecycleWrapper",
    "Link",
    "Loop",
    "Maintenance",
    "Missed",
    "NewRun",
    "NotFound",
    "Notice",
    "NoticeKind",
    "NoticeState",
    "NotifyPolicy",
    "Origin",
    "Outcome",
    "PermissionOption",
    "PermissionRequest",
    "Question",
    "Rate",
    "RateReport",
    "Remote",
    "Report",
    "RequestLink",
    "Retry",
    "RetryAfter",
    "Runner",
    "RunningRun",
    "Runtime",
    "Scope",
    "SendFailed",
    "Session",
    "Sessions",
    "Settings",
    "Severity",
    "SignalTimeout",
    "Started",
    "Status",
    "StatusReport",
    "StepInterrupted",
    "StepRecord",
    "StepStatus",
    "StorageError",
    "StoredAs",
    "Summary",
    "SyncHandle",
    "SyncMode",
    "SyncSession",
    "TaskEvent",
    "TaskFailed",
    "TaskHandle",
    "TaskRecord",
    "TerminalOutcome",
    "Throughput",
    "Tracer",
    "Undelivered",
    "UnusableLedger",
    "Wait",
    "WaitReport",
    "Waiting",
    "Which",
    "after_crash",
    "answer_hint",
    "as_completed",
    "as_json",
    "ask_permission",
    "current_context",
    "describe_wait",
    "gather",
    "has_outcome",
    "is_storable",
    "open_agent",
    "open_client",
    "open_host",
    "open_runner",
    "parse_answer",
    "prompt_agent",
    "run_command",
    "task",
    "trace_headers",
    "wait_first",
    "without_own_frames",
]
