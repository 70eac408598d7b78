"""Work that runs elsewhere: the lifecycle, lookup, cancel and plugins."""

import functools

import pytest
import trio
from doubles import DAY, DIRECT, MAIN, Chat, Runs, report, settle, status_of, texts
from process_tools import run_example

import creche

CHILD = "agent:worker:subagent:1"


async def test_a_run_goes_from_queued_to_done_and_its_session_hears_once(open_host, machine):
    async with open_host() as host:
        lifecycle, t0 = host.lifecycle, machine.now()
        task = await lifecycle.create_queued(runtime="acp", task="Fix", run_id="r", owner_key=MAIN)
        assert (task.status, task.started_at, task.last_event_at) == ("queued", None, t0)
        await trio.sleep(1)
        [task] = await lifecycle.start("r", progress_summary="cloning")
        assert (task.status, task.started_at) == ("running", t0 + 1000)
        assert task.progress_summary == "cloning"
        await trio.sleep(1)
        [task] = await lifecycle.complete("r", terminal_summary="All\n green", progress_summary="x")
        assert (task.terminal_summary, task.progress_summary) == ("All green", "x")
        assert (task.ended_at, task.cleanup_after) == (t0 + 2000, t0 + 2000 + 7 * DAY * 1000)
        assert await host.get("r") == task
        assert await (await host.handle("r")).result() == "All green"
        assert await texts(host) == [
            "Background task done: ACP background task (run r). All\n green"
        ]


async def test_names_are_trimmed_and_agents_are_read_from_the_keys(open_host):
    async with open_host() as host:
        task = await report(
            host, " r ", runtime=" ACP ", label=" Fix ", task_kind=" k ", child_session_key=CHILD
        )
        assert (task.run_id, task.runtime, task.label, task.task_kind) == ("r", "acp", "Fix", "k")
        assert (task.agent_id, task.requester_agent_id) == ("worker", "main")
        assert task.requester_session_key == MAIN
        task = await report(
            host, owner_key=None, requester_session_key=MAIN, requester_agent_id="Ops"
        )
        assert (task.owner_key, task.agent_id, task.requester_agent_id) == (MAIN, "main", "ops")


@pytest.mark.parametrize(
    ("fields", "policy", "delivery", "has_flow"),
    [
        ({"runtime": "acp"}, "done_only", "pending", True),
        ({"runtime": "subagent"}, "done_only", "pending", True),
        ({"runtime": "cli"}, "silent", "pending", False),
        ({"runtime": "cron"}, "silent", "pending", False),
        ({"delivery_status": "not_applicable"}, "silent", "not_applicable", False),
        ({"scope_kind": "system"}, "silent", "not_applicable", False),
        ({"owner_key": None}, "silent", "not_applicable", False),
    ],
)
async def test_the_runtime_and_scope_decide_the_defaults(
    open_host, fields, policy, delivery, has_flow
):
    async with open_host() as host:
        task = await report(host, **fields)
        assert (task.notify_policy, task.delivery_status) == (policy, delivery)
        assert len(await host.flows()) == has_flow


async def test_a_system_task_never_collides_with_a_session_of_the_same_key(open_host):
    async with open_host() as host:
        mine = await report(host, scope_kind="system", notify_policy="done_only")
        theirs = await report(host)
        assert (mine.requester_session_key, mine.owner_key) == ("", MAIN)
        session, system = host.session(MAIN), host.system(MAIN)
        assert (await session.list(), await system.list()) == ([theirs], [mine])
        assert await session.get(mine.task_id) is None
        assert await session.get(MAIN) == await session.get("run-1") == theirs
        [done] = await host.lifecycle.complete("run-1", session_key=MAIN)
        assert done.task_id == theirs.task_id
        await session.reset()
        assert await status_of(host, mine.task_id) == "running"
        await system.cancel(mine.task_id)
        assert (len(await session.notices()), len(await system.notices())) == (0, 1)


