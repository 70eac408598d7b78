import os
import shutil
import sys

import pytest
import trio
from acp_tools import prompt, received, scripted
from process_tools import AGENTS, finish, run_example, running, survivors

import creche

SDK_AGENT = [sys.executable, AGENTS / "sdk_agent.py", "log"]
NPM_AGENT = AGENTS / "node_modules/@agentclientprotocol/sdk/dist/examples/agent.js"

needs_npm_agent = pytest.mark.skipif(
    not (shutil.which("node") and NPM_AGENT.exists()),
    reason="needs Node.js and the npm example agent, which `make npm-agent` installs",
)


def deciding(decision):
    async def decide(request):
        return decision

    return decide


def heard_by_agent(folder):
    return (folder / "log").read_text().splitlines()


# The official Python SDK


async def test_a_prompt_is_answered_in_a_session_that_is_recorded_and_closed(tmp_path):
    asked = []

    async def allow(request):
        asked.append((request.title, request.kind, [option.name for option in request.options]))
        return True

    text = 'Two "lines"\nand 🎉' * 10_000
    ending = await prompt(tmp_path, SDK_AGENT, text, on_permission=allow)
    assert ending.value == ending.record.terminal_summary == "Saved to note.txt."
    assert (tmp_path / "note.txt").read_text(encoding="utf-8") == text
    assert asked == [("Write note.txt", "edit", ["Always", "Yes", "No"])]
    assert ending.record.child_session_key == "acp:notes-1"
    assert heard_by_agent(tmp_path) == ["permission yes", "close notes-1"]


async def test_a_cancel_reaches_the_agent_and_its_open_question_before_any_signal(tmp_path):
    asked = trio.Event()

    async def never_decide(request):
        asked.set()
        await trio.sleep_forever()

    def body(ctx):
        return creche.prompt_agent(ctx, SDK_AGENT, "Hi", cwd=tmp_path, on_permission=never_decide)

    async with running(tmp_path, body, kill_grace=3600) as (_, handle):
        await asked.wait()
        await handle.cancel()
        record = await handle.wait()
    assert (record.status, record.stop_unconfirmed) == ("cancelled", False)
    assert heard_by_agent(tmp_path) == ["cancel notes-1", "permission cancelled", "close notes-1"]


async def test_permission_is_denied_by_default(tmp_path):
    command = scripted("say(ask_permission('allow_always', 'allow_once', 'reject_once')); end()")
    assert (await prompt(tmp_path, command)).value == "reject_once"


async def test_a_durable_approval_is_awaited_without_holding_the_lane(tmp_path):
    asked = trio.Event()

    @creche.task(runtime="acp", lane="one")
    async def delegate(ctx: creche.Context[None]) -> str:
        async def approve(request):
            asked.set()
            return await ctx.wait_signal("approval", bool, prompt=request.title)

        command = scripted("say(ask_permission('allow_once', 'reject_once')); end()")
        return await creche.prompt_agent(ctx, command, "Hi", cwd=tmp_path, on_permission=approve)

    @creche.task(lane="one")
    async def other(ctx: creche.Context[None]) -> str:
        return "ran meanwhile"

    tasks = [delegate, other]
    async with creche.open_host(tmp_path / "state", tasks=tasks, lanes={"one": 1}) as host:
        chat = host.session("main")
        handle = await chat.spawn(delegate())
        await asked.wait()
        assert await (await chat.spawn(other())).result() == "ran meanwhile"
        await chat.signal(handle.id, "approval", True)
        assert await handle.result() == "allow_once"


def test_the_acp_example_runs():
    allowed, notice = run_example("acp.py").splitlines()
    assert allowed == "Allowed: 'Write note.txt'"
    assert notice.startswith("Background task done: Note")
    assert notice.endswith("Saved to note.txt.")


# The npm SDK's example agent


