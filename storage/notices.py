"""Post notices in the commit that causes them, and keep them until they are received."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from creche.model import notices, text, validation
from creche.model.enums import (
    DeliveryStatus,
    NoticeKind,
    NotifyPolicy,
    Runtime,
    Scope,
    Status,
    TerminalOutcome,
)
from creche.model.notices import Notice
from creche.model.task import Origin, Outcome, Owner, TaskRow
from creche.model.transitions import Note, PlainData, Progress
from creche.model.values import digest
from creche.model.waits import Wait
from creche.storage import progress_log
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import INBOXES, OUTBOX, Transaction
from creche.storage.tasks import payloads

#: The most unreceived progress notices of one task. The oldest are dropped.
PROGRESS_BACKLOG = 20
#: The statuses of a task whose final notice no longer waits for anyone.
SETTLED = (DeliveryStatus.DELIVERED, DeliveryStatus.DISMISSED, DeliveryStatus.NOT_APPLICABLE)

COLUMNS = "key, kind, task_id, session_key, scope_kind, origin, status, text, question_id, at"
#: The notices of one task that are on their way to its channel.
OUTGOING = "task_id = ? AND channel IS NOT NULL"
OWNED = "scope_kind = ?3 AND session_key = ?4"
_POST = f"""
    INSERT INTO notices ({COLUMNS}, channel, recipient, due_at, failures, error, holder)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
"""


class Taken(NamedTuple):
    """A notice that `take_out` has removed, with what its row said of it."""

    seq: int
    failures: int
    holder: str | None
    notice: Notice


def notice_of(row: Sequence[Any]) -> Notice:
    key, kind, task_id, session_key, scope_kind, origin, status, said, question_id, at = row
    return Notice(
        key=key,
        kind=NoticeKind(kind),
        task_id=task_id,
        session_key=session_key,
        scope_kind=Scope(scope_kind),
        origin=rows.origin_of(origin),
        status=Status(status),
        text=said,
        question_id=question_id,
        at=at,
    )


def recipient_of(origin: Origin | None) -> str:
    """The name of a recipient's queue. That can outlast its notices, so it holds no address."""
    return digest.of_text(((origin and origin.to) or "").casefold())


def post(
    tx: Transaction,
    notice: Notice,
    channel: str | None,
    due_at: int | None = None,
    *,
    failures: int = 0,
    error: str | None = None,
    holder: str | None = None,
) -> None:
    """Queue a notice for a channel or else the inbox, which it leaves again at ``due_at``."""
    recipient = None
    if channel is None:
        tx.changes.notify(notice.owner, INBOXES)
    else:
        recipient, due_at = recipient_of(notice.origin), 0  # at once, even if the clock goes back
    if due_at is not None:
        tx.changes.notify(OUTBOX)
    about = (notice.key, notice.kind, notice.task_id, notice.session_key, notice.scope_kind)
    said = (rows.origin_text(notice.origin), notice.status, notice.text, notice.question_id)
    route = (channel, recipient, due_at, failures, error, holder)
    tx.append(_POST, (*about, *said, notice.at, *route))


def take_out(tx: Transaction, where: str, bindings: Sequence[Any]) -> list[Taken]:
    """Remove notices in order to `post` them again, and give them oldest first.

    A notice moves by getting a new row, since a reader sees only the rows after its cursor.
    """
    query = f"DELETE FROM notices WHERE {where} RETURNING seq, failures, holder, {COLUMNS}"
    return [
        Taken(seq, failures, holder, notice_of(row))
        for seq, failures, holder, *row in sorted(tx.write(query, bindings))
    ]


def announce_start(tx: Transaction, record: TaskRow) -> TaskRow:
    if not notices.announces_changes(record):
        return record
    resumed = record.supervised and _was_requeued(tx, record)
    return _announce_change(tx, record, notices.started(record, resumed=resumed))


def _was_requeued(db: Source, record: TaskRow) -> bool:
    """Whether its last run was cut off. The record alone cannot tell that from a retry."""
    query = """
        SELECT kind FROM history WHERE task_id = ? AND kind IN ('requeued', 'retrying')
        ORDER BY seq DESC LIMIT 1
    """
    return record.resume and list(db.execute(query, (record.task_id,))) == [("requeued",)]


def progress(
    tx: Transaction, record: TaskRow, event: Progress, *, at: int | None = None
) -> TaskRow:
    """Record progress, and announce it if the policy says so."""
    record = tx.apply(record, event, at=at)
    progress_log.trim(tx, record)
    news = event.news or event.summary
    if not (notices.announces_changes(record) and news and text.visible(news).strip()):
        return record
    tx.write(
        """
        DELETE FROM notices WHERE seq IN (
            SELECT seq FROM notices WHERE task_id = ? AND kind = 'progress' AND holder IS NULL
            AND failures = 0 ORDER BY seq DESC LIMIT -1 OFFSET ?)
        """,
        (record.task_id, PROGRESS_BACKLOG - 1),
    )
    return _announce_change(tx, record, notices.update(record, news))


def _announce_change(tx: Transaction, record: TaskRow, notice: Notice) -> TaskRow:
    post(tx, notice, notices.channel_of(record))
    latest = max(record.seen_at, record.last_notified_event_at or 0)
    return tx.adjust(record, last_notified_event_at=latest)


