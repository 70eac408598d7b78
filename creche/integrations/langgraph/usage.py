"""Charge the model calls that a node or a tool makes, and emit the text that they stream.

A model may call other models, and give their reply as its own. LangChain reports each of those
calls, and not which is inside which. So a call notes those that begin in its context while it is
under way, and does not charge or emit again what it has from them.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import sys
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextvars import ContextVar
from typing import Any
from uuid import UUID

import attrs
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages.ai import add_usage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.constants import TAG_NOSTREAM

import creche
from creche.integrations._model_steps import charge_tokens, emit_text, note_no_usage, price_of


@attrs.define(eq=False)
class _Call:
    #: LangChain's metadata, which names the provider and the model.
    called: Mapping[str, Any]
    #: The calls of one batch share this object.
    params: object
    emits: bool
    #: The latest call that was under way in its context when it began.
    outer: _Call | None = None
    inner: list[_Call] = attrs.field(factory=list)
    #: What the provider has reported so far: the usage, and the reply's metadata.
    used: Any = attrs.field(factory=dict)
    about: dict[str, Any] = attrs.field(factory=dict)
    streaming: bool = False
    #: Its text is in the task's stream, as its own or as that of an inner call.
    emitted: bool = False
    ended: bool = False

    @property
    def counts(self) -> tuple[int, int]:
        return self.used.get("input_tokens") or 0, self.used.get("output_tokens") or 0

    def begin_after(self, latest: _Call | None) -> None:
        while latest is not None and latest.ended:
            latest = latest.outer
        self.outer = latest
        if latest is not None and self.params is not None and latest.params is self.params:
            self.inner = latest.inner
            return
        # The reader of a stream shares its context, and may call a model between two chunks.
        while latest is not None and (latest.ended or (latest.streaming and not latest.inner)):
            latest = latest.outer
        if latest is not None:
            latest.inner.append(self)

    def repeats_inner(self) -> bool:
        """Whether it reports nothing but the usage of one inner call, or the sum of all."""
        counts = [call.counts for call in self.inner]
        total = sum(read for read, _ in counts), sum(written for _, written in counts)
        return bool(counts) and self.counts in (*counts, total, (0, 0))


_latest: ContextVar[_Call | None] = ContextVar("creche_langgraph_call", default=None)


class _Meter(BaseCallbackHandler):
    raise_error = run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_custom_event = True

    def __init__(self, ctx: creche.Context[Any], *, emit: bool) -> None:
        self._ctx = ctx
        self._emit = emit
        self._loop = asyncio.get_running_loop()
        self._in_order = asyncio.Lock()
        self._handed_over: list[concurrent.futures.Future[None]] = []
        self._under_way: dict[UUID, _Call] = {}

    def on_llm_start(self, *_: Any, run_id: UUID, **details: Any) -> None:
        _ask_openai_for_usage()
        emits = self._emit and TAG_NOSTREAM not in (details.get("tags") or ())
        call = _Call(details.get("metadata") or {}, details.get("invocation_params"), emits)
        call.begin_after(_latest.get())
        _latest.set(call)
        self._under_way[run_id] = call

    on_chat_model_start = on_llm_start

    async def on_llm_new_token(
        self, token: Any, *, run_id: UUID, chunk: Any = None, **_: Any
    ) -> None:
        if (call := self._under_way.get(run_id)) is None:
            return
        call.streaming = True
        if (message := getattr(chunk, "message", None)) is not None:
            # If the stream is cut off, LangChain may pass on none of this.
            call.about |= message.response_metadata
            if used := getattr(message, "usage_metadata", None):
                call.used = add_usage(call.used, used)
        if any(inner.emitted for inner in call.inner):
            call.emitted = True
        elif call.emits and (text := str(token if chunk is None else chunk.text)):
            call.emitted = True
            await self._do(emit_text(self._ctx, text))

    async def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if (call := self._under_way.pop(run_id, None)) is None:
            return
        # Alternative replies to one prompt each repeat the usage of the whole call.
        replies = (getattr(it, "message", None) for group in response.generations for it in group)
        reply: Any = next((it for it in replies if getattr(it, "usage_metadata", None)), None)
        call.about = {**(response.llm_output or {}), **(reply.response_metadata if reply else {})}
        call.used = reply.usage_metadata if reply else _usage_in(call.about.get("token_usage"))
        # A text model gives the usage of a whole batch with its first reply, and {} with the rest.
        await self._end(call, replied=call.about.get("token_usage") != {})

    async def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if (call := self._under_way.pop(run_id, None)) is None:
            return
        # A reply that does not fit its schema is paid for, and its error has the provider's words.
        groups = getattr(details.get("response"), "generations", ())
        for failed in (it.message for group in groups for it in group if hasattr(it, "message")):
            body = failed.response_metadata.get("body")
            if isinstance(body, dict) and (used := _usage_in(body.get("usage"))):
                call.used = used
                call.about = {"model_name": body.get("model"), **body}
        await self._end(call, replied=call.streaming)

    async def _end(self, call: _Call, *, replied: bool) -> None:
        call.ended = True
        # A cost of zero is how LangChain marks a reply from its cache.
        if call.used.get("total_cost") == 0 or call.repeats_inner():
            return
        model = call.about.get("model_name") or call.called.get("ls_model_name")
        if (total := call.used.get("total_tokens")) or any(call.counts):
            usd = price_of(
                model,
                *call.counts,
                provider=call.called.get("ls_provider"),
                tier=call.about.get("service_tier"),
                **_cached(call.used.get("input_token_details") or {}),
            )
            await self._do(charge_tokens(self._ctx, *call.counts, total=total, usd=usd))
        elif replied:
            await self._do(note_no_usage(self._ctx, model))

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

    async def finish(self) -> None:
        # LangChain ends a stream that its reader has left only when that is collected.
        for run_id, call in list(self._under_way.items()):
            if call.streaming:
                if call.used:  # otherwise a later node may yet read it as far as its usage
                    self._under_way.pop(run_id, None)
                await self._end(call, replied=True)
        if self._handed_over:
            await asyncio.shield(asyncio.gather(*map(asyncio.wrap_future, self._handed_over)))


def _usage_in(raw: object) -> dict[str, Any]:
    """LangChain's form of the usage that one of OpenAI's APIs gives."""
    if not isinstance(raw, Mapping) or not raw:
        return {}
    details = raw.get("prompt_tokens_details") or raw.get("input_tokens_details") or {}
    return {
        "input_tokens": raw.get("prompt_tokens") or raw.get("input_tokens"),
        "output_tokens": raw.get("completion_tokens") or raw.get("output_tokens"),
        "total_tokens": raw.get("total_tokens"),
        "input_token_details": {"cache_read": details.get("cached_tokens")},
    }


def _ask_openai_for_usage() -> None:
    """Make ``stream_usage=True`` the default of `ChatOpenAI` and its kin, in metered calls alone.

    With a ``base_url`` they ask for no usage. A callback is not given the model, so this wraps the
    class's method, once.
    """
    base: Any = getattr(
        sys.modules.get("langchain_openai.chat_models.base"), "BaseChatOpenAI", None
    )
    decide = getattr(base, "_should_stream_usage", None)
    if decide is None or hasattr(decide, "creche_wrapped"):
        return

    @functools.wraps(decide)
    def should_stream_usage(model: Any, *args: Any, **options: Any) -> Any:
        if _meter.get() is not None and model.stream_usage is None:
            model = model.model_copy(update={"stream_usage": True})
        return decide(model, *args, **options)

    vars(should_stream_usage)["creche_wrapped"] = True
    base._should_stream_usage = should_stream_usage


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
        await meter.finish()
