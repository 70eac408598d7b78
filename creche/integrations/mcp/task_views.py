"""A task as the model reads it, and the schema of that."""

import itertools
import json
from datetime import UTC, datetime
from typing import Any

import attrs

import creche
from creche.integrations.mcp.caller import McpCaller
from creche.integrations.mcp.replies import (
    ANY_VALUE,
    BATCH,
    COUNT,
    EXCERPT,
    FLAG,
    PAGE,
    TEXT,
    Json,
    clip,
    list_of,
    object_of,
    present,
)

TIME: Json = {"type": "string", "format": "date-time"}
_AMOUNTS: Json = {"type": "object", "additionalProperties": {"type": "number"}}
_LIMITS = (creche.Waiting.BUDGET, creche.Waiting.RATE)
IDENTITY: Json = {"task": TEXT, "status": TEXT | {"enum": list(map(str, creche.Status))}}
#: What `outline` may give beside `IDENTITY`.
OUTLINE: Json = {
    **dict.fromkeys(("title", "waiting", "progress", "summary", "error"), TEXT),
    **dict.fromkeys(("paused", "blocked", "stop_unconfirmed", "host_dead"), FLAG),
    **dict.fromkeys(("retry_of", "retried_as", "parent"), TEXT),
    **dict.fromkeys(("created", "ended"), TIME),
    "usage": _AMOUNTS,
}
_QUESTION = object_of(
    {"id": TEXT, "signal": TEXT, "prompt": TEXT, "accepts": list_of(TEXT)},
    {"schema": {"type": "object"}, "task": TEXT, "for_user": FLAG, "dismissed": FLAG},
)
#: The schema of `detail`.
DETAIL = object_of(
    IDENTITY,
    OUTLINE
    | {"budget": _AMOUNTS, "held_by": TEXT | {"enum": ["pause", *map(str, _LIMITS)]}}
    | {"question": _QUESTION, "other_questions": list_of(_QUESTION), "unlisted_questions": COUNT}
    | {"result": ANY_VALUE, "result_part": TEXT, "result_length": COUNT, "next_offset": COUNT},
)


@attrs.frozen
class TaskSnapshot:
    record: creche.TaskRecord
    waits: creche.WaitReport
    #: Its own waits for a signal, and then its descendants' questions, which hold it up too.
    questions: list[creche.Question]
    #: The pause, budget or rate that holds up it or one of its latest descendants.
    held_by: creche.Waiting | None = None

    @classmethod
    async def read(cls, session: creche.Session[Any], token: str) -> "TaskSnapshot":
        record = await require(session, token)
        waits = await session.waits(record)
        if not record.active:
            return cls(record, waits, [])
        running = await session.list(under=record.task_id, status="running", limit=BATCH)
        below = [task for task in running if task.task_id != record.task_id]
        asked_below = await _asked_below(session, record.task_id) if below else []
        causes = {wait.on for wait in waits.waits} | {t.waiting_on for t in (record, *below)}
        limit = next((cause for cause in _LIMITS if cause in causes), None)
        held_by = creche.Waiting.PAUSE if record.paused else limit
        return cls(record, waits, [*waits.questions, *asked_below], held_by)

    @property
    def headline(self) -> str:
        """How it stands, for a client to show."""
        record = self.record
        if not record.active:
            return record.reason or record.error or record.terminal_summary or str(record.status)
        if prompt := next((q.prompt for q in self.questions if q.prompt), None):
            return f"waiting for an answer: {prompt}"
        if self.held_by is not None and self.held_by != record.waiting_on:
            return "paused" if record.paused else f"some of its work waits for a {self.held_by}"
        return self.waits.description or record.progress_summary or str(record.status)


async def require(session: creche.Session[Any], token: str) -> creche.TaskRecord:
    if (record := await session.get(token)) is None:
        raise creche.NotFound(f"Task not found: {token}")
    return record


async def detail(caller: McpCaller, task: TaskSnapshot, offset: int = 0) -> Json:
    record = task.record
    reply = await outline(caller.session, record, task.waits, EXCERPT)
    budget = await caller.session.budget(record.task_id)
    reply |= present(budget=_some_units(budget), held_by=task.held_by)
    if task.questions:
        reply["question"], *others = (_question(caller, record, q) for q in task.questions[:BATCH])
        unlisted = len(task.questions[BATCH:])
        reply |= present(other_questions=others or None, unlisted_questions=unlisted or None)
    elif record.has_result:
        reply.pop("summary", None)
        reply |= _page(await (await caller.session.handle(record.task_id)).result_json(), offset)
    return reply


async def outline(
    session: creche.Session[Any], record: creche.TaskRecord, waits: creche.WaitReport, limit: int
) -> Json:
    try:
        usage = await session.usage(record.task_id)
    except creche.NotFound:  # it was pruned a moment ago
        usage = {}
    texts = {
        "title": record.label or record.task,
        "waiting": waits.description,
        "progress": record.progress_summary if record.active else None,
        "summary": record.terminal_summary,
        "error": record.reason or record.error,
    }
    return present(
        task=record.task_id,
        status=record.status,
        **{name: clip(text, limit) for name, text in texts.items() if text},
        paused=(record.active and record.paused) or None,
        usage=_some_units(usage),
        blocked=record.terminal_outcome == "blocked" or None,
        stop_unconfirmed=record.stop_unconfirmed or None,
        host_dead=waits.host_dead or None,
        retry_of=record.retry_of,
        retried_as=record.retried_as,
        parent=record.parent_task_id,
        created=iso_time(record.created_at),
        ended=iso_time(record.ended_at),
    )


def iso_time(millis: int | None) -> str | None:
    return None if millis is None else datetime.fromtimestamp(millis // 1000, UTC).isoformat()


async def _asked_below(session: creche.Session[Any], task_id: str) -> list[creche.Question]:
    asking = await session.list(under=task_id, asking=True, oldest_first=True)
    reports = await session.waits(task for task in asking if task.task_id != task_id)
    return [q for report in reports for q in report.questions if q.prompt is not None]


def _some_units(amounts: dict[str, float]) -> dict[str, float] | None:
    return dict(itertools.islice(amounts.items(), BATCH)) or None


def _page(result: object, offset: int) -> Json:
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    if len(text) <= PAGE and not offset:
        return {"result": result}
    end = offset + PAGE
    page: Json = {"result_part": text[offset:end], "result_length": len(text)}
    return page | ({"next_offset": end} if end < len(text) else {})


def _question(caller: McpCaller, record: creche.TaskRecord, question: creche.Question) -> Json:
    # The schema is left out if it is trivial or too long. An answer that does not fit is still
    # refused with the name of the field.
    telling = question.schema.keys() - {"type"} and len(json.dumps(question.schema)) <= EXCERPT
    return present(
        id=question.id,
        signal=question.name,
        prompt=clip(question.prompt or ""),
        accepts=question.kinds,
        schema=question.schema if telling else None,
        task=None if question.task_id == record.task_id else question.task_id,
        for_user=(question.prompt is not None and not caller.allow_answers) or None,
        dismissed=caller.elicitor.dismissed(question) or None,
    )
