"""What the host, the workflow and the workers say to each other, and how much of it fits.

A *run* is one call of a task's body. A *lease* is the activity whose heartbeats show that it is
alive: the one that handed the run out or, once that has timed out, one that only listens.
"""

import json
from dataclasses import dataclass, replace
from typing import Self

from creche import InvalidInput, Outcome

WORKFLOW, RUN, LISTEN = "creche.task", "creche.run", "creche.listen"
#: The signals: a record of the journal, a request to the host, and the host's reply.
STEP, REQUEST, REPLY = "creche.step", "creche.request", "creche.reply"
#: The type of the failure with which a worker leaves a run for another.
DECLINED = "creche.Declined"
#: The `Message.run` of what a host sends: the records that a retry inherits, and replies.
HOST = 0

#: Temporal refuses a payload above 2 MiB. The rest is for what a value is wrapped in.
PAYLOAD_LIMIT = 2_000_000
#: A record may take this much more than a payload, for the name, digest and times of its step.
RECORD_MARGIN = 20_000
#: A reply leaves room for a codec that writes base64, since the host has no way to send less.
REPLY_LIMIT = 1_500_000
#: Temporal ends a workflow at 51,200 events or 50 MB, and accepts 10,000 signals for it. A record
#: is one signal, and up to four events.
RECORDS_LIMIT = 9_900
JOURNAL_LIMIT = 35_000_000
#: Characters. Every heartbeat repeats them.
PROGRESS_LIMIT = 2_000
#: Bytes. Temporal's names may have 1,000, or 255 with some databases.
_QUEUE_LIMIT = 200


def workflow_id(task_id: str) -> str:
    return f"creche-{task_id}"


def lease_id(run: int, renewal: int) -> str:
    return f"{run}.{renewal}"


def parse_lease(lease: str) -> tuple[int, int]:
    run, renewal = lease.split(".")
    return int(run), int(renewal)


def runs_queue(queue: str) -> str:
    """Runs have their own task queue, so that workflows go on while every worker is full."""
    return f"{queue}.runs"


def checked_queue(queue: object) -> str:
    name = queue.strip() if isinstance(queue, str) else ""
    if not name.isprintable() or not 0 < len(name.encode()) <= _QUEUE_LIMIT:
        raise InvalidInput(f"queue must be a name of 1 to {_QUEUE_LIMIT} bytes; got {queue!r}")
    return name


def pulse(worker_timeout: float) -> float:
    """Seconds between two tries of a call, and the least between two reports of progress."""
    return min(worker_timeout / 10, 2.0)


def heartbeat_interval(worker_timeout: float) -> float:
    """Heartbeats are billed, so each is sent only just in time. A late one costs a new lease."""
    return worker_timeout - min(worker_timeout / 2, 6.0)


def measured(subject: str, *texts: str | None, margin: int = 0) -> int:
    """The bytes that ``texts`` take as the SDK sends them, if Temporal will accept that."""
    size = len(json.dumps(texts))
    if size > PAYLOAD_LIMIT + margin:
        raise InvalidInput(
            f"{subject} would take {size:,} bytes in Temporal, where the limit is "
            f"{PAYLOAD_LIMIT:,}; keep the data in shared storage and pass its address"
        )
    return size


@dataclass(frozen=True)
class Job:
    """The workflow's input. Workers read it from the history, which so holds it only once."""

    task_id: str
    definition: str
    arguments: str
    timeout: float | None
    due_at: int | None
    resume: bool
    attempts: int
    max_crashes: int
    worker_timeout: float
    #: How many records a retry inherits. They follow as signals, and the first run waits for them.
    inherited: int = 0
    trace: str | None = None
    budgeted: bool = False


@dataclass(frozen=True)
class Turn:
    """A run's input: what the runs before it add up to. Times are epoch milliseconds."""

    run: int = 1
    attempt: int = 1
    failures: int = 0
    time_used: float = 0
    interrupted_at: int | None = None


@dataclass(frozen=True)
class Beat:
    """A heartbeat. A body begins only after Temporal has taken its first."""

    attempt: int
    started_at: int
    elapsed: float = 0
    progress: str | None = None


@dataclass(frozen=True)
class Message:
    """What a signal carries: a record of the journal, a request or a reply."""

    run: int
    key: str
    value: str


@dataclass(frozen=True)
class RunEnding:
    """How a run ended and, from the last run, the workflow's result."""

    status: str
    summary: str | None = None
    error: str | None = None
    terminal_outcome: str | None = None
    reason: str | None = None
    detail: str | None = None
    result: str | None = None
    unconfirmed: bool = False
    ended_at: int | None = None
    #: The summary is the result's text, and is not sent twice.
    summarised: bool = False
    retry_after: float | None = None
    released: bool = False
    last: Beat | None = None

    @classmethod
    def of(cls, outcome: Outcome) -> Self:
        ending = cls(
            outcome.status,
            outcome.summary,
            outcome.error,
            outcome.terminal_outcome,
            outcome.reason,
            outcome.detail,
            outcome.result,
            outcome.unconfirmed,
        )
        if outcome.summary and outcome.result and json.loads(outcome.result) == outcome.summary:
            ending = replace(ending, summary=None, summarised=True)
        try:
            measured("its result", ending.summary, ending.result, ending.error, ending.detail)
        except InvalidInput as error:
            return cls("failed", error=f"InvalidInput: {error}", unconfirmed=outcome.unconfirmed)
        return ending

    @classmethod
    def quoting(cls, status: str, reason: str, said: object, *, unconfirmed: bool) -> Self:
        """The session is told the ``reason``. What Temporal ``said`` is for operators."""
        return cls(status, error=f"{reason}: {said}", reason=f"{reason}.", unconfirmed=unconfirmed)

    @classmethod
    def after_reset(cls) -> Self:
        reason = "Its workflow was reset in Temporal."
        advice = "A reset stops a task and runs nothing again; spawn it afresh."
        return cls("cancelled", error=f"{reason} {advice}", reason=reason, unconfirmed=True)

    def outcome(self) -> Outcome:
        return Outcome(
            self.status,
            summary=json.loads(self.result or "") if self.summarised else self.summary,
            error=self.error,
            terminal_outcome=self.terminal_outcome,
            reason=self.reason,
            detail=self.detail,
            result=self.result,
            unconfirmed=self.unconfirmed,
            ended_at=self.ended_at,
        )
