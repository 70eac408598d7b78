"""The audit, the status and the board. Each only reads, and needs no open host."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping

import attrs

from creche.model import session_keys
from creche.model.enums import ACTIVE, Runtime, Scope, Status
from creche.model.errors import StorageError
from creche.model.flows import mirror
from creche.model.reports import audit as rules
from creche.model.reports import board as wording
from creche.model.reports import status as statuses
from creche.model.reports.audit import (
    Abilities,
    AuditCode,
    Finding,
    FindingKind,
    Links,
    Severity,
    Signs,
)
from creche.model.reports.status import LISTED, StatusReport, Summary
from creche.model.settings import Settings
from creche.model.task import Owner, TaskRecord
from creche.model.validation import millis
from creche.storage import flows, host_locks, hosts, usage_reports, wait_reports
from creche.storage.db import rows
from creche.storage.db.ledger import Ledger, Source
from creche.storage.tasks.retention import IRREGULAR
from creche.storage.wait_reports import NO_WAIT_ENDED, REQUEUED_PARKED, UNLOADED

_SEEN = "coalesce(last_event_at, started_at, created_at)"
# An unloaded task that has been woken is still `running` while it waits its turn.
_WOKEN = "waiting_on = 'lane' AND holder IS NULL AND status = 'running' AND NOT remote"
_IN_QUEUE = f"(status = 'queued' OR {_WOKEN})"
_NEEDS_HOST = f"({_IN_QUEUE} AND verdict IS NULL OR {UNLOADED})"
# No retention is shorter than ?3 allows for, and the time of a task's end has an index.
_PAST_RETENTION = f"cleanup_after <= ?4 AND coalesce(ended_at, {_SEEN}) <= ?3"
_PARKED = f"""(CASE
    WHEN {REQUEUED_PARKED} THEN {NO_WAIT_ENDED}
    WHEN {_IN_QUEUE} THEN waiting_on != 'lane'
    ELSE waiting_on IS NOT NULL
END IS TRUE)"""
# The fields of `Signs`, in order. This takes the values of `_deadlines`.
_SIGNS = f"""
    status,
    {_PARKED},
    {_IN_QUEUE} IS TRUE,
    iif({_NEEDS_HOST} AND NOT remote, definition, NULL),
    iif({_NEEDS_HOST}, lane, NULL),
    holder,
    CASE
        WHEN {_IN_QUEUE} THEN {_SEEN} <= ?1
        WHEN status = 'running' THEN {_SEEN} <= ?2
        WHEN status = 'lost' THEN {_PAST_RETENTION}
    END IS TRUE,
    delivery_status = 'failed' AND notify_policy != 'silent',
    cleanup_after IS NULL,
    stop_unconfirmed,
    (started_at < created_at) IS TRUE,
    (ended_at < started_at) IS TRUE,
    ended_at IS NOT NULL,
    unreadable IS NOT NULL AND ended_at IS NULL
