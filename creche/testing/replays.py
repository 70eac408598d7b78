"""Promise 9: holds what each run of a body is given to what its earlier runs were given.

It reads no journal. It stands between the body and its `Context`, and whatever a call gives or
raises while the run is not being stopped is a *fact*. A later run that makes the same call, with
the same inputs and for the same nth time, must be given the same without running anything. Of two
such calls that are waiting at once, the one that ended first must end first again.

A retry may take back a *setback*: an error, a timeout, an abandoned call or a failed child. Such a
fact is *open* to any outcome, unless the body had dealt with it and gone on.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import attrs
import trio

from creche.actors.asyncio_bridge.either_loop import current_crossing
from creche.actors.task import TaskActor
from creche.model.errors import Conflict, SignalTimeout, TaskFailed
from creche.model.journal import CHILD, JOIN, SIGNAL, STEP
from creche.model.task import TaskRecord
from creche.model.values.digest import call_inputs
from creche.testing.snapshots import snapshot

T = TypeVar("T")

PAST = "The past does not change"
ANSWERS = "An answer goes only to its question"

_ABANDONED = "was abandoned"
#: A long message is recorded in part.
_MESSAGE = 200

#: A call's kind, its name, and a snapshot of its inputs.
_Key = tuple[str, str, str]


@attrs.define(eq=False)
class _Fact:
    key: _Key
    outcome: str
    setback: bool
    #: The task that it spawned or waited for.
    task_id: str | None
    #: Its place among the facts, as long as a replay owes it that place.
    order: int | None
    #: The body's code when it was given.
    code: object
    open: bool = False


@attrs.define(eq=False)
class _Facts:
    """Those of a body, or of the inside of one step."""

    by_key: dict[_Key, list[_Fact]] = attrs.field(factory=dict)
    inside: dict[tuple[_Key, int], _Facts] = attrs.field(factory=dict)
    #: Calls that cannot be told from others: those that concurrent branches have both made, and
    #: all of a kind and name whose inputs have changed.
    unclear: set[tuple[str, ...]] = attrs.field(factory=set)
    #: By name, the steps that have run. One may be recorded though a crash kept it from the body.
    tried: dict[str, set[_Key]] = attrs.field(factory=dict)

    def __iter__(self) -> Iterator[_Fact]:
        return itertools.chain(*self.by_key.values(), *self.inside.values())


@attrs.define(eq=False)
class ObservedPast:
    """All that a task's runs were given. A task that continues another shares its past."""

    #: No run came before those that were watched.
    whole: bool
    #: By name and prompt, the ids of the questions that have had an answer.
    answered: dict[tuple[str, str], set[str]] = attrs.field(factory=dict)
    facts: _Facts = attrs.field(factory=_Facts)
    orders: Iterator[int] = attrs.field(factory=itertools.count)
    #: The task and its count of failures, as of the latest run.
    attempt: tuple[str, int] | None = None
    #: The setbacks that the next attempt may redo.
    doubtful: set[_Fact] = attrs.field(factory=set)
    #: A step has run to its end in the present attempt.
    advanced: bool = False

    def reopen(self, has_failed: Callable[[str], bool], *, by_hand: bool) -> None:
        """Let a retry take back what it may."""
        for fact in self.doubtful:
            fact.open = True
        top = list(itertools.chain(*self.facts.by_key.values()))
        dealt_with = {f.task_id for f in top if f.key[0] == JOIN and f.setback and not f.open}
        for fact in self.facts:
            if fact.key[0] == CHILD and fact.task_id and fact.task_id not in dealt_with:
                fact.open |= has_failed(fact.task_id)
            # Cut off by a timer that is gone, it stops the task, and ``retry`` is the way out.
            fact.open |= by_hand and fact.outcome == _ABANDONED
        # The body may take another path from there on.
        orders = [-1 if fact.order is None else fact.order for fact in self.facts if fact.open]
        first = -1 if by_hand else min(orders, default=sys.maxsize)
        for fact in top:
            if fact.order is not None and fact.order >= first:
                fact.order = None


