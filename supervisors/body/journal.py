"""Where a run keeps its journal: in the ledger, or at the other end of a remote worker's link."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import trio

from creche.actors.registry import Registry
from creche.actors.task import TaskActor
from creche.model import text
from creche.model.enums import StepStatus
from creche.model.journal import CHILD, SIGNAL, SLEEP, Entry, Key
from creche.model.transitions import Note, Progress
from creche.storage import journal_entries, notices, progress_log, signals
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import RunStart, Transaction
from creche.storage.tasks import payloads, queries

#: About how many bytes of values are read ahead of a replay.
_PAGE = 1024 * 1024


class Past(NamedTuple):
    """What a run starts from."""

    arguments: str
    #: In the order of their positions. The values of steps may be left out.
    entries: Sequence[Entry]


class Journal(Protocol):
    """None of these fails for a passing storage error: they wait it out."""

    async def load(self) -> Past: ...

    async def value(self, entry: Entry, /) -> str:
        """The value of an entry that came without it."""

    async def write(self, *entries: Entry) -> None:
        """Return once they are durable. Each replaces any other of its key."""

    def show(self, entry: Entry, /) -> None:
        """Let operators see a step that is under way, if that is within reach."""

    async def failed_children(self, past: Sequence[Entry], /, *, blocked: bool) -> Collection[str]:
        """The children among these entries that have stopped without a result."""

    async def answered(self, past: Sequence[Entry], /) -> Mapping[str, int]:
        """When the signal of each open wait among these entries was sent, by the wait's id."""

    async def progress(self, said: str, /, *, replayed: bool) -> None:
        """Report progress. If it is ``replayed``, that is unless an earlier run did."""

    async def note(self, kind: str, detail: str, /) -> None:
        """Add a line to the task's history, if that is within reach."""


class LedgerJournal:
    __slots__ = ("_actor", "_read_ahead", "_registry", "_reported", "_sizes", "_start")

    def __init__(self, registry: Registry, actor: TaskActor, start: RunStart) -> None:
        self._registry = registry
        self._actor = actor
        self._start = start
        # The values that are yet to be read, in order, and those that are read and not yet used.
        self._sizes: collections.OrderedDict[Key, int] | None = None
        self._read_ahead: dict[Key, str] = {}
        self._reported: collections.Counter[int] | None = None

    async def load(self) -> Past:
        task_id, start, self._start = self._actor.record.task_id, self._start, RunStart(None)
        if start.arguments is not None:
            return Past(start.arguments, ())

        def read(db: Source) -> Past:
            found, sizes = journal_entries.load(db, task_id)
            self._sizes = collections.OrderedDict(sizes)
            self._read_ahead = (
                journal_entries.values(db, task_id, self._next_page()) if sizes else {}
            )
            self._reported = progress_log.counts(db, task_id) or None
            return Past(payloads.arguments_of(db, task_id), found)

        return await self._actor.slot.attend(self._registry.read, read)

    async def value(self, entry: Entry, /) -> str:
        if entry.key not in self._read_ahead:
            task_id, keys = self._actor.record.task_id, self._next_page(entry.key)
            found = await self._actor.slot.attend(
                self._registry.read, lambda db: journal_entries.values(db, task_id, keys)
            )
            self._read_ahead.update(found)
        return self._read_ahead.pop(entry.key)

    def _next_page(self, *wanted: Key) -> list[Key]:
        sizes, keys = self._sizes or collections.OrderedDict(), list(wanted)
        # What the replay has passed over stays read, and counts against the page.
        room = _PAGE - sum(sizes.pop(key, 0) for key in wanted)
        room -= sum(map(len, self._read_ahead.values()))
        while sizes and (room := room - next(iter(sizes.values()))) >= 0:
            keys.append(sizes.popitem(last=False)[0])
        return keys

    async def write(self, *written: Entry) -> None:
        def record(tx: Transaction) -> None:
            task = tx.held(self._actor.record.task_id)
            for entry in written:
                task = journal_entries.record(tx, task, entry)

        for entry in written:
            self._read_ahead.pop(entry.key, None)
        await self._actor.slot.attend(self._registry.commit, record)

    def show(self, entry: Entry, /) -> None:
        claim = self._actor.claim

        def show(tx: Transaction) -> None:
            task = tx.task(claim.task_id)
            if task is not None and (task.holder, task.claims) == (tx.host, claim.claims):
                journal_entries.show(tx, task.task_id, entry)

        self._registry.post_ahead(show)

    async def failed_children(self, past: Sequence[Entry], /, *, blocked: bool) -> Collection[str]:
        ids = [
            e.value or "" for e in past if (e.key.kind, e.status) == (CHILD, StepStatus.SUCCEEDED)
        ]
        if not ids:
            return ()
        return await self._actor.slot.attend(
            self._registry.read, lambda db: queries.without_result(db, ids, blocked=blocked)
        )

    async def answered(self, past: Sequence[Entry], /) -> Mapping[str, int]:
        # One wait has no order to keep.
        if sum(e.position is None and e.key.kind in (SLEEP, SIGNAL) for e in past) < 2:
            return {}
        task_id = self._actor.record.task_id
        return await self._actor.slot.attend(
            self._registry.read, lambda db: signals.sent_at(db, task_id)
        )

    async def progress(self, said: str, /, *, replayed: bool) -> None:
        kept, reported = text.detail(said), self._reported
        if replayed and reported is not None and reported[mark := hash(kept)] > 0:
            reported[mark] -= 1
            return await self._actor.slot.attend(trio.lowlevel.checkpoint)

        def report(tx: Transaction) -> None:
            record = tx.task(self._actor.record.task_id)
            if record is not None and record.holder == tx.host:
                record = notices.progress(tx, record, Progress(said))
                if replayed:
                    progress_log.remember(tx, record, kept)

        return await self._actor.slot.attend(self._registry.commit, report)

    async def note(self, kind: str, detail: str, /) -> None:
        task_id, event = self._actor.record.task_id, Note(kind, detail=detail)
        await self._actor.slot.attend(
            self._registry.commit, lambda tx: tx.apply(tx.held(task_id), event)
        )
