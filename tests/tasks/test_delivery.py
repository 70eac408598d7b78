"""Notices: what they say, and how they reach a channel or an inbox."""

import functools
import itertools

import pytest
import trio
from delivery_tools import DONE, DOWN, TASKS, THREAD, delivery_of, run, stuck, work
from doubles import DAY, DIRECT, HOUR, MAIN, Chat, Store, report, settle, texts

import creche
from creche.testing import ScriptedChannel

# Channels


async def test_a_result_goes_whole_to_the_thread_it_was_asked_in(open_host):
    chat = Chat()
    async with open_host(tasks=TASKS, channels={"Chat": chat}) as host:
        task_id = await run(host.session(MAIN, origin=THREAD))
        assert (await delivery_of(host, task_id), await host.notices()) == ("delivered", [])
    [notice] = chat.tries
    assert (notice.origin, notice.session_key, notice.text) == (THREAD, MAIN, DONE)
    assert (notice.kind, notice.status, notice.task_id) == ("terminal", "succeeded", task_id)
    assert notice.key == f"flow-terminal:{task_id}:{task_id}:succeeded:default"


async def test_an_unknown_channel_is_refused_at_spawn(open_host):
    async with open_host(tasks=TASKS) as host:
        with pytest.raises(creche.InvalidInput, match="no channel 'chat'"):
            await host.session(MAIN, origin=DIRECT).spawn(work())
        assert await host.list() == []


async def test_a_result_outlasts_an_hour_of_refusals_and_a_crash(sim):
    chat = Chat(DOWN)
    async with sim.open_host(tasks=TASKS, channels={"chat": chat}) as host:
        task_id = await run(host.session(MAIN, origin=DIRECT))
        await sim.advance(HOUR)
        sim.crash()
    chat.trouble = None
    async with sim.open_host(channels={"chat": chat}) as host:
        await sim.advance(300)
        assert (chat.texts, await delivery_of(host, task_id)) == ([DONE], "delivered")


async def test_a_send_that_a_crash_cut_off_goes_out_after_the_restart(sim):
    chat = ScriptedChannel(["hang"])
    async with sim.open_host(tasks=TASKS, channels={"chat": chat}) as host:
        await run(host.session(MAIN, origin=DIRECT))
        sim.crash()
    async with sim.open_host(channels={"chat": chat}):
        await sim.settle()
        assert (len(chat.attempts), [notice.text for notice in chat.received]) == (2, [DONE])


async def test_every_try_has_one_key_across_restarts_and_the_inbox_holds_it_once(sim):
    chat = ScriptedChannel(then="lose_reply")
    options = {"channels": {"chat": chat}, "settings": creche.Settings(send_attempts=4)}
    async with sim.open_host(tasks=TASKS, **options) as host:
        await run(host.session(MAIN, origin=DIRECT))
        sim.crash()
    for _ in range(3):
        async with sim.open_host(**options):
            await sim.advance(3)
            sim.crash()
    async with sim.open_host(**options) as host:
        [notice] = await host.notices()
    assert chat.received == [notice] * 4


async def test_a_failing_channel_backs_off_is_parked_visibly_and_delays_nobody(open_host):
    quiet, broken = Chat(), Chat(DOWN)
    settings = creche.Settings(sweep_interval=HOUR)
    channels = {"chat": quiet, "mail": broken}
    async with open_host(tasks=TASKS, channels=channels, settings=settings) as host:
        unlucky = host.session("unlucky", origin=creche.Origin("mail", "a@example.org"))
        task_id = await run(unlucky)
        await run(host.session(MAIN, origin=DIRECT))
        assert await delivery_of(host, task_id) == "pending"
        await trio.sleep(DAY)
        assert quiet.times == [0]
        pauses = [later - earlier for earlier, later in itertools.pairwise(broken.times)]
        assert pauses == [1, 2, 4, 8, 16, 32, 64, 128, 256] + [300] * 20
        assert await delivery_of(host, task_id) == "failed"
        assert "the service is down" in (await host.history(task_id))[-1].detail
        [notice] = await unlucky.notices()
        await unlucky.ack(notice)
        assert await delivery_of(host, task_id) == "delivered"


