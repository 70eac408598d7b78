"""Run a task's body once: read its journal, call it, and leave word for a retry if it fails."""

from __future__ import annotations

import functools
import types
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import trio

from creche.actors.asyncio_bridge.host_bridges import HostBridges
from creche.actors.branches.pacer import Pacer
from creche.actors.branches.tracking import Branches, TrioBranches
from creche.actors.environment import Environment
from creche.actors.registry import Registry
from creche.actors.task import TaskActor
from creche.actors.timers.wall_clock import Clock
from creche.model import outcomes, redo
from creche.model.enums import Loop, Status, StepStatus
from creche.model.errors import InvalidInput
from creche.model.journal import AGAIN, CHILD, JOIN, PLAN, Entry, Plan
from creche.model.task import Outcome
from creche.storage.db.transaction import RunStart
from creche.supervisors.body.context import Context, body_context
from creche.supervisors.body.journal import Journal, LedgerJournal
from creche.supervisors.body.replay import Replay
from creche.supervisors.body.run import NO_SPAN, Identity, Run, current_run
from creche.supervisors.definitions import Definition
from creche.supervisors.host_options import Configuration
from creche.supervisors.spawn import Spawner

_NO_ASYNCIO = ("no running event loop", "trio.run received unrecognized yield message")


@attrs.frozen(kw_only=True)
class BodyRunner:
    """One for each host. A task's actor calls `perform` for each of its runs."""

    registry: Registry
    spawner: Spawner
    bridges: HostBridges
    pacer: Pacer
    config: Configuration
    clock: Clock
    environment: Environment
    new_id: Callable[[], str]
    #: Stops the host. It is called when an asyncio program's exit has cancelled a body.
    stop_at_once: Callable[[], None]

    def perform(self, actor: TaskActor, start: RunStart) -> Awaitable[Outcome | None]:
        """Run a task that this host has claimed."""
        record = actor.record
        assert record.definition is not None
        task = Identity(
            task_id=record.task_id,
            attempt=record.attempt,
            due_at=record.due_at,
            resume=record.resume,
            failures=record.failures,
        )
        journal = LedgerJournal(self.registry, actor, start)
        definition = self.config.definitions[record.definition]
        span = self.config.tracer.attempt(record.public()) if self.config.traced else NO_SPAN
        return self.run_body(actor, task, definition, journal, span)

    async def run_body(
        self,
        actor: TaskActor,
        task: Identity,
        definition: Definition[Any, ..., Any],
        journal: Journal,
        span: AbstractContextManager[object],
    ) -> Outcome | None:
        """The outcome of a body that returns; or ``None``, if it is declined and never begins."""
        arguments, past = await journal.load()
        try:
            args, kwargs = await self.environment.convert(definition.signature.decode, arguments)
        except InvalidInput as error:
            actor.decline(str(error))
            return None
        plan = Plan.of(next((e for e in past if e.key == PLAN), None) if past else None)
        emitter = None
        with span:
            while True:
                if plan.failures != task.failures:
                    plan, past = await _prepare(journal, plan, past, task.failures)
                branches = actor.branches = await self._branches(actor, definition)
                replay = Replay(
                    journal,
                    past,
                    plan,
                    answered=await journal.answered(past) if past else {},
                    actor=actor,
                    clock=self.clock,
                    environment=self.environment,
                    branches=branches,
                    resume=task.resume,
                    repeats=task.resume or definition.retry is not None,
                )
                run = Run(
                    actor,
                    task,
                    replay,
                    self.registry,
                    self.clock,
                    self.environment,
                    self.config.tracer if self.config.traced else None,
                    self.new_id,
                    self.config.rates,
                    emitter,
                )
                for given in (*args, *kwargs.values()):
                    run.note_sets(given)
                ctx: Context[Any] = Context(run, self.spawner, self.config.deps)
                current_run.set(run)
                body_context.set(ctx)
                try:
                    invoke = functools.partial(_invoke, definition, ctx, args, kwargs)
                    body = self._outcome(definition, branches, invoke)
                    outcome = await self.environment.observe(body, "body", "", actor, definition.fn)
                except GeneratorExit:
                    raise
                except BaseException as error:
                    actor.failed_step = redo.step_that_raised(replay.calls, error)
                    if not (futile := _futile(replay, error, task, actor)):
                        await _leave_plan(run, plan, error)
                        _forget_run()
                        raise
                else:
                    _forget_run()
                    return outcome
                # This attempt only replayed the last one, so it begins again without that failure.
                plan = attrs.evolve(_with_redone(replay, futile), failures=AGAIN)
                past = (await journal.load()).entries
                if (emitter := run.emitter) is not None:
                    await emitter.begin_again()
                args, kwargs = await self.environment.convert(
                    definition.signature.decode, arguments
                )

    async def _outcome(
        self,
        definition: Definition[Any, ..., Any],
        branches: Branches,
        invoke: Callable[[], Awaitable[object]],
    ) -> Outcome:
        value, subject = await branches.run(invoke), f"the result of {definition.name}"
        result = await self.environment.convert(definition.signature.result.encode, value, subject)
        summary = value if isinstance(value, str) else None
        return Outcome(Status.SUCCEEDED, summary=summary, result=result)

    async def _branches(self, actor: TaskActor, definition: Definition[Any, ..., Any]) -> Branches:
        if definition.loop is Loop.TRIO:
            return TrioBranches(actor.grace.scope, self.pacer)
        # asyncio is slow to import.
        from creche.actors.branches.asyncio_tracking import AsyncioBranches

        on_exit = None if self.bridges.application is None else self.stop_at_once
        return AsyncioBranches(await self.bridges.open(), actor.grace, self.pacer, on_exit)


