"""The test kit itself."""

import logging
import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import creche
from creche.testing import (
    ScriptedBacking,
    ScriptedChannel,
    Simulation,
    Violation,
    sweep_crashes,
    sweep_faults,
)

CHAT = creche.Origin("chat", "ann")


@creche.task(resume=True)
async def research(ctx: creche.Context[list], topic: str) -> str:
    await ctx.step("search", lambda: ctx.deps.append("searched"))
    await ctx.sleep("rest", 7200)
    return f"all about {topic}"


@creche.task
async def nap(ctx, seconds: float) -> str:
    await trio.sleep(seconds)
    return "rested"


@creche.task
async def clinging(ctx: creche.Context[list], how: str) -> None:
    try:
        with trio.CancelScope(shield=how == "shielded"):
            await trio.sleep(1000)
            ctx.deps.append("went on")
    finally:
        with ctx.settling():
            await trio.sleep(0 if how == "brief" else 30)
            ctx.deps.append("cleaned up")
            await ctx.progress("cleaned up")


TASKS = [research, nap, clinging]


async def restart(sim):
    log = []
    async with sim.open_host(tasks=TASKS, deps=log) as host:
        await host.session("s").spawn(research("trio"))
        for seconds in range(5):
            await host.session("s").spawn(nap(seconds % 2))
        await sim.advance(3600)
        sim.crash()
    async with sim.open_host(tasks=TASKS, deps=log) as host:
        await sim.advance(3600)
        return log, await host.list(), await host.notices()


def test_a_run_gives_what_its_scenario_returns():
    log, tasks, notices = Simulation(seed=7).run(restart)
    assert log == ["searched"]
    assert (tasks[-1].status, tasks[-1].attempt) == ("succeeded", 1)  # no host had it then
    assert "all about trio" in notices[-1].text


def test_one_seed_gives_one_run_and_another_gives_another():
    sim = Simulation(seed=7)
    first = sim.run(restart), sim.timeline
    assert (sim.run(restart), sim.timeline) == first
    assert Simulation(seed=8).run(restart) != first[0]


def test_a_second_run_on_one_ledger_draws_new_ids(state):
    sim = Simulation(seed=7, state_dir=state)
    assert [len(sim.run(restart)[1]) for _ in range(2)] == [6, 12]


@pytest.mark.parametrize("how", ["shielded", "settling", "brief"])
async def test_a_crash_takes_no_time_and_no_shield_outlasts_it(sim, how):
    log = []
    async with sim.open_host(tasks=TASKS, deps=log) as host:
        await host.session("s").spawn(clinging(how))
        await sim.settle()
        sim.crash()
        await trio.sleep(5)
        log.append("the block went on")
    assert trio.current_time() == 0
    async with sim.open_host() as host:
        await sim.advance(2000)
        [task] = await host.list()
    assert (task.status, task.progress_summary, log) == ("lost", None, [])


async def test_a_crash_cuts_off_a_send_and_the_next_host_makes_it_again(sim):
    chat = ScriptedChannel(["hang"])
    async with sim.open_host(tasks=TASKS, channels={"chat": chat}) as host:
        await host.session("s", origin=CHAT).spawn(nap(0))
        await sim.settle()
        sim.crash()
    assert (len(chat.attempts), chat.received) == (1, [])
    async with sim.open_host(channels={"chat": chat}):
        await sim.settle()
    assert chat.attempts == chat.received * 2


async def test_one_of_two_hosts_can_crash(sim):
    async with sim.open_host(tasks=TASKS) as survivor:
        kept = await survivor.session("s").spawn(nap(100))
        async with sim.open_host(tasks=TASKS) as victim:
            lost = await victim.session("s").spawn(nap(100))
            sim.crash(victim)
        with pytest.raises(creche.HostClosed):
            await lost.wait()
        assert await kept.result() == "rested"
        assert (await survivor.get(lost.id)).status == "lost"


async def test_a_host_inside_the_block_of_one_that_crashes_goes_with_it(sim):
    async with sim.open_host() as outer, sim.open_host(tasks=TASKS) as inner:
        await inner.session("s").spawn(nap(100))
        sim.crash(outer)
    async with sim.open_host() as host:
        assert [task.status for task in await host.list()] == ["lost"]


