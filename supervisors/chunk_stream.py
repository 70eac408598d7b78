"""``TaskHandle.stream``: follow a task's chunks as they are committed.

The iterator is a class and not an async generator, so that ``break`` leaves nothing to close.
"""

from __future__ import annotations

import collections
import functools
from typing import TYPE_CHECKING

import trio

from creche.actors.asyncio_bridge.either_loop import either_loop
from creche.actors.asyncio_bridge.host_bridges import HostBridges
from creche.actors.registry import Registry, Watch
from creche.model import validation
from creche.model.chunks import Chunk
from creche.model.errors import NotFound
from creche.storage import streams
from creche.storage.db.ledger import Source
from creche.storage.tasks import queries
from creche.supervisors.body import task_waits

if TYPE_CHECKING:
    from creche.actors.asyncio_bridge.bridge import Bridge

PAGE = 1000


def cursor_of(after: object) -> int:
    return 0 if after is None else validation.integer(after, "after", least=0)


class ChunkStream:
    def __init__(self, registry: Registry, bridges: HostBridges, watch: Watch, after: int) -> None:
        self._registry = registry
        self._bridges = bridges
        self._watch = watch
        self._cursor = after
        self._ahead: collections.deque[Chunk] = collections.deque()

    @property
    def _bridge(self) -> Bridge | None:
        return self._bridges.current

    def __aiter__(self) -> ChunkStream:
        return self

    async def __anext__(self) -> Chunk:
        # An asyncio reader need not cross to trio for a chunk that has been read already.
        if not self._ahead or trio.lowlevel.in_trio_task():
            await self._fill()
        if not self._ahead:
            raise StopAsyncIteration
        return self._ahead.popleft()

    async def page(self) -> list[Chunk]:
        """All the chunks that have been read, once there is one. It is empty at the end."""
        await self._fill()
        page, self._ahead = list(self._ahead), collections.deque()
        return page

    @either_loop
    async def _fill(self) -> None:
        """Return once there is a chunk to give, or the stream has ended."""
        await trio.lowlevel.checkpoint()
        watch = self._watch
        while not self._ahead:
            changed, cursor, active = trio.Event(), self._cursor, watch.record.active
            watch.listeners.append(changed.set)
            try:
                if (page := self._from_tail()) is None:
                    read = functools.partial(self._read, cursor=cursor)
                    page = await task_waits.briefly(self._registry.read, read)
                if cursor != self._cursor:
                    continue  # another task is reading this stream too
                if page:
                    self._cursor = page[-1].cursor
                    self._ahead.extend(page)
                elif active:
                    await task_waits.following(watch.record, changed)
                else:
                    return
            finally:
                watch.listeners.remove(changed.set)

    def _from_tail(self) -> list[Chunk] | None:
        """What is new, if the reader has had all that came before the stream's last commit."""
        self._registry.require_open()
        tail = self._watch.tail
        if not tail or self._cursor < tail[0].cursor - 1:
            return None
        return [chunk for batch in tail for chunk in streams.chunks_in(batch, self._cursor)]

    def _read(self, db: Source, cursor: int) -> list[Chunk]:
        task = self._watch.record
        page = streams.read(db, task, cursor, PAGE)
        if page or queries.by_id(db, task.task_id) is not None:
            return page
        raise NotFound(f"task {task.short_id} has been pruned, and its stream with it")
