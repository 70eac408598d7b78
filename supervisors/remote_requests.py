"""Serve what remote tasks ask of their host: signals, children, and room in a budget.

A request is JSON that names a method of `_HostCalls`, with its keywords. Every host that follows a
task serves all of its requests, again after a restart, so each is safe to repeat at any time.
`supervisors/body/host_link.py` is the other end.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs
import trio

from creche.actors.timers.wall_clock import Clock
from creche.model import text
from creche.model.amounts import Amounts
from creche.model.enums import Status, Waiting
from creche.model.errors import Conflict, InvalidInput, NotFound
from creche.model.published import unknown_name
from creche.model.task import TaskRecord, TaskRow
from creche.model.transitions import Note
from creche.model.values.codec import codec_for
from creche.model.values.exceptions import record_error
from creche.model.waits import Wait
from creche.storage import admission, remote, remote_budgets, remote_requests
from creche.storage.db.transaction import Transaction
from creche.storage.tasks import queries, retry
from creche.storage.tasks.spawn import spawn_child
from creche.supervisors.body.children import ties_to
from creche.supervisors.definitions import Call
from creche.supervisors.spawn import Spawner

T = TypeVar("T")

#: A child's result of more characters is sent only if the body reads it.
_SENT_UNASKED = 10_000
#: Of the limit of a reply, what is left for all but its values.
_ENVELOPE = 1000


@attrs.frozen
class RequestServer:
    spawner: Spawner
    clock: Clock

    async def serve(self, task_id: str, request: str, /, *, limit: int) -> str:
        """The reply, which waits for as long as the call does."""
        given, registry = json.loads(request), self.spawner.handles.registry
        call = given.pop("call")
        serving = _HostCalls(self.spawner, self.clock, task_id, limit - _ENVELOPE)
        try:
            if call.startswith("_") or not callable(method := getattr(serving, call, None)):
                raise InvalidInput(f"its host cannot serve {call!r}; upgrade creche on the hosts")
            reply = {"value": await method(**given)}
        except (Conflict, InvalidInput, NotFound) as error:
            reply = {"error": record_error(error)}
        task = await registry.retry_storage(registry.read, lambda db: queries.by_id(db, task_id))
        # The reply may be an effect of the task's own cancel, and must not overtake that.
        if task is None or not task.active or task.cancel_requested_at is not None:
            reply["cancelled"] = True
        return json.dumps(reply)


@attrs.frozen
class _HostCalls:
    _spawner: Spawner
    _clock: Clock
    _task_id: str
    _room: int

    async def listen(
        self,
        *,
        id: str,
        name: str,
        prompt: str | None,
        until: int | None,
        takes: str,
        alone: bool,
        rejected: list[str] | None,
    ) -> list[str]:
        wait = Wait(id=id, on=Waiting.SIGNAL, name=name, deadline=until, prompt=prompt)
        note = f"(The last answer did not fit: {rejected[1]})" if rejected else ""

        def listen(tx: Transaction, task: TaskRow) -> list[str] | None:
            if rejected:
                remote_requests.reject(tx, task, *rejected)
            return remote_requests.listen(
                tx, task, wait, takes, alone=alone, note=note, room=self._room
            )

        return await self._until_settled(listen, until)

    async def take(self, *, id: str, name: str) -> list[str]:
        return await self._commit(
            lambda tx, task: remote_requests.take(tx, task, id, name, self._room)
        )

    async def withdraw(self, *, id: str, heir: str) -> None:
        await self._commit(lambda tx, task: remote_requests.withdraw(tx, task, id, heir))

    async def note(self, *, id: str, kind: str, detail: str) -> None:
        def note(tx: Transaction, task: TaskRow) -> None:
            if remote_requests.receipt(tx, task.task_id, id) is None:
                remote_requests.keep_receipt(tx, task.task_id, id, True)
                tx.apply(task, Note(kind, detail=text.detail(detail)))

        await self._commit(note)

    async def charge(self, **charge: Any) -> None:
        await self._commit(lambda tx, task: remote_budgets.count(tx, task, charge))

    async def admit(
        self, *, id: str, run: int, reserve: Amounts, within: list[str], cleanup: bool
    ) -> None:
        request = admission.Request(id, None, reserve, tuple(within), cleanup)
        await self._until_settled(
            lambda tx, task: remote_budgets.admit(tx, task, request, run) or None
        )

    async def release(self, *, id: str) -> None:
        await self._commit(lambda tx, task: remote_budgets.release(tx, task, id))

    async def spawn(
        self,
        *,
        id: str,
        definition: str,
        arguments: str,
        options: str,
        detach: bool,
        continues: str | None,
        trace: str | None,
    ) -> Mapping[str, str | None]:
        parent, known = await self._find(self._task_id), self._spawner.handles.definitions
        if definition not in known:
            raise unknown_name(definition, known)
        args, kwargs = known[definition].signature.decode(arguments)
        request = await self._spawner.prepare(
            Call(known[definition], tuple(args), kwargs),
            codec_for(Any).decode(options, "the options of a spawn"),
            parent.owner,
            parent.requester_origin,
            **ties_to(parent, detach=detach),
        )
        request = request._replace(draft=attrs.evolve(request.draft, trace=trace or parent.trace))

        def make(tx: Transaction) -> TaskRow:
            # The task that this one retries may have spawned the child, and never heard of it.
            earlier = parent.retry_of and remote_requests.receipt(tx, parent.retry_of, id)
            old = earlier["id"] if earlier else continues
            found = old and retry.go_on_as_child(tx, old, request.draft, request.arguments)
            return found or request.place(tx)

        def spawn(tx: Transaction, task: TaskRow) -> Any:
            if (kept := remote_requests.receipt(tx, task.task_id, id)) is None:
                child = spawn_child(tx, task, request.draft, lambda: make(tx))
                kept = {"id": child.task_id}
                remote_requests.keep_receipt(tx, task.task_id, id, kept)
                tx.apply(task, Note("child", detail=f"{child.definition} ({child.short_id})"))
            return kept

        return await self._commit(spawn)  # type: ignore[no-any-return]

    async def ending(self, *, id: str) -> Mapping[str, str | None]:
        """A child's final record, with its result if that is short."""
        child = await self._until(await self._find(id), lambda now: not now.active)
        result = await self._stored_result(id) if child.has_result else None
        short = result is not None and len(result) <= _SENT_UNASKED
        return {"record": _encoded(child.public()), "result": result if short else None}

    async def result(self, *, id: str) -> str:
        result = await self._stored_result(id)
        if (size := len(json.dumps(json.dumps(result)))) > self._room:
            raise InvalidInput(
                f"the result of task {id} would take {size:,} bytes on its way to a remote task, "
                f"where the limit is {self._room:,}; keep the data in shared storage and return "
                "its address"
            )
        return result

    async def cancel(self, *, id: str, reason: str | None) -> str:
        child, handles = await self._find(id), self._spawner.handles
        after = await handles.registry.retry_storage(handles.cancel, child, reason)
        return _encoded(after or child.public())

    async def failed(self, *, ids: list[str], blocked: bool) -> list[str]:
        return await self._read(lambda db: queries.without_result(db, ids, blocked=blocked))

    async def _commit(self, operation: Callable[[Transaction, TaskRow], T]) -> T:
        def commit(tx: Transaction) -> T:
            task = tx.task(self._task_id)
            if task is None or not task.active or task.verdict is not None:
                raise Conflict(f"task {self._task_id} has ended")
            if task.status is Status.QUEUED:  # its first heartbeat has yet to be seen
                remote.report(tx, task.task_id, None, 1, None)
            return operation(tx, tx.latest(task))

        return await self._spawner.handles.registry.commit_retrying(commit)

    async def _until_settled(
        self, operation: Callable[[Transaction, TaskRow], T | None], deadline: int | None = None
    ) -> T:
        """Repeat ``operation`` whenever a wait of the task is over, until it gives something."""

        def attempt(tx: Transaction, task: TaskRow) -> tuple[T | None, TaskRow]:
            return operation(tx, task), tx.latest(task)

        def has_news(now: TaskRow) -> bool:
            return now.signals > task.signals

        while True:
            settled, task = await self._commit(attempt)
            if settled is not None:
                return settled
            with self._clock.move_on_at(deadline):
                await self._until(task, has_news)

    async def _read(self, query: Callable[[Any], T]) -> T:
        registry = self._spawner.handles.registry
        return await registry.retry_storage(registry.read, query)

    async def _find(self, task_id: str) -> TaskRow:
        if (found := await self._read(lambda db: queries.by_id(db, task_id))) is None:
            raise NotFound(f"task {task_id} has been pruned")
        return found

    async def _stored_result(self, task_id: str) -> str:
        handles = self._spawner.handles
        return await handles.registry.retry_storage(handles.stored_result, task_id)

    async def _until(self, task: TaskRow, ready: Callable[[TaskRow], bool]) -> TaskRow:
        registry = self._spawner.handles.registry
        watch = registry.follow(task)
        await registry.retry_storage(registry.refresh, watch)
        while not ready(watch.record):
            await registry.wait_changed(watch)
        await trio.lowlevel.checkpoint()
        return watch.record


def _encoded(record: TaskRecord) -> str:
    return codec_for(TaskRecord).encode(record, "a task's record")
