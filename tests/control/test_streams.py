"""A task's stream: live, durable, and never repeated by a replay."""

import asyncio
import dataclasses

import pytest
import trio
from durable_tools import finish, interrupt, start

import creche
import creche.testing


@creche.task(resume=True)
async def talker(ctx, words: list[str], pause: float = 1):
    async def say():
        for word in words:
            await ctx.emit(word)
            await trio.sleep(pause)

    await ctx.emit("begin")
    await ctx.step("say", say)
    await ctx.sleep("rest", 100)
    await ctx.emit("begin")


async def all_of(sim, task_id):
    async with sim.open_host() as host:
        return [chunk async for chunk in (await host.handle(task_id)).stream()]


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_chunks_come_as_they_are_emitted_and_end_with_the_task(sim, elsewhere):
    async with sim.open_host(tasks=[talker]) as host, sim.open_host() as other:
        handle = await start(host, talker(["a", "b"]))
        stream = (await other.handle(handle.id) if elsewhere else handle).stream()
        heard = [(chunk.value, chunk.step, trio.current_time()) async for chunk in stream]
    assert heard == [("begin", None, 0), ("a", "say#0", 0), ("b", "say#0", 1), ("begin", None, 102)]


async def test_a_reader_resumes_from_any_cursor(sim):
    async with sim.open_host(tasks=[talker]) as host:
        handle = await start(host, talker(list("abcd"), pause=0))
        chunks = [chunk async for chunk in handle.stream()]
        for place, chunk in enumerate(chunks, start=1):
            assert [c async for c in handle.stream(after=chunk.cursor)] == chunks[place:]
            page = await host.chunks(handle.id, after=chunk.cursor, limit=2)
            assert page == chunks[place : place + 2]


async def test_a_replay_emits_nothing_twice(sim):
    task_id = await interrupt(sim, talker(["a", "b"]), after=5)
    await finish(sim, task_id, talker)
    assert [c.value for c in await all_of(sim, task_id)] == ["begin", "a", "b", "begin"]


async def test_a_step_that_begins_again_marks_its_first_chunk(sim):
    task_id = await interrupt(sim, talker(["a", "b", "c"]), after=1.5)
    await finish(sim, task_id, talker)
    said = [(c.value, c.restart) for c in await all_of(sim, task_id) if c.step]
    assert said == [("a", False), ("b", False), ("a", True), ("b", False), ("c", False)]


async def test_a_step_that_is_tried_again_marks_its_first_chunk(sim):
    @creche.task
    async def body(ctx):
        async def say():
            await ctx.emit("a")
            if not trio.current_time():
                raise OSError

        await ctx.step("say", say, retry=creche.Retry(2))

    async with sim.open_host(tasks=[body]) as host:
        assert [c.restart async for c in (await start(host, body())).stream()] == [False, True]


async def test_chunks_are_durable_by_the_time_that_their_step_is(sim):
    @creche.task(resume=True)
    async def body(ctx):
        await ctx.step("say", ctx.emit, "kept")
        sim.cut_power()
        await trio.sleep_forever()

    task_id = await interrupt(sim, body(), after=1)
    async with sim.open_host() as host:
        assert [chunk.value for chunk in await host.chunks(task_id)] == ["kept"]


@pytest.mark.parametrize("fault", list(creche.testing.Fault))
async def test_a_storage_fault_neither_loses_nor_repeats_a_chunk(sim, fault):
    async with sim.open_host(tasks=[talker]) as host:
        handle = await start(host, talker(list("abcdef")))
        await sim.advance(0.5)
        sim.fail(fault, seconds=2)
        await sim.advance(200)
        sim.heal()
        assert "".join([c.value async for c in handle.stream() if c.step]) == "abcdef"


async def test_many_chunks_share_a_commit(sim):
    async with sim.open_host(tasks=[talker]) as host:
        handle = await start(host, talker([str(n) for n in range(2500)], pause=0))
        assert len([chunk async for chunk in handle.stream()]) == 2502
        assert host.statistics().commits < 1000


