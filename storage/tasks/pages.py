"""Find the task or flow at which a page of a listing begins."""

from __future__ import annotations

from creche.model.errors import NotFound
from creche.model.flows import FlowRecord
from creche.model.task import Owner, TaskRecord
from creche.storage.db.ledger import Source
from creche.storage.tasks import queries


def place_of(db: Source, task: str | TaskRecord, owner: Owner | None) -> tuple[int, int | None]:
    """A task's place in a listing: its time, and its row unless it has been pruned."""
    record = queries.require(db, task, owner) if isinstance(task, str) else task
    [(seq,)] = db.execute("SELECT max(seq) FROM tasks WHERE task_id = ?", (record.task_id,))
    return record.created_at, seq


def root_id(db: Source, token: str, owner: Owner | None) -> str:
    """The id of the task or, if there is none, of the flow that ``token`` names."""
    if task := queries.find(db, token, owner):
        return task.task_id
    return flow_named(db, token, owner, kind="Task or flow").flow_id


def flow_named(db: Source, token: str, owner: Owner | None, *, kind: str = "Flow") -> FlowRecord:
    if flow := queries.find_flow(db, token, owner):
        return flow
    raise NotFound(f"{kind} not found: {token}")
