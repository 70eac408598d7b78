"""A handle on one task: wait for it, read its result, or cancel it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, final

import attrs
import outcome
import trio

from creche.actors.asyncio_bridge.either_loop import either_loop
from creche.actors.asyncio_bridge.host_bridges import HostBridges
from creche.actors.registry import Registry, Watch
from creche.model.chunks import Chunk
from creche.model.errors import InvalidInput, NotFound
from creche.model.task import TaskRecord, TaskRow
from creche.model.values.codec import codec_for, plain_json
from creche.storage.db.ledger import Source
from creche.storage.tasks import payloads, queries
from creche.supervisors.body import task_waits
from creche.supervisors.cancel import Canceller
from creche.supervisors.chunk_stream import ChunkStream, cursor_of
from creche.supervisors.definitions import Definition

if TYPE_CHECKING:
    from creche.actors.asyncio_bridge.bridge import Bridge

Result_co = TypeVar("Result_co", covariant=True)
AnyDefinition = Definition[Any, ..., Any]


@final
class TaskHandle(Generic[Result_co]):
    """A task that was spawned or looked up. Dropping the handle does nothing to the task.

    A task that waits on a handle gives up its lane slot meanwhile.
    """

    __slots__ = ("_definition", "_handles", "_watch")

    def __init__(
        self, handles: Handles, watch: Watch, definition: AnyDefinition | None = None
    ) -> None:
        self._handles = handles
        self._definition = definition
        self._watch = watch

    @property
    def _bridge(self) -> Bridge | None:
        return self._handles.bridges.current

    @property
    def id(self) -> str:
        return self._watch.record.task_id

    @either_loop
    async def wait(self) -> TaskRecord:
        """Wait for the task to end, in whichever process, and give its final record."""
        await task_waits.join(self.id, self._wait)
        return self._watch.record.public()

    @either_loop
    async def result(self) -> Result_co:
        """Wait, and give what the task returned. A reported task gives its summary.

        Raises:
            TaskFailed: It has no result: it did not succeed, or it was blocked.
        """
        return await self._result(typed=True)  # type: ignore[no-any-return]

    @either_loop
    async def result_json(self) -> Any:
        """Like `result`, but as plain JSON, whatever the definition's annotation."""
        return await self._result(typed=False)

    @either_loop
    async def cancel(self, *, reason: str | None = None) -> TaskRecord:
        """Cancel the task and its descendants, and give its record once it has ended.

        A task that has ended already stays as it is. A reported one whose `Backing` refuses is
        still active, and its ``cancel_refusal`` says why.
        """

        async def stop() -> TaskRecord:
            record = await task_waits.briefly(self._handles.cancel, self._watch.record, reason)
            return record or self._watch.record.public()

        return await task_waits.join(f"cancel {self.id}", stop) or self._watch.record.public()

    def stream(self, *, after: int | None = None) -> AsyncIterator[Chunk]:
        """What the task has emitted, after a `Chunk.cursor` or from the first, and then the rest.

        It ends when the task has, and all of it has been given. It raises `Conflict` once the task
        has gone to a remote lane.
        """
        return self._handles.stream(self._watch, cursor_of(after))

    def __repr__(self) -> str:
        return f"<TaskHandle {self.id} {self._watch.record.status}>"

    if not TYPE_CHECKING:  # a type checker must go on refusing the await

        def __await__(self):
            raise InvalidInput("write `await handle.result()` or `await handle.wait()`")

    async def _result(self, *, typed: bool) -> Any:
        results = []

        async def wait() -> TaskRecord | None:
            """Read the result in the journalled wait, so that a replay wakes branches in order."""
            await self._wait_for_end()
            if not self._watch.record.has_result:
                return self._watch.record.public()
            await self._fetch()
            convert = self._handles.registry.environment.convert
            results.append(await outcome.acapture(convert, self._fetched_result, typed))
            return None

        await task_waits.join(self.id, wait, raises=True)
        return results[0].unwrap()

    async def _fetch(self) -> None:
        watch = self._watch
        if watch.record.has_result and watch.record.definition and watch.result is None:
            watch.result = await task_waits.briefly(self._handles.stored_result, self.id)

    def _fetched_result(self, typed: bool = True) -> Any:
        record, stored = self._watch.record, self._watch.result
        if record.definition is None:
            return record.terminal_summary
        assert stored is not None
        if not typed:
            return plain_json(stored)
        definition = self._definition or self._handles.definitions.get(record.definition)
        codec = definition.signature.result if definition else codec_for(Any)
        return codec.decode(stored, f"the stored result of {record.definition}")

    async def _wait(self) -> TaskRecord:
        await self._wait_for_end()
        return self._watch.record.public()

    async def _wait_for_end(self) -> None:
        record = self._watch.record
        if record.active:
            ids = (self.id,)
            await task_waits.parked(record.short_id, ids, ids, self._has_ended, self._until_ended)
        else:
            await task_waits.briefly(trio.lowlevel.checkpoint)

    def _has_ended(self) -> bool:
        return not self._watch.record.active

    async def _until_ended(self) -> None:
        while self._watch.record.active:
            await self._handles.registry.wait_changed(self._watch)


@attrs.frozen
class Handles:
    """Makes a host's handles, and holds what they all use."""

    registry: Registry
    canceller: Canceller
    bridges: HostBridges
    definitions: Mapping[str, AnyDefinition]

    async def cancel(self, record: TaskRow, reason: str | None) -> TaskRecord | None:
        return (await self.canceller.cancel(record, reason)).task

    def stream(self, watch: Watch, after: int) -> AsyncIterator[Chunk]:
        return ChunkStream(self.registry, self.bridges, watch, after)

    async def stored_result(self, task_id: str) -> str:
        def read(db: Source) -> str:
            stored = payloads.get(db, task_id, payloads.RESULT)
            if stored is None or queries.by_id(db, task_id) is None:
                raise NotFound(f"task {task_id} has been pruned, and its result with it")
            return stored

        return await self.registry.read(read)

    async def in_order_of_ending(self, task_ids: Sequence[str]) -> list[str]:
        return await self.registry.read(lambda db: queries.in_order_of_ending(db, task_ids))

    async def watch_many(self, task_ids: Sequence[str]) -> dict[str, Watch]:
        """A watch on each of the tasks that exists, with its result if that is small."""

        def read(db: Source) -> tuple[list[TaskRow], dict[str, str]]:
            return queries.by_ids(db, task_ids), payloads.small_results(db, task_ids)

        records, results = await self.registry.read(read)
        watches = {record.task_id: self.registry.follow(record) for record in records}
        for record in records:
            if record.has_result and watches[record.task_id].result is None:
                watches[record.task_id].result = results.get(record.task_id)
        await self.registry.refresh(*(w for w in watches.values() if w.record.active))
        return watches

    async def of(
        self,
        record: TaskRow,
        expected: Watch | None = None,
        *,
        definition: AnyDefinition | None = None,
    ) -> TaskHandle[Any]:
        """A handle for ``record``. ``expected`` is a watch begun before the record's commit."""
        if definition is not None and definition.name != record.definition:
            # ``exclusive=`` matched an active task of another definition.
            definition = None
        if expected is not None and expected.record.task_id == record.task_id:
            return TaskHandle(self, expected, definition)
        watch = self.registry.follow(record)
        if record.active:
            await self.registry.refresh(watch)
        return TaskHandle(self, watch, definition)
