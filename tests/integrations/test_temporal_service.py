"""What creche leaves in Temporal and costs there, and what an operator's reset does to a task."""

import base64
import json

import pytest
import trio
from otel_tools import Telemetry, ids_of, parent_in
from programs import temporal_app as app
from temporal_tools import asked, waiting
from temporalio.converter import WithSerializationContext

import creche
from creche.aio import open_bridge
from creche.cli import main
from creche.integrations import temporal
from creche.integrations.temporal import messages
from creche.integrations.temporal.connection import open_client
from creche.integrations.temporal.lease import Lease


async def reset(cluster, task_id, point="FirstWorkflowTask"):
    """Reset a task's workflow, and wait for the end of the execution which that makes."""
    workflow = "--workflow-id", f"creche-{task_id}"
    argv = "workflow", "reset", *workflow, "--type", point, "--reason", "by hand"
    await trio.to_thread.run_sync(cluster.server.run, *argv)
    await cluster.server.until("WorkflowExecutionCompleted", task_id)


@pytest.mark.parametrize("point", ["FirstWorkflowTask", "LastWorkflowTask"])
@pytest.mark.parametrize("task", [app.once, app.resumed])
async def test_a_reset_stops_a_running_task_and_does_not_run_it_again(cluster, task, point):
    async with cluster.worker(), cluster.host(worker_timeout=30) as host:
        handle = await host.session("s").spawn(task(cluster.folder))
        await cluster.until(f"{task.name}:first")
        await reset(cluster, handle.id, point)
        record = await handle.wait()
        await cluster.until(f"{task.name}:stopped")
    assert (record.status, record.reason) == ("cancelled", "Its workflow was reset in Temporal.")
    assert len(cluster.noted(f"{task.name}:began")) == 1


async def test_a_reset_after_the_end_changes_neither_the_result_nor_the_steps(cluster):
    async with cluster.worker():
        async with cluster.host() as host:
            handle = await host.session("s").spawn(app.once(cluster.folder))
        cluster.open_gate()
        await cluster.server.until("WorkflowExecutionCompleted", handle.id)
        await reset(cluster, handle.id)
        async with cluster.host() as host:
            assert await (await host.handle(handle.id)).result() == "attempt 1 with deps"
            assert [step.name for step in await host.steps(handle.id)] == ["first", "second"]
    assert len(cluster.noted("once:began")) == 1


@pytest.fixture
def beats(monkeypatch):
    sent, beat = [], Lease._beat

    async def count(self):
        sent.append(self._progress)
        await beat(self)

    monkeypatch.setattr(Lease, "_beat", count)
    return sent


def test_a_quiet_task_sends_150_heartbeats_an_hour_by_default():
    assert 3600 / messages.heartbeat_interval(30) == 150


async def test_a_cancel_needs_no_heartbeat(cluster, beats):
    @creche.task(lane="far")
    async def quiet(ctx) -> None:
        app.note(cluster.folder, "began")
        await trio.sleep_forever()

    async with cluster.worker([quiet]), cluster.host([quiet], worker_timeout=3600) as host:
        handle = await host.session("s").spawn(quiet())
        await cluster.until("began")
        record = await handle.cancel()
    assert (record.status, record.stop_unconfirmed, len(beats)) == ("cancelled", False, 1)


async def test_progress_brings_only_a_few_heartbeats_forward(cluster, beats, monkeypatch):
    monkeypatch.setattr(messages, "pulse", lambda _: 0.001)

    @creche.task(lane="far")
    async def chatty(ctx) -> None:
        for n in range(100):
            await ctx.progress(str(n))
            await ctx.step("count", int)

    async with cluster.worker([chatty]), cluster.host([chatty], worker_timeout=3600) as host:
        record = await (await host.session("s").spawn(chatty())).wait()
    # The SDK joins those that come while one is being sent.
    assert 1 < len(beats) <= 1 + 5
    assert record.progress_summary == "99"


async def test_one_trace_runs_from_the_spawner_through_temporal_to_a_remote_tasks_child(cluster):
    @creche.task(lane="far")
    async def traced(ctx) -> str:
        await ctx.spawn(repeat("x"))
        return await ctx.step("call", lambda: creche.trace_headers()["traceparent"])

    near, far = Telemetry(), Telemetry()
    async with (
        cluster.worker([traced], tracer=far.tracer),
        cluster.host([traced, repeat], tracer=near.tracer) as host,
    ):
        with near.span("request"):
            handle = await host.session("s").spawn(traced())
        in_step = await handle.result()
    [request], [child] = near.named("request"), near.named(f"attempt {repeat.name}")
    [attempt], [step] = far.named(f"attempt {traced.name}"), far.named("step call")
    assert [span.parent.span_id for span in (attempt, step, child)] == [
        span.context.span_id for span in (request, attempt, attempt)
    ]
    assert (parent_in(in_step), step.attributes["creche.task.id"]) == (ids_of(step), handle.id)
    shown = cluster.server.run("workflow", "show", "-w", f"creche-{handle.id}", "-o", "json")
    header = json.loads(shown)["events"][0]["workflowExecutionStartedEventAttributes"]["header"]
    carried = json.loads(base64.b64decode(header["fields"]["_tracer-data"]["data"]))
    assert parent_in(carried["traceparent"]) == ids_of(request)


