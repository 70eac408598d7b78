"""What can be counted without a clock: commits, SQLite's steps, live objects and file sizes."""

import contextlib
import gc
import sys

import apsw
import pytest
import trio
from nurseries import side_by_side

import creche
from creche.model.task import TaskFields

SESSION = "agent:main:main"


@creche.task
async def noop(ctx) -> int:
    return 1


@creche.task
async def brief(ctx) -> None:
    await trio.sleep(0.01)


@creche.task
async def endless(ctx) -> None:
    await trio.sleep_forever()


@creche.task(resume=True)
async def stepped(ctx) -> int:
    return sum([await ctx.step("one", lambda: 1) for _ in range(10)])


@creche.task(resume=True)
async def family(ctx) -> int:
    child = await ctx.spawn(noop())
    await ctx.wait_signal("go", prompt="Go on?")
    return await child.result()


@creche.task(resume=True)
async def listening(ctx) -> None:
    await ctx.wait_signal("go", timeout=86_400)


TASKS = [noop, endless, stepped, family, listening]


@pytest.mark.parametrize(("call", "commits"), [(noop(), 2), (stepped(), 12)])
@pytest.mark.parametrize("callers", [1, 64])
async def test_a_task_costs_two_commits_and_a_step_one_however_many_run_at_once(
    open_host, call, commits, callers
):
    async def run():
        await (await host.session(SESSION).spawn(call)).result()

    async with open_host(tasks=TASKS) as host:
        await trio.sleep(1)
        before = host.statistics().commits
        await side_by_side(callers, run)
        assert host.statistics().commits - before == commits


async def test_an_idle_host_commits_only_as_it_sweeps(open_host):
    async with open_host(tasks=TASKS) as host:
        await trio.sleep(1)
        before = host.statistics().commits
        await trio.sleep(600)
        assert host.statistics().commits - before <= 10


async def fill(open_host, state, count):
    """Bring the ledger to so many finished tasks, by copying one that really ran."""
    async with open_host(tasks=TASKS) as host:
        model = await host.session(SESSION).spawn(noop(), notify="silent")
    with contextlib.closing(apsw.Connection(str(state / "ledger.sqlite"))) as db, db:
        kept = ", ".join(
            name
            for (name,) in db.execute("SELECT name FROM pragma_table_info('tasks')")
            if name not in ("seq", "task_id", "parent_flow_id")
        )
        db.execute(
            f"""
            WITH RECURSIVE n (i) AS (
                SELECT max(seq) + 1 FROM tasks UNION ALL SELECT i + 1 FROM n WHERE i < ?1)
            INSERT INTO tasks (task_id, parent_flow_id, {kept})
            SELECT format('%036d', i), format('%036d', i), {kept} FROM n, tasks WHERE task_id = ?2
            """,
            (count, model.id),
        )
        db.execute(
            "INSERT INTO history (task_id, at, kind, status, attempt)"
            " SELECT task_id, ended_at, status, status, 1 FROM tasks WHERE task_id < '01'"
        )
    await trio.sleep(3600)  # they are no longer recent


async def everyday(host):
    """Each kind of call whose cost must not follow the size of the ledger."""
    chat = host.session(SESSION)
    parent = await chat.spawn(family(), key=str(trio.current_time()), exclusive="family")
    await chat.ack(await anext(chat.inbox()))
    await chat.signal(parent.id, "go")
    await parent.result()
    await chat.ack(await anext(chat.inbox()))
    yield "a task with a child, a signal and notices"
    asker = await chat.spawn(family(), notify="silent")
    await trio.sleep(0.001)
    await chat.answer((await chat.questions(asker.id))[0].short_id, None)
    await asker.result()
    yield "an answer"
    await chat.get(parent.id), await chat.get(parent.id[-8:]), await chat.get(SESSION)
    await host.get("no such task"), await host.history(parent.id)
    yield "lookups"
    await host.list(limit=50), await chat.list(limit=50)
    await host.list(status="running", limit=50)
    await host.flows(limit=50), await chat.flows(limit=50)
    yield "first pages"
    await host.list(status=["failed", "lost"], limit=50), await host.list(blocked=True, limit=50)
    await host.list(after=parent.id, limit=50), await host.list(under=parent.id, status="running")
    await host.questions(prompted=True, limit=50), await host.flows(managed=True, limit=50)
    await host.summary(), await host.hosts(), await host.lanes()
    yield "what the web page polls"
    flow = await chat.create_flow("goal", notify="silent")
    await flow.spawn(endless())
    await flow.cancel()
    yield "a flow"
    run = f"run-{trio.current_time()}"
    await host.lifecycle.create_running(runtime="cli", task="t", run_id=run, owner_key=SESSION)
    await host.lifecycle.complete(run)
    yield "a reported task"
    await host.status()
    yield "status"
    await host.maintenance(apply=True)
    yield "an idle sweep"


