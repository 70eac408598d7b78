"""An agent's cost, its stream, its trace, and the pause or budget that holds its next turn."""

import os
import random

import pytest
import trio
from acp_tools import (
    BOTH_LOOPS,
    LOADS,
    RESUMES,
    host_to_kill,
    next_question,
    open_host,
    prompts,
    received,
    scripted,
    start,
    stop_in_mid_turn,
    until,
)

import creche
from creche.model.text import visible
from creche.supervisors.acp.text_stream import STREAM_LIMIT, TextStream

#: Each prompt is the code that the agent runs.
OBEYS = scripted("exec(text); end()")


def each_time(*scripts, **others):
    """Its first process runs the first of these at its prompt, the second the second, and so on."""
    script = f"exec(next(s for n, s in enumerate({scripts}) if first_time(str(n))))"
    return scripted(script, **{"initialize": RESUMES, "session_resume": "reply()", **others})


async def streamed(handle):
    """The text of each step, as a reader puts it together."""
    text = {}
    async for chunk in handle.stream():
        text[chunk.step] = ("" if chunk.restart else text.get(chunk.step, "")) + chunk.value
    return text


async def until_waiting(host, task_id, on):
    async def is_waiting():
        return (await host.get(task_id)).waiting_on == on

    await until(host, task_id, is_waiting)


# Cost


@pytest.mark.parametrize("task", **BOTH_LOOPS)
async def test_each_turn_is_charged_what_it_adds_to_the_sessions_total(tmp_path, task):
    async with open_host(tmp_path) as host:
        turns = "cost(0.1); cost(0.1); cost(0.25)", "cost(0); cost(0.3); cost(7, 'credits')"
        handle = await start(host, tmp_path, OBEYS, *turns, task=task)
        await handle.result()
        assert [step.usage for step in await host.steps(handle.id)] == [
            {},
            {"usd": 0.25},
            {"usd": 0.05, "credits": 7},
        ]


async def test_each_turn_is_charged_its_own_tokens_even_if_it_gives_up(tmp_path):
    command = scripted("reply(stopReason=text, usage={'totalTokens': 1100})")
    async with open_host(tmp_path) as host:
        handle = await start(host, tmp_path, command, "end_turn", "max_tokens")
        await handle.wait()
        assert await host.usage(handle.id) == {"tokens": 2200}


async def test_a_cost_that_is_no_amount_is_ignored(tmp_path):
    async with open_host(tmp_path) as host:
        turn = "[cost(n) for n in (1, -5, 'much', None, float('nan'), 2)]; cost(3, '')"
        handle = await start(host, tmp_path, OBEYS, turn)
        await handle.result()
        assert await host.usage(handle.id) == {"usd": 2}


async def test_a_cost_that_comes_as_the_session_closes_is_charged(tmp_path):
    closes = "reply(protocolVersion=1, agentCapabilities={'sessionCapabilities': {'close': {}}})"
    command = scripted("cost(1); end()", initialize=closes, session_close="cost(3); reply()")
    async with open_host(tmp_path, kill_grace=20) as host:
        handle = await start(host, tmp_path, command)
        await handle.result()
        assert await host.usage(handle.id) == {"usd": 3}


async def test_a_cost_from_before_a_kill_is_charged_once(tmp_path):
    command = each_time("cost(2); hang()", "cost(2); cost(5); end()")
    async with creche.open_client(tmp_path / "state") as client:
        handle = await start(client, tmp_path, command)
        with host_to_kill(tmp_path):
            await until(client, handle.id, lambda: client.usage(handle.id))
        async with open_host(tmp_path):
            await handle.result()
        assert await client.usage(handle.id) == {"usd": 5}


@pytest.mark.parametrize(
    ("totals", "spent"),
    [((4, 6, 7), 7), ((4, 6, 5), 7), ((4, 1, 2), 6)],
    ids=["counts on", "falls to what it had saved", "falls to zero"],
)
async def test_a_resumed_session_is_charged_from_where_its_total_begins(tmp_path, totals, spent):
    command = each_time(*(f"cost({total}); sys.exit(1)" for total in totals))
    async with open_host(tmp_path) as host:
        handle = await start(host, tmp_path, command)
        for _ in totals[1:]:
            handle = await host.retry((await handle.wait()).task_id)
        await handle.wait()
        assert await host.usage(handle.id) == {"usd": spent}


@pytest.mark.parametrize(
    ("agent", "spent"),
    [
        ({"initialize": LOADS, "session_load": "cost(1); cost(2); reply()"}, 3),
        ({"session_resume": "refuse(-32002, 'Gone')"}, 5),
    ],
    ids=["a loaded session's old totals add nothing", "a new session counts from zero"],
)
async def test_a_total_belongs_to_its_session(tmp_path, agent, spent):
    command = each_time("cost(2); say('Working')", "cost(3); end()", **agent)
    task_id = await stop_in_mid_turn(tmp_path, command)
    async with open_host(tmp_path) as host:
        await (await host.handle(task_id)).result()
        assert await host.usage(task_id) == {"usd": spent}


