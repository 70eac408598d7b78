"""Run each of pydantic-ai's durable operations as a step, which stores only its own result."""

from __future__ import annotations

import copy
import dataclasses
import functools
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pydantic_ai import RunContext, RunUsage, ToolCallPart
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BoundDurableOperation,
    CacheIdentity,
    CapabilityOperationId,
    CapabilityOperationParams,
    DurableOperation,
    DurableOperationId,
    DynamicToolsetCallToolParams,
    JournalCallableOperationBackend,
    ModelCompactMessagesId,
    ModelRequestId,
    ModelRequestParams,
    RoleBasedOperationConfig,
    ToolsetCallToolParams,
    record_durable_unit,
)

import creche
from creche.integrations._model_steps import StepLimits
from creche.integrations.pydantic_ai import runs, usage

Params = TypeVar("Params")
Wire = TypeVar("Wire")
Result = TypeVar("Result")

_TOOL_CALLS = (ToolsetCallToolParams, DynamicToolsetCallToolParams)
_MODEL_CALLS = (ModelRequestId, ModelCompactMessagesId)
_USED = "delegated_usage"
#: Stands for an output that cannot be stored, and whose function was charged for a plain agent.
_PAID_FOR = "paid for"


class AgentSteps(JournalCallableOperationBackend[None]):
    def __init__(self, agent_name: str, default_model_id: str | None, limits: StepLimits) -> None:
        self._limits = limits
        config = RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None)
        super().__init__(agent_name=agent_name, default_model_id=default_model_id, config=config)

    def bind(
        self, operation: DurableOperation[Params, Wire, Result]
    ) -> BoundDurableOperation[Params, Wire, Result]:
        if isinstance(kind := operation.operation_id, (*_MODEL_CALLS, CapabilityOperationId)):
            call = usage.call_model if isinstance(kind, _MODEL_CALLS) else usage.call_capability
            charged = functools.partial(call, operation.handler)
            operation = dataclasses.replace(operation, handler=charged)
        return super().bind(dataclasses.replace(operation, cache_identity=_Whole()))

    def execution_attempt(self) -> int:
        return runs.task_context().attempt

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[Any, ...],
        config: None,
    ) -> object:
        [params] = cache_key
        ctx: RunContext[Any] = getattr(params, "run_context", None) or params.ctx
        run, executed = runs.find(ctx), False
        place = f"{ctx.run_step} {ctx.tool_call_id}"
        asked = runs.fingerprint(_what_is_asked(params))
        place += f" {run.calls.count(name, place, asked)}"

        async def call(*inputs: object) -> Any:
            nonlocal executed
            executed = True
            if isinstance(params, _TOOL_CALLS):
                return await _call_tool(body, ctx)
            return await body()

        limits: StepLimits = self._limits if isinstance(operation_id, _MODEL_CALLS) else {}
        try:
            with run.held_up():
                stored = await runs.task_context().step(
                    run.named(name), call, place, asked, returns=Any, **limits
                )
        finally:
            record_durable_unit(executed=executed)
        if isinstance(params, _TOOL_CALLS) and (used := stored.pop(_USED, None)):
            ctx.usage.incr(JSON_CODEC.load(RunUsage, used))
        return stored


async def _call_tool(body: Callable[[], Awaitable[Any]], ctx: RunContext[Any]) -> Any:
    """Keep what the tool adds to ``ctx.usage`` with its result, since a replay does not call it.

    ``ctx`` is this call's own. Its usage is shared with parallel calls, so the tool gets a copy.
    """
    shared = ctx.usage
    before, ctx.usage = copy.copy(shared), copy.copy(shared)
    try:
        async with usage.charging_delegates(ctx.usage):
            result = await body()
    finally:
        after, ctx.usage = ctx.usage, shared
    return (
        result if after == before else {**result, _USED: JSON_CODEC.dump(RunUsage, after - before)}
    )


async def call_output_function(
    name: str, ctx: RunContext[Any], body: Callable[[], Awaitable[Any]]
) -> Any:
    """It has effects as a tool does, but pydantic-ai makes no durable operation of it."""
    task, run, live = runs.task_context(), runs.find(ctx), []
    place = f"{ctx.run_step} {ctx.tool_call_id}"
    place += f" {run.calls.count(name, place)}"

    async def call() -> Any:
        before = copy.copy(ctx.usage)
        async with usage.charging_delegates(ctx.usage) as durable:
            live.append(await body())
        if creche.is_storable(live[0]):
            return live[0], JSON_CODEC.dump(RunUsage, ctx.usage - before)
        return _PAID_FOR if ctx.usage != before and not durable else None

    with run.held_up():
        stored = await task.step(run.named(name), lambda _: call(), place, returns=Any)
        if stored == _PAID_FOR and not live:
            # Each replay pays anew, so it makes a step of its own and passes over those of others.
            again = run.named(f"{name} again {runs.fingerprint(place)}")
            await task.recall(again)
            await task.step(f"{again} {uuid.uuid4().hex[:8]}", lambda: call(), returns=Any)
    if live:
        return live[0]
    if stored is None:
        return await body()
    ctx.usage.incr(JSON_CODEC.load(RunUsage, stored[1]))
    return stored[0]


class _Whole(CacheIdentity[Any]):
    """Gives `AgentSteps.execute` an operation's parameters, which always have its run's context."""

    def project(self, params: Any) -> tuple[object, ...]:
        return (params,)


def _what_is_asked(params: object) -> object:
    if isinstance(params, ModelRequestParams):
        return runs.latest(params.messages)
    if isinstance(params, _TOOL_CALLS):
        # Match by the arguments as the model sent them. The validated ones may hold an iterator, or
        # a default that differs each time.
        ctx = params.ctx
        said = (part for message in ctx.messages[-2:] for part in message.parts)
        calls = (part for part in said if isinstance(part, ToolCallPart))
        sent = [call.args for call in calls if call.tool_call_id == ctx.tool_call_id]
        return params.name, sent, ctx.tool_call_approved
    if isinstance(params, CapabilityOperationParams):
        return params.arguments
    return getattr(params, "call", None)  # of a workspace
