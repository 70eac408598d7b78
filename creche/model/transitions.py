"""Every change that a task can undergo. No other module sets a status, a holder or an attempt.

Each change is an *event*: a small class that says which fields it would change, and what to write
in the task's history. `TRANSITIONS` lists the events that each status accepts, and `rule` checks
an event against it. `Transaction.apply` then stores the result. A task that sleeps once goes:

    Claim (running, with a holder) -> Park (no slot) -> Unpark -> End (succeeded, no holder)

Data such as a label or a notify policy needs no event of its own. `PlainData` lists those fields,
and `Note` and `Transaction.adjust` can write no others.

The table leaves three things to its callers, because they concern more than one row: that a
supervised task is changed only by its holder, that a parent is not ended before its children, and
the notice that goes with a change.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, TypedDict

import attrs

from creche.model import text, validation
from creche.model.enums import TERMINAL, DeliveryStatus, NotifyPolicy, Status, Waiting
from creche.model.published import Published
from creche.model.task import Origin, Outcome, TaskRow

Changes = dict[str, Any]

_NOT_WAITING: Changes = {"waiting_on": None, "waiting_for": None, "wake_at": None}
# The most characters of ``refused_by``: enough for the ids of a hundred hosts.
_REFUSALS_KEPT = 3700


def _ready(record: TaskRow) -> Waiting:
    """What a task that no host holds waits for, once it could run. A paused one is not claimed."""
    held = record.paused and record.cancel_requested_at is None
    return Waiting.PAUSE if held else Waiting.LANE


def _timeout_ends(record: TaskRow, time_used: int) -> int | None:
    """By the wall clock, for a task whose present run began at ``run_at``."""
    if record.timeout is None or not record.run_at:
        return None
    return record.run_at + round(record.timeout * 1000) - time_used


class Event(Protocol):
    def changes(self, record: TaskRow, now: int) -> Changes: ...

    def entry(self) -> tuple[str, str | None]:
        """The kind and detail of its row in the history."""
        ...


class _Named:
    __slots__ = ()
    kind: ClassVar[str]

    def entry(self) -> tuple[str, str | None]:
        return self.kind, None


@attrs.frozen
class Claim(_Named):
    """A host takes a queued task, and is about to run it."""

    kind = "started"
    holder: str

    def changes(self, record: TaskRow, now: int) -> Changes:
        changes = {
            "status": Status.RUNNING,
            "holder": self.holder,
            "started_at": record.started_at or now,
            "run_at": now,
            "claims": record.claims + 1,
            "last_event_at": now,
        }
        if record.waiting_on is None:  # it starts in the commit that creates it
            return changes
        if record.unreadable is not None:
            changes["unreadable"] = None
        return changes | _NOT_WAITING | {"queued_by": None, "interrupted_at": None}


@attrs.frozen
class Load(Claim):
    """A host takes a task that was unloaded and has been woken, and is about to replay it."""

    kind = "loaded"


@attrs.frozen
class Start(_Named):
    """Reported work has begun."""

    kind = "started"
    started_at: int | None = None

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {
            "status": Status.RUNNING,
            "started_at": self.started_at or record.started_at or now,
            "last_event_at": now,
            "gone_at": None,
        }


@attrs.frozen
class Progress:
    """A sign of life. A blank summary clears the last one; ``None`` keeps it."""

    summary: str | None = None
    #: What to announce, if not the summary.
    news: str | None = None

    def changes(self, record: TaskRow, now: int) -> Changes:
        changes: Changes = {"last_event_at": now, "gone_at": None, "reports": record.reports + 1}
        if record.was_parked:
            changes["was_parked"] = False
        if self.summary is not None:
            changes["progress_summary"] = text.summary(text.detail(self.summary))
        return changes

    def entry(self) -> tuple[str, str | None]:
        return "progress", self.news or self.summary


@attrs.frozen
class Park:
    """A running task gives up its slot."""

    on: Waiting
    name: str | None = None
    until: int | None = None
    #: A replay would restore all that it has in memory, so it may be unloaded.
    unloadable: bool = False

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {
            "waiting_on": self.on,
            "waiting_for": self.name,
            "wake_at": self.until,
            "unloadable": self.unloadable,
            "last_event_at": now,
        }

    def entry(self) -> tuple[str, str | None]:
        return "waiting", f"{self.on} {self.name}" if self.name else self.on


@attrs.frozen
class Unpark(_Named):
    """A parked task has a slot again."""

    kind = "continued"

    def changes(self, record: TaskRow, now: int) -> Changes:
        return _NOT_WAITING | {"unloadable": False, "was_parked": False, "last_event_at": now}


@attrs.frozen
class Requeue:
    """A task that can resume, or never began, loses its host and goes back in the queue."""

    #: For a crash, when the host was last known to be alive.
    crashed_at: int | None = None

    def changes(self, record: TaskRow, now: int) -> Changes:
        crashed = self.crashed_at is not None
        stopped_at = now if self.crashed_at is None else max(self.crashed_at, record.seen_at)
        # A parked task did not cause the crash, and a long pause does it no harm.
        working = record.waiting_on in (None, Waiting.LANE)
        return _NOT_WAITING | {
            "status": Status.QUEUED,
            "waiting_on": _ready(record),
            "holder": None,
            "time_used": record.time_used_by(stopped_at),
            "run_at": None,
            "interrupted_at": stopped_at
            if working and record.resume and not record.paused
            else None,
            "attempt": record.attempt + crashed,
            "crashes": record.crashes + (crashed and record.waiting_on is None) if working else 0,
            "was_parked": record.was_parked or not working,
            "unloadable": False,
            "cleans_up": False,
            "last_event_at": now,
        }

    def entry(self) -> tuple[str, str | None]:
        return "requeued", "its host stopped" if self.crashed_at is None else "its host died"


@attrs.frozen
class Decline:
    """A host cannot read the arguments of a task that it claimed, and leaves it for another."""

    why: str

    def changes(self, record: TaskRow, now: int) -> Changes:
        return Requeue().changes(record, now) | {
            "interrupted_at": None,
            "unreadable": text.detail(self.why),
            "refused_by": f"{record.refused_by or ''}{record.holder} "[-_REFUSALS_KEPT:],
        }

    def entry(self) -> tuple[str, str | None]:
        return "declined", self.why


@attrs.frozen
class Unload:
    """A parked task leaves its host. It is only rows until one of its waits is over."""

    #: The wait to show: the first to run out, or else the oldest.
    wait: Park
    #: The requeue that this replaces. Its changes apply too, except to the status and the wait.
    instead: Requeue
    #: The ledger's uptime now, if the task has a timeout.
    uptime: int | None
    cleans_up: bool

    def changes(self, record: TaskRow, now: int) -> Changes:
        changes = self.instead.changes(record, now) | self.wait.changes(record, now)
        if record.timeout is not None and self.uptime is not None and not record.paused:
            left = validation.millis(record.timeout) - changes["time_used"]
            changes["expires_at"] = self.uptime + left
        return changes | {
            "status": Status.RUNNING,
            "interrupted_at": None,
            "was_parked": True,
            "cleans_up": self.cleans_up,
        }

    def entry(self) -> tuple[str, str | None]:
        return "unloaded", None if self.instead.crashed_at is None else "its host died"


@attrs.frozen
class Backoff:
    """An attempt failed, and the next may start after a pause."""

    outcome: Outcome
    until: int

    def changes(self, record: TaskRow, now: int) -> Changes:
        return _NOT_WAITING | {
            "status": Status.QUEUED,
            "waiting_on": Waiting.BACKOFF,
            "wake_at": self.until,
            "holder": None,
            "queued_by": record.holder,
            "time_used": 0,
            "was_parked": False,
            "unloadable": False,
            "cleans_up": False,
            "run_at": None,
            "attempt": record.attempt + 1,
            "failures": record.failures + 1,
            "error": text.detail(self.outcome.error or ""),
            "reason": self.outcome.reason,
            "last_event_at": now,
        }

    def entry(self) -> tuple[str, str | None]:
        return "retrying", self.outcome.detail or self.outcome.error


@attrs.frozen
class Debounce(_Named):
    """Another call has come for a task that has not begun, and takes the place of the last."""

    kind = "debounced"
    taken: ClassVar = ("label", "task", "priority", "lane", "timeout", "defaults_due", "debounce")
    #: The task that the call would have made.
    call: TaskRow

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {name: getattr(self.call, name) for name in self.taken} | {
            "start_at": self.call.start_at,
            "waiting_on": Waiting.START,
            "waiting_for": None,
            "wake_at": self.call.start_at,
            "queued_by": self.call.queued_by,
            "last_event_at": now,
        }


@attrs.frozen
class AwaitTurn:
    """A debounced task is due, but an earlier one with its key has not ended."""

    #: The short id of that task.
    ahead: str

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {"waiting_for": self.ahead, "wake_at": None, "last_event_at": now}

    def entry(self) -> tuple[str, str | None]:
        return "waiting", f"for task {self.ahead}"


@attrs.frozen
class Wake(_Named):
    """Its start has come, its backoff is over, or it is unloaded and needed. It wants a slot."""

    kind = "ready"
    #: Milliseconds of its timeout used so far, including the time that it was unloaded.
    time_used: int | None = None
    #: When to stop waiting for a host to run its cleanup.
    until: int | None = None

    def changes(self, record: TaskRow, now: int) -> Changes:
        changes = _NOT_WAITING | {"waiting_on": _ready(record), "wake_at": self.until}
        if self.time_used is not None:
            changes.update(time_used=self.time_used, expires_at=None)
        return changes | {"last_event_at": now}


@attrs.frozen
class Pause(_Named):
    """It is held at its next step, and its timeout stops."""

    kind = "paused"
    #: The ledger's uptime now.
    uptime: int

    def changes(self, record: TaskRow, now: int) -> Changes:
        changes: Changes = {"paused_at": now}
        if record.cancel_requested_at is not None:
            return changes
        if record.holder is None and record.waiting_on is Waiting.LANE:
            changes.update(waiting_on=Waiting.PAUSE, interrupted_at=None)
        if record.timeout is not None and record.expires_at is not None:
            left = record.expires_at - self.uptime
            changes.update(time_used=validation.millis(record.timeout) - left, expires_at=None)
        if record.verdict is not None:
            changes["wake_at"] = None
        return changes


@attrs.frozen
class Unpause(_Named):
    """It may go on, with as much of its timeout left as when it was paused."""

    kind = "unpaused"
    #: The ledger's uptime now.
    uptime: int

    def changes(self, record: TaskRow, now: int) -> Changes:
        # The time since `run_at` counts as used, so the pause is taken off in advance.
        used = record.time_used_by(now) - max(0, now - (record.run_at or now))
        changes: Changes = {"paused_at": None, "time_used": used, "last_event_at": now}
        if record.holder is None and record.waiting_on is Waiting.PAUSE:
            changes.update(_NOT_WAITING, waiting_on=Waiting.LANE)
        elif record.verdict is Status.SUCCEEDED:
            changes["wake_at"] = _timeout_ends(record, used)
        elif record.unloaded and record.timeout is not None:
            changes["expires_at"] = self.uptime + validation.millis(record.timeout) - used
        return changes


@attrs.frozen
class Recorded:
    """Its journal has a new entry. That is progress, so its count of crashes starts again."""

    kind: str
    detail: str

    def changes(self, record: TaskRow, now: int) -> Changes:
        changes: Changes = {"crashes": 0, "last_event_at": now}
        if record.unloadable or record.was_parked:
            changes.update(unloadable=False, was_parked=False)
        return changes

    def entry(self) -> tuple[str, str | None]:
        return self.kind, self.detail


@attrs.frozen
class Signalled:
    """A signal has been sent to it, or a step that was held may ask again to start."""

    kind: str
    detail: str

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {"signals": record.signals + 1}

    def entry(self) -> tuple[str, str | None]:
        return self.kind, self.detail


@attrs.frozen
class Retried:
    """An ended task is run again, as the task ``successor``."""

    successor: str

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {"retried_as": self.successor, "heads_flow": False}

    def entry(self) -> tuple[str, str | None]:
        return "retried", self.successor


@attrs.frozen
class RequestCancel:
    """A cancel is requested. Its holder or its `Backing` sees this, and stops it."""

    reason: str

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {
            "cancel_requested_at": record.cancel_requested_at or now,
            "cancel_reason": record.cancel_reason or self.reason,
            "cancel_refusal": None,
        }

    def entry(self) -> tuple[str, str | None]:
        return "cancel_requested", self.reason


@attrs.frozen
class Hold:
    """The task's own work is over, and it waits for its children before it takes ``verdict``."""

    verdict: Status

    def changes(self, record: TaskRow, now: int) -> Changes:
        runs = self.verdict is Status.SUCCEEDED and not record.paused
        deadline = _timeout_ends(record, record.time_used) if runs else None
        if deadline is not None and record.remote:
            # Its ``run_at`` is before its time in the queue, and its earlier attempts.
            deadline += now - (record.run_at or now)
        return {
            "verdict": self.verdict,
            "holder": None,
            "waiting_on": Waiting.CHILDREN,
            "waiting_for": None,
            "wake_at": deadline,
            "expires_at": None,
            "last_event_at": now,
        }

    def entry(self) -> tuple[str, str | None]:
        return "waiting", Waiting.CHILDREN


