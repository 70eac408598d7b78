"""Remote lanes, on virtual time, with a `Remote` that the test steers."""

import asyncio
import collections
import types
from unittest import mock

import pytest
import trio

import creche
from creche import Outcome
from creche.actors.registry import Registry
from creche.model.journal import Entry, Key, from_link, to_link
from creche.storage import remote

DONE = Outcome("succeeded", result="[1, 2]")


class Far(creche.Remote):
    def __init__(self):
        self.reachable = True
        self.starts = []
        self.cancels = []
        self.assignments = {}
        self.start_takes = 0
        self.on_cancel = None
        self.steps = {}
        self.inherited = {}
        self.fetchable = True
        self._outcomes = {}
        self._ended = collections.defaultdict(trio.Event)

    def admit(self, arguments):
        if len(arguments) > 100:
            raise creche.InvalidInput("too large")

    async def start(self, assignment):
        self._reach()
        if "never" in assignment.arguments:
            raise creche.InvalidInput("not here")
        self.starts.append(assignment.task.task_id)
        self.inherited[assignment.task.task_id] = [e.key.name for e in from_link(assignment.steps)]
        await trio.sleep(self.start_takes)

    async def follow(self, assignment):
        self._reach()
        self.assignments[assignment.task.task_id] = assignment
        await self._ended[assignment.task.task_id].wait()
        return self._outcomes[assignment.task.task_id]

    async def cancel(self, task):
        self._reach()
        self.cancels.append(task.task_id)
        return self.on_cancel

    async def fetch_steps(self, task):
        self._reach()
        if not self.fetchable:
            raise ConnectionError("no route")
        return self.steps

    def record(self, name):
        number = len(self.steps)
        entry = Entry(Key("step", name), "succeeded", position=number + 1, value="1")
        [(key, value, _)] = to_link([entry], number)
        self.steps[key] = value

    def end(self, task_id, outcome=DONE):
        self._outcomes[task_id] = outcome
        self._ended[task_id].set()

    def _reach(self):
        if not self.reachable:
            raise ConnectionError("no route")


@creche.task(lane="far", retry=creche.Retry(2), timeout=9)
async def work(ctx, text: str = "") -> list[int]:
    raise AssertionError("it ran in the host")


@creche.task(resume=True)
async def parent(ctx) -> list[int]:
    return await (await ctx.spawn(work())).result()


@pytest.fixture
def far():
    return Far()


@pytest.fixture
def able_host(open_host, far):
    return lambda: open_host(tasks=[work, parent], lanes={"far": far})


async def left_running(able_host):
    async with able_host() as host:
        return (await host.session("s").spawn(work())).id


async def test_a_remote_task_is_queued_until_reported_and_gives_its_result(able_host, far):
    async with able_host() as host:
        chat = host.session("s")
        handle = await chat.spawn(work("hi"), notify="state_changes")
        await trio.sleep(1)
        assignment = far.assignments[handle.id]
        assert (assignment.arguments, assignment.task.timeout) == ('{"text":"hi"}', 9)
        assert (assignment.retry, assignment.max_crashes) == (creche.Retry(2), 5)
        assert (await host.get(handle.id)).status == "queued"
        assert host.statistics().tasks_held == 0
        for _ in range(2):
            await assignment.report("half way", attempt=2)
        record = await host.get(handle.id)
        assert (record.status, record.progress_summary, record.attempt) == (
            "running",
            "half way",
            2,
        )
        far.end(handle.id)
        assert await handle.result() == [1, 2]
        await assignment.report("too late")
        assert (await host.get(handle.id)).progress_summary == "half way"
        assert len(await chat.notices()) == 3  # its start, its progress and its end


async def test_the_next_host_collects_an_outcome_and_starts_nothing_again(able_host, far):
    task_id = await left_running(able_host)
    far.end(task_id)
    for _ in range(2):
        async with able_host() as host:
            assert await (await host.session("s").handle(task_id)).result() == [1, 2]
            assert len(await host.session("s").notices()) == 1
    assert far.starts == [task_id]


