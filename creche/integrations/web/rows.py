"""A task or a question as JSON. Every part of the page uses these, so no two can disagree."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from creche import FlowRecord, Host, HostReport, Question, Status, TaskRecord, Waiting, WaitReport

Json = dict[str, Any]

#: The rows in one page of a list.
PAGE = 50
#: The most characters of a title or a note.
LINE = 200


async def of_tasks(host: Host[Any], tasks: Sequence[TaskRecord]) -> list[Json]:
    return list(map(of_task, tasks, await host.waits(tasks)))


def of_task(task: TaskRecord, waits: WaitReport) -> Json:
    prompts = [question.prompt for question in waits.questions if question.prompt is not None]
    note = prompts[0] if prompts and not waits.host_dead else account(task, waits)
    # A dead host's task has done nothing since its last sign of life.
    stopped = not task.active or waits.host_dead
    return {
        "id": task.task_id,
        "short_id": task.short_id,
        "parent": task.parent_task_id,
        "title": title(task),
        "state": _state(task, waits, asks=bool(prompts)),
        "active": task.active,
        "retryable": is_retryable(task),
        "retried": task.retried_as is not None,
        "kind": task.definition or task.runtime,
        "owner": clip(task.owner_key),
        "note": (clip(note) or "").partition("\n")[0],
        "created_at": task.created_at,
        "started_at": task.started_at,
        "waiting_since": waits.since or task.seen_at if task.waiting_on else None,
        "ended_at": task.ended_at or task.seen_at if stopped else None,
    }


def _state(task: TaskRecord, waits: WaitReport, *, asks: bool) -> str:
    if not task.active:
        return "blocked" if task.status is Status.SUCCEEDED and not task.has_result else task.status
    if waits.host_dead:
        return "host_died"
    if task.cancel_requested_at is not None:
        return "cancelling"
    if asks:
        return "asking"
    if task.paused:
        return "paused" if task.waiting_on else "pausing"
    if any(wait.on is Waiting.BUDGET for wait in waits.waits):
        return "out_of_budget"
    return "waiting" if task.status is Status.RUNNING and task.waiting_on else task.status


def account(task: TaskRecord, waits: WaitReport) -> str | None:
    """Why it waits, what it is doing, or how it ended."""
    if task.active:
        return task.cancel_refusal or waits.description or task.progress_summary
    return task.error or task.terminal_summary


def is_retryable(task: TaskRecord) -> bool:
    """Whether to offer a retry. The ledger has the last word."""
    barred = task.active or task.has_result or task.stop_unconfirmed or task.retried_as
    return task.definition is not None and not barred


def lacks_host(hosts: Sequence[HostReport], task: TaskRecord) -> bool:
    """creche runs it, and no open host could."""
    able = (h for h in hosts if task.definition in h.definitions and task.lane in h.lanes)
    return task.supervised and not any(host.alive for host in able)


def of_question(question: Question) -> Json:
    return {
        "id": question.id,
        "short_id": question.short_id,
        "name": question.name,
        "prompt": question.prompt,
        "asked_at": question.asked_at,
        "deadline": question.deadline,
        "schema": _with_exact_choices(question.schema),
    }


def _with_exact_choices(schema: Any) -> Any:
    """A browser would round a large integer and send 1.0 as 1, so choices go as JSON text too."""
    if isinstance(schema, list):
        return list(map(_with_exact_choices, schema))
    if isinstance(schema, float) and not math.isfinite(schema):
        return None
    if not isinstance(schema, Mapping):
        return schema
    copy = {key: _with_exact_choices(part) for key, part in schema.items()}
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    # Among ``properties`` these are the names of fields, whose values are schemas.
    if isinstance(choices, list) and not any(isinstance(choice, Mapping) for choice in choices):
        copy["x-choices"] = [json.dumps(choice, ensure_ascii=False) for choice in choices]
    return copy


def link(task: TaskRecord) -> Json:
    return {"id": task.task_id, "short_id": task.short_id, "title": title(task)}


def title(record: TaskRecord | FlowRecord) -> str | None:
    return clip(record.goal if isinstance(record, FlowRecord) else record.label or record.task)


def clip(text: str | None, limit: int = LINE) -> str | None:
    return text if text is None or len(text) <= limit else text[: limit - 1] + "…"
