"""The options of a step, and what can be seen of it."""

import dataclasses
import email.utils
import threading
import time

import pytest
import trio
from durable_tools import HOUR, Effects, finish, interrupt, nap, run, start

import creche
import creche.testing


@dataclasses.dataclass
class Page:
    words: tuple[str, ...]


def flaky(errors):
    """A step that raises each of ``errors`` in turn, and the times at which it was called."""
    times = []

    def step():
        times.append(trio.current_time())
        if len(times) <= len(errors):
            raise errors[len(times) - 1]
        return len(times)

    return step, times


def one_step(fn, *args, task_retry=None, **options):
    @creche.task(resume=True, retry=task_retry)
    async def body(ctx):
        return await ctx.step("it", fn, *args, **options)

    return body


async def test_returns_gives_a_step_its_type(sim):
    with pytest.raises(creche.TaskFailed, match="expected Page, got int"):
        await run(sim, one_step(lambda: 1, returns=Page)())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"returns": threading.Event}, "Event cannot be stored"),
        ({"retry": 3}, r"retry=Retry\(3\)"),
        ({"timeout": -1}, "timeout must be zero or more"),
        ({"once": "yes"}, "once must be True or False"),
        ({"thread": True}, "thread=True is for a plain function"),
        ({"model": "m"}, "no option 'model'; give its function keywords with functools.partial"),
    ],
)
async def test_a_bad_option_is_refused_before_the_step_runs(sim, options, message):
    effects = Effects()
    with pytest.raises(creche.TaskFailed, match=message):
        await run(sim, one_step(effects.do, 1, **options)())
    assert effects == []


async def test_the_tries_and_the_pause_of_a_step_outlive_a_crash_and_hold_no_slot(sim):
    step, times = flaky([OSError()] * 3)
    body = one_step(step, retry=creche.Retry(3, backoff=10, jitter=0))
    async with sim.open_host(tasks=[body, nap], lanes={"default": 1}) as host:
        handle = await start(host, body())
        await (await start(host, nap(5))).result()
        await sim.advance(10)
        [record] = await host.steps(handle.id)
        assert (record.status, record.tries, record.error) == ("retrying", 2, "OSError")
        assert (await host.get(handle.id)).waiting_on == "backoff"
        sim.crash()
    with pytest.raises(creche.TaskFailed, match="OSError"):
        await finish(sim, handle.id, body)
    assert times == [0, 10, 30]


@pytest.mark.parametrize("whose", ["retry", "task_retry"])
async def test_retry_after_names_the_pause_of_a_step_or_of_its_task(sim, whose):
    step, times = flaky([creche.RetryAfter(90), creche.RetryAfter("7")])
    assert await run(sim, one_step(step, **{whose: creche.Retry(3, on=OSError)})()) == 3
    assert times == [0, 90, 97]


def test_retry_after_takes_a_date_as_a_server_sends_it():
    assert creche.RetryAfter("Sun, 06 Nov 1994 08:49:37 GMT").seconds == 0
    tomorrow = email.utils.formatdate(time.time() + 86_400, usegmt=True)
    assert round(creche.RetryAfter(tomorrow).seconds / 3600) == 24
    with pytest.raises(creche.InvalidInput, match="or a date"):
        creche.RetryAfter("soon")


async def test_each_try_of_a_step_has_the_whole_timeout(sim):
    effects = Effects()
    body = one_step(effects.do, 1, HOUR, timeout=5, retry=creche.Retry(2, jitter=0))
    with pytest.raises(creche.TaskFailed, match="TimeoutError: the step 'it' timed out after 5 s"):
        await run(sim, body())
    assert (effects, trio.current_time()) == ([1, 1], 11)


async def test_another_try_keeps_what_finished_inside_the_step_and_redoes_what_failed(sim):
    effects, (inner, times) = Effects(), flaky([OSError()])

    @creche.task(resume=True)
    async def body(ctx):
        async def outer():
            return [await ctx.step("paid", effects.do, "paid"), await ctx.step("inner", inner)]

        return await ctx.step("outer", outer, retry=creche.Retry(2))

    assert await run(sim, body()) == ["paid", 2]
    assert (effects, len(times)) == (["paid"], 2)


