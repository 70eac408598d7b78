"""The model sees pauses, budgets and rates over MCP, and can change none."""

import pytest
import trio
from mcp_tools import open_agent

import creche


@creche.task(resume=True)
async def spend(ctx, times: int, rate: str | None = None) -> None:
    async def pay() -> None:
        await ctx.charge(usd=1)
        await trio.sleep(1)

    for _ in range(times):
        await ctx.step("pay", pay, rate=rate)


@creche.task(resume=True)
async def manage(ctx, times: int) -> None:
    await (await ctx.spawn(spend(times))).wait()


TASKS = [spend, manage]


@pytest.mark.parametrize("definition", TASKS, ids=["its own step", "a child's step"])
async def test_a_wait_tells_once_of_each_full_budget_with_the_usage(open_host, definition):
    async with open_host(tasks=TASKS) as host, open_agent(host) as agent:
        task = (await host.session("me").spawn(definition(4), budget={"usd": 1})).id
        for usd in (1, 2):
            await host.set_budget(task, {"usd": usd})
            began = trio.current_time()
            held = await agent("wait_for_task", task=task)
            assert trio.current_time() - began < 2
            assert held["held_by"] == "budget"
            assert held["usage"] == held["budget"] == {"usd": usd}
            await agent("wait_for_task", task=task, seconds=5)
            assert trio.current_time() - began >= 5
        await host.set_budget(task, None)
        done = await agent("wait_for_task", task=task)
    assert (done["status"], done["usage"]) == ("succeeded", {"usd": 4})
    assert not done.keys() & {"held_by", "budget"}


async def test_a_paused_task_says_so_in_a_wait_and_in_the_list(open_host):
    async with open_host(tasks=TASKS) as host, open_agent(host, spend) as agent:
        task = await agent.start("spend", times=2)
        await trio.sleep(0.5)
        await host.pause(task)
        assert (await agent("wait_for_task", task=task))["held_by"] == "pause"
        assert trio.current_time() < 1
        await agent("wait_for_task", task=task, seconds=5)
        [listed] = (await agent("list_tasks"))["tasks"]
    assert (listed["paused"], listed["waiting"], listed["usage"]) == (True, "paused", {"usd": 1})


async def test_a_wait_goes_on_through_a_rate_and_names_it(open_host):
    rates = {"api": creche.Rate(1, per=10)}
    async with open_host(tasks=TASKS, rates=rates) as host, open_agent(host, spend) as agent:
        task = await agent.start("spend", times=2, rate="api")
        held = await agent("wait_for_task", task=task, seconds=5)
        assert trio.current_time() == pytest.approx(5)
    assert held["held_by"] == "rate"
    assert '"api"' in held["waiting"]


@pytest.mark.parametrize("pause", [False, True], ids=["budget", "pause"])
async def test_no_tool_frees_a_held_task_even_if_the_model_may_answer(open_host, pause):
    async with open_host(tasks=TASKS) as host, open_agent(host, spend, allow_answers=True) as agent:
        task = await agent.start("spend", times=2, task_key="k")
        await trio.sleep(0.5)
        await (host.pause(task) if pause else host.set_budget(task, {"usd": 1}))
        await trio.sleep(1)
        held = await agent("get_task", task=task)
        assert await agent.start("spend", times=2, task_key="k") == task
        await agent.refusal("start_spend", times=2, task_key="k", budget={"usd": 9})
        for name in ("budget", "pause", "unpause"):
            await agent("signal_task", task=task, signal=name, value={"usd": 9})
        await agent(
            "ack_notices", keys=[n["key"] for n in (await agent("read_notices"))["notices"]]
        )
        await trio.sleep(10)
        assert await agent("get_task", task=task) == held
    assert (held["held_by"], held["usage"]) == ("pause" if pause else "budget", {"usd": 1})
    assert "question" not in held
