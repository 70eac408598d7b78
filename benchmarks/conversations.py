"""The work that creche and its peers are both given: a model's replies, and values of 15 MiB."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

TURNS = 24
#: The blocks in a reply of 3 KB, and in one of 120 KB.
SMALL, LARGE = 22, 880
TEXT = "The quick brown fox jumps over the lazy dog. " * 2

Conversation = list[dict[str, Any]]
Model = Callable[[Conversation], Awaitable[Any]]


@dataclasses.dataclass
class Block:
    type: str
    text: str
    id: str | None = None
    input: dict[str, Any] | None = None


@dataclasses.dataclass
class Reply:
    content: list[Block]
    stop_reason: str


@dataclasses.dataclass
class Line:
    role: str
    content: str


def as_json(blocks: int, turn: int = 0) -> dict[str, Any]:
    """A reply as a model's API sends it. Every fourth block calls a tool."""
    content = [
        {"type": "text", "text": f"{n} {TEXT}"}
        if n % 4
        else {"type": "tool_use", "id": f"t{n}", "name": "get", "input": {"q": TEXT, "page": n}}
        for n in range(turn, turn + blocks)
    ]
    usage = {"input_tokens": 1, "output_tokens": 1}
    head = {"id": f"m{turn}", "type": "message", "role": "assistant", "model": "m"}
    return head | {"usage": usage, "content": content}


def as_dataclass(body: dict[str, Any]) -> Reply:
    parts = [
        Block(b["type"], b.get("text", ""), b.get("id"), b.get("input")) for b in body["content"]
    ]
    return Reply(parts, "end_turn")


def scripted_model(blocks: int, *, sdk: bool, fresh: bool = False) -> Model:
    """A step that answers at once, with a dataclass or else with anthropic's ``Message``.

    With ``fresh`` it parses each reply from JSON, as an SDK does, and so shares none between tasks.
    """
    bodies = [json.dumps(as_json(blocks, turn)) for turn in range(TURNS)]
    if sdk:
        from anthropic.types import Message

    def parse(body: str) -> Any:
        return (Message.model_validate if sdk else as_dataclass)(json.loads(body))

    replies = list(map(parse, bodies))

    async def model(conversation: Conversation) -> Any:
        turn = len(conversation) // 2 % TURNS
        return parse(bodies[turn]) if fresh else replies[turn]

    model.__annotations__["return"] = type(replies[0])
    return model


async def converse(ask: Model, turns: int) -> int:
    """An agent loop, which gives each step the conversation so far. Counts the blocks."""
    conversation: Conversation = [{"role": "user", "content": TEXT}]
    for turn in range(turns):
        reply = await ask(conversation)
        conversation.append({"role": "assistant", "content": reply.content})
        result = {"type": "tool_result", "tool_use_id": f"t{turn}", "content": TEXT}
        conversation.append({"role": "user", "content": [result]})
    return sum(len(message["content"]) for message in conversation[1::2])


def large_value(*, one_string: bool) -> list[Line]:
    """15 MiB as JSON."""
    if one_string:
        return [Line("user", 'a "quoted" line, ü\n' * (15 * 2**20 // 23))]
    return [Line("user", f"hello there {n:08}") for n in range(320_000)]


class Ticker:
    """How late a task that sleeps for a millisecond at a time has been.

    Unlike the time between two polls for I/O, this counts a wait for a thread to give up the GIL.
    """

    def __init__(self) -> None:
        self._longest = self._longest_cpu = 0.0

    async def run(self, sleep: Callable[[float], Awaitable[object]]) -> None:
        while True:
            wall, cpu = time.perf_counter(), time.process_time()
            await sleep(0.001)
            self._longest = max(self._longest, time.perf_counter() - wall)
            self._longest_cpu = max(self._longest_cpu, time.process_time() - cpu)

    def take(self, name: str) -> dict[str, float]:
        """The longest stall since the last call."""
        figures = {f"{name}_ms": self._longest * 1000, f"{name}_cpu_ms": self._longest_cpu * 1000}
        self._longest = self._longest_cpu = 0.0
        return figures


class Stopwatch:
    """Time on the wall clock and on the processor, for each of a number of things."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def each(self, name: str, count: int) -> dict[str, float]:
        wall, cpu = time.perf_counter() - self._wall, time.process_time() - self._cpu
        return {f"{name}_ms": wall / count * 1000, f"{name}_cpu_ms": cpu / count * 1000}