async def test_a_step_on_a_thread_leaves_the_loop_free_and_has_its_key(state):
    began, go_on = threading.Event(), threading.Event()

    @creche.task
    async def body(ctx):
        def block():
            began.set()
            go_on.wait()
            return ctx.idempotency_key

        return await ctx.step("block", block, thread=True)

    async with creche.open_host(state, tasks=[body]) as host:
        handle = await start(host, body())
        await trio.to_thread.run_sync(began.wait)
        go_on.set()
        assert len(await handle.result()) == 36


async def test_a_time_limit_does_not_wait_for_a_thread(state):
    go_on = threading.Event()
    body = one_step(go_on.wait, thread=True, timeout=0.05)
    async with creche.open_host(state, tasks=[body]) as host:
        task = await (await start(host, body())).wait()
        go_on.set()
    assert task.error.startswith("TimeoutError")


async def test_a_cancel_is_not_confirmed_while_a_thread_runs(state):
    began, go_on = threading.Event(), threading.Event()
    body = one_step(lambda: began.set() or go_on.wait(), thread=True)
    settings = creche.Settings(settlement_grace=0.05)
    async with creche.open_host(state, tasks=[body], settings=settings) as host:
        handle = await start(host, body())
        await trio.to_thread.run_sync(began.wait)
        task = await handle.cancel()
        go_on.set()
    assert task.stop_unconfirmed


def test_an_idempotency_key_is_the_same_on_every_try_and_replay_and_differs_between_steps():
    @creche.task(resume=True)
    async def body(ctx):
        async def pay(item):
            tried = (item, ctx.idempotency_key) in ctx.deps
            ctx.deps.add((item, ctx.idempotency_key))
            if not tried:
                raise OSError

        await ctx.step("pay", pay, "first", retry=creche.Retry(3))
        async with trio.open_nursery() as nursery:
            for item in "abc":
                nursery.start_soon(lambda i: ctx.step("pay", pay, i, retry=creche.Retry(3)), item)

    async def scenario(sim):
        keys = set()
        for _ in range(2):
            async with sim.open_host(tasks=[body], deps=keys) as host:
                await (await start(host, body(), key="once")).result()
            sim.heal()
        return len(keys), len({key for _, key in keys})

    assert set(creche.testing.sweep_crashes(scenario)) == {(4, 4)}


async def test_an_idempotency_key_is_refused_outside_a_step(sim):
    @creche.task
    async def body(ctx):
        return ctx.idempotency_key

    with pytest.raises(creche.TaskFailed, match="read it inside the step's function"):
        await run(sim, body())


def test_a_once_step_never_runs_twice_wherever_the_crash():
    async def scenario(sim):
        effects = Effects()
        body = one_step(effects.do, "sent", 1, once=True, task_retry=creche.Retry(3))
        for _ in range(2):
            async with sim.open_host(tasks=[body]) as host:
                task = await (await start(host, body(), key="once")).wait()
            sim.heal()
        return len(effects), (task.error or "").partition(":")[0]

    ends = {(1, ""), (1, "StepInterrupted"), (0, "StepInterrupted")}
    assert set(creche.testing.sweep_crashes(scenario)) == ends


async def test_only_from_step_runs_an_interrupted_step_again(sim):
    effects = Effects()
    body = one_step(effects.do, "sent", 10, once=True)
    task_id = await interrupt(sim, body(), after=5)
    async with sim.open_host(tasks=[body]) as host:
        await (await host.handle(task_id)).wait()
        second = await (await host.retry(task_id)).wait()
        assert (second.error.partition(":")[0], effects) == ("StepInterrupted", ["sent"])
        assert await (await host.retry(second.task_id, from_step="it")).result() == "sent"


async def test_a_once_step_that_timed_out_is_not_tried_again(sim):
    effects, retry = Effects(), creche.Retry(3)
    body = one_step(effects.do, "sent", HOUR, once=True, timeout=5, retry=retry, task_retry=retry)
    with pytest.raises(creche.TaskFailed, match="TimeoutError"):
        await run(sim, body())
    assert effects == ["sent"]


