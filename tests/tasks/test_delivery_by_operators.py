"""``redeliver``, ``dismiss`` and ``undelivered``."""

import contextlib

import attrs
import pytest
import trio
from delivery_tools import DONE, DOWN, TASKS, delivery_of, run, stuck, work
from doubles import DAY, DIRECT, HOUR, MAIN, Chat, report, settle, texts

import creche
from creche.testing import sweep_crashes

ONE_TRY = creche.Settings(send_attempts=1)


@pytest.fixture
def chat():
    return Chat()


@pytest.fixture
async def host(open_host, chat):
    async with open_host(tasks=TASKS, channels={"chat": chat}, settings=ONE_TRY) as host:
        yield host


@pytest.fixture
def session(host):
    return host.session(MAIN, origin=DIRECT)


async def findings(host):
    return [finding.code for finding in await host.audit()]


async def test_a_failed_notice_leaves_the_inbox_for_its_channel_under_its_key(host, session, chat):
    chat.trouble = DOWN
    task_id = await run(session)
    assert await findings(host) == ["delivery_failed"]
    chat.trouble = None
    assert (await session.redeliver(task_id)).delivery_status == "pending"
    await settle()
    assert chat.sent == chat.tries[:1]
    assert await delivery_of(host, task_id) == "delivered"
    assert (await host.notices(), await findings(host)) == ([], [])


@pytest.mark.parametrize("call", [work(), stuck()])
async def test_a_delivered_notice_goes_again_whole_and_each_time_under_a_new_key(
    session, chat, call
):
    task_id = await run(session, call)
    for _ in range(2):
        await trio.sleep(HOUR)
        await session.redeliver(task_id)
        await settle()
    assert len({notice.key for notice in chat.sent}) == 3
    assert len({attrs.evolve(notice, key="") for notice in chat.sent}) == 1


async def test_a_reported_result_goes_again_with_its_line_breaks(host, chat):
    await report(host, requester_origin=DIRECT)
    await host.lifecycle.complete("run-1", terminal_summary="One.\n\nTwo.")
    await settle()
    await host.redeliver("run-1")
    await settle()
    assert [text[-10:] for text in chat.texts] == ["One.\n\nTwo."] * 2


async def test_a_late_ack_of_the_first_notice_leaves_the_redelivered_one(host):
    agent = host.session(MAIN)
    task_id, inbox = await run(agent), agent.inbox()
    await agent.ack(first := await anext(inbox))
    await agent.redeliver(task_id)
    await agent.ack(first)
    assert ((await anext(inbox)).text, await delivery_of(host, task_id)) == (DONE, "session_queued")


async def test_redelivery_ends_a_backoff_and_keeps_the_tasks_notices_in_order(open_host):
    chat = Chat(DOWN)
    async with open_host(tasks=TASKS, channels={"chat": chat}) as host:
        task_id = await run(host.session(MAIN, origin=DIRECT), notify="state_changes")
        await trio.sleep(100)
        chat.trouble = None
        await host.redeliver(task_id)
        await settle()
        assert [notice.kind for notice in chat.sent] == ["started", "terminal"]


@pytest.mark.parametrize(("fails", "tries"), [(False, 1), (True, 2)])
async def test_redelivery_lets_a_send_finish_and_outlasts_its_failure(
    host, session, chat, fails, tries
):
    async def slowly():
        chat.trouble = None
        await trio.sleep(5)
        if fails:
            raise DOWN

    chat.trouble = slowly
    task_id = await run(session)
    await session.redeliver(task_id)
    await trio.sleep(4)
    assert len(chat.tries) == 1
    await trio.sleep(2)
    assert (len(chat.tries), chat.texts) == (tries, [DONE])
    assert await delivery_of(host, task_id) == "delivered"


async def test_a_redelivered_notice_keeps_its_task_for_thirty_days_more(open_host):
    async with open_host(tasks=TASKS) as host:
        task_id = await run(host.session(MAIN))
    for days, kept in [(29, True), (29, True), (31, False)]:
        await trio.sleep(days * DAY)
        async with open_host() as host:
            await host.maintenance(apply=True)
            assert (await host.get(task_id) is not None) == kept
            if kept:
                await host.redeliver(task_id)


async def test_dismissal_drops_the_notice_and_the_finding_and_keeps_the_result(host, session, chat):
    chat.trouble = DOWN
    task_id = await run(session)
    record = await session.dismiss(task_id)
    assert (record.delivery_status, await session.dismiss(task_id)) == ("dismissed", record)
    assert (await host.notices(), await host.undelivered(), await findings(host)) == ([], [], [])
    assert (await (await host.handle(task_id)).result()).startswith("The result.")
    assert (await host.history(task_id))[-1].detail == "dismissed"


async def test_dismissal_cancels_a_send_under_way(host, session, chat):
    chat.trouble = trio.sleep_forever
    task_id = await run(session)
    await session.dismiss(task_id)
    await settle()
    assert host.statistics().sends_under_way == 0
    await trio.sleep(HOUR)
    assert (len(chat.tries), await delivery_of(host, task_id)) == (1, "dismissed")


