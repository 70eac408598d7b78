"""A parked task leaves memory, and comes back when a wait is over."""

import contextlib
import math

import pytest
import trio
from durable_tools import DAY, HOUR, Effects, details, finish, interrupt, nap, start

import creche


async def wait(ctx, on):
    match on:
        case "sleep":
            await ctx.sleep("rest", HOUR)
        case "signal":
            await ctx.wait_signal("go")
        case "child":
            await (await ctx.spawn(waiter("sleep", counted=False))).result()
        case "children":
            await creche.gather([await ctx.spawn(waiter("sleep", counted=False)) for _ in "ab"])
        case "another's task":
            await (await ctx.spawn(waiter("sleep", counted=False), key="shared")).result()
        case "backoff":

            def flaky():
                if trio.current_time() < HOUR:
                    raise creche.RetryAfter(HOUR)

            await ctx.step("flaky", flaky, retry=creche.Retry(2))
        case "branches":
            async with trio.open_nursery() as nursery:
                nursery.start_soon(wait, ctx, "sleep")
                nursery.start_soon(wait, ctx, "signal")


@creche.task(resume=True)
async def waiter(ctx, on: str, counted: bool = True):
    if counted:
        ctx.deps.append(trio.current_time())
    await wait(ctx, on)
    return trio.current_time()


WAITS = ["sleep", "signal", "child", "children", "another's task", "backoff", "branches"]


async def begin(host, on):
    if on == "another's task":
        await start(host, waiter("sleep", counted=False), key="shared")
    return await start(host, waiter(on))


@pytest.mark.parametrize("on", WAITS)
async def test_a_task_that_stays_parked_is_unloaded_until_its_wait_is_over(sim, on):
    runs = []
    async with sim.open_host(tasks=[waiter], deps=runs) as host:
        handle = await begin(host, on)
        await sim.settle()
        before = await host.get(handle.id)
        await sim.advance(61)
        after = await host.get(handle.id)
        assert (host.statistics().tasks_held, after.unloaded) == (0, True)
        assert (after.status, after.attempt) == ("running", 1)
        assert on == "branches" or after.waiting_on == before.waiting_on
        await trio.sleep_until(HOUR)
        async with sim.open_host() as visitor:
            with contextlib.suppress(creche.Conflict):
                await visitor.signal(handle.id, "go")
        assert await handle.result() == HOUR
    assert runs == [0, HOUR]


@pytest.mark.parametrize("ending", ["crash", "stop"])
@pytest.mark.parametrize("on", WAITS)
async def test_opening_a_host_replays_no_parked_task(sim, on, ending):
    runs = []
    async with sim.open_host(tasks=[waiter], deps=runs) as host:
        handle = await begin(host, on)
        await sim.advance(1)
        host.stop() if ending == "stop" else sim.crash()
    async with sim.open_host(tasks=[waiter], deps=runs) as host:
        await sim.advance(1)
        assert (runs, host.statistics().tasks_held) == ([0], 0)
        await host.signal(handle.id, "go")
        assert await (await host.handle(handle.id)).result() == (2 if on == "signal" else HOUR)


async def test_short_waits_never_unload_a_task(sim):
    @creche.task(resume=True)
    async def body(ctx):
        for seconds in (1, 59, 100) * 3:
            await ctx.sleep("rest", seconds)

    async with sim.open_host(tasks=[body]) as host:
        handle = await start(host, body())
        await handle.result()
        assert await details(host, handle.id, "unloaded") == []


async def own_deadline(ctx):
    with trio.move_on_after(DAY):
        await ctx.sleep("rest", HOUR)


async def shield(ctx):
    with trio.CancelScope(shield=True):
        await ctx.sleep("rest", HOUR)


async def busy_branch(ctx):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep, HOUR)
        await ctx.sleep("rest", HOUR)


async def inside_a_step(ctx):
    await ctx.step("outer", ctx.sleep, "rest", HOUR)


@pytest.mark.parametrize("body", [own_deadline, shield, busy_branch, inside_a_step])
async def test_a_task_that_holds_what_a_replay_would_not_give_back_stays_loaded(sim, body):
    definition = creche.task(resume=True)(body)
    async with sim.open_host(tasks=[definition]) as host:
        handle = await start(host, definition())
        await handle.result()
        assert (await details(host, handle.id, "unloaded"), trio.current_time()) == ([], HOUR)


async def test_a_crash_requeues_a_parked_task_that_had_a_branch_on_its_way(sim):
    @creche.task(resume=True)
    async def body(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.wait_signal, "never")
            await trio.sleep(10)
            nursery.cancel_scope.cancel()
        return "done"

    assert await finish(sim, await interrupt(sim, body(), after=5), body) == "done"


