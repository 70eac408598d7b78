"""``creche list``. It imports little, since most of its time goes on starting up."""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from creche.cli import formatting, streaming
from creche.cli.invocation import Cli
from creche.cli.options import checked_limit, word
from creche.cli.streaming import Write, batches
from creche.cli.tables import Columns, LongTable, page_size
from creche.model.enums import Runtime, Status
from creche.model.ids import SHORT
from creche.model.reports.status import tally
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.tasks import list_lines
from creche.storage.tasks.list_filters import Filter


def list_tasks(
    *,
    status: str | None = None,
    runtime: str | None = None,
    limit: int | None = None,
    json: bool = False,
    cli: Cli,
) -> None:
    """List tasks, newest first.

    Args:
        status: queued, running, succeeded, failed, timed_out, cancelled or lost.
        runtime: subagent, acp, cli or cron.
        limit: The most to list. The default is a screenful for a table on a terminal, or else all.
        json: Print JSON.
    """
    which = Filter(status=word(Status, status), runtime=word(Runtime, runtime))
    show, most = _write_json if json else _write_table, checked_limit(limit)
    with streaming.output() as write:
        cli.read(functools.partial(show, write, cli, which, most))


def _write_json(write: Write, cli: Cli, which: Filter, most: int | None, db: Source) -> None:
    def shapes() -> Iterator[dict[str, Any]]:
        for tasks in batches(itertools.islice(rows.select_public(db, *which.clauses()), most)):
            yield from formatting.task_shapes(db, cli, tasks)

    count = sum(1 for _ in list_lines.each(db, which, most))
    head = {"count": count, "runtime": which.runtime, "status": which.status}
    streaming.write_json(write, head, "tasks", shapes())


def _write_table(write: Write, cli: Cli, which: Filter, most: int | None, db: Source) -> None:
    def columns(tasks: list[list_lines.TaskLine]) -> Columns:
        gists = formatting.gists(db, cli, tasks)
        return {
            "Task": [task.task_id[-SHORT:] for task in tasks],
            "Kind": [task.runtime for task in tasks],
            "Status": [task.terminal_outcome or task.status for task in tasks],
            "Delivery": [task.delivery_status for task in tasks],
            "Run": [task.run_id for task in tasks],
            "Child Session": [task.child_session_key for task in tasks],
            "Summary": [gists[task.task_id] for task in tasks],
        }

    page = None if most else page_size()
    table = LongTable(spare=("Child Session", "Run", "Delivery", "Kind"))
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for tasks in batches(list_lines.each(db, which, most or page)):
        counts.update((task.status, task.runtime) for task in tasks)
        table.measure(columns(tasks))
    if counts.total() == page:
        summary = tally(list_lines.tallies(db, which))
    else:
        summary = tally((Status(s), Runtime(r), n) for (s, r), n in counts.items())
    write(f"Background tasks: {summary.total}\nTask pressure: {formatting.pressure(summary)}\n")
    table.write(write, map(columns, batches(list_lines.each(db, which, most or page))))
    if page and summary.total > page:
        write(formatting.more_than(page))