async def park(open_host, state, count):
    """Leave so many tasks unloaded, each in a wait for a signal."""
    async with open_host(tasks=TASKS) as host:
        await side_by_side(count, lambda: host.system("parked").spawn(listening()))


@pytest.mark.parametrize(("grow", "sizes"), [(fill, (200, 30_000)), (park, (60, 600))])
async def test_the_work_of_a_call_does_not_grow_with_the_ledger(
    open_host, state, monkeypatch, grow, sizes
):
    steps = 0

    def count():
        nonlocal steps
        steps += 1
        return False

    async def measure():
        nonlocal steps
        costs, steps = {}, 0
        async with open_host(tasks=TASKS) as host:
            await trio.sleep(1)
            costs["opening"], steps = steps, 0
            async for work in everyday(host):
                costs[work], steps = steps, 0
        return costs

    def watch(db):
        db.set_progress_handler(count, 1)

    # A small ledger has all its pages checked as it opens.
    monkeypatch.setattr("creche.storage.db.ledger._CHECKED_WHOLE", 0)
    costs = []
    for size in sizes:
        await grow(open_host, state, size)
        with monkeypatch.context() as patch:
            patch.setattr(apsw, "connection_hooks", [watch])
            costs.append(await measure())
    small, large = costs
    assert min(small.values()) > 0
    assert {work: cost for work, cost in large.items() if cost > 1.5 * small[work]} == {}


@pytest.mark.parametrize("how", ["cancel", "stop"])
async def test_the_work_of_stopping_a_chain_grows_only_with_its_length(open_host, monkeypatch, how):
    statements = []

    @creche.task
    async def link(ctx, left: int) -> None:
        if left:
            await ctx.spawn(link(left - 1))
        await trio.sleep_forever()

    def watch(db):
        db.trace_v2(apsw.SQLITE_TRACE_STMT, lambda event: statements.append(event["sql"]))

    monkeypatch.setattr(apsw, "connection_hooks", [watch])
    length = 60
    async with open_host(tasks=[link]) as host:
        root = await host.session(SESSION).spawn(link(length))
        await trio.sleep(1)
        statements.clear()
        if how == "cancel":
            await root.cancel()
        host.stop()
    assert length < len(statements) < 15 * length
    async with open_host() as host:
        assert [task.status for task in await host.list()] == ["cancelled"] * (length + 1)


async def test_the_loop_and_reads_go_on_while_another_process_holds_the_write_lock(state):
    async with creche.open_host(state, tasks=TASKS) as host, trio.open_nursery() as nursery:
        chat = host.session(SESSION)
        await (await chat.spawn(noop())).result()
        with contextlib.closing(apsw.Connection(str(state / "ledger.sqlite"))) as other:
            other.set_busy_timeout(30_000)
            other.execute("BEGIN IMMEDIATE")
            nursery.start_soon(chat.spawn, noop())
            nursery.start_soon(lambda: host.maintenance(apply=True))
            for _ in range(50):
                assert len(await chat.list()) == 1
            assert host.statistics().writes_waiting >= 1
            other.execute("COMMIT")
        await anext(host.events(after=3))
        assert len(await chat.list()) == 2


def live(kind):
    gc.collect()
    return sum(issubclass(type(thing), kind) for thing in gc.get_objects())


async def test_queued_and_finished_tasks_take_no_memory(open_host):
    async with open_host(tasks=TASKS, lanes={"default": 1}) as host:
        chat, before = host.session(SESSION), live(TaskFields)
        blocker = await chat.spawn(endless())
        await side_by_side(500, lambda: chat.spawn(noop()))
        await trio.sleep(1)
        await chat.set_notify(blocker.id, "silent")  # the registry has its last batch in hand
        assert live(TaskFields) - before < 10
        await blocker.cancel()
        await trio.sleep(1)
        assert len(await chat.list(status="succeeded")) == 500
        assert live(TaskFields) - before < 10


async def test_a_task_that_wakes_and_succeeds_leaves_no_cycle_for_the_collector(open_host):
    def actors():
        return sum(type(thing).__name__ in ("TaskActor", "Replay") for thing in gc.get_objects())

    async with open_host(tasks=TASKS) as host:
        await side_by_side(20, lambda: host.session(SESSION).spawn(listening()))
    gc.collect()
    before = actors()
    gc.disable()
    try:
        async with open_host(tasks=TASKS) as host:
            for question in await host.questions():
                await host.answer(question.id, None)
            await trio.sleep(1)
            assert len(await host.list(status="succeeded")) == 20
            assert actors() - before < 5
    finally:
        gc.enable()


