"""Crash sweeps over the real SDK and the adapters, on scripted models."""

import asyncio
import collections
import json
import re
import time

import anthropic
import httpx2
import pytest
from framework_tools import Calls

import creche
from creche.supervisors.body.replay import BodyCall, Replay
from creche.testing import Simulation, Violation, sweep_crashes

CITIES = ("Oslo", "Lima", "Pune")
ANSWER = "Oslo is dry, Lima is dry, Pune is dry"


def scenario_of(make, loop="asyncio"):
    """``make(calls)`` gives the work of a body. Each host has its own, as each process would."""

    @creche.task(resume=True, loop=loop)
    async def job(ctx) -> str:
        answer = await ctx.deps(ctx)
        await ctx.sleep("until it is unloaded", 200)
        return answer

    async def scenario(sim):
        calls = Calls()
        for _ in range(2):
            async with sim.open_host(tasks=[job], deps=make(calls)) as host:
                answer = await (await host.session("s").spawn(job(), key="one")).result()
            sim.heal()
        return answer, calls, sim.timeline

    return scenario


def tools(calls):
    """An async tool that takes virtual time, and a plain one that frameworks put on a thread."""

    async def forecast(city: str) -> str:
        """The weather."""
        calls.append(city)
        await asyncio.sleep(1 + CITIES.index(city))
        return f"{city} is dry"

    def almanac(city: str) -> str:
        """The weather."""
        calls.append(city)
        time.sleep(0.001)
        return f"{city} is dry"

    return forecast, almanac


WANTED = list(zip(("forecast", "almanac", "forecast"), CITIES, strict=True))


def on_pydantic_ai(calls):
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from creche.integrations.pydantic_ai import Durability

    async def respond(messages, info):
        if await calls.make("asks" if len(messages) == 1 else "sums up") == "asks":
            return ModelResponse([ToolCallPart(tool, {"city": c}, c) for tool, c in WANTED])
        return ModelResponse([TextPart(", ".join(part.content for part in messages[-1].parts))])

    agent = Agent(FunctionModel(respond), tools=tools(calls), capabilities=[Durability()])

    async def work(ctx):
        return (await agent.run("Where will it rain?")).output

    return work


def on_openai_agents(calls):
    from agents import Agent, RunConfig, function_tool
    from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

    from creche.integrations.openai_agents import Runner

    async def respond(call):
        found = [item["output"] for item in call.input if "output" in item]
        if await calls.make("sums up" if found else "asks") == "asks":
            return [function_call(tool, {"city": city}, call_id=city) for tool, city in WANTED]
        return [assistant_message(", ".join(found))]

    model = ScriptedModel([ModelStep.respond(respond)] * 2)
    agent = Agent(name="Forecaster", model=model, tools=list(map(function_tool, tools(calls))))

    async def work(ctx):
        config = RunConfig(tracing_disabled=True)
        return (await Runner.run(agent, "Where will it rain?", run_config=config)).final_output

    return work


def on_langgraph(calls):
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    from creche.integrations.langgraph import durable

    async def model(state):
        found = [message.content for message in state["messages"] if message.type == "tool"]
        wanted = []
        if await calls.make("sums up" if found else "asks") == "asks":
            wanted = [{"name": tool, "args": {"city": city}, "id": city} for tool, city in WANTED]
        return {"messages": [AIMessage(", ".join(found), tool_calls=wanted)]}

    builder = StateGraph(MessagesState).add_node(model).add_node(ToolNode(tools(calls)))
    builder.add_edge(START, "model").add_edge("tools", "model")
    graph = builder.add_conditional_edges("model", tools_condition).compile()

    async def work(ctx):
        state = await durable(graph).ainvoke({"messages": ["Where will it rain?"]})
        return state["messages"][-1].content

    return work


def on_anthropic(calls):
    """The SDK asks a thread for the platform, and tries a 529 again after a random pause."""

    def respond(request):
        said = json.loads(request.content)["messages"][0]["content"]
        calls.append(said)
        if calls == ["Oslo"]:
            return httpx2.Response(529, json={"type": "error"})
        content = [{"type": "text", "text": f"{said} is dry"}]
        return httpx2.Response(200, json={"type": "message", "content": content})

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(respond), trust_env=False)
    client = anthropic.AsyncAnthropic(api_key="-", base_url="http://mock.invalid", http_client=http)

    async def ask(city: str) -> anthropic.types.Message:
        messages = [{"role": "user", "content": city}]
        return await client.messages.create(model="scripted", max_tokens=9, messages=messages)

    async def work(ctx):
        return ", ".join([(await ctx.step("model", ask, city)).content[0].text for city in CITIES])

    return work


ADAPTERS = [on_pydantic_ai, on_openai_agents, on_langgraph]


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_a_sweep_over_the_anthropic_sdk_is_the_same_under_one_seed(loop):
    first, second = (sweep_crashes(scenario_of(on_anthropic, loop), sample=5) for _ in range(2))
    assert first == second
    assert {answer for answer, _, _ in first} == {ANSWER}
    assert first[0][1] == ["Oslo", *CITIES]


@pytest.mark.parametrize("make", ADAPTERS)
def test_a_sweep_of_an_adapter_repeats_only_calls_that_were_under_way(make):
    runs = sweep_crashes(scenario_of(make), sample=6)
    once = collections.Counter(["asks", *CITIES, "sums up"])
    repeated = [collections.Counter(calls) - once for _, calls, _ in runs]
    assert {answer for answer, _, _ in runs} == {ANSWER}
    assert not repeated[0]
    assert any(repeated)
    for calls in repeated:
        assert calls <= collections.Counter(CITIES) or calls.total() == 1


@pytest.mark.parametrize("make", ADAPTERS)
def test_a_sweep_of_an_adapter_is_the_same_under_one_seed_but_for_random_ids(make):
    def sweep():
        return re.sub(r"[0-9a-f]{12,}", "id", str(sweep_crashes(scenario_of(make), sample=1)))

    assert sweep() == sweep()


@pytest.mark.parametrize("make", ADAPTERS)
def test_the_witness_sees_a_step_of_an_adapter_run_again(make, monkeypatch):
    monkeypatch.setattr(BodyCall, "is_recorded", False)
    with pytest.raises(Violation, match=r"ran a step .* again"):
        Simulation(patience=300).run(scenario_of(make))


def test_the_witness_sees_a_checkpoint_that_is_not_recalled(monkeypatch):
    real = Replay.recall

    async def forgetful(*args):
        return (await real(*args))[:-1]

    monkeypatch.setattr(Replay, "recall", forgetful)
    with pytest.raises(Violation, match=r"did not recall a step '.*(checkpoint|writes)"):
        Simulation().run(scenario_of(on_langgraph))
