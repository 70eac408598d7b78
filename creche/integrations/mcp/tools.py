"""The tools that every MCP server has. A class's docstring and fields are what the model reads.

Every answer is bounded, since it goes into a model's context.
"""

import contextlib
import json
from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

import trio
from mcp import types
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

import creche
from creche.integrations.mcp import waiting
from creche.integrations.mcp.caller import McpCaller
from creche.integrations.mcp.replies import (
    ANY_VALUE,
    BATCH,
    COUNT,
    EXCERPT,
    FLAG,
    TEXT,
    Json,
    clip,
    list_of,
    object_of,
    present,
)
from creche.integrations.mcp.task_views import (
    DETAIL,
    IDENTITY,
    OUTLINE,
    TIME,
    TaskSnapshot,
    detail,
    iso_time,
    outline,
    require,
)

_VIA = "MCP"
# The kinds of event whose detail is a name, creche's own words, or meant for the session.
# Any other may quote an error.
_HARMLESS = frozenset(
    {
        "waiting",
        "requeued",
        "unloaded",
        "cancel_requested",
        "signal",
        "asked",
        "step",
        "sleep",
        "progress",
        "budget",
    }
)

Token = Annotated[str, Field(description="The task's id.")]
# The TypeScript SDK's client gives up on a request after 60 s.
Seconds = Annotated[float, Field(ge=0, le=50, description="The longest to wait.")]
SentValue = Annotated[
    Any, WithJsonSchema(ANY_VALUE), Field(description="JSON, of a kind that the wait accepts.")
]
_NOTICE = object_of({"key": TEXT, "kind": TEXT, "text": TEXT}, {"task": TEXT, "question": TEXT})


class StartOptions(BaseModel):
    """What a ``start_`` tool takes beside its definition's arguments."""

    task_label: str | None = Field(
        default=None, description="A short title, for lists and notices."
    )
    task_key: str | None = Field(
        default=None,
        description="Repeating a call with the same key gives the same task, not a second.",
    )


def hints(
    *, read_only: bool = False, destructive: bool, idempotent: bool, open_world: bool
) -> types.ToolAnnotations:
    return types.ToolAnnotations(
        read_only_hint=read_only,
        destructive_hint=destructive,
        idempotent_hint=idempotent,
        open_world_hint=open_world,
    )


READS = hints(read_only=True, destructive=False, idempotent=True, open_world=False)
#: For a tool that sets a task's code going, which may do anything.
RUNS_CODE = hints(destructive=True, idempotent=False, open_world=True)


class ToolRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")
    effects: ClassVar[types.ToolAnnotations] = READS
    #: The schema of its reply.
    gives: ClassVar[Json]

    @abstractmethod
    async def answer(self, caller: McpCaller) -> Json | types.InputRequiredResult: ...


class ListTasks(ToolRequest):
    """List your tasks, newest first."""

    gives = object_of({"tasks": list_of(object_of(IDENTITY, OUTLINE)), "more": FLAG})
    status: str | None = Field(default=None, description=f"One of: {', '.join(creche.Status)}.")
    limit: int = Field(default=20, ge=1, le=100)

    async def answer(self, caller: McpCaller) -> Json:
        found = await caller.session.list(status=self.status or None, limit=self.limit + 1)
        shown = found[: self.limit]
        reports = await caller.session.waits(shown)
        pairs = zip(shown, reports, strict=True)
        tasks = [await outline(caller.session, task, waits, 200) for task, waits in pairs]
        return {"tasks": tasks, "more": len(found) > self.limit}


class GetTask(ToolRequest):
    """A task's status and progress, the questions that it asks, or its result or error.

    question is the first that is open, and other_questions has any more.
    usage is what it and its descendants have spent. held_by says if a pause, a budget or a rate
    holds it up. A rate clears by itself; only the user can end a pause or raise a budget.
    A long result comes as text in parts: pass next_offset as offset to read on.
    """

    gives = DETAIL
    task: Token
    offset: int = Field(default=0, ge=0)

    async def answer(self, caller: McpCaller) -> Json:
        return await detail(caller, await TaskSnapshot.read(caller.session, self.task), self.offset)


