"""Run an ended task again, as a new task that goes on from its journal or starts afresh."""

from __future__ import annotations

import json
from collections.abc import Sequence

import attrs

from creche.model import journal as model
from creche.model.enums import FAILURES, FlowStatus, Scope, SyncMode, TerminalOutcome
from creche.model.errors import Conflict, InvalidInput, NotFound
from creche.model.flows import FlowRecord, advanced, require_open
from creche.model.journal import MEMO, PLAN, Entry, Key, Plan
from creche.model.task import Owner, TaskRow, draft
from creche.model.transitions import Retried
from creche.storage import flows, journal_entries
from creche.storage.db.transaction import Transaction
from creche.storage.tasks import later_starts, payloads, queries, spawn

_INHERITED = (
    "definition",
    "task",
    "label",
    "lane",
    "priority",
    "exclusive",
    "resume",
    "defaults_due",
    "timeout",
    "ack_timeout",
    "remote",
    "run_id",
    "parent_task_id",
    "requester_origin",
    "trace",
)


def obstacle(task: TaskRow) -> str | None:
    """Why a task cannot be retried, if it cannot."""
    if task.definition is None:
        return "it is not run by creche"
    if task.active or task.has_result:
        return f"it is {task.status}, and only a task that ended without a result is retried"
    if task.stop_unconfirmed:
        return "its work may still be running"
    if task.retried_as is not None:
        return f"it has been retried already, as task {task.retried_as[-8:]}"
    return None


def go_on(tx: Transaction, old: TaskRow, new_id: str, from_step: str | int | None) -> TaskRow:
    """Continue ``old`` as the task ``new_id``, with all that it finished before ``from_step``."""
    if why := obstacle(old):
        raise Conflict(f"task {old.short_id} cannot be retried: {why}")
    if payloads.is_at_hand(tx, old):
        dropped = (
            []
            if from_step is None
            else _from(journal_entries.load(tx, old.task_id, shown=True)[0], from_step, old)
        )
    elif from_step == 0:
        dropped = [PLAN, *(entry.key for entry in journal_entries.load(tx, old.task_id)[0])]
    else:
        raise Conflict(
            f"task {old.short_id} cannot be retried: its steps have not been fetched from the lane "
            f"{old.lane!r}, so they would run again; let a host that has the lane reach it, or "
            "start afresh with from_step=0"
        )
    if not _pruned_children(tx, old).issubset(dropped):
        raise Conflict(
            f"task {old.short_id} cannot be retried: it is past its retention, and a child of it "
            "has been pruned; spawn it afresh"
        )
    new = _successor(tx, old, new_id)
    _hand_on(tx, old, new, dropped)
    return new


def _pruned_children(tx: Transaction, task: TaskRow) -> set[Key]:
    query = """
        SELECT kind, name, occurrence FROM entries AS e
        WHERE task_id = ? AND kind = 'child' AND status = 'succeeded'
        AND NOT EXISTS (SELECT 1 FROM tasks WHERE task_id = e.value)
    """
    return {Key(*key) for key in tx.execute(query, (task.task_id,))}


def go_on_as_child(tx: Transaction, old_id: str, order: TaskRow, arguments: str) -> TaskRow | None:
    """Continue a child for the retry of its parent. ``order`` is the draft of a new one."""
    old = tx.task(old_id)
    while old is not None and old.retried_as is not None:
        old = tx.task(old.retried_as)
    if old is None or obstacle(old) or not payloads.is_at_hand(tx, old):
        return old
    if later_starts.is_gathering(old):
        return None  # it never began, so the parent's calls make the burst again
    if twin := spawn.exclusive_twin(tx, order):
        return twin
    tx.apply(old, Retried(order.task_id))
    if old.debounce is not None:
        arguments = payloads.arguments_of(tx, old.task_id)  # those of the burst's last call
    order = attrs.evolve(order, retry_of=old.task_id, **later_starts.kept_by_retry(old))
    new = spawn.enqueue(tx, order, arguments)
    _hand_on(tx, old, new, [])
    return new


def in_flow(tx: Transaction, flow_id: str, owner: Owner, token: str | None, new_id: str) -> TaskRow:
    """Run a task of the flow again from the start."""
    flow = flows.owned(tx, flow_id, owner)
    if flow.sync_mode is SyncMode.MANAGED:
        require_open(flow)
    old = _choose(tx, flow, token)
    if not tx.lanes.can_run(old):
        raise Conflict(
            f"this host lacks the definition {old.definition!r} or the lane {old.lane!r}"
        )
    return _successor(tx, old, new_id)


def _successor(tx: Transaction, old: TaskRow, new_id: str) -> TaskRow:
    fields = {name: getattr(old, name) for name in _INHERITED} | later_starts.kept_by_retry(old)
    flow = None if old.heads_flow else flows.managed(tx, old.parent_flow_id or "")
    if flow is not None and (flow.closed or flow.cancel_requested_at is not None):
        flow = None
    if old.heads_flow:
        # A one-task flow's revision is its head's, and must go on rising.
        fields.update(parent_flow_id=old.parent_flow_id, heads_flow=True, revision=old.revision + 1)
    elif flow is not None:
        fields.update(parent_flow_id=flow.flow_id)
    new = draft(
        task_id=new_id,
        owner=old.owner,
        runtime=old.runtime,
        notify=old.notify_policy,
        now=tx.now,
        source_id=old.task_id,
        retry_of=old.task_id,
        **fields,
    )
    if twin := spawn.exclusive_twin(tx, new):
        raise Conflict(f"task {twin.short_id} is active, and is exclusive as {old.exclusive!r}")
    tx.apply(old, Retried(new_id))
    if flow is not None and flow.status is FlowStatus.BLOCKED:
        flows.save(tx, advanced(flow, tx.now, status=FlowStatus.RUNNING))
    return spawn.enqueue(tx, new, payloads.arguments_of(tx, old.task_id))


