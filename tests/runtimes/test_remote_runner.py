"""The far side of a remote lane: a `Runner`, on virtual time."""

import contextlib
import functools
import math
import sys

import attrs
import pytest
import trio

import creche


class Link:
    def __init__(self):
        self.steps = {}
        self.said = []
        self.cancel = trio.Event()
        self.record_takes = 0
        self.largest = math.inf

    async def record(self, key, value):
        await trio.sleep(self.record_takes)
        if len(value) > self.largest:
            raise creche.InvalidInput("too large")
        assert key not in self.steps
        self.steps[key] = value

    def progress(self, text):
        self.said.append(text)

    async def wait_cancelled(self):
        await self.cancel.wait()


@pytest.fixture
def link():
    return Link()


@pytest.fixture
def open_runner(state, machine):
    return functools.partial(creche.open_runner, state, environment=machine)


@pytest.fixture
def run(open_runner, link):
    """Run a function as one attempt, and a second later do ``then(runner)``."""

    async def run(body, options=None, *, then=lambda runner: None, **attempt):
        definition, ends = creche.task(name="job", **options or {})(body), []
        attempt = creche.Attempt(
            **{"task_id": "T", "definition": "job", "arguments": "{}"} | attempt
        )

        async def run_shielded():
            with trio.CancelScope(shield=True):
                ends.append(await runner.run(attempt, link))

        async with (
            open_runner(tasks=[definition], deps="deps") as runner,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(run_shielded)
            await trio.sleep(1)
            then(runner)
        return ends[0]

    return run


async def for_ever(ctx) -> None:
    await trio.sleep_forever()


async def test_a_body_sees_its_own_task_and_the_runners_deps(run, link):
    async def body(ctx, n: int) -> str:
        await ctx.progress("busy")
        return f"{ctx.task_id} {ctx.attempt} {ctx.due_at} {ctx.deps} {n}"

    end = await run(body, arguments='{"n": 7}', number=3, due_at=5)
    outcome = creche.Outcome("succeeded", summary="T 3 5 deps 7", result='"T 3 5 deps 7"')
    assert (end, link.said) == (creche.AttemptEnd(outcome), ["busy"])


async def test_steps_and_sleeps_are_replayed_from_what_the_link_recorded(run, link):
    calls = []

    async def body(ctx) -> float:
        await ctx.step("count", lambda: calls.append(1))
        await ctx.sleep("rest", 100)
        return trio.current_time()

    began = trio.current_time()
    end = await run(body, {"resume": True}, then=lambda runner: runner.stop())
    assert end.released
    await trio.sleep(50)
    end = await run(body, {"resume": True}, steps=link.steps)
    assert (float(end.outcome.result) - began, calls) == (100, [1])


async def test_a_step_waits_for_its_link_but_not_beyond_the_grace(run, link):
    async def body(ctx) -> None:
        await ctx.step("count", int)
        await ctx.progress("past the step")

    link.record_takes, began = 10_000, trio.current_time()
    end = await run(body, then=lambda _: link.cancel.set())
    assert (end.outcome.status, end.outcome.unconfirmed, link.said) == ("cancelled", False, [])
    assert trio.current_time() - began == 61


@pytest.mark.parametrize("method", ["spawn", "wait_signal", "take_signals"])
async def test_a_link_that_carries_no_requests_refuses_what_needs_the_ledger(run, method):
    async def body(ctx) -> None:
        await getattr(ctx, method)("anything")

    end = await run(body, {"retry": creche.Retry(3)})
    assert f"ctx.{method} needs the host's ledger" in end.outcome.error
    assert (end.outcome.status, end.retry_after) == ("failed", None)


async def test_a_step_or_a_sleep_on_its_own_takes_one_record(run, link):
    async def body(ctx) -> None:
        for _ in range(10):
            await ctx.sleep("rest", 0.01)
            await ctx.sleep("rest", 0.01)
            await ctx.step("count", int)

    assert (await run(body)).outcome.status == "succeeded"
    assert len(link.steps) == 30


async def test_branches_share_records_and_replay_from_them_in_any_order(run, link):
    calls = []

    async def fetch(n: int) -> None:
        await trio.sleep(10 - n // 10)
        calls.append(n)

    async def body(ctx) -> list[int]:
        async def branch(n):
            await ctx.step("fetch", fetch, n)
            order.append(n)

        order = []
        async with trio.open_nursery() as nursery:
            for n in range(50):
                nursery.start_soon(branch, n)
        return order

    link.record_takes = 0.1
    first = await run(body)
    assert len(link.steps) <= 12
    again = await run(body, steps=dict(reversed(link.steps.items())))
    assert (again.outcome.result, len(calls)) == (first.outcome.result, 50)


async def test_a_value_that_the_link_refuses_fails_its_own_step_alone(run, link):
    async def body(ctx) -> list[int]:
        async def branch(size):
            with contextlib.suppress(creche.InvalidInput):
                kept.append(len(await ctx.step("fetch", lambda: "x" * size)))

        kept = []
        async with trio.open_nursery() as nursery:
            for size in (1, 2, 50_000, 3, 4):
                nursery.start_soon(branch, size)
        return sorted(kept)

    link.record_takes, link.largest = 0.1, 40_000
    assert (await run(body)).outcome.result == "[1,2,3,4]"
    link.largest = math.inf
    assert (await run(body, steps=link.steps)).outcome.result == "[1,2,3,4]"


async def test_a_body_cannot_go_on_past_a_journal_that_is_full(run, link):
    calls = []

    async def body(ctx) -> None:
        for n in range(3):
            with contextlib.suppress(Exception):
                await ctx.step("pay", calls.append, n)

    link.largest = 0
    end = await run(body, {"retry": creche.Retry(2)})
    assert end.outcome.error == "Its journal could not be written: too large"
    assert (calls, end.retry_after) == ([0], None)


async def test_a_body_names_the_pause_before_its_retry(run):
    async def body(ctx) -> None:
        raise creche.RetryAfter(77)

    assert (await run(body, {"retry": creche.Retry(2)})).retry_after == 77


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"definition": "newer"}, "has no task 'newer'"),
        ({"arguments": '{"newer": 1}'}, "newer"),
        ({"steps": {'["outcomes", "", 0, 3]': ""}}, "a newer release of creche"),
    ],
)
async def test_an_attempt_for_newer_code_has_an_obstacle_and_fails_if_it_is_run(
    open_runner, link, changes, why
):
    attempt = creche.Attempt(task_id="T", definition="for_ever", arguments="{}")
    async with open_runner(tasks=[creche.task(for_ever)]) as runner:
        assert runner.obstacle(attempt) is None
        attempt = attrs.evolve(attempt, **changes)
        obstacle = runner.obstacle(attempt)
        assert why in obstacle
        failed = creche.AttemptEnd(creche.Outcome("failed", error=obstacle))
        assert await runner.run(attempt, link) == failed


