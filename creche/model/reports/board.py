"""The text that answers ``/tasks`` in a chat."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from creche.model import amounts, notices, text
from creche.model.enums import Runtime, Status, TerminalOutcome
from creche.model.task import TaskRow

ENTRIES = 5
Usage = Mapping[str, float]

_TITLE_LIMIT = 80
_DETAIL_LIMIT = 120
_ICONS: Mapping[str, str] = {
    Status.QUEUED: "🟡",
    Status.RUNNING: "🟢",
    Status.SUCCEEDED: "✅",
    Status.FAILED: "🔴",
    Status.TIMED_OUT: "⏱️",
    Status.CANCELLED: "⚪",
    Status.LOST: "⚠️",
    TerminalOutcome.BLOCKED: "🟠",
}
_RUNTIMES = {
    Runtime.SUBAGENT: "Subagent",
    Runtime.ACP: "ACP",
    Runtime.CLI: "CLI",
    Runtime.CRON: "Cron",
}


class Counts(NamedTuple):
    active: int
    #: Those, and the ones that have just ended.
    total: int

    def __str__(self) -> str:
        return f"{self.active} active · {self.total} total"


def listing(
    tasks: Sequence[TaskRow],
    waiting: Mapping[str, str | None],
    usage: Mapping[str, Usage],
    counts: Counts,
    spent: Usage,
    now: int,
) -> str:
    """``waiting`` and ``usage`` are by task id, and ``spent`` is the whole session's."""
    lines = ["📋 Tasks", f"Current session: {counts}", *_used("Session has used", spent)]
    for number, task in enumerate(tasks, start=1):
        title = text.brief(task.label or task.task, _TITLE_LIMIT) or "Background task"
        lines += ["", f"{number}. {_ICONS[_state(task)]} {title}"]
        lines += [f"   {line}" for line in _entry(task, waiting[task.task_id], now) if line]
        lines += _used("   used", usage.get(task.task_id, {}))
    if more := counts.total - len(tasks):
        lines += ["", f"+{more} more recent task{'s' if more > 1 else ''}"]
    return "\n".join(lines)


def all_clear(agent: Counts, spent: Usage) -> str:
    lines = ["📋 Tasks", "All clear: this session has no active or recent tasks."]
    lines += _used("Session has used", spent)
    if agent.total:
        lines.append(f"Agent-local: {agent}")
    return "\n".join(lines)


def _used(subject: str, usage: Usage) -> list[str]:
    return [f"{subject} {text.brief(amounts.in_words(usage), _DETAIL_LIMIT)}"] if usage else []


def _state(task: TaskRow) -> str:
    """Its status, unless that would pass a task that needs follow-up for one that is done."""
    blocked = task.status is Status.SUCCEEDED and task.terminal_outcome is TerminalOutcome.BLOCKED
    return TerminalOutcome.BLOCKED if blocked else task.status


def _entry(task: TaskRow, waiting: str | None, now: int) -> Iterator[str]:
    if task.status is Status.RUNNING:
        timing = f"elapsed {span(now - (task.started_at or task.created_at))}"
    elif task.active:
        timing = f"queued {span(now - task.created_at)} ago"
    else:
        timing = f"finished {span(now - (task.ended_at or task.seen_at))} ago"
    yield f"{_RUNTIMES[task.runtime]} · {_state(task).replace('_', ' ')} · {timing}"
    yield text.brief(waiting or "", _DETAIL_LIMIT)
    if task.active:
        yield text.brief(task.progress_summary or "", _DETAIL_LIMIT)
    else:
        cause = task.error and notices.failure(task, _DETAIL_LIMIT)
        yield cause or text.brief(task.terminal_summary or "", _DETAIL_LIMIT)


def span(milliseconds: int) -> str:
    """A duration in its two largest units."""
    minutes, seconds = divmod(max(0, milliseconds) // 1000, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (seconds, "s")]
    first = next((i for i, (amount, _) in enumerate(parts) if amount), 0)
    return "".join(f"{n}{unit}" for n, unit in parts[first : first + 2] if n) or "0s"