async def test_a_crash_does_not_hide_a_failed_assertion(sim):
    async def block():
        async with sim.open_host():
            sim.crash()
            raise AssertionError("mine")

    with pytest.raises(AssertionError, match="mine"):
        await block()


async def test_a_crash_needs_an_open_host(sim):
    with pytest.raises(creche.InvalidInput, match="no such open host"):
        sim.crash()


@pytest.mark.parametrize(("end", "tasks"), [("crash", 2), ("cut_power", 1)])
async def test_a_commit_whose_sync_failed_outlives_a_crash_but_not_a_power_cut(sim, end, tasks):
    async with sim.open_host(tasks=TASKS) as host:
        await sim.settle()
        await host.session("s").spawn(nap(100))
        sim.fail("sync")
        with pytest.raises(creche.StorageError, match="I/O"):
            await host.session("s").spawn(nap(100))
        getattr(sim, end)()
    async with sim.open_host() as host:
        assert len(await host.list()) == tasks


@pytest.mark.parametrize(
    ("fault", "says", "landed"),
    [("busy", "write lock", 0), ("Full", "disk space", 0), ("io", "I/O", 0), ("landed", "I/O", 1)],
)
async def test_a_fault_strikes_once_or_lasts(sim, fault, says, landed):
    async with sim.open_host(tasks=TASKS) as host:
        chat = host.session("s")
        await sim.settle()
        sim.fail(fault)
        with pytest.raises(creche.StorageError, match=says):
            await chat.spawn(nap(100))
        assert len(await chat.list()) == landed
        await chat.spawn(nap(100))
        sim.fail(fault, seconds=math.inf)
        for _ in range(2):
            with pytest.raises(creche.StorageError, match=says):
                await chat.spawn(nap(100))
            await sim.advance(10)
        sim.heal()
        assert await (await chat.spawn(nap(1))).result() == "rested"


async def test_the_wall_clock_can_jump_while_trios_stands_still(sim):
    began = sim.now()
    sim.jump(-60)
    await sim.advance(10)
    assert (sim.now() - began, trio.current_time()) == (-50_000, 10)


async def test_a_slow_disk_makes_a_commit_take_time(sim):
    async with sim.open_host(tasks=TASKS) as host:
        sim.slow_disk(2)
        await host.session("s").spawn(nap(0))
        assert trio.current_time() > 0


async def test_a_scripted_channel_takes_each_send_as_it_is_told(sim):
    chat = ScriptedChannel(["refuse", "hang", "lose reply"])
    async with sim.open_host(tasks=TASKS, channels={"chat": chat}) as host:
        await host.session("s", origin=CHAT).spawn(nap(0))
        await sim.advance(120)
    assert (len(chat.attempts), len(chat.received), len(set(chat.attempts))) == (4, 2, 1)


async def test_a_scripted_backing_says_what_it_is_told(sim):
    backing = ScriptedBacking(["refuse"])
    backing.runs = {"gone": creche.Gone(), "done": creche.Outcome("failed"), "unknown": OSError()}
    async with sim.open_host(backings={"acp": backing}) as host:
        for run in ["gone", "done", "unknown", "alive", "stopped"]:
            await host.lifecycle.create_running(runtime="acp", task=run, run_id=run, owner_key="s")
        assert not await host.cancel("stopped")
        await sim.advance(600)
        assert {task.run_id: task.status for task in await host.list()} == {
            "gone": "lost",
            "done": "failed",
            "unknown": "running",
            "alive": "running",
            "stopped": "cancelled",
        }
    assert backing.cancelled == ["stopped"]


@pytest.mark.parametrize("seed", range(4))
def test_a_kill_logs_no_error(seed, caplog):
    Simulation(seed=seed).run(restart)
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


async def test_a_failed_sync_leaves_the_ledger_unlocked_for_another_host(sim):
    options = {"tasks": TASKS, "deps": [], "settings": creche.Settings(busy_timeout=0.01)}
    async with sim.open_host(**options) as one, sim.open_host(**options) as other:
        await sim.settle()
        sim.fail("sync")
        with pytest.raises(creche.StorageError):
            await one.session("s").spawn(nap(0))
        assert await (await other.session("s").spawn(nap(0))).result() == "rested"


def test_a_failure_comes_with_its_seed_and_a_timeline():
    async def scenario(sim):
        await restart(sim)
        raise ValueError

    with pytest.raises(ValueError, match="seed=7") as caught:
        Simulation(seed=7).run(scenario)
    [note] = caught.value.__notes__
    assert "3600.000  host 1  crashes" in note
    assert "research loaded" in note


