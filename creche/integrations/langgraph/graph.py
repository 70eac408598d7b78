"""Call a graph in rounds: each is a step that ends with the graph's output or its interrupts.

The interrupts are asked between rounds, in no step, so a task that waits for them can be unloaded.
A round that had ended is not entered again, and only its checkpoints are restored. One that was
cut off goes on from its last checkpoint.
"""

from __future__ import annotations

import asyncio
import copy
import itertools
import json
import uuid
import weakref
from collections.abc import Collection, MutableMapping, Sequence
from typing import Any

import attrs
import jsonschema
import pydantic_core
import referencing
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt, StateSnapshot

import creche
from creche.integrations._model_steps import Reserve, StepLimits
from creche.integrations.langgraph.checkpointer import Checkpointer
from creche.integrations.langgraph.nodes import (
    STEPS,
    GraphSteps,
    NodeOptions,
    Outcome,
    node_names,
    untracked_in,
    with_steps,
    without,
)
from creche.integrations.langgraph.usage import metered

_TYPES = {"boolean": bool, "integer": int, "number": float, "string": str}


def durable(
    graph: Pregel[Any, Any, Any, Any],
    *,
    model_nodes: str | Collection[str] = (),
    rate: str | None = None,
    reserve: Reserve | None = None,
    emit: bool = True,
) -> DurableGraph:
    """In a task's body: the compiled ``graph``, with the task's journal as its checkpointer.

    Each call of a LangChain model is charged. The steps of the ``model_nodes`` have this ``rate``
    and ``reserve``. With ``emit``, the text of a streamed reply goes to the task's stream.
    """
    if (ctx := creche.current_context()) is None:
        raise creche.InvalidInput("call durable(graph) in a task's body, whose journal it uses")
    if not isinstance(graph, Pregel):
        raise creche.InvalidInput(
            f"durable takes a compiled graph, as in durable(builder.compile()); "
            f"got {type(graph).__name__}"
        )
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise creche.InvalidInput('LangGraph needs asyncio; use @task(loop="asyncio")') from None
    named = {model_nodes} if isinstance(model_nodes, str) else set(model_nodes)
    known = set(node_names(graph))
    if named - known or (not named and (rate is not None or reserve is not None)):
        raise creche.InvalidInput(
            "model_nodes must name the nodes that rate and reserve are for, out of "
            f"{', '.join(sorted(known))}; got {model_nodes!r}"
        )
    return DurableGraph(
        ctx, graph, NodeOptions(named, StepLimits(rate=rate, reserve=reserve), emit)
    )


@attrs.frozen
class _Memory:
    """The threads of one graph in one run of a body. It must not keep that run's context alive."""

    threads: Checkpointer
    #: The id that each thread first had, since a body may draw another in each replay.
    first_ids: dict[str, str] = attrs.field(factory=dict)


_memories = weakref.WeakKeyDictionary[creche.Context[Any], MutableMapping[object, _Memory]]()


