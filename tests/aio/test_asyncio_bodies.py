"""A body that is written for asyncio, in a trio host on real threads."""

import asyncio
import collections
import contextlib
import contextvars
import gc
import itertools
import sys
import threading
import weakref

import anyio
import pytest
from durable_tools import HOUR, details, nap, start

import creche

asyncio_task = creche.task(resume=True, loop="asyncio")


class World:
    """Its steps never answer twice alike, and fail or hang only on the first try."""

    def __init__(self):
        self.calls = []
        self.begun = collections.defaultdict(asyncio.Event)
        self.serial = itertools.count()

    async def do(self, what, first_time=None, after=None):
        fresh = what not in self.calls
        self.calls.append(what)
        self.begun[what].set()
        if fresh and after is not None:
            await self.begun[after].wait()
        if fresh and first_time == "hang":
            await asyncio.Future()
        if fresh and first_time == "fail":
            raise OSError(what)
        return f"{what}{next(self.serial)}"


async def run(state, call, *others, **options):
    async with creche.open_host(state, tasks=[call.definition, *others], **options) as host:
        return await (await start(host, call)).result()


async def replayed(state, part, *others):
    """What ``part`` gave in a first run, which every replay must give again with no new call."""
    world, gave, calls = World(), [], []

    @asyncio_task
    async def body(ctx):
        gave.append(await part(ctx, world.do))
        calls.append(list(world.calls))
        await ctx.wait_signal("go", int, prompt=f"Run {len(gave)}?")

    for number in range(1, 5):
        async with creche.open_host(state, tasks=[body, *others]) as host:
            handle = await start(host, body(), key="once")
            if question := await host.question(handle.id):
                await host.answer(question.id, 0)
            async for notice in host.inbox():
                assert notice.kind == "prompt", (await handle.wait()).error
                if notice.text.endswith(f"Run {number}?"):
                    break
    assert (gave, calls) == (gave[:1] * 4, calls[:1] * 4)
    return gave[0]


async def test_an_asyncio_body_can_use_all_of_its_context(state):
    @asyncio_task
    async def body(ctx):
        await ctx.progress("working")
        await ctx.sleep("rest", 0.001)
        children = [await ctx.spawn(nap(0), key=key) for key in "ab"]
        return [
            await ctx.step("async", asyncio.sleep, 0, "slept"),
            await ctx.step("key", lambda: len(ctx.idempotency_key)),
            await ctx.step(
                "thread", lambda: threading.current_thread().name != "creche-asyncio", thread=True
            ),
            await creche.gather(children),
            [await child.result() async for child in creche.as_completed(children)],
            await ctx.take_signals("none"),
            await ctx.wait_signal("go", int, prompt="May I?"),
        ]

    async with creche.open_host(state, tasks=[body, nap]) as host:
        handle = await start(host, body())
        await host.answer((await anext(host.inbox())).question_id, 7)
        assert await handle.result() == ["slept", 36, True, [0, 0], [0, 0], [], 7]


async def test_a_step_runs_in_its_callers_task_with_its_variables(state):
    variable = contextvars.ContextVar("variable")

    @asyncio_task
    async def body(ctx):
        variable.set("set")
        me = asyncio.current_task()
        return await ctx.step("look", lambda: [asyncio.current_task() is me, variable.get()])

    assert await run(state, body()) == [True, "set"]


async def test_a_replay_raises_a_caught_error_again(state):
    async def part(ctx, do):
        try:
            return await ctx.step("charge", do, "card", "fail")
        except OSError as error:
            return str(error), await ctx.step("invoice", do, "invoice")

    assert await replayed(state, part) == ("card", "invoice0")


@pytest.mark.parametrize("timeout", [asyncio.timeout, anyio.fail_after])
@pytest.mark.parametrize("inside", ["directly", "gather", "task group"])
async def test_a_step_that_a_timeout_cut_off_is_cut_off_again_at_once(state, timeout, inside):
    limits = [0.05]

    async def part(ctx, do):
        async def call():
            if inside == "task group":
                async with asyncio.TaskGroup() as group:
                    return group.create_task(ctx.step("slow", do, "slow", "hang"))
            step = ctx.step("slow", do, "slow", "hang")
            return await (asyncio.gather(step) if inside == "gather" else step)

        limit = timeout(limits.pop() if limits else HOUR)
        try:
            if timeout is asyncio.timeout:
                async with limit:
                    return await call()
            with limit:
                return await call()
        except TimeoutError:
            return await ctx.step("next", do, "next")

    assert await replayed(state, part) == "next0"


async def test_replayed_branches_end_in_their_recorded_order(state):
    async def part(ctx, do):
        calls = [ctx.step("tool", do, name) for name in "abcdef"]
        return [await call for call in asyncio.as_completed(calls)]

    assert sorted(value[0] for value in await replayed(state, part)) == list("abcdef")


async def test_the_siblings_of_a_caught_failure_are_not_run_again(state):
    async def part(ctx, do):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(ctx.step("tool", do, "bad", "fail", "slow"))
                group.create_task(ctx.step("tool", do, "slow", "hang"))
        except* OSError:
            value = await ctx.step("next", do, "next")
        return value

    assert await replayed(state, part) == "next0"


async def test_one_branch_after_another_may_make_the_same_call_but_not_two_at_once(state):
    @asyncio_task
    async def body(ctx):
        for _ in range(2):
            await asyncio.create_task(ctx.step("same", int))
        await ctx.progress("in turn")
        await asyncio.gather(ctx.step("same", int), ctx.step("same", int))

    with pytest.raises(creche.TaskFailed, match="both use the step name 'same'") as failure:
        await run(state, body())
    assert failure.value.record.progress_summary == "in turn"


