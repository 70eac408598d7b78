"""Slots: lanes, priorities, a session's cap, and parking."""

import collections
import contextlib
import random

import pytest
import trio
from durable_tools import HOUR, Effects, nap, run, start

import creche

ONE = {"default": 1}


@creche.task
async def note(ctx, name: str, seconds: float = 1):
    await ctx.deps.do(f"{name}@{trio.current_time():g}", seconds)


async def test_queued_tasks_start_by_priority_and_then_by_age(sim):
    effects = Effects()
    async with sim.open_host(tasks=[note], deps=effects, lanes=ONE) as host:
        for name, priority in [("first", 0), ("low", -1), ("a", 0), ("high", 5), ("b", 0)]:
            last = await start(host, note(name), priority=priority)
        task = await host.get(last.id)
    assert (task.status, task.waiting_on) == ("queued", "lane")
    assert effects == ["first@0", "high@1", "a@2", "b@3", "low@4"]


async def test_a_full_lane_holds_up_no_other(sim):
    effects = Effects()
    async with sim.open_host(tasks=[note], deps=effects, lanes={"gpu": 2}) as host:
        for name in "abc":
            await start(host, note(name), lane="gpu")
        await start(host, note("plain"))
        assert host.statistics().slots_used == {"default": 1, "gpu": 2}
    assert effects == ["a@0", "b@0", "plain@0", "c@1"]


async def test_a_session_at_its_cap_lets_the_others_pass_in_every_lane(sim):
    effects, settings = Effects(), creche.Settings(session_slots=2)
    lanes = {"default": 3, "gpu": 3}
    async with sim.open_host(tasks=[note], deps=effects, lanes=lanes, settings=settings) as host:
        for lane in ["default"] * 4 + ["gpu"]:
            await host.session("greedy").spawn(note(lane, 10), lane=lane, priority=9)
        await host.session("modest").spawn(note("modest"))
        await host.system("greedy").spawn(note("system"))
    assert collections.Counter(effects) == {
        "default@0": 2,
        "modest@0": 1,
        "system@1": 1,
        "default@10": 2,
        "gpu@20": 1,
    }


@pytest.mark.parametrize("greedy", [1, 2, 4])
async def test_a_newcomer_gets_the_next_slot_however_long_the_backlogs_of_others(sim, greedy):
    effects = Effects()
    async with sim.open_host(tasks=[note], deps=effects, lanes={"default": 8}) as host:
        for number in range(40):
            await host.session(f"greedy-{number % greedy}").spawn(note("greedy", 10))
        await host.session("new").spawn(note("new", 10))
        await host.system("new").spawn(note("system", 10))
        await host.session("meek").spawn(note("meek", 10), priority=-1)
    assert [e for e in effects if "greedy" not in e][-1] == "meek@50"
    assert {"new@10", "system@10"} <= set(effects)
    assert effects.count("greedy@0") == 8  # no slot is kept idle


async def test_each_of_very_many_sessions_passes_a_backlog_in_its_turn(sim):
    effects = Effects()
    async with sim.open_host(tasks=[note], deps=effects, lanes={"default": 2}) as host:
        await host.session("greedy").spawn(note("long", 1000))
        for _ in range(100):
            await host.session("greedy").spawn(note("greedy"))
        for number in range(40):
            await (host.system if number % 2 else host.session)(f"s{number}").spawn(note("other"))
    assert sum(effect.startswith("other") for effect in effects[:50]) == 40


@pytest.mark.parametrize(("priority", "passes"), [(0, True), (-1, False)])
async def test_new_work_takes_turns_with_many_tasks_that_wake_at_once(sim, priority, passes):
    @creche.task(resume=True)
    async def sleeper(ctx):
        await ctx.sleep("nap", HOUR)
        await ctx.deps.do("woken", 1)

    effects = Effects()
    async with sim.open_host(tasks=[note, sleeper], deps=effects, lanes=ONE) as host:
        for _ in range(80):
            await start(host, sleeper())
        await trio.sleep(HOUR + 10)
        await start(host, note("new"), priority=priority)
        await trio.sleep(100)
    assert len(effects) == 81
    assert (effects[70:] == ["woken"] * 11) is passes


@pytest.mark.parametrize("others", [14, 15])
async def test_up_to_sixteen_sessions_are_all_looked_at_in_every_commit(sim, others):
    effects = Effects()
    async with sim.open_host(tasks=[note], deps=effects, lanes={"default": 2}) as host:
        for seconds in (1000, 1, 1, 1, 1):
            await host.session("greedy").spawn(note("greedy", seconds))
        for number in [*range(others)] * 2:
            await host.session(f"s{number}").spawn(note("other"))
    assert all(effect.startswith("other") for effect in effects[2:-3])


