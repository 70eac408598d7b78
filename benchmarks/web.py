"""How long the web page's requests take on a large ledger, as the table in docs/web.md.

    python benchmarks/web.py [--size N]

The ledger is made by running real tasks and copying their rows. Each request goes over HTTP on
loopback, to the server of `creche web`. Its time is the least of five.
"""

from __future__ import annotations

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import apsw
import httpx
import trio

import creche
from creche.integrations.web import serve

#: The share of the ledger that is copies of each task.
SHARES = {"succeeded": 0.69, "failed": 0.05, "blocked": 0.01, "queued": 0.14, "asking": 0.1}
WIDE = 10_000
DAY = 86_400_000


@creche.task(resume=True)
async def work(ctx: creche.Context[object], kind: str) -> str:
    if kind == "asking":
        await ctx.wait_signal("go", bool, prompt="Go on?")
    elif kind == "long":
        async with trio.open_nursery() as nursery:
            for n in range(WIDE):
                nursery.start_soon(ctx.step, f"step {n}", int, n)
    elif kind == "wide":
        await ctx.spawn(work("succeeded"), label="child")
    elif kind != "succeeded":
        raise (creche.Blocked if kind == "blocked" else RuntimeError)("The index is locked.")
    return "Embedded 40 pages of the handbook."


async def originals(state: Path) -> dict[str, str]:
    """One real task of each kind, by its label."""
    async with creche.open_host(state, tasks=[work]) as host:
        for kind in ("long", "wide", "succeeded", "failed", "blocked", "asking"):
            await host.session("chat").spawn(work(kind), label=kind, notify="silent")
    async with creche.open_client(state) as client:
        await client.session("chat").spawn(work("queued"), label="queued", notify="silent")
        return {str(task.label): task.task_id for task in await client.list()}


def copy(db: apsw.Connection, table: str, task_id: str, **changed: str) -> None:
    """Copy a task's rows of ``table`` once for each row of ``copies``."""
    columns = "SELECT name FROM pragma_table_info(?) WHERE name != 'seq'"
    names = [name for (name,) in db.execute(columns, (table,))]
    values = ", ".join(({"task_id": "id"} | changed).get(name, name) for name in names)
    db.execute(
        f"INSERT INTO {table} ({', '.join(names)})"
        f" SELECT {values} FROM {table} CROSS JOIN copies WHERE task_id = ?",
        (task_id,),
    )


def fill(state: Path, ids: dict[str, str], size: int) -> None:
    """The copies of each task are spread over the last day."""
    counts = {kind: round(share * size) for kind, share in SHARES.items()} | {"child": WIDE}
    with contextlib.closing(apsw.Connection(str(state / "ledger.sqlite"))) as db:
        db.execute("PRAGMA journal_mode = off; PRAGMA cache_size = -500000").fetchall()
        with db:
            for number, (kind, count) in enumerate(counts.items()):
                db.execute(
                    f"""
                    CREATE TEMP TABLE copies AS WITH RECURSIVE numbers (n) AS (
                        SELECT 0 UNION ALL SELECT n + 1 FROM numbers LIMIT {count})
                    SELECT format('00000000-0000-7000-8000-0000{number}%07x', n) AS id,
                        {DAY} - n * {DAY} / {count} AS age FROM numbers
                    """
                )
                times = {name: f"{name} - age" for name in ("created_at", "started_at", "ended_at")}
                flow = "iif(heads_flow, id, parent_flow_id)"
                copy(db, "tasks", ids[kind], parent_flow_id=flow, **times)
                copy(db, "waits", ids[kind], wait_id="'w' || id")
                db.execute("DROP TABLE copies")
            db.execute(
                "REPLACE INTO tallies SELECT status, runtime, count(*) FROM tasks GROUP BY 1, 2"
            )
        db.pragma("journal_mode", "wal")


async def measure(state: Path, ids: dict[str, str]) -> None:
    middle = "00000000-0000-7000-8000-000000000100"
    requests = {
        "Counts and warnings": "overview",
        "The list": "tasks",
        "The list, far from its start": f"tasks?after={middle}",
        "Failures": "tasks?show=failures",
        "Blocked tasks": "tasks?show=blocked",
        "Active tasks": "tasks?show=active",
        "A session's tasks": "tasks?session=chat",
        "A search for an id": f"tasks?q={ids['long'][-8:]}",
        "Questions": "questions",
        "A task": f"task?id={ids['asking']}",
        f"Steps, of {WIDE:,}": f"steps?id={ids['long']}",
        "That task's history": f"history?id={ids['long']}",
        f"A flow of {WIDE:,}": f"family?id={ids['wide']}",
        "Managed flows": "flows",
        "Notices": "notices",
        "Hosts, lanes and rates": "capacity",
        "The chart, for an hour": "throughput",
        "The chart, for a week": "throughput?range=week",
        "A definition that no task has": "tasks?definition=none",
        "A search that matches nothing": "tasks?q=zebra",
        "Running the audit": "run_audit",
        "A page of that audit": "audit?start=1000",
    }
    async with creche.open_host(state, visitor=True) as host, trio.open_nursery() as nursery:
        url, token = (await nursery.start(serve, host)).split("#token=")
        print(f"{(await host.summary()).total:,} tasks\n| Request | Time | CPU |\n|---|---|---|")
        headers = {"authorization": f"Bearer {token}"}
        async with httpx.AsyncClient(headers=headers, trust_env=False, timeout=None) as client:
            for name, path in requests.items():
                walls, cpus = [], []
                while len(walls) < 5 and sum(walls) < 10:
                    wall, cpu = time.perf_counter(), time.process_time()
                    method = "POST" if path == "run_audit" else "GET"
                    response = await client.request(method, f"{url}api/{path}", json={})
                    response.raise_for_status()
                    walls.append(time.perf_counter() - wall)
                    cpus.append(time.process_time() - cpu)
                print(f"| {name} | {1000 * min(walls):,.0f} ms | {1000 * min(cpus):,.0f} ms |")
        nursery.cancel_scope.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000)
    size = parser.parse_args().size
    with tempfile.TemporaryDirectory() as scratch:
        ids = trio.run(originals, Path(scratch))
        fill(Path(scratch), ids, size)
        trio.run(measure, Path(scratch), ids)


if __name__ == "__main__":
    main()
