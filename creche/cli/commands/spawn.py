"""``creche spawn``."""

import sys
from typing import Annotated

from cyclopts import Parameter

import creche
from creche.cli.commands.budgets import parse_caps
from creche.cli.commands.run import OWNER, TIMED_OUT, failure
from creche.cli.invocation import Cli
from creche.cli.options import seconds
from creche.cli.terminal import say, say_json, warn
from creche.cli.typed_times import moment
from creche.model.values.json_text import parse
from creche.storage import hosts
from creche.storage.db.read_only import is_alive
from creche.storage.tasks import queries


def spawn(
    name: str,
    arguments: Annotated[str, Parameter(allow_leading_hyphen=True)] = "{}",
    /,
    *,
    session: str | None = None,
    key: str | None = None,
    exclusive: str | None = None,
    at: str | None = None,
    delay: str | None = None,
    debounce: str | None = None,
    label: str | None = None,
    lane: str | None = None,
    priority: int = 0,
    notify: str | None = None,
    timeout: str | None = None,
    budget: list[str] | None = None,
    wait: bool = False,
    json: bool = False,
    cli: Cli,
) -> int:
    """Queue a task for `creche serve` or any other host, and print its id.

    Args:
        name: The name of its definition.
        arguments: A JSON object of its arguments by name, or - to read that from stdin.
        session: The session that owns it. The default is the system owner "cli".
        key: Spawning the same call under the same key again gives the same task.
        exclusive: While its owner has an active task of this kind, give that one.
        at: Start no sooner than this: '2030-01-31 09:00 Europe/Oslo', or 'tomorrow 9am local'.
        delay: Start no sooner than this long from now: seconds, or as in 90s, 5m, 1h30m.
        debounce: Start once no call has come under the --key for this long, with the last one.
        label: A title for lists.
        lane: In place of the definition's.
        priority: Among queued tasks, the higher starts first.
        notify: done_only, state_changes or silent.
        timeout: In place of the definition's: seconds, or as in 90s, 5m, 2h.
        budget: The most that it and its descendants may be charged, as in usd=5. Repeat for more.
        wait: Wait for it to end, and print its result as JSON. Ctrl-C leaves it running.
        json: Print its record as JSON, in place of the id or the result.
    """
    text = sys.stdin.read() if arguments == "-" else arguments
    given = parse(text, f"the input of {name}")
    if not isinstance(given, dict):
        raise creche.InvalidInput("""give the arguments by name, as in '{"topic": "bees"}'""")
    with creche.Client(cli.state_dir) as client:
        owner = client.system(OWNER) if session is None else client.session(session)
        handle = owner.spawn(
            name,
            given,
            key=key,
            exclusive=exclusive,
            at=None if at is None else moment(at, "--at", cli.now()),
            delay=None if delay is None else seconds(delay, "--delay", allow_zero=True),
            debounce=None if debounce is None else seconds(debounce, "--debounce", allow_zero=True),
            label=label,
            lane=lane,
            priority=priority,
            notify=notify,
            timeout=None if timeout is None else seconds(timeout, "--timeout"),
            budget={u: n for u, n in parse_caps(*budget or ()).items() if n is not None},
        )
        record = cli.read(lambda db: queries.require(db, handle.id)).public()
        if record.active and not any(
            record.definition in host.definitions and is_alive(cli.ledger, host)
            for host in cli.read(hosts.registered)
        ):
            warn(f"No open host has {record.definition}, so task {record.short_id} waits for one.")
        if wait:
            record = handle.wait()
        if json:
            say_json(creche.as_json(record))
        elif not wait:
            say(record.task_id)
        elif record.has_result:
            say_json(handle.result_json())
    if not wait or record.has_result:
        return 0
    warn(str(failure(record)))
    return TIMED_OUT if record.status is creche.Status.TIMED_OUT else 1
