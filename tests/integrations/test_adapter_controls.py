"""Charges, budgets, rates, pauses and streams: the same behaviour from each framework's adapter."""

import asyncio
import contextlib
import copy
import itertools
import sys
import threading
import types
import uuid

import agents
import genai_prices
import pydantic_ai
import pytest
import trio
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from durable_tools import details
from framework_tools import Calls, Hosts
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic_ai.capabilities import AbstractCapability, durable_operation
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.models.test import TestStreamedResponse as ScriptedStream

import creche
from creche.integrations import langgraph, openai_agents
from creche.integrations.pydantic_ai import Durability

# Each agent calls the model, then two tools at once, and then the model again.
WORDS = ["High", " tide", " at", " noon."]
TEXT = "".join(WORDS)
USED = {"input_tokens": 7, "output_tokens": 3}


def cost_of(calls):
    return {"tokens": 10 * calls, "input_tokens": 7 * calls, "output_tokens": 3 * calls}


def pydantic_agent(calls, act, streamed, **options):
    async def respond(messages, info):
        await calls.make("model")
        uses = [pydantic_ai.ToolCallPart("act", {}, tool_call_id=n) for n in "ab"]
        parts = uses if len(messages) == 1 else [pydantic_ai.TextPart(TEXT)]
        return pydantic_ai.ModelResponse(parts, usage=pydantic_ai.RequestUsage(**USED))

    async def stream(messages, info):
        await calls.make("model")
        uses = {n: DeltaToolCall("act", "{}", tool_call_id=str(n)) for n in range(2)}
        for piece in [uses] if len(messages) == 1 else WORDS:
            yield piece

    class Model(FunctionModel):
        @contextlib.asynccontextmanager
        async def request_stream(self, *args, **kwargs):
            async with super().request_stream(*args, **kwargs) as response:
                yield response
                response._usage = pydantic_ai.RequestUsage(**USED)

    capabilities = [Durability(**options)]
    model, tools = Model(respond, stream_function=stream), [pydantic_ai.Tool(act, name="act")]
    agent = pydantic_ai.Agent(model, tools=tools, capabilities=capabilities)

    async def run():
        if not streamed:
            return (await agent.run("q")).output
        async with agent.run_stream("q") as result:
            return await result.get_output()

    return run


def openai_agent(calls, act, streamed, **options):
    async def respond(call):
        await calls.make("model")
        uses = [function_call("act", {}, call_id=n) for n in "ab"]
        output = uses if len(call.input) == 1 else [assistant_message(TEXT)]
        return ModelStep(output=output, usage=agents.Usage(requests=1, total_tokens=10, **USED))

    model = ScriptedModel([ModelStep.respond(respond)] * 20)
    agent = agents.Agent("a", model=model, tools=[agents.function_tool(act, name_override="act")])

    async def run():
        if not streamed:
            return (await openai_agents.Runner.run(agent, "q", **options)).final_output
        result = openai_agents.Runner.run_streamed(agent, "q", **options)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return run


class Chat(BaseChatModel):
    _llm_type = "scripted"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        uses = [{"name": "act", "args": {}, "id": n} for n in "ab"] * (len(messages) == 1)
        used = {**USED, "total_tokens": 10}
        reply = AIMessage("" if uses else TEXT, tool_calls=uses, usage_metadata=used)
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        reply = self._generate(messages).generations[0].message
        for word in WORDS if reply.content else ():
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        last = AIMessageChunk("", tool_calls=reply.tool_calls, usage_metadata=reply.usage_metadata)
        yield ChatGenerationChunk(message=last)


def graph_of(node):
    return StateGraph(MessagesState).add_node("model", node).add_edge(START, "model")


def langgraph_agent(calls, act, streamed, *, nested=False, **options):
    async def model(state):
        await calls.make("model")
        return {"messages": [await Chat().ainvoke(state["messages"], stream=streamed)]}

    builder = graph_of(model).add_node("tools", ToolNode([tool("act", description="Act.")(act)]))
    graph = builder.add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    if nested:
        graph = StateGraph(MessagesState).add_node("sub", graph.compile()).add_edge(START, "sub")
    graph = graph.compile()

    async def run():
        durable = langgraph.durable(graph, model_nodes="model", **options)
        return (await durable.ainvoke({"messages": ["q"]}))["messages"][-1].content

    return run


