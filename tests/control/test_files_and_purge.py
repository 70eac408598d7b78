"""A task's directory of files, and the deletion of all that a session has."""

import stat

import pytest
import trio
from durable_tools import DAY, finish, interrupt, start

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
