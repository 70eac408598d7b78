"""Tasks that run elsewhere, and that a host reports on."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

from creche.model.enums import DeliveryStatus, NotifyPolicy, Runtime, Scope, Status
from creche.model.errors import InvalidInput
from creche.model.flows import require_open
from creche.model.task import Outcome, TaskRow, from_fields
from creche.model.transitions import TRANSITIONS, End, Note, PlainData, Progress, Start, order_times
from creche.storage import flows, hosts, notices
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction
from creche.storage.tasks import after_run, finish, spawn

#: The condition of the index ``tasks_reported``.
ELSEWHERE = f"(definition IS NULL OR remote) AND {rows.IS_ACTIVE}"
_FILLED = (
    "requester_origin",
    "source_id",
    "task_kind",
    "parent_task_id",
    "agent_id",
    "requester_agent_id",
    "label",
)


class Selector(NamedTuple):
    run_id: str
    runtime: Runtime | None = None
    session_key: str | None = None


def select(tx: Transaction, selector: Selector) -> list[TaskRow]:
    """The reported tasks of one run, oldest first."""
    found = tx.run(selector.run_id)
    if selector.runtime is not None:
        found = [t for t in found if t.runtime is selector.runtime]
    if (key := selector.session_key) is not None:
        return [t for t in found if t.child_session_key == key] or [
            t for t in found if t.owner == (Scope.SESSION, key)
        ]
    if len(found) > 1 and len({(t.runtime, t.owner, t.child_session_key) for t in found}) > 1:
        raise InvalidInput(
            f"the run id {selector.run_id!r} is ambiguous: it names {len(found)} unrelated tasks; "
            "pass runtime= or session_key= as well"
        )
    return found


def create(
    tx: Transaction, draft: TaskRow, *, prefer_metadata: bool, wants_delivery: bool
) -> TaskRow:
    """Add a task, unless this repeats an earlier create."""
    if earlier := _repeated(tx, draft):
        return _merge(tx, earlier, draft, prefer_metadata, wants_delivery)
    if twin := spawn.exclusive_twin(tx, draft):
        return twin
    fields: dict[str, Any] = {"backed": hosts.can_back(tx.unflushed, draft.backing)}
    if draft.parent_flow_id is not None and not draft.heads_flow:
        if draft.scope_kind is not Scope.SESSION:
            raise InvalidInput("a system task cannot be part of a flow")
        flow = flows.owned(tx, draft.parent_flow_id, draft.owner)
        require_open(flow)
        fields["requester_origin"] = flow.requester_origin or draft.requester_origin
    parent = None if draft.parent_task_id is None else tx.task(draft.parent_task_id)
    # A parent id may be any text. Attach the child only if that task could have started it.
    if parent is not None and parent.active and _may_parent(parent, draft):
        spawn.require_wanted(parent)
        fields["attached"] = True
    order_times(draft, fields)
    record = from_fields(TaskRow, vars(draft) | fields)
    spawn.add(tx, record)
    return notices.announce_start(tx, record) if record.status is Status.RUNNING else record


def start(
    tx: Transaction, record: TaskRow, started_at: int | None, news: Progress, at: int | None
) -> TaskRow | None:
    if not record.active:
        return None
    was_queued = record.status is Status.QUEUED
    record = tx.apply(record, Start(started_at), at=at)
    if was_queued:
        record = notices.announce_start(tx, record)
    return (
        record if news.summary is news.news is None else notices.progress(tx, record, news, at=at)
    )


def progress(tx: Transaction, record: TaskRow, news: Progress, at: int | None) -> TaskRow | None:
    return notices.progress(tx, record, news, at=at) if record.active else None


def touch(tx: Transaction, record: TaskRow) -> TaskRow:
    """Update the task's last sign of life. A model's stream gives thousands, so log none."""
    record = tx.latest(record)
    return tx.adjust(
        record,
        last_event_at=max(tx.now, record.seen_at),
        gone_at=None,
        revision=record.revision + 1,
    )


def finalize(
    tx: Transaction, record: TaskRow, outcome: Outcome, at: int | None = None
) -> TaskRow | None:
    """End a task. A result that comes too late for that goes in its history."""
    record = tx.latest(record)
    if outcome.status not in TRANSITIONS[record.verdict or record.status].get(End, ()):
        finish.note_late(tx, record, outcome)
        return None
    if record.runtime is Runtime.ACP and record.active and _is_echo(tx, record, outcome):
        record = notices.mark(tx, record, DeliveryStatus.NOT_APPLICABLE)
    return after_run.end(tx, record, outcome, at=at)


def set_delivery_status(
    tx: Transaction, record: TaskRow, status: DeliveryStatus, error: str | None
) -> TaskRow:
    if status in notices.SETTLED:
        notices.withdraw(tx, record.task_id)
    record = notices.mark(tx, record, status, error)
    # The task's own error, if it has one, matters more than a delivery error.
    return tx.adjust(record, error=error) if error and record.error is None else record


def active(db: Source, *, before: int, limit: int) -> list[tuple[int, TaskRow | None]]:
    """A page of the reported tasks that no host holds, newest first, each with its cursor."""
    page = db.execute(
        f"SELECT seq FROM tasks INDEXED BY tasks_reported WHERE {ELSEWHERE}"
        " AND seq < ? ORDER BY seq DESC LIMIT ?",
        (before, limit),
    )
    return [
        (seq, next(rows.select(db, "WHERE seq = ? AND holder IS NULL", (seq,)), None))
        for (seq,) in list(page)
    ]


def using_session(db: Source, child_session_key: str) -> list[TaskRow]:
    return list(rows.select(db, "WHERE child_session_key = ?", (child_session_key,)))


def _is_echo(tx: Transaction, record: TaskRow, outcome: Outcome) -> bool:
    """Whether an older task of the same ACP run will announce this ending, so this one need not."""
    run = (record.runtime, record.owner, record.child_session_key)
    tellers = (
        twin
        for twin in tx.run(record.run_id or "")
        if (twin.runtime, twin.owner, twin.child_session_key) == run
        and twin.notify_policy is not NotifyPolicy.SILENT
        and (twin.active or twin.status is outcome.status)
    )
    return next(tellers, record).task_id != record.task_id


def _may_parent(parent: TaskRow, child: TaskRow) -> bool:
    return parent.owner == child.owner or parent.child_session_key == child.owner_key


def _repeated(tx: Transaction, draft: TaskRow) -> TaskRow | None:
    def identity(task: TaskRow) -> object:
        flow = None if task.heads_flow else task.parent_flow_id
        return task.runtime, task.owner, task.child_session_key, flow

    if draft.run_id is None or not (earlier := tx.run(draft.run_id)):
        return None
    candidates = [t for t in earlier if identity(t) == identity(draft)]
    exact = [t for t in candidates if t.task == draft.task and t.label == draft.label]
    return next(iter(exact or (candidates if draft.runtime is Runtime.ACP else ())), None)


def _merge(
    tx: Transaction,
    earlier: TaskRow,
    draft: TaskRow,
    prefer_metadata: bool,
    wants_delivery: bool,
) -> TaskRow:
    fields: dict[str, Any] = {
        name: getattr(earlier, name) or getattr(draft, name) for name in _FILLED
    }
    if prefer_metadata:
        fields.update(label=draft.label or earlier.label, task=draft.task)
    # A session's reset silences its tasks as it cancels them, and that must stand.
    if earlier.active and earlier.cancel_requested_at is None:
        if wants_delivery and earlier.delivery_status is not DeliveryStatus.DELIVERED:
            fields["delivery_status"] = DeliveryStatus.PENDING
        if earlier.notify_policy is NotifyPolicy.SILENT:
            fields["notify_policy"] = draft.notify_policy
    changed = {name: value for name, value in fields.items() if value != getattr(earlier, name)}
    return tx.apply(earlier, Note("merged", cast("PlainData", changed))) if changed else earlier
