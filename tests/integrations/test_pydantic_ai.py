"""pydantic-ai agents in tasks, on scripted models and real restarts."""

import asyncio
import itertools
import threading
import uuid
from collections.abc import Iterable

import pydantic
import pytest
import trio
from durable_tools import details, start
from framework_tools import kill_amid_tools
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    FunctionToolset,
    ModelHTTPError,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    Tool,
    ToolCallPart,
    UserError,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

import creche
from creche.integrations.pydantic_ai import Durability


class World:
    """Its models and tools never answer twice alike, so a call that is repeated shows."""

    def __init__(self):
        self.calls = []

    def note(self, what):
        self.calls.append(what)
        return f"{what}{len(self.calls)}"

    def model(self, *turns):
        """Makes each turn's tool calls, and then says all that it has been told."""

        async def respond(messages, info):
            said, turn = self.note("model"), len(messages) // 2
            if turn < len(turns):
                calls = [ToolCallPart(*c, tool_call_id=f"c{i}") for i, c in enumerate(turns[turn])]
                return ModelResponse(calls)
            told = [str(part.content) for request in messages[::2] for part in request.parts]
            return ModelResponse([TextPart(" | ".join([*told, said]))])

        return FunctionModel(respond)

    async def look(self, at: str) -> str:
        await asyncio.sleep(0)
        return self.note(at)

    def agent(self, *turns, tools=(), **options):
        return durable(self.model(*turns), tools=[self.look, *tools], **options)


def durable(model, **options):
    return Agent(model, capabilities=[Durability()], **options)


def look(at):
    return "look", {"at": at}


def as_task(part):
    @creche.task(name="body", resume=True, loop="asyncio")
    async def body(ctx):
        return await part()

    return body


@pytest.fixture
def world():
    return World()


@pytest.fixture
def replayed(state, world):
    async def replayed(part):
        """What ``part`` gives at first, and must give on each new host with no call or step."""
        gave, calls, steps, ended = [], [], [], threading.Semaphore(0)

        async def then_hang():
            try:
                gave.append(await part())
                calls.append(list(world.calls))
            finally:
                ended.release()
            await asyncio.Future()

        body = as_task(then_hang)
        for number in range(1, 4):
            async with creche.open_host(state, tasks=[body]) as host:
                handle = await start(host, body(), key="once")
                assert await trio.to_thread.run_sync(ended.acquire, True, 30)
                assert len(gave) == number, (await handle.wait()).error
                steps.append(await host.steps(handle.id))
                host.stop()
        assert (gave, calls, steps) == (gave[:1] * 3, calls[:1] * 3, steps[:1] * 3)
        return gave[0]

    return replayed


async def output(agent, prompt="go", **options):
    return (await agent.run(prompt, **options)).output


async def asked(host, count=1):
    prompts = 0
    async for notice in host.inbox():
        assert notice.kind == "prompt", notice
        if (prompts := prompts + 1) == count:
            return sorted(await host.questions(notice.task_id), key=lambda it: it.prompt)
    raise AssertionError("the host closed")


def test_outside_a_task_the_agent_is_a_plain_one():
    worlds = World(), World()
    plain = Agent(worlds[0].model([look("a")]), tools=[worlds[0].look])
    assert asyncio.run(output(worlds[1].agent([look("a")]))) == asyncio.run(output(plain))


async def test_model_calls_and_parallel_tools_replay(world, replayed):
    agent = world.agent([look("a"), look("a"), look("b")], [look("a")])
    await replayed(lambda: output(agent))
    assert sorted(world.calls) == ["a", "a", "a", "b", "model", "model", "model"]


async def test_a_streamed_model_call_replays(world, replayed):
    async def stream(messages, info):
        yield world.note("one")
        yield world.note("two")

    agent = durable(FunctionModel(stream_function=stream))

    async def part():
        async with agent.run_stream("go") as result:
            return "".join([text async for text in result.stream_text(delta=True)])

    assert await replayed(part) == "one1two2"


