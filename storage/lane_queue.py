"""SQL that reads a lane's queue, as a whole or session by session. `lanes` chooses from it.

A host may be able to start only a few of the tasks in a queue. So that its work does not grow with
the rest, each index of the queue is ordered first by what decides that, and only then by priority
and age. A task's *kind* is its definition and the hosts that have declined it. A query reads the
head of each kind that the host accepts, and merges them.
"""

from __future__ import annotations

import enum
import functools
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from creche.model.enums import Scope
from creche.model.task import Owner, TaskRow
from creche.storage.db import rows
from creche.storage.db.ledger import Source

# In every query here, ?1 is the lane and ?3 is the host.
_READY = "waiting_on = 'lane' AND holder IS NULL AND lane = ?1"
_QUEUER = "coalesce(queued_by, '')"
_OTHER_HOSTS = "SELECT host_id FROM hosts WHERE host_id != ?3"


def _each(value: str, index: str, where: str = "TRUE", after: str = "''", most: str = "-1") -> str:
    """A query for ``after`` and each greater ``value`` in the queue, at one index seek apiece."""
    return f"""(
        WITH RECURSIVE found (value) AS (
            SELECT {after} UNION ALL
            SELECT (SELECT {value} FROM tasks INDEXED BY {index}
                WHERE {_READY} AND {where} AND {value} > value ORDER BY {value} LIMIT 1)
            FROM found WHERE value IS NOT NULL LIMIT {most})
        SELECT value FROM found WHERE value IS NOT NULL)
    """


_KINDS = f"""
    SELECT definition.value, refusals.value
    FROM {_each("definition", "tasks_ready")} AS definition
    CROSS JOIN {_each("refused_by", "tasks_declined")} AS refusals
    WHERE definition.value IN (SELECT value FROM json_each(?2)) AND NOT instr(refusals.value, ?3)
"""
# Whoever has queued tasks, and whether that is another host that is still open.
_QUEUERS = f"""
    SELECT value, value IN ({_OTHER_HOSTS}) FROM {_each(_QUEUER, "tasks_ready_by_queuer")}
    WHERE EXISTS ({_OTHER_HOSTS})
"""
_OWNERS = f"""
    SELECT value
    FROM {_each("owner_key", "tasks_ready_by_owner", "scope_kind = ?2", "?4", "?5 + 1")}
    WHERE value > ?4
"""
# The parents whose children a draining host takes.
_BOUND = """
    WITH RECURSIVE bound (id) AS (
        SELECT task_id FROM tasks WHERE holder = ? AND NOT resume AND open_children
        UNION SELECT task_id FROM bound CROSS JOIN tasks INDEXED BY tasks_between_generations
            ON parent_task_id = id WHERE attached AND open_children)
    SELECT id FROM bound
"""
_COLUMNS = "-priority, seq, task_id, scope_kind, owner_key, was_parked"
_AMONG = "WHERE task_id IN (SELECT value FROM json_each(?))"
_SCOPES = {scope.value: scope for scope in sorted(Scope)}


class Intake(enum.Enum):
    """The queued work that a host takes, as a condition on its row."""

    ALL = "TRUE"
    #: A closing host takes the tasks that it queued, and those whose host is no longer open.
    OWN = f"{_QUEUER} NOT IN ({_OTHER_HOSTS})"
    #: A draining host takes only the descendants of its tasks that cannot resume elsewhere.
    NEEDED = "+parent_task_id IN (SELECT bound.value FROM json_each(?8) AS bound) AND attached"
    NONE = "FALSE"


class Queued(NamedTuple):
    """A task's place in a queue. These sort by priority, and then by age."""

    #: Its priority, negated.
    rank: int
    seq: int
    task_id: str
    owner: Owner
    was_parked: bool

    def is_behind(self, other: Queued) -> bool:
        return (self.rank, self.seq) > (other.rank, other.seq)


class _Index(enum.Enum):
    """An index of the queue, and how a *part* of it is named beside its kind."""

    WHOLE = "tasks_ready WHERE TRUE"
    BY_OWNER = "tasks_ready_by_owner WHERE (scope_kind, owner_key) = (value ->> 2, value ->> 3)"
    BY_QUEUER = f"tasks_ready_by_queuer WHERE {_QUEUER} = value ->> 2"
    NOT_PARKED = "tasks_ready_not_parked WHERE NOT was_parked"
    BY_PARENT = "tasks_ready_by_parent WHERE attached AND parent_task_id = value ->> 2"


_Parts = Sequence[Sequence[str]]


@functools.cache
def _heads(index: _Index, intake: Intake, later: str) -> str:
    """A query for the first ?7 tasks of each kind and part in ?2, and of those the first ?9."""
    # A plus keeps SQLite from planning the query again for each new limit.
    return f"""
        SELECT {_COLUMNS} FROM json_each(?2) CROSS JOIN tasks WHERE seq IN (
            SELECT seq FROM tasks INDEXED BY {index.value} AND {_READY} AND {later}
            AND definition = value ->> 0 AND coalesce(refused_by, '') = value ->> 1
            AND (?4 IS NULL OR queued_by = ?3 OR scope_kind = 'session' AND owner_key = ?4)
            AND {intake.value} ORDER BY priority DESC, seq LIMIT +?7)
        ORDER BY priority DESC, seq LIMIT +?9
    """


