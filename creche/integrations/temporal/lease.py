"""A worker's hold on one run: it sends the run's heartbeats, steps and ending to Temporal.

They are addressed by the lease's id, and do not go through the activity's own context. That would
drop an ending in an outage, and could not move on to the next lease. They are sent from asyncio, so
a body that blocks trio's loop is still seen to be alive.

A cancel, a new lease and the host's replies are read from the history as they happen, so heartbeats
can be few.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import trio
from temporalio import activity
from temporalio.client import (
    AsyncActivityCancelledError,
    AsyncActivityHandle,
    Client,
    WorkflowExecutionStatus,
)
from temporalio.service import RPCError, RPCStatusCode

from creche import Attempt, AttemptEnd, CrecheError, InvalidInput
from creche.aio import Bridge
from creche.integrations.temporal import history, messages
from creche.integrations.temporal.codec import CodecError
from creche.integrations.temporal.messages import Beat, Message, RunEnding, Turn

logger = logging.getLogger("creche")

#: How many heartbeats may go early, to bring new progress. One more is earned in each interval.
_EARLY = 5


class Lease:
    """The `Link` of one attempt. The methods of a `Link` are for trio, and the rest for asyncio."""

    def __init__(
        self,
        bridge: Bridge,
        client: Client,
        slots: trio.CapacityLimiter,
        info: activity.Info,
        turn: Turn,
    ) -> None:
        assert info.workflow_id is not None
        assert info.heartbeat_timeout is not None
        #: Set once the run has given up its slot, so that the worker may take another.
        self.has_parked = asyncio.Event()
        self._bridge = bridge
        self._client = client
        self._slots = slots
        self._taking_slot = trio.Lock()
        # With no run id, a call would reach the execution that an operator's reset has made.
        self._workflow = client.get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)
        self._history = history.History(client, info.workflow_id, info.workflow_run_id)
        self._turn = turn
        self._worker_timeout = info.heartbeat_timeout.total_seconds()
        self._lease_id = messages.lease_id(turn.run, 0)
        self._began_at, self._began = time.time_ns() // 1_000_000, time.monotonic()
        self._progress: str | None = None
        self._has_news, self._beat_due = asyncio.Event(), asyncio.Event()
        self._history_grew = asyncio.Condition()
        self._signals = self._bytes = 0
        self._cancel = trio.Event()
        self._cancelled = False
        #: The workflow has gone on without this run.
        self._given_up = False
        #: This execution is the copy that a reset has made.
        self._is_copy = False

    async def record(self, key: str, value: str, /) -> None:
        self._count("the value of this step", key, value, signals=1)
        await self._send(messages.STEP, key, value)

    async def ask(self, key: str, request: str, /) -> None:
        if key not in self._history.requests and key not in self._history.replies:
            self._count("this call", key, request, signals=2)
            await self._send(messages.REQUEST, key, request)

    async def reply(self, key: str, /) -> str:
        return await self._bridge.to_asyncio(self._wait_reply, key)

    async def set_parked(self, parked: bool, /) -> None:
        if parked:
            self.release_slot()
            return self._bridge.tell_asyncio(self.has_parked.set)
        async with self._taking_slot:
            if self not in self._slots.statistics().borrowers:
                await self._slots.acquire_on_behalf_of(self)
        return None

    def release_slot(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has none
            self._slots.release_on_behalf_of(self)

    def progress(self, text: str, /) -> None:
        fits = len(text) <= messages.PROGRESS_LIMIT
        self._progress = text if fits else text[: messages.PROGRESS_LIMIT - 1] + "…"
        if not self._has_news.is_set():
            self._bridge.tell_asyncio(self._has_news.set)

    async def wait_cancelled(self) -> None:
        await self._cancel.wait()

    def _count(self, subject: str, key: str, value: str, *, signals: int) -> None:
        size = messages.measured(subject, key, value, margin=messages.RECORD_MARGIN)
        # Only the history shows the size of replies, and it lags behind what this run has sent.
        self._bytes = max(self._bytes, self._history.size)
        if (
            self._signals + signals > messages.RECORDS_LIMIT
            or self._bytes + size > messages.JOURNAL_LIMIT
        ):
            raise InvalidInput(
                f"a task in Temporal may make {messages.RECORDS_LIMIT:,} records of its steps, "
                f"waits and children, of {messages.JOURNAL_LIMIT:,} bytes in all; split it into "
                "several tasks"
            )
        self._signals += signals
        self._bytes += size

    async def _send(self, signal: str, key: str, value: str) -> None:
        address = self._client, self._workflow.id, self._workflow.run_id
        message = Message(self._turn.run, key, value)
        send = functools.partial(history.append, *address, signal, message)
        if not await self._bridge.to_asyncio(self._keep_trying, send):
            raise CrecheError("Temporal has given this run up, so nothing more can be recorded")

    async def hold(
        self,
        obstacle: Callable[[Attempt], Awaitable[str | None]],
        run: Callable[[Attempt], Awaitable[AttemptEnd]],
    ) -> str | None:
        """Keep the lease while ``run`` has the attempt, and until its ending is durable.

        If the attempt has an ``obstacle``, give that and do nothing.
        """
        attempts: list[Attempt] = []

        async def prepare() -> None:
            await self._history.read_to(await self._find_lease())
            if not self._given_up:
                attempts.append(self._attempt())

        if not await self._keep_trying(prepare) or self._given_up:
            return None
        if self._is_copy:
            # The task has run, or still runs, in the execution that was reset.
            await self._keep_trying(lambda: self._activity().complete(RunEnding.after_reset()))
            return None
        if not self._cancelled and (why := await obstacle(attempts[-1])):
            return why
        self._began_at, self._began = time.time_ns() // 1_000_000, time.monotonic()
        if not await self._keep_trying(self._beat):
            return None
        chores = [
            asyncio.create_task(chore())
            for chore in (self._keep_beating, self._hasten_progress, self._follow)
        ]
        try:
            if self._cancelled:
                ending = RunEnding("cancelled")
            else:
                end = await run(attempts[-1])
                ending = replace(
                    RunEnding.of(end.outcome),
                    retry_after=end.retry_after,
                    released=end.released,
                    last=self._heartbeat(),
                )
            if not await self._keep_trying(lambda: self._activity().complete(ending)):
                logger.warning(
                    "task %s ended %s here, but Temporal has gone on without this worker",
                    *(attempts[-1].task_id, ending.status),
                )
        finally:
            for chore in chores:
                chore.cancel()
        return None

    def _attempt(self) -> Attempt:
        past, turn = self._history, self._turn
        past.reads_journal, job = False, past.job
        self._signals = past.signals + len(past.requests)  # the replies that are still to come
        assert job is not None
        return Attempt(
            task_id=job.task_id,
            definition=job.definition,
            arguments=job.arguments,
            timeout=job.timeout,
            due_at=job.due_at,
            number=turn.attempt,
            failures=turn.failures,
            time_used=turn.time_used,
            interrupted_at=turn.interrupted_at,
            budgeted=job.budgeted,
            trace=job.trace,
            steps=past.steps,
        )

    async def _wait_reply(self, key: str) -> str:
        async with self._history_grew:
            await self._history_grew.wait_for(lambda: key in self._history.replies)
        return self._history.replies[key]

    async def _follow(self) -> None:
        """Act on what the history says, as soon as it does."""
        past = self._history
        while not past.closed:
            await asyncio.sleep(history.REST)
            before = past.lease
            if not await self._keep_trying(past.read_on):
                return
            if past.cancel_requested:
                self._stop()
            if past.lease != before:
                self._beat_due.set()  # which finds the new lease, or that there is none
            async with self._history_grew:
                self._history_grew.notify_all()
        self._given_up = True
        self._stop()

    async def _keep_beating(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(messages.heartbeat_interval(self._worker_timeout)):
                    await self._beat_due.wait()
            self._beat_due.clear()
            self._has_news.clear()
            if not await self._keep_trying(self._beat, patience=self._worker_timeout / 2):
                return

    async def _hasten_progress(self) -> None:
        """Have new progress sent before the next heartbeat is due, within an allowance."""
        interval = messages.heartbeat_interval(self._worker_timeout)
        paid_until = time.monotonic()
        while True:
            await self._has_news.wait()
            await asyncio.sleep(paid_until - (_EARLY - 1) * interval - time.monotonic())
            if self._has_news.is_set():
                paid_until = max(paid_until, time.monotonic()) + interval
                self._beat_due.set()
                await asyncio.sleep(messages.pulse(self._worker_timeout))

    async def _beat(self) -> None:
        try:
            await self._activity().heartbeat(self._heartbeat())
        except AsyncActivityCancelledError as error:
            if error.details and error.details.cancel_requested:
                self._stop()

    def _heartbeat(self) -> Beat:
        elapsed = time.monotonic() - self._began
        return Beat(self._turn.attempt, self._began_at, elapsed, self._progress)

    def _activity(self) -> AsyncActivityHandle:
        return self._client.get_async_activity_handle(
            workflow_id=self._workflow.id, run_id=self._workflow.run_id, activity_id=self._lease_id
        )

    async def _keep_trying(
        self, call: Callable[[], Awaitable[None]], patience: float | None = None
    ) -> bool:
        """Repeat a call until it succeeds. False if this run is given up first."""
        lease_moved = warned = False
        while not self._given_up:
            try:
                async with asyncio.timeout(patience):
                    if lease_moved:
                        await self._find_lease()
                    if self._given_up:
                        break
                    await call()
                    return True
            except RPCError as error:
                lease_moved = error.status is RPCStatusCode.NOT_FOUND
                trouble = None if lease_moved else error.message
            except TimeoutError:
                trouble = "no answer"
            except CodecError as error:
                trouble = str(error)
            if trouble and not warned:
                warned = True
                logger.warning("%s is out of reach (%s); trying again", self._workflow.id, trouble)
            await asyncio.sleep(messages.pulse(self._worker_timeout))
        return False

    async def _find_lease(self) -> int:
        """Find this run's present lease, and whether it is wanted. Gives the history's length."""
        try:
            found = await self._workflow.describe()
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            self._given_up = True
            self._stop()
            return 0
        first = found.raw_description.workflow_execution_info.first_run_id
        self._is_copy = first not in ("", found.run_id)
        self._given_up |= found.status is not WorkflowExecutionStatus.RUNNING
        for lease in found.raw_description.pending_activities:
            if messages.parse_lease(lease.activity_id)[0] == self._turn.run:
                self._lease_id = lease.activity_id
            else:
                self._given_up = True
        if self._given_up or found.raw_description.workflow_extended_info.cancel_requested:
            self._stop()
        return found.history_length

    def _stop(self) -> None:
        if not self._cancelled:
            self._cancelled = True
            self._bridge.tell_trio(self._cancel.set)