class GetTaskHistory(ToolRequest):
    """A task's latest events, oldest first: its progress, waits, attempts and ending."""

    gives = object_of(
        {
            "events": list_of(object_of({"at": TIME, "kind": TEXT}, {"detail": TEXT})),
            "earlier": COUNT,
        }
    )
    task: Token

    async def answer(self, caller: McpCaller) -> Json:
        session = caller.session
        history = await session.history(self.task)
        record = await require(session, self.task)
        events = []
        for event in history[-BATCH:]:
            said = event.detail if event.kind in _HARMLESS else None
            if event.kind == record.status:
                said = record.reason or record.error
            events.append(
                present(at=iso_time(event.at), kind=event.kind, detail=said and clip(said))
            )
        return {"events": events, "earlier": len(history) - len(events)}


class WaitForTask(ToolRequest):
    """Wait until a task ends or needs you, or the time is up; then answer as get_task does.

    Running out of time does nothing to the task: wait again, or do something else meanwhile.
    """

    gives = DETAIL
    task: Token
    seconds: Seconds = 30

    async def answer(self, caller: McpCaller) -> Json | types.InputRequiredResult:
        return await waiting.wait_for_task(caller, self.task, self.seconds, ask_again=False)


class WaitAndAskUser(WaitForTask):
    """Wait until a task ends or needs you, or the time is up; then answer as get_task does.

    If the client can show forms, this puts the task's questions to the user. If one comes back with
    for_user, tell the user of it, and wait again for their answer.
    Running out of time does nothing to the task: wait again, or do something else meanwhile.
    """

    # It records what the user answers, so it is not read-only.
    effects = hints(destructive=False, idempotent=True, open_world=False)
    ask_again: bool = Field(
        default=False,
        description="Show dismissed forms again, if the user wants that.",
    )

    async def answer(self, caller: McpCaller) -> Json | types.InputRequiredResult:
        return await waiting.wait_for_task(
            caller, self.task, self.seconds, ask_again=self.ask_again
        )


class AnswerQuestion(ToolRequest):
    """Answer one open question, and no other."""

    effects = hints(destructive=True, idempotent=True, open_world=True)
    gives = object_of({"answered": FLAG})
    question: str = Field(description="The question's id, from get_task or a notice.")
    value: SentValue = None

    async def answer(self, caller: McpCaller) -> Json:
        named, value = self.question.strip().lower(), self.value
        if isinstance(value, str):
            asked = await caller.session.questions()
            value = _unquoted(value, (q for q in asked if named in (q.id.lower(), q.short_id)))
        await caller.session.answer(self.question, value, via=_VIA)
        return {"answered": True}


class SignalTask(ToolRequest):
    """Send a task a signal by name. One that is sent early is kept until the task waits for it.

    It cannot answer a question that has for_user.
    """

    effects = RUNS_CODE
    gives = object_of({"sent": FLAG}, {"still_waiting_for": TEXT})
    task: Token
    signal: str = Field(description="The signal's name, as the question gives it.")
    value: SentValue = None
    answering: str | None = Field(
        default=None,
        description="The question's id, so that a repeat cannot answer a later question.",
    )
    key: str | None = Field(
        default=None, description="Repeating a signal with the same key sends it only once."
    )

    async def answer(self, caller: McpCaller) -> Json:
        session, name = caller.session, self.signal.strip().casefold()
        # With a session's key, the signal goes to whichever task waits for it.
        by_key = self.task.strip() == session.key
        asked = await session.questions(None if by_key else self.task)
        named = [question for question in asked if question.name.casefold() == name]
        await session.signal(
            self.task,
            self.signal,
            _unquoted(self.value, (q for q in named if self.answering in (None, "", q.id))),
            answering=self.answering or None,
            key=self.key or None,
            may_answer=caller.allow_answers,
            via=_VIA,
        )
        if asked and not by_key and not named:
            return {"sent": True, "still_waiting_for": asked[0].name}
        return {"sent": True}