def _hand_on(tx: Transaction, old: TaskRow, new: TaskRow, dropped: Sequence[Key]) -> None:
    """Copy the journal and unread signals to ``new``, with a `Plan` of what it must redo."""
    journal_entries.copy(tx, old.task_id, new.task_id, without=dropped)
    plan = Plan.of(journal_entries.get(tx, old.task_id, PLAN))
    # A step that is rerun on purpose gets a new idempotency key, or its service would ignore it.
    origin = new.task_id if dropped else plan.origin or old.task_id
    journal_entries.put(
        tx, new.task_id, attrs.evolve(plan, failures=model.BY_HAND, origin=origin).entry()
    )
    # A question that is asked again is a new one, with a new deadline, unless it has its answer.
    suffix = f".{new.short_id}"
    tx.write(
        """
        UPDATE entries SET value = (
            SELECT json_object('id', wait_id || ?2) FROM signals
            WHERE wait_id = entries.value ->> 'id')
        WHERE task_id = ?1 AND kind = 'signal' AND status IN ('running', 'abandoned')
        """,
        (new.task_id, suffix),
    )
    # What was asked before still makes a signal by name ambiguous.
    tx.write(
        """
        INSERT INTO waits
            (wait_id, task_id, kind, name, address, state, answered, created_at, prompt)
        SELECT ?2 || '/' || seq || '/earlier', ?2, kind, name, address, 'closed', answered,
            created_at, prompt
        FROM waits WHERE task_id = ?1 AND prompt IS NOT NULL
        """,
        (old.task_id, new.task_id),
    )
    unread = tx.write(
        """
        INSERT INTO signals (task_id, name, sent_at, wait_id, value, may_answer)
        SELECT ?2, name, sent_at, wait_id || ?3, value, may_answer FROM signals
        WHERE task_id = ?1 ORDER BY seq
        RETURNING 1
        """,
        (old.task_id, new.task_id, suffix),
    )
    if unread:
        tx.adjust(new, signals=len(unread))


def _from(kept: Sequence[Entry], step: str | int, task: TaskRow) -> list[Key]:
    """The entries of a step and of all that ended after it, with what was recorded inside them."""
    steps = [entry for entry in kept if entry.key.kind == model.STEP]
    if isinstance(step, int):
        chosen = steps[step : step + 1]
    else:
        chosen = [entry for entry in steps if entry.key.name == step]
    if not chosen:
        names = list(dict.fromkeys(entry.key.name for entry in steps))
        known = (
            f"its {len(steps)} steps are {json.dumps(names[:20])[1:-1]}" if steps else "it has none"
        )
        raise InvalidInput(f"task {task.short_id} has no step {step!r}; {known}")
    first = chosen[0]
    later = [
        entry
        for entry in kept
        if entry.key.kind not in (PLAN.kind, MEMO)
        and (
            entry.position is None
            or (first.position is not None and entry.position >= first.position)
        )
    ]
    # A step around the chosen one runs again, but keeps what it had finished before.
    around = set(model.outer_prefixes(first.key.name))
    inside = {entry.key.prefix for entry in later if entry.key.kind == model.STEP} - around
    nested = [e for e in kept if not inside.isdisjoint(model.outer_prefixes(e.key.name))]
    return [entry.key for entry in (*later, *nested)]


def _choose(tx: Transaction, flow: FlowRecord, token: str | None) -> TaskRow:
    mirrored = flow.sync_mode is SyncMode.TASK_MIRRORED

    def hindrance(task: TaskRow) -> str | None:
        blocked = task.terminal_outcome is TerminalOutcome.BLOCKED
        if task.definition is not None and task.status not in FAILURES and not blocked:
            return f"it is {task.status}, and only a failed, lost or blocked task is retried"
        if why := obstacle(task):
            return why
        if task.attached:
            return "it is a child; retry its parent"
        if mirrored and not task.heads_flow:
            return "it has been retried already"
        return "its flow was cancelled" if flow.cancel_requested_at is not None else None

    if token is None:
        choices = [task for task in flows.tasks_of(tx, flow.flow_id) if not task.attached]
    else:
        choices = [queries.require(tx, token, Owner(Scope.SESSION, flow.owner_key))]
        if choices[0].parent_flow_id != flow.flow_id:
            raise NotFound(f"task {token} is not in flow {flow.short_id}")
    for task in choices:
        if hindrance(task) is None:
            return task
    if not choices:
        raise Conflict(f"flow {flow.short_id} has no task to retry")
    raise Conflict(f"task {choices[0].short_id} cannot be retried: {hindrance(choices[0])}")
