"""The phrases that several commands print."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from creche.cli.invocation import Invocation
from creche.cli.terminal import inert, plain
from creche.model.enums import ACTIVE, Status
from creche.model.reports.status import Summary
from creche.model.reports.waits import WaitReport
from creche.storage.db.ledger import Source
from creche.storage.tasks.list_lines import TaskLine

if TYPE_CHECKING:
    from creche.model.task import TaskRecord

_EPOCH = datetime.datetime(1970, 1, 1)


def instant(milliseconds: int | None) -> str | None:
    if milliseconds is None:
        return None
    try:
        moment = _EPOCH + datetime.timedelta(milliseconds=milliseconds)
    except OverflowError:  # a reported time can be any integer
        return str(milliseconds)
    return moment.isoformat(timespec="milliseconds") + "Z"


def pressure(summary: Summary) -> str:
    queued, running = summary.by_status[Status.QUEUED], summary.by_status[Status.RUNNING]
    return f"{queued} queued · {running} running · {summary.failures} issues"


def more_than(shown: int) -> str:
    """The line under a table that was cut to a page."""
    return f"These are the newest {shown}. For more, add --limit N, or pipe it, as with | less.\n"


def gists(db: Source, cli: Invocation, tasks: Sequence[TaskLine]) -> dict[str, str]:
    """By id, each task's title, and then why it waits or else its latest news."""
    waits = cli.waits(db, (task.task_id for task in tasks if task.status in ACTIVE))
    return {task.task_id: gist(task.title, waits.get(task.task_id), task.news) for task in tasks}


def gist(title: str, waits: WaitReport | None, news: str | None = None) -> str:
    if waits is not None and waits.host_dead:
        return f"({waits.description}) {title}"  # first, where no narrow terminal cuts it off
    news = (waits and waits.description) or news
    return f"{title}: {news}" if news else title


def task_shapes(db: Source, cli: Invocation, tasks: Sequence[TaskRecord]) -> list[dict[str, Any]]:
    """The JSON of each task, with why it waits and what it has been charged."""
    # A table has no need to import these.
    from creche.model.reports.as_json import as_json
    from creche.storage import usage_reports

    waits = cli.waits(db, (task.task_id for task in tasks if task.active))
    usage = usage_reports.of_tasks(db, (task.task_id for task in tasks))
    return [
        as_json(task)
        | wait_keys(waits.get(task.task_id))
        | ({"usage": usage[task.task_id]} if task.task_id in usage else {})
        for task in tasks
    ]


def wait_keys(waits: WaitReport | None) -> dict[str, Any]:
    """The extra keys in the JSON of a task that is waiting."""
    keys = {"waiting": waits.description, "hostDead": waits.host_dead} if waits else {}
    return {key: value for key, value in keys.items() if value}


def excerpt(value: object, limit: int = 200) -> str:
    """A value as JSON on one line, cut to about ``limit`` characters."""
    text = json.dumps(value, ensure_ascii=False)
    if len(text) > limit:
        text = f"{text[:limit]}… ({len(text):,} characters)"
    return inert(text)


def fields(values: Mapping[str, object], *, optional: Mapping[str, object]) -> Iterable[str]:
    """Lines of ``name: value``. Of the ``optional`` ones, only those that have a value."""
    for name, value in {**values, **{k: v for k, v in optional.items() if v}}.items():
        yield f"{name}: {'n/a' if value is None else plain(str(value))}"
