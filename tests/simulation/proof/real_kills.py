"""Real hosts on a real disk, killed with SIGKILL beside one that lives.

Every host appends what it does to one log, which is checked against the ledger at the end.
All the while a task in each host reads the state directory, and commands write to the ledger.
"""

import collections
import contextlib
import math
import os
import random
import signal
import sqlite3
import sys
import tempfile
import time
import traceback
from pathlib import Path

import trio

import creche
from creche.storage.simulation_queries import whole_rows
from proof import real_agents
from proof.real_agents import asyncio_subagent, researcher, say, subagent

CHAT = creche.Origin("chat", "ann")
#: Seconds. Threads then change places inside code that they would otherwise run in one go.
SWITCH_INTERVAL = 1e-5
KILLS_A_COMMAND = 12


@creche.task
async def plain(ctx, ticks: int) -> str:
    say(ctx.deps, "began", ctx.task_id, os.getpid())
    for _ in range(ticks):
        await trio.sleep(0.005)
        say(ctx.deps, "tick", ctx.task_id)
    return ctx.task_id


@creche.task(resume=True)
async def durable(ctx) -> str:
    for name in ("one", "two"):
        await ctx.step(name, say, ctx.deps, "step", ctx.task_id, name)
        say(ctx.deps, "recorded", ctx.task_id, name)
        await ctx.progress(name)
    await (await ctx.spawn(plain(1))).wait()
    await ctx.sleep("rest", 0.01)
    return ctx.task_id


def read_everything(state):
    """Read each file, as a search tool would, and then the ledger with another SQLite."""
    for path in state.rglob("*"):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
            file.read(4096)
    with contextlib.closing(sqlite3.connect(state / "ledger.sqlite", timeout=60)) as db:
        db.execute("SELECT count(*) FROM tasks").fetchall()


@creche.task
async def reader(ctx, state: Path) -> None:
    while True:
        await trio.to_thread.run_sync(read_everything, state)
        await trio.sleep(0.02)


@contextlib.asynccontextmanager
async def serving(directory):
    log = os.open(directory / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    async def send(notice):
        await trio.sleep(0.002)
        if notice.kind == "terminal":
            say(log, "told", notice.task_id, notice.status, notice.key)
        else:
            await opened.wait()
            await real_agents.attend_to(notice, host, log)

    lane = f"reading {os.getpid()}"  # of its own, so that no other host takes its reader
    opened, interval = trio.Event(), sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL)
    try:
        async with creche.open_host(
            directory / "state",
            tasks=[plain, durable, reader, researcher, subagent, asyncio_subagent],
            deps=log,
            channels={"chat": send},
            lanes={"default": 4, lane: 1},
            settings=creche.Settings(sweep_interval=0.2, unload_after=0.02),
        ) as host:
            opened.set()
            reading = await host.system("reader").spawn(reader(directory / "state"), lane=lane)
            say(log, "reading", reading.id)
            yield host, log
    finally:
        sys.setswitchinterval(interval)
        os.close(log)


async def call_for_ever(host, log, chance):
    chat = host.session("ann", origin=CHAT)
    while True:
        if chance.random() < 0.15:
            handle = await chat.spawn(researcher(), budget={"usd": real_agents.ALLOWANCE})
        else:
            handle = await chat.spawn(chance.choice([plain(0), plain(3), plain(20), durable()]))
        say(log, "spawned", handle.id)
        await trio.sleep(chance.uniform(0, 0.02))
        if chance.random() < 0.3 and await chat.cancel(handle.id):
            say(log, "cancelled", handle.id)
        await handle.wait()


async def run_commands(directory, count):
    """Each opens the ledger, writes and closes it, as if it were the last to leave."""
    with (directory / "log").open("ab") as log:
        for _ in range(count):
            argv = [sys.executable, "-m", "creche", "--state-dir", directory / "state", "run"]
            label = os.urandom(8).hex()
            await trio.run_process([*argv, "--label", label, "--", "true"], capture_stdout=True)
            say(log.fileno(), "command", label)


async def victim(directory, chance, pipe):
    async with serving(directory) as (host, log), trio.open_nursery() as nursery:
        os.write(pipe, b"open")
        for _ in range(4):
            nursery.start_soon(call_for_ever, host, log, chance)


