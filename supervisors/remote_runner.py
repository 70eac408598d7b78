"""The far side of a `Remote`: run the attempts of tasks whose records are in another ledger.

Each attempt runs inside a silent stand-in task, in a ledger of the runner's own. That task's actor
keeps its time limits and its grace, and its processes are tracked as any local task's are.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, final

import attrs
import trio

from creche.actors.environment import Environment
from creche.actors.run.conclusion import pause_after
from creche.actors.task import TaskActor
from creche.model import end_of_run, validation
from creche.model.end_of_run import AttemptEnd
from creche.model.enums import Scope, Status
from creche.model.errors import HostClosed, InvalidInput, StorageError
from creche.model.journal import SIGNAL, SLEEP, STEP, Entry, from_link
from creche.model.plugins import Tracer
from creche.model.settings import Settings
from creche.model.task import Outcome, Owner, TaskRecord
from creche.supervisors.body.context import Context
from creche.supervisors.body.host_link import HostLink
from creche.supervisors.body.remote_journal import Link, LinkJournal, has_open_children
from creche.supervisors.body.run import Identity
from creche.supervisors.definitions import DEFAULT_LANE, Definition
from creche.supervisors.handles import TaskHandle
from creche.supervisors.host import Host, open_host
from creche.supervisors.host_options import checked_tracer, definitions_by_name
from creche.supervisors.nurseries import open_plain_nursery
from creche.supervisors.task_decorator import task

_STOPPED = Outcome(Status.CANCELLED, error="Its worker stopped.")


@final
@attrs.frozen(kw_only=True)
class Attempt:
    """One run of a remote task, and what its earlier runs left."""

    task_id: str
    definition: str
    #: As JSON.
    arguments: str
    timeout: float | None = None
    due_at: int | None = None
    #: What `Context.attempt` gives.
    number: int = 1
    #: Earlier attempts that count against its `Retry`.
    failures: int = 0
    #: Seconds of the timeout that interrupted runs have used, and when the last was cut off.
    time_used: float = 0
    interrupted_at: int | None = None
    #: `Assignment.budgeted`. Each step then asks the host for room.
    budgeted: bool = False
    #: The task's `TaskRecord.trace`, which a worker's `Tracer` goes on from.
    trace: str | None = None
    #: `Assignment.steps`, and all that earlier runs gave to `Link.record`.
    steps: Mapping[str, str] = attrs.field(factory=dict)


@attrs.define
class _AttemptState:
    attempt: Attempt
    link: Link
    definition: Definition[Any, ..., Any]
    stand_in_id: str = ""
    #: For what goes on beside the body.
    nursery: trio.Nursery | None = None
    #: Set as the body begins.
    actor: TaskActor | None = None
    outcome: Outcome | None = None


class _StandInTracer(Tracer):
    """Shows a worker's `Tracer` each real task in the place of its stand-in."""

    def __init__(self, tracer: Tracer, attempts: Mapping[str, Attempt]) -> None:
        self._tracer = tracer
        self._attempts = attempts

    def capture(self) -> str | None:
        return self._tracer.capture()

    def headers(self) -> Mapping[str, str]:
        return getattr(self._tracer, "headers", dict)()

    def attempt(self, task: TaskRecord, /) -> AbstractContextManager[object]:
        if task.task_id not in self._attempts:  # an earlier runner left it, and it does nothing
            return contextlib.nullcontext()
        return self._tracer.attempt(self._real(task))

    def step(self, task: TaskRecord, name: str, /) -> AbstractContextManager[object]:
        return self._tracer.step(self._real(task), name)

    def charged(self, task: TaskRecord, spent: Mapping[str, float], /) -> None:
        if hasattr(self._tracer, "charged"):
            self._tracer.charged(self._real(task), spent)

    def _real(self, stand_in: TaskRecord) -> TaskRecord:
        if (attempt := self._attempts.get(stand_in.task_id)) is None:
            return stand_in  # its body has outlived the grace
        return attrs.evolve(
            stand_in,
            task_id=attempt.task_id,
            definition=attempt.definition,
            attempt=attempt.number,
            trace=attempt.trace,
            remote=True,
            label=None,
            lane=None,
        )


