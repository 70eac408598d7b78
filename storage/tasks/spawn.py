"""Spawn a task: add its row, or find the one that has its key or its exclusive kind."""

from __future__ import annotations

from collections.abc import Callable

from creche.model.enums import Status, Waiting
from creche.model.errors import Conflict
from creche.model.flows import require_open
from creche.model.task import TaskRow, from_fields
from creche.storage import accounts, definitions, flows
from creche.storage.db import rows
from creche.storage.db.transaction import RunStart, Transaction
from creche.storage.lanes import CLIENT
from creche.storage.tasks import controls, later_starts, payloads

#: Whether stored arguments mean the same as those of the call in hand.
Same = Callable[[str], bool]

_OWNED = "WHERE scope_kind = ? AND owner_key = ?"


def spawn(tx: Transaction, draft: TaskRow, arguments: str, same: Same) -> TaskRow:
    """Queue or start a supervised task, unless its key or its exclusive kind finds one."""
    if twin := _keyed_twin(tx, draft, same) or exclusive_twin(tx, draft):
        return twin
    if draft.defaults_due is not None:
        draft = definitions.with_defaults(tx, draft)
    if draft.parent_flow_id is not None and not draft.heads_flow and not draft.attached:
        require_open(flows.owned(tx, draft.parent_flow_id, draft.owner))
    if draft.debounce is not None and (
        gathering := later_starts.join_burst(tx, _awaiting_start(tx, draft), arguments)
    ):
        if draft.budget is not None:
            controls.set_budget(tx, gathering, accounts.from_text(draft.budget))
        return gathering
    return enqueue(tx, draft, arguments)


def spawn_child(
    tx: Transaction, parent: TaskRow, draft: TaskRow, make: Callable[[], TaskRow]
) -> TaskRow:
    """The child that ``make`` spawns or finds for a running task."""
    require_wanted(parent)
    if draft.attached:
        for ahead in later_starts.sharing_key(tx, draft):
            _require_outside_lineage(tx, ahead, parent)
    # This may be a second try, after a commit that was wrongly reported to have failed.
    child = tx.task(draft.task_id) or make()
    if draft.attached and child.task_id != draft.task_id:
        _require_outside_lineage(tx, child, parent)
    return child


def enqueue(tx: Transaction, draft: TaskRow, arguments: str) -> TaskRow:
    """Add a new task, and start it in this commit if its lane has a free slot."""
    admitted = False
    if draft.parent_task_id or draft.retry_of or draft.budget:
        draft = controls.inherit(tx, draft)
    if draft.start_at is not None and later_starts.must_wait(tx, draft):
        draft = _awaiting_start(tx, draft)
    elif draft.paused:
        draft = _held(tx, draft, {"waiting_on": Waiting.PAUSE})
    elif draft.remote or draft.lane in tx.lanes.remote:
        draft = from_fields(TaskRow, vars(draft) | {"remote": True, "backed": True})
    # A retry is always queued: this host may lack its definition, and its journal is not copied
    # yet.
    elif not (admitted := draft.retry_of is None and tx.lanes.admits(draft)):
        draft = from_fields(
            TaskRow, vars(draft) | {"waiting_on": Waiting.LANE, "queued_by": tx.host}
        )
    add(tx, draft)
    payloads.put(tx, draft.task_id, payloads.ARGUMENTS, arguments)
    return tx.lanes.start(tx, draft, RunStart(arguments)) if admitted else draft


def _awaiting_start(tx: Transaction, draft: TaskRow) -> TaskRow:
    return _held(tx, draft, {"waiting_on": Waiting.START, "wake_at": draft.start_at})


def _held(tx: Transaction, draft: TaskRow, waiting: dict[str, object]) -> TaskRow:
    """A task of a remote lane waits here too, and is then routed as if a client had queued it."""
    remote = draft.remote or draft.lane in tx.lanes.remote
    return from_fields(
        TaskRow,
        vars(draft) | waiting | {"remote": False, "queued_by": CLIENT if remote else tx.host},
    )


def add(tx: Transaction, record: TaskRow) -> None:
    tx.add(record)
    if record.attached:
        assert record.parent_task_id is not None
        parent = tx.task(record.parent_task_id)
        assert parent is not None
        tx.adjust(parent, open_children=parent.open_children + 1)


def require_wanted(parent: TaskRow) -> None:
    """Refuse a new child of a task that is being stopped, since no cancel would reach it."""
    if parent.cancel_requested_at is not None or parent.verdict not in (None, Status.SUCCEEDED):
        raise Conflict(f"task {parent.short_id} is being stopped, so it can have no new child")


def exclusive_twin(tx: Transaction, draft: TaskRow) -> TaskRow | None:
    """The owner's active task of the same exclusive kind, if there is one."""
    if draft.exclusive is None:
        return None
    clauses = f"{_OWNED} AND exclusive = ? AND ended_at IS NULL"
    return next(rows.select(tx, clauses, (*draft.owner, draft.exclusive)), None)


def _require_outside_lineage(tx: Transaction, twin: TaskRow, parent: TaskRow) -> None:
    """Refuse, in place of a child, a task that cannot end before ``parent`` does."""
    task: TaskRow | None = parent
    while task is not None:
        if task.task_id == twin.task_id:
            raise Conflict(
                f"the child's key or exclusive kind is that of task {twin.short_id}, which is this "
                "task or an ancestor, and so could never be waited for; give the child another"
            )
        task = tx.task(task.parent_task_id) if task.attached else None


def _keyed_twin(tx: Transaction, draft: TaskRow, same: Same) -> TaskRow | None:
    if draft.key is None:
        return None
    twin = next(rows.select(tx, f"{_OWNED} AND key = ?", (*draft.owner, draft.key)), None)
    if twin is None:
        return None
    if twin.definition != draft.definition:
        how = f"with {twin.definition}"
    elif (twin.debounce is None) != (draft.debounce is None):
        how = "without debounce" if twin.debounce is None else "with debounce"
    elif draft.debounce is not None:
        return None
    elif same(payloads.arguments_of(tx, twin.task_id)):
        return twin
    else:
        how = "with other arguments"
    raise Conflict(
        f"the key {draft.key!r} belongs to task {twin.short_id}, which was spawned {how}; "
        "give different work a different key"
    )