def _forget_run() -> None:
    """The run refers to this trio task, and a cycle would be left to the garbage collector."""
    current_run.set(None)
    body_context.set(None)


@trio.lowlevel.disable_ki_protection
async def _invoke(
    definition: Definition[Any, ..., Any],
    ctx: Context[Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> object:
    try:
        value = await definition.fn(ctx, *args, **kwargs)
    except Exception as error:
        if definition.loop is Loop.TRIO and _needs_asyncio(error):
            raise InvalidInput(
                f"{definition.name} runs on trio, and awaited code that needs asyncio; "
                'define it with @creche.task(loop="asyncio")'
            ) from error
        raise
    if isinstance(value, types.CoroutineType):
        value.close()
        raise InvalidInput(f"{definition.name} returned a call of {value.__qualname__}; await it")
    return value


def _needs_asyncio(error: Exception) -> bool:
    """Whether asyncio has found no loop, or trio has been handed one of asyncio's futures."""
    cause = outcomes.first_cause(error)
    said = cause.args[0] if type(cause) in (RuntimeError, TypeError) and cause.args else None
    return type(said) is str and said.startswith(_NO_ASYNCIO)


async def _prepare(
    journal: Journal, plan: Plan, past: Sequence[Entry], failures: int
) -> tuple[Plan, Sequence[Entry]]:
    """Carry out the plan of the last attempt. A crash on the way leaves it to be done again."""
    by_hand, redone = plan.origin is not None and not failures, set(plan.redo)
    kept = [entry.undone() if entry.position in redone else entry for entry in past]
    dealt_with = {e.value for e in kept if (e.key.kind, e.status) == (JOIN, StepStatus.FAILED)}
    failed = set(await journal.failed_children(kept, blocked=by_hand)) - dealt_with
    aside, respawns = set(plan.aside), False
    for index, entry in enumerate(kept):
        if entry.key.kind == CHILD and entry.value in failed:
            respawns = True
            # With its id, the child goes on from its own journal, as its parent does.
            kept[index] = entry.undone()._replace(value=entry.value if by_hand else None)
        elif respawns and entry.status is StepStatus.ABANDONED:
            # What cut it off may come after that spawn, which cannot wait for it or what followed.
            aside.update(later.position for later in kept[index:] if later.position is not None)
            respawns = False
    base = max([plan.base, *(entry.position or 0 for entry in past)])
    plan = attrs.evolve(plan, failures=failures, base=base, redo=(), aside=tuple(sorted(aside)))
    if past:
        changed = [new for new, old in zip(kept, past, strict=True) if new is not old]
        await journal.write(*changed, plan.entry())
    return plan, kept


def _fatal(replay: Replay, error: BaseException) -> list[redo.Seen]:
    cause = outcomes.first_cause(error)
    # asyncio's timeouts raise this while they handle the cancellation of what they cut off.
    cut_off = isinstance(cause, TimeoutError) and not isinstance(
        cause.__context__, Exception | None
    )
    too_slow = cut_off or isinstance(cause, trio.TooSlowError)
    return redo.ended_the_attempt(replay.calls, error, too_slow=too_slow)


def _futile(
    replay: Replay, error: BaseException, task: Identity, actor: TaskActor
) -> list[redo.Seen]:
    """If this is a retry that came to the last error with nothing new, the failures to redo."""
    plan = replay.plan
    if not (task.failures or plan.origin) or not replay.did_nothing_new or actor.stopping:
        return []
    if not isinstance(error, Exception) or plan.error not in (None, _class_of(error)):
        return []
    return _fatal(replay, error) or redo.led_there(replay.calls, error)


def _positions(calls: Sequence[redo.Seen]) -> list[int]:
    return [call.entry.position for call in calls if call.entry.position is not None]


def _with_redone(replay: Replay, redone: Sequence[redo.Seen]) -> Plan:
    plan = attrs.evolve(replay.plan, redo=(*replay.plan.redo, *_positions(redone)))
    return _with_aside(plan, redo.followed(replay.calls, redone))


def _with_aside(plan: Plan, calls: Sequence[redo.Seen]) -> Plan:
    return attrs.evolve(plan, aside=tuple(sorted({*plan.aside, *_positions(calls)})))


async def _leave_plan(run: Run, before: Plan, error: BaseException) -> None:
    replay, actor = run.replay, run.actor
    plan = replay.plan
    if actor.stopping is not None:
        with trio.CancelScope(shield=True):
            for returned in run.threads:  # until then, the stop is not confirmed
                await returned.wait()
    elif any(call.entry.status is not StepStatus.SUCCEEDED for call in replay.calls):
        plan = attrs.evolve(_with_redone(replay, _fatal(replay, error)), error=_class_of(error))
    plan = _with_aside(plan, redo.cleanup(replay.calls, error))
    if (
        plan != before
        and not actor.ended
        and isinstance(error, Exception | trio.Cancelled | BaseExceptionGroup)
    ):
        with trio.CancelScope(shield=True):
            await replay.journal.write(plan.entry())


def _class_of(error: BaseException) -> str:
    return type(outcomes.first_cause(error)).__name__
