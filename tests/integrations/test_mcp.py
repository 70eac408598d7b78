"""The MCP server, through the SDK's own client: in this process, and as ``creche mcp``."""

import contextlib
import functools
import itertools
import json
import os
import signal
import subprocess
import sys
from datetime import date
from typing import Any

import attrs
import mcp
import pytest
import trio
from cli_tools import Frozen
from doubles import MAIN, Runs, report
from jsonschema import Draft202012Validator
from mcp_tools import Agent, arguments, open_agent
from process_tools import PROGRAMS
from web_tools import ask_all

import creche
from creche.cli.commands.mcp import _LateHost
from creche.integrations.mcp import command, create_server


@attrs.frozen
class Trip:
    city: str
    day: date


@creche.task
async def book(ctx, trip: Trip, seats: int = 1) -> list[Trip]:
    """Book a trip."""
    await ctx.progress("looking")
    await trio.sleep(100)
    if not await ctx.wait_signal("confirm", bool, prompt="Really?"):
        raise creche.Blocked("Not confirmed.")
    return [trip] * seats


@creche.task(name="text.repeat")
async def repeat(ctx, text: str, times: int) -> str:
    return text * times


@creche.task
async def garble(ctx) -> dict[str, str]:
    return {"name": "caf\udce9"}


TASKS = [book, repeat, garble]
TRIP = {"city": "Oslo", "day": "2030-01-02"}


@pytest.fixture
def connect(open_host):
    @contextlib.asynccontextmanager
    async def connect():
        async with open_host(tasks=TASKS) as host:
            async with open_agent(host, *TASKS, allow_answers=True) as agent:
                yield host, agent
            host.stop()

    return connect


async def test_each_offered_definition_is_a_tool_with_its_own_schema(connect):
    async with connect() as (_, agent):
        tools = await agent.tools()
        with pytest.raises(mcp.MCPError, match=r"no such tool.*start_book"):
            await agent("start_command", argv=["true"], cwd="/")
    starters = [name for name in tools if name.startswith("start_")]
    assert starters == ["start_book", "start_text_repeat", "start_garble"]
    for tool in tools.values():
        Draft202012Validator.check_schema(tool.input_schema)
        assert tool.description
    assert tools["start_book"].description.endswith("Book a trip.")
    valid = Draft202012Validator(tools["start_book"].input_schema).is_valid
    assert valid({"trip": TRIP, "task_label": "Holiday"})
    assert not valid({"trip": {"city": "Oslo"}})


@pytest.mark.parametrize("allow_answers", [False, True])
async def test_each_tool_says_what_it_can_do(open_host, allow_answers):
    async with open_host() as host, open_agent(host, book, allow_answers=allow_answers) as agent:
        hints = {
            name: tool.annotations.model_dump() for name, tool in (await agent.tools()).items()
        }

    def having(hint):
        assert all(each[hint] is not None for each in hints.values())
        return {name for name, each in hints.items() if each[hint]}

    reading = {"list_tasks", "get_task", "get_task_history", "read_notices"}
    running = {"start_book", "signal_task", "cancel_task"}
    # It is read-only only where it records no answer of the person's.
    reading |= {"wait_for_task"} if allow_answers else set()
    running |= {"answer_question"} if allow_answers else set()
    assert having("read_only_hint") == reading
    assert having("open_world_hint") == running
    assert having("destructive_hint") == running | {"ack_notices"}
    assert hints.keys() - having("idempotent_hint") == {"start_book", "signal_task"}


async def test_each_tool_has_an_output_schema_that_names_all_its_fields(connect):
    # The client checks every reply in these tests against it.
    async with connect() as (_, agent):
        tools = await agent.tools()
        started = await agent("start_book", trip=TRIP)
    for tool in tools.values():
        Draft202012Validator.check_schema(tool.output_schema)
        assert not Draft202012Validator(tool.output_schema).is_valid({})
    valid = Draft202012Validator(tools["start_book"].output_schema).is_valid
    assert valid(started)
    assert not valid(started | {"stray": 1})


