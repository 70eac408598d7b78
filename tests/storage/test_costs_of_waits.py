"""Many steps or jobs that wait cost no more each than a few do."""

import trio
from nurseries import side_by_side

import creche


async def nap():
    await trio.sleep(0.01)


@creche.task
async def endless(ctx) -> None:
    await trio.sleep_forever()


async def test_branches_that_queue_for_a_budget_take_the_same_commits_each(open_host):
    @creche.task
    async def wide(ctx, count: int) -> None:
        await side_by_side(count, lambda: ctx.step(next(names), nap, reserve={"usd": 1}))

    names, costs = map(str, range(1000)), []
    async with open_host(tasks=[wide]) as host:
        for count in (15, 90):
            before = host.statistics().commits
            await (await host.system("s").spawn(wide(count), budget={"usd": 2})).result()
            costs.append((host.statistics().commits - before) / count)
    assert costs[1] < 1.5 * costs[0]


async def test_steps_that_a_budget_is_too_small_for_cost_the_others_nothing(open_host, work):
    @creche.task
    async def mixed(ctx, count: int) -> None:
        def large():
            return ctx.step(f"large {(n := next(numbers))}", nap, reserve={"usd": 2 + n / 1000})

        await ctx.charge(usd=2)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(side_by_side, count, large)
            await trio.sleep(1)
            work.steps = 0
            for _ in range(10):
                await ctx.step("small", nap, reserve={"usd": 0.1})
            costs.append(work.steps)

    numbers, costs = iter(range(1000)), []
    async with open_host(tasks=[mixed]) as host:
        for count in (10, 200):
            handle = await host.system("s").spawn(mixed(count), budget={"usd": 3})
            await trio.sleep(10)
            await host.set_budget(handle.id, {"usd": 1000})
            await handle.result()
    assert 0 < costs[1] < 1.5 * costs[0]


async def test_cron_jobs_that_wait_for_their_last_runs_cost_the_timer_nothing(open_host, work):
    @creche.task
    async def tick(ctx) -> None:
        pass

    def schedule():
        return chat.schedule(next(names), "0 * * * *", endless(), notify="silent")

    names, costs = map(str, range(1000)), []
    async with open_host(tasks=[endless, tick]) as host:
        chat = host.session("chat")
        await chat.schedule("tick", "0 0 1 1 *", tick())
        for count in (10, 150):
            await side_by_side(count, schedule)
            await trio.sleep(2 * 3600 + 30)
            work.steps = 0
            for _ in range(10):
                await (await chat.run_job("tick")).wait()
                await trio.sleep(0.01)
            costs.append(work.steps)
        host.stop()
    assert 0 < costs[1] < 1.5 * costs[0]


async def test_readers_that_keep_up_with_a_stream_do_not_read_the_ledger(open_host, work):
    @creche.task
    async def talker(ctx) -> None:
        for number in range(50):
            await trio.sleep(0.01)
            if number == 5:
                work.steps = 0
            await ctx.emit(number)
        costs.append(work.steps)

    async def follow():
        assert [chunk.value async for chunk in handle.stream()] == list(range(50))

    costs = []
    async with open_host(tasks=[talker]) as host:
        for readers in (1, 20):
            handle = await host.system("s").spawn(talker())
            await side_by_side(readers, follow)
    assert 0 < costs[1] < 1.5 * costs[0]
