"""The parts of one task's page. Each is fetched alone, and each is of a bounded size."""

import re
from decimal import Decimal
from typing import Any

import creche
from creche import FlowRecord, Host, NotFound, TaskRecord, WaitReport
from creche.integrations.web import rows
from creche.integrations.web.parameters import Parameters
from creche.integrations.web.rows import Json
from creche.integrations.web.task_list import ACTIVE, BULK, FAILURES

#: The most ancestors to follow, and the most failures to add to a page of a flow.
_DEPTH, _PINNED = 50, 10
#: Python underlines the failing part of a line, which means nothing once lines wrap.
_CARETS = re.compile(r"^[ |]*[~^]+\n", re.M)
#: The kinds of event that say what was asked and answered.
_TALK = ("asked", "answered", "no_answer", "signal", "signal_rejected")


async def task(host: Host[Any], given: Parameters) -> Json:
    """The head of the page. An audit finding can name a flow, so that works too."""
    record = await host.get(given["id"])
    if record is None:
        return await _flow_head(host, given["id"])
    waits, start = await host.waits(record), given.number("questions") or 0
    flow, ancestors = await _managed_flow(host, record), await _ancestors(host, record)
    return {
        "task": rows.of_task(record, waits),
        "ancestors": [rows.link(each) for each in ancestors],
        "accounts": await _accounts(host, record, ancestors),
        "controllable": record.supervised,
        "held_by": next((w.name for w in waits.waits if w.on is creche.Waiting.BUDGET), None),
        "paused": record.paused,
        "flow": flow and {"id": flow.flow_id, "title": rows.title(flow)},
        "account": rows.account(record, waits),
        "traceback": await _traceback(host, record),
        "unconfirmed": record.stop_unconfirmed,
        "unserved": await _is_unserved(host, record, waits),
        "asked": len(waits.questions),
        "questions": [rows.of_question(q) for q in waits.questions[start : start + rows.PAGE]],
        "revision": record.revision,
        "has_result": record.has_result,
        "request": record.task if record.task != record.definition else None,
        "progress": record.progress_summary,
        "retry_of": record.retry_of,
        "retried_as": record.retried_as,
        "facts": {
            "definition": record.definition,
            record.scope_kind: record.owner_key,
            "runtime": record.runtime,
            "lane": record.lane,
            "run": record.run_id,
            "key": record.key,
            "attempt": record.attempt,
            "delivery": record.delivery_status,
        },
    }


async def _flow_head(host: Host[Any], token: str) -> Json:
    try:
        flow = await (await host.flow(token)).get()
    except NotFound:
        raise NotFound(f"No task or flow is {token}; it may have been pruned.") from None
    return {
        "flow": {"id": flow.flow_id, "title": rows.title(flow), "state": flow.status},
        "open": not flow.closed,
        "account": flow.blocked_summary,
        "facts": {"id": flow.short_id, "session": flow.owner_key, "step": flow.current_step},
    }


async def _managed_flow(host: Host[Any], task: TaskRecord) -> FlowRecord | None:
    if task.parent_flow_id in (None, task.task_id):
        return None
    try:
        flow = await (await host.flow(task.parent_flow_id or "")).get()
    except NotFound:
        return None
    return flow if flow.sync_mode is creche.SyncMode.MANAGED else None


async def _ancestors(host: Host[Any], task: TaskRecord) -> list[TaskRecord]:
    """From the top down."""
    found: list[TaskRecord] = []
    while len(found) < _DEPTH and task.parent_task_id:
        if (parent := await host.get(task.parent_task_id)) is None:
            break
        found.insert(0, task := parent)
    return found


async def _traceback(host: Host[Any], task: TaskRecord) -> str | None:
    """That of its failure or, while it waits to be tried again, of its last attempt."""
    backing_off = task.waiting_on is creche.Waiting.BACKOFF
    if task.status not in FAILURES and not backing_off:
        return None
    kind = "retrying" if backing_off else task.status
    for event in await host.history(task.task_id, kinds=kind, limit=1):
        if event.detail and (backing_off or event.detail != task.error):
            return _readable(event.detail)
    return None


def _readable(detail: str) -> str:
    return _CARETS.sub("", creche.without_own_frames(detail)).rstrip()