@needs_npm_agent
async def test_the_npm_agent_is_allowed_denied_and_cancelled(tmp_path, monkeypatch):
    # Its turns pause for five seconds in all, so they run together, and its timers run fast.
    faster = "const set = setTimeout; globalThis.setTimeout = (call, ms) => set(call, ms / 4)"
    agent, answers = ["node", "--import", f"data:text/javascript,{faster}", NPM_AGENT], {}
    monkeypatch.setattr("creche.supervisors.commands.output.PROGRESS_INTERVAL", 0)

    async def cancel(ctx):
        with trio.CancelScope() as scope:

            async def give_up(request):
                scope.cancel()
                await trio.sleep_forever()

            await creche.prompt_agent(ctx, agent, "Hi", on_permission=give_up)
        answers["cancelled"] = scope.cancelled_caught

    async def decide(ctx, decision):
        async def once_the_tool_is_reported(request):
            async with creche.open_host(tmp_path / "state", visitor=True) as ledger:
                async for _ in ledger.events():
                    if f"[{request.title}]" in repr(await ledger.history(ctx.task_id)):
                        break
            return decision

        answers[decision] = await creche.prompt_agent(
            ctx, agent, "Hi", on_permission=once_the_tool_is_reported
        )

    async def body(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(decide, ctx, True)
            nursery.start_soon(decide, ctx, False)
            nursery.start_soon(cancel, ctx)

    ending = await finish(tmp_path, body, kill_grace=20)
    assert (ending.record.status, ending.record.stop_unconfirmed) == ("succeeded", False)
    assert answers[True].startswith("Perfect! I've successfully updated the configuration.")
    assert answers[False].endswith("I'll skip the configuration update.")
    assert answers["cancelled"]
    assert "[Modifying critical configuration file]" in ending.history


# Summaries and outcomes


@pytest.mark.parametrize(
    ("script", "summary"),
    [
        ("say('Looking.'); use_tool('3 hits'); say('Fo'); say('und.')", "Found."),
        ("say('Looking.'); use_tool('3 hits'); say(' ')", "Looking."),
        ("use_tool('1 hit'); use_tool('3 hits')", "3 hits"),
        ("say('One.', messageId='a'); say('Two', messageId='b'); say('.', messageId='b')", "Two."),
        ("say('Done.<tool_'); say('call>secret</tool_call>')", "Done."),
        ("use_tool('3 hits'); say('<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>secret')", "3 hits"),
        ("say('Yes.'); update('agent_thought_chunk', content={'text': 'secret'})", "Yes."),
        ("say('Mine.'); say('Not mine.', session='other')", "Mine."),
        (r"say('\ud83c'); say('\udf89 \0 \ud800')", "🎉 \0 \ufffd"),
        ("print(); update('novel'); update('tool_call'); say(7); send(method='x'); say('A')", "A"),
        ("say('appr'); say('rej', _meta={'reset': True}); say('ect')", "reject"),
        ("pass", ""),
    ],
)
async def test_the_result_is_the_last_visible_text_else_the_last_tool_result(
    tmp_path, script, summary
):
    ending = await prompt(tmp_path, scripted(f"{script}; end()"))
    assert (ending.record.status, ending.value) == ("succeeded", summary)


async def test_endless_text_is_cut_and_marked(tmp_path):
    ending = await prompt(tmp_path, scripted("[say('x' * 300_000) for _ in range(10)]; end()"))
    assert ending.value == "x" * 1_000_000 + "\n[truncated]"


@pytest.mark.parametrize(
    ("reason", "cause"),
    [("refusal", "refused"), ("max_tokens", "token limit"), ("max_turn_requests", "requests")],
)
async def test_an_agent_that_gives_up_is_blocked_and_no_plain_success(tmp_path, reason, cause):
    ending = await prompt(tmp_path, scripted(f"say('Half of it.'); end({reason!r})"))
    assert ending.record.terminal_outcome == "blocked"
    assert cause in ending.notice
    assert "Half of it." in ending.notice


async def test_an_answer_stands_though_the_agent_dies_right_after_it(tmp_path):
    ending = await prompt(tmp_path, scripted("say('x' * 200_000); end(); os._exit(1)"))
    assert ending.value == "x" * 200_000


async def test_an_answer_stands_though_the_agent_must_be_killed(tmp_path):
    command = scripted("say('Done.'); end(); hang()")
    ending = await prompt(tmp_path, command, task={"kill_grace": 0.1})
    assert (ending.record.status, ending.value) == ("succeeded", "Done.")
    assert survivors(tmp_path) == []


async def test_an_agent_that_exits_by_itself_leaves_no_process(tmp_path):
    ending = await prompt(tmp_path, scripted(), env={**os.environ, "UNTRACEABLE": "1"})
    assert ending.record.status == "succeeded"
    assert survivors(tmp_path) == []


async def test_a_long_log_on_stderr_does_no_harm(tmp_path):
    ending = await prompt(tmp_path, scripted("sys.stderr.write('x' * 10**7); say('Done.'); end()"))
    assert ending.value == "Done."


async def test_an_agent_that_hangs_times_out_with_its_partial_progress(
    tmp_path, monkeypatch, mock_clock
):
    async def start_the_clock(request):
        mock_clock.rate = 1
        return False

    monkeypatch.setattr(
        "creche.supervisors.commands.output.PROGRESS_INTERVAL", 60
    )  # left to the last
    command = scripted("say('Read 3 of '); say('10 files.'); ask_permission(); hang()")
    task = {"idle_timeout": 0.1, "kill_grace": 0.1}
    ending = await prompt(tmp_path, command, on_permission=start_the_clock, task=task)
    assert ending.record.status == "timed_out"
    assert ending.record.terminal_summary == "Read 3 of 10 files."
    assert survivors(tmp_path) == []


# Agents that misbehave

MISBEHAVIOURS = {
    "exited with code 0 before it answered": scripted("say('Nearly done.'); sys.exit()"),
    "killed by SIGKILL": scripted("print('{\"json', end='', flush=True); os.kill(os.getpid(), 9)"),
    "exited with code 2": scripted(initialize="sys.exit(2)"),
    "closed its output": scripted("os.close(1); hang()"),
    "wants authentication": scripted(session_new="refuse(-32000, 'canary'); os._exit(1)"),
    "speaks version 2": scripted(initialize="reply(protocolVersion=2); os._exit(0)"),
    "session/prompt with error -32603": scripted("refuse(-32603, 'canary')"),
    "over 100 lines in a row": scripted(initialize="while True: print('Welcome, canary!')"),
    "not valid JSON-RPC": scripted("""print('{"jsonrpc":' + '[' * 100_000, flush=True)"""),
    "is not valid JSON-RPC": scripted("send(canary=1)"),
    "could not read": scripted("send(id=None, error={'code': -32700, 'message': 'canary'})"),
    "more than 16 MiB": scripted("while True: print('x' * 65536, end='')"),
    "flooded stderr": scripted("while True: sys.stderr.write('x' * 65536)"),
    "requests open at once": scripted("while True: send(id=1, method='x' * 1000)"),
    "initialize is malformed": scripted(initialize="send(id=request['id'], result=None)"),
    "session/new is malformed": scripted(session_new="reply(sessionId='')"),
    "session/prompt is malformed": scripted("reply()"),
    "without being asked": scripted("end('cancelled')"),
    "reason that is not known": scripted("end('canary')"),
}


@pytest.mark.parametrize("cause", MISBEHAVIOURS)
async def test_a_misbehaving_agent_fails_with_the_cause_and_leaves_no_process(tmp_path, cause):
    kill_grace = 20 if cause.startswith(("exited", "killed")) else 0.2
    ending = await prompt(tmp_path, MISBEHAVIOURS[cause], task={"kill_grace": kill_grace})
    assert isinstance(ending.error, creche.AgentError)
    assert (ending.record.status, ending.record.stop_unconfirmed) == ("failed", False)
    assert cause in ending.notice
    assert "canary" not in ending.notice
    assert survivors(tmp_path) == []


async def test_a_dead_agents_exit_is_named_though_there_is_no_grace_to_wait_for_it(tmp_path):
    # Its child holds its output open, so the exit is the first that is heard of it.
    command = ["sh", "-c", "sleep 60 & exit 3"]
    ending = await prompt(tmp_path, command, task={"kill_grace": 0})
    assert "exited with code 3" in ending.notice


async def test_an_agent_that_never_starts_talking_fails_by_itself(tmp_path):
    ending = await prompt(tmp_path, ["sleep", "60"], startup_timeout=0.05)
    assert "did not answer initialize within 0.05 s" in ending.notice
    assert not ending.record.stop_unconfirmed


async def test_a_dead_agents_stderr_is_in_the_history_and_not_the_notice(tmp_path):
    ending = await prompt(tmp_path, scripted("sys.exit('canary' + '-42')"))
    assert "canary-42" in ending.history
    assert "canary" not in ending.notice


async def test_an_agent_that_dies_while_a_person_decides_fails_at_once(tmp_path):
    async def kill_and_wait(request):
        os.kill(survivors(tmp_path)[0], 9)
        await trio.sleep_forever()

    ending = await prompt(tmp_path, scripted("ask_permission()"), on_permission=kill_and_wait)
    assert "killed by SIGKILL" in ending.notice


async def test_a_missing_agent_is_named_as_missing(tmp_path):
    ending = await prompt(tmp_path, ["no-such-agent"])
    assert ending.error.exit_code == 127
    assert "not found" in ending.notice


@pytest.mark.parametrize(
    ("method", "code"), [("fs/read_text_file", -32601), ("session/request_permission", -32602)]
)
async def test_a_request_that_cannot_be_served_gets_an_error(tmp_path, method, code):
    ending = await prompt(tmp_path, scripted(f"say(str(ask({method!r})['error']['code'])); end()"))
    assert ending.value == str(code)


# Decisions and arguments


@pytest.mark.parametrize(
    ("decision", "offered", "chosen"),
    [
        (False, ("reject_always", "reject_once"), "reject_once"),
        (False, ("allow_once", "reject_always"), "reject_always"),
        (False, ("allow_once",), "cancelled"),
        (creche.PermissionOption(*["allow_always"] * 3), ("allow_always",), "allow_always"),
    ],
)
async def test_a_decision_picks_the_narrowest_option(tmp_path, decision, offered, chosen):
    command = scripted(f"say(ask_permission{offered}); end()")
    ending = await prompt(tmp_path, command, on_permission=deciding(decision))
    assert ending.value == chosen


@pytest.mark.parametrize(("decision", "cause"), [(True, "just once"), ("no", "True, False")])
async def test_an_unclear_decision_allows_nothing(tmp_path, decision, cause):
    command = scripted("write('log', ask_permission('allow_always')); end()")
    ending = await prompt(
        tmp_path, command, on_permission=deciding(decision), task={"kill_grace": 0.2}
    )
    assert isinstance(ending.error, creche.InvalidInput)
    assert cause in str(ending.error)
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (" ", {}, "blank"),
        (None, {}, "must be a str"),
        ("Hi", {"startup_timeout": -1}, "seconds"),
        ("Hi", {"model": "big"}, "no option 'model'"),
        ("Hi", {"mode": 1}, "mode must be a str"),
        ("Hi", {"on_permission": True}, "async function"),
        ("Hi", {"mcp_servers": [{"command": "x"}]}, "must map names"),
        ("Hi", {"mcp_servers": {"mcpServers": {"a": {}}}}, "a 'command' or a 'url'"),
        ("Hi", {"mcp_servers": {"a": {"command": "x", "args": "-v"}}}, "list of words"),
        ("Hi", {"mcp_servers": {"a": {"command": "x", "env": {"N": 1}}}}, "each a str"),
        ("Hi", {"mcp_servers": {"a": {"command": "x", "cwd": "."}}}, "has no 'cwd'"),
        ("Hi", {"mcp_servers": {"a": {"url": "example.com"}}}, "a whole one"),
        ("Hi", {"mcp_servers": {"a": {"url": "ws://a", "type": "ws"}}}, "its type must be"),
    ],
)
async def test_bad_arguments_start_no_agent(tmp_path, text, options, cause):
    ending = await prompt(tmp_path, scripted(), text, **options)
    assert cause in str(ending.error)
    assert not (tmp_path / "pids").exists()