async def test_a_task_with_no_owner_tells_nobody(open_host):
    async with open_host() as host:
        await report(host, owner_key=None, notify_policy="state_changes", delivery_status="pending")
        await host.lifecycle.progress("run-1", "half")
        [task] = await host.lifecycle.complete("run-1")
        assert (task.delivery_status, await host.notices()) == ("not_applicable", [])


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"runtime": "docker"}, creche.InvalidInput, "subagent, acp, cli, cron"),
        ({"notify_policy": "loud"}, creche.InvalidInput, "done_only, state_changes, silent"),
        ({"owner_key": " "}, creche.InvalidInput, "owner_key must not be blank"),
        ({"started_at": 1.5}, creche.InvalidInput, "epoch milliseconds"),
        ({"task": None}, creche.InvalidInput, "task must be a str"),
        ({"requester_origin": DIRECT}, creche.InvalidInput, "no channel 'chat'"),
        ({"ownerKey": MAIN}, TypeError, "'ownerKey'.*owner_key"),
    ],
)
async def test_a_bad_create_names_the_cause_and_stores_nothing(open_host, fields, error, message):
    async with open_host() as host:
        with pytest.raises(error, match=message):
            await report(host, **fields)
        assert await host.list() == []


async def test_a_bad_value_never_reaches_a_record(open_host):
    async with open_host() as host:
        task, lifecycle = await report(host), host.lifecycle
        for call, message in [
            (lambda: host.set_notify("run-1", "loud"), "use one of"),
            (lambda: lifecycle.finalize("run-1", "running"), "not a status that a task can end"),
            (lambda: lifecycle.fail("run-1", status="succeeded"), "use complete"),
            (lambda: lifecycle.complete("run-1", terminal_outcome="meh"), "succeeded, blocked"),
            (lambda: lifecycle.set_delivery_status("run-1", "sent"), "use one of"),
            (lambda: lifecycle.agent_event("run-1", {"phase": "end"}), "looks like"),
            (lambda: lifecycle.agent_event("run-1", "end"), "looks like"),
        ]:
            with pytest.raises(creche.InvalidInput, match=message):
                await call()
        assert await host.list() == [task]


async def test_times_from_elsewhere_are_put_in_order(open_host, machine):
    async with open_host() as host:
        early = machine.now() - 5000
        task = await report(host, started_at=early)
        assert task.created_at == task.last_event_at == early
        [task] = await host.lifecycle.complete("run-1", ended_at=early - 1, last_event_at=early - 2)
        assert task.created_at <= task.started_at == task.ended_at == task.last_event_at


# Repeating a create


@pytest.mark.parametrize("runtime", list(creche.Runtime))
async def test_repeating_a_create_duplicates_neither_task_nor_flow(open_host, runtime):
    async with open_host() as host:
        first = await report(host, runtime=runtime, child_session_key=CHILD)
        flows = await host.flows()
        await trio.sleep(1)
        assert await report(host, runtime=runtime, child_session_key=CHILD) == first
        assert (await host.list(), await host.flows()) == ([first], flows)
        [ended] = await host.lifecycle.fail("run-1", "no")
        assert await report(host, runtime=runtime, child_session_key=CHILD) == ended


@pytest.mark.parametrize(
    ("change", "repeats"),
    [
        ({"task": "Other"}, {"acp"}),
        ({"label": "Other"}, {"acp"}),
        ({"owner_key": "agent:main:side"}, set()),
        ({"scope_kind": "system"}, set()),
        ({"child_session_key": CHILD}, set()),
        ({"run_id": None}, set()),
    ],
)
async def test_a_create_that_differs_in_an_identifying_field_makes_a_new_task(
    open_host, change, repeats
):
    async with open_host() as host:
        for runtime in ("acp", "cli"):
            first = await report(host, runtime=runtime)
            second = await report(host, runtime=runtime, **change)
            assert (first.task_id == second.task_id) == (runtime in repeats)


