"""``creche flow list`` and ``creche flow show``."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from creche.cli import formatting, streaming
from creche.cli.formatting import instant
from creche.cli.invocation import Cli
from creche.cli.options import checked_limit, word
from creche.cli.streaming import batches
from creche.cli.tables import Columns, LongTable, page_size
from creche.cli.terminal import plain, say, say_json
from creche.cli.tokens import flow_named
from creche.model.enums import FlowStatus
from creche.model.flows import FlowRecord
from creche.model.reports.as_json import as_json
from creche.model.reports.status import Summary
from creche.model.reports.waits import WaitReport
from creche.model.task import TaskRecord
from creche.storage import flows
from creche.storage.db.ledger import Source
from creche.storage.tasks import list_lines


def list_flows(
    *, status: str | None = None, limit: int | None = None, json: bool = False, cli: Cli
) -> None:
    """List flows, newest first.

    Args:
        status: queued, running, waiting, blocked, succeeded, failed, cancelled or lost.
        limit: The most to list. The default is a screenful for a table on a terminal, or else all.
        json: Print JSON.
    """
    wanted, most = word(FlowStatus, status), checked_limit(limit)

    page = None if most else page_size()

    def newest(db: Source, count: int | None) -> Iterator[FlowRecord]:
        return itertools.islice(flows.newest_first(db, None, wanted), count)

    def write_json(db: Source) -> None:
        shapes = (_shape(db, cli, flow) for flow in newest(db, most))
        head = {"count": sum(1 for _ in newest(db, most)), "status": wanted}
        streaming.write_json(write, head, "flows", shapes)

    def write_table(db: Source) -> None:
        table = LongTable(spare=("Controller", "Rev", "Mode", "Tasks"))
        statuses: collections.Counter[FlowStatus] = collections.Counter()
        cancelling = 0
        for listed in batches(newest(db, most or page)):
            statuses.update(flow.status for flow in listed)
            cancelling += sum(flow.cancel_requested_at is not None for flow in listed)
            table.measure(_columns(db, listed))
        total, active = statuses.total(), statuses[FlowStatus.QUEUED] + statuses[FlowStatus.RUNNING]
        write(
            f"TaskFlows: {total}\nTaskFlow pressure: {active} active · "
            f"{statuses[FlowStatus.BLOCKED]} blocked · {cancelling} cancel-requested · "
            f"{total} total\n"
        )
        table.write(write, (_columns(db, some) for some in batches(newest(db, most or page))))
        if page and len(list(newest(db, page + 1))) > page:
            write(formatting.more_than(page))

    with streaming.output() as write:
        cli.read(write_json if json else write_table)


def _columns(db: Source, listed: list[FlowRecord]) -> Columns:
    counts = list_lines.tasks_in(db, [flow.flow_id for flow in listed])
    return {
        "TaskFlow": [flow.short_id for flow in listed],
        "Mode": [flow.sync_mode for flow in listed],
        "Status": [flow.status for flow in listed],
        "Rev": [str(flow.revision) for flow in listed],
        "Controller": [flow.controller_id for flow in listed],
        "Tasks": [f"{active} active/{total} total" for active, total in counts],
        "Goal": [flow.goal for flow in listed],
    }


def show_flow(token: str, /, *, json: bool = False, cli: Cli) -> None:
    """Show one flow and its tasks.

    Args:
        token: A flow's id or short id, or a session key for its newest flow.
        json: Print JSON.
    """

    def query(db: Source) -> tuple[FlowRecord, list[TaskRecord], dict[str, WaitReport]]:
        flow = flow_named(db, token)
        tasks = [task.public() for task in flows.tasks_of(db, flow.flow_id)]
        return flow, tasks, cli.waits(db, (task.task_id for task in tasks))

    if json:
        say_json(cli.read(lambda db: _shape(db, cli, flow_named(db, token))))
        return
    flow, tasks, waits = cli.read(query)
    summary = Summary.of(tasks)
    fields = formatting.fields(
        {
            "flowId": flow.flow_id,
            "status": flow.status,
            "goal": flow.goal,
            "currentStep": flow.current_step,
            "owner": flow.owner_key,
            "notify": flow.notify_policy,
            "createdAt": instant(flow.created_at),
            "updatedAt": instant(flow.updated_at),
            "endedAt": instant(flow.ended_at),
            "tasks": f"{summary.total} total · {summary.active} active · {summary.failures} issues",
        },
        optional={
            "blocked": flow.blocked_summary or flow.blocked_task_id,
            "wait": flow.wait_json != "null" and flow.wait_json,
            "cancelRequestedAt": instant(flow.cancel_requested_at),
        },
    )
    linked = (
        plain(
            f"- {task.task_id} {task.status} {task.run_id or 'n/a'} "
            + formatting.gist(task.label or task.task, waits[task.task_id])
        )
        for task in tasks
    )
    say("TaskFlow:", *fields, "Linked tasks:" if tasks else "Linked tasks: none", *linked)


def _shape(db: Source, cli: Cli, flow: FlowRecord) -> dict[str, Any]:
    tasks = [task.public() for task in flows.tasks_of(db, flow.flow_id)]
    summary = as_json(Summary.of(tasks))
    return as_json(flow) | {"tasks": formatting.task_shapes(db, cli, tasks), "taskSummary": summary}
