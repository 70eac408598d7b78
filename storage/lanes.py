"""Lanes and their slots: which queued tasks a host starts, and when.

A lane has a fixed number of slots on each host. A task takes up a slot exactly when its row says
that this host holds it and that it waits for nothing. `Lanes.note` sees every change of a row and
keeps count, so no code acquires or releases a slot, and none can leak one.

`Lanes.fill` runs at the end of every transaction. It gives free slots first to parked tasks whose
waits are over, and then to queued tasks. So the commit that ends one task also starts the next.

For example, in a lane with one slot, A runs and B is queued. A sleeps, and the commit that parks it
starts B. When A wakes, its row says that it waits for the lane, until B ends or parks.

`shared_lanes` adds a limit over all hosts, and `session_caps` passes over sessions at their limit.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Collection, Mapping, Sequence

from creche.model import end_of_run
from creche.model.enums import Status, Waiting
from creche.model.task import Owner, TaskRow
from creche.model.transitions import Claim, Load, Park, Route, Unpark
from creche.storage import lane_queue, notices, waits
from creche.storage.db import rows
from creche.storage.db.transaction import RunStart, Transaction
from creche.storage.lane_queue import Intake, Queue, Queued
from creche.storage.session_caps import Bookmark, Returning
from creche.storage.shared_lanes import SharedLanes
from creche.storage.tasks import after_run, payloads

#: In place of a host's id, for every client. No host of that name is ever registered.
CLIENT = "client"
#: The most tasks that one transaction starts, which bounds the loop's work for one commit.
_SLICE = 256
#: With more free slots than this, one commit's spawns and returning parents all have room.
_AMPLE = 2 * _SLICE
#: The most sessions whose own queues one transaction looks at, for fairness.
_LOOKS = 16
#: The most bids that a host leaves in a shared lane that has no free slot.
_BIDS = 16
#: After so many tasks that were parked have left one backlog, other tasks get every second slot.
_CROWD = 64
#: The intakes of a host that still accepts new tasks.
_OPEN = (Intake.ALL, Intake.OWN)

_LaneOwner = tuple[str, Owner]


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
        shared: Sequence[str] = (),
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
        self.shared = SharedLanes(slots, shared)
        self._session_slots = session_slots
        self._definitions = frozenset(definitions)
        self._names = lane_queue.names(definitions)
        self._filled_for = self.intake
        self._occupants: dict[str, _LaneOwner] = {}
        self._shares: collections.Counter[_LaneOwner] = collections.Counter()
        self._returning = {lane: Returning() for lane in slots}
        # Each session's slots over all lanes, and a place in each queue, if sessions have a cap.
        self._held: collections.Counter[Owner] = collections.Counter()
        self._bookmarks = {lane: Bookmark() for lane in slots if session_slots}
        # Lanes that may have queued tasks. In any other, a new task can start at once.
        self._backlog = set(slots)
        # The last session whose own queue was looked at, in each lane.
        self._rotation: dict[str, Owner | None] = {}
        # The turns that tasks which were parked have had since each lane's queue was last empty.
        self._parked_turns: collections.Counter[str] = collections.Counter()

    def note(self, record: TaskRow) -> None:
        """Update the counts of slots and queues for a task that has just changed."""
        task_id, lane = record.task_id, record.lane
        if lane is None or lane not in self.slots:
            if record.waiting_on is Waiting.LANE and lane in self.remote:
                self.stirred = True  # it is yet to be routed
            return
        if lane in self.shared.limits:
            self.shared.note(record)
            self.stirred = True
        ours = record.holder == self.host
        if ours and record.waiting_on is None:
            if task_id not in self._occupants:
                share = self._occupants[task_id] = lane, record.owner
                self._count(share, +1)
        elif task_id in self._occupants:
            self._count(self._occupants.pop(task_id), -1)
            if record.parent_task_id is not None and (
                self._session_slots or self._room(lane) <= _AMPLE
            ):
                # Its parent may want the slot back in this commit, so keep a new spawn from taking
                # it first.
                self._backlog.add(lane)
            self.stirred = True
        if record.waiting_on is not Waiting.LANE:
            self._returning[lane].discard(record)
            return
        self.stirred = True
        if ours:
            self._returning[lane].add(record)
        else:
            self._returning[lane].discard(record)
            self._backlog.add(lane)
            if self._bookmarks:
                self._bookmarks[lane].note(record)

    def _count(self, share: _LaneOwner, change: int) -> None:
        lane, owner = share
        self.used[lane] += change
        self._shares[share] += change
        if not self._shares[share]:
            self._shares.pop(share)
        if self._session_slots:
            self._held[owner] += change
            if not self._held[owner]:
                self._held.pop(owner)

    def review(self, tx: Transaction, *, recount: bool = False) -> None:
        """Mark every queue as needing a look. With ``recount``, also count the slots afresh."""
        self._backlog = set(self.slots)
        self.stirred = True
        self.shared.review(tx, recount=recount)
        if recount:
            self._occupants = {}
            self.used = collections.Counter()
            self._shares = collections.Counter()
            self._held = collections.Counter()
            self._returning = {lane: Returning() for lane in self.slots}
            self._bookmarks = {lane: Bookmark() for lane in self._bookmarks}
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
            and self._is_next(record)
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
            tx.apply(record, Unpark() if self._is_next(record) else Park(Waiting.LANE))

    def fill(self, tx: Transaction) -> None:
        """Give the free slots to parked tasks that want them back, and then to queued tasks."""
        intake = self.intake  # the loop may change it at any moment
        if not self.stirred and intake is self._filled_for:
            return
        self._filled_for = intake
        more = bool(self.remote) and intake in _OPEN and self._route_remote(tx)
        for lane, returning in self._returning.items():
            if returning and lane not in self.shared.limits:
                for task_id in returning.first(self._room(lane), self._spare):
                    tx.apply(tx.held(task_id), Unpark())
        for lane in self.slots:
            if lane in self.shared.limits:
                more |= self._fill_shared(tx, lane, intake)
            elif lane in self._backlog and self._room(lane) and intake is not Intake.NONE:
                more |= self._fill_own(tx, lane, intake)
        self.stirred = more

    def _fill_own(self, tx: Transaction, lane: str, intake: Intake) -> bool:
        """Start queued tasks in a lane that no other host has a say in. True if more may start."""
        queue, room = self._queue(tx, lane, intake), min(self._room(lane), _SLICE)
        candidates, self._rotation[lane] = self._next_in(tx, lane, queue, room)
        before = self.used[lane]
        self._start_each(tx, self._share_turns(lane, queue, candidates))
        if not self._room(lane):
            return False
        # A candidate that could not start may hide a later task of its session, so look again.
        if len(candidates) == room or self.used[lane] - before < len(candidates):
            return True
        self._found_empty(lane)
        return False

    def _fill_shared(self, tx: Transaction, lane: str, intake: Intake) -> bool:
        """Bid for slots in a contested lane, and take those that are won. True if any were."""
        shared = self.shared
        if not (lane in self._backlog or lane in shared.bidding or self._returning[lane]):
            return False
        most = min(self._room(lane), shared.limits[lane], max(shared.free(lane), _BIDS), _SLICE)
        returning = self._returning[lane].first(most, self._spare)
        queued: list[Queued] = []
        rotation = self._rotation.get(lane)
        if (room := most - len(returning)) and intake is not Intake.NONE:
            queued, rotation = self._next_in(tx, lane, self._queue(tx, lane, intake), room)
            if not queued:
                self._found_empty(lane)
        won = shared.bid(tx, lane, [*returning, *(task.task_id for task in queued)])
        for task_id in filter(won.__contains__, returning):
            tx.apply(tx.held(task_id), Unpark())
        self._start_each(tx, [task for task in queued if task.task_id in won])
        # Only now, or two waiting hosts would change their bids at each other's every commit.
        if won:
            self._rotation[lane] = rotation
        return bool(won)

    def _found_empty(self, lane: str) -> None:
        """The lane has no more that could start, unless it is of a session at its cap."""
        if self._session_slots not in self._held.values():
            self._backlog.discard(lane)
            del self._parked_turns[lane]

    def _queue(self, tx: Transaction, lane: str, intake: Intake) -> Queue:
        return Queue(tx, lane, intake, self.host, self._names, self.serves)

    def _route_remote(self, tx: Transaction) -> bool:
        """Mark as remote the tasks that were only queued in remote lanes. True if more remain."""
        more = False
        for lane in sorted(self.remote):
            found = self._queue(tx, lane, Intake.ALL).queued_by(CLIENT, _SLICE)
            for record in lane_queue.rows_of(tx, found):
                tx.apply(record, Route(lane))
            more |= len(found) == _SLICE
        return more

    def _share_turns(self, lane: str, queue: Queue, due: list[Queued]) -> list[Queued]:
        """When many parked tasks wake at once, let other tasks start between them."""
        parked = [place for place, task in enumerate(due) if task.was_parked]
        before = self._parked_turns[lane]
        self._parked_turns[lane] += len(parked)
        ceded = [place for turn, place in enumerate(parked, before) if turn >= _CROWD and turn % 2]
        if not ceded or queue.intake is Intake.NEEDED:
            return due
        chosen, found = list(due), queue.first_not_parked(len(due) + _LOOKS)
        others = (task for task in found if task not in due and self._spare(task.owner) > 0)
        for place, other in zip(ceded, others, strict=False):
            if other.rank <= due[place].rank:
                chosen[place] = other
        return chosen

    def _start_each(self, tx: Transaction, tasks: Sequence[Queued]) -> None:
        for record in map(tx.latest, lane_queue.rows_of(tx, tasks)):
            if record.waiting_on is Waiting.LANE and self._fits(record):
                self._claim(tx, record)

    def _claim(self, tx: Transaction, record: TaskRow) -> None:
        away = tx.now - (record.interrupted_at or tx.now)
        lost = end_of_run.after_interruption(away, tx.settings.max_interruption)
        if lost is not None and not waits.was_still_parked(tx, record):
            after_run.end(tx, record, lost)
        else:
            self.start(tx, record, payloads.start_of(tx, record))

    def _room(self, lane: str) -> int:
        return self.slots[lane] - self.used[lane]

    def _fits(self, record: TaskRow) -> bool:
        assert record.lane is not None
        return self.used[record.lane] < self.slots[record.lane] and (
            self._session_slots is None or self._spare(record.owner) > 0
        )

    def _is_next(self, record: TaskRow) -> bool:
        """Whether it fits, and no parked task or other host may have a better right to the slot."""
        assert record.lane is not None
        contested = record.lane in self.shared.limits or self._returning[record.lane]
        return not contested and self._fits(record)

    def _spare(self, owner: Owner) -> int:
        """How many more slots a session may take, over all lanes."""
        return (self._session_slots or sys.maxsize) - self._held.get(owner, 0)

    def _next_in(
        self, tx: Transaction, lane: str, queue: Queue, room: int
    ) -> tuple[list[Queued], Owner | None]:
        """Up to ``room`` queued tasks: by priority, then by how few slots their sessions have.

        It also gives the lane's next place in the rotation of sessions.
        """
        rotation = self._rotation.get(lane)
        if self._bookmarks:
            found = self._bookmarks[lane].first(tx, queue, room, self._spare)
        else:
            found = queue.first(room)
        if len(found) < room:
            return found, rotation
        # For fairness, also consider a few other sessions, taking them in rotation.
        ahead = collections.Counter(task.owner for task in found)
        owners = queue.owners(_LOOKS, rotation) if queue.is_whole else []
        behind = sum(owner not in ahead for owner in owners)
        offers = {
            owner: min(room // len(owners) if owner in ahead else max(1, room // behind), spare)
            for owner, spare in zip(owners, map(self._spare, owners), strict=True)
        }
        deeper = {owner: count for owner, count in offers.items() if count > ahead[owner]}
        for owner, own in queue.first_of(deeper).items():
            found += own[ahead[owner] :]
        taken: collections.Counter[Owner] = collections.Counter()

        def rank(task: Queued) -> tuple[int, int, str]:
            taken[task.owner] += 1
            return task.rank, self._shares[lane, task.owner] + taken[task.owner], task.task_id

        return sorted(found, key=rank)[:room], owners[-1] if len(owners) == _LOOKS else None