async def test_a_dismissal_can_be_taken_back_for_the_retention_and_no_longer(open_host):
    async with open_host(tasks=TASKS) as host:
        regretted, forgotten = [await run(host.session(MAIN)) for _ in range(2)]
    await trio.sleep(20 * DAY)
    async with open_host() as host:
        await host.dismiss(regretted), await host.dismiss(forgotten)
        await host.maintenance(apply=True)
        await host.redeliver(regretted)
    await trio.sleep(8 * DAY)
    async with open_host() as host:
        await host.maintenance(apply=True)
        assert (await texts(host), await host.get(forgotten)) == ([DONE], None)


async def test_a_runtime_can_report_a_dismissal(host):
    await report(host)
    await host.lifecycle.complete("run-1")
    await host.lifecycle.set_delivery_status("run-1", "dismissed")
    assert await host.notices() == []


async def test_a_delivered_notice_cannot_be_dismissed(session):
    with pytest.raises(creche.Conflict, match="it was delivered"):
        await session.dismiss(await run(session))


@pytest.mark.parametrize("verb", ["redeliver", "dismiss"])
async def test_a_task_with_no_final_notice_is_refused_with_the_reason(host, session, verb):
    other = host.session("other")
    reset = await run(other)
    await other.reset()
    silent, active = await run(session, notify="silent"), await session.spawn(work(HOUR))
    for token, words in [(reset, "was reset"), (silent, "silent"), (active.id, "still running")]:
        with pytest.raises(creche.Conflict, match=f"no final notice to {verb}: .*{words}"):
            await getattr(host, verb)(token)
    assert await host.notices() == []


@pytest.mark.parametrize("verb", ["redeliver", "dismiss"])
async def test_a_session_cannot_touch_anothers_notice(host, verb):
    task_id = await run(host.session(MAIN))
    with pytest.raises(creche.NotFound):
        await getattr(host.session("other"), verb)(task_id)


async def test_each_undelivered_notice_says_why_and_when_it_is_next_tried(open_host, machine):
    async def send(notice):
        if notice.origin.to == "slow":
            await trio.sleep_forever()
        raise creche.SendFailed("no", **how[notice.origin.to])

    how = {
        "down": {"retry_after": 60},
        "busy": {"retry_after": 90, "hold_recipient": True},
        "wrong": {"final": True},
    }
    async with open_host(tasks=TASKS, channels={"chat": send}) as host:
        start = machine.now()
        for to, options in [
            ("slow", {}),
            ("down", {"notify": "state_changes"}),
            ("busy", {}),
            ("busy", {}),
            ("wrong", {}),
            ("slow", {"ack_timeout": 120}),
        ]:
            await run(host.session(MAIN, origin=creche.Origin("chat", to)), **options)
        await run(host.session(MAIN))
        listed = await host.undelivered()
    assert [(n.state, n.tries, n.error, n.next_try_at) for n in listed] == [
        ("sending", 0, None, None),
        ("backoff", 1, "no", start + 60_000),
        ("behind", 0, None, None),
        ("held", 1, "no", start + 90_000),
        ("held", 0, "no", start + 90_000),
        ("failed", 1, "no", None),
        ("unacknowledged", 0, None, start + 120_000),
    ]
    assert listed[1].why == creche.as_json(listed[1])["why"] == "its last try failed: no"
    await trio.sleep(100)
    async with open_host() as host:
        [first] = await host.undelivered(limit=1)
        assert (first.state, first.next_try_at, first.excerpt) == ("due", machine.now(), DONE)


async def test_the_list_is_paged_and_a_session_sees_only_its_own(host, session, chat):
    chat.trouble = DOWN
    theirs = await run(host.session("other", origin=DIRECT))
    ours = [await run(session) for _ in range(3)]
    page = await session.undelivered(limit=2)
    page += await session.undelivered(after=page[-1].cursor, limit=2)
    assert [each.task_id for each in page] == ours
    assert [each.task_id for each in await host.undelivered()] == [theirs, *ours]


@pytest.mark.parametrize("options", [{"after": -1}, {"after": "3"}, {"limit": 0}, {"limit": None}])
async def test_a_bad_page_is_refused(host, options):
    with pytest.raises(creche.InvalidInput, match=next(iter(options))):
        await host.undelivered(**options)


@creche.task(resume=True)
async def kept(ctx) -> None: ...


async def a_recipient_is_held_then_gone_then_mended(sim):
    """Gives under how many keys the wanted notice arrived, and what is left undelivered."""
    chat, refusals = Chat(), [{"retry_after": 2}, {"final": True}]

    async def refuse():
        if refusals:
            raise creche.SendFailed("no", hold_recipient=True, **refusals.pop(0))

    async def operate(host):
        session = host.session(MAIN, origin=DIRECT)
        wanted, unwanted = [await run(session, kept(), key=key) for key in "ab"]
        await sim.advance(5)
        with contextlib.suppress(creche.Conflict):  # a crash hid the refusal, and it was delivered
            await host.dismiss(unwanted)
        if await delivery_of(host, wanted) == "failed":
            await host.redeliver(wanted)
        await sim.advance(5)
        return wanted, await host.undelivered()

    chat.trouble, done = refuse, None
    while done is None:
        async with sim.open_host(tasks=[kept], channels={"chat": chat}) as host:
            done = await operate(host)
    wanted, left = done
    return len({notice.key for notice in chat.sent if notice.task_id == wanted}), left


def test_no_crash_loses_or_doubles_a_notice_that_is_held_and_redelivered():
    runs = sweep_crashes(a_recipient_is_held_then_gone_then_mended, power=True)
    assert (len(runs) > 20, runs) == (True, [(1, [])] * len(runs))
