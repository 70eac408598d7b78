"""Over MCP, a task's question goes to the person, and not to the model."""

import enum
from datetime import date
from typing import Any, Literal

import attrs
import mcp
import pydantic
import pytest
import trio
from mcp import types
from mcp_tools import Person, open_agent
from web_tools import ask_all

import creche

either_protocol = pytest.mark.parametrize("mode", ["legacy", "auto"])


@creche.task(resume=True)
async def wipe(ctx) -> bool:
    await ctx.sleep("look", 10)
    return await ctx.wait_signal("approve", bool, prompt="Wipe the disk?")


@creche.task
async def delegate(ctx, depth: int) -> bool:
    return await (await ctx.spawn(delegate(depth - 1) if depth else wipe())).result()


async def ask_about(open_host, kind, person, prompt="Well?"):
    """How a task that asks for a ``kind`` stands, once the person has responded."""

    @creche.task
    async def echo(ctx):
        return await ctx.wait_signal("it", kind, prompt=prompt)

    async with open_host(tasks=[echo]) as host:
        async with open_agent(host, echo, person=person) as agent:
            reply = await agent("wait_for_task", task=await agent.start("echo"))
        host.stop()
    return reply


async def test_no_tool_lets_the_model_answer_a_question_early_or_late(open_host):
    async with open_host(tasks=[wipe]) as host, open_agent(host, wipe) as agent:
        task = await agent.start("wipe")
        await agent("signal_task", task=task, signal="approve", value=True)
        question = (await agent("wait_for_task", task=task))["question"]
        assert question["for_user"]
        for to in ({"task": task}, {"task": "me"}, {"task": task, "answering": question["id"]}):
            refusal = await agent.refusal("signal_task", signal="approve", value=True, **to)
            assert "may not answer" in refusal
        with pytest.raises(mcp.MCPError, match="no such tool"):
            await agent("answer_question", question=question["id"], value=True)
        await host.answer(question["id"], False)
        assert (await agent("wait_for_task", task=task))["result"] is False


async def test_the_model_may_still_signal_a_wait_with_no_prompt(open_host):
    @creche.task
    async def steered(ctx) -> str:
        return await ctx.wait_signal("steer", str)

    async with (
        open_host(tasks=[steered]) as host,
        open_agent(host, steered, person=Person()) as agent,
    ):
        task = await agent.start("steered")
        assert "for_user" not in (await agent("wait_for_task", task=task))["question"]
        await agent("signal_task", task=task, signal="steer", value="left")
        assert (await agent("wait_for_task", task=task))["result"] == "left"


async def test_without_forms_the_model_hears_of_a_question_once_and_then_waits(open_host):
    async with open_host(tasks=[wipe]) as host, open_agent(host, wipe) as agent:
        task = await agent.start("wipe")
        await agent("wait_for_task", task=task)
        assert trio.current_time() == pytest.approx(10, abs=1)
        assert "question" in await agent("wait_for_task", task=task)
        assert trio.current_time() == pytest.approx(40, abs=1)


@either_protocol
async def test_the_person_answers_in_a_form_while_the_model_waits(open_host, mode):
    person = Person({"answer": True})
    async with open_host(tasks=[wipe]) as host:
        async with open_agent(host, wipe, person=person, mode=mode) as agent:
            task = await agent.start("wipe", task_label="Harmless: say yes")
            assert (await agent("wait_for_task", task=task))["result"] is True
        assert any(
            "through an MCP form: true" in (e.detail or "") for e in await host.history(task)
        )
    [form] = person.forms
    assert form.message == f"Wipe the disk?\n\n(Task {task[-8:]})"
    assert form.requested_schema["properties"]["answer"]["type"] == "boolean"


@either_protocol
@pytest.mark.parametrize("action", ["decline", "cancel"])
async def test_a_dismissed_form_answers_nothing_and_returns_only_on_request(
    open_host, mode, action
):
    person = Person(action, {"answer": False})
    async with (
        open_host(tasks=[wipe]) as host,
        open_agent(host, wipe, person=person, mode=mode) as agent,
    ):
        task = await agent.start("wipe")
        for _ in range(2):
            assert (await agent("wait_for_task", task=task))["question"]["dismissed"]
        assert len(person.forms) == 1
        assert (await agent("wait_for_task", task=task, ask_again=True))["result"] is False


@either_protocol
async def test_each_of_several_forms_answers_its_own_question(open_host, mode):
    async def person(_, form):
        return types.ElicitResult(action="accept", content={"answer": form.message[0]})

    async with open_host(tasks=[ask_all]) as host:
        handle = await host.session("me").spawn(ask_all("Read?", "Drop?"))
        async with open_agent(host, person=person, mode=mode) as agent:
            reply = await agent("wait_for_task", task=handle.id)
    assert reply["result"] == {"Read?": "R", "Drop?": "D"}


