"""Tell apart the agent runs of one task, and the calls of one run, in the same way on each replay.

A run begins with a step that draws its *tag*, and which is matched by the run's prompt, history
and deps. The names of its other steps end in that tag, so no run can be given another's outcome.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import json
import uuid
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import PurePath
from typing import Any

import attrs
import pydantic
import pydantic_core
from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage

import creche


@attrs.define
class Tally:
    _seen: collections.Counter[Hashable] = attrs.field(factory=collections.Counter)

    def count(self, *key: Hashable) -> int:
        """How often ``key`` has come before."""
        self._seen[key] += 1
        return self._seen[key] - 1


@attrs.frozen
class AgentRun:
    tag: str
    #: Gives a context manager to put around a wait or a step, so the task can be unloaded there.
    held_up: Callable[[], AbstractContextManager[None]]
    calls: Tally = attrs.field(factory=Tally)

    def named(self, name: str) -> str:
        return f"{name} [{self.tag}]"


@attrs.frozen
class _BodyState:
    """What one run of a task's body has started."""

    started: Tally = attrs.field(factory=Tally)
    entered: dict[str | None, Callable[[], AbstractContextManager[None]]] = attrs.field(
        factory=dict
    )
    by_id: dict[str | None, AgentRun] = attrs.field(factory=dict)


# All the agents that a body calls share its entry, which goes when that run of the body does.
_bodies = weakref.WeakKeyDictionary[creche.Context[Any], _BodyState]()


def task_context() -> creche.Context[Any]:
    ctx = creche.current_context()
    assert ctx is not None, "pydantic-ai calls a durable backend only in a durable context"
    return ctx


def next_id(agent: str) -> str:
    ctx = task_context()
    place = _place(ctx)
    number = _bodies.setdefault(ctx, _BodyState()).started.count(place, agent)
    return str(uuid.uuid5(uuid.NAMESPACE_URL, json.dumps([place, agent, number])))


def enter(run_id: str) -> None:
    ctx = task_context()
    _bodies.setdefault(ctx, _BodyState()).entered[run_id] = ctx.begin_library_run()


async def begin(agent: str, run: RunContext[Any]) -> None:
    ctx = task_context()
    body = _bodies.setdefault(ctx, _BodyState())
    asked = fingerprint([run.prompt, latest(run.messages)])
    given = fingerprint(_scalars_of(run.deps))
    # Runs with identical inputs, as for a best of three, are numbered in the order they start.
    number = body.started.count(_place(ctx), agent, asked, given)

    def draw_tag(*inputs: object) -> str:
        return uuid.uuid4().hex[-12:]

    held_up = body.entered.pop(run.run_id, nullcontext)
    with held_up():
        tag = await ctx.step(
            f"{agent}__run", draw_tag, asked, (given, run.deps), number, returns=str
        )
    body.by_id[run.run_id] = AgentRun(tag, held_up)


def find(run: RunContext[Any]) -> AgentRun:
    return _bodies[task_context()].by_id[run.run_id]


def latest(messages: Sequence[ModelMessage]) -> list[object]:
    """A digest's input for a conversation: its length and last message, without timestamps."""
    parts = messages[-1].parts if messages else ()
    return [len(messages), *(getattr(part, "content", None) for part in parts)]


def fingerprint(value: object) -> str:
    try:
        text = pydantic_core.to_json(value, bytes_mode="base64", fallback=lambda _: None)
    except pydantic_core.PydanticSerializationError:
        return ""  # the call is matched by its other inputs
    return hashlib.sha256(text).hexdigest()[:16]


def _scalars_of(deps: object) -> list[object]:
    """Only the top level is read, since deps hold clients and files that must not be serialised."""
    fields: Iterable[object] = [deps]
    if isinstance(deps, dict):
        fields = deps.values()
    elif isinstance(deps, pydantic.BaseModel):
        fields = vars(deps).values()
    elif dataclasses.is_dataclass(deps):
        fields = [getattr(deps, field.name, None) for field in dataclasses.fields(deps)]
    return [field for field in fields if isinstance(field, str | int | uuid.UUID | PurePath)]


def _place(ctx: creche.Context[Any]) -> str:
    """An id of the step that the caller is in, or of the task if it is in none.

    Runs are counted for each step apart, since a replay skips the steps that have ended.
    """
    try:
        return ctx.idempotency_key
    except creche.InvalidInput:
        return ctx.task_id