async def test_an_event_handler_gets_each_event_once(world, replayed):
    async def handler(ctx, events):
        async for event in events:
            world.note(event.event_kind)

    capability = Durability(event_stream_handler=handler)
    agent = Agent(TestModel(), tools=[world.look], capabilities=[capability])
    await replayed(lambda: output(agent))
    assert world.calls.count("function_tool_result") == 1


async def test_runs_in_turn_replay_with_their_ids_and_history(world, replayed):
    agent = world.agent()

    async def part():
        first, again = await agent.run("go"), await agent.run("go")
        more = await agent.run("more", message_history=first.all_messages())
        return [(run.output, run.run_id, run.conversation_id) for run in (first, again, more)]

    outputs, ids, conversations = zip(*await replayed(part), strict=True)
    assert outputs == ("go | model1", "go | model2", "go | more | model3")
    assert len(set(ids)) == 3
    assert conversations[0] == conversations[2] != conversations[1]


async def test_concurrent_runs_of_the_same_prompt_keep_their_own_answers(world, replayed):
    agent = world.agent([look("a"), look("b")])
    gave = await replayed(lambda: asyncio.gather(*(output(agent) for _ in range(3))))
    assert len(set(gave)) == 3


async def test_agents_of_one_name_that_a_body_builds_keep_their_own_answers(world, replayed):
    gave = await replayed(lambda: asyncio.gather(*(output(world.agent()) for _ in range(3))))
    assert len(set(gave)) == 3


@pytest.mark.parametrize("differing", ["prompt", "deps"])
async def test_concurrent_runs_may_start_in_another_order(world, replayed, differing):
    agent, orders = world.agent([look("a")], deps_type=str), itertools.permutations("xyz")

    async def part():
        order = next(orders)
        runs = [output(agent, **{differing: item}) for item in order]
        return dict(zip(order, await asyncio.gather(*runs), strict=True))

    assert len(set((await replayed(part)).values())) == 3


async def test_tool_arguments_that_differ_on_each_replay_repeat_nothing(world, replayed):
    async def book(
        what: str, ticket: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex)
    ):
        return world.note(what)

    agent = world.agent([("book", {"what": "a"}), ("book", {"what": "a"})], tools=[book])
    await replayed(lambda: output(agent))
    assert world.calls.count("a") == 2


async def test_iterators_among_deps_and_arguments_are_left_unread(world, replayed):
    async def total(ctx: RunContext[dict], numbers: Iterable[int]) -> int:
        return sum(numbers) + sum(ctx.deps["more"])

    agent = world.agent([("total", {"numbers": [1, 2]})], tools=[total], deps_type=dict)
    assert await replayed(lambda: output(agent, deps={"more": iter([4])})) == "go | 7 | model2"


async def test_the_usage_of_agents_that_tools_call_replays(world, replayed):
    inner = world.agent([look("deep")], name="inner")

    async def delegate(ctx: RunContext) -> str:
        return await output(inner, usage=ctx.usage)

    outer = world.agent([("delegate", {}), ("delegate", {})], tools=[delegate])

    async def part():
        result = await outer.run("go")
        return result.output, result.usage

    _, usage = await replayed(part)
    assert (usage.requests, usage.tool_calls) == (6, 4)


async def test_an_agent_that_a_tool_calls_goes_on_where_it_was(state, world):
    inner = world.agent(
        [look("before")],
        [("remove", {"at": "x"})],
        tools=[Tool(world.look, name="remove", requires_approval=True)],
    )

    async def delegate() -> str:
        return await output(inner)

    outer = world.agent([("delegate", {})], tools=[delegate])
    body = as_task(lambda: output(outer))
    async with creche.open_host(state, tasks=[body]) as host:
        task_id = (await start(host, body())).id
        [question] = await asked(host)
    async with creche.open_host(state, tasks=[body]) as host:
        await host.answer(question.id, True)
        assert (
            await (await host.handle(task_id)).result()
            == "go | go | before3 | x5 | model6 | model7"
        )
        assert await details(host, task_id, "inputs_changed") == []


async def test_a_model_retry_replays(world, replayed):
    def picky() -> str:
        raise ModelRetry(world.note("again"))

    agent = world.agent([("picky", {})], tools=[picky])
    assert await replayed(lambda: output(agent)) == "go | again2 | model3"