async def test_the_ledger_and_its_wal_level_off_behind_a_half_read_stream(open_host, state):
    @creche.task
    async def chatty(ctx) -> None:
        for number in range(10):
            await ctx.progress(f"{number} " + "word " * 200)

    async def minute():
        await side_by_side(50, lambda: host.system("load").spawn(chatty()))
        await trio.sleep(60)
        return sum(path.stat().st_size for path in state.glob("ledger.sqlite*"))

    async with open_host(tasks=[chatty], settings=creche.Settings(retention=60)) as host:
        await minute()
        events = host.events()
        await anext(events)
        sizes = [await minute() for _ in range(12)]
    assert max(sizes[6:]) <= 1.1 * max(sizes[:6])


async def test_a_command_that_prints_without_end_leaves_a_bounded_and_marked_tail(state):
    @creche.task
    async def flood(ctx) -> str:
        script = "for n in range(200_000): print(n, 'x' * 100)"
        return (await creche.run_command(ctx, [sys.executable, "-c", script])).output

    async with creche.open_host(state, tasks=[flood]) as host:
        handle = await host.session(SESSION).spawn(flood())
        output = await handle.result()
        assert len(await host.history(handle.id)) < 200
    assert len(output) < 100_000
    assert "truncated" in output.splitlines()[0]
    assert output.splitlines()[-1].startswith("199999 ")


async def test_a_task_that_reports_without_end_keeps_only_its_latest_progress(open_host):
    async def report():
        for number in numbers:
            await host.lifecycle.progress("run", str(number))

    numbers = iter(range(12_000))
    async with open_host() as host:
        await host.lifecycle.create_running(runtime="cli", task="t", run_id="run")
        await side_by_side(250, report)
        created, *reports = await host.history("run")
    assert created.kind == "created"
    assert [int(event.detail) for event in reports] == list(range(2000, 12_000))


async def test_only_so_many_reported_runs_are_remembered_and_the_rest_are_still_found(open_host):
    async def create():
        for number in numbers:
            await host.lifecycle.create_queued(runtime="cli", task="t", run_id=f"run-{number}")

    numbers = iter(range(5000))
    async with open_host() as host:
        before = live(TaskFields)
        await side_by_side(250, create)
        assert live(TaskFields) - before < 4500
        await host.lifecycle.create_queued(runtime="cli", task="t", run_id="run-0")
        [done] = await host.lifecycle.complete("run-0")
        assert (done.status, (await host.status()).summary.total) == ("succeeded", 5000)


async def test_more_tasks_than_fit_one_commit_wake_stop_and_are_cancelled_together(open_host):
    @creche.task
    async def late(ctx) -> None:
        await ctx.sleep("nap", 10)
        await trio.sleep_forever()

    async with open_host(tasks=[late]) as host:
        chat = host.session(SESSION)
        flow = await chat.create_flow("many", notify="silent")
        await side_by_side(300, lambda: flow.spawn(late()))
        await side_by_side(300, lambda: chat.spawn(late()))
        await trio.sleep(11)
        assert host.statistics().slots_used == {"default": 600}
        assert await flow.cancel()
        assert len(await chat.list(status="cancelled")) == 300
        host.stop()
    async with open_host() as host:
        assert len(await host.list(status="cancelled")) == 600


def copy_task(state, model, count, **columns):
    """Add ``count`` copies of a task. ``columns`` are SQL, in which ``i`` is a copy's number."""
    with contextlib.closing(apsw.Connection(str(state / "ledger.sqlite"))) as db, db:
        ids = dict.fromkeys(("task_id", "parent_flow_id"), "format('%036d', i)")
        names = db.execute("SELECT name FROM pragma_table_info('tasks') WHERE name != 'seq'").get
        values = {name: name for name in names} | ids | columns
        db.execute(
            f"""
            WITH RECURSIVE n (i) AS (
                SELECT max(seq) + 1 FROM tasks UNION ALL SELECT i + 1 FROM n LIMIT ?1)
            INSERT INTO tasks ({", ".join(values)})
            SELECT {", ".join(values.values())} FROM n, tasks WHERE task_id = ?2
            """,
            (count, model.id),
        )