@dataclasses.dataclass
class Delta:
    text: str


async def test_a_chunk_is_read_as_plain_json(sim):
    @creche.task
    async def body(ctx):
        for value in (Delta("one\ntwo\u2028"), None, "", (1, 2)):
            await ctx.emit(value)
        with pytest.raises(creche.InvalidInput, match="emitted"):
            await ctx.emit(object())

    async with sim.open_host(tasks=[body]) as host:
        await (handle := await start(host, body())).result()
        values = [chunk.value async for chunk in handle.stream()]
    assert values == [{"text": "one\ntwo\u2028"}, None, "", [1, 2]]


async def test_a_parent_that_follows_its_childs_stream_leaves_it_the_only_slot(sim):
    @creche.task(resume=True)
    async def parent(ctx):
        async for chunk in (await ctx.spawn(talker(["a"]))).stream():
            await ctx.emit(chunk.value.upper())

    async with sim.open_host(tasks=[parent, talker], lanes={"default": 1}) as host:
        handle = await start(host, parent())
        assert [chunk.value async for chunk in handle.stream()] == ["BEGIN", "A", "BEGIN"]


async def test_a_stream_that_its_hosts_closing_cuts_short_does_not_seem_whole(sim):
    async with sim.open_host(tasks=[talker]) as host:
        stream = (await start(host, talker([]))).stream()
    with pytest.raises(creche.HostClosed):
        await anext(stream)


@creche.task(resume=True, loop="asyncio")
async def asyncio_talker(ctx, words: list[str], pause: float = 0):
    async def say():
        for word in words:
            await ctx.emit(word)
            await asyncio.sleep(pause)

    await ctx.emit("begin")
    await ctx.emit("again")
    await ctx.step("say", say)
    await ctx.emit("end")


async def test_an_asyncio_bodys_chunks_keep_their_order_whatever_their_size(sim):
    words = ["a", "b", "large" * 100_000, "c", *["x" * 200_000] * 12, "d"]
    async with sim.open_host(tasks=[asyncio_talker]) as host:
        handle = await start(host, asyncio_talker(words))
        assert [c.value async for c in handle.stream()] == ["begin", "again", *words, "end"]


async def test_an_asyncio_bodys_replay_emits_nothing_twice(sim):
    task_id = await interrupt(sim, asyncio_talker(["a", "b", "c"], 1), after=1.5)
    await finish(sim, task_id, asyncio_talker)
    said = [c.value + "!" * c.restart for c in await all_of(sim, task_id)]
    assert said == ["begin", "again", "a", "b", "a!", "b", "c", "end"]


async def test_an_asyncio_body_emits_without_a_call_into_trio_for_each_chunk(sim):
    class Spawns(trio.abc.Instrument):
        count = 0

        def task_spawned(self, task):
            self.count += 1

    async with sim.open_host(tasks=[asyncio_talker]) as host:
        trio.lowlevel.add_instrument(spawns := Spawns())
        await (await start(host, asyncio_talker(["word"] * 200))).result()
    assert spawns.count < 50


@pytest.mark.parametrize(("loop", "sleep"), [("trio", trio.sleep), ("asyncio", asyncio.sleep)])
async def test_a_body_waits_once_a_megabyte_cannot_be_written(sim, loop, sleep):
    emitted = []

    @creche.task(loop=loop)
    async def flood(ctx):
        await ctx.emit("begin")
        await sleep(1)
        for number in range(30):
            await ctx.emit("x" * 100_000)
            emitted.append(number)

    async with sim.open_host(tasks=[flood]) as host:
        handle = await start(host, flood())
        await sim.advance(0.5)
        sim.fail(creche.testing.Fault.FULL, seconds=5)
        await sim.advance(2)
        assert len(emitted) < 25
        await sim.advance(200)
        assert len([chunk async for chunk in handle.stream()]) == 31
