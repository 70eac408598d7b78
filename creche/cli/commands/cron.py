"""``creche cron``: list jobs, pause them, and run one now."""

import datetime
import zoneinfo

from creche.cli.invocation import Cli, Invocation
from creche.cli.tables import show_table
from creche.cli.terminal import say, say_json, warn
from creche.model import validation
from creche.model.cron import CronJob
from creche.model.enums import Scope, Status
from creche.model.errors import Conflict, InvalidInput, NotFound
from creche.model.reports.as_json import as_json
from creche.model.task import Owner
from creche.storage import cron, hosts
from creche.storage.db.ledger import Source
from creche.storage.db.read_only import is_alive
from creche.storage.tasks import queries


def list_jobs(*, json: bool = False, cli: Cli) -> None:
    """List cron jobs, with the next and the last run of each in its own time zone.

    Args:
        json: Print JSON.
    """

    def query(db: Source) -> list[tuple[CronJob, Status | None]]:
        runs = [(job, queries.by_id(db, job.last_task_id or "")) for job in cron.listing(db)]
        return [(job, run.status if run else None) for job, run in runs]

    found = cli.read(query)
    if json:
        shapes = [as_json(job) | ({"lastStatus": last} if last else {}) for job, last in found]
        say_json({"count": len(found), "jobs": shapes})
        return
    listed = [job for job, _ in found]
    say(f"Cron jobs: {len(listed)}")
    show_table(
        {
            "Job": [job.job_id for job in listed],
            "Owner": [job.owner_key for job in listed],
            "Next": ["paused" if job.paused else _local(job.next_at, job.tz) for job in listed],
            "Last": [_local(job.last_at, job.tz) for job in listed],
            "Status": [last for _, last in found],
            "Schedule": [f"{job.expr} ({job.tz})" for job in listed],
        },
        spare=("Owner", "Status"),
    )
    for job in listed:
        if job.warning is not None:
            warn(f"The job {job.job_id} still fires, but {job.warning}.")


async def pause(
    job_id: str, /, *, session: str | None = None, system: str | None = None, cli: Cli
) -> None:
    """Keep a cron job from firing. A run that is under way goes on.

    Args:
        job_id: As `creche cron list` shows it.
        session: Whose job it is, if several owners have one of this id.
        system: The same, for a system owner.
    """
    job = _job(cli, job_id, session, system)
    async with cli.open_host() as host:
        await host.pause_job(job)
    say(f"Paused the cron job {job.job_id}.")


async def unpause(
    job_id: str, /, *, session: str | None = None, system: str | None = None, cli: Cli
) -> None:
    """Let a paused cron job go on. The times in its pause are not made up for.

    Args:
        job_id: As `creche cron list` shows it.
        session: Whose job it is, if several owners have one of this id.
        system: The same, for a system owner.
    """
    job = _job(cli, job_id, session, system)
    async with cli.open_host() as host:
        job = await host.unpause_job(job)
    say(f"The cron job {job.job_id} is next due: {_local(job.next_at, job.tz)} ({job.tz}).")


async def run(
    job_id: str, /, *, session: str | None = None, system: str | None = None, cli: Cli
) -> None:
    """Queue a run of a cron job now, even of a paused one, and print its task's id.

    Args:
        job_id: As `creche cron list` shows it.
        session: Whose job it is, if several owners have one of this id.
        system: The same, for a system owner.
    """
    job = _job(cli, job_id, session, system)
    async with cli.open_host() as host:
        handle = await host.run_job(job)
    say(handle.id)
    able = [host for host in cli.read(hosts.registered) if job.definition in host.definitions]
    if not any(is_alive(cli.ledger, host) for host in able):
        warn(f"No open host has {job.definition}, so the run waits for one.")


def _job(cli: Invocation, job_id: str, session: str | None, system: str | None) -> CronJob:
    given = {Scope.SESSION: session, Scope.SYSTEM: system}
    owners = [
        Owner(scope, validation.name(key, f"--{scope}"))
        for scope, key in given.items()
        if key is not None
    ]
    if len(owners) > 1:
        raise InvalidInput("give --session or --system, not both")
    # Read without a host, since opening one would create a ledger in a mistyped directory.
    try:
        return cli.read(lambda db: cron.require(db, job_id, next(iter(owners), None)))
    except NotFound as error:
        raise NotFound(f"{error}. Run `creche cron list` to see the jobs.") from None
    except Conflict as error:
        raise Conflict(f"{error}, with --session or --system") from None


def _local(milliseconds: int | None, zone: str) -> str:
    if milliseconds is None:
        return "never"
    moment = datetime.datetime.fromtimestamp(milliseconds / 1000, zoneinfo.ZoneInfo(zone))
    return f"{moment:%Y-%m-%d %H:%M:%S}"
