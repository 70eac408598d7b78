"""The journal of a remote attempt: it comes with the attempt, and grows through a `Link`.

A `Link` may allow few records, as Temporal does, so entries share them where that loses nothing.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import trio

from creche.actors.task import TaskActor
from creche.model.end_of_run import Stop
from creche.model.enums import Status, StepStatus
from creche.model.errors import InvalidInput
from creche.model.journal import (
    CHILD,
    SIGNAL,
    SLEEP,
    SPENT,
    STEP,
    Entry,
    Key,
    from_link,
    in_order,
    next_record,
    to_link,
)
from creche.model.task import Outcome
from creche.supervisors.body.host_link import HostLink
from creche.supervisors.body.journal import Past

#: The kind of an entry that says that a child has ended. Its occurrence is its place among those.
_ENDING = "ending"
#: The entry that a run writes so that its records are numbered after those of all earlier runs.
_RUN = Key("run")
#: The kinds that belong to no call of the body, and so are not replayed.
_ASIDE = (_ENDING, _RUN.kind, SPENT)


class Link(Protocol):
    """An attempt's way back to whoever keeps its task."""

    async def record(self, key: str, value: str, /) -> None:
        """Return once a record is durable. Raise `InvalidInput` if it cannot be kept.

        Both texts are opaque, and each record of a task has a key of its own.
        """

    def progress(self, text: str, /) -> None:
        """Pass on what the task is doing. Only the latest matters."""

    async def wait_cancelled(self) -> None:
        """Return when the attempt is to stop."""


