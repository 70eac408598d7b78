"""One run of a body against its journal.

Every step, sleep, wait and spawn goes the same way. `Replay.begin` has the `EntryFinder` look
for the call's entry. If an earlier run recorded its outcome, `Replay.repeat` gives that again.
Otherwise the call does its work, and `Replay.finish` records how that ended: with a value, with an
error, or *abandoned*, when a cancel scope of the body's own cut it off. A crash or a stop records
nothing, so the call is made again. Outcomes reach the body as the `ReplayOrder` lets them, and
where the past cannot be given back, a `Divergence` stops the run.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import NoReturn, TypeVar

import attrs
import outcome
import trio

from creche.actors.branches.tracking import Branches, Deadline, scopes_within
from creche.actors.environment import Environment
from creche.actors.task import TaskActor
from creche.actors.timers.wall_clock import Clock
from creche.model import outcomes, redo
from creche.model.enums import StepStatus
from creche.model.errors import Conflict, InvalidInput
from creche.model.journal import (
    CHILD,
    JOIN,
    MEMO,
    SLEEP,
    STEP,
    Entry,
    Plan,
    in_order,
    outer_prefixes,
)
from creche.model.replay_matching import Unclaimed
from creche.model.values.exceptions import rebuild_error, record_error, was_masked
from creche.supervisors.body.divergence import Divergence, unwind
from creche.supervisors.body.entry_finder import EntryFinder
from creche.supervisors.body.journal import Journal
from creche.supervisors.body.replay_order import ReplayOrder

T = TypeVar("T")

#: Commits an entry together with its effect, and gives the entry as it was stored.
Commit = Callable[[Entry], Awaitable[Entry]]

#: Exceptions hold their frames, so only the latest are kept to tell which ended the attempt.
_ERRORS_KEPT = 256


@attrs.define(eq=False, kw_only=True)
class BodyCall(redo.Seen):
    """A step, sleep, wait or spawn that the body has asked for."""

    #: Other branches may run beside it.
    branched: bool
    #: The body's own cancel scopes around it that have a deadline.
    scopes: Sequence[Deadline]
    #: An earlier run made it too.
    known: bool
    #: The position of its outcome, if it is a wait that ended while no host had the task.
    place: int | None = None

    @property
    def is_recorded(self) -> bool:
        return self.entry.position is not None


class Replay:
    def __init__(
        self,
        journal: Journal,
        past: Sequence[Entry],
        plan: Plan,
        *,
        answered: Mapping[str, int],
        actor: TaskActor,
        clock: Clock,
        environment: Environment,
        branches: Branches,
        resume: bool,
        repeats: bool,
    ) -> None:
        self.journal = journal
        self.calls: list[BodyCall] = []
        #: Those that were made inside each step, by its prefix.
        self.inside: dict[str, list[BodyCall]] = {}
        #: Whether the body runs again by itself, after a crash or a failure.
        self.repeats = repeats
        self.memos = {entry.key.name: entry.value for entry in past if entry.key.kind == MEMO}
        self._actor = actor
        self._clock = clock
        self._convert = environment.convert
        self._resume = resume
        self.branches = branches
        self._given = 0
        self._tries = 0
        self._children: Iterator[str] | None = None
        self._divergence = Divergence(actor, plan)
        self._past = past
        self._answered = answered

    # These are made at the first call, since a short task may make none.

    @functools.cached_property
    def _finder(self) -> EntryFinder:
        finder = EntryFinder(
            self.journal,
            self._past,
            self._divergence,
            answered=self._answered,
            actor=self._actor,
            clock=self._clock,
            branches=self.branches,
        )
        if not self._actor.over:
            self._actor.on_stop = finder.order.release
        return finder

    @functools.cached_property
    def _unclaimed(self) -> Unclaimed:
        return self._finder.unclaimed

    @functools.cached_property
    def _order(self) -> ReplayOrder:
        return self._finder.order

    @functools.cached_property
    def _with_errors(self) -> collections.deque[BodyCall]:
        return collections.deque()

    @property
    def plan(self) -> Plan:
        return self._divergence.plan

    @property
    def suspending(self) -> bool:
        """The run is being stopped, and another will go on from its journal."""
        stop = self._actor.stopping
        return stop is not None and stop.releases and self._resume

    @property
    def did_nothing_new(self) -> bool:
        """Since the journal was prepared for this attempt."""
        return self._order.last == self.plan.base

    def children_ahead(self, count: int) -> list[str]:
        """The ids of the next children that earlier runs spawned. Each is given once."""
        if self._children is None:
            spawned = (CHILD, StepStatus.SUCCEEDED)
            self._children = (
                e.value for e in self._finder.past if e.value and (e.key.kind, e.status) == spawned
            )
        return list(itertools.islice(self._children, count))

    def unmet(self, kind: str) -> list[Entry]:
        """The waits that an earlier run left open, and that this one has not come to."""
        return [e for e in self._unclaimed.unfinished.values() if e.key.kind == kind]

    async def begin(self, kind: str, name: str, digest: str, *, may_guess: bool = True) -> BodyCall:
        """Find a call's entry, or give it a new one. Only a stop cuts this short."""
        actor, branched = self._actor, not self.branches.caller_is_alone
        if actor.ended:
            raise Conflict(f"task {actor.record.short_id} has ended, so its {kind} was not run")
        await self._unwind_if_stopped()
        path = actor.slot.path or ""
        name = path + name
        if branched and kind != JOIN and self.branches.is_twin((kind, name, digest, self._tries)):
            if self.repeats and kind in (STEP, SLEEP):
                await self._divergence.refuse_twins(kind, name)
            self._finder.has_twins = True
        began, handling = self._given, self.branches.handling()
        lead = self.branches.lead()
        entry, place = await self._finder.find(
            kind, name, digest, branched=branched, may_guess=may_guess
        )
        if actor.stopping is not None:
            await self._unwind_if_stopped()
            await trio.lowlevel.checkpoint_if_cancelled()
        digest = self._unclaimed.digest_to_record(kind, name, digest)
        if known := entry is not None:
            assert entry is not None
            if entry.position is None:
                entry = entry._replace(digest=digest, lead=lead)
        else:
            key = self._unclaimed.new_key(kind, name)
            entry = Entry(key, StepStatus.PENDING, digest, started_at=self._clock.now(), lead=lead)
        if entry.position is None and kind != JOIN and actor.caught_up():
            # The cancel takes a few turns to reach an asyncio body, and must come before the call.
            self.branches.when_settled((settled := trio.Event()).set)
            await settled.wait()
        call = BodyCall(
            entry,
            began,
            handling=handling,
            in_cleanup=type(handling).__name__ in ("Cancelled", "CancelledError"),
            branched=branched,
            scopes=self.branches.deadlines(),
            known=known,
            place=place,
        )
        self.calls.append(call)
        for prefix in outer_prefixes(path):
            self.inside.setdefault(prefix, []).append(call)
        if handling is not None:
            self._keep_errors_of(call)
        return call

    async def _unwind_if_stopped(self) -> None:
        if self.suspending or self._divergence.found:
            # What cleanup undid here, the next run would find in the journal as if it still stood.
            self._actor.cleans_up = True
            await unwind()

    def give_up_place(self, call: BodyCall) -> None:
        """A wait that seemed to be over goes on."""
        if call.place is not None:
            self._order.given(call.place, branched=True)
            call.place = None

    async def repeat(self, call: BodyCall, read: Callable[[str], T]) -> T:
        """Give a recorded call its outcome again. ``read`` makes a value of its JSON."""
        entry = call.entry
        try:
            with trio.CancelScope(shield=True):
                stored = entry.value
                if stored is None and entry.key.kind == STEP and entry.status in _WITH_VALUES:
                    stored = await self.journal.value(entry)
                if entry.status is not StepStatus.ABANDONED:
                    # Before its turn, so that no later outcome overtakes it while it is read.
                    value = await outcome.acapture(self._convert, read, stored or "")
                await trio.lowlevel.checkpoint()
                if call.branched:
                    await self._order.wait_turn(entry.position or 0)
            if self._actor.stopping is not None:
                await trio.lowlevel.checkpoint_if_cancelled()
            self._restore_deadlines(call)
            if entry.status is StepStatus.ABANDONED:
                await self._be_abandoned(call)
            try:
                return value.unwrap()
            except InvalidInput as error:
                await self._divergence.refuse(str(error))
        finally:
            self._give(call)

    async def repeat_or_raise(self, call: BodyCall, read: Callable[[str], T]) -> T:
        """Like `repeat`, for a call whose failure is an exception that `fail` recorded."""
        if call.entry.status is StepStatus.SUCCEEDED:
            return await self.repeat(call, read)
        raise self.blame(call, await self.repeat(call, self._rebuild))

    async def recall(self, prefix: str, read: Callable[[str], T]) -> list[tuple[str, T]]:
        """The names and values of earlier steps, which the replay then no longer waits for."""
        path = self._actor.slot.path or ""
        found = [
            entry
            for entry in in_order(self._finder.past)
            if entry.key.kind == STEP
            and entry.key.name.startswith(path)
            and entry.key.own_name.startswith(prefix)
        ]
        for entry in found:
            self._order.drop(entry.position or 0)
        await trio.lowlevel.checkpoint()
        try:
            return [
                (
                    entry.key.own_name,
                    await self._convert(read, entry.value or await self.journal.value(entry)),
                )
                for entry in found
                if entry.status is StepStatus.SUCCEEDED
            ]
        except InvalidInput as error:
            await self._divergence.refuse(str(error))

    def pass_over(self, prefix: str) -> None:
        """Keep no place in the order for the earlier calls under ``prefix``. None will be made."""
        for entry in self._finder.past:
            if entry.key.name.startswith(prefix):
                self._order.drop(entry.position or 0)

    def _rebuild(self, stored: str) -> Exception:
        return rebuild_error(stored, on_unkept=lambda why: self._divergence.stop(str(why)))

    async def finish(
        self,
        call: BodyCall,
        status: StepStatus,
        value: str | None,
        *,
        error: str | None = None,
        commit: Commit | None = None,
    ) -> None:
        """Record a call's outcome, even if it is being cancelled, and wait for its turn."""
        before, now = call.entry, trio.current_time()
        position = call.place or self._order.place()
        entry = Entry(
            before.key,
            status,
            before.digest,
            position,
            value,
            error,
            before.tries,
            before.started_at,
            self._clock.now(),
            before.lead,
            tuple([max(0.0, scope.deadline - now) for scope in call.scopes]),
        )
        try:
            with trio.CancelScope(shield=True):
                if commit is None:
                    await self.journal.write(entry)
                else:
                    entry = await commit(entry)
                if call.branched:
                    await self._order.wait_turn(position)
        except BaseException:
            self._order.given(position, branched=call.branched)
            raise
        large = entry.key.kind == STEP and status in _WITH_VALUES
        call.entry = entry._replace(value=None) if large else entry
        self._give(call)

    async def fail(
        self,
        call: BodyCall,
        error: BaseException,
        *,
        status: StepStatus = StepStatus.FAILED,
        commit: Commit | None = None,
    ) -> None:
        """Record what a call raised, unless that comes of the run being stopped.

        An error is recorded with its URLs masked. If that changes it, this raises the masked one,
        so that the first run sees what a replay will.
        """
        if self._actor.stopping is not None or self._actor.ended:
            return
        if isinstance(error, Exception):
            said, stored, masked = outcomes.describe(error), record_error(error), error
            await self.finish(call, status, stored, error=said, commit=commit)
            if was_masked(stored):
                with contextlib.suppress(InvalidInput):  # a replay will say that it cannot be made
                    masked = rebuild_error(stored).with_traceback(error.__traceback__)
                if masked is not error:
                    raise self.blame(call, masked) from masked.__cause__
            self.blame(call, error)
        elif _is_own_cancellation(error, self._actor):
            await self.finish(call, StepStatus.ABANDONED, call.entry.value, commit=commit)

    def skip(self, call: BodyCall) -> None:
        """Leave a call unrecorded, since a replay can tell its outcome without an entry."""
        if self.calls[-1] is call:
            self.calls.pop()
        self.branches.note_outcome()

    def blame(self, call: BodyCall, error: Exception) -> Exception:
        """Note that a call raises ``error``, in case that ends the attempt."""
        call.error = error
        self._keep_errors_of(call)
        self._unclaimed.note_failure(call.entry.key, call.entry.digest or "")
        return error

    def offer_again(self, entries: Sequence[Entry]) -> None:
        """Let the next try of a step replay these, which its last try recorded inside it."""
        self._finder.offer(entries)
        self._tries += 1  # so its calls are no twins of those of the last try

    def _give(self, call: BodyCall) -> None:
        self._given += 1
        call.ended, call.scopes = self._given, ()
        self._order.given(call.entry.position or 0, branched=call.branched)
        self.branches.note_outcome()

    def _keep_errors_of(self, call: BodyCall) -> None:
        self._with_errors.append(call)
        if len(self._with_errors) > _ERRORS_KEPT:
            oldest = self._with_errors.popleft()
            oldest.error = oldest.handling = None

    def _restore_deadlines(self, call: BodyCall) -> None:
        """A replay takes no time, so leave the body's own scopes no more than they had then."""
        entry = call.entry
        # A retry has all its time again, but for the calls that were cut off for good.
        afresh = (entry.position or 0) <= self.plan.base
        for scope, left in zip(call.scopes, entry.time_left, strict=False):
            if not afresh or (left == 0 and entry.status is StepStatus.ABANDONED):
                scope.deadline = min(scope.deadline, trio.current_time() + left)

    async def _be_abandoned(self, call: BodyCall) -> NoReturn:
        entry = call.entry
        lasted = ((entry.ended_at or 0) - (entry.started_at or entry.ended_at or 0)) / 1000
        # What cut it off may be a timer in another branch, which has all of its time to run again.
        await trio.sleep(max(0, lasted) + entry.lead + 10)
        await self._divergence.refuse_not_cut_off(entry)


_WITH_VALUES = (StepStatus.SUCCEEDED, StepStatus.FAILED, StepStatus.INTERRUPTED)


def _is_own_cancellation(error: BaseException, actor: TaskActor) -> bool:
    """Whether a cancel scope of the body's is behind it, and not the fall of the whole host."""
    if not isinstance(outcomes.first_cause(error), trio.Cancelled):
        return False
    scopes = scopes_within(trio.lowlevel.current_task(), actor.grace.scope)
    return any(scope.cancel_called for scope in scopes)
