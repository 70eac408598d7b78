"""``creche cron pause``, ``unpause`` and ``run``."""

import pytest
from cli_tools import populate
from openclaw_files import edit

import creche


@creche.task
async def tick(ctx: creche.Context[None]) -> None:
    pass


@pytest.fixture(autouse=True)
def jobs(cli):
    async def build(host, _):
        await host.system("ops").schedule("backup", "0 9 * * *", tick(), tz="Europe/Paris")
        await host.system("ops").schedule("digest", "@daily", tick())
        await host.session("chat").schedule("digest", "@daily", tick())

    populate(cli.state, build, tasks=[tick])


def paused(cli):
    return [(j["ownerKey"], j["jobId"]) for j in cli.json("cron", "list")["jobs"] if j["paused"]]


def test_the_list_shows_a_job_as_paused_until_it_is_unpaused(cli):
    cli.out("cron", "pause", "backup")
    assert cli.out("cron", "list").splitlines()[-1].split()[:3] == ["backup", "ops", "paused"]
    assert "2030-01-01 09:00:00 (Europe/Paris)" in cli.out("cron", "unpause", "backup")
    assert paused(cli) == []


@pytest.mark.parametrize(("flag", "owner"), [("--session", "chat"), ("--system", "ops")])
def test_an_owner_picks_among_jobs_that_share_an_id(cli, flag, owner):
    assert "say whose, with --session or --system" in cli.error("cron", "pause", "digest")
    cli.out("cron", "pause", "digest", flag, owner)
    assert paused(cli) == [(owner, "digest")]


def test_run_queues_a_task_and_says_that_no_host_is_open(cli):
    code, out, err = cli("cron", "run", "backup")
    task = cli.json("show", out.strip())
    assert (code, task["status"], task["sourceId"]) == (0, "queued", "backup")
    assert "No open host has tick" in err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("run nightly", "Cron job not found: nightly. Run `creche cron list`"),
        ("unpause backup --session ops", "Cron job not found"),
        ("pause digest --session chat --system ops", "not both"),
    ],
)
def test_a_job_that_is_not_named_well_is_an_error(cli, argv, message):
    assert message in cli.error("cron", *argv.split())


def test_the_list_warns_of_a_stored_expression_that_would_be_refused(cli):
    edit(cli.state / "ledger.sqlite", "UPDATE jobs SET expr = '*/90 * * * *' WHERE tz != 'UTC'")
    code, _, err = cli("cron", "list")
    assert (code, err.count("\n")) == (0, 1)
    assert "backup still fires" in err
    [warning] = [job["warning"] for job in cli.json("cron", "list")["jobs"] if "warning" in job]
    assert "'30 1-23/3 * * *'" in warning
