"""Measure a peer task runtime on SQLite, end to end, and print one JSON line.

    python peers.py huey|dbos --tasks N --dir D

Throughput is N no-op tasks, from the first submission until every result is
committed. Latency is submit-to-result, one task at a time. The defaults are the
fastest fully durable (WAL, synchronous=FULL) settings found for each peer.
Nothing here opens a socket to another process: DBOS runs without Conductor or OTLP.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import sqlite3
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WARM_UP_TASKS = 10
TIMEOUT_S = 300.0
HUEY_POLL_S = 0.0001
DBOS_POLL_S = 0.02
SYNCHRONOUS_FULL = 2


@dataclass(frozen=True)
class Options:
    """What to run, and how the peer is configured."""

    tasks: int
    samples: int
    concurrency: int
    stock: bool
    queue: bool
    steps: int


@dataclass(frozen=True)
class Timing:
    """Seconds for the whole batch, and for each task run on its own."""

    batch_s: float
    latencies_s: list[float]


def require(condition: bool, message: str) -> None:
    """Refuse to report a figure for a run that did not do the work."""
    if not condition:
        raise RuntimeError(message)


def scalar(database: Path, sql: str) -> int:
    """Read one integer through a fresh connection, so only commits count."""
    with closing(sqlite3.connect(database, timeout=TIMEOUT_S)) as connection:
        return int(connection.execute(sql).fetchone()[0])


def run_huey(database: Path, options: Options) -> Timing:
    """Run SqliteHuey with thread workers in this process."""
    from huey import SqliteHuey, signals

    durability = {} if options.stock else {"fsync": True}
    polling = {} if options.stock else {"initial_delay": HUEY_POLL_S, "backoff": 1.0}
    huey = SqliteHuey("bench", filename=str(database), results=True, **durability)
    completed = threading.Semaphore(0)

    def noop() -> int:
        return 1  # huey does not store a result of None

    def on_complete(_signal: str, _task: object) -> None:
        completed.release()  # huey sends this after it has committed the result

    submit = huey.task()(noop)
    huey.signal(signals.SIGNAL_COMPLETE)(on_complete)

    def run(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            submit()
        for _ in range(count):
            require(completed.acquire(timeout=TIMEOUT_S), "huey timed out")
        return time.perf_counter() - started

    level = huey.storage.sql("pragma synchronous", results=True)[0][0]
    require(level == SYNCHRONOUS_FULL, f"huey runs at synchronous={level}")
    consumer = huey.create_consumer(
        workers=options.concurrency, worker_type="thread", periodic=False, **polling
    )
    consumer.start()
    try:
        run(WARM_UP_TASKS)
        latencies = [run(1) for _ in range(options.samples)]
        batch = run(options.tasks)
    finally:
        consumer.stop(graceful=True)
        huey.storage.close()
    stored = scalar(database, "select count(*) from kv")
    require(stored == WARM_UP_TASKS + options.samples + options.tasks, "results missing")
    return Timing(batch, latencies)


def configure_dbos(database: Path, *, stock: bool) -> None:
    """Give DBOS a SQLite system database."""
    for name in [name for name in os.environ if name.startswith("DBOS_")]:
        del os.environ[name]  # these can redirect DBOS to its cloud service

    from dbos import DBOS, DBOSConfig

    config: DBOSConfig = {
        "name": "bench",
        "system_database_url": f"sqlite:///{database}",
        "enable_otlp": False,
        "log_level": "ERROR",
    }
    if not stock:
        # DBOS leaves SQLite on its rollback journal; WAL persists in the file.
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("pragma journal_mode=wal")
        config["db_engine_kwargs"] = {"pool_pre_ping": False}
    level = scalar(database, "pragma synchronous")  # DBOS keeps the build's default
    require(level == SYNCHRONOUS_FULL, f"DBOS runs at synchronous={level}")
    DBOS(config=config)


def run_dbos(database: Path, options: Options) -> Timing:
    """Run DBOS async workflows."""
    configure_dbos(database, stock=options.stock)
    from dbos import DBOS

    poll_s = 1.0 if options.stock else DBOS_POLL_S

    @DBOS.step()
    async def step() -> int:
        return 1

    @DBOS.workflow()
    async def noop() -> int:
        for _ in range(options.steps):
            await step()
        return 1

    async def measure(queue: Any) -> Timing:
        async def submit(count: int) -> None:
            if options.steps and count > 1:  # so that each submitter has one task at a time
                for _ in range(count):
                    await submit(1)
                return
            handles = [
                await (queue.enqueue_async(noop) if queue else DBOS.start_workflow_async(noop))
                for _ in range(count)
            ]
            for handle in handles:
                await handle.get_result(polling_interval_sec=poll_s)

        async def run(count: int) -> float:
            lanes = min(count, options.concurrency)
            shares = [len(range(lane, count, lanes)) for lane in range(lanes)]
            started = time.perf_counter()
            await asyncio.wait_for(asyncio.gather(*map(submit, shares)), TIMEOUT_S)
            return time.perf_counter() - started

        await run(WARM_UP_TASKS)
        latencies = [await run(1) for _ in range(options.samples)]
        return Timing(await run(options.tasks), latencies)

    DBOS.launch()
    try:
        queue = DBOS.register_queue("bench", polling_interval_sec=poll_s) if options.queue else None
        timing = asyncio.run(measure(queue))
    finally:
        DBOS.destroy()
    stored = scalar(database, "select count(*) from workflow_status where status = 'SUCCESS'")
    require(stored == WARM_UP_TASKS + options.samples + options.tasks, "results missing")
    return timing


PEERS: dict[str, Callable[[Path, Options], Timing]] = {"huey": run_huey, "dbos": run_dbos}


def main() -> None:
    """Parse the command line, run one peer in a scratch directory, print the figures."""
    parser = argparse.ArgumentParser(description="Measure a peer task runtime on SQLite.")
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--dir", type=Path, required=True, help="a directory on the disk to test")
    parser.add_argument("--samples", type=int, default=200, help="tasks timed one at a time")
    parser.add_argument("--concurrency", type=int, default=1, help="huey workers, DBOS submitters")
    parser.add_argument("--stock", action="store_true", help="leave the peer's settings untuned")
    parser.add_argument("--queue", action="store_true", help="DBOS only: submit through a Queue")
    parser.add_argument("--steps", type=int, default=0, help="DBOS only: durable steps a task")
    args = parser.parse_args()
    if args.tasks < 1 or args.concurrency < 1 or args.samples < 2:
        parser.error("--tasks and --concurrency must be at least 1, --samples at least 2")

    options = Options(
        args.tasks, args.samples, args.concurrency, args.stock, args.queue, args.steps
    )
    args.dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
        timing = PEERS[args.peer](Path(scratch).resolve() / "peer.db", options)

    percentiles = statistics.quantiles(timing.latencies_s, n=100, method="inclusive")
    figures = {
        "peer": args.peer,
        "tasks": args.tasks,
        "tasks_per_s": round(args.tasks / timing.batch_s, 1),
        "p50_ms": round(percentiles[49] * 1000, 3),
        "p99_ms": round(percentiles[98] * 1000, 3),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
