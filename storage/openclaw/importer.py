"""Bring OpenClaw's tasks and flows into a ledger.

Only a row in ``notices`` is ever sent, and an import makes none: whatever a task's delivery
status says, its old notice stays unsent.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import attrs

from creche.model import openclaw_rows as meaning
from creche.model.enums import SyncMode
from creche.model.errors import InvalidInput
from creche.model.flows import FlowRecord
from creche.model.settings import Settings
from creche.model.task import TaskRow
from creche.storage import flows, hosts
from creche.storage.db import rows
from creche.storage.db.ledger import Ledger
from creche.storage.db.transaction import Transaction
from creche.storage.db.writer import Writer
from creche.storage.lanes import Lanes
from creche.storage.openclaw import files

R = TypeVar("R", TaskRow, FlowRecord)

_IMPORTED = "imported"
_MOVED_ON = "it has changed in OpenClaw since an earlier import, and the ledger's was kept"


@attrs.define
class ImportReport:
    #: Added, or brought up to date.
    tasks: int = 0
    flows: int = 0
    #: Tasks and flows that an earlier import took.
    present: int = 0
    #: Each row, field or column that was not taken, and why.
    refused: list[str] = attrs.field(factory=list)


def import_openclaw(source: Path, state_dir: Path, *, clock: Callable[[], int]) -> ImportReport:
    """Take every row that makes sense, in one commit. This blocks, and needs no host."""
    report = ImportReport()
    found = _Found(report.refused)
    for store in files.read(source):
        found.add(store)
    tasks, managed = found.linked()

    def write(tx: Transaction) -> None:
        for flow in managed:
            _save_flow(tx, flow, report)
        for task in tasks:
            _save_task(tx, task, report)

    settings = Settings()
    ledger = Ledger(state_dir, busy_timeout=settings.busy_timeout)
    lanes = Lanes("import", {}, remote=(), serves=None, session_slots=None, definitions=())
    with contextlib.closing(Writer(ledger, settings=settings, lanes=lanes, clock=clock)) as writer:
        writer.commit([write]).results[0].unwrap()
    return report


class _Found:
    """The records of all of OpenClaw's files."""

    def __init__(self, refused: list[str]) -> None:
        self._refused = refused
        self._tasks: dict[str, TaskRow] = {}
        self._flows: dict[str, FlowRecord] = {}
        #: The flows that any task row names, including rows that were refused.
        self._named: set[object] = set()

    def add(self, store: files.Store) -> None:
        self._refused += [
            f"the column {column} in {store.path.name}: creche does not know it"
            for column in store.unknown
        ]
        deliveries = {row.get("task_id"): row for row in store.deliveries}
        for row in store.tasks:
            self._named.add(row.get("parent_flow_id"))
            with self._naming(f"task {row.get('task_id')} in {store.path.name}") as subject:
                task = meaning.task_of(row, legacy=store.legacy)
                delivery = deliveries.get(row["task_id"], {})
                with self._naming(f"the origin of {subject}"):
                    task = attrs.evolve(
                        task,
                        requester_origin=meaning.origin_of(delivery),
                        last_notified_event_at=meaning.moment(delivery, "last_notified_event_at"),
                    )
                with self._naming(f"the detail of {subject}"):
                    task = attrs.evolve(task, detail_json=meaning.detail_of(row))
                _keep(self._tasks, task.task_id, task)
        for row in store.flows:
            with self._naming(f"flow {row.get('flow_id')} in {store.path.name}") as subject:
                flow = meaning.flow_of(row)
                with self._naming(f"the origin of {subject}"):
                    flow = attrs.evolve(flow, requester_origin=meaning.origin_of(row))
                _keep(self._flows, flow.flow_id, flow)

    def linked(self) -> tuple[list[TaskRow], list[FlowRecord]]:
        """The tasks, and the flows that need a row, each in the order that breaks ties in age."""
        by_flow = collections.defaultdict(list)
        for task in self._tasks.values():
            by_flow[task.parent_flow_id].append(task)
        managed = []
        for flow_id, flow in self._flows.items():
            mirrored = flow.sync_mode is SyncMode.TASK_MIRRORED
            if mirrored and not by_flow[flow_id] and flow_id in self._named:
                self._refused.append(f"flow {flow_id}: it mirrors a task that was not taken")
                continue
            row, by_flow[flow_id] = meaning.link(flow, by_flow[flow_id])
            managed += [row] if row else []
        tasks = [task for members in by_flow.values() for task in members]
        return (
            sorted(tasks, key=lambda task: (task.created_at, task.task_id)),
            sorted(managed, key=lambda flow: (flow.created_at, flow.flow_id)),
        )

    @contextlib.contextmanager
    def _naming(self, subject: str) -> Iterator[str]:
        try:
            yield subject
        except InvalidInput as error:
            self._refused.append(f"{subject}: {error}")


def _keep(found: dict[str, R], key: str, record: R) -> None:
    if found.setdefault(key, record) != record:
        raise InvalidInput("a different row has the same id, and was taken instead")


def _save_flow(tx: Transaction, flow: FlowRecord, report: ImportReport) -> None:
    known = flows.get(tx, flow.flow_id)
    if _first_sight(tx, "flow", flow.flow_id) and known is None:
        flows.save(tx, flow)
        report.flows += 1
    elif known is not None and flow.updated_at > known.updated_at:
        # A flow has no history, so we cannot tell whether the ledger's copy has changed too.
        report.refused.append(f"flow {flow.flow_id}: {_MOVED_ON}")
    else:
        report.present += 1


def _save_task(tx: Transaction, task: TaskRow, report: ImportReport) -> None:
    known, new = tx.task(task.task_id), _first_sight(tx, "task", task.task_id)
    if task.active and hosts.can_back(tx, task.backing):
        task = attrs.evolve(task, backed=True)
    if new if known is None else _supersedes(tx, task, known):
        if known is not None:
            tx.remove(known)
        if task.heads_flow:
            _first_sight(tx, "flow", task.parent_flow_id)
        tx.add(task, _IMPORTED)
        report.tasks += 1
        report.flows += task.heads_flow
    elif known is not None and _is_ahead(task, known):
        report.refused.append(f"task {task.task_id}: {_MOVED_ON}")
    else:
        report.present += 1 + task.heads_flow


def _first_sight(tx: Transaction, kind: str, key: str | None) -> bool:
    """Record an id, and say if it is new. A task that was pruned must not be imported again."""
    return bool(tx.write("INSERT OR IGNORE INTO imported VALUES (?, ?) RETURNING 1", (kind, key)))


def _is_ahead(task: TaskRow, known: TaskRow) -> bool:
    return task.seen_at > known.seen_at or not (task.active or task.status is known.status)


def _supersedes(tx: Transaction, task: TaskRow, known: TaskRow) -> bool:
    """Whether OpenClaw's row has changed since an earlier import, and the ledger's has not."""
    changes = "SELECT 1 FROM history WHERE task_id = ? AND kind != ?"
    return (
        task.seen_at >= known.seen_at
        and attrs.evolve(task, backed=known.backed) != known
        and not known.open_children
        and not rows.exists(tx, changes, (task.task_id, _IMPORTED))
    )
