"""Rates: how many steps have started lately, and whose turn is next.

Each start is a row until it is a period old, and a rate never has more rows than its count. So no
period can hold more starts than that, whichever hosts made them.

Steps that find a rate full wait in turns. A step's turn is one after the last of its own session,
or after the one being served. So a session with a thousand steps waiting delays another by one.

A waiting step cannot start the moment that there is room: its task needs a slot first, and perhaps
a host. So a row *keeps its place* until it comes, and is then dated afresh. If it never comes, the
row expires like any other.
"""

from __future__ import annotations

import json
from collections.abc import Mapping

import attrs

from creche.model.admission import Rate, RateReport, start_allowance
from creche.model.task import TaskRow
from creche.model.validation import millis
from creche.storage import accounts, waits
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import ALARMS, Transaction

_START = "INSERT INTO rate_starts VALUES (?, ?, ?, ?)"
_WAITING = "FROM waits WHERE kind = 'rate' AND address = ?1 AND state = 'open' AND turn IS NOT NULL"
#: The most steps that one commit gives their turns.
_SLICE = 256


@attrs.define
class _State:
    """A row of ``rates``."""

    name: str
    count: int
    #: In milliseconds.
    per: int
    #: Its rows in ``rate_starts``, of which some may have expired.
    taken: int
    #: The turn that was served last.
    turn: int
    held_until: int
    #: While any step waits, when to look again.
    due_at: int | None


class Rates:
    """The rates that one transaction uses. Each is read once, and written once at the end."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._states: dict[str, _State] = {}

    def is_full(self, name: str, task: TaskRow) -> bool:
        """Whether a step of ``task`` must wait."""
        rate = self._state(name)
        if rate.held_until > self._tx.now:
            return True
        if self._kept_for(rate, task) is not None:
            return False
        return rate.due_at is not None or rate.taken >= rate.count

    def start(self, name: str, task: TaskRow, start_id: str) -> int:
        """Count a step's start, and give the time by which it is taken to have been made."""
        tx, rate = self._tx, self._state(name)
        if (kept := self._kept_for(rate, task)) is not None:
            self._remove(rate, *kept)
        at = tx.now + start_allowance(rate.per)
        self._add(rate, at, start_id, None)
        return at

    def redate(self, name: str, start_id: str, was: int, at: int) -> None:
        """The step started later than `start` allowed for. It is safe to repeat."""
        rate = self._state(name)
        self._remove(rate, was, start_id)
        self._remove(rate, at, start_id)
        self._add(rate, at, start_id, None)

    def hold(self, name: str, until: int) -> None:
        rate = self._state(name)
        rate.held_until = max(rate.held_until, until)

    def next_turn(self, name: str, task: TaskRow) -> int:
        """The turn of a step that is about to wait."""
        query = """
            SELECT max(turn) FROM waits WHERE address = ? AND session = ? AND state = 'open'
        """
        [(last,)] = self._tx.execute(query, (name, accounts.of_session(task.owner)))
        return max(self._state(name).turn, int(last or 0)) + 1

    def review(self, name: str) -> None:
        """Give what room there is to the steps whose turn it is, and say when to look again."""
        tx, rate = self._tx, self._state(name)
        # The clock may have been set back. Nothing that has started did so later than now.
        latest = tx.now + start_allowance(rate.per)
        redate = "UPDATE OR IGNORE rate_starts SET at = ?2 WHERE rate = ?1 AND at > ?2"
        tx.write(redate, (name, latest))
        room = 0 if rate.held_until > tx.now else max(0, min(rate.count - rate.taken, _SLICE))
        query = f"SELECT wait_id, task_id, turn {_WAITING} ORDER BY turn, seq LIMIT ?2"
        waiting = list(tx.execute(query, (name, room + 1)))
        for wait_id, task_id, turn in waiting[:room]:
            self._add(rate, tx.now, wait_id, task_id)
            rate.turn = turn
        waits.end(tx, [wait_id for wait_id, *_ in waiting[:room]])
        before, rate.due_at = rate.due_at, None
        if len(waiting) > room:
            rate.due_at = max(rate.held_until, self._room_at(rate))
        if rate.due_at != before:
            tx.changes.notify(ALARMS)

    def _room_at(self, rate: _State) -> int:
        if rate.taken < rate.count:
            return self._tx.now
        query = "SELECT at FROM rate_starts WHERE rate = ? ORDER BY at LIMIT 1 OFFSET ?"
        [(at,)] = self._tx.execute(query, (rate.name, rate.taken - rate.count))
        return int(at) + rate.per

    def _state(self, name: str) -> _State:
        if (rate := self._states.get(name)) is None:
            tx = self._tx
            [row] = tx.unflushed.execute("SELECT * FROM rates WHERE name = ?", (name,))
            rate = self._states[name] = _State(*row)
            expire = "DELETE FROM rate_starts WHERE rate = ? AND at <= ? RETURNING 1"
            rate.taken -= len(list(tx.unflushed.execute(expire, (name, tx.now - rate.per))))
            tx.writes += 1
            tx.defer(Rates, lambda _: self.flush())
        return rate

    def flush(self) -> None:
        for rate in self._states.values():
            self._tx.append("REPLACE INTO rates VALUES (?, ?, ?, ?, ?, ?, ?)", attrs.astuple(rate))
        self._states.clear()

    def _kept_for(self, rate: _State, task: TaskRow) -> tuple[int, str] | None:
        if not task.has_waits:
            return None
        query = """
            SELECT at, start_id FROM rate_starts INDEXED BY rate_starts_kept
            WHERE kept_for = ? AND rate = ? LIMIT 1
        """
        return next(iter(list(self._tx.execute(query, (task.task_id, rate.name)))), None)

    def _add(self, rate: _State, at: int, start_id: str, kept_for: str | None) -> None:
        self._tx.append(_START, (rate.name, at, start_id, kept_for))
        rate.taken += 1

    def _remove(self, rate: _State, at: int, start_id: str) -> None:
        delete = "DELETE FROM rate_starts WHERE rate = ? AND at = ? AND start_id = ? RETURNING 1"
        rate.taken -= len(self._tx.write(delete, (rate.name, at, start_id)))


