"""One workflow for each task: it hands out runs, and decides whether there is another.

Temporal replays this code against the histories of open workflows, so a change to the commands
that it issues needs ``workflow.patched``.
"""

import asyncio
import contextlib
import itertools
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import exceptions, workflow
from temporalio.common import RetryPolicy

from creche import after_crash, has_outcome
from creche.integrations.temporal import messages
from creche.integrations.temporal.messages import Beat, Job, RunEnding, Turn

# By default Temporal retries an activity for ever.
_ONCE = RetryPolicy(maximum_attempts=1)
# A run that a worker declines is offered again by the server, which writes no history for that.
# A run whose worker falls silent may have begun, so only the workflow decides what follows it.
_UNTIL_TAKEN = RetryPolicy(
    initial_interval=timedelta(seconds=0.25),
    maximum_interval=timedelta(seconds=10),
    non_retryable_error_types=["TemporalTimeout:Heartbeat", "TemporalTimeout:StartToClose"],
)
# An activity must have a limit. The task's own is kept by its worker, which can stop it cleanly.
_FOR_EVER = timedelta(days=36_500)
_CANCELLED = RunEnding("cancelled")


@workflow.defn(name=messages.WORKFLOW, sandboxed=False)
class TaskWorkflow:
    def __init__(self) -> None:
        self._turn = Turn()
        self._crashes = 0
        self._last: Beat | None = None
        self._inherited: set[str] = set()

    @workflow.signal(name=messages.STEP)
    def step(self, first: Any, second: Any = None) -> None:
        """Count a journal record. It is not kept here, since Temporal's history has the signal."""
        # The record follows a format number, except from the first release.
        step = second or first
        if step["run"] == messages.HOST:
            self._inherited.add(step["key"])
        elif step["run"] == self._turn.run and has_outcome(step["key"]):
            self._crashes = 0

    @workflow.signal(name=messages.REQUEST)
    def request(self, version: int, message: Any) -> None:
        """The host reads it from the history."""

    @workflow.signal(name=messages.REPLY)
    def reply(self, version: int, message: Any) -> None:
        """The worker reads it from the history."""

    @workflow.run
    async def run(self, job: Job | None) -> RunEnding:
        """Run the task. With no job, only use up the id of one cancelled before its start."""
        ending = _CANCELLED if job is None else await self._run_to_its_end(job)
        return replace(ending, last=self._last, ended_at=_now())

    async def _run_to_its_end(self, job: Job) -> RunEnding:
        if job.inherited:
            with contextlib.suppress(asyncio.CancelledError):
                await workflow.wait_condition(lambda: len(self._inherited) >= job.inherited)
        while not _cancelled():
            end, turn = await self._hand_out(job), self._turn
            self._turn = turn = replace(turn, run=turn.run + 1)
            if isinstance(end, Beat):
                if ending := self._after_death(job, end):
                    return ending
            elif end.released:
                self._turn = turn if end.last is None else _interrupted(turn, end.last)
            elif end.retry_after is None:
                return end
            else:
                self._turn = _retried(turn)
                if end.retry_after and not _cancelled():
                    with contextlib.suppress(asyncio.CancelledError):
                        await workflow.sleep(end.retry_after)
        return _CANCELLED

    def _after_death(self, job: Job, last: Beat) -> RunEnding | None:
        turn = self._turn
        self._crashes += 1
        if _cancelled():
            return replace(_CANCELLED, unconfirmed=True)
        end = after_crash(
            "worker", resume=job.resume, crashes=self._crashes, max_crashes=job.max_crashes
        )
        if end.released:
            self._turn = replace(_interrupted(turn, last), attempt=turn.attempt + 1)
        elif not job.resume and turn.failures + 1 < job.attempts:
            self._turn = _retried(turn)
        else:
            return RunEnding.of(end.outcome)
        return None

    async def _hand_out(self, job: Job) -> RunEnding | Beat:
        """Hand out a run, and give its ending or, if its worker died, its last heartbeat.

        One lease that times out proves nothing, since the server itself may have been down.
        The worker is dead only if a whole further lease passes without a heartbeat.
        """
        last: Beat | None = None
        for renewal in itertools.count():
            try:
                ending = await self._lease(job, renewal)
            except exceptions.ActivityError as error:
                if isinstance(error.cause, exceptions.TimeoutError):
                    if not (details := error.cause.last_heartbeat_details):
                        break
                    last = self._remember(Beat(**details[0]))
                elif not renewal and _was_declined(error) and workflow.patched("declined-runs"):
                    break
                elif not isinstance(error.cause, exceptions.CancelledError):
                    reason = "Temporal could not run it"
                    return RunEnding.quoting(
                        "failed", reason, error.cause, unconfirmed=last is not None
                    )
                elif last is None:
                    break
            else:
                if ending.last is not None:
                    self._remember(ending.last)
                return ending
        return last or replace(_CANCELLED, released=True)  # its body never began

    async def _lease(self, job: Job, renewal: int) -> RunEnding:
        queue = workflow.info().task_queue
        lease: workflow.ActivityHandle[RunEnding] = workflow.start_activity(
            messages.LISTEN if renewal else messages.RUN,
            args=() if renewal else (self._turn,),
            activity_id=messages.lease_id(self._turn.run, renewal),
            task_queue=queue if renewal else messages.runs_queue(queue),
            result_type=RunEnding,
            retry_policy=_ONCE if renewal else _UNTIL_TAKEN,
            start_to_close_timeout=_FOR_EVER,
            heartbeat_timeout=timedelta(seconds=job.worker_timeout),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        # Awaiting the lease itself could lose an ending that comes together with the cancel.
        while not lease.done():
            try:
                await workflow.wait_condition(lease.done)
            except asyncio.CancelledError:
                lease.cancel()
        return lease.result()

    def _remember(self, beat: Beat) -> Beat:
        earlier = self._last or beat
        progress = earlier.progress if beat.progress is None else beat.progress
        self._last = replace(beat, started_at=earlier.started_at, progress=progress)
        return beat


def _was_declined(error: exceptions.ActivityError) -> bool:
    """Whether a worker declined the run.

    The server usually offers such a run again. The workflow sees the error only after a cancel, or
    if the first release handed the run out.
    """
    return isinstance(error.cause, exceptions.ApplicationError) and not error.cause.non_retryable


def _interrupted(turn: Turn, last: Beat) -> Turn:
    at = last.started_at + round(last.elapsed * 1000)
    return replace(turn, time_used=turn.time_used + last.elapsed, interrupted_at=at)


def _retried(turn: Turn) -> Turn:
    return Turn(turn.run, turn.attempt + 1, turn.failures + 1)


def _cancelled() -> bool:
    return workflow.cancellation_reason() is not None


def _now() -> int:
    return workflow.time_ns() // 1_000_000