class _Frame:
    """One pass over some facts: a run of the body, or one try of a step."""

    def __init__(self, facts: _Facts) -> None:
        self.facts = facts
        self.unclaimed = {key: collections.deque(found) for key, found in facts.by_key.items()}
        #: How often each outcome occurs among the unclaimed facts of a kind and name.
        self.outcomes = collections.Counter(
            (*key[:2], fact.outcome) for key, found in facts.by_key.items() for fact in found
        )
        self.asked: collections.Counter[_Key] = collections.Counter()
        self.callers: dict[_Key, object] = {}
        self.answers: collections.Counter[tuple[str, str]] = collections.Counter()
        #: The latest fact, in their first order, that has been given again.
        self.latest: _Fact | None = None
        self.latest_order = -1

    def claim(self, key: _Key) -> _Fact | None:
        self.asked[key] += 1
        # Each call from asyncio has a trio task of its own, so there it goes by the caller's.
        me = getattr(current_crossing.get(), "branch", None) or trio.lowlevel.current_task()
        if self.callers.setdefault(key, me) is not me:
            self.facts.unclear.add(key)
        if not self.unclaimed.get(key):
            return None
        fact = self.unclaimed[key].popleft()
        self.outcomes[*key[:2], fact.outcome] -= 1
        return fact


@attrs.define(eq=False)
class _ObservedCall:
    run: ObservedRun
    frame: _Frame
    key: _Key
    nth: int
    fact: _Fact | None
    #: How many outcomes the run had been given as this began, and as it ended.
    began: int
    ended: int = 0
    #: The `_Frame.latest_order` as it began.
    after: int = -1
    #: It was made in an ``except`` or ``finally`` block.
    handling: bool = False
    ran: bool = False
    error: BaseException | None = None

    @property
    def is_clear(self) -> bool:
        return self.frame.facts.unclear.isdisjoint([self.key, self.key[:2]])

    @property
    def is_owed(self) -> bool:
        """Whether it must be given its fact again."""
        return self.fact is not None and not self.fact.open and self.is_clear


#: The run that the present code is in, with its frame; and the call that it is in.
_where: ContextVar[tuple[ObservedRun, _Frame] | None] = ContextVar("creche_witness", default=None)
_calling: ContextVar[_ObservedCall | None] = ContextVar("creche_witnessed_call", default=None)


