"""Charges, budgets and reservations over a tree of tasks."""

import decimal
import math

import pytest
import trio
from durable_tools import DAY, HOUR, Effects, finish, interrupt, start

import creche


@creche.task(resume=True)
async def spender(ctx, steps: int, usd: float = 1, reserve: float = 0, seconds: float = 1) -> int:
    async def call(number):
        await ctx.deps.do((ctx.task_id, number), seconds)
        await ctx.charge(usd=usd)

    for number in range(steps):
        await ctx.step("call", call, number, reserve={"usd": reserve})
    return steps


@creche.task(resume=True)
async def lead(ctx, children: int, steps: int, reserve: float = 0, detach: bool = False) -> list:
    calls = [spender(steps, reserve=reserve) for _ in range(children)]
    handles = [await ctx.spawn(call, detach=detach) for call in calls]
    if not detach:
        await creche.gather(handles)
    return [handle.id for handle in handles]


TASKS = [spender, lead]


async def told(view):
    return [notice for notice in await view.notices() if notice.kind == "budget"]


async def test_charges_add_up_exactly(sim):
    async with sim.open_host(tasks=TASKS, deps=Effects()) as host:
        handle = await start(host, spender(3, usd=0.1), budget={"usd": 0.3})
        assert await handle.result() == 3
        assert await host.usage(handle.id) == {"usd": 0.3}


async def test_usage_shows_for_a_step_a_task_a_tree_a_session_and_the_ledger(sim):
    async with sim.open_host(tasks=TASKS, deps=Effects()) as host:
        handle = await start(host, lead(2, 2))
        await (await host.session("other").spawn(spender(1, usd=10))).wait()
        child = (await handle.result())[0]
        assert [step.usage for step in await host.steps(child)] == [{"usd": 1}, {"usd": 1}]
        assert await host.usage(child) == {"usd": 2}
        assert await host.usage(handle.id) == {"usd": 4}
        assert await host.usage(handle.id, descendants=False) == {}
        assert await host.session("s").usage() == {"usd": 4}
        assert await host.usage() == {"usd": 14}
        with pytest.raises(creche.NotFound):
            await host.session("other").usage(child)


async def test_a_unit_is_the_same_however_it_is_typed(sim):
    async with sim.open_host(tasks=TASKS, deps=Effects()) as host:
        handle = await start(host, spender(2), budget={" USD ": decimal.Decimal(1)})
        await sim.advance(5)
        assert (await host.get(handle.id)).waiting_on == "budget"
        assert await host.budget(handle.id) == {"usd": 1}


@pytest.mark.parametrize("where", ["body", "step"])
async def test_a_replay_charges_nothing_again(sim, where):
    @creche.task(resume=True)
    async def body(ctx):
        for _ in range(2):
            await (
                ctx.charge(usd=1) if where == "body" else ctx.step("s", lambda: ctx.charge(usd=1))
            )
        await ctx.sleep("rest", 10)

    task_id = await interrupt(sim, body(), after=1)
    await finish(sim, task_id, body)
    async with sim.open_host() as host:
        assert await host.usage(task_id) == {"usd": 2}


async def test_a_step_that_ran_twice_is_charged_twice(sim):
    @creche.task(resume=True)
    async def body(ctx):
        async def call():
            await ctx.charge(tokens=100)
            await trio.sleep(10)

        await ctx.step("call", call)

    task_id = await interrupt(sim, body(), after=1)
    await finish(sim, task_id, body)
    async with sim.open_host() as host:
        assert [step.usage for step in await host.steps(task_id)] == [{"tokens": 200}]


async def test_a_charge_is_counted_though_its_task_is_being_cancelled(sim):
    @creche.task
    async def body(ctx):
        try:
            await trio.sleep_forever()
        finally:
            await ctx.charge(usd=2)

    async with sim.open_host(tasks=[body]) as host:
        handle = await start(host, body())
        await sim.settle()
        assert (await handle.cancel()).status == "cancelled"
        assert await host.usage(handle.id) == {"usd": 2}