async def test_slots_that_come_free_together_are_shared_with_one_who_is_barely_ahead(sim):
    async with sim.open_host(tasks=[nap], lanes=ONE) as host:
        for key in "a" * 7 + "b" + "a" * 8 + "b" * 8:
            await host.session(key).spawn(nap(10))
        host.stop()
    async with sim.open_host(tasks=[nap], lanes={"default": 8}) as host:
        running = await host.list(status="running")
    assert collections.Counter(task.owner_key for task in running) == {"a": 4, "b": 4}


async def test_a_task_too_old_to_resume_leaves_its_slot_to_the_next_under_a_cap(sim):
    async with sim.open_host(tasks=[nap], lanes={"default": 4}) as host:
        for _ in range(4):
            await start(host, nap(10))
        fresh = await start(host, nap(10))
        await host.session("other").spawn(nap(HOUR), priority=1)
        host.stop()
    await sim.advance(25 * HOUR)
    settings = creche.Settings(session_slots=1)
    async with sim.open_host(tasks=[nap], lanes={"default": 3}, settings=settings) as host:
        await sim.settle()
        assert (await host.get(fresh.id)).status == "running"


async def test_a_queue_longer_than_one_commit_fills_its_lane(sim):
    async with sim.open_host(tasks=[nap], lanes=ONE) as host:
        async with trio.open_nursery() as nursery:
            for _ in range(300):
                nursery.start_soon(start, host, nap(1))
        host.stop()
    async with sim.open_host(tasks=[nap]) as host:
        await sim.settle()
        assert host.statistics().slots_used == {"default": 300}


@pytest.mark.parametrize("limit", [{"lanes": ONE}, {"settings": creche.Settings(session_slots=1)}])
async def test_a_tree_of_waiting_parents_needs_only_one_slot(sim, limit):
    @creche.task
    async def leaves(ctx, depth: int) -> int:
        if not depth:
            await trio.sleep(1)
            return 1
        return sum(await creche.gather([await ctx.spawn(leaves(depth - 1)) for _ in range(2)]))

    assert await run(sim, leaves(3), **limit) == 8
    assert trio.current_time() == 8


@pytest.mark.parametrize("wait", ["sleep", "signal", "child", "stranger"])
async def test_a_parked_task_regains_its_slot_ahead_of_new_work(sim, wait):
    effects = Effects()

    @creche.task
    async def parked(ctx):
        if wait == "sleep":
            await ctx.sleep("rest", 5)
        elif wait == "signal":
            with contextlib.suppress(creche.SignalTimeout):
                await ctx.wait_signal("go", timeout=5)
        else:
            spawn = ctx.spawn if wait == "child" else host.session("other").spawn
            await (await spawn(nap(5), lane="side")).wait()
        await effects.do(f"parked@{trio.current_time():g}", 1)

    lanes = ONE | {"side": 1}
    async with sim.open_host(tasks=[parked, note, nap], deps=effects, lanes=lanes) as host:
        handle = await start(host, parked())
        await sim.settle()
        await start(host, note("a", 10))
        await start(host, note("b"), priority=9)
        await sim.advance(7)
        task = await host.get(handle.id)
    assert (task.status, task.waiting_on) == ("running", "lane")
    assert effects == ["a@0", "parked@10", "b@11"]


async def test_a_parent_gets_the_very_slot_that_its_child_frees(sim):
    effects = Effects()

    @creche.task
    async def parent(ctx):
        await (await ctx.spawn(note("child", 5))).wait()
        await effects.do(f"parent@{trio.current_time():g}", 1)

    async with sim.open_host(tasks=[parent, note], deps=effects, lanes=ONE) as host:
        await start(host, parent())
        await sim.advance(1)
        await start(host, note("new"), priority=9)
    assert effects == ["child@0", "parent@5", "new@6"]


async def test_a_task_keeps_its_slot_while_another_of_its_branches_is_in_a_step(sim):
    effects = Effects()

    @creche.task
    async def body(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.sleep, "rest", 100)
            await ctx.step("work", trio.sleep, 10)

    async with sim.open_host(tasks=[body, note], deps=effects, lanes=ONE) as host:
        await start(host, body())
        await start(host, note("next"))
    assert effects == ["next@10"]


async def test_a_wait_inside_a_step_gives_up_the_slot(sim):
    @creche.task
    async def body(ctx):
        async def delegate():
            return await (await ctx.spawn(nap(1))).result()

        return await ctx.step("delegate", delegate)

    assert await run(sim, body(), nap, lanes=ONE) == 1


async def test_a_parent_that_gives_up_on_a_child_can_cancel_it_without_a_slot(sim):
    @creche.task
    async def parent(ctx):
        child = await ctx.spawn(nap(HOUR))
        with trio.move_on_after(10):
            await child.wait()
        status = (await child.cancel()).status
        return [status, await ctx.step("when", trio.current_time)]

    assert await run(sim, parent(), nap, lanes=ONE) == ["cancelled", 10]


