"""One suite for the three clients: plain, trio and asyncio. The host is on a thread of its own."""

import asyncio
import contextlib
import functools
import inspect
import math
import queue
import threading

import pytest
import trio
from programs.client_app import Page, app, ask, describe, hang, listen, read, render, write

import creche
import creche.aio


class Awaitable:
    """A sync client, session or handle, in the shape of the async ones."""

    def __init__(self, plain):
        self._plain = plain

    def __getattr__(self, name):
        member = getattr(self._plain, name)
        if not callable(member):
            return member

        def now(*args, **kwargs):
            value = member(*args, **kwargs)
            return Awaitable(value) if type(value).__module__.endswith("clients.sync") else value

        async def later(*args, **kwargs):
            return now(*args, **kwargs)

        return now if name in ("session", "system", "events", "inbox") else later

    def __aiter__(self):
        return self

    async def __anext__(self):
        return next(self._plain)


@contextlib.asynccontextmanager
async def open_plain_client(state):
    with creche.Client(state) as client:
        yield Awaitable(client)


CLIENTS = {
    "plain": (open_plain_client, lambda main: asyncio.run(main())),
    "trio": (creche.open_client, trio.run),
    "asyncio": (creche.aio.open_client, lambda main: asyncio.run(main())),
}


def on_each_client(test):
    def run(kind, state):
        opener, runner = CLIENTS[kind]

        async def main():
            async with opener(state) as client:
                await test(client, functools.partial(serving, state))

        runner(main)

    return pytest.mark.parametrize("kind", CLIENTS)(run)


@contextlib.contextmanager
def serving(state, **options):
    hosts = queue.SimpleQueue()

    async def serve():
        async with creche.open_host(state, **app | options) as host:
            hosts.put(host)
            await trio.sleep_forever()

    thread = threading.Thread(target=trio.run, args=(serve,), daemon=True)
    thread.start()
    host = hosts.get(timeout=30)
    try:
        yield
    finally:
        host.stop()
        thread.join()


async def until(client, kind):
    async for event in client.events():
        if event.kind == kind:
            return


def options_of(task):
    flow = task.parent_flow_id is not None
    return task.runtime, task.resume, task.timeout, task.lane, task.notify_policy, flow


@on_each_client
async def test_a_call_waits_for_a_host_and_gives_a_typed_result(client, host):
    handle = await client.session("me").spawn(write("Bees"))
    assert (await client.get(handle.id)).status == "queued"
    assert (await client.status()).summary.active == 1
    with host():
        assert await handle.result() == Page("Bees", 100)
    assert await handle.result_json() == {"title": "Bees", "words": 100}
    assert await client.arguments(handle.id) == {"title": "Bees"}


@on_each_client
async def test_a_spawn_by_name_has_the_options_of_a_call_before_and_after_any_host(client, host):
    me, page = client.session("me"), {"page": {"title": "Bees", "words": 1}}
    overrides = {"timeout": math.inf, "lane": "default", "notify": "done_only"}

    async def pairs():
        return [
            (
                await me.spawn(render(Page("Bees", 1)), **given),
                await me.spawn("render", page, **given),
            )
            for given in ({}, overrides)
        ]

    spawned = await pairs()
    with host():
        for by_call, by_name in [*spawned, *await pairs()]:
            assert await by_name.result() == "Bees"
            assert options_of(await by_name.wait()) == options_of(await by_call.wait())
    counts = (await client.status()).summary.by_runtime
    assert (counts["cli"], counts["subagent"]) == (8, 0)


@on_each_client
async def test_the_retry_of_a_task_that_no_host_has_seen_gets_its_options(client, host):
    first = await client.session("me").spawn("render", {"page": {"title": "Bees", "words": 1}})
    await first.cancel()
    second = await client.retry(first.id)
    with host():
        assert options_of(await second.wait())[:4] == ("cli", True, 600, "slow")


@on_each_client
async def test_a_name_and_its_arguments_are_checked_once_a_host_has_published(client, host):
    with host():
        pass
    me = client.session("me")
    for name, arguments, error in [
        ("wirte", {}, "no task is named 'wirte'; did you mean 'write'"),
        ("zzz", {}, "there are ask, describe"),
        ("write", {}, r"\$.title is required"),
        ("write", {"title": 1}, r"\$.title must be a JSON string"),
        ("write", {"title": "a", "size": 1}, "the fields are title, words"),
        ("write", {"title": "a", "words": 3.0}, r"\$.words must be a JSON integer"),
        ("write", ["a"], "must be a JSON object"),
        (write("a"), {"words": 1}, "arguments go inside the call"),
    ]:
        with pytest.raises(creche.InvalidInput, match=error):
            await me.spawn(name, arguments)
    assert await client.list() == []


@on_each_client
async def test_the_audit_names_a_typo_that_could_not_be_checked(client, host):
    await client.session("me").spawn("wirte")
    with host():
        [finding] = await client.audit()
    assert "no open host has the definition 'wirte'" in finding.detail


@on_each_client
async def test_json_never_chooses_a_class(client, host):
    tag = {"$creche": "programs.client_app:Page", "value": {"title": "a", "words": 1}}
    with host():
        me = client.session("me")
        assert await (await me.spawn(describe(Page("a", 1)))).result() == "Page"
        for value in (tag, Page("a", 1)):
            assert await (await me.spawn("describe", {"value": value})).result() == "dict"


