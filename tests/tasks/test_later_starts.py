"""``at``, ``delay`` and ``debounce``."""

import datetime
import zoneinfo

import pytest
import trio
from durable_tools import DAY, HOUR, Effects, finish, interrupt, start

import creche
from creche.testing import sweep_crashes

#: Where a simulation's wall clock starts.
EPOCH = datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC)
BURST = {"key": "k", "debounce": 10}


@creche.task(resume=True)
async def save(ctx, text: str = "", seconds: float = 0) -> str:
    await ctx.deps.do(f"{text}@{trio.current_time():g}", seconds)
    if text == "bad" and len(ctx.deps) == 1:
        raise OSError("the first run fails")
    return text


@creche.task(resume=True)
async def typist(ctx, texts: list[str], detach: bool = False) -> str:
    for text in texts:
        handle = await ctx.spawn(save(text), detach=detach, **BURST)
        await ctx.sleep("pause", 4)
    return await handle.result()


@creche.task(resume=True)
async def planner(ctx) -> str:
    return await (await ctx.spawn(save("child"), delay=HOUR)).result()


@pytest.fixture
def effects():
    return Effects()


@pytest.fixture
def hosting(effects):
    return {"tasks": [save, typist, planner], "deps": effects}


async def description(host, handle):
    return (await host.waits(handle.id)).description


@pytest.mark.parametrize(
    "when",
    [
        {"delay": HOUR},
        {"delay": datetime.timedelta(hours=1)},
        {"at": datetime.datetime(2030, 1, 1, 10, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo"))},
    ],
)
async def test_a_task_is_a_queued_row_until_its_time(sim, hosting, effects, when):
    async with sim.open_host(**hosting) as host:
        handle = await start(host, save("a"), **when)
        task = await host.get(handle.id)
        assert (task.status, task.waiting_on) == ("queued", "start")
        assert task.start_at == task.wake_at == sim.now() + HOUR * 1000
        assert host.statistics().tasks_held == 0
        await handle.result()
    assert effects == ["a@3600"]


@pytest.mark.parametrize("when", [{"delay": 0}, {"at": EPOCH.replace(year=1)}])
async def test_a_time_that_has_passed_starts_it_at_once(sim, hosting, effects, when):
    async with sim.open_host(**hosting) as host:
        await start(host, save("a"), **when)
    assert effects == ["a@0"]


async def test_the_views_explain_a_later_start_and_the_audit_finds_no_fault(sim, hosting):
    async with sim.open_host(**hosting) as host:
        handle = await start(host, save(), delay=3 * HOUR)
        await start(host, save(), at=datetime.datetime.max.replace(tzinfo=datetime.UTC))
        await sim.advance(HOUR)
        assert await description(host, handle) == "starts in 2h"
        assert "starts in 2h" in await host.session("s").board()
        assert creche.as_json(await host.get(handle.id))["startAt"] == sim.now() + 2 * HOUR * 1000
        assert await host.audit() == []


@pytest.mark.parametrize(("away", "began"), [(60, "a@3600"), (3 * DAY, "a@259200")])
async def test_a_later_start_outlives_its_host(sim, hosting, effects, away, began):
    async with sim.open_host(**hosting) as host:
        handle = await start(host, save("a"), delay=HOUR)
    await sim.advance(away)
    await finish(sim, handle.id, save, deps=effects)
    assert effects == [began]


async def test_the_wait_for_a_start_does_not_count_against_the_timeout(sim, hosting):
    async with sim.open_host(**hosting) as host:
        assert await (await start(host, save("a", 4), delay=HOUR, timeout=5)).result() == "a"


async def test_a_flows_cancel_ends_a_task_before_its_start(sim, hosting, effects):
    async with sim.open_host(**hosting) as host:
        flow = await host.session("s").create_flow("goal")
        handle = await flow.spawn(save(), delay=HOUR)
        await flow.cancel()
        await sim.advance(2 * HOUR)
        assert ((await handle.wait()).status, effects) == ("cancelled", [])


async def test_a_repeated_key_keeps_the_first_time(sim, hosting, effects):
    async with sim.open_host(**hosting) as host:
        await start(host, save("a"), key="k", delay=10)
        await (await start(host, save("a"), key="k", delay=99)).result()
    assert effects == ["a@10"]


@pytest.mark.parametrize("retried", ["itself", "its parent"])
async def test_a_retry_keeps_the_time(sim, hosting, effects, retried):
    async with sim.open_host(**hosting) as host:
        call, delay = (save("child"), HOUR) if retried == "itself" else (planner(), None)
        handle = await start(host, call, delay=delay)
        await sim.advance(60)
        await handle.cancel()
        await (await host.retry(handle.id)).result()
    assert effects == ["child@3600"]


async def test_a_replayed_parent_keeps_its_childs_time(sim, effects):
    parent = await interrupt(sim, planner(), save, after=30, deps=effects)
    await finish(sim, parent, planner, save, deps=effects)
    assert effects == ["child@3600"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"at": datetime.datetime(2030, 1, 2)}, "at has no time zone"),
        ({"at": EPOCH.date()}, "at must be a datetime with a time zone, not date"),
        ({"at": 60}, "use delay="),
        ({"delay": -1}, "delay must be zero or more"),
        ({"delay": float("nan")}, "delay must be zero or more"),
        ({"delay": "5m"}, "delay must be a number of seconds"),
        ({"debounce": float("inf"), "key": "k"}, "debounce must be zero or more"),
        ({"at": EPOCH, "delay": 0}, "at= and delay= each say when"),
        ({"delay": 1, **BURST}, "delay= and debounce= each say when"),
        ({"debounce": 1}, "needs a key"),
        ({"exclusive": "x", **BURST}, "exclusive= would drop a call"),
    ],
)
async def test_a_bad_time_is_refused_and_nothing_is_written(sim, hosting, options, error):
    async with sim.open_host(**hosting) as host:
        with pytest.raises(creche.InvalidInput, match=error):
            await start(host, save(), **options)
        assert await host.list() == []