class DurableGraph:
    """What `durable` gives. Calls of one graph with one ``thread_id`` share their state."""

    def __init__(
        self, ctx: creche.Context[Any], graph: Pregel[Any, Any, Any, Any], options: NodeOptions
    ) -> None:
        self._ctx = ctx
        self._graph = with_steps(graph, options)
        graphs = _memories.setdefault(ctx, weakref.WeakKeyDictionary())
        memory = graphs.setdefault(graph, _Memory(Checkpointer(weakref.proxy(ctx), "")))
        self._threads, self._first_ids = memory.threads, memory.first_ids

    async def ainvoke(
        self, input: Any, config: RunnableConfig | None = None, *, context: Any = None
    ) -> Any:
        """Run the graph to its end. Each ``interrupt()`` on the way is a question."""
        if STEPS in (var_child_runnable_config.get() or {}).get("configurable", {}):
            # In a node it is a subgraph, and belongs to the round of the graph around it.
            return await self._graph.ainvoke(input, config, context=context)
        given = (config or {}).get("configurable", {})
        named = None if given.get("thread_id") is None else str(given["thread_id"])
        call, thread = await self._ctx.step("graph", self._new_ids, named, _said(input))
        if named is not None:
            self._first_ids[named] = thread
        steps = GraphSteps(self._ctx, self._threads.serde)
        config = {**(config or {}), "configurable": {**given, "thread_id": thread, STEPS: steps}}
        for number in itertools.count():
            steps.prefix = f"{call}.{number} "
            output, interrupts = await self._round(steps, input, config, context)
            if not interrupts:
                break
            said = await asyncio.gather(*map(self._ask, interrupts))
            answers = {asked.id: answer for asked, answer in zip(interrupts, said, strict=True)}
            steps.answers |= answers
            input = Command(resume=answers)
            config["configurable"].pop("checkpoint_id", None)
        return output

    async def aget_state(self, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
        given = config.get("configurable", {})
        if thread := self._first_ids.get(str(given.get("thread_id"))):
            config = {**config, "configurable": {**given, "thread_id": thread}}
        return await self._on(self._threads).aget_state(config, subgraphs=subgraphs)

    def _new_ids(self, thread: str | None, input: object) -> tuple[str, str]:
        """A call's id and its thread's. The arguments tell concurrent calls apart in a replay."""
        call = uuid.uuid4().hex[:12]
        return call, call if thread is None else self._first_ids.get(thread, thread)

    def _on(self, checkpointer: Checkpointer) -> Pregel[Any, Any, Any, Any]:
        graph = copy.copy(self._graph)
        graph.checkpointer = checkpointer
        return graph

    async def _round(
        self, steps: GraphSteps, input: Any, config: RunnableConfig, context: Any
    ) -> tuple[Any, Sequence[Interrupt]]:
        threads = self._threads.under(steps.prefix)
        past = await self._ctx.recall(steps.prefix)
        steps.restore(past)
        entered = False

        async def run() -> Any:
            given, own = input, config
            # Restore without the interrupts. A node that was interrupted in this round runs into
            # its interrupt again, and must not be given earlier answers.
            if threads.restore(past, interrupts=False):
                latest = {k: v for k, v in config["configurable"].items() if k != "checkpoint_id"}
                given, own = None, {**config, "configurable": latest}
            # A node's step is named for its checkpoint, which must be committed before it.
            output = await self._on(threads).ainvoke(given, own, context=context, durability="sync")
            if isinstance(output, dict) and INTERRUPT in output:
                return None, output[INTERRUPT]
            return without(output, untracked_in(self._graph)), ()

        async def round_() -> Outcome:
            nonlocal entered
            entered = True
            async with metered(self._ctx, emit=False):  # for a model that an edge calls
                return await steps.outcome_of(run())

        try:
            outcome = await self._ctx.step(
                f"round {steps.prefix}", lambda: round_(), returns=Any, reentrant=True
            )
        finally:
            if not entered:
                threads.restore(past)
        output, interrupts = steps.give(outcome)
        return output, interrupts

    async def _ask(self, interrupt: Interrupt) -> Any:
        value, schema = interrupt.value, interrupt.response_schema
        if not isinstance(value, str) or not value.strip():
            value = json.dumps(value, ensure_ascii=False, default=_shown)
        name, prompt = f"interrupt {interrupt.id}", value
        if not isinstance(schema, dict):
            return await self._ctx.wait_signal(name, prompt=prompt)
        # A recorded answer that LangGraph refused would fail every retry, so it is checked here.
        kind = _TYPES.get(str(schema.get("type")), Any)
        validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
        while True:
            answer: Any = await self._ctx.wait_signal(name, kind, prompt=prompt)
            plain = json.loads(json.dumps(answer, default=_shown))
            if (error := next(validator.iter_errors(plain), None)) is None:
                return answer
            prompt = f"{value}\n(The last answer did not fit: {error.json_path}: {error.message})"


def _shown(value: object) -> object:
    """As JSON, and the same in every process, since a prompt is part of its question."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return pydantic_core.to_jsonable_python(value, fallback=lambda part: type(part).__name__)


def _said(value: object) -> object:
    """An input without the ids of its messages, which can be random."""
    if isinstance(value, BaseMessage):
        return value.content
    if isinstance(value, dict):
        return {key: _said(part) for key, part in value.items()}
    return [_said(part) for part in value] if isinstance(value, list | tuple) else value
