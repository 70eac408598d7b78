"""Finds the notices that are due to go through a channel, and wakes their tasks' actors.

It sends nothing itself. It does what no single task's actor can: it keeps one recipient from using
up a channel, and sees that a notice has been dropped while it was being sent. A task's notices
arrive in order, because `creche.storage.outbox` offers only the oldest of them.
"""

import collections
import functools
from collections.abc import Callable

import trio

from creche.actors.delivery import Channels
from creche.actors.registry import Registry
from creche.actors.task import TaskActor
from creche.actors.timers.ledger_deadlines import act_when_due
from creche.actors.timers.wall_clock import Clock
from creche.model.errors import StorageError
from creche.model.task import TaskRow
from creche.storage import outbox
from creche.storage.db.transaction import OUTBOX
from creche.storage.outbox import PendingSend

#: A channel takes no more while this many of its recipients have a send under way.
_RECIPIENTS_PER_CHANNEL = 1024


class Outbox:
    def __init__(
        self,
        registry: Registry,
        channels: Channels,
        actor_of: Callable[[TaskRow], TaskActor],
        *,
        clock: Clock,
    ) -> None:
        self._registry = registry
        self._channels = channels
        self._actor_of = actor_of
        self._clock = clock
        # The sends under way, each with its actor; and for each channel, how many go to whom.
        self._under_way: dict[PendingSend, TaskActor] = {}
        self._recipients = {name: collections.Counter[str]() for name in channels.by_name}
        # The last read or commit failed. If it was a claim, it may have committed all the same.
        self._failed = False
        self._closing_at: int | None = None
        self._scope = trio.CancelScope()
        self._finished = trio.Event()

    @property
    def sends_under_way(self) -> int:
        return len(self._under_way)

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        if not self._channels.by_name:
            self._finished.set()
            return
        with self._scope:
            async with trio.open_nursery() as nursery:
                wake = functools.partial(self._wake_actors, nursery)
                await act_when_due(self._registry, self._clock, OUTBOX, self._next_due, wake)

    async def finish(self, deadline: float) -> None:
        """Give every notice that is due a try, and end `run`. Later tries are for the next host."""
        self._closing_at = self._clock.now()
        self._registry.announce(OUTBOX)
        with trio.move_on_at(deadline):
            await self._finished.wait()
        self._scope.cancel()

    async def _next_due(self) -> int | None:
        # Noted before the read: a send that ends during it can make its task's next notice due.
        closing_at, was_idle = self._closing_at, not self._under_way
        if closing_at is not None and self._failed:
            self._finished.set()  # a closing host does not wait for storage to recover
            return None
        try:
            await self._release_unsent()
            due = await self._survey()
        except StorageError:
            self._failed = True
            raise
        if closing_at is None:
            return due
        if due is not None and due <= closing_at:
            return 0  # at once, even if the clock has gone back since
        if was_idle:
            self._finished.set()
        return None

    async def _wake_actors(self, nursery: trio.Nursery) -> None:
        until = self._clock.now() if self._closing_at is None else self._closing_at
        claim = functools.partial(outbox.claim, room=self._room(), until=until)
        try:
            sends = await self._registry.commit(claim)
        except StorageError:
            self._failed = True
            raise
        for send in sends:
            actor = self._under_way[send] = self._actor_of(send.task)
            self._recipients[send.channel][send.recipient] += 1
            actor.deliver(send, self._channels, nursery, functools.partial(self._done, send))

    def _done(self, send: PendingSend) -> None:
        del self._under_way[send]
        recipients = self._recipients[send.channel]
        recipients[send.recipient] -= 1
        if not recipients[send.recipient]:
            del recipients[send.recipient]
        self._registry.announce(OUTBOX)  # there is room for another

    def _room(self) -> outbox.Room:
        return {
            channel: dict(recipients)
            for channel, recipients in self._recipients.items()
            if len(recipients) < _RECIPIENTS_PER_CHANNEL
        }

    async def _release_unsent(self) -> None:
        """After a failure, let go of any notice that this host has claimed without knowing it."""
        if self._failed:
            keys = [send.notice.key for send in self._under_way]
            await self._registry.commit(functools.partial(outbox.release, keep=keys))
            self._failed = False

    async def _survey(self) -> int | None:
        """Call off the sends of notices that were dropped, and give when the next is due."""
        under_way, room = dict(self._under_way), self._room()
        keys = [send.notice.key for send in under_way]
        wanted, due = await self._registry.read(
            lambda db: (outbox.outstanding(db, keys), outbox.next_due(db, room))
        )
        for send, actor in under_way.items():
            if send.notice.key not in wanted:
                actor.call_off(send)
        return due
