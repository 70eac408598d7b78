"""What a retry redoes, be it the task's own or one that is asked for afterwards."""

import contextlib

import pytest
import trio
from durable_tools import DAY, HOUR, details, interrupt, nap, start

import creche


class Outage(list):
    """The steps that have run. Each name in ``down`` fails once for each time that it is there."""

    def __init__(self, *down):
        super().__init__()
        self.down = list(down)

    async def do(self, name, seconds=0):
        self.append(name)
        await trio.sleep(seconds)
        if name in self.down:
            self.down.remove(name)
            raise OSError(f"{name} is down")
        return name


@pytest.fixture(params=["retry=", "retry(token)"])
def retried(request, sim):
    """Run a body, with one retry of either kind. Gives its result."""

    async def retried(body, world, *others):
        by_hand = request.param == "retry(token)"
        definition = creche.task(retry=None if by_hand else creche.Retry(2))(body)
        async with sim.open_host(tasks=[definition, *others], deps=world) as host:
            handle = await start(host, definition())
            if by_hand:
                handle = await host.retry((await handle.wait()).task_id)
            return await handle.result()

    return retried


def step(ctx, name, seconds=0):
    return ctx.step(name, ctx.deps.do, name, seconds)


async def test_a_retry_keeps_an_error_that_the_body_dealt_with(retried):
    async def body(ctx):
        try:
            paid = await step(ctx, "card")
        except OSError:
            paid = await step(ctx, "invoice")
        return [paid, await step(ctx, "ship")]

    assert await retried(body, world := Outage("card", "ship")) == ["invoice", "ship"]
    assert world == ["card", "invoice", "ship", "ship"]


async def test_the_failure_of_a_fallback_is_redone_and_not_what_it_fell_back_from(retried):
    async def body(ctx):
        try:
            return await step(ctx, "main")
        except OSError:
            return await step(ctx, "spare")

    assert await retried(body, Outage("main", "spare")) == "spare"


@pytest.mark.parametrize("fails_in", ["a step", "the body"])
async def test_an_approval_that_timed_out_and_was_taken_as_a_no_is_not_reopened(retried, fails_in):
    async def body(ctx):
        try:
            approved = await ctx.wait_signal("go", bool, prompt="May I?", timeout=HOUR)
        except creche.SignalTimeout:
            approved = False
        await (step(ctx, "tell") if fails_in == "a step" else ctx.deps.do("tell"))
        return approved

    assert await retried(body, Outage("tell")) is False
    assert trio.current_time() < 2 * HOUR


@pytest.mark.parametrize("raises", ["the same", "from it", "another"])
async def test_a_retry_redoes_a_failure_even_if_cleanup_was_recorded_after_it(retried, raises):
    async def body(ctx):
        try:
            return await step(ctx, "work")
        except OSError as error:
            await step(ctx, "alert")
            if raises == "the same":
                raise
            raise RuntimeError from (error if raises == "from it" else None)

    assert await retried(body, world := Outage("work")) == "work"
    assert world == ["work", "alert", "work"]