async def test_no_parameter_of_any_tool_lacks_a_type(open_host):
    @creche.task
    async def loose(ctx, bare, anything: Any = None) -> None: ...

    async with open_host() as host, open_agent(host, loose, allow_answers=True) as agent:
        tools = await agent.tools()
    for tool in tools.values():
        for field in tool.input_schema["properties"].values():
            assert all("type" in choice for choice in field.get("anyOf", [field])), tool.name
    valid = Draft202012Validator(tools["signal_task"].input_schema["properties"]["value"]).is_valid
    assert all(map(valid, ["a", 1, 1.5, True, None, [1], {"a": 1}]))


@pytest.mark.parametrize("tool", ["signal_task", "answer_question"])
@pytest.mark.parametrize(
    ("kind", "sent", "received"),
    [
        (bool, "false", False),
        (list[int], "[1, 2]", [1, 2]),
        (Trip, json.dumps(TRIP), TRIP),
        (str, "false", "false"),
        (Any, "007", "007"),
        (int | str, "7", "7"),
    ],
)
async def test_a_value_sent_as_text_is_read_as_json_only_if_its_wait_takes_no_text(
    open_host, tool, kind, sent, received
):
    @creche.task
    async def echo(ctx):
        return await ctx.wait_signal("it", kind, prompt="What?")

    async with open_host(tasks=[echo]) as host, open_agent(host, echo, allow_answers=True) as agent:
        task = await agent.start("echo")
        question = (await agent("wait_for_task", task=task))["question"]["id"]
        to = {"task": task, "signal": "it"} if tool == "signal_task" else {"question": question}
        await agent(tool, value=sent, **to)
        assert (await agent("wait_for_task", task=task))["result"] == received


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_a_wait_reports_each_change_of_progress_and_is_never_long_silent(open_host, mode):
    @creche.task
    async def work(ctx) -> None:
        for stage in ("reading", "writing"):
            await ctx.progress(stage)
            await trio.sleep(22)

    reports = []

    async def note(progress, _, message):
        reports.append((trio.current_time(), progress, message))

    async with open_host(tasks=[work]) as host, open_agent(host, work, mode=mode) as agent:
        given = {"task": await agent.start("work"), "seconds": 50}
        await agent.client.call_tool("wait_for_task", given, progress_callback=note)
    times, counts, messages = zip(*reports, strict=True)
    assert [m for m in dict.fromkeys(messages) if m != "running"] == ["reading", "writing"]
    assert list(counts) == sorted(set(counts))
    assert len(reports) < 10
    assert max(b - a for a, b in itertools.pairwise([0, *times, 44])) <= 10.1


async def test_an_agent_starts_a_task_answers_it_and_collects_its_result(connect):
    async with connect() as (_, agent):
        task = await agent.start("book", trip=TRIP, seats=2, task_label="Holiday", task_key="k")
        assert await agent.start("book", trip=TRIP, seats=2, task_key="k") == task
        early = await agent("wait_for_task", task=task, seconds=50)
        assert (early["status"], early["title"], early["progress"]) == (
            "running",
            "Holiday",
            "looking",
        )
        assert trio.current_time() == pytest.approx(50)
        await trio.sleep(40)
        asked = await agent("wait_for_task", task=task)
        assert trio.current_time() == pytest.approx(100, abs=1)
        answering = asked["question"].pop("id")
        assert asked["question"] == {
            "signal": "confirm",
            "prompt": "Really?",
            "accepts": ["boolean"],
        }
        wrong = await agent.refusal("signal_task", task=task, signal="confirm", value="sure")
        assert "must be a JSON boolean" in wrong
        await agent.refusal("signal_task", task=task, signal="confirm", value=False, answering="x")
        astray = await agent("signal_task", task=task, signal="okay", value=True, answering="")
        assert astray == {"sent": True, "still_waiting_for": "confirm"}
        await agent("signal_task", task=task, signal="confirm", value=True, answering=answering)
        done = await agent("wait_for_task", task=task)
        assert (done["status"], done["result"]) == ("succeeded", [TRIP, TRIP])
        assert [t["task"] for t in (await agent("list_tasks", status=" Succeeded"))["tasks"]] == [
            task
        ]


