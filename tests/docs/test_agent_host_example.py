"""The chat host example, against its scripted model."""

import contextlib
import gc
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
import typing
from pathlib import Path

import anthropic
import attrs
import pytest
import trio

import creche

EXAMPLE = Path(__file__).parents[2] / "examples" / "agent_host.py"
#: Runs the example with a model that does not pause.
HURRY = """
import os, runpy, sys
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
import scripted_model
scripted_model.WORD_PAUSE = scripted_model.SUBAGENT_PAUSE = 0
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Chat:
    def __init__(self, process):
        self.process, self.screen = process, []

    def type(self, line):
        print(line, file=self.process.stdin, flush=True)

    def until(self, text):
        while not any(text in line for line in self.screen):
            line = self.process.stdout.readline()
            print(line, end="")
            assert line, f"no {text!r} in {self.screen}"
            self.screen.append(line.strip())

    @property
    def turns(self):
        """Without the replies that were cut off."""
        pairs = zip(self.screen, [*self.screen[1:], ""], strict=True)
        return [line for line, then in pairs if "host |" not in line and "cut off" not in then]


@contextlib.contextmanager
def chatting(*arguments, scratch, hurried=False, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("ANTHROPIC_")}
    argv = [sys.executable, "-W", "error", *(["-c", HURRY] if hurried else []), EXAMPLE, *arguments]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        argv, env=env | variables | {"TMPDIR": str(scratch)}, text=True, **pipes
    ) as process:
        watchdog = threading.Timer(90, process.kill)
        watchdog.start()
        try:
            yield Chat(process)
        finally:
            watchdog.cancel()
            process.kill()
        assert process.stderr.read() == ""


def test_a_conversation_that_is_killed_goes_on_with_no_turn_lost_or_doubled(state, tmp_path):
    with chatting(state, scratch=tmp_path) as first:
        first.until("ANTHROPIC_API_KEY is not set")
        first.type("publish my notes")
        first.until("That needs your /approve")
        first.type("research owls")
        first.type("hello")
        first.until("you | hello")  # a question is open, a subagent at work, and a reply on its way

    async def repeat_a_notice():
        """As a relay does that was killed before its ack."""
        async with creche.open_host(state, visitor=True) as host:
            talk = (await host.list())[-1].task_id
            for _ in range(2):
                heard = {"text": "Background task done: x. Once.", "from_user": False}
                await host.signal(talk, "heard", heard, key="k")

    trio.run(repeat_a_notice)
    with chatting(state, scratch=tmp_path, hurried=True) as second:
        second.until("News for you: Much is written about owls.")
        second.until("News for you: Once.")
        second.type("/tasks")
        second.until('waiting for signal "approval"')
        second.type(" /Approve ")
        second.until("News for you: Published")
        second.type("/approve")
        second.until("There is no such task to approve.")
        second.type("recap")
        second.until("You have said")
        second.process.stdin.close()
        assert second.process.wait() == 0

    assert second.turns[: len(first.turns)] == first.turns
    said = [line.removeprefix("model | ") for line in second.turns if line.startswith("model")]
    assert sorted(said) == [
        "I have started on that.",
        "I have started on that.",
        'I know only "research TOPIC", "publish TEXT" and "recap".',
        "News for you: Much is written about owls.",
        "News for you: Once.",
        "News for you: Published 8 characters.",
        "That needs your /approve or /deny.",
        # All that the model was given as the user's words: no notice, and no command.
        "You have said: publish my notes; research owls; hello; recap.",
    ]

    async def tasks():
        async with creche.open_host(state, visitor=True) as host:
            assert await host.notices() == []
            return [(task.definition, task.status) for task in await host.list()]

    assert trio.run(tasks) == [
        *[("look_into", "succeeded")] * 5,
        ("research", "succeeded"),
        ("publish", "succeeded"),
        ("conversation", "running"),
    ]


def test_the_example_leaves_nothing_behind_after_a_refusal_and_ctrl_c(tmp_path):
    with chatting(scratch=tmp_path) as chat:
        chat.process.stdin.buffer.write(b"caf\xe9\n")
        chat.type("publish one")
        chat.type("publish two")
        chat.until("Publish 'one'?")
        chat.until("Publish 'two'?")
        chat.type("hello")
        chat.until("I know only")
        chat.type("/deny")
        chat.until("for publish one")
        [choice] = [line for line in chat.screen if "for publish one" in line]
        chat.type(choice.removeprefix("host | ").removesuffix("for publish one"))
        chat.until("News for you: The user said no")
        chat.type("/cancel")
        chat.until("task | Background task cancelled: publish two")
        # Let the model finish: its HTTP client leaks a socket if it is cancelled as it connects.
        chat.type("recap")
        chat.until("You have said")
        assert list(tmp_path.iterdir())
        chat.process.send_signal(signal.SIGINT)
        chat.until("Stopped.")
        assert chat.process.wait() == 0
    assert list(tmp_path.iterdir()) == []


class Provider:
    """The scripted model, which answers a subagent only when let through."""

    def __init__(self, scripted):
        self.scripted, self.prompts, self.billed = scripted, [], 0
        self.arrived, self.let_through = threading.Semaphore(0), threading.Semaphore(0)
        self.lock = threading.Lock()

    def __call__(self, request):
        response = self.scripted.chat(request)
        if "tools" not in request:
            self.prompts.append(request["messages"][0]["content"])
            self.arrived.release()
            self.let_through.acquire(timeout=60)
            with self.lock:
                self.billed += sum(response.body["usage"].values())
        return response

    @contextlib.contextmanager
    def serving(self):
        with self.scripted.serving(self) as url:
            try:
                yield url
            finally:
                self.let_through.release(100)

    def until_called(self, times):
        assert all(self.arrived.acquire(timeout=30) for _ in range(times))


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    import scripted_model

    monkeypatch.setattr(scripted_model, "WORD_PAUSE", 0)
    monkeypatch.setattr(scripted_model, "SUBAGENT_PAUSE", 0)
    return scripted_model


def until_all_wait(client, reason):
    """Until no subagent can go on, and one is held for this reason."""
    events = client.events(timeout=30)
    while True:
        active = [it for it in client.list() if it.ended_at is None]
        waits = [
            it.waiting_on or ("pause" if it.paused and it.status == "queued" else None)
            for it in active
        ]
        if all(waits) and reason in waits:
            return
        next(events)


def test_research_keeps_to_its_budget_and_its_pause_through_kills(state, tmp_path, scripted):
    provider = Provider(scripted)
    with provider.serving() as url, creche.Client(state) as client:
        model = {"ANTHROPIC_API_KEY": "scripted", "ANTHROPIC_BASE_URL": url, "NO_PROXY": "*"}

        def host():
            # Two calls fit at once, and no third even when those have ended.
            return chatting(state, scratch=tmp_path, RESEARCH_TOKENS="2500", **model)

        with host() as chat:
            chat.type("research owls")
            provider.until_called(2)
            [research] = [it.task_id for it in client.list() if it.definition == "research"]
        # It was killed with two calls under way, and so with all its budget reserved.
        with host() as chat:
            provider.until_called(2)
            chat.type("/pause")
            chat.until("/pause sent")
            chat.type("/steer Only Barn owls")
            chat.until("/steer sent")
            provider.let_through.release(4)
            until_all_wait(client, "pause")
        assert len(provider.prompts) == 4
        provider.billed //= 2  # nobody received the replies to the first host
        with host() as chat:
            chat.type("/budget 3,500")
            chat.until("/budget sent")
            until_all_wait(client, "pause")
            assert len(provider.prompts) == 4
            provider.let_through.release(100)
            chat.type("/unpause")
            chat.until("That needs a larger /budget.")
            until_all_wait(client, "budget")
            assert len(provider.prompts) == 5
            assert 2700 < client.usage(research)["tokens"] <= 3500
            chat.type("/budget 9000")
            chat.until("News for you: Much is written about owls; Only Barn owls.")
        assert client.usage(research)["tokens"] == pytest.approx(provider.billed, abs=3)
    assert ["Barn" in prompt for prompt in provider.prompts] == [False] * 5 + [True] * 3


@contextlib.asynccontextmanager
async def hosting(state, scripted, script, example):
    """A host of an example's tasks in this process."""
    names = runpy.run_path(str(EXAMPLE.with_name(example)))
    tasks = [it for it in names.values() if isinstance(it, creche.Definition)]
    with scripted.serving(script) as url:
        client, rates = scripted.client_of(url).with_options(max_retries=0), names.get("RATES", {})
        async with client, creche.open_host(state, tasks=tasks, deps=client, rates=rates) as host:
            yield host, host.session("me"), names


