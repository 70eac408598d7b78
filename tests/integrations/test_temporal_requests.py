"""Questions, signals and children of remote tasks, on a real Temporal server."""

import asyncio
import datetime

import attrs
import pytest
import trio
from programs import temporal_app as app
from temporal_tools import asked

import creche
from creche.integrations.temporal import messages


@creche.task
async def local(ctx, what: str, size: int = 1) -> str:
    if what == "hang":
        await trio.sleep_forever()
    if what == "fail":
        raise OSError
    return what * size


@creche.task(lane="far")
async def remote(ctx, day: datetime.date) -> datetime.date:
    return day + datetime.timedelta(days=1)


@pytest.fixture
def run(cluster):
    """Run a function as a remote task, and give its handle to ``then(host, handle)``."""

    async def result(host, handle):
        return await handle.result()

    async def run(body, then=result, *others, slots=100, **options):
        definition = creche.task(name="job", lane="far", **options)(body)
        async with (
            cluster.worker([definition, remote], slots=slots),
            cluster.host([definition, local, remote, *others], worker_timeout=30) as host,
        ):
            with trio.fail_after(60):
                return await then(host, await host.session("s").spawn(definition()))

    return run


async def test_a_question_reaches_the_session_and_shows_on_the_record(run):
    async def body(ctx) -> datetime.date:
        return await ctx.wait_signal("when", datetime.date, prompt="Which day?")

    async def then(host, handle):
        question = await asked(host, "Which day?")
        [notice] = await host.session("s").notices()
        record = await host.get(handle.id)
        assert (record.waiting_on, record.waiting_for, record.unloaded) == ("signal", "when", False)
        with pytest.raises(creche.InvalidInput):
            await host.answer(question.id, 5)
        await host.session("s").answer(notice.question_id, "2030-01-02")
        return await handle.result()

    assert await run(body, then) == datetime.date(2030, 1, 2)


async def test_each_of_two_open_questions_gets_its_own_answer(run):
    async def body(ctx) -> dict[str, str]:
        async def ask(prompt):
            answers[prompt] = await ctx.wait_signal("ok", str, prompt=prompt)

        answers = {}
        async with trio.open_nursery() as nursery:
            for prompt in "AB":
                nursery.start_soon(ask, prompt)
        return answers

    async def then(host, handle):
        questions = [await asked(host, prompt) for prompt in "BA"]
        with pytest.raises(creche.Conflict, match="more than one thing"):
            await host.signal(handle.id, "ok", "either")
        for question in questions:
            await host.answer(question.id, f"for {question.prompt}")
        return await handle.result()

    assert await run(body, then, resume=True) == {"A": "for A", "B": "for B"}


async def test_a_wait_times_out_and_its_question_closes(run):
    async def body(ctx) -> str:
        with pytest.raises(creche.SignalTimeout):
            await ctx.wait_signal("ok", prompt="Quick?", timeout=0.01)
        return await ctx.wait_signal("next", str, prompt="Then?")

    async def then(host, handle):
        question = await asked(host, "Then?")
        assert await host.questions(handle.id) == [question]
        await host.answer(question.id, "done")
        return await handle.result()

    assert await run(body, then) == "done"


@attrs.frozen
class Even:
    n: int = attrs.field()

    @n.validator
    def _check(self, _, n):
        if n % 2:
            raise ValueError("it is odd")


@pytest.mark.parametrize(
    ("wrong", "why"), [({"n": 1}, "expected Even"), ({"n": 10**900}, "at most 500 bytes")]
)
async def test_an_answer_that_cannot_be_used_is_asked_for_again(run, monkeypatch, wrong, why):
    monkeypatch.setattr(messages, "REPLY_LIMIT", 1500)

    async def body(ctx) -> int:
        return (await ctx.wait_signal("n", Even, prompt="Even?")).n

    async def then(host, handle):
        await host.answer((await asked(host, "Even?")).id, wrong)
        await asked(host, "Even?")
        [notice] = await host.session("s").notices()
        assert why in notice.text
        await host.signal(handle.id, "n", {"n": 2})
        return await handle.result()

    assert await run(body, then) == 2


