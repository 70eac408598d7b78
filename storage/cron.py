"""Cron jobs. One commit both spawns a run and advances its job, so no time fires twice."""

from __future__ import annotations

import itertools
import json
import logging
import zoneinfo
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import attrs

from creche.model import cron, cron_expression, validation
from creche.model.cron import CronJob
from creche.model.enums import Missed, NotifyPolicy, Runtime, Scope
from creche.model.errors import Conflict, NotFound
from creche.model.published import Published
from creche.model.task import Owner, TaskRow
from creche.storage import definitions
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import JOBS, Transaction
from creche.storage.tasks import spawn

logger = logging.getLogger("creche")

_FIELDS = [field.name for field in attrs.fields(CronJob) if field.name != "warning"]
_pack = rows.packer(_FIELDS)
_ONE = "scope_kind = ? AND owner_key = ? AND job_id = ?"
_SLICE = 256
# The runs that keep a job from starting another. The last may date from when it allowed overlap.
_IN_THE_WAY = """
    SELECT task_id FROM tasks WHERE owner_key = job.owner_key AND scope_kind = job.scope_kind
    AND exclusive = 'cron:' || job.job_id AND ended_at IS NULL
    UNION ALL SELECT task_id FROM tasks WHERE task_id = job.last_task_id AND ended_at IS NULL
"""
_DUE = f"""
    AS job INDEXED BY jobs_held WHERE held_by IS NULL AND next_at <= ?4
    AND definition IN (SELECT value FROM json_each(?1))
    AND (lane IS NULL OR lane IN (SELECT value FROM json_each(?2)))
    AND (?3 IS NULL OR scope_kind = 'session' AND owner_key = ?3)
    AND (overlap OR NOT EXISTS ({_IN_THE_WAY}))
    ORDER BY next_at
"""


@attrs.frozen
class Runnable:
    """Which jobs a host can run."""

    definitions: Collection[str]
    lanes: Collection[str]
    serves: str | None


def upsert(tx: Transaction, job: CronJob, arguments: str) -> CronJob:
    """Store a job. It stays paused, and with the same schedule it keeps its missed times."""
    old = next(_select(tx, f"WHERE {_ONE}", _key(job)), None)
    if old is not None:
        same = (old.expr.lower().split(), old.tz) == (job.expr.lower().split(), job.tz)
        job = attrs.evolve(
            job, last_at=old.last_at, last_task_id=old.last_task_id, paused=old.paused
        )
        job = attrs.evolve(job, next_at=old.next_at if same else cron.next_from(job, tx.now))
    tx.write(
        f"REPLACE INTO jobs ({', '.join(_FIELDS)}, arguments) VALUES ({'?, ' * len(_FIELDS)}?)",
        (*_pack(attrs.asdict(job, recurse=False)), arguments),
    )
    _hold_for_last_run(tx, job)
    tx.changes.notify(JOBS)
    return job


def remove(tx: Transaction, owner: Owner, job_id: str) -> bool:
    return bool(tx.write(f"DELETE FROM jobs WHERE {_ONE} RETURNING 1", (*owner, job_id)))


def listing(
    db: Source, owner: Owner | None = None, start: int = 0, limit: int = -1
) -> list[CronJob]:
    """Jobs, the soonest due first."""
    whose = "" if owner is None else "WHERE scope_kind = ? AND owner_key = ?"
    page = f"ORDER BY next_at NULLS LAST, job_id LIMIT {limit:d} OFFSET {start:d}"
    return list(_select(db, f"{whose} {page}", owner or ()))


def require(db: Source, which: str | CronJob, owner: Owner | None) -> CronJob:
    """The job as it stands. With no ``owner``, an id must be that of only one owner's job."""
    if isinstance(which, CronJob):
        job_id, visible = which.job_id, owner in (None, which.owner)
        found = list(_select(db, f"WHERE {_ONE}", _key(which))) if visible else []
    else:
        job_id = validation.name(which, "job_id")
        clauses = "WHERE job_id = ? LIMIT 4" if owner is None else f"WHERE {_ONE}"
        found = list(_select(db, clauses, (*(owner or ()), job_id)))
    if not found:
        raise NotFound(f"Cron job not found: {job_id}")
    if len(found) > 1:
        owners = ", ".join(f"{job.scope_kind} {job.owner_key!r}" for job in found)
        raise Conflict(f"several owners have a cron job {job_id!r}, such as {owners}; say whose")
    return found[0]


def set_paused(tx: Transaction, job: CronJob, paused: bool) -> CronJob:
    """A paused job has no next time, so it has missed none when it goes on."""
    if job.paused == paused:
        return job
    job = attrs.evolve(job, paused=paused)
    job = attrs.evolve(job, next_at=cron.next_from(job, tx.now))
    tx.write(
        f"UPDATE jobs SET paused = ?, next_at = ? WHERE {_ONE}", (paused, job.next_at, *_key(job))
    )
    tx.changes.notify(JOBS)
    return job


