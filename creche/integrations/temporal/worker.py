"""The worker's side: take runs from Temporal, and give them to a `Runner` under trio."""

import asyncio
import contextlib
import logging
from datetime import timedelta

import trio
import trio_util
from temporalio import activity
from temporalio.client import Client
from temporalio.converter import PayloadCodec
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from creche import Attempt, AttemptEnd, CrecheError, InvalidInput, Outcome, Runner
from creche.aio import Bridge, open_bridge
from creche.integrations.temporal import messages
from creche.integrations.temporal.connection import open_client
from creche.integrations.temporal.lease import Lease
from creche.integrations.temporal.messages import Turn
from creche.integrations.temporal.workflow import TaskWorkflow

logger = logging.getLogger("creche")

# Seconds that a stopping worker keeps trying to report endings to a server that does not answer.
_SHUTDOWN_TIMEOUT = 30.0
# How long a workflow waits for the worker that has it in memory, which may be dead.
_STICKY = timedelta(seconds=1)


class _Service:
    """Two of the SDK's workers: one for runs, and one for workflows and their listening."""

    def __init__(
        self, runner: Runner, bridge: Bridge, client: Client, queue: str, slots: int
    ) -> None:
        self._runner = runner
        self._bridge = bridge
        self._client = client
        self._queue = queue
        self._slots = trio.CapacityLimiter(slots)
        # A parked run's activity has returned, so the SDK does not wait for it.
        self._holdings: set[asyncio.Task[str | None]] = set()
        self._stopping = asyncio.Event()
        # A cancel stops the runner, and the endings that follow must still get out.
        self._polling = trio.CancelScope(shield=True)
        self._running = trio_util.AsyncValue(0)
        self._failure: Exception | None = None

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        runner = self._runner
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._poll, runner)
            try:
                task_status.started()
                await runner.wait_stopping()
                self._bridge.tell_asyncio(self._stopping.set)
                await self._running.wait_value(0)
            finally:
                runner.stop()
                self._bridge.tell_asyncio(self._stopping.set)
                with trio.CancelScope(shield=True):
                    await self._running.wait_value(0)
                self._polling.relative_deadline = _SHUTDOWN_TIMEOUT
        if self._polling.cancelled_caught:
            logger.warning("this worker left without an answer from Temporal")
        if failure := self._failure:
            raise CrecheError(f"Temporal turned this worker away: {failure}") from failure

    async def _poll(self, runner: Runner) -> None:
        try:
            with self._polling:
                await self._bridge.to_asyncio(self._work)
        except Exception as error:
            self._failure = error
            runner.stop()

    async def _obstacle(self, attempt: Attempt) -> str | None:
        return self._runner.obstacle(attempt)

    async def _run_attempt(self, lease: Lease, attempt: Attempt) -> AttemptEnd:
        self._running.value += 1
        try:
            with trio.CancelScope(shield=True):
                end = AttemptEnd(Outcome("cancelled"))
                # A run that was parked may have taken the slot which the SDK believed to be free.
                has_slot = False
                async with trio_util.move_on_when(lease.wait_cancelled):
                    await lease.set_parked(False)
                    has_slot = True
                if has_slot:
                    end = await self._runner.run(attempt, lease)
        finally:
            lease.release_slot()
            self._running.value -= 1
        return end

    # The rest runs under asyncio.

    async def _work(self) -> None:
        """Poll until told to stop, and return once Temporal has the ending of every run."""
        runs = Worker(
            self._client,
            task_queue=messages.runs_queue(self._queue),
            activities=[self._run],
            max_concurrent_activities=int(self._slots.total_tokens),
        )
        workflows = Worker(
            self._client,
            task_queue=self._queue,
            workflows=[TaskWorkflow],
            activities=[_listen],
            workflow_runner=UnsandboxedWorkflowRunner(),
            sticky_queue_schedule_to_start_timeout=_STICKY,
        )
        # Not `async with`: a worker that fails in one cancels this task, and when both do, the
        # second cancel replaces the error.
        polling = [asyncio.create_task(worker.run()) for worker in (runs, workflows)]
        stopping = asyncio.create_task(self._stopping.wait())
        await asyncio.wait([*polling, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        await runs.shutdown()  # first, since its last endings need the workflows
        await asyncio.gather(*self._holdings, return_exceptions=True)
        await workflows.shutdown()
        await asyncio.gather(*polling)

    @activity.defn(name=messages.RUN)
    async def _run(self, turn: Turn) -> None:
        info = activity.info()
        if info.heartbeat_details:  # the server has ignored the workflow's retry policy
            raise ApplicationError("a run that had begun was offered again", non_retryable=True)
        lease = Lease(self._bridge, self._client, self._slots, info, turn)

        async def obstacle(attempt: Attempt) -> str | None:
            return await self._bridge.to_trio(self._obstacle, attempt)

        async def run(attempt: Attempt) -> AttemptEnd:
            return await self._bridge.to_trio(self._run_attempt, lease, attempt)

        # The SDK cancels this activity at a shutdown, and when it has seen no heartbeat. Ignore
        # that: the run goes on, and the activity must last as long, since it holds the run's slot.
        holding = asyncio.create_task(lease.hold(obstacle, run))
        self._holdings.add(holding)
        holding.add_done_callback(self._holdings.discard)
        parked = asyncio.create_task(lease.has_parked.wait())
        while not (holding.done() or parked.done()):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([holding, parked], return_when=asyncio.FIRST_COMPLETED)
        parked.cancel()
        # If it was cancelled, the worker is leaving, and the lease will run out.
        if not holding.done() or holding.cancelled():
            activity.raise_complete_async()
        if error := holding.exception():  # the body may have begun, so it is not offered again
            raise ApplicationError(repr(error), non_retryable=True) from error
        if (why := holding.result()) is None:
            activity.raise_complete_async()
        if info.attempt == 1:
            logger.warning("%s is left for a worker that can run it", info.workflow_id)
        raise ApplicationError(
            why[: messages.PROGRESS_LIMIT],
            type=messages.DECLINED,
            category=ApplicationErrorCategory.BENIGN,
        )


@activity.defn(name=messages.LISTEN)
async def _listen() -> None:
    """Start a renewed lease and leave it open. The worker that has the run sends its heartbeats."""
    activity.raise_complete_async()


async def serve(
    runner: Runner,
    address: str | None = None,
    *,
    queue: str = "creche",
    slots: int = 100,
    codec: PayloadCodec | None = None,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Run tasks from Temporal until `Runner.stop`. Cancelling this stops the runner too.

    Args:
        address: ``host:port``. It and the rest of the connection are as for `connect`.
        slots: The most tasks to run at once, apart from those that wait for their host.
        codec: The same as the hosts have.

    Raises:
        CrecheError: The server cannot be reached at the start, or turns this worker away.
    """
    queue = messages.checked_queue(queue)
    if isinstance(slots, bool) or not isinstance(slots, int) or not 1 <= slots <= 100_000:
        raise InvalidInput(f"slots must be a whole number from 1 to 100,000; got {slots!r}")
    async with open_bridge() as bridge:
        client = await open_client(bridge, address, codec, lazy=False)
        await _Service(runner, bridge, client, queue, slots).run(task_status)
