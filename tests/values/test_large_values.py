"""Large values are stored and read off the event loop, and in all else behave as small ones do."""

import dataclasses
import threading

import pytest
import trio

import creche
from creche.model.values.allowance import LARGE
from creche.testing import Simulation, sweep_crashes

PAD = "x" * LARGE


@dataclasses.dataclass
class Page:
    text: str

    def __post_init__(self):
        self.on_loop = trio.lowlevel.in_trio_run()


def on_loop(*pages):
    return {page.on_loop for page in pages}


@pytest.mark.parametrize(("text", "expected"), [("small", {True}), (PAD, {False})], ids=len)
async def test_only_a_large_value_is_read_on_a_thread(tmp_path, text, expected):
    seen = []

    @creche.task
    async def echo(ctx, page: Page) -> Page:
        return page

    @creche.task(resume=True, retry=creche.Retry(2, backoff=0))
    async def job(ctx, page: Page) -> Page:
        child = await ctx.spawn(echo(page))
        seen.extend([page, await ctx.step("load", Page, text), await child.result()])
        seen.extend([await ctx.wait_signal("page", Page), *await creche.gather([child])])
        seen.extend(await ctx.take_signals("more", Page))
        if ctx.attempt == 1:
            raise ValueError("so that it is replayed")
        return page

    async with creche.open_host(tmp_path, tasks=[job, echo]) as host:
        handle = await host.session("s").spawn(job(Page(text)))
        await host.signal(handle.id, "more", Page(text))
        await host.signal(handle.id, "page", Page(text), key="once")
        seen.append(await handle.result())
    assert seen == [Page(text)] * 13
    assert on_loop(*seen) == expected


async def test_the_loop_runs_while_a_large_value_is_stored_and_a_cancel_waits_for_it(tmp_path):
    storing, go_on = threading.Event(), threading.Event()

    class Slow:
        def __creche_dump__(self):
            storing.set()
            assert go_on.wait(30)
            return 1

        @classmethod
        def __creche_load__(cls, data):
            return cls()

    scope = trio.CancelScope()

    @creche.task(resume=True)
    async def job(ctx) -> None:
        with scope:
            await ctx.step("load", lambda: [[PAD], [Slow()]])

    async with creche.open_host(tmp_path, tasks=[job]) as host:
        handle = await host.session("s").spawn(job())
        await trio.to_thread.run_sync(storing.wait, 30)
        scope.cancel()
        go_on.set()
        await handle.result()
        assert [step.value for step in await host.steps(handle.id)] == [[[PAD], [1]]]


async def test_a_large_value_that_does_not_fit_is_refused_with_its_path(tmp_path):
    @creche.task
    async def job(ctx, pages: list[Page]) -> None: ...

    async with creche.open_host(tmp_path, tasks=[job]) as host:
        with pytest.raises(creche.InvalidInput, match=r"\$\[1\]\.text: expected str, got int"):
            await host.session("s").spawn(job([Page(PAD), Page(1)]))


async def test_a_long_text_result_is_its_summary_on_one_line(tmp_path):
    text = " one\n\ntwo  " * 20_000 + " " * 200_000 + PAD

    @creche.task
    async def job(ctx) -> str:
        return text

    async with creche.open_host(tmp_path, tasks=[job]) as host:
        record = await (await host.session("s").spawn(job())).wait()
    assert record.terminal_summary.split(" ") == text.split()


@creche.task(resume=True)
async def fetch(ctx) -> str:
    return PAD


@creche.task(resume=True)
async def race(ctx) -> list[str]:
    order = []

    async def branch(name, call, *args):
        await call(*args)
        order.append(name)
        await ctx.step(f"after {len(order)}", str, name)

    child = await ctx.spawn(fetch())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(branch, "large", ctx.step, "large", lambda: PAD)
        nursery.start_soon(branch, "small", ctx.step, "small", lambda: "")
        nursery.start_soon(branch, "child", child.result)
    return sorted(order)


async def run_race(sim):
    for _ in range(2):
        async with sim.open_host(tasks=[race, fetch]) as host:
            record = await (await host.session("s").spawn(race(), key="one")).wait()
        sim.heal()
    return record.status


def test_large_and_small_outcomes_keep_their_order_after_a_crash():
    assert set(sweep_crashes(run_race, sample=8)) == {"succeeded"}


def test_a_simulation_with_large_values_repeats():
    one, other = Simulation(seed=3), Simulation(seed=3)
    assert one.run(run_race) == other.run(run_race) == "succeeded"
    assert one.timeline == other.timeline
