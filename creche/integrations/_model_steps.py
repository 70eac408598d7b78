"""What the framework adapters do alike in a model's step: admit it, charge it, emit its text."""

from __future__ import annotations

import contextlib
import functools
import logging
import weakref
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, TypedDict

import genai_prices

import creche

logger = logging.getLogger("creche")

Reserve = Mapping[str, float | Decimal]

#: How the names of providers that run on the user's own machines begin.
_LOCAL = ("ollama", "lm_studio", "hosted_vllm")


class StepLimits(TypedDict, total=False):
    """Options of `Context.step`."""

    rate: str | None
    reserve: Reserve | None


async def charge_tokens(
    ctx: creche.Context[Any],
    input_tokens: int | None,
    output_tokens: int | None,
    *,
    total: int | None = None,
    usd: Decimal | None = None,
) -> None:
    """Providers leave out counts, and some count tokens in the ``total`` alone."""
    read, written = input_tokens or 0, output_tokens or 0
    tokens = max(total or 0, read + written)
    counts = {"tokens": tokens, "input_tokens": read, "output_tokens": written, "usd": usd}
    if spent := {unit: amount for unit, amount in counts.items() if amount and amount > 0}:
        with _unless_remote_refuses(ctx):
            await ctx.charge(**spent)


_noted = weakref.WeakKeyDictionary[creche.Context[Any], set[str]]()


async def note_no_usage(ctx: creche.Context[Any], model: object) -> None:
    """Say in the task's history, once for each model, that its total is too low."""
    noted = _noted.setdefault(ctx, set())
    if isinstance(model, str) and model not in noted:
        noted.add(model)
        await ctx.progress(f"A reply from {model} reported no usage, so it was not charged.")


def warn_unpriced(model: object, provider: str | None) -> None:
    if isinstance(model, str) and not _is_local(model, provider):
        _warn_unpriced_once(model)


@functools.lru_cache(maxsize=256)
def _warn_unpriced_once(model: str) -> None:
    logger.warning(
        "no price is known for the model %r, so a usd budget does not hold its calls; "
        "cap tokens too",
        model,
    )


def _is_local(model: str, provider: str | None) -> bool:
    gateway, _, rest = model.partition("/")
    return (provider or "").startswith(_LOCAL) or (bool(rest) and gateway.startswith(_LOCAL))


def price_of(
    model: object,
    input_tokens: int | None,
    output_tokens: int | None,
    *,
    provider: str | None = None,
    url: object = None,
    tier: object = None,
    cache_read: int | None = None,
    cache_write: int | None = None,
    cache_write_1h: int | None = None,
) -> Decimal | None:
    """A call's list price, if its model has one. ``cache_write`` includes ``cache_write_1h``."""
    name = str(model)
    # A gateway's name for a model begins with its provider, as in "openai/gpt-4o".
    gateway, _, rest = name.partition("/")
    if _is_local(name, provider):
        return None
    read, cached = input_tokens or 0, (cache_read or 0) + (cache_write or 0)
    counts = {
        # Some providers leave the cached tokens out of the input.
        "input_tokens": read if cached <= read else read + cached,
        "output_tokens": output_tokens,
        "cache_read_tokens": cache_read or None,
        "cache_write_tokens": cache_write or None,
        "cache_write_1h_tokens": cache_write_1h or None,
    }
    about = {"service_tier": tier} if isinstance(tier, str) else None
    # Sellers of one model differ in price, so its maker's is the last resort.
    sellers: list[tuple[str, dict[str, Any]]] = [
        (name, {"provider_api_url": url and str(url)}),
        (name, {"provider_id": provider}),
        (rest, {"provider_id": gateway}),
        (name.rpartition("/")[2], {}),
    ]
    for known_as, seller in sellers:
        if known_as and all(seller.values()):
            with contextlib.suppress(Exception):  # the reply is paid for, and must not be lost
                used = genai_prices.Usage(**counts)
                price = genai_prices.calc_price(used, known_as, price_context=about, **seller)
                return Decimal(price.total_price)
    warn_unpriced(model, provider)
    return None


async def emit_text(ctx: creche.Context[Any], text: str) -> None:
    if text and not ctx.remote:
        await ctx.emit(text)


@contextlib.contextmanager
def _unless_remote_refuses(ctx: creche.Context[Any]) -> Iterator[None]:
    """A lane that carries no charges takes no task under a budget, so none is evaded."""
    try:
        yield
    except creche.InvalidInput:
        if not ctx.remote:
            raise
