"""The capability that an agent is given."""

from __future__ import annotations

import asyncio
import copy
import json
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextvars import ContextVar
from typing import Any

from pydantic_ai import (
    AgentRunResult,
    AgentStreamEvent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
    ToolCallPart,
)
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import AbstractCapability, WrapOutputProcessHandler, WrapRunHandler
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    ModelRequestParams,
    conversation_id_from_run_id,
    replay_scope,
)
from pydantic_ai.models import Model
from pydantic_ai.output import OutputContext
from pydantic_ai.tools import AgentDepsT

import creche
from creche.integrations._model_steps import Reserve, StepLimits, emit_text
from creche.integrations.pydantic_ai import runs, usage
from creche.integrations.pydantic_ai.steps import AgentSteps, call_output_function

#: For `Durability.durable_sleep`, which is not told whose sleep it is.
_running: ContextVar[runs.AgentRun] = ContextVar("creche_agent_run")


class Durability(BaseDurabilityCapability[AgentDepsT]):
    """In a creche task, makes each model call and tool call a step, and each approval a question.

    Outside a task it does nothing. It takes the keywords of pydantic-ai's own engines: ``name``,
    ``models`` and ``event_stream_handler``. Each model's step is charged, and has this ``rate``
    and ``reserve``. With ``emit``, the text of a streamed reply goes to the task's stream.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="creche",
        durable_unit_noun="step",
        durable_container_noun="task",
        codec=JSON_CODEC,
        # A server is connected by the first step that needs it, so a replay needs none.
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        # Toolsets that are passed to a run are refused. Their calls would not be steps, so each
        # replay would make them again.
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )
    # A recorded error keeps its attributes, and with them what its tool enqueued and emitted.
    _delivers_failed_unit_side_effects = True

    def __init__(
        self,
        *,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        rate: str | None = None,
        reserve: Reserve | None = None,
        emit: bool = True,
    ) -> None:
        super().__init__(name=name, models=models, event_stream_handler=event_stream_handler)
        self._limits = StepLimits(rate=rate, reserve=reserve)
        self._emit = emit

    @property
    def in_durable_context(self) -> bool:
        return creche.current_context() is not None

    def get_durable_operation_backend(self) -> AgentSteps:
        return AgentSteps(self.name, self.default_model_id, self._limits)

    def _model_stream_event_handler(self) -> EventStreamHandler[AgentDepsT] | None:
        # Unlike `event_stream_handler`, this does not make every run stream, nor steps of events.
        own = super()._model_stream_event_handler()

        async def handler(ctx: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
            emitting = _emitting(events)
            if own is not None:
                await own(ctx, emitting)
            async for _ in emitting:
                pass

        return handler if self._emit else own

    async def _withdraw_unreturned_response(
        self, params: ModelRequestParams, response: ModelResponse | None
    ) -> None:
        if response is not None:
            usage.note_cut_off(response)
        await super()._withdraw_unreturned_response(params, response)

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        if self.name or agent.name:
            return super().for_agent(agent)
        named = copy.copy(self)
        named.name = "agent"
        return named.for_agent(agent)

    def get_default_run_id(self) -> str | None:
        return runs.next_id(self.name) if self.in_durable_context else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        if not self.in_durable_context:
            return None
        runs.enter(run_id)  # this hook is called in the asyncio task that starts the run
        return conversation_id_from_run_id(run_id)

    async def for_run(self, ctx: RunContext[AgentDepsT]) -> AbstractCapability[AgentDepsT]:
        if self.in_durable_context:
            usage.note_durable_run(self.name)
            await runs.begin(self.name, ctx)
        return self

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await handler()
        token = _running.set(runs.find(ctx))
        try:
            with replay_scope():  # so the spans of replayed calls are not exported again
                return await super().wrap_run(ctx, handler=handler)
        finally:
            _running.reset(token)

    async def wrap_output_process(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        output_context: OutputContext,
        output: Any,
        handler: WrapOutputProcessHandler,
    ) -> Any:
        if not self.in_durable_context or not output_context.has_function or ctx.partial_output:
            return await handler(output)
        return await call_output_function(f"{self.name}__output", ctx, lambda: handler(output))

    async def durable_sleep(self, seconds: float) -> None:
        run = _running.get()
        name = f"{self.name}__sleep {run.calls.count('sleep')}"
        with run.held_up():
            await runs.task_context().sleep(run.named(name), max(seconds, 0))

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not self.in_durable_context or not requests.approvals:
            return None
        async with asyncio.TaskGroup() as group:
            answers = {
                call.tool_call_id: group.create_task(
                    self._ask(ctx, call, requests.metadata.get(call.tool_call_id))
                )
                for call in requests.approvals
            }
        return DeferredToolResults(approvals={key: it.result() for key, it in answers.items()})

    async def _ask(self, ctx: RunContext[AgentDepsT], call: ToolCallPart, note: object) -> bool:
        # The model's own arguments are in the journal, so every replay asks in the same words.
        prompt = f"Let {self.name} call {call.tool_name} with {_shown(call.args_as_dict())}?"
        if note:
            prompt += f"\nThe tool says: {_shown(note)}"
        run = runs.find(ctx)
        which = runs.fingerprint([run.tag, ctx.run_step, call.tool_call_id])
        name = f"approve {call.tool_name} [{which}]"
        with run.held_up():
            return await runs.task_context().wait_signal(name, bool, prompt=prompt)


async def _emitting(events: AsyncIterable[AgentStreamEvent]) -> AsyncIterator[AgentStreamEvent]:
    async for event in events:
        match event:
            case (
                PartStartEvent(part=TextPart(content=text))
                | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
            ):
                await emit_text(runs.task_context(), text)
        yield event


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