@attrs.frozen
class End:
    """The task is over, and is kept for ``retention`` milliseconds."""

    outcome: Outcome
    retention: int

    def changes(self, record: TaskRow, now: int) -> Changes:
        outcome = self.outcome
        ended_at = max(outcome.ended_at or now, record.started_at or 0)
        changes: Changes = {
            "status": outcome.status,
            "ended_at": ended_at,
            "last_event_at": now,
            "cleanup_after": ended_at + self.retention,
            "holder": None,
        }
        if record.waiting_on is not None:
            changes.update(_NOT_WAITING, verdict=None, expires_at=None)
        if record.paused_at is not None:
            changes["paused_at"] = None
        if outcome.terminal_outcome or record.terminal_outcome:
            succeeded = outcome.status is Status.SUCCEEDED
            changes["terminal_outcome"] = outcome.terminal_outcome if succeeded else None
        if outcome.unconfirmed:
            changes["stop_unconfirmed"] = True
        if outcome.error is not None:
            changes["error"] = text.detail(outcome.error)
        elif record.failures:
            changes["error"] = None  # the stored error is from an earlier attempt
        if outcome.reason != record.reason:
            changes["reason"] = outcome.reason
        if outcome.summary is not None:
            changes["terminal_summary"] = text.summary(outcome.summary)
        elif outcome.status is Status.TIMED_OUT and record.definition:
            changes["terminal_summary"] = record.progress_summary
        return changes

    def entry(self) -> tuple[str, str | None]:
        return self.outcome.status, self.outcome.detail or self.outcome.error