def langgraph_subgraph(*args, **options):
    return langgraph_agent(*args, nested=True, **options)


class Rig:
    def __init__(self, state, build, streamed):
        self.state, self.build, self.streamed = state, build, streamed
        self.calls, self.unloaded = Calls(), threading.Event()

    def agent(self, act=None, **options):
        async def plain() -> str:
            return await self.calls.make("tool")

        return self.build(self.calls, act or plain, self.streamed, **options)

    def task(self, run):
        @creche.task(name="body", resume=True, loop="asyncio")
        async def body(ctx):
            try:
                return await run()
            finally:
                if ctx.suspending:
                    self.unloaded.set()

        return body

    def open(self, body, **options):
        settings = creche.Settings(unload_after=0.01)
        return creche.open_host(self.state, tasks=[body], settings=settings, **options)

    async def until_unloaded(self, host, handle):
        assert await trio.to_thread.run_sync(self.unloaded.wait, 5), await host.get(handle.id)
        self.unloaded.clear()
        return (await host.get(handle.id)).waiting_on


BUILDERS = [pydantic_agent, openai_agent, langgraph_agent]
RIGS = [*itertools.product(BUILDERS, [False, True]), (langgraph_subgraph, False)]


@pytest.fixture(params=RIGS, ids=lambda it: it[0].__name__ + "-streamed" * it[1])
def rig(request, state):
    return Rig(state, *request.param)


async def outcome(state, run):
    """What a run gave, was charged and emitted, after it has been replayed whole."""
    found = []

    async def read(host, task_id):
        found.extend([await host.usage(task_id), [it.value for it in await host.chunks(task_id)]])

    return await Hosts(state, lambda ctx: run()).finish(then=read), *found


async def usage_of(state, run):
    """What a run was charged, and the progress in its history."""
    rig = Rig(state, None, False)
    async with rig.open(body := rig.task(run)) as host:
        await (handle := await host.session("me").spawn(body())).result()
        return await host.usage(handle.id), await details(host, handle.id, "progress")


async def test_each_reply_is_charged_and_emitted_once(rig):
    gave, usage, emitted = await outcome(rig.state, rig.agent())
    assert (gave, usage, "".join(emitted)) == (TEXT, cost_of(2), TEXT * rig.streamed)


@pytest.mark.parametrize("build", BUILDERS)
async def test_emit_can_be_turned_off(state, build):
    assert await outcome(state, Rig(state, build, True).agent(emit=False)) == (TEXT, cost_of(2), [])


async def test_agents_inside_parallel_tools_are_charged_once(rig):
    async def delegate() -> str:
        return await inner()

    inner = rig.agent()
    assert (await outcome(rig.state, rig.agent(delegate)))[1] == cost_of(6)


@pytest.mark.parametrize(
    ("budget", "reserve", "made"),
    [(10, None, ["model"]), (15, {"tokens": 10}, ["model", "tool", "tool"]), (0, None, [])],
)
async def test_a_budget_holds_the_run_out_of_memory_until_it_is_raised(rig, budget, reserve, made):
    body = rig.task(rig.agent(reserve=reserve))
    async with rig.open(body) as host:
        handle = await host.session("me").spawn(body(), budget={"tokens": budget})
        assert await rig.until_unloaded(host, handle) == "budget"
        assert rig.calls == made
        await host.set_budget(handle.id, {"tokens": 100})
        assert await handle.result() == TEXT
        assert await host.usage(handle.id) == cost_of(2)
    assert rig.calls == ["model", "tool", "tool", "model"]


