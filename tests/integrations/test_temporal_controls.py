"""Budgets, pauses, rates, streams, later starts, files and purges: each works or is refused."""

import datetime
import functools

import pytest
import trio
from acp_tools import converse, prompts, scripted, start
from programs import temporal_app as app
from temporal_tools import asked

import creche


async def until(host, ready):
    """Wait until the record of some task is ``ready``, and give it."""
    async for _ in host.events(after=0):
        if found := [task for task in await host.list() if ready(task)]:
            return found[0]
    raise AssertionError


def is_out_of_budget(task):
    return task.waiting_on == "budget"


@creche.task(lane="far", resume=True)
async def spender(ctx, folder: str, calls: int, reserve: bool = False) -> None:
    async def call(n: int) -> None:
        app.note(folder, "call")
        await ctx.charge(usd=1)

    await ctx.charge(runs=1)
    for n in range(calls):
        await ctx.step("call", call, n, reserve={"usd": 1} if reserve else None)


@creche.task
async def boss(ctx, folder: str) -> None:
    await creche.gather([await ctx.spawn(spender(folder, 2, True), label=n) for n in "abc"])


TASKS = [spender, boss]


async def test_charges_that_no_host_heard_of_are_counted_as_the_task_ends(cluster):
    async with cluster.host(TASKS) as host:
        handle = await host.session("s").spawn(spender(cluster.folder, 2))
    async with cluster.worker(TASKS):
        await cluster.server.until("WorkflowExecutionCompleted", handle.id)
    async with cluster.host(TASKS) as host:
        await (await host.handle(handle.id)).result()
        assert await host.session("s").usage() == {"runs": 1, "usd": 2}
        assert [step.usage for step in await host.steps(handle.id)] == [{"usd": 1}] * 2


@pytest.mark.parametrize("by_client", [False, True])
async def test_a_budget_holds_a_task_across_workers_until_it_is_raised(cluster, by_client):
    async with cluster.host(TASKS) as host, creche.open_client(cluster.path / "state") as client:
        async with cluster.worker(TASKS):
            chat = (client if by_client else host).session("s")
            handle = await chat.spawn(spender(cluster.folder, 3), budget={"usd": 2})
            await until(host, is_out_of_budget)
        assert [notice.kind for notice in await chat.notices()] == ["budget"]
        assert (len(cluster.noted("call")), await host.usage(handle.id)) == (
            2,
            {"runs": 1, "usd": 2},
        )
        async with cluster.worker(TASKS):
            await host.set_budget(handle.id, {"usd": 3})
            await handle.result()
        assert (len(cluster.noted("call")), await host.usage(handle.id)) == (
            3,
            {"runs": 1, "usd": 3},
        )


async def test_remote_children_that_reserve_cannot_overspend_their_parents_budget(cluster):
    async with cluster.worker(TASKS), cluster.host(TASKS) as host:
        handle = await host.session("s").spawn(boss(cluster.folder), budget={"usd": 2})
        async for _ in host.events(after=0):
            if await host.session("s").notices():
                break
        assert (len(cluster.noted("call")), (await host.usage(handle.id))["usd"]) == (2, 2)
        await host.set_budget(handle.id, {"usd": 6})
        await handle.result()
        assert await host.usage(handle.id) == {"runs": 3, "usd": 6}


async def test_the_reservation_of_a_killed_worker_is_given_back(cluster):
    worker = cluster.launch_worker()
    async with cluster.host(worker_timeout=2) as host:
        handle = await host.session("s").spawn(app.reserving(cluster.folder), budget={"usd": 1})
        await cluster.until("reserving")
        worker.kill()
        worker.wait()
        cluster.open_gate()
        async with cluster.worker():
            await handle.result()
    assert len(cluster.noted("reserving")) == 2


async def test_a_reservation_above_the_whole_budget_is_refused(cluster):
    async with cluster.worker(TASKS), cluster.host(TASKS) as host:
        call = spender(cluster.folder, 1, True)
        record = await (await host.session("s").spawn(call, budget={"usd": 0.5})).wait()
    assert "more than the whole budget" in record.error
    assert not cluster.noted("call")


async def test_an_agents_turns_on_a_worker_are_charged_and_held_by_the_budget(cluster):
    async with cluster.worker([converse]), cluster.host([converse]) as host:
        command, options = scripted("cost(1); end()"), {"lane": "far", "budget": {"usd": 1}}
        handle = await start(host, cluster.path, command, "one", "two", **options)
        await until(host, is_out_of_budget)
        assert (await host.usage(handle.id), len(prompts(cluster.path))) == ({"usd": 1}, 1)
        await host.set_budget(handle.id, None)
        assert len(await handle.result()) == 2


async def test_a_remote_parents_budget_holds_its_local_child(cluster):
    @creche.task(lane="far")
    async def parent(ctx) -> None:
        await (await ctx.spawn(spender(cluster.folder, 2), lane="default")).result()

    async with cluster.worker([parent]), cluster.host([parent, spender]) as host:
        handle = await host.session("s").spawn(parent(), budget={"usd": 1})
        assert (await until(host, is_out_of_budget)).parent_task_id == handle.id
        await handle.cancel()
    assert len(cluster.noted("call")) == 1


