"""Spans, as OpenTelemetry's own SDK exports them."""

import functools
import os
import sys

import pytest
import trio
from opentelemetry import baggage, context, trace
from opentelemetry.trace import StatusCode
from otel_tools import Telemetry, ids_of, parent_in

import creche
from creche.integrations.otel import OpenTelemetryTracer

SECRET = "canary-7f3a"


@pytest.fixture
def otel():
    return Telemetry()


@pytest.fixture
def traced(open_host, otel):
    return functools.partial(open_host, tracer=otel.tracer)


@creche.task
async def child(ctx) -> None: ...


@creche.task(resume=True)
async def parent(ctx) -> None:
    await ctx.step("before", lambda: 1)
    await ctx.wait_signal("go", prompt="Go on?")
    await ctx.step("after", lambda: 2)
    await (await ctx.spawn(child())).wait()


async def test_one_trace_runs_from_the_spawner_to_children_and_deliveries_across_a_restart(
    open_host, otel
):
    async def send(notice):
        with later.span("post"):
            await trio.lowlevel.checkpoint()

    later = otel
    options = {"tasks": [parent, child], "channels": {"chat": send}}
    async with open_host(tracer=otel.tracer, **options) as host:
        with otel.span("request") as request:
            task = await host.session("s", origin=creche.Origin("chat", "me")).spawn(parent())
    later = Telemetry()
    async with open_host(tracer=later.tracer, **options) as host:
        await host.signal(task.id, "go")

    def tree(telemetry):
        names = {span.context.span_id: span.name for span in otel.spans + later.spans}
        return {(names[s.parent.span_id], s.name) for s in telemetry.spans if s.parent}

    both = {("request", "attempt parent"), ("request", "deliver chat"), ("deliver chat", "post")}
    assert tree(otel) == both | {("attempt parent", "step before")}
    assert tree(later) == both | {
        ("attempt parent", "step after"),
        ("attempt parent", "attempt child"),
    }
    assert {s.context.trace_id for s in otel.spans + later.spans} == {request.context.trace_id}
    assert otel.endings("attempt parent") == [("host_stopped", StatusCode.UNSET, None)]
    assert later.endings("attempt parent") == [("succeeded", StatusCode.UNSET, None)]
    assert later.named("attempt child")[0].attributes["creche.task.parent_id"] == task.id


async def test_a_task_spawned_outside_any_span_does_not_join_the_span_around_the_host(traced, otel):
    with otel.span("program"):
        async with traced(tasks=[child]) as host:
            with trace.use_span(trace.INVALID_SPAN):
                task = await host.session("s").spawn(child())
            assert (await task.wait()).trace is None
    [attempt] = otel.named("attempt child")
    assert attempt.parent is None


@pytest.mark.parametrize("sampled", [0, 1])
async def test_sampling_and_trace_state_are_carried_but_baggage_is_not_stored(
    traced, otel, sampled
):
    state = trace.TraceState([("vendor", "a b"), ("other", "c")])
    caller = trace.NonRecordingSpan(trace.SpanContext(7, 9, True, trace.TraceFlags(sampled), state))
    async with traced(tasks=[child]) as host:
        token = context.attach(trace.set_span_in_context(caller, baggage.set_baggage("k", SECRET)))
        task = await host.session("s").spawn(child())
        context.detach(token)
        assert SECRET not in (await task.wait()).trace
    assert [dict(span.context.trace_state) for span in otel.spans] == [dict(state)] * sampled


@creche.task(timeout=60)
async def ends(ctx, how: str) -> str:
    async def work():
        if how == "blocked":
            raise creche.Blocked(SECRET)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            if how == "raises":
                raise creche.NotFound(SECRET)

    if how == "unstorable":
        return await ctx.step("work", object)
    return await ctx.step("work", work)