@attrs.frozen
class Define(_Named):
    """A host has published the definition of a task that a client spawned by name."""

    kind = "defined"
    published: Published

    def changes(self, record: TaskRow, now: int) -> Changes:
        return self.published.defaults_for(record)


@attrs.frozen
class Route:
    """A task that a client queued turns out to be in a remote lane."""

    lane: str

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {"remote": True, "backed": True, "waiting_on": None, "queued_by": None}

    def entry(self) -> tuple[str, str | None]:
        return "routed", f"to the remote lane {self.lane!r}"


@attrs.frozen
class HandOver(_Named):
    """Its `Remote` has accepted it, so it is never started there again."""

    kind = "handed_over"

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {"run_at": now}


@attrs.frozen
class RemoteRetry(_Named):
    """Its `Remote` reports that a later attempt has begun."""

    kind = "retrying"
    attempt: int

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {"attempt": self.attempt}


@attrs.frozen
class TakeHandle(_Named):
    """A host opens a cancel handle on a reported task, and so becomes its holder."""

    kind = "held"
    holder: str

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {"holder": self.holder, "gone_at": None}


@attrs.frozen
class ReleaseHandle(_Named):
    """The cancel handle is closed, or its host has died, and the task has not ended."""

    kind = "released"
    #: When the host was last known to be alive.
    seen_at: int

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {"holder": None, "last_event_at": max(self.seen_at, record.seen_at)}


