"""Measure what a task costs in a Temporal lane, and print the table of docs/temporal.md.

    python benchmarks/temporal.py

It starts a development server, with its database in memory, and one worker, so it needs
`temporal` on PATH. Run it on an otherwise idle machine.
"""

import contextlib
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import trio

import creche
from creche.integrations import temporal

STEPS, BURST, CHILDREN = 200, 200, 20


@creche.task
async def empty(ctx: creche.Context[None]) -> None:
    pass


@creche.task(resume=True)
async def stepping(ctx: creche.Context[None]) -> float:
    began = time.perf_counter()
    for _ in range(STEPS):
        await ctx.step("nothing", int)
    return (time.perf_counter() - began) / STEPS


@creche.task(resume=True)
async def delegating(ctx: creche.Context[None]) -> float:
    began = time.perf_counter()
    for _ in range(CHILDREN):
        await (await ctx.spawn(empty())).result()
    return (time.perf_counter() - began) / CHILDREN


@creche.task
async def endless(ctx: creche.Context[None]) -> None:
    await ctx.progress("begun")
    await trio.sleep_forever()


TASKS: list[creche.Definition[None, ..., object]] = [empty, stepping, delegating, endless]


async def timed(work: Callable[[], Awaitable[object]]) -> float:
    began = time.perf_counter()
    await work()
    return time.perf_counter() - began


async def measure(chat: creche.Session[None], lane: str) -> list[str]:
    async def one() -> None:
        await (await chat.spawn(empty(), lane=lane)).result()

    async def burst() -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(BURST):
                nursery.start_soon(one)

    async def cancel() -> float:
        handle = await chat.spawn(endless(), lane=lane)
        while (record := await chat.get(handle.id)) and not record.progress_summary:  # noqa: ASYNC110
            await trio.sleep(0.01)
        return await timed(handle.cancel)

    await one()  # until the worker is up
    alone = statistics.median([await timed(one) for _ in range(50)])
    step = await (await chat.spawn(stepping(), lane=lane)).result()
    child = await (await chat.spawn(delegating(), lane=lane)).result()
    rate = BURST / await timed(burst)
    stop = statistics.median([await cancel() for _ in range(5)])
    return [
        f"{alone * 1e3:,.1f} ms",
        f"{rate:,.0f}/s",
        f"{step * 1e3:,.1f} ms",
        f"{child * 1e3:,.1f} ms",
        f"{stop * 1e3:,.1f} ms",
    ]


async def main(state_dir: Path, address: str) -> None:
    async with (
        temporal.connect(address) as far,
        creche.open_host(state_dir, tasks=TASKS, lanes={"far": far}) as host,
    ):
        columns = [await measure(host.system("bench"), lane) for lane in ("default", "far")]
    rows = (
        "An empty task, from spawn to result",
        f"{BURST} empty tasks at once",
        "A step",
        "An empty local child, from spawn to result",
        "A cancel",
    )
    print("| | Local lane | Temporal lane |\n|---|---|---|")
    for cells in zip(rows, *columns, strict=True):
        print("|", " | ".join(cells), "|")


@contextlib.contextmanager
def running(*argv: str) -> Iterator[subprocess.Popen[bytes]]:
    process = subprocess.Popen(argv, cwd=Path(__file__).parent, stdout=subprocess.PIPE)
    with process, contextlib.ExitStack() as stack:
        stack.callback(process.terminate)
        yield process


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    serve = f"temporal server start-dev --headless --log-level never --ip {host} --port {port}"
    work = f"-m creche worker --app temporal:TASKS --temporal {host}:{port} --state-dir"
    with tempfile.TemporaryDirectory() as folder, running(*serve.split()) as server:
        assert server.stdout is not None
        server.stdout.readline()
        with running(sys.executable, *work.split(), folder):
            trio.run(main, Path(folder, "host"), f"{host}:{port}")
