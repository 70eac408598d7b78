"""Notices on their way to a channel. A host holds each one while it sends it.

Each recipient of a channel has a queue of its own, and a row in ``recipients`` that says when to
look at that queue. So the backlog of a recipient that is busy or held back is never read. Triggers
in the schema bring that time forward whenever a notice becomes free to go, and `claim` puts it back
to that of the notices which are left. It can therefore be early, but never late.

A task's notices go one at a time, so that they arrive in order. The same triggers mark all but its
oldest as ``behind``.
"""

import json
from collections.abc import Iterable, Mapping

import attrs

from creche.model import text, validation
from creche.model.enums import DeliveryStatus, NoticeKind
from creche.model.notices import Notice, SendFailed
from creche.model.settings import backoff
from creche.model.task import TaskRow
from creche.storage import notices
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import OUTBOX, Transaction

#: A recipient with this many sends under way gets no more, so that it holds up nobody else.
SENDS_PER_RECIPIENT = 16
_BATCH = 256

_ITS = "channel = ?1 AND recipient = ?2"
_QUEUE = f"FROM notices WHERE {_ITS} AND holder IS NULL AND NOT behind"
_NOT_BUSY = """
    FROM recipients WHERE channel = ?1 AND ready_at IS NOT NULL
    AND recipient NOT IN (SELECT value FROM json_each(?2))
"""
_UNACKNOWLEDGED = "FROM notices INDEXED BY notices_due WHERE channel IS NULL AND due_at IS NOT NULL"

#: The channels that can take a send, each with how many are under way to each recipient.
Room = Mapping[str, Mapping[str, int]]


@attrs.frozen(eq=False)
class PendingSend:
    """A notice that this host has claimed, for one attempt to send it."""

    notice: Notice
    channel: str
    recipient: str
    #: The notice's row. A redelivery gives it a new one, which this attempt cannot fail.
    seq: int
    #: How many earlier attempts have failed.
    failures: int
    task: TaskRow


def next_due(db: Source, room: Room) -> int | None:
    """When `claim` next has something to do."""
    times: list[int] = [
        at for (at,) in db.execute(f"SELECT due_at {_UNACKNOWLEDGED} ORDER BY due_at LIMIT 1")
    ]
    for channel, under_way in room.items():
        query = f"SELECT ready_at {_NOT_BUSY} ORDER BY ready_at LIMIT 1"
        times += [at for (at,) in db.execute(query, (channel, _busy(under_way)))]
    return min(times, default=None)


def _busy(under_way: Mapping[str, int]) -> str:
    return json.dumps([to for to, count in under_way.items() if count >= SENDS_PER_RECIPIENT])


def claim(tx: Transaction, room: Room, until: int) -> list[PendingSend]:
    """Take a batch of the notices that are due by ``until``."""
    _forward_unacknowledged(tx, until)
    sends: list[PendingSend] = []
    for channel, under_way in room.items():
        ready = tx.execute(
            f"SELECT recipient, gone {_NOT_BUSY} AND ready_at <= ?3 ORDER BY ready_at LIMIT ?4",
            (channel, _busy(under_way), until, _BATCH),
        )
        left = _BATCH
        for recipient, gone in list(ready):
            most = SENDS_PER_RECIPIENT - under_way.get(recipient, 0)
            taken = _take(tx, channel, recipient, until, most)
            if gone is None:
                sends += taken
            else:
                for send in taken:
                    divert(tx, send, DeliveryStatus.FAILED, f"not sent, because {gone}", tries=0)
            if (left := left - len(taken)) <= 0:
                break
    return sends


def _forward_unacknowledged(tx: Transaction, until: int) -> None:
    """A notice that the agent has not acknowledged in time leaves the inbox for its channel."""
    due = f"seq IN (SELECT seq {_UNACKNOWLEDGED} AND due_at <= ? ORDER BY due_at LIMIT {_BATCH})"
    for taken in notices.take_out(tx, due, (until,)):
        notice = taken.notice
        assert notice.origin is not None
        notices.post(tx, notice, notice.origin.channel)
        if (record := tx.task(notice.task_id)) and record.status == notice.status:
            notices.mark(tx, record, DeliveryStatus.PENDING, "not acknowledged in time")