def ask(tx: Transaction, record: TaskRow, wait: Wait, note: str) -> None:
    """Post a prompt. No notify policy silences one, since the task would then wait for ever."""
    if record.cancel_requested_at is None:
        record = tx.adjust(record, revision=record.revision + 1)  # which is in the notice's key
        post(tx, notices.prompt(record, wait, note, tx.now), notices.channel_of(record))


def withdraw_prompts(tx: Transaction, question_ids: Sequence[str]) -> None:
    """Drop the prompts of questions that are over, if they have not been received."""
    query = "DELETE FROM notices WHERE question_id IN (SELECT value FROM json_each(?)) RETURNING 1"
    if question_ids and tx.write(query, (json.dumps(question_ids),)):
        tx.changes.notify(OUTBOX)


def announce_end(tx: Transaction, record: TaskRow, outcome: Outcome) -> TaskRow:
    if not record.owner_key:
        return tx.adjust(record, delivery_status=DeliveryStatus.NOT_APPLICABLE)
    notice, channel = notices.ended(record, outcome), notices.channel_of(record)
    _keep_summary(tx, record, outcome)
    status = DeliveryStatus.SESSION_QUEUED
    if channel is None:
        post(tx, notice, None)
    elif record.ack_timeout is not None:
        post(tx, notice, None, tx.now + validation.millis(record.ack_timeout))
    else:
        status = DeliveryStatus.PENDING
        post(tx, notice, channel)
        if record.terminal_outcome is TerminalOutcome.BLOCKED:
            post(tx, notices.follow_up(record, outcome), None)
    return tx.adjust(record, delivery_status=status, unreceived=True)


def _keep_summary(tx: Transaction, record: TaskRow, outcome: Outcome) -> None:
    """Store the final text for a redelivery, unless the record or the result has it whole."""
    # A cron run's summary may be that of its last subagent.
    is_result = outcome.result is not None and record.runtime is not Runtime.CRON
    if outcome.summary not in (None, record.terminal_summary) and not is_result:
        payloads.put(tx, record.task_id, payloads.SUMMARY, json.dumps(outcome.summary))


def in_inbox(
    db: Source, owner: Owner | None, *, after: int = 0, limit: int = -1
) -> list[tuple[int, Notice]]:
    """One owner's unacknowledged notices, or everyone's, each with its cursor."""
    index, whose = ("in_inbox", "") if owner is None else ("by_session", f"AND {OWNED}")
    found = db.execute(
        f"SELECT seq, {COLUMNS} FROM notices INDEXED BY notices_{index}"
        f" WHERE channel IS NULL AND seq > ?1 {whose} ORDER BY seq LIMIT ?2",
        (after, limit, *(owner or ())),
    )
    return [(row[0], notice_of(row[1:])) for row in found]


def receive(tx: Transaction, key: str, owner: Owner) -> None:
    """A notice has arrived, through its channel or by an ack. Saying so twice is harmless."""
    for task_id, kind, status, channel in tx.write(
        "DELETE FROM notices WHERE key = ? AND scope_kind = ? AND session_key = ?"
        " RETURNING task_id, kind, status, channel",
        (key, *owner),
    ):
        if channel is not None:
            tx.changes.notify(OUTBOX)  # the task's next notice may go
        record = tx.task(task_id)
        # If a success was corrected to a failure, receiving the first notice does not count.
        if record is not None and kind == NoticeKind.TERMINAL and status == record.status:
            mark(tx, record, DeliveryStatus.DELIVERED)


def mark(
    tx: Transaction, record: TaskRow, status: DeliveryStatus, error: str | None = None
) -> TaskRow:
    """Set a task's delivery status. ``error`` goes in its history."""
    fields: PlainData = {"delivery_status": status}
    if status in SETTLED:
        fields["unreceived"] = False
    return tx.apply(record, Note("delivery", fields, f"{status}: {error}" if error else status))


def withdraw(tx: Transaction, task_id: str) -> None:
    """Drop a task's notices, because they were dismissed or the application delivered them."""
    tx.write("DELETE FROM notices WHERE task_id = ?", (task_id,))
    tx.changes.notify(OUTBOX)


def drop_all(tx: Transaction, owner: Owner) -> None:
    """Drop every notice of an owner."""
    tx.changes.notify(OUTBOX)  # any that are being sent are called off
    for (task_id,) in dict.fromkeys(
        tx.write(
            "DELETE FROM notices WHERE scope_kind = ? AND session_key = ? RETURNING task_id", owner
        )
    ):
        record = tx.task(task_id)
        if record is not None and record.unreceived:
            mark(tx, record, DeliveryStatus.NOT_APPLICABLE, "the session was reset")


def set_policy(tx: Transaction, record: TaskRow, policy: NotifyPolicy) -> TaskRow:
    fields: PlainData = {"notify_policy": policy}
    if record.active:
        fields["last_event_at"] = max(tx.now, record.seen_at)
        # A system task is not_applicable only because it was silent.
        unheard = record.delivery_status is DeliveryStatus.NOT_APPLICABLE
        system = record.scope_kind is Scope.SYSTEM and record.owner_key
        if unheard and system and policy is not NotifyPolicy.SILENT:
            fields["delivery_status"] = DeliveryStatus.PENDING
    return tx.apply(record, Note("notify", fields, policy))