async def test_a_step_that_is_called_after_its_task_has_ended_runs_nothing(sim):
    effects, kept = Effects(), []

    @creche.task
    async def body(ctx):
        kept.append(ctx)

    async with sim.open_host(tasks=[body]) as host:
        await (await start(host, body())).wait()
        with pytest.raises(creche.Conflict, match="has ended, so its step was not run"):
            await kept[0].step("late", effects.do, 1)
    assert effects == []


async def test_steps_and_arguments_show_what_a_task_was_given_and_did(sim):
    @creche.task
    async def body(ctx, page: Page, depth: int = 1):
        await ctx.step("read", lambda: page)
        with trio.move_on_after(5):
            await ctx.step("slow", trio.sleep, 10)
        await ctx.step("parse", int, "x")

    async with sim.open_host(tasks=[body]) as host:
        task = await (await start(host, body(Page(("a",))))).wait()
        steps = await host.session("s").steps(task.task_id)
        assert await host.arguments(task.task_id) == {"page": {"words": ["a"]}}
        [notice] = await host.notices()
        for call in (host.session("stranger").steps, host.session("stranger").arguments):
            with pytest.raises(creche.NotFound):
                await call(task.task_id)
    assert [(s.position, s.name, s.status, s.value, s.tries) for s in steps] == [
        (0, "read", "succeeded", {"words": ["a"]}, 1),
        (1, "slow", "abandoned", None, 1),
        (2, "parse", "failed", None, 1),
    ]
    assert steps[1].ended_at - steps[1].started_at == 5000
    assert steps[2].error.startswith("ValueError: invalid literal")
    assert "parse" in notice.text


async def test_a_step_that_is_under_way_is_listed_and_no_replay_depends_on_that(sim):
    done = []

    @creche.task(resume=True)
    async def body(ctx):
        async def work():
            await trio.sleep(10)
            done.append(len(done))

        for _ in range(3):
            await ctx.step("work", work)

    async def listed(host):
        return [(step.status, step.started_at - began) for step in await host.steps(handle.id)]

    async with sim.open_host(tasks=[body]) as host:
        began, handle = sim.now(), await start(host, body())
        await sim.advance(15)
        assert await listed(host) == [("succeeded", 0), ("running", 10_000)]
        sim.crash()
    # The first call now has the very inputs of the one that was cut off, since it closes over them.
    async with sim.open_host(tasks=[body]) as host:
        await sim.advance(5)
        assert await listed(host) == [("succeeded", 0), ("running", 15_000)]
        await (await host.handle(handle.id)).result()
        assert [status for status, _ in await listed(host)] == ["succeeded"] * 3
    assert done == [0, 1, 2]


@pytest.mark.parametrize("from_step", [None, 1, "slow"])
async def test_a_retry_can_go_on_from_a_step_that_was_cut_off(sim, from_step):
    calls = []

    @creche.task
    async def body(ctx):
        await ctx.step("quick", calls.append, "quick")
        await ctx.step("slow", trio.sleep, 10)

    async with sim.open_host(tasks=[body]) as host:
        handle = await start(host, body())
        await sim.advance(5)
        await handle.cancel()
        assert [step.status for step in await host.steps(handle.id)] == ["succeeded", "running"]
        await (again := await host.retry(handle.id, from_step=from_step)).result()
        assert [step.status for step in await host.steps(again.id)] == ["succeeded"] * 2
    assert calls == ["quick"]


@pytest.mark.parametrize("by", ["the step", "the task"])
async def test_a_later_try_that_is_under_way_is_listed_as_running(sim, by):
    fail, _ = flaky([OSError()])

    async def slow():
        fail()
        await trio.sleep(HOUR)

    retry = creche.Retry(2, backoff=1)
    body = one_step(slow, **{"retry" if by == "the step" else "task_retry": retry})
    async with sim.open_host(tasks=[body]) as host:
        handle = await start(host, body())
        await sim.advance(60)
        [step] = await host.steps(handle.id)
        assert (step.status, step.tries) == ("running", 2 if by == "the step" else 1)
