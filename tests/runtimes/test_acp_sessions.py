"""Several turns in one session, and going on in it after a kill, a stop or a failure."""

import asyncio
import json
import os

import pytest
import trio
from acp_tools import (
    BOTH_LOOPS,
    LOADS,
    RESUMES,
    converse,
    converse_on_asyncio,
    details,
    host_to_kill,
    open_host,
    prompts,
    received,
    scripted,
    start,
    stop_in_mid_turn,
    until_history,
)
from process_tools import finish, survivors

import creche
from creche.supervisors.acp.turn import GO_ON

ECHO = "say(f'Did {text[:3]}.'); end()"
NEW_EACH_TIME = "reply(sessionId='first' if first_time('session') else 'second')"


def stumbling(on, by, **others):
    """An agent that does ``by`` the first time that it is given the prompt ``on``."""
    script = f"if text == {on!r} and first_time('fall'): {by}\nelse: {ECHO}"
    return scripted(script, **{"session_new": NEW_EACH_TIME, **others})


def resuming(on, by):
    return stumbling(on, by, initialize=RESUMES, session_resume="reply()")


@pytest.mark.parametrize("task", **BOTH_LOOPS)
async def test_further_prompts_go_to_the_same_process_and_session(tmp_path, task):
    async with open_host(tmp_path) as host:
        handle = await start(host, tmp_path, scripted(ECHO), "one", "two", "two", task=task)
        assert await handle.result() == ["Did one.", "Did two.", "Did two."]
        assert [s.name for s in await host.steps(handle.id)] == ["agent session", *["agent"] * 3]
    assert prompts(tmp_path) == [("s", "one"), ("s", "two"), ("s", "two")]
    assert len(received(tmp_path, "initialize")) == 1
    assert survivors(tmp_path) == []


@pytest.mark.parametrize(
    ("task", "method", "agent"),
    [
        (converse, "session/resume", {"initialize": RESUMES, "session_resume": "reply()"}),
        (
            converse_on_asyncio,
            "session/load",
            {"initialize": LOADS, "session_load": "say('Old. '); reply()"},
        ),
    ],
    ids=["resume", "load"],
)
async def test_a_task_whose_host_is_killed_in_mid_turn_goes_on_in_the_same_session(
    tmp_path, task, method, agent
):
    command = stumbling("two", "say('Working'); time.sleep(60)", **agent)
    async with creche.open_client(tmp_path / "state") as client:
        handle = await start(client, tmp_path, command, "one", "two", "end", task=task)
        with host_to_kill(tmp_path):
            await until_history(client, handle.id, "Working")
            orphans = survivors(tmp_path)
        async with open_host(tmp_path):
            assert await handle.result() == ["Did one.", "Did two.", "Did end."]
        assert (await handle.wait()).child_session_key == "acp:first"
        assert await details(client, handle.id, "agent_resumed") == ["first"]
    assert prompts(tmp_path) == [("first", text) for text in ("one", "two", "two" + GO_ON, "end")]
    assert received(tmp_path, method) == [
        {"sessionId": "first", "cwd": str(tmp_path), "mcpServers": []}
    ]
    (tmp_path / "pids").write_text(" ".join(map(str, orphans)))
    assert survivors(tmp_path) == []


@pytest.mark.parametrize("reason", ["end_turn", "refusal"])
async def test_a_replay_of_a_turn_that_had_ended_starts_no_agent(tmp_path, reason):
    command = scripted(f"say('Did one.'); end({reason!r})")

    @creche.task(resume=True)
    async def review(ctx) -> str:
        try:
            said = await creche.prompt_agent(ctx, command, "one", cwd=tmp_path)
        except creche.Blocked as blocked:
            said = blocked.summary
        await ctx.wait_signal("go", prompt="Go on?")
        return said

    async with open_host(tmp_path, review) as host:
        handle = await host.session("me").spawn(review())
        notice = await anext(host.inbox())
    async with open_host(tmp_path, review) as host:
        await host.answer(notice.question_id, None)
        assert (await (await host.handle(handle.id)).result()).endswith("Did one.")
    assert len(received(tmp_path, "initialize")) == 1


async def test_a_restart_between_turns_resumes_the_session_for_the_next(tmp_path):
    @creche.task(resume=True)
    async def chat(ctx) -> str:
        async with creche.open_agent(ctx, resuming("", "pass"), cwd=tmp_path) as agent:
            await agent.prompt("one")
            return await agent.prompt(await ctx.wait_signal("next", str, prompt="And now?"))

    async with open_host(tmp_path, chat) as host:
        handle = await host.session("me").spawn(chat())
        notice = await anext(host.inbox())
    assert survivors(tmp_path) == []
    async with open_host(tmp_path, chat) as host:
        await host.answer(notice.question_id, "two")
        assert await (await host.handle(handle.id)).result() == "Did two."
    assert prompts(tmp_path) == [("first", "one"), ("first", "two")]


