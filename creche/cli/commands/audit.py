"""``creche status`` and ``creche audit``."""

from collections.abc import Sequence
from typing import Any

from creche.cli.formatting import gist, wait_keys
from creche.cli.invocation import Cli
from creche.cli.options import checked_limit, word
from creche.cli.tables import show_table
from creche.cli.terminal import plain, say, say_json
from creche.model.amounts import in_words
from creche.model.ids import SHORT
from creche.model.reports.as_json import as_json
from creche.model.reports.audit import AuditCode, AuditSummary, Finding, FindingKind, Severity
from creche.model.reports.board import span
from creche.model.reports.status import StatusReport
from creche.model.reports.waits import WaitReport
from creche.model.text import clip
from creche.storage import reports
from creche.storage.db.ledger import Source
from creche.storage.hosts import settings_left


def status(*, json: bool = False, cli: Cli) -> None:
    """Count the tasks, and name the one that matters most now.

    Args:
        json: Print JSON.
    """

    def query(db: Source) -> tuple[StatusReport, dict[str, WaitReport]]:
        report = reports.status(db, cli.now(), settings_left(db), cli.ledger)
        return report, cli.waits(db, (task.task_id for task in report.active))

    report, waits = cli.read(query)
    if json:
        shape = as_json(report)
        for task in filter(None, (*shape["active"], shape.get("focus"))):
            task |= wait_keys(waits.get(task["taskId"]))
        say_json(shape)
        return
    say(f"Tasks: {report.headline}")
    if focus := report.focus:
        said = gist(clip(focus.label or focus.task, 80), waits.get(focus.task_id))
        spent = report.task_usage.get(focus.task_id)
        used = f" · used {in_words(spent)}" if spent else ""
        say(f"Focus: {focus.short_id} {focus.status} {plain(clip(said, 200) + used)}")
    say(f"State directory: {cli.ledger.directory}")


def audit(
    *,
    severity: str | None = None,
    code: str | None = None,
    limit: int | None = None,
    json: bool = False,
    cli: Cli,
) -> None:
    """List what is wrong with tasks and flows, the worst first. Findings do not fail it.

    Args:
        severity: warn or error.
        code: One kind of finding, such as stale_running.
        limit: The most to list. The default is all.
        json: Print JSON.
    """
    level, kind, most = word(Severity, severity), word(AuditCode, code), checked_limit(limit)
    findings = cli.read(lambda db: reports.audit(db, cli.now(), settings_left(db), cli.ledger))
    matching = [f for f in findings if level in (None, f.severity) and kind in (None, f.code)]
    shown = matching[:most]
    summary, (errors, warnings) = summarised(findings), levels(findings)
    if json:
        combined = {"total": len(findings), "errors": errors, "warnings": warnings}
        say_json(
            {
                "count": len(findings),
                "filteredCount": len(matching),
                "displayed": len(shown),
                "filters": {"severity": level, "code": kind, "limit": limit},
                "summary": summary | {"combined": combined},
                "findings": list(map(as_json, shown)),
            }
        )
        return
    say(
        f"Tasks audit: {len(findings)} findings · {errors} errors · {warnings} warnings",
        f"Task findings: {summary['total']} · TaskFlow findings: {summary['taskFlows']['total']}",
    )
    if len(shown) < len(findings):
        say(f"Showing {len(shown)} of the {len(matching)} that match.")
    show_table(
        {
            "Scope": ["Task" if f.kind is FindingKind.TASK else "TaskFlow" for f in shown],
            "Severity": [f.severity for f in shown],
            "Code": [f.code for f in shown],
            "Item": [f.token[-SHORT:] for f in shown],
            "Status": [f.status for f in shown],
            "Age": [None if f.age_ms is None else span(f.age_ms) for f in shown],
            "Detail": [f.detail for f in shown],
        },
        spare=("Status", "Age"),
    )


def summarised(findings: Sequence[Finding]) -> dict[str, Any]:
    of_flows = as_json(AuditSummary.of(findings, FindingKind.TASK_FLOW))
    return as_json(AuditSummary.of(findings)) | {"taskFlows": of_flows}


def levels(findings: Sequence[Finding]) -> tuple[int, int]:
    """How many errors there are, and how many warnings."""
    errors = sum(finding.severity is Severity.ERROR for finding in findings)
    return errors, len(findings) - errors