async def test_a_repeated_create_fills_what_is_missing_and_keeps_the_rest(open_host):
    async with open_host(channels={"chat": Chat()}) as host:
        await report(host, source_id="first", notify_policy="silent", delivery_status="failed")
        task = await report(
            host, source_id="second", label="A", task="Other", requester_origin=DIRECT
        )
        assert (task.source_id, task.label, task.task) == ("first", "A", "Fix the build")
        assert (task.requester_origin, task.notify_policy) == (DIRECT, "done_only")
        assert task.delivery_status == "failed"
        task = await report(
            host,
            label="B",
            task="Other",
            prefer_metadata=True,
            notify_policy="state_changes",
            delivery_status="pending",
        )
        assert (task.label, task.task) == ("B", "Other")
        assert (task.notify_policy, task.delivery_status) == ("done_only", "pending")
        await host.lifecycle.set_delivery_status("run-1", "delivered")
        assert (await report(host, delivery_status="pending")).delivery_status == "delivered"


# Updates


async def test_an_ambiguous_run_id_is_an_error_that_says_what_to_add(open_host):
    async with open_host() as host:
        acp = await report(host, child_session_key=CHILD)
        cli = await report(host, runtime="cli", owner_key=CHILD)
        with pytest.raises(creche.InvalidInput, match=r"ambiguous.*runtime= or session_key="):
            await host.lifecycle.complete("run-1")
        for which, task in [
            ({"runtime": "cli"}, cli),
            ({"session_key": CHILD}, acp),
            ({"session_key": MAIN}, acp),
            ({"session_key": CHILD, "runtime": "cli"}, cli),
        ]:
            [changed] = await host.lifecycle.progress("run-1", "x", **which)
            assert changed.task_id == task.task_id
        assert await host.lifecycle.progress("run-1", "x", session_key="stranger") == []
        assert await host.lifecycle.complete("unknown") == []


async def test_progress_refreshes_a_task_and_a_blank_clears_its_summary(open_host, machine):
    async with open_host() as host:
        await report(host, progress_summary=" one\n two ")
        await trio.sleep(5)
        [task] = await host.lifecycle.progress("run-1")
        assert (task.last_event_at, task.progress_summary) == (machine.now(), "one two")
        [task] = await host.lifecycle.progress("run-1", " ")
        assert task.progress_summary is None


@pytest.mark.parametrize("status", ["failed", "timed_out", "cancelled", "lost", "succeeded"])
async def test_an_ended_task_stays_and_a_late_result_goes_in_its_history(open_host, status):
    async with open_host() as host:
        await report(host)
        [ended] = await host.lifecycle.finalize("run-1", status, terminal_summary="first")
        await trio.sleep(1)
        assert await host.lifecycle.start("run-1") == []
        assert await host.lifecycle.progress("run-1", "more") == []
        assert await host.lifecycle.complete("run-1", terminal_summary="second") == []
        task = await host.get("run-1")
        assert (task.status, task.terminal_summary) == (status, "first")
        assert (task.last_event_at, task.progress_summary) == (ended.last_event_at, None)
        late = (await host.history("run-1"))[-1]
        assert (late.kind, late.detail) == ("late_result", "succeeded: second")
        assert len(await host.notices()) == 1


async def test_a_success_that_is_taken_back_is_announced_and_stamped_again(open_host):
    async with open_host() as host:
        await report(host)
        [done] = await host.lifecycle.complete("run-1", terminal_outcome="blocked")
        await trio.sleep(10)
        [failed] = await host.lifecycle.fail("run-1", "The push was rejected.")
        assert (failed.status, failed.terminal_outcome) == ("failed", None)
        assert failed.cleanup_after == done.cleanup_after + 10_000
        first, second = await host.notices()
        assert second.text.endswith("The push was rejected.")
        await host.ack(first)
        assert (await host.get("run-1")).delivery_status == "session_queued"
        await host.ack(second)
        assert (await host.get("run-1")).delivery_status == "delivered"


async def test_the_lifecycle_cannot_touch_a_supervised_task(open_host):
    @creche.task
    async def tick(ctx) -> None:
        await trio.sleep(5)

    async with open_host(tasks=[tick]) as host:
        await host.session(MAIN).schedule("job", "* * * * *", tick())
        await trio.sleep(61)
        [run] = await host.list()
        assert await host.lifecycle.fail(run.run_id, "no") == []
        assert (await (await host.handle(run.run_id)).wait()).status == "succeeded"


