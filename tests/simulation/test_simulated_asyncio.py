"""asyncio bodies under a simulation."""

import asyncio
import collections
import contextlib
import contextvars
import itertools

import anyio
import pytest
import sniffio
import trio

import creche
from creche.supervisors.body.replay import Replay
from creche.testing import Simulation, Violation, sweep_crashes, sweep_faults

DAY = 86_400


def as_task(body, **options):
    return creche.task(name="job", resume=True, loop="asyncio", **options)(body)


async def result_and_seconds(sim, body):
    job = as_task(body)
    async with sim.open_host(tasks=[job]) as host:
        began = sim.now()
        result = await (await host.session("s").spawn(job())).result()
        return result, (sim.now() - began) / 1000


async def crashed(sim, body):
    """Crash a host a minute after it has begun the body, and let an hour go by."""
    job = as_task(body)
    async with sim.open_host(tasks=[job]) as host:
        await host.session("s").spawn(job())
        await sim.advance(60)
        then = sim.now()
        sim.crash()
    assert sim.now() == then
    await sim.advance(3600)


async def test_a_body_finds_itself_on_asyncio(sim):
    async def body(ctx):
        return [sniffio.current_async_library(), trio.lowlevel.in_trio_task()]

    assert await result_and_seconds(sim, body) == (["asyncio", False], 0)


@pytest.mark.parametrize("days_before", [0, 4000])
async def test_asyncio_sleep_follows_virtual_time(sim, days_before):
    async def body(ctx):
        await asyncio.sleep(600)
        await ctx.step("inside", asyncio.sleep, 0.25)

    await sim.advance(days_before * DAY)
    assert await result_and_seconds(sim, body) == (None, 600.25)


async def with_timeout(call):
    async with asyncio.timeout(30):
        await call


async def with_anyio(call):
    with anyio.fail_after(30):
        await call


@pytest.mark.parametrize("limit", [with_timeout, with_anyio, lambda c: asyncio.wait_for(c, 30)])
async def test_timeouts_follow_virtual_time(sim, limit):
    async def body(ctx):
        await limit(ctx.step("quick", asyncio.sleep, 29))
        with pytest.raises(TimeoutError):
            await limit(ctx.step("slow", asyncio.sleep, 31))

    assert await result_and_seconds(sim, body) == (None, 59)


async def test_a_busy_body_takes_no_virtual_time(sim):
    async def body(ctx):
        for _ in range(2000):
            await asyncio.sleep(0)

    assert await result_and_seconds(sim, body) == (None, 0)


async def test_a_scenario_can_wake_a_body(sim):
    go = asyncio.Event()

    async def body(ctx):
        await go.wait()

    job = as_task(body)
    async with sim.open_host(tasks=[job]) as host:
        handle = await host.session("s").spawn(job())
        await sim.settle()
        go.set()
        await sim.settle()
        assert (await host.get(handle.id)).status == "succeeded"


def test_a_body_that_hangs_fails_the_run():
    async def body(ctx):
        await asyncio.Future()

    with pytest.raises(Violation, match="still waiting"):
        Simulation(patience=100).run(lambda sim: result_and_seconds(sim, body))


async def test_a_host_that_closes_lets_what_is_left_on_its_loop_wind_down(sim):
    effects, kept = [], []

    async def connection():
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(1)
            effects.append("closed")

    async def body(ctx):
        await ctx.step("connect", lambda: kept.append(asyncio.create_task(connection())))

    await result_and_seconds(sim, body)
    assert effects == ["closed"]


async def cleans_up(ctx, effect):
    try:
        await asyncio.sleep(100)
    finally:
        await asyncio.sleep(0)
        effect()


async def shields(ctx, effect):
    async def work():
        await asyncio.sleep(100)
        effect()

    await asyncio.shield(work())


async def shields_with_anyio(ctx, effect):
    with anyio.CancelScope(shield=True):
        await anyio.sleep(100)
        effect()


