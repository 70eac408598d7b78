"""Tasks and a server that the tests of the web page share."""

import contextlib
import socket

import hypercorn.trio
import trio

import creche

TYPES = {"bool": bool, "text": str, "none": None, "int": int}


@creche.task(resume=True)
async def ask(ctx, kind: str = "bool", times: int = 1, prompt: str = "Go on?") -> str:
    return repr([await ctx.wait_signal("go", TYPES[kind], prompt=prompt) for _ in range(times)])


@creche.task(resume=True)
async def ask_all(ctx, *prompts: str) -> dict[str, str]:
    answers = {}

    async def one(prompt):
        answers[prompt] = await ctx.wait_signal("go", str, prompt=prompt)

    async with trio.open_nursery() as nursery:
        for prompt in prompts:
            nursery.start_soon(one, prompt)
    return answers


@creche.task
async def say(ctx, text: str = "done") -> str:
    return text


@creche.task
async def fail(ctx, text: str) -> str:
    await ctx.progress(text)
    raise RuntimeError(text)


@creche.task
async def family(ctx, *generations: int) -> None:
    for n in range(generations[0] if generations else 0):
        await ctx.spawn(family(*generations[1:]), label=f"{len(generations)}.{n}")
    await ctx.sleep("nap", 3600)


@creche.task
async def blocked(ctx) -> None:
    raise creche.Blocked("It needs a key.")


TASKS = [ask, ask_all, say, fail, family, blocked]


async def make_a_finding(host, title):
    await host.lifecycle.create_running(runtime="acp", task=title, run_id="r", owner_key="chat")
    await host.lifecycle.complete("r")
    await host.lifecycle.set_delivery_status("r", "failed")


async def until_waiting(host, count=1):
    """Until tasks have begun to wait so many times in all."""
    async for event in host.events():
        count -= event.kind == "waiting"
        if not count:
            return


@contextlib.asynccontextmanager
async def serving(app):
    """Any ASGI app on a loopback port. Gives its address."""
    listener = socket.create_server(("127.0.0.1", 0))
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    config, stop = hypercorn.Config(), trio.Event()
    config.bind, config.errorlog = [f"fd://{listener.detach()}"], None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: hypercorn.trio.serve(app, config, shutdown_trigger=stop.wait))
        yield address
        stop.set()