# Agent events


def ending(**data):
    return {"stream": "lifecycle", "data": {"phase": "end", **data}}


@pytest.mark.parametrize(
    ("data", "status", "error"),
    [
        ({}, "succeeded", None),
        ({"stopReason": "rpc", "timeoutPhase": "queue"}, "succeeded", None),
        ({"timeoutPhase": "post_turn", "stopReason": "restart"}, "timed_out", None),
        ({"aborted": True, "providerStarted": True, "stopReason": "rpc"}, "timed_out", None),
        ({"aborted": True, "providerStarted": True, "stopReason": "restart"}, "cancelled", None),
        ({"livenessState": "blocked", "error": "stuck"}, "failed", "stuck"),
        ({"stopReason": "aborted"}, "cancelled", "agent run aborted"),
        ({"stopReason": "stop", "phase": "error"}, "cancelled", None),
        ({"aborted": True}, "timed_out", None),
        ({"aborted": True, "providerStarted": True, "stopReason": "superseded"}, "cancelled", None),
        ({"status": "Canceled"}, "cancelled", None),
        ({"livenessState": "abandoned"}, "failed", None),
        ({"stopReason": "timeout"}, "timed_out", None),
        ({"status": "timed_out"}, "timed_out", None),
        ({"stopReason": "error"}, "failed", None),
        ({"status": "failed"}, "failed", None),
        ({"phase": "error", "error": "boom"}, "failed", "boom"),
    ],
)
async def test_an_agent_event_ends_a_run_by_the_first_match(open_host, data, status, error):
    async with open_host() as host:
        await report(host)
        [task] = await host.lifecycle.agent_event("run-1", ending(**data))
        assert (task.status, task.error) == (status, error)


async def test_agent_events_start_a_run_show_life_and_bring_their_own_times(open_host, machine):
    async with open_host() as host:
        lifecycle, t0 = host.lifecycle, machine.now()
        await lifecycle.create_queued(runtime="acp", task="Fix", run_id="r", owner_key=MAIN)
        other = await report(host, "r", owner_key="agent:main:side")

        async def emit(event):
            await trio.sleep(1)
            [task] = await lifecycle.agent_event("r", event | {"sessionKey": MAIN})
            assert task.last_event_at == machine.now()
            return task

        assert (await emit(ending(phase="start"))).started_at == t0 + 1000
        task = await emit({"stream": "assistant", "data": {"phase": "end"}})
        assert (await host.history(task.task_id))[-1].kind == "started"
        task = await emit({"stream": "error", "data": {"error": "slow"}})
        assert (task.status, task.error) == ("running", "slow")
        task = await emit(ending(startedAt=t0 + 1, endedAt=t0 + 2))
        assert (task.status, task.started_at, task.ended_at) == ("succeeded", t0 + 1, t0 + 2)
        assert await host.get(other.task_id) == other


async def test_an_agent_event_that_contradicts_an_ended_task_goes_in_its_history(open_host):
    async with open_host() as host:
        await report(host)
        await host.lifecycle.complete("run-1")
        for event in (ending(), {"stream": "assistant"}, ending(phase="error", error="boom")):
            assert await host.lifecycle.agent_event("run-1", event) == []
        assert await status_of(host) == "succeeded"
        history = await host.history("run-1")
        assert [e.detail for e in history if e.kind == "late_result"] == ["failed: boom"]


# Lookup


async def test_a_token_is_an_id_a_run_id_a_session_key_or_a_short_id(open_host):
    async with open_host() as host:
        cli = await report(host, runtime="cli", child_session_key=CHILD)
        oldest = await report(host, child_session_key=CHILD)
        await trio.sleep(1)
        newest = await report(host, runtime="subagent")
        for token, task in [
            (cli.task_id, cli),
            (f" {cli.task_id.upper()}\n", cli),
            (cli.short_id, cli),
            ("run-1", oldest),
            (MAIN, newest),
            (CHILD, oldest),
        ]:
            assert await host.get(token) == await host.session(MAIN).get(token) == task
            assert await host.session("agent:main:side").get(token) is None
        assert await host.get("nothing") is None
        assert await host.list() == [newest, oldest, cli]