async def test_a_channel_that_exits_has_only_failed_to_send(open_host):
    chat = Chat(SystemExit(1))
    async with open_host(tasks=TASKS, channels={"chat": chat}) as host:
        task_id = await run(host.session(MAIN, origin=DIRECT))
        await trio.sleep(0.5)
        chat.trouble = None
        await trio.sleep(1)
        assert (chat.times, await delivery_of(host, task_id)) == ([0, 1], "delivered")


async def test_a_recipient_that_hangs_delays_no_other_on_its_channel(open_host):
    sent = []

    async def send(notice):
        if notice.origin.to == "asleep":
            await trio.sleep_forever()
        sent.append(trio.current_time())

    settings = creche.Settings(send_attempts=1)
    async with open_host(tasks=TASKS, channels={"chat": send}, settings=settings) as host:
        asleep = host.session("asleep", origin=creche.Origin("chat", "asleep"))
        ids = [await run(asleep) for _ in range(20)]
        await run(host.session(MAIN, origin=DIRECT))
        assert (sent, host.statistics().sends_under_way) == ([0], 16)
        await trio.sleep(61)
        assert len(await asleep.notices()) == 20
        assert (await host.history(ids[0]))[-1].detail == "failed: no answer in 30 s"


async def test_a_channel_can_ask_for_a_longer_pause_or_for_no_more_tries(open_host):
    chat = Chat(creche.SendFailed("slow down", retry_after=1000))
    async with open_host(tasks=TASKS, channels={"chat": chat}) as host:
        task_id = await run(host.session(MAIN, origin=DIRECT))
        chat.trouble = ExceptionGroup("", [creche.SendFailed("no such chat", final=True)])
        await trio.sleep(HOUR)
        assert (chat.times, await texts(host)) == ([0, 1000], [DONE])
        assert (await host.history(task_id))[-1].detail == "failed: no such chat"
    with pytest.raises(creche.InvalidInput, match="retry_after"):
        creche.SendFailed("slow down", retry_after=float("nan"))


class UnprintableError(creche.SendFailed):
    def __str__(self):
        raise ValueError


class FieldlessError(creche.SendFailed):
    def __init__(self):
        pass


@pytest.mark.parametrize("error", [UnprintableError("no"), FieldlessError()])
async def test_a_broken_subclass_of_send_failed_fails_only_its_send(open_host, error):
    chat, settings = Chat(error), creche.Settings(send_attempts=2)
    async with open_host(tasks=TASKS, channels={"chat": chat}, settings=settings) as host:
        task_id = await run(host.session(MAIN, origin=DIRECT))
        await trio.sleep(60)
        assert (chat.times, await delivery_of(host, task_id)) == ([0, 1], "failed")


async def test_a_send_goes_on_when_its_task_ends_and_the_next_notice_waits_for_it(open_host):
    sent = []

    async def send(notice):
        await trio.sleep(10)
        sent.append((notice.kind, trio.current_time()))

    async with open_host(tasks=TASKS, channels={"chat": send}) as host:
        await run(host.session(MAIN, origin=DIRECT), work(5), notify="state_changes")
        assert (host.statistics().tasks_held, host.statistics().sends_under_way) == (0, 1)
    assert sent == [("started", 10), ("terminal", 20)]


async def test_a_channel_that_is_not_async_is_called_once_and_named(open_host):
    sent = []
    async with open_host(tasks=TASKS, channels={"chat": sent.append}) as host:
        task_id = await run(host.session(MAIN, origin=DIRECT))
        await trio.sleep(60)
        assert await host.notices() == sent
        assert "must be an async function" in (await host.history(task_id))[-1].detail


async def test_a_process_that_lacks_the_channel_leaves_the_notice_to_one_that_has_it(open_host):
    chat = Chat()
    async with open_host(channels={"chat": chat}) as host:
        await report(host, requester_origin=DIRECT)
    async with open_host(channels={"mail": Chat()}) as host:
        await host.lifecycle.complete("run-1")
        await trio.sleep(HOUR)
        assert (await delivery_of(host, "run-1"), await host.notices()) == ("pending", [])
        async with open_host(channels={"chat": chat}), open_host(channels={"chat": chat}):
            await settle()
        assert (await delivery_of(host, "run-1"), len(chat.tries)) == ("delivered", 1)


