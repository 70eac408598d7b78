"""Measure creche beside huey and DBOS, and print the table of docs/performance.md.

    python benchmarks/run.py [--rounds N] [--chart FILE] [SECTION...]

With no section it runs every one. `leading` stands for those that lead the page.
Every measurement runs in a process of its own. Those that are compared are interleaved, and
each figure is the median of the rounds. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import chart
from conversations import LARGE, SMALL

HERE = Path(__file__).parent
Figures = dict[str, Any]
Trial = Callable[[], Figures]
REPLIES = {False: "dataclass replies", True: "anthropic's Message"}


class Row(NamedTuple):
    work: str
    measured: str

    def __str__(self) -> str:
        return f"| {self.work} | {self.measured} |"


class Bench:
    def __init__(self, scratch: Path, rounds: int, clock: str = "ms") -> None:
        self.scratch = scratch
        self.rounds = rounds
        #: "ms" for the wall clock, or "cpu_ms".
        self.clock = clock
        self.rates: dict[str, dict[str, float]] = {}
        self.environment = dict(os.environ)

    def creche(self, name: str, *numbers: int, keep: str | None = None) -> Trial:
        return self._script("workloads.py", name, *numbers, keep=keep)

    def ours(self, name: str, *numbers: int) -> Trial:
        """A measurement of `agent_work.py` that has no peer."""
        return self._script("agent_work.py", name, *numbers)

    def agent_work(
        self, name: str, ours: Sequence[int], theirs: Sequence[int]
    ) -> dict[str, Figures]:
        """creche, and DBOS at its default settings and tuned, each given its own numbers."""
        return self.medians(
            {
                "creche": self._script("agent_work.py", name, *ours),
                "DBOS": self._script("agent_work_dbos.py", name, 0, *theirs),
                "DBOS, tuned": self._script("agent_work_dbos.py", name, 1, *theirs),
            }
        )

    def _script(self, script: str, name: str, *numbers: int, keep: str | None = None) -> Trial:
        def trial() -> Figures:
            with tempfile.TemporaryDirectory(dir=self.scratch) as fresh:
                state = self.scratch / keep if keep else Path(fresh, "state")
                return self._json(HERE / script, name, state, *numbers)

        return trial

    def peer(self, name: str, tasks: int, concurrency: int, *more: object) -> Trial:
        options = ("--tasks", tasks, "--concurrency", concurrency, "--samples", 100, *more)
        return lambda: self._json(HERE / "peers.py", name, "--dir", self.scratch, *options)

    def medians(self, trials: Mapping[Any, Trial]) -> dict[Any, Figures]:
        runs = [{name: trial() for name, trial in trials.items()} for _ in range(self.rounds)]
        return {
            name: {
                figure: statistics.median(run[name][figure] for run in runs)
                for figure, value in runs[0][name].items()
                if not isinstance(value, str)
            }
            for name in trials
        }

    def _json(self, *argv: object) -> Figures:
        command = [sys.executable, *map(str, argv)]
        output = subprocess.check_output(command, env=self.environment)
        figures: Figures = json.loads(output.splitlines()[-1])
        print(*command[2:3], figures, file=sys.stderr)
        return figures


def best(found: Mapping[Any, Figures], peer: str, figure: str = "tasks_per_s") -> float:
    """A peer's figure at whichever concurrency suits it."""
    choose = max if figure == "tasks_per_s" else min
    return float(choose(figures[figure] for name, figures in found.items() if name[0] == peer))


def versus(rate: float, huey: float, dbos: float) -> str:
    peers = f"{rate / huey:.1f}x huey ({huey:,.0f}), {rate / dbos:.0f}x DBOS ({dbos:,.0f})"
    return f"{rate:,.0f}/s: {peers}"


def beside_dbos(found: Mapping[str, Figures], figure: str) -> str:
    """Steps a second, given the milliseconds for one."""
    ours, stock, tuned = (1000 / figures[figure] for figures in found.values())
    peers = f"{ours / stock:.1f}x DBOS ({stock:,.0f}), {ours / tuned:.1f}x tuned ({tuned:,.0f})"
    return f"{ours:,.0f} steps/s: {peers}"