@final
class Runner:
    """Runs the attempts that a worker is handed. Get one from `open_runner`."""

    def __init__(self, tasks: Iterable[Definition[Any, ..., object]]) -> None:
        self._definitions = definitions_by_name(tasks)
        self._runs: dict[str, _AttemptState] = {}
        # By the ids of their stand-ins.
        self._attempts: dict[str, Attempt] = {}
        self._stopping = trio.Event()
        # Stand-ins have names of their own, so that a host on the same directory does not mistake
        # one for the real task.
        self._stand_ins = {
            name: task(name=f"remote:{name}", runtime=it.runtime, idle_timeout=it.idle_timeout)(
                self._body
            )
            for name, it in self._definitions.items()
        }

    def obstacle(self, attempt: Attempt) -> str | None:
        """Why this runner cannot begin an attempt that one with newer code might.

        `run` fails such an attempt. Ask first, to leave it for another worker.
        """
        if (definition := self._definitions.get(attempt.definition)) is None:
            return f"Its worker has no task {attempt.definition!r}; add it to the worker's tasks."
        try:
            definition.signature.decode(attempt.arguments)
            from_link(attempt.steps)
        except InvalidInput as error:
            return f"Its worker cannot read it: {error}"
        return None

    async def run(self, attempt: Attempt, link: Link) -> AttemptEnd:
        """Run an attempt to its end. Whatever goes wrong with it is in what this gives."""
        await trio.lowlevel.checkpoint()
        if why := self.obstacle(attempt):
            return AttemptEnd(Outcome(Status.FAILED, error=why))
        if lost := self._too_old(attempt):
            return AttemptEnd(lost)
        definition = self._definitions[attempt.definition]
        token = self._spawner.new_id()
        run = self._runs[token] = _AttemptState(attempt, link, definition)
        unconfirmed = False
        try:
            unconfirmed = await self._run_stand_in(token, run)
        except (HostClosed, StorageError) as error:
            if isinstance(error, StorageError):
                self._fail(error)  # a runner that cannot begin work must not go on taking it
            self._stopping.set()
            unconfirmed = run.actor is not None and not run.actor.over
        finally:
            del self._runs[token]
            self._attempts.pop(run.stand_in_id, None)
        return self._end_of(run, unconfirmed)

    def stop(self, *, drain: float = 0) -> None:
        """Like `Host.stop`. Attempts that come later are released at once."""
        self._stop(drain=drain)
        self._stopping.set()

    async def wait_stopping(self) -> None:
        """Wait until this runner should be handed nothing more."""
        await self._stopping.wait()

    def _connect(self, host: Host[Any]) -> None:
        """Take what is needed from the host of the stand-ins, which has just opened."""
        parts = host._parts
        self._stop, self._fail = host.stop, host._tree.fail
        self._spawner, self._body_runner = parts.spawner, host._actors.body_runner
        self._clock, self._settings = parts.clock, parts.settings
        self._random = parts.environment.random

    async def _run_stand_in(self, token: str, run: _AttemptState) -> bool:
        """Run the stand-in to its end, and say whether some of its work may still be running."""
        attempt = run.attempt
        request = await self._spawner.prepare(
            self._stand_ins[attempt.definition](token),
            {"label": attempt.task_id, "timeout": attempt.timeout},
            Owner(Scope.SYSTEM, "remote"),
            None,
            time_used=validation.millis(attempt.time_used),
        )
        record, run.stand_in_id = None, request.draft.task_id
        self._attempts[run.stand_in_id] = attempt
        async with open_plain_nursery() as nursery:
            run.nursery = nursery
            with trio.CancelScope(shield=True):
                handle = await self._spawner.submit(request)
            try:
                nursery.start_soon(_relay_cancel, run.link, handle)
                record = await handle.wait()
            finally:
                if record is None:
                    with trio.CancelScope(shield=True):
                        await handle.cancel()
                nursery.cancel_scope.cancel()
        return record.stop_unconfirmed

    async def _body(self, local: Context[Any], token: str) -> None:
        if (run := self._runs.get(token)) is None:
            # An earlier runner stopped with this stand-in queued, and gave its attempt back.
            return
        attempt, definition, actor = run.attempt, run.definition, local._run.actor
        run.actor = actor
        assert run.nursery is not None
        host = HostLink(
            run.link,
            actor,
            task_id=attempt.task_id,
            budgeted=attempt.budgeted,
            watch=local._run.registry.follow(actor.record),
            nursery=run.nursery,
            new_id=self._spawner.new_id,
        )
        identity = Identity(
            task_id=attempt.task_id,
            attempt=attempt.number,
            due_at=attempt.due_at,
            resume=definition.resume,
            failures=attempt.failures,
            host=host,
        )
        journal = LinkJournal(attempt.arguments, attempt.steps, run.link, host, actor)
        try:
            run.outcome = await self._body_runner.run_body(
                actor, identity, definition, journal, contextlib.nullcontext()
            )
        except Exception:
            await journal.flush()  # for the retry
            raise

    def _too_old(self, attempt: Attempt) -> Outcome | None:
        since = attempt.interrupted_at
        if since is None:
            return None
        entries = from_link(attempt.steps)
        if any(_was_waiting(entry, since) for entry in entries) or has_open_children(entries):
            return None
        return end_of_run.after_interruption(
            self._clock.now() - since, self._settings.max_interruption
        )

    def _end_of(self, run: _AttemptState, unconfirmed: bool) -> AttemptEnd:
        if (actor := run.actor) is None:
            return AttemptEnd(_STOPPED, released=True)
        definition, stop, tries = run.definition, actor.stopping, run.attempt.failures + 1
        # If the body raised, so did the stand-in, whose outcome describes the error. If not, the
        # body's own outcome has the result.
        outcome = run.outcome if actor.error is None else actor.outcome
        if stop is not None and stop.releases:
            stop = attrs.evolve(stop, outcome=_STOPPED)
        elif stop is None and outcome is None:
            outcome = _STOPPED
        if unconfirmed:
            outcome = attrs.evolve(outcome or _STOPPED, unconfirmed=True)
        pause = functools.partial(
            pause_after,
            retry=definition.retry,
            failures=tries,
            chance=self._random,
            name=definition.name,
        )
        end = end_of_run.after_run(
            outcome, actor.error, stop, resume=definition.resume, pause=pause
        )
        # Workers stop often, so a task that cannot resume uses a retry, if it has one left, to
        # start again on another.
        moves = stop is not None and stop.releases and not (end.released or unconfirmed)
        if moves and definition.retry is not None and tries < definition.retry.attempts:
            return AttemptEnd(end.outcome, retry_after=0)
        return end