async def test_a_parked_task_is_not_stale(sim):
    @creche.task
    async def body(ctx):
        await ctx.sleep("rest", 2 * HOUR)

    @creche.task
    async def parent(ctx):
        await (await ctx.spawn(body())).wait()

    async with sim.open_host(tasks=[parent, body]) as host:
        await start(host, parent())
        await sim.advance(HOUR)
        assert list(await host.audit()) == []


@pytest.mark.parametrize("sim_seed", range(8))
async def test_no_mix_of_waits_exceeds_a_limit_or_stalls(sim, sim_seed):
    chance, working, lanes = random.Random(sim_seed), collections.Counter(), {"default": 2, "b": 1}
    limits, excess = lanes | {"x": 2, "y": 2}, []

    async def work(*counters):
        working.update(counters)
        excess.extend(name for name in counters if working[name] > limits[name])
        await trio.sleep(chance.randint(0, 3))
        working.subtract(counters)

    def call(session, depth):
        lane = chance.choice(list(lanes))
        return node(session, lane, depth), {"lane": lane, "priority": chance.randint(0, 2)}

    @creche.task
    async def node(ctx, session: str, lane: str, depth: int):
        for _ in range(3):
            await ctx.step("work", work, session, lane)
            with trio.move_on_after(chance.choice([0, 1, 2, HOUR])):
                if depth and chance.random() < 0.6:
                    calls = [call(session, depth - 1) for _ in range(2)]
                    await creche.gather([await ctx.spawn(c, **options) for c, options in calls])
                else:
                    await ctx.sleep("rest", chance.randint(0, 3))

    settings = creche.Settings(session_slots=2)
    async with sim.open_host(tasks=[node], lanes=lanes, settings=settings) as host:
        handles = []
        for session in "xyx":
            root, options = call(session, 2)
            handles.append(await host.session(session).spawn(root, **options))
        await creche.gather(handles)
        assert {task.status for task in await host.list()} == {"succeeded"}
        assert host.statistics().slots_used == {"default": 0, "b": 0}
    assert excess == []
    assert trio.current_time() < HOUR


async def test_branches_that_wake_together_wait_together_for_their_slot(sim):
    @creche.task
    async def body(ctx):
        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(wake, ctx, name)
        return trio.current_time()

    async def wake(ctx, name):
        await ctx.sleep(name, 5)
        await ctx.step(name, int)

    async with sim.open_host(tasks=[body, nap], lanes={"default": 1}) as host:
        handle = await start(host, body())
        await start(host, nap(30))
        assert await handle.result() == 30


@pytest.mark.parametrize("seed", range(4))
async def test_under_a_cap_each_free_slot_goes_to_the_highest_priority_that_may_start(sim, seed):
    @creche.task(resume=True)
    async def hold(ctx, naps: bool):
        if naps:
            await ctx.sleep("nap", 3)
        await trio.sleep_forever()

    chance, cap = random.Random(seed), 1 + seed % 2
    settings = creche.Settings(session_slots=cap, unload_after=1)
    lanes, working = {"default": 4}, set()
    async with sim.open_host(tasks=[hold], lanes=lanes, settings=settings) as host:
        for _ in range(90):
            if working and chance.random() < 0.4:
                await host.cancel(chance.choice(sorted(working)))
            else:
                await host.session(chance.choice("aaaabbcde")).spawn(
                    hold(chance.random() < 0.3),
                    priority=chance.choice([0, 0, 0, 1, -1]),
                    delay=chance.choice([0, 0, 1.5]),
                )
            await sim.settle()
            active = [task for task in await host.list() if task.active]
            running = [task for task in active if task.waiting_on is None]
            held = collections.Counter(task.owner_key for task in running)
            able = [t for t in active if t.waiting_on == "lane" and held[t.owner_key] < cap]
            assert max(held.values(), default=0) <= cap
            assert len(running) == 4 or not able
            started = [task.priority for task in running if task.task_id not in working]
            assert not (started and able) or min(started) >= max(t.priority for t in able)
            await sim.advance(1)
            working = {t.task_id for t in await host.list(status="running") if not t.waiting_on}
        host.stop()


async def test_parked_tasks_of_a_capped_session_return_in_order_and_let_others_pass(sim):
    @creche.task
    async def napper(ctx, name: str, seconds: float):
        await ctx.sleep("nap", seconds)
        await ctx.deps.do(f"{name}@{trio.current_time():g}", 10)

    effects, settings = Effects(), creche.Settings(session_slots=1)
    async with sim.open_host(tasks=[napper], deps=effects, settings=settings) as host:
        for name, seconds in [("a3", 3), ("a1", 1), ("a2", 2), ("b", 4)]:
            await host.session(name[0]).spawn(napper(name, seconds))
    assert effects == ["a1@1", "b@4", "a2@11", "a3@21"]
