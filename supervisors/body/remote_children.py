"""``ctx.spawn`` on a remote worker, and the handles that it gives.

The host replies when a child has ended, and replies may come in any order. So the worker journals
each ending before the body can see it, and the journal's order is the one that every run sees.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, NoReturn

import attrs
import trio

from creche.actors.subscriptions import Watch
from creche.model.enums import Scope, Status, StepStatus
from creche.model.errors import Conflict, InvalidInput, NotFound
from creche.model.journal import CHILD
from creche.model.task import Owner, TaskRecord, TaskRow, from_fields
from creche.model.values.codec import codec_for
from creche.supervisors.body import children
from creche.supervisors.body.host_link import HostLink
from creche.supervisors.body.remote_journal import LinkJournal
from creche.supervisors.body.remote_waits import announce, host_of, journal_of
from creche.supervisors.body.run import Run
from creche.supervisors.definitions import Call
from creche.supervisors.handles import Handles, TaskHandle
from creche.supervisors.spawn import Spawner, SpawnOptions


async def spawn(
    run: Run, spawner: Spawner, what: Call[Any, Any], options: SpawnOptions, *, detach: bool
) -> TaskHandle[Any]:
    host, replay, journal = host_of(run, "spawn"), run.replay, journal_of(run)
    request = spawner.prepare_for_another_host(what, options, Owner(Scope.SYSTEM, "remote"))
    encoded = codec_for(Any).encode(dict(options), "the options of a spawn")
    local = spawner.handles
    handles = _RemoteHandles(
        local.registry,
        local.canceller,
        local.bridges,
        {what.definition.name: what.definition},
        host,
        journal,
    )
    call = await replay.begin(CHILD, *await children.identify(run, what, request))
    if call.is_recorded:
        if call.entry.status is not StepStatus.SUCCEEDED:
            await replay.repeat_or_raise(call, str)
        # Before the call's turn, so that no later outcome overtakes it.
        handle = await handles.on(request.draft, call.entry.value or "")
        await replay.repeat(call, str)
        return handle
    if call.entry.status is not StepStatus.RUNNING or call.entry.value is None:
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
        except trio.Cancelled as error:
            await replay.fail(call, error)
            raise
        await announce(run, call, continues=call.entry.value)
    kept = json.loads(call.entry.value or "")
    try:
        child = await host.insist(
            "spawn",
            kept["id"],
            **kept,
            definition=what.definition.name,
            arguments=request.arguments,
            options=encoded,
            detach=detach,
            trace=request.draft.trace,
        )
    except (Conflict, InvalidInput, NotFound) as error:
        await replay.fail(call, error)
        raise
    handle = await handles.on(request.draft, child["id"])
    await replay.finish(call, StepStatus.SUCCEEDED, child["id"])
    return handle


@attrs.frozen
class _RemoteHandles(Handles):
    """The ledger at hand is the worker's own, so what a handle needs is asked of the host."""

    host: HostLink
    journal: LinkJournal

    async def on(self, draft: TaskRow, child_id: str) -> TaskHandle[Any]:
        if (watch := self.host.children.get(child_id)) is None:
            watch = self.host.children[child_id] = Watch(attrs.evolve(draft, task_id=child_id))
            if child_id not in self.journal.endings:
                self.host.start_soon(functools.partial(self._follow, watch))
        if child_id in self.journal.endings and watch.record.active:
            await self._follow(watch)  # an earlier run has seen it end, so this one must at once
        return TaskHandle(self, watch)

    async def cancel(self, record: TaskRow, reason: str | None) -> TaskRecord | None:
        watch = self.host.children[record.task_id]
        if watch.record.active:
            key = self.host.new_id()
            after = _decoded(
                await self.host.request("cancel", key, id=record.task_id, reason=reason)
            )
            if after.active:
                return after.public()
        while watch.record.active:
            await self.registry.wait_changed(watch)
        return watch.record.public()

    def stream(self, watch: Watch, after: int) -> NoReturn:
        raise InvalidInput(
            "handle.stream needs the host's ledger, so it cannot be used in a remote lane; "
            "read the stream from a task in a local lane, or from the host"
        )

    async def stored_result(self, task_id: str) -> str:
        return str(await self.host.request("result", task_id, id=task_id))

    async def in_order_of_ending(self, task_ids: Sequence[str]) -> list[str]:
        await trio.lowlevel.checkpoint()
        return sorted(task_ids, key=self.journal.endings.__getitem__)

    async def _follow(self, watch: Watch) -> None:
        child_id = watch.record.task_id
        try:
            if child_id in self.journal.endings:
                ending = await self.host.insist("ending", child_id, id=child_id)
            else:
                ending = await self.host.request("ending", child_id, id=child_id)
            record, watch.result = _decoded(ending["record"]), ending["result"]
        except NotFound as error:
            record = attrs.evolve(watch.record, status=Status.LOST, error=str(error))
        await self.journal.record_ending(child_id)
        watch.record = record
        watch.tell_listeners()


def _decoded(text: str) -> TaskRow:
    record = codec_for(TaskRecord).decode(text, "a task's record")
    return from_fields(
        TaskRow, {name: it for name, it in vars(record).items() if name != "unloaded"}
    )
