"""A command's output in its task's stream, and what holds a command back."""

import os
import sys

import pytest
import trio
from process_tools import running

import creche


def python(code):
    return [sys.executable, "-uc", f"import os, sys\n{code}"]


async def streamed(folder, argv, **options):
    async def body(ctx):
        await creche.run_command(ctx, argv, **options)

    async with running(folder, body) as (_, handle):
        return [chunk.value async for chunk in handle.stream()]


@pytest.mark.parametrize(
    ("first", "second", "chunks"),
    [
        (b"one\n", b"two\n", ["one\n", "two\n"]),
        (b"a\xf0\x9f", b"\x91\x8bb", ["a", "👋b"]),
        (b"a\x1b[3", b"1mred", ["a", "\x1b[31mred"]),
        (b"a\x1b[3", b"", ["a", "\x1b[3"]),
        (b"\x00\xff\xf0\x9f", b"", ["\x00\ufffd", "\ufffd"]),
    ],
)
async def test_output_comes_while_the_command_runs_and_is_split_safely(
    tmp_path, first, second, chunks
):
    argv = python(f"os.write(1, {first!r}); os.read(0, 1); os.write(1, {second!r})")
    reading, writing = os.pipe()

    async def body(ctx):
        await creche.run_command(ctx, argv, stdin=reading)

    with open(reading), open(writing, "w") as go_on:  # noqa: ASYNC230
        async with running(tmp_path, body) as (_, handle):
            stream = handle.stream()
            seen = [await anext(stream)]
            go_on.close()
            seen += [chunk async for chunk in stream]
    assert [chunk.value for chunk in seen] == chunks


async def test_stderr_in_the_middle_of_a_character_does_not_spoil_it(tmp_path):
    argv = python(r"os.write(1, b'\xc3'); os.write(2, b'!'); os.write(1, b'\xa9')")
    assert sorted("".join(await streamed(tmp_path, argv))) == ["!", "é"]


FULL = "\n[the stream is full; the end of the output follows when the command ends]\n"


@pytest.mark.parametrize(
    ("over", "before_the_end", "kept"),
    [(0, "", 0), (5, FULL, 5), (3_000_000, f"{FULL}[truncated: 2934464 characters]\n", 65_536)],
    ids=["at the limit", "just over", "far over"],
)
async def test_a_flood_leaves_its_start_and_its_end(tmp_path, over, before_the_end, kept):
    argv = python(f"sys.stdout.write('a' * 1_000_000 + 'z' * {over})")
    text = "".join(await streamed(tmp_path, argv))
    assert (text[:1_000_000].count("a"), text[1_000_000:]) == (10**6, before_the_end + "z" * kept)


async def test_emit_false_keeps_the_output_out_of_the_stream(tmp_path):
    assert await streamed(tmp_path, ["echo", "secret"], emit=False) == []


async def test_emit_must_be_true_or_false(tmp_path):
    async def body(ctx):
        await creche.run_command(ctx, ["true"], emit="no")

    async with running(tmp_path, body) as (_, handle):
        assert "emit must be True or False" in (await handle.wait()).error


async def test_what_a_cancelled_command_prints_as_it_stops_is_kept(tmp_path):
    argv = python(
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "os.write(1, b'ready '); signal.sigwait([signal.SIGTERM]); os.write(1, b'bye')"
    )

    async def body(ctx):
        await creche.run_command(ctx, argv)

    async with running(tmp_path, body) as (_, handle):
        await anext(handle.stream())
        await handle.cancel()
        assert [chunk.value async for chunk in handle.stream()] == ["ready ", "bye"]


async def test_a_command_that_runs_again_says_so_and_one_in_a_finished_step_is_not_repeated(state):
    @creche.task(resume=True, retry=creche.Retry(2, backoff=0.001))
    async def job(ctx) -> None:
        await ctx.step("once", creche.run_command, ctx, ["echo", "step"])
        await creche.run_command(ctx, ["sh", "-c", f"echo same; test {ctx.attempt} = 2"])

    async with creche.open_host(state, tasks=[job]) as host:
        handle = await host.session("s").spawn(job())
        assert [(c.step, c.value, c.restart) async for c in handle.stream()] == [
            ("once#0", "step\n", False),
            ("(process)#0", "same\n", False),
            ("(process)#0", "same\n", True),
        ]


@pytest.mark.parametrize("hold", ["pause", "budget"])
async def test_a_command_does_not_start_while_its_task_is_held(state, tmp_path, hold):
    begun, go_on = trio.Event(), trio.Event()

    @creche.task
    async def job(ctx) -> None:
        await ctx.charge(usd=1)
        begun.set()
        await go_on.wait()
        await creche.run_command(ctx, ["touch", "ran"], cwd=tmp_path)

    async with creche.open_host(state, tasks=[job]) as host:
        handle = await host.session("s").spawn(job())
        await begun.wait()
        await (host.pause(handle.id) if hold == "pause" else host.set_budget(handle.id, {"usd": 1}))
        go_on.set()
        async for _ in host.events():
            if (record := await host.get(handle.id)).waiting_on or not record.active:
                break
        assert (record.waiting_on, (tmp_path / "ran").exists()) == (hold, False)
        await host.set_budget(handle.id, {"usd": 2}), await host.unpause(handle.id)
        await handle.result()
    assert (tmp_path / "ran").exists()
