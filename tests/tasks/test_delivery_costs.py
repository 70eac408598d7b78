"""SQLite's work for one notice does not grow with the notices that wait."""

import apsw
import pytest
import trio
from delivery_tools import TASKS, run, work
from doubles import DAY, DIRECT, MAIN, settle

import creche

SETTINGS = creche.Settings(send_timeout=DAY, settlement_grace=1)


class Queue:
    """A channel that finishes one send for each release, unless it has a failure to raise."""

    def __init__(self, failure):
        self.failure = failure
        self.turns = trio.Semaphore(0)
        self.sent = 0

    async def send(self, notice):
        if notice.origin.to != "free":
            if self.failure is not None:
                raise self.failure
            await self.turns.acquire()
        self.sent += 1


def one_chat(host, number):
    return host.session(MAIN, origin=DIRECT)


def a_chat_each(host, number):
    return host.session(MAIN, origin=creche.Origin("chat", str(number)))


def inbox(host, number):
    return host.session(MAIN)


LATER = creche.SendFailed("later", retry_after=DAY)
HOLD = creche.SendFailed("hold", retry_after=DAY, hold_recipient=True)
BACKLOGS = {
    "a slow chat": (one_chat, None, {}),
    "a chat that is held back": (one_chat, HOLD, {}),
    "notices behind others in backoff": (one_chat, LATER, {"notify": "state_changes"}),
    "many chats in backoff": (a_chat_each, LATER, {}),
    "an unread inbox": (inbox, None, {}),
}


async def calls(host, chat):
    session = host.session(MAIN, origin=creche.Origin("chat", "free"))
    chat.turns.release()
    task_id = await run(session)
    assert chat.sent == 1 + (chat.failure is None and host.statistics().sends_under_way > 0)
    yield "sends"
    await host.redeliver(task_id)
    await settle()
    yield "a redelivery"
    for view in (host, session):
        await view.notices(limit=5)
        with trio.move_on_after(0.01):
            await anext(view.inbox())
    yield "reading the inbox"
    await host.undelivered(limit=5), await session.undelivered(limit=5)
    await host.session("other").undelivered()
    yield "first pages"


@pytest.mark.parametrize("backlog", BACKLOGS)
async def test_the_work_of_a_notice_does_not_grow_with_a_backlog(
    tmp_path, machine, monkeypatch, backlog
):
    session_of, failure, options = BACKLOGS[backlog]
    steps = 0

    def count():
        nonlocal steps
        steps += 1
        return False

    async def measure(size):
        nonlocal steps
        chat, costs = Queue(failure), {}
        given = {"channels": {"chat": chat}, "settings": SETTINGS, "environment": machine}
        async with creche.open_host(tmp_path / str(size), tasks=TASKS, **given) as host:
            async with trio.open_nursery() as nursery:
                for number in range(size):
                    nursery.start_soon(
                        lambda n=number: session_of(host, n).spawn(work(), **options)
                    )
            await trio.sleep(1)
            steps = 0
            async for call in calls(host, chat):
                costs[call], steps = steps, 0
        return costs

    monkeypatch.setattr(apsw, "connection_hooks", [lambda db: db.set_progress_handler(count, 1)])
    small, large = await measure(30), await measure(300)
    assert min(small.values()) > 0
    assert {call: cost for call, cost in large.items() if cost > 1.5 * small[call]} == {}
