"""One measurement of creche on an agent's work, printed as a line of JSON.

    python agent_work.py NAME DIRECTORY [NUMBER...]

`agent_work_dbos.py` has the same ones for DBOS. All settings are the defaults.
"""

from __future__ import annotations

import functools
import json
import random
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import trio
from conversations import TURNS, Line, Stopwatch, Ticker, converse, large_value, scripted_model
from peers import require
from workloads import SESSION, Figures, noop, repeat

import creche

Context = creche.Context[object]
TWICE = creche.Retry(2, backoff=0)


class Again(Exception):
    """Fails a first attempt once its work is done, so that the second replays all of it."""


async def agent_loop(
    state: Path, tasks: int, at_once: int, blocks: int, sdk: int, fresh: int = 0
) -> Figures:
    model = scripted_model(blocks, sdk=bool(sdk), fresh=bool(fresh))

    @creche.task(resume=True)
    async def agent(ctx: Context) -> int:
        return await converse(functools.partial(ctx.step, "model", model), TURNS)

    async with creche.open_host(state, tasks=[agent]) as host:

        async def run() -> None:
            handle = await host.session(SESSION).spawn(agent(), notify="silent")
            require(await handle.result() == TURNS * blocks, "wrong result")

        await run()
        watch = Stopwatch()
        await repeat(tasks, run, at_once)
        return watch.each("step", tasks * TURNS)


async def replayed(
    state: Path, work: Callable[[Context], Awaitable[int]], count: int, expected: int
) -> Figures:
    """Time a body's first run, and then from its failure to the end of its replay."""
    figures, watch = {}, Stopwatch()

    @creche.task(resume=True, retry=TWICE)
    async def twice(ctx: Context) -> None:
        require(await work(ctx) == expected, "wrong result")
        figures.update(watch.each("first" if ctx.attempt == 1 else "replay", count))
        watch.restart()
        if ctx.attempt == 1:
            raise Again

    async with creche.open_host(state, tasks=[twice, noop]) as host:
        watch.restart()
        await (await host.session(SESSION).spawn(twice(), notify="silent")).result()
    require(len(figures) == 4, "the first attempt failed")
    return figures


async def replay(state: Path, steps: int, blocks: int, sdk: int) -> Figures:
    model = scripted_model(blocks, sdk=bool(sdk))

    async def work(ctx: Context) -> int:
        return await converse(functools.partial(ctx.step, "model", model), steps)

    return await replayed(state, work, steps, steps * blocks)


async def fan_out(state: Path, children: int) -> Figures:
    async def work(ctx: Context) -> int:
        return sum(await creche.gather([await ctx.spawn(noop()) for _ in range(children)]))

    return await replayed(state, work, children, children)


async def large(state: Path, one_string: int) -> Figures:
    """The loop's longest stall while 15 MiB goes each way that a value can."""
    value, ticker = large_value(one_string=bool(one_string)), Ticker()
    figures: Figures = {}

    async def load() -> list[Line]:
        return value

    async def note(name: str, got: list[Line]) -> None:
        require(len(got) == len(value) and got[-1] == value[-1], f"wrong {name}")
        await trio.sleep(0.005)
        figures.update(ticker.take(name))

    @creche.task(resume=True, retry=TWICE)
    async def step(ctx: Context) -> None:
        await note("step" if ctx.attempt == 1 else "replay", await ctx.step("load", load))
        if ctx.attempt == 1:
            raise Again

    @creche.task
    async def argument(ctx: Context, lines: list[Line]) -> None:
        await note("argument", lines)

    @creche.task
    async def result(ctx: Context) -> list[Line]:
        return value

    @creche.task
    async def report(ctx: Context) -> str:
        return value[0].content

    @creche.task(resume=True)
    async def signal(ctx: Context) -> None:
        await note("signal", await ctx.wait_signal("lines", list[Line]))

    tasks: list[Any] = [step, argument, result, report, signal]
    async with creche.open_host(state, tasks=tasks) as host, trio.open_nursery() as nursery:
        spawn = functools.partial(host.session(SESSION).spawn, notify="silent")
        nursery.start_soon(ticker.run, trio.sleep)
        await (await spawn(step())).result()
        await (await spawn(argument(value))).result()
        if one_string:  # Text is the task's summary too.
            await note("result", [Line("user", await (await spawn(report())).result())])
        else:
            await note("result", await (await spawn(result())).result())
        waiting = await spawn(signal())
        # A signal carries the names of its classes, which leaves room for fewer of them.
        value = value[:150_000]
        await host.signal(waiting.id, "lines", value)
        await waiting.result()
        nursery.cancel_scope.cancel()
    return figures