async def test_an_agent_sees_every_open_question_and_answers_each_by_its_id(open_host):
    async with open_host(tasks=[ask_all]) as host:
        handle = await host.session("me").spawn(ask_all("Read?", "Drop?"))
        async with open_agent(host, allow_answers=True) as agent:
            await trio.sleep(1)
            task = await agent("get_task", task=handle.id)
            ids = {q["prompt"]: q["id"] for q in [task["question"], *task["other_questions"]]}
            notices = (await agent("read_notices"))["notices"]
            assert {notice["question"] for notice in notices} == set(ids.values())
            await agent("answer_question", question=ids["Drop?"], value="no")
            again = await agent.refusal("answer_question", question=ids["Drop?"], value="yes")
            assert "no longer asked" in again
        async with mcp.Client(create_server(host.session("other"), allow_answers=True)) as client:
            refusal = await Agent(client).refusal("answer_question", question=ids["Read?"])
            assert "not found" in refusal
        await host.answer(ids["Read?"], "yes")
        assert await handle.result() == {"Read?": "yes", "Drop?": "no"}
        assert any('through MCP: "no"' in (e.detail or "") for e in await host.history(handle.id))


async def test_a_question_comes_with_its_schema_where_that_says_more_than_its_type(open_host):
    @creche.task
    async def plan(ctx) -> None:
        await ctx.wait_signal("trip", Trip, prompt="Where to?")

    async with open_host(tasks=[plan]) as host:
        handle = await host.session("me").spawn(plan())
        async with mcp.Client(create_server(host.session("me"))) as client:
            asked = await Agent(client)("wait_for_task", task=handle.id)
        host.stop()
    assert asked["question"]["schema"]["required"] == ["city", "day"]


async def test_a_task_between_hosts_is_listed_as_asking(open_host):
    @creche.task(resume=True)
    async def ask(ctx) -> None:
        await ctx.wait_signal("go")

    async with open_host(tasks=[ask]) as host:
        await host.session("s").spawn(ask())
    async with open_host() as host, mcp.Client(create_server(host.session("s"))) as client:
        [task] = (await Agent(client)("list_tasks"))["tasks"]
    assert (task["status"], task["waiting"]) == ("running", 'waiting for signal "go"')


async def test_an_optional_text_that_is_left_empty_counts_as_not_given(connect):
    async with connect() as (_, agent):
        for _ in range(2):
            await agent.start("book", trip=TRIP, task_key="", task_label="")
        assert len((await agent("list_tasks", status=""))["tasks"]) == 2


async def test_a_blocked_or_cancelled_task_has_no_result_and_says_why(connect):
    async with connect() as (_, agent):
        blocked, doomed = [await agent.start("book", trip=TRIP) for _ in range(2)]
        await agent("signal_task", task=blocked, signal="confirm", value=False)
        answer = await agent("cancel_task", task=doomed, reason="Plans changed.")
        assert (answer["cancelled"], answer["status"]) == (True, "cancelled")
        assert (await agent("get_task", task=doomed))["error"] == "Plans changed."
        assert (await agent("cancel_task", task=doomed))["cancelled"] is False
        await trio.sleep(101)
        answer = await agent("get_task", task=blocked)
        assert (answer["blocked"], answer["summary"]) == (True, "Not confirmed.")
        assert "result" not in answer


async def test_notices_are_waited_for_and_stay_until_they_are_acknowledged(connect):
    async with connect() as (_, agent):
        task = await agent.start("book", trip=TRIP)
        assert await agent("read_notices") == {"notices": [], "more": False}
        await trio.sleep(60)
        [notice] = (await agent("read_notices", seconds=50))["notices"]
        assert trio.current_time() == pytest.approx(100)
        assert (notice["kind"], notice["task"]) == ("prompt", task)
        assert (await agent("read_notices"))["notices"] == [notice]
        answer = await agent("ack_notices", keys=[notice["key"], f" {notice['key']}", "typo"])
        assert answer == {"acknowledged": 1, "not_in_inbox": ["typo"]}
        assert (await agent("read_notices"))["notices"] == []


