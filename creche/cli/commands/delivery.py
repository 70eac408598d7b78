"""``creche undelivered``, ``creche redeliver`` and ``creche dismiss``."""

import functools
from collections.abc import Sequence
from typing import Literal

from creche.cli.invocation import Cli, Invocation
from creche.cli.options import checked_limit
from creche.cli.tables import show_table
from creche.cli.terminal import say, say_json, warn
from creche.cli.tokens import task_named
from creche.model import validation
from creche.model.enums import DeliveryStatus
from creche.model.errors import Conflict, InvalidInput, NotFound
from creche.model.notices import Undelivered
from creche.model.reports.as_json import as_json
from creche.model.reports.board import span
from creche.storage.undelivered import page

_DONE = {
    DeliveryStatus.PENDING: "Queued the final notice of {}, for a host that has its channel.",
    DeliveryStatus.SESSION_QUEUED: "Put the final notice of {} in its session's inbox.",
    DeliveryStatus.DISMISSED: "Dismissed the final notice of {}.",
}


def undelivered(*, after: int = 0, limit: int = 100, json: bool = False, cli: Cli) -> None:
    """List the notices that a channel has yet to take, oldest first, with why and the next try.

    Args:
        after: Go on from this cursor, which the page before gives.
        limit: The most to list.
        json: Print JSON.
    """
    now, most = cli.now(), checked_limit(limit) or limit
    after = validation.integer(after, "--after", least=0)
    found = cli.read(functools.partial(page, now=now, owner=None, after=after, limit=most + 1))
    shown = found[:most]
    cursor = shown[-1].cursor if len(found) > most else None
    if json:
        more = {} if cursor is None else {"next": cursor}
        say_json({"count": len(shown), "notices": list(map(as_json, shown)), **more})
        return
    say(f"Undelivered notices: {len(shown)}")
    show_table(
        {
            "Task": [each.task_id[-8:] for each in shown],
            "Kind": [each.kind for each in shown],
            "To": [each.origin and f"{each.origin.channel}:{each.origin.to}" for each in shown],
            "Tries": [str(each.tries) for each in shown],
            "Next try": [_next_try(each, now) for each in shown],
            "Why": [each.why for each in shown],
        },
        spare=("Kind", "To"),
    )
    if cursor is not None:
        say(f"There are more: creche undelivered --after {cursor}")


def _next_try(notice: Undelivered, now: int) -> str:
    if notice.next_try_at is None:
        return "-"
    return f"in {span(notice.next_try_at - now)}" if notice.next_try_at > now else "now"


async def redeliver(*tokens: str, cli: Cli) -> int:
    """Send the final notice of each task again. The tasks themselves do not run again.

    Args:
        tokens: Each is a task's id, short id or run id, or a session key for its newest task.
    """
    return await _for_each(cli, tokens, "redeliver")


async def dismiss(*tokens: str, cli: Cli) -> int:
    """Drop the undelivered notices of each task that has ended. `creche redeliver` takes it back.

    Args:
        tokens: Each is a task's id, short id or run id, or a session key for its newest task.
    """
    return await _for_each(cli, tokens, "dismiss")


async def _for_each(
    cli: Invocation, tokens: Sequence[str], verb: Literal["redeliver", "dismiss"]
) -> int:
    """A mistyped token changes nothing. A task that is refused does not stop the others."""
    if not tokens:
        raise InvalidInput(f"name the tasks to {verb}; `creche undelivered` lists them")
    task_ids = cli.read(lambda db: dict.fromkeys(task_named(db, t).task_id for t in tokens))
    code = 0
    async with cli.open_host() as host:
        act = host.redeliver if verb == "redeliver" else host.dismiss
        for task_id in task_ids:
            try:
                say(_DONE[(await act(task_id)).delivery_status].format(task_id))
            except (Conflict, NotFound) as error:
                warn(str(error))
                code = 1
    return code
