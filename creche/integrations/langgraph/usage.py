"""Charge the model calls that a node or a tool makes, and emit the text that they stream."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

import creche
from creche.integrations._model_steps import charge_tokens, emit_text, price_of


class _Meter(BaseCallbackHandler):
    raise_error = run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_custom_event = True

    def __init__(self, ctx: creche.Context[Any], *, emit: bool) -> None:
        self._ctx = ctx
        self._emit = emit
        self._loop = asyncio.get_running_loop()
        self._in_order = asyncio.Lock()
        self._handed_over: list[concurrent.futures.Future[None]] = []
        #: The provider and the model of each call that is under way.
        self._calls: dict[UUID, Mapping[str, Any]] = {}

    def on_llm_start(self, *_: Any, run_id: UUID, **details: Any) -> None:
        self._calls[run_id] = details.get("metadata") or {}

    on_chat_model_start = on_llm_start

    async def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        if self._emit:
            await self._do(emit_text(self._ctx, str(token if chunk is None else chunk.text)))

    async def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        called = self._calls.pop(run_id, {})
        # Alternative replies to one prompt each repeat the usage of the whole call.
        replies = (getattr(it, "message", None) for group in response.generations for it in group)
        reply: Any = next((it for it in replies if getattr(it, "usage_metadata", None)), None)
        about = {**(response.llm_output or {}), **(reply.response_metadata if reply else {})}
        if reply is None:  # a model for plain text
            used = about.get("token_usage") or {}
            counts = used.get("prompt_tokens"), used.get("completion_tokens")
        elif (used := reply.usage_metadata).get("total_cost") == 0:
            return  # that is how LangChain marks a reply from its cache
        else:
            counts = used.get("input_tokens"), used.get("output_tokens")
        usd = price_of(
            about.get("model_name") or called.get("ls_model_name"),
            *counts,
            provider=called.get("ls_provider"),
            tier=about.get("service_tier"),
            **_cached(used.get("input_token_details") or {}),
        )
        await self._do(charge_tokens(self._ctx, *counts, total=used.get("total_tokens"), usd=usd))

    async def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if (partial := details.get("response")) is not None:
            await self.on_llm_end(partial, run_id=run_id)

    async def _do(self, call: Coroutine[Any, Any, None]) -> None:
        if asyncio.get_running_loop() is self._loop:
            await call
        else:
            # A blocking `invoke` runs this on a loop of its own. It may be blocking the task's
            # loop meanwhile, so it cannot wait for it.
            future = asyncio.run_coroutine_threadsafe(self._in_turn(call), self._loop)
            self._handed_over.append(future)

    async def _in_turn(self, call: Coroutine[Any, Any, None]) -> None:
        with contextlib.closing(call):
            async with self._in_order:
                await call

    async def wait_handed_over(self) -> None:
        if self._handed_over:
            await asyncio.shield(asyncio.gather(*map(asyncio.wrap_future, self._handed_over)))


def _cached(details: Mapping[str, Any]) -> dict[str, Any]:
    def count(ending: str) -> int:
        # OpenAI's keys begin with the service tier, as in "flex_cache_read".
        return sum(n for key, n in details.items() if key.endswith(ending) and isinstance(n, int))

    # Anthropic's writes are given by lifetime, and "cache_creation" may then be zero.
    brief, long = count("ephemeral_5m_input_tokens"), count("ephemeral_1h_input_tokens")
    return {
        "cache_read": count("cache_read"),
        "cache_write": max(count("cache_creation"), brief + long),
        "cache_write_1h": long,
    }


# Unlike a callback in the graph's config, this reaches a call that passes callbacks of its own.
_meter: ContextVar[_Meter | None] = ContextVar("creche_langgraph_meter", default=None)
register_configure_hook(_meter, inheritable=False)


@contextlib.asynccontextmanager
async def metered(ctx: creche.Context[Any], *, emit: bool) -> AsyncIterator[None]:
    """Use it inside a step, which then ends only after its charges."""
    token = _meter.set(meter := _Meter(ctx, emit=emit))
    try:
        yield
    finally:
        _meter.reset(token)
        await meter.wait_handed_over()