# What an agent says beside its answer


def failure(severity):
    said = {"category": "service", "severity": severity, "title": "Overloaded, canary."}
    return {"jetbrains": {"air": {"version": 1, "sessionFailure": said}}}


async def test_a_turn_that_ends_with_a_failure_attached_fails(tmp_path):
    command = scripted(f"reply(stopReason='end_turn', _meta={failure('error')})")
    ending = await prompt(tmp_path, command)
    assert ending.record.status == "failed"
    assert "its service failed" in ending.notice
    assert "canary" not in ending.notice
    assert "Overloaded, canary." in ending.record.error


@pytest.mark.parametrize(
    "warn",
    [
        "update('notice', severity='warning', title='Overloaded, canary.')",
        f"update('session_info_update', _meta={failure('warning')})",
    ],
)
async def test_a_warning_goes_to_the_history_and_not_the_result(tmp_path, warn):
    ending = await prompt(tmp_path, scripted(f"say('Do'); {warn}; say('ne.'); end()"))
    assert ending.value == "Done."
    assert "warning: Overloaded, canary." in ending.history


@pytest.mark.parametrize(
    ("printing", "noted"),
    [
        ("print('Signed in.')", "Signed in."),
        ("print('Signed in.', end='')", "Signed in."),
        ("""print('{"level": 30}')""", '{"level": 30}'),
        (r"os.write(1, b'\xff!\n')", "\ufffd!"),
        ("print('See https://example.com/login?code=secret')", "/login?code=***"),
    ],
)
async def test_a_plain_line_on_stdout_is_noted_and_skipped(tmp_path, printing, noted):
    command = scripted("say('Done.'); end()", initialize=f"{printing}; reply(protocolVersion=1)")
    ending = await prompt(tmp_path, command)
    assert ending.value == "Done."
    assert noted in ending.history
    assert "secret" not in ending.history