def agent_loop(
    size: str, at_once: int, tasks: tuple[int, int], sdk: bool, bench: Bench, *, fresh: bool = False
) -> Iterator[Row]:
    """``tasks`` are how many creche is given, and how many DBOS is."""
    blocks = SMALL if size == "3 KB" else LARGE
    ours, theirs = ((n, at_once, blocks, int(sdk), int(fresh)) for n in tasks)
    found, figure = bench.agent_work("agent_loop", ours, theirs), f"step_{bench.clock}"
    work = f"Agent loop, {REPLIES[sdk]} of {size}, {at_once} at once"
    if fresh:
        work += ", parsed in the step"
    else:
        bench.rates[f"{work}: steps/s"] = {name: 1000 / found[name][figure] for name in found}
    yield Row(work, beside_dbos(found, figure))


def fresh_replies(bench: Bench) -> Iterator[Row]:
    for sdk in (False, True):
        yield from agent_loop("120 KB", 8, (16, 16), sdk, bench, fresh=True)


def replay(sdk: bool, bench: Bench) -> Iterator[Row]:
    found = bench.agent_work("replay", *[(1000, SMALL, int(sdk))] * 2)
    work = f"Replay of 1,000 steps, {REPLIES[sdk]} of 3 KB"
    yield Row(work, beside_dbos(found, f"replay_{bench.clock}"))


def large_value(bench: Bench) -> Iterator[Row]:
    once = Bench(bench.scratch, 1)
    for one_string, kind in enumerate(("small objects", "one string")):
        ours, dbos, _ = once.agent_work("large", [one_string], [one_string]).values()
        ways = ("step", "replay", "argument", "result", "signal")
        stalls = ", ".join(f"{way} {ours[f'{way}_{bench.clock}']:.0f}" for way in ways)
        peer = ", ".join(f"{way} {dbos[f'{way}_{bench.clock}']:.0f}" for way in ways[:2])
        yield Row(f"Longest stall, 15 MiB of {kind}", f"{stalls} ms (DBOS: {peer})")


def fan_out(bench: Bench) -> Iterator[Row]:
    found = Bench(bench.scratch, 1).agent_work("fan_out", [10_000], [500])
    for run, work in (
        ("first", "A child in a fan-out of 10,000"),
        ("replay", "The same, replayed"),
    ):
        ours, stock, tuned = (figures[f"{run}_{bench.clock}"] for figures in found.values())
        yield Row(work, f"{ours:.2f} ms (DBOS, of 500: {stock:.2f}, tuned {tuned:.2f})")


def streams(bench: Bench) -> Iterator[Row]:
    found = bench.agent_work("emit", (100, 2000, 0), (100, 20))
    ours, *peers = (1000 / figures[f"chunk_{bench.clock}"] for figures in found.values())
    measured = f"{ours:,.0f}/s: {ours / max(peers):.0f}x DBOS's `write_stream` ({max(peers):,.0f})"
    yield Row("Chunks emitted by 100 tasks", measured)
    more = bench.medians(
        {
            "asyncio": bench.ours("emit", 100, 500, 1),
            **{tasks: bench.ours("chunk_delay", tasks, 150) for tasks in (1, 100)},
        }
    )
    yield Row("The same, on asyncio", f"{1000 / more['asyncio'][f'chunk_{bench.clock}']:,.0f}/s")
    for tasks in (1, 100):
        work = f"From `emit` to its reader, {tasks} at once at 50 chunks a second"
        yield Row(work, "p50 {p50_ms:.1f} ms, p99 {p99_ms:.1f} ms".format(**more[tasks]))


def controls(bench: Bench) -> Iterator[Row]:
    sizes = {48: 192, 1: 24}
    found = bench.medians({n: bench.ours("controlled", sizes[n], n, SMALL) for n in sizes})
    for at_once, figures in found.items():
        charge, rate, both = (
            figures[f"{how}_{bench.clock}"] / figures[f"plain_{bench.clock}"] - 1
            for how in ("charge", "rate", "all")
        )
        yield Row(
            f"Added to a step of 3 KB, {at_once} at once",
            f"a charge {charge:.0%}, a rate {rate:.0%}, both with a reservation {both:.0%}",
        )