def kill_one(directory, chance):
    """Kill a host as it opens, as it recovers what the last one left, or at work.

    It is a fork of this process, since importing creche would take longer than its whole life.
    """
    opened, pipe = os.pipe()
    if not (pid := os.fork()):
        try:
            trio.run(victim, directory, chance, pipe)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    try:
        os.close(pipe)
        if at_work := chance.random() < 0.7:
            os.read(opened, 1)
        time.sleep(chance.uniform(0, 0.3 if at_work else 0.05))
    finally:
        os.kill(pid, signal.SIGKILL)
        os.close(opened)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status == -signal.SIGKILL, "the host had failed by itself"


def kill_in_turn(directory, seed, kills):
    for number in range(int(kills)):
        kill_one(Path(directory), random.Random(f"{seed} {number}"))


async def kill_some(directory, chance, kills):
    argv = [sys.executable, "-m", __name__, directory, str(chance.random()), str(kills)]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_commands, directory, math.ceil(kills / KILLS_A_COMMAND))
        # An interrupt lets it kill the host that it has forked.
        await trio.run_process(argv, cwd=Path(__file__).parents[1], deliver_cancel=interrupt)


async def interrupt(process):
    process.send_signal(signal.SIGINT)


async def kill_many(directory, seed, kills):
    chance = random.Random(seed)
    await kill_some(directory, chance, kills // 2)
    async with serving(directory) as (host, log):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call_for_ever, host, log, chance)
            await kill_some(directory, chance, kills - kills // 2)
            nursery.cancel_scope.cancel()
        for task in await host.list():
            if task.owner_key == "reader":
                await host.cancel(task.task_id)
        # The host that lived must finish everything, with no restart.
        with trio.move_on_after(120):
            while True:
                tasks = await host._registry.read(whole_rows)
                if not (stuck := [task for task in tasks if task.active or task.unreceived]):
                    break
                await trio.sleep(0.1)
        assert not stuck, f"still not over: {list(map(vars, stuck))}"
        roots = [task.task_id for task in tasks if task.definition == researcher.name]
        return tasks, {root: (await host.usage(root)).get("usd", 0) for root in roots}


def run(seed, kills):
    """Gives the number of tasks that ended in each status, and of what the agents did."""
    with tempfile.TemporaryDirectory() as directory:
        tasks, usage = trio.run(kill_many, Path(directory), seed, kills)
        events = [line.split() for line in Path(directory, "log").read_text().splitlines()]
        check({task.task_id: task for task in tasks}, events)
        with contextlib.closing(sqlite3.connect(Path(directory, "state", "ledger.sqlite"))) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert not db.execute("SELECT * FROM reservations").fetchall(), "a reservation leaked"
    statuses = collections.Counter(f"tasks {task.status}" for task in tasks)
    return statuses + real_agents.check(events, usage)


def check(tasks, events):
    seen, told = set(), collections.defaultdict(set)
    commands = {task.label: task for task in tasks.values() if task.label}
    for event, task_id, *rest in events:
        if event == "command":
            assert task_id in commands, f"the command {task_id} ran, and the ledger lacks it"
            assert commands[task_id].status == "succeeded"
            del tasks[commands[task_id].task_id]
            continue
        assert task_id in tasks, f"{event} {task_id}, which the ledger lacks"
        task = tasks[task_id]
        if event == "began":
            assert (event, task_id) not in seen, f"{task} ran twice"
            assert task.status != "lost" or int(rest[0]) != os.getpid(), f"{task} was alive"
        elif event == "step":
            assert ("recorded", task_id, *rest) not in seen, f"{task} repeated a recorded step"
        elif event == "cancelled":
            assert task.status == "cancelled", f"{task} was acknowledged as cancelled"
        elif event == "told":
            told[task_id].add(tuple(rest))
        if event in ("began", "tick", "step", "paying"):
            assert ("cancelled", task_id) not in seen, f"{task} went on after its cancel"
        seen.update([(event, task_id), (event, task_id, *rest)])
    for task_id, task in tasks.items():
        assert task.status in ("succeeded", "cancelled", "lost"), vars(task)
        if task.owner_key == "reader":
            assert task.status != "succeeded"
            continue
        assert task.status != "succeeded" or task.terminal_summary == task_id
        announced = [] if task.parent_task_id else [task.status]
        assert [status for status, _ in told[task_id]] == announced, (task, told[task_id])
    parents = collections.Counter((t.parent_task_id, t.definition) for t in tasks.values())
    assert all(n == 1 for (parent, _), n in parents.items() if parent), "a child was respawned"


if __name__ == "__main__":
    kill_in_turn(*sys.argv[1:])