async def hands_on(ctx, effect):
    async def work():
        effect()

    try:
        await asyncio.sleep(100)
    finally:
        await asyncio.gather(work(), asyncio.to_thread(effect), ctx.step("undo", effect))


async def never_gives_up(ctx, effect):
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(100)
            effect()


async def sets_a_timer(ctx, effect):
    asyncio.get_running_loop().call_later(100, effect)
    await asyncio.Future()


async def cleans_up_in_a_step(ctx, effect):
    await ctx.step("work", cleans_up, ctx, effect)


async def cleans_up_in_a_generator(ctx, effect):
    async def numbers():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)
            effect()

    async for _ in numbers():
        await asyncio.sleep(100)


@pytest.mark.parametrize(
    "part",
    [
        cleans_up,
        shields,
        shields_with_anyio,
        hands_on,
        never_gives_up,
        sets_a_timer,
        cleans_up_in_a_step,
        cleans_up_in_a_generator,
    ],
)
async def test_after_a_crash_no_await_of_a_body_returns(sim, part):
    effects = []

    async def body(ctx):
        effects.append("began")
        await part(ctx, lambda: effects.append("went on"))

    await crashed(sim, body)
    assert effects == ["began"]


async def test_a_step_can_crash_its_own_host(sim):
    tries = []

    def charge():
        tries.append(1)
        if len(tries) == 1:
            sim.crash()

    async def body(ctx):
        await ctx.step("charge", charge)
        return len(tries)

    job = as_task(body)
    for _ in range(2):
        async with sim.open_host(tasks=[job]) as host:
            result = await (await host.session("s").spawn(job(), key="one")).result()
    assert result == 2


async def busy_day(sim):
    calls, serial = [], itertools.count()

    async def call(what, seconds):
        calls.append(what)
        await asyncio.sleep(seconds)
        return next(serial)

    @creche.task(resume=True, loop="asyncio")
    async def child(ctx) -> int:
        return await ctx.step("child", asyncio.to_thread, len, "abc")

    async def body(ctx):
        tasks = [asyncio.create_task(ctx.step("tool", call, name, 1)) for name in "abc"]
        done, _ = await asyncio.wait(tasks)
        await asyncio.gather(*(ctx.step("note", call, t.result(), 0) for t in done))
        with contextlib.suppress(TimeoutError):
            await with_timeout(ctx.step("slow", call, "slow", 100))
        await ctx.sleep("rest", 90)
        return await (await ctx.spawn(child())).result()

    job, result = as_task(body), None
    for _ in range(2):
        with contextlib.suppress(creche.StorageError):
            async with sim.open_host(tasks=[job, child]) as host:
                result = await (await host.session("s").spawn(job(), key="one")).result()
        sim.heal()
    return result, calls, sim.timeline


def test_a_crash_sweep_of_an_asyncio_body_repeats_only_what_was_cut_off():
    runs = sweep_crashes(busy_day, sample=16)
    assert {result for result, _, _ in runs} == {3}
    assert {max(collections.Counter(calls).values()) for _, calls, _ in runs} == {1, 2}


def test_a_sweep_of_an_asyncio_body_is_the_same_under_one_seed():
    assert sweep_crashes(busy_day, seed=5, sample=3) == sweep_crashes(busy_day, seed=5, sample=3)


def test_an_asyncio_body_outlasts_faults():
    assert {result for result, _, _ in sweep_faults(busy_day, sample=1)} == {3}


def test_the_witness_sees_a_false_replay_in_an_asyncio_loop(monkeypatch):
    serial = itertools.count()

    async def body(ctx):
        for _ in range(2):
            await ctx.step("draw", lambda: next(serial))
        await asyncio.Future()

    async def scenario(sim):
        await crashed(sim, body)
        real = Replay.repeat_or_raise

        async def one_more(*args):
            return await real(*args) + 1

        monkeypatch.setattr(Replay, "repeat_or_raise", one_more)
        async with sim.open_host(tasks=[as_task(body)]):
            await sim.settle()
            sim.crash()

    with pytest.raises(Violation, match="'draw' that gave 0, and then gave 1"):
        Simulation().run(scenario)


