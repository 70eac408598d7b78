"""Remote lanes on a real Temporal server, with workers in this process and in others."""

import ast
import asyncio
import base64
import contextlib
import errno
import json
import signal
import socket
import time
import types

import attrs
import pytest
import trio
from process_tools import TESTS, run_example, survivors
from programs import temporal_app as app
from temporal_tools import Cluster, Server, hide_settings, needs_temporal, waiting
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

import creche
from creche.aio import open_bridge
from creche.cli import main
from creche.integrations import temporal
from creche.integrations.temporal import history, messages, workflow
from creche.integrations.temporal.connection import open_client
from creche.integrations.temporal.lease import Lease
from creche.model.journal import Entry, Key, to_link

pytestmark = pytest.mark.usefixtures("no_temporal_settings")


async def test_work_spreads_over_two_workers_and_a_flow_cancel_stops_it_on_both(cluster):
    workers = {cluster.launch_worker("--slots", 2).pid for _ in range(2)}
    async with cluster.host() as host:
        flow = await host.session("s").create_flow("Spread out")
        handles = [await flow.spawn(app.once(cluster.folder)) for _ in range(4)]
        await waiting(host, *handles)
        said = {task.progress_summary for task in await host.list(status="running")}
        assert said == {f"waiting in {pid}" for pid in workers}
        handles.append(await flow.spawn(app.resumed(cluster.folder)))  # with no slot to take

        assert await flow.cancel()
        assert sorted(cluster.noted("once:stopped")) == sorted([*workers, *workers])
        for handle in handles:
            record = await handle.wait()
            assert (record.status, record.stop_unconfirmed) == ("cancelled", False)
    assert not cluster.noted("once:second")


async def test_a_killed_workers_tasks_move_on_with_their_steps_or_are_lost(cluster):
    first = cluster.launch_worker()
    (aside := cluster.path / "aside").mkdir()
    async with cluster.host(worker_timeout=3, settings=creche.Settings(max_crashes=1)) as host:
        fatal = await host.session("s").spawn(app.resumed(str(aside)))
    async with cluster.host(worker_timeout=3) as host:
        chat = host.session("s")
        fatal = await chat.handle(fatal.id)
        calls = [task(cluster.folder) for task in (app.once, app.resumed, app.retried, app.once)]
        once, resumed, retried, unwanted = handles = [await chat.spawn(call) for call in calls]
        command = await chat.spawn(app.command())
        await waiting(host, fatal, command, *handles)
        first.kill()
        second = cluster.launch_worker()
        cluster.open_gate()

        record = await unwanted.cancel()
        assert (record.status, record.stop_unconfirmed) == ("cancelled", True)
        record = await once.wait()
        assert (record.status, record.error) == ("lost", "Its worker died while it was running.")
        assert cluster.noted("once:began") == [first.pid] * 2
        (cluster.path / "pids").write_text((await command.wait()).progress_summary)
        assert not survivors(cluster.path)
        assert (await fatal.wait()).error == "Its worker died 1 times with no new step recorded."
        for name, handle in (("resumed", resumed), ("retried", retried)):
            assert await handle.result() == "attempt 2 with the worker's deps"
            assert (await handle.wait()).attempt == 2
            assert cluster.noted(f"{name}:began") == [first.pid, second.pid]
            assert cluster.noted(f"{name}:first") == [first.pid]
            assert cluster.noted(f"{name}:second") == [second.pid]


@pytest.fixture(scope="module")
def killed(temporal_server, tmp_path_factory):
    """What came of several tasks whose worker was killed under them."""

    async def run(cluster):
        first, folder = cluster.launch_worker(), cluster.folder
        async with cluster.host(worker_timeout=2) as host:
            spawn = host.session("s").spawn
            handles = {
                "eventful": await spawn(app.eventful(folder)),
                "once": await spawn(app.charge(folder, once=True)),
                "repeatable": await spawn(app.charge(folder, once=False)),
                "redone": await spawn(app.redone(folder)),
            }
            await waiting(host, *handles.values())
            handles["throttled"] = await spawn(app.throttled(folder))
            while not (paused := await host.steps(handles["throttled"].id)):  # noqa: ASYNC110
                await trio.sleep(0.02)
            live = await host.steps(handles["eventful"].id)
            first.kill()
            first.wait()
            cluster.open_gate()
            async with cluster.worker():
                results = {name: await handle.result() for name, handle in handles.items()}
        async with creche.open_host(cluster.path / "state") as host:
            steps = {name: await host.steps(handle.id) for name, handle in handles.items()}
            arguments = await host.arguments(handles["once"].id)
        return types.SimpleNamespace(
            results=results,
            paused=paused,
            live=live,
            steps=steps,
            arguments=arguments,
            folder=folder,
            calls=lambda event: len(cluster.noted(event)),
            seen={
                path.stem: [*map(ast.literal_eval, path.read_text().splitlines())]
                for path in cluster.path.glob("*.seen")
            },
        )

    folder = tmp_path_factory.mktemp("killed")
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.closing(Cluster(temporal_server, folder)) as cluster,
    ):
        hide_settings(patch, folder)
        return trio.run(run, cluster)


