"""``signal(may_answer=False)``: it steers a task, and answers no question."""

import pytest
import trio

import creche


@creche.task(resume=True)
async def deploy(ctx) -> list[object]:
    await ctx.sleep("build", 10)
    approved = await ctx.wait_signal("go", bool, prompt="Deploy?")
    return [approved, await ctx.wait_signal("go", bool)]


async def test_an_early_one_is_kept_for_a_wait_with_no_prompt(open_host):
    async with open_host(tasks=[deploy]) as host:
        handle = await host.session("me").spawn(deploy())
        await host.signal(handle.id, "go", True, may_answer=False)
        await trio.sleep(11)
        [question] = await host.questions()
        await host.answer(question.id, False)
        assert await handle.result() == [False, True]


async def test_it_is_refused_by_an_open_question_by_name_and_by_id(open_host):
    async with open_host(tasks=[deploy]) as host:
        handle = await host.session("me").spawn(deploy())
        await trio.sleep(11)
        [question] = await host.questions()
        for token, answering in [(handle.id, None), ("me", None), (handle.id, question.id)]:
            with pytest.raises(creche.Conflict, match="may not answer"):
                await host.signal(token, "GO", True, answering=answering, may_answer=False)
        assert await host.questions() == [question]


async def test_it_answers_no_question_of_a_retry(open_host):
    async with open_host(tasks=[deploy]) as host:
        handle = await host.session("me").spawn(deploy())
        await host.signal(handle.id, "go", True, may_answer=False)
        await handle.cancel()
        again = await host.retry(handle.id)
        await trio.sleep(11)
        [question] = await host.questions()
        await host.answer(question.id, False)
        assert await again.result() == [False, True]