@pytest.mark.parametrize("of_its_parent", [False, True])
async def test_a_pause_or_a_first_budget_for_work_that_is_handed_over_is_refused(
    cluster, of_its_parent
):
    async with cluster.host(TASKS) as host:
        parent = await host.session("s").spawn(boss(cluster.folder))
        child = await until(host, lambda task: task.remote)
        token = parent.id if of_its_parent else child.task_id
        with pytest.raises(creche.Conflict, match="lane 'far', where no pause"):
            await host.pause(token)
        with pytest.raises(creche.Conflict, match="lane 'far', where no budget"):
            await host.set_budget(token, {"usd": 1})
        assert not any(task.paused for task in await host.list())
        await parent.cancel()


@pytest.mark.parametrize("options", [{}, {"delay": 0.001}])
async def test_a_remote_child_of_a_paused_task_is_handed_over_only_once_that_is_unpaused(
    cluster, options
):
    began, paused = trio.Event(), trio.Event()

    @creche.task
    async def parent(ctx) -> None:
        async def delegate() -> None:
            began.set()
            await paused.wait()
            await ctx.spawn(spender(cluster.folder, 1), **options)

        await ctx.step("delegate", delegate)

    async with cluster.worker([spender]), cluster.host([parent, spender]) as host:
        handle = await host.session("s").spawn(parent())
        await began.wait()
        await host.pause(handle.id)
        paused.set()
        child = await until(host, lambda task: task.lane == "far" and task.waiting_on == "pause")
        assert (child.remote, child.run_at) == (False, None)
        await host.unpause(handle.id)
        await handle.result()
        assert (await host.get(child.task_id)).remote
    assert len(cluster.noted("call")) == 1


async def test_a_task_that_starts_later_keeps_its_time_and_the_budget_that_it_was_given(cluster):
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=0.3)
    async with cluster.worker(TASKS), cluster.host(TASKS) as host:
        handle = await host.session("s").spawn(
            spender(cluster.folder, 2), at=soon, budget={"usd": 1}
        )
        record = await until(host, is_out_of_budget)
        await handle.cancel()
    assert record.run_at >= int(soon.timestamp() * 1000)
    assert len(cluster.noted("call")) == 1


async def test_a_remote_body_can_debounce_a_remote_child(cluster):
    @creche.task(lane="far")
    async def parent(ctx) -> int:
        # The first two would wait for an hour.
        calls = [(spender(cluster.folder, n), 3600 if n < 3 else 0.001) for n in (1, 2, 3)]
        return len({(await ctx.spawn(call, key="k", debounce=s)).id for call, s in calls})

    async with cluster.worker([parent, spender]), cluster.host([parent, spender]) as host:
        assert await (await host.session("s").spawn(parent())).result() == 1
    assert len(cluster.noted("call")) == 3


async def test_what_needs_the_hosts_ledger_at_hand_is_refused_by_name(cluster):
    @creche.task(lane="far")
    async def body(ctx) -> None:
        with pytest.raises(creche.InvalidInput, match=r"ctx.emit needs the host's ledger"):
            await ctx.emit("token")
        with pytest.raises(creche.InvalidInput, match=r"ctx.artifacts needs the host's ledger"):
            _ = ctx.artifacts
        with pytest.raises(creche.InvalidInput, match=r"ctx.step\(rate=\) needs the host's ledger"):
            await ctx.step("call", int, rate="api")
        child = await ctx.spawn(spender(cluster.folder, 0), lane="default")
        with pytest.raises(creche.InvalidInput, match=r"handle.stream needs the host's ledger"):
            child.stream()

    rates = {"api": creche.Rate(1)}
    async with cluster.worker([body]), cluster.host([body, spender], rates=rates) as host:
        assert await (await host.session("s").spawn(body())).result() is None


@pytest.mark.parametrize("options", [{}, {"delay": 0.2}])
async def test_reading_the_stream_of_a_remote_task_is_refused_by_name(cluster, options):
    refused = functools.partial(
        pytest.raises, creche.Conflict, match="'far', where it has no stream"
    )
    async with cluster.host([converse]) as host:
        handle = await start(
            host, cluster.path, scripted("say('Hi'); end()"), lane="far", **options
        )
        with refused():
            await anext(handle.stream())
        with refused():
            await host.chunks(handle.id)
        await handle.cancel()


async def test_a_purge_stops_a_remote_task_and_deletes_its_workflow(cluster):
    async with cluster.worker(), cluster.host() as host:
        kept = await host.session("other").spawn(app.lead(cluster.folder))
        handle = await host.session("s").spawn(app.once(cluster.folder))
        await cluster.until("once:first")
        await asked(host, "Delete the draft?")
        await host.session("s").purge()
        assert cluster.noted("once:stopped")
        assert not await host.session("s").list()
        await cluster.server.until_gone(handle.id)
        await cluster.server.until("WorkflowExecutionStarted", kept.id)


async def test_a_purge_by_a_host_without_the_lane_is_refused(cluster):
    async with cluster.host() as host:
        await (await host.session("s").spawn(app.once(cluster.folder))).cancel()
    async with creche.open_host(cluster.path / "state", visitor=True) as host:
        with pytest.raises(creche.Conflict, match="also kept in the lane 'far'"):
            await host.session("s").purge()
        assert len(await host.list()) == 1