async def test_another_sessions_tasks_and_notices_look_absent(connect):
    async with connect() as (host, agent):
        other = host.session("other")
        theirs = await other.spawn(book(Trip("Rome", date.min)))
        notice = await anext(other.inbox())
        for token in (theirs.id, "other"):
            for tool in ("get_task", "get_task_history", "wait_for_task", "cancel_task"):
                assert "not found" in await agent.refusal(tool, task=token)
            assert "not found" in await agent.refusal("signal_task", task=token, signal="confirm")
        assert (
            (await agent("list_tasks"))["tasks"] == (await agent("read_notices"))["notices"] == []
        )
        assert (await agent("ack_notices", keys=[notice.key]))["acknowledged"] == 0
        assert await other.notices() == [notice]


async def test_answers_are_bounded_and_a_long_result_is_read_whole_in_parts(connect):
    async with connect() as (_, agent):
        for _ in range(21):
            task = await agent.start("text_repeat", text="blåbær ", times=7000)
        parts = [await agent("wait_for_task", task=task)]
        while "next_offset" in parts[-1]:
            parts.append(await agent("get_task", task=task, offset=parts[-1]["next_offset"]))
        assert [len(part["result_part"]) for part in parts] == [20_000, 20_000, 9000]
        assert "".join(part["result_part"] for part in parts) == "blåbær " * 7000
        for tool, items in (("list_tasks", "tasks"), ("read_notices", "notices")):
            answer = await agent(tool)
            assert (len(answer[items]), answer["more"]) == (20, True)
            assert len(str(answer)) < 50_000


async def test_a_result_that_is_not_valid_unicode_still_gets_through(connect):
    async with connect() as (_, agent):
        answer = await agent("wait_for_task", task=await agent.start("garble"))
        assert answer["result"] == {"name": "caf?"}


async def test_bad_arguments_are_refused_with_their_cause_and_start_nothing(connect):
    async with connect() as (host, agent):
        for tool, given, cause in [
            ("start_book", {}, "argument 'trip' of book is required"),
            ("start_book", {"trip": TRIP | {"day": "soon"}}, "at $.day: expected date"),
            ("start_book", {"trip": TRIP, "seat": 1}, "it takes trip, seats"),
            ("start_book", {"trip": TRIP, "task_key": 1}, "task_key: "),
            ("wait_for_task", {"task": "a", "seconds": 51}, "less than or equal to 50"),
            ("get_task", {"id": "a"}, "task: Field required; id: Extra"),
            ("list_tasks", {"status": "busy"}, "running"),
        ]:
            assert cause in await agent.refusal(tool, **given)
        assert await host.list() == []


async def test_definitions_that_cannot_be_tools_are_refused_at_once(open_host):
    @creche.task
    async def clashing(ctx, task_key: str) -> None: ...

    async with open_host() as host:
        with pytest.raises(creche.InvalidInput, match="parameter named task_key"):
            create_server(host.session("me"), offer=[clashing])
        with pytest.raises(creche.InvalidInput, match="would be the tool start_text_repeat"):
            create_server(
                host.session("me"), offer=[repeat, creche.task(name="text repeat")(book.fn)]
            )


async def test_an_offered_command_runs_where_it_is_told_and_its_failure_can_be_read(
    state, tmp_path
):
    async with (
        creche.open_host(state, tasks=[command]) as host,
        mcp.Client(create_server(host.session("me"), offer=[command])) as client,
    ):
        agent = Agent(client)

        async def run(*argv, cwd=str(tmp_path)):
            return await agent(
                "wait_for_task", task=await agent.start("command", argv=argv, cwd=cwd)
            )

        assert (await run("pwd"))["result"] == {"exit_code": 0, "output": f"{tmp_path.resolve()}\n"}
        assert "absolute" in (await run("pwd", cwd="."))["error"]
        failed = await run("sh", "-c", "echo first; echo second; exit 3")
        assert failed["title"] == "sh -c 'echo first; echo second; exit 3'"
        history = await agent("get_task_history", task=failed["task"])
        assert "first\nsecond" in history["events"][-1]["detail"]
        assert len((await agent("read_notices"))["notices"]) == 3


# The command.