# Cancel


async def test_a_cancel_is_recorded_only_once_the_backing_has_stopped_the_work(open_host):
    runs = Runs(on_cancel=functools.partial(trio.sleep, 5))
    async with open_host(backings={"acp": runs}) as host, trio.open_nursery() as nursery:
        task = await report(host)
        nursery.start_soon(host.cancel, "run-1")
        await trio.sleep(4)
        assert await status_of(host) == "running"
        result = await host.lifecycle.cancel(task.task_id, reason="A second reason.")
        assert (trio.current_time(), runs.cancels) == (5, ["run-1"])
        assert result
        assert (result.task.error, result.task.stop_unconfirmed) == (
            "Cancelled by operator.",
            False,
        )


async def test_a_cancel_of_an_unknown_or_ended_task_is_refused(open_host):
    async with open_host() as host:
        missed = await host.lifecycle.cancel("nothing")
        assert (missed.found, missed.cancelled, missed.reason) == (False, False, "Task not found.")
        await report(host)
        [done] = await host.lifecycle.complete("run-1")
        late = await host.session(MAIN).cancel("run-1")
        assert (late.cancelled, late.reason, late.task) == (
            False,
            "Task is already terminal.",
            done,
        )


async def test_a_result_that_lands_while_a_cancel_waits_stands(open_host):
    runs = Runs(on_cancel=lambda: host.lifecycle.complete("run-1", terminal_summary="Just in time"))
    async with open_host(backings={"acp": runs}) as host:
        await report(host)
        assert not await host.cancel("run-1")
        await settle()
        task = await host.get("run-1")
        assert (task.status, task.terminal_summary) == ("succeeded", "Just in time")


@pytest.mark.parametrize(
    ("answer", "status", "unconfirmed"),
    [
        (creche.Outcome("succeeded", summary="Just in time"), "succeeded", False),
        (creche.Outcome("failed", error="killed"), "cancelled", False),
        (creche.Outcome("cancelled", unconfirmed=True), "cancelled", True),
    ],
)
async def test_a_backings_cancel_can_say_how_the_work_ended(open_host, answer, status, unconfirmed):
    async with open_host(backings={"acp": Runs(on_cancel=answer)}) as host:
        await report(host)
        task = (await host.cancel("run-1")).task
        assert (task.status, task.stop_unconfirmed) == (status, unconfirmed)
        assert task.terminal_summary == answer.summary


async def test_a_refused_cancel_says_why_and_each_sweep_asks_again(open_host):
    runs = Runs(on_cancel=OSError("the agent is busy"))
    async with open_host(backings={"acp": runs}) as host:
        await report(host)
        result = await host.cancel("run-1")
        assert (result.cancelled, result.reason) == (False, "OSError: the agent is busy")
        await trio.sleep(61)
        assert await status_of(host) == "running"
        runs.on_cancel = None
        await trio.sleep(60)
        assert await status_of(host) == "cancelled"


async def test_a_backing_with_no_cancel_refuses_it(open_host):
    class Watching(creche.Backing):
        async def check(self, task):
            return creche.Alive()

    async with open_host(backings={"acp": Watching()}) as host:
        await report(host)
        assert "has no way to cancel" in (await host.cancel("run-1")).reason


@pytest.mark.parametrize(
    ("backings", "seconds"), [({}, 0), ({"acp": Runs(on_cancel=trio.sleep_forever)}, 60)]
)
async def test_a_cancel_that_nothing_confirms_says_so(open_host, backings, seconds):
    async with open_host(backings=backings) as host:
        await report(host)
        task = (await host.cancel("run-1")).task
        assert (task.status, task.stop_unconfirmed) == ("cancelled", True)
        assert trio.current_time() == seconds
        assert (await texts(host))[0].endswith("Its work may not have stopped.")


