"""A checkpointer whose every change is a step, and which reads from memory.

A change is made into a record, which is committed as a step's value and then applied to the tables
of LangGraph's `InMemorySaver`. After a restart, `Checkpointer.restore` applies the same records.
"""

from __future__ import annotations

import asyncio
import copy
import uuid
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, Self, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import INTERRUPT

import creche
from creche.integrations.langgraph.serializer import serializer

T = TypeVar("T")

#: The most bytes that msgpack takes to say how long a list or a text is.
_HEADER = 5


class Checkpointer(InMemorySaver):
    """Threads that are kept in a task's journal, in steps whose names begin with ``prefix``."""

    def __init__(self, ctx: creche.Context[Any], prefix: str) -> None:
        super().__init__(serde=serializer())
        self._ctx = ctx
        self._prefix = prefix
        self._loop = asyncio.get_running_loop()

    @classmethod
    async def open(cls, ctx: creche.Context[Any], name: str = "threads") -> Self:
        """A checkpointer with all that earlier runs of the task saved under this name."""
        checkpointer = cls(ctx, f"{name}: ")
        checkpointer.restore(await ctx.recall(checkpointer._prefix))
        return checkpointer

    def under(self, prefix: str) -> Self:
        """The same threads, with further changes saved under another prefix."""
        view = copy.copy(self)
        view._prefix = prefix
        return view

    def restore(self, steps: Iterable[tuple[str, Any]], *, interrupts: bool = True) -> bool:
        """Apply the records among recalled steps. True if one is a checkpoint of a root graph."""
        moved = False
        for name, record in steps:
            kind = name.removeprefix(self._prefix).partition(" ")[0]
            if kind == "writes" and not interrupts and any(w[1] == INTERRUPT for w in record[-1]):
                continue
            self._apply(kind, record)
            moved |= kind == "checkpoint" and not record[1]
        return moved

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        thread, space, parent = _address(config)
        dump, values = self.serde.dumps_typed, checkpoint["channel_values"]
        before = self.storage[thread][space].get(parent)
        versions = self.serde.loads_typed(before[0])["channel_versions"] if before else {}
        blobs = []
        for channel, version in new_versions.items():
            kind, data = dump(values[channel]) if channel in values else ("empty", b"")
            base = versions.get(channel, "")
            blobs.append((channel, version, kind, *self._pack(data, thread, space, channel, base)))
        head = dump({key: value for key, value in checkpoint.items() if key != "channel_values"})
        # LangGraph would add each text in ``configurable``, which is where programs put their keys.
        labels: RunnableConfig = {"metadata": config.get("metadata", {})}
        saved = head, dump(get_checkpoint_metadata(labels, metadata)), parent
        await self._commit("checkpoint", (thread, space, checkpoint["id"], saved, blobs))
        address = {"thread_id": thread, "checkpoint_ns": space, "checkpoint_id": checkpoint["id"]}
        return {"configurable": address}

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        if any(isinstance(value, asyncio.CancelledError) for _, value in writes):
            # After a later step, the node would look given up for good, and no retry would redo it.
            return
        dumped = [
            (WRITES_IDX_MAP.get(channel, index), channel, self.serde.dumps_typed(value))
            for index, (channel, value) in enumerate(writes)
        ]
        await self._commit("writes", (_address(config), task_id, task_path, dumped))

    async def adelete_thread(self, thread_id: str) -> None:
        await self._commit("deletion", thread_id)

    def put(self, *args: Any, **options: Any) -> RunnableConfig:
        return self._from_thread(self.aput(*args, **options))

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self._from_thread(self.aput_writes(config, writes, task_id, task_path))

    def delete_thread(self, thread_id: str) -> None:
        self._from_thread(self.adelete_thread(thread_id))

    def _from_thread(self, call: Coroutine[Any, Any, T]) -> T:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return asyncio.run_coroutine_threadsafe(call, self._loop).result()
        call.close()
        raise creche.InvalidInput("this would block the task's loop; await the async method")

    def _pack(
        self, data: bytes, thread: str, space: str, channel: str, base: str | float
    ) -> tuple[bytes, str | float | None, bytes]:
        """Store a value that has only grown, such as a conversation, as a difference.

        Gives the bytes before the version ``base``, that version, and the bytes after it. If
        ``data`` does not contain that version, it gives the whole of ``data`` and no version.
        """
        last = self.blobs.get((thread, space, channel, base), ("", b""))[1][_HEADER:]
        start = data.find(last, 0, len(last) + 2 * _HEADER) if last else -1
        return (data, None, b"") if start < 0 else (data[:start], base, data[start + len(last) :])

    async def _commit(self, kind: str, record: Any) -> None:
        # A replay never asks for these steps again, so each has a name that no other can take.
        name = f"{self._prefix}{kind} {uuid.uuid4().hex[:16]}"
        # As it is reentrant, no pause or budget holds it: LangGraph waits for it even in a cancel.
        self._apply(kind, await self._ctx.step(name, lambda: record, returns=Any, reentrant=True))

    def _apply(self, kind: str, record: Any) -> None:
        if kind == "checkpoint":
            thread, space, checkpoint_id, saved, blobs = record
            for channel, version, form, head, base, tail in blobs:
                last = b"" if base is None else self.blobs[thread, space, channel, base][1]
                self.blobs[thread, space, channel, version] = form, head + last[_HEADER:] + tail
            self.storage[thread][space][checkpoint_id] = saved
        elif kind == "writes":
            address, task_id, task_path, writes = record
            for index, channel, value in writes:
                # An ordinary write is made once. An error or an interrupt replaces the last.
                if index < 0 or (task_id, index) not in self.writes[address]:
                    self.writes[address][task_id, index] = task_id, channel, value, task_path
        elif kind == "deletion":
            super().delete_thread(record)


def _address(config: RunnableConfig) -> tuple[str, str, Any]:
    given = config["configurable"]
    return given["thread_id"], given.get("checkpoint_ns", ""), given.get("checkpoint_id")