async def test_signals_that_came_early_are_taken_once_and_in_order(cluster):
    @creche.task(lane="far")
    async def steered(ctx) -> list[object]:
        first = await ctx.wait_signal("note", int)
        return [first, await ctx.take_signals("note", int), await ctx.take_signals("note")]

    async with cluster.host([steered]) as host:
        handle = await host.session("s").spawn(steered())
        for value in (1, 2, "no number", 3):
            await host.signal(handle.id, "note", value)
        async with cluster.worker([steered]):
            assert await handle.result() == [1, [2, 3], []]
        assert "signal_rejected" in [event.kind for event in await host.history(handle.id)]


async def test_children_run_on_the_host_and_on_a_worker_that_has_one_slot(run):
    async def body(ctx) -> list[object]:
        near = await ctx.spawn(local("x", 20_000), label="near")
        far = await ctx.spawn(remote(datetime.date(2030, 1, 1)))
        return await creche.gather([near, far])

    async def then(host, handle):
        result = await handle.result()
        children = [task for task in await host.list() if task.parent_task_id == handle.id]
        assert {(task.label, task.lane, task.owner_key) for task in children} == {
            ("near", "default", "s"),
            (None, "far", "s"),
        }
        return result

    assert await run(body, then, slots=1) == ["x" * 20_000, datetime.date(2030, 1, 2)]


async def test_a_task_that_has_its_answer_waits_for_a_free_slot(cluster):
    working, seen = trio.Event(), []

    @creche.task(lane="far")
    async def asker(ctx) -> None:
        await ctx.wait_signal("ok", prompt="Go?")
        seen.append("asker")

    @creche.task(lane="far")
    async def hog(ctx) -> None:
        working.set()
        await app.gate(cluster.folder)
        seen.append("hog")

    async with cluster.worker([asker, hog], slots=1), cluster.host([asker, hog]) as host:
        first = await host.session("s").spawn(asker())
        question = await asked(host, "Go?")
        second = await host.session("s").spawn(hog())
        await working.wait()
        await host.answer(question.id, True)
        await cluster.server.until("creche.reply", first.id, "--detailed")
        cluster.open_gate()
        await creche.gather([first, second])
    assert seen == ["hog", "asker"]


async def test_a_body_sees_a_childs_failure_and_can_cancel_another(run):
    async def body(ctx) -> list[str]:
        failing, hanging = [await ctx.spawn(local(what)) for what in ("fail", "hang")]
        assert await creche.wait_first([hanging, failing]) is failing
        with pytest.raises(creche.TaskFailed) as raised:
            await failing.result()
        cancelled = await hanging.cancel(reason="enough")
        return [raised.value.record.status, cancelled.status, cancelled.error]

    assert await run(body) == ["failed", "cancelled", "enough"]


async def test_a_spawn_that_the_host_refuses_raises_in_the_body(run):
    async def body(ctx) -> None:
        with pytest.raises(creche.InvalidInput, match="no lane 'gpu'"):
            await ctx.spawn(local("a"), lane="gpu")
        with pytest.raises(creche.InvalidInput, match="double"):
            await ctx.spawn(app.double("", 1))
        first = await ctx.spawn(local("a"), key="k")
        assert (await ctx.spawn(local("a"), key="k")).id == first.id
        with pytest.raises(creche.Conflict, match="belongs to task"):
            await ctx.spawn(local("b"), key="k")
        with pytest.raises(creche.InvalidInput, match="shared storage"):
            await (await ctx.spawn(local("x", messages.REPLY_LIMIT))).result()

    assert await run(body) is None


async def test_a_cancel_reaches_the_children_and_is_no_failure_of_theirs_to_the_parent(run):
    seen = []

    async def body(ctx) -> None:
        child = await ctx.spawn(local("hang"))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: ctx.wait_signal("ok", prompt="Waiting?"))
            seen.append(await child.wait())

    async def then(host, handle):
        await asked(host, "Waiting?")
        await handle.cancel()
        return [(task.status, task.stop_unconfirmed) for task in await host.list()]

    assert (await run(body, then), seen) == ([("cancelled", False)] * 2, [])