async def test_a_pause_holds_the_run_out_of_memory(rig):
    working, paused = threading.Semaphore(0), threading.Event()

    async def act() -> str:
        working.release()
        await asyncio.to_thread(paused.wait, 20)
        return await rig.calls.make("tool")

    body = rig.task(rig.agent(act))
    async with rig.open(body) as host:
        handle = await host.session("me").spawn(body())
        for _ in range(2):
            assert await trio.to_thread.run_sync(working.acquire, True, 20)
        await host.pause(handle.id)
        paused.set()
        assert await rig.until_unloaded(host, handle) == "pause"
        assert rig.calls == ["model", "tool", "tool"]
        await host.unpause(handle.id)
        assert await handle.result() == TEXT
    assert rig.calls == ["model", "tool", "tool", "model"]


async def test_a_rate_holds_only_the_model_and_lets_the_run_out_of_memory(rig):
    body = rig.task(rig.agent(rate="api"))
    async with rig.open(body, rates={"api": creche.Rate(1, per=3600)}) as host:
        handle = await host.session("me").spawn(body())
        assert await rig.until_unloaded(host, handle) == "rate"
    assert rig.calls == ["model", "tool", "tool"]


# A model whose list price is $2.50 a million for input, half that if cached, and $10 for output.
PRICED, PRICE = "gpt-4o", (3 * 2.5 + 4 * 1.25 + 3 * 10) / 1e6
CLAUDE, LLAMA = "claude-sonnet-4-5", "llama-3.3-70b-versatile"


def listed(model, provider, tier=None, **cached):
    used, about = genai_prices.Usage(**USED, **cached), {"service_tier": tier}
    price = genai_prices.calc_price(used, model, provider_id=provider, price_context=about)
    return float(price.total_price)


@pytest.mark.parametrize(
    ("about", "tier", "price"),
    [
        ({"model": PRICED}, None, PRICE),
        ({"model": f"openai/{PRICED}"}, None, PRICE),
        ({"model": f"a_gateway/{PRICED}"}, None, PRICE),
        (
            {"model": "gpt-5"},
            "priority",
            listed("gpt-5", "openai", "priority", cache_read_tokens=4),
        ),
        ({"model": f"groq/{LLAMA}"}, None, listed(LLAMA, "groq")),
        ({"model": LLAMA, "base_url": "https://api.groq.com/v1"}, None, listed(LLAMA, "groq")),
        ({"model": "ollama/deepseek-r1"}, None, 0),
    ],
)
async def test_an_openai_agent_is_charged_its_models_price(state, about, tier, price):
    used = agents.Usage(requests=1, total_tokens=10, **USED)
    used.input_tokens_details.cached_tokens = 4
    model = ScriptedModel([ModelStep(output=[assistant_message(TEXT)], usage=used)])
    vars(model).update(about)
    settings = agents.ModelSettings(extra_args={"service_tier": tier})

    async def run():
        await openai_agents.Runner.run(agents.Agent("a", model=model, model_settings=settings), "q")

    assert {"usd": 0, **(await usage_of(state, run))[0]} == {
        **cost_of(1),
        "usd": pytest.approx(price),
    }


@pytest.mark.parametrize(("given", "sent"), [(None, True), (False, False)])
async def test_an_openai_agents_stream_is_asked_for_its_usage(state, given, sent):
    def respond(call):
        return ModelStep(output=[assistant_message(str(call.model_settings.include_usage))])

    model = ScriptedModel([ModelStep.respond(respond)])
    agent = agents.Agent("a", model=model, model_settings=agents.ModelSettings(include_usage=given))

    async def run():
        async for _ in openai_agents.Runner.run_streamed(agent, "q").stream_events():
            pass

    assert (await outcome(state, run))[2] == [str(sent)]


ON_AWS = f"us.anthropic.{CLAUDE}-20250929-v1:0"


