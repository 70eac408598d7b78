"""The proof, cut short. ``make soak`` runs it at length."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import trio
from proof import random_workload, real_kills, reference_model, soak
from proof.backlog import wait_for
from proof.driver import Driver, nothing_left_behind
from proof.scenarios import SCENARIOS

from creche.model.task import TaskFields
from creche.testing import Simulation, sweep_crashes, sweep_faults

NAMES = list(SCENARIOS)


@pytest.mark.parametrize("name", NAMES)
def test_a_crash_before_or_after_a_commit_breaks_no_promise(name):
    with nothing_left_behind():
        assert len(sweep_crashes(SCENARIOS[name], power=True, sample=6)) == 7


@pytest.mark.parametrize("name", NAMES[::2])
def test_a_second_crash_during_recovery_breaks_no_promise(name):
    with nothing_left_behind():
        assert len(sweep_crashes(SCENARIOS[name], again=1, sample=1, seed=3)) >= 2


@pytest.mark.parametrize(("number", "name"), list(enumerate(NAMES[1::2])))
def test_a_passing_or_lasting_fault_in_storage_breaks_no_promise(number, name):
    with nothing_left_behind():
        runs = sweep_faults(SCENARIOS[name], seconds=12 * (number % 2), sample=1, seed=number)
    assert len(runs) == 6


def test_a_random_workload_on_two_hosts_breaks_no_promise():
    assert soak.random_workloads(range(12)) == {"seeds": 12}


def test_the_witness_allows_for_changed_inputs_whose_old_outcome_a_crash_hid():
    assert soak.random_workloads([10353]) == {"seeds": 1}


def test_real_sigkills_break_no_promise():
    children = psutil.Process().children()
    assert sum(real_kills.run(seed=1, kills=4).values()) > 0
    assert psutil.Process().children() == children


def test_a_host_does_what_an_independent_model_does():
    reference_model.check(10, derandomize=True)


def test_a_seed_gives_the_same_run_in_any_process():
    program = "from proof import random_workload; print(*random_workload.run(5), sep='\\n')"
    env = os.environ | {"PYTHONHASHSEED": "123"}
    argv = [sys.executable, "-c", program]
    ran = subprocess.run(argv, cwd=Path(__file__).parent, env=env, capture_output=True, text=True)
    with nothing_left_behind():
        assert ran.stdout.splitlines() == random_workload.run(5)


def test_the_soak_counts_what_it_ran_and_reports_what_failed(capsys):
    argv = "--seeds 2 --kills 0 --places 0 --programs 0 --jobs 1"
    assert soak.main(argv.split()) == 0
    assert "2 seeds" in capsys.readouterr().out
    counts, failure = soak.attempt(soak.sweeps, "no such scenario", 1)
    assert counts == {"FAILED jobs": 1}
    assert "KeyError" in failure


def test_fifty_tasks_outlast_a_busy_or_full_disk_during_their_recovery():
    assert soak.backlogs(sample=6) == {"swept faults with fifty tasks": 13}


async def test_memory_follows_running_work_and_not_the_ledger(sim):
    def records():
        gc.collect()
        return sum(issubclass(type(thing), TaskFields) for thing in gc.get_objects())

    gate = trio.Event()
    async with sim.open_host(tasks=[wait_for], deps=gate, lanes={"default": 5}) as host:
        before = records()
        async with trio.open_nursery() as nursery:
            for _ in range(500):
                nursery.start_soon(host.session("s").spawn, wait_for())
        await sim.advance(60)
        assert records() - before <= 20
        gate.set()
        await sim.advance(60)
        assert records() - before <= 5
        assert len(await host.notices()) == 500


async def test_a_run_that_has_timed_out_may_stay_parked_through_its_grace(sim):
    async def block(host):
        script = [["branches", [["sleep", 3]], [["shield", 15]]]]
        handle = await driver.spawn(host, "bob", "plain", script, timeout=2)
        await sim.advance(5)
        assert (await host.get(handle.id)).waiting_on == "sleep"
        await driver.check_promises(host)
        assert (await host.get(handle.id)).status == "timed_out"

    driver = Driver(sim, settlement_grace=20)
    assert await driver.run_host(block)


def test_the_model_and_the_host_give_a_slot_to_the_session_with_the_fewest():
    machine = reference_model.Machine()
    machine.open(seed=0)
    try:
        for session in ["bob", "ann", "bob", "ann"]:
            machine.spawn(session=session, kind="plain", priority=0, key=None)
            machine.agree()
        machine.finish(number=0, status="succeeded")
        machine.agree()
    finally:
        machine.teardown()
    assert [task.status for task in machine.model.tasks[2:]] == ["queued", "running"]


@pytest.mark.parametrize(
    ("name", "endings", "tidied"),
    [
        ("unloading_and_waking", ["succeeded"] * 2, 0),
        ("stopping_unloaded_tasks", ["timed_out", "cancelled", "cancelled"], 2),
    ],
)
def test_the_scenarios_of_unloading_unload_every_task(name, endings, tidied):
    sim = Simulation()
    outside = sim.run(SCENARIOS[name]).outside
    assert [row.status for row in outside.committed.values()] == endings
    assert len(outside.tidied) == tidied
    for task_id in outside.committed:
        assert any(f"{task_id[-8:]} resumable unloaded" in line for line in sim.timeline)
