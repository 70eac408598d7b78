"""The agents that real hosts run while they are killed, and the checks of what those logged.

A researcher runs an agent loop beside two subagents, one of them in asyncio, all under a budget
that is too small. A person answers their questions, and raises the budget when told to.
"""

import asyncio
import collections
import contextlib
import dataclasses
import os

import trio

import creche

#: A budget has room for so many more turns, each time that it is set.
ALLOWANCE = 2


def say(log, *words):
    os.write(log, f"{' '.join(map(str, words))}\n".encode())


@dataclasses.dataclass
class Reply:
    id: str
    turn: int


def fresh():
    """No two calls give the same, so a step that runs again shows."""
    return os.urandom(6).hex()


def look_up(reply_id: str, fails: bool) -> str:
    if fails:
        raise LookupError(fresh())
    return fresh()


async def converse(ctx, root, turns, nap, together):
    log, conversation = ctx.deps, []

    def given(place, value):
        say(log, "given", ctx.task_id, f"{len(conversation)}.{place}", value)

    async def model(messages) -> Reply:
        say(log, "paying", root)
        await nap(0.003)
        await ctx.charge(usd=1)
        say(log, "paid", root)
        return Reply(fresh(), len(messages))

    async def tool(fails):
        try:
            ended.append(await ctx.step("tool", look_up, reply.id, fails, thread=True))
        except LookupError as error:
            ended.append(f"error:{error}")

    for turn in range(turns):
        ended = []
        reply = await ctx.step("model", model, conversation, reserve={"usd": 1})
        assert reply.turn == turn, f"turn {turn} was given {reply}"
        given("reply", reply.id)
        await together(tool, False, True)
        given("tools", ",".join(ended))
        answer = await ctx.wait_signal("ok", str, prompt=reply.id)
        assert answer.startswith(reply.id), f"{reply.id} was answered with {answer}"
        given("answer", answer)
        conversation.append(reply)
    return ctx.task_id


async def in_a_nursery(fn, *items):
    async with trio.open_nursery() as nursery:
        for item in items:
            nursery.start_soon(fn, item)


async def gathered(fn, *items):
    await asyncio.gather(*map(fn, items))


@creche.task(resume=True)
async def subagent(ctx, root: str) -> str:
    return await converse(ctx, root, 1, trio.sleep, in_a_nursery)


@creche.task(resume=True, loop="asyncio")
async def asyncio_subagent(ctx, root: str) -> str:
    return await converse(ctx, root, 2, asyncio.sleep, gathered)


@creche.task(resume=True)
async def researcher(ctx) -> str:
    for helper in (subagent, asyncio_subagent):
        say(ctx.deps, "given", ctx.task_id, helper.name, (await ctx.spawn(helper(ctx.task_id))).id)
    return await converse(ctx, ctx.task_id, 2, trio.sleep, in_a_nursery)


async def attend_to(notice, host, log):
    """Act only on notices, so that the work stays stuck if one is lost."""
    with contextlib.suppress(creche.Conflict, creche.NotFound):
        if notice.kind == "budget":
            usd = int((await host.usage(notice.task_id)).get("usd", 0)) + ALLOWANCE
            say(log, "allowing", notice.task_id, usd)
            await host.set_budget(notice.task_id, {"usd": usd})
        for question in await host.questions() if notice.question_id else ():
            if question.id == notice.question_id:
                await host.answer(question.id, f"{question.prompt}:{fresh()}")


def check(events, usage):
    """``usage`` has what the ledger says that each researcher spent. Gives what was checked."""
    first, counts = {}, collections.Counter()
    paying, paid = collections.Counter(), collections.Counter()
    allowed = collections.defaultdict(lambda: ALLOWANCE)
    for event, task_id, *rest in events:
        if event == "given":
            place, value = (task_id, rest[0]), rest[1]
            counts["replayed outcomes"] += place in first
            counts["answers"] += place not in first and rest[0].endswith("answer")
            was = first.setdefault(place, value)
            assert was == value, f"{place} gave {was}, and then {value} on a replay"
        elif event == "allowing":
            counts["budgets raised"] += 1
            allowed[task_id] = max(allowed[task_id], int(rest[0]))
        elif event == "paying":
            paying[task_id] += 1
            assert paid[task_id] < allowed[task_id], f"{task_id} began a turn with no room"
        elif event == "paid":
            paid[task_id] += 1
            assert paid[task_id] <= allowed[task_id], f"{task_id} spent more than its budget"
    for task_id, usd in usage.items():
        # A kill may come between a charge and either of its lines in the log.
        least, most = paid[task_id], min(paying[task_id], allowed[task_id])
        assert least <= usd <= most, f"{task_id} has spent {usd}, and not {least} to {most}"
    return counts
