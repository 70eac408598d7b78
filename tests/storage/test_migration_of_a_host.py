"""The jobs, notices, flows, reported runs and queue of a killed host of format 1 all go on."""

import contextlib
import sys

import apsw
import pytest
import trio
from doubles import HOUR, Chat, settle, texts
from process_tools import PROGRAMS

FIXTURES = PROGRAMS / "format_1"
sys.path.insert(0, str(FIXTURES))
import old_tasks as old  # noqa: E402


@pytest.fixture
def world():
    return old.World("new")


@pytest.fixture
def chat():
    return Chat()


@pytest.fixture
def upgrade(state, machine, open_host, world, chat):
    """Opens a host on the old ledger, a minute after the old host was killed."""
    state.mkdir()
    with contextlib.closing(apsw.Connection(str(state / "ledger.sqlite"))) as db:
        db.execute((FIXTURES / "host.sql").read_text()).fetchall()
    machine.jump(HOUR + 60)
    channels = dict.fromkeys(("up", "down", "slow", "gone"), chat)
    return lambda: open_host(tasks=[old.errand], deps=world, lanes={"narrow": 1}, channels=channels)


async def test_the_dead_hosts_run_is_lost_and_its_queue_runs_in_order(upgrade, world):
    async with upgrade() as host:
        await settle()
        session = host.session("q")
        ended = {task.label: task.status for task in await session.list()}
        assert ended == {"endless": "lost", "keyed": "succeeded", "urgent": "succeeded"}
        again = await session.spawn(old.errand("keyed"), key="k")
        assert (await again.result(), world.calls) == ("keyed (new)", ["urgent", "keyed"])
        assert len(await host.hosts()) == 1


async def test_jobs_fire_for_the_times_that_they_missed_and_can_be_paused(upgrade, machine, world):
    machine.jump(2 * HOUR)
    async with upgrade() as host:
        await settle()
        assert (world.calls.count("s"), world.calls.count("t")) == (2, 2)
        await host.session("t").pause_job("hourly")
        await trio.sleep(HOUR)
        assert (world.calls.count("s"), world.calls.count("t")) == (3, 2)
        assert await (await host.run_job("nightly")).result() == "ops (new)"


async def test_notices_that_were_on_their_way_are_sent_once_and_in_order(upgrade, chat):
    async with upgrade():
        await trio.sleep(600)
    sent = {
        key: [n.kind for n in chat.sent if n.session_key == key] for key in ("refused", "in flight")
    }
    assert sent == {"refused": ["started", "terminal"], "in flight": ["terminal"]}
    assert len(chat.sent) == 3


async def test_an_inbox_is_kept_and_a_failed_notice_can_be_redelivered(upgrade, chat):
    async with upgrade() as host:
        assert (await texts(host.session("inbox")))[-1].endswith("inbox (old)")
        [failed] = await host.session("given up").list()
        await host.redeliver(failed.task_id)
        await settle()
        assert sum(text.endswith("given up (old)") for text in chat.texts) == 1
        assert not await host.session("given up").notices()


async def test_reported_runs_and_their_flow_are_finished(upgrade):
    async with upgrade() as host:
        running = await host.get("running")
        assert (running.status, running.progress_summary) == ("running", "half way")
        for run_id in ("queued", "running"):
            [ended] = await host.lifecycle.complete(run_id, terminal_summary="Fine.")
            assert ended.status == "succeeded"
        flow = await host.session("r").flow(running.parent_flow_id)
        record = await flow.get()
        assert (record.status, record.state) == ("waiting", {"round": 1})
        await flow.finish(expected_revision=record.revision)
        assert len(await host.session("r").notices()) == 2