async def test_a_429_holds_the_other_subagents_too(state, scripted):
    times = []

    def script(request):
        times.append(time.time())
        if len(times) == 1:
            return scripted.refusal(429, "rate_limit_error", ("Retry-After", "3600"))
        return scripted.chat(request)

    async with hosting(state, scripted, script, "agent_host.py") as (host, chat, names):
        for reason in ("backoff", "rate"):
            events = host.events()
            handle = await chat.spawn(names["look_into"]("owls", reason))
            with trio.fail_after(20):
                while (await chat.get(handle.id)).waiting_on != reason:
                    await anext(events)
    assert len(times) == 1


# The SDK leaves its own generators open when a stream ends in an error.
@pytest.mark.filterwarnings("ignore:Async generator:ResourceWarning")
@pytest.mark.parametrize("end", [[("error", {"error": {"type": "overloaded_error"}})], []])
async def test_a_stream_that_breaks_is_charged_and_tried_again(state, scripted, monkeypatch, end):
    whole, replies = scripted.events_of, []

    def events_of(message):
        replies.append(message["usage"])
        events = list(whole(message))
        return events[:3] + end if len(replies) == 1 else events

    monkeypatch.setattr(scripted, "events_of", events_of)
    async with hosting(state, scripted, scripted.chat, "agent_host.py") as (host, chat, names):
        names["write"].__globals__["RETRY"] = attrs.evolve(names["RETRY"], backoff=0.001)
        handle = await chat.spawn(names["look_into"]("owls", "uses"))
        assert await handle.result() == "Much is written about owls."
        broken = replies[0]["input_tokens"] + 1
        assert await host.usage(handle.id) == {"tokens": broken + sum(replies[1].values())}
    gc.collect()