# Holding the next turn


async def test_no_turn_starts_over_budget(tmp_path):
    async with open_host(tmp_path) as host:
        handle = await start(host, tmp_path, OBEYS, "cost(2)", "cost(3)", budget={"usd": 1})
        await until_waiting(host, handle.id, "budget")
        assert prompts(tmp_path) == [("s", "cost(2)")]
        await host.set_budget(handle.id, {"usd": 10})
        await handle.result()
    assert len(prompts(tmp_path)) == 2


async def test_a_pause_lets_the_turn_finish_and_holds_the_next(tmp_path):
    os.mkfifo(tmp_path / "gate")
    async with open_host(tmp_path) as host:
        handle = await start(host, tmp_path, OBEYS, "say('Working'); wait_for('gate')", "pass")
        async with await trio.open_file(tmp_path / "gate", "w"):
            await host.pause(handle.id)
        await until_waiting(host, handle.id, "pause")
        assert [step.value for step in await host.steps(handle.id)][1] == "Working"
        assert len(prompts(tmp_path)) == 1
        await host.unpause(handle.id)
        await handle.result()


# The stream


@pytest.mark.parametrize("task", **BOTH_LOOPS)
async def test_the_text_is_in_the_stream_while_the_turn_goes_on(tmp_path, task):
    turn = (
        "say('Look'); say('ing.'); use_tool('3 hits'); ask_permission('allow_once'); say('Done.')"
    )
    async with open_host(tmp_path) as host:
        handle = await start(host, tmp_path, OBEYS, turn, "say('Again.')", task=task)
        question = await next_question(host)
        assert (await anext(handle.stream())).value.startswith("Look")
        await host.answer(question.id, True)
        assert await streamed(handle) == {"agent#0": "Looking.\n\nDone.", "agent#1": "Again."}


async def test_a_message_that_is_sent_again_replaces_its_first_part_in_the_stream(tmp_path):
    turn = (
        "say('First.'); use_tool(''); say('appr'); wait_for('gate');"
        "say('reject', _meta={'reset': True})"
    )
    os.mkfifo(tmp_path / "gate")
    async with open_host(tmp_path) as host:
        handle = await start(host, tmp_path, OBEYS, turn)
        async for chunk in handle.stream():
            if "appr" in chunk.value:
                break
        await trio.Path(tmp_path / "gate").write_text("")
        assert await streamed(handle) == {"agent#0": "First.\n\nreject"}


async def test_a_turn_that_goes_on_restarts_its_text_without_the_loaded_conversation(tmp_path):
    command = each_time(
        "say('Working')",
        "say('Done.'); end()",
        initialize=LOADS,
        session_load="say('Old'); reply()",
    )
    task_id = await stop_in_mid_turn(tmp_path, command)
    async with open_host(tmp_path) as host:
        assert await streamed(await host.handle(task_id)) == {"agent#0": "Done."}


async def test_a_turns_stream_is_bounded(tmp_path):
    async with open_host(tmp_path) as host:
        turn = "[say('x' * 600_000, messageId=n) for n in 'abc']"
        [text] = (await streamed(await start(host, tmp_path, OBEYS, turn))).values()
    assert text[STREAM_LIMIT:] == "\n[truncated]"


def test_the_stream_hides_what_the_result_does_however_the_text_is_split():
    parts = [
        *("a", " < b", "<p>", "\n", "\ud83c\udf89", "<tool_call id='1'>secret</tool_call>"),
        "<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>secret<<<END_OPENCLAW_INTERNAL_CONTEXT>>>",
    ]
    chance = random.Random(1)
    for _ in range(500):
        left = whole = "A" + "".join(chance.choices(parts, k=8))
        stream, shown = TextStream(), ""
        while left:
            stream.add(left[: (size := chance.randint(1, 9))])
            left, shown = left[size:], shown + stream.take()[0]
        stream.end_message()
        assert shown + stream.take()[0] == visible(whole).replace("\ud83c\udf89", "🎉")


# The trace


async def test_the_trace_context_is_in_the_meta_of_each_request(tmp_path):
    context = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "vendor=7"}

    class Tracer(creche.Tracer):
        def headers(self):
            return context | {"x-other": "1"}

    @creche.task
    async def review(ctx) -> str:
        return await creche.prompt_agent(ctx, scripted(), "Go", cwd=tmp_path)

    async with creche.open_host(tmp_path / "state", tasks=[review], tracer=Tracer()) as host:
        await (await host.session("me").spawn(review())).result()
    assert [message["params"]["_meta"] for message in received(tmp_path)] == [context] * 3
