"""What the framework adapters do alike in a model's step: admit it, charge it, emit its text."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, TypedDict

import creche

Reserve = Mapping[str, float | Decimal]


class Limits(TypedDict, total=False):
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