@pytest.mark.parametrize("wait", [5, HOUR])
async def test_with_no_room_the_next_step_parks_until_the_budget_is_raised(sim, wait):
    effects = Effects()
    async with sim.open_host(tasks=TASKS, deps=effects) as host:
        handle = await start(host, spender(5), budget={"usd": 2}, notify="silent")
        await sim.advance(wait)
        assert (len(effects), host.statistics().slots_used["default"]) == (2, 0)
        assert (await host.get(handle.id)).unloaded == (wait == HOUR)
        assert "budget" in (await host.waits(handle.id)).description
        [notice] = await told(host)
        assert "budget of 2 usd; it has spent 2 usd" in notice.text
        await host.set_budget(notice.task_id, {"usd": 5})
        assert await told(host) == []
        assert (await handle.result(), len(effects)) == (5, 5)


async def test_the_session_is_told_once_for_each_budget_however_many_steps_wait(sim):
    async with sim.open_host(tasks=TASKS, deps=Effects()) as host:
        handle = await start(host, lead(5, 9, reserve=1), budget={"usd": 3})
        keys = set()
        for cap in (6, None):
            await sim.advance(HOUR)
            [notice] = await told(host)
            keys.add(notice.key)
            assert notice.task_id == handle.id
            await host.set_budget(handle.id, cap and {"usd": cap})
        await handle.result()
        assert (len(keys), await host.usage(handle.id)) == (2, {"usd": 45})


async def test_reservations_keep_parallel_children_within_the_budget(sim):
    effects = Effects()
    async with sim.open_host(tasks=TASKS, deps=effects) as host:
        handle = await start(host, lead(20, 2, reserve=1), budget={"usd": 7})
        await sim.advance(30)
        assert (len(effects), await host.usage(handle.id)) == (7, {"usd": 7})


async def test_what_a_step_leaves_of_its_reservation_goes_to_those_that_wait(sim):
    async with sim.open_host(tasks=TASKS, deps=Effects()) as host:
        handle = await start(host, lead(6, 1, reserve=10), budget={"usd": 25})
        await handle.result()
        assert (trio.current_time(), await told(host)) == (pytest.approx(3), [])


async def test_a_crash_leaks_no_reservation(sim):
    call, effects = spender(1, reserve=5, seconds=10), Effects()
    async with sim.open_host(tasks=TASKS, deps=effects) as host:
        handle = await start(host, call, budget={"usd": 5})
        await sim.advance(1)
        sim.crash()
    assert await finish(sim, handle.id, spender, deps=effects) == 1


async def test_a_step_inside_another_draws_on_that_ones_reservation(sim):
    @creche.task
    async def body(ctx):
        async def outer():
            await ctx.step("plain", lambda: ctx.charge(usd=1))
            await ctx.step("reserving", lambda: ctx.charge(usd=4), reserve={"usd": 4})

        await ctx.step("outer", outer, reserve={"usd": 5})

    async with sim.open_host(tasks=[body]) as host:
        await (await start(host, body(), budget={"usd": 5})).result()
        assert await host.usage() == {"usd": 5}


async def test_a_budget_holds_detached_children_long_after_their_parent_has_ended(sim):
    effects = Effects()
    async with sim.open_host(tasks=TASKS, deps=effects) as host:
        handle = await start(host, lead(1, 5, detach=True), budget={"usd": 2}, notify="silent")
        [child] = await handle.result()
        await sim.advance(10)
        await host.ack(*await told(host))
    sim.jump(60 * DAY)
    async with sim.open_host(tasks=TASKS, deps=effects) as host:
        await host.maintenance(apply=True)
        assert len(effects) == 2
        await host.set_budget(handle.id, {"usd": 5})
        assert await (await host.handle(child)).result() == 5


async def test_a_retry_has_the_budget_and_the_usage_of_the_task_that_it_goes_on_from(sim):
    effects = Effects()
    async with sim.open_host(tasks=TASKS, deps=effects) as host:
        old = await start(host, spender(5), budget={"usd": 2})
        await sim.advance(5)
        await old.cancel()
        new = await host.retry(old.id)
        await sim.advance(5)
        assert (len(effects), await host.usage(new.id)) == (2, {"usd": 2})
        await host.set_budget(new.id, {"usd": 5})
        assert (await new.result(), await host.usage(new.id)) == (5, {"usd": 5})


