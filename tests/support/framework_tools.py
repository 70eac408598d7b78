"""What the tests of the framework adapters share."""

import asyncio
import contextlib
import io
import os
import runpy
import signal
import subprocess
import sys
import threading

import pytest
import trio
from durable_tools import details, start
from process_tools import TESTS

import creche

os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING_V2="false", LANGCHAIN_TRACING_V2="false"
)


class Calls(list):
    """The calls that have really been made. Those in ``hang`` do so the first time."""

    def __init__(self, *hang):
        self.hang, self.hanging = set(hang), threading.Event()

    async def make(self, what):
        self.append(what)
        if what in self.hang:
            self.hang.remove(what)
            self.hanging.set()
            await asyncio.Future()
        return what


class Hosts:
    """One task, which each method gives a new host. At its end it is replayed whole."""

    def __init__(self, state, part, **options):
        @creche.task(resume=True, loop="asyncio", **options)
        async def body(ctx):
            self.gave.append(await part(ctx))
            await ctx.wait_signal("end", prompt="End?")

        self.state, self.body, self.gave, self.steps = state, body, [], []

    def open(self, **options):
        return creche.open_host(self.state, tasks=[self.body], **options)

    async def handle(self, host):
        return await start(host, self.body(), key="once")

    async def until(self, host, condition):
        return await _until(host, (await self.handle(host)).id, condition)

    async def stop_when_hanging(self, calls, *ended):
        """Stop the host once a call hangs, and steps with these words in their names have ended."""

        async def have_ended(host, task_id):
            names = [own_name(s) for s in await host.steps(task_id) if s.ended_at is not None]
            return all(sum(word in n for n in names) >= ended.count(word) for word in ended)

        with trio.CancelScope() as scope:
            async with self.open() as host:
                await self.until(host, have_ended)
                assert await trio.to_thread.run_sync(calls.hanging.wait, 20)
                calls.hanging.clear()
                scope.cancel()

    async def questions(self, host, count=1):
        async def asked(host, task_id):
            return found if len(found := await host.questions(task_id)) == count else None

        return await self.until(host, asked)

    async def answer(self, answers):
        """Answer the questions with these prompts, with no host open that could go on."""
        async with self.open() as host:
            questions = await self.questions(host, len(answers))
        assert sorted(question.prompt for question in questions) == sorted(answers)
        async with creche.open_host(self.state, visitor=True) as host:
            for question in questions:
                await host.answer(question.id, answers[question.prompt])

    async def finish(self, *, changed=False, then=None):
        """What ``part`` gave, which a replay must give again with no new step.

        ``then`` is called with the last host and the task's id, once the task has ended.
        """
        async with self.open() as host:
            [question] = await self.questions(host)
        assert question.prompt == "End?"
        async with self.open() as host:
            self.steps = await host.steps(question.task_id)
            await host.answer(question.id, None)
            await (handle := await host.handle(question.task_id)).result()
            assert await host.steps(handle.id) == self.steps
            assert bool(noted := await details(host, handle.id, "inputs_changed")) == changed, noted
            if then is not None:
                await then(host, handle.id)
        first, again = self.gave
        assert first == again
        return first


def own_name(step):
    return step.name.rpartition("/")[2]


async def kill_amid_tools(example, folder, *, says=b"It hangs", tool="forecast", ended=2):
    """What an example printed before a SIGKILL, once some of its tools had ended, and after."""

    async def have_ended(host, task_id):
        steps = await host.steps(task_id)
        return sum(tool in own_name(s) and s.status == "succeeded" for s in steps) == ended

    path = TESTS.parent / "examples" / example
    argv = [sys.executable, "-W", "error", path]
    process = await trio.lowlevel.open_process(argv, cwd=folder, stdout=subprocess.PIPE)
    before = b""
    try:
        while says not in before:
            before += (said := await process.stdout.receive_some())
            assert said, before
        async with creche.open_host(folder / "state", visitor=True) as host:
            [task] = await host.list()
            await _until(host, task.task_id, have_ended)
    finally:
        process.kill()
    assert await process.wait() == -signal.SIGKILL
    async with process.stdout:
        before += b"".join([said async for said in process.stdout])
    after = await trio.to_thread.run_sync(_run_here, path, folder)
    calls = [line for line in before.decode().splitlines() if not line.startswith("It hangs")]
    return calls, after.splitlines()


def _run_here(path, folder):
    """What a program prints when it is run in this process, which has imported its framework."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as said:
        patch.chdir(folder)
        patch.setattr(sys, "path", [str(path.parent), *sys.path])
        runpy.run_path(str(path), run_name="__main__")
    return said.getvalue()


async def _until(host, task_id, condition):
    events = host.events(after=(await host.history(task_id))[-1].cursor)
    with trio.fail_after(20):
        while not (found := await condition(host, task_id)):
            assert (task := await host.get(task_id)).ended_at is None, task.error
            await anext(events)
    return found
