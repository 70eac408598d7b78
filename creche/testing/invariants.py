"""Watches every commit and every body of a run, and holds them to the promises.

It knows only the tables and what it has seen run, so it shares no belief with the actors.
`creche.testing.replays` and `creche.testing.questions` have the checks of the last two promises.
`creche.testing.limits`, `creche.testing.charges` and `creche.testing.streams` have the rest.
"""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import NamedTuple, TypeVar

from creche.actors.task import TaskActor
from creche.model.enums import ACTIVE, DeliveryStatus, NotifyPolicy, Status
from creche.model.ids import SHORT
from creche.model.task import TaskRecord
from creche.storage import simulation_queries
from creche.storage.db.ledger import Source
from creche.storage.simulation_queries import Change, Row
from creche.testing.limits import Limits
from creche.testing.machine.timeline import Timeline
from creche.testing.questions import Questions
from creche.testing.replays import ANSWERS, ObservedPast, ObservedRun
from creche.testing.streams import EMITTED_ONCE, Streams

T = TypeVar("T")

DURABLE = "Acknowledged is durable"
NO_ZOMBIES = "No zombies"
NO_FALSE_DEATHS = "No false deaths"
NO_LOST_RESULTS = "No lost results"
CANCEL_STOPS = "Cancel stops the work"
ONCE = "Nothing runs twice"
PRIVATE = "A session sees only its own tasks"
NEVER_WAITS = "The event loop never waits for the disk"
NO_LEAKS = "Nothing outlives its host"
LIVE = "Work comes to an end"

_AWAITING = (DeliveryStatus.PENDING, DeliveryStatus.SESSION_QUEUED, DeliveryStatus.FAILED)


class Violation(AssertionError):
    """A simulated run broke one of creche's promises, or never came to an end."""


class _Body(NamedTuple):
    host: str
    holder: str | None


