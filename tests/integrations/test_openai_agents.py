"""Agents of the OpenAI Agents SDK in a task, over restarts of a real host."""

import asyncio
import itertools
import json

import agents
import httpx2
import mcp
import openai
import pytest
import trio
from agents import Agent, function_tool
from agents.mcp import MCPServer
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from framework_tools import Calls, Hosts, kill_amid_tools
from openai.types.responses import ResponseAudioDeltaEvent

import creche
from creche.integrations.openai_agents import Runner

agents.set_tracing_disabled(True)


def model(calls, name, *wanted):
    """It makes the ``wanted`` calls at once, and then says its first input and what they gave."""

    async def respond(call):
        asked = call.input[0]["content"]
        mine = [item for item in call.input if item.get("call_id", "").startswith(name)]
        found = [str(item["output"]) for item in mine if "output" in item]
        await calls.make(f"{name} {'answers' if found or not wanted else 'asks'} {asked}")
        output = [assistant_message(f"{asked}: {', '.join(found)}")]
        if wanted and not found:
            output = [function_call(*w, call_id=f"{name}{n}") for n, w in enumerate(wanted)]
        return ModelStep(output=output, usage=agents.Usage(requests=1, total_tokens=10))

    return ScriptedModel([ModelStep.respond(respond)] * 20)


def actor(calls, *wanted, name="actor", **options):
    @function_tool(**options)
    async def act(what: str) -> str:
        if await calls.make(what) == "bad":
            raise OSError("no luck")
        return what

    acts = [("act", {"what": what}) for what in wanted]
    return Agent(name=name, model=model(calls, name, *acts), tools=[act])


@pytest.fixture(params=["run", "streamed"])
def output_of(request):
    def output_of(agent, asked="q", **options):
        async def part(ctx):
            if request.param == "run":
                return (await Runner.run(agent, asked, **options)).final_output
            result = Runner.run_streamed(agent, asked, **options)
            async for _ in result.stream_events():
                pass
            return result.final_output

        return part

    return output_of


async def test_the_example_is_killed_amid_its_tools_and_repeats_no_finished_call(tmp_path):
    before, after = await kill_amid_tools("openai_agents_agent.py", tmp_path)
    assert sorted(before) == ["model: asks", "tool: Lima", "tool: Oslo", "tool: Pune"]
    assert after == ["tool: Pune", "model: sums up", "Oslo is dry, Lima is dry, Pune is dry"]


async def test_parallel_tools_that_ended_or_failed_are_not_repeated(state, output_of):
    calls = Calls("slow")
    agent = actor(calls, "a", "a", "bad", "slow", failure_error_function=lambda _, e: repr(e))
    hosts = Hosts(state, output_of(agent))
    await hosts.stop_when_hanging(calls, *["tool act"] * 3)
    assert await hosts.finish() == "q: a, a, OSError('no luck'), slow"
    assert sorted(calls) == ["a", "a", "actor answers q", "actor asks q", "bad", "slow", "slow"]
    assert [step.error for step in hosts.steps if step.error] == ["OSError: no luck"]


async def test_arguments_that_do_not_fit_go_back_to_the_model_alike_in_a_replay(state):
    async def part(ctx):
        return (await Runner.run(actor(Calls(), ["no text"]), "q")).final_output

    assert "error" in await Hosts(state, part).finish()


async def test_a_retry_of_the_task_redoes_only_the_tool_that_failed(state, output_of):
    calls = Calls()

    @function_tool(failure_error_function=None)
    async def flaky() -> str:
        if calls.count(await calls.make("flaky")) == 1:
            raise OSError("no luck")
        return "fine"

    agent = Agent(name="a", model=model(calls, "a", ("flaky", {})), tools=[flaky])
    hosts = Hosts(state, output_of(agent), retry=creche.Retry(2, backoff=0.001))
    assert await hosts.finish() == "q: fine"
    assert calls == ["a asks q", "flaky", "flaky", "a answers q"]


@pytest.mark.parametrize("wrap", [lambda agent: agent, agents.handoff])
async def test_the_agent_that_is_handed_a_run_makes_steps_too(state, output_of, wrap):
    calls = Calls("slow")
    handoffs = [wrap(actor(calls, "a", "slow"))]
    desk = Agent("desk", model=model(calls, "desk", ("transfer_to_actor", {})), handoffs=handoffs)
    hosts = Hosts(state, output_of(desk))
    await hosts.stop_when_hanging(calls, "tool act")
    assert await hosts.finish() == "q: a, slow"
    assert sorted(calls) == ["a", "actor answers q", "actor asks q", "desk asks q", "slow", "slow"]


