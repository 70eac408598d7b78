"""The webhook channel, against a receiver on loopback that runs the reference verifier."""

import base64
import email.utils
import http.server
import json
import logging
import socket
import threading
import time
from datetime import UTC, datetime, timedelta

import attrs
import pytest
import standardwebhooks
import trio
from otel_tools import Telemetry, ids_of, parent_in

import creche
from creche.integrations import webhook
from creche.integrations.webhook import Endpoint, Webhooks

SECRET, OLD_SECRET = (f"whsec_{base64.b64encode(c * 32).decode()}" for c in (b"n", b"o"))
PATH = "/hook/private-path?key=private-query"
NOTICE = creche.Notice(
    key="task-terminal:1",
    kind=creche.NoticeKind.TERMINAL,
    task_id="1",
    session_key="chat",
    scope_kind=creche.Scope.SESSION,
    origin=creche.Origin("webhook", "ops"),
    status=creche.Status.SUCCEEDED,
    text="Done.",
    at=1_700_000_000_123,
)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.requests.append((self.path, body, dict(self.headers)))
        reply = self.server.replies.pop(0) if self.server.replies else "204 No Content"
        self.wfile.write(f"HTTP/1.1 {reply}\r\n\r\n".encode("latin-1"))


@pytest.fixture
def receiver():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.replies = [], []
        server.url = f"http://127.0.0.1:{server.server_port}{PATH}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def channel(receiver):
    return Webhooks({"Ops": Endpoint(f" {receiver.url}\n", f"{SECRET}\n", OLD_SECRET.rstrip("="))})


@creche.task
async def greet(ctx) -> str:
    return "Grüße 👋"


async def deliver(state, channel, to, **settings):
    """Run a task, and give its record once its notice has gone one way or the other."""
    options = {"channels": {"webhook": channel}, "settings": creche.Settings(**settings)}
    async with creche.open_host(state, tasks=[greet], **options) as host:
        task = await host.session("chat", origin=creche.Origin("webhook", to)).spawn(greet())
        async for _ in host.events():
            if (record := await host.get(task.id)).delivery_status != "pending":
                return record, await host.notices(), await host.history(task.id)
    return None


async def failure(channel, notice=NOTICE):
    with pytest.raises(creche.SendFailed) as raised:
        await channel.send(notice)
    return raised.value


async def test_a_notice_arrives_signed_with_each_secret(state, receiver, channel):
    record, inbox, _ = await deliver(state, channel, " OPS ")
    assert (record.delivery_status, inbox) == ("delivered", [])
    [(path, body, headers)] = receiver.requests
    for secret in (SECRET, OLD_SECRET):
        event = standardwebhooks.Webhook(secret).verify(body, headers)
    assert (path, event["type"]) == (PATH, "task.terminal")
    assert (event["data"]["key"], event["data"]["taskId"]) == (
        headers["webhook-id"],
        record.task_id,
    )
    assert event["data"]["text"].endswith("Grüße 👋")


async def test_each_try_is_signed_anew_under_the_same_id(receiver, channel, monkeypatch):
    class Earlier(datetime):
        now = staticmethod(lambda zone: datetime.now(UTC) - timedelta(hours=1))

    receiver.replies = ["500 Oops"]
    with monkeypatch.context() as patch:
        patch.setattr(webhook, "datetime", Earlier)
        await failure(channel)
    await channel.send(NOTICE)
    (_, first_body, first), (_, body, second) = receiver.requests
    assert (first_body, first["webhook-id"]) == (body, second["webhook-id"])
    standardwebhooks.Webhook(SECRET).verify(body, second)
    with pytest.raises(standardwebhooks.WebhookVerificationError, match="too old"):
        standardwebhooks.Webhook(SECRET).verify(body, first)


async def test_an_odd_key_makes_a_safe_id(receiver, channel):
    await channel.send(attrs.evolve(NOTICE, key="task:a.b\r\né"))
    [(_, body, headers)] = receiver.requests
    assert headers["webhook-id"] == "task:a%2Eb%0D%0A%C3%A9"
    standardwebhooks.Webhook(SECRET).verify(body, headers)


async def test_retry_after_is_read_in_each_form_and_bounded(receiver, channel):
    soon = time.time() + 600
    for header, seconds in [
        ("120", 120),
        ("9" * 5000, 3600),
        (email.utils.formatdate(soon, usegmt=True), pytest.approx(600, abs=60)),
        (time.asctime(time.gmtime(soon)), pytest.approx(600, abs=60)),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 0),
        ("Fri, 31 Dec 9999 23:59:59 GMT", 3600),
        *(
            (nonsense, None)
            for nonsense in ("", "-5", "nan", "soon", "²", "1 Jan 1" + "0" * 20 + " 0:0")
        ),
    ]:
        receiver.replies = [f"429 Slow Down\r\nRetry-After: {header}"]
        error = await failure(channel)
        assert (error.retry_after, error.final) == (seconds, False)


