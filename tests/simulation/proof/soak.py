"""The proof at length, in parallel processes: ``make soak``."""

import argparse
import collections
import concurrent.futures
import gc
import multiprocessing
import sys
import time
import traceback

from creche.testing import sweep_crashes, sweep_faults
from proof import backlog, random_workload, real_kills, reference_model
from proof.driver import nothing_left_behind
from proof.scenarios import SCENARIOS

SEEDS_A_JOB, KILLS_A_JOB = 20, 50
#: Most seeds are cut to this part of their length, which tries more settings in the same time.
SHORT, FULL_EVERY = 0.15, 7


def random_workloads(seeds):
    for seed in seeds:
        with nothing_left_behind():
            random_workload.run(seed, SHORT if seed % FULL_EVERY else 1)
    return {"seeds": len(seeds)}


def sigkills(seed, count):
    counts = real_kills.run(seed, count)
    return {"SIGKILLs": count} | {f"real {what}": n for what, n in counts.items()}


def sweeps(name, sample):
    scenario = SCENARIOS[name]
    with nothing_left_behind():
        return {
            "swept crashes": len(sweep_crashes(scenario, again=2, sample=sample)),
            "swept power cuts": len(sweep_crashes(scenario, power=True)),
            # Few faults are so hard to get right, and `make test` tries only one of these.
            "swept commits that seem to fail": len(sweep_faults(scenario, faults=["landed"])),
            "swept faults": len(sweep_faults(scenario, sample=sample)),
            "swept lasting faults": len(sweep_faults(scenario, seconds=12, sample=sample)),
        }


def backlogs(sample):
    with nothing_left_behind():
        return {"swept faults with fifty tasks": backlog.sweep(sample)}


def programs(count):
    reference_model.check(count, derandomize=False)
    return {"model programs": count}


def collect_less_often():
    gc.freeze()
    gc.set_threshold(20_000)


def attempt(job, *arguments):
    """Pickling would lose an error's notes and causes, so it comes back as text."""
    try:
        return job(*arguments), ""
    except Exception:
        return {"FAILED jobs": 1}, f"{job.__name__}{arguments}\n{traceback.format_exc()}"


def plan(options):
    for done in range(0, options.kills, KILLS_A_JOB):
        yield sigkills, options.first + done, min(KILLS_A_JOB, options.kills - done)
    if options.places:
        yield backlogs, None
        yield from ((sweeps, name, options.places) for name in SCENARIOS)
    if options.programs:
        yield programs, options.programs
    seeds = range(options.first, options.first + options.seeds)
    for done in range(0, len(seeds), SEEDS_A_JOB):
        yield random_workloads, seeds[done : done + SEEDS_A_JOB]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="random workloads")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--kills", type=int, default=200, help="real SIGKILLs")
    parser.add_argument("--places", type=int, default=4, help="the most to try in each sweep")
    parser.add_argument("--programs", type=int, default=200, help="programs for the model")
    parser.add_argument("--jobs", type=int, help="processes; by default one for each core")
    options, began = parser.parse_args(argv), time.monotonic()
    totals, spawn = collections.Counter(), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, spawn, collect_less_often) as pool:
        try:
            jobs = [pool.submit(attempt, *job) for job in plan(options)]
            for number, job in enumerate(concurrent.futures.as_completed(jobs), start=1):
                counts, failure = job.result()
                totals.update(counts)
                if failure or number % 50 == 0:
                    print(failure or f"{number} of {len(jobs)} jobs", file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)
    for name, count in sorted(totals.items()):
        print(f"{count:8,} {name}")
    print(f"{time.monotonic() - began:8,.0f} seconds")
    return int("FAILED jobs" in totals)


if __name__ == "__main__":
    sys.exit(main())
