"""Give a body the outcomes of its calls in the order of their positions, in every run.

A body with one branch needs none of this. With several, trio runs them in any order, so two things
are held back:

- **An outcome** waits for its turn: until the one before it has been given, and the body has done
  all that it can at once with that one. The first run waits in the same way, and so a race has the
  same winner in both.
- **A call with no outcome yet** waits until the replay has caught up, so that a divergence is found
  before any new effect. A call that no entry matches waits too, since it can tell that it is new,
  and not an edited one, only once the other branches have taken their own entries.

The next outcome may be one that the body no longer asks for. The replay is then *stalled*. It waits
as long as the body may be on its way there, and then gives the entry to a waiting call of its name,
or goes on without it. If all that lay before the call was a plain sleep, that is ended at once.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import attrs
import trio

from creche.actors.branches.tracking import BlockedIn, Branches
from creche.actors.task import TaskActor
from creche.actors.timers.alarm_heap import Alarm
from creche.actors.timers.wall_clock import Clock
from creche.model.journal import Entry
from creche.model.replay_matching import Unclaimed
from creche.model.validation import millis
from creche.model.values.digest import likeness, parts_of, sole_owners

T = TypeVar("T")

#: Seconds that a stalled replay allows the body, beyond what the first run took to get there.
_SLACK = 2.0
#: A branch that seems to be on its way may only be about to block, and would then make no call. So
#: a replay that has an edited call waiting looks again after this many seconds.
_SECOND_LOOK = 0.05


@attrs.define(eq=False)
class Beginning:
    """A call that is waiting to begin."""

    kind: str
    name: str
    digest: str
    #: It has an entry, from a run that was cut off.
    resumed: bool
    #: It may take an entry with other inputs.
    may_guess: bool
    #: The body's cancel scopes around it.
    scopes: Sequence[trio.CancelScope]
    #: For a wait that ended while no host had the task: when, and the position that it is to have.
    over_at: int | None = None
    position: int | None = None
    #: The entry that it has been given as a guess.
    guessed: Entry | None = None
    admitted: trio.Event = attrs.field(factory=trio.Event)

    @property
    def guesses(self) -> bool:
        """Not once it is cancelled: so may the entry's own call have been, before it was made."""
        return self.may_guess and not any(scope.cancel_called for scope in self.scopes)


