"""Read the hosts of a ledger and the queues of their lanes."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator

from creche.model.reports.capacity import HostReport, LaneReport
from creche.storage import host_locks, hosts
from creche.storage.db.ledger import Ledger, Source

_QUEUE = "FROM tasks INDEXED BY tasks_ready WHERE waiting_on = 'lane' AND holder IS NULL"


def of_hosts(db: Source, ledger: Ledger) -> list[HostReport]:
    """In the order that they opened."""
    held = dict(db.execute("SELECT holder, count(*) FROM tasks WHERE holder NOT NULL GROUP BY 1"))
    return [
        HostReport(
            host_id=host.host_id,
            pid=host.pid,
            alive=host_locks.is_alive(ledger, host),
            seen_at=host.seen_at,
            definitions=tuple(host.definitions),
            lanes=tuple(host.lanes),
            tasks_held=held.get(host.host_id, 0),
        )
        for host in hosts.registered(db)
    ]


def of_lanes(db: Source, ledger: Ledger) -> list[LaneReport]:
    """By name: each lane that a live host serves, or in which a task waits for a slot."""
    live = [host for host in of_hosts(db, ledger) if host.alive]
    serving = [host for host in live if host.definitions]
    working, returning = collections.Counter[str](), collections.Counter[str]()
    for host in live:
        for lane, at_work, woken in db.execute(
            """
            SELECT lane, sum(waiting_on IS NULL), sum(waiting_on IS 'lane') FROM tasks
            WHERE holder = ? GROUP BY +lane
            """,
            (host.host_id,),
        ):
            working[lane] += at_work
            returning[lane] += woken
    slots = collections.Counter[str]()
    for host_id, declared in db.execute("SELECT host_id, slots FROM hosts"):
        if any(host.host_id == host_id for host in serving):
            slots.update(json.loads(declared))
    shared = dict(db.execute("SELECT lane, min(slots) FROM shared_lanes GROUP BY lane"))
    reports = []
    for name in sorted({*_lanes_with_queues(db), *(n for host in serving for n in host.lanes)}):
        [(queued, created_at)] = db.execute(
            f"""
            SELECT queued, (SELECT created_at FROM tasks WHERE seq = oldest)
            FROM (SELECT count(*) AS queued, min(seq) AS oldest {_QUEUE} AND lane = ?)
            """,
            (name,),
        )
        reports.append(
            LaneReport(
                name=name,
                hosts=tuple(host.host_id for host in serving if name in host.lanes),
                slots=shared.get(name, slots[name]),
                shared=name in shared,
                working=working[name],
                queued=queued + returning[name],
                oldest_created_at=created_at,
            )
        )
    return reports


def _lanes_with_queues(db: Source) -> Iterator[str]:
    """It takes one step in the index for each lane."""
    following, name = f"SELECT min(lane) {_QUEUE} AND lane > ?", ""
    while (name := next(iter(db.execute(following, (name,))))[0]) is not None:
        yield name
