"""What a host plugs in."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol, final

import attrs

from creche.model.errors import Conflict, CrecheError
from creche.model.notices import Notice
from creche.model.settings import Retry
from creche.model.task import Origin, Outcome, TaskRecord


class Channel(Protocol):
    """A way to reach people. It may be handed a notice twice, under the same key."""

    @abstractmethod
    async def send(self, notice: Notice, /) -> None:
        """Return once the notice is delivered; raise to have it sent again later."""


@final
@attrs.frozen
class Alive:
    """The work behind a reported task is going on."""


@final
@attrs.frozen
class Gone:
    """There is no trace of the work behind a reported task."""

    reason: str = "backing session missing"
    #: It is known never to come back, so no grace is needed.
    tombstoned: bool = attrs.field(default=False, kw_only=True)


class Backing(Protocol):
    """The authority on the work behind the reported tasks of one runtime."""

    @abstractmethod
    async def check(self, task: TaskRecord, /) -> Alive | Gone | Outcome:
        """Say what became of the work. Raise if that is unknown: the task is then left alone."""

    async def cancel(self, task: TaskRecord, /) -> Outcome | None:
        """Return once the work has stopped; raise if it cannot be stopped now.

        Give an `Outcome` if the work ended before it heard, or its stop is ``unconfirmed``.
        """
        raise CrecheError(f"the {task.runtime} Backing has no way to cancel")

    async def recover(self, task: TaskRecord, /) -> bool:
        """A last chance, before the task is marked lost, to revive its work and say so."""
        return False


class Reporter(Protocol):
    async def __call__(
        self,
        progress: str | None = None,
        *,
        attempt: int = 1,
        started_at: int | None = None,
        declined: str | None = None,
    ) -> None:
        """Say that the body is running, and what it last said. Repeating this is harmless.

        With ``declined``, say instead why a worker has left the task for another.
        """


class RequestHandler(Protocol):
    async def __call__(self, request: str, /, *, limit: int) -> str:
        """The host's reply to what a worker gave `RequestLink.ask`. It may take days.

        Repeating this is harmless. Written as a JSON string, a reply has at most ``limit`` bytes.
        """


async def _unserved(request: str, /, *, limit: int) -> str:
    raise CrecheError("this Assignment was not made by a host, so it cannot serve requests")


@final
@attrs.frozen(kw_only=True)
class Assignment:
    """A task of a remote lane. Its record has its ``definition``, ``resume`` and ``timeout``."""

    task: TaskRecord
    #: As JSON.
    arguments: str
    retry: Retry | None
    #: The host's `Settings.max_crashes`.
    max_crashes: int
    report: Reporter
    serve: RequestHandler = _unserved
    #: A budget is over it. Pass this on to every `Attempt`.
    budgeted: bool = False
    #: For `Remote.start`: the records that a retry goes on from. `Attempt.steps` begins with them.
    steps: Mapping[str, str] = attrs.field(factory=dict)


class Remote(Backing, Protocol):
    """A `Backing` that is given a lane, and runs the tasks spawned in it somewhere else.

    A `start` or `follow` that raises is tried again after a pause, and the task is left alone.
    A `cancel` may overtake a `start`, of this host or a dead one, which must then start nothing.

    It is given a task that is under a budget only if it has ``holds_budgets = True``.
    """

    def admit(self, arguments: str, /) -> None:
        """Raise `InvalidInput` to refuse a spawn before anything is written."""
        return

    @abstractmethod
    async def start(self, assignment: Assignment, /) -> None:
        """Have the work begun. After a crash this is repeated, and must start nothing twice.

        Raise `InvalidInput` if it can never be begun: the task then fails.
        """

    @abstractmethod
    async def follow(self, assignment: Assignment, /) -> Outcome:
        """Report on the work until it ends. Being cancelled here must not stop the work."""

    async def fetch_steps(self, task: TaskRecord, /) -> Mapping[str, str] | None:
        """What `Attempt.steps` would be now, or ``None`` if that is not kept or was forgotten.

        It is optional. Without it a task shows no steps, and a retry can only start afresh.
        """
        return None

    async def forget(self, task: TaskRecord, /) -> None:
        """Delete all that is kept of an ended task, for `Session.purge`. It may be repeated."""
        raise Conflict("its Remote has no `forget`")

    async def check(self, task: TaskRecord, /) -> Alive | Gone | Outcome:
        return Alive()  # `follow` finds out


class Tracer(Protocol):
    """Sees where work begins and ends. A subclass overrides what it needs, and never raises."""

    def capture(self) -> str | None:
        """Called by a spawner. What it gives is stored as the task's ``trace``."""
        return None

    def headers(self) -> Mapping[str, str]:
        """The current span's context as HTTP headers, for commands, agents and webhooks."""
        return {}

    def attempt(self, task: TaskRecord, /) -> AbstractContextManager[object]:
        """Entered around each run of a body."""
        return _UNTRACED

    def step(self, task: TaskRecord, name: str, /) -> AbstractContextManager[object]:
        """Entered around each step that is not replayed."""
        return _UNTRACED

    def charged(self, task: TaskRecord, spent: Mapping[str, float], /) -> None:
        """Called inside an attempt or a step, once a charge is durable. A replay makes none."""
        return

    def delivery(self, task: TaskRecord, notice: Notice, /) -> AbstractContextManager[object]:
        """Entered around each send through a channel."""
        return _UNTRACED


_UNTRACED = contextlib.nullcontext()


@final
@attrs.frozen
class ChildSession:
    """An open ACP session that another session started."""

    key: str
    parent_key: str
    #: It was opened for one prompt.
    oneshot: bool = attrs.field(default=True, kw_only=True)
    #: A conversation is still bound to it.
    bound: bool = attrs.field(default=False, kw_only=True)


class Sessions(Protocol):
    """The host's own session store. A subclass overrides only what it has."""

    async def exists(self, key: str, /) -> bool:
        return True

    async def last_route(self, key: str, /) -> Origin | None:
        """Where the session was last spoken to."""
        return None

    async def release(self, key: str, /) -> None:
        """A child session's task has ended: free what it used, such as browser tabs."""
        return

    async def children(self) -> Iterable[ChildSession]:
        return ()

    async def close(self, key: str, /) -> None:
        """Close and unbind one of `children` that no task needs any more."""
        return
