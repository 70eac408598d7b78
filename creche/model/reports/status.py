"""The status report: counts over the whole ledger, and the tasks that matter now."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import final

import attrs

from creche.model.amounts import in_words
from creche.model.enums import ACTIVE, FAILURES, Runtime, Status
from creche.model.reports.audit import AuditSummary
from creche.model.task import TaskRecord

#: The most active tasks, and the most recent ones, that a `StatusReport` lists.
LISTED = 20


@final
@attrs.frozen(kw_only=True)
class Summary:
    total: int
    active: int
    terminal: int
    #: Failed, timed out or lost.
    failures: int
    by_status: Mapping[Status, int]
    by_runtime: Mapping[Runtime, int]
    #: Those of the succeeded that have no result, and need someone to follow up.
    blocked: int = 0

    @classmethod
    def of(cls, tasks: Iterable[TaskRecord]) -> Summary:
        tasks = list(tasks)
        blocked = sum(task.status is Status.SUCCEEDED and not task.has_result for task in tasks)
        return tally(((task.status, task.runtime, 1) for task in tasks), blocked)


def tally(counts: Iterable[tuple[Status, Runtime, int]], blocked: int = 0) -> Summary:
    by_status, by_runtime = dict.fromkeys(Status, 0), dict.fromkeys(Runtime, 0)
    for status, runtime, count in counts:
        by_status[status] += count
        by_runtime[runtime] += count
    total, active = sum(by_status.values()), sum(by_status[status] for status in ACTIVE)
    return Summary(
        total=total,
        active=active,
        terminal=total - active,
        failures=sum(by_status[status] for status in FAILURES),
        by_status=by_status,
        by_runtime=by_runtime,
        blocked=blocked,
    )


@final
@attrs.frozen(kw_only=True)
class StatusReport:
    """The counts of a whole ledger, and the few tasks that matter now."""

    summary: Summary
    #: Of the findings about tasks.
    audit: AuditSummary
    #: Lost tasks that are within their retention, and so are only warnings.
    retained_lost: int
    #: The newest active tasks, and the newest that have just ended: up to 20 of each.
    active: tuple[TaskRecord, ...]
    recent: tuple[TaskRecord, ...]
    #: The one task to mention. A recent failure is that only when nothing is active.
    focus: TaskRecord | None
    #: What all sessions have been charged, by unit.
    usage: Mapping[str, float] = attrs.field(factory=dict)
    #: By id, the same for those of the tasks above that have been charged, with their descendants.
    task_usage: Mapping[str, Mapping[str, float]] = attrs.field(factory=dict)

    @property
    def issues(self) -> int:
        return self.summary.failures - self.retained_lost

    @property
    def headline(self) -> str:
        """The counts on one line, leaving `retained_lost` out of the issues and the warnings."""
        summary, errors = self.summary, self.audit.errors
        warnings = self.audit.warnings - self.retained_lost
        found = f"{_count(errors, 'error')} · {warnings} warn" if errors or warnings else "clean"
        spent = f" · used {in_words(self.usage)}" if self.usage else ""
        return (
            f"{summary.active} active · {summary.by_status[Status.QUEUED]} queued · "
            f"{summary.by_status[Status.RUNNING]} running · {_count(self.issues, 'issue')} · "
            f"audit {found} · {summary.total} tracked{spent}"
        )


def report(
    summary: Summary, audit: AuditSummary, retained_lost: int, current: Iterable[TaskRecord]
) -> StatusReport:
    """``current`` holds active tasks and those that have just ended, in any order."""
    tasks = sorted(current, key=lambda task: (task.created_at, task.task_id), reverse=True)
    active = [task for task in tasks if task.active]
    recent = [task for task in tasks if not task.active]
    failed = [task for task in recent if task.status in FAILURES]
    return StatusReport(
        summary=summary,
        audit=audit,
        retained_lost=retained_lost,
        active=tuple(active[:LISTED]),
        recent=tuple(recent[:LISTED]),
        focus=next(iter(active or failed or recent), None),
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