class Witness:
    def __init__(self, timeline: Timeline, now: Callable[[], int]) -> None:
        self.violations: list[str] = []
        #: Each task as last committed. Pruning takes none away.
        self.rows: dict[str, Row] = {}
        self.questions = Questions()
        self.limits = Limits(now, self.broken)
        self.streams = Streams()
        self._pasts: dict[str, ObservedPast] = {}
        self._timeline = timeline
        self._cursor = 0
        self._running: dict[str, _Body] = {}
        # Tasks that may not start again, unless they are resumable or are granted a retry.
        self._spent: set[str] = set()

    def broken(self, promise: str, how: str, task_id: str = "") -> None:
        violation = f"{promise}: {f'task {task_id[-SHORT:]} ' if task_id else ''}{how}"
        self.violations.append(violation)
        self._timeline.note(f"BROKEN: {violation}")

    def connected(self, db: Source) -> None:
        """A host has opened the files, perhaps after a crash.

        They may show a commit that was never synced. That counts only from the host's first
        commit, which syncs it too, and which comes before the host answers anyone.
        """
        if (cursor := simulation_queries.last_cursor(db)) < self._cursor:
            self.broken(DURABLE, f"the last {self._cursor - cursor} committed changes are gone")
            self._cursor = cursor

    def committed(self, db: Source, host: str) -> None:
        by_task: dict[str, list[Change]] = {}
        rows: dict[str, Row] = {}
        for change in simulation_queries.changes(db, self._cursor):
            self._cursor, task_id = change.cursor, change.task_id
            if task_id not in rows:
                rows[task_id] = simulation_queries.row(db, task_id)
            by_task.setdefault(task_id, []).append(change)
            detail = f": {change.detail.splitlines()[-1][:80]}" if change.detail else ""
            title = rows[task_id].title[:30]
            self._timeline.note(f"{task_id[-SHORT:]} {title} {change.kind}{detail}", host)
        for task_id, row in rows.items():
            if task_id not in self.rows:
                self._pasts[task_id] = self._past_of(db, row)
            self._judge(self.rows.get(task_id), row, by_task[task_id])
            self.rows[task_id] = row
            if row.status not in ACTIVE:
                succeeded = row.status == Status.SUCCEEDED
                if why := self.streams.objection(db, task_id, succeeded=succeeded):
                    self.broken(EMITTED_ONCE, why, task_id)
        self.limits.committed(db, rows, by_task)
        for answer in self.questions.new_answers(db):
            if past := self._pasts.get(answer.task_id):
                ids = past.answered.setdefault((answer.name, answer.prompt), set())
                ids.add(answer.question_id)
            if why := self.questions.objection(db, answer):
                how = f"has {answer.value} as the answer to {answer.prompt!r}, though {why}"
                self.broken(ANSWERS, how, answer.task_id)
        for task_id, changes in by_task.items():
            if any(change.kind == "asked" for change in changes):
                self.questions.note_asked(db, task_id)

    def recovered(self, db: Source, dead: Collection[str]) -> None:
        """A host is ready for use. ``dead`` were the holders that had died before it opened."""
        for task_id, holder in simulation_queries.held(db):
            if holder in dead:
                self.broken(NO_ZOMBIES, "is still held by a dead host", task_id)

    def quiet(self, db: Source, dead: Collection[str]) -> None:
        """No fault is in the way, and nothing can run until time passes."""
        if not any(holder in dead for _, holder in simulation_queries.held(db)):
            self.limits.quiet(db)

    def died(self, host: str) -> None:
        self._running = {task: body for task, body in self._running.items() if body.host != host}

    @contextlib.contextmanager
    def body(self, record: TaskRecord, host: str, host_id: str | None) -> Iterator[None]:
        task_id, row = record.task_id, self.rows.get(record.task_id)
        if task_id in self._running:
            self.broken(ONCE, f"began while {self._running[task_id].host} ran it", task_id)
        elif task_id in self._spent and not record.resume:
            self.broken(ONCE, "began again, with neither resume nor retry", task_id)
        elif row is None or (row.status, row.holder) != (Status.RUNNING, host_id):
            self.broken(ONCE, "began with no committed claim", task_id)
        elif row.stop_unconfirmed:
            self.broken(CANCEL_STOPS, "began again after a stop that was not confirmed", task_id)
        self.limits.body_begins(task_id)
        if row is not None and self.limits.is_first_run(task_id):
            self.streams.watch(task_id)
        self._spent.add(task_id)
        self._running[task_id] = body = _Body(host, host_id)
        try:
            yield
        finally:
            if self._running.get(task_id) is body:
                del self._running[task_id]

    def watch_body(
        self, body: Awaitable[T], actor: TaskActor, fn: object, is_dead: Callable[[], bool]
    ) -> Awaitable[T]:
        task_id = actor.claim.task_id

        def has_failed(child_id: str) -> bool:
            row = self.rows.get(child_id)
            return row is None or row.blocked or row.status not in (*ACTIVE, Status.SUCCEEDED)

        def broken(promise: str, how: str) -> None:
            self.broken(promise, how, task_id)

        past = self._pasts.setdefault(task_id, ObservedPast(whole=False))
        code = getattr(fn, "__code__", fn)
        return ObservedRun(past, actor, code, is_dead, has_failed, broken).watch(body)

    def _past_of(self, db: Source, row: Row) -> ObservedPast:
        length = simulation_queries.journal_length(db, row.task_id)
        # A retry from a step, or from the start, is meant to change the past.
        old = row.retry_of or ""
        if old in self._pasts and length >= max(1, simulation_queries.journal_length(db, old)):
            return self._pasts[old]
        return ObservedPast(whole=not length)

    def _judge(self, before: Row | None, row: Row, changes: list[Change]) -> None:
        task_id, ended = row.task_id, row.status not in ACTIVE
        if any(change.kind == "retrying" for change in changes):
            self._spent.discard(task_id)
        body = self._running.get(task_id)
        # A parent that was given up on says so when it ends, which is after its children.
        excused = row.stop_unconfirmed or row.verdict is not None
        if body is not None and row.holder != body.holder and not excused:
            promise = NO_FALSE_DEATHS if row.status in (Status.LOST, *ACTIVE) else CANCEL_STOPS
            self.broken(promise, f"is {row.status} while {body.host} still runs it", task_id)
        if ended and row.active_children:
            self.broken(CANCEL_STOPS, f"is {row.status} before its children have ended", task_id)
        if row.stray_notices:
            self.broken(PRIVATE, "has a notice for another session", task_id)
        was = Status.QUEUED if before is None else before.status
        if was not in ACTIVE and row.status != was and (row.supervised or was != Status.SUCCEEDED):
            self.broken(DURABLE, f"was {was}, and is now {row.status}", task_id)
        # What is created as ended is imported, and a policy that is set after the end is too late.
        announced = before is not None and was in ACTIVE and ended
        policies = [change.detail for change in changes if change.kind == "notify"]
        silenced = NotifyPolicy.SILENT in (
            row.notify_policy,
            before and before.notify_policy,
            *policies,
        )
        if row.delivery_status not in _AWAITING:
            return
        if announced and not silenced and row.final_notices != 1:
            self.broken(NO_LOST_RESULTS, f"ended with {row.final_notices} notices", task_id)
        elif row.supervised and before and before.final_notices and not row.final_notices:
            self.broken(NO_LOST_RESULTS, "lost its notice before that was received", task_id)
