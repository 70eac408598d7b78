"""The measurements of `agent_work.py`, for DBOS on SQLite.

    python agent_work_dbos.py NAME DIRECTORY TUNED [NUMBER...]

With 0 for TUNED it has its default settings, and with 1 those of `peers.py`.
"""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path

from conversations import TURNS, Line, Stopwatch, Ticker, converse, large_value, scripted_model
from dbos import DBOS
from peers import DBOS_POLL_S, configure_dbos, require

Figures = dict[str, float]


async def agent_loop(tasks: int, at_once: int, blocks: int, sdk: int, fresh: int = 0) -> Figures:
    model = DBOS.step()(scripted_model(blocks, sdk=bool(sdk), fresh=bool(fresh)))

    @DBOS.workflow()
    async def agent() -> int:
        return await converse(model, TURNS)

    async def run(count: int) -> None:
        for _ in range(count):
            handle = await DBOS.start_workflow_async(agent)
            require(await handle.get_result() == TURNS * blocks, "wrong result")

    DBOS.launch()
    await run(1)
    watch = Stopwatch()
    await asyncio.gather(*(run(len(range(n, tasks, at_once))) for n in range(at_once)))
    return watch.each("step", tasks * TURNS)


async def run_twice(body: Callable[[str], Awaitable[None]]) -> None:
    """Run a workflow, and then a fork that replays all of it. It is told which run it is."""
    names = ["first", "replay"]

    @DBOS.workflow()
    async def twice() -> None:
        await body(names.pop(0))

    DBOS.launch()
    first = await DBOS.start_workflow_async(twice)
    await first.get_result()
    fork = await DBOS.fork_workflow_async(first.workflow_id, sys.maxsize)
    await fork.get_result(polling_interval_sec=10 * DBOS_POLL_S)


async def replayed(work: Callable[[], Awaitable[int]], count: int, expected: int) -> Figures:
    """Only the body is timed, so the fork's copying and its time in a queue do not count."""
    figures = {}

    async def body(name: str) -> None:
        watch = Stopwatch()
        require(await work() == expected, "wrong result")
        figures.update(watch.each(name, count))

    await run_twice(body)
    return figures


async def replay(steps: int, blocks: int, sdk: int) -> Figures:
    model = DBOS.step()(scripted_model(blocks, sdk=bool(sdk)))
    return await replayed(lambda: converse(model, steps), steps, steps * blocks)


async def fan_out(children: int) -> Figures:
    @DBOS.workflow()
    async def noop() -> int:
        return 1

    async def work() -> int:
        handles = [await DBOS.start_workflow_async(noop) for _ in range(children)]
        return sum([await handle.get_result() for handle in handles])

    return await replayed(work, children, children)


async def large(one_string: int) -> Figures:
    """Only as a step's value."""
    value, ticker, figures = large_value(one_string=bool(one_string)), Ticker(), {}

    @DBOS.step()
    async def load() -> list[Line]:
        return value

    async def body(name: str) -> None:
        ticking = asyncio.create_task(ticker.run(asyncio.sleep))
        await asyncio.sleep(0)
        require((await load())[-1] == value[-1], "wrong value")
        await asyncio.sleep(0.005)
        ticking.cancel()
        figures.update(ticker.take("step" if name == "first" else name))

    await run_twice(body)
    return figures


async def emit(tasks: int, chunks: int) -> Figures:
    @DBOS.step()
    async def say() -> None:
        for number in range(chunks):
            await DBOS.write_stream_async("out", f" token{number}")

    @DBOS.workflow()
    async def talker() -> None:
        await say()

    DBOS.launch()
    watch = Stopwatch()
    for handle in [await DBOS.start_workflow_async(talker) for _ in range(tasks)]:
        await handle.get_result()
    return watch.each("chunk", tasks * chunks)


WORKLOADS: dict[str, Callable[..., Coroutine[None, None, Figures]]] = {
    workload.__name__: workload for workload in (agent_loop, replay, fan_out, large, emit)
}


if __name__ == "__main__":
    name, directory, tuned, *numbers = sys.argv[1:]
    Path(directory).mkdir(parents=True)
    configure_dbos(Path(directory, "peer.db").resolve(), stock=tuned == "0")
    try:
        print(json.dumps(asyncio.run(WORKLOADS[name](*map(int, numbers)))))
    finally:
        DBOS.destroy()