def boss_of(calls, agent, *asked):
    wanted = [("help", {"input": text}) for text in asked]
    return Agent("boss", model=model(calls, "boss", *wanted), tools=[agent.as_tool("help", "")])


async def test_agents_that_are_tools_go_on_where_they_were_and_their_usage_counts(state):
    calls = Calls("actor answers x")

    async def part(ctx):
        result = await Runner.run(boss_of(calls, actor(calls, "a"), "x", "x"), "q")
        return result.final_output, result.context_wrapper.usage.total_tokens

    hosts = Hosts(state, part)
    await hosts.stop_when_hanging(calls, *["model"] * 4)
    assert await hosts.finish() == ("q: x: a, x: a", 60)
    assert [calls.count(call) for call in ("actor asks x", "a", "actor answers x")] == [2, 2, 3]


async def test_an_approval_is_a_question_and_a_denial_goes_to_the_model(state, output_of):
    calls = Calls()

    async def is_risky(context, arguments, call_id):
        return arguments["what"] != "read"

    agent = actor(calls, "read", "write", "delete", needs_approval=is_risky)
    hosts = Hosts(state, output_of(agent))
    prompt = 'Allow actor to call act with {"what":"%s"}?'
    await hosts.answer({prompt % "write": True, prompt % "delete": False})
    assert await hosts.finish() == "q: read, write, Tool execution was not approved."
    assert calls == ["actor asks q", "read", "write", "actor answers q"]


async def test_an_agent_that_is_a_tool_can_ask_approval(state, output_of):
    calls = Calls()
    hosts = Hosts(state, output_of(boss_of(calls, actor(calls, "a", needs_approval=True), "x")))
    await hosts.answer({'Allow actor to call act with {"what":"a"}?': True})
    assert await hosts.finish() == "q: x: a"
    assert calls == ["boss asks q", "actor asks x", "a", "actor answers x", "boss answers q"]


async def test_the_context_of_a_run_is_the_same_object_after_an_approval(state, output_of):
    @function_tool(needs_approval=True)
    def check(context: agents.RunContextWrapper) -> bool:
        return context.context is mine

    mine, agent = {}, Agent("a", model=model(Calls(), "a", ("check", {})), tools=[check])
    hosts = Hosts(state, output_of(agent, context=mine))
    await hosts.answer({"Allow a to call check with {}?": True})
    assert await hosts.finish() == "q: True"


async def test_a_run_that_waits_for_approval_is_unloaded(state, output_of):
    hosts = Hosts(state, output_of(actor(Calls(), "a", needs_approval=True)))
    async with hosts.open(settings=creche.Settings(unload_after=0.01)) as host:
        [question] = await hosts.questions(host)
        with trio.fail_after(20):
            while not (await host.get(question.task_id)).unloaded:  # noqa: ASYNC110
                await trio.sleep(0.01)


async def test_several_runs_in_turn_and_at_once_each_get_their_own_replies(state, output_of):
    calls = Calls("actor answers last")
    agent = actor(calls, "a")

    async def part(ctx):
        in_turn = [await output_of(agent)(ctx) for _ in range(2)]
        runs = [output_of(agent, "x", name="1"), output_of(agent, "x", name="2")]
        return in_turn + await asyncio.gather(*(r(ctx) for r in [*runs, output_of(agent, "last")]))

    hosts = Hosts(state, part)
    await hosts.stop_when_hanging(calls, *["model"] * 9)
    assert await hosts.finish() == ["q: a", "q: a", "x: a", "x: a", "last: a"]
    assert len(calls) == 5 * 3 + 1


async def test_a_replay_streams_the_same_events(state):
    async def part(ctx):
        result = Runner.run_streamed(agent, "q")
        events = [event async for event in result.stream_events()]
        return [getattr(event, "data", event.type) for event in events]

    agent = actor(calls := Calls(), "a")
    events = await Hosts(state, part).finish()
    assert "q: a" in [getattr(event, "delta", None) for event in events]
    assert len(calls) == 3


