"""The ledger's side of a remote task's charges, and of the admission of its steps.

As in `storage/remote_requests.py`, each of these may be repeated at any time.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from creche.model.errors import Conflict, InvalidInput
from creche.model.journal import SPENT, Entry
from creche.model.task import TaskRow
from creche.model.transitions import Note
from creche.storage import accounts, admission, remote_requests, waits
from creche.storage.db import rows
from creche.storage.db.transaction import Transaction

#: The receipt that holds the number of the latest run to have asked for admission.
_LATEST_RUN = "run"


def count(tx: Transaction, task: TaskRow, charge: Mapping[str, Any]) -> None:
    charge_id = charge["id"]
    if accounts.was_charged(tx, task, charge_id):
        return
    try:
        accounts.charge(
            tx, task, charge_id, charge["spent"], charge["step"], charge["reservations"]
        )
    except InvalidInput as error:  # the body may have gone on, or ended
        if remote_requests.receipt(tx, task.task_id, charge_id) is None:
            remote_requests.keep_receipt(tx, task.task_id, charge_id, True)
            tx.apply(task, Note("charge_refused", detail=str(error)))


def count_journalled(tx: Transaction, task: TaskRow, entries: Iterable[Entry]) -> None:
    """Count the charges that no host was there to hear of."""
    for entry in entries:
        if entry.key.kind == SPENT:
            count(tx, task, json.loads(entry.value or ""))


def admit(tx: Transaction, task: TaskRow, request: admission.Request, run: int) -> bool:
    """Whether the step may start. If not, it has an open wait."""
    task_id = task.task_id
    if remote_requests.receipt(tx, task_id, request.id):
        return True
    latest = remote_requests.receipt(tx, task_id, _LATEST_RUN) or 0
    if run < latest:
        raise Conflict(f"a later run has taken task {task.short_id} over")
    if run > latest:  # an earlier run may have died with reservations, or in a wait
        remote_requests.keep_receipt(tx, task_id, _LATEST_RUN, run)
        waits.forget_unjournalled(tx, task)
        accounts.release_all(tx, task)
    if rows.exists(tx, "SELECT 1 FROM waits WHERE wait_id = ? AND state = 'open'", (request.id,)):
        return False
    answer = admission.admit(tx, task, request, again=True)
    if not isinstance(answer, admission.Admitted):
        remote_requests.park(tx, task, answer)
        return False
    remote_requests.keep_receipt(tx, task_id, request.id, True)
    remote_requests.close(tx, task, request.id)
    return True


def release(tx: Transaction, task: TaskRow, request_id: str) -> None:
    """The step has ended, or no longer wants to start."""
    remote_requests.keep_receipt(tx, task.task_id, request_id, True)
    remote_requests.close(tx, task, request_id)
    accounts.release(tx, task, request_id)