class CancelTask(ToolRequest):
    """Stop a task and all that it started. This returns once they have stopped."""

    effects = hints(destructive=True, idempotent=True, open_world=True)
    gives = object_of(IDENTITY | {"cancelled": FLAG}, OUTLINE | {"reason": TEXT})
    task: Token
    reason: str | None = None

    async def answer(self, caller: McpCaller) -> Json:
        session = caller.session
        record = await require(session, self.task)
        result = await session.cancel(record.task_id, reason=self.reason)
        record, reason = result.task or record, result.reason
        if reason and (refusal := record.cancel_refusal):
            # A refusal is a `Backing`'s error, as "Type: message". The model is shown only the
            # type.
            reason = reason.replace(refusal, refusal.partition(":")[0])
        task = await outline(session, record, await session.waits(record), EXCERPT)
        return present(cancelled=result.cancelled, reason=reason) | task


class ReadNotices(ToolRequest):
    """The oldest notices of tasks that ended or ask something. Each stays until ack_notices.

    With seconds, and no notice yet, wait for the first. get_task has a long result whole.
    """

    gives = object_of({"notices": list_of(_NOTICE), "more": FLAG})
    seconds: Seconds = 0

    async def answer(self, caller: McpCaller) -> Json:
        session = caller.session
        with trio.move_on_after(self.seconds):
            await anext(session.inbox(), None)
        found = await session.notices(limit=BATCH + 1)
        notices = [
            present(
                key=n.key, kind=n.kind, task=n.task_id, question=n.question_id, text=clip(n.text)
            )
            for n in found[:BATCH]
        ]
        return {"notices": notices, "more": len(found) > BATCH}


class AckNotices(ToolRequest):
    """Remove notices that you have dealt with. Doing so twice is harmless."""

    effects = hints(destructive=True, idempotent=True, open_world=False)
    gives = object_of({"acknowledged": COUNT, "not_in_inbox": list_of(TEXT)})
    keys: list[str] = Field(max_length=100)

    async def answer(self, caller: McpCaller) -> Json:
        session = caller.session
        keys = dict.fromkeys(key.strip() for key in self.keys)
        # read_notices gives the oldest, so the rest of the inbox is seldom needed.
        inbox = {notice.key: notice for notice in await session.notices(limit=BATCH)}
        if not keys.keys() <= inbox.keys():
            inbox = {notice.key: notice for notice in await session.notices()}
        known = [inbox[key] for key in keys if key in inbox]
        for notice in known:
            await session.ack(notice)
        absent = [clip(key, 200) for key in keys if key not in inbox]
        return {"acknowledged": len(known), "not_in_inbox": absent}


def by_name(*, allow_answers: bool) -> dict[str, type[ToolRequest]]:
    """None of them sets a budget or ends a pause: those are the operator's."""
    return {
        "list_tasks": ListTasks,
        "get_task": GetTask,
        "get_task_history": GetTaskHistory,
        "wait_for_task": WaitForTask if allow_answers else WaitAndAskUser,
        **({"answer_question": AnswerQuestion} if allow_answers else {}),
        "signal_task": SignalTask,
        "cancel_task": CancelTask,
        "read_notices": ReadNotices,
        "ack_notices": AckNotices,
    }


def _unquoted(value: object, waits: Iterable[creche.Question]) -> object:
    """Read text as JSON if its wait takes no text, since some clients send every value as text."""
    kinds = {kind for wait in waits for kind in wait.kinds}
    if isinstance(value, str) and kinds and "string" not in kinds:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