async def test_the_error_of_a_tool_replays(world, replayed):
    async def broken() -> str:
        raise FileNotFoundError(2, world.note("gone"))

    agent = world.agent([("broken", {}), look("a")], tools=[broken])

    async def part():
        with pytest.raises(FileNotFoundError) as caught:
            await agent.run("go")
        return caught.value.errno, str(caught.value)

    assert (await replayed(part))[0] == 2


@pytest.mark.parametrize("status", [400, 429, 503])
async def test_the_error_of_a_model_replays(world, replayed, status):
    async def respond(messages, info):
        raise ModelHTTPError(status, "m", {"why": world.note("busy")}, headers={"retry-after": "7"})

    agent = durable(FunctionModel(respond))

    async def part():
        with pytest.raises(ModelHTTPError) as caught:
            await agent.run("go")
        error = caught.value
        return error.status_code, error.body, error.retry_after, type(error)

    assert (await replayed(part))[:3] == (status, {"why": "busy1"}, 7)


async def test_a_stream_that_breaks_replays(world, replayed):
    async def stream(messages, info):
        yield world.note("one")
        raise ModelAPIError("m", "cut off")

    agent = durable(FunctionModel(stream_function=stream))

    async def part():
        seen = []
        try:
            async with agent.run_stream("go") as result:
                async for text in result.stream_text(delta=True, debounce_by=None):
                    seen.append(text)
        except ModelAPIError as error:
            seen.append(error.message)
        return seen

    assert await replayed(part) == ["one1", "cut off"]


async def test_a_retry_of_the_task_redoes_only_the_call_that_failed(state, world):
    async def flaky() -> str:
        if world.note("flaky") == "flaky4":
            raise OSError("not now")
        return "fine"

    agent = world.agent([look("a")], [("flaky", {})], tools=[flaky])
    body = as_task(lambda: output(agent))
    async with creche.open_host(state, tasks=[body]) as host:
        failed = await (await start(host, body())).wait()
        assert await (await host.retry(failed.task_id)).result() == "go | a2 | fine | model6"


async def test_each_approval_is_a_question_that_outlives_the_host(state, world):
    remove = Tool(world.look, name="remove", requires_approval=True)
    agent = world.agent(
        [("remove", {"at": "é"}), ("remove", {"at": "b"})], tools=[remove], name="tidy"
    )
    body = as_task(lambda: output(agent))
    async with creche.open_host(state, tasks=[body]) as host:
        task_id = (await start(host, body())).id
        denied, approved = await asked(host, 2)
    assert approved.prompt == 'Let tidy call remove with {"at": "é"}?'
    async with creche.open_host(state, tasks=[body]) as host:
        await host.answer(denied.id, False)
        await host.answer(approved.id, True)
        result = await (await host.handle(task_id)).result()
    assert result == "go | é2 | The tool call was denied. | model3"


async def test_a_tool_may_ask_for_approval_itself(state, world):
    async def pay(ctx: RunContext, cents: int) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"limit": 100})
        return world.note("paid")

    agent = world.agent([("pay", {"cents": 500})], tools=[pay])
    body = as_task(lambda: output(agent))
    async with creche.open_host(state, tasks=[body]) as host:
        task_id = (await start(host, body())).id
        [question] = await asked(host)
    assert question.prompt.endswith('pay with {"cents": 500}?\nThe tool says: {"limit": 100}')
    async with creche.open_host(state, tasks=[body]) as host:
        await host.answer(question.id, True)
        assert await (await host.handle(task_id)).result() == "go | paid2 | model3"