def _take(
    tx: Transaction, channel: str, recipient: str, until: int, most: int
) -> list[PendingSend]:
    """Claim the front of one recipient's queue. Any time for which it was held back is over."""
    whose = (channel, recipient)
    claimed = tx.write(
        "UPDATE notices SET holder = ?3"
        f" WHERE seq IN (SELECT seq {_QUEUE} AND due_at <= ?4 ORDER BY due_at, seq LIMIT ?5)"
        f" RETURNING seq, failures, {notices.COLUMNS}",
        (*whose, tx.host, until, most),
    )
    tx.write(
        "UPDATE recipients SET held_until = NULL, held_for = NULL,"
        f" due_at = (SELECT min(due_at) {_QUEUE}) WHERE {_ITS}",
        whose,
    )
    tx.write(f"DELETE FROM recipients WHERE {_ITS} AND due_at IS NULL AND gone IS NULL", whose)
    return [
        PendingSend(notice, channel, recipient, seq, failures, task)
        for seq, failures, *row in sorted(claimed)
        if (task := tx.task((notice := notices.notice_of(row)).task_id))
    ]


def outstanding(db: Source, keys: Iterable[str]) -> set[str]:
    """Which of these notices are still there to be sent."""
    query = "SELECT key FROM notices WHERE key IN (SELECT value FROM json_each(?))"
    return {key for (key,) in db.execute(query, (json.dumps([*keys]),))}


def release(tx: Transaction, keep: Iterable[str]) -> None:
    """Let go of the notices that this host holds, but for those that it is sending."""
    tx.write(
        "UPDATE notices SET holder = NULL"
        " WHERE holder = ? AND key NOT IN (SELECT value FROM json_each(?))",
        (tx.host, json.dumps([*keep])),
    )


def fail(tx: Transaction, send: PendingSend, failure: SendFailed, *, last: bool) -> None:
    """A send failed. It is to be tried again later, unless that was its ``last`` try."""
    settings, failures, error = tx.settings, send.failures + 1, text.detail(str(failure))
    pause = backoff(failures, settings.send_backoff, settings.max_send_backoff)
    due_at = tx.now + validation.millis(max(pause, failure.retry_after or 0))
    if failure.hold_recipient:
        _hold(tx, send, error, until=None if failure.final else due_at)
        due_at = 0  # it stays at the front, so the next pause is longer if it is refused again
    if last:
        divert(tx, send, DeliveryStatus.FAILED, error, tries=1)
    elif _let_go(tx, send):
        tx.write(
            "UPDATE notices SET failures = ?, error = ?, due_at = ? WHERE seq = ?",
            (failures, error, due_at, send.seq),
        )


def _hold(tx: Transaction, send: PendingSend, error: str, *, until: int | None) -> None:
    """Send a recipient nothing before ``until``, or with ``None``, before `restore`."""
    whose = (send.channel, send.recipient)
    tx.write("INSERT OR IGNORE INTO recipients (channel, recipient) VALUES (?, ?)", whose)
    if until is None:
        change = "gone = ?3, held_until = ?4, held_for = NULL WHERE"
    else:
        change = "held_for = ?3, held_until = ?4 WHERE coalesce(held_until, 0) < ?4 AND"
    tx.write(f"UPDATE recipients SET {change} {_ITS}", (*whose, error, until))


def restore(tx: Transaction, channel: str, recipient: str) -> None:
    """Send again to a recipient that was gone."""
    tx.write(f"UPDATE recipients SET gone = NULL WHERE {_ITS}", (channel, recipient))


def _let_go(tx: Transaction, send: PendingSend) -> bool:
    """Release a notice. Gives whether it has been neither dropped nor redelivered meanwhile."""
    tx.changes.notify(OUTBOX)
    query = "UPDATE notices SET holder = NULL WHERE key = ? AND holder = ? RETURNING seq"
    return tx.write(query, (send.notice.key, tx.host)) == [(send.seq,)]


def divert(
    tx: Transaction, send: PendingSend, status: DeliveryStatus, error: str, *, tries: int
) -> None:
    """After ``tries`` more, move a notice to the inbox, with those that wait behind it."""
    if not _let_go(tx, send):
        return
    moved = notices.take_out(tx, notices.OUTGOING, (send.notice.task_id,))
    for taken in moved:
        failures = taken.failures + (tries if taken.seq == send.seq else 0)
        notices.post(tx, taken.notice, None, failures=failures, error=error)
    record = tx.task(send.notice.task_id)
    if record is not None and any(taken.notice.kind is NoticeKind.TERMINAL for taken in moved):
        notices.mark(tx, record, status, error)
