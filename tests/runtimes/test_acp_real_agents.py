"""Codex, Claude and Gemini themselves, each with a mock of its model on loopback."""

import os
import re

import pytest
from acp_tools import converse, host_to_kill, next_question, open_host, until_history
from mock_models import INPUT_TOKENS, OUTPUT_TOKENS, Tool, Unfinished, configure, open_mock_model
from process_tools import AGENTS

import creche

PROGRAMS = AGENTS / "real/node_modules/.bin"
PATCH = "*** Begin Patch\n*** Add File: deploy.sh\n+rm x\n*** End Patch"
ASKING_MODES = {"codex": "read-only", "claude": "default", "gemini": "default"}

pytestmark = [
    pytest.mark.skipif(not PROGRAMS.exists(), reason="`make real-agents` installs the agents"),
    pytest.mark.parametrize("agent", ASKING_MODES),
]


@pytest.fixture
def model():
    with open_mock_model() as model:
        yield model


@pytest.fixture
def start(agent, model, tmp_path):
    command, env = configure(agent, PROGRAMS, tmp_path / "home", model.url)
    os.mkdir(tmp_path / "work")
    options = {"cwd": str(tmp_path / "work"), "env": env, "mode": ASKING_MODES[agent]}

    def start(host, *texts, **more):
        return host.session("me").spawn(converse(command, list(texts), options | more))

    return start


@pytest.fixture
def edit(agent, tmp_path):
    if agent == "codex":
        return Tool("apply_patch", PATCH)
    given = {"file_path": str(tmp_path / "work/deploy.sh"), "content": "rm x\n"}
    return Tool("Write" if agent == "claude" else "write_file", given)


async def test_it_goes_on_in_its_session_after_its_host_is_killed(tmp_path, agent, model, start):
    model.replies = ["Noted.", Unfinished("Working", hangs=True), "Finished."]
    async with creche.open_client(tmp_path / "state") as client:
        handle = await start(client, "Remember the heron.", "Now write it up.")
        with host_to_kill(tmp_path):
            await until_history(client, handle.id, "Working")
            session = (await client.get(handle.id)).child_session_key
        async with open_host(tmp_path, kill_grace=10):
            assert await handle.result() == ["Noted.", "Finished."]
        assert (await handle.wait()).child_session_key == session
        usage = await client.usage(handle.id)
    assert usage["tokens"] == 2 * (INPUT_TOKENS + OUTPUT_TOKENS)
    if agent == "claude":  # its own last total, but for a title that it may ask for after a turn
        [saved] = (tmp_path / "home/.claude/projects").glob("*/*.jsonl")
        total = float(re.findall(r'"totalCostUSD":([\d.]+)', saved.read_text())[-1])
        assert total - usage["usd"] in (pytest.approx(0), pytest.approx(0.006))
    assert len(model.requests) == 3
    assert all(words in model.requests[2] for words in ("heron", "Noted.", "carry on from there"))


async def test_its_edit_is_shown_whole_and_made_after_a_yes(tmp_path, model, start, edit):
    model.replies = [edit, "Written."]
    async with open_host(tmp_path, kill_grace=10) as host:
        handle = await start(host, "Write it.")
        question = await next_question(host)
        assert f"+++ {tmp_path}/work/deploy.sh\n@@ -0,0 +1 @@\n+rm x" in question.prompt
        await host.answer(question.id, True)
        assert await handle.result() == ["Written."]
    assert (tmp_path / "work/deploy.sh").read_text() == "rm x\n"


async def test_a_denied_edit_is_not_made_and_is_no_failure(tmp_path, agent, model, start, edit):
    model.replies = [edit, "I left it."]
    async with open_host(tmp_path, kill_grace=10) as host:
        handle = await start(host, "Write it.")
        await host.answer((await next_question(host)).id, False)
        record = await handle.wait()
    assert record.status == "succeeded"
    assert not (tmp_path / "work/deploy.sh").exists()
    if agent == "codex":
        assert record.terminal_outcome == "blocked"
        assert "deploy.sh" in record.terminal_summary


async def test_an_error_of_its_model_fails_the_task(tmp_path, model, start):
    model.replies = [400]
    async with open_host(tmp_path, kill_grace=10) as host:
        record = await (await start(host, "Review.")).wait()
    assert record.status == "failed"
    assert "The model is out of order." in record.error


async def test_a_stream_that_breaks_leaves_nothing_in_the_result(tmp_path, model, start):
    model.replies = [Unfinished('{"verdict": "appr'), '{"verdict": "reject"}']
    async with open_host(tmp_path, kill_grace=10) as host:
        assert await (await start(host, "Review.")).result() == ['{"verdict": "reject"}']


async def test_it_starts_the_mcp_server_that_it_is_given(tmp_path, model, start):
    model.replies = ["Done."]
    args = ["-c", 'echo "$WORD" > "$0"', str(tmp_path / "started")]
    servers = {"probe": {"command": "sh", "args": args, "env": {"WORD": "heron"}}}
    async with open_host(tmp_path, kill_grace=10) as host:
        await (await start(host, "Look.", mcp_servers=servers)).result()
    assert (tmp_path / "started").read_text() == "heron\n"
