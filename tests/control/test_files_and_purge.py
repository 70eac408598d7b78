"""A task's directory of files, and the deletion of all that a session has."""

import shutil
import stat

import pytest
import trio
from durable_tools import DAY, finish, interrupt, nap, start

import creche
import creche.testing


@creche.task(resume=True)
async def writer(ctx, text: str, wait: float = 10) -> str:
    def write():
        (folder := ctx.artifacts / "out").mkdir()
        (folder / "report.txt").write_text(text)
        folder.chmod(0o500)
        return str(folder / "report.txt")

    path = await ctx.step("write", write)
    await ctx.sleep("rest", wait)
    assert path.startswith(str(ctx.artifacts))
    return (ctx.artifacts / "out" / "report.txt").read_text()


async def test_files_survive_a_resume(sim):
    assert await finish(sim, await interrupt(sim, writer("kept"), after=1), writer) == "kept"


async def test_the_directory_is_private_and_made_only_on_use(sim):
    @creche.task
    async def idle(ctx): ...

    async with sim.open_host(tasks=[writer, idle]) as host:
        await creche.gather(handles := [await start(host, call) for call in (writer(""), idle())])
        used, unused = [await host.artifacts(handle.id) for handle in handles]
        assert (stat.S_IMODE(used.stat().st_mode), unused) == (0o700, None)


async def test_files_go_with_a_retry_and_are_pruned_with_the_last_try(sim):
    async with sim.open_host(tasks=[writer]) as host:
        old = await start(host, writer("kept"), notify="silent")
        await sim.advance(1)
        await old.cancel()
    sim.jump(6 * DAY)
    async with sim.open_host(tasks=[writer]) as host:
        new = await host.retry(old.id)
        assert await new.result() == "kept"
        directory = await host.artifacts(new.id)
    for left in (True, False):
        sim.jump(4 * DAY)
        async with sim.open_host() as host:
            await host.maintenance(apply=True)
            assert (await host.get(old.id), directory.exists()) == (None, left)


@creche.task(resume=True)
async def chatty(ctx, word: str, ends: bool, depth: int = 1) -> str:
    await ctx.step(word, lambda: word * 3000)
    await ctx.emit(word)
    await ctx.progress(word)
    await ctx.charge(**{word: 1})
    (ctx.artifacts / word).write_text(word)
    if depth:
        await ctx.spawn(chatty(word, ends, 0), label=word)
    if not ends:
        await ctx.wait_signal(word, prompt=word)
    return word


async def fill(host, word, tasks):
    session = host.session(f"chat:{word}", origin=creche.Origin("down", f"to-{word}"))
    await session.schedule(word, "@daily", chatty(word, True))
    await (await session.create_flow(word, state=word)).spawn(chatty(word, False))
    for number in range(tasks):
        await session.spawn(chatty(word, number % 2 == 0), key=f"{word}{number}", budget={word: 9})
    return session


def traces(directory, word):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return [path.name for path in paths if word.encode() in path.name.encode() + path.read_bytes()]


async def down(notice):
    raise creche.SendFailed(f"{notice.origin.to} is away", retry_after=1000, hold_recipient=True)


async def test_a_purge_leaves_no_trace_of_the_session_and_all_of_another(open_host, state):
    async with open_host(tasks=[chatty], channels={"down": down}) as host:
        gone, kept = await fill(host, "zebra", 60), await fill(host, "heron", 4)
        await trio.sleep(1)
        before = await kept.list(), await kept.jobs(), await kept.flows(), await kept.usage()
        assert traces(state, "zebra")
        await gone.purge()
        assert traces(state, "zebra") == []
        assert (
            await host.list(),
            await host.jobs(),
            await host.flows(),
            await host.usage(),
        ) == before
        assert (await host.summary()).total == len(before[0])
        assert len(list((state / "artifacts").iterdir())) == len(before[0])


def test_a_purge_that_a_crash_cuts_off_leaves_no_trace_of_what_it_deleted():
    async def scenario(sim):
        async with sim.open_host(tasks=[chatty], channels={"down": down}) as host:
            session = await fill(host, "zebra", 1)
            await sim.settle()
            await session.purge()
        sim.heal()
        async with sim.open_host(tasks=[chatty]) as host:
            await host.maintenance(apply=True)
            left = await host.list() or await host.flows() or await host.jobs()
            return None if left else traces(sim.state_dir, "zebra")

    results = creche.testing.sweep_crashes(scenario)
    assert results.count([]) > 4
    assert not any(results)


async def test_a_purge_says_so_if_a_task_will_not_stop(sim):
    class Stubborn(creche.Backing):
        async def check(self, task):
            return creche.Alive()

    async with sim.open_host(backings={"cli": Stubborn()}) as host:
        await host.lifecycle.create_running(runtime="cli", run_id="r", owner_key="s", task="t")
        with pytest.raises(creche.Conflict, match="would not stop"):
            await host.session("s").purge()
        assert (await host.get("r")).active


async def test_a_wait_in_another_host_ends_though_the_task_is_deleted_before_it_hears(sim):
    async with sim.open_host(tasks=[nap]) as one, sim.open_host() as two:
        handle = await two.handle((await start(one, nap(DAY))).id)
        sim.slow_disk(0.0001)
        await one.session("s").purge()
        with trio.fail_after(1):
            assert (await handle.wait()).status == "cancelled"


async def test_a_purge_frees_the_slots_of_a_shared_lane_for_other_hosts(sim):
    lanes = {"default": creche.Lane(1, shared=True)}
    async with sim.open_host(tasks=[nap], lanes=lanes) as one:
        await start(one, nap(DAY))
        async with sim.open_host(tasks=[writer], lanes=lanes) as two:
            await sim.advance(1)
            sim.slow_disk(0.0001)
            await one.session("s").purge()
            handle = await two.session("other").spawn(writer("", 0))
            with trio.fail_after(1):
                await handle.result()


async def test_a_purge_deletes_all_files_though_another_host_is_deleting_them_too(sim, monkeypatch):
    def lose_a_race(path):
        monkeypatch.undo()
        raise FileNotFoundError(path / "out")

    async with sim.open_host(tasks=[writer]) as host:
        await (await start(host, writer("zebra"))).wait()
        monkeypatch.setattr("shutil.rmtree", lose_a_race)
        await host.session("s").purge()
        assert traces(sim.state_dir, "zebra") == []


async def test_a_directory_that_cannot_be_deleted_keeps_nothing_else(sim, monkeypatch):
    def remove(path, really=shutil.rmtree):
        if path.name == stuck.id:
            raise PermissionError(path)
        really(path)

    async with sim.open_host(tasks=[writer]) as host:
        stuck = await start(host, writer("heron"))
        await creche.gather([stuck, await start(host, writer("zebra"))])
        with monkeypatch.context() as patch:
            patch.setattr("shutil.rmtree", remove)
            with pytest.raises(creche.StorageError, match=stuck.id):
                await host.session("s").purge()
        assert traces(sim.state_dir, "zebra") == []
        await host.maintenance(apply=True)
        assert traces(sim.state_dir, "heron") == []
