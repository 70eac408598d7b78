"""Values sent to a task from outside, each to one wait.

A signal is a row. Its ``wait_id`` is the wait that it belongs to; with none, it is in the queue of
its name. `send` addresses it, `listen` is how a wait finds it, and `take` deletes it in the commit
that journals it.

A wait with no prompt takes the oldest signal of its name. A wait with a prompt is a question, and
takes only what was meant for it: an answer to its id, or a signal by name for as long as the task
has asked just this one thing under that name. It never takes one sent with ``may_answer=False``.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from creche.model import text
from creche.model.errors import Conflict, InvalidInput, NotFound
from creche.model.ids import SHORT
from creche.model.task import Owner, TaskRow
from creche.model.transitions import Note, Signalled
from creche.model.values.codec import plain_text
from creche.model.waits import Question, Wait
from creche.storage import notices, waits
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.db.schema import format_1_wait_id
from creche.storage.db.transaction import Transaction

MAX_UNREAD = 1000
#: How many open questions an error lists, and how much of each prompt.
_LISTED, _WORDS = 10, 80

#: A task that can still be answered.
_LISTENING = "ended_at IS NULL AND verdict IS NULL AND cancel_requested_at IS NULL"
#: The unanswered waits for a signal, at the time ``?1``.
ASKING = f"""
    waits CROSS JOIN tasks USING (task_id)
    WHERE kind = 'signal' AND {waits.IS_OPEN} AND {_LISTENING}
