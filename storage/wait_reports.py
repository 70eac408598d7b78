"""Read what tasks are waiting for, for `Host.waits`, the board and the commands."""

from __future__ import annotations

import itertools
import json
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from creche.model.enums import Waiting
from creche.model.reports import waits as wording
from creche.model.reports.waits import WaitColumns, WaitReport
from creche.model.task import Owner
from creche.model.waits import Question, Wait
from creche.storage import hosts
from creche.storage.db import read_only, rows
from creche.storage.db.ledger import Ledger, Source

#: `TaskRow.unloaded`, and the condition of the index ``tasks_unloaded``.
UNLOADED = """(status = 'running' AND holder IS NULL AND waiting_on != 'lane'
    AND verdict IS NULL AND NOT remote)"""
#: Its host gave it back while it was parked, and could not leave it unloaded.
REQUEUED_PARKED = "(status = 'queued' AND waiting_on = 'lane' AND was_parked)"
#: It has waits, and none of them had ended by the time ``?1``.
NO_WAIT_ENDED = """(
    SELECT min(state = 'open' AND (deadline IS NULL OR deadline > ?1)) FROM waits
    WHERE task_id = tasks.task_id AND state IN ('open', 'over'))"""

_WIDTH = len(WaitColumns._fields)
# The first columns are worked out once for each task, however many waits it has.
_QUERY = f"""
    WITH chosen AS MATERIALIZED (
        SELECT task_id, holder, waiting_on, waiting_for, wake_at, lane, attempt,
            iif({UNLOADED} OR {REQUEUED_PARKED}, {NO_WAIT_ENDED}, FALSE), {UNLOADED},
            unreadable IS NOT NULL, paused_at IS NOT NULL,
            verdict IS NULL AND cancel_requested_at IS NULL
        FROM json_each(?2) CROSS JOIN tasks ON task_id = value
        WHERE {rows.IS_ACTIVE} AND (?3 IS NULL OR +scope_kind = ?3 AND +owner_key = ?4))
    SELECT chosen.*, seq, wait_id, kind, name, deadline, prompt, schema, created_at
    FROM chosen LEFT JOIN waits ON waits.task_id = chosen.task_id
        AND state = 'open' AND (deadline IS NULL OR deadline > ?1)
"""


def of_tasks(
    db: Source, ledger: Ledger, now: int, task_ids: Iterable[str], owner: Owner | None = None
) -> dict[str, WaitReport]:
    """A report for each id. That of a task which has ended, or is out of view, is empty."""
    ids = list(dict.fromkeys(task_ids))
    if not ids:
        return {}
    found = db.execute(_QUERY, (now, json.dumps(ids), *(owner or (None, None))))
    tasks = [list(group) for _, group in itertools.groupby(found, operator.itemgetter(0))]
    holders = {WaitColumns._make(task[0][:_WIDTH]).holder for task in tasks}
    dead = {
        host.host_id
        for host in hosts.registered(db)
        if host.host_id in holders and not read_only.is_alive(ledger, host)
    }
    active = {task[0][0]: _report(task, now, dead) for task in tasks}
    return {task_id: active.get(task_id) or WaitReport(task_id=task_id) for task_id in ids}


def _report(joined: Sequence[Sequence[Any]], now: int, dead: set[str]) -> WaitReport:
    task, answerable = WaitColumns._make(joined[0][:_WIDTH]), joined[0][_WIDTH]
    waits: dict[str, Wait] = {}
    questions = []
    open_rows = sorted(tuple(row[_WIDTH + 1 :]) for row in joined if row[_WIDTH + 1] is not None)
    for _, wait_id, kind, name, deadline, prompt, schema, asked_at in open_rows:
        on = Waiting(kind)
        if on is Waiting.CHILDREN:
            wait_id = wait_id.partition("/")[0]  # one wait has a row for each task that can end it
        waits[wait_id] = Wait(id=wait_id, on=on, name=name, deadline=deadline, prompt=prompt)
        if on is Waiting.SIGNAL and answerable:
            takes = json.loads(schema)
            questions.append(
                Question(
                    id=wait_id,
                    task_id=task.task_id,
                    name=name,
                    prompt=prompt,
                    kinds=tuple(takes["kinds"]),
                    schema=takes["schema"],
                    asked_at=asked_at,
                    deadline=deadline,
                )
            )
    since, host_dead = max((row[-1] for row in open_rows), default=None), task.holder in dead
    return wording.report(task, [*waits.values()], questions, now, since=since, host_dead=host_dead)