async def test_a_reply_goes_back_to_the_model_with_no_field_of_the_sdks_own(state, scripted):
    requests = []

    def script(request):
        requests.append(request)
        return scripted.reply(request, scripted.say("Yes."))

    async with hosting(state, scripted, script, "agent_host.py") as (_, chat, names):
        talk = await chat.spawn(names["conversation"]())
        for text in ("one", "two", "three"):
            await chat.signal(talk.id, "heard", names["Heard"](text, from_user=True))
        async for chunk in talk.stream():
            if chunk.value == ["you", "three"]:
                break
    [block] = requests[1]["messages"][1]["content"]
    assert block.keys() <= anthropic.types.TextBlockParam.__annotations__.keys()


REASONS = [it for it in typing.get_args(anthropic.types.StopReason) if it != "tool_use"]
WHOLE = {"end_turn": "Half.", "stop_sequence": "Half."}


def stopping_at(scripted, reason):
    def script(request):
        if request["messages"][-1]["role"] == "assistant":
            return scripted.reply(request, scripted.say("The rest."))
        return scripted.reply(request, scripted.say("Half."), stop_reason=reason)

    return script


@pytest.mark.parametrize("reason", REASONS)
@pytest.mark.parametrize(
    ("example", "call", "answers"),
    [
        ("agent_host.py", ("look_into", "owls", "uses"), {"max_tokens": "Half. [cut short]"}),
        ("agent_loop.py", ("agent", "Why?"), {"pause_turn": "The rest."}),
    ],
)
async def test_only_a_usable_reply_is_a_result(state, scripted, reason, example, call, answers):
    async with hosting(state, scripted, stopping_at(scripted, reason), example) as (_, chat, names):
        handle = await chat.spawn(names[call[0]](*call[1:]))
        if answer := (WHOLE | answers).get(reason):
            assert await handle.result() == answer
        else:
            with pytest.raises(creche.TaskFailed, match="model"):
                await handle.result()


@pytest.mark.parametrize("reason", REASONS)
async def test_the_user_is_told_why_a_reply_stopped(state, scripted, reason):
    script = stopping_at(scripted, reason)
    async with hosting(state, scripted, script, "agent_host.py") as (_, chat, names):
        talk, shown = await chat.spawn(names["conversation"]()), []
        for text in ("one", "two"):
            await chat.signal(talk.id, "heard", names["Heard"](text, from_user=True))
        async for chunk in talk.stream():
            if chunk.value == ["you", "two"]:
                break
            shown.append(chunk.value if chunk.step else chunk.value[1])
    told = {"max_tokens": "The reply was cut short.", "pause_turn": "The rest."} | names["UNUSABLE"]
    assert "".join(shown) == "oneHalf." + ("" if reason in WHOLE else told[reason])
