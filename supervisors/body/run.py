"""What the calls of one run share."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import attrs
import trio

from creche.actors.environment import Environment
from creche.actors.registry import Registry, Watch
from creche.actors.task import TaskActor
from creche.actors.timers.wall_clock import Clock
from creche.model.admission import Rate
from creche.model.amounts import Amounts
from creche.model.journal import Key
from creche.model.plugins import Tracer
from creche.model.values.digest import members_of_sets
from creche.storage.db.transaction import Transaction
from creche.supervisors.body.emitter import Emitter
from creche.supervisors.body.host_link import HostLink
from creche.supervisors.body.replay import Replay
from creche.supervisors.body.thread_place import ThreadPlace

T = TypeVar("T")

NO_SPAN = contextlib.nullcontext()


class Identity(NamedTuple):
    """The task as its body knows it. On a remote worker, the actor's record is another's."""

    task_id: str
    attempt: int
    due_at: int | None
    resume: bool
    #: The attempts that have failed.
    failures: int
    #: On a remote worker, how it reaches the ledger.
    host: HostLink | None = None

    @property
    def remote(self) -> bool:
        return self.host is not None


@attrs.define(eq=False)
class Run:
    actor: TaskActor
    task: Identity
    replay: Replay
    registry: Registry
    clock: Clock
    environment: Environment
    tracer: Tracer | None
    new_id: Callable[[], str]
    rates: Mapping[str, Rate]
    #: Made at the first ``emit``.
    emitter: Emitter | None
    #: The commands that it has begun outside any step.
    bare_work: int = 0
    #: The members of the sets that its arguments, steps and signals have given it.
    unordered: set[object] = attrs.field(factory=set)
    #: The children that have been read ahead of the replay, by id.
    children: dict[str, Watch] = attrs.field(factory=dict)
    #: One for each thread that its step has left running, set when it returns.
    threads: list[trio.Event] = attrs.field(factory=list)

    def note_sets(self, value: T) -> T:
        self.unordered.update(members_of_sets(value))
        return value

    async def checkpoint(self) -> None:
        """For a call that has nothing left to do."""
        await self.actor.slot.attend(trio.lowlevel.checkpoint)

    async def commit(self, operation: Callable[[Transaction, bool], T]) -> T:
        """Commit, waiting out storage errors. ``operation`` is told if it has been tried before.

        A commit that is reported to have failed may have been written all the same.
        """
        tries = itertools.count()

        def commit() -> Awaitable[T]:
            again = next(tries) > 0
            return self.registry.commit(lambda tx: operation(tx, again))

        return await self.actor.slot.attend(commit)

    def innermost_try(self) -> Try | None:
        """The step or command that the running code is in."""
        found = current_try.get()
        return found if found is not None and found.run is self else None


@attrs.define(eq=False)
class Try:
    """One try of a step; or a command that is in no step."""

    run: Run
    key: Key
    outer: Try | None
    rate: str | None = None
    reserve: Amounts = attrs.field(factory=dict)
    thread: ThreadPlace | None = None
    #: The id of the request that admitted it, if it had to ask.
    admission: str | None = None
    #: By when its rate counts it as having started.
    start_by: int | None = None
    has_emitted: bool = False

    @property
    def reservation(self) -> str | None:
        return self.admission if self.reserve else None

    def outers(self) -> Iterator[Try]:
        outer = self.outer
        while outer is not None:
            yield outer
            outer = outer.outer

    def reservations(self) -> tuple[str, ...]:
        """Its own, and those of the steps around it."""
        return tuple(each.reservation for each in (self, *self.outers()) if each.reservation)


current_try: ContextVar[Try | None] = ContextVar("creche_step", default=None)
#: How `TaskHandle.wait`, which is given no context, knows that its caller is a body.
current_run: ContextVar[Run | None] = ContextVar("creche_run", default=None)
