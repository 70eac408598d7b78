"""What the tests of ACP agents share. Run as a program, it is a host for a test to kill."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import trio
from process_tools import AGENTS, finish

import creche

RESUMES = "reply(protocolVersion=1, agentCapabilities={'sessionCapabilities': {'resume': {}}})"
LOADS = "reply(protocolVersion=1, agentCapabilities={'loadSession': True})"


def scripted(on_prompt="end()", **others):
    script = {name.replace("_", "/", 1): code for name, code in others.items()}
    script["session/prompt"] = on_prompt
    return [sys.executable, "-S", str(AGENTS / "scripted_agent.py"), json.dumps(script)]


def received(folder, method=None):
    """The messages that scripted agents have had in this folder, or the params of one method's."""
    messages = list(map(json.loads, (folder / "received").read_text().splitlines()))
    return [m["params"] for m in messages if m.get("method") == method] if method else messages


def prompts(folder):
    return [(p["sessionId"], p["prompt"][0]["text"]) for p in received(folder, "session/prompt")]


async def prompt(folder, command, text="Hello", *, task=None, **options):
    def body(ctx):
        return creche.prompt_agent(ctx, command, text, cwd=folder, **options)

    # Time enough for an agent to leave by itself, unless the test's agent never would.
    task = {"runtime": "acp", "kill_grace": 20} | (task or {})
    return await finish(folder, body, **task)


async def _converse(ctx, command: list[str], texts: list[str], options: Any) -> list[str]:
    async with creche.open_agent(
        ctx, command, on_permission=creche.ask_permission, **options
    ) as agent:
        return [await agent.prompt(text) for text in texts]


converse = creche.task(name="converse", runtime="acp", resume=True)(_converse)
converse_on_asyncio = creche.task(name="on_asyncio", resume=True, loop="asyncio")(_converse)
BOTH_LOOPS = {"argvalues": [converse, converse_on_asyncio], "ids": ["trio", "asyncio"]}


def open_host(folder, *tasks, kill_grace=0.2, **settings):
    return creche.open_host(
        folder / "state",
        tasks=[converse, converse_on_asyncio, *tasks],
        settings=creche.Settings(kill_grace=kill_grace, **settings),
    )


async def next_question(host, *, after=None):
    """The open question, once there is one that is not ``after``."""
    async for notice in host.inbox():
        await host.ack(notice)
        assert notice.question_id, notice.text
        for question in await host.questions():
            if question.id == notice.question_id and question != after:
                return question
    raise AssertionError("the inbox ended")


async def until(host, task_id, holds):
    """Wait until ``await holds()`` is true, which it must be before the task ends."""
    while not await holds():
        record = await host.get(task_id)
        assert record.status in ("queued", "running"), record
        with trio.move_on_after(0.05):  # a charge is no event, and one may come between the calls
            await anext(host.events())


async def until_history(host, task_id, words):
    async for event in host.events(after=0):
        if event.task_id == task_id:
            if words in repr(event):
                return
            assert event.status in ("queued", "running"), event


async def details(host, task_id, kind):
    return [event.detail for event in await host.history(task_id) if event.kind == kind]


async def start(host, folder, command, *texts, task=converse, **options):
    call = task(command, list(texts or ["Go"]), {"cwd": str(folder)})
    return await host.session("me").spawn(call, **options)


async def stop_in_mid_turn(folder, command, *texts):
    async with open_host(folder) as host:
        handle = await start(host, folder, command, *texts)
        await until_history(host, handle.id, "Working")
        host.stop()
    return handle.id


@contextmanager
def host_to_kill(folder):
    """Another process runs the ledger's tasks until the block ends, and then gets SIGKILL."""
    with subprocess.Popen([sys.executable, __file__, folder]) as process:
        try:
            yield
        finally:
            process.kill()


async def _serve(folder):
    async with open_host(folder):
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(_serve, Path(sys.argv[1]))
