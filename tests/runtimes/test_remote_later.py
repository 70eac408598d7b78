"""A later start in a remote lane."""

import pytest
import trio

import creche


class Echo(creche.Remote):
    """Gives each task its own arguments as its result, after a minute."""

    def __init__(self):
        self.starts = []

    async def start(self, assignment):
        self.starts.append((assignment.arguments, trio.current_time()))

    async def follow(self, assignment):
        await trio.sleep(60)
        return creche.Outcome("succeeded", result=assignment.arguments)

    async def cancel(self, task):
        raise AssertionError("it was never handed over")


@creche.task(lane="far")
async def echo(ctx, n: int) -> dict[str, int]:
    raise AssertionError("it ran in the host")


@creche.task
async def parent(ctx) -> dict[str, int]:
    return await (await ctx.spawn(echo(1), delay=10)).result()


@pytest.fixture
def far():
    return Echo()


@pytest.fixture
def able_host(open_host, far):
    return lambda: open_host(tasks=[echo, parent], lanes={"far": far})


async def test_it_is_handed_over_at_its_time_by_a_later_host(able_host, far):
    async with able_host() as host:
        task_id = (await host.session("s").spawn(echo(1), delay=10)).id
    async with able_host() as host:
        assert await (await host.handle(task_id)).result() == {"n": 1}
    assert far.starts == [('{"n":1}', 10)]


async def test_a_closing_host_hands_over_the_child_that_it_waits_for(able_host, far):
    async with able_host() as host:
        await host.session("s").spawn(parent())
    assert far.starts == [('{"n":1}', 10)]


async def test_a_cancel_before_its_time_needs_no_word_from_the_lane(able_host):
    async with able_host() as host:
        ended = await host.cancel((await host.session("s").spawn(echo(1), delay=10)).id)
    assert (ended.task.status, ended.task.stop_unconfirmed) == ("cancelled", False)


async def test_a_burst_ends_when_it_is_handed_over(able_host, far):
    async with able_host() as host:
        for n, pause in enumerate([5, 15, 5, 0]):
            handle = await host.session("s").spawn(echo(n), key="k", debounce=10)
            await trio.sleep(pause)
        await handle.result()
    assert far.starts == [('{"n":1}', 15), ('{"n":3}', 75)]


async def test_it_does_not_slip_past_a_budget_that_it_got_while_it_waited(able_host, far):
    async with able_host() as host:
        handle = await host.session("s").spawn(echo(1), delay=10)
        await host.set_budget(handle.id, {"usd": 1})
        task = await handle.wait()
    assert (task.status, "no budget can hold" in task.error, far.starts) == ("failed", True, [])


async def test_a_pause_keeps_it_from_being_handed_over(able_host, far):
    async with able_host() as host:
        handle = await host.session("s").spawn(echo(1), delay=10)
        await host.pause(handle.id)
        await trio.sleep(30)
        await host.unpause(handle.id)
        await handle.result()
    assert far.starts == [('{"n":1}', 30)]
