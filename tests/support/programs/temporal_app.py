"""Tasks for Temporal workers and, as a program, a host that spawns one and waits to be killed."""

import base64
import contextlib
import errno
import os
import sys
import threading
from pathlib import Path

import trio
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec

import creche


def note(folder: str, event: str) -> str:
    with open(Path(folder, "log"), "a") as log:
        print(event, os.getpid(), file=log)
    return event


async def gate(folder: str) -> None:
    while not await trio.Path(folder, "go").exists():  # noqa: ASYNC110 - another process opens it
        await trio.sleep(0.02)


def staged(name, **options):
    @creche.task(name=name, lane="far", **options)
    async def body(ctx, folder: str) -> str:
        note(folder, f"{name}:began")
        await ctx.step("first", note, folder, f"{name}:first")
        await ctx.progress(f"waiting in {os.getpid()}")
        try:
            await gate(folder)
        except trio.Cancelled:
            note(folder, f"{name}:stopped")
            raise
        await ctx.step("second", note, folder, f"{name}:second")
        return f"attempt {ctx.attempt} with {ctx.deps}"

    return body


once = staged("once")
resumed = staged("resumed", resume=True)
retried = staged("retried", retry=creche.Retry(2))


@creche.task(lane="far")
async def unstepped(ctx, folder: str) -> str:
    await ctx.progress("waiting")
    await gate(folder)
    return note(folder, "unstepped:ended")


@creche.task(lane="far", runtime="cli")
async def command(ctx) -> None:
    await creche.run_command(ctx, ["sh", "-c", "echo $$; exec sleep 100"], show_output=True)


def refuse(folder: str, event: str) -> None:
    raise OSError(errno.EAGAIN, note(folder, event))


def fail_at_first(folder: str, event: str, error: Exception) -> str:
    seen = Path(folder, "log").exists() and f"{event} " in Path(folder, "log").read_text()
    note(folder, event)
    if not seen:
        raise error
    return event


async def tell(ctx, folder: str, name: str, seen: object) -> None:
    """Leave what this run has seen, and wait to be killed unless the gate is open."""
    async with await trio.open_file(Path(folder, f"{name}.seen"), "a") as file:
        await file.write(f"{seen!r}\n")
    await ctx.progress("waiting")
    await gate(folder)


@creche.task(lane="far", resume=True)
async def eventful(ctx, folder: str) -> None:
    from anthropic.types import TextBlock

    async def stall(event: str) -> None:
        note(folder, event)
        await trio.sleep_forever()

    async def catch(name, fn, *args, **options):
        try:
            return await ctx.step(name, fn, *args, **options)
        except Exception as error:
            return type(error).__name__, getattr(error, "errno", None)

    def huge() -> str:
        return note(folder, "huge") * 1_000_000

    async def race(n: int) -> None:
        async def run() -> None:
            await turns[n].wait()
            note(folder, "race")

        await ctx.step("race", lambda _: run(), n)
        order.append(n)
        turns[n - 1].set()

    seen = {"error": await catch("refuse", refuse, folder, "refuse")}
    with trio.move_on_after(0.5) as scope:
        await ctx.step("stall", stall, "stall")
    seen["abandoned"] = scope.cancelled_caught
    order, turns = [], [trio.Event() for _ in range(4)]
    turns[3].set()
    async with trio.open_nursery() as nursery:
        for n in range(4):
            nursery.start_soon(race, n)
    seen["order"] = order
    block = await ctx.step("reply", lambda: TextBlock(type="text", text=note(folder, "reply")))
    seen["value"] = type(block).__name__, block.text
    seen["timeout"] = await catch("slow", stall, "slow", timeout=0.01)
    seen["thread"] = await ctx.step("thread", lambda: threading.get_native_id(), thread=True)
    seen["too large"] = await catch("huge", huge)
    await tell(ctx, folder, "eventful", seen)


@creche.task(lane="far", resume=True)
async def charge(ctx, folder: str, once: bool) -> str:
    async def pay() -> None:
        await tell(ctx, folder, f"charge-{once}", ctx.idempotency_key)

    try:
        await ctx.step("pay", pay, once=once)
    except creche.StepInterrupted:
        return "interrupted"
    return "paid"


@creche.task(lane="far", resume=True)
async def throttled(ctx, folder: str) -> str:
    error = creche.RetryAfter(3)
    return await ctx.step("call", fail_at_first, folder, "throttled", error, retry=creche.Retry(2))


@creche.task(lane="far", resume=True, retry=creche.Retry(2, backoff=3600))
async def redone(ctx, folder: str) -> int:
    with contextlib.suppress(OSError):
        await ctx.step("handled", refuse, folder, "handled")
    await ctx.step("kept", note, folder, "kept")
    await ctx.step("fatal", fail_at_first, folder, "fatal", creche.RetryAfter(0.01))
    await tell(ctx, folder, "redone", None)
    return ctx.attempt


@creche.task
async def double(ctx, folder: str, n: int) -> int:
    note(folder, f"double{n}")
    return 2 * n


@creche.task(lane="far", resume=True)
async def lead(ctx, folder: str) -> list[object]:
    """Spawns, asks twice under one name, and leaves what each run saw before the second answer."""
    handles = [await ctx.spawn(double(folder, n)) for n in range(3)]
    doubled = [await handle.result() async for handle in creche.as_completed(handles)]
    first = await ctx.wait_signal("ok", str, prompt="Delete the draft?")
    with open(Path(folder, "lead.seen"), "a") as file:  # noqa: ASYNC230
        print(repr([doubled, first]), file=file)
    return [sorted(doubled), first, await ctx.wait_signal("ok", str, prompt="Delete the book?")]


@creche.task(lane="far", resume=True)
async def reserving(ctx, folder: str) -> None:
    async def call() -> None:
        note(folder, "reserving")
        await gate(folder)

    await ctx.step("call", call, reserve={"usd": 1})


class Scrambler(PayloadCodec):
    """Stands for encryption. Like Temporal's samples, it passes on what it has not encoded."""

    async def encode(self, payloads):
        return [
            Payload(
                metadata={"encoding": b"scrambled"},
                data=base64.b64encode(p.SerializeToString()[::-1]),
            )
            for p in payloads
        ]

    async def decode(self, payloads):
        return [
            Payload.FromString(base64.b64decode(p.data)[::-1])
            if p.metadata["encoding"] == b"scrambled"
            else p
            for p in payloads
        ]


codec = Scrambler()
TASKS = [once, resumed, retried, unstepped, command, eventful, charge, throttled, redone]
TASKS += [double, lead, reserving]
app = {"tasks": TASKS, "deps": "the worker's deps"}


async def host(state, address, queue, folder):
    from creche.integrations import temporal

    async with (
        temporal.connect(address, queue=queue, worker_timeout=5) as far,
        creche.open_host(state, tasks=TASKS, lanes={"far": far}) as host,
    ):
        await host.session("s").spawn(once(folder))
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(host, *sys.argv[1:])