"""


class Signal(NamedTuple):
    seq: int
    value: str


def questions(
    db: Source,
    now: int,
    *,
    task_id: str | None = None,
    owner: Owner | None = None,
    prompted: bool = False,
    start: int = 0,
    limit: int = -1,
) -> list[Question]:
    """The waits that a signal sent now would answer, oldest first: a task's, an owner's or all."""
    which = "prompt IS NOT NULL" if prompted else "TRUE"
    if task_id is not None:
        return _questions(db, now, f"{which} AND waits.task_id = ?2", (task_id,), limit, start)
    if owner is not None:
        which += " AND scope_kind = ?2 AND owner_key = ?3"
    return _questions(db, now, which, owner or (), limit, start)


def _questions(
    db: Source, now: int, which: str, given: Sequence[Any], limit: int, start: int = 0
) -> list[Question]:
    query = f"""
        SELECT wait_id, task_id, name, prompt, schema, waits.created_at, deadline
        FROM {ASKING} AND {which} ORDER BY waits.seq LIMIT {limit} OFFSET {start}
    """
    return [
        Question(
            id=wait_id,
            task_id=task_id,
            name=name,
            prompt=prompt,
            kinds=tuple((takes := json.loads(schema))["kinds"]),
            schema=takes["schema"],
            asked_at=asked_at,
            deadline=deadline,
        )
        for wait_id, task_id, name, prompt, schema, asked_at, deadline in db.execute(
            query, (now, *given)
        )
    ]


def by_id(db: Source, now: int, token: str, owner: Owner | None) -> Question:
    """The open question with this id or short id."""
    whose = "" if owner is None else "AND +scope_kind = ?2 AND +owner_key = ?3"
    found = list(
        db.execute(
            f"""
            SELECT wait_id FROM waits INDEXED BY waits_by_short_id CROSS JOIN tasks USING (task_id)
            WHERE kind = 'signal' AND substr(wait_id, -{SHORT}) = lower(substr(?1, -{SHORT}))
            AND (wait_id IN (?1, lower(?1)) OR length(?1) = {SHORT}) {whose} LIMIT 2
            """,
            (token, *(owner or ())),
        )
    )
    if not found:
        raise NotFound(f"Question not found: {token}")
    if len(found) > 1:
        raise InvalidInput(f"the short id {token} is ambiguous; use the question's whole id")
    if asked := _questions(db, now, "wait_id = ?2", found[0], 1):
        return asked[0]
    raise Conflict(
        f"question {token} is no longer asked; it has been answered, or its wait is over"
    )


def addressee(
    db: Source, now: int, task: TaskRow, name: str, answering: str | None
) -> Question | None:
    """The wait that a signal sent now is for. ``None`` if it is for the queue of its name."""
    if task.definition is None:
        raise Conflict(f"task {task.short_id} runs elsewhere, so it takes no signals")
    if not task.active or task.verdict is not None:
        raise Conflict(f"task {task.short_id} has ended, so the signal {name!r} came too late")
    named, given = "waits.task_id = ?2 AND address = ?3", (task.task_id, name.casefold())
    if answering is not None:
        chosen = "wait_id IN (?4, ?5) AND +waits.task_id = ?2 AND +address = ?3"
        ids = answering, format_1_wait_id(task.task_id, answering)
        if found := _questions(db, now, chosen, (*given, *ids), 1):
            return found[0]
        raise Conflict(
            f"task {task.short_id} no longer asks that question of the signal {name!r}; "
            "it has been answered, or its wait is over"
        )
    oldest = next(iter(_questions(db, now, named, given, 1)), None)
    if oldest is not None and oldest.prompt is None:
        return oldest
    if not _has_asked_otherwise(
        db, task.task_id, name, oldest and oldest.id, oldest and oldest.prompt
    ):
        return oldest
    raise Conflict(_ambiguity(task, name, _questions(db, now, named, given, _LISTED)))


def _has_asked_otherwise(
    db: Source, task_id: str, name: str, wait_id: str | None, prompt: str | None
) -> bool:
    """Whether the task has asked another question under this name. A reminder is not one."""
    query = """
        SELECT 1 FROM waits WHERE address = ? AND task_id = ? AND prompt IS NOT NULL
        AND wait_id IS NOT ? AND (prompt IS NOT ? OR answered OR state = 'open')
    """
    return rows.exists(db, query, (name.casefold(), task_id, wait_id, prompt))


def _ambiguity(task: TaskRow, name: str, asked: Sequence[Question]) -> str:
    if not asked:
        return (
            f"task {task.short_id} has no open question under the name {name!r}; what it asked "
            "has been answered, or its wait is over"
        )
    listed = "; ".join(f'{q.short_id} "{text.brief(q.prompt or "", _WORDS)}"' for q in asked)
    return (
        f"task {task.short_id} has asked more than one thing under the name {name!r}, so a signal "
        f"by name could go astray; answer a question by its id. Open: {listed}"
    )


def send(
    tx: Transaction,
    task: TaskRow,
    name: str,
    value: str,
    to: Question | None,
    via: str,
    *,
    may_answer: bool,
) -> None:
    """Store a signal. ``to`` is the wait that `addressee` chose in this transaction."""
    if to is None:
        query = "SELECT count(*) FROM signals WHERE task_id = ? AND wait_id IS NULL"
        [(count,)] = tx.execute(query, (task.task_id,))
        if count >= MAX_UNREAD:
            raise Conflict(f"task {task.short_id} has {count} unread signals, which is the limit")
    tx.write(
        """
        INSERT INTO signals (task_id, name, sent_at, wait_id, value, may_answer)
        VALUES (?, ?, ?, ?, ?, ?)
        """,
        (task.task_id, name.casefold(), tx.now, to and to.id, value, may_answer),
    )
    if to is not None and to.prompt is not None:
        shown = plain_text(value)
        which = f"{to.name} ({to.short_id})"
        # Among several open questions, the order of the history does not say which this was.
        if len(questions(tx, tx.now, task_id=task.task_id, prompted=True, limit=2)) > 1:
            which += f' "{text.brief(to.prompt, _WORDS)}"'
        tx.apply(task, Signalled("answered", f"{which}, through {via}: {shown}"))
    else:
        tx.apply(task, Signalled("signal", f"{name}, through {via}"))
    if to is not None:
        _mark_answered(tx, to.id)
        waits.wake(tx, task)


def keep_key(tx: Transaction, task: TaskRow, key: str, fingerprint: str) -> None:
    tx.write("INSERT INTO signal_keys VALUES (?, ?, ?)", (task.task_id, key, fingerprint))


def is_repeat(db: Source, task: TaskRow, key: str, fingerprint: str, *, in_session: bool) -> bool:
    """Whether this signal has been sent under ``key``: to the task, or to any of its session's."""
    whose = "scope_kind = ?3 AND owner_key = ?4" if in_session else "task_id = ?2"
    query = f"""
        SELECT fingerprint FROM signal_keys CROSS JOIN tasks USING (task_id)
        WHERE signal_keys.key = ?1 AND {whose} LIMIT 1
    """
    found = list(db.execute(query, (key, task.task_id, *(task.owner if in_session else ()))))
    if found and found != [(fingerprint,)]:
        raise Conflict(
            f"the key {key!r} belongs to another signal of task {task.short_id}; "
            "give each signal a key of its own"
        )
    return bool(found)


def _mark_answered(tx: Transaction, wait_id: str) -> None:
    tx.write("UPDATE waits SET state = 'over', answered = TRUE WHERE wait_id = ?", (wait_id,))
    notices.withdraw_prompts(tx, [wait_id])