@pytest.mark.parametrize(
    ("what", "outcome", "event", "calls"),
    [
        ("error", ("BlockingIOError", errno.EAGAIN), "refuse", 1),
        ("abandoned", True, "stall", 1),
        ("order", [3, 2, 1, 0], "race", 4),
        ("value", ("TextBlock", "reply"), "reply", 1),
        ("timeout", ("TimeoutError", None), "slow", 1),
        ("too large", ("InvalidInput", None), "huge", 1),
    ],
)
def test_a_replay_on_the_next_worker_sees_what_a_killed_one_saw(
    killed, what, outcome, event, calls
):
    assert [seen[what] for seen in killed.seen["eventful"]] == [outcome, outcome]
    assert killed.calls(event) == calls


def test_a_threads_step_is_not_run_again_after_a_kill(killed):
    before, after = killed.seen["eventful"]
    assert before["thread"] == after["thread"]


def test_a_once_step_that_was_killed_is_not_run_again(killed):
    assert (killed.results["once"], len(killed.seen["charge-True"])) == ("interrupted", 1)


def test_a_step_that_was_killed_runs_again_under_the_same_idempotency_key(killed):
    before, after = killed.seen["charge-False"]
    assert (killed.results["repeatable"], before) == ("paid", after)
    assert before not in killed.seen["charge-True"]


def test_a_steps_pause_and_tries_outlive_its_worker(killed):
    [paused], [ended] = killed.paused, killed.steps["throttled"]
    assert (paused.status, ended.status, ended.tries) == ("retrying", "succeeded", 2)
    assert ended.ended_at - ended.started_at >= 3000
    assert killed.calls("throttled") == 2


def test_a_retry_redoes_only_the_failure_that_ended_its_attempt(killed):
    assert [*map(killed.calls, ("handled", "kept", "fatal"))] == [1, 1, 2]
    assert killed.results["redone"] == 3


def test_steps_are_shown_live_and_once_ended_with_no_connection(killed):
    assert killed.live == killed.steps["eventful"]
    assert [(step.name, step.status) for step in killed.live if step.status != "succeeded"] == [
        ("refuse", "failed"),
        ("stall", "abandoned"),
        ("slow", "failed"),
        ("huge", "failed"),
    ]
    assert killed.arguments == {"folder": killed.folder, "once": True}


async def test_only_an_outcome_resets_the_count_of_crashes(cluster, monkeypatch):
    async def die(self, obstacle, run):
        """Makes one record and falls silent, as a killed worker would."""
        await self._beat()
        step = messages.Message(self._turn.run, keys[min(self._turn.run, 3) - 1], "")
        await history.append(self._client, self._workflow.id, None, messages.STEP, step)

    begun, ended = Entry(Key("step", "pay"), "running"), Entry(Key("step"), "failed", position=1)
    keys = [next(to_link([entry]))[0] for entry in (begun, ended, begun)]
    monkeypatch.setattr(Lease, "hold", die)
    settings = creche.Settings(max_crashes=2)
    async with cluster.worker(), cluster.host(worker_timeout=1, settings=settings) as host:
        record = await (await host.session("s").spawn(app.resumed(cluster.folder))).wait()
    assert (record.error, record.attempt) == (
        "Its worker died 2 times with no new step recorded.",
        3,
    )