class ReplayOrder:
    def __init__(
        self,
        recorded: Iterable[Entry],
        unclaimed: Unclaimed,
        *,
        last: int,
        actor: TaskActor,
        clock: Clock,
        branches: Branches,
        on_ambiguity: Callable[[Entry], None],
    ) -> None:
        #: The highest position that has been given out.
        self.last = last
        #: An outcome was given after one that had followed it.
        self.was_lost = False
        self._unclaimed = unclaimed
        self._actor = actor
        self._clock = clock
        self._branches = branches
        self._on_ambiguity: Callable[[Entry], None] | None = on_ambiguity
        # The outcomes that the body has yet to be given: those of earlier runs, and of this one.
        self._recorded = collections.OrderedDict((entry.position or 0, entry) for entry in recorded)
        self._new: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._claimed: set[int] = set()
        self._passed_over: set[int] = set()
        self._ready: dict[int, trio.Event] = {}
        self._beginning: dict[Beginning, None] = {}
        self._waiting: set[trio.lowlevel.Task] = set()
        self._settling = self._by_alarm = False
        self._stalled_at: float | None = None
        self._alarm: Alarm | None = None
        # What stalls have shown, so that none is sat out twice.
        self._resumed_may_begin = self._new_may_begin = self._inputs_changed = False

    @property
    def awaited(self) -> Entry | None:
        """The outcome of an earlier run that is to be given next."""
        return _first(self._recorded.values())

    def claim(self, position: int) -> None:
        if position in self._recorded:
            self._claimed.add(position)
        self.was_lost |= position in self._passed_over

    def drop(self, position: int) -> None:
        """Keep no place for a recorded outcome: it is given whenever it is asked for, if ever."""
        if self._recorded.pop(position, None) is not None and self._waiting:
            self._stalled_at = None
            self._settle()

    def place(self) -> int:
        """The position of a new outcome."""
        self.last += 1
        self._new[self.last] = None
        return self.last

    async def wait_to_begin(self, call: Beginning) -> None:
        if call.over_at is not None or not self._may_begin(call):
            self._beginning[call] = None
            await self._wait(call.admitted)

    async def wait_turn(self, position: int) -> None:
        """Call `given` next, even if this raises."""
        ordered = position in self._recorded or position in self._new
        busy = self._settling or self._branches.are_starting
        if ordered and (busy or position not in self._next()):
            self._ready[position] = turn = trio.Event()
            await self._wait(turn)

    def given(self, position: int, *, branched: bool) -> None:
        self._recorded.pop(position, None)
        self._new.pop(position, None)
        self._claimed.discard(position)
        self._stalled_at = None
        if branched or self._waiting:
            self._settle()

    def release(self) -> None:
        """The run is being stopped or is over, and nothing is held back any more."""
        self._clock.unset(self._alarm)
        for event in (*self._ready.values(), *(call.admitted for call in self._beginning)):
            event.set()
        self._ready.clear()
        self._beginning.clear()
        if self._actor.over:
            self._on_ambiguity = None  # it refers to the replay, which refers to this

    async def _wait(self, event: trio.Event) -> None:
        if self._actor.stopping is not None:
            return self.release()
        self._waiting.add(task := trio.lowlevel.current_task())
        self._settle()
        try:
            # In the first run the call had its outcome, whatever was cancelled around it.
            with trio.CancelScope(shield=True):
                return await event.wait()
        finally:
            self._waiting.remove(task)

    def _next(self) -> list[int | None]:
        recorded = _first(self._recorded)
        return (
            [recorded, _first(self._new)] if recorded is None or self._new_may_begin else [recorded]
        )

    def _may_begin(self, call: Beginning) -> bool:
        caught_up = not self._recorded or self._new_may_begin
        if call.resumed:
            return caught_up or self._resumed_may_begin
        return caught_up and self._candidate(call) is None

    def _candidate(self, call: Beginning) -> Entry | None:
        return self._unclaimed.next_for(call.kind, call.name, call.digest) if call.guesses else None

    def _admit(self, call: Beginning, guess: Entry | None = None) -> None:
        if guess is not None:
            call.guessed = self._unclaimed.guess(guess, call.digest)
            self.claim(guess.position or 0)
            self._inputs_changed = True
        del self._beginning[call]
        call.admitted.set()

    def _settle(self, *, by_alarm: bool = False) -> None:
        self._by_alarm = by_alarm
        if not self._settling and not self._actor.over:
            self._settling = True
            self._branches.when_settled(self._advance)

    def _advance(self) -> None:
        self._settling = False
        self._clock.unset(self._alarm)
        while self._ready or self._beginning:
            for position in self._next():
                if position in self._ready:
                    return self._ready.pop(position).set()
            some_may = not self._recorded or self._new_may_begin or self._resumed_may_begin
            if some_may and (admitted := list(filter(self._may_begin, self._beginning))):
                for call in sorted(admitted, key=lambda call: call.over_at or 0):
                    call.position = None if call.over_at is None else self.place()
                    self._admit(call)
                return self._settle()
            if not self._end_stall():
                break
        return None

    def _end_stall(self) -> bool:
        """If the replay has been stalled for long enough, do something about it and say so."""
        candidates = [entry for call in self._beginning if (entry := self._candidate(call))]
        awaited = self.awaited or _first(candidates)
        overtaking = bool(candidates) or any(position in self._recorded for position in self._ready)
        if awaited is None or awaited.position in self._claimed:
            return False
        if self._new_may_begin and not overtaking:
            return False
        rivals = [
            call
            for call in self._beginning
            if call.guesses
            and self._unclaimed.is_open_to(awaited, call.kind, call.name, call.digest)
        ]
        blocked = self._what_blocks_the_body()
        # Once a step may be running, a sleep may be that step's.
        if None in blocked and not (self._resumed_may_begin or self._new_may_begin):
            self._branches.end_sleep(awaited.lead)
        patience = self._patience(awaited, blocked, contested=bool(rivals))
        # A step that was cut off may be what the rest of the body is waiting for.
        if not self._resumed_may_begin and any(call.resumed for call in self._beginning):
            self._resumed_may_begin = self._has_waited(min(patience, _SLACK))
            return self._resumed_may_begin
        if not self._has_waited(patience, look_again=bool(rivals) and not self._by_alarm):
            return False
        if rivals:
            self._guess(awaited, rivals, all_have_come=BlockedIn.LOCK not in blocked)
            self._settle()
            return False
        if overtaking and awaited.position in self._recorded:
            self._passed_over.add(self._recorded.popitem(last=False)[0])
        else:
            self._new_may_begin = True
        return True

    def _what_blocks_the_body(self) -> set[BlockedIn | None]:
        """What its branches are waiting in, other than those that are held back here."""
        parked = {waiter.branch for waiter in self._actor.slot.waiters.values()}
        blocked = self._branches.blocked(self._waiting | parked) - {BlockedIn.BRANCHES}
        return blocked | {None} if parked else blocked

    def _patience(
        self, awaited: Entry, blocked: set[BlockedIn | None], *, contested: bool
    ) -> float:
        if not blocked:
            return 0
        has_stalled = self._inputs_changed if contested else bool(self._passed_over)
        if has_stalled and BlockedIn.LOCK in blocked:
            return 0  # its lead was spent in the queue for a lock, which a call here may hold
        slack = 0 if has_stalled else _SLACK
        # A branch that sleeps or does I/O can be on its way. So can one that waits for a message
        # from outside the body, though a waiting call of the entry's name makes that unlikely.
        on_its_way = None in blocked or (BlockedIn.MESSAGE in blocked and not contested)
        return slack + (min(10 * awaited.lead, awaited.lead + 10) if on_its_way else 0)

    def _has_waited(self, seconds: float, *, look_again: bool = False) -> bool:
        now = trio.current_time()
        self._stalled_at = now if self._stalled_at is None else self._stalled_at
        left = self._stalled_at + seconds - now
        if left > 0:
            pause = min(left, _SECOND_LOOK) if look_again else left
            look = functools.partial(self._settle, by_alarm=True)
            self._alarm = self._clock.set(self._clock.now() + millis(pause), look)
        return left <= 0

    def _guess(self, entry: Entry, rivals: list[Beginning], *, all_have_come: bool) -> None:
        if not all_have_come:
            # The entry's own call may be behind a lock that one of these holds.
            for call in rivals:
                self._admit(call, self._unclaimed.closest(call.kind, call.name, call.digest))
            return None
        scores = [likeness(entry.digest or "", call.digest) for call in rivals]
        if scores.count(max(scores)) > 1 and entry.position is not None and self._on_ambiguity:
            return self._on_ambiguity(entry)
        self._admit(rivals[scores.index(max(scores))], entry)
        return self._guess_on(rivals)

    def _guess_on(self, rivals: list[Beginning]) -> None:
        """Give out the next outcomes too, so that a wide fan-out does not stall for each."""
        owners = sole_owners((call, call.digest) for call in rivals)
        for entry in itertools.islice(self._recorded.values(), 1, None):
            found = {owners[part] for part in parts_of(entry.digest or "") if part in owners}
            if len(found) != 1 or (call := found.pop()) not in self._beginning:
                return
            if not self._unclaimed.is_open_to(entry, call.kind, call.name, call.digest):
                return
            self._admit(call, entry)


def _first(values: Iterable[T]) -> T | None:
    return next(iter(values), None)