async def test_two_hosts_that_follow_one_task_deliver_it_once(able_host, far):
    async with able_host() as host, able_host():
        handle = await host.session("s").spawn(work())
        await trio.sleep(1)
        far.end(handle.id)
        await trio.sleep(1)
        assert len(await host.session("s").notices()) == 1


async def test_a_task_that_is_out_of_reach_is_never_lost(able_host, open_host, far, caplog):
    far.reachable = False
    task_id = await left_running(able_host)
    for opened in (open_host, able_host):
        async with opened() as host:
            await trio.sleep(2 * 3600)
            assert (await host.get(task_id)).status == "queued"
    assert "out of reach in the lane 'far' (ConnectionError)" in caplog.text
    async with able_host() as host:
        await trio.sleep(100)
        far.reachable = True
        far.end(task_id)
        assert await (await host.session("s").handle(task_id)).result() == [1, 2]
    assert far.starts == [task_id]


@pytest.mark.parametrize("error", [SystemExit(1), asyncio.CancelledError()])
async def test_a_remote_that_exits_is_only_out_of_reach(able_host, far, monkeypatch, error):
    async with able_host() as host:
        with monkeypatch.context() as patch:
            patch.setattr(far, "_reach", mock.Mock(side_effect=error))
            handle = await host.session("s").spawn(work())
            await trio.sleep(10)
        far.end(handle.id)
        assert await handle.result() == [1, 2]


async def test_what_a_remote_will_not_take_is_refused_or_fails(able_host):
    async with able_host() as host:
        with pytest.raises(creche.InvalidInput, match="too large"):
            await host.session("s").spawn(work("x" * 100))
        with pytest.raises(creche.InvalidInput, match="too large"):
            await host.session("s").schedule("job", "* * * * *", work("x" * 100))
        assert not await host.list()
        record = await (await host.session("s").spawn(work("never"))).wait()
        assert (record.status, record.error) == ("failed", "Its lane refused it: not here")
        [notice] = await host.session("s").notices()
        assert notice.text.endswith(f"Its lane refused it. (task {record.short_id})")


@pytest.mark.parametrize("answer", [creche.Alive(), None, Outcome("succeeded", result=[1])])
async def test_an_answer_that_cannot_be_stored_leaves_the_task_alone(able_host, far, answer):
    async with able_host() as host:
        handle = await host.session("s").spawn(work())
        far.end(handle.id, answer)
        await trio.sleep(100)
        far.end(handle.id)
        assert await handle.result() == [1, 2]


async def test_another_machines_clock_cannot_put_times_out_of_order(able_host, far, machine):
    async with able_host() as host:
        handle = await host.session("s").spawn(work())
        await trio.sleep(1)
        await far.assignments[handle.id].report(started_at=5)
        far.end(handle.id, Outcome("failed", ended_at=machine.now() * 2))
        record = await handle.wait()
        assert (record.started_at, record.ended_at) == (record.created_at, machine.now())


async def test_a_parent_and_a_cron_job_spawn_into_a_remote_lane(able_host, far):
    async with able_host() as host:
        handle = await host.session("s").spawn(parent())
        await host.session("s").schedule("job", "* * * * *", work())
        await trio.sleep(61)
        child, run = far.starts
        assert far.assignments[run].task.due_at is not None
        far.end(child)
        assert await handle.result() == [1, 2]


async def test_the_cancel_of_a_flow_reaches_a_remote_grandchild(able_host, far):
    async with able_host() as host:
        flow = await host.session("s").create_flow("goal")
        await flow.spawn(parent())
        await trio.sleep(1)
        assert await flow.cancel()
        assert [(t.status, t.stop_unconfirmed) for t in await host.list()] == [
            ("cancelled", False)
        ] * 2
    assert far.cancels == far.starts


