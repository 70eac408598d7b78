"""Each view shows what tasks have spent, and says when a budget, rate, pause or start holds one."""

import json

import pytest
import trio

import creche
import creche.cli


@creche.task(resume=True)
async def spend(ctx, steps: int = 1, rate: str | None = None, nap: float = 0) -> None:
    async def call():
        await ctx.charge(usd=0.25, tokens=1200)

    await ctx.sleep("nap", nap)
    for _ in range(steps):
        await ctx.step("call", call, rate=rate)


@pytest.fixture
async def host(open_host):
    async with open_host(tasks=[spend], rates={"api": creche.Rate(1, per=86_400)}) as host:
        yield host
        host.stop()


async def command(state, machine, capsys, *words):
    argv = [*words, "--state-dir", str(state)]
    assert creche.cli.main(argv, environment=machine) == 0
    return capsys.readouterr().out


async def test_the_status_has_the_usage_of_the_ledger_and_of_each_task(host):
    await host.session("other").spawn(spend(2))
    task = await host.session("chat").spawn(spend())
    await trio.sleep(1)
    report = await host.status()
    assert report.headline.endswith("2 tracked · used 3,600 tokens, 0.75 usd")
    shape = creche.as_json(report)
    assert shape["usage"] == {"tokens": 3600, "usd": 0.75}
    [own] = [each for each in shape["recent"] if each["taskId"] == task.id]
    assert own["usage"] == {"tokens": 1200, "usd": 0.25}


async def test_listed_tasks_have_their_usage_in_json(host, state, machine, capsys):
    await host.session("chat").spawn(spend())
    await host.session("chat").spawn(spend(0))
    await trio.sleep(1)
    listed = json.loads(await command(state, machine, capsys, "list", "--json"))["tasks"]
    assert [task.get("usage") for task in listed] == [None, {"tokens": 1200, "usd": 0.25}]
    flows = json.loads(await command(state, machine, capsys, "flow", "list", "--json"))["flows"]
    assert [flow["tasks"] for flow in flows] == [[task] for task in listed]


async def test_the_board_has_the_usage_of_its_own_session_alone(host):
    await host.session("other").spawn(spend(4))
    for steps in (1, 2):
        await host.session("chat").spawn(spend(steps))
    await trio.sleep(1)
    used = [line for line in (await host.session("chat").board()).splitlines() if "used" in line]
    total = "Session has used 3,600 tokens, 0.75 usd"
    assert used == [total, "   used 2,400 tokens, 0.5 usd", "   used 1,200 tokens, 0.25 usd"]
    await trio.sleep(3600)
    assert (await host.session("chat").board()).endswith(f"recent tasks.\n{total}")


@pytest.mark.parametrize("after", [1, 600], ids=["loaded", "unloaded"])
@pytest.mark.parametrize(
    ("call", "options", "paused", "words"),
    [
        (spend(2), {"budget": {"usd": 0.25}}, False, "waiting for room in the budget of task "),
        (spend(2, "api"), {}, False, 'waiting for its turn in the rate "api"'),
        (spend(nap=0.5), {}, True, "paused"),
        (spend(nap=7200), {}, True, 'paused, and sleeping ("nap"), wakes in 1h'),
        (spend(), {"delay": 7200}, False, "starts in 1h"),
    ],
    ids=["budget", "rate", "pause", "pause and sleep", "start"],
)
async def test_every_view_says_what_holds_a_task(
    host, state, machine, capsys, call, options, paused, words, after
):
    chat = host.session("chat")
    task = await chat.spawn(call, **options)
    await trio.sleep(0.1)
    if paused:
        await chat.pause(task.id)
    await trio.sleep(after)
    said = (await chat.waits(task.id)).description
    assert said.startswith(words)
    assert creche.describe_wait(await chat.get(task.id), machine.now()) == said
    assert said in await chat.board()
    assert said in await command(state, machine, capsys, "status")
    assert said in await command(state, machine, capsys, "show", task.id)
    [listed] = json.loads(await command(state, machine, capsys, "list", "--json"))["tasks"]
    assert listed["waiting"] == said
    assert await host.audit() == []


async def test_a_wait_is_dated_from_its_start_and_not_from_the_unloading(host, machine):
    began = machine.now()
    task = await host.session("chat").spawn(spend(nap=7200))
    await trio.sleep(600)
    assert (await host.get(task.id)).unloaded
    assert (await host.waits(task.id)).since == began