async def test_plain_lines_between_messages_fill_only_a_little_of_the_history(tmp_path):
    ending = await prompt(
        tmp_path, scripted("[(print('log'), say('x')) for _ in range(500)]; end()")
    )
    assert ending.value == "x" * 500
    assert ending.history.count("agent_output") == 20


# Opening a session


async def test_the_agent_is_told_who_its_client_is_and_what_it_understands(tmp_path):
    await prompt(tmp_path, scripted())
    [hello] = received(tmp_path, "initialize")
    assert hello["clientInfo"] == {"name": "creche", "version": creche.__version__}
    can = hello["clientCapabilities"]
    assert can["session"] == {"notices": {}}
    assert can["_meta"]["jetbrains"]["air"] == {"version": 1, "capabilities": ["sessionFailure"]}


async def test_no_model_is_paid_to_suggest_a_next_prompt(tmp_path):
    names = ["CODEX_ACP_PROMPT_SUGGESTIONS", "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION"]
    command = scripted(f"say(' '.join(os.environ[name] for name in {names})); end()")
    assert (await prompt(tmp_path, command, env={"PATH": os.defpath})).value == "false false"


async def test_mcp_servers_are_passed_in_the_protocols_form(tmp_path):
    servers = {
        "files": {"command": "sh", "args": ["-c", tmp_path], "env": {"A": "1"}},
        "local": {"command": "bin/serve"},
        "docs": {"url": "https://example.com/mcp", "headers": {"B": "2"}},
    }
    takes_http = "reply(protocolVersion=1, agentCapabilities={'mcpCapabilities': {'http': True}})"
    await prompt(tmp_path, scripted(initialize=takes_http), mcp_servers=servers)
    files, local, docs = received(tmp_path, "session/new")[0]["mcpServers"]
    assert files == {
        "name": "files",
        "command": shutil.which("sh"),
        "args": ["-c", str(tmp_path)],
        "env": [{"name": "A", "value": "1"}],
    }
    assert local == {"name": "local", "command": f"{tmp_path}/bin/serve", "args": [], "env": []}
    assert docs == {
        "type": "http",
        "name": "docs",
        "url": "https://example.com/mcp",
        "headers": [{"name": "B", "value": "2"}],
    }