async def test_a_parent_that_has_returned_ends_only_after_its_child(run):
    @creche.task
    async def asker(ctx) -> None:
        await ctx.wait_signal("ok", prompt="May I end?")

    async def body(ctx) -> str:
        await ctx.spawn(asker())
        return "early"

    async def then(host, handle):
        async for event in host.events(after=0):
            if (event.task_id, event.kind) == (handle.id, "waiting"):
                break
        assert (await host.get(handle.id)).verdict == "succeeded"
        await host.answer((await asked(host, "May I end?")).id, True)
        return await handle.result()

    assert await run(body, then, asker) == "early"


@pytest.mark.parametrize("by_hand", [False, True])
async def test_a_retry_keeps_the_answer_and_spawns_only_the_failed_child_again(
    cluster, run, by_hand
):
    @creche.task
    async def flaky(ctx) -> str:
        return app.fail_at_first(cluster.folder, "flaky", OSError())

    async def body(ctx) -> list[object]:
        answer = await ctx.wait_signal("ok", str, prompt="Go?")
        handles = [await ctx.spawn(call) for call in (app.double(cluster.folder, 1), flaky())]
        return [answer, *[await handle.result() for handle in handles]]

    async def then(host, handle):
        await host.answer((await asked(host, "Go?")).id, "yes")
        if by_hand:
            assert (await handle.wait()).status == "failed"
            handle = await host.retry(handle.id)
        return await handle.result()

    retry = None if by_hand else creche.Retry(2, backoff=0)
    assert await run(body, then, flaky, app.double, retry=retry) == ["yes", 2, "flaky"]
    assert [len(cluster.noted(event)) for event in ("double1", "flaky")] == [1, 2]


async def test_an_asyncio_body_asks_and_spawns(run):
    async def body(ctx) -> list[str]:
        child = await ctx.spawn(local("a"))
        return await asyncio.gather(child.result(), ctx.wait_signal("ok", str, prompt="Go?"))

    async def then(host, handle):
        await host.answer((await asked(host, "Go?")).id, "yes")
        return await handle.result()

    assert await run(body, then, loop="asyncio") == ["a", "yes"]


async def test_answers_and_children_outlive_both_the_host_and_a_killed_worker(cluster):
    worker = cluster.launch_worker()
    async with cluster.host(worker_timeout=2) as host:
        handle = await host.session("s").spawn(app.lead(cluster.folder))
        draft = await asked(host, "Delete the draft?")
    async with creche.open_host(cluster.path / "state", visitor=True) as visitor:
        await visitor.answer(draft.id, "yes to the draft")
    async with cluster.host() as host:
        book = await asked(host, "Delete the book?")
        worker.kill()
        with pytest.raises(creche.Conflict):
            await host.answer(draft.id, "yes again")
        with pytest.raises(creche.Conflict):
            await host.signal(handle.id, "ok", "yes again")
    seen = cluster.path / "lead.seen"
    async with cluster.worker():
        with trio.fail_after(60):  # the replay gets that far with no host open
            while len(seen.read_text().splitlines()) < 2:  # noqa: ASYNC110
                await trio.sleep(0.02)
        async with cluster.host() as host:
            assert await host.questions(handle.id) == [book]
            await host.answer(book.id, "no to the book")
            result = await (await host.handle(handle.id)).result()
            assert len(await host.list()) == 4
    assert result == [[0, 2, 4], "yes to the draft", "no to the book"]
    before, after = seen.read_text().splitlines()
    assert before == after


async def test_a_question_in_other_words_after_a_deploy_does_not_take_the_old_answer(cluster):
    def asking(prompt):
        @creche.task(name="job", lane="far", resume=True)
        async def job(ctx) -> str:
            return await ctx.wait_signal("ok", str, prompt=prompt)

        return job

    old, new = asking("Edit README.md?"), asking("Edit deploy.sh?")
    async with cluster.host([old]) as host:
        async with cluster.worker([old]):
            handle = await host.session("s").spawn(old())
            question = await asked(host, "Edit README.md?")
        await host.answer(question.id, "yes")
        async with cluster.worker([new]):
            await host.answer((await asked(host, "Edit deploy.sh?")).id, "no")
            assert await handle.result() == "no"