async def test_a_replay_does_not_sit_out_the_sleep_before_each_heartbeat(sim):
    async def body(ctx):
        async def heartbeat():
            for _ in itertools.count():
                await asyncio.sleep(60)
                await ctx.step("beat", lambda: None)

        beating = asyncio.create_task(heartbeat())
        for _ in range(6):
            await ctx.step("work", asyncio.sleep, 100)
        beating.cancel()

    job = as_task(body)
    async with sim.open_host(tasks=[job]) as host:
        task_id = (await host.session("s").spawn(job())).id
        await sim.advance(550)
        sim.crash()
    began = sim.now()
    async with sim.open_host(tasks=[job]) as host:
        await (await host.handle(task_id)).result()
    assert (sim.now() - began) / 1000 == pytest.approx(100, abs=5)


async def through_wait(task):
    await asyncio.wait([task])


async def through_a_shield(task):
    await asyncio.shield(task)


@pytest.mark.parametrize("watch", [through_wait, through_a_shield])
async def test_an_edited_call_is_replayed_at_once_while_the_body_only_watches_it(sim, watch):
    times, calls = [], []

    async def body(ctx):
        times.append(sim.now())
        step = ctx.step("model", calls.append, f"It is {sim.now()}.")
        await watch(asyncio.create_task(step))
        times.append(sim.now())
        if ctx.attempt == 1:
            await asyncio.Future()

    await crashed(sim, body)
    async with sim.open_host(tasks=[as_task(body)]) as host:
        await sim.advance(60)
        assert [task.status for task in await host.list()] == ["succeeded"]
    assert (len(calls), times[3] - times[2]) == (1, 0)


def outside(seconds):
    """A task of the application's, and no branch of the body that calls this."""
    return contextvars.Context().run(asyncio.create_task, asyncio.sleep(seconds))


async def an_event_from_outside(seconds):
    event = asyncio.Event()
    outside(seconds).add_done_callback(lambda _: event.set())
    await event.wait()


async def a_task_from_outside(seconds):
    await outside(seconds)


async def a_gather_from_outside(seconds):
    await asyncio.gather(outside(seconds), outside(1))


async def first_of(*rivals):
    await asyncio.wait(map(asyncio.ensure_future, rivals), return_when=asyncio.FIRST_COMPLETED)


async def within_five_seconds(waiting):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(5):
            await waiting


@pytest.mark.parametrize(
    "give_up",
    [
        lambda slow: within_five_seconds(through_wait(slow)),
        lambda slow: within_five_seconds(through_a_shield(slow)),
        lambda slow: asyncio.wait([slow], timeout=5),
        lambda slow: first_of(slow, asyncio.gather(outside(5))),
        lambda slow: first_of(slow, a_task_from_outside(5)),
        lambda slow: first_of(slow, an_event_from_outside(5)),
        lambda slow: a_task_from_outside(5),
        lambda slow: an_event_from_outside(5),
    ],
)
async def test_a_step_that_was_too_slow_and_left_running_is_too_slow_in_a_replay(sim, give_up):
    seen = []

    async def body(ctx):
        slow = asyncio.create_task(ctx.step("slow", asyncio.sleep, 20))
        await give_up(slow)
        seen.append(await ctx.step("thank" if slow.done() else "apologize", lambda: ctx.attempt))
        await slow
        if ctx.attempt == 1:
            await asyncio.Future()

    await crashed(sim, body)
    async with sim.open_host(tasks=[as_task(body)]):
        await sim.advance(60)
    assert seen == [1, 1]


@pytest.mark.parametrize("rival", [outside, a_task_from_outside, a_gather_from_outside])
async def test_a_body_that_waits_for_a_task_of_the_application_stays_loaded(sim, rival):
    loads = []

    async def body(ctx):
        loads.append(sim.now())
        await first_of(ctx.sleep("nap", 600), rival(300))

    _, seconds = await result_and_seconds(sim, body)
    assert (len(loads), seconds) == (1, 300)