@pytest.mark.parametrize("sim_seed", range(3))
@pytest.mark.parametrize("fails_in", ["a step", "the body"])
async def test_the_siblings_that_a_failure_cut_off_run_again_and_finished_ones_do_not(
    retried, fails_in
):
    async def body(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(step, ctx, "quick", 1)
            nursery.start_soon(step, ctx, "slow", 10)
            await (step(ctx, "bad", 2) if fails_in == "a step" else ctx.deps.do("bad", 2))

    await retried(body, world := Outage("bad"))
    assert sorted(world) == ["bad", "bad", "quick", "slow", "slow"]


async def test_a_step_that_a_fatal_deadline_cut_off_has_all_the_time_again(retried):
    async def body(ctx):
        with trio.fail_after(100):
            return [await step(ctx, "first", 90), await step(ctx, "second", 20)]

    assert await retried(body, world := Outage()) == ["first", "second"]
    assert world == ["first", "second", "second"]


async def tries_three_times(ctx):
    for _ in range(3):
        with contextlib.suppress(OSError):
            return await step(ctx, "a")
    raise RuntimeError("gave up")


async def gathers_its_errors(ctx):
    failed = 0
    for name in "abc":
        try:
            await ctx.step("item", ctx.deps.do, name)
        except OSError:
            failed += 1
    if failed:
        raise RuntimeError(f"{failed} failed")
    return "a"


@pytest.mark.parametrize(
    ("body", "down", "calls"),
    [(tries_three_times, "aaa", "aaaa"), (gathers_its_errors, "a", "abca")],
)
async def test_a_retry_that_would_only_fail_the_same_way_redoes_what_led_there(
    retried, body, down, calls
):
    assert await retried(body, world := Outage(*down)) == "a"
    assert "".join(world) == calls


@creche.task
async def child(ctx, name: str, seconds: float = 0):
    await step(ctx, f"{name} begins")
    return await step(ctx, name, seconds)


async def test_a_failed_child_that_the_body_dealt_with_is_not_spawned_again(retried):
    async def body(ctx):
        loser = await ctx.spawn(child("loser", HOUR))
        with contextlib.suppress(creche.TaskFailed):
            await (await ctx.spawn(child("optional", 1))).result()
        await loser.cancel()
        return await (await ctx.spawn(child("needed"))).result()

    assert await retried(body, world := Outage("optional", "needed"), child) == "needed"
    assert [world.count(name) for name in ("loser", "optional", "needed")] == [1, 1, 2]


async def test_a_failed_child_that_the_body_only_looked_at_is_spawned_again(retried):
    async def body(ctx):
        if (await (await ctx.spawn(child("a"))).wait()).status != "succeeded":
            raise RuntimeError("the child failed")
        return "done"

    assert await retried(body, Outage("a"), child) == "done"


@creche.task
async def family(ctx):
    await ctx.wait_signal("go", prompt="May I?")
    calls = [child("quick", 1), child("bad", 2), child("slow", 10)]
    return await creche.gather([await ctx.spawn(call, key=call.args[0]) for call in calls])


async def test_a_retry_keeps_answers_and_children_and_continues_those_that_did_not_finish(sim):
    world = Outage("bad")
    settings = creche.Settings(retention=100)
    async with sim.open_host(tasks=[family, child], deps=world, settings=settings) as host:
        handle = await start(host, family())
        await sim.settle()
        await host.signal(handle.id, "go")
        await handle.wait()
        await sim.advance(99.5)  # the first child has been kept for longer than that
        await host.maintenance(apply=True)
        new = await host.session("s").retry(handle.id)
        assert await new.result() == ["quick", "bad", "slow"]
        assert await details(host, new.id, "asked") == []
    begun = [f"{name} begins" for name in ("quick", "bad", "slow")]
    assert sorted(world) == sorted([*begun, "quick", "bad", "bad", "slow", "slow"])


@creche.task
async def three(ctx, ending: str = ""):
    values = [await step(ctx, name, 10) for name in "abc"]
    if ending == "blocked" and "key" not in ctx.deps:
        ctx.deps.append("key")
        raise creche.Blocked("It needs a key.")
    return values


@pytest.mark.parametrize("scope", ["session", "system"])
@pytest.mark.parametrize("ending", ["failed", "timed_out", "lost", "cancelled", "blocked"])
async def test_a_task_can_be_retried_however_it_ended_and_points_to_its_retry(sim, ending, scope):
    world = Outage(*["c"] * (ending == "failed"))
    async with sim.open_host(tasks=[three], deps=world) as host:
        timeout = 25 if ending == "timed_out" else None
        handle = await getattr(host, scope)("s").spawn(three(ending), timeout=timeout)
        await sim.advance(26)
        if ending == "lost":
            sim.crash()
        elif ending == "cancelled":
            await handle.cancel()
    await sim.advance(3 * DAY)
    async with sim.open_host() as visitor:  # it has no definitions, as a command has none
        await visitor.maintenance(apply=True)
        new_id = (await getattr(visitor, scope)("s").retry(handle.id)).id
    async with sim.open_host(tasks=[three], deps=world) as host:
        assert await (await host.handle(new_id)).result() == ["a", "b", "c"]
        old, new = await host.get(handle.id), await host.get(new_id)
    assert (old.terminal_outcome or old.status, old.retried_as, new.retry_of) == (
        ending,
        new_id,
        old.task_id,
    )
    assert world == ["a", "b", "c", "key" if ending == "blocked" else "c"]


@pytest.mark.parametrize(("from_step", "again"), [("b", "bc"), (" a ", "abc"), (1, "bc"), (2, "c")])
async def test_from_step_redoes_steps_that_had_succeeded(sim, from_step, again):
    world = Outage("c")
    async with sim.open_host(tasks=[three], deps=world) as host:
        task = await (await start(host, three())).wait()
        await (await host.retry(task.task_id, from_step=from_step)).result()
        assert [step.status for step in await host.steps(task.task_id)][-1] == "failed"
    assert "".join(world) == f"abc{again}"


@pytest.mark.parametrize(("from_step", "same"), [(None, True), ("pay", False)])
async def test_a_step_keeps_its_key_in_a_retry_unless_it_is_run_again_on_purpose(
    sim, from_step, same
):
    keys = []

    @creche.task
    async def body(ctx):
        await ctx.step("pay", lambda: keys.append(ctx.idempotency_key) or 1 / (len(keys) - 1))

    async with sim.open_host(tasks=[body]) as host:
        task = await (await start(host, body())).wait()
        await (await host.retry(task.task_id, from_step=from_step)).result()
    assert (keys[0] == keys[1]) == same


async def test_a_retry_is_refused_with_the_reason(sim):
    @creche.task(timeout=1)
    async def stubborn(ctx):
        with trio.CancelScope(shield=True):
            await trio.sleep(500)

    async with sim.open_host(tasks=[three, nap, stubborn], deps=Outage("c")) as host:
        failed, active, done, unconfirmed = [
            (await start(host, call)).id for call in (three(), nap(HOUR), nap(0), stubborn())
        ]
        await sim.advance(100)
        with pytest.raises(
            creche.InvalidInput, match='no step \'d\'; its 3 steps are "a", "b", "c"'
        ):
            await host.retry(failed, from_step="d")
        with pytest.raises(creche.NotFound):
            await host.session("stranger").retry(failed)
        new = await host.retry(failed)
        for token, why in [
            (failed, f"retried already, as task {new.id[-8:]}"),
            (active, "it is running"),
            (done, "it is succeeded"),
            (unconfirmed, "its work may still be running"),
        ]:
            with pytest.raises(creche.Conflict, match=why):
                await host.retry(token)


@pytest.mark.parametrize(("after", "days"), [(5, 1), (15, 7)])
async def test_a_lost_task_is_kept_for_the_ordinary_retention_if_it_has_steps(sim, after, days):
    task_id = await interrupt(sim, three(), after=after, deps=Outage())
    async with sim.open_host() as host:
        task = await host.get(task_id)
    assert (task.status, task.cleanup_after - task.ended_at) == ("lost", days * DAY * 1000)


async def test_a_failed_parent_that_outlasts_its_retention_keeps_its_child_for_a_retry(sim):
    attempts = []

    @creche.task
    async def body(ctx):
        seconds = await (await ctx.spawn(nap(1))).result()
        attempts.append(seconds)
        if len(attempts) == 1:
            raise OSError("passing")

    async with sim.open_host(tasks=[body, nap], settings=creche.Settings(retention=60)) as host:
        failed = await (await start(host, body())).wait()
        await sim.advance(600)  # its notice is unread, which keeps it
        await (await host.retry(failed.task_id)).result()
    assert attempts == [1, 1]


async def test_a_child_is_spawned_again_though_what_followed_it_cut_off_a_step(sim):
    @creche.task
    async def helper(ctx) -> None:
        await trio.sleep(100)

    @creche.task
    async def body(ctx) -> str:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.step, "slow", trio.sleep, 1000)
            await ctx.step("quick", trio.sleep, 1)
            await ctx.spawn(helper())
            nursery.cancel_scope.cancel()
        await ctx.step("next", done.append, "next")
        await ctx.step("last", trio.sleep, 10)
        return "done"

    done = []
    async with sim.open_host(tasks=[body, helper]) as host:
        handle = await host.session("s").spawn(body())
        await sim.advance(5)
        sim.crash()
    async with sim.open_host(tasks=[body, helper]) as host:
        assert await (await host.retry(handle.id)).result() == "done"
    assert done == ["next"]
