"""Read and write flows.

A managed flow is a row. A one-task flow is derived from the task that heads it, and takes
the id of its first task, so that the commonest task needs no entry in the index of flows.
"""

from __future__ import annotations

import heapq
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from creche.model.enums import FlowStatus, NotifyPolicy, Scope
from creche.model.errors import Conflict, NotFound
from creche.model.flows import FlowRecord, advanced, mirror, require_open
from creche.model.task import Owner, TaskRow
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction

logger = logging.getLogger("creche")

_FIELDS = [field.name for field in attrs.fields(FlowRecord) if field.name != "sync_mode"]
_SAVE = f"""
    INSERT INTO flows ({", ".join(_FIELDS)}) VALUES ({", ".join("?" * len(_FIELDS))})
    ON CONFLICT (flow_id) DO UPDATE SET {", ".join(f"{f} = excluded.{f}" for f in _FIELDS)}
"""
_pack = rows.packer(_FIELDS)
_LINKED = "parent_flow_id = ?1 AND parent_flow_id != task_id"
_MEMBER = f"({_LINKED} OR task_id = ?1 AND parent_flow_id = task_id)"
# For a flow status with no task status of the same meaning, the tasks whose flows may have it.
_HEADS = {
    FlowStatus.SUCCEEDED: "status = 'succeeded'",
    FlowStatus.BLOCKED: "terminal_outcome = 'blocked'",
    FlowStatus.FAILED: "status IN ('failed', 'timed_out') AND status != 'succeeded'",
    FlowStatus.CANCELLED: "(status = 'cancelled' OR terminal_outcome = 'blocked')",
}


def save(tx: Transaction, flow: FlowRecord) -> FlowRecord:
    tx.write(_SAVE, _pack(attrs.asdict(flow, recurse=False)))
    return flow


def update(
    tx: Transaction, flow_id: str, owner: Owner, expected_revision: int | None, **changes: Any
) -> FlowRecord:
    """Change a managed flow that is open, if it is still at ``expected_revision``."""
    flow = owned(tx, flow_id, owner)
    require_open(flow)
    if expected_revision not in (None, flow.revision):
        raise Conflict(
            f"flow {flow.short_id} is at revision {flow.revision}, not {expected_revision}; "
            "get it again and decide afresh"
        )
    return save(tx, advanced(flow, tx.now, **changes))


def close_if_cancelled(tx: Transaction, flow_id: str) -> bool:
    """Close a managed flow that is being cancelled, if none of its tasks is left."""
    flow = managed(tx, flow_id)
    if flow is None or flow.cancel_requested_at is None or flow.closed:
        return False
    if has_active_tasks(tx, flow_id):
        return False
    save(tx, advanced(flow, tx.now, status=FlowStatus.CANCELLED))
    return True


def select(db: Source, clauses: str, bindings: Sequence[Any] = ()) -> Iterator[FlowRecord]:
    """The managed flows that ``clauses`` pick. A row that makes no sense is passed over."""
    for row in db.execute(f"SELECT {', '.join(_FIELDS)} FROM flows {clauses}", bindings):
        fields = dict(zip(_FIELDS, row, strict=True))
        try:
            fields["status"] = FlowStatus(fields["status"])
            fields["notify_policy"] = NotifyPolicy(fields["notify_policy"])
            fields["requester_origin"] = rows.origin_of(fields["requester_origin"])
        except (TypeError, ValueError) as error:
            logger.warning("flow %s cannot be read: %s", fields["flow_id"], error)
        else:
            yield FlowRecord(**fields)


def managed(db: Source, flow_id: str) -> FlowRecord | None:
    return next(select(db, "WHERE flow_id = ?", (flow_id,)), None)


def get(db: Source, flow_id: str) -> FlowRecord | None:
    heads = rows.select(db, f"WHERE {_MEMBER} AND heads_flow", (flow_id,))
    found = managed(db.unflushed if isinstance(db, Transaction) else db, flow_id)
    return found or next(map(mirror, heads), None)


def owned(db: Source, flow_id: str, owner: Owner) -> FlowRecord:
    flow = get(db, flow_id)
    if flow is None or owner != (Scope.SESSION, flow.owner_key):
        raise NotFound(f"{owner.key!r} has no flow {flow_id}; it may have been pruned")
    return flow


def newest_first(
    db: Source,
    owner_key: str | None = None,
    status: FlowStatus | None = None,
    *,
    only_managed: bool = False,
    after: FlowRecord | None = None,
) -> Iterator[FlowRecord]:
    """Flows of both kinds: one owner's, or all."""
    whose, bindings = ("TRUE", ()) if owner_key is None else ("owner_key = ?", (owner_key,))
    row = head = "TRUE"
    if status is not None:
        row = f"status = '{status}'"
        head = _HEADS.get(status, f"{row} AND status != 'succeeded'")  # as its index has it
    if only_managed:
        head = "0"
    if after is not None:
        whose += f" AND created_at <= {after.created_at:d}"
    order = "ORDER BY created_at DESC, seq DESC"
    found = heapq.merge(
        select(db, f"WHERE {whose} AND {row} {order}", bindings),
        map(mirror, rows.select(db, f"WHERE {whose} AND heads_flow AND {head} {order}", bindings)),
        key=lambda flow: (flow.created_at, flow.flow_id),
        reverse=True,
    )
    return (
        flow
        for flow in found
        if status in (None, flow.status)
        and (after is None or (flow.created_at, flow.flow_id) < (after.created_at, after.flow_id))
    )


def tasks_of(
    db: Source,
    flow_id: str,
    *,
    oldest_first: bool = False,
    limit: int | None = None,
) -> list[TaskRow]:
    """A flow's tasks, by default newest first."""
    way = "ASC" if oldest_first else "DESC"
    clauses = f"WHERE {_MEMBER} ORDER BY +created_at {way}, +seq {way} LIMIT ?2"
    return list(rows.select(db, clauses, (flow_id, -1 if limit is None else limit)))


def active_tasks(tx: Transaction, flow_id: str) -> list[TaskRow]:
    """Oldest first."""
    return tx.tasks(f"WHERE {_MEMBER} AND {rows.IS_ACTIVE} ORDER BY +seq", (flow_id,))


def has_active_tasks(db: Source, managed_flow_id: str) -> bool:
    return rows.exists(
        db,
        f"SELECT 1 FROM tasks WHERE {_LINKED} AND status IN ('queued', 'running')",
        (managed_flow_id,),
    )