def throughput(bench: Bench) -> Iterator[Row]:
    found = bench.medians(
        {
            ("many",): bench.creche("throughput", 12_800, 64, 200),
            ("each",): bench.creche("throughput", 12_800, 64, 1),
            **{("huey", workers): bench.peer("huey", 2000, workers) for workers in (1, 2, 4)},
            ("one",): bench.creche("throughput", 2000, 1, 2000),
            **{("dbos", width): bench.peer("dbos", 400, width) for width in (1, 8, 64)},
            ("notice",): bench.creche("throughput", 12_800, 64, 200, 1),
            ("stall",): bench.creche("stall", 12_800),
        }
    )
    many, each, one, notice, huey, dbos = (
        best(found, n) for n in ("many", "each", "one", "notice", "huey", "dbos")
    )
    bench.rates["No-op tasks: tasks/s"] = {"creche": many, "huey": huey, "DBOS": dbos}
    yield Row("No-op tasks, 64 submitters", versus(many, huey, dbos))
    yield Row("The same, awaiting each result in turn", versus(each, huey, dbos))
    yield Row("The same, each with an inbox notice", versus(notice, huey, dbos))
    yield Row("The same, 1 submitter", versus(one, huey, dbos))
    p50, huey, dbos = (best(found, name, "p50_ms") for name in ("one", "huey", "dbos"))
    yield Row(
        "One task at a time, p50",
        f"{p50:.2f} ms: {p50 / huey:.2f}x huey ({huey:.2f}), {p50 / dbos:.2f}x DBOS ({dbos:.2f})",
    )
    stall = found["stall",]["stall_ms"]
    yield Row("Longest stall of the loop, 64 submitters", f"{stall:.0f} ms")


def slow_disk(bench: Bench) -> Iterator[Row]:
    if sys.platform != "linux" or shutil.which("cc") is None:
        print("The slow disk needs Linux and a C compiler; skipped.", file=sys.stderr)
        return
    shim = bench.scratch / "slow_fsync.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, HERE / "slow_fsync.c"], check=True)
    slow = Bench(bench.scratch, bench.rounds)
    slow.environment["LD_PRELOAD"] = str(shim)
    found = slow.medians(
        {
            ("many",): slow.creche("throughput", 12_800, 64, 200),
            **{("huey", workers): slow.peer("huey", 200, workers) for workers in (1, 4)},
            **{("dbos", width): slow.peer("dbos", 128, width) for width in (1, 64)},
        }
    )
    many, huey, dbos = (best(found, name) for name in ("many", "huey", "dbos"))
    bench.rates["With 2 ms added to each fsync: tasks/s"] = {
        "creche": many,
        "huey": huey,
        "DBOS": dbos,
    }
    yield Row("64 submitters, 2 ms added to each fsync", versus(many, huey, dbos))


def reported(bench: Bench) -> Iterator[Row]:
    trials = {name: bench.creche(name, 10_240) for name in ("reported", "floor")}
    ours, floor = (figures["tasks_per_s"] for figures in bench.medians(trials).values())
    measured = f"{ours:,.0f}/s: {ours / floor:.2f} of raw APSW ({floor:,.0f})"
    yield Row("Reported, four calls each, 256 callers", measured)


def steps(bench: Bench) -> Iterator[Row]:
    trials = {
        "creche": bench.creche("steps", 1920),
        "DBOS": bench.peer("dbos", 128, 64, "--steps", 10, "--samples", 2),
    }
    rates = {name: figures["tasks_per_s"] for name, figures in bench.medians(trials).items()}
    bench.rates["Tasks of 10 durable steps: tasks/s"] = rates
    ours, dbos = rates.values()
    measured = f"{ours:,.0f}/s: {ours / dbos:.0f}x DBOS ({dbos:,.0f})"
    yield Row("10 durable steps a task, 64 at a time", measured)


def cancel(bench: Bench) -> Iterator[Row]:
    trials = {count: bench.creche("cancel", count) for count in (10_000, 100_000)}
    small, large = bench.medians(trials).values()
    spawning, cancelling = small["spawn_s"], small["cancel_s"]
    measured = f"{cancelling:.2f} s: {cancelling / spawning:.2f}x spawning them ({spawning:.2f})"
    yield Row("Cancel a flow of 10,000 running tasks", measured)
    growth = large["cancel_s"] / cancelling
    yield Row("The same, 100,000", f"{large['cancel_s']:.1f} s: {growth:.1f}x")