async def test_a_stream_that_broke_gives_its_events_and_then_its_error_again(state):
    async def broken(call):
        yield first
        raise ConnectionError("cut off")

    async def part(ctx):
        seen, result = [], Runner.run_streamed(agent, "q")
        try:
            async for event in result.stream_events():
                seen += [event.data] if event.type == "raw_response_event" else []
        except ConnectionError as error:
            return seen, str(error)

    first = ResponseAudioDeltaEvent(delta="", sequence_number=0, type="response.audio.delta")
    agent = Agent("a", model=ScriptedModel([ModelStep.stream(broken)]))
    assert await Hosts(state, part).finish() == ([first], "cut off")


async def test_a_model_that_is_given_by_name_makes_steps(state, output_of):
    class Provider(agents.ModelProvider):
        def get_model(self, name):
            return model(calls, name)

    calls, config = Calls(), {"model_provider": Provider()}
    part = output_of(Agent("a", model="small"), run_config=config)
    assert (await Hosts(state, part).finish(), calls) == ("q: ", ["small answers q"])


async def test_a_replay_adds_nothing_to_a_session(state, output_of, tmp_path):
    session, calls = agents.SQLiteSession("chat", tmp_path / "chat.db"), Calls()
    hosts = Hosts(state, output_of(actor(calls, "a", needs_approval=True), session=session))
    await hosts.answer({'Allow actor to call act with {"what":"a"}?': True})
    assert await hosts.finish() == "q: a"
    items = await trio.to_thread.run_sync(asyncio.run, session.get_items())
    session.close()
    kinds = [item.get("role") or item["type"] for item in items]
    assert kinds == ["user", "function_call", "function_call_output", "assistant"]


async def test_a_tool_that_is_made_by_hand_is_a_step(state, output_of):
    async def invoke(context, arguments):
        return await calls.make(json.loads(arguments)["what"])

    calls, tool = Calls(), agents.FunctionTool("act", "", {}, invoke)
    agent = Agent("a", model=model(calls, "a", ("act", {"what": "x"})), tools=[tool])
    assert (await Hosts(state, output_of(agent)).finish(), calls.count("x")) == ("q: x", 1)


async def test_a_tool_that_timed_out_is_not_run_again(state, output_of):
    calls = Calls("slow")
    hosts = Hosts(state, output_of(actor(calls, "slow", timeout=0.2)))
    assert "timed out" in await hosts.finish()
    assert calls.count("slow") <= 1


async def test_the_agent_still_works_with_the_runner_of_the_sdk(state, output_of):
    agent = actor(calls := Calls(), "a")
    await Hosts(state, output_of(agent)).finish()
    result = await trio.to_thread.run_sync(asyncio.run, agents.Runner.run(agent, "again"))
    assert (result.final_output, len(calls)) == ("again: a", 6)


async def test_a_tool_whose_calls_would_be_repeated_is_refused(state):
    async def part(ctx):
        with pytest.raises(creche.InvalidInput, match="repeat the calls of a ShellTool"):
            await Runner.run(Agent("a", model=model(Calls(), "a"), tools=[shell]), "q")

    shell = agents.ShellTool(executor=lambda request: "")
    await Hosts(state, part).finish()


def test_the_runner_is_refused_outside_a_task():
    with pytest.raises(creche.InvalidInput, match="for a task's body"):
        Runner.run_streamed(Agent("a"), "q")


def completion(request):
    """OpenAI's chat API: it refuses "no", calls a tool, and then repeats what that gave."""
    body = json.loads(request.content)
    last = body["messages"][-1]
    if last["content"] == "no":
        return httpx2.Response(400, json={"error": {"message": "refused"}})
    call = {"index": 0, "id": "1", "type": "function"}
    call["function"] = {"name": "act", "arguments": '{"what": "a"}'}
    said = {"content": last["content"]} if last["role"] == "tool" else {"tool_calls": [call]}
    part = "delta" if body.get("stream") else "message"
    choice = {"index": 0, "finish_reason": "stop", part: {"role": "assistant", **said}}
    usage = {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}
    reply = {"id": "r", "created": 1, "model": "m", "choices": [choice], "usage": usage}
    if not body.get("stream"):
        return httpx2.Response(200, json=reply)
    text = f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n"
    return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})