def test_a_scenario_that_waits_for_ever_is_given_up_on():
    async def scenario(sim):
        async with sim.open_host(tasks=TASKS, deps=[]) as host:
            await sim.advance(600)
            await (await host.session("s").spawn(nap(10**6))).wait()

    with pytest.raises(Violation, match=r"still waiting after 120 s(.|\n)* 720\.000"):
        Simulation(patience=120).run(scenario)


def test_a_scenario_in_which_no_time_passes_is_given_up_on(monkeypatch):
    async def scenario(sim):
        async with sim.open_host() as host:
            while True:
                await host.list()

    monkeypatch.setattr("creche.testing.machine.world._SPIN", 100)
    with pytest.raises(Violation, match="no time passing"):
        Simulation().run(scenario)


def test_a_simulation_is_of_use_only_while_it_runs():
    async def again(sim):
        sim.run(again)

    with pytest.raises(creche.InvalidInput, match="not running"):
        Simulation().crash()
    with pytest.raises(creche.InvalidInput, match="running already"):
        Simulation().run(again)


async def one_nap(sim):
    try:
        async with sim.open_host(tasks=TASKS) as host:
            await host.session("s").spawn(nap(1))
    except creche.StorageError:
        pass
    sim.heal()
    async with sim.open_host() as host:
        return tuple(task.status for task in await host.list())


def test_a_sweep_crashes_before_and_after_each_commit():
    undisturbed, *others = sweep_crashes(one_nap)
    assert undisturbed == ("succeeded",)
    assert set(others) == {(), ("lost",), ("succeeded",)}
    assert len(sweep_crashes(one_nap, sample=2)) == 3


def test_a_sweep_tries_each_fault():
    assert set(sweep_faults(one_nap, faults=["sync", "landed"])) >= {(), ("succeeded",)}


def test_a_sweep_says_which_of_its_runs_failed():
    async def hopeful(sim):
        assert await one_nap(sim) != ("lost",)

    with pytest.raises(AssertionError, match=r"had a crash after transaction \d+"):
        sweep_crashes(hopeful)


async def test_a_users_own_tracer_is_still_called(sim, caplog):
    class Tracer(creche.Tracer):
        def capture(self):
            return "parent span"

    caplog.set_level(logging.WARNING)
    async with sim.open_host(tasks=TASKS, tracer=Tracer()) as host:
        record = await (await host.session("s").spawn(nap(1))).wait()
    assert (record.trace, caplog.records) == ("parent span", [])


def test_the_plugin_serves_another_project_and_leaves_its_other_tests_alone(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        """
import pytest, trio, trio.testing

@pytest.mark.parametrize("sim_seed", [1, 2])
async def test_simulated(sim, sim_seed):
    async with sim.open_host():
        await sim.advance(60)
    assert sim.seed == sim_seed and "is open" not in str(sim.timeline)

@pytest.mark.trio
async def test_real():
    assert not isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock)
"""
    )
    argv = [sys.executable, "-m", "pytest", "-q", "-p", "trio", "-p", "creche"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    ran = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "2 failed, 1 passed" in ran.stdout
    assert "Simulation(seed=2) went like this" in ran.stdout
    assert "60.000  host 1  is closed" in ran.stdout


def test_loading_the_plugin_loads_nothing_else_of_creche():
    program = "import sys, creche.testing.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    ours = {name for name in loaded if name.startswith(("creche", "trio", "apsw"))}
    package = {"creche", "creche._lazy", "creche.model", "creche.model.version"}
    assert ours == package | {"creche.testing", "creche.testing.plugin"}
    assert "Simulation" in dir(creche.testing)
    assert not hasattr(creche.testing, "Simulator")


def test_the_example_finds_the_crash_that_charges_twice(capsys):
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/testing_tasks.py"), run_name="__main__"
    )
    assert re.sub(r"the \d+ runs", "the runs", capsys.readouterr().out).splitlines() == [
        "careless: 1 charge after a crash in its sleep",
        "careless: charged twice in 1 of the runs of a sweep",
        "careful: 1 charge after a crash in its sleep",
        "careful: charged twice in 0 of the runs of a sweep",
    ]