async def emit(state: Path, tasks: int, chunks: int, in_asyncio: int) -> Figures:
    """The time for each chunk, until all are durable; and then to read one task's."""

    @creche.task(resume=True, loop="asyncio" if in_asyncio else "trio")
    async def talker(ctx: Context, count: int) -> None:
        async def say() -> None:
            for number in range(count):
                await ctx.emit(f" token{number}")

        await ctx.step("say", say)

    async with creche.open_host(state, tasks=[talker]) as host:
        spawn = functools.partial(host.session(SESSION).spawn, notify="silent")
        await (await spawn(talker(1))).result()
        watch = Stopwatch()
        await creche.gather(handles := [await spawn(talker(chunks)) for _ in range(tasks)])
        figures = watch.each("chunk", tasks * chunks)
        watch.restart()
        require(len([chunk async for chunk in handles[0].stream()]) == chunks, "chunks were lost")
        return figures | watch.each("read", chunks)


async def chunk_delay(state: Path, tasks: int, chunks: int) -> Figures:
    """From ``emit`` to a reader in the same host, with each task at 50 tokens a second."""
    delays: list[float] = []

    @creche.task
    async def talker(ctx: Context) -> None:
        for _ in range(chunks):
            await trio.sleep(random.uniform(0, 0.04))
            await ctx.emit(time.perf_counter())

    async with creche.open_host(state, tasks=[talker]) as host:

        async def follow() -> None:
            async for chunk in (await host.session(SESSION).spawn(talker())).stream():
                delays.append((time.perf_counter() - chunk.value) * 1000)

        await repeat(tasks, follow, tasks)
    delays.sort()
    return {"p50_ms": delays[len(delays) // 2], "p99_ms": delays[len(delays) * 99 // 100]}


async def controlled(state: Path, tasks: int, at_once: int, blocks: int) -> Figures:
    """A step of `agent_loop` as it is, with a charge, with a rate, and with both in a budget."""
    model = scripted_model(blocks, sdk=False)

    @creche.task(resume=True)
    async def agent(ctx: Context, how: str) -> int:
        async def charged(messages: Any) -> Any:
            await ctx.charge(usd=0.003, tokens=1200)
            return await model(messages)

        call = functools.wraps(model)(charged) if how in ("charge", "all") else model
        rate = "api" if how in ("rate", "all") else None
        reserve = {"usd": 0.01} if how == "all" else None
        step = functools.partial(ctx.step, "model", call, rate=rate, reserve=reserve)
        return await converse(step, TURNS)

    figures, rates = {}, {"api": creche.Rate(1_000_000, per=60)}
    async with creche.open_host(state, tasks=[agent], rates=rates) as host:

        async def run(how: str) -> None:
            budget = {"usd": 5} if how == "all" else None
            handle = await host.session(SESSION).spawn(agent(how), notify="silent", budget=budget)
            require(await handle.result() == TURNS * blocks, "wrong result")

        await repeat(at_once, functools.partial(run, "all"), at_once)
        for how in ("plain", "charge", "rate", "all"):
            watch = Stopwatch()
            await repeat(tasks, functools.partial(run, how), at_once)
            figures.update(watch.each(how, tasks * TURNS))
    return figures


WORKLOADS: dict[str, Callable[..., Awaitable[Figures]]] = {
    workload.__name__: workload
    for workload in (agent_loop, replay, fan_out, large, emit, chunk_delay, controlled)
}

if __name__ == "__main__":
    name, directory, *numbers = sys.argv[1:]
    print(json.dumps(trio.run(WORKLOADS[name], Path(directory), *map(int, numbers))))