@pytest.mark.parametrize("fault", ["busy", "full", "landed"])
@pytest.mark.parametrize("skip", [0, 1, 3])
async def test_a_passing_storage_error_neither_drops_a_notice_nor_repeats_it(sim, fault, skip):
    chat = Chat()
    async with sim.open_host(channels={"chat": chat}) as host:
        await report(host, requester_origin=DIRECT)
        await host.lifecycle.complete("run-1")
        sim.fail(fault, skip=skip)
        await sim.advance(5)
        sim.heal()
        assert (await delivery_of(host, "run-1"), len(chat.sent)) == ("delivered", 1)


# Policies and order


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("silent", []),
        ("done_only", [DONE]),
        (
            "state_changes",
            [
                "Background task started: work.",
                "Background task update: work. step 0",
                "Background task update: work. step 1",
                DONE,
            ],
        ),
    ],
)
async def test_a_policy_picks_the_notices_and_retries_keep_them_in_order(
    open_host, policy, expected
):
    chat = ScriptedChannel(["refuse", "hang", "accept", "refuse"])
    async with open_host(tasks=TASKS, channels={"chat": chat}) as host:
        await run(host.session(MAIN, origin=DIRECT), work(updates=2), notify=policy)
        await run(host.session(MAIN), work(updates=2), notify=policy)
        await trio.sleep(60)
        assert [notice.text for notice in chat.received] == await texts(host) == expected


async def test_state_changes_tells_a_retry_from_a_resume(open_host):
    @creche.task(resume=True, retry=creche.Retry(2, backoff=0))
    async def flaky(ctx) -> None:
        if ctx.attempt == 1:
            raise DOWN
        await trio.sleep(10)

    async with open_host(tasks=[flaky]) as host:
        task_id = (await host.session(MAIN).spawn(flaky(), notify="state_changes")).id
        await trio.sleep(5)
        host.stop()
    async with open_host(tasks=[flaky]) as host:
        await (await host.handle(task_id)).wait()
        assert await texts(host) == [
            "Background task started: flaky.",
            "Background task started: flaky. Attempt 2.",
            "Background task resumed: flaky.",
            "Background task done: flaky.",
        ]


async def test_a_policy_can_change_in_mid_run(open_host):
    async with open_host() as host:
        await report(host, label="Fix", notify_policy="silent")
        for policy in ("silent", "State-Changes", "done_only"):
            await host.session(MAIN).set_notify("run-1", policy)
            await host.lifecycle.progress("run-1", "half", event_summary=policy)
        await host.lifecycle.complete("run-1")
        assert await texts(host) == [
            "Background task update: Fix. State-Changes",
            "Background task done: Fix (run run-1).",
        ]


async def test_a_system_task_sends_notices_once_its_policy_is_changed(open_host):
    async with open_host(tasks=TASKS) as host:
        system = host.system("backups")
        assert await delivery_of(host, await run(system)) == "not_applicable"
        handle = await system.spawn(work(5))
        await system.set_notify(handle.id, "done_only")
        await handle.wait()
        assert await texts(system) == [DONE]


async def test_a_change_of_policy_does_not_undo_a_runtimes_own_delivery(open_host):
    async with open_host() as host:
        await report(host, scope_kind="system", notify_policy="done_only")
        await host.lifecycle.set_delivery_status("run-1", "delivered")
        await host.set_notify("run-1", "state_changes")
        [task] = await host.lifecycle.complete("run-1")
        assert (task.delivery_status, await host.notices()) == ("delivered", [])


async def test_a_backlog_of_updates_keeps_the_start_the_newest_and_the_end(open_host):
    async with open_host(tasks=TASKS) as host:
        await run(host.session(MAIN), work(updates=50), notify="state_changes")
        started, *updates, done = await texts(host)
    assert (started, done) == ("Background task started: work.", DONE)
    assert [int(text.split()[-1]) for text in updates] == list(range(30, 50))