def run_now(tx: Transaction, job: CronJob, task_id: str) -> TaskRow:
    """Add a run beside the schedule. Any process can, whether or not it has the definition."""
    query = f"SELECT ({_IN_THE_WAY}) FROM jobs AS job WHERE {_ONE}"
    [(active,)] = tx.execute(query, _key(job))
    if active and not job.overlap:
        raise Conflict(
            f"the cron job {job.job_id!r} is running already, as task {active[-8:]}; "
            "wait for that run or cancel it"
        )
    published = definitions.find(tx, job.definition)
    defaults = published or Published(job.definition, Runtime.CRON, False, None, "default", None)
    run_id = f"manual:{job.job_id}:{tx.now}"
    run = cron.run_of(job, defaults, task_id=task_id, run_id=run_id, now=tx.now)
    if published is None:  # the first host that has the definition fills these in
        unset = [name for name in ("timeout", "lane") if getattr(job, name) is None]
        run = attrs.evolve(run, defaults_due=" ".join(["resume", *unset]))
    return _start(tx, job, run)


def next_due(db: Source, able: Runnable, now: int) -> int | None:
    """When to look again. Whether a job can run is asked only once it is due.

    Otherwise each run that ends would walk past every job whose run is still active.
    """
    for job in _due(db, able, now):
        return job.next_at
    [(soonest,)] = db.execute("SELECT min(next_at) FROM jobs WHERE next_at > ?", (now,))
    return None if soonest is None else int(soonest)


def fire(tx: Transaction, able: Runnable, draft: Callable[[CronJob, int, int], TaskRow]) -> None:
    """Start a run of each job that is due. ``draft`` takes the job, its due time and now."""
    for job in list(itertools.islice(_due(tx, able, tx.now), _SLICE)):
        due, next_at = cron.step(job, tx.now)
        tx.write(f"UPDATE jobs SET next_at = ? WHERE {_ONE}", (next_at, *_key(job)))
        if due is None:
            continue
        run = draft(job, due, tx.now)
        # A job that is removed and scheduled again forgets its past, and the clock can go back.
        ran = "SELECT 1 FROM tasks WHERE run_id = ? AND +scope_kind = ? AND owner_key = ?"
        if not rows.exists(tx, ran, (run.run_id, *job.owner)):
            _start(tx, job, run)


def _start(tx: Transaction, job: CronJob, run: TaskRow) -> TaskRow:
    [(arguments,)] = tx.write(
        f"UPDATE jobs SET last_at = ?, last_task_id = ? WHERE {_ONE} RETURNING arguments",
        (run.due_at, run.task_id, *_key(job)),
    )
    run = spawn.enqueue(tx, run, arguments)
    _hold_for_last_run(tx, job)
    return run


def _hold_for_last_run(tx: Transaction, job: CronJob) -> None:
    """The commit that ends the run lets go. This only saves work: `_IN_THE_WAY` decides."""
    if not job.overlap:
        active = "SELECT task_id FROM tasks WHERE task_id = last_task_id AND ended_at IS NULL"
        tx.write(f"UPDATE jobs SET held_by = ({active}) WHERE {_ONE}", _key(job))


def _key(job: CronJob) -> tuple[str, str, str]:
    return *job.owner, job.job_id


def _due(db: Source, able: Runnable, now: int) -> Iterator[CronJob]:
    names = (json.dumps([*able.definitions]), json.dumps([*able.lanes]))
    return _select(db, _DUE, (*names, able.serves, now))


def _select(db: Source, clauses: str, bindings: Sequence[Any]) -> Iterator[CronJob]:
    for row in db.execute(f"SELECT {', '.join(_FIELDS)} FROM jobs {clauses}", bindings):
        fields = dict(zip(_FIELDS, row, strict=True))
        try:
            zoneinfo.ZoneInfo(fields["tz"])
            fields.update(
                warning=cron_expression.parse(fields["expr"]).problem,
                scope_kind=Scope(fields["scope_kind"]),
                requester_origin=rows.origin_of(fields["requester_origin"]),
                notify=NotifyPolicy(fields["notify"]),
                missed=Missed(fields["missed"]),
                overlap=bool(fields["overlap"]),
                paused=bool(fields["paused"]),
            )
        except (TypeError, ValueError, zoneinfo.ZoneInfoNotFoundError) as error:
            logger.warning("the cron job %r cannot be read: %s", fields["job_id"], error)
        else:
            yield CronJob(**fields)