@creche.task(lane="far")
async def book(ctx, folder: str) -> list[str]:
    def write(n: int) -> str:
        return app.note(folder, f"page{n}") + '"' * 300_000

    pages = [await ctx.step("page", write, n) for n in range(4)]
    key = await ctx.step("bind", lambda: app.fail_at_first(folder, ctx.idempotency_key, OSError()))
    return [key, *(page[:5] for page in pages)]


@pytest.mark.parametrize(("from_step", "written"), [(None, [1, 1, 1, 1]), (2, [1, 1, 2, 2])])
async def test_a_host_without_the_lane_retries_from_a_journal_larger_than_a_payload(
    cluster, from_step, written
):
    async with cluster.worker([book]):
        async with cluster.host([book], worker_timeout=30) as host:
            failed = await (await host.session("s").spawn(book(cluster.folder))).wait()
        async with creche.open_host(cluster.path / "state", visitor=True) as host:
            retried = await host.retry(failed.task_id, from_step=from_step)
        async with cluster.host([book], worker_timeout=30) as host:
            record = await (await host.handle(retried.id)).wait()
            steps = await host.steps(retried.id)
    assert [len(cluster.noted(f"page{n}")) for n in range(4)] == written
    assert [step.value[:5] for step in steps[:4]] == ["page0", "page1", "page2", "page3"]
    # A step that is run again on purpose has a new idempotency key, and so fails at first again.
    assert record.status == ("succeeded" if from_step is None else "failed")


async def test_a_cancelled_task_is_retried_at_once_from_its_steps(cluster):
    async with cluster.worker(), cluster.host(worker_timeout=2) as host:
        handle = await host.session("s").spawn(app.once(cluster.folder))
        await cluster.until("once:first")
        await handle.cancel()
        cluster.open_gate()
        assert await (await host.retry(handle.id)).result() == "attempt 1 with deps"
    assert len(cluster.noted("once:first")) == 1


async def test_a_retrys_start_that_is_repeated_sends_its_records_once(cluster):
    [assignment] = await unsent(cluster, app.once(cluster.folder))
    assignment = attrs.evolve(assignment, steps={"one": "1", "two": "2"})
    async with cluster.lane() as far:
        for _ in range(3):
            await far.start(assignment)
        await far.cancel(assignment.task)
        assert await far.fetch_steps(assignment.task) == assignment.steps
    shown = cluster.server.run(
        "workflow", "show", "-w", f"creche-{assignment.task.task_id}", "-o", "json"
    )
    signals = [
        e.get("workflowExecutionSignaledEventAttributes") for e in json.loads(shown)["events"]
    ]
    sent = [json.loads(base64.b64decode(s["input"]["payloads"][1]["data"])) for s in signals if s]
    assert [step["key"] for step in sent if step["key"]] == ["one", "two"]


@creche.task(name="greet", lane="far")
async def old_greet(ctx, name: str) -> str:
    return name


@creche.task(name="greet", lane="far")
async def new_greet(ctx, name: str, loudly: bool = False) -> str:
    return f"{name} on attempt {ctx.attempt}"


@pytest.mark.parametrize(("tasks", "why"), [([], "has no task 'greet'"), ([old_greet], "loudly")])
async def test_an_old_worker_leaves_a_task_for_one_that_can_run_it(cluster, tasks, why):
    async with cluster.host([new_greet], worker_timeout=2) as host:
        async with cluster.worker(tasks):
            handle = await host.session("s").spawn(new_greet("Ada", loudly=True))
            async for event in host.events():
                if event.kind == "declined":
                    break
            record = await host.get(handle.id)
            assert record.status == "queued"
            assert why in record.unreadable
        async with cluster.worker([new_greet]):
            assert await handle.result() == "Ada on attempt 1"
        assert (await handle.wait()).unreadable is None
    shown = cluster.server.run("workflow", "show", "-w", f"creche-{handle.id}")
    assert shown.count("ActivityTaskScheduled") == 1


async def test_a_run_that_the_first_release_handed_out_can_be_declined(cluster, monkeypatch):
    reasons = ["not yet"]
    monkeypatch.setattr(workflow, "_UNTIL_TAKEN", workflow._ONCE)  # as that release had it
    monkeypatch.setattr(creche.Runner, "obstacle", lambda *_: reasons.pop() if reasons else None)
    async with cluster.worker([new_greet]), cluster.host([new_greet]) as host:
        assert (
            await (await host.session("s").spawn(new_greet("Ada"))).result() == "Ada on attempt 1"
        )
    assert not reasons


