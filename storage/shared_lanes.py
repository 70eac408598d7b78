"""Lanes whose slots are counted over all hosts, and whose turn it is for a free one.

A host declares its shared lanes as it registers. A lane is *contested* while some host has declared
it and more than one has it. Its limit is then the least that any has declared, and binds them all.
A slot is in use exactly while some task's row names a holder and no wait, so a dead host's slots
come free as its tasks are recovered, which is after their processes have been stopped.

The commit that frees a slot also fills it, so the host that had it would keep it for ever. Each
host therefore leaves *bids*: the next few tasks that it would start. Free slots go to the bids of
parked tasks first, then by priority, and then to the oldest bid. A host starts those that it has
bid for too, and leaves the other slots free. Their bidders see the commit, and take them.

Say A and B each have a backlog that only they can run, and one slot. While A's task runs, B bids.
When it ends, A bids behind B and starts nothing. B starts its task, and A's bid is now the oldest.

A bidder that is dead or frozen never takes its slot, so `SharedLanes.drop_ignored` drops its bids.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from creche.model.task import TaskRow

if TYPE_CHECKING:
    from creche.storage.db.transaction import Transaction

_CONTESTED = """
    SELECT lane, min(slots) FROM shared_lanes
    WHERE lane IN (SELECT value FROM json_each(?2)) AND EXISTS (
        SELECT 1 FROM hosts, json_each(lanes) WHERE hosts.host_id != ?1 AND value = lane)
    GROUP BY lane
"""
_IN_USE = """
    SELECT task_id, lane FROM tasks INDEXED BY tasks_by_holder
    WHERE holder IS NOT NULL AND waiting_on IS NULL
"""
# A bid counts only while its task is waiting for a slot that the bidder could give it.
_IN_ORDER = """
    SELECT bids.seq, task_id FROM bids CROSS JOIN tasks USING (task_id, lane)
    WHERE lane = ? AND waiting_on = 'lane' AND coalesce(holder, host_id) = host_id
    ORDER BY holder IS NULL, iif(holder IS NULL, -priority, 0), bids.seq
"""


class SharedLanes:
    """One host's view of the shared lanes. It belongs to the writer's thread."""

    def __init__(self, slots: Mapping[str, int], declared: Sequence[str]) -> None:
        #: The limit of each contested lane that this host has.
        self.limits: dict[str, int] = {}
        #: The lanes in which it has tasks that wait for other hosts.
        self.bidding: set[str] = set()
        self._declared = {lane: slots[lane] for lane in declared}
        self._lanes = json.dumps(sorted(slots)) if slots else None
        # The tasks that take up each contested lane's slots, on any host.
        self._in_use: dict[str, set[str]] = {}
        # Bids for which a slot is being left free, with whether `drop_ignored` has seen that.
        self._offers: dict[str, dict[int, bool]] = {}

    def declare(self, tx: Transaction) -> None:
        for lane, slots in self._declared.items():
            tx.write("REPLACE INTO shared_lanes VALUES (?, ?, ?)", (tx.host, lane, slots))

    def review(self, tx: Transaction, *, recount: bool) -> None:
        """Hosts may have come or gone."""
        if self._lanes is None:
            return
        self.limits = dict(tx.execute(_CONTESTED, (tx.host, self._lanes)))
        if recount or self.limits.keys() != self._in_use.keys():
            self.bidding, self._offers = set(self.limits), {}
            self._in_use = {lane: set() for lane in self.limits}
            for task_id, lane in tx.execute(_IN_USE) if self.limits else ():
                if lane in self.limits:
                    self._in_use[lane].add(task_id)

    def note(self, record: TaskRow) -> None:
        """A task of a contested lane has changed, on any host."""
        assert record.lane is not None
        if record.holder is not None and record.waiting_on is None:
            self._in_use[record.lane].add(record.task_id)
        else:
            self._in_use[record.lane].discard(record.task_id)

    def free(self, lane: str) -> int:
        return max(0, self.limits[lane] - len(self._in_use[lane]))

    def bid(self, tx: Transaction, lane: str, task_ids: Sequence[str]) -> set[str]:
        """Make these this host's bids. Gives those that win a slot, which it must now start."""
        own = "SELECT task_id FROM bids WHERE host_id = ? AND lane = ?"
        standing = {task_id for (task_id,) in tx.execute(own, (tx.host, lane))}
        # An unchanged bid keeps its place, and a host with nothing new writes nothing.
        self._withdraw(tx, standing.difference(task_ids))
        for task_id in task_ids:
            if task_id not in standing:
                place = "REPLACE INTO bids (host_id, task_id, lane) VALUES (?, ?, ?)"
                tx.append(place, (tx.host, task_id, lane))
        winners: dict[str, int] = {}
        if free := self.free(lane):
            for seq, task_id in list(tx.execute(_IN_ORDER, (lane,))):
                if len(winners) < free:
                    winners.setdefault(task_id, seq)
        won, before = winners.keys() & task_ids, self._offers.get(lane, {})
        self._withdraw(tx, won)
        self._offers[lane] = {
            seq: before.get(seq, False) for task_id, seq in winners.items() if task_id not in won
        }
        if len(won) < len(task_ids):
            self.bidding.add(lane)
        else:
            self.bidding.discard(lane)
            del self._offers[lane]
        return won

    def drop_ignored(self, tx: Transaction) -> None:
        """Drop the bids of any host that has left a slot untaken since the last call of this."""
        for offers in self._offers.values():
            for seq in [seq for seq, seen in offers.items() if seen]:
                bidder = "SELECT host_id FROM bids WHERE seq = ?"
                tx.write(f"DELETE FROM bids WHERE host_id = ({bidder})", (seq,))
            offers.update(dict.fromkeys(offers, True))

    def _withdraw(self, tx: Transaction, task_ids: set[str]) -> None:
        if task_ids:
            chosen = "host_id = ? AND task_id IN (SELECT value FROM json_each(?))"
            tx.write(f"DELETE FROM bids WHERE {chosen}", (tx.host, json.dumps(sorted(task_ids))))
