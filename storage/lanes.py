"""Lanes and their slots: which queued tasks a host starts, and when.

A lane has a fixed number of slots on each host. A task takes up a slot exactly when its row says
that this host holds it and that it waits for nothing. `Lanes.note` sees every change of a row and
keeps count, so no code acquires or releases a slot, and none can leak one.

`Lanes.fill` runs at the end of every transaction. It gives free slots first to parked tasks whose
waits are over, and then to queued tasks. So the commit that ends one task also starts the next.

For example, in a lane with one slot, A runs and B is queued. A sleeps, and the commit that parks it
starts B. When A wakes, its row says that it waits for the lane, until B ends or parks.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Collection, Mapping

from creche.model import end_of_run
from creche.model.enums import Scope, Status, Waiting
from creche.model.task import Owner, TaskRow
from creche.model.transitions import Claim, Load, Park, Route, Unpark
from creche.storage import notices, waits
from creche.storage.db import rows
from creche.storage.db.transaction import RunStart, Transaction
from creche.storage.lane_queue import Intake, Queue
from creche.storage.tasks import after_run, payloads

#: In place of a host's id, for every client. No host of that name is ever registered.
CLIENT = "client"
#: The most tasks that one transaction starts, which bounds the loop's work for one commit.
_SLICE = 256
#: The most sessions whose own queues one transaction looks at, unless one is at its cap.
_LOOKS = 16
#: After so many tasks that were parked have left one backlog, other tasks get every second slot.
_CROWD = 64
#: The intakes of a host that still accepts new tasks.
_OPEN = (Intake.ALL, Intake.OWN)

#: A lane, and the scope and key of an owner.
_LaneOwner = tuple[str, Scope, str]


class Lanes:
    """One host's slots. The loop sets `intake`; all else belongs to the writer's thread."""

    def __init__(
        self,
        host: str,
        slots: Mapping[str, int],
        *,
        remote: Collection[str],
        serves: str | None,
        session_slots: int | None,
        definitions: Collection[str],
    ) -> None:
        self.host = host
        self.slots = slots
        #: The lanes whose tasks run somewhere else, and take no slot here.
        self.remote = frozenset(remote)
        #: The one session whose queue it takes from, unless it takes from all.
        self.serves = serves
        self.intake = Intake.NONE
        #: The next transaction should look for tasks to start.
        self.stirred = False
        self.used: collections.Counter[str] = collections.Counter()
        self._session_slots = session_slots
        self._definitions = frozenset(definitions)
        self._queues = {
            lane: Queue(lane, host=host, definitions=definitions, serves=serves)
            for lane in (*slots, *remote)
        }
        self._occupants: dict[str, _LaneOwner] = {}
        self._shares: collections.Counter[_LaneOwner] = collections.Counter()
        # Parked tasks that want their slots back, in the order they asked.
        self._returning: dict[str, dict[str, None]] = {lane: {} for lane in slots}
        # Lanes that may have queued tasks. In any other, a new task can start at once.
        self._backlog = set(slots)
        # The turns that tasks which were parked have had since each lane's queue was last empty.
        self._parked_turns: collections.Counter[str] = collections.Counter()

    def note(self, record: TaskRow) -> None:
        """Update the counts of slots and queues for a task that has just changed."""
        task_id, lane = record.task_id, record.lane
        if lane is None or lane not in self.slots:
            if record.waiting_on is Waiting.LANE and lane in self.remote:
                self.stirred = True  # it is yet to be routed
            return
        ours = record.holder == self.host
        if ours and record.waiting_on is None:
            if task_id not in self._occupants:
                share = self._occupants[task_id] = lane, record.scope_kind, record.owner_key
                self.used[lane] += 1
                self._shares[share] += 1
        elif task_id in self._occupants:
            share = self._occupants.pop(task_id)
            self.used[lane] -= 1
            self._shares[share] -= 1
            if not self._shares[share]:
                del self._shares[share]
            if record.parent_task_id is not None:
                # Its parent may want the slot back in this commit, so keep a new spawn from taking
                # it first.
                self._backlog.add(lane)
            self.stirred = True
        if record.waiting_on is not Waiting.LANE:
            self._returning[lane].pop(task_id, None)
            return
        self.stirred = True
        if ours:
            self._returning[lane][task_id] = None
        else:
            self._returning[lane].pop(task_id, None)
            self._backlog.add(lane)

    def review(self, tx: Transaction, *, recount: bool = False) -> None:
        """Mark every queue as needing a look. With ``recount``, also count the slots afresh."""
        self._backlog = set(self.slots)
        self.stirred = True
        if recount:
            self._occupants = {}
            self.used = collections.Counter()
            self._shares = collections.Counter()
            self._returning = {lane: {} for lane in self.slots}
            for record in rows.select(tx, "WHERE holder = ?", (self.host,)):
                self.note(record)

    def can_run(self, record: TaskRow) -> bool:
        """Whether this host has the task's definition and lane. A client assumes a host has."""
        if self.host == CLIENT:
            return True
        return record.definition in self._definitions and record.lane in {*self.slots, *self.remote}

    def admits(self, record: TaskRow) -> bool:
        """Whether a new task can start in the commit that creates it."""
        assert record.lane is not None
        return (
            self.intake in _OPEN
            and record.definition in self._definitions
            and record.lane in self.slots
            and record.lane not in self._backlog
            and not self._returning[record.lane]
            and self._fits(record)
        )

    def start(self, tx: Transaction, record: TaskRow, start: RunStart) -> TaskRow:
        tx.changes.starts[record.task_id] = start
        waits.forget_unjournalled(tx, record)
        if record.status is Status.RUNNING:
            return tx.apply(record, Load(self.host))
        return notices.announce_start(tx, tx.apply(record, Claim(self.host)))

    def park(self, tx: Transaction, record: TaskRow, wait: Park | None) -> None:
        """Free the slot of a task that this host runs or, with no ``wait``, ask for it back."""
        assert record.lane is not None
        if wait is not None:
            if (
                Park(
                    record.waiting_on or Waiting.LANE,
                    record.waiting_for,
                    record.wake_at,
                    wait.unloadable,
                )
                != wait
            ):
                tx.apply(record, wait)
            elif record.unloadable != wait.unloadable:
                tx.adjust(record, unloadable=wait.unloadable)
        elif record.waiting_on not in (None, Waiting.LANE):
            at_once = self._fits(record) and not self._returning[record.lane]
            tx.apply(record, Unpark() if at_once else Park(Waiting.LANE))

    def fill(self, tx: Transaction) -> None:
        """Give the free slots to parked tasks that want them back, and then to queued tasks."""
        if not self.stirred:
            return
        more = bool(self.remote) and self.intake in _OPEN and self._route_remote(tx)
        for lane, returning in self._returning.items():
            if returning:
                self._readmit(tx, lane)
        for lane in self.slots:
            room = min(self.slots[lane] - self.used[lane], _SLICE)
            if lane not in self._backlog or not room or self.intake is Intake.NONE:
                continue
            candidates, before = self._next_in(tx, lane, room), self.used[lane]
            for record in map(tx.latest, self._share_turns(tx, lane, candidates)):
                if record.waiting_on is Waiting.LANE and self._fits(record):
                    self._claim(tx, record)
            if self.used[lane] < self.slots[lane]:
                # A candidate that could not start may hide a later task of its session, so look
                # again.
                if len(candidates) == room or self.used[lane] - before < len(candidates):
                    more = True
                elif not self._any_session_full():
                    self._backlog.discard(lane)
                    del self._parked_turns[lane]
        self.stirred = more

    def _route_remote(self, tx: Transaction) -> bool:
        """Mark as remote the tasks that clients queued in remote lanes. True if more remain."""
        more = False
        for lane in sorted(self.remote):
            found = self._queues[lane].queued_by(tx, CLIENT, _SLICE)
            for record in found:
                tx.apply(record, Route(lane))
            more |= len(found) == _SLICE
        return more

    def _share_turns(self, tx: Transaction, lane: str, due: list[TaskRow]) -> list[TaskRow]:
        """When many parked tasks wake at once, let other tasks start between them."""
        parked = [place for place, task in enumerate(due) if task.was_parked]
        before = self._parked_turns[lane]
        self._parked_turns[lane] += len(parked)
        ceded = [place for turn, place in enumerate(parked, before) if turn >= _CROWD and turn % 2]
        if not ceded or self.intake is Intake.NEEDED:
            return due
        chosen, ids = list(due), {task.task_id for task in due}
        found = self._queues[lane].first_not_parked(tx, self.intake, len(due) + _LOOKS)
        others = (task for task in found if task.task_id not in ids and self._fits(task))
        for place, other in zip(ceded, others, strict=False):
            if other.priority >= due[place].priority:
                chosen[place] = other
        return chosen

    def _readmit(self, tx: Transaction, lane: str) -> None:
        """Give slots back to parked tasks whose waits are over, in the order that they asked."""
        room = self.slots[lane] - self.used[lane]
        chosen: list[TaskRow] = []
        taking: collections.Counter[Owner] = collections.Counter()
        for task_id in self._returning[lane]:
            if len(chosen) == room:
                break
            record = tx.held(task_id)
            if taking[record.owner] < self._spare(record.owner):
                taking[record.owner] += 1
                chosen.append(record)
        for record in chosen:
            tx.apply(record, Unpark())

    def _claim(self, tx: Transaction, record: TaskRow) -> None:
        away = tx.now - (record.interrupted_at or tx.now)
        lost = end_of_run.after_interruption(away, tx.settings.max_interruption)
        if lost is not None and not waits.was_still_parked(tx, record):
            after_run.end(tx, record, lost)
        else:
            self.start(tx, record, payloads.start_of(tx, record))

    def _fits(self, record: TaskRow) -> bool:
        assert record.lane is not None
        return self.used[record.lane] < self.slots[record.lane] and (
            self._session_slots is None or self._spare(record.owner) > 0
        )

    def _spare(self, owner: Owner) -> int:
        """How many more slots a session may take, over all lanes."""
        cap = self._session_slots or sys.maxsize
        return cap - sum(self._shares[lane, *owner] for lane in self.slots)

    def _any_session_full(self) -> bool:
        """Whether some session has reached its limit of slots."""
        return self._session_slots is not None and any(
            self._spare(Owner(scope, key)) <= 0 for _, scope, key in self._shares
        )

    def _next_in(self, tx: Transaction, lane: str, room: int) -> list[TaskRow]:
        """Up to ``room`` queued tasks: by priority, then by how few slots their sessions have."""
        queue, intake = self._queues[lane], self.intake
        ahead: collections.Counter[Owner] = collections.Counter()
        if self._any_session_full():
            # Read each session's queue separately, to skip those of the sessions at their limit.
            found: list[TaskRow] = []
            offers = {owner: min(room, self._spare(owner)) for owner in queue.owners(tx)}
        else:
            found = queue.first(tx, intake, room)
            if len(found) < room:
                return found
            # For fairness, also consider a few other sessions, taking them in rotation.
            ahead.update(task.owner for task in found)
            owners = queue.next_owners(tx, _LOOKS)
            behind = sum(owner not in ahead for owner in owners)
            offers = {
                owner: room // len(owners) if owner in ahead else max(1, room // behind)
                for owner in owners
            }
        for owner, count in offers.items():
            if count > ahead[owner]:
                found += queue.first(tx, intake, count, owner)[ahead[owner] :]
        taken: collections.Counter[Owner] = collections.Counter()

        def rank(task: TaskRow) -> tuple[int, int, str]:
            owner = task.owner
            taken[owner] += 1
            return -task.priority, self._shares[lane, *owner] + taken[owner], task.task_id

        return sorted(found, key=rank)[:room]