@pytest.mark.parametrize(
    ("how", "ending"),
    [
        ("raises", ("failed", StatusCode.ERROR, "creche.model.errors.NotFound")),
        ("unstorable", ("failed", StatusCode.ERROR, "creche.model.errors.InvalidInput")),
        ("blocked", ("blocked", StatusCode.UNSET, None)),
        ("hangs", ("timed_out", StatusCode.ERROR, "TimeoutError")),
        ("is cancelled", ("cancelled", StatusCode.UNSET, None)),
    ],
)
async def test_only_a_failure_or_a_timeout_is_an_error(traced, otel, how, ending):
    async with traced(tasks=[ends]) as host:
        task = await host.session("s").spawn(ends(how))
        if how == "is cancelled":
            await trio.sleep(1)
            await task.cancel(reason="timed_out")
    assert otel.endings("attempt ends") == otel.endings("step work") == [ending]


async def test_every_try_has_a_span_and_none_holds_what_the_task_was_given_or_gave(traced, otel):
    @creche.task(retry=creche.Retry(2))
    async def flaky(ctx, password: str) -> str:
        def use(text):
            if ctx.attempt == 1:
                raise ValueError(text)
            return text

        await ctx.progress(password)
        return await ctx.step("use", use, password)

    sends, delivered = [], trio.Event()

    async def send(notice):
        sends.append(notice)
        if len(sends) == 1:
            raise OSError(notice.text)
        if len(sends) == 2:
            await trio.sleep_forever()
        delivered.set()

    async with traced(tasks=[flaky], channels={"chat": send}) as host:
        chat = host.session(SECRET, origin=creche.Origin("chat", SECRET))
        await chat.spawn(flaky(SECRET), label=SECRET, task=SECRET, key=SECRET)
        await delivered.wait()
    assert SECRET in sends[0].text
    assert [span.attributes["creche.task.attempt"] for span in otel.named("attempt flaky")] == [
        1,
        2,
    ]
    assert [error for _, _, error in otel.endings("step use")] == ["ValueError", None]
    assert [e for _, _, e in otel.endings("deliver chat")] == ["OSError", "TimeoutError", None]
    assert SECRET not in "".join(span.to_json() for span in otel.spans)


async def test_with_no_sdk_configured_tasks_run_untraced(open_host):
    async with open_host(tasks=[child], tracer=OpenTelemetryTracer()) as host:
        record = await (await host.session("s").spawn(child())).wait()
    assert (record.status, record.trace) == ("succeeded", None)


INHERITED = f"00-{'a' * 32}-{'b' * 16}-01"


async def variables(ctx, env=None) -> list[str]:
    """The trace context that a grandchild of a command sees."""
    script = "sh -c 'echo $TRACEPARENT $TRACESTATE'; true"
    return (await creche.run_command(ctx, ["sh", "-c", script], env=env)).output.split()


async def result_of(state, body, tracer, **options):
    job = creche.task(name="job", **options)(body)
    async with creche.open_host(state, tasks=[job], tracer=tracer) as host:
        return await (await host.session("s").spawn(job())).result()


@pytest.fixture
def inherited(monkeypatch):
    monkeypatch.setenv("TRACEPARENT", INHERITED)
    monkeypatch.setenv("TRACESTATE", "old=1")


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
async def test_a_command_gets_the_context_of_its_step_or_else_its_attempt(
    state, otel, inherited, loop
):
    async def body(ctx):
        in_step = await ctx.step("run", variables, ctx)
        return in_step + await variables(ctx, {"PATH": os.environ["PATH"]})

    seen = await result_of(state, body, otel.tracer, loop=loop)
    spans = otel.named("step run") + otel.named("attempt job")
    assert list(map(parent_in, seen)) == list(map(ids_of, spans))


async def test_a_command_gets_the_spawners_trace_state(state, otel):
    async def body(ctx):
        return await variables(ctx)

    flags, vendors = trace.TraceFlags(1), trace.TraceState([("vendor", "7")])
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(1, 2, True, flags, vendors))):
        traceparent, tracestate = await result_of(state, body, otel.tracer)
    assert (parent_in(traceparent)[0], tracestate) == (1, "vendor=7")