async def test_a_retry_runs_again_the_siblings_that_gather_left_running(state):
    world = World()

    @creche.task(loop="asyncio", retry=creche.Retry(2, backoff=0))
    async def body(ctx):
        calls = [("bad", "fail", "slow"), ("slow", "hang")]
        return await asyncio.gather(*(ctx.step("tool", world.do, *call) for call in calls))

    assert [value[:-1] for value in await run(state, body())] == ["bad", "slow"]


async def test_a_steps_time_limit_cancels_its_function_and_the_retry_follows(state):
    @asyncio_task
    async def body(ctx):
        retry = creche.Retry(2, backoff=0)
        return await ctx.step("slow", World().do, "slow", "hang", timeout=0.02, retry=retry)

    assert await run(state, body()) == "slow0"


@pytest.mark.parametrize("where", ["a step", "a wait", "its own code"])
async def test_the_cleanup_of_a_cancelled_body_can_make_steps(state, where):
    world = World()

    @asyncio_task
    async def body(ctx):
        async def hang():
            await ctx.progress("waiting")
            await asyncio.Future()

        try:
            if where == "a step":
                await ctx.step("hang", hang)
            elif where == "a wait":
                await asyncio.gather(hang(), ctx.sleep("rest", HOUR))
            else:
                await hang()
        finally:
            with ctx.settling():
                await ctx.step("undo", world.do, "undo")

    async with creche.open_host(state, tasks=[body]) as host:
        handle = await start(host, body())
        await until(host, "progress")
        task = await handle.cancel()
    assert (task.status, task.stop_unconfirmed, world.calls) == ("cancelled", False, ["undo"])


async def until(host, kind):
    async for event in host.events():
        if event.kind == kind:
            return


async def test_a_body_that_swallows_the_cancel_gets_another_as_the_grace_ends(state):
    @asyncio_task
    async def body(ctx):
        with contextlib.suppress(asyncio.CancelledError):
            await ctx.progress("waiting")
            await asyncio.Future()
        await asyncio.Future()

    settings = creche.Settings(settlement_grace=0.05)
    async with creche.open_host(state, tasks=[body], settings=settings) as host:
        handle = await start(host, body())
        await until(host, "progress")
        task = await handle.cancel()
    assert (task.status, task.stop_unconfirmed) == ("cancelled", False)


async def gathered(ctx, limit):
    async with asyncio.timeout(limit):
        return await asyncio.gather(ctx.wait_signal("a"), ctx.wait_signal("b"))


async def gathered_in_a_generator(ctx, limit):
    async def stream():
        yield await gathered(ctx, limit)

    [answers] = [each async for each in stream()]
    return answers


async def waited_for(ctx, limit):
    tasks = [asyncio.create_task(ctx.wait_signal(name)) for name in "ab"]
    await asyncio.wait(tasks, timeout=limit)
    return [task.result() for task in tasks]


@pytest.mark.parametrize("both", [gathered, gathered_in_a_generator, waited_for])
async def test_a_body_whose_branches_are_parked_is_unloaded_unless_it_is_under_a_timeout(
    state, both
):
    @asyncio_task
    async def body(ctx, limit: float | None):
        return await both(ctx, limit)

    settings = creche.Settings(unload_after=0.01)
    async with creche.open_host(state, tasks=[body], settings=settings) as host:
        bounded = await start(host, body(HOUR))
        await until(host, "waiting")
        free = await start(host, body(None))
        await until(host, "unloaded")
        for handle, name in itertools.product((bounded, free), "ab"):
            await host.signal(handle.id, name, name)
        assert await creche.gather([bounded, free]) == [["a", "b"]] * 2
        assert await details(host, bounded.id, "unloaded") == []


async def test_a_commands_output_reaches_the_body_on_its_own_loop(state):
    @asyncio_task
    async def body(ctx):
        chunks = asyncio.Queue()
        argv = [sys.executable, "-c", "print('hi')"]
        await creche.run_command(ctx, argv, on_output=lambda _, data: chunks.put(data))
        return chunks.get_nowait().strip()

    assert await run(state, body()) == b"hi"


@pytest.mark.parametrize("where", ["the body", "a branch"])
async def test_an_exit_fails_only_its_own_task(state, where):
    @asyncio_task
    async def body(ctx, exits: bool):
        async def leave():
            sys.exit(3)

        if exits:
            await (leave() if where == "the body" else asyncio.create_task(leave()))

    async with creche.open_host(state, tasks=[body]) as host:
        ends = [await (await start(host, body(exits))).wait() for exits in (True, False)]
    assert [task.status for task in ends] == ["failed", "succeeded"]


async def test_a_trio_body_that_awaits_asyncio_code_is_told_of_the_option(state):
    @creche.task
    async def body(ctx):
        await ctx.step("sleep", asyncio.sleep, 1)

    with pytest.raises(creche.TaskFailed, match=r'@creche.task\(loop="asyncio"\)'):
        await run(state, body())


async def test_a_branch_that_has_ended_is_not_kept_in_memory(state):
    @asyncio_task
    async def body(ctx):
        branch = asyncio.create_task(ctx.step("one", int))
        await branch
        kept, branch = weakref.ref(branch), None
        await ctx.step("two", int)
        gc.collect()
        return kept() is not None

    assert await run(state, body()) is False