async def test_a_cancel_from_another_process_is_carried_out_and_never_undone(open_host):
    runs = Runs()
    async with open_host(backings={"acp": runs}) as host, open_host(visitor=True) as visitor:
        await report(host)
        assert await visitor.cancel("run-1")
        assert await host.lifecycle.progress("run-1", "still going") == []
        task = await host.get("run-1")
        assert (task.status, task.stop_unconfirmed, runs.cancels) == ("cancelled", False, ["run-1"])


async def test_a_reported_parent_ends_after_its_children_and_its_cancel_reaches_them(open_host):
    runs = Runs()
    async with open_host(backings={"acp": runs}) as host:
        parent = await report(host, "parent", child_session_key=CHILD)
        await report(host, "child", owner_key=CHILD, parent_task_id=parent.task_id)
        await report(host, "stranger", owner_key="other", parent_task_id=parent.task_id)
        await host.lifecycle.complete("parent")
        assert await status_of(host, "parent") == "running"
        assert await host.cancel("parent")
        assert runs.cancels == ["child"]
        assert [t.status for t in await host.list()] == ["running", "cancelled", "cancelled"]


async def test_a_child_that_will_not_stop_keeps_its_parent_only_for_the_grace(open_host):
    backings = {"acp": Runs(), "subagent": Runs(on_cancel=OSError("no"))}
    async with open_host(backings=backings) as host:
        parent = await report(host, "parent")
        await report(host, "child", runtime="subagent", parent_task_id=parent.task_id)
        assert await host.cancel("parent")
        assert 60 <= trio.current_time() <= 120
        assert [t.stop_unconfirmed for t in await host.list()] == [True, True]


# Plugins


async def test_a_plugin_wraps_every_operation(open_host):
    endings = []

    class Counted(creche.LifecycleWrapper):
        async def finalize(self, run_id, status, **fields):
            endings.append(status)
            return await super().finalize(run_id, status, **fields)

    async with open_host(lifecycle=Counted) as host:
        lifecycle = host.lifecycle
        await lifecycle.create_queued(runtime="cli", task="Fix", run_id="r")
        await lifecycle.start("r")
        await lifecycle.progress("r", "half")
        await lifecycle.agent_event("r", {"stream": "error", "data": {"error": "slow"}})
        await lifecycle.complete("r")
        await lifecycle.fail("r", status="timed-out")
        await lifecycle.set_delivery_status("r", "delivered")
        assert await lifecycle.cancel((await report(host)).task_id)
        assert list(map(creche.Status, endings)) == ["succeeded", "timed_out"]
        kinds = [event.kind for event in await host.history("r")]
    assert kinds == [
        "created",
        "started",
        "progress",
        "error",
        "succeeded",
        "timed_out",
        "delivery",
    ]


async def test_a_cancel_that_a_replacement_does_not_find_falls_to_the_ledger(open_host):
    class Elsewhere(creche.LifecycleWrapper):
        async def cancel(self, task_id, *, reason=None):
            found = task_id == theirs.task_id
            return creche.CancelResult(found=found, cancelled=False, reason="Not now.")

    async with open_host() as host:
        theirs, _ = await report(host, "theirs"), await report(host, "ours")
    replacement = Elsewhere(None)
    async with open_host(lifecycle=replacement) as host:
        assert host.lifecycle is replacement
        assert (await host.cancel("theirs")).reason == "Not now."
        assert await host.cancel("ours")
        assert [task.status for task in await host.list()] == ["cancelled", "running"]


def test_the_example_settles_each_of_its_runs():
    assert sorted(run_example("reported.py").splitlines()) == [
        "Background task cancelled: Rename all (run r2).",
        "Background task done: Fix the build (run r1). The build is green.",
        "Background task done: Write notes (run r3). The notes are in CHANGES.md.",
        "Background task lost: Tidy imports (run r4). The agent's process has exited.",
    ]