@pytest.mark.parametrize(
    "agent",
    [{}, {"initialize": RESUMES, "session_resume": "refuse(-32002, 'Gone')"}],
    ids=["cannot resume", "has lost it"],
)
async def test_a_first_turn_begins_again_if_its_session_cannot_be_resumed(tmp_path, agent):
    task_id = await stop_in_mid_turn(tmp_path, stumbling("one", "say('Working')", **agent), "one")
    async with open_host(tmp_path) as host:
        assert await (await host.handle(task_id)).result() == ["Did one."]
        assert len(await details(host, task_id, "agent_restarted")) == 1
    assert prompts(tmp_path) == [("first", "one"), ("second", "one")]


async def test_a_later_turn_is_never_sent_to_a_session_that_lacks_the_earlier_ones(tmp_path):
    task_id = await stop_in_mid_turn(tmp_path, stumbling("two", "say('Working')"), "one", "two")
    async with open_host(tmp_path) as host:
        record = await (await host.handle(task_id)).wait()
        assert "cannot go on in the session" in record.error
        assert "from_step='agent session'" in record.error
        assert len(prompts(tmp_path)) == 2
        again = await host.retry(task_id, from_step="agent session")
        assert await again.result() == ["Did one.", "Did two."]
    assert prompts(tmp_path)[2:] == [("second", "one"), ("second", "two")]


