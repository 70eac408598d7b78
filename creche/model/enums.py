"""The closed sets of words that a record is written in."""

import enum
import re
from typing import Self

from creche.model.errors import InvalidInput


class Word(enum.StrEnum):
    """A ``StrEnum`` that also answers to its words as people type them."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        if isinstance(value, str):
            typed = _letters(value).replace("canceled", "cancelled")
            for member in cls:
                if _letters(member) == typed:
                    return member
        raise InvalidInput(f"unknown {cls.subject()} {value!r}; use one of: {', '.join(cls)}")

    @classmethod
    def subject(cls) -> str:
        return re.sub(r"(?<!^)(?=[A-Z])", " ", cls.__name__).lower()


def _letters(word: str) -> str:
    return re.sub(r"[\s_-]", "", word).lower()


class Status(Word):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    LOST = "lost"


ACTIVE = frozenset({Status.QUEUED, Status.RUNNING})
TERMINAL = frozenset(Status) - ACTIVE
FAILURES = frozenset({Status.FAILED, Status.TIMED_OUT, Status.LOST})


class DeliveryStatus(Word):
    PENDING = "pending"
    DELIVERED = "delivered"
    SESSION_QUEUED = "session_queued"
    FAILED = "failed"
    PARENT_MISSING = "parent_missing"
    NOT_APPLICABLE = "not_applicable"
    DISMISSED = "dismissed"


class NotifyPolicy(Word):
    DONE_ONLY = "done_only"
    STATE_CHANGES = "state_changes"
    SILENT = "silent"


class Runtime(Word):
    SUBAGENT = "subagent"
    ACP = "acp"
    CLI = "cli"
    CRON = "cron"


class Loop(Word):
    """The library that a task's body is written for."""

    TRIO = "trio"
    ASYNCIO = "asyncio"


class Scope(Word):
    SESSION = "session"
    SYSTEM = "system"


class TerminalOutcome(Word):
    SUCCEEDED = "succeeded"
    BLOCKED = "blocked"


class Waiting(Word):
    """Why an active task is not working."""

    #: It was spawned to start later.
    START = "start"
    LANE = "lane"
    BACKOFF = "backoff"
    SLEEP = "sleep"
    SIGNAL = "signal"
    CHILDREN = "children"
    #: Its next step has no room in its budget, or in an ancestor's.
    BUDGET = "budget"
    RATE = "rate"
    PAUSE = "pause"


class StepStatus(Word):
    #: It has begun, and has no outcome yet. A crash leaves it so.
    RUNNING = "running"
    #: A try has failed, and another will follow.
    RETRYING = "retrying"
    #: A retry has taken its outcome back, and it has yet to be run again.
    PENDING = "pending"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    #: The body's own cancel scope, or the failure of another branch, cut it off.
    ABANDONED = "abandoned"
    #: It is a ``once`` step that may have had its effect, and so no retry runs it again.
    INTERRUPTED = "interrupted"


class NoticeKind(Word):
    TERMINAL = "terminal"
    STARTED = "started"
    PROGRESS = "progress"
    PROMPT = "prompt"
    FOLLOW_UP = "follow_up"
    BUDGET = "budget"


class Missed(Word):
    """What becomes of the times at which a cron job could not run."""

    #: One run, for the latest of them.
    ONCE = "once"
    ALL = "all"
    SKIP = "skip"

    @classmethod
    def subject(cls) -> str:
        return "policy for missed times"


class FlowStatus(Word):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    BLOCKED = "blocked"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"


class SyncMode(Word):
    MANAGED = "managed"
    TASK_MIRRORED = "task_mirrored"
