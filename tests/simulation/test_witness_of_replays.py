"""The witness notices a false replay and a stray answer, and lets a true change pass."""

import contextlib
import dataclasses
import itertools

import pytest
import trio

import creche
from creche.model import redo, replay_matching
from creche.storage import signals
from creche.supervisors.body.replay import Replay
from creche.supervisors.body.replay_order import ReplayOrder
from creche.testing import Simulation, Violation


class Service:
    """Never answers twice alike."""

    def __init__(self):
        self.serial = itertools.count()
        self.run = 0

    async def call(self, seconds):
        await trio.sleep(seconds)
        return next(self.serial)

    async def refuse(self):
        raise ValueError(next(self.serial))


def replay(*bodies, talk=None, seed=0, **options):
    """Run each body in turn as one task, with a crash between them. Gives its record."""

    async def scenario(sim):
        service = Service()
        for service.run, body in enumerate(bodies):
            job = creche.task(name="job", resume=True, **options)(body)
            async with sim.open_host(tasks=[job], deps=service) as host:
                handle = await host.session("s").spawn(job(), key="one")
                await sim.advance(50)
                if talk is not None and not service.run:
                    await talk(sim, host, handle.id)
                record = await host.get(handle.id)
                sim.crash()
        return record

    return Simulation(seed=seed).run(scenario)


async def catches(ctx):
    with contextlib.suppress(ValueError):
        await ctx.step("try", ctx.deps.refuse)
    await ctx.step("go on", ctx.deps.call, 0)
    await trio.sleep_forever()


async def gives_up(ctx):
    with trio.move_on_after(1):
        await ctx.step("slow", ctx.deps.call, 5)
    await trio.sleep_forever()


async def branches(ctx):
    async with trio.open_nursery() as nursery:
        for seconds in range(6):
            nursery.start_soon(ctx.step, "tool", ctx.deps.call, seconds)
    await trio.sleep_forever()


async def loops(ctx):
    for seconds in sorted([1, 2], reverse=bool(ctx.deps.run)):
        await ctx.step("tool", ctx.deps.call, seconds)
    await trio.sleep_forever()


async def goes_on_and_fails(ctx):
    with contextlib.suppress(ValueError):
        await ctx.step("try", ctx.deps.refuse)
    await ctx.step("go on", ctx.deps.call, 0)
    await ctx.step("fatal", ctx.deps.refuse)


async def asks_twice(ctx):
    for command in ("ls", "rm"):
        await ctx.wait_signal("ok", bool, prompt=f"Run {command}?")


async def asks_at_once(ctx):
    async def ask(command):
        await ctx.wait_signal("ok", bool, prompt=f"Run {command}?")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask, "ls")
        nursery.start_soon(ask, "rm")


async def rewords(ctx):
    await ctx.wait_signal("ok", bool, prompt=f"Purge {ctx.deps.run}?")
    await trio.sleep_forever()


async def click_twice(sim, host, task_id):
    for _ in range(2):
        with contextlib.suppress(creche.Conflict):
            await host.signal(task_id, "ok", True)
        await sim.advance(1)


async def answer_the_last(sim, host, task_id):
    await host.answer((await host.questions())[-1].id, True)
    await sim.advance(1)


def record_only(kind):
    async def fail(self, call, error, fail=Replay.fail, **how):
        if isinstance(error, kind):
            await fail(self, call, error, **how)

    return Replay, "fail", fail


async def wake_together(*_):
    await trio.sleep(1)


def take_any(self, kind, name, digest, take=replay_matching.Unclaimed.take):
    entry = self.next_for(kind, name, digest)
    return take(self, kind, name, entry.digest if entry else digest)


def redo_all(calls, *_, **__):
    return [call for call in calls if call.entry.status == "failed"]


def the_oldest(db, now, *_):
    return signals.questions(db, now)[0]


PAST, ANSWER = "The past does not change.*", "An answer goes only.*"
FAULTS = {
    "errors are not recorded": (record_only(trio.Cancelled), catches, None, PAST + "'try' again"),
    "abandonment is not recorded": (record_only(Exception), gives_up, None, PAST + "abandoned"),
    "order is not kept": (
        (ReplayOrder, "wait_turn", wake_together),
        branches,
        None,
        PAST + "then after",
    ),
    "digests are ignored": (
        (replay_matching.Unclaimed, "take", take_any),
        loops,
        None,
        PAST + "gave 1",
    ),
    "a retry redoes every failure": (
        (redo, "ended_the_attempt", redo_all),
        goes_on_and_fails,
        None,
        PAST + "'try' again",
    ),
    "a name answers any question": (
        (signals, "_has_asked_otherwise", lambda *_: False),
        asks_twice,
        click_twice,
        ANSWER + "'Run rm.', though it was sent by name",
    ),
    "an id is ignored": (
        (signals, "by_id", the_oldest),
        asks_at_once,
        answer_the_last,
        ANSWER + "sent to another question",
    ),
    "an answer is replayed for other words": (
        (replay_matching.Unclaimed, "take", take_any),
        rewords,
        answer_the_last,
        ANSWER + "'Purge 1.', which had no such answer",
    ),
}


@pytest.mark.parametrize(("fault", "body", "talk", "complaint"), FAULTS.values(), ids=FAULTS)
def test_a_fault_in_the_runtime_is_a_violation(monkeypatch, fault, body, talk, complaint):
    replay(body, body, talk=talk, retry=creche.Retry(2))
    monkeypatch.setattr(*fault)
    with pytest.raises(Violation, match=f"^{complaint}"):
        replay(body, body, talk=talk, retry=creche.Retry(2))


def test_a_step_may_be_given_the_value_of_its_old_inputs():
    async def body(ctx):
        values = [await ctx.step("tool", ctx.deps.call, n + 2 * ctx.deps.run) for n in (0, 1)]
        await trio.sleep(0 if ctx.deps.run else 100)
        assert values == [0, 1]

    assert replay(body, body).status == "succeeded"


def test_an_edited_body_may_make_its_calls_in_another_order():
    async def before(ctx):
        for name in "abc":
            await ctx.step(name, ctx.deps.call, 0)
        await trio.sleep_forever()

    async def after(ctx):
        assert [await ctx.step(name, ctx.deps.call, 0) for name in "cda"] == [2, 3, 0]

    assert replay(before, after).status == "succeeded"


@dataclasses.dataclass
class Reply:
    text: str
    tokens: int = 0


def test_an_edited_body_may_read_a_value_as_another_type():
    async def before(ctx):
        await ctx.step("ask", lambda: {"text": "hi"}, returns=dict[str, str])
        await trio.sleep_forever()

    async def after(ctx):
        assert await ctx.step("ask", lambda: None, returns=Reply) == Reply("hi")

    assert replay(before, after).status == "succeeded"


def test_a_retry_that_only_replays_its_failure_may_redo_what_led_there():
    async def body(ctx):
        def flaky():
            if next(ctx.deps.serial) == 0:
                raise ValueError("busy")

        failure = None
        try:
            await ctx.step("flaky", flaky)
        except ValueError as error:
            failure = str(error)
        await ctx.step("log", lambda: None)
        if failure:
            raise RuntimeError(failure)

    assert replay(body, retry=creche.Retry(2)).status == "succeeded"