@attrs.define(eq=False)
class ObservedRun:
    """One call of a body."""

    past: ObservedPast
    actor: TaskActor
    code: object
    is_dead: Callable[[], bool]
    has_failed: Callable[[str], bool]
    broken: Callable[[str, str], None]
    _given: list[_ObservedCall] = attrs.field(factory=list, init=False)
    #: The facts of earlier runs.
    _earlier: set[_Fact] = attrs.field(factory=set, init=False)

    @property
    def stopped(self) -> bool:
        return self.actor.stopping is not None or self.actor.ended or self.is_dead()

    async def watch(self, body: Awaitable[T]) -> T:
        past, task = self.past, self.actor.claim
        if past.attempt not in (None, attempt := (task.task_id, task.failures)):
            assert past.attempt is not None
            past.reopen(self.has_failed, by_hand=past.attempt[0] != task.task_id)
            past.doubtful, past.advanced = set(), False
        past.attempt, self._earlier = attempt, set(past.facts)
        _where.set((self, _Frame(past.facts)))
        try:
            return await body
        except BaseException as error:
            if not isinstance(error, GeneratorExit):
                self._failed(error, is_retry=bool(task.failures or task.retry_of))
            raise
        finally:
            self._given.clear()

    def _failed(self, error: BaseException, *, is_retry: bool) -> None:
        past = self.past
        if self.stopped:
            return None
        if is_retry and not past.advanced:
            # It has only replayed its way to a failure, and so may begin again at once.
            past.doubtful.update(fact for fact in past.facts if fact.setback)
            return past.reopen(self.has_failed, by_hand=False)
        calls = [(call, call.fact) for call in self._given if call.fact is not None]
        causes = _causes(error)
        fatal = min((call.ended for call, _ in calls if id(call.error) in causes), default=None)
        went_on = max(
            (c.began for c, f in calls if not (f.setback or c.handling or c.key[0] == JOIN)),
            default=0,
        )
        settled = went_on if fatal is None else min(went_on, fatal - 1)
        loose = [f for c, f in calls if f.setback and (c.handling or c.ended > settled)]
        children = {fact.task_id for fact in loose if fact.task_id}
        past.doubtful.update(loose, (f for _, f in calls if f.setback and f.task_id in children))
        return None

    def give(self, call: _ObservedCall, inputs: Sequence[Any], value: Any) -> None:
        """``value`` is what the body receives, unless the call has an error."""
        kind, name, _ = call.key
        error, facts, stopped = call.error, call.frame.facts, self.stopped
        if self.is_dead() or (stopped and (error is not None or kind == JOIN)):
            return
        outcome, setback, task_id = _outcome(kind, value, error)
        if (fact := call.fact) is not None and call.is_owed:
            self._compare(call, fact, outcome, setback=setback)
        elif kind != STEP and not isinstance(error, _LASTING | None):
            return
        elif fact is not None:
            fact.outcome, fact.setback, fact.task_id = outcome, setback, task_id
            fact.order, fact.code, fact.open = None, self.code, False
        else:
            was_given = call.frame.outcomes[kind, name, outcome] > 0 and kind != SIGNAL
            only_others_ran = kind == STEP and call.key not in facts.tried.get(name, [call.key])
            if not call.ran and (was_given or only_others_ran):
                facts.unclear.add((kind, name))  # it was given the outcome of its old inputs
            ordered = facts is self.past.facts and self.past.whole and not stopped
            order = next(self.past.orders) if ordered else None
            call.fact = _Fact(call.key, outcome, setback, task_id, order, self.code)
            facts.by_key.setdefault(call.key, []).append(call.fact)
        self.past.advanced |= call.ran and not stopped
        self._given.append(call)
        call.ended = len(self._given)
        if kind == SIGNAL and error is None and inputs[0] is not None and self.past.whole:
            call.frame.answers[question := (name.casefold(), inputs[0])] += 1
            if call.frame.answers[question] > len(self.past.answered.get(question, ())):
                self.broken(ANSWERS, f"took {value!r} for {inputs[0]!r}, which had no such answer")

    def recalled(self, frame: _Frame, prefix: str, steps: Sequence[tuple[str, Any]]) -> None:
        """They must include each earlier step with this prefix that returned, with its value."""
        found = {(name, _outcome(STEP, value, None)[0]) for name, value in steps}
        for fact in frame.facts:
            kind, name, _ = fact.key
            if kind == STEP and name.startswith(prefix) and fact in self._earlier:
                fact.order = None
                if not (fact.setback or fact.open or (name, fact.outcome) in found):
                    self.broken(PAST, f"did not recall {_describe(fact)} that {fact.outcome}")

    def _compare(self, call: _ObservedCall, fact: _Fact, outcome: str, *, setback: bool) -> None:
        frame = call.frame
        # Edited code may read a recorded value as another type.
        retyped = fact.code != self.code and not (setback or fact.setback or fact.task_id)
        if outcome != fact.outcome and not retyped:
            self.broken(PAST, f"has {_describe(fact)} that {fact.outcome}, and then {outcome}")
        if fact.order is None or self.stopped:
            return
        if call.after < fact.order < frame.latest_order and frame.latest is not None:
            first, second = _describe(fact), _describe(frame.latest)
            self.broken(PAST, f"was given {first} before {second}, and then after it")
        elif fact.order > frame.latest_order:
            frame.latest, frame.latest_order = fact, fact.order