async def test_notices_behind_one_that_is_given_up_on_follow_it_to_the_inbox_in_order(open_host):
    settings = creche.Settings(send_attempts=2)
    async with open_host(tasks=TASKS, channels={"chat": Chat(DOWN)}, settings=settings) as host:
        session = host.session(MAIN, origin=DIRECT)
        inbox = session.inbox()
        task_id = await run(session, work(updates=1), notify="state_changes")
        await run(host.session(MAIN), stuck())
        kinds = [(await anext(inbox)).kind for _ in range(4)]
        assert kinds == ["terminal", "started", "progress", "terminal"]
        assert await delivery_of(host, task_id) == "failed"


async def test_a_runtime_that_delivers_for_itself_takes_the_notices_over(open_host):
    async with open_host() as host:
        await report(host, notify_policy="state_changes")
        await host.lifecycle.set_delivery_status("run-1", "delivered")
        await host.lifecycle.complete("run-1")
        assert await host.notices() == []
        await report(host, "run-2")
        await host.lifecycle.fail("run-2", "no disk")
        [task] = await host.lifecycle.set_delivery_status("run-2", "failed", error="no route")
        assert (task.delivery_status, task.error) == ("failed", "no disk")
        assert (await host.history("run-2"))[-1].detail == "failed: no route"


async def test_an_acp_run_in_several_flows_is_announced_once(open_host):
    async with open_host() as host:
        await report(host)
        await report(host, parent_flow_id=(await host.session(MAIN).create_flow("Ship")).id)
        tasks = await host.lifecycle.complete("run-1")
        assert [task.delivery_status for task in tasks] == ["session_queued", "not_applicable"]
        assert len(await host.notices()) == 1


@pytest.mark.parametrize("oldest", ["silent", "cancelled"])
async def test_an_acp_result_is_announced_even_if_its_oldest_task_cannot_do_it(open_host, oldest):
    async with open_host() as host:
        await report(host)
        await (host.set_notify("run-1", "silent") if oldest == "silent" else host.cancel("run-1"))
        await report(host, parent_flow_id=(await host.session(MAIN).create_flow("Ship")).id)
        await host.lifecycle.complete("run-1")
        assert [notice.status for notice in await host.notices()].count("succeeded") == 1


# Routes


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        (creche.Origin("chat", thread_id=7), creche.Origin("chat", "C100", "team", 7)),
        (creche.Origin("chat"), THREAD),
        (creche.Origin("chat", "C200"), creche.Origin("chat", "C200", "team")),
        (creche.Origin("chat", "C200", "own"), creche.Origin("chat", "C200", "own")),
    ],
)
async def test_a_missing_address_comes_from_the_last_route_at_spawn(open_host, origin, expected):
    chat, store = Chat(), Store(route=THREAD)
    async with open_host(tasks=TASKS, channels={"chat": chat}, sessions=store) as host:
        await host.session(MAIN, origin=origin).spawn(work(5))
        await report(host, requester_origin=origin)
        store.route = creche.Origin("chat", "elsewhere", "other")
        await host.lifecycle.complete("run-1")
    assert [notice.origin for notice in chat.sent] == [expected, expected]


@pytest.mark.parametrize(
    ("key", "origin", "route"),
    [
        ("agent:main:slack:channel:c100", THREAD, None),
        ("agent:main:telegram:GROUP:7", THREAD, None),
        (MAIN, creche.Origin("chat"), creche.Origin("mail", "a@example.org")),
        (MAIN, creche.Origin("chat"), DOWN),
    ],
)
async def test_a_shared_session_or_one_with_no_address_hears_through_its_inbox(
    open_host, key, origin, route
):
    chat, store = Chat(), Store(route=route)
    async with open_host(tasks=TASKS, channels={"chat": chat}, sessions=store) as host:
        task_id = await run(host.session(key, origin=origin))
        [notice] = await host.session(key).notices()
        assert (notice.origin, await delivery_of(host, task_id)) == (origin, "session_queued")
    assert chat.tries == []