@pytest.fixture
async def posting(open_host, channel):
    """Opens a host on virtual time with the real channel. Its ``times`` are those of the posts."""

    async def send(notice):
        opener.times.append(trio.current_time())
        async with one_at_a_time:
            clock.autojump_threshold = float("inf")  # a socket takes real time
            try:
                await channel.send(notice)
            finally:
                clock.autojump_threshold = 0

    def opener():
        return open_host(tasks=[greet], channels={"webhook": send})

    opener.times, one_at_a_time, clock = [], trio.Lock(), trio.lowlevel.current_clock()
    return opener


async def greet_many(host, count, to="ops"):
    for _ in range(count):
        await host.session("chat", origin=creche.Origin("webhook", to)).spawn(greet())
    await trio.sleep(0.1)


async def statuses(host):
    return [task.delivery_status for task in await host.list()]


@pytest.mark.parametrize("status", [429, 502, 503, 504])
async def test_an_overloaded_endpoint_is_held_back_over_hosts_and_restarts(
    receiver, posting, status
):
    receiver.replies = [f"{status} Busy\r\nRetry-After: 90"]
    async with posting() as host, posting() as other:
        await greet_many(host, 1)
        await greet_many(other, 10, "OPS")
    async with posting() as host:
        await greet_many(host, 9)
        await trio.sleep(100)
        assert await statuses(host) == ["delivered"] * 20
    first, *rest = posting.times
    assert [at - first for at in rest] == [pytest.approx(90, abs=0.1)] * 20


async def test_another_failure_holds_back_only_its_own_notice(receiver, posting):
    receiver.replies = ["500 Oops\r\nRetry-After: 90"]
    async with posting() as host:
        await greet_many(host, 1), await greet_many(host, 1)
        assert await statuses(host) == ["delivered", "pending"]
        await trio.sleep(100)
    assert posting.times[2] - posting.times[0] == pytest.approx(90, abs=0.1)


async def test_a_gone_endpoint_is_sent_nothing_until_a_redelivery(receiver, posting):
    receiver.replies = ["410 Gone"]
    async with posting() as host:
        await greet_many(host, 1)
    async with posting() as host:
        await greet_many(host, 19)
        assert (await statuses(host), len(await host.notices())) == (["failed"] * 20, 20)
        assert len(receiver.requests) == 1
        last = (await host.undelivered())[-1]
        assert "not sent, because the webhook 'ops' answered 410" in last.why
        await host.redeliver(last.task_id)
        await greet_many(host, 1)
        assert (await statuses(host)).count("delivered") == 2


async def test_a_body_that_is_too_large_is_not_sent_again(receiver, posting):
    receiver.replies = ["413 Too Large"]
    async with posting() as host:
        await greet_many(host, 1), await greet_many(host, 1)
        await trio.sleep(100)
        assert (await statuses(host), len(receiver.requests)) == (["delivered", "failed"], 2)
        [refused] = await host.undelivered()
    assert f"413 to a body of {len(receiver.requests[0][1])} bytes; lower" in refused.why


async def test_the_timestamp_is_that_of_the_event_on_every_try(receiver, posting):
    receiver.replies = ["500 Oops"]
    async with posting() as host:
        await greet_many(host, 1)
        await trio.sleep(5)
        [task] = await host.list()
    stamps = [json.loads(body)["timestamp"] for _, body, _ in receiver.requests]
    assert [round(datetime.fromisoformat(s).timestamp() * 1000) for s in stamps] == [
        task.ended_at
    ] * 2


@pytest.mark.parametrize("character", ["a", "👋", '"', "\x01"])
async def test_a_long_text_is_cut_to_fill_the_body_and_says_so(receiver, channel, character):
    await channel.send(attrs.evolve(NOTICE, text=character * 3_000_000))
    [(_, body, headers)] = receiver.requests
    event = standardwebhooks.Webhook(SECRET).verify(body, headers)
    assert 20_000 - 6 < len(body) <= 20_000
    assert (set(event["data"]["text"]), event["data"]["truncated"]) == ({character}, True)
    assert event["timestamp"] == "2023-11-14T22:13:20.123Z"


