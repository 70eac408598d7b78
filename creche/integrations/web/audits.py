"""The audit's page. The audit reads every task, so that of a large ledger is run once and kept."""

import collections
import time
from typing import Any, NamedTuple

from starlette.concurrency import run_in_threadpool

from creche import Conflict, Finding, Host
from creche.integrations.web import rows
from creche.integrations.web.parameters import Parameters
from creche.integrations.web.rows import Json

#: The most tasks in a ledger whose audit is run afresh for each request.
_SMALL_LEDGER = 10_000


class FindingRow(NamedTuple):
    id: str
    severity: str
    code: str
    title: str | None
    detail: str | None


class AuditRun(NamedTuple):
    #: When it began, in epoch milliseconds.
    at: int
    #: The findings of each code, and under ``None`` all of them.
    findings: dict[str | None, list[FindingRow]]


class Audits:
    def __init__(self) -> None:
        self._kept: AuditRun | None = None
        self._running = False

    async def audit(self, host: Host[Any], given: Parameters) -> Json:
        large = (await host.summary()).total > _SMALL_LEDGER
        head = {"large": large, "running": self._running}
        if (run := self._kept if large else await _run(host)) is None:
            return head | {"at": None, "codes": [], "findings": [], "more": False}
        start, chosen = given.number("start") or 0, run.findings.get(given.get("code"), [])
        return head | {
            "at": run.at,
            "codes": [[code, len(found)] for code, found in run.findings.items() if code],
            "findings": [row._asdict() for row in chosen[start : start + rows.PAGE]],
            "more": len(chosen) > start + rows.PAGE,
        }

    async def run_audit(self, host: Host[Any], given: Parameters) -> Json:
        if self._running:
            raise Conflict("The audit is running already.")
        self._running = True
        try:
            self._kept = await _run(host)
        finally:
            self._running = False
        return {"said": "The audit is done."}


async def _run(host: Host[Any]) -> AuditRun:
    began = time.time_ns() // 1_000_000
    return AuditRun(began, await run_in_threadpool(_by_code, await host.audit()))


def _by_code(findings: list[Finding]) -> dict[str | None, list[FindingRow]]:
    found: dict[str | None, list[FindingRow]] = collections.defaultdict(list)
    for each in findings:
        title = rows.title(it) if (it := each.task or each.flow) else each.token
        row = FindingRow(each.token, each.severity, each.code, title, rows.clip(each.detail, 500))
        found[None].append(row)
        found[each.code].append(row)
    return found
