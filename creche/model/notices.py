"""Notices: what a session is told about its tasks, and whether by channel or inbox."""

from __future__ import annotations

from typing import final

import attrs

from creche.model import amounts, session_keys, text, validation
from creche.model.amounts import Amounts
from creche.model.enums import (
    DeliveryStatus,
    NoticeKind,
    NotifyPolicy,
    Runtime,
    Scope,
    Status,
    TerminalOutcome,
    Word,
)
from creche.model.errors import CrecheError
from creche.model.task import Origin, Outcome, Owner, TaskRow
from creche.model.waits import Wait

_UNLABELLED = {Runtime.ACP: "ACP background task", Runtime.SUBAGENT: "Subagent task"}
_ENDINGS = {
    Status.SUCCEEDED: "done",
    Status.FAILED: "failed",
    Status.TIMED_OUT: "timed out",
    Status.CANCELLED: "cancelled",
    Status.LOST: "lost",
}
_TITLE_LIMIT = 80
_REASON_LIMIT = 500


@final
@attrs.frozen(kw_only=True)
class Notice:
    """An event of a task, for its session. It is never the user's own input."""

    #: The same on every attempt to deliver it.
    key: str
    kind: NoticeKind
    task_id: str
    session_key: str
    scope_kind: Scope
    origin: Origin | None
    #: The task's status when the notice was written.
    status: Status
    text: str
    #: For a prompt, the id to pass to ``answer``.
    question_id: str | None = None
    #: When the event happened, which may be long before the notice arrives.
    at: int | None = None

    @property
    def owner(self) -> Owner:
        return Owner(self.scope_kind, self.session_key)


class NoticeState(Word):
    """Where a notice stands on its way to a channel."""

    DUE = "due"
    SENDING = "sending"
    BACKOFF = "backoff"
    HELD = "held"
    BEHIND = "behind"
    UNACKNOWLEDGED = "unacknowledged"
    FAILED = "failed"


_WHY = {
    NoticeState.DUE: "waits for a host that has its channel, or for its turn",
    NoticeState.SENDING: "is being sent",
    NoticeState.BACKOFF: "its last try failed",
    NoticeState.HELD: "its recipient is held back",
    NoticeState.BEHIND: "waits behind an earlier notice of its task",
    NoticeState.UNACKNOWLEDGED: "is in the inbox, and goes to its channel unless acknowledged",
    NoticeState.FAILED: "went to the inbox",
}


@final
@attrs.frozen(kw_only=True)
class Undelivered:
    """A notice that its channel has not taken. It is for operators: ``error`` may hold a secret."""

    #: Pass it as ``after`` to get the next page.
    cursor: int
    key: str
    kind: NoticeKind
    task_id: str
    session_key: str
    origin: Origin | None
    at: int | None
    #: The start of its text.
    excerpt: str
    state: NoticeState
    #: How many tries have failed.
    tries: int
    #: The last failure: its own, or the one that holds it back.
    error: str | None
    next_try_at: int | None

    @property
    def why(self) -> str:
        """Its state and its error, in words."""
        if self.error is None:
            return _WHY[self.state]
        trying = self.state in (NoticeState.DUE, NoticeState.SENDING)
        return f"{_WHY[self.state]}{'; its last try failed' if trying else ''}: {self.error}"


class SendFailed(CrecheError):
    """Raise this in a channel that knows when to try again, or that it is no use.

    Args:
        retry_after: The least pause before the next try, in seconds.
        final: Try no more, and put the notice in the inbox.
        hold_recipient: The pause is for every notice to this ``origin.to``. With ``final``, they
            all go to the inbox untried, until one is redelivered.
    """

    def __init__(
        self,
        message: str,
        *,
        retry_after: float | None = None,
        final: bool = False,
        hold_recipient: bool = False,
    ) -> None:
        super().__init__(text.masked(str(message)))  # it goes in the task's history
        self.retry_after = (
            None if retry_after is None else validation.duration(retry_after, "retry_after")
        )
        self.final = final
        self.hold_recipient = hold_recipient


def channel_of(record: TaskRow) -> str | None:
    """The channel that the task's notices can be sent through. Otherwise there is the inbox."""
    origin = record.requester_origin
    if origin is None or origin.to is None or session_keys.is_shared(record.owner_key):
        return None
    return origin.channel


def announces_changes(record: TaskRow) -> bool:
    return (
        record.notify_policy is NotifyPolicy.STATE_CHANGES
        and record.delivery_status is DeliveryStatus.PENDING
        and bool(record.owner_key)
    )


def announces_end(before: TaskRow) -> bool:
    if before.notify_policy is NotifyPolicy.SILENT:
        return False
    if before.active:
        return before.delivery_status is DeliveryStatus.PENDING
    # A success is being corrected to a failure, so whoever was told of it is told again.
    return before.delivery_status is not DeliveryStatus.NOT_APPLICABLE


