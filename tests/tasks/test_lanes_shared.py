"""``Lane(n, shared=True)``: slots that are counted over all hosts."""

import contextlib
import os
import random
import signal
import subprocess
import sys

import apsw
import pytest
import trio
from durable_tools import start
from process_tools import PROGRAMS
from programs import gpu_host

import creche
from creche.testing import sweep_crashes, sweep_faults

ONE = creche.Lane(1, shared=True)


class Gpu(list):
    """Who began to use it and when, and the most that ever used it at once."""

    users = peak = 0

    async def use(self, name, seconds, cleanup=0):
        self.append(f"{name}@{trio.current_time():g}")
        self.users += 1
        self.peak = max(self.peak, self.users)
        try:
            await trio.sleep(seconds)
        finally:
            if cleanup:
                with trio.CancelScope(shield=True):
                    await trio.sleep(cleanup)
            self.users -= 1


async def render(ctx, name: str, seconds: float = 10, cleanup: float = 0, nap: float = 0) -> None:
    if nap:
        await ctx.sleep("nap", nap)
    await ctx.deps.use(name, seconds, cleanup)


old, new = (creche.task(name=name, lane="gpu", resume=True)(render) for name in ("old", "new"))


@pytest.fixture
def gpu():
    return Gpu()


@contextlib.asynccontextmanager
async def hosts(sim, gpu, *kinds, **options):
    """A host for each definition and lane in ``kinds``. Any may crash or stop on its own."""

    async def serve(definition, lane, task_status):
        lanes = {"gpu": lane}
        async with sim.open_host(tasks=[definition], deps=gpu, lanes=lanes, **options) as host:
            task_status.started(host)
            await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        yield [await nursery.start(serve, *kind) for kind in kinds]
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("first", "second", "peak"),
    [
        (ONE, ONE, 1),
        (creche.Lane(3, shared=True), creche.Lane(3, shared=True), 3),
        (creche.Lane(3, shared=True), creche.Lane(2, shared=True), 2),
        (creche.Lane(2, shared=True), 5, 2),
        (5, creche.Lane(2, shared=True), 2),
        (creche.Lane(2), 3, 5),
    ],
)
async def test_the_least_shared_number_binds_every_host(sim, gpu, first, second, peak):
    async with hosts(sim, gpu, (old, first), (new, second)) as (a, b):
        for _ in range(6):
            await start(a, old("a"))
            await start(b, new("b"))
        await sim.advance(10 * -(-12 // peak) + 1)
    assert (gpu.peak, len(gpu), gpu.users) == (peak, 12, 0)


async def test_a_plain_number_still_binds_its_own_host(sim, gpu):
    async with hosts(sim, gpu, (old, creche.Lane(3, shared=True)), (new, 1)) as (_, b):
        await start(b, new("b"))
        await start(b, new("b"))
        await sim.advance(11)
    assert gpu == ["b@0", "b@10"]


async def test_a_hosts_number_goes_when_it_does(sim, gpu):
    async with hosts(sim, gpu, (old, ONE), (new, creche.Lane(2, shared=True))) as (a, b):
        await start(b, new("b"))
        await start(b, new("b"))
        await sim.advance(3)
        a.stop()
        await sim.advance(1)
    assert gpu == ["b@0", "b@3"]


async def test_a_new_host_counts_the_slots_that_are_already_in_use(sim, gpu):
    async with hosts(sim, gpu, (old, 2)) as [a]:
        await start(a, old("a", 10))
        await start(a, old("a", 20))
        async with hosts(sim, gpu, (new, ONE)) as [b]:
            await (await start(b, new("b"))).result()
    assert gpu == ["a@0", "a@0", "b@20"]


async def test_a_deploy_hands_the_one_slot_on_once_the_old_task_is_done(sim, gpu):
    async with hosts(sim, gpu, (old, ONE)) as [a]:
        handles = [await start(a, old(name)) for name in "xy"]
        async with hosts(sim, gpu, (old, ONE)) as [b]:
            a.stop(drain=60)
            await (await b.handle(handles[1].id)).result()
    assert gpu == ["x@0", "y@10"]


async def test_hosts_with_different_work_take_turns(sim, gpu):
    async with hosts(sim, gpu, (old, ONE), (new, ONE)) as (a, b):
        for host, call in [(a, old("a"))] * 20 + [(b, new("b"))] * 2:
            await start(host, call)
        await sim.advance(55)
    assert gpu == ["a@0", "b@10", "a@20", "b@30", "a@40", "a@50"]


async def test_priority_holds_between_hosts(sim, gpu):
    async with hosts(sim, gpu, (old, ONE), (new, ONE)) as (a, b):
        await start(a, old("first"))
        await start(b, new("low"), priority=-1)
        await start(a, old("usual"))
        for _ in range(2):
            await start(b, new("high"), priority=1)
        await sim.advance(45)
    assert gpu == ["first@0", "high@10", "high@20", "usual@30", "low@40"]


async def test_a_task_that_both_can_run_stays_with_the_host_that_freed_the_slot(sim, gpu):
    async with hosts(sim, gpu, (old, ONE), (old, ONE)) as (a, b):
        for _ in range(3):
            await start(a, old("a"))
        await sim.advance(25)
        assert [host.statistics().slots_used["gpu"] for host in (a, b)] == [1, 0]


async def test_a_parked_task_gets_its_slot_back_before_another_hosts_queue(sim, gpu):
    async with hosts(sim, gpu, (old, ONE), (new, ONE)) as (a, b):
        sleeper = await start(a, old("woken", nap=5))
        for _ in range(2):
            await start(b, new("b"), priority=9)
        await sim.advance(6)
        assert (await a.waits(sleeper.id)).description == 'waiting for a slot in lane "gpu"'
        await sim.advance(20)
    assert gpu == ["b@0", "woken@10", "b@20"]


async def test_a_stopping_task_keeps_its_slot_until_it_has_cleaned_up(sim, gpu):
    async with hosts(sim, gpu, (old, ONE), (new, ONE)) as (a, b):
        doomed = await start(a, old("a", 100, cleanup=7))
        waiting = await start(b, new("b"))
        await b.cancel(doomed.id)
        await waiting.result()
    assert gpu == ["a@0", "b@7"]


async def test_a_dead_hosts_slot_comes_free_long_before_the_next_sweep(sim, gpu):
    async with hosts(sim, gpu, (old, ONE), (new, ONE)) as (a, b):
        await start(a, old("a", 100))
        waiting = await start(b, new("b"))
        await sim.advance(5)
        sim.crash(a)
        await waiting.result()
    assert gpu == ["a@0", "b@6"]


async def test_a_slot_is_not_kept_for_a_host_that_died_waiting_for_it(sim, gpu):
    async with hosts(sim, gpu, (old, ONE), (new, ONE)) as (a, b):
        await start(a, old("a"))
        await start(b, new("b"))
        last = await start(a, old("a"))
        await sim.advance(5)
        sim.crash(b)
        await last.result()
    assert gpu == ["a@0", "a@12"]


async def test_a_slot_is_not_kept_for_a_task_that_was_cancelled(sim, gpu):
    async with hosts(sim, gpu, (old, ONE), (new, ONE)) as (a, b):
        await start(a, old("a"))
        await a.cancel((await start(b, new("b"))).id)
        await (await start(a, old("a"))).result()
    assert gpu == ["a@0", "a@10"]


async def test_a_closing_host_waits_for_a_slot_for_what_it_queued(sim, gpu):
    async with hosts(sim, gpu, (old, ONE)) as [a]:
        await start(a, old("a"))
        async with sim.open_host(tasks=[new], deps=gpu, lanes={"gpu": ONE}) as b:
            await start(b, new("b"))
    assert gpu == ["a@0", "b@10"]


async def test_a_closing_host_does_not_wait_for_what_another_queued(sim, gpu):
    async with hosts(sim, gpu, (old, ONE)) as [a]:
        for _ in range(2):
            await start(a, old("a"))
        async with sim.open_host(tasks=[old], deps=gpu, lanes={"gpu": ONE}):
            await sim.settle()
        assert trio.current_time() == 0


async def test_a_session_at_its_cap_keeps_no_slot_from_another_host(sim, gpu):
    two, settings = creche.Lane(2, shared=True), creche.Settings(session_slots=1)
    async with hosts(sim, gpu, (old, two), (new, two), settings=settings) as (a, b):
        for _ in range(2):
            await start(a, old("a"))
        await start(b, new("b"))
        await sim.advance(11)
    assert gpu == ["a@0", "b@0", "a@10"]


async def test_hosts_that_wait_for_a_slot_write_nothing_meanwhile(sim, gpu):
    lane = creche.Lane(2, shared=True)
    async with hosts(sim, gpu, (old, lane), (new, lane), (new, lane)) as (a, b, c):
        for _ in range(2):
            await start(a, old("a", 100))
        for number in range(40):
            await b.session(f"s{number}").spawn(new("b"))
        await sim.advance(1)
        before = [host.statistics().commits for host in (a, b, c)]
        await sim.advance(30)
        assert [host.statistics().commits for host in (a, b, c)] == before


@pytest.mark.parametrize(
    ("slots", "shared", "error"),
    [(0, True, "at least 1"), (1.5, True, "must be an int"), (1, "yes", "True or False")],
)
def test_a_bad_lane_is_refused(slots, shared, error):
    with pytest.raises(creche.InvalidInput, match=error):
        creche.Lane(slots, shared=shared)


@pytest.mark.parametrize("seed", range(2))
async def test_random_work_on_three_hosts_keeps_to_the_limit_and_all_ends(sim, gpu, seed):
    chance = random.Random(seed)
    lane = creche.Lane(chance.choice([1, 2, 3]), shared=True)
    settings = creche.Settings(session_slots=chance.choice([None, 1, 2]), unload_after=2)
    sim.slow_disk(0.05)
    kinds = [(old, lane), (new, 5), (old, lane)]
    async with hosts(sim, gpu, *kinds, settings=settings) as (a, b, doomed):
        ids = []
        for number in range(40):
            host, kind = chance.choice([(a, old), (b, new)])
            call = kind("x", chance.uniform(0, 3), nap=chance.choice([0, 0, 1, 9]))
            session = host.session(chance.choice("stuv"))
            ids.append((await session.spawn(call, priority=chance.choice([0, 0, 1]))).id)
            if chance.random() < 0.15:
                await host.cancel(chance.choice(ids))
            if number == 30:
                sim.crash(doomed)
        ends = {(await (await a.handle(task_id)).wait()).status for task_id in ids}
    assert gpu.peak == lane.slots
    assert ends <= {"succeeded", "cancelled"}


async def contend(sim):
    """Two hosts, each with a parked task and a plain one. Then a third finishes what is left."""
    gpu, lanes = Gpu(), {"gpu": ONE}

    async def spawn(host, kind):
        calls = {"naps": kind("naps", 3, nap=2), "plain": kind("plain", 3)}
        return [await start(host, call, key=kind.name + key) for key, call in calls.items()]

    async def serve(kind):
        with contextlib.suppress(creche.StorageError):
            async with sim.open_host(tasks=[kind], deps=gpu, lanes=lanes) as host:
                await spawn(host, kind)
                await trio.sleep(20)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(serve, old)
        nursery.start_soon(serve, new)
    sim.heal()
    async with sim.open_host(tasks=[old, new], deps=gpu, lanes=lanes) as host:
        await creche.gather([*await spawn(host, old), *await spawn(host, new)])
    return gpu.peak


def test_the_limit_holds_and_all_work_ends_whichever_commit_a_crash_hits():
    assert set(sweep_crashes(contend, sample=20)) == {1}


def test_the_limit_holds_and_all_work_ends_whichever_write_fails():
    assert set(sweep_faults(contend, sample=3)) == {1}


@contextlib.contextmanager
def real_host(state, release):
    argv = [sys.executable, PROGRAMS / "gpu_host.py", state, release]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"open\n"
            yield process
        finally:
            process.kill()


def until_working(client, handle):
    events = client.events(timeout=30)
    next(event for event in events if (event.task_id, event.kind) == (handle.id, "progress"))


def test_real_hosts_take_turns_at_one_lock_and_outlive_each_other(state):
    with real_host(state, "old") as a, real_host(state, "new"), creche.Client(state) as client:
        me = client.session("me")
        handles = [me.spawn(kind(False)) for kind in [gpu_host.old, gpu_host.new] * 5]
        assert {handle.wait(timeout=30).status for handle in handles} == {"succeeded"}
        until_working(client, me.spawn(gpu_host.old(True)))
        waiting = me.spawn(gpu_host.new(False))
        a.kill()
        assert waiting.wait(timeout=30).status == "succeeded"


async def test_a_slot_is_not_kept_for_a_frozen_host(state, open_host):
    def bids():
        with contextlib.closing(apsw.Connection(str(state / "ledger.sqlite"))) as db:
            db.set_busy_timeout(30_000)
            db.execute("BEGIN IMMEDIATE")  # so that the other is not frozen with the write lock
            if found := db.execute("SELECT count(*) FROM bids").get:
                frozen.send_signal(signal.SIGSTOP)
                os.waitpid(frozen.pid, os.WUNTRACED)
            return found

    async with open_host(tasks=[gpu_host.old], deps=state, lanes=gpu_host.LANES) as host:
        blocker = await start(host, gpu_host.old(True))
        with real_host(state, "new") as frozen, creche.Client(state) as client:
            client.session("me").spawn(gpu_host.new(False))
            while not bids():
                await trio.lowlevel.checkpoint()
            waiting = await start(host, gpu_host.old(False))
            await blocker.cancel()
            await waiting.result()
            assert trio.current_time() == 4
