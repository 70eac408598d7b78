"""Make each node of a graph a step, and each tool call of a `ToolNode` a step inside it.

A checkpointer alone saves a node some time after it has ended, and knows nothing of tools. The
steps also keep apart those that a node makes itself, which LangGraph's skipping would misalign.
"""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import Any

import attrs
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.constants import START
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command

import creche
from creche.integrations._model_steps import StepLimits
from creche.integrations.langgraph.usage import metered

#: The key of the `GraphSteps` in ``configurable``. LangGraph stores no key that begins with ``__``.
STEPS = "__creche_steps"
_TOOL_CALLS = "__creche_tool_calls"

#: How a call ended, and what it gave in LangGraph's own form.
Outcome = tuple[str, tuple[str, bytes]]
_RETURNED, _INTERRUPTED, _TO_PARENT = "returned", "interrupted", "to parent"


@attrs.frozen
class NodeOptions:
    #: The names of the nodes whose steps have the ``limits``.
    model_nodes: Collection[str]
    limits: StepLimits
    emit: bool


@attrs.define
class GraphSteps:
    """The steps of one call of a graph."""

    ctx: creche.Context[Any]
    serde: SerializerProtocol
    prefix: str = ""
    #: The tool calls that have returned. A node that runs again does not repeat them.
    finished: dict[str, Outcome] = attrs.field(factory=dict)
    #: The interrupts that each tool call has raised itself, and the answers to all interrupts.
    asked: dict[str, dict[str, None]] = attrs.field(factory=dict)
    answers: dict[str, Any] = attrs.field(factory=dict)

    def restore(self, steps: Collection[tuple[str, Any]]) -> None:
        for name, value in steps:
            if (call := name.removeprefix(self.prefix)).startswith("tool "):
                self.note(call, *value)

    def note(self, call: str, outcome: Outcome, own_interrupt: bool) -> None:
        if outcome[0] == _RETURNED:
            self.finished[call] = outcome
        elif own_interrupt:
            self.asked.setdefault(call, {})[self.serde.loads_typed(outcome[1])[0].id] = None

    async def outcome_of(self, call: Awaitable[Any]) -> Outcome:
        """LangGraph's exceptions that steer a graph are values to the journal, not failures."""
        try:
            how, value = _RETURNED, await call
        except GraphInterrupt as error:
            how, value = _INTERRUPTED, error.args[0]
        except ParentCommand as error:
            how, value = _TO_PARENT, error.args[0]
        return how, self.serde.dumps_typed(value)

    def give(self, outcome: Outcome) -> Any:
        how, value = outcome[0], self.serde.loads_typed(outcome[1])
        if how == _RETURNED:
            return value
        raise GraphInterrupt(tuple(value)) if how == _INTERRUPTED else ParentCommand(value)


def node_names(graph: Pregel[Any, Any, Any, Any]) -> Iterator[str]:
    """Those of a graph, and of the graphs that are its nodes."""
    for name, node in graph.nodes.items():
        if name != START:
            yield name
        if isinstance(node.bound, Pregel):
            yield from node_names(node.bound)


def with_steps(
    graph: Pregel[Any, Any, Any, Any], options: NodeOptions
) -> Pregel[Any, Any, Any, Any]:
    """A copy of a graph, and of those that are its nodes."""
    if graph.checkpointer not in (None, True, False):
        raise creche.InvalidInput(
            "the graph has a checkpointer of its own; compile it with none, "
            "and the task's journal is its checkpointer"
        )
    if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
        raise creche.InvalidInput(
            "a restart would pass over interrupt_before and interrupt_after; "
            "call interrupt() in a node, which becomes a question"
        )
    untracked = untracked_in(graph)
    copied = copy.copy(graph)
    copied.nodes = {
        name: node
        if name == START
        else node.copy({"bound": _Node(name, node.bound, untracked, options)})
        for name, node in graph.nodes.items()
    }
    return copied