async def test_a_burst_is_one_run_with_the_last_call(sim, hosting, effects):
    async with sim.open_host(**hosting) as host:
        handles = []
        for text in "abc":
            handles.append(await start(host, save(text), label=text, **BURST))
            await sim.advance(9)
        assert [await handle.result() for handle in handles] == ["c"] * 3
        assert [task.label for task in await host.list()] == ["c"]
    assert effects == ["c@28"]


async def test_a_last_call_with_no_arguments_replaces_those_before_it(sim, hosting):
    async with sim.open_host(**hosting) as host:
        await start(host, save("a"), **BURST)
        assert await (await host.session("s").spawn("save", **BURST)).result() == ""


async def test_calls_that_share_a_commit_are_one_burst(sim, hosting, effects):
    async with sim.open_host(**hosting) as host:
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(lambda: start(host, save("a"), **BURST))
        await sim.advance(60)
    assert effects == ["a@10"]


async def test_each_key_of_each_session_has_its_own_burst(sim, hosting, effects):
    async with sim.open_host(**hosting) as host:
        await start(host, save("a"), **BURST)
        await start(host, save("b"), key="other", debounce=10)
        await host.system("s").spawn(save("c"), **BURST)
        await sim.advance(60)
    assert sorted(effects) == ["a@10", "b@10", "c@10"]


async def test_a_call_joins_a_task_that_still_waits_for_a_slot(sim, hosting, effects):
    async with sim.open_host(**hosting, lanes={"default": 1}) as host:
        await start(host, save("busy", 15))
        await start(host, save("a"), **BURST)
        await sim.advance(12)
        await (await start(host, save("b"), **BURST)).result()
    assert effects == ["busy@0", "b@22"]


async def test_calls_during_a_run_make_one_more_run_after_it(sim, hosting, effects):
    async with sim.open_host(**hosting) as host:
        first = await start(host, save("a", 100), **BURST)
        await sim.advance(20)
        second = await start(host, save("b"), **BURST)
        await sim.advance(20)
        assert first.id[-8:] in await description(host, second)
        await start(host, save("c"), **BURST)
        assert (await first.result(), await second.result()) == ("a", "c")
    assert effects == ["a@10", "c@110"]


async def test_a_run_that_ends_does_not_cut_short_the_next_pause(sim, hosting, effects):
    async with sim.open_host(**hosting) as host:
        await start(host, save("a", 5), **BURST)
        await sim.advance(12)
        await (await start(host, save("b"), **BURST)).result()
    assert effects == ["a@10", "b@22"]


async def test_runs_do_not_overlap_though_the_one_between_them_is_cancelled(sim, hosting, effects):
    async with sim.open_host(**hosting) as host:
        await start(host, save("a", 100), key="k", debounce=0)
        await (await start(host, save("b"), key="k", debounce=0)).cancel()
        await (await start(host, save("c"), key="k", debounce=0)).result()
    assert effects == ["a@0", "c@100"]