def listen(
    tx: Transaction, task: TaskRow, wait: Wait, takes: str, *, alone: bool, note: str = ""
) -> Signal | bool:
    """Open a wait, unless it is open. Gives its signal or, with none, whether one can still come.

    Args:
        takes: The ``kinds`` and the ``schema`` of the values that it takes, as JSON.
        alone: No other branch could be about to ask under the same name.
        note: To add to the prompt, if that is sent.
    """
    assert wait.name is not None
    before = list(tx.execute("SELECT state FROM waits WHERE wait_id = ?", (wait.id,)))
    task = waits.open_wait(tx, task, wait, wait.name.casefold(), takes)
    found = list(tx.execute("SELECT seq, value FROM signals WHERE wait_id = ?", (wait.id,)))
    if not found and (
        wait.prompt is None
        or (alone and not _has_asked_otherwise(tx, task.task_id, wait.name, wait.id, wait.prompt))
    ):
        found = _claim_oldest(tx, task.task_id, wait.name, wait)
    if found:
        _mark_answered(tx, wait.id)
        return Signal(*found[0])
    in_time = wait.deadline is None or tx.now < wait.deadline
    tx.write(
        "UPDATE waits SET state = ?, answered = FALSE, schema = ? WHERE wait_id = ?",
        ("open" if in_time else "over", takes, wait.id),
    )
    if in_time and wait.prompt is not None and before != [("open",)]:
        notices.ask(tx, tx.latest(task), wait, note)
    return in_time


def _claim_oldest(tx: Transaction, task_id: str, name: str, wait: Wait | Question) -> list[Any]:
    return tx.write(
        """
        UPDATE signals SET wait_id = ? WHERE seq = (
            SELECT min(seq) FROM signals WHERE task_id = ? AND name = ? AND wait_id IS NULL
            AND sent_at <= coalesce(?, sent_at) AND (may_answer OR ?))
        RETURNING seq, value
        """,
        (wait.id, task_id, name.casefold(), wait.deadline, wait.prompt is None),
    )


def take(tx: Transaction, signals: Sequence[Signal]) -> set[int]:
    """Delete signals that have been read. Gives those of them that were there."""
    query = "DELETE FROM signals WHERE seq IN (SELECT value FROM json_each(?)) RETURNING seq"
    return {seq for (seq,) in tx.write(query, (json.dumps([seq for seq, _ in signals]),))}


def take_queued(tx: Transaction, signals: Sequence[Signal]) -> set[int]:
    """Like `take`, but it leaves any signal that a wait has claimed since it was read."""
    query = """
        DELETE FROM signals WHERE seq IN (SELECT value FROM json_each(?)) AND wait_id IS NULL
        RETURNING seq
    """
    return {seq for (seq,) in tx.write(query, (json.dumps([seq for seq, _ in signals]),))}


def reject(tx: Transaction, task: TaskRow, signal: Signal, why: str) -> None:
    if take(tx, [signal]):
        tx.apply(task, Note("signal_rejected", detail=why))


def pass_on(tx: Transaction, task: TaskRow, name: str) -> None:
    """Give a signal that one wait left unread to another wait of that name with no prompt."""
    plain = "waits.task_id = ?2 AND address = ?3 AND prompt IS NULL"
    for wait in _questions(tx, tx.now, plain, (task.task_id, name.casefold()), 1):
        if _claim_oldest(tx, task.task_id, name, wait):
            _mark_answered(tx, wait.id)
            tx.apply(task, Signalled("signal", name))


def answered(db: Source, task_id: str) -> list[tuple[str, Signal]]:
    """Each wait of a task that has a signal to read, with that signal."""
    query = "SELECT wait_id, seq, value FROM signals WHERE task_id = ? AND wait_id IS NOT NULL"
    return [(wait_id, Signal(*signal)) for wait_id, *signal in db.execute(query, (task_id,))]


def sent_at(db: Source, task_id: str) -> dict[str, int]:
    """When each signal that a wait of the task has yet to read was sent, by the wait's id."""
    query = "SELECT wait_id, sent_at FROM signals WHERE task_id = ? AND wait_id IS NOT NULL"
    return dict(db.execute(query, (task_id,)))


def queued(db: Source, task_id: str, name: str) -> list[Signal]:
    """The signals of a name that no wait has, oldest first."""
    query = """
        SELECT seq, value FROM signals WHERE task_id = ? AND name = ? AND wait_id IS NULL
        ORDER BY seq
    """
    return [Signal(*found) for found in db.execute(query, (task_id, name.casefold()))]
