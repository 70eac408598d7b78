"""Charge what pydantic-ai says that a step has used."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextvars import ContextVar
from decimal import Decimal
from typing import Any

from pydantic_ai import ModelResponse, RequestUsage, RunUsage
from pydantic_ai._model_request_attempts import carried_attempts, carried_partial_response
from pydantic_ai.exceptions import FallbackExceptionGroup
from pydantic_ai.models._streamed_before_failing import streamed_before_failing

from creche.integrations._model_steps import charge_tokens, note_no_usage, warn_unpriced
from creche.integrations.pydantic_ai import runs

#: In a block of `charging_delegates`: the durable runs that it has begun, which charge themselves.
_durable_runs: ContextVar[list[str]] = ContextVar("creche_durable_runs")
#: In `call_model`: what the provider had sent of a response that the call does not return.
_cut_off: ContextVar[list[ModelResponse]] = ContextVar("creche_cut_off")
#: The providers of pydantic-ai's scripted models, which have no price.
_SCRIPTED = (None, "function", "test")


async def call_model(handler: Callable[[Any], Awaitable[Any]], params: Any) -> Any:
    cut_off = list[ModelResponse]()
    token = _cut_off.set(cut_off)
    try:
        result = await handler(params)
    except (Exception, asyncio.CancelledError) as error:
        attempts = (
            error.attempts if isinstance(error, FallbackExceptionGroup) else carried_attempts(error)
        )
        await _charge(attempt.usage for attempt in attempts)
        partial = streamed_before_failing(error) or carried_partial_response(error)
        # An error carries no response if it is a cancel, or if it came before the first event.
        if partial is None and cut_off and not attempts:
            partial = cut_off[-1]
        if partial is not None:
            await _charge_response(partial, params, replied=isinstance(error, Exception))
        raise
    finally:
        _cut_off.reset(token)
    # A streamed request may give its response inside a record.
    await _charge_response(getattr(result, "response", result), params)
    return result


async def call_capability(handler: Callable[[Any], Awaitable[Any]], params: Any) -> Any:
    """A capability's operation may run an agent, as a tool may: to sum up a history, for one."""
    if _durable_runs.get(None) == []:
        return await handler(params)  # the tool or operation around it will charge
    # The run's usage is shared with parallel calls, so the operation gets a copy.
    shared, ctx = params.run_context.usage, copy.copy(params.run_context)
    before, ctx.usage = copy.copy(shared), copy.copy(shared)
    try:
        async with charging_delegates(ctx.usage):
            return await handler(dataclasses.replace(params, run_context=ctx))
    finally:
        shared.incr(ctx.usage - before)


def note_cut_off(response: ModelResponse) -> None:
    _cut_off.get([]).append(response)


def note_durable_run(agent: str) -> None:
    _durable_runs.get([]).append(agent)


@contextlib.asynccontextmanager
async def charging_delegates(usage: RunUsage) -> AsyncIterator[list[str]]:
    """Charge what the block adds to ``usage``, as an agent with no `Durability` does.

    It gives the names of the durable agents that the block runs. With any, it charges nothing.
    """
    before, durable = copy.copy(usage), list[str]()
    token = _durable_runs.set(durable)
    try:
        yield durable
    finally:
        _durable_runs.reset(token)
        if not durable:
            await _charge([usage - before])


async def _charge_response(response: ModelResponse, params: Any, *, replied: bool = True) -> None:
    used = _priced(response)
    # Each poll of a suspended response reports all that the response has used so far.
    polled = next(iter(getattr(params, "messages", [])[-1:]), None)
    again = (
        isinstance(polled, ModelResponse)
        and polled.provider_response_id is not None
        and polled.provider_response_id == response.provider_response_id
    )
    if again and isinstance(polled, ModelResponse):
        used -= _priced(polled)
    await _charge([used, *(attempt.usage for attempt in response.failed_attempts or ())])
    if response.provider_name in _SCRIPTED:
        return
    if not response.usage.total_tokens:
        if replied and response.parts and response.state != "suspended":
            await note_no_usage(runs.task_context(), response.model_name)
    elif used.cost is None and not again:
        warn_unpriced(response.model_name, response.provider_name)


def _priced(response: ModelResponse) -> RunUsage:
    """The run prices a response only after its step."""
    used = RunUsage()
    used.incr(response.usage)
    if used.cost is None and response.model_name:
        with contextlib.suppress(Exception):  # the reply is paid for, and must not be lost
            used.cost = response.cost().total_price
    return used


async def _charge(parts: Iterable[RequestUsage | RunUsage | None]) -> None:
    used = [part for part in parts if part is not None]
    await charge_tokens(
        runs.task_context(),
        sum(part.input_tokens for part in used),
        sum(part.output_tokens for part in used),
        usd=sum((part.cost or Decimal() for part in used), Decimal()),
    )