@pytest.mark.parametrize(
    ("answer", "status", "unconfirmed"),
    [
        (DONE, "succeeded", False),
        (Outcome("failed"), "cancelled", False),
        (Outcome("lost", unconfirmed=True), "cancelled", True),
    ],
)
async def test_a_cancel_records_how_the_work_really_ended(
    able_host, far, answer, status, unconfirmed
):
    far.on_cancel = answer
    async with able_host() as host:
        handle = await host.session("s").spawn(work())
        record = await handle.cancel()
        assert (record.status, record.stop_unconfirmed) == (status, unconfirmed)
        if answer is DONE:
            assert await handle.result() == [1, 2]
        await trio.sleep(600)
        assert (await host.get(handle.id)).stop_unconfirmed == unconfirmed
    assert len(far.cancels) <= 2  # an answer that will not change is not asked for at each sweep


async def test_a_cancel_that_cannot_be_sent_holds_back_the_start_and_is_sent_later(able_host, far):
    far.reachable = False
    async with able_host() as host:
        handle = await host.session("s").spawn(work())
        assert (await handle.cancel()).cancel_refusal == "ConnectionError: no route"
        far.reachable = True
        far.end(handle.id, Outcome("lost"))  # what following a task that never began would find
        assert (await handle.wait()).status == "cancelled"
    assert (far.starts, far.cancels) == ([], [handle.id])


async def test_a_cancel_does_not_wait_for_a_start_that_is_on_its_way(able_host, far):
    far.start_takes = 10
    async with able_host() as host:
        handle = await host.session("s").spawn(work())
        await trio.sleep(1)
        began = trio.current_time()
        assert (await handle.cancel()).status == "cancelled"
        assert trio.current_time() == began
        await trio.sleep(20)
        assert (await host.get(handle.id)).status == "cancelled"
    assert far.cancels == [handle.id]


@pytest.mark.parametrize("answer", [None, DONE])
async def test_a_cancel_with_no_able_host_is_unconfirmed_until_the_next_sends_it(
    able_host, open_host, far, answer
):
    task_id = await left_running(able_host)
    async with open_host(visitor=True) as host:
        record = (await host.cancel(task_id)).task
        assert (record.status, record.stop_unconfirmed) == ("cancelled", True)
    far.reachable, far.on_cancel = False, answer
    async with able_host() as host:
        await trio.sleep(1)
        assert (await host.get(task_id)).stop_unconfirmed
        far.reachable = True
        await trio.sleep(600)
        record = await host.get(task_id)
        assert (record.status, record.stop_unconfirmed) == ("cancelled", False)
        late = [event.detail for event in await host.history(task_id) if "late" in event.kind]
        assert late == (["succeeded: [1, 2]"] if answer else [])
    assert far.cancels == [task_id]


async def names(host, task_id):
    return [step.name for step in await host.steps(task_id)]


async def test_live_steps_that_are_out_of_reach_are_an_error_and_not_an_empty_list(able_host, far):
    async with able_host() as host:
        handle = await host.session("s").spawn(work())
        far.record("pay")
        assert await names(host, handle.id) == ["pay"]
        far.fetchable = False
        with pytest.raises(creche.CrecheError, match="lane 'far', which is out of reach"):
            await host.steps(handle.id)


async def test_the_steps_of_a_cancelled_task_are_fetched_before_its_host_closes(
    able_host, open_host, far
):
    far.record("pay")
    async with able_host() as host:
        handle = await host.session("s").spawn(work())
        await handle.cancel()
    async with open_host(visitor=True) as host:
        assert await names(host, handle.id) == ["pay"]


async def test_steps_recorded_before_a_late_cancel_arrives_are_fetched(able_host, open_host, far):
    task_id = await left_running(able_host)
    async with open_host(visitor=True) as host:
        await host.cancel(task_id)
    far.record("pay")
    async with able_host():
        await trio.sleep(1)
    async with open_host(visitor=True) as host:
        assert await names(host, task_id) == ["pay"]


