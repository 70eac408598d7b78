"""``creche retry``: go on with one task, or with all that some filters match."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from creche.cli.commands.run import is_foreground
from creche.cli.invocation import Cli, Invocation
from creche.cli.options import seconds
from creche.cli.tables import show_table
from creche.cli.terminal import say, say_json, warn
from creche.cli.tokens import task_named
from creche.model import text as wording
from creche.model import validation
from creche.model.enums import FAILURES, Runtime, Status, Word
from creche.model.errors import Conflict, InvalidInput, NotFound
from creche.model.task import TaskRow
from creche.storage import hosts, journal_entries
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.tasks.list_filters import Filter, words_of
from creche.storage.tasks.retry import obstacle


class RetryStatus(Word):
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    LOST = "lost"
    CANCELLED = "cancelled"
    BLOCKED = "blocked"


class _Match(NamedTuple):
    task: TaskRow
    #: Why it is left alone, if it is.
    skipped: str | None
    retried_as: str | None = None


async def retry(
    token: str | None = None,
    /,
    *,
    from_step: str | None = None,
    status: Sequence[str] = (),
    definition: str | None = None,
    runtime: str | None = None,
    session: str | None = None,
    text: str | None = None,
    since: str | None = None,
    older_than: str | None = None,
    apply: bool = False,
    json: bool = False,
    cli: Cli,
) -> int:
    """Go on with a task from where it failed, or list and then retry all that the filters match.

    Args:
        token: A task's id, short id or run id, or a session key for its newest task.
        from_step: With a token: also run again this step and all after it. A name, or a position.
        status: failed, timed_out, lost, cancelled or blocked. Repeatable. The default is the
            first three.
        definition: The name of the tasks' definition.
        runtime: subagent, acp, cli or cron.
        session: The key of their session or system owner.
        text: Words that must all appear in a task's ids, title, progress, error or summary.
        since: Only those that ended within this time, as in 90s, 5m, 2h or 1d.
        older_than: Only those that ended longer ago than this.
        apply: Retry what the filters match without asking.
        json: Print JSON.
    """
    filters = (definition, runtime, session, text, since, older_than)
    if token is not None:
        if status or any(given is not None for given in filters):
            raise InvalidInput("give a token or filters, not both")
        await _retry_one(cli, token, from_step, json=json)
        return 0
    if from_step is not None:
        raise InvalidInput("--from-step needs the token of one task")

    def named(given: str | None, option: str) -> str | None:
        # A blank is most likely an unset shell variable, and to ignore it would retry too much.
        return None if given is None else validation.name(given, option)

    def ago(given: str | None, option: str) -> int | None:
        return None if given is None else now - validation.millis(seconds(given, option))

    now = cli.now()
    which = Filter(
        owner_key=named(session, "--session"),
        runtime=None if runtime is None else Runtime(runtime),
        definition=named(definition, "--definition"),
        words=words_of(named(text, "--text")),
        ended_since=ago(since, "--since"),
        ended_before=ago(older_than, "--older-than"),
    )
    statuses = {RetryStatus(word) for listed in status for word in listed.split(",")}
    matches = cli.read(lambda db: _matching(db, which, statuses or {*map(RetryStatus, FAILURES)}))
    return await _retry_many(cli, matches, apply=apply, json=json)


async def _retry_one(cli: Invocation, token: str, from_step: str | None, *, json: bool) -> None:
    def query(db: Source) -> tuple[TaskRow, str | int | None]:
        task = task_named(db, token)
        return task, None if from_step is None else _step_named(db, task, from_step)

    task, step = cli.read(query)
    if why := _obstacle(task):
        raise Conflict(f"task {task.short_id} cannot be retried: {why}")
    async with cli.open_host() as host:
        new = await host.retry(task.task_id, from_step=step)
    if json:
        say_json(_shape(_Match(task, None, new.id)))
    else:
        say(f"Retried {task.task_id} as {new.id}.")
    _mention_missing_hosts(cli, [task])


async def _retry_many(cli: Invocation, matches: list[_Match], *, apply: bool, json: bool) -> int:
    due = sum(match.skipped is None for match in matches)
    if not json:
        say(f"Matching tasks: {len(matches)} · {due} to retry · {len(matches) - due} to skip")
        _show(matches)
    if due and (apply or (not json and _confirmed(due))):
        matches = await _act(cli, matches)
        retried = [match.task for match in matches if match.retried_as]
        if not json:
            say(f"Retried {len(retried)} of {due}.")
        _mention_missing_hosts(cli, retried)
        due -= len(retried)
    else:
        if due and not json:
            say("Nothing was changed. The same command with --apply retries them.")
        due = 0
    if json:
        mode = "apply" if apply else "preview"
        say_json({"mode": mode, "count": len(matches), "tasks": list(map(_shape, matches))})
    return 1 if due else 0


async def _act(cli: Invocation, matches: list[_Match]) -> list[_Match]:
    """Retry just the tasks that were listed, whatever has failed since."""
    done = []
    async with cli.open_host() as host:
        for match in matches:
            if match.skipped is None:
                try:
                    new = await host.retry(match.task.task_id)
                except (Conflict, NotFound) as error:
                    warn(f"Skipped {match.task.short_id}: {error}")
                    done.append(match._replace(skipped=str(error)))
                else:
                    done.append(match._replace(retried_as=new.id))
            else:
                done.append(match)
    return done


def _matching(db: Source, which: Filter, statuses: set[RetryStatus]) -> list[_Match]:
    """Oldest first, so that the retries queue in the order that the tasks did."""
    each = (
        which._replace(status=Status.SUCCEEDED, blocked=True)
        if status is RetryStatus.BLOCKED
        else which._replace(status=Status(status))
        for status in statuses
    )
    found = [task for one in each for task in rows.select(db, *one.clauses())]
    found.sort(key=lambda task: (task.created_at, task.task_id))
    return [_Match(task, _obstacle(task) or _left_to_parent(task)) for task in found]


def _obstacle(task: TaskRow) -> str | None:
    if is_foreground(task.public()):
        return "it ran in a terminal, and no host can run it; run the command again"
    return obstacle(task)


def _left_to_parent(task: TaskRow) -> str | None:
    if task.attached and task.parent_task_id is not None:
        return f"it is a child, and is left to its parent {task.parent_task_id[-8:]}"
    return None


def _step_named(db: Source, task: TaskRow, typed: str) -> str | int:
    name = validation.name(typed, "--from-step")
    digits = name.removeprefix("#")
    if not (digits.isascii() and digits.isdigit()):
        return name
    position, names = int(digits), [step.name for step in journal_entries.steps(db, task)]
    if name not in names:
        return position
    if position < len(names) and names.index(name) != position:
        raise InvalidInput(
            f"--from-step {name} is both a position and a step's name; "
            f"write '#{position}' for the position, or '#{names.index(name)}' for that step"
        )
    return name


def _confirmed(count: int) -> bool:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return False
    print(f"Retry {count} task{'s' if count > 1 else ''}? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _mention_missing_hosts(cli: Invocation, tasks: Sequence[TaskRow]) -> None:
    kinds = {(task.definition, task.lane): task for task in tasks if not task.remote}
    for task in cli.read(lambda db: [t for t in kinds.values() if not hosts.can_run(db, t)]):
        warn(f"No open host can run {task.definition!r}. The retry waits in the queue for one.")


def _show(matches: Sequence[_Match]) -> None:
    def summary(task: TaskRow) -> str:
        cause = wording.cause(task.error or task.terminal_summary or "")
        return wording.clip(f"{task.label or task.task}: {cause}".removesuffix(": "), 500)

    show_table(
        {
            "Task": [task.short_id for task, *_ in matches],
            "Status": [task.terminal_outcome or task.status for task, *_ in matches],
            "Definition": [task.definition for task, *_ in matches],
            "Action": ["skip" if match.skipped else "retry" for match in matches],
            "Why": [match.skipped or summary(match.task) for match in matches],
        },
        spare=("Definition",),
    )


def _shape(match: _Match) -> dict[str, Any]:
    fields = {
        "taskId": match.task.task_id,
        "status": match.task.status,
        "definition": match.task.definition,
        "skipped": match.skipped,
        "retriedAs": match.retried_as,
    }
    return {key: value for key, value in fields.items() if value is not None}