@on_each_client
async def test_a_key_finds_the_same_call_however_it_is_spelt(client, host):
    me = client.session("me")
    first = await me.spawn(write("Bees", 5), key="k")
    assert (await me.spawn("write", {"words": 5, "title": "Bees"}, key="k")).id == first.id
    with pytest.raises(creche.Conflict, match="other arguments"):
        await me.spawn("write", {"title": "Ants"}, key="k")


@on_each_client
async def test_a_question_comes_to_the_inbox_and_is_answered(client, host):
    me = client.session("me")
    with host():
        handle = await me.spawn(ask())
        notice = await anext(me.inbox())
        assert [question.id for question in await me.questions()] == [notice.question_id]
        assert [step.name for step in await me.steps(handle.id)] == ["draft"]
        with pytest.raises(creche.InvalidInput, match="boolean"):
            await me.answer(notice.question_id, "maybe")
        await me.answer(notice.question_id, True)
        assert await handle.result() == "sent"
    [final] = await me.notices()
    await me.ack(final)
    assert await client.notices() == []


@on_each_client
async def test_a_signal_is_kept_for_a_task_that_has_not_begun(client, host):
    handle = await client.system("web").spawn(listen())
    await client.signal(handle.id, "number", 7)
    with host():
        assert await handle.result() == 7


@on_each_client
async def test_a_cancel_stops_a_task_in_another_host(client, host):
    with host():
        handle = await client.session("me").spawn(hang())
        await until(client, "progress")
        assert (await client.cancel(handle.id, reason="Enough.")).task.error == "Enough."
    with pytest.raises(creche.TaskFailed, match="cancelled"):
        await handle.result()


@on_each_client
async def test_a_cancelled_task_is_kept_for_as_long_as_the_latest_host_says(client, host):
    await client.list()
    with host(settings=creche.Settings(retention=86_400 * 90)):
        pass
    task = await (await client.session("me").spawn(hang())).cancel()
    assert task.cleanup_after - task.ended_at == 86_400_000 * 90


@on_each_client
async def test_a_failed_task_is_retried(client, host):
    path = host.args[0].with_name("late.txt")
    with host():
        handle = await client.session("me").spawn(read(str(path)))
        assert (await handle.wait()).status == "failed"
        path.write_text("here")
        assert await (await client.retry(handle.id)).result() == "here"


@on_each_client
async def test_a_session_sees_only_its_own_tasks(client, host):
    handle = await client.session("me").spawn(write("Bees"), lane="anywhere")
    assert (await client.session("me").waits(handle.id)) is not None
    assert await client.session("you").list() == []
    with pytest.raises(creche.NotFound):
        await client.session("you").handle(handle.id)


@on_each_client
async def test_the_host_sends_the_notice_to_a_channel_that_the_client_names(client, host):
    sent = []

    async def send(notice):
        sent.append(notice.origin.to)

    await client.session("me", origin=creche.Origin("chat", to="room")).spawn(write("Bees"))
    with host(channels={"chat": send}):
        async for event in client.events():
            if (await client.get(event.task_id)).delivery_status == "delivered":
                break
    assert sent == ["room"]


@on_each_client
async def test_a_host_hands_over_a_task_in_its_remote_lane(client, host):
    class Far(creche.Remote):
        async def start(self, assignment):
            pass

        async def follow(self, assignment):
            return creche.Outcome("succeeded", result='"from afar"')

    early = await client.session("me").spawn("render", {"page": {"title": "a", "words": 1}})
    with host(lanes={"slow": Far()}):
        late = await client.session("me").spawn(render(Page("a", 1)))
        assert [await early.result(), await late.result()] == ["from afar"] * 2


def test_the_sync_client_lacks_only_the_handles_of_flows():
    def public(cls):
        return {name for name, _ in inspect.getmembers(cls) if not name.startswith("_")}

    assert public(creche.AsyncClient) - public(creche.Client) == {"flow"}
    assert public(creche.Session) - public(creche.SyncSession) == {"flow", "create_flow"}
    assert public(creche.TaskHandle) == public(creche.SyncHandle)


async def test_a_client_runs_nothing_that_is_due(state, open_host, machine):
    async with creche.open_client(state, environment=machine) as client:
        me = client.session("me")
        await me.schedule("often", "* * * * *", write("Bees"))
        await me.spawn(write("Ants"))
        await trio.sleep(3600)
        assert [task.status for task in await client.list()] == ["queued"]


async def test_a_host_spawns_by_name_too(open_host):
    async with open_host(**app) as host:
        me = host.session("me")
        assert await (await me.spawn("write", {"title": "Bees"})).result() == Page("Bees", 100)
        with pytest.raises(creche.InvalidInput, match="did you mean 'write'"):
            await me.spawn("Write")


async def test_a_visitors_definitions_are_no_reason_to_refuse_a_name(state, open_host, machine):
    visiting = open_host(tasks=[write], visitor=True)
    async with visiting, creche.open_client(state, environment=machine) as client:
        await client.session("me").spawn("listen")
        assert [task.definition for task in await client.list()] == ["listen"]


@on_each_client
async def test_a_clients_burst_is_one_run_with_the_last_arguments(client, host):
    me = client.session("me")
    first = await me.spawn(write("Ants"), key="k", debounce=3600)
    assert (await client.get(first.id)).waiting_on == "start"
    await me.spawn("write", {"title": "Bees"}, key="k", debounce=0.01)
    with host():
        assert (await first.result()).title == "Bees"
