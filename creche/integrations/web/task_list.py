"""The list of tasks, and the tasks that a bulk retry of it would take."""

import collections
import contextlib
import re
from typing import Any

from creche import CrecheError, Host, InvalidInput, NotFound, Status, TaskRecord
from creche.integrations.web import rows
from creche.integrations.web.parameters import Parameters
from creche.integrations.web.rows import Json

ACTIVE = (Status.QUEUED, Status.RUNNING)
FAILURES = (Status.FAILED, Status.TIMED_OUT, Status.LOST)
#: The most tasks in one bulk retry. Their ids fit in the body of a request.
BULK = 1000

_ID = re.compile(r"[0-9a-f]{8}([0-9a-f-]{28})?")
_GROUPS: dict[str, Json] = {
    "all": {},
    "active": {"status": ACTIVE},
    "failures": {"status": FAILURES},
    "blocked": {"blocked": True},
    "succeeded": {"status": Status.SUCCEEDED, "blocked": False},
}
#: For each filter in the page's address, the keyword of `Host.list`.
_FILTERS = {
    "q": "text",
    "runtime": "runtime",
    "definition": "definition",
    "session": "owner_key",
    "lane": "lane",
    "host": "host_id",
    "under": "under",
}


async def tasks(host: Host[Any], given: Parameters) -> Json:
    """``keep`` names rows that the operator is pointing at, to refresh even if they have left."""
    filters, after = _filters(given), given.get("after")
    if after is not None and await host.get(after) is None:
        raise NotFound("This page began at a task that has since been pruned.")
    found = await _named(host, filters) or await host.list(
        **filters, after=after, limit=rows.PAGE + 1
    )
    page = found[: rows.PAGE]
    left = set(given.words("keep", 2 * rows.PAGE)) - {task.task_id for task in page}
    kept = [task for task_id in left if (task := await host.get(task_id))]
    return {
        "tasks": await rows.of_tasks(host, page),
        "kept": await rows.of_tasks(host, kept),
        "more": len(found) > rows.PAGE,
    }


async def retryable(host: Host[Any], given: Parameters) -> Json:
    """What the filters match and can be retried. An attached child is left to its parent."""
    filters = _filters(given)
    if not {"status", "blocked"} & filters.keys():
        raise InvalidInput("choose failed, blocked or cancelled tasks to retry")
    chosen: list[TaskRecord] = []
    skipped, last = 0, None
    while len(chosen) <= BULK and (
        page := await host.list(**filters, oldest_first=True, after=last, limit=BULK)
    ):
        able = [task for task in page if rows.is_retryable(task) and not task.attached]
        chosen, skipped, last = chosen + able, skipped + len(page) - len(able), page[-1]
    return {
        "ids": [task.task_id for task in chosen[:BULK]],
        "kinds": collections.Counter(task.definition for task in chosen[:BULK]).most_common(10),
        "skipped": skipped,
        "more": len(chosen) > BULK,
    }


async def _named(host: Host[Any], filters: Json) -> list[TaskRecord]:
    """The task whose id is all that was searched for. A search would read the whole ledger."""
    text = filters["text"] or ""
    if _ID.fullmatch(text) and sum(value is not None for value in filters.values()) == 1:
        with contextlib.suppress(CrecheError):  # several tasks have that short id
            if (task := await host.get(text)) and task.task_id.endswith(text):
                return [task]
    return []


def _filters(given: Parameters) -> Json:
    show = (given.get("show") or "all").lower()
    filters = {keyword: given.get(name) for name, keyword in _FILTERS.items()}
    return filters | _GROUPS.get(show, {"status": show})
