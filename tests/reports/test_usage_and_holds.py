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


async def test_a_price_worked_out_in_floats_is_shown_whole_and_without_noise(
    open_host, state, machine, capsys
):
    @creche.task(resume=True)
    async def priced(ctx) -> None:
        await ctx.step("call", lambda: ctx.charge(input_tokens=1800, output_tokens=9, usd=0.1 * 3))

    async with open_host(tasks=[priced]) as host:
        task = await host.session("chat").spawn(priced())
        await task.wait()
    shown = await command(state, machine, capsys, "show", task.id)
    assert "1,800 input_tokens, 9 output_tokens, 0.3 usd" in shown.partition("Steps:")[2]


async def test_show_has_the_usage_of_the_task_its_tree_and_its_session(
    open_host, state, machine, capsys
):
    @creche.task(resume=True)
    async def boss(ctx) -> None:
        await ctx.charge(usd=1)
        await ctx.spawn(spend())
        await ctx.sleep("nap", 3600)

    async with open_host(tasks=[boss, spend]) as host:
        await host.session("chat").spawn(spend(2))
        task = await host.session("chat").spawn(boss())
        await trio.sleep(1)
    assert (
        "usage: 1,200 tokens, 1.25 usd\nownUsage: 1 usd\nsessionUsage: 3,600 tokens, 1.75 usd\n"
    ) in await command(state, machine, capsys, "show", task.id)
    assert " · used 1,200 tokens, 1.25 usd\n" in await command(state, machine, capsys, "status")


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
    assert said in await command(state, machine, capsys, "list")
    assert said in await command(state, machine, capsys, "watch")
    assert await host.audit() == []


async def test_a_wait_is_dated_from_its_start_and_not_from_the_unloading(host, machine):
    began = machine.now()
    task = await host.session("chat").spawn(spend(nap=7200))
    await trio.sleep(600)
    assert (await host.get(task.id)).unloaded
    assert (await host.waits(task.id)).since == began


@creche.task(resume=True, lane="one")
async def hog(ctx) -> None:
    while True:
        await ctx.progress(str(trio.current_time()))
        await trio.sleep(600)


@pytest.mark.parametrize(
    ("call", "options", "paused"),
    [
        (spend(2), {"budget": {"usd": 0.25}}, False),
        (spend(2, "api"), {}, False),
        (spend(nap=0.5), {}, True),
        (spend(), {"delay": 7200}, False),
    ],
    ids=["budget", "rate", "pause", "start"],
)
async def test_neither_a_held_task_nor_its_managed_flow_is_ever_stale(host, call, options, paused):
    flow = await host.session("chat").create_flow("Survey")
    await flow.resume(status="running")
    task = await flow.spawn(call, **options)
    await trio.sleep(0.1)
    if paused:
        await host.pause(task.id)
    await trio.sleep(3600)
    assert await host.audit() == []
    await task.cancel()
    await trio.sleep(1800)
    assert [(found.token, found.code) for found in await host.audit()] == [
        (flow.id, "stale_running")
    ]


@pytest.mark.parametrize("hold", ["pause", "start", "budget"])
async def test_a_task_grows_stale_in_the_queue_only_from_the_end_of_its_hold(open_host, hold):
    async with open_host(tasks=[spend, hog], lanes={"one": 1}) as host:
        chat = host.session("chat")
        if hold == "budget":
            task = await chat.spawn(spend(2), lane="one", budget={"usd": 0.25})
            await trio.sleep(1)
        await chat.spawn(hog())
        if hold != "budget":
            task = await chat.spawn(spend(), lane="one", delay=3601 if hold == "start" else None)
        if hold == "pause":
            await chat.pause(task.id)
        await trio.sleep(3600)
        assert (await host.audit(), (await host.status()).audit.total) == ([], 0)
        if hold != "start":
            await (chat.unpause(task.id) if hold == "pause" else chat.set_budget(task.id, None))
        await trio.sleep(60)
        assert (await host.audit(), (await host.status()).audit.total) == ([], 0)
        await trio.sleep(600)
        assert [found.code for found in await host.audit()] == ["stale_queued"]
        host.stop()
