"""Time each feature through each interface, on small and large inputs, as one Markdown table.

    python benchmarks/interfaces.py [--rounds R] [--only WORD]

One host runs the tasks, and serves the page over loopback and MCP in memory. The sync client has
connections of its own, and each command is a new process. A figure is the median of its rounds.

Small is values of 100 characters, and 10 each of steps, chunks, children, questions and cron jobs.
Large is 50,000 characters, or 3,000 for a step's value, and 1,000 of each.
"""

from __future__ import annotations

import argparse
import asyncio
import collections
import functools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import httpx
import mcp
import trio

import creche
import creche.aio
from creche.integrations.mcp import create_server
from creche.integrations.web import serve

#: The characters of a value; and how many tasks, steps, chunks and questions there are.
SIZES = {"small": (100, 10), "large": (50_000, 1000)}
INTERFACES = ("trio", "asyncio", "Sync client", "CLI", "Page", "MCP")
SESSION, GUEST = "chat", "guest"
#: Milliseconds, by feature, interface and size.
Times = dict[tuple[str, str, str], list[float]]


async def work(ctx: creche.Context[None], kind: str, text: str = "", count: int = 0) -> str:
    async def reply(number: int) -> str:
        await ctx.charge(usd=0.01)
        return text[:3000]

    if kind == "fail":
        await ctx.step("reply", reply, 0)
        raise creche.Failure("The index is locked.")
    if kind == "ask":
        await ctx.wait_signal("go", str, prompt="Go on?")
    for number in range(count):
        if kind in ("step", "all"):
            await ctx.step("reply", reply, number)
        if kind in ("emit", "all"):
            await ctx.emit("token ")
        if kind in ("spawn", "family"):
            await ctx.spawn(on_trio("ask" if kind == "family" else "echo"))
    return text


on_trio = creche.task(name="work", resume=True)(work)
on_asyncio = creche.task(name="on_asyncio", resume=True, loop="asyncio")(work)


class Feature(NamedTuple):
    """How each interface does one thing. ``{id}`` and ``{text}`` are filled in."""

    #: The kind of task that it acts on. One that it would use up is made for each round.
    on: str
    #: It takes a host or a sync client, the id and the text.
    api: Callable[[Any, str, str], Any]
    cli: str
    page: str | tuple[str, dict[str, str]] | None = None
    mcp: tuple[str, dict[str, Any]] | None = None


ID, TASK, FIFTY = {"id": "{id}"}, {"task": "{id}"}, {"limit": 50}
ARGUMENTS = {"kind": "echo", "text": "{text}"}
FEATURES = {
    "Spawn": Feature(
        "all",
        lambda api, _, text: api.session(SESSION).spawn("work", {"kind": "echo", "text": text}),
        'spawn work {"kind":"echo","text":"{text}"}',
        mcp=("start_work", ARGUMENTS),
    ),
    "Show a task": Feature(
        "all", lambda api, id, _: api.get(id), "show {id}", "task?id={id}", ("get_task", TASK)
    ),
    "List a page": Feature(
        "all", lambda api, *_: api.list(limit=50), "list --limit 50", "tasks", ("list_tasks", FIFTY)
    ),
    "Steps": Feature("all", lambda api, id, _: api.steps(id), "steps {id}", "steps?id={id}"),
    "History": Feature(
        "all",
        lambda api, id, _: api.history(id),
        "show {id} --json",
        "history?id={id}",
        ("get_task_history", TASK),
    ),
    "Stream": Feature("all", lambda api, id, _: api.chunks(id), "tail {id}", "stream?id={id}"),
    "Usage": Feature("all", lambda api, id, _: api.usage(id), "usage {id}"),
    "Questions": Feature("all", lambda api, *_: api.questions(), "questions", "questions"),
    "Status": Feature("all", lambda api, *_: api.status(), "status", "overview"),
    "Audit": Feature("all", lambda api, *_: api.audit(), "audit", "audit?run=1"),
    "Cron jobs": Feature("all", lambda api, *_: api.jobs(), "cron list", "jobs"),
    "Flows": Feature("all", lambda api, *_: api.flows(limit=50), "flow list --limit 50", "flows"),
    "Signal": Feature(
        "ask", lambda api, id, text: api.signal(id, "note", text), 'signal {id} note "{text}"'
    ),
    "Redeliver": Feature(
        "fail", lambda api, id, _: api.redeliver(id), "redeliver {id}", ("redeliver", ID)
    ),
    "Answer": Feature(
        "question",
        lambda api, id, text: api.answer(id, text),
        "answer {id} {text}",
        ("answer", {"question": "{id}", "task": "{task}", "value": '"{text}"'}),
        ("answer_question", {"question": "{id}", "value": "{text}"}),
    ),
    "Pause a family": Feature(
        "family", lambda api, id, _: api.pause(id), "pause {id}", ("pause", ID)
    ),
    "Set its budget": Feature(
        "family",
        lambda api, id, _: api.set_budget(id, {"usd": 5}),
        "budget {id} usd=5",
        ("set_budget", ID | {"budget": '{"usd": 5}'}),
    ),
    "Cancel": Feature(
        "ask",
        lambda api, id, _: api.cancel(id),
        "cancel {id}",
        ("cancel", ID),
        ("cancel_task", TASK),
    ),
    "Retry": Feature("fail", lambda api, id, _: api.retry(id), "retry {id}", ("retry", ID)),
    "Purge another session": Feature(
        "guest", lambda api, *_: api.session(GUEST).purge(), f"purge {GUEST} --apply"
    ),
}
#: Tasks that do one thing so many times over. Each is timed once, from its spawn to its result.
IN_A_BODY = {"A task of steps": "step", "A task of chunks": "emit", "A task of children": "spawn"}


