"""``ctx.emit``: gather a run's chunks, and have them written by the host's next commit.

They go ahead of everything else in that commit, so they are durable by the time that the step or
the task which emitted them is.

An asyncio body emits each token of a model, and a call into trio and back costs several times what
a chunk does. So when it has nothing to wait for, it only posts the chunk to trio. All else that the
body tells trio, such as the end of its step, takes the same way and so arrives later.
"""

from __future__ import annotations

import collections
import functools
from typing import Any, Protocol

import trio

from creche.actors.asyncio_bridge.either_loop import AsyncioBody
from creche.actors.registry import TURN, Registry
from creche.actors.task import TaskActor
from creche.model.chunks import Batch
from creche.model.errors import Conflict
from creche.model.journal import Key
from creche.model.values import allowance
from creche.model.values.codec import codec_for
from creche.storage import streams
from creche.storage.db.transaction import Operation
from creche.storage.streams import Emitted

#: With this many characters waiting for a commit, ``emit`` waits too.
_BACKLOG = 1024 * 1024
#: What a chunk counts as beside its own length, so that tiny ones are bounded too.
_OVERHEAD = 64
_SUBJECT = "the value that was emitted"


class EmittingTry(Protocol):
    key: Key
    has_emitted: bool


class Emitter:
    def __init__(self, registry: Registry, actor: TaskActor) -> None:
        self._registry = registry
        self._actor = actor
        self._codec = codec_for(Any)
        self._cursor = streams.first_cursor(actor.claim.claims)
        self._batches: list[Batch] = []
        # Characters for the next commit; and those in the last, and in failed ones before it.
        self._waiting = self._taken = 0
        # Characters that an asyncio body has posted, and that have arrived. One thread writes each.
        self._posted = self._arrived = 0
        # A task's first run has no need to read what came before.
        self._before = Emitted(set(), collections.Counter()) if actor.claim.claims == 1 else None

    async def begin_again(self) -> None:
        """The body is about to be replayed within this run."""
        await self._actor.slot.attend(self._registry.commit, lambda _: None)
        self._before = None

    async def emit(self, value: object, inside: EmittingTry | None) -> None:
        actor = self._actor
        text = await self._registry.environment.convert(self._codec.encode, value, _SUBJECT)
        await trio.lowlevel.checkpoint()
        while self._is_behind(self._waiting):
            self._registry.require_open()
            await self._registry.next(TURN).wait()
        before = self._before or await self._read()
        if actor.ended:
            raise Conflict(f"task {actor.record.short_id} has ended, so it can emit no more")
        self._add(text, inside, before)

    async def post(self, body: AsyncioBody, value: object, inside: EmittingTry | None) -> bool:
        """Under asyncio. If it gives false it has done nothing, and the value is for `emit`."""
        try:
            text = allowance.within(self._codec.encode, value, _SUBJECT)
        except allowance.Exceeded:
            return False
        await body.checkpoint()
        size, before = len(text) + _OVERHEAD, self._before
        behind = self._is_behind(self._posted - self._arrived + self._waiting)
        if before is None or behind or self._actor.ended:
            return False

        def arrive() -> None:
            self._add(text, inside, before)
            self._arrived += size

        if posted := body.post(arrive):
            self._posted += size
        return posted

    def _is_behind(self, waiting: int) -> bool:
        if not self._registry.failing:
            return waiting > _BACKLOG
        return bool(self._batches) or waiting + self._taken > _BACKLOG

    def _add(self, text: str, inside: EmittingTry | None, before: Emitted) -> None:
        self._actor.slot.touch()
        step, restart = None, False
        if inside is None:
            if before.by_body and before.by_body[mark := hash(text)] > 0:
                before.by_body[mark] -= 1
                return
        else:
            step = inside.key.label
            if not inside.has_emitted:
                inside.has_emitted, restart = True, step in before.steps
                before.steps.add(step)
        if not self._batches:
            self._registry.prepare_ahead(self._take)
        if restart or not self._batches or self._batches[-1].step != step:
            self._batches.append(Batch(self._cursor, step, restart, []))
        self._batches[-1].values.append(text)
        self._cursor += 1
        self._waiting += len(text) + _OVERHEAD

    async def _read(self) -> Emitted:
        query = functools.partial(streams.emitted, task_id=self._actor.record.task_id)
        found = await self._actor.slot.attend(self._registry.read, query)
        self._before = self._before or found  # another branch may have read it meanwhile
        return self._before

    def _take(self) -> Operation[None]:
        claim, batches = self._actor.claim, self._batches
        self._taken = self._waiting + (self._taken if self._registry.failing else 0)
        self._batches, self._waiting = [], 0
        return lambda tx: streams.append(tx, claim.task_id, claim.claims, batches)