async def test_a_budget_that_is_set_later_holds_the_children_that_are_running(sim):
    effects = Effects()
    async with sim.open_host(tasks=TASKS, deps=effects) as host:
        handle = await start(host, lead(2, 9))
        await sim.advance(1.5)
        async with sim.open_host() as other:
            await other.set_budget(handle.id, {"usd": 0})
        await sim.advance(30)
        assert len(effects) == 4


async def test_the_tightest_budget_over_a_task_holds_it(sim):
    @creche.task(resume=True)
    async def parent(ctx):
        await (await ctx.spawn(spender(9), budget={"usd": 5})).wait()

    effects = Effects()
    async with sim.open_host(tasks=[parent, spender], deps=effects) as host:
        handle = await start(host, parent(), budget={"usd": 3})
        await sim.advance(30)
        assert len(effects) == 3
        await host.set_budget(handle.id, None)
        await sim.advance(30)
        assert len(effects) == 5


async def test_to_lower_a_budget_below_a_reservation_holds_the_step_and_does_not_fail_it(sim):
    async with sim.open_host(tasks=TASKS, deps=Effects()) as host:
        handle = await start(host, spender(3, reserve=2), budget={"usd": 9})
        await host.set_budget(handle.id, {"usd": 0})
        await sim.advance(30)
        assert (await host.get(handle.id)).waiting_on == "budget"


async def test_a_reservation_above_the_whole_budget_is_refused(sim):
    effects = Effects()
    async with sim.open_host(tasks=TASKS, deps=effects) as host:
        handle = await start(host, spender(1, reserve=6), budget={"usd": 5})
        assert "6 usd, which is more than the whole budget of 5 usd" in (await handle.wait()).error
        assert (effects, await host.usage(handle.id)) == ([], {})


async def test_cleanup_runs_though_the_budget_is_used_up(sim):
    @creche.task
    async def body(ctx):
        try:
            await ctx.step("work", ctx.deps.do, "work")
        finally:
            with ctx.settling():
                await ctx.step("undo", ctx.deps.do, "undo")

    effects = Effects()
    async with sim.open_host(tasks=[body], deps=effects) as host:
        handle = await start(host, body(), budget={"usd": 0})
        await sim.settle()
        await handle.cancel()
        assert (effects, trio.current_time()) == (["undo"], 0)


BAD = [-1, math.nan, math.inf, "5", True, None, 10**30, decimal.Decimal("sNaN")]


@pytest.mark.parametrize("amount", BAD, ids=repr)
async def test_a_bad_amount_is_refused_wherever_it_is_given(sim, amount):
    @creche.task
    async def body(ctx):
        with pytest.raises(creche.InvalidInput, match="'usd' in the charge"):
            await ctx.charge(tokens=1, usd=amount)
        with pytest.raises(creche.InvalidInput, match="'usd' in the reservation"):
            await ctx.step("s", int, reserve={"usd": amount})

    async with sim.open_host(tasks=[body]) as host:
        with pytest.raises(creche.InvalidInput, match="'usd' in the budget"):
            await start(host, body(), budget={"usd": amount})
        await (handle := await start(host, body())).result()
        with pytest.raises(creche.InvalidInput, match="'usd' in the budget"):
            await host.set_budget(handle.id, {"usd": amount})
        assert (len(await host.list()), await host.usage(), await host.steps(handle.id)) == (
            1,
            {},
            [],
        )


async def test_pruning_a_child_changes_no_total(sim):
    @creche.task(resume=True)
    async def parent(ctx):
        await ctx.spawn(lead(1, 2, detach=True), detach=True, notify="silent")
        await ctx.wait_signal("end")

    async with sim.open_host(tasks=[parent, *TASKS], deps=Effects()) as host:
        handle = await start(host, parent(), budget={"usd": 9})
        await sim.advance(5)
    sim.jump(60 * DAY)
    async with sim.open_host() as host:
        await host.maintenance(apply=True)
        assert (len(await host.list()), await host.usage(handle.id)) == (2, {"usd": 2})