class Ledger:
    """The tasks of one size, for the features to act on."""

    def __init__(self, host: creche.Host[None], size: str, sleep: Callable[..., Any]) -> None:
        self.host, self.session, self._sleep = host, host.session(SESSION), sleep
        length, self.count = SIZES[size]
        self.text = ("tides_" * length)[:length]
        self._made: dict[str, str] = {}

    async def fill(self) -> None:
        for number in range(self.count):
            await self.session.schedule(f"job {number}", "0 0 1 1 *", on_trio("echo"))
        for kind in ("family", "all"):
            handle = await self.session.spawn(on_trio(kind, self.text, self.count))
            self._made[kind] = handle.id
        await handle.result()
        await self._asked(None, self.count)

    async def words(self, kind: str) -> dict[str, str]:
        """What to fill in, for one round."""
        task_id = self._made.get(kind)
        if kind == "family":
            await self.host.unpause(self._made[kind])
        elif kind == "guest":
            guest = await self.host.session(GUEST).spawn(on_trio("echo", self.text))
            task_id = (await guest.wait()).task_id
        elif task_id is None:
            handle = await self.session.spawn(on_trio(kind.replace("question", "ask"), self.text))
            await (handle.wait() if kind == "fail" else self._asked(handle.id, 1))
            task_id = handle.id
        assert task_id is not None
        subject = (await self.host.questions(task_id))[0].id if kind == "question" else task_id
        return {"{id}": subject, "{task}": task_id, "{text}": self.text}

    async def _asked(self, task_id: str | None, count: int) -> None:
        while len(await self.host.questions(task_id)) < count:
            await self._sleep(0.002 * count**0.5)


def filled(template: Any, words: dict[str, str]) -> Any:
    text = json.dumps(template)
    for name, word in words.items():
        text = text.replace(name, word)
    return json.loads(text)


async def timed(call: Awaitable[object]) -> float:
    began = time.perf_counter()
    await call
    return 1000 * (time.perf_counter() - began)


