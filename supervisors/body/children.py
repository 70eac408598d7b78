"""``ctx.spawn``: start a child, and journal it in the same commit."""

from __future__ import annotations

import json
from typing import Any

import trio

from creche.model.enums import NotifyPolicy, StepStatus
from creche.model.errors import Conflict, NotFound
from creche.model.journal import CHILD, Entry
from creche.model.task import TaskRow
from creche.model.values import digest as digests
from creche.storage import journal_entries
from creche.storage.db.transaction import Transaction
from creche.storage.tasks import retry
from creche.storage.tasks.spawn import spawn as find_or_enqueue
from creche.storage.tasks.spawn import spawn_child
from creche.supervisors.body import replay as replays
from creche.supervisors.body.run import Run
from creche.supervisors.definitions import Call
from creche.supervisors.handles import Handles, TaskHandle
from creche.supervisors.spawn import Spawner, SpawnOptions, SpawnRequest

#: So many children are read ahead of a replay.
_PAGE = 256


def ties_to(parent: TaskRow, *, detach: bool) -> dict[str, Any]:
    """The fields that make a task a child of ``parent``."""
    ties: dict[str, Any] = {"parent_task_id": parent.task_id}
    if not detach:
        ties.update(attached=True, parent_flow_id=parent.parent_flow_id, notify=NotifyPolicy.SILENT)
    return ties


async def identify(run: Run, what: Call[Any, Any], request: SpawnRequest) -> tuple[str, str]:
    """The name and the digest of a spawn's entry."""
    draft = request.draft
    # A child is known by its arguments and its key. Its label only tells apart those left alike.
    arguments = await run.environment.convert(digests.of_json, request.arguments)
    keys = (draft.key, draft.exclusive)
    digest = digests.of_inputs(
        [json.dumps([*keys, draft.label, draft.task])],
        item=digests.of_value(keys) if any(keys) else "",
    )
    return f"{what.definition.name}:{arguments}", digest


async def spawn(
    run: Run, spawner: Spawner, what: Call[Any, Any], options: SpawnOptions, *, detach: bool
) -> TaskHandle[Any]:
    handles, replay, slot, parent = spawner.handles, run.replay, run.actor.slot, run.actor.record
    ties = ties_to(parent, detach=detach)
    request = await spawner.prepare(what, options, parent.owner, parent.requester_origin, **ties)
    draft = request.draft
    call = await replay.begin(CHILD, *await identify(run, what, request))
    if call.is_recorded:
        return await _repeat(run, handles, call)
    continued, watch = call.entry.value, run.registry.follow(draft)
    handle: TaskHandle[Any] = TaskHandle(handles, watch)

    def make(tx: Transaction) -> TaskRow:
        found = continued and retry.go_on_as_child(tx, continued, draft, request.arguments)
        return found or find_or_enqueue(tx, draft, request.arguments, request.same)

    async def commit(entry: Entry) -> Entry:
        def record(tx: Transaction) -> TaskRow:
            made = spawn_child(tx, tx.held(parent.task_id), draft, lambda: make(tx))
            about = f"{made.definition} ({made.short_id})"
            journal_entries.record(
                tx, tx.held(parent.task_id), entry._replace(value=made.task_id), about
            )
            return made

        nonlocal handle
        child = await slot.attend(run.registry.commit, record)
        handle = await slot.attend(handles.of, child, watch)
        return entry._replace(value=child.task_id)

    try:
        await trio.lowlevel.checkpoint_if_cancelled()
        await replay.finish(call, StepStatus.SUCCEEDED, None, commit=commit)
    except (Conflict, trio.Cancelled) as error:
        await replay.fail(call, error)
        raise
    return handle


async def _repeat(run: Run, handles: Handles, call: replays.BodyCall) -> TaskHandle[Any]:
    """The handle is made before the call's turn, so that no later outcome overtakes it."""
    child_id = call.entry.value or ""
    handle: TaskHandle[Any] | None = None
    if call.entry.status is StepStatus.SUCCEEDED:
        if child_id not in run.children:
            page = [child_id, *run.replay.children_ahead(_PAGE)]
            with trio.CancelScope(shield=True):
                run.children.update(await run.actor.slot.attend(handles.watch_many, page))
        if (watch := run.children.pop(child_id, None)) is not None:
            handle = TaskHandle(handles, watch)
    await run.replay.repeat_or_raise(call, str)
    if handle is None:
        raise NotFound(f"the child {child_id} has been pruned")
    return handle
