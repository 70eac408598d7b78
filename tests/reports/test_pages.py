"""The filters and pages of listings, and the reports on hosts, lanes and throughput."""

import pytest
import trio

import creche


@creche.task
async def end(ctx, how: str = "well") -> None:
    if how != "well":
        raise {"badly": RuntimeError, "blocked": creche.Blocked}[how]("no")


@creche.task(resume=True)
async def parent(ctx) -> None:
    await ctx.spawn(end("badly"), label="attached")
    await ctx.spawn(end(), label="detached", detach=True)


@creche.task(resume=True)
async def count(ctx) -> None:
    for n in range(5):
        await ctx.step(f"s{n}", int, n)
        await ctx.progress(f"p{n}")


@creche.task(resume=True)
async def ask(ctx, prompt: str | None) -> None:
    await ctx.wait_signal("go", prompt=prompt)


@creche.task(lane="gpu")
async def hold(ctx) -> None:
    await trio.sleep_forever()


@pytest.fixture
async def host(open_host):
    async with open_host(tasks=[end, parent, count, ask, hold], lanes={"gpu": 1}) as host:
        yield host
        host.stop()


async def spawn(host, *calls):
    """All in one millisecond, each labelled with its number."""
    chat = host.session("chat")
    handles = [await chat.spawn(call, label=str(n)) for n, call in enumerate(calls)]
    await trio.sleep(1)
    return handles


async def labels(view, **filters):
    return [task.label for task in await view.list(**filters)]


@pytest.mark.parametrize("oldest_first", [False, True])
async def test_pages_give_each_task_once_even_within_a_millisecond(host, oldest_first):
    await spawn(host, *[end()] * 7)
    seen, last = [], None
    while page := await host.list(after=last, limit=3, oldest_first=oldest_first):
        seen, last = [*seen, *(task.label for task in page)], page[-1]
    assert seen == sorted("0123456", reverse=not oldest_first)


async def test_a_list_takes_several_statuses_and_tells_blocked_from_succeeded(host):
    await spawn(host, end(), end("badly"), end("blocked"), hold(), hold())
    assert await labels(host, status=["failed", "queued"]) == ["4", "1"]
    assert await labels(host, blocked=True) == ["2"]
    assert await labels(host, status="succeeded", blocked=False) == ["0"]
    assert (await host.summary()).blocked == 1


async def test_a_list_can_keep_to_a_definition_a_lane_an_owner_or_a_host(host):
    await spawn(host, end(), hold(), hold())
    assert await labels(host, definition="end") == ["0"]
    assert await labels(host, lane="gpu") == ["2", "1"]
    assert await labels(host, host_id=host.statistics().host_id) == ["1"]
    assert await labels(host, owner_key="other") == []


async def test_under_gives_all_descendants_of_a_task_or_a_flow(host):
    await spawn(host, parent())
    flow = await host.session("chat").create_flow("Plan")
    await flow.spawn(parent(), label="root")
    root = await host.system("cron").spawn(parent(), label="root")
    await trio.sleep(1)
    for token in (flow.id, root.id[-8:]):
        assert await labels(host, under=token) == ["detached", "attached", "root"]
        assert await labels(host, under=token, status="failed") == ["attached"]


async def test_a_session_cannot_page_from_or_look_under_the_task_of_another(host):
    [task] = await spawn(host, parent())
    for option in ("under", "after"):
        with pytest.raises(creche.NotFound):
            await host.session("other").list(**{option: task.id})


async def test_history_is_paged_from_its_end_and_can_leave_out_progress(host):
    [task] = await spawn(host, count())
    whole = await host.history(task.id)
    assert await host.history(task.id, limit=3, before=whole[-2].cursor) == whole[-5:-2]
    assert await host.history(task.id, progress=False) == [e for e in whole if e.kind != "progress"]
    assert [e.detail for e in await host.history(task.id, kinds="step", limit=2)] == ["s3", "s4"]


async def test_a_page_of_steps_keeps_their_positions(host):
    [task] = await spawn(host, count())
    whole = await host.steps(task.id)
    assert await host.steps(task.id, start=1, limit=2) == whole[1:3]
    assert await host.steps(task.id, start=-2) == whole[-2:]
    assert await host.steps(task.id, start=-9) == whole
    assert {step.value for step in await host.steps(task.id, values=False)} == {None}


async def test_questions_are_paged_and_can_leave_out_plain_waits(host):
    for prompt in ("a", None, "b", "c"):
        await spawn(host, ask(prompt))
    assert [q.prompt for q in await host.questions(start=1, limit=2)] == [None, "b"]
    assert [q.prompt for q in await host.questions(prompted=True, start=1)] == ["b", "c"]


async def test_flows_are_paged_and_can_leave_out_those_of_one_task(host):
    flows = [await host.session("chat").create_flow(goal) for goal in "abc"]
    await spawn(host, end())
    assert [flow.goal for flow in await host.flows(managed=True)] == ["c", "b", "a"]
    assert [flow.goal for flow in await host.flows(after=flows[2].id, limit=1)] == ["b"]


async def test_jobs_are_paged(host):
    for job_id in "abc":
        await host.session("chat").schedule(job_id, "@daily", end())
    assert [job.job_id for job in await host.jobs(start=1, limit=1)] == ["b"]


async def test_a_lane_counts_who_works_and_who_waits(host):
    _, second, _ = await spawn(host, hold(), hold(), hold())
    [me] = await host.hosts()
    assert (me.alive, me.tasks_held, me.lanes) == (True, 1, ("default", "gpu"))
    default, gpu = await host.lanes()
    assert (default.working, default.queued, default.oldest_created_at) == (0, 0, None)
    assert (gpu.name, gpu.hosts, gpu.working, gpu.queued) == ("gpu", (me.host_id,), 1, 2)
    assert gpu.oldest_created_at == (await host.get(second.id)).created_at


async def test_slots_add_up_over_hosts_unless_the_lane_is_shared(host, open_host):
    async with open_host(tasks=[end], lanes={"default": 5, "gpu": creche.Lane(1, shared=True)}):
        lanes = [(lane.name, lane.slots, lane.shared) for lane in await host.lanes()]
    assert lanes == [("default", 1005, False), ("gpu", 1, True)]


async def test_throughput_counts_each_ending_in_its_period(host):
    await spawn(host, end(), end(), end("blocked"))
    await trio.sleep(119)
    _, held = await spawn(host, end("badly"), hold())
    await held.cancel()
    periods = await host.throughput(period=60, periods=3)
    counts = [(p.succeeded, p.blocked, p.failures, p.cancelled) for p in periods]
    assert counts == [(2, 1, 0, 0), (0, 0, 0, 0), (0, 0, 1, 1)]


@pytest.mark.parametrize("options", [{"period": 0}, {"period": 1e18}, {"periods": 1001}])
async def test_throughput_refuses_a_period_that_it_cannot_count(host, options):
    with pytest.raises(creche.InvalidInput, match="period"):
        await host.throughput(**options)


async def test_a_traceback_loses_creches_frames_inside_a_group_too(open_host):
    @creche.task
    async def branches(ctx) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.step, "divide", lambda: 1 / 0)

    async with open_host(tasks=[branches]) as host:
        [task] = await spawn(host, branches())
        [failed] = await host.history(task.id, kinds="failed")
    shown = creche.without_own_frames(failed.detail)
    files = {line.split('"')[1] for line in shown.splitlines() if 'File "' in line}
    assert (files, "supervisors" in failed.detail) == ({__file__}, True)
    assert "ZeroDivisionError" in shown
