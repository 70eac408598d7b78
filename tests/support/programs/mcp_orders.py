"""Definitions for ``creche mcp --app``, for the TypeScript client."""

from datetime import date
from typing import Literal

import attrs
import trio

import creche


@attrs.frozen
class Order:
    size: Literal["small", "large"]
    count: int
    day: date
    extras: list[Literal["milk", "sugar"]]
    prices: dict[str, float]
    note: str | None = None


@creche.task(resume=True)
async def order(ctx: creche.Context[None]) -> Order:
    return await ctx.wait_signal("order", Order, prompt="What will it be?")


@creche.task
async def endless(ctx: creche.Context[None]) -> None:
    await trio.sleep_forever()


@creche.task
async def fail(ctx: creche.Context[None]) -> None:
    raise creche.Failure("Out of beans.")


tasks = [order, endless, fail]