async def test_a_call_after_the_run_begins_a_new_burst(sim, hosting, effects):
    async with sim.open_host(**hosting) as host:
        for _ in range(2):
            await (await start(host, save("a"), **BURST)).result()
        assert [task.key for task in await host.list()] == ["k", "k"]
    assert effects == ["a@10", "a@20"]


async def test_a_retry_waits_for_the_keys_present_run(sim, hosting, effects):
    async with sim.open_host(**hosting) as host:
        failed = await (await start(host, save("bad"), **BURST)).wait()
        await start(host, save("b", 100), **BURST)
        await sim.advance(20)
        await (await host.retry(failed.task_id)).result()
    assert effects == ["bad@10", "b@20", "bad@120"]


@pytest.mark.parametrize(
    ("first", "second", "error"),
    [({"key": "k"}, BURST, "without debounce"), (BURST, {"key": "k"}, "with debounce")],
)
async def test_a_key_is_debounced_always_or_never(sim, hosting, first, second, error):
    async with sim.open_host(**hosting) as host:
        await start(host, save(), **first)
        with pytest.raises(creche.Conflict, match=error):
            await start(host, save(), **second)


async def test_a_burst_is_of_one_definition(sim, hosting):
    async with sim.open_host(**hosting) as host:
        await start(host, save(), **BURST)
        with pytest.raises(creche.Conflict, match="spawned with save"):
            await start(host, planner(), **BURST)


async def test_a_replayed_call_neither_puts_off_the_run_nor_brings_back_old_arguments(sim, effects):
    parent = await interrupt(sim, typist(["a", "b"], True), save, after=5, deps=effects)
    async with sim.open_host(deps=effects, tasks=[save]) as host:
        await start(host, save("last"), **BURST)
    await sim.advance(2)
    assert await finish(sim, parent, typist, save, deps=effects) == "last"
    assert effects == ["last@15"]


async def test_a_parents_retry_goes_on_with_the_bursts_last_arguments(sim, hosting, effects):
    async with sim.open_host(**hosting) as host:
        failed = await (await start(host, typist(["a", "bad"]))).wait()
        assert await (await host.retry(failed.task_id)).result() == "bad"
    assert effects == ["bad@14", "bad@14"]


async def test_a_parents_retry_makes_again_a_burst_that_was_cut_off(sim, hosting, effects):
    async with sim.open_host(**hosting) as host:
        parent = await start(host, typist(["a", "b", "c"]))
        await sim.advance(5)
        await parent.cancel()
        assert await (await host.retry(parent.id)).result() == "c"
    assert effects == ["c@18"]


async def test_a_call_cannot_join_a_task_that_another_may_cancel(sim, hosting):
    async with sim.open_host(**hosting) as host:
        parent = await start(host, typist(["a"]))
        await sim.advance(1)
        with pytest.raises(creche.Conflict, match="cancelled with its parent"):
            await start(host, save("b"), **BURST)
        assert await parent.result() == "a"


async def test_a_child_cannot_wait_for_its_own_parents_turn_to_end(sim):
    @creche.task
    async def again(ctx) -> None:
        await ctx.spawn(again(), **BURST)

    async with sim.open_host(tasks=[again]) as host:
        task = await (await start(host, again(), **BURST)).wait()
    assert "could never be waited for" in task.error


def test_a_burst_ends_with_its_last_call_whichever_commit_a_crash_hits():
    async def scenario(sim):
        hosting = {"tasks": [save, typist], "deps": Effects()}
        async with sim.open_host(**hosting) as host:
            await (await start(host, typist(["a", "b", "c"]), key="typist")).wait()
        sim.heal()
        async with sim.open_host(**hosting) as host:
            result = await (await start(host, typist(["a", "b", "c"]), key="typist")).result()
            return result, len(await host.list()), hosting["deps"][0]

    outcomes = sweep_crashes(scenario, sample=12)
    assert set(outcomes) == {("c", 2, "c@18")}


@pytest.mark.parametrize(("paused_for", "began"), [(4, "a@10"), (30, "a@30")])
@pytest.mark.parametrize("when", [{"delay": 10}, BURST])
async def test_a_paused_task_starts_at_the_later_of_its_time_and_the_unpause(
    sim, hosting, effects, when, paused_for, began
):
    async with sim.open_host(**hosting) as host:
        handle = await start(host, save("a"), **when)
        await host.pause(handle.id)
        await sim.advance(paused_for)
        await host.unpause(handle.id)
        await handle.result()
    assert effects == [began]