@contextlib.asynccontextmanager
async def served(state, errors, *more, mode):
    program = mcp.StdioServerParameters(
        command=sys.executable, args=arguments(state, *more), cwd=PROGRAMS, env=dict(os.environ)
    )
    async with mcp.Client(mcp.stdio_client(program, errlog=errors), mode=mode) as client:
        yield Agent(client)


async def test_over_stdio_resumable_work_outlasts_the_client_and_the_rest_is_cancelled(
    state, tmp_path, monkeypatch
):
    # The client would kill a server that a slow machine keeps from leaving in two seconds.
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 60)
    async with creche.open_host(state, tasks=TASKS, environment=Frozen(0)) as host:
        expired = (await host.system("long ago").spawn(repeat("a", 1))).id
    with open(tmp_path / "errors", "w") as errors:  # noqa: ASYNC230
        async with served(state, errors, "--offer", "patient, endless", mode="legacy") as agent:
            assert not {"start_inner", "start_command"} & (await agent.tools()).keys()
            patient, endless = await agent.start("patient"), await agent.start("endless")
            assert "question" in await agent("wait_for_task", task=patient)
        async with served(
            state, errors, "--allow-commands", "--allow-answers", mode="auto"
        ) as agent:
            assert {"start_inner", "start_command"} <= (await agent.tools()).keys()
            assert (await agent("get_task", task=endless))["status"] == "cancelled"
            notices = (await agent("read_notices"))["notices"]
            assert [notice["task"] for notice in notices] == [patient, endless]
            await agent("signal_task", task=patient, signal="word", value="heron")
            assert (await agent("wait_for_task", task=patient))["result"] == "heron"
    assert "Traceback" not in (tmp_path / "errors").read_text()
    async with creche.open_host(state, visitor=True) as host:
        assert await host.get(expired) is None  # the server has swept