@pytest.mark.parametrize("origin", [None, DIRECT])
async def test_the_notice_of_a_session_that_is_gone_is_kept_and_flagged(open_host, origin):
    chat, store = Chat(), Store(present=False)
    async with open_host(tasks=TASKS, channels={"chat": chat}, sessions=store) as host:
        task_id = await run(host.session(MAIN, origin=origin))
        assert await delivery_of(host, task_id) == "parent_missing"
        assert (await texts(host), chat.tries) == ([DONE], [])


async def test_a_session_store_that_fails_holds_no_notice_back(open_host):
    chat, store = Chat(), Store(present=trio.sleep_forever)
    async with open_host(tasks=TASKS, channels={"chat": chat}, sessions=store) as host:
        await run(host.session(MAIN, origin=THREAD))
    assert chat.times == [5]


# The inbox


async def test_the_inbox_survives_a_crash_and_gives_old_notices_before_new(sim):
    async with sim.open_host(tasks=TASKS) as host:
        ids = [await run(host.session(MAIN)) for _ in range(25)]
        await host.ack(await anext(host.inbox()))
        sim.cut_power()
    async with sim.open_host(tasks=TASKS) as host:
        session = host.session(MAIN)
        ids.append((await session.spawn(work(5))).id)
        inbox = session.inbox()
        notices = [await anext(inbox) for _ in range(25)]
        assert ([notice.task_id for notice in notices], trio.current_time()) == (ids[1:], 5)
        await session.ack(notices[0])
        await session.ack(notices[0])
        assert await session.notices() == notices[1:]


async def test_two_tasks_that_read_one_inbox_share_its_notices(open_host):
    async def read():
        seen.append((await anext(inbox)).task_id)

    async with open_host(tasks=TASKS) as host:
        seen, inbox = [], host.inbox()
        ids = [await run(host.session(MAIN)) for _ in range(2)]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read)
            nursery.start_soon(read)
    assert sorted(seen) == ids


async def test_a_blocked_task_tells_the_channel_and_asks_the_agent_to_follow_up(open_host):
    chat = Chat()
    async with open_host(tasks=TASKS, channels={"chat": chat}) as host:
        await run(host.session(MAIN, origin=DIRECT), stuck())
        assert chat.texts == ["Background task blocked: stuck. Needs approval."]
        assert await texts(host) == ["Task needs follow-up: stuck. Needs approval."]


# What a notice says


@pytest.mark.parametrize(
    ("status", "fields", "said"),
    [
        ("failed", {"error": "exit 2\nmake: *** canary"}, "exit 2"),
        ("failed", {"error": "Traceback (most recent call last):\n  canary\nKeyError"}, "KeyError"),
        ("failed", {"error": '429 {"error": {\n"message": "Slow down"}}'}, "HTTP 429: Slow down"),
        ("failed", {"error": '{"code": 7}'}, '{"code": 7}'),
        ("failed", {"error": "x" * 600}, "x" * 499 + "…"),
        ("failed", {"terminal_summary": "Gave up."}, "Gave up."),
        ("lost", {}, "Backing session disappeared."),
        ("succeeded", {"terminal_summary": "Ok. <tool_call>canary</tool_call>"}, "Ok."),
        (
            "succeeded",
            {"terminal_summary": "Ok. <<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>canary"},
            "Ok.",
        ),
    ],
)
async def test_a_reported_ending_is_told_in_words_fit_for_people(open_host, status, fields, said):
    async with open_host() as host:
        await report(
            host, "0123456789", runtime="cli", task="a\tb " * 30, notify_policy="done_only"
        )
        await host.lifecycle.finalize("0123456789", status, **fields)
        [text] = await texts(host)
    assert text.partition(": ")[2] == f"{'a b ' * 19}a b… (run 01234567). {said}"


# Exclusive kinds and acknowledgements