MODES = "reply(sessionId='s', modes={'availableModes': [{'id': 'ask'}, {'id': 'plan'}]})"
MODE_OPTION = {"id": "m", "category": "mode", "options": [{"options": [{"value": "plan"}]}]}


@pytest.mark.parametrize(
    ("offer", "method", "params"),
    [
        (MODES, "session/set_mode", {"modeId": "plan"}),
        (
            f"reply(sessionId='s', configOptions=[{MODE_OPTION}])",
            "session/set_config_option",
            {"configId": "m", "value": "plan"},
        ),
    ],
)
async def test_the_mode_is_set_before_the_prompt(tmp_path, offer, method, params):
    await prompt(
        tmp_path, scripted(session_new=offer, **{method.replace("/", "_"): "reply()"}), mode="plan"
    )
    assert [m["method"] for m in received(tmp_path)][2:] == [method, "session/prompt"]
    assert received(tmp_path, method) == [{"sessionId": "s", **params}]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mode": "Plan"}, "its modes are 'ask', 'plan'"),
        ({"mcp_servers": {"docs": {"url": "https://example.com"}}}, "no server of type 'http'"),
    ],
)
async def test_what_the_agent_lacks_is_refused_before_any_prompt(tmp_path, options, cause):
    ending = await prompt(tmp_path, scripted(session_new=MODES), **options)
    assert isinstance(ending.error, creche.InvalidInput)
    assert cause in str(ending.error)
    assert received(tmp_path, "session/prompt") == []