def publish(tx: Transaction, rates: Mapping[str, Rate]) -> None:
    """A host is opening. Its rates take the place of those of the same names, for all hosts."""
    tx.shared(Rates).flush()
    for name, rate in rates.items():
        tx.write(
            """
            INSERT INTO rates VALUES (?1, ?2, ?3, 0, 0, 0, NULL)
            ON CONFLICT DO UPDATE SET count = ?2, per = ?3
            """,
            (name, rate.count, millis(rate.per)),
        )
        tx.review("rate", name)


def next_due(db: Source) -> int | None:
    [(due_at,)] = db.execute("SELECT min(due_at) FROM rates")
    return None if due_at is None else int(due_at)


def review_due(tx: Transaction) -> None:
    for (name,) in list(tx.execute("SELECT name FROM rates WHERE due_at <= ?", (tx.now,))):
        tx.review("rate", name)


def reports(db: Source, now: int) -> list[RateReport]:
    query = """
        SELECT name, count, per, iif(held_until > ?1, held_until, NULL),
            (SELECT count(*) FROM rate_starts WHERE rate = name AND at > ?1 - per),
            (SELECT count(*) FROM waits
                WHERE kind = 'rate' AND address = rates.name AND state = 'open'
                AND turn IS NOT NULL)
        FROM rates ORDER BY name
    """
    return [
        RateReport(
            name=name,
            rate=Rate(count, per=per / 1000),
            held_until=held_until,
            started=started,
            waiting=waiting,
        )
        for name, count, per, held_until, started, waiting in db.execute(query, (now,))
    ]


def forget_tasks(tx: Transaction, task_ids: list[str]) -> None:
    """Take these ids off the places that were kept for them. The places still count."""
    chosen = "kept_for IN (SELECT value FROM json_each(?))"
    tx.write(f"UPDATE rate_starts SET kept_for = NULL WHERE {chosen}", (json.dumps(task_ids),))
