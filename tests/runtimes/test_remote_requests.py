"""A remote task's requests, with a worker that dies at each message, and a host that repeats."""

import collections
import itertools

import pytest
import trio

import creche


class Queue(creche.Remote):
    """Both sides of a lane. Its first worker dies once it has sent ``dies_at`` messages."""

    def __init__(self, runner, nursery, dies_at, late):
        self.runner, self.nursery, self.dies_at, self.late = runner, nursery, dies_at, late
        self.sent = 0

    async def start(self, assignment):
        self.steps, self.requests, self.replies = dict(assignment.steps), {}, {}
        self.replied = collections.defaultdict(trio.Event)

    async def follow(self, assignment):
        self.assignment, task = assignment, assignment.task
        while True:
            attempt = creche.Attempt(
                task_id=task.task_id,
                definition=task.definition,
                arguments=assignment.arguments,
                steps=dict(self.steps),
            )
            link = Worker(self)
            end = await self.runner.run(attempt, link)
            if not link.dead.is_set():
                return end.outcome
            if not task.resume:
                return creche.Outcome("lost")

    async def fetch_steps(self, task):
        return self.steps

    async def serve(self, key, assignment):
        """As the first host does; and much later, as a second does that has been frozen."""
        request, replies, replied = self.requests[key], self.replies, self.replied[key]
        await trio.sleep(self.late(key))
        replies[key] = await assignment.serve(request, limit=100_000)
        replied.set()
        await trio.sleep(15)
        await assignment.serve(request, limit=100_000)


class Worker:
    def __init__(self, queue):
        self.queue, self.dead = queue, trio.Event()

    async def record(self, key, value):
        await self._send(lambda: self.queue.steps.update({key: value}))

    async def ask(self, key, request):
        def store():
            queue.requests[key] = request
            queue.nursery.start_soon(queue.serve, key, queue.assignment)

        if key not in (queue := self.queue).requests:
            await self._send(store)

    async def reply(self, key):
        await self.queue.replied[key].wait()
        await self._send(int)
        return self.queue.replies[key]

    async def set_parked(self, parked): ...

    def progress(self, text): ...

    async def wait_cancelled(self):
        await self.dead.wait()

    async def _send(self, deliver):
        self.queue.sent += 1
        if self.queue.sent == self.queue.dies_at:
            self.dead.set()
        if self.dead.is_set():
            await trio.sleep_forever()
        deliver()
        await trio.lowlevel.checkpoint()


@creche.task
async def child(ctx, seconds: int) -> int:
    ctx.deps.append(seconds)
    await ctx.sleep("work", seconds)
    return seconds


async def errand(ctx) -> list[object]:
    def see(value):
        ctx.deps.append([*seen, value])
        seen.append(value)

    seen = []
    see(await ctx.wait_signal("note", int))
    see(await ctx.take_signals("note", int))
    with trio.move_on_after(5):
        see(await ctx.wait_signal("late", str))
    handles = [await ctx.spawn(child(seconds)) for seconds in (2, 1)]
    async for handle in creche.as_completed(handles):
        see(await handle.result())
    for prompt in "AB":
        see(await ctx.wait_signal("ok", str, prompt=prompt))
    see(await ctx.wait_signal("late", str))
    return seen


@pytest.fixture
def run(open_host, tmp_path, machine):
    numbers = itertools.count()

    async def run(dies_at, late, *, resume):
        job = creche.task(name="job", lane="far", resume=resume)(errand)
        folder, views, children = tmp_path / str(next(numbers)), [], []
        async with (
            creche.open_runner(
                folder / "worker", tasks=[job], deps=views, environment=machine
            ) as runner,
            trio.open_nursery() as nursery,
        ):
            queue = Queue(runner, nursery, dies_at, late)
            async with creche.open_host(
                folder, tasks=[job, child], deps=children, lanes={"far": queue}, environment=machine
            ) as host:
                result = await attend(host, await host.session("s").spawn(job()))
                nursery.cancel_scope.cancel()
        return result, views, children, queue.sent

    return run


async def attend(host, handle):
    """Send signals, answer each question with its own prompt, and retry the task if it is lost."""
    for note in (1, 2, 3):
        await host.signal(handle.id, "note", note)
    answered = []
    with trio.fail_after(1000):
        while not (record := await host.get(handle.id)).has_result:
            if record.status == "lost":
                handle = await host.retry(handle.id)
            assert record.active or record.status == "lost", record.error
            for question in await host.questions(handle.id):
                if question.prompt is not None:
                    answered.append(question.prompt)
                    await host.answer(question.id, question.prompt)
                    if question.prompt == "A":
                        await host.signal(handle.id, "late", "late")
            await trio.sleep(3)
    return await handle.result(), answered


def at_once(key):
    return 0


def withdrawals_last(key):
    return 20 * key.startswith("withdraw")


#: A run has about 45 messages, and each case dies at one in so many. Set it to 1 to try them all.
STRIDE = 12


@pytest.mark.parametrize(
    ("late", "resume", "first"),
    [
        (at_once, True, 0),
        (at_once, False, 3),
        (withdrawals_last, True, 6),
        (withdrawals_last, False, 9),
    ],
)
async def test_a_workers_death_loses_and_repeats_no_signal_answer_or_child(
    run, late, resume, first
):
    for dies_at in itertools.count(1 + first % STRIDE, STRIDE):
        (result, answered), views, children, sent = await run(dies_at, late, resume=resume)
        assert [*result[:2], sorted(result[2:4]), *result[4:]] == [
            1,
            [2, 3],
            [1, 2],
            "A",
            "B",
            "late",
        ]
        assert answered == ["A", "B"], dies_at
        assert all(view == result[: len(view)] for view in views), dies_at
        assert not resume or sorted(children) == [1, 2], dies_at
        if sent < dies_at:
            break


async def test_a_signal_that_may_not_answer_still_may_not_once_it_is_given_back(
    open_host, tmp_path, machine
):
    @creche.task(lane="far")
    async def job(ctx) -> list[object]:
        with trio.move_on_after(5):
            await ctx.wait_signal("ok", bool)
        await ctx.sleep("until it is back", 60)
        with pytest.raises(creche.SignalTimeout):
            await ctx.wait_signal("ok", bool, prompt="Deploy?", timeout=60)
        return await ctx.take_signals("ok")

    def taken_too_late(key):
        return {"listen": 10, "withdraw": 20}.get(key.split()[0], 0)

    async with (
        creche.open_runner(tmp_path / "worker", tasks=[job], environment=machine) as runner,
        trio.open_nursery() as nursery,
        open_host(tasks=[job], lanes={"far": Queue(runner, nursery, 0, taken_too_late)}) as host,
    ):
        handle = await host.session("s").spawn(job())
        await host.signal(handle.id, "ok", True, may_answer=False)
        assert await handle.result() == [True]
        nursery.cancel_scope.cancel()