class _Node(Runnable[Any, Any]):
    def __init__(
        self, name: str, inner: Runnable[Any, Any], untracked: Collection[str], options: NodeOptions
    ) -> None:
        self.name = name
        self._untracked = untracked
        self._emit = options.emit
        self._limits: StepLimits = options.limits if name in options.model_nodes else {}
        # These two do all their work in steps of their own.
        self._reentrant = isinstance(inner, Pregel | ToolNode)
        if isinstance(inner, Pregel):
            inner = with_steps(inner, options)
        elif isinstance(inner, ToolNode):
            inner = _with_tool_steps(inner, emit=options.emit)
        self._inner = inner

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        raise creche.InvalidInput("a durable graph runs on the task's loop; await its ainvoke")

    async def ainvoke(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Any:
        given = (config or {})["configurable"]
        steps: GraphSteps = given[STEPS]
        live: list[Any] = []

        async def call() -> Any:
            tool_calls: list[asyncio.Task[Any]] = []
            own: RunnableConfig = {**(config or {})}
            own["configurable"] = {**given, _TOOL_CALLS: tool_calls}
            try:
                live.append(await self._inner.ainvoke(input, own, **options))
            except Exception as error:
                # `ToolNode` raises the first error or interrupt, and leaves the rest running.
                ends = await asyncio.gather(*tool_calls, return_exceptions=True)
                asked = [i for end in ends if isinstance(end, GraphInterrupt) for i in end.args[0]]
                if asked and isinstance(error, GraphInterrupt):
                    raise GraphInterrupt(tuple(asked)) from None
                raise
            return without(live[0], self._untracked)

        async def node() -> Outcome:
            async with metered(steps.ctx, emit=self._emit):
                return await steps.outcome_of(call())

        name = f"{steps.prefix}node {self.name} {_short(given['checkpoint_ns'])}"
        outcome = await steps.ctx.step(
            name, _opaque(node), returns=Any, reentrant=self._reentrant, **self._limits
        )
        return live[0] if live else steps.give(outcome)


def _with_tool_steps(node: ToolNode, *, emit: bool) -> ToolNode:
    copied: Any = copy.copy(node)
    run_one = copied._arun_one
    copied._arun_one = functools.partial(_run_tool, run_one, emit=emit)
    copied.afunc = copied._afunc
    return copied  # type: ignore[no-any-return]


async def _run_tool(
    run_one: Callable[..., Awaitable[Any]], call: Any, input_type: str, runtime: Any, *, emit: bool
) -> Any:
    given = runtime.config["configurable"]
    steps: GraphSteps = given[STEPS]
    given[_TOOL_CALLS].append(asyncio.current_task())
    place = _short(f"{given['checkpoint_ns']} {call['id']} {len(given[_TOOL_CALLS])}")
    name = f"tool {call['name'][:64]!a} {place}"
    if name in steps.finished:
        return steps.give(steps.finished[name])

    async def tool() -> tuple[Outcome, bool]:
        # LangGraph counts the interrupts and subgraphs of all a node's tools together, in the order
        # that they come. With counts of its own, a call cannot take the answer to another.
        answers = [steps.answers[i] for i in steps.asked.get(name, ()) if i in steps.answers]
        counts = dataclasses.replace(
            given[CONFIG_KEY_SCRATCHPAD],
            resume=answers,
            interrupt_counter=itertools.count().__next__,
            subgraph_counter=itertools.count().__next__,
        )
        space = f"{given['checkpoint_ns']}|tool:{place}"
        own = {**given, CONFIG_KEY_SCRATCHPAD: counts, "checkpoint_ns": space}
        config = {**runtime.config, "configurable": own}
        var_child_runnable_config.set(config)  # type: ignore[arg-type]
        called = run_one(call, input_type, dataclasses.replace(runtime, config=config))
        async with metered(steps.ctx, emit=emit):
            return await steps.outcome_of(called), counts.interrupt_counter() > len(answers)

    outcome, own_interrupt = await steps.ctx.step(steps.prefix + name, _opaque(tool), returns=Any)
    steps.note(name, outcome, own_interrupt)
    return steps.give(outcome)


def _opaque(fn: Callable[[], Awaitable[Any]]) -> Callable[[], Awaitable[Any]]:
    """The step's name says which call it is, so what ``fn`` closes over is no input of it."""
    return lambda: fn()


def untracked_in(graph: Pregel[Any, Any, Any, Any]) -> set[str]:
    """The channels whose values are never to be stored."""
    return {name for name, kind in graph.channels.items() if isinstance(kind, UntrackedValue)}


def without(update: Any, channels: Collection[str]) -> Any:
    if channels and isinstance(update, Command):
        return dataclasses.replace(update, update=without(update.update, channels))
    if channels and isinstance(update, dict):
        return {name: value for name, value in update.items() if name not in channels}
    return update


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
