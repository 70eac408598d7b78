"""What the framework adapters do alike in a model's step: admit it, charge it, emit its text."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, TypedDict

import genai_prices

import creche

Reserve = Mapping[str, float | Decimal]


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


def price_of(
    model: object,
    input_tokens: int | None,
    output_tokens: int | None,
    *,
    cache_read: int | None = None,
    cache_write: int | None = None,
) -> Decimal | None:
    """A call's list price, if its model has one. The input includes the cached tokens."""
    try:
        used = genai_prices.Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=cache_read or None,
            cache_write_tokens=cache_write or None,
        )
        # A gateway's name for a model begins with its provider, as in "openai/gpt-4o".
        return genai_prices.calc_price(used, str(model).rpartition("/")[2]).total_price
    except (LookupError, ValueError):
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
