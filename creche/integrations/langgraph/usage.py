"""Charge the model calls that a node or a tool makes, and emit the text that they stream."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
from collections.abc import AsyncIterator, Coroutine
from contextvars import ContextVar
from typing import Any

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

    async def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        if self._emit:
            await self._do(emit_text(self._ctx, str(token if chunk is None else chunk.text)))

    async def on_llm_end(self, response: LLMResult, **_: Any) -> None:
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
        cache = used.get("input_token_details", {})
        usd = price_of(
            about.get("model_name"),
            *counts,
            cache_read=cache.get("cache_read"),
            cache_write=cache.get("cache_creation"),
        )
        await self._do(charge_tokens(self._ctx, *counts, total=used.get("total_tokens"), usd=usd))

    async def on_llm_error(self, error: BaseException, **details: Any) -> None:
        if (partial := details.get("response")) is not None:
            await self.on_llm_end(partial)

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
