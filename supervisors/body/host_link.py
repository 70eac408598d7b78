"""A remote body's requests to its host, which has the ledger.

Whatever carries them keeps each request and its reply under a key, for all the runs of the task.
So a replay that asks under the same key is answered at once, even while no host is open.
`supervisors/remote_requests.py` is the other end.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, TypeVar, runtime_checkable

import trio

from creche.actors.run.slots import Waiter
from creche.actors.subscriptions import Watch
from creche.actors.task import TaskActor
from creche.model.end_of_run import Stop
from creche.model.enums import Status, Waiting
from creche.model.errors import CrecheError, InvalidInput
from creche.model.task import Outcome
from creche.model.values.exceptions import rebuild_error

#: Seconds that a run must stay parked before it gives up its slot.
_BRIEF = 0.25
#: A run keeps its slot through these, which need nothing of other tasks or of people.
_TIMERS = (Waiting.SLEEP, Waiting.BACKOFF)

T = TypeVar("T")


@runtime_checkable
class RequestLink(Protocol):
    """What a `Link` adds, so that its tasks can wait for signals and spawn children."""

    async def ask(self, key: str, request: str, /) -> None:
        """Return once the request is sure to reach `Assignment.serve`, if its key is new."""

    async def reply(self, key: str, /) -> str:
        """Wait for the reply under this key. Every run of the task gets the same."""

    async def set_parked(self, parked: bool, /) -> None:
        """The run only waits for its host, and needs no slot; or it needs one, and waits for it."""


class HostLink:
    """One for each run."""

    def __init__(
        self,
        link: object,
        actor: TaskActor,
        *,
        task_id: str,
        budgeted: bool,
        watch: Watch,
        nursery: trio.Nursery,
        new_id: Callable[[], str],
    ) -> None:
        """``actor`` and ``watch`` are those of the run's stand-in."""
        self.task_id = task_id
        self.budgeted = budgeted
        #: The children that the body has handles on.
        self.children: dict[str, Watch] = {}
        #: The waits that this run has withdrawn, each with the id that has taken its place.
        self.heirs: dict[str, str] = {}
        self.new_id = new_id
        self._link = link if isinstance(link, RequestLink) else None
        self._actor = actor
        self._nursery = nursery
        self._watch = watch
        self._moved = trio.Event()
        self._has_parked = self._gave_up_slot = False

    @property
    def carries_requests(self) -> bool:
        return self._link is not None

    def require(self, method: str) -> None:
        if not self.carries_requests:
            raise InvalidInput(
                f"ctx.{method} needs the host's ledger, and this lane carries no requests to the "
                "host; call it from a task in a local lane, and let that task spawn the remote work"
            )

    async def post(self, call: str, key: str, /, **given: object) -> None:
        """Make a request, and wait only until it is durable."""
        assert self._link is not None
        await self._link.ask(f"{call} {key}", json.dumps({"call": call, **given}))

    async def request(self, call: str, key: str, /, **given: object) -> Any:
        """Make a request, and give or raise what the host replies."""
        assert self._link is not None
        await self.post(call, key, **given)
        reply = json.loads(await self._link.reply(f"{call} {key}"))
        if reply.get("cancelled"):
            self._actor.stop(Stop(Outcome(Status.CANCELLED)))
            await trio.lowlevel.checkpoint_if_cancelled()
        if "error" in reply:
            raise rebuild_error(reply["error"])
        return reply["value"]

    async def insist(self, call: str, key: str, /, **given: object) -> Any:
        """Like `request`, for one whose effect the body must hear of. Only a stop cuts it short."""
        try:
            return await self.request(call, key, **given)
        except trio.Cancelled:
            if self._actor.stopping is not None:
                raise
            with self._actor.grace.settling():
                return await self.request(call, key, **given)
            raise

    async def withdraw(self, wait_id: str, heir: str) -> None:
        await self.post("withdraw", wait_id, id=wait_id, heir=heir)

    async def charge(self, charge: Mapping[str, Any]) -> None:
        """Under a budget, it must be counted before the next step asks for room."""
        waits = self.budgeted and self._actor.stopping is None
        await (self.request if waits else self.post)("charge", charge["id"], **charge)

    async def park(self, waiter: Waiter, until: Callable[[], Awaitable[T]]) -> T:
        """`LaneSlot.park`, for a wait during which the worker may take another task."""
        if not self._has_parked:
            self._has_parked = True
            self.start_soon(self._lend_slot)
        self._moved.set()
        result = await self._actor.slot.park(waiter, until)
        await self._regain_slot()
        return result

    async def _regain_slot(self) -> None:
        if self._gave_up_slot and self._link is not None and self._actor.stopping is None:
            await self._link.set_parked(False)
            self._gave_up_slot = False
            self._moved.set()  # other branches may still be parked

    def start_soon(self, chore: Callable[[], Awaitable[None]]) -> None:
        """Run ``chore`` beside the body, which cannot go on without it."""

        async def run() -> None:
            try:
                await chore()
            except CrecheError as error:
                why = f"It lost touch with its host: {error}"
                self._actor.stop(Stop(Outcome(Status.FAILED, error=why)))

        if not self._actor.ended:
            self._nursery.start_soon(run)

    async def _lend_slot(self) -> None:
        """Or parents could fill the workers that their children are queued for."""
        assert self._link is not None
        self._watch.listeners.append(lambda: self._moved.set())
        while True:
            await self._moved.wait()
            await trio.sleep(_BRIEF)
            self._moved = trio.Event()
            if self._actor.ended:
                return
            slot = self._actor.slot
            if not slot.parked:
                await self._regain_slot()  # a branch may have woken from a sleep
            elif not self._gave_up_slot and any(
                waiter.wait.on not in _TIMERS for waiter in slot.waiters.values()
            ):
                self._gave_up_slot = True
                await self._link.set_parked(True)