#: The first release ran `report` as far as its sleep, and its worker was then stopped.
RELEASED = TESTS / "integrations" / "released_workflow.json"


def test_the_workflow_replays_a_history_of_the_first_release():
    replayer = Replayer(
        workflows=[workflow.TaskWorkflow], workflow_runner=UnsandboxedWorkflowRunner()
    )
    past = WorkflowHistory.from_json("released", RELEASED.read_text())
    assert asyncio.run(replayer.replay_workflow(past)).replay_failure is None


async def test_a_workflow_of_the_first_release_is_finished_from_its_steps(cluster, monkeypatch):
    paid, said, hold = [], {}, Lease.hold

    @creche.task(lane="far", resume=True)
    async def report(ctx, topic: str) -> list[str]:
        def call(name: str) -> str:
            paid.append(name)
            return name.upper()

        pages = [await ctx.step("fetch", call, f"{topic}-{n}") for n in range(2)]
        await ctx.sleep("rest", 86400)  # the recorded deadline holds, and has passed
        return [*pages, await ctx.step("send", call, "send")]

    for event in json.loads(RELEASED.read_text())["events"]:
        [fields] = [value for name, value in event.items() if name.endswith("Attributes")]
        for payload in (fields.get("input") or fields.get("result") or {}).get("payloads", ()):
            kind = event["eventType"].rpartition("_")[2]
            said.setdefault(kind, []).append(json.loads(base64.b64decode(payload["data"])))
    [job], [ending] = said["STARTED"], said["COMPLETED"]
    said["SIGNALED"][-1]["value"] = str(round(time.time() * 1000))
    ending["last"]["started_at"] = round(time.time() * 1000)

    async def as_released(self, *calls):
        monkeypatch.setattr(Lease, "hold", hold)
        for step in said["SIGNALED"]:
            await self._workflow.signal(messages.STEP, step)
        await self._activity().complete(ending)

    async def run(client):
        return await client.execute_workflow(
            messages.WORKFLOW, job, id=cluster.queue, task_queue=cluster.queue
        )

    monkeypatch.setattr(Lease, "hold", as_released)
    async with cluster.worker([report]), open_bridge() as bridge:
        with trio.fail_after(60):
            ended = await bridge.to_asyncio(
                run, await open_client(bridge, cluster.server.address, None, lazy=False)
            )
    assert (json.loads(ended["result"]), paid) == (["TIDES-0", "TIDES-1", "SEND"], ["send"])


def test_an_asyncio_host_has_an_asyncio_body_run_and_retried_on_a_worker(cluster):
    calls = []

    async def call(what: str) -> str:
        await asyncio.sleep(0)
        calls.append(what)
        return what.upper()

    @creche.task(lane="far", loop="asyncio", retry=creche.Retry(2, backoff=0))
    async def body(ctx) -> list[str]:
        values = await asyncio.gather(*(ctx.step("call", call, what) for what in "ab"))
        if ctx.attempt == 1:
            raise OSError
        return values

    async def main():
        async with (
            asyncio.timeout(60),
            creche.aio.enter(cluster.worker([body])),
            creche.aio.enter(cluster.lane()) as far,
            creche.aio.open_host(cluster.path / "state", tasks=[body], lanes={"far": far}) as host,
        ):
            return await (await host.session("s").spawn(body())).result()

    assert (asyncio.run(main()), sorted(calls)) == (["A", "B"], ["a", "b"])


async def test_an_asyncio_body_on_a_worker_is_cancelled(cluster):
    @creche.task(lane="far", loop="asyncio")
    async def body(ctx):
        await ctx.progress("waiting")
        try:
            await ctx.step("wait", asyncio.Event().wait)
        finally:
            app.note(cluster.folder, "stopped")

    async with cluster.worker([body]), cluster.host([body], worker_timeout=2) as host:
        await waiting(host, handle := await host.session("s").spawn(body()))
        record = await handle.cancel()
    assert (record.status, record.stop_unconfirmed) == ("cancelled", False)
    assert cluster.noted("stopped")


