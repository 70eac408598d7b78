"""What a task is waiting for, and the words for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, final

import attrs

from creche.model.enums import Waiting
from creche.model.reports.board import span
from creche.model.task import TaskRecord
from creche.model.waits import Question, Wait

_URGENCY = {Waiting.SIGNAL: 0, Waiting.PAUSE: 1, Waiting.BUDGET: 2}


@final
@attrs.frozen(kw_only=True)
class WaitReport:
    """All that one task is waiting for. That of a task which has ended is empty."""

    task_id: str
    #: Why it is not working, in one line. ``None`` while any branch of it is.
    description: str | None = None
    #: The host that holds it has died, and no other has taken over yet.
    host_dead: bool = False
    #: Its open waits, oldest first.
    waits: tuple[Wait, ...] = ()
    #: Those of them that a signal or an answer would end.
    questions: tuple[Question, ...] = ()
    #: When the newest of its waits began, in epoch milliseconds.
    since: int | None = None


class WaitColumns(NamedTuple):
    """What a task's own row says of its waiting, as it is stored."""

    task_id: str
    holder: str | None
    waiting_on: str | None
    waiting_for: str | None
    wake_at: int | None
    lane: str | None
    attempt: int
    #: It is unloaded, or went back in the queue while parked, and none of its waits has ended.
    at_rest: bool
    unloaded: bool
    declined: bool
    paused: bool


def report(
    task: WaitColumns,
    waits: Sequence[Wait],
    questions: Sequence[Question],
    now: int,
    *,
    since: int | None,
    host_dead: bool,
) -> WaitReport:
    return WaitReport(
        task_id=task.task_id,
        description="its host died" if host_dead else _describe(task, waits, now),
        host_dead=host_dead,
        waits=tuple(waits),
        questions=tuple(questions),
        since=since,
    )


def describe_wait(
    record: TaskRecord | WaitColumns, now: int, question: Question | None = None
) -> str | None:
    """Why a task is not working, such as ``waiting for a slot in lane "gpu"``, if it is not.

    It knows only the record and the open ``question``. `Host.waits` reads all of a task's waits.
    """
    if record.waiting_on is None:
        return None
    if question is not None:
        return _words(record, Waiting.SIGNAL, question.name, question.deadline, now)
    return _words(record, Waiting(record.waiting_on), record.waiting_for, record.wake_at, now)


def _describe(task: WaitColumns, waits: Sequence[Wait], now: int) -> str | None:
    if task.declined:
        return "waiting for a host that can read its arguments"
    if task.unloaded and not task.at_rest:  # its time has come, and no host has seen that
        return _words(task, Waiting.LANE, None, None, now)
    parked_on_host = task.holder is not None and task.waiting_on not in (None, Waiting.LANE)
    if not (waits and (task.at_rest or parked_on_host)):
        return describe_wait(task, now)
    # What someone can act on comes first, and then whatever ends soonest.
    first = min(waits, key=lambda w: (_URGENCY.get(w.on, 3), w.deadline is None, w.deadline))
    said, others = _words(task, first.on, first.name, first.deadline, now), len(waits) - 1
    return f"{said} (+{others} more wait{'s' if others > 1 else ''})" if others else said


def _words(
    task: TaskRecord | WaitColumns, on: Waiting, name: str | None, until: int | None, now: int
) -> str:
    said = _reason(task, on, name, until, now)
    return f"paused, and {said}" if task.paused and on is not Waiting.PAUSE else said


def _reason(
    task: TaskRecord | WaitColumns, on: Waiting, name: str | None, until: int | None, now: int
) -> str:
    left = None if until is None else span(until - now)
    match on:
        case Waiting.START:
            if until is None:
                return f"waiting for task {name}, which has the same key, to end"
            return f"starts in {left}" if until > now else "due to start, once a host is open"
        case Waiting.LANE:
            return f'waiting for a slot in lane "{task.lane}"'
        case Waiting.BACKOFF if name:
            return f'waiting to retry step "{name}" in {left}'
        case Waiting.BACKOFF:
            return f"waiting to retry: attempt {task.attempt} in {left}"
        case Waiting.SLEEP:
            return f'sleeping ("{name}")' + (f", wakes in {left}" if left else "")
        case Waiting.SIGNAL:
            return f'waiting for signal "{name}"' + (f", times out in {left}" if left else "")
        case Waiting.PAUSE:
            return "paused"
        case Waiting.BUDGET:
            return f"waiting for room in the budget of task {name}"
        case Waiting.RATE:
            return f'waiting for its turn in the rate "{name}"'
        case Waiting.CHILDREN:
            return f"waiting for task {name}" if name else "waiting for its children"
