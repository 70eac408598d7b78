"""A task's journal: one entry for each step, sleep, wait and child that its body has asked for."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, final

import attrs

from creche.model.enums import StepStatus
from creche.model.errors import InvalidInput

#: The kinds of entry. `JOIN` is a wait for other tasks, and `TAKE` a call of ``take_signals``.
STEP, SLEEP, SIGNAL, TAKE, CHILD, JOIN = "step", "sleep", "signal", "take", "child", "join"
#: A charge that the body makes outside any step.
CHARGE = "charge"
#: An entry that is no call's, and has no outcome: what a runtime keeps for the task's later runs.
MEMO = "memo"
#: A remote task's entry for one charge, which its host is yet to count or has counted.
SPENT = "spent"

#: Entries of format 1 count up from here, so they sort first and are told by their sign.
FORMAT_1 = -(2**62)


class Key(NamedTuple):
    kind: str
    #: Inside a step, it begins with that step's `prefix`.
    name: str = ""
    #: Tells apart the entries that share a kind and a name.
    occurrence: int = 0

    @property
    def label(self) -> str:
        """Names one step among all of its task's, for its charges and its chunks."""
        return f"{self.name}#{self.occurrence}"

    @property
    def prefix(self) -> str:
        return f"{self.name}#{self.occurrence}/"

    @property
    def own_name(self) -> str:
        """The name without the prefixes of the steps around it."""
        return re.split(r"#\d+/", self.name)[-1]


class Entry(NamedTuple):
    key: Key
    status: StepStatus
    #: Of the call's inputs. An entry of format 1 has none.
    digest: str | None = None
    #: The place of its outcome among those that the body was given. Without an outcome, none.
    position: int | None = None
    #: JSON: what it gave or raised or, until then, what it waits for. A step's is read on demand.
    value: str | None = None
    #: What it raised, in one line.
    error: str | None = None
    tries: int = 0
    started_at: int | None = None
    ended_at: int | None = None
    #: The seconds that the body spent in code of its own on its way to this call.
    lead: float = 0
    #: At its outcome, the seconds left in each cancel scope around it that has a deadline.
    time_left: tuple[float, ...] = ()

    def undone(self) -> Entry:
        """The entry with its outcome taken back, so that the call is made again."""
        if self.status is StepStatus.ABANDONED:
            # A wait keeps its deadline, and a step its pause or the fact that it had begun.
            paused = self.key.kind == STEP and self.value is not None
            status = StepStatus.RETRYING if paused else StepStatus.RUNNING
            return self._replace(status=status, position=None, ended_at=None)
        return Entry(self.key, StepStatus.PENDING, self.digest)


PLAN = Key("plan")
#: For `Plan.failures`: it is due, after ``retry(token)`` or within the present attempt.
BY_HAND, AGAIN = -1, -2


@attrs.frozen(kw_only=True)
class Plan:
    """What a failed attempt leaves for the next. It is the journal's entry at `PLAN`."""

    #: The count of failures that the journal has been prepared for, `BY_HAND` or `AGAIN`.
    failures: int = 0
    #: The last position when it was prepared. An attempt that gets no further did nothing new.
    base: int = 0
    #: The class of the error that ended the last attempt.
    error: str | None = None
    #: The positions of the outcomes to take back.
    redo: Sequence[int] = ()
    #: The positions of outcomes that may belong to a path which the body no longer takes. Each
    #: goes only to a call with the very same inputs, and nothing waits for it.
    aside: Sequence[int] = ()
    #: The task that idempotency keys are made from, if not this one.
    origin: str | None = None

    @classmethod
    def of(cls, entry: Entry | None) -> Plan:
        if entry is None:
            return _FIRST_ATTEMPT
        plan = cls(**json.loads(entry.value or "{}"))
        return attrs.evolve(plan, redo=tuple(plan.redo), aside=tuple(plan.aside))

    def entry(self) -> Entry:
        return Entry(PLAN, StepStatus.PENDING, value=json.dumps(attrs.asdict(self)))


_FIRST_ATTEMPT = Plan()