SECRET = "canary"


@creche.task
async def repeat(ctx, word: str) -> str:
    return word


@creche.task(lane="far", retry=creche.Retry(2, backoff=0), name=f"{SECRET}_task")
async def secretive(ctx, word: str) -> str:
    def fail():
        raise OSError(word)

    await ctx.step(word, str.title, word)
    await ctx.progress(word)
    await (await ctx.spawn(repeat(word), label=word)).wait()
    with pytest.raises(OSError, match=word):
        await ctx.step("fail", fail)
    answer = await ctx.wait_signal(word, str, prompt=word)
    if ctx.attempt == 1:
        raise ValueError(word)
    return answer


async def stored(cluster, task_id):
    """The bytes of a workflow's description, with its heartbeat or failure, and of its history."""

    async def fetch(client):
        handle = client.get_workflow_handle(f"creche-{task_id}")
        parts = [(await handle.describe()).raw_description, *(await handle.fetch_history()).events]
        return b"".join(part.SerializeToString() for part in parts)

    async with open_bridge() as bridge:
        client = await open_client(bridge, cluster.server.address, None, lazy=False)
        return await bridge.to_asyncio(fetch, client)


@pytest.mark.parametrize("codec", [None, app.codec])
async def test_with_a_codec_nothing_of_a_task_is_stored_in_plain_text(cluster, codec):
    seen = []
    async with cluster.host([secretive, repeat], worker_timeout=2, codec=codec) as host:
        async with cluster.worker([], codec=codec):
            handle = await host.session("s").spawn(secretive(SECRET))
            async for event in host.events():
                if event.kind == "declined":
                    break
            assert f"no task '{SECRET}_task'" in (await host.get(handle.id)).unreadable
            seen.append(await stored(cluster, handle.id))
        async with cluster.worker([secretive], codec=codec):
            await waiting(host, handle)
            question = await asked(host, SECRET)
            seen.append(await stored(cluster, handle.id))
            await host.answer(question.id, SECRET * 2)
            assert await handle.result() == SECRET * 2
        assert (await host.steps(handle.id))[0].value == SECRET.title()
    seen.append(await stored(cluster, handle.id))
    assert [SECRET.encode() in data.lower() for data in seen] == [codec is None] * 3


async def test_a_worker_without_the_codec_leaves_a_task_for_one_that_has_it(cluster):
    cluster.open_gate()
    async with cluster.host(codec=app.codec) as host:
        async with cluster.worker():
            handle = await host.session("s").spawn(app.once(cluster.folder))
            await cluster.server.until("WorkflowTaskFailed", handle.id)
        cluster.launch_worker("--codec", "temporal_app:codec")
        assert await handle.result() == "attempt 1 with the worker's deps"


async def test_a_codec_that_fails_for_a_while_or_wants_a_context_loses_nothing(cluster):
    class Fickle(app.Scrambler, WithSerializationContext):
        failures = 2

        def with_context(self, context):
            raise AssertionError

        async def encode(self, payloads):
            if b"once:first" in payloads[-1].data and self.failures:
                self.failures -= 1
                raise ConnectionError
            return await super().encode(payloads)

    cluster.open_gate()
    codec = Fickle()
    async with cluster.worker(codec=codec), cluster.host(worker_timeout=2, codec=codec) as host:
        handle = await host.session("s").spawn(app.once(cluster.folder))
        assert (await handle.result(), codec.failures) == ("attempt 1 with deps", 0)


async def test_a_value_that_only_its_codec_makes_too_large_fails_its_task(cluster):
    @creche.task(lane="far")
    async def large(ctx, step: bool) -> str:
        return await ctx.step("x", lambda: "x" * 1_900_000) if step else "x" * 1_900_000

    async with (
        cluster.worker([large], codec=app.codec),
        cluster.host([large], codec=app.codec) as host,
    ):
        for step in (True, False):
            record = await (await host.session("s").spawn(large(step))).wait()
            assert record.status == "failed"
            assert "size" in record.error.lower()


@pytest.mark.parametrize("codec", [app.Scrambler, "a key"])
async def test_what_is_no_codec_is_refused(no_temporal_settings, codec):
    with pytest.raises(creche.InvalidInput, match="codec must be an instance of"):
        async with temporal.connect(None, codec=codec):
            pass


def test_the_worker_command_names_a_codec_that_it_cannot_load(no_temporal_settings, state, capsys):
    argv = ["worker", "--state-dir", str(state), "--app", "programs.temporal_app:app"]
    assert main([*argv, "--codec", "programs.temporal_app:missing"]) == 1
    assert "--codec programs.temporal_app:missing cannot be loaded" in capsys.readouterr().err