def wanting_a_key(provider):
    logins = [{"id": "browser"}, {"id": "key", "_meta": {"api-key": {"provider": provider}}}]
    return scripted(
        initialize=f"known = False; reply(protocolVersion=1, authMethods={logins})",
        authenticate="known = True; reply()",
        session_new="reply(sessionId='s') if known else refuse(-32000, 'Log in')",
    )


async def test_an_agent_that_asks_is_logged_in_by_the_key_in_its_environment(tmp_path):
    env = {"PATH": os.defpath, "OPENAI_API_KEY": "canary"}
    ending = await prompt(tmp_path, wanting_a_key("openai"), env=env)
    assert ending.record.status == "succeeded"
    assert received(tmp_path, "authenticate") == [{"methodId": "key"}]
    assert "canary" not in ending.history


@pytest.mark.parametrize(
    ("provider", "variable"), [("openai", "GEMINI_API_KEY"), ("google", "GEMINI_API_KEY")]
)
async def test_no_login_is_tried_that_lacks_a_key_or_would_delete_another(
    tmp_path, provider, variable
):
    ending = await prompt(
        tmp_path, wanting_a_key(provider), env={"PATH": os.defpath, variable: "k"}
    )
    assert "wants authentication" in ending.notice
    assert received(tmp_path, "authenticate") == []
