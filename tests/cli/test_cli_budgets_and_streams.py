"""``creche usage``, ``budget``, ``rates``, ``pause``, ``tail`` and ``purge``."""

import functools
import json
import subprocess
import sys

import pytest
import trio
from cli_tools import populate

import creche


@creche.task(resume=True)
async def agent(ctx, turns: int = 2):
    async def model():
        for said in ("Hel", "lo\x1b[2J\r\n", "there", {"tool": "search"}):
            await ctx.emit(said)
        await ctx.charge(usd=0.25, tokens=1200)

    (ctx.artifacts / "notes").touch()
    for _ in range(turns):
        await ctx.step("model", model, rate="api")


OPTIONS = {"tasks": [agent], "rates": {"api": creche.Rate(5, per=60)}}


@pytest.fixture
def held(state):
    """The id of a task that has used up its budget in its first turn."""

    async def build(host, _):
        handle = await host.session("chat").spawn(agent(), budget={"usd": 0.25, "tokens": 9000})
        await trio.sleep(1)
        return handle.id

    return populate(state, build, **OPTIONS)


def go_on(cli, task_id):
    async def wait(host, _):
        await trio.sleep(10)
        return await host.get(task_id)

    return populate(cli.state, wait, **OPTIONS)


def test_usage_is_shown_for_a_task_a_session_and_all(cli, held):
    spent = "Usage: 1,200 tokens, 0.25 usd\n"
    assert cli.out("usage", held) == f"{spent}Budget: 9,000 tokens, 0.25 usd\n"
    assert cli.out("usage", "--session", "chat") == cli.out("usage") == spent
    assert cli.out("usage", "--session", "other") == "Usage: none\n"


def test_show_gives_the_usage_the_budget_the_files_and_why_it_waits(cli, held):
    shown = cli.out("show", held)
    assert shown.count("1,200 tokens, 0.25 usd") == 4  # its tree, itself, its session and its step
    assert "waiting for room in the budget" in shown
    shape = cli.json("show", held)
    assert shape["usage"] == shape["steps"][0]["usage"] == {"tokens": 1200, "usd": 0.25}
    assert shape["artifacts"] == str(cli.state / "artifacts" / held)


@pytest.mark.parametrize("typed", [["usd=0.5"], ["USD", "=", ".50"], [" usd = 5e-1,"]])
def test_a_raised_budget_keeps_its_other_units_and_lets_the_task_go_on(cli, held, typed):
    assert cli.json("budget", held, *typed)["budget"] == {"tokens": 9000, "usd": 0.5}
    assert go_on(cli, held).status == "succeeded"


def test_a_cap_is_lifted_by_name(cli, held):
    assert cli.json("budget", held, "usd=None", "tokens=1,000,000")["budget"] == {"tokens": 10**6}


@pytest.mark.parametrize("typed", ["5", "usd=", "usd=-1", "usd=nan", "usd=1,500", "usd=1 usd=2"])
def test_a_budget_that_is_unclear_changes_nothing(cli, held, typed):
    assert "budget" in cli.error("budget", held, typed)
    assert cli.json("budget", held)["budget"] == {"tokens": 9000, "usd": 0.25}


def test_rates_are_listed(cli, held):
    assert cli.out("rates").splitlines()[-1].split()[:3] == ["api", "1", "0"]
    assert cli.json("rates")["rates"][0]["started"] == 1


def test_a_paused_task_goes_on_only_once_it_is_unpaused(cli, held):
    cli.out("pause", held)
    cli.out("budget", held, "usd=9")
    assert go_on(cli, held).waiting_on == "pause"
    assert cli.out("unpause", held) == f"Unpaused {held}.\n"
    assert go_on(cli, held).status == "succeeded"


def test_tail_prints_text_as_text_and_other_values_as_json(cli, held):
    assert cli.out("tail", held, "--once") == 'Hello\\x1b[2J\nthere\n{"tool": "search"}\n'


def test_tail_goes_on_from_a_cursor(cli, held):
    chunks = list(map(json.loads, cli.out("tail", held, "--once", "--json").splitlines()))
    assert chunks[0]["step"] == "model#0"
    assert cli.out("tail", held, "--once", "--after", chunks[1]["cursor"]).startswith("there")


async def test_tail_follows_a_task_of_another_process_to_its_end(state):
    @creche.task
    async def talker(ctx):
        await ctx.emit("one\n")
        await ctx.wait_signal("go")
        await ctx.emit("two")

    async with creche.open_host(state, tasks=[talker]) as host, trio.open_nursery() as nursery:
        handle = await host.session("chat").spawn(talker())
        argv = [sys.executable, "-m", "creche", "--state-dir", str(state), "tail", "chat"]
        process = await nursery.start(
            functools.partial(trio.run_process, argv, stdout=subprocess.PIPE)
        )
        assert await process.stdout.receive_some() == b"one\n"
        await host.signal(handle.id, "go")
        assert b"".join([data async for data in process.stdout]) == b"two\n"
        assert await process.wait() == 0


def test_purge_only_counts_until_it_is_applied(cli, held):
    assert cli.out("purge", "chat").startswith("Would delete: tasks 1, jobs 0")
    assert cli.json("list")["count"] == 1
    cli.out("purge", "chat", "--apply")
    assert cli.json("list")["count"] == 0
    assert "has nothing" in cli.error("purge", "chat", "--apply")


def test_spawn_takes_a_budget(cli, held):
    task_id = cli("spawn", "agent", "--budget", "usd=0.25", "--budget", "calls=3").out.strip()
    assert cli.json("budget", task_id)["budget"] == {"calls": 3, "usd": 0.25}
    assert go_on(cli, task_id).waiting_on == "budget"