def _was_waiting(entry: Entry, moment: int) -> bool:
    """Whether the entry is of a wait that was open then. A long pause does that no harm."""
    if entry.position is not None or entry.key.kind not in (SLEEP, STEP, SIGNAL):
        return False
    until = json.loads(entry.value or "{}").get("until", 0)
    return until is None or bool(until > moment)


async def _relay_cancel(link: Link, handle: TaskHandle[None]) -> None:
    await link.wait_cancelled()
    await handle.cancel()


@contextlib.asynccontextmanager
async def open_runner(
    state_dir: str | os.PathLike[str],
    *,
    tasks: Iterable[Definition[Any, ..., object]],
    deps: object = None,
    settings: Settings | None = None,
    tracer: Tracer | None = None,
    environment: Environment | None = None,
) -> AsyncIterator[Runner]:
    """Be ready to run ``tasks`` for hosts elsewhere, with these ``deps``.

    ``state_dir`` is the runner's own, on its own machine. The next runner to open it stops any
    processes that a killed one left. The block ends as that of `open_host` does.
    """
    runner = Runner(tasks)
    checked_tracer(tracer)
    if isinstance(settings, Settings):
        settings = attrs.evolve(settings, session_slots=None)
    # The lane has no real limit, since the caller limits the attempts. A stand-in that had to queue
    # could be claimed by another process on this directory.
    async with open_host(
        state_dir,
        tasks=runner._stand_ins.values(),
        deps=deps,
        lanes={DEFAULT_LANE: 2**31},
        settings=settings,
        tracer=tracer and _StandInTracer(tracer, runner._attempts),
        environment=environment,
    ) as host:
        runner._connect(host)
        yield runner
