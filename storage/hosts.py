"""The hosts that share a ledger: what each can run, and the settings of the latest."""

from __future__ import annotations

import json
from collections.abc import Collection

import attrs

from creche.model.settings import Settings
from creche.model.task import TaskRow
from creche.storage import uptime
from creche.storage.db import rows
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import OUTBOX, Transaction


@attrs.frozen(kw_only=True)
class Incarnation:
    """One opening of a host, with the definitions, lanes and backings that it has."""

    host_id: str
    pid: int
    birth: str | None
    #: When it was last known to be alive.
    seen_at: int
    definitions: Collection[str]
    lanes: Collection[str]
    backings: Collection[str]


def register(tx: Transaction, host: Incarnation) -> None:
    abilities = (json.dumps(sorted(able)) for able in (host.definitions, host.lanes, host.backings))
    tx.write(
        "INSERT INTO hosts VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        (host.host_id, host.pid, host.birth, host.seen_at, *abilities, json.dumps(tx.lanes.slots)),
    )
    tx.lanes.shared.declare(tx)
    tx.lanes.review(tx)


def leave_settings(tx: Transaction) -> None:
    tx.write("REPLACE INTO settings VALUES (1, ?)", (json.dumps(attrs.asdict(tx.settings)),))


def settings_left(db: Source) -> Settings:
    """The settings that the latest host stored, or else the defaults. A visitor stores none."""
    [(stored,)] = db.execute("SELECT coalesce(max(value), '{}') FROM settings")
    known = attrs.fields_dict(Settings)
    return Settings(**{name: value for name, value in json.loads(stored).items() if name in known})


def registered(db: Source) -> list[Incarnation]:
    return [
        Incarnation(
            host_id=host_id,
            pid=pid,
            birth=birth,
            seen_at=seen_at,
            definitions=json.loads(definitions),
            lanes=json.loads(lanes),
            backings=json.loads(backings),
        )
        for host_id, pid, birth, seen_at, definitions, lanes, backings in db.execute(
            "SELECT host_id, pid, birth, seen_at, definitions, lanes, backings FROM hosts"
            " ORDER BY host_id"
        )
    ]


def heartbeat(tx: Transaction) -> None:
    """Record that this host is alive, to date its crash later. Only its lock proves it alive."""
    tx.write(
        "UPDATE hosts SET seen_at = ?2"
        " WHERE host_id = ?1 AND EXISTS (SELECT 1 FROM tasks WHERE holder = ?1)",
        (tx.host, tx.now),
    )
    uptime.keep(tx)


def unregister(tx: Transaction, host_id: str) -> bool:
    """Forget a host, unless it still holds a task. Any notices that it held are set free."""
    tx.changes.notify(OUTBOX)
    if rows.exists(tx, "SELECT 1 FROM tasks WHERE holder = ?", (host_id,)):
        return False
    tx.write("DELETE FROM hosts WHERE host_id = ?", (host_id,))
    if host_id != tx.host:
        tx.lanes.review(tx)  # its limits and its bids have gone with it
    return True


def can_back(db: Source, backing: str) -> bool:
    """Whether some host has the ``Backing`` that a `TaskRow.backing` names."""
    return rows.exists(db, "SELECT 1 FROM hosts, json_each(backings) WHERE value = ?", (backing,))


def can_run(db: Source, task: TaskRow) -> bool:
    """Whether some host has the task's definition and its lane."""
    query = """
        SELECT 1 FROM hosts, json_each(definitions) AS definition, json_each(lanes) AS lane
        WHERE definition.value = ? AND lane.value = ?
    """
    return rows.exists(db, query, (task.definition, task.lane))