def is_final(notice: Notice, record: TaskRow) -> bool:
    """Whether it tells how the task ended. That of a success which was corrected does not."""
    return notice.kind is NoticeKind.TERMINAL and notice.status is record.status


def started(record: TaskRow, *, resumed: bool) -> Notice:
    if resumed:
        return _event(record, NoticeKind.STARTED, "running", f"resumed: {_title(record)}.")
    again = f"Attempt {record.attempt}." if record.failures else ""
    return _event(record, NoticeKind.STARTED, "running", f"started: {_title(record)}. {again}")


def update(record: TaskRow, news: str) -> Notice:
    said = f"update: {_title(record)}. {text.brief(news, text.DETAIL_LIMIT)}"
    return _event(record, NoticeKind.PROGRESS, "progress", said)


def prompt(record: TaskRow, wait: Wait, note: str, now: int) -> Notice:
    about = f'(task {record.short_id}, signal "{wait.name}")'
    said = f"waiting: {_title(record)} {about}. {wait.prompt} {note}"
    notice = _event(record, NoticeKind.PROMPT, "prompt", said)
    return attrs.evolve(notice, question_id=wait.id, at=now)


def out_of_budget(record: TaskRow, spent: Amounts, budget: Amounts) -> Notice:
    used, cap = ({unit: of.get(unit, 0) for unit in budget} for of in (spent, budget))
    said = (
        f"waiting: {_title(record)} (task {record.short_id}) has no room left in its budget of "
        f"{amounts.in_words(amounts.public(cap))}; it has spent "
        f"{amounts.in_words(amounts.public(used))}. Raise the budget to let it go on, or cancel it."
    )
    key = f"{_key(record, 'event')}:budget:{record.revision}"
    return _notice(record, NoticeKind.BUDGET, key, f"Background task {said}")


def ended(record: TaskRow, outcome: Outcome) -> Notice:
    blocked = record.terminal_outcome is TerminalOutcome.BLOCKED
    ending = "blocked" if blocked else _ENDINGS[record.status]
    said = f"Background task {ending}: {_subject(record)}. {_account(record, outcome)}"
    return _notice(record, NoticeKind.TERMINAL, _terminal_key(record), said)


def follow_up(record: TaskRow, outcome: Outcome) -> Notice:
    """A second notice, for the agent's inbox, when a blocked task's notice goes to a channel."""
    said = f"Task needs follow-up: {_subject(record)}. {_account(record, outcome)}"
    return _notice(record, NoticeKind.FOLLOW_UP, f"{_terminal_key(record)}:follow-up", said)


def failure(record: TaskRow, limit: int) -> str:
    """The line that tells a session why a task ended, with the id to look the rest up by."""
    said = record.reason or record.error or record.terminal_summary or ""
    line = text.brief(text.cause(said), limit)
    return f"{line} (task {record.short_id})" if record.reason else line


def _account(record: TaskRow, outcome: Outcome) -> str:
    if record.status is Status.SUCCEEDED:
        whole = outcome.summary or record.terminal_summary or ""
        return whole if record.definition else text.visible(whole).strip()
    if record.status in (Status.FAILED, Status.LOST):
        unexplained = "Backing session disappeared." if record.status is Status.LOST else ""
        return failure(record, _REASON_LIMIT) or unexplained
    return "Its work may not have stopped." if record.stop_unconfirmed else ""


def _title(record: TaskRow) -> str:
    title = record.label or record.definition or _UNLABELLED.get(record.runtime) or record.task
    return text.brief(title, _TITLE_LIMIT)


def _subject(record: TaskRow) -> str:
    return f"{_title(record)} (run {record.run_id[:8]})" if record.run_id else _title(record)


def _key(record: TaskRow, family: str) -> str:
    if record.parent_flow_id is None:
        return f"task-{family}:{record.task_id}"
    return f"flow-{family}:{record.parent_flow_id}:{record.task_id}"


def _terminal_key(record: TaskRow) -> str:
    return f"{_key(record, 'terminal')}:{record.status}:{record.terminal_outcome or 'default'}"


def _event(record: TaskRow, kind: NoticeKind, word: str, said: str) -> Notice:
    key = f"{_key(record, 'event')}:{record.seen_at}:{word}"
    if kind is NoticeKind.PROMPT or record.seen_at <= (record.last_notified_event_at or 0):
        key += f":{record.revision}"  # the time alone may not tell it from an earlier one
    return _notice(record, kind, key, f"Background task {said}")


def _notice(record: TaskRow, kind: NoticeKind, key: str, said: str) -> Notice:
    return Notice(
        key=key,
        kind=kind,
        task_id=record.task_id,
        session_key=record.owner_key,
        scope_kind=record.scope_kind,
        origin=record.requester_origin,
        status=record.status,
        text=text.storable(said.removesuffix(" ")),
        at=record.ended_at or record.seen_at,
    )
