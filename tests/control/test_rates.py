"""A rate bounds how many steps start in any period."""

import httpx
import pytest
import trio
from durable_tools import start

import creche

API = {"api": creche.Rate(3, per=60)}


@creche.task(resume=True)
async def caller(ctx, who: str, calls: int = 1, at_once: bool = False, rate: str = "api"):
    def call(_):
        ctx.deps.append((trio.current_time(), who))

    async with trio.open_nursery() as nursery:
        for number in range(calls):
            if at_once:
                nursery.start_soon(lambda n=number: ctx.step("call", call, n, rate=rate))
            else:
                await ctx.step("call", call, number, rate=rate)


def assert_within(starts, count=3, per=60):
    times = sorted(at for at, _ in starts)
    assert all(later - at >= per for at, later in zip(times, times[count:], strict=False))
    assert times[-1] - times[0] < (len(times) - 1) // count * per + 5  # and none is wasted


@pytest.mark.parametrize(("tasks", "at_once"), [(1, False), (1, True), (10, False)])
@pytest.mark.parametrize("per", [1, 600])
async def test_no_more_steps_start_in_any_period_than_the_rate(sim, tasks, at_once, per):
    starts, rates = [], {"api": creche.Rate(3, per=per)}
    async with sim.open_host(tasks=[caller], deps=starts, rates=rates) as host:
        handles = [await start(host, caller("a", 10 // tasks, at_once)) for _ in range(tasks)]
        await creche.gather(handles)
    assert len(starts) == 10
    assert_within(starts, per=per)


async def test_a_rate_holds_over_hosts(sim):
    starts = []
    options = {"tasks": [caller], "deps": starts, "rates": API}
    async with sim.open_host(**options) as one, sim.open_host(**options) as two:
        for handle in [await start(host, caller("a", 5)) for host in (one, two)]:
            await handle.result()
    assert_within(starts)


async def test_a_rate_holds_across_a_crash(sim):
    starts = []
    async with sim.open_host(tasks=[caller], deps=starts, rates=API) as host:
        handle = await start(host, caller("a", 7))
        await sim.advance(1)
        sim.crash()
    async with sim.open_host(tasks=[caller], deps=starts, rates=API) as host:
        await (await host.handle(handle.id)).result()
    assert_within(starts)


async def test_a_slow_commit_does_not_bring_two_starts_closer(sim):
    starts = []
    async with sim.open_host(tasks=[caller], deps=starts, rates=API) as host:
        sim.slow_disk(2)
        await creche.gather([await start(host, caller("a", 4)) for _ in range(5)])
    times = sorted(at for at, _ in starts)
    assert min(later - at for at, later in zip(times, times[3:], strict=False)) >= 60


async def test_a_session_with_many_steps_waiting_does_not_keep_another_out(sim):
    starts, rates = [], {"api": creche.Rate(1, per=10)}
    async with sim.open_host(tasks=[caller], deps=starts, rates=rates) as host:
        busy = [await host.session("a").spawn(caller("a")) for _ in range(9)]
        await sim.advance(1)
        await creche.gather([*busy, await host.session("b").spawn(caller("b", 3))])
    assert "".join(who for _, who in starts) == "aabababaaaaa"


async def test_a_step_that_waits_for_a_rate_has_no_slot_and_says_why(sim):
    async with sim.open_host(tasks=[caller], deps=[], rates=API) as host:
        handle = await start(host, caller("a", 4))
        await sim.advance(1)
        assert host.statistics().slots_used["default"] == 0
        assert 'rate "api"' in (await host.waits(handle.id)).description
        [report] = await host.rates()
        assert (report.rate, report.started, report.waiting) == (API["api"], 3, 1)


async def test_a_cancelled_step_gives_its_turn_to_the_next(sim):
    starts, rates = [], {"api": creche.Rate(1, per=10)}
    async with sim.open_host(tasks=[caller], deps=starts, rates=rates) as host:
        handles = [await start(host, caller(who)) for who in "abc"]
        await sim.advance(1)
        await handles[1].cancel()
        await handles[2].result()
    assert starts == [(0, "a"), (pytest.approx(10, abs=0.1), "c")]


@pytest.mark.parametrize("retry", [None, creche.Retry(2)])
async def test_a_retry_after_from_one_step_holds_the_whole_rate(sim, retry):
    @creche.task
    async def refused(ctx):
        def call():
            if trio.current_time() < 100:
                raise creche.RetryAfter(100)

        await ctx.step("call", call, rate="api", retry=retry)

    starts = []
    async with sim.open_host(tasks=[caller, refused], deps=starts, rates=API) as host:
        await start(host, refused())
        await sim.advance(1)
        await (await start(host, caller("b"))).result()
    assert starts == [(pytest.approx(100), "b")]


@pytest.mark.parametrize(
    ("status", "headers", "held_until"),
    [
        (429, {"Retry-After": "100"}, 100),
        (429, {"Retry-After": "soon"}, 1),
        (429, {}, 1),
        (500, {"Retry-After": "100"}, 1),
    ],
)
async def test_a_429_holds_the_rate_for_as_long_as_it_asks(sim, status, headers, held_until):
    response = httpx.Response(status, headers=headers, request=httpx.Request("GET", "http://api"))

    @creche.task
    async def refused(ctx):
        with pytest.raises(httpx.HTTPStatusError):
            await ctx.step("call", lambda: response.raise_for_status(), rate="api")

    starts = []
    async with sim.open_host(tasks=[caller, refused], deps=starts, rates=API) as host:
        await (await start(host, refused())).result()
        await sim.advance(1)
        await (await start(host, caller("b"))).result()
    assert starts == [(pytest.approx(held_until), "b")]


async def test_the_rate_of_the_last_host_to_open_holds_for_those_that_wait(sim):
    starts = []
    async with sim.open_host(tasks=[caller], deps=starts, rates=API) as host:
        handle = await start(host, caller("a", 6))
        await sim.advance(1)
        async with sim.open_host(rates={"api": creche.Rate(6, per=60)}):
            await handle.result()
    assert starts[-1][0] == 1


async def test_an_unknown_rate_is_refused_with_those_that_there_are(sim):
    async with sim.open_host(tasks=[caller], deps=[], rates=API) as host:
        handle = await start(host, caller("a", rate="apj"))
        assert "no rate 'apj', only api" in (await handle.wait()).error
        assert await host.steps(handle.id) == []


@pytest.mark.parametrize(("count", "per"), [(0, 1), (1.5, 1), (1, 0), (1, -1), (1, float("nan"))])
def test_a_rate_that_makes_no_sense_is_refused(count, per):
    with pytest.raises(creche.InvalidInput, match="a rate's"):
        creche.Rate(count, per=per)


async def test_a_clock_that_is_set_back_holds_a_rate_for_only_one_period(sim):
    async with sim.open_host(tasks=[caller], deps=(starts := []), rates=API) as host:
        await (await start(host, caller("a", 3))).result()
        sim.jump(-86_400)
        await start(host, caller("a", 3))
        await sim.advance(100)
    assert len(starts) == 6
    assert_within(starts)


@pytest.mark.parametrize("timeout", [None, 1000])
async def test_steps_that_waited_for_threads_do_not_all_start_together(sim, timeout):
    @creche.task
    async def body(ctx):
        def call():
            ctx.deps.append((trio.from_thread.run_sync(trio.current_time), "a"))

        await ctx.step("call", call, rate="api", thread=True, timeout=timeout)

    threads = trio.to_thread.current_default_thread_limiter()
    threads.total_tokens = 1
    async with sim.open_host(tasks=[body], deps=(starts := []), rates=API) as host:
        async with threads:
            handles = [await start(host, body()) for _ in range(6)]
            await sim.advance(200)
        await creche.gather(handles)
    assert_within(starts)