@pytest.mark.parametrize(
    ("called", "about", "details", "price"),
    [
        ({}, {"model_name": PRICED}, {"cache_read": 4}, PRICE),
        (
            {},
            {"model_name": "gpt-5", "service_tier": "flex"},
            {"flex": 3, "flex_cache_read": 4},
            listed("gpt-5", "openai", "flex", cache_read_tokens=4),
        ),
        (
            {},
            {"model_name": CLAUDE},
            {"cache_creation": 0, "ephemeral_5m_input_tokens": 2, "ephemeral_1h_input_tokens": 4},
            (1 * 3 + 2 * 3.75 + 4 * 6 + 3 * 15) / 1e6,
        ),
        ({}, {"model_name": CLAUDE}, {"cache_read": 100}, (7 * 3 + 100 * 0.3 + 3 * 15) / 1e6),
        ({"ls_provider": "amazon_bedrock", "ls_model_name": ON_AWS}, {}, {}, listed(ON_AWS, "aws")),
        ({"ls_provider": "ollama"}, {"model_name": "deepseek-r1:8b"}, {}, 0),
    ],
)
async def test_a_graph_is_charged_its_models_price(state, called, about, details, price):
    class Priced(Chat):
        def _get_ls_params(self, *args, **options):
            return called

        def _generate(self, *args, **options):
            reply = (result := super()._generate(*args, **options)).generations[0].message
            reply.response_metadata.update(about)
            reply.usage_metadata["input_token_details"] = details
            return result

    async def ask(state):
        await Priced().ainvoke(["q", "a"])

    usage, _ = await usage_of(state, run_of(ask))
    assert {"usd": 0, **usage} == {**cost_of(1), "usd": pytest.approx(price)}


async def test_a_failure_to_price_a_reply_does_not_lose_it(state, monkeypatch):
    monkeypatch.setattr(genai_prices, "calc_price", lambda *a, **k: 1 / 0)
    assert await outcome(state, Rig(state, openai_agent, False).agent()) == (TEXT, cost_of(2), [])


def pydantic_model(name, used):
    reply = pydantic_ai.ModelResponse(
        [pydantic_ai.TextPart(TEXT)],
        usage=pydantic_ai.RequestUsage(**used),
        model_name=name,
        provider_name="openai",
    )

    class Model(TestModel):
        async def request(self, *args):
            return copy.copy(reply)

    return lambda: pydantic_ai.Agent(Model(), capabilities=[Durability()]).run("q")


def openai_model(name, used):
    reply = ModelStep(output=[assistant_message(TEXT)], usage=agents.Usage(**used))
    (model := ScriptedModel([reply] * 2)).model = name
    return lambda: openai_agents.Runner.run(agents.Agent("a", model=model), "q")


def langchain_model(name, used):
    class Model(Chat):
        def _get_ls_params(self, *args, **options):
            return {"ls_model_name": name}

        def _generate(self, *args, **options):
            usage = {**used, "total_tokens": 10} if used else None
            return ChatResult(
                generations=[ChatGeneration(message=AIMessage(TEXT, usage_metadata=usage))]
            )

    async def ask(state):
        await Model().ainvoke("q")

    return run_of(ask)


def twice(call):
    async def run():
        await call()
        await call()

    return run


@pytest.mark.parametrize("model", [pydantic_model, openai_model, langchain_model])
async def test_replies_with_no_usage_are_noted_once_in_the_history(state, model):
    note = "A reply from mine reported no usage, so it was not charged."
    assert await usage_of(state, twice(model("mine", {}))) == ({}, [note])


@pytest.mark.parametrize("model", [pydantic_model, openai_model, langchain_model])
async def test_a_model_with_no_price_is_logged_once(state, model, caplog):
    name = f"unlisted {uuid.uuid4().hex}"
    assert await usage_of(state, twice(model(name, USED))) == (cost_of(2), [])
    [warning] = caplog.messages
    assert warning.startswith(f"no price is known for the model {name!r}")


# pydantic-ai


def saying(**fields):
    def respond(messages, info):
        used = pydantic_ai.RequestUsage(**USED)
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart(TEXT)], usage=used, **fields)

    return respond


async def test_pydantic_ai_is_charged_the_price_that_it_reports(state):
    model = FunctionModel(saying(provider_name="openai"), model_name="gpt-4o")
    agent = pydantic_ai.Agent(model, capabilities=[Durability()])

    async def run():
        return float((await agent.run("q")).usage.cost)

    price, usage, _ = await outcome(state, run)
    assert price > 0
    assert usage == {**cost_of(1), "usd": price}