def loop(bench: Bench) -> Iterator[Row]:
    found = bench.medians({"sweep": bench.creche("sweep", 10_000), "busy": bench.creche("busy")})
    stall, commit = found["sweep"]["stall_ms"], found["busy"]["commit_ms"]
    yield Row("Longest stall, pruning 10,000 tasks", f"{stall:.0f} ms")
    yield Row("Slowest commit beside a busy loop", f"{commit:.0f} ms")
    percent = bench.creche("idle", 65)()["percent"]
    yield Row("An idle host", f"{percent:.2f}% of a core")


def size(bench: Bench) -> Iterator[Row]:
    for on_signal, wait in enumerate(("a sleep", "a signal")):
        each = bench.creche("parked_memory", 20_000, on_signal)()["bytes_each"] / 1000
        yield Row(f"Memory for a task parked on {wait}, until it is unloaded", f"{each:.1f} KB")
    bench.creche("fill", 10_000, keep="small")()
    queued, finished = bench.creche("fill", 1_000_000, keep="large")().values()
    yield Row(
        "Memory for each of 1,000,000 tasks",
        f"queued {queued:.1f} bytes, finished {finished:.1f} bytes",
    )
    found = bench.medians({name: bench.creche("scale", keep=name) for name in ("small", "large")})
    for work, small in found["small"].items():
        large = found["large"][work]
        measured = f"{large:.2f} ms: {large / small:.2f}x that of 10,000 ({small:.2f})"
        yield Row(f"{work.capitalize()}, 1,000,000 rows", measured)

    def process(*argv: str) -> Trial:
        def trial() -> Figures:
            began = time.perf_counter()
            subprocess.run([sys.executable, *argv], stdout=subprocess.DEVNULL, check=True)
            return {"ms": (time.perf_counter() - began) * 1000}

        return trial

    trials = {
        "list": process("-m", "creche", "list", "--state-dir", str(bench.scratch / "small")),
        "import": process("-c", "import trio, apsw, cattrs, rich.table"),
    }
    listing, imports = (f["ms"] for f in Bench(bench.scratch, 15).medians(trials).values())
    measured = f"{listing:.0f} ms: {listing / imports:.2f}x its libraries' import ({imports:.0f})"
    yield Row("`creche list`, 10,000 rows", measured)


def steady(bench: Bench) -> Iterator[Row]:
    for name, peaks in bench.creche("steady", 600)().items():
        measured = ", ".join(f"{peak:.1f}" for peak in peaks) + " MiB"
        yield Row(f"Ten minutes of load: peak {name} in each two", measured)


Section = Callable[[Bench], Iterator[Row]]
LEADING: dict[str, Section] = {
    **{
        f"{name}{suffix}": functools.partial(agent_loop, size, at_once, tasks, bool(suffix))
        for suffix in ("", "_sdk")
        for name, size, at_once, tasks in (
            ("agents", "3 KB", 48, (288, 48)),
            ("one_agent", "3 KB", 1, (40, 12)),
            ("long_replies", "120 KB", 8, (16, 16)),
        )
    },
    "replay": functools.partial(replay, False),
    "replay_sdk": functools.partial(replay, True),
    **{section.__name__: section for section in (fresh_replies, throughput, large_value, fan_out)},
}
SECTIONS: dict[str, Section] = LEADING | {
    section.__name__: section
    for section in (streams, controls, slow_disk, reported, steps, cancel, loop, size, steady)
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure creche beside huey and DBOS.")
    parser.add_argument("sections", nargs="*", help=f"leading, or any of: {', '.join(SECTIONS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", type=Path, default=Path(), help="a directory on the disk to test")
    parser.add_argument("--chart", type=Path, help="where to write an SVG of the rates")
    parser.add_argument(
        "--cpu", action="store_true", help="time agent work by the processor, for a busy machine"
    )
    args = parser.parse_args()
    names = list(LEADING) if args.sections == ["leading"] else args.sections or list(SECTIONS)
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"no section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")

    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print("| Work | Measured |\n|---|---|")
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=args.dir) as scratch:
        bench = Bench(Path(scratch).resolve(), args.rounds, "cpu_ms" if args.cpu else "ms")
        for name in names:
            for row in SECTIONS[name](bench):
                print(row, flush=True)
    if args.chart and bench.rates:
        args.chart.write_text(chart.bars(bench.rates))


if __name__ == "__main__":
    main()