async def test_a_wait_for_a_background_response_is_a_sleep_of_the_task(state, world):
    class Poll(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            await Durability.from_run_context(ctx).durable_sleep(3600)
            return request_context

    agent = Agent(world.model(), capabilities=[Poll(), Durability()])
    body = as_task(lambda: output(agent))
    async with creche.open_host(state, tasks=[body]) as host:  # it waits for all but the parked
        task_id = (await start(host, body())).id
    async with creche.open_host(state) as host:
        assert (await host.get(task_id)).waiting_on == "sleep"


async def test_an_approval_that_no_host_is_open_for_leaves_the_task_unloaded(state, world):
    remove = Tool(world.look, name="remove", requires_approval=True)
    agent = world.agent([("remove", {"at": "a"})], tools=[remove])
    body = as_task(lambda: output(agent))
    async with creche.open_host(state, tasks=[body]) as host:
        task_id = (await start(host, body())).id
    async with creche.open_host(state) as host:
        assert (await host.get(task_id)).unloaded


async def test_a_task_is_unloaded_while_it_waits_for_approval_and_then_goes_on(state, world):
    remove = Tool(world.look, name="remove", requires_approval=True)
    agent, unloaded = world.agent([("remove", {"at": "a"})], tools=[remove]), threading.Event()

    async def part():
        try:
            return await asyncio.gather(output(agent), output(agent))
        finally:
            unloaded.set()

    body, settings = as_task(part), creche.Settings(unload_after=0.01)
    async with creche.open_host(state, tasks=[body], settings=settings) as host:
        handle = await start(host, body())
        questions = await asked(host, 2)
        assert await trio.to_thread.run_sync(unloaded.wait, 10)
        for question in questions:
            await host.answer(question.id, True)
        await handle.result()
    assert sorted(world.calls) == ["a", "a", *["model"] * 4]


async def test_a_branch_beside_the_agent_keeps_the_task_loaded(state, world):
    remove = Tool(world.look, name="remove", requires_approval=True)
    agent = world.agent([("remove", {"at": "a"})], tools=[remove])

    async def part():
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.Event().wait())
            await output(agent)

    body = as_task(part)
    async with creche.open_host(state, tasks=[body]) as host:
        task_id = (await start(host, body())).id
    async with creche.open_host(state) as host:
        assert (await host.get(task_id)).status == "queued"


async def test_a_conversation_is_not_stored_again_at_each_turn(state, world):
    agent = world.agent(*([look(f"place-{turn}-")] for turn in range(10)))
    body = as_task(lambda: output(agent))
    async with creche.open_host(state, tasks=[body]) as host:
        handle = await start(host, body())
        await handle.result()
        steps = await host.steps(handle.id)
    # The model asks for it, the tool gives it, and the model's last words quote it.
    assert (len(steps), sum("place-0-" in str(step.value) for step in steps)) == (22, 3)


async def test_a_toolset_that_would_be_no_step_is_refused(world, replayed):
    async def part():
        with pytest.raises(UserError) as caught:
            await durable(world.model()).run("go", toolsets=[FunctionToolset([world.look])])
        return str(caught.value)

    assert "creche" in await replayed(part)


async def test_the_example_is_killed_among_parallel_tools_and_repeats_no_finished_call(tmp_path):
    before, after = await kill_amid_tools(
        "pydantic_ai_agent.py", tmp_path, says=b"Oslo is", tool="call_tool", ended=1
    )
    assert sorted(before) == [
        "Oslo is sunny",
        "asking about Lima",
        "asking about Oslo",
        "model: turn 1",
    ]
    assert after == [
        "asking about Lima",
        "Lima is sunny",
        "model: turn 2",
        "result: Oslo is sunny, and Lima is sunny.",
    ]


async def test_an_output_function_replays_with_its_retries_and_usage(world, replayed):
    async def hand_off(ctx: RunContext, text: str) -> str:
        if world.note("output") == "output1":
            raise ModelRetry("Again.")
        return await output(world.agent(name="other"), usage=ctx.usage)

    async def part():
        result = await durable(TestModel(), output_type=hand_off).run("go")
        return result.output, result.usage.requests

    assert await replayed(part) == ("go | model3", 3)


async def test_an_output_function_of_a_streamed_run_replays(world, replayed):
    def send(ctx: RunContext, text: str) -> str:
        return text if ctx.partial_output else world.note("send")

    async def part():
        async with durable(TestModel(), output_type=send).run_stream("go") as result:
            return await result.get_output()

    assert await replayed(part) == "send1"


async def test_an_output_that_cannot_be_stored_is_made_again(replayed):
    def count_to(end: int):
        return range(end)

    assert await replayed(lambda: output(durable(TestModel(), output_type=count_to))) == range(0)