@final
@attrs.frozen(kw_only=True)
class StepRecord:
    """One step of a task. Times are epoch milliseconds."""

    #: Its place in `Host.steps`, from 0. ``retry(from_step=)`` takes this, or its name.
    position: int
    #: Inside another step, it begins with that step's name, as in ``chapter#0/page``.
    name: str
    status: StepStatus
    #: What it returned, as plain JSON.
    value: Any
    #: What its last try raised.
    error: str | None
    tries: int
    started_at: int | None
    ended_at: int | None
    #: As in `Chunk.step`: its name, and which of that name it is, such as ``model#2``.
    label: str
    #: What all its tries were charged, by unit, without the steps inside it.
    usage: Mapping[str, float] = attrs.field(factory=dict, hash=False)


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    """By position, and then those that have none."""
    return sorted(entries, key=lambda entry: (entry.position is None, entry.position or 0))


def outer_prefixes(name: str) -> Iterable[str]:
    """Each `Key.prefix` that ``name`` may begin with."""
    end = 0
    while end := name.find("/", end) + 1:
        yield name[:end]


#: About how many characters of entries share one record of a remote worker's ``Link``.
_RECORD_SIZE = 100_000
_LINK_FORMAT = 2
_HEAD = [field for field in Entry._fields if field != "value"]


def to_link(entries: Iterable[Entry], first: int = 0) -> Iterator[tuple[str, str, list[Entry]]]:
    """The key, value and entries of each record for a ``Link``. They count up from ``first``.

    A key is never used twice, so a ``Link`` may store its records in any way and in any order.
    Format 1 fails on a key of four parts, and so cannot take this for an empty journal.
    """
    for number, batch in enumerate(_batches(entries), first):
        kind = "outcomes" if any(entry.position is not None for entry in batch) else "entries"
        heads = [[len(e.value or ""), *(getattr(e, field) for field in _HEAD)] for e in batch]
        values = "".join(entry.value or "" for entry in batch)
        key = json.dumps([kind, "", number, _LINK_FORMAT])
        yield key, f"{json.dumps(heads, separators=(',', ':'))}\n{values}", batch


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """An entry that is too large to share a record has one to itself."""
    batch: list[Entry] = []
    room = _RECORD_SIZE
    for entry in entries:
        size = len(json.dumps(entry._replace(value=None))) + len(entry.value or "")
        if batch and size > room:
            yield batch
            batch, room = [], _RECORD_SIZE
        batch.append(entry)
        room -= size
    if batch:
        yield batch


def from_link(steps: Mapping[str, str]) -> list[Entry]:
    """The latest entry for each call, from the records of `to_link` or of format 1."""
    entries: dict[Key, Entry] = {}
    numbered: dict[int, str] = {}
    for count, (address, stored) in enumerate(steps.items()):
        kind, name, number, *version = json.loads(address)
        key = Key(kind, name, number)
        if version == [_LINK_FORMAT]:
            numbered[number] = stored
        elif version:
            raise InvalidInput("its journal was written by a newer release of creche; upgrade")
        elif kind == SLEEP:
            wait = json.dumps({"id": address, "until": int(stored)})
            entries[key] = Entry(key, StepStatus.RUNNING, value=wait)
        else:
            entries[key] = Entry(key, StepStatus.SUCCEEDED, None, FORMAT_1 + count, stored, tries=1)
    for number in sorted(numbered):
        entries.update((entry.key, entry) for entry in _unpack(numbered[number]))
    return list(entries.values())


def _unpack(stored: str) -> Iterator[Entry]:
    heads, _, values = stored.partition("\n")
    end = 0
    for size, key, status, digest, position, *rest, time_left in json.loads(heads):
        value, end = values[end : end + size] or None, end + size
        entry = Entry(Key(*key), StepStatus(status), digest, position, value, *rest)
        yield entry._replace(time_left=tuple(time_left))


def next_record(steps: Mapping[str, str]) -> int:
    """The number of the record that follows these."""
    return max((key[2] + 1 for key in map(json.loads, steps) if len(key) > 3), default=0)


def has_outcome(key: str) -> bool:
    """Whether the record with this key, given to a `Link`, shows that a step or a sleep has ended.

    Only that counts as progress. A task that crashes in the same step each time still adds records,
    of other kinds.
    """
    return bool(json.loads(key)[0] != "entries")