async def test_an_agent_gets_the_context_of_its_attempt(state, otel, tmp_path):
    async def body(ctx):
        script = "import os; open('seen', 'w').write(os.environ['TRACEPARENT'])"
        with pytest.raises(creche.CrecheError, match="exited"):
            await creche.prompt_agent(ctx, [sys.executable, "-c", script], "Hello", cwd=tmp_path)

    await result_of(state, body, otel.tracer)
    assert parent_in((tmp_path / "seen").read_text()) == ids_of(*otel.named("attempt job"))


async def test_a_callers_own_traceparent_is_kept(state, otel):
    async def body(ctx):
        return await variables(ctx, {"PATH": os.environ["PATH"], "TRACEPARENT": INHERITED})

    assert await result_of(state, body, otel.tracer) == [INHERITED]


async def test_with_no_tracer_a_command_inherits_the_hosts_context(state, inherited):
    async def body(ctx):
        return creche.trace_headers(), await variables(ctx)

    assert await result_of(state, body, None) == ({}, [INHERITED, "old=1"])


@pytest.mark.parametrize("headers", [None, {"a": 1}, {"a=b": "c"}, {"a": "b\r\nc: d"}])
async def test_headers_that_cannot_be_sent_fail_the_call_and_name_the_tracer(state, headers):
    class Faulty(creche.Tracer):
        def headers(self):
            return headers

    async def body(ctx):
        await variables(ctx)

    with pytest.raises(creche.TaskFailed, match=r"tracer\.headers\(\) must"):
        await result_of(state, body, Faulty())


def usage_of(span):
    prefix = "creche.usage."
    return {k.removeprefix(prefix): v for k, v in span.attributes.items() if k.startswith(prefix)}


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
async def test_a_charge_counts_exactly_on_its_steps_and_its_attempt(state, otel, loop):
    async def body(ctx):
        async def inner():
            with otel.span("a library's own"):
                await ctx.charge(usd=0.1, Tokens=5)

        async def outer():
            await ctx.charge(usd=0.2)
            await ctx.step("inner", inner)

        await ctx.step("outer", outer)
        await ctx.step("free", lambda: 1)
        await ctx.charge(tokens=2)

    await result_of(state, body, otel.tracer, loop=loop)
    assert {span.name: usage_of(span) for span in otel.spans} == {
        "a library's own": {},
        "step inner": {"usd": 0.1, "tokens": 5},
        "step outer": {"usd": 0.3, "tokens": 5},
        "step free": {},
        "attempt job": {"usd": 0.3, "tokens": 7},
    }


async def test_the_attempts_of_a_tree_add_up_to_its_usage_across_a_retry(traced, otel):
    @creche.task
    async def helper(ctx) -> None:
        await ctx.charge(usd=4)

    @creche.task(resume=True, retry=creche.Retry(2))
    async def job(ctx) -> None:
        async def flaky():
            await ctx.charge(usd=2)
            if ctx.attempt == 1:
                raise OSError

        await ctx.charge(usd=1)
        await (await ctx.spawn(helper())).wait()
        await ctx.step("flaky", flaky)

    async with traced(tasks=[job, helper]) as host:
        handle = await host.session("s").spawn(job())
        await handle.result()
        assert await host.usage(handle.id) == {"usd": 9}
    attempts = otel.named(f"attempt {job.name}") + otel.named(f"attempt {helper.name}")
    assert [usage_of(span)["usd"] for span in attempts] == [3, 2, 4]


async def test_a_tracer_that_raises_at_a_charge_does_not_fail_the_step(state, caplog):
    class Faulty(creche.Tracer):
        def charged(self, task, spent):
            raise RuntimeError

    async def body(ctx):
        await ctx.step("pay", functools.partial(ctx.charge, usd=1))
        return "paid"

    assert await result_of(state, body, Faulty()) == "paid"
    assert "tracer.charged" in caplog.text
