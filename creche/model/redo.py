"""Which outcomes a retry takes back.

A retry redoes the failure that ended the attempt, and the calls that it cut off. A failure that
the body dealt with, and went on from, stays as it was; so does every call that succeeded. Only if
the retry then replays its way to the same error are the failures that led there redone too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from creche.model import outcomes
from creche.model.enums import StepStatus
from creche.model.journal import CHARGE, JOIN, SLEEP, STEP, Entry

_SUCCEEDED = StepStatus.SUCCEEDED


@attrs.define(eq=False)
class Seen:
    """One call that a run made.

    ``began`` and ``ended`` are not times. Each is how many outcomes the body had been given by
    then.
    """

    entry: Entry
    began: int
    ended: int | None = None
    #: What it raised, and what the body was handling as it made the call.
    error: BaseException | None = None
    handling: BaseException | None = None
    #: It was made while a cancellation unwound its branch.
    in_cleanup: bool = False
    #: For a step, a value that identifies its function.
    function: object = None


def step_that_raised(calls: Sequence[Seen], error: BaseException) -> str | None:
    causes = _ids(outcomes.first_cause(error), context=False)
    steps = (call for call in calls if call.entry.key.kind == STEP and id(call.error) in causes)
    return next((call.entry.key.name for call in steps), None)


def ended_the_attempt(calls: Sequence[Seen], error: BaseException, *, too_slow: bool) -> list[Seen]:
    """The failures that are ``error`` or its cause, and what failed or was cut off as it unwound.

    If the error is ``too_slow``, it comes from a deadline of the body's, which cut off a call.
    """
    causes = _ids(error, context=False)
    fatal = [call for call in _failures(calls) if id(call.error) in causes]
    first = min((call.ended or 0 for call in fatal), default=None)
    went_on = _last_begun(calls, causes, StepStatus.ABANDONED)

    def was_cut_off(call: Seen) -> bool:
        ended = call.ended or 0
        if 0 in call.entry.time_left:
            return too_slow and ended > went_on
        return ended > went_on or (first is not None and ended > first)

    abandoned = [call for call in calls if call.entry.status is StepStatus.ABANDONED]
    unwinding = [call for call in _failures(calls) if id(call.handling) in causes]
    return _with_joins(calls, [*fatal, *unwinding, *filter(was_cut_off, abandoned)])


def led_there(calls: Sequence[Seen], error: BaseException) -> list[Seen]:
    """The failures without which the body might not have raised ``error``."""
    causes, said = _ids(error, context=True), outcomes.describe(error)
    # To sleep after a failure, or to pay for it, is not to recover from it.
    idle = ((SLEEP, _SUCCEEDED), (CHARGE, _SUCCEEDED))
    calls = [c for c in calls if (c.entry.key.kind, c.entry.status) not in idle]
    setbacks = [
        call
        for call in calls
        if call.entry.status in (StepStatus.FAILED, StepStatus.ABANDONED) and call.ended is not None
    ]
    went_on = _last_begun(calls, causes, StepStatus.FAILED, StepStatus.ABANDONED)

    def is_quoted(call: Seen) -> bool:
        message = (call.entry.error or "").partition(": ")[2]
        return bool(message) and message in said

    found = [
        call
        for call in setbacks
        if (call.ended or 0) > went_on or id(call.error) in causes or is_quoted(call)
    ]
    return _with_joins(calls, found or _of_the_last_loop(calls, setbacks))


def followed(calls: Sequence[Seen], redone: Sequence[Seen]) -> list[Seen]:
    """The calls made after the first of ``redone``. They are kept, but a retry may skip them."""
    first, gone = min((call.ended or 0 for call in redone), default=None), set(redone)
    return [
        call
        for call in calls
        if first is not None and call.began >= first and call.ended is not None and call not in gone
    ]


def cleanup(calls: Sequence[Seen], error: BaseException) -> list[Seen]:
    """The calls that the body made as ``error`` unwound it, and may not make in a retry."""
    causes = _ids(error, context=False)
    went_on = _last_begun(calls, causes)
    return [
        call
        for call in calls
        if id(call.handling) in causes or (call.in_cleanup and call.began >= went_on)
    ]


def _failures(calls: Sequence[Seen]) -> Iterator[Seen]:
    """The failed calls. An interrupted step is left out, since only an operator may rerun it."""
    return (call for call in calls if call.entry.status is StepStatus.FAILED)


def _last_begun(calls: Sequence[Seen], causes: set[int], *aside: StepStatus) -> int:
    """When the body began its last ordinary call: one that was not cleanup or error handling."""
    return max(
        (
            call.began
            for call in calls
            if call.entry.status not in aside
            and call.entry.key.kind not in (JOIN, CHARGE)
            and not call.in_cleanup
            and id(call.handling) not in causes
        ),
        default=0,
    )


def _of_the_last_loop(calls: Sequence[Seen], setbacks: Sequence[Seen]) -> list[Seen]:
    """The failures in a final loop that made one kind of call for each item, and then raised."""

    def sort_of(call: Seen) -> tuple[str, object]:
        return call.entry.key.kind, call.function

    if not calls or calls[-1].entry.key.kind not in (STEP, JOIN):
        return []
    sort = sort_of(calls[-1])
    since = max((call.began for call in calls if sort_of(call) != sort), default=0)
    # Leave out a failure whose handler made a call that succeeded, such as a fallback.
    mended = {
        id(c.handling) for c in calls if c.handling is not None and c.entry.status is _SUCCEEDED
    }
    return [
        call
        for call in setbacks
        if sort_of(call) == sort and (call.ended or 0) > since and id(call.error) not in mended
    ]


def _with_joins(calls: Sequence[Seen], redone: list[Seen]) -> list[Seen]:
    """Add every failed wait for the same children, or a replay would see them fail again."""
    children = {call.entry.value for call in redone if call.entry.key.kind == JOIN}
    joins = (c for c in _failures(calls) if c.entry.key.kind == JOIN and c.entry.value in children)
    return list(dict.fromkeys([*redone, *joins]))


def _ids(error: BaseException, *, context: bool) -> set[int]:
    """The identities of an error, its causes and, if it is a group, its members."""
    found: set[int] = set()
    left: list[BaseException | None] = [error]
    while left:
        if (each := left.pop()) is not None and id(each) not in found:
            found.add(id(each))
            left += (each.__cause__, each.__context__ if context else None)
            left += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return found