@pytest.mark.parametrize("ending", ["stdin closes", "SIGTERM", "SIGHUP", "stdout closes"])
def test_stdout_holds_only_the_protocol_and_a_wait_does_not_hold_up_the_exit(state, ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    if ending == "SIGHUP" and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        pytest.skip("under nohup the server ignores it too")
    with subprocess.Popen([sys.executable, *arguments(state)], cwd=PROGRAMS, **pipes) as server:

        def send(method, params, **more):
            request = {"jsonrpc": "2.0", "method": method, "params": params, **more}
            server.stdin.write(json.dumps(request).encode() + b"\n")
            server.stdin.flush()

        def call(number, name, **arguments):
            send("tools/call", {"name": name, "arguments": arguments}, id=number)

        def reply():
            return json.loads(server.stdout.readline())["result"].get("structuredContent")

        try:
            hello = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
            send("initialize", {"protocolVersion": "2025-06-18", **hello}, id=1)
            reply()
            send("notifications/initialized", {})
            call(2, "start_endless")
            call(3, "wait_for_task", task=reply()["task"], seconds=50)
            call(4, "start_patient")
            call(5, "wait_for_task", task=reply()["task"])
            assert "question" in reply()
            if ending == "stdin closes":
                server.stdin.close()
            elif ending.startswith("SIG"):
                server.send_signal(signal.Signals[ending])
            else:
                server.stdout.close()
                call(6, "list_tasks")
            server.wait(timeout=40)
        finally:
            server.kill()
        errors = server.stderr.read().decode()
        assert ending == "stdout closes" or all(map(json.loads, server.stdout))
    said = ["imported\n", "started", "from a library", "ending\n", "exiting\n"]
    assert sorted(errors.split("noise: ")) == sorted(["", *said])
    assert server.returncode == 0


def test_offering_what_the_app_lacks_names_what_it_has(state):
    argv = [sys.executable, *arguments(state, "--offer", "patint")]
    ran = subprocess.run(argv, cwd=PROGRAMS, input="", capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (1, "")
    assert "'patint' is no definition; there are patient, endless, inner" in ran.stderr


def test_a_server_whose_stdin_was_never_open_leaves_quietly(state):
    argv = ["sh", "-c", 'exec "$@" <&-', "sh", sys.executable, *arguments(state)]
    ran = subprocess.run(argv, cwd=PROGRAMS, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "noise: imported\nnoise: exiting\n")


async def test_a_server_that_is_only_probed_claims_no_queued_task(state):
    async with creche.open_client(state) as client:
        queued = await client.session("me").spawn("endless", {})
        async with served(state, subprocess.DEVNULL, mode="auto") as probe:
            await probe.tools()
        record = await client.get(queued.id)
    assert (record.status, record.started_at) == ("queued", None)


async def test_the_host_opens_for_a_client_that_lists_the_tools_and_stays(
    open_host, state, machine
):
    late_host = _LateHost(functools.partial(open_host, tasks=[repeat]), "me")
    server = create_server(late_host.session)
    server.middleware.append(late_host.notice_listing)
    async with (
        creche.open_client(state, environment=machine) as other,
        trio.open_nursery() as nursery,
    ):
        queued = await other.session("me").spawn(repeat("a", 2))
        nursery.start_soon(late_host.run)
        async with mcp.Client(server, mode="legacy") as client:
            await trio.sleep(60)
            await client.list_tools()
            await trio.sleep(4)
            assert (await other.get(queued.id)).status == "queued"
            await trio.sleep(2)
            assert (await other.get(queued.id)).status == "succeeded"
        nursery.cancel_scope.cancel()


def test_a_directory_that_cannot_be_used_is_reported_before_any_request(state):
    state.write_text("a file")
    argv = [sys.executable, *arguments(state)]
    ran = subprocess.run(argv, cwd=PROGRAMS, input="", capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (1, "")
    assert str(state) in ran.stderr
    assert "Traceback" not in ran.stderr


KEY = "sk-live-AbC123xyz789"


async def all_that_is_shown(agent, task):
    tools = ("wait_for_task", "get_task_history", "cancel_task")
    answers = [await agent(tool, task=task) for tool in tools]
    return json.dumps([*answers, await agent("list_tasks"), await agent("read_notices")])


async def test_no_tool_shows_the_message_of_a_failure_or_of_a_retry(open_host):
    @creche.task(retry=creche.Retry(2))
    async def call(ctx) -> None:
        raise PermissionError(KEY)

    async with open_host(tasks=[call]) as host:
        async with mcp.Client(create_server(host.session("me"), offer=[call])) as client:
            agent = Agent(client)
            task = await agent.start("call")
            shown = await all_that_is_shown(agent, task)
        assert KEY in (await host.get(task)).error
    assert "retrying" in shown
    assert '"error": "PermissionError"' in shown
    assert KEY not in shown


async def test_no_tool_shows_the_output_of_a_definitions_failed_command(tmp_path):
    @creche.task
    async def deploy(ctx) -> None:
        await creche.run_command(ctx, ["sh", "-c", f"echo {KEY}; exit 3"])

    async with (
        creche.open_host(tmp_path, tasks=[deploy]) as host,
        mcp.Client(create_server(host.session("me"), offer=[deploy])) as client,
    ):
        agent = Agent(client)
        shown = await all_that_is_shown(agent, await agent.start("deploy"))
    assert "the command exited with code 3" in shown
    assert KEY not in shown


async def test_a_refused_cancel_shows_only_the_type_of_the_error(open_host):
    runs = Runs(on_cancel=ConnectionError(KEY))
    async with open_host(backings=dict.fromkeys(creche.Runtime, runs)) as host:
        task = (await report(host)).task_id
        async with mcp.Client(create_server(host.session(MAIN))) as client:
            answer = await Agent(client)("cancel_task", task=task)
            history = await Agent(client)("get_task_history", task=task)
    assert answer["reason"] == "ConnectionError"
    assert KEY not in json.dumps([answer, history])


async def test_a_plugins_error_is_refused_by_its_type(open_host):
    class Broken(creche.LifecycleWrapper):
        async def cancel(self, task_id, *, reason=None):
            raise ConnectionError(KEY)

    async with open_host(lifecycle=Broken) as host:
        task = (await report(host)).task_id
        async with mcp.Client(create_server(host.session(MAIN))) as client:
            refusal = await Agent(client).refusal("cancel_task", task=task)
    assert refusal == "the host could not do this (ConnectionError)"
