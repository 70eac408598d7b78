"""``ctx.step``: call a function, try it again if need be, and journal how it ended."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import types
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import trio

from creche.actors.asyncio_bridge.either_loop import call_user
from creche.actors.run.conclusion import pause_after
from creche.actors.run.slots import Work
from creche.model import outcomes, redo
from creche.model.amounts import Amounts
from creche.model.enums import StepStatus, Waiting
from creche.model.errors import InvalidInput, StepInterrupted
from creche.model.journal import STEP, Entry
from creche.model.settings import Retry
from creche.model.validation import millis
from creche.model.values import digest as digests
from creche.model.values.codec import Codec
from creche.supervisors.body import admission
from creche.supervisors.body.replay import BodyCall
from creche.supervisors.body.run import NO_SPAN, Run, Try, current_try
from creche.supervisors.body.thread_place import ThreadPlace
from creche.supervisors.body.waits import sleep_until

#: Milliseconds after which a step under way is listed. A quicker one is spared that commit.
_SHOWN_AFTER = 1000


def idempotency_key(run: Run) -> str:
    inside = run.innermost_try()
    if inside is None or inside.key.kind != STEP:
        raise InvalidInput(
            "ctx.idempotency_key belongs to a step; read it inside the step's function"
        )
    origin = run.replay.plan.origin or run.task.task_id
    return str(uuid.uuid5(uuid.NAMESPACE_URL, json.dumps([origin, *inside.key])))


@attrs.define(eq=False)
class Step:
    run: Run
    name: str
    fn: Callable[..., Any]
    args: Sequence[Any]
    codec: Codec[Any]
    retry: Retry | None
    timeout: float | None
    thread: bool
    once: bool
    reentrant: bool
    rate: str | None
    reserve: Amounts
    #: The present try may have had its effect, whatever it raises.
    _in_doubt: bool = attrs.field(default=False, init=False)
    #: The present try's `ThreadPlace`, which trio takes for a limiter.
    _place: Any = attrs.field(default=None, init=False)

    async def perform(self) -> Any:
        replay, subject = self.run.replay, f"the value of the step {self.name!r}"
        call = await replay.begin(STEP, self.name, digest := self._digest())
        call.function = _code_of(self.fn, self.args)
        if call.is_recorded:
            read = await replay.repeat_or_raise(call, lambda text: self.codec.decode(text, subject))
            return self.run.note_sets(read)
        # Calls that may come in another order after a crash must find the same keys again.
        announce = self.once or (
            not call.known and (call.branched or bool(digests.item_of(digest)))
        )
        while True:
            try:
                return self.run.note_sets(await self._try(call, subject, announce=announce))
            except BaseException as error:
                inside = replay.inside.pop(call.entry.key.prefix, [])
                undone = _undo(inside, error)
                pause = self._pause_after(call, error)
                if pause is None:
                    status = StepStatus.INTERRUPTED if self._in_doubt else StepStatus.FAILED
                    commit = functools.partial(self._write, undone)
                    await replay.fail(call, error, status=status, commit=commit)
                    raise
                until = self.run.clock.now() + millis(pause)
                call.entry = call.entry._replace(
                    status=StepStatus.RETRYING,
                    value=json.dumps({"id": self.run.new_id(), "until": until}),
                    error=outcomes.describe(error),
                )
            with trio.CancelScope(shield=True):
                await self._write(undone, call.entry)
            self._offer_again(inside, undone)

    async def _try(self, call: BodyCall, subject: str, *, announce: bool) -> Any:
        run, entry = self.run, call.entry
        self._in_doubt = self.once and entry.status is StepStatus.RUNNING and entry.tries > 0
        if self._in_doubt:
            raise StepInterrupted(
                f"the step {self.name!r} was cut off, and may have had its effect; find out if "
                f"it did, and if not, `retry` the task with from_step={entry.key.name!r}"
            )
        if entry.status is StepStatus.RETRYING:
            await sleep_until(run, Waiting.BACKOFF, self.name, entry)
        await trio.lowlevel.checkpoint_if_cancelled()
        self._place = ThreadPlace(self.timeout) if self.thread else None
        this = Try(run, entry.key, run.innermost_try(), self.rate, self.reserve, self._place)
        work = await self._begin(call, this, announce=announce)
        show = functools.partial(run.replay.journal.show, call.entry)
        alarm = None if announce else run.clock.set(run.clock.now() + _SHOWN_AFTER, show)
        try:
            if self.reentrant:
                run.actor.slot.allow_unloading(work)
            token = current_try.set(this)
            try:
                tracer = run.tracer
                with tracer.step(run.actor.record.public(), self.name) if tracer else NO_SPAN:
                    admission.started(this)
                    value = await (
                        self._call() if self.timeout is None else self._call_in_time(work)
                    )
                    self._in_doubt = self.once
                    # The first run gets just what a replay would.
                    stored, value = await run.environment.convert(
                        self.codec.round_trip, value, subject
                    )
            except BaseException as error:
                admission.settle(this, error)
                raise
            finally:
                run.clock.unset(alarm)
                current_try.reset(token)
            admission.settle(this)
            await run.replay.finish(call, StepStatus.SUCCEEDED, stored)
        finally:
            run.actor.slot.end_work(work)
        return value

    async def _begin(self, call: BodyCall, this: Try, *, announce: bool) -> Work:
        """Wait until the step may start. If it is announced and then may not, take that back."""
        run, before = self.run, call.entry
        can_be_held = not self.reentrant or self.rate or self.reserve
        while True:
            path = before.key.prefix
            work = await (
                admission.begin(this, path) if can_be_held else run.actor.slot.begin_work(path)
            )
            call.entry = before._replace(
                status=StepStatus.RUNNING,
                value=None,
                # A try that a crash cut off is not counted.
                tries=max(1, before.tries + (before.status is StepStatus.RETRYING)),
                started_at=before.started_at or run.clock.now(),
            )
            if not (announce or this.admission):
                return work  # it has waited for no commit, so nothing can have changed
            starts = False
            try:
                if announce:
                    with trio.CancelScope(shield=True):
                        await run.replay.journal.write(call.entry)
                await trio.lowlevel.checkpoint_if_cancelled()
                if starts := not (can_be_held and admission.is_overtaken(this)):
                    return work
            finally:
                if not starts:
                    call.entry = before
                    admission.settle(this)
                    try:
                        if self.once and not run.actor.ended:
                            with trio.CancelScope(shield=True):
                                await run.replay.journal.write(before)
                    finally:
                        run.actor.slot.end_work(work)

    async def _call(self) -> Any:
        if not self.thread:
            return await call_user(self.fn, *self.args)
        value = await trio.to_thread.run_sync(self.fn, *self.args, limiter=self._place)
        return await call_user(lambda: value) if inspect.isawaitable(value) else value

    async def _call_in_time(self, work: Work) -> Any:
        assert self.timeout is not None
        # A thread cannot be stopped. A cancel waits for it, but the time limit leaves it running.
        with trio.move_on_after(self.timeout, shield=self.thread) as work.limit:
            return await (self._call_and_leave() if self.thread else self._call())
        self._in_doubt = self.once
        raise TimeoutError(f"the step {self.name!r} timed out after {self.timeout:g} s")

    async def _call_and_leave(self) -> Any:
        token, returned = trio.lowlevel.current_trio_token(), trio.Event()

        def call() -> Any:
            # From here on the thread is running, whatever becomes of the step.
            trio.from_thread.run_sync(self.run.threads.append, returned, trio_token=token)
            try:
                return self.fn(*self.args)
            finally:
                with contextlib.suppress(trio.RunFinishedError):
                    token.run_sync_soon(returned.set)

        self.run.threads[:] = [event for event in self.run.threads if not event.is_set()]
        return await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._place)

    def _pause_after(self, call: BodyCall, error: BaseException) -> float | None:
        if (
            not isinstance(error, Exception)
            or self._in_doubt
            or self.run.actor.stopping is not None
        ):
            return None
        chance, cause = self.run.environment.random, outcomes.first_cause(error)
        return pause_after(cause, self.retry, call.entry.tries, chance, f"the step {self.name!r}")

    def _digest(self) -> str:
        inputs = digests.call_inputs(self.fn, self.args)
        items = (
            [value for value in inputs[1:] if _is_among(value, self.run)]
            if self.run.unordered
            else []
        )
        return digests.of_inputs(inputs, item=digests.of_value(items) if items else "")

    async def _write(self, undone: Sequence[Entry], entry: Entry) -> Entry:
        await self.run.replay.journal.write(*undone, entry)
        return entry

    def _offer_again(self, inside: Sequence[BodyCall], undone: Sequence[Entry]) -> None:
        latest = {entry.key: entry for entry in (*(c.entry for c in inside), *undone)}
        for seen in inside:
            seen.ended = None  # the next try makes calls of its own
            seen.entry = seen.entry._replace(status=StepStatus.PENDING, position=None)
        if latest:
            self.run.replay.offer_again(list(latest.values()))


def _undo(inside: Sequence[BodyCall], error: BaseException) -> list[Entry]:
    """Take back the failures inside a step that led to its own, for when it runs again."""
    if not inside:
        return []
    failed = redo.ended_the_attempt(inside, error, too_slow=True)
    if isinstance(error, Exception) and not any(seen.error for seen in failed):
        failed += redo.led_there(inside, error)
    return [seen.entry.undone() for seen in dict.fromkeys(failed)]


def _code_of(fn: Callable[..., Any], args: Sequence[Any]) -> object:
    """What the calls of one loop have in common, even if each has a new lambda."""
    if isinstance(fn, functools.partial):
        return _code_of(fn.func, (*fn.args, *args))
    if len(args) == 1 and isinstance(args[0], types.FunctionType | functools.partial):
        return _code_of(args[0], ())
    return getattr(fn, "__code__", None) or getattr(fn, "__name__", type(fn))


def _is_among(value: object, run: Run) -> bool:
    try:
        return value in run.unordered
    except TypeError:  # it has no hash
        return False