"""
_WIDTH = len(Signs._fields)
_ACTIVE = "status IN ('queued', 'running') AND status != 'succeeded'"
_LOST = f"status = 'lost' AND cleanup_after IS NOT NULL AND NOT {IRREGULAR}"
_REPORTED = f"(definition IS NULL OR remote) AND {rows.IS_ACTIVE}"
_RUNNING_UNHELD = "status = 'running' AND holder IS NULL"
_RUNNING_HERE = f"{_RUNNING_UNHELD} AND definition IS NOT NULL AND NOT remote"
# The tasks that a status looks at. Each is a range of its index, and they do not overlap.
_WATCHED = (
    ("tasks_by_status", "status = 'queued' AND status != 'succeeded'"),
    ("tasks_by_holder", "holder IS NOT NULL"),
    ("tasks_reported", f"{_REPORTED} AND {_RUNNING_UNHELD}"),
    ("tasks_ready", _WOKEN),
    ("tasks_irregular", f"{IRREGULAR} AND {_RUNNING_HERE} AND waiting_on IS NOT 'lane'"),
    ("tasks_irregular", f"{IRREGULAR} AND NOT {rows.IS_ACTIVE}"),
    ("tasks_by_end", f"{_LOST} AND ended_at <= ?3 AND +cleanup_after <= ?4"),
    ("tasks_by_end", f"{_LOST} AND ended_at IS NULL"),
)
# This takes the values of `_window`.
_JUST_ENDED = "ended_at >= ?2 AND cleanup_after IS NOT NULL AND +cleanup_after > ?1"
_RECENT = f"status IN ('succeeded', 'failed', 'timed_out', 'cancelled', 'lost') AND {_JUST_ENDED}"


def audit(db: Source, now: int, settings: Settings, ledger: Ledger) -> list[Finding]:
    """Everything that is wrong, the worst first. This goes through the whole ledger."""
    return rules.in_order(
        itertools.chain(
            _audit_tasks(db, now, settings, live_hosts(db, ledger)), _audit_flows(db, now, settings)
        )
    )


def summary(db: Source) -> Summary:
    [(blocked,)] = db.execute("SELECT count(*) FROM tasks WHERE terminal_outcome = 'blocked'")
    tallies = db.execute("SELECT status, runtime, tasks FROM tallies")
    return statuses.tally(((Status(s), Runtime(runtime), n) for s, runtime, n in tallies), blocked)


def status(db: Source, now: int, settings: Settings, ledger: Ledger) -> StatusReport:
    """The counts and the snapshot, without reading uneventful tasks: ended ones, or unloaded."""
    live, totals = live_hosts(db, ledger), summary(db)
    every_sign = ", ".join(str(column + 1) for column in range(_WIDTH))
    counts = [
        (severity, code, count)
        for index, watched in _WATCHED
        for *signs, count in db.execute(
            f"""
            SELECT {_SIGNS}, count(*) FROM tasks INDEXED BY {index} WHERE {watched}
            GROUP BY {every_sign}
            """,
            _deadlines(now, settings),
        )
        for severity, code, _ in rules.task_problems(Signs(*signs), live)
        if (severity, code) != (Severity.WARN, AuditCode.LOST)
    ]
    counts += _count_stranded(db, live)
    overdue = sum(count for _, code, count in counts if code is AuditCode.LOST)
    retained = max(0, totals.by_status[Status.LOST] - overdue)
    found = rules.tally(FindingKind.TASK, [*counts, (Severity.WARN, AuditCode.LOST, retained)])
    report = statuses.report(totals, found, retained, _current(db, now, settings))
    named = filter(None, (*report.active, *report.recent, report.focus))
    return attrs.evolve(
        report,
        usage=usage_reports.of_owner(db, None),
        task_usage=usage_reports.of_tasks(db, (task.task_id for task in named)),
    )


def _count_stranded(
    db: Source, live: Mapping[str, Abilities]
) -> Iterator[tuple[Severity, AuditCode, int]]:
    """The unloaded tasks that no live host could take, but for those that `_WATCHED` has.

    It takes one step in the index for each definition and lane, and counts only where one is wrong.
    """
    unloaded = f"FROM tasks INDEXED BY tasks_unloaded WHERE {UNLOADED}"
    irregular = f"FROM tasks INDEXED BY tasks_irregular WHERE {IRREGULAR} AND {UNLOADED}"
    alike = "definition = ?1 AND lane = ?2"

    def each(column: str, condition: str = "TRUE", *given: str) -> Iterator[str]:
        following, value = f"SELECT min({column}) {unloaded} AND {condition} AND {column} > ?", ""
        while (value := next(iter(db.execute(following, (*given, value))))[0]) is not None:
            yield value

    for definition in each("definition"):
        for lane in each("lane", "definition = ?", definition):
            for severity, code, _ in rules.placement_problems(definition, lane, live):
                [(count,)] = db.execute(
                    f"SELECT (SELECT count(*) {unloaded} AND {alike})"
                    f" - (SELECT count(*) {irregular} AND {alike})",
                    (definition, lane),
                )
                yield severity, code, count


def board(db: Source, now: int, settings: Settings, ledger: Ledger, owner: Owner) -> str:
    window, spent = _window(now, settings), usage_reports.of_owner(db, owner)
    own = f"WHERE scope_kind = ?3 AND owner_key = ?4 AND ({rows.IS_ACTIVE} OR {_JUST_ENDED})"
    [(active, total)] = db.execute(
        f"SELECT sum({rows.IS_ACTIVE}), count(*) FROM tasks {own}", (*window, *owner)
    )
    if total:
        order = f"ORDER BY {rows.IS_ACTIVE} DESC, created_at DESC, seq DESC LIMIT ?5"
        tasks = list(rows.select(db, f"{own} {order}", (*window, *owner, wording.ENTRIES)))
        found = wait_reports.of_tasks(db, ledger, now, (task.task_id for task in tasks))
        waiting = {task_id: report.description for task_id, report in found.items()}
        usage = usage_reports.of_tasks(db, waiting)
        return wording.listing(tasks, waiting, usage, wording.Counts(active, total), spent, now)
    agent = session_keys.agent_of(owner.key) if owner.scope is Scope.SESSION else None
    count = "SELECT count(*) FROM tasks WHERE agent_id = ?3 AND"
    [(active, recent)] = db.execute(
        f"SELECT ({count} {_ACTIVE}), ({count} {_RECENT})", (*window, agent)
    )
    return wording.all_clear(wording.Counts(active, active + recent), spent)


def _deadlines(now: int, settings: Settings) -> tuple[int, ...]:
    shortest = min(settings.lost_retention, settings.retention)
    windows = (settings.stale_queued, settings.stale_running, shortest, 0)
    return tuple(now - millis(window) for window in windows)


def _window(now: int, settings: Settings) -> tuple[int, int]:
    return now, now - millis(settings.recent)


def live_hosts(db: Source, ledger: Ledger) -> dict[str, Abilities]:
    return {
        host.host_id: Abilities(host.definitions, host.lanes)
        for host in hosts.registered(db)
        if host_locks.is_alive(ledger, host)
    }


def _current(db: Source, now: int, settings: Settings) -> Iterator[TaskRecord]:
    """The latest few tasks of each status, among those that are active or have just ended."""
    for status in Status:
        if status in ACTIVE:
            newest = "status != 'succeeded' ORDER BY created_at DESC, seq DESC"
            yield from rows.select_public(
                db, f"WHERE status = '{status}' AND {newest} LIMIT {LISTED}"
            )
        else:
            latest = f"WHERE status = '{status}' AND {_JUST_ENDED} ORDER BY ended_at DESC"
            yield from rows.select_public(db, f"{latest} LIMIT {LISTED}", _window(now, settings))


def _audit_tasks(
    db: Source, now: int, settings: Settings, live: Mapping[str, Abilities]
) -> Iterator[Finding]:
    query = f"""
        SELECT {_SIGNS}, {rows.COLUMNS} FROM tasks
        WHERE {rows.IS_ACTIVE} OR status = 'lost' OR {IRREGULAR}
            OR started_at < created_at OR ended_at < started_at
            OR terminal_outcome = 'blocked' AND heads_flow
            OR {_UNKNOWN_WORD} OR requester_origin IN (SELECT value FROM json_each(?5))
    """
    for row in db.execute(query, (*_deadlines(now, settings), json.dumps(_bad_origins(db)))):
        try:
            task = rows.task_of(row[_WIDTH:])
        except StorageError as error:
            yield rules.unreadable(FindingKind.TASK, row[_WIDTH], str(error))
            continue
        for problem in rules.task_problems(Signs(*row[:_WIDTH]), live):
            yield rules.task_finding(task.public(), problem, now)
        if task.heads_flow and (task.active or task.terminal_outcome):
            links = Links(True, task.active, blocker=True, parked=task.waiting_on is not None)
            yield from rules.flow_findings(mirror(task), links, now, settings)


# NULL is in no list and outside none, so it is left to the schema.
_UNKNOWN_WORD = " OR ".join(
    f"{name} NOT IN ({', '.join(repr(stored) for stored in meanings if stored is not None)})"
    for name, meanings in rows.MEANINGS
)


def _bad_origins(db: Source) -> list[str]:
    bad = []
    for (origin,) in db.execute("SELECT DISTINCT requester_origin FROM tasks"):
        try:
            rows.origin_of(origin)
        except (TypeError, ValueError):
            bad.append(origin)
    return bad


def _audit_flows(db: Source, now: int, settings: Settings) -> Iterator[Finding]:
    linked = "SELECT 1 FROM tasks WHERE parent_flow_id = flow_id AND parent_flow_id != task_id"
    active = f"{linked} AND status IN ('queued', 'running')"
    query = f"""
        SELECT flow_id, EXISTS ({linked}), EXISTS ({active}),
            EXISTS ({linked} AND task_id = blocked_task_id),
            EXISTS ({active}) AND NOT EXISTS ({active} AND NOT {_PARKED})
        FROM flows
    """
    unread = {flow_id: Links(*links) for flow_id, *links in db.execute(query, (now,))}
    sound = "WHERE json_valid(coalesce(state_json, 0)) AND json_valid(coalesce(wait_json, 0))"
    for flow in flows.select(db, sound):
        yield from rules.flow_findings(flow, unread.pop(flow.flow_id), now, settings)
    for flow_id in unread:
        detail = f"flow {flow_id} cannot be read; mend or delete its row in the ledger"
        yield rules.unreadable(FindingKind.TASK_FLOW, flow_id, detail)