async def _is_unserved(host: Host[Any], task: TaskRecord, waits: WaitReport) -> bool:
    """It needs a host, now or for a retry, and no open one could run it."""
    needs_one = (task.active or rows.is_retryable(task)) and not waits.host_dead
    return needs_one and rows.lacks_host(await host.hosts(), task)


async def _accounts(host: Host[Any], task: TaskRecord, ancestors: list[TaskRecord]) -> list[Json]:
    """What the task has spent, and then each ancestor whose budget holds it, the nearest first."""
    accounts = []
    for each in (task, *reversed(ancestors)):
        if (budget := await host.budget(each.task_id)) or each is task:
            # As text too, for the form: a browser would write 0.0000001 with an exponent.
            caps = {unit: f"{Decimal(repr(cap)):f}" for unit, cap in budget.items()}
            usage = await host.usage(each.task_id)
            accounts.append(rows.link(each) | {"usage": usage, "budget": budget, "caps": caps})
    return accounts


async def steps(host: Host[Any], given: Parameters) -> Json:
    """A page of steps, by default the last. Their values are fetched one by one."""
    task_id, start = given["id"], given.number("start")
    page = last = await host.steps(task_id, start=-rows.PAGE, values=False)
    if start is not None:
        page = await host.steps(task_id, start=start, limit=rows.PAGE, values=False)
    return {
        "total": last[-1].position + 1 if last else 0,
        "steps": [
            {
                "position": step.position,
                "name": rows.clip(step.name),
                "status": step.status,
                "error": step.error,
                "tries": step.tries,
                "usage": dict(step.usage),
                "started_at": step.started_at,
                "ended_at": step.ended_at,
            }
            for step in page
        ],
    }


async def history(host: Host[Any], given: Parameters) -> Json:
    events = await host.history(
        given["id"],
        kinds=_TALK if given.get("talk") else None,
        progress=given.get("progress") is not None,
        before=given.number("before"),
        limit=rows.PAGE + 1,
    )
    return {
        "more": len(events) > rows.PAGE,
        "events": [
            {
                "cursor": event.cursor,
                "at": event.at,
                "kind": event.kind,
                "attempt": event.attempt,
                "detail": event.detail and _readable(event.detail),
            }
            for event in events[-rows.PAGE :]
        ],
    }


async def family(host: Host[Any], given: Parameters) -> Json:
    """A page of the task's flow or tree. The task, its ancestors and the failures are on each."""
    root, line = given["id"], []
    if record := await host.get(root):
        line = [*await _ancestors(host, record), record]
        root = line[0].task_id
        if (flow_id := line[0].parent_flow_id) and (
            await _managed_flow(host, line[0]) or await host.get(flow_id)
        ):
            root = flow_id
    page = await host.list(
        under=root, oldest_first=True, after=given.get("after"), limit=rows.PAGE + 1
    )
    more = len(page) > rows.PAGE
    failed = []
    if more or given.get("after"):
        failed = await host.list(under=root, status=FAILURES, oldest_first=True, limit=_PINNED)
    members = {task.task_id: task for task in (*line, *page[: rows.PAGE], *failed)}
    in_order = sorted(members.values(), key=lambda task: (task.created_at, task.task_id))
    spent = await host.usage()  # with none, no task has any to ask for
    return {
        "root": root,
        "tasks": [
            row | {"usage": await host.usage(row["id"]) if spent else {}}
            for row in await rows.of_tasks(host, in_order)
        ],
        "next": page[rows.PAGE - 1].task_id if more else None,
    }


async def descendants(host: Host[Any], given: Parameters) -> Json:
    """How many active descendants a cancel would take, and how many it would leave."""
    root = given["id"]
    active = await host.list(under=root, status=ACTIVE, oldest_first=True, limit=BULK + 1)
    taken = {root}
    for task in active:  # a child is always younger than its parent
        if task.parent_task_id in taken and task.attached:
            taken.add(task.task_id)
    # One that is under the task only through its flow, such as a retry of it, is no descendant.
    left = [task for task in active if task.task_id not in taken and task.parent_task_id]
    return {"cancelled": len(taken) - 1, "spared": len(left), "more": len(active) > BULK}