@creche.task(resume=True)
async def queue_up(ctx) -> list:
    """The first child reserves all that there is, and the others wait behind it in order."""
    ids = []
    for seconds in (HOUR, 1, 1):
        ids.append((await ctx.spawn(spender(1, usd=0, reserve=5, seconds=seconds))).id)
        await trio.sleep(1)
    return ids


async def test_room_that_a_step_cannot_use_for_its_own_budget_goes_to_the_next(sim):
    async with sim.open_host(tasks=[queue_up, spender], deps=Effects()) as host:
        await start(host, queue_up(), budget={"usd": 5})
        await sim.advance(600)
        third, second, _, root = await host.list()
        await host.set_budget(second.task_id, {"usd": 1})
        await host.set_budget(root.task_id, {"usd": 10})
        await sim.advance(30)
        assert (await host.get(third.task_id)).status == "succeeded"


async def test_room_that_was_offered_to_a_task_which_is_then_paused_goes_to_the_next(sim):
    tasks = [queue_up, spender]
    async with sim.open_host(tasks=tasks, deps=Effects()) as host:
        await start(host, queue_up(), budget={"usd": 5})
        await sim.advance(600)
        third, second, first, root = await host.list()
        await host.set_budget(root.task_id, {"usd": 0})
        await host.cancel(first.task_id)
    async with sim.open_host() as host:
        await host.set_budget(root.task_id, {"usd": 5})
        await host.pause(second.task_id)
    async with sim.open_host(tasks=tasks, deps=Effects()) as host:
        await sim.advance(30)
        assert (await host.get(third.task_id)).status == "succeeded"


async def test_a_task_that_timed_out_in_the_queue_for_a_budget_keeps_no_other_waiting(sim):
    @creche.task(timeout=5, retry=creche.Retry(2, backoff=HOUR))
    async def impatient(ctx):
        await spender.fn(ctx, 1, reserve=5)

    @creche.task
    async def parent(ctx):
        for call in (spender(1, 0, 5, seconds=HOUR), impatient(), spender(1, 0, 5)):
            await ctx.spawn(call)
            await trio.sleep(1)

    async with sim.open_host(tasks=[parent, impatient, spender], deps=Effects()) as host:
        handle = await start(host, parent(), budget={"usd": 5})
        await sim.advance(30)
        await host.set_budget(handle.id, {"usd": 10})
        await sim.advance(5)
        assert (await host.list())[0].status == "succeeded"
        host.stop()


@pytest.mark.parametrize(("outers", "inner", "notices"), [(2, 6, 1), (1, 6, 0), (2, 3, 0)])
async def test_the_session_is_told_if_steps_wait_for_each_others_reservations(
    sim, outers, inner, notices
):
    @creche.task
    async def body(ctx):
        async def outer(_):
            await trio.sleep(1)
            async with trio.open_nursery() as nursery:
                for n in (1, 2, 3):
                    nursery.start_soon(
                        lambda n=n: ctx.step("inner", trio.sleep, n, reserve={"usd": inner})
                    )

        async with trio.open_nursery() as nursery:
            for n in range(outers):
                nursery.start_soon(lambda n=n: ctx.step("outer", outer, n, reserve={"usd": 5}))

    async with sim.open_host(tasks=[body]) as host:
        handle = await start(host, body(), budget={"usd": 10})
        await sim.advance(100)
        assert len(await told(host)) == notices
        await host.set_budget(handle.id, {"usd": 20})
        await handle.result()


async def test_the_session_is_told_again_if_a_retry_has_no_room(sim):
    async with sim.open_host(tasks=TASKS, deps=Effects()) as host:
        chat, old = host.session("s"), await start(host, spender(2), budget={"usd": 1})
        await chat.ack(await anext(chat.inbox()))
        await old.cancel()
        new = await host.retry(old.id)
        await sim.advance(1)
        assert [notice.task_id for notice in await told(host)] == [new.id]