class Queue:
    """The queued tasks of one lane that one host could start, as one transaction finds them."""

    def __init__(
        self, db: Source, lane: str, intake: Intake, host: str, definitions: str, serves: str | None
    ) -> None:
        """``definitions`` is from `names`."""
        self.intake = intake
        self._db, self._lane, self._host, self._serves = db, lane, host, serves
        self._kinds = list(db.execute(_KINDS, (lane, definitions, host)))
        queuers = list(db.execute(_QUEUERS, (lane, None, host))) if intake is Intake.OWN else []
        #: For a closing host: the other hosts that have tasks queued here, which it leaves to them.
        self.leaves_to = [queuer for queuer, is_other in queuers if is_other]
        self._sources: dict[_Index, _Parts] = {_Index.WHOLE: [()]}
        self._parents: str | None = None
        if intake is Intake.NEEDED:
            parents = list(db.execute(_BOUND, (host,)))
            self._sources = {_Index.BY_PARENT: parents}
            self._parents = json.dumps([parent for (parent,) in parents])
        elif self.leaves_to:
            self._sources = {_Index.BY_QUEUER: [(q,) for q, is_other in queuers if not is_other]}
        elif serves is not None:
            self._sources = {
                _Index.BY_OWNER: [(Scope.SESSION, serves)],
                _Index.BY_QUEUER: [(host,)],
            }

    @property
    def is_whole(self) -> bool:
        """The host takes any session's tasks, whoever queued them."""
        return _Index.WHOLE in self._sources

    def first(self, count: int, *, after: Queued | None = None) -> list[Queued]:
        found = {
            task
            for index, parts in self._sources.items()
            for task in self._read(index, parts, count, after)
        }
        return sorted(found)[:count]

    def first_of(self, counts: Mapping[Owner, int]) -> dict[Owner, list[Queued]]:
        """For each owner, its first so many."""
        found: dict[Owner, list[Queued]] = {owner: [] for owner in counts}
        for count in set(counts.values()):
            owners = [owner for owner in counts if counts[owner] == count]
            for task in self._read(_Index.BY_OWNER, owners, count, in_all=-1):
                found[task.owner].append(task)
        return {owner: tasks[: counts[owner]] for owner, tasks in found.items()}

    def first_not_parked(self, count: int) -> list[Queued]:
        """Like `first`, without the tasks that are coming back from a wait."""
        return self._read(_Index.NOT_PARKED, [()], count)

    def queued_by(self, queuer: str, count: int) -> list[Queued]:
        return self._read(_Index.BY_QUEUER, [(queuer,)], count)

    def owners(self, count: int, after: Owner | None) -> list[Owner]:
        """Up to ``count`` owners with a task queued, from ``after`` on and then from the first."""
        starts = [Owner(scope, "") for scope in _SCOPES.values()]
        if after is not None:
            starts[:0] = [after, *(start for start in starts if start > after)]
        found = (
            Owner(scope, key)
            for scope, least in starts
            for (key,) in list(self._db.execute(_OWNERS, (self._lane, scope, None, least, count)))
        )
        return list(dict.fromkeys(itertools.islice(found, count)))

    def _read(
        self, index: _Index, parts: _Parts, count: int, after: Queued | None = None, in_all: int = 0
    ) -> list[Queued]:
        if not self._kinds:
            return []
        heads = json.dumps([(*kind, *part) for kind in self._kinds for part in parts])
        place = (None, None) if after is None else (-after.rank, after.seq)
        whose = (self._lane, heads, self._host, self._serves)
        bindings = (*whose, *place, count, self._parents, in_all or count)
        return [
            task
            for later in (("priority = ?5 AND seq > ?6", "priority < ?5") if after else ("TRUE",))
            for task in _select(self._db, _heads(index, self.intake, later), bindings)
        ]


def names(definitions: Collection[str]) -> str:
    return json.dumps(sorted(definitions))


def places_of(db: Source, task_ids: Collection[str]) -> list[Queued]:
    """Where these tasks are, or were, in their queues."""
    return _select(db, f"SELECT {_COLUMNS} FROM tasks {_AMONG}", (json.dumps(list(task_ids)),))


def rows_of(db: Source, tasks: Sequence[Queued]) -> list[TaskRow]:
    """In the order given."""
    ids = [task.task_id for task in tasks]
    found = {row.task_id: row for row in rows.select(db, _AMONG, (json.dumps(ids),))} if ids else {}
    return [found[task_id] for task_id in ids if task_id in found]


def _select(db: Source, query: str, bindings: Sequence[object]) -> list[Queued]:
    return [
        Queued(rank, seq, task_id, Owner(_SCOPES[scope], key), was_parked)
        for rank, seq, task_id, scope, key, was_parked in db.execute(query, bindings)
    ]
