"""The queries with which a simulation checks the promises. They bypass every cache."""

from typing import NamedTuple

from creche.model.task import TaskRow
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.journal_entries import FOR_REPLAY
from creche.storage.tasks.list_filters import NEWEST


class Change(NamedTuple):
    cursor: int
    task_id: str
    kind: str
    status: str
    detail: str | None


class Row(NamedTuple):
    """The columns of a task that the promises speak of."""

    task_id: str
    title: str
    supervised: bool
    resume: bool
    status: str
    attempt: int
    holder: str | None
    stop_unconfirmed: bool
    verdict: str | None
    notify_policy: str
    delivery_status: str
    blocked: bool
    retry_of: str | None
    #: Its attached children that have yet to end.
    active_children: int
    #: Notices of its present status that wait to be received.
    final_notices: int
    #: Notices that are addressed to anyone but its owner.
    stray_notices: int


class QuestionRow(NamedTuple):
    id: str
    name: str
    prompt: str
    is_open: bool
    answered: bool


class Answer(NamedTuple):
    """An unread signal that belongs to a question."""

    seq: int
    task_id: str
    question_id: str
    name: str
    prompt: str
    value: str


def changes(db: Source, after: int) -> list[Change]:
    query = "SELECT seq, task_id, kind, status, detail FROM history WHERE seq > ? ORDER BY seq"
    return [Change(*found) for found in db.execute(query, (after,))]


def last_cursor(db: Source) -> int:
    """The cursor of the latest change ever made, even if it has been pruned."""
    query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'history'"
    [(cursor,)] = db.execute(query)
    return int(cursor)


def fingerprint(db: Source) -> str:
    """Something that differs once a task or a flow has been made, or a host has died."""
    [(hosts, flows)] = db.execute(
        "SELECT (SELECT group_concat(host_id) FROM hosts), (SELECT max(seq) FROM flows)"
    )
    return f"{last_cursor(db)} {hosts} {flows}"


def row(db: Source, task_id: str) -> Row:
    [found] = db.execute(
        """
        SELECT task_id, coalesce(label, task), definition IS NOT NULL AND NOT remote, resume,
            status, attempt, holder, stop_unconfirmed, verdict, notify_policy, delivery_status,
            terminal_outcome IS 'blocked', retry_of,
            (SELECT count(*) FROM tasks WHERE parent_task_id = t.task_id AND attached
                AND ended_at IS NULL),
            (SELECT count(*) FROM notices WHERE task_id = t.task_id AND kind = 'terminal'
                AND status = t.status),
            (SELECT count(*) FROM notices WHERE task_id = t.task_id
                AND (session_key != t.owner_key OR scope_kind != t.scope_kind))
        FROM tasks AS t WHERE task_id = ?
        """,
        (task_id,),
    )
    return Row(*found)


def questions(db: Source, task_id: str) -> list[QuestionRow]:
    """All that a task has ever asked."""
    query = """
        SELECT wait_id, address, prompt, state = 'open', answered FROM waits
        WHERE task_id = ? AND prompt IS NOT NULL
    """
    return [QuestionRow(*found) for found in db.execute(query, (task_id,))]


def answers(db: Source) -> list[Answer]:
    query = """
        SELECT signals.seq, waits.task_id, wait_id, address, prompt, value
        FROM signals CROSS JOIN waits USING (wait_id)
        WHERE signals.wait_id IS NOT NULL AND prompt IS NOT NULL
    """
    return [Answer(*found) for found in db.execute(query)]


def journal_length(db: Source, task_id: str) -> int:
    query = f"SELECT count(*) FROM entries WHERE task_id = ? AND kind != 'plan' AND {FOR_REPLAY}"
    [(count,)] = db.execute(query, (task_id,))
    return int(count)


def held(db: Source) -> list[tuple[str, str]]:
    """Each task that a host holds, with that host."""
    return list(db.execute("SELECT task_id, holder FROM tasks WHERE holder IS NOT NULL"))


def whole_rows(db: Source) -> list[TaskRow]:
    """Every task, newest first, with the bookkeeping that a `TaskRecord` leaves out."""
    return list(rows.select(db, NEWEST))
