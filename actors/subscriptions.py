"""Who is waiting to hear of a commit: a watch is for one task, and a topic for a kind of change.

Both are held weakly, so that nobody has to unsubscribe.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence

import trio

from creche.model.chunks import Batch
from creche.model.enums import Status
from creche.model.task import Outcome, TaskRow, from_fields
from creche.model.transitions import End

#: The most characters of a stream that a watch keeps.
_TAIL = 16 * 1024


class Watch:
    """A task's latest record, kept up to date for as long as someone refers to it."""

    __slots__ = ("__weakref__", "listeners", "record", "result", "stored", "tail")

    def __init__(self, record: TaskRow) -> None:
        self.record = record
        self.result: str | None = None
        #: The task has been seen in the ledger. A spawn watches its draft before that.
        self.stored = False
        #: The chunks of the stream's last commit, if they are known. They save its readers a read.
        self.tail: Sequence[Batch] = ()
        #: Each is called at every change and new chunk, and once more if the host closes.
        self.listeners: list[Callable[[], None]] = []

    def advance(self, record: TaskRow) -> None:
        """Take ``record``, unless a later revision is here already."""
        self.stored = True
        if record.revision >= self.record.revision:
            self.record = record
            if record.holder is None:
                self.tail = ()
            if self.listeners:
                self.tell_listeners()

    def stream_grew(self, batches: Sequence[Batch]) -> None:
        small = sum(sum(map(len, batch.values)) for batch in batches) <= _TAIL
        self.tail = batches if small and self.record.holder is not None else ()
        self.tell_listeners()

    def end_unheard(self) -> None:
        """The task has been deleted, and how it ended with it."""
        if (record := self.record).active:
            ending = End(Outcome(Status.CANCELLED, error="It has been deleted."), retention=0)
            changes = ending.changes(record, record.seen_at) | {"revision": record.revision + 1}
            self.advance(from_fields(TaskRow, vars(record) | changes))

    def tell_listeners(self) -> None:
        for listener in tuple(self.listeners):
            listener()


class Subscriptions:
    def __init__(self) -> None:
        self.watches: weakref.WeakValueDictionary[str, Watch] = weakref.WeakValueDictionary()
        self._topics: weakref.WeakValueDictionary[Hashable, trio.Event] = (
            weakref.WeakValueDictionary()
        )

    def follow(self, record: TaskRow) -> Watch:
        watch = self.watches.get(record.task_id)
        if watch is None:
            watch = self.watches[record.task_id] = Watch(record)
        return watch

    def next(self, topic: Hashable) -> trio.Event:
        event = self._topics.get(topic)
        if event is None:
            event = self._topics[topic] = trio.Event()
        return event

    def announce(self, topic: Hashable) -> None:
        if (event := self._topics.pop(topic, None)) is not None:
            event.set()

    def wake_all(self) -> None:
        for event in list(self._topics.values()):
            event.set()
        for watch in list(self.watches.values()):
            watch.tell_listeners()
