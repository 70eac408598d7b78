"""Find the next tasks for a lane's slots, when ``session_slots`` holds some sessions back.

A session at its cap may have any number of tasks ahead of the first that can start, and any number
of other sessions may be waiting. Each class here remembers what it has passed over, so that a free
slot costs neither a walk past those tasks nor a look at each of those sessions.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable

from creche.model.task import Owner, TaskRow
from creche.storage import lane_queue
from creche.storage.db.ledger import Source
from creche.storage.lane_queue import Intake, Queue, Queued

#: How many more slots a session may take.
Spare = Callable[[Owner], int]

#: The most tasks that are read at once, or kept in memory until the next look.
_PAGE = 1024
#: With more sessions than this newly queued ahead of a bookmark, it starts again from the head.
_CUT_IN = 64


class Bookmark:
    """How far a queue has been read. Each task up to there belongs to a session that is noted."""

    def __init__(self) -> None:
        self._last: Queued | None = None
        self._passed: dict[Owner, None] = {}
        # Tasks that have joined the queue since the last look, perhaps ahead of the bookmark.
        self._arrivals: set[str] = set()
        # What decided which tasks the queue had for this host.
        self._basis: object = None

    def note(self, record: TaskRow) -> None:
        """A task is in the queue, and may not have been before."""
        if self._last is None or record.priority < -self._last.rank:
            return
        if record.priority > -self._last.rank or record.revision:  # a new task is the youngest
            self._arrivals.add(record.task_id)
            if len(self._arrivals) > _PAGE:
                self._rewind()

    def first(self, db: Source, queue: Queue, count: int, spare: Spare) -> list[Queued]:
        """Like `Queue.first`, but with no more of a session's tasks than it may start."""
        self._catch_up(db, queue)
        found: list[Queued] = []
        free = {owner: min(count, room) for owner in self._passed if (room := spare(owner)) > 0}
        for owner, own in queue.first_of(free).items():
            assert self._last is not None
            if earlier := [task for task in own if not task.is_behind(self._last)]:
                found += earlier
            else:
                del self._passed[owner]
        taken, page = collections.Counter(task.owner for task in found), count
        while len(found) < count:
            tasks = queue.first(page, after=self._last)
            for task in tasks:
                self._last, self._passed[task.owner] = task, None
                if taken[task.owner] < spare(task.owner):
                    taken[task.owner] += 1
                    found.append(task)
                    if len(found) == count:
                        break
            if len(tasks) < page:
                break
            page = min(4 * page, _PAGE)
        return sorted(found)[:count]

    def _catch_up(self, db: Source, queue: Queue) -> None:
        basis, self._basis = self._basis, (queue.intake, queue.leaves_to)
        if (last := self._last) is None:
            return
        places = lane_queue.places_of(db, [last.task_id, *self._arrivals])
        ahead = [t for t in places if t.task_id in self._arrivals and not t.is_behind(last)]
        self._arrivals.clear()
        self._passed.update((task.owner, None) for task in ahead)
        # SQLite may give the number of a deleted row to a new one.
        deleted = all(task.task_id != last.task_id for task in places)
        if deleted or len(ahead) > _CUT_IN or basis != self._basis or queue.intake is Intake.NEEDED:
            self._rewind()

    def _rewind(self) -> None:
        self._last = None
        self._passed.clear()
        self._arrivals.clear()


class Returning:
    """One lane's parked tasks that want their slots back, in the order that they asked."""

    def __init__(self) -> None:
        self._line: collections.OrderedDict[str, Owner] = collections.OrderedDict()
        # Those that have reached the front of the line, by session.
        self._passed: dict[Owner, collections.OrderedDict[str, int]] = {}
        self._turns = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._line or self._passed)

    def add(self, record: TaskRow) -> None:
        if record.task_id not in self._passed.get(record.owner, ()):
            self._line[record.task_id] = record.owner

    def discard(self, record: TaskRow) -> None:
        self._line.pop(record.task_id, None)
        if self._passed and (own := self._passed.get(record.owner)):
            own.pop(record.task_id, None)
            if not own:
                del self._passed[record.owner]

    def first(self, count: int, spare: Spare) -> list[str]:
        """Up to ``count`` ids, with no more of a session's tasks than it may start."""
        turns = {
            task_id: turn
            for owner, own in self._passed.items()
            for task_id, turn in itertools.islice(own.items(), max(0, min(count, spare(owner))))
        }
        found = sorted(turns, key=turns.__getitem__)[:count]
        while self._line and len(found) < count:
            task_id, owner = self._line.popitem(last=False)
            own = self._passed.setdefault(owner, collections.OrderedDict())
            own[task_id] = next(self._turns)
            if len(own) <= spare(owner):
                found.append(task_id)
        return found
