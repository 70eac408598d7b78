"""Pausing a cron job, and running one now."""

import pytest
import trio

import creche
from creche.testing.machine.virtual_time import EPOCH

MINUTE = 60


@creche.task(resume=True, timeout=900, lane="reports")
async def report(ctx, seconds: float = 0) -> float:
    await trio.sleep(seconds)
    ctx.deps.append((ctx.due_at - EPOCH) / 60_000)
    return seconds


@pytest.fixture
def fired():
    """The minutes at which the runs that have finished were due."""
    return []


@pytest.fixture
def worker(open_host, fired):
    return lambda: open_host(tasks=[report], deps=fired, lanes={"reports": 9})


@pytest.mark.parametrize("missed", ["once", "all", "skip"])
async def test_the_times_in_a_pause_get_no_run(worker, fired, missed):
    async with worker() as host:
        chat = host.session("s")
        await chat.schedule("j", "*/10 * * * *", report(), missed=missed)
        await trio.sleep(15 * MINUTE)
        paused = await chat.pause_job("j")
        await trio.sleep(25 * MINUTE + 1)
        going = await chat.unpause_job("j")
        await trio.sleep(15 * MINUTE)
    assert fired == [10, 50]
    assert (paused.paused, paused.next_at) == (True, None)
    assert (going.paused, going.next_at) == (False, EPOCH + 3_000_000)


@pytest.mark.parametrize("expr", ["*/10 * * * *", "*/5 * * * *"])
async def test_a_job_stays_paused_when_a_new_host_schedules_it_again(worker, fired, expr):
    async with worker() as host:
        await host.session("s").schedule("j", "*/10 * * * *", report())
        await host.pause_job("j")
    async with worker() as host:
        assert (await host.session("s").schedule("j", expr, report())).paused
        await trio.sleep(30 * MINUTE)
    assert fired == []


async def test_a_pause_lets_the_active_run_finish(worker, fired):
    async with worker() as host:
        await host.session("s").schedule("j", "*/10 * * * *", report(120))
        await trio.sleep(11 * MINUTE)
        await host.pause_job("j")
        await trio.sleep(30 * MINUTE)
    assert fired == [10]


async def test_unpausing_a_job_that_is_not_paused_keeps_its_missed_times(worker, open_host, fired):
    async with worker() as host:
        await host.session("s").schedule("j", "*/10 * * * *", report(), missed="all")
    await trio.sleep(25 * MINUTE)
    async with open_host() as host:
        await host.unpause_job("j")
    async with worker():
        await trio.sleep(1)
    assert fired == [10, 20]


async def test_a_run_now_is_the_jobs_last_run_and_leaves_its_schedule(worker, fired):
    async with worker() as host:
        chat = host.session("s")
        await chat.schedule("j", "*/10 * * * *", report(1), notify="done_only", label="Report")
        await trio.sleep(3 * MINUTE)
        handle = await chat.run_job("j")
        assert await handle.result() == 1
        run, [job], [notice] = await chat.get(handle.id), await chat.jobs(), await chat.notices()
        await trio.sleep(8 * MINUTE)
    assert fired == [3, 10]
    assert (run.runtime, run.label, notice.task_id) == ("cron", "Report", run.task_id)
    assert run.run_id == f"manual:j:{EPOCH + 180_000}"
    assert (job.last_at, job.last_task_id) == (run.due_at, run.task_id)


async def test_a_paused_job_can_be_run_now_and_stays_paused(worker, fired):
    async with worker() as host:
        await host.session("s").schedule("j", "* * * * *", report())
        await host.pause_job("j")
        await host.run_job("j")
        await trio.sleep(5 * MINUTE)
    assert fired == [0]


async def test_a_run_now_is_refused_beside_an_active_run(worker, fired):
    async with worker() as host:
        await host.session("s").schedule("j", "@daily", report(60))
        first = await host.run_job("j")
        with pytest.raises(creche.Conflict, match=f"running already, as task {first.id[-8:]}"):
            await host.run_job("j")
    assert fired == [0]


async def test_a_job_that_allows_overlap_can_be_run_twice_at_once(worker, fired):
    async with worker() as host:
        await host.session("s").schedule("j", "@daily", report(60), overlap=True)
        await host.run_job("j"), await host.run_job("j")
    assert fired == [0, 0]


async def test_a_time_that_comes_during_a_run_now_waits_for_it(worker, fired):
    async with worker() as host:
        await host.session("s").schedule("j", "10 * * * *", report(12 * MINUTE))
        await host.run_job("j")
        await trio.sleep(11 * MINUTE)
        assert len(await host.list()) == 1
        await trio.sleep(2 * MINUTE)
    assert fired == [0, 10]


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize(("options", "timeout"), [({}, 900), ({"timeout": 5}, 5)])
async def test_a_clients_run_now_takes_the_definitions_defaults(
    worker, state, machine, fired, published, options, timeout
):
    if published:
        async with worker():
            pass
    async with creche.open_client(state, environment=machine) as client:
        await client.session("s").schedule("j", "@daily", report(), **options)
        handle = await client.run_job("j")
    async with worker() as host:
        run = await (await host.handle(handle.id)).wait()
    assert (run.runtime, run.lane, run.resume, run.timeout) == ("cron", "reports", True, timeout)
    assert (run.notify_policy, fired) == ("silent", [0])


@pytest.mark.parametrize("lanes", [{}, {"reports": 1}])
async def test_a_host_that_cannot_run_a_job_leaves_its_run_queued(worker, open_host, fired, lanes):
    async with worker() as host:
        await host.session("s").schedule("j", "@daily", report())
    async with open_host(lanes=lanes) as host:
        await trio.sleep(MINUTE)
        await host.run_job("j")
    async with worker():
        pass
    assert fired == [1]


def test_the_sync_client_pauses_and_runs_jobs(state):
    with creche.Client(state) as client:
        client.session("s").schedule("j", "@daily", report())
        assert client.pause_job("j").paused
        assert client.get(client.session("s").run_job("j").id).source_id == "j"
        assert not client.session("s").unpause_job("j").paused


@pytest.mark.parametrize("call", ["pause_job", "unpause_job", "run_job"])
async def test_a_session_cannot_reach_another_owners_job(worker, call):
    async with worker() as host:
        job = await host.system("s").schedule("j", "@daily", report())
        for which in ("j", job):
            with pytest.raises(creche.NotFound, match="Cron job not found: j"):
                await getattr(host.session("s"), call)(which)
        assert (await host.jobs(), await host.list()) == ([job], [])


async def test_a_host_needs_the_record_of_a_job_whose_id_is_shared(worker):
    async with worker() as host:
        await host.session("a").schedule("j", "@daily", report())
        job = await host.session("b").schedule("j", "@daily", report())
        with pytest.raises(creche.Conflict, match="session 'a', session 'b'; say whose"):
            await host.pause_job("j")
        await host.pause_job(job)
        assert {job.owner_key: job.paused for job in await host.jobs()} == {"a": False, "b": True}