CAPPED = {"settings": creche.Settings(session_slots=1)}
#: The copies of a queued task that a host cannot start, and the host's options.
BACKLOGS = {
    "another definition": ({"definition": "'other'"}, {}),
    "another definition, from many sessions": ({"definition": "'other'", "owner_key": "i"}, {}),
    "a session that it does not serve": ({"owner_key": "'other'"}, {"serves": SESSION}),
    "arguments that it declined": ({"refused_by": "'{host} '"}, {}),
    "a session at its cap": ({"owner_key": "'greedy'"}, CAPPED),
    "a later start": ({"waiting_on": "'start'", "wake_at": "1 << 50"}, {}),
}


@pytest.mark.parametrize(("columns", "options"), BACKLOGS.values(), ids=BACKLOGS)
async def test_a_backlog_that_a_host_cannot_start_costs_it_nothing(
    open_host, state, work, columns, options
):
    async def run(count):
        handles = [await chat.spawn(brief(), priority=n % 2) for n in range(count)]
        await creche.gather(handles)

    costs = []
    async with open_host(tasks=[*TASKS, brief], lanes={"default": 2}, **options) as host:
        chat, host_id = host.session(SESSION), host.statistics().host_id
        await host.session("greedy").spawn(endless())
        model = await host.system("model").spawn(noop(), delay=1e6)
        queued = {"waiting_on": "'lane'", "wake_at": "NULL", "queued_by": "NULL"}
        queued |= {"scope_kind": "'session'", "owner_key": f"'{SESSION}'"}
        queued |= {name: sql.format(host=host_id) for name, sql in columns.items()}
        for count in (50, 5000):
            copy_task(state, model, count, **queued)
            await run(2)  # a session at its cap is passed once
            work.steps = 0
            await run(10)
            costs.append(work.steps)
        host.stop()
    assert 0 < costs[1] < 1.5 * costs[0]


async def test_a_closing_host_pays_nothing_for_what_others_have_queued(open_host, state, work):
    costs = []
    async with open_host() as other:
        async with open_host(tasks=[noop]) as host:
            model = await host.session("other").spawn(noop(), delay=1e6)
        for count in (50, 5000):
            copy_task(state, model, count)  # they wait for their start
            async with open_host(tasks=[noop, brief], lanes={"default": 1}) as host:
                for _ in range(10):
                    await host.session(SESSION).spawn(brief())
                theirs = f"'{other.statistics().host_id}'"
                copy_task(
                    state, model, count, waiting_on="'lane'", wake_at="NULL", queued_by=theirs
                )
                work.steps = 0
            costs.append(work.steps)
            with contextlib.closing(apsw.Connection(str(state / "ledger.sqlite"))) as db:
                db.execute("DELETE FROM tasks WHERE waiting_on = 'lane'")
    assert 0 < costs[1] < 1.5 * costs[0]


@pytest.mark.parametrize("lane", [4, creche.Lane(4, shared=True)], ids=["own", "shared"])
async def test_capped_sessions_cost_the_same_each_however_many_queue(open_host, work, lane):
    costs, lanes = [], {"default": lane}
    async with (
        open_host(lanes=lanes),
        open_host(tasks=[endless, brief], lanes=lanes, **CAPPED) as host,
    ):
        await side_by_side(30, lambda: host.session("greedy").spawn(endless()))
        for count in (30, 300):
            keys = map(str, range(count))
            await side_by_side(count, lambda keys=keys: host.system(next(keys)).spawn(brief()))
            work.steps = 0
            await trio.sleep(count * 0.01)
            costs.append(work.steps)
            assert not await host.list(text="brief", status="queued")
        host.stop()
    assert 0 < costs[1] < 12 * costs[0]


async def test_a_debounced_call_costs_the_same_however_many_runs_its_key_has_had(
    open_host, state, work
):
    def call():
        return host.session(SESSION).spawn(noop(), key="k", debounce=0.01)

    costs = []
    async with open_host(tasks=TASKS) as host:
        await (model := await call()).wait()
        for count in (50, 5000):
            copy_task(state, model, count)
            work.steps = 0
            for _ in range(10):
                await call()
                await (await call()).wait()
            costs.append(work.steps)
    assert 0 < costs[1] < 1.5 * costs[0]


async def test_a_drain_costs_the_same_for_each_child_however_many_are_queued(open_host, work):
    @creche.task
    async def parent(ctx, count: int) -> None:
        await side_by_side(count, lambda: ctx.spawn(brief()))
        await trio.sleep(count)

    costs = []
    for count in (30, 300):
        async with open_host(tasks=[parent, brief], lanes={"default": 3}) as host:
            await host.session(SESSION).spawn(parent(count))
            await trio.sleep(0.001)
            work.steps = 0
            host.stop(drain=3600)
        costs.append(work.steps)
    async with open_host() as host:
        assert len(await host.list(status="succeeded")) == 332
    assert 0 < costs[1] < 12 * costs[0]
