"""A step that only makes other steps."""

import threading

import pytest
import trio

import creche


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
async def test_its_task_is_unloaded_while_a_step_inside_it_is_held(state, loop):
    calls, unloaded = [], threading.Event()

    @creche.task(resume=True, loop=loop)
    async def body(ctx):
        async def spend(number):
            calls.append(number)
            await ctx.charge(usd=1)

        async def both():
            calls.append("both")
            for number in range(2):
                await ctx.step("spend", spend, number)

        try:
            await ctx.step("both", lambda: both(), reentrant=True)
        finally:
            if ctx.suspending:
                unloaded.set()

    settings = creche.Settings(unload_after=0.01)
    async with creche.open_host(state, tasks=[body], settings=settings) as host:
        handle = await host.session("me").spawn(body(), budget={"usd": 1})
        assert await trio.to_thread.run_sync(unloaded.wait, 20)
        await host.set_budget(handle.id, None)
        await handle.result()
    assert calls == ["both", 0, "both", 1]


@pytest.mark.parametrize("option", [{"once": True}, {"thread": True}, {"timeout": 1}])
async def test_it_takes_no_option_that_an_unloading_would_break(state, option):
    @creche.task
    async def body(ctx):
        with pytest.raises(creche.InvalidInput, match="give them to the steps inside it"):
            await ctx.step("outer", list, reentrant=True, **option)

    async with creche.open_host(state, tasks=[body]) as host:
        await (await host.session("me").spawn(body())).result()