class LinkJournal:
    def __init__(
        self, arguments: str, steps: Mapping[str, str], link: Link, host: HostLink, actor: TaskActor
    ) -> None:
        self._arguments = arguments
        self._entries = {entry.key: entry for entry in from_link(steps)}
        self._number = next_record(steps)
        #: The children that are known to have ended, each with its place in that order.
        self.endings = {key.name: key.occurrence for key in self._entries if key.kind == _ENDING}
        self._ending = trio.Lock()
        self._run_number: int | None = None
        self._link = link
        self._host = host
        self._actor = actor
        # One record is sent at a time, so that a crash leaves no gap in the order of outcomes.
        self._sending = trio.Lock()
        # The entries that are yet to be sent, oldest first.
        self._unsent: dict[Key, Entry] = {}
        # The calls that are known to have begun, and have no outcome.
        self._open = {key for key, entry in self._entries.items() if _is_open(entry)}

    async def load(self) -> Past:
        entries = in_order(e for e in self._entries.values() if e.key.kind not in _ASIDE)
        for entry in entries:
            if entry.key.kind == SIGNAL and entry.status is not StepStatus.SUCCEEDED:
                kept = json.loads(entry.value or "{}")
                if "withdrawn" in kept:  # a crash may have come before the host was told
                    await self._host.withdraw(kept["withdrawn"], kept["id"])
        for entry in [e for e in self._entries.values() if e.key.kind == SPENT]:
            if entry.key.name.startswith(self._host.task_id):  # and not of a task that it retries
                await self._host.charge(json.loads(entry.value or ""))
        return Past(self._arguments, entries)

    async def record_charge(self, charge: Mapping[str, object], *others: Entry) -> None:
        key = Key(SPENT, f"{self._host.task_id} {charge['id']}")
        await self.write(Entry(key, StepStatus.SUCCEEDED, value=json.dumps(charge)), *others)
        with self._actor.grace.settling():
            await self._host.charge(charge)

    async def run_number(self) -> int:
        """A number that is higher than any that an earlier run of the task was given."""
        if self._run_number is None:
            await self.write(Entry(_RUN, StepStatus.SUCCEEDED))
            self._run_number = self._run_number or self._number
        return self._run_number

    async def record_ending(self, child_id: str) -> None:
        async with self._ending:
            if child_id not in self.endings:
                key = Key(_ENDING, child_id, len(self.endings))
                # With a position before all others, it outlasts any ``retry(from_step=)``.
                await self.write(Entry(key, StepStatus.SUCCEEDED, position=0))
                self.endings[child_id] = key.occurrence

    async def value(self, entry: Entry, /) -> str:
        return self._entries[entry.key].value or ""

    async def write(self, *entries: Entry) -> None:
        for entry in entries:
            self._unsent.pop(entry.key, None)
            self._unsent[entry.key] = entry
            (self._open.add if _is_open(entry) else self._open.discard)(entry.key)
        if all(map(self._can_wait, entries)):
            self._entries.update((entry.key, entry) for entry in entries)
            await trio.lowlevel.cancel_shielded_checkpoint()
        else:
            await self._send(entries)
        self._actor.slot.touch()

    async def flush(self) -> None:
        """Send what was left to go with a later record."""
        await self._send(list(self._unsent.values()))

    def _can_wait(self, entry: Entry) -> bool:
        """The end of a sleep with nothing to race against, which a replay finds from the clock."""
        ended = entry.key.kind == SLEEP and entry.status is StepStatus.SUCCEEDED
        return ended and not entry.time_left and not self._open

    async def _send(self, entries: Sequence[Entry]) -> None:
        """Send these, in the company of whatever other branches have written meanwhile."""
        try:
            # A link that is down must not keep a stopped task for longer than its grace.
            with self._actor.grace.settling():
                async with self._sending:
                    while mine := [e for e in entries if self._unsent.get(e.key) is e]:
                        try:
                            await self._send_record(list(self._unsent.values()))
                        except InvalidInput:
                            if len(self._unsent) == 1:
                                raise
                            await self._send_record(mine)  # it may have refused another's entry
        except InvalidInput as error:
            # A step's value gives way to the error, which is recorded in its place. Past any other
            # refusal, a body that caught the error would go on with no journal.
            if not any(e.key.kind == STEP and e.status is StepStatus.SUCCEEDED for e in entries):
                why = f"Its journal could not be written: {error}"
                self._actor.stop(Stop(Outcome(Status.FAILED, error=why)))
            raise
        finally:
            self._forget(entries)

    async def _send_record(self, entries: Sequence[Entry]) -> None:
        """Send as many of the first of these as fit in one record."""
        key, value, sent = next(to_link(entries, self._number))
        self._number += 1
        await self._link.record(key, value)
        self._entries.update((entry.key, entry) for entry in sent)
        self._forget(sent)

    def _forget(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if self._unsent.get(entry.key) is entry:
                del self._unsent[entry.key]

    async def failed_children(self, past: Sequence[Entry], /, *, blocked: bool) -> Collection[str]:
        ids = [e.value for e in past if (e.key.kind, e.status) == (CHILD, StepStatus.SUCCEEDED)]
        if not ids:
            return ()
        return list(
            await self._host.request("failed", self._host.new_id(), ids=ids, blocked=blocked)
        )

    async def answered(self, past: Sequence[Entry], /) -> Mapping[str, int]:
        return {}

    async def progress(self, said: str, /, *, replayed: bool) -> None:
        await self._actor.slot.attend(trio.lowlevel.checkpoint)
        self._link.progress(said)

    def show(self, entry: Entry, /) -> None:
        """It would cost a record at the other end of the link."""

    async def note(self, kind: str, detail: str, /) -> None:
        """The history is the host's, which is told only of progress and of the ending."""


def has_open_children(entries: Sequence[Entry]) -> bool:
    ended = {entry.key.name for entry in entries if entry.key.kind == _ENDING}
    return any(
        (entry.key.kind, entry.status) == (CHILD, StepStatus.SUCCEEDED) and entry.value not in ended
        for entry in entries
    )


def _is_open(entry: Entry) -> bool:
    return entry.status in (StepStatus.RUNNING, StepStatus.RETRYING)