async def test_a_body_of_just_max_body_goes_whole(receiver, channel):
    notice = attrs.evolve(NOTICE, text="é" * 30_000)
    await Webhooks({"ops": Endpoint(receiver.url, SECRET, max_body=10**6)}).send(notice)
    [(_, whole, _)] = receiver.requests
    await Webhooks({"ops": Endpoint(receiver.url, SECRET, max_body=len(whole))}).send(notice)
    assert (receiver.requests[1][1], json.loads(whole)["data"]) == (whole, creche.as_json(notice))


async def test_a_notice_that_no_cut_can_fit_is_not_posted(receiver, channel):
    error = await failure(channel, attrs.evolve(NOTICE, session_key="k" * 20_000))
    assert (error.final, "max_body" in str(error), receiver.requests) == (True, True, [])


@pytest.mark.parametrize("max_body", [999, True, "20kb", None, 2e4])
def test_a_bad_max_body_is_refused(max_body):
    with pytest.raises(creche.InvalidInput, match="max_body"):
        Endpoint("https://a.example", SECRET, max_body=max_body)


async def test_a_post_carries_the_context_of_its_delivery_span(state, receiver, channel):
    otel = Telemetry()
    options = {"channels": {"webhook": channel}, "tracer": otel.tracer}
    async with creche.open_host(state, tasks=[greet], **options) as host:
        await host.session("chat", origin=NOTICE.origin).spawn(greet())
    [(_, _, headers)], [span] = receiver.requests, otel.named("deliver webhook")
    assert parent_in(headers["traceparent"]) == ids_of(span)


async def test_a_redirect_is_a_failure_and_is_not_followed(receiver, channel):
    receiver.replies = [f"307 Moved\r\nLocation: {receiver.url}"]
    assert "answered 307; give the endpoint its new URL" in str(await failure(channel))
    assert len(receiver.requests) == 1


async def test_the_replys_body_is_not_waited_for(receiver, channel):
    receiver.replies = ["200 OK\r\nContent-Length: 1000000000000"]
    await channel.send(NOTICE)
    assert len(receiver.requests) == 1


async def test_an_origin_cannot_supply_a_url(state, receiver, channel):
    record, inbox, history = await deliver(state, channel, receiver.url)
    assert (record.delivery_status, len(inbox), receiver.requests) == ("failed", 1, [])
    assert "origin.to must name a webhook endpoint: ops" in history[-1].detail


async def test_no_secret_reaches_a_log_an_error_or_a_repr(state, receiver, channel, caplog):
    caplog.set_level(logging.INFO)
    receiver.replies = [f"garbled {PATH}", f"500 {PATH}", f"garbled {PATH}"]
    errors = [await failure(channel) for _ in "12"]
    _, _, history = await deliver(state, channel, "ops", send_attempts=1)
    shown = f"{errors} {history} {caplog.text} {channel} {Endpoint(receiver.url, SECRET)}"
    assert all(words in shown for words in ("not HTTP", "answered 500", "<Endpoint http://127"))
    assert not any(secret in shown for secret in ("private", SECRET[6:20]))


async def test_a_receiver_that_is_down_is_tried_again():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = Endpoint(f"http://127.0.0.1:{deaf.getsockname()[1]}", SECRET)
        error = await failure(Webhooks({"ops": endpoint}))
    assert ("'ops' did not answer (ConnectError" in str(error), error.final) == (True, False)


async def test_a_receiver_that_never_answers_is_given_up_on(state):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        channel = Webhooks({"ops": Endpoint(f"http://127.0.0.1:{mute.getsockname()[1]}", SECRET)})
        _, inbox, history = await deliver(state, channel, "ops", send_timeout=0.05, send_attempts=1)
    assert (len(inbox), "no answer in" in history[-1].detail) == (1, True)


@pytest.mark.parametrize(
    ("url", "secret", "words"),
    [
        *((url, SECRET, "must be like") for url in ("example.com/private", "ftp://private", None)),
        *((f"https://a.example:{port}/private", SECRET, "must be like") for port in ("x", 65536)),
        ("https://me:private@a.example", SECRET, "user or password"),
        ("http://a.example/private", SECRET, "unencrypted"),
        *(("https://a.example", s, "openssl") for s in ("private1", "private! " * 9, None, b"x")),
    ],
)
def test_a_bad_endpoint_is_refused_without_being_quoted(url, secret, words):
    with pytest.raises(creche.InvalidInput, match=words) as raised:
        Endpoint(url, secret)
    assert ("private" in str(raised.value), raised.value.__context__) == (False, None)


def test_endpoints_need_distinct_names():
    endpoint = Endpoint("http://a.example", SECRET, insecure=True)
    for endpoints in ({}, endpoint, {"ops": "https://a.example"}, {"a": endpoint, "A ": endpoint}):
        with pytest.raises(creche.InvalidInput, match="name"):
            Webhooks(endpoints)
