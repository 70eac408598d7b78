"""``creche show``."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from creche.cli import formatting
from creche.cli.commands import budgets, questions, steps
from creche.cli.formatting import instant
from creche.cli.invocation import Cli
from creche.cli.terminal import plain, say, say_json
from creche.cli.tokens import task_named
from creche.model import amounts
from creche.model.journal import StepRecord
from creche.model.reports.as_json import as_json
from creche.model.reports.tracebacks import without_own_frames
from creche.model.reports.waits import WaitReport
from creche.model.task import TaskEvent, TaskRow
from creche.model.text import clip
from creche.storage import accounts, artifacts, journal_entries, usage_reports
from creche.storage.db.ledger import Source
from creche.storage.tasks import queries

#: The most steps to show, and the most characters of one line of the timeline.
_STEPS, _LINE = 20, 500
#: The end of a traceback, or of a command's output, is the part that explains it.
_DETAIL_LINES = 20


class _Shown(NamedTuple):
    task: TaskRow
    waits: WaitReport
    arguments: dict[str, Any]
    steps: list[StepRecord]
    history: list[TaskEvent]
    spending: budgets.Spending
    #: What it was charged without its descendants, and what its whole session was.
    own_usage: dict[str, float]
    session_usage: dict[str, float]
    files: str | None


def show(token: str, /, *, json: bool = False, cli: Cli) -> None:
    """Show one task: why it waits, what it asks, its arguments, its steps and its timeline.

    Args:
        token: A task's id, short id or run id, or a session key for its newest task.
        json: Print JSON, with whole values.
    """

    def query(db: Source) -> _Shown:
        task = task_named(db, token)
        files = artifacts.existing(cli.ledger, task)
        return _Shown(
            task,
            cli.waits(db, [task.task_id])[task.task_id],
            steps.arguments_of(db, task),
            journal_entries.steps(db, task, 0 if json else -_STEPS),
            queries.history(db, task.task_id),
            budgets.spending_of(db, task.first_id),
            amounts.public(amounts.total(accounts.spent_by_step(db, task).values())),
            usage_reports.of_owner(db, task.owner),
            None if files is None else str(files),
        )

    shown = cli.read(query)
    if json:
        say_json(_shape(shown))
        return
    _, waits, given, taken, history, *_ = shown
    say("Background task:", *_fields(shown))
    for question in waits.questions:
        say(*questions.lines_of(question, cli.now()))
    if given:
        say("Arguments:", *steps.argument_lines(given))
    if taken:
        cut = f" the last {_STEPS} of {taken[-1].position + 1}; `creche steps` has all"
        say(f"Steps:{cut if taken[0].position else ''}")
        steps.show_steps(taken)
    say("Timeline:", *_timeline(history))


def _shape(shown: _Shown) -> dict[str, Any]:
    task, waits = shown.task, shown.waits
    shape = as_json(task.public()) | formatting.wait_keys(waits)
    if waits.description or waits.waits:
        shape["waits"] = list(map(as_json, waits.waits))
        shape["questions"] = list(map(as_json, waits.questions))
    if task.definition is not None:
        shape |= {"arguments": shown.arguments, "steps": list(map(as_json, shown.steps))}
    extras = _amounts(shown)
    shape |= {key: value for key, value in (*extras.items(), ("artifacts", shown.files)) if value}
    return shape | {"history": list(map(as_json, shown.history))}


def _amounts(shown: _Shown) -> dict[str, Mapping[str, float]]:
    return {
        "usage": shown.spending.spent,
        "ownUsage": shown.own_usage,
        "sessionUsage": shown.session_usage,
        "budget": shown.spending.budget,
    }


def _fields(shown: _Shown) -> Iterator[str]:
    task, waits = shown.task, shown.waits
    advice = "; `creche maintenance --apply` recovers it" if waits.host_dead else ""
    yield from formatting.fields(
        {
            "taskId": task.task_id,
            "kind": task.runtime,
            "sourceId": task.source_id,
            "status": task.status,
            "result": task.terminal_outcome,
            "delivery": task.delivery_status,
            "notify": task.notify_policy,
            "ownerKey": task.owner_key,
            "childSessionKey": task.child_session_key,
            "parentTaskId": task.parent_task_id,
            "agentId": task.agent_id,
            "runId": task.run_id,
            "label": task.label,
            "task": task.task,
            "createdAt": instant(task.created_at),
            "startedAt": instant(task.started_at),
            "endedAt": instant(task.ended_at),
            "lastEventAt": instant(task.last_event_at),
            "cleanupAfter": instant(task.cleanup_after),
        },
        optional={
            "error": task.error,
            "progressSummary": task.progress_summary,
            "terminalSummary": task.terminal_summary,
            "toolUseCount": task.tool_use_count,
            "lastToolName": task.last_tool_name,
            "parentFlowId": task.parent_flow_id,
            "definition": task.definition,
            "lane": task.lane,
            "attempt": task.attempt if task.attempt > 1 else None,
            "retryOf": task.retry_of,
            "retriedAs": task.retried_as,
            "waiting": waits.description and waits.description + advice,
            "pausedAt": instant(task.paused_at),
            **{name: amounts.in_words(each) for name, each in _amounts(shown).items()},
            "artifacts": shown.files,
            "unreadable": task.unreadable,
            "cancelRequestedAt": instant(task.cancel_requested_at),
            "cancelRefusal": task.cancel_refusal,
            "stopUnconfirmed": task.stop_unconfirmed and "true",
        },
    )


def _timeline(history: list[TaskEvent]) -> Iterator[str]:
    for event in history:
        attempt = f" (attempt {event.attempt})" if event.attempt > 1 else ""
        head = f"  {instant(event.at)}  {event.kind}{attempt}"
        lines = without_own_frames(event.detail or "").strip().splitlines()
        lines = [clip(line, _LINE) for line in lines]
        if len(lines) <= 1:
            yield ": ".join([head, *map(plain, lines)])
            continue
        yield f"{head}:"
        if len(lines) > _DETAIL_LINES:
            yield f"      … {len(lines) - _DETAIL_LINES} more lines, which --json has"
        yield from (f"      {line}" for line in lines[-_DETAIL_LINES:])