@attrs.frozen
class RefuseCancel:
    """Its `Backing` could not cancel it, and will be asked again."""

    why: str

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {"cancel_refusal": self.why}

    def entry(self) -> tuple[str, str | None]:
        return "cancel_refused", self.why


@attrs.frozen
class CancelBlockedFlow:
    """The one-task flow of a task that ended blocked is cancelled, and cannot be retried."""

    reason: str

    def changes(self, record: TaskRow, now: int) -> Changes:
        return {"cancel_requested_at": now, "cancel_reason": self.reason}

    def entry(self) -> tuple[str, str | None]:
        return "flow_cancelled", self.reason


class PlainData(TypedDict, total=False):
    """The fields that may be written without an event of their own.

    Status, holder, attempt, what the task waits for and the request to cancel it are not among
    them. Only the events above change those.
    """

    # What describes the task.
    label: str | None
    task: str
    task_kind: str | None
    source_id: str | None
    agent_id: str | None
    requester_agent_id: str | None
    child_session_key: str | None
    exclusive: str | None
    error: str | None
    unreadable: str | None
    stop_unconfirmed: bool
    tool_use_count: int | None
    last_tool_name: str | None
    # Its notices.
    requester_origin: Origin | None
    notify_policy: NotifyPolicy
    delivery_status: DeliveryStatus
    last_notified_event_at: int | None
    unreceived: bool
    # Its links to other tasks.
    parent_flow_id: str | None
    parent_task_id: str | None
    attached: bool
    open_children: int
    # Times, counters and flags.
    started_at: int | None
    last_event_at: int | None
    cleanup_after: int | None
    gone_at: int | None
    revision: int
    signals: int
    backed: bool
    has_waits: bool
    unloadable: bool
    was_parked: bool
    pause_root: bool
    budgeted: bool
    has_reserved: bool


