"""Asking a person about an agent's tool calls."""

import functools
import os

import pytest
import trio
from acp_tools import (
    BOTH_LOOPS,
    RESUMES,
    host_to_kill,
    next_question,
    open_host,
    prompt,
    received,
    scripted,
    start,
)

import creche

ASK = "ask_permission('allow_once', 'reject_once', title='Edit files')"
#: It asks twice, in the very same words, and says what it was told.
ASKS_TWICE = scripted(
    f"say({ASK} + ' ' + {ASK}); end()", initialize=RESUMES, session_resume="reply()"
)


def describe(**call):
    return creche.PermissionRequest("", "", (), call).describe().split("\n")


async def test_the_question_shows_what_only_an_earlier_update_said_of_the_call(tmp_path):
    diff = {"type": "diff", "path": "/w/deploy.sh", "oldText": "a\nb\n", "newText": "a\nrm x\n"}
    announce = f"update('tool_call', toolCallId='t', kind='edit', content=[{diff}])"
    async with open_host(tmp_path) as host:
        handle = await start(host, tmp_path, scripted(f"{announce}; say({ASK}); end()"))
        notice = await anext(host.inbox())
        await host.answer(notice.question_id, True)
        assert await handle.result() == ["allow_once"]
    assert notice.text.endswith(
        "Allow this once?\nedit: Edit files\npath: /w/deploy.sh\n"
        "--- /w/deploy.sh\n+++ /w/deploy.sh\n@@ -1,2 +1,2 @@\n a\n-b\n+rm x"
    )


def test_a_description_has_the_command_and_all_other_input():
    given = {"command": "make deploy", "env": {"ÉTAPE": 2}}
    content = [{"type": "content", "content": {"type": "text", "text": "in /w\nas root"}}, 7]
    assert describe(kind="execute", title="Tidy", rawInput=given, content=content) == [
        "execute: Tidy",
        "command: make deploy",
        'env: {"ÉTAPE": 2}',
        "> in /w",
        "> as root",
        "content: 7",
    ]


def test_a_description_cuts_nothing_short():
    command = "true; " * 100_000 + "<tool_call> rm x"
    assert describe(rawInput={"command": command})[1] == f"command: {command}"


def test_a_description_spells_out_characters_that_could_hide_a_part_of_it():
    diff = {"type": "diff", "path": "a", "newText": "rm x\rls\n"}
    lines = describe(title="ls\npath: b\x1b[2K\u202e", content=[diff])
    assert lines[0] == r"other: ls\npath: b\x1b[2K\u202e"
    assert lines[-1] == r"+rm x\rls"


@pytest.mark.parametrize("task", **BOTH_LOOPS)
async def test_a_yes_from_before_a_kill_answers_no_request_after_it(tmp_path, task):
    async with creche.open_client(tmp_path / "state") as client:
        handle = await start(client, tmp_path, ASKS_TWICE, task=task)
        with host_to_kill(tmp_path):
            await client.answer((await next_question(client)).id, True)
            left_open = await next_question(client)
        async with open_host(tmp_path):
            asked_again = await next_question(client, after=left_open)
            with pytest.raises(creche.Conflict):
                await client.answer(left_open.id, True)
            await client.answer(asked_again.id, False)
            await client.answer((await next_question(client)).id, False)
            assert await handle.result() == ["reject_once reject_once"]


async def test_a_handler_of_ones_own_gets_no_answer_from_before_a_stop(tmp_path):
    @creche.task(resume=True)
    async def fix(ctx) -> str:
        async def ask(request):
            return await ctx.wait_signal("approval", bool, prompt=request.title)

        return await creche.prompt_agent(ctx, ASKS_TWICE, "Go", cwd=tmp_path, on_permission=ask)

    async with open_host(tmp_path, fix) as host:
        task_id = (await host.session("me").spawn(fix())).id
        await host.answer((await next_question(host)).id, True)
        left_open = await next_question(host)
    async with open_host(tmp_path, fix) as host:
        for _ in range(2):
            await host.answer((await next_question(host, after=left_open)).id, False)
        assert await (await host.handle(task_id)).result() == "reject_once reject_once"


async def test_a_question_of_an_earlier_run_closes_though_the_agent_asks_no_more(tmp_path):
    os.mkfifo(tmp_path / "gate")
    script = f"{ASK} if first_time('asked') else (wait_for('gate'), end())"
    async with open_host(tmp_path) as host:
        task_id = (await start(host, tmp_path, scripted(script))).id
        await next_question(host)
    async with open_host(tmp_path) as host:
        async with await trio.open_file(tmp_path / "gate", "w"):
            assert await host.questions() == []
        await (await host.handle(task_id)).result()


@pytest.mark.parametrize("task", **BOTH_LOOPS)
async def test_a_withdrawn_request_closes_its_question_and_makes_way_for_the_next(tmp_path, task):
    os.mkfifo(tmp_path / "gate")
    script = (
        "request_permission('old', 'allow_once', title='Old'); wait_for('gate');"
        "send(method='$/cancel_request', params={'requestId': 'old'});"
        "request_permission('new', 'allow_once', title='New'); receive(); say(decision()); end()"
    )
    async with open_host(tmp_path) as host:
        handle = await start(host, tmp_path, scripted(script), task=task)
        await next_question(host)
        await trio.Path(tmp_path / "gate").write_text("")
        live = await next_question(host)
        assert live.prompt.endswith("New")
        assert await host.questions() == [live]
        await host.answer(live.id, True)
        assert await handle.result() == ["allow_once"]
    assert [m["error"]["code"] for m in received(tmp_path) if m["id"] == "old"] == [-32800]


async def test_a_question_says_so_if_a_yes_would_stand_for_good(tmp_path):
    async with open_host(tmp_path) as host:
        handle = await start(host, tmp_path, scripted("say(ask_permission('allow_always')); end()"))
        question = await next_question(host)
        assert question.prompt.startswith("Allow this, and always?")
        await host.answer(question.id, True)
        assert await handle.result() == ["allow_always"]


async def test_no_answer_in_time_is_a_no(tmp_path):
    ask = functools.partial(creche.ask_permission, timeout=0.01)
    ending = await prompt(tmp_path, scripted(f"say({ASK}); end()"), on_permission=ask)
    assert ending.value == "reject_once"


async def test_a_turn_that_a_denial_interrupts_is_blocked_and_says_what_was_denied(tmp_path):
    ask = "ask_permission('reject_once', title='Edit files', locations=[{'path': '/w/deploy.sh'}])"
    ending = await prompt(tmp_path, scripted(f"{ask}; end('cancelled')"))
    assert ending.record.terminal_outcome == "blocked"
    assert "denied: Edit files (/w/deploy.sh)" in ending.notice