@pytest.mark.parametrize(
    ("failures", "error", "pause"), [(0, OSError, 2), (1, OSError, 4), (2, OSError, None)]
)
async def test_a_failure_is_retried_by_the_definitions_policy(run, failures, error, pause):
    async def body(ctx, secret: str) -> None:
        raise error(f"bad {secret}")

    retry = creche.Retry(3, backoff=2, jitter=0)
    end = await run(body, {"retry": retry}, arguments='{"secret": "canary"}', failures=failures)
    assert (end.outcome.error, end.outcome.reason) == ("OSError: bad canary", "OSError")
    assert end.retry_after == pause


async def test_a_timeout_counts_earlier_runs(run):
    began = trio.current_time()
    end = await run(for_ever, {"retry": creche.Retry(2, jitter=0)}, timeout=60, time_used=45)
    assert (end.outcome.error, end.retry_after) == ("Timed out after 60 s.", 1)
    assert trio.current_time() - began == 15


async def test_an_idle_timeout_counts_from_the_last_progress(run):
    async def body(ctx) -> None:
        for _ in range(3):
            await trio.sleep(4)
            await ctx.progress("busy")
        await trio.sleep_forever()

    began = trio.current_time()
    end = await run(body, {"idle_timeout": 5})
    assert (end.outcome.status, trio.current_time() - began) == ("timed_out", 17)


async def test_a_body_that_will_not_stop_is_unconfirmed_and_never_run_again(run):
    async def body(ctx) -> None:
        with trio.CancelScope(shield=True):
            await trio.sleep(1000)

    end = await run(body, {"retry": creche.Retry(2)}, timeout=5)
    assert (end.outcome.status, end.outcome.unconfirmed) == ("timed_out", True)
    assert (end.retry_after, end.released) == (None, False)


@pytest.mark.parametrize(
    ("options", "released", "pause"),
    [({}, False, None), ({"resume": True}, True, None), ({"retry": creche.Retry(2)}, False, 0)],
)
async def test_a_stop_asks_for_another_run_only_if_the_definition_does(
    run, options, released, pause
):
    end = await run(for_ever, options, then=lambda runner: runner.stop(drain=5))
    assert (end.outcome.error, end.released, end.retry_after) == (
        "Its worker stopped.",
        released,
        pause,
    )


async def test_an_attempt_that_comes_during_a_stop_is_released_unbegun(open_runner, link):
    attempt = creche.Attempt(task_id="T", definition="for_ever", arguments="{}")
    async with open_runner(tasks=[creche.task(for_ever)]) as runner:
        runner.stop()
        with trio.CancelScope(shield=True):
            await runner.wait_stopping()
            end = await runner.run(attempt, link)
    assert end.released


async def test_cancelling_a_run_stops_its_body_first(open_runner, link):
    @creche.task
    async def tidy(ctx) -> None:
        try:
            await trio.sleep_forever()
        finally:
            with ctx.settling():
                await trio.sleep(3)
                await ctx.progress("tidied")

    async with open_runner(tasks=[tidy]) as runner:
        with trio.move_on_after(1):
            await runner.run(creche.Attempt(task_id="T", definition="tidy", arguments="{}"), link)
        assert link.said == ["tidied"]


async def test_work_that_was_interrupted_long_ago_is_lost_unless_it_was_asleep(run, link, machine):
    async def body(ctx) -> None:
        await ctx.sleep("rest", 10)

    await run(body, {"resume": True}, then=lambda runner: runner.stop())
    interrupted = {"interrupted_at": machine.now()}
    machine.jump(7 * 86400)
    assert (await run(body, **interrupted)).outcome.status == "lost"
    assert (await run(body, steps=link.steps, **interrupted)).outcome.status == "succeeded"


async def test_a_command_runs_in_a_runner_and_reports_its_output(state, link):
    @creche.task(runtime="cli")
    async def greet(ctx) -> str:
        # -E, since under PYTHONUNBUFFERED the line comes in two writes, and may be reported twice.
        return (await creche.run_command(ctx, [sys.executable, "-ESc", "print('hi')"])).output

    async with creche.open_runner(state, tasks=[greet]) as runner:
        end = await runner.run(
            creche.Attempt(task_id="T", definition="greet", arguments="{}"), link
        )
    assert (end.outcome.summary, link.said) == ("hi\n", ["3 bytes of output"])