@pytest.mark.parametrize("capabilities", [list, lambda: [Durability()]], ids=["plain", "durable"])
async def test_a_delegate_that_shares_its_callers_usage_is_charged_once(state, capabilities):
    inner = pydantic_ai.Agent(FunctionModel(saying()), capabilities=capabilities())

    async def delegate(ctx: pydantic_ai.RunContext) -> str:
        return (await inner.run("q", usage=ctx.usage)).output

    assert (await outcome(state, pydantic_agent(Calls(), delegate, False)))[1] == cost_of(4)


async def test_a_rejected_reply_is_charged_when_the_fallback_fails(state):
    def fail(messages, info):
        raise ZeroDivisionError

    def reject(response: pydantic_ai.ModelResponse) -> bool:
        return True

    model = FallbackModel(FunctionModel(saying()), FunctionModel(fail), fallback_on=reject)
    agent = pydantic_ai.Agent(model, capabilities=[Durability()])

    async def run():
        with pytest.raises(ZeroDivisionError):
            await agent.run("q")

    assert (await outcome(state, run))[1] == cost_of(1)


@pytest.mark.parametrize("capabilities", [list, lambda: [Durability()]], ids=["plain", "durable"])
@pytest.mark.parametrize("in_a_tool", [False, True])
async def test_an_agent_that_a_capability_runs_is_charged_once(state, capabilities, in_a_tool):
    inner = pydantic_ai.Agent(FunctionModel(saying()), capabilities=capabilities())

    class Summary(AbstractCapability):
        id = "summary"

        @durable_operation("sum_up")
        async def sum_up(self, ctx: pydantic_ai.RunContext) -> str:
            return (await inner.run("q", usage=ctx.usage)).output

        async def before_run(self, ctx):
            if not in_a_tool:
                await self.sum_up(ctx)

    async def act(ctx: pydantic_ai.RunContext) -> str:
        return await summary.sum_up(ctx) if in_a_tool else ""

    def respond(messages, info):
        call = pydantic_ai.ToolCallPart("act", {}, tool_call_id="a")
        parts = [call if len(messages) == 1 else pydantic_ai.TextPart(TEXT)]
        return pydantic_ai.ModelResponse(parts, usage=pydantic_ai.RequestUsage(**USED))

    own = [summary := Summary(), Durability()]
    agent = pydantic_ai.Agent(FunctionModel(respond), tools=[act], capabilities=own)

    async def run():
        return (await agent.run("q")).usage.total_tokens

    assert await outcome(state, run) == (30, cost_of(3), [])


async def test_a_429_from_the_model_holds_its_rate(state):
    def refuse(messages, info):
        raise pydantic_ai.ModelHTTPError(429, "m", headers={"Retry-After": "3600"})

    agent = pydantic_ai.Agent(FunctionModel(refuse), capabilities=[Durability(rate="api")])

    async def run():
        with pytest.raises(pydantic_ai.ModelHTTPError):
            await agent.run("q")
        await agent.run("again")

    rig = Rig(state, None, False)
    async with rig.open(body := rig.task(run), rates={"api": creche.Rate(50)}) as host:
        assert await rig.until_unloaded(host, await host.session("me").spawn(body())) == "rate"


async def test_a_stream_that_fails_is_charged_what_it_had_used(state):
    async def stream(messages, info):
        yield "High tide"
        raise ConnectionError

    agent = pydantic_ai.Agent(FunctionModel(stream_function=stream), capabilities=[Durability()])

    async def run():
        with pytest.raises(ConnectionError):
            async with agent.run_stream("q") as result:
                await result.get_output()

    _, usage, emitted = await outcome(state, run)
    assert (usage["output_tokens"], emitted) == (2, ["High tide"])