async def test_work_goes_on_while_its_host_is_dead_and_is_delivered_once(cluster):
    async with cluster.worker():
        arguments = cluster.path / "state", cluster.server.address, cluster.queue, cluster.folder
        process = cluster.launch("temporal_app.py", *arguments)
        await cluster.until("once:first")
        process.kill()
        process.wait()
        async with cluster.host() as host:
            [record] = await host.list()
            await waiting(host, await host.session("s").handle(record.task_id))
        cluster.open_gate()
        await cluster.until("once:second")
        for _ in range(2):
            async with cluster.host() as host:
                chat = host.session("s")
                assert await (await chat.handle(record.task_id)).result() == "attempt 1 with deps"
                [notice] = await chat.notices()
                assert "attempt 1 with deps" in notice.text
    assert len(cluster.noted("once:began")) == 1


@needs_temporal
async def test_a_server_that_is_down_for_longer_than_a_lease_loses_nothing(tmp_path, capfd):
    server = Server("--db-filename", str(tmp_path / "temporal.sqlite"))
    server.start()
    cluster, quiet = Cluster(server, tmp_path), tmp_path / "quiet"
    quiet.mkdir()
    try:
        for _ in range(2):
            cluster.launch_worker()
        async with cluster.host() as host:
            chat = host.session("s")
            calls = [task(cluster.folder) for task in (app.once, app.resumed, app.unstepped)]
            handles = [await chat.spawn(call) for call in calls]
            lasting = await chat.spawn(app.once(str(quiet)))
            await waiting(host, *handles, lasting)
            server.kill()
            cluster.open_gate()
            handles.append(await chat.spawn(app.retried(cluster.folder)))
            await cluster.until("unstepped:ended")
            await host.maintenance(apply=True)
            assert all(task.active for task in await host.list())

            # The workers are slow to find it again, so that it takes them for dead.
            cluster.signal(signal.SIGSTOP)
            server.start()
            await server.until("ActivityTaskTimedOut", lasting.id)
            cluster.signal(signal.SIGCONT)
            done = "attempt 1 with the worker's deps"
            assert await creche.gather(handles) == [done, done, "unstepped:ended", done]
            record = await lasting.cancel()
            assert (record.status, record.stop_unconfirmed) == ("cancelled", False)
            assert "once:stopped" in (quiet / "log").read_text()
        assert len(cluster.noted("once:began")) == len(cluster.noted("resumed:began")) == 1
        assert not capfd.readouterr().out
    finally:
        cluster.close()
        server.kill()


async def test_a_worker_that_is_told_to_stop_hands_on_what_can_resume(cluster):
    process = cluster.launch_worker("--drain", 600)
    async with cluster.host() as host:
        chat = host.session("s")
        once = await chat.spawn(app.once(cluster.folder))
        resumed = await chat.spawn(app.resumed(cluster.folder))
        await waiting(host, once, resumed)
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGINT)
        assert await trio.to_thread.run_sync(process.wait, 60) == 0
        cluster.open_gate()
        async with cluster.worker():
            record = await once.wait()
            assert (record.status, record.error) == ("cancelled", "Its worker stopped.")
            assert await resumed.result() == "attempt 1 with deps"
    assert cluster.noted("resumed:first") == [process.pid]


@creche.task(lane="far")
async def echo(ctx, text: str, times: int = 1) -> str:
    await ctx.progress(text)
    return text * times


@creche.task(lane="far")
async def fail(ctx, folder: str) -> None:
    raise OSError(f"cannot read {app.note(folder, 'fail')}")


@creche.task(lane="far", retry=creche.Retry(3, backoff=0.01))
async def flaky(ctx, folder: str) -> list[int]:
    await ctx.step("first", app.note, folder, "flaky")
    if ctx.attempt < 3:
        raise OSError
    return [ctx.attempt]


@creche.task(lane="far", timeout=0.1)
async def slow(ctx) -> None:
    await trio.sleep_forever()


@creche.task(lane="far")
async def blocked(ctx) -> None:
    raise creche.Blocked("needs a login")


@creche.task(lane="far")
async def hoard(ctx, size: int, steps: int) -> None:
    for _ in range(steps):
        await ctx.step("fetch", lambda: "x" * size)


VARIOUS = [echo, fail, flaky, slow, blocked, hoard]