async def test_an_exclusive_kind_gives_back_the_sessions_active_task(open_host):
    async with open_host(tasks=TASKS) as host, open_host(tasks=TASKS) as other:
        spawn = functools.partial(host.session(MAIN).spawn, exclusive="video")
        first = await spawn(work(5))
        assert (await other.session(MAIN).spawn(work(9), exclusive="video")).id == first.id
        assert (await report(host, exclusive="video")).task_id == first.id
        await spawn(work(5), exclusive="music")
        await host.session("other").spawn(work(5), exclusive="video")
        await first.wait()
        await spawn(work())
        assert len(await host.list()) == 4


async def test_a_result_that_the_agent_acknowledges_in_time_never_reaches_the_channel(open_host):
    chat = Chat()
    async with open_host(tasks=TASKS, channels={"chat": chat}) as host:
        task_id = await run(host.session(MAIN, origin=DIRECT), ack_timeout=120)
        await trio.sleep(119)
        assert await delivery_of(host, task_id) == "session_queued"
        await host.ack(await anext(host.inbox()))
        await trio.sleep(120)
        assert (await delivery_of(host, task_id), chat.tries) == ("delivered", [])


async def test_a_result_that_the_agent_ignores_falls_back_to_the_channel(open_host):
    chat = Chat()
    async with open_host(tasks=TASKS, channels={"chat": chat}) as host:
        task_id = await run(host.session(MAIN, origin=DIRECT), ack_timeout=120)
        waiting = await host.notices()
    async with open_host(channels={"chat": chat}) as host:
        await trio.sleep(200)
        assert (chat.sent, chat.times, await host.notices()) == (waiting, [120], [])
        assert await delivery_of(host, task_id) == "delivered"


# Recipients


async def test_a_backlog_that_falls_due_at_once_is_sent_sixteen_at_a_time(open_host):
    options = {"tasks": TASKS, "settings": creche.Settings(send_backoff=60)}
    async with open_host(channels={"chat": Chat(DOWN)}, **options) as host:
        for _ in range(40):
            await run(host.session(MAIN, origin=DIRECT))
    chat = Chat(functools.partial(trio.sleep, 10))
    async with open_host(channels={"chat": chat}, **options):
        await trio.sleep(100)
    assert [len(list(same)) for _, same in itertools.groupby(map(round, chat.times))] == [16, 16, 8]


async def test_a_recipient_that_goes_on_refusing_is_held_ever_longer(open_host):
    chat = Chat(creche.SendFailed("slow down", hold_recipient=True))
    async with open_host(tasks=TASKS, channels={"chat": chat}) as host:
        ids = [await run(host.session(MAIN, origin=DIRECT)) for _ in range(40)]
        await trio.sleep(20)
        assert sorted({round(at - chat.times[0]) for at in chat.times}) == [0, 1, 3, 7, 15]
        chat.trouble = None
        await trio.sleep(20)
    assert sorted(notice.task_id for notice in chat.sent) == sorted(ids)


@pytest.mark.parametrize("final", [False, True])
async def test_a_hold_delays_no_other_recipient(open_host, final):
    chat = Chat(creche.SendFailed("no", retry_after=HOUR, hold_recipient=True, final=final))
    async with open_host(tasks=TASKS, channels={"chat": chat}) as host:
        await run(host.session(MAIN, origin=DIRECT))
        chat.trouble = None
        await run(host.session(MAIN, origin=DIRECT)), await run(host.session(MAIN, origin=THREAD))
    assert [notice.origin for notice in chat.sent] == [THREAD]


async def test_a_hold_outlasts_the_last_try_of_its_notice_and_a_redelivery(open_host):
    chat = Chat(creche.SendFailed("slow down", retry_after=60, hold_recipient=True))
    options = {"channels": {"chat": chat}, "settings": creche.Settings(send_attempts=1)}
    async with open_host(tasks=TASKS, **options) as host:
        task_id = await run(host.session(MAIN, origin=DIRECT))
        assert await delivery_of(host, task_id) == "failed"
        chat.trouble = None
        await host.redeliver(task_id)
        await trio.sleep(100)
    assert (chat.texts, round(chat.times[1] - chat.times[0])) == ([DONE], 60)