_PLAIN = frozenset(PlainData.__annotations__)


def require_plain(fields: Mapping[str, object]) -> None:
    if not fields.keys() <= _PLAIN:
        names = ", ".join(sorted(fields.keys() - _PLAIN))
        raise TypeError(f"only an event in the transition table can change a task's {names}")


@attrs.frozen
class Note:
    """A line in the task's history, with any change of `PlainData` that it reports."""

    kind: str
    fields: PlainData = attrs.field(factory=PlainData)
    detail: str | None = None

    def changes(self, record: TaskRow, now: int) -> Changes:
        require_plain(self.fields)
        return dict(self.fields)

    def entry(self) -> tuple[str, str | None]:
        return self.kind, self.detail


def _staying(status: Status, *events: type[Event]) -> dict[type[Event], frozenset[Status]]:
    """Events that leave ``status`` as it is: those given, and those that any task accepts."""
    return dict.fromkeys((*events, Note, Define, HandOver, CancelBlockedFlow), frozenset({status}))


_QUEUED = frozenset({Status.QUEUED})
_RUNNING = frozenset({Status.RUNNING})

#: For each status, the events that it accepts and the statuses that they may lead to.
TRANSITIONS: Mapping[Status, Mapping[type[Event], frozenset[Status]]] = {
    Status.QUEUED: {
        **_staying(Status.QUEUED, Progress, Wake, Signalled, RequestCancel, RefuseCancel, Hold),
        Debounce: _QUEUED,
        AwaitTurn: _QUEUED,
        Pause: _QUEUED,
        Unpause: _QUEUED,
        Route: _QUEUED,
        Claim: _RUNNING,
        Start: _RUNNING,
        End: TERMINAL,
    },
    Status.RUNNING: {
        **_staying(Status.RUNNING, Progress, Wake, Signalled, RequestCancel, RefuseCancel, Hold),
        Start: _RUNNING,
        Park: _RUNNING,
        Unpark: _RUNNING,
        Pause: _RUNNING,
        Unpause: _RUNNING,
        Unload: _RUNNING,
        Load: _RUNNING,
        Recorded: _RUNNING,
        RemoteRetry: _RUNNING,
        TakeHandle: _RUNNING,
        ReleaseHandle: _RUNNING,
        Requeue: _QUEUED,
        Decline: _QUEUED,
        Backoff: _QUEUED,
        End: TERMINAL,
    },
    Status.SUCCEEDED: {
        **_staying(Status.SUCCEEDED, Retried),
        # For reported work alone, whose runtime may learn late that it did not succeed after all.
        End: frozenset({Status.FAILED, Status.TIMED_OUT, Status.CANCELLED}),
    },
    **{
        ended: _staying(ended, Retried)
        for ended in (Status.FAILED, Status.TIMED_OUT, Status.CANCELLED, Status.LOST)
    },
}


@attrs.frozen
class Disallowed:
    reason: str


def rule(record: TaskRow, event: Event, now: int) -> Changes | Disallowed:
    """The fields that ``event`` changes, or the reason why it does not apply."""
    changes, before = event.changes(record, now), record.status
    status = changes.get("status", before)
    reopened = status is not before and before in TERMINAL and record.supervised
    if reopened or status not in TRANSITIONS[before].get(type(event), ()):
        return Disallowed(f"task {record.short_id} is {before}, so it cannot be {event.entry()[0]}")
    changes["revision"] = record.revision + 1
    if record.definition is None:
        order_times(record, changes)
    return changes


def order_times(record: TaskRow, changes: Changes) -> None:
    """Add to ``changes`` what keeps reported times in order: created, started, ended."""
    changed = changes.get
    started_at = changed("started_at", record.started_at)
    times = (
        ("started_at", started_at),
        ("ended_at", changed("ended_at", record.ended_at)),
        ("last_event_at", changed("last_event_at", record.last_event_at)),
    )
    created_at = record.created_at
    for name, moment in times:
        if moment is not None:
            if moment < created_at:
                created_at = changes["created_at"] = moment
            if started_at is not None and moment < started_at:
                changes[name] = started_at