async def test_a_remote_task_ends_as_a_local_one_would(cluster):
    async with cluster.worker(VARIOUS), cluster.host(VARIOUS) as host:
        calls = echo('é"', 2), fail(cluster.folder), flaky(cluster.folder), slow(), blocked()
        handles = [await host.session("s").spawn(call) for call in calls]
        records = [await handle.wait() for handle in handles]
        assert [(record.status, record.error) for record in records] == [
            ("succeeded", None),
            ("failed", "OSError: cannot read fail"),
            ("succeeded", None),
            ("timed_out", "Timed out after 0.1 s."),
            ("succeeded", None),
        ]
        assert (records[0].terminal_summary, records[0].progress_summary) == ('é"é"', 'é"')
        assert records[0].created_at <= records[0].started_at <= records[0].ended_at
        assert (await handles[2].result(), records[2].attempt) == ([3], 3)
        assert records[4].terminal_outcome == "blocked"
    assert len(cluster.noted("fail")) == len(cluster.noted("flaky")) == 1


async def test_a_cancel_ends_the_pause_before_a_retry(cluster):
    patient = creche.task(lane="far", retry=creche.Retry(2, backoff=3600))(fail.fn)
    async with cluster.worker([patient]), cluster.host([patient]) as host:
        handle = await host.session("s").spawn(patient(cluster.folder))
        await cluster.server.until("TimerStarted", handle.id)
        record = await handle.cancel()
        assert (record.status, record.stop_unconfirmed) == ("cancelled", False)
    assert len(cluster.noted("fail")) == 1


async def test_neither_a_dropped_run_nor_a_blocked_loop_loses_a_task(cluster, monkeypatch):
    @creche.task(lane="far")
    async def hog(ctx) -> int:
        time.sleep(5)  # noqa: ASYNC251 - for longer than it takes to find a worker dead
        return ctx.attempt

    async def drop(*_):
        monkeypatch.setattr(Lease, "hold", hold)

    hold = Lease.hold
    monkeypatch.setattr(Lease, "hold", drop)
    async with cluster.worker([hog]), cluster.host([hog], worker_timeout=2) as host:
        assert await (await host.session("s").spawn(hog())).result() == 1
    assert Lease.hold is hold