async def test_gemini_is_logged_in_to_load_a_session_once_it_has_taken_the_key(tmp_path):
    logins = [{"id": "key", "_meta": {"api-key": {"provider": "google"}}}]
    command = stumbling(
        "one",
        "say('Working')",
        initialize=f"known = False; {LOADS[:-1]}, authMethods={logins})",
        authenticate="known = True; reply()",
        session_load="reply() if known else refuse(-32000, 'Log in')",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMINI_API_KEY", "key")
        task_id = await stop_in_mid_turn(tmp_path, command, "one")
        async with open_host(tmp_path) as host:
            await (await host.handle(task_id)).result()
    assert prompts(tmp_path) == [("first", "one"), ("first", "one" + GO_ON)]


@pytest.mark.parametrize("by", ["sys.exit(1)", "refuse(500, 'Down')", "end('max_tokens')"])
async def test_a_retry_goes_on_with_the_turn_that_did_not_finish(tmp_path, by):
    async with open_host(tmp_path) as host:
        handle = await start(host, tmp_path, resuming("two", by), "one", "two")
        await handle.wait()
        assert await (await host.retry(handle.id)).result() == ["Did one.", "Did two."]
    assert prompts(tmp_path) == [("first", text) for text in ("one", "two", "two" + GO_ON)]


async def test_a_retry_from_a_turn_sends_it_anew_in_the_same_session(tmp_path):
    async with open_host(tmp_path) as host:
        handle = await start(host, tmp_path, resuming("two", "sys.exit(1)"), "one", "two")
        await handle.wait()
        await (await host.retry(handle.id, from_step=2)).result()
    assert prompts(tmp_path) == [("first", text) for text in ("one", "two", "two")]


async def test_a_step_that_is_tried_again_goes_on_in_its_agents_session(tmp_path):
    async def body(ctx):
        def delegate():
            return creche.prompt_agent(ctx, resuming("one", "sys.exit(1)"), "one", cwd=tmp_path)

        return await ctx.step("delegate", delegate, retry=creche.Retry(2, backoff=0))

    assert (await finish(tmp_path, body)).value == "Did one."
    assert prompts(tmp_path) == [("first", "one"), ("first", "one" + GO_ON)]


async def test_a_turn_that_the_body_cuts_off_is_cancelled_and_the_session_goes_on(tmp_path):
    command = stumbling(
        "one",
        "turn = request; request_permission(9)",
        initialize=RESUMES,
        session_resume="reply()",
        session_cancel="send(id=turn['id'], result={'stopReason': 'cancelled'})",
    )

    async def body(ctx):
        async def give_up(request):
            scope.cancel()
            await trio.sleep_forever()

        async with creche.open_agent(ctx, command, cwd=tmp_path, on_permission=give_up) as agent:
            with trio.CancelScope() as scope:
                await agent.prompt("one")
            return await agent.prompt("two")

    assert (await finish(tmp_path, body, kill_grace=20)).value == "Did two."
    assert received(tmp_path, "session/cancel") == [{"sessionId": "first"}]
    assert prompts(tmp_path) == [("first", "one"), ("first", "two")]


async def test_an_asyncio_timeout_cuts_off_a_turn_as_it_would_any_call(tmp_path):
    async def body(ctx):
        async def give_up(request):
            limit.reschedule(0)
            await asyncio.Event().wait()

        command = resuming("one", "request_permission(9)")
        async with creche.open_agent(ctx, command, cwd=tmp_path, on_permission=give_up) as agent:
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(None) as limit:
                    await agent.prompt("one")
            return await agent.prompt("two")

    assert (await finish(tmp_path, body, loop="asyncio")).value == "Did two."


async def test_an_agent_that_dies_between_turns_is_resumed(tmp_path):
    async def body(ctx):
        async with creche.open_agent(ctx, resuming("", "pass"), cwd=tmp_path) as agent:
            await agent.prompt("one")
            os.kill(pid := survivors(tmp_path)[0], 9)
            while pid in survivors(tmp_path):
                await trio.lowlevel.checkpoint()
            return await agent.prompt("two")

    assert (await finish(tmp_path, body)).value == "Did two."
    assert prompts(tmp_path) == [("first", "one"), ("first", "two")]


async def test_concurrent_agents_each_go_on_in_their_own_session(tmp_path):
    command = scripted(
        "say(f'Working {text}') if first_time(text[:3]) else end()",
        initialize=RESUMES,
        session_new="reply(sessionId=str(os.getpid()))",
        session_resume="reply()",
    )

    @creche.task(resume=True)
    async def both(ctx) -> None:
        async def delegate(text):
            await creche.prompt_agent(ctx, command, text, cwd=tmp_path)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(delegate, "one")
            nursery.start_soon(delegate, "two")

    async with open_host(tmp_path, both) as host:
        handle = await host.session("me").spawn(both())
        await until_history(host, handle.id, "Working one")
        await until_history(host, handle.id, "Working two")
        host.stop()
    async with open_host(tmp_path, both) as host:
        await (await host.handle(handle.id)).result()
    before, after = prompts(tmp_path)[:2], prompts(tmp_path)[2:]
    assert sorted(after) == sorted((session, text + GO_ON) for session, text in before)


async def test_an_agent_takes_one_turn_at_a_time(tmp_path):
    async def body(ctx):
        async def interrupt(request):
            await agent.prompt("two")

        command = scripted("ask_permission()")
        async with creche.open_agent(ctx, command, cwd=tmp_path, on_permission=interrupt) as agent:
            await agent.prompt("one")

    ending = await finish(tmp_path, body)
    assert isinstance(ending.error, creche.Conflict)
    assert prompts(tmp_path) == [("s", "one")]


async def test_an_agent_takes_no_prompt_after_its_block(tmp_path):
    async def body(ctx):
        async with creche.open_agent(ctx, scripted(), cwd=tmp_path) as agent:
            pass
        await agent.prompt("one")

    assert "inside the block" in str((await finish(tmp_path, body)).error)
    assert not (tmp_path / "pids").exists()


async def test_a_prompt_in_the_cleanup_of_a_cancelled_block_is_refused(tmp_path):
    async def body(ctx):
        with trio.CancelScope() as scope:
            async with creche.open_agent(ctx, scripted(), cwd=tmp_path) as agent:
                scope.cancel()
                with ctx.settling():
                    await agent.prompt("one")

    assert "open it inside ctx.settling()" in str((await finish(tmp_path, body)).error)


async def test_a_remote_worker_goes_on_in_the_session_from_what_its_link_recorded(tmp_path):
    class Link:
        def __init__(self):
            self.steps = {}

        async def record(self, key, value):
            self.steps[key] = value

        def progress(self, text):
            if text == "Working":
                runner.stop()

        async def wait_cancelled(self):
            await trio.sleep_forever()

    command = resuming("two", "cost(1); say('Working')")
    given = {"command": command, "texts": ["one", "two"], "options": {"cwd": str(tmp_path)}}
    link, settings = Link(), creche.Settings(kill_grace=0.1)
    for _ in range(2):
        attempt = creche.Attempt(
            task_id="T", definition="converse", arguments=json.dumps(given), steps=dict(link.steps)
        )
        async with creche.open_runner(
            tmp_path / "w", tasks=[converse], settings=settings
        ) as runner:
            with trio.CancelScope(shield=True):
                end = await runner.run(attempt, link)
    assert json.loads(end.outcome.result) == ["Did one.", "Did two."]
    assert prompts(tmp_path) == [("first", text) for text in ("one", "two", "two" + GO_ON)]
