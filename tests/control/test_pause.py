"""A pause holds a task and its descendants at their next steps."""

import pytest
import trio
from durable_tools import DAY, HOUR, Effects, start

import creche


@creche.task(resume=True)
async def worker(ctx, steps: int = 3, name: str = "w") -> int:
    for number in range(steps):
        await ctx.step("work", ctx.deps.do, f"{name}{number}", 10)
    return steps


@creche.task(resume=True)
async def boss(ctx, after: float = 0, detach: bool = False, join: bool = True) -> str:
    await trio.sleep(after)
    child = await ctx.spawn(worker(), detach=detach)
    if join and not detach:
        await child.result()
    return child.id


TASKS = [worker, boss]


@pytest.mark.parametrize("wait", [30, 2 * HOUR])
async def test_the_step_in_flight_finishes_and_the_next_waits(sim, wait):
    effects = Effects()
    async with sim.open_host(tasks=TASKS, deps=effects) as host:
        handle = await start(host, worker())
        await sim.advance(5)
        assert (await host.pause(handle.id)).paused
        await sim.advance(wait)
        assert [step.status for step in await host.steps(handle.id)] == ["succeeded"]
        assert (await host.waits(handle.id)).description == "paused"
        assert host.statistics().slots_used["default"] == 0
        assert not (await host.unpause(handle.id)).paused
        assert (await handle.result(), effects) == (3, ["w0", "w1", "w2"])


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize(("after", "done"), [(0, ["w0"]), (8, [])], ids=["present", "future"])
async def test_descendants_are_held_too(sim, after, done, detach):
    effects = Effects()
    async with sim.open_host(tasks=TASKS, deps=effects) as host:
        handle = await start(host, boss(after, detach))
        await sim.advance(5)
        await host.pause(handle.id)
        await sim.advance(HOUR)
        assert effects == done
        await host.unpause(handle.id)
        assert await (await host.handle(await handle.result())).result() == 3


@pytest.mark.parametrize("at", [0, 15, 100])
async def test_a_pause_survives_a_crash_and_a_long_time_with_no_host(sim, at):
    effects = Effects()
    async with sim.open_host(tasks=TASKS, deps=effects) as host:
        handle = await start(host, worker())
        await sim.advance(5)
        await host.pause(handle.id)
        await sim.advance(at)
        sim.crash()
    sim.jump(3 * DAY)
    async with sim.open_host(tasks=TASKS, deps=effects) as host:
        await sim.advance(100)
        assert (effects, (await host.get(handle.id)).waiting_on) == (["w0"], "pause")
        await host.unpause(handle.id)
        assert await (await host.handle(handle.id)).result() == 3


async def test_a_queued_task_that_is_paused_is_not_started(sim):
    async with sim.open_host(tasks=TASKS, deps=Effects(), lanes={"default": 1}) as host:
        first, second, third = [await start(host, worker(1)) for _ in range(3)]
        await host.pause(second.id)
        await creche.gather([first, third])
        assert (await host.get(second.id)).status == "queued"
        await host.unpause(second.id)
        assert await second.result() == 1


@creche.task(resume=True)
async def slow(ctx, how: str):
    match how:
        case "working":
            await ctx.step("long", trio.sleep, DAY)
        case "parked":
            await ctx.wait_signal("never")
        case "waiting for its children":
            await ctx.spawn(slow("parked"))


@pytest.mark.parametrize("how", ["working", "parked", "waiting for its children"])
@pytest.mark.parametrize("before", [10, 200], ids=["soon", "once it may be unloaded"])
@pytest.mark.parametrize("restart", [False, True])
async def test_a_timeout_does_not_run_during_a_pause(sim, how, before, restart):
    async def go_on(host):
        await host.unpause(handle.id)
        began = trio.current_time()
        assert (await (await host.handle(handle.id)).wait()).status == "timed_out"
        assert trio.current_time() - began == pytest.approx(300 - before, abs=0.1)

    async with sim.open_host(tasks=[slow]) as host:
        handle = await start(host, slow(how), timeout=300)
        await sim.advance(before)
        await host.pause(handle.id)
        await sim.advance(1000)
        if not restart:
            await go_on(host)
            return
        host.stop()
    async with sim.open_host(tasks=[slow]) as host:
        await go_on(host)


async def test_a_steps_timeout_does_not_run_while_a_step_inside_it_is_paused(sim):
    @creche.task
    async def body(ctx):
        async def outer():
            for name in "ab":
                await ctx.step(name, trio.sleep, 10)

        await ctx.step("outer", outer, timeout=30)

    async with sim.open_host(tasks=[body]) as host:
        handle = await start(host, body())
        await sim.advance(5)
        await host.pause(handle.id)
        await sim.advance(100)
        await host.unpause(handle.id)
        assert (await handle.wait()).status == "succeeded"


async def test_a_child_cannot_be_unpaused_from_under_its_parent(sim):
    async with sim.open_host(tasks=TASKS, deps=Effects()) as host:
        handle = await start(host, boss())
        await sim.settle()
        await host.pause(handle.id)
        [child] = await host.list(definition="worker")
        with pytest.raises(creche.Conflict, match=f"descendant of task {handle.id[-8:]}"):
            await host.unpause(child.task_id)


async def test_a_child_that_was_itself_paused_stays_so_when_its_parent_goes_on(sim):
    async with sim.open_host(tasks=TASKS, deps=Effects()) as host:
        handle = await start(host, boss())
        await sim.settle()
        [child] = await host.list(definition="worker")
        for task_id in (child.task_id, handle.id):
            await host.pause(task_id)
        await host.unpause(handle.id)
        assert [task.paused for task in await host.list()] == [True, False]