@pytest.mark.parametrize("restart", [False, True])
async def test_a_retry_is_refused_until_a_sweep_has_fetched_the_steps(
    able_host, open_host, far, restart
):
    far.record("pay")
    far.fetchable = False
    async with able_host() as host:
        handle = await host.session("s").spawn(work())
        far.end(handle.id, Outcome("failed"))
        assert (await handle.wait()).status == "failed"
        with pytest.raises(creche.Conflict, match="its steps have not been fetched"):
            await host.retry(handle.id)
        far.fetchable = not restart
        await trio.sleep(600)
    if restart:
        far.fetchable = True
        async with able_host():
            await trio.sleep(1)
    async with open_host(visitor=True) as host:
        retried = await host.retry(handle.id)
    async with able_host():
        await trio.sleep(1)
    assert "pay" in far.inherited[retried.id]


async def test_a_host_outlives_a_failure_to_read_which_steps_are_unfetched(able_host, monkeypatch):
    read = mock.Mock(side_effect=[creche.StorageError("busy"), []])
    monkeypatch.setattr(remote, "unfetched", read)
    async with able_host():
        await trio.sleep(5)
    assert read.call_count == 2


async def test_a_sweep_that_its_hosts_closing_overtakes_follows_nothing(able_host, monkeypatch):
    has_read, closed, reports = trio.Event(), trio.Event(), []

    async def read_slowly(registry, query, read=Registry.read):
        found = await read(registry, query)
        if query is remote.unfinished:
            has_read.set()
            await closed.wait()
        return found

    async def sweep():
        reports.append(await host.maintenance(apply=True))

    async with trio.open_nursery() as nursery:
        async with able_host() as host:
            await host.session("s").spawn(work())
            await trio.sleep(1)
            monkeypatch.setattr(Registry, "read", read_slowly)
            nursery.start_soon(sweep)
            await has_read.wait()
        closed.set()
    assert len(reports) == 1


async def test_a_parents_retry_does_not_redo_a_child_whose_steps_are_unknown(able_host, far):
    far.fetchable = False
    async with able_host() as host:
        handle = await host.session("s").spawn(parent())
        await trio.sleep(1)
        [child] = far.starts
        far.end(child, Outcome("failed"))
        await handle.wait()
        assert (await (await host.retry(handle.id)).wait()).status == "failed"
    assert far.starts == [child]


async def test_a_remote_that_keeps_no_steps_can_only_be_retried_afresh(open_host, far):
    methods = "admit", "start", "follow", "cancel", "check", "recover"
    plain = types.SimpleNamespace(**{name: getattr(far, name) for name in methods})
    async with open_host(tasks=[work], lanes={"far": plain}) as host:
        handle = await host.session("s").spawn(work())
        far.end(handle.id, Outcome("failed"))
        await handle.wait()
        assert await host.steps(handle.id) == []
        with pytest.raises(creche.Conflict, match="from_step=0"):
            await host.retry(handle.id)
        retried = await host.retry(handle.id, from_step=0)
        far.end(retried.id)
        assert await retried.result() == [1, 2]


async def test_a_lane_that_holds_no_budgets_is_given_no_task_that_has_one(open_host):
    far = Far()
    async with open_host(tasks=[work], lanes={"far": far}) as host:
        record = await (await host.session("s").spawn(work(), budget={"usd": 1})).wait()
    assert record.error == "Its lane refused it: no budget can hold a task in the lane 'far'"
    assert not far.starts


async def test_a_purge_is_refused_if_a_lane_cannot_forget_its_task(open_host):
    async with open_host(tasks=[work], lanes={"far": Far()}) as host:
        await host.session("s").spawn(work())
        with pytest.raises(creche.Conflict, match="has no `forget`"):
            await host.session("s").purge()