#: What a call other than a step raises as its outcome, and not because it is refused.
_LASTING = trio.Cancelled | SignalTimeout | TaskFailed | Conflict


async def watch_call(work: Awaitable[T], kind: str, name: str, inputs: Sequence[Any]) -> T:
    """Watch a step, sleep, wait or spawn of the body that the caller is in."""
    if (where := _where.get()) is None:
        return await work
    run, frame = where
    key = kind, name, snapshot(call_inputs(*inputs) if kind == STEP else inputs)
    fact = frame.claim(key)
    call = _ObservedCall(run, frame, key, frame.asked[key], fact, began=len(run._given))
    call.after = frame.latest_order
    call.handling = getattr(current_crossing.get(), "handling", sys.exception()) is not None
    token = _calling.set(call)
    try:
        value = await work
    except GeneratorExit:  # the garbage collector is closing the coroutine, in some other context
        raise
    except BaseException as error:
        _calling.reset(token)
        call.error = error
        run.give(call, inputs, None)
        raise
    _calling.reset(token)
    run.give(call, inputs, value)
    return value


async def watch_recall(work: Awaitable[T], prefix: str) -> T:
    steps: Any = await work
    where, around = _where.get(), _calling.get()
    if where is not None and not where[0].stopped and (around is None or around.is_clear):
        where[0].recalled(where[1], prefix, steps)
    return steps  # type: ignore[no-any-return]


def is_repeat() -> bool:
    """Whether an earlier run has made the call that the caller is in."""
    return (call := _calling.get()) is not None and call.is_owed


@contextlib.contextmanager
def watch_try() -> Iterator[None]:
    """Around each call of a step's function."""
    if (call := _calling.get()) is None:
        yield
        return
    call.ran = True
    call.frame.facts.tried.setdefault(call.key[1], set()).add(call.key)
    if call.fact is not None and call.is_owed:
        call.run.broken(PAST, f"ran {_describe(call.fact)} again, after it {call.fact.outcome}")
    inside = call.frame.facts.inside.setdefault((call.key, call.nth), _Facts())
    token = _where.set((call.run, _Frame(inside)))
    try:
        yield
    except BaseException:
        for fact in inside:
            fact.open |= fact.setback and not call.run.stopped
        raise
    finally:
        with contextlib.suppress(ValueError):  # as above
            _where.reset(token)


def _outcome(kind: str, value: Any, error: BaseException | None) -> tuple[str, bool, str | None]:
    """In words; whether it is a setback; and the task that it names."""
    if isinstance(error, TaskFailed) and kind == JOIN:
        value = error.record
    elif isinstance(error, Exception):
        return f"raised {type(error).__name__}({snapshot(_message(error))})", True, None
    elif error is not None:
        return _ABANDONED, True, None
    if kind == CHILD:
        return f"gave the task {value.id}", False, value.id
    if kind == JOIN and isinstance(value, TaskRecord):
        return f"gave the task {value.task_id}", not value.has_result, value.task_id
    return f"gave {snapshot(value)}", False, None


def _message(error: Exception) -> str:
    try:
        return str(error)[:_MESSAGE]
    except Exception:
        return ""


def _describe(fact: _Fact) -> str:
    kind, name, inputs = fact.key
    return {JOIN: "a wait for tasks", CHILD: f"a spawn of {inputs}"}.get(kind, f"a {kind} {name!r}")


def _causes(error: BaseException) -> set[int]:
    """The identities of an error and of all that it came from."""
    found: set[int] = set()
    left: list[BaseException | None] = [error]
    while left:
        if (each := left.pop()) is not None and id(each) not in found:
            found.add(id(each))
            left += (each.__cause__, each.__context__, *getattr(each, "exceptions", ()))
    return found