async def test_replies_and_errors_that_came_through_the_real_client_are_replayed(state, output_of):
    requests = []
    transport = httpx2.MockTransport(lambda sent: requests.append(sent) or completion(sent))
    http_client = httpx2.AsyncClient(transport=transport)
    client = openai.AsyncOpenAI(api_key="x", base_url="http://127.0.0.1", http_client=http_client)
    agent = actor(Calls()).clone(model=agents.OpenAIChatCompletionsModel("m", client))

    async def part(ctx):
        with pytest.raises(openai.BadRequestError) as caught:
            await output_of(agent, "no")(ctx)
        return caught.value.status_code, await output_of(agent)(ctx)

    assert (await Hosts(state, part).finish(), len(requests)) == ((400, "a"), 3)


@pytest.mark.parametrize("approval", ["never", "always"])
async def test_a_call_of_an_mcp_tool_is_a_step(state, output_of, approval):
    class Server(MCPServer):
        name = "server"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *args):
            return [mcp.Tool(name="ping", input_schema={"type": "object"})]

        async def call_tool(self, name, arguments, meta=None):
            said = mcp.types.TextContent(type="text", text=await calls.make("pong"))
            return mcp.types.CallToolResult(content=[said])

    calls, server = Calls(), Server(require_approval=approval)
    agent = Agent("a", model=model(calls, "a", ("ping", {})), mcp_servers=[server])
    hosts = Hosts(state, output_of(agent))
    if approval == "always":
        await hosts.answer({"Allow a to call ping with {}?": True})
    assert "pong" in await hosts.finish()
    assert calls == ["a asks q", "pong", "a answers q"]


async def test_a_session_in_memory_has_the_conversation_after_a_restart(state, output_of):
    calls = Calls()

    async def part(ctx):
        session = agents.SQLiteSession("chat")
        await output_of(actor(calls), "one", session=session)(ctx)
        await ctx.wait_signal("more", prompt="More?")
        await output_of(actor(calls), "two", session=session)(ctx)
        said = [item["content"] for item in await session.get_items() if item["role"] == "user"]
        session.close()
        return said

    hosts = Hosts(state, part)
    await hosts.answer({"More?": None})
    assert await hosts.finish() == ["one", "two"]
    assert calls == ["actor answers one"] * 2  # the model says the first input that it is given


async def test_a_replay_adds_nothing_to_a_session_in_memory_that_has_it(state, output_of):
    session = agents.SQLiteSession("chat")
    await Hosts(state, output_of(actor(Calls()), session=session)).finish()
    items = await trio.to_thread.run_sync(asyncio.run, session.get_items())
    session.close()
    assert [item["role"] for item in items] == ["user", "assistant"]


async def test_a_tool_whose_value_cannot_be_stored_gives_the_model_its_text(state, output_of):
    class Receipt:
        def __str__(self):
            return "paid"

    @function_tool
    async def pay() -> object:
        return Receipt()

    agent = Agent("a", model=model(Calls(), "a", ("pay", {})), tools=[pay])
    assert await Hosts(state, output_of(agent)).finish() == "q: paid"


async def test_an_approval_is_kept_when_the_input_differs_in_each_replay(state, output_of):
    agent, times = actor(calls := Calls(), "a", needs_approval=True), itertools.count()

    async def part(ctx):
        return (await output_of(agent, f"at {next(times)}")(ctx)).partition(": ")[2]

    hosts = Hosts(state, part)
    await hosts.answer({'Allow actor to call act with {"what":"a"}?': True})
    assert await hosts.finish(changed=True) == "a"
    assert len(calls) == 3


async def test_runs_at_once_keep_their_replies_when_their_instructions_differ_in_each_replay(
    state, output_of
):
    agent, times = actor(calls := Calls("actor answers y"), "a"), itertools.count()
    agent.instructions = lambda context, agent: f"It is {next(times)}."
    hosts = Hosts(state, lambda ctx: asyncio.gather(*(output_of(agent, q)(ctx) for q in "xyz")))
    await hosts.stop_when_hanging(calls, *["model"] * 5)
    assert await hosts.finish(changed=True) == ["x: a", "y: a", "z: a"]
    assert len(calls) == 3 * 3 + 1


async def test_tools_that_are_told_no_name_can_run_at_once(state, output_of):
    def says(word):
        async def invoke(context: agents.RunContextWrapper, arguments: str):
            return word

        return agents.FunctionTool(word, "", {}, invoke)

    agent = Agent("a", model=model(Calls(), "a", ("x", {}), ("y", {})), tools=[*map(says, "xy")])
    assert await Hosts(state, output_of(agent)).finish() == "q: x, y"