async def test_a_payload_past_temporals_limit_is_refused_before_it_is_sent(cluster, monkeypatch):
    monkeypatch.setattr(messages, "RECORDS_LIMIT", 3)
    fits = messages.PAYLOAD_LIMIT - 100
    async with cluster.worker(VARIOUS), cluster.host(VARIOUS, worker_timeout=10) as host:
        chat = host.session("s")
        for text in ("x" * messages.PAYLOAD_LIMIT, '"' * (messages.PAYLOAD_LIMIT // 4)):
            with pytest.raises(creche.InvalidInput, match=r"its arguments would take .* bytes"):
                await chat.spawn(echo(text))
        assert not await host.list()

        assert await (await chat.spawn(echo("x" * fits))).result() == "x" * fits
        assert await (await chat.spawn(hoard(fits, 1))).result() is None
        for call, cause in (
            (echo("x", messages.PAYLOAD_LIMIT), "its result would take"),
            (
                hoard(messages.PAYLOAD_LIMIT + messages.RECORD_MARGIN, 1),
                "the value of this step would take",
            ),
            (hoard(1, 4), "may make 3 records"),
        ):
            record = await (await chat.spawn(call)).wait()
            assert record.status == "failed"
            assert cause in record.error


class Unsent(creche.Remote):
    """Keeps its assignments, as a host does that dies while their starts are on the way."""

    def __init__(self):
        self.assignments = []

    async def start(self, assignment):
        self.assignments.append(assignment)
        raise ConnectionError

    async def follow(self, assignment):
        raise NotImplementedError


async def unsent(cluster, *calls):
    remote = Unsent()
    state = cluster.path / "state"
    async with creche.open_host(state, tasks=app.TASKS, lanes={"far": remote}) as host:
        ids = [(await host.session("s").spawn(call)).id for call in calls]
    kept = {assignment.task.task_id: assignment for assignment in remote.assignments}

    async def report(progress=None, **_):
        pass

    return [attrs.evolve(kept[task_id], report=report) for task_id in ids]


async def test_a_start_that_is_repeated_or_overtaken_by_its_cancel_starts_nothing(cluster):
    repeated, overtaken, queued = await unsent(
        cluster, *(task(cluster.folder) for task in (app.once, app.resumed, app.retried))
    )
    cluster.open_gate()
    async with cluster.lane() as far:
        await far.start(queued)
        for assignment in (overtaken, queued):  # with no worker to hear of it
            assert await far.cancel(assignment.task) == creche.Outcome("cancelled")
        async with cluster.worker():
            await far.start(overtaken)
            for _ in range(2):
                await far.start(repeated)
                await far.start(repeated)
                assert (await far.follow(repeated)).summary == "attempt 1 with deps"
            assert (await far.cancel(repeated.task)).summary == "attempt 1 with deps"
            assert (await far.follow(overtaken)).status == "cancelled"
    assert len(cluster.noted("once:began")) == 1
    assert not cluster.noted("resumed:began") + cluster.noted("retried:began")


async def test_a_start_older_than_temporals_retention_is_not_sent_again(cluster):
    async with cluster.lane() as far:
        [assignment] = await unsent(cluster, app.once(cluster.folder))
        long_ago = round(time.time() - 100 * 86400) * 1000
        old = attrs.evolve(assignment, task=attrs.evolve(assignment.task, created_at=long_ago))
        await far.start(old)
        outcome = await far.follow(old)
    assert outcome.status == "lost"
    assert "no record" in outcome.error


async def test_a_workflow_that_an_operator_terminates_stops_its_body(cluster):
    async with cluster.worker(), cluster.host() as host:
        handle = await host.session("s").spawn(app.resumed(cluster.folder))
        await waiting(host, handle)
        cluster.server.run("workflow", "terminate", "-w", f"creche-{handle.id}", "--reason", "no")
        record = await handle.wait()
        assert (record.status, record.stop_unconfirmed) == ("cancelled", True)
        assert record.error == "Its workflow was terminated in Temporal: no"
        assert record.reason == "Its workflow was terminated in Temporal."
        await cluster.until("resumed:stopped")


async def test_a_wrong_namespace_loses_no_task_and_stops_a_worker(cluster, monkeypatch):
    [assignment] = await unsent(cluster, app.once(cluster.folder))
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "misspelt")
    async with cluster.lane(worker_timeout=1) as far:
        with pytest.raises(Exception, match="misspelt"):
            await far.follow(assignment)
    for _ in range(40):  # its two pollers are refused in either order, or at once
        async with creche.open_runner(cluster.path / "worker", tasks=app.TASKS) as runner:
            with pytest.raises(creche.CrecheError, match=r"turned this worker away.*misspelt"):
                await temporal.serve(runner, cluster.server.address)


async def test_an_api_key_in_temporals_settings_is_never_sent_without_tls(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        (tmp_path / "temporal.toml").write_text(
            f'[profile.default]\naddress = "127.0.0.1:{listener.getsockname()[1]}"\n'
            'api_key = "canary"\n'
        )
        heard = []

        def hear():
            with listener.accept()[0] as peer:
                heard.append(peer.recv(4096))
            listener.close()

        async with (
            creche.open_runner(tmp_path / "worker", tasks=app.TASKS) as runner,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(trio.to_thread.run_sync, hear)
            with pytest.raises(creche.CrecheError, match="cannot connect") as raised:
                await temporal.serve(runner)
    assert heard[0].startswith(b"\x16\x03")  # a TLS handshake
    assert "canary" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"address": None}, "set TEMPORAL_ADDRESS"),
        ({"address": "127.0.0.1"}, "host:port"),
        ({"address": "http://127.0.0.1:1"}, "host:port"),
        ({"queue": " "}, "queue must be"),
        ({"worker_timeout": 0}, "worker_timeout must be"),
    ],
)
async def test_a_bad_option_is_refused_by_name(options, cause):
    with pytest.raises(creche.InvalidInput, match=cause):
        async with temporal.connect(**{"address": None} | options):
            pass


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "set TEMPORAL_ADDRESS"),
        (["--slots", "0"], "slots must be"),
        (["--drain=-1"], "--drain must be"),
    ],
)
def test_the_worker_command_names_what_is_wrong(options, cause, state, capsys):
    argv = ["worker", "--state-dir", str(state), "--app", "programs.temporal_app:app"]
    assert main([*argv, *options]) == 1
    assert cause in capsys.readouterr().err


@needs_temporal
def test_the_example_runs_a_task_in_a_worker_process():
    assert run_example("temporal.py").splitlines() == [
        "default: 9592 primes below 100000, counted in the host",
        "heavy: 9592 primes below 100000, counted in a worker",
    ]