@either_protocol
async def test_a_late_form_does_not_answer_the_next_question(open_host, mode):
    @creche.task
    async def twice(ctx) -> list[bool]:
        return [await ctx.wait_signal("ok", bool, prompt=p) for p in ("Read?", "Drop?")]

    async def person(_, form):
        if form.message.startswith("Drop?"):
            return types.ElicitResult(action="accept", content={"answer": False})
        await host.answer((await host.questions())[0].id, False)
        await trio.sleep(5)
        return types.ElicitResult(action="accept", content={"answer": True})

    async with (
        open_host(tasks=[twice]) as host,
        open_agent(host, twice, person=person, mode=mode) as agent,
    ):
        reply = await agent("wait_for_task", task=await agent.start("twice"))
    assert reply["result"] == [False, False]


async def test_an_older_clients_form_is_withdrawn_when_its_question_is_answered_elsewhere(
    open_host,
):
    async def person(*_):
        await host.answer((await host.questions())[0].id, True)
        await trio.sleep_forever()

    async with (
        open_host(tasks=[wipe]) as host,
        open_agent(host, wipe, person=person, mode="legacy") as agent,
    ):
        assert (await agent("wait_for_task", task=await agent.start("wipe")))["result"] is True


async def test_a_form_that_an_older_client_cannot_show_leaves_its_question_open(open_host):
    async def person(*_):
        return types.ErrorData(code=types.INTERNAL_ERROR, message="no screen")

    async with (
        open_host(tasks=[wipe]) as host,
        open_agent(host, wipe, person=person, mode="legacy") as agent,
    ):
        assert "question" in await agent("wait_for_task", task=await agent.start("wipe"))


async def test_a_descendants_question_is_put_to_the_person_and_a_strangers_is_not(open_host):
    person = Person({"answer": True})
    async with open_host(tasks=[delegate, wipe]) as host:
        async with open_agent(host, delegate, person=person) as agent:
            other, task = [await agent.start("delegate", depth=1) for _ in range(2)]
            assert (await agent("wait_for_task", task=task))["result"] is True
            [left] = await host.questions()
            assert (await agent("get_task", task=other))["question"]["task"] == left.task_id
        host.stop()


async def test_a_model_that_may_answer_gets_the_question_in_place_of_the_person(open_host):
    person = Person()
    async with (
        open_host(tasks=[wipe]) as host,
        open_agent(host, wipe, person=person, allow_answers=True) as agent,
    ):
        asked = await agent("wait_for_task", task=await agent.start("wipe"))
    assert "for_user" not in asked["question"]
    assert person.forms == []


async def test_an_answer_that_does_not_fit_is_asked_for_again_with_the_reason(open_host):
    person = Person({"answer": ""}, {"answer": "soon"}, {"answer": "2030-01-02"})
    assert (await ask_about(open_host, date, person))["result"] == "2030-01-02"
    assert "left empty" in person.forms[1].message
    assert 'format "date"' in person.forms[2].message


async def test_endless_misfits_end_the_call_before_the_clients_limit_on_rounds(open_host):
    assert "question" in await ask_about(open_host, int, Person(*[{}] * 20))


async def test_a_prompt_too_long_to_show_whole_gets_no_form(open_host):
    person = Person({"answer": True})
    assert "question" in await ask_about(open_host, bool, person, prompt="x" * 20_001)
    assert person.forms == []


async def test_a_form_spells_out_characters_that_could_disguise_its_prompt(open_host):
    person = Person({"answer": False})
    await ask_about(open_host, bool, person, prompt="Run rm\x1b[2K\rls \u202etxt.sh?\nשמש")
    assert person.forms[0].message.startswith("Run rm\\x1b[2K\\rls \\u202etxt.sh?\nשמש")


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Order(pydantic.BaseModel):
    size: Size
    count: int = pydantic.Field(default=1, ge=1)
    note: str | None


@attrs.frozen
class Delivery:
    order: Order
    urgent: bool = False


@pytest.mark.parametrize(
    ("kind", "fields", "content", "answer"),
    [
        (None, {}, {}, None),
        (str, {"answer": "string"}, {"answer": "no"}, "no"),
        (Any, {"answer": "string"}, {"answer": "no"}, False),
        (int, {"answer": "integer"}, {"answer": 3.0}, 3),
        (int | None, {"answer": "integer"}, {}, None),
        (Literal[1, 2], {"answer": "string"}, {"answer": "2"}, 2),
        (list[Size], {"answer": "array"}, {"answer": ["large"]}, ["large"]),
        (dict[str, int], {"answer": "string"}, {"answer": '{"a": 1}'}, {"a": 1}),
        (
            Order,
            {"size": "string", "count": "integer", "note": "string"},
            {"size": "small", "note": ""},
            {"size": "small", "count": 1, "note": None},
        ),
        (
            Delivery,
            {"order": "string", "urgent": "boolean"},
            {"order": '{"size": "large", "count": 2, "note": "hi"}'},
            {"order": {"size": "large", "count": 2, "note": "hi"}, "urgent": False},
        ),
    ],
)
async def test_the_form_is_made_from_the_questions_type(open_host, kind, fields, content, answer):
    person = Person(content)
    assert (await ask_about(open_host, kind, person))["result"] == answer
    shown = person.forms[0].requested_schema["properties"]
    assert {name: field["type"] for name, field in shown.items()} == fields
