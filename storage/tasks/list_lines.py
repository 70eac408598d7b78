"""The lines of `creche list` and `creche watch`, which are far cheaper to read than records."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from creche.model.enums import TERMINAL, Runtime, Status
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.tasks.list_filters import Filter

#: More characters than a line has room for.
_LINE = 500
#: The most kinds of row that are remembered as readable.
_REMEMBERED = 10_000


class TaskLine(NamedTuple):
    """Some of a task's fields, as they are stored: a word equals its enum, but is a plain str."""

    task_id: str
    runtime: str
    status: str
    terminal_outcome: str | None
    delivery_status: str
    run_id: str | None
    child_session_key: str | None
    parent_task_id: str | None
    parent_flow_id: str | None
    created_at: int
    ended_at: int | None
    requester_origin: str | None
    #: Its label, or else what was asked for.
    title: str
    #: How it ended, or else its progress.
    news: str | None


_COLUMNS = f"""
    {", ".join(TaskLine._fields[:-2])},
    substr(coalesce(label, task), 1, {_LINE}),
    substr(coalesce(error, terminal_summary, progress_summary), 1, {_LINE})
"""


def listing(db: Source, which: Filter, limit: int | None = None) -> list[TaskLine]:
    return list(each(db, which, limit))


def each(db: Source, which: Filter, limit: int | None) -> Iterator[TaskLine]:
    return itertools.islice(_select(db, *which.clauses()), limit)


def tallies(db: Source, which: Filter) -> list[tuple[Status, Runtime, int]]:
    """How many tasks have the filter's status and runtime. It reads none of them."""
    query = """
        SELECT status, runtime, tasks FROM tallies
        WHERE status = coalesce(?, status) AND runtime = coalesce(?, runtime)
    """
    found = db.execute(query, (which.status, which.runtime))
    return [(Status(status), Runtime(runtime), count) for status, runtime, count in found]


def by_id(db: Source, task_id: str) -> TaskLine | None:
    return next(_select(db, "WHERE task_id = ?", (task_id,)), None)


def just_ended(db: Source, *, since: int, limit: int) -> list[TaskLine]:
    """The tasks that have ended since a time, the last first."""
    latest = """
        INDEXED BY tasks_by_end WHERE status = ? AND ended_at >= ? AND cleanup_after IS NOT NULL
        ORDER BY ended_at DESC LIMIT ?
    """
    found = [
        task for status in sorted(TERMINAL) for task in _select(db, latest, (status, since, limit))
    ]
    return sorted(found, key=lambda task: -(task.ended_at or 0))[:limit]


def tasks_in(db: Source, flow_ids: Sequence[str]) -> list[tuple[int, int]]:
    """For each flow, how many of its tasks are active, and how many it has."""
    query = f"""
        SELECT count(seq) FILTER (WHERE {rows.IS_ACTIVE}), count(seq) FROM json_each(?) AS flow
        LEFT JOIN tasks ON parent_flow_id = value AND parent_flow_id != task_id
            OR task_id = value AND parent_flow_id = task_id
        GROUP BY flow.key ORDER BY flow.key
    """
    return list(db.execute(query, (json.dumps(flow_ids),)))


def open_flows(db: Source, *, limit: int) -> list[str]:
    """Open managed flows, by id: a few of each status, those that changed last."""
    query = """
        SELECT flow_id FROM flows WHERE status = ?
        ORDER BY coalesce(ended_at, updated_at) DESC LIMIT ?
    """
    statuses = ("blocked", "waiting", "running", "queued")
    return [found for status in statuses for (found,) in db.execute(query, (status, limit))]


def _select(db: Source, clauses: str, bindings: Sequence[Any]) -> Iterator[TaskLine]:
    """Skips unreadable rows, as `rows.select` does. Of rows with the same words, it checks one."""
    sound: set[object] = set()
    for task in map(
        TaskLine._make, db.execute(f"SELECT {_COLUMNS} FROM tasks {clauses}", bindings)
    ):
        kind = task.runtime, task.status, task.delivery_status, task.requester_origin
        if kind in sound or any(rows.select(db, "WHERE task_id = ?", (task.task_id,))):
            if len(sound) == _REMEMBERED:
                sound.clear()
            sound.add(kind)
            yield task