@pytest.mark.parametrize("on", WAITS)
async def test_any_process_cancels_an_unloaded_task_with_no_replay(sim, on):
    runs = []
    async with sim.open_host(tasks=[waiter], deps=runs) as host, sim.open_host() as visitor:
        handle = await begin(host, on)
        await sim.advance(100)
        assert await visitor.cancel(handle.id)
        assert (await handle.wait()).status == "cancelled"
    assert (runs, trio.current_time()) == ([0], 100)


@pytest.mark.parametrize(("away", "ending"), [(0, None), (3600, "stop"), (3600, "crash")])
async def test_the_timeout_of_an_unloaded_task_runs_while_a_host_is_open(sim, away, ending):
    async with sim.open_host(tasks=[waiter], deps=[]) as host:
        handle = await start(host, waiter("signal"), timeout=1000)
        await sim.advance(600)
        if ending == "crash":
            sim.crash()
    async with sim.open_host():  # it can run nothing, so this time does not count either
        await sim.advance(away)
    with pytest.raises(creche.TaskFailed, match="Timed out after 1000 s"):
        await finish(sim, handle.id, waiter, deps=[])
    assert trio.current_time() == 1000 + away


async def test_time_spent_unloaded_counts_against_the_timeout_after_a_wake(sim):
    @creche.task(resume=True, timeout=HOUR + 100)
    async def body(ctx):
        await ctx.sleep("rest", HOUR)
        await trio.sleep(math.inf)

    async with sim.open_host(tasks=[body]) as host:
        assert (await (await start(host, body())).wait()).status == "timed_out"
    assert trio.current_time() == HOUR + 100


@creche.task(resume=True)
async def sandboxed(ctx, asks: bool):
    await ctx.step("create", ctx.deps.do, "create")
    try:
        await ctx.wait_signal("go")
    finally:
        if not (asks and ctx.suspending):
            with ctx.settling():
                await ctx.step("delete", ctx.deps.do, "delete", 1)


@pytest.mark.parametrize("asks", [True, False])
@pytest.mark.parametrize("end", ["succeeded", "cancelled", "timed_out"])
@pytest.mark.parametrize("restart", [None, "stop", "crash"])
async def test_cleanup_runs_once_at_the_real_end_and_not_as_the_task_is_unloaded(
    sim, asks, end, restart
):
    effects = Effects()
    async with sim.open_host(tasks=[sandboxed], deps=effects) as host:
        handle = await start(host, sandboxed(asks), timeout=HOUR if end == "timed_out" else None)
        await sim.advance(1 if restart else 100)
        if restart == "crash":
            sim.crash()
    async with sim.open_host(tasks=[sandboxed], deps=effects) as host:
        await sim.advance(100)
        assert (effects, host.statistics().tasks_held) == (["create"], 0)
        if end != "timed_out":
            await (host.cancel(handle.id) if end == "cancelled" else host.signal(handle.id, "go"))
        assert (await (await host.handle(handle.id)).wait()).status == end
    assert effects == ["create", "delete"]


async def test_a_cancel_waits_no_longer_than_the_grace_for_a_slot_to_clean_up_in(sim):
    effects = Effects()
    async with sim.open_host(tasks=[sandboxed, nap], deps=effects, lanes={"default": 1}) as host:
        handle = await start(host, sandboxed(True))
        await start(host, nap(HOUR))
        await sim.advance(100)
        assert (await handle.cancel()).status == "cancelled"
        assert (trio.current_time(), effects) == (160, ["create"])


async def test_cleanup_cancels_no_child_as_its_parent_is_unloaded(sim):
    @creche.task(resume=True)
    async def parent(ctx):
        child = await ctx.spawn(nap(HOUR))
        try:
            return await child.result()
        finally:
            with ctx.settling():
                await child.cancel()

    async with sim.open_host(tasks=[parent, nap]) as host:
        handle = await start(host, parent())
        assert await handle.result() == HOUR
        assert await details(host, handle.id, "unloaded") == [None]


async def test_a_wake_is_not_announced_as_a_start(sim):
    async with sim.open_host(tasks=[waiter], deps=[]) as host:
        await (await start(host, waiter("sleep"), notify="state_changes")).wait()
        assert [notice.kind for notice in await host.notices()] == ["started", "terminal"]


async def test_leaving_the_block_runs_every_task_whose_wait_is_over(sim):
    async with sim.open_host(tasks=[waiter], deps=[]) as host:
        for _ in range(100):
            await start(host, waiter("sleep"))
    await sim.advance(DAY)
    async with sim.open_host(tasks=[waiter], deps=[]):
        pass
    async with sim.open_host() as host:
        assert {task.status for task in await host.list()} == {"succeeded"}
