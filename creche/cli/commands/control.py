"""The commands that change a task or a flow."""

import json

from creche.cli.invocation import VIA, Cli, Invocation
from creche.cli.terminal import say, warn
from creche.cli.tokens import flow_named, task_named
from creche.model import validation
from creche.model.enums import NotifyPolicy, Scope
from creche.model.errors import Conflict, InvalidInput, NotFound
from creche.model.task import Owner, TaskRow
from creche.storage import purge as purges
from creche.storage.db.ledger import Source
from creche.storage.tasks import queries


async def cancel(token: str, /, *, reason: str | None = None, cli: Cli) -> None:
    """Cancel a task and its descendants, and wait until they have stopped.

    Args:
        token: A task's id, short id or run id, or a session key for its newest task.
        reason: What the record says of it.
    """
    before = _task(cli, token)
    async with cli.open_host() as host:
        result = await host.cancel(before.task_id, reason=reason)
    task = result.task or before
    if not result.cancelled:
        # Opening the host recovers the tasks of dead hosts, which may have just ended this one.
        news = f" It has just ended {task.status}." if before.active and not task.active else ""
        raise Conflict(f"{result.reason}{news}")
    run = f" run {task.run_id}" if task.run_id else ""
    say(f"Cancelled {task.task_id} ({task.runtime}){run}.")


async def pause(token: str, /, *, cli: Cli) -> None:
    """Hold a task and all its descendants at their next steps. Steps that are running finish.

    Args:
        token: A task's id, short id or run id, or a session key for its newest task.
    """
    task = _task(cli, token)
    async with cli.open_host() as host:
        await host.pause(task.task_id)
    say(f"Paused {task.task_id} and its descendants.")


async def unpause(token: str, /, *, cli: Cli) -> None:
    """Let a paused task and its descendants go on.

    Args:
        token: A task's id, short id or run id, or a session key for its newest task.
    """
    task = _task(cli, token)
    async with cli.open_host() as host:
        after = await host.unpause(task.task_id)
    if after.paused:
        say(f"{task.task_id} stays paused, since an ancestor is.")
    else:
        say(f"Unpaused {task.task_id}." if task.pause_root else f"{task.task_id} was not paused.")


async def purge(session: str, /, *, system: bool = False, apply: bool = False, cli: Cli) -> None:
    """Count all that a session has or, with --apply, stop it and delete it for good.

    Args:
        session: The session's key.
        system: It is the key of a system owner, and not of a session.
        apply: Delete it.
    """
    owner = Owner(Scope.SYSTEM if system else Scope.SESSION, validation.name(session, "a key"))
    counts, rewrite = cli.read(lambda db: (purges.count(db, owner), purges.rewrite_due(db)))
    if not (any(counts.values()) or rewrite):
        raise NotFound(f"The {owner.scope} {owner.key} has nothing in {cli.state_dir}.")
    said = ", ".join(f"{name} {count}" for name, count in counts.items())
    if not apply:
        say(f"Would delete: {said}. Add --apply to do it.")
        return
    async with cli.open_host() as host:
        await (host.system if system else host.session)(owner.key).purge()
    say(f"Deleted: {said}.")


async def notify(token: str, policy: str, /, *, cli: Cli) -> None:
    """Change what a task announces from now on.

    Args:
        token: A task's id, short id or run id, or a session key for its newest task.
        policy: done_only, state_changes or silent.
    """
    chosen, task = NotifyPolicy(policy), _task(cli, token)
    async with cli.open_host() as host:
        updated = await host.set_notify(task.task_id, chosen)
    say(f"Updated {updated.task_id} notify policy to {updated.notify_policy}.")


async def signal(
    token: str, name: str, value: str = "null", /, *, key: str | None = None, cli: Cli
) -> None:
    """Send a signal to a task by name. For a question, `creche answer` is easier.

    Args:
        token: A task's id, short id or run id, or a session key for its task that waits for this.
        name: The name that the task waits for, now or later.
        value: JSON, such as true, 3 or '"some text"'.
        key: However often it is sent under this key, the task gets it once.
    """
    try:
        parsed = json.loads(value)
    except RecursionError:
        raise InvalidInput("the signal's value is nested too deeply") from None
    except ValueError as error:
        raise InvalidInput(
            f"the signal's value is not JSON ({error}); "
            "write true or false in lower case, and text in two sets of quotes: '\"yes\"'; "
            "or use `creche answer`, which takes a plain yes"
        ) from None
    name = validation.name(name, "a signal's name")

    def query(db: Source) -> tuple[TaskRow, list[str]]:
        task_named(db, token)
        task = queries.signalled(db, cli.now(), token.strip(), name, None)
        return task, [asked.name for asked in cli.waits(db, [task.task_id])[task.task_id].questions]

    task, asked = cli.read(query)
    async with cli.open_host() as host:
        await host.signal(token, name, parsed, key=key, via=VIA)
    after = cli.read(lambda db: queries.by_id(db, task.task_id))
    if key is not None and after is not None and after.signals == task.signals:
        say(f'Signal "{name}" had been sent under that key already.')
        return
    say(f'Sent signal "{name}" to {task.task_id}.')
    if asked and name.casefold() not in map(str.casefold, asked):
        warn(f'It is kept for later, and answers nothing now: the task waits for "{asked[0]}".')


async def cancel_flow(token: str, /, *, reason: str | None = None, cli: Cli) -> None:
    """Cancel a flow and all its tasks, and wait until they have stopped.

    Args:
        token: A flow's id or short id, or a session key for its newest flow.
        reason: What its tasks' records say of it.
    """
    flow = cli.read(lambda db: flow_named(db, token))
    async with cli.open_host() as host:
        result = await (await host.flow(flow.flow_id)).cancel(reason=reason)
    if not result.cancelled:
        raise Conflict(result.reason)
    say(f"Cancelled {flow.flow_id} ({flow.sync_mode}) with status {result.flow.status}.")


def _task(cli: Invocation, token: str) -> TaskRow:
    # Read without a host, since opening one would create a ledger in a mistyped directory.
    return cli.read(lambda db: task_named(db, token))