@pytest.mark.parametrize("error", [ConnectionError, TimeoutError])
async def test_a_stream_that_is_cut_off_before_its_first_event_is_charged_its_input(state, error):
    limits = []

    class Silent(ScriptedStream):
        async def _get_event_iterator(self):
            self._usage = pydantic_ai.RequestUsage(input_tokens=7)
            if error is TimeoutError:
                limits[-1].reschedule(0)
                await asyncio.Future()
            raise error
            yield

    class Model(TestModel):
        @contextlib.asynccontextmanager
        async def request_stream(self, messages, settings, parameters, run_context=None):
            yield Silent(parameters, "test", pydantic_ai.ModelResponse([]), messages, "test")

    agent = pydantic_ai.Agent(Model(), capabilities=[Durability()])

    async def run():
        limits.append(asyncio.timeout(60))
        with pytest.raises(error):
            async with limits[-1], agent.run_stream("q") as result:
                await result.get_output()

    assert await usage_of(state, run) == ({"tokens": 7, "input_tokens": 7}, [])


async def test_an_output_that_is_made_again_is_charged_again(state):
    inner, calls = pydantic_ai.Agent(FunctionModel(saying())), Calls()

    async def count(ctx: pydantic_ai.RunContext, text: str) -> object:
        await inner.run(await calls.make("inner"), usage=ctx.usage)
        return range(3)

    output = pydantic_ai.TextOutput(count)
    agent = pydantic_ai.Agent(
        FunctionModel(saying()), output_type=output, capabilities=[Durability()]
    )

    async def part(ctx):
        result = await agent.run("q")
        await ctx.charge(fees=1)
        await ctx.step("after", calls.make, "after")
        await ctx.wait_signal("more", prompt="More?")
        return result.output, result.usage.total_tokens

    hosts = Hosts(state, part)
    await hosts.answer({"More?": None})
    await hosts.answer({"End?": None})
    async with hosts.open() as host:
        await (handle := await hosts.handle(host)).result()
        assert await host.usage(handle.id) == {**cost_of(4), "fees": 1}
    assert (hosts.gave, calls) == ([(range(3), 20)] * 2, ["inner", "after", "inner", "inner"])


# LangGraph


def run_of(node, **options):
    graph = graph_of(node).compile()

    async def run():
        await langgraph.durable(graph, **options).ainvoke({"messages": []})

    return run


def on_a_thread(state):
    Chat().invoke(["q", "a"], stream=True)


async def blocking_the_loop(state):
    on_a_thread(state)


async def with_its_own_callbacks(state):
    await Chat().ainvoke(["q", "a"], {"callbacks": []}, stream=True)


@pytest.mark.parametrize("node", [on_a_thread, blocking_the_loop, with_its_own_callbacks])
async def test_a_model_is_charged_and_emitted_however_a_node_calls_it(state, node):
    assert await outcome(state, run_of(node)) == (None, cost_of(1), WORDS)


async def test_a_reply_from_langchains_cache_is_not_charged(state):
    async def twice(state):
        model = Chat(cache=InMemoryCache())
        for _ in range(2):
            await model.ainvoke(["q", "a"])

    assert (await outcome(state, run_of(twice)))[1] == cost_of(1)


class Wrapper(BaseChatModel):
    """It gives the reply of another model as a new message."""

    _llm_type = "wrapper"
    inner: BaseChatModel

    def _generate(self, messages, stop=None, run_manager=None, **options):
        reply = self.inner.invoke(messages)
        reply = AIMessage(reply.content, usage_metadata=reply.usage_metadata)
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _astream(self, messages, stop=None, run_manager=None, **options):
        async for chunk in self.inner.astream(messages):
            yield ChatGenerationChunk(message=chunk)


class Routed(Chat):
    """It asks another model first, and then uses 2 tokens of its own."""

    def _generate(self, messages, stop=None, run_manager=None, **options):
        Chat().invoke(messages)
        used = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", usage_metadata=used))])


