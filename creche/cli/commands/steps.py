"""``creche steps`` and ``creche arguments``."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from creche.cli.formatting import excerpt
from creche.cli.invocation import Cli
from creche.cli.tables import show_table
from creche.cli.terminal import plain, say, say_json
from creche.cli.tokens import task_named
from creche.model import amounts
from creche.model.enums import StepStatus
from creche.model.journal import StepRecord
from creche.model.reports.as_json import as_json
from creche.model.reports.board import span
from creche.model.task import TaskRow
from creche.model.values.codec import plain_json
from creche.storage import journal_entries
from creche.storage.db.ledger import Source
from creche.storage.tasks import payloads

#: Characters of one argument, where arguments are all that is shown.
_ARGUMENT = 2000


def steps(token: str, /, *, json: bool = False, cli: Cli) -> None:
    """List a task's steps in the order that they ended, and then any that have not.

    Args:
        token: A task's id, short id or run id, or a session key for its newest task.
        json: Print JSON, with whole values.
    """

    def query(db: Source) -> tuple[TaskRow, list[StepRecord]]:
        task = task_named(db, token)
        return task, journal_entries.steps(db, task)

    task, found = cli.read(query)
    if json:
        say_json({"count": len(found), "steps": list(map(as_json, found))})
        return
    say(f"Steps: {len(found)}")
    show_steps(found)
    if task.remote and task.active:
        say("It runs on a remote lane, whose steps the ledger may not have yet.")


def arguments(token: str, /, *, json: bool = False, cli: Cli) -> None:
    """Show what a task was called with.

    Args:
        token: A task's id, short id or run id, or a session key for its newest task.
        json: Print JSON, with whole values.
    """
    given = cli.read(lambda db: arguments_of(db, task_named(db, token)))
    if json:
        say_json(given)
    else:
        say(f"Arguments: {len(given)}", *argument_lines(given, _ARGUMENT))


def arguments_of(db: Source, task: TaskRow) -> dict[str, Any]:
    given: dict[str, Any] = plain_json(payloads.arguments_of(db, task.task_id))
    return given


def argument_lines(given: Mapping[str, Any], limit: int = 200) -> Iterator[str]:
    return (f"  {plain(name)}: {excerpt(value, limit)}" for name, value in given.items())


def show_steps(found: Sequence[StepRecord]) -> None:
    usage = [amounts.in_words(step.usage) for step in found]
    show_table(
        {
            "#": [str(step.position) for step in found],
            "Step": [step.name for step in found],
            "Status": [step.status for step in found],
            "Tries": [str(step.tries) for step in found],
            "Took": list(map(_took, found)),
            **({"Usage": usage} if any(usage) else {}),
            "Outcome": list(map(_outcome, found)),
        },
        spare=("Took", "Tries"),
    )


def _took(step: StepRecord) -> str | None:
    if step.started_at is None or step.ended_at is None:
        return None
    took = max(0, step.ended_at - step.started_at)
    return f"{took}ms" if took < 1000 else span(took)


def _outcome(step: StepRecord) -> str | None:
    return excerpt(step.value) if step.status is StepStatus.SUCCEEDED else step.error