class Run(NamedTuple):
    times: Times
    rounds: int
    only: str

    async def features(
        self, ledger: Ledger, size: str, ways: dict[str, Callable[..., Any]]
    ) -> None:
        for name, feature in FEATURES.items():
            for interface, way in ways.items():
                absent = {"Page": feature.page, "MCP": feature.mcp}.get(interface, True) is None
                for _ in range(0 if absent or self.only not in name else self.rounds):
                    took = await way(feature, await ledger.words(feature.on))
                    self.times[name, interface, size].append(took)

    async def bodies(self, ledger: Ledger, size: str, interface: str, body: Any) -> None:
        async def run(kind: str) -> None:
            await (await ledger.session.spawn(body(kind, ledger.text, ledger.count))).result()

        for name, kind in IN_A_BODY.items():
            if self.only in name:
                self.times[name, interface, size].append(await timed(run(kind)))


async def through_host(host: creche.Host[None], feature: Feature, words: dict[str, str]) -> float:
    return await timed(feature.api(host, words["{id}"], words["{text}"]))


async def under_trio(run: Run, state: str, size: str) -> None:
    async def sync_client(feature: Feature, words: dict[str, str]) -> float:
        def call() -> float:
            began = time.perf_counter()
            feature.api(client, words["{id}"], words["{text}"])
            return 1000 * (time.perf_counter() - began)

        return await trio.to_thread.run_sync(call)

    async def command(feature: Feature, words: dict[str, str]) -> float:
        async def call(*argv: str) -> None:
            await trio.run_process([sys.executable, "-m", "creche", *argv], capture_stdout=True)

        return await timed(call("--state-dir", state, *filled(feature.cli.split(), words)))

    async def page(feature: Feature, words: dict[str, str]) -> float:
        async def request(asked: Any) -> None:
            if isinstance(asked, str):
                (await http.get(f"{url}api/{asked}")).raise_for_status()
            else:
                (await http.post(f"{url}api/{asked[0]}", json=asked[1])).raise_for_status()

        return await timed(request(filled(feature.page, words)))

    async def tool(feature: Feature, words: dict[str, str]) -> float:
        async def call(name: str, arguments: dict[str, Any]) -> None:
            if (reply := await agent.call_tool(name, arguments)).is_error:
                raise RuntimeError(f"{name} failed: {reply.content}")

        return await timed(call(*filled(feature.mcp, words)))

    async with creche.open_host(state, tasks=[on_trio]) as host, trio.open_nursery() as nursery:
        await (ledger := Ledger(host, size, trio.sleep)).fill()
        url, token = (await nursery.start(serve, host)).split("#token=")
        headers = {"authorization": f"Bearer {token}"}
        server = create_server(ledger.session, offer=[on_trio], allow_answers=True)
        async with (
            httpx.AsyncClient(headers=headers, trust_env=False, timeout=None) as http,
            mcp.Client(server) as agent,
        ):
            with creche.Client(state) as client:
                own = functools.partial(through_host, host)
                ways = {"trio": own, "Sync client": sync_client, "CLI": command}
                await run.features(ledger, size, ways | {"Page": page, "MCP": tool})
        await run.bodies(ledger, size, "trio", on_trio)
        nursery.cancel_scope.cancel()


async def under_asyncio(run: Run, state: str, size: str) -> None:
    async with creche.aio.open_host(state, tasks=[on_trio, on_asyncio]) as host:
        await (ledger := Ledger(host, size, asyncio.sleep)).fill()
        await run.features(ledger, size, {"asyncio": functools.partial(through_host, host)})
        await run.bodies(ledger, size, "asyncio", on_asyncio)


def table(times: Times) -> str:
    def cell(name: str, interface: str) -> str:
        found = [
            statistics.median(each) for size in SIZES if (each := times[name, interface, size])
        ]
        return " / ".join(f"{ms:,.{1 if ms < 10 else 0}f}" for ms in found)

    names = [name for name in (*FEATURES, *IN_A_BODY) if times[name, "trio", "small"]]
    rows = [("Milliseconds, small / large", *INTERFACES), ("---",) * (1 + len(INTERFACES))]
    rows += [(name, *(cell(name, interface) for interface in INTERFACES)) for name in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the features whose names have this word")
    options = parser.parse_args()
    run = Run(collections.defaultdict(list), options.rounds, options.only)
    for size in SIZES:
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            trio.run(under_trio, run, first, size)
            asyncio.run(under_asyncio(run, second, size))
    print(table(run.times))


if __name__ == "__main__":
    main()
