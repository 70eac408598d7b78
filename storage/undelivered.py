"""What an operator does about notices that have not arrived: list, redeliver and dismiss them."""

import json

import attrs

from creche.model import notices as rules
from creche.model import text, validation
from creche.model.enums import DeliveryStatus, NotifyPolicy
from creche.model.errors import Conflict
from creche.model.notices import Notice, NoticeState, Undelivered
from creche.model.task import Outcome, Owner, TaskRow
from creche.model.transitions import Note, PlainData
from creche.storage import notices, outbox
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction
from creche.storage.tasks import payloads

#: Characters of a notice's text in a listing.
_EXCERPT = 500
#: The condition of the indexes ``notices_undelivered`` and ``notices_undelivered_by_session``.
_FOR_A_CHANNEL = "(n.due_at IS NOT NULL OR n.error IS NOT NULL)"
_FINAL = "task_id = ? AND kind = 'terminal' AND status = ?"


def page(db: Source, now: int, owner: Owner | None, *, after: int, limit: int) -> list[Undelivered]:
    """One owner's notices that a channel has yet to take, or everyone's, oldest first."""
    index, whose = ("", "") if owner is None else ("_by_session", f"AND {notices.OWNED}")
    columns = notices.COLUMNS.replace("text", f"substr(text, 1, {_EXCERPT + 1})")
    found = db.execute(
        f"""
        SELECT seq, n.channel IS NULL, holder IS NOT NULL, behind, n.due_at, failures, error,
            iif(held_until > ?5, held_until, NULL), held_for, {columns}
        FROM notices AS n INDEXED BY notices_undelivered{index}
        LEFT JOIN recipients USING (channel, recipient)
        WHERE {_FOR_A_CHANNEL} AND seq > ?1 {whose} ORDER BY seq LIMIT ?2
        """,
        (after, limit, *(owner or (None, None)), now),
    )
    listed = []
    for seq, in_inbox, sending, behind, due_at, tries, error, held_until, held_for, *row in found:
        if in_inbox:
            state = NoticeState.FAILED if due_at is None else NoticeState.UNACKNOWLEDGED
        elif sending or behind:
            state, due_at = NoticeState.SENDING if sending else NoticeState.BEHIND, None
        elif held_until is not None:
            state, due_at, error = NoticeState.HELD, max(due_at, held_until), held_for
        else:
            state = NoticeState.BACKOFF if due_at > now else NoticeState.DUE
        notice = notices.notice_of(row)
        listed.append(
            Undelivered(
                cursor=seq,
                key=notice.key,
                kind=notice.kind,
                task_id=notice.task_id,
                session_key=notice.session_key,
                origin=notice.origin,
                at=notice.at,
                excerpt=text.clip(notice.text, _EXCERPT),
                state=state,
                tries=tries,
                error=error,
                next_try_at=None if due_at is None else max(due_at, now),
            )
        )
    return listed


def redeliver(tx: Transaction, record: TaskRow) -> TaskRow:
    """Send a task's final notice again, with all its tries."""
    _require_final_notice(record, "redeliver")
    channel = rules.channel_of(record)
    # Its earlier notices that are still on their way must stay ahead of it, so they move too.
    waiting = notices.take_out(tx, notices.OUTGOING, (record.task_id,))
    waiting += notices.take_out(tx, _FINAL, (record.task_id, record.status))
    for taken in waiting:
        # A send under way keeps its hold, so that no second one starts beside it.
        notices.post(tx, taken.notice, channel, holder=taken.holder)
    if not any(rules.is_final(taken.notice, record) for taken in waiting):
        notices.post(tx, _written_again(tx, record), channel)
    if channel is not None:
        outbox.restore(tx, channel, notices.recipient_of(record.requester_origin))
    status = DeliveryStatus.SESSION_QUEUED if channel is None else DeliveryStatus.PENDING
    return tx.apply(record, Note("redelivered", {"delivery_status": status, "unreceived": True}))


def _written_again(db: Source, record: TaskRow) -> Notice:
    """The final notice, under a new key: a receiver that has seen the old one would drop it."""
    notice = rules.ended(record, Outcome(record.status, summary=_whole_summary(db, record)))
    return attrs.evolve(notice, key=f"{notice.key}:again:{record.revision}")


def _whole_summary(db: Source, record: TaskRow) -> str | None:
    """The text that ``record.terminal_summary`` has on one line, if the ledger has it."""
    for kind in (payloads.SUMMARY, payloads.RESULT):
        stored = payloads.get(db, record.task_id, kind) or ""
        if stored.startswith('"'):
            whole: str = json.loads(stored)
            if text.summary(whole) == record.terminal_summary:
                return whole
    return None


def dismiss(tx: Transaction, record: TaskRow) -> TaskRow:
    """Drop a task's notices, and record that its final one is not to be delivered."""
    _require_final_notice(record, "dismiss")
    if record.delivery_status is DeliveryStatus.DISMISSED:
        return record
    if record.delivery_status is DeliveryStatus.DELIVERED:
        raise Conflict(f"task {record.short_id} has no notice to dismiss: it was delivered")
    notices.withdraw(tx, record.task_id)
    # The notice may have been all that kept the task. Leave time to take the dismissal back.
    kept_until = max(record.cleanup_after or 0, tx.now + validation.millis(tx.settings.retention))
    fields: PlainData = {
        "delivery_status": DeliveryStatus.DISMISSED,
        "unreceived": False,
        "cleanup_after": kept_until,
    }
    return tx.apply(record, Note("delivery", fields, DeliveryStatus.DISMISSED))


def _require_final_notice(record: TaskRow, verb: str) -> None:
    unposted = record.delivery_status is DeliveryStatus.PENDING and not record.unreceived
    if record.active:
        why = f"it is still {record.status}"
    elif record.delivery_status is DeliveryStatus.NOT_APPLICABLE or not record.owner_key:
        why = "it is for nobody, or its session was reset"
    elif unposted and record.notify_policy is NotifyPolicy.SILENT:
        why = "it ended under the silent policy"
    else:
        return
    raise Conflict(f"task {record.short_id} has no final notice to {verb}: {why}")