@pytest.mark.parametrize("wait", [30, HOUR])
async def test_a_paused_task_is_cancelled_with_its_cleanup(sim, wait):
    @creche.task(resume=True)
    async def body(ctx):
        try:
            await worker.fn(ctx)
        finally:
            if not ctx.suspending:
                with ctx.settling():
                    await ctx.step("undo", ctx.deps.do, "undo")

    effects = Effects()
    async with sim.open_host(tasks=[body], deps=effects) as host:
        handle = await start(host, body())
        await sim.advance(5)
        await host.pause(handle.id)
        await sim.advance(wait)
        record = await handle.cancel()
        assert (record.status, record.paused, effects) == ("cancelled", False, ["w0", "undo"])


async def test_a_retry_of_a_paused_task_is_paused(sim):
    async with sim.open_host(tasks=TASKS, deps=Effects()) as host:
        old = await start(host, worker())
        await host.pause(old.id)
        await old.cancel()
        new = await host.retry(old.id)
        await sim.advance(100)
        assert (await host.get(new.id)).waiting_on == "pause"
        await host.unpause(new.id)
        assert await new.result() == 3


async def test_an_answer_given_during_a_pause_is_kept(sim):
    @creche.task(resume=True)
    async def body(ctx):
        said = await ctx.wait_signal("word", str, prompt="Which?")
        return await ctx.step("use", ctx.deps.do, said)

    effects = Effects()
    async with sim.open_host(tasks=[body], deps=effects) as host:
        handle = await start(host, body())
        await sim.advance(HOUR)
        await host.pause(handle.id)
        await host.answer((await host.question(handle.id)).id, "this")
        await sim.advance(HOUR)
        assert effects == []
        await host.unpause(handle.id)
        assert await handle.result() == "this"


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize("turns", range(0, 40, 3))
async def test_no_step_starts_after_pause_has_returned(sim, turns, once):
    @creche.task(resume=True)
    async def body(ctx):
        for number in range(20):
            await ctx.step("note", ctx.deps.append, number, once=once)

    notes = []
    async with sim.open_host(tasks=[body], deps=notes) as host:
        handle = await start(host, body(), budget={"usd": 1})
        for _ in range(turns):
            await trio.lowlevel.checkpoint()
        await host.pause(handle.id)
        seen = len(notes)
        await sim.advance(100)
        assert len(notes) == seen
        await host.unpause(handle.id)
        await handle.result()
    assert notes == list(range(20))


async def test_what_has_ended_or_is_reported_cannot_be_paused(sim):
    async with sim.open_host(tasks=TASKS, deps=Effects()) as host:
        await (handle := await start(host, worker(0))).wait()
        with pytest.raises(creche.Conflict, match="nothing to pause"):
            await host.pause(handle.id)
        await host.lifecycle.create_running(runtime="cli", run_id="r", owner_key="s", task="t")
        with pytest.raises(creche.Conflict, match="not run by creche"):
            await host.pause("r")


@pytest.mark.parametrize(("timeout", "status"), [(31, "succeeded"), (20, "failed")])
async def test_a_steps_timeout_does_not_run_while_it_waits_for_a_paused_child(sim, timeout, status):
    @creche.task(resume=True)
    async def body(ctx):
        await ctx.step("delegate", boss.fn, ctx, timeout=timeout)

    async with sim.open_host(tasks=[body, worker], deps=Effects()) as host:
        handle = await start(host, body())
        await sim.advance(5)
        await host.pause(handle.id)
        await sim.advance(HOUR)
        assert (await host.get(handle.id)).active
        await host.unpause(handle.id)
        assert (await handle.wait()).status == status


async def test_a_cancel_lets_go_the_cleanup_that_a_pause_was_holding(sim):
    @creche.task
    async def body(ctx):
        try:
            await worker.fn(ctx, 1)
        finally:
            with ctx.settling():
                await ctx.step("undo", ctx.deps.do, "undo")

    async with sim.open_host(tasks=[body], deps=(effects := Effects())) as host:
        handle = await start(host, body())
        await sim.settle()
        await host.pause(handle.id)
        await sim.advance(30)
        await handle.cancel()
    assert effects == ["w0", "undo"]


async def test_a_pause_reaches_a_descendant_whose_parent_has_been_pruned(sim):
    @creche.task(resume=True)
    async def relay(ctx, left: int):
        if left:
            await ctx.spawn(relay(left - 1), detach=True, notify="silent")
        if left in (0, 5):
            await ctx.wait_signal("never")

    async with sim.open_host(tasks=[relay]) as host:
        root = await start(host, relay(5))
        await sim.settle()
    sim.jump(8 * DAY)
    async with sim.open_host(tasks=[relay]) as host:
        await host.maintenance(apply=True)
        await host.pause(root.id)
        assert [task.paused for task in await host.list()] == [True, False, True]


async def test_a_step_that_is_still_waiting_for_a_thread_does_not_start_in_a_pause(sim):
    @creche.task
    async def body(ctx):
        await ctx.step("note", ctx.deps.append, "ran", thread=True)

    threads = trio.to_thread.current_default_thread_limiter()
    threads.total_tokens = 1
    async with sim.open_host(tasks=[body], deps=(notes := [])) as host:
        async with threads:
            handle = await start(host, body())
            await sim.advance(1)
            await host.pause(handle.id)
        await sim.advance(1)
        assert (notes, threads.borrowed_tokens) == ([], 0)
        await host.unpause(handle.id)
        await handle.result()
    assert (notes, threads.borrowed_tokens) == (["ran"], 0)