class Broken(Chat):
    def _stream(self, messages, stop=None, run_manager=None, **options):
        used = {"input_tokens": 7, "output_tokens": 0, "total_tokens": 7}
        yield ChatGenerationChunk(message=AIMessageChunk("High", usage_metadata=used))
        raise ConnectionError

    def _generate(self, messages, stop=None, run_manager=None, **options):
        """As langchain-openai fails on a reply that does not fit its schema."""
        error, used = ValueError(), {"prompt_tokens": 7, "completion_tokens": 3}
        error.response = types.SimpleNamespace(json=lambda: {"usage": used})
        raise error


ASKED = [HumanMessage("q"), HumanMessage("a")]


async def wrapped_twice(state):
    await Wrapper(inner=Wrapper(inner=Chat())).ainvoke(ASKED)


async def wrapped_stream(state):
    async for _ in Wrapper(inner=Wrapper(inner=Chat())).astream(ASKED):
        pass


async def wrapped_cache(state):
    model = Wrapper(inner=Chat(cache=InMemoryCache()))
    await twice(lambda: model.ainvoke(ASKED))()


async def batches(state):
    await Chat().agenerate([ASKED] * 2)
    await Wrapper(inner=Chat()).agenerate([ASKED] * 2)


async def routed(state):
    await Routed().ainvoke(ASKED)


async def between_chunks(state):
    async for chunk in Chat().astream(ASKED):
        if chunk.content == WORDS[0]:
            await Chat().ainvoke(ASKED, {"tags": ["nostream"]}, stream=True)


async def unparsed_reply(state):
    await Broken().with_fallbacks([Chat()]).ainvoke(ASKED)


async def broken_stream(state):
    with pytest.raises(ConnectionError):
        await Broken().ainvoke(ASKED, stream=True)


async def stream_left_open(state):
    await anext(Broken().astream(ASKED))


@pytest.mark.parametrize(
    ("node", "tokens", "emitted"),
    [
        (wrapped_twice, 10, []),
        (wrapped_stream, 10, WORDS),
        (wrapped_cache, 10, []),
        (batches, 40, []),
        (routed, 12, []),
        (between_chunks, 20, WORDS),
        (unparsed_reply, 20, []),
        (broken_stream, 7, ["High"]),
        (stream_left_open, 7, ["High"]),
    ],
)
async def test_a_node_is_charged_once_for_all_that_providers_report(state, node, tokens, emitted):
    rig = Rig(state, None, False)
    async with rig.open(body := rig.task(run_of(node))) as host:
        await (handle := await host.session("me").spawn(body())).result()
        assert (await host.usage(handle.id))["tokens"] == tokens
        assert [chunk.value for chunk in await host.chunks(handle.id)] == emitted


async def test_chatopenai_asks_for_usage_in_a_node_unless_it_is_told_not_to(state, monkeypatch):
    class BaseChatOpenAI(Chat):
        stream_usage: bool | None = None

        def _should_stream_usage(self, stream_usage=None):
            return bool(self.stream_usage if stream_usage is None else stream_usage)

        def _stream(self, messages, stop=None, run_manager=None, stream_usage=None, **options):
            asked.append(self._should_stream_usage(stream_usage))
            return super()._stream(messages)

    async def ask(state):
        await plain.ainvoke(ASKED, stream=True)
        await plain.ainvoke(ASKED, stream=True, stream_usage=False)
        await BaseChatOpenAI(stream_usage=False).ainvoke(ASKED, stream=True)

    asked, plain = [], BaseChatOpenAI()
    module = types.SimpleNamespace(BaseChatOpenAI=BaseChatOpenAI)
    monkeypatch.setitem(sys.modules, "langchain_openai.chat_models.base", module)
    await usage_of(state, run_of(ask))
    assert (asked, plain._should_stream_usage()) == ([True, False, False], False)


@pytest.mark.parametrize("options", [{"rate": "api"}, {"model_nodes": ["modle"]}])
async def test_limits_for_no_node_are_refused(state, options):
    async def run():
        with pytest.raises(creche.InvalidInput, match="out of model; got"):
            await run_of(on_a_thread, **options)()

    assert await outcome(state, run) == (None, {}, [])
