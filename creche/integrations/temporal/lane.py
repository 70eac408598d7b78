"""The host's side: a `Remote` that starts, follows and cancels one workflow for each task."""

import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from datetime import timedelta
from typing import Any, TypeVar, TypeVarTuple, final

import trio
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.failure.v1 import Failure
from temporalio.api.namespace.v1 import NamespaceConfig
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    DescribeNamespaceRequest,
)
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError, WorkflowHandle
from temporalio.common import WorkflowIDReusePolicy
from temporalio.converter import PayloadCodec
from temporalio.exceptions import ApplicationError, TerminatedError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from creche import Assignment, CrecheError, InvalidInput, Outcome, Remote, TaskRecord
from creche.aio import Bridge, open_bridge
from creche.integrations.temporal import history, messages
from creche.integrations.temporal.connection import open_client
from creche.integrations.temporal.history import History
from creche.integrations.temporal.messages import Beat, Job, Message, RunEnding

T = TypeVar("T")
Args = TypeVarTuple("Args")
_Handle = WorkflowHandle[Any, RunEnding]

# However many tasks a host follows, it keeps well inside a namespace's default quotas.
_CALLS, _LONG_POLLS, _LOOKS_A_SECOND = 32, 200, 25
# No namespace keeps a closed workflow for fewer seconds than this.
_LEAST_RETENTION = 3600
_WITHDRAWN = "creche cancelled it while no worker had it"
_UNREADABLE = "Its worker cannot read it; give the workers the hosts' codec and release of creche."
_FORGOTTEN = RunEnding(
    "lost", error="Temporal has no record of it. It may have ended before the retention period."
)


@final
class Temporal(Remote):
    """A lane of Temporal workers. Get one from `connect`."""

    #: So an asyncio host calls it under trio too.
    loop = "trio"
    holds_budgets = True

    def __init__(self, bridge: Bridge, client: Client, queue: str, worker_timeout: float) -> None:
        self._bridge = bridge
        self._client = client
        self._queue = queue
        self._worker_timeout = worker_timeout
        self._calls = trio.CapacityLimiter(_CALLS)
        self._long_polls = trio.CapacityLimiter(_LONG_POLLS)
        self._followed = 0

    def admit(self, arguments: str, /) -> None:
        messages.measured("its arguments", arguments)

    async def start(self, assignment: Assignment, /) -> None:
        task = assignment.task
        assert task.definition is not None
        self.admit(assignment.arguments)
        job = Job(
            task_id=task.task_id,
            definition=task.definition,
            arguments=assignment.arguments,
            timeout=task.timeout,
            due_at=task.due_at,
            resume=task.resume,
            attempts=assignment.retry.attempts if assignment.retry else 1,
            max_crashes=assignment.max_crashes,
            worker_timeout=self._worker_timeout,
            inherited=len(assignment.steps),
            trace=task.trace,
            budgeted=assignment.budgeted,
        )
        # Temporal refuses a duplicate id only within its retention period. After that, a start
        # could run the task a second time.
        if job.resume or job.attempts > 1 or not await self._call(self._outlives_retention, task):
            await self._call(self._start, task, job)
            for key, value in assignment.steps.items():
                await self._call(self._hand_on, task, Message(messages.HOST, key, value))

    async def follow(self, assignment: Assignment, /) -> Outcome:
        ending = await self._watch(assignment.task, assignment)
        if ending.last is not None:
            await _report(assignment, ending.last)
        return ending.outcome()

    async def cancel(self, task: TaskRecord, /) -> Outcome:
        if task.run_at is None:
            # Use up the workflow's id, so that a start that is still on its way is refused.
            await self._call(self._start, task, None)
        await self._call(self._cancel, task)
        return (await self._watch(task, None)).outcome()

    async def fetch_steps(self, task: TaskRecord, /) -> Mapping[str, str] | None:
        return await self._call(self._steps, task)

    async def forget(self, task: TaskRecord, /) -> None:
        await self._call(self._delete, task)

    async def _watch(self, task: TaskRecord, assignment: Assignment | None) -> RunEnding:
        """Wait for the workflow's end. With an ``assignment``, report and reply meanwhile.

        A long poll of its history finds requests and the end at once, but only so many run at a
        time. The looks at its heartbeats find them too.
        """
        if (found := await self._call(self._find, task)) is None:
            return _FORGOTTEN
        handle, length = found
        past, serving = History(self._client, handle.id, handle.run_id), set[str]()
        past.reads_journal = False

        def act() -> None:
            if past.closed:
                nursery.cancel_scope.cancel()
            elif assignment is not None:
                for key, request in past.requests.copy().items():
                    if key not in serving:
                        serving.add(key)
                        nursery.start_soon(self._serve, assignment, handle, key, request)

        async def listen() -> None:
            with contextlib.suppress(RPCError):  # `look` will meet the same error, and raise it
                await self._call(past.read_to, length)
                while True:
                    act()
                    await trio.sleep(history.REST)
                    async with self._long_polls:
                        await self._bridge.to_asyncio(past.read_on)

        async def look() -> None:
            said = None
            while True:
                pause = messages.pulse(self._worker_timeout)
                await trio.sleep(max(pause, self._followed / _LOOKS_A_SECOND))
                is_open, news = await self._call(self._look, handle, past)
                if not is_open:
                    return nursery.cancel_scope.cancel()
                act()
                gist = (news.attempt, news.progress) if isinstance(news, Beat) else news
                if assignment and news and gist != said:
                    said = gist
                    await _report(assignment, news)

        self._followed += 1
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(listen)
                nursery.start_soon(look)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self._followed -= 1
        return await self._call(self._ending, handle)

    async def _serve(self, assignment: Assignment, handle: _Handle, key: str, request: str) -> None:
        reply = await assignment.serve(request, limit=messages.REPLY_LIMIT)
        await self._call(self._reply, handle, Message(messages.HOST, key, reply))

    async def _call(self, fn: Callable[[*Args], Coroutine[Any, Any, T]], *args: *Args) -> T:
        if self._bridge.closed:
            raise CrecheError("the connection to Temporal is closed; open the host inside it")
        async with self._calls:
            return await self._bridge.to_asyncio(fn, *args)

    # The rest runs under asyncio.

    def _handle(self, task: TaskRecord, run_id: str | None = None) -> _Handle:
        return self._client.get_workflow_handle(
            messages.workflow_id(task.task_id), run_id=run_id, result_type=RunEnding
        )

    async def _find(self, task: TaskRecord) -> tuple[_Handle, int] | None:
        """The task's execution and the length of its history. A reset's copy is not the task's."""
        async with self._unless_gone():
            found = await self._handle(task).describe()
            first = found.raw_description.workflow_execution_info.first_run_id or found.run_id
            if first != found.run_id:
                found = await self._handle(task, first).describe()
            return self._handle(task, first), found.history_length
        return None

    async def _start(self, task: TaskRecord, job: Job | None) -> None:
        # A worker of the first release would begin a retry without its records, and knows of no
        # budget. This holds it off.
        is_new = job is not None and (job.inherited > 0 or job.budgeted)
        try:
            await self._client.start_workflow(
                messages.WORKFLOW,
                job,
                id=messages.workflow_id(task.task_id),
                task_queue=self._queue,
                # By default the id of a closed workflow starts another.
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                # The wait for a worker that went away while it was deciding what comes next.
                task_timeout=timedelta(seconds=min(self._worker_timeout, 10)),
                start_signal=messages.STEP if is_new else None,
                start_signal_args=history.NO_RECORD if is_new else (),
            )
        except WorkflowAlreadyStartedError:
            pass
        except RPCError as error:
            if error.status is RPCStatusCode.INVALID_ARGUMENT:
                raise InvalidInput(error.message) from error
            raise

    async def _hand_on(self, task: TaskRecord, step: Message) -> None:
        """Copy one record to a retry's workflow. If that has closed, `follow` finds out why."""
        handle = self._handle(task)
        async with self._unless_gone():
            try:
                await history.append(self._client, handle.id, None, messages.STEP, step)
            except InvalidInput as error:
                await handle.terminate(reason=str(error))  # it would wait for the record for ever
                raise

    async def _delete(self, task: TaskRecord) -> None:
        """Delete the task's execution, and the copies that resets have made of it."""
        async with self._unless_gone():
            latest = await self._handle(task).describe()
            runs = [latest.raw_description.workflow_execution_info.first_run_id or latest.run_id]
            for run_id in runs:
                async with self._unless_gone():
                    found = (await self._handle(task, run_id).describe()).raw_description
                    runs += filter(None, [found.workflow_extended_info.reset_run_id])
            for run_id in dict.fromkeys([*runs, latest.run_id]):
                request = DeleteWorkflowExecutionRequest(
                    namespace=self._client.namespace,
                    workflow_execution=WorkflowExecution(workflow_id=latest.id, run_id=run_id),
                )
                async with self._unless_gone():
                    service = self._client.workflow_service
                    await service.delete_workflow_execution(request, retry=True)

    async def _reply(self, handle: _Handle, reply: Message) -> None:
        async with self._unless_gone():
            await history.append(self._client, handle.id, handle.run_id, messages.REPLY, reply)

    async def _steps(self, task: TaskRecord) -> Mapping[str, str] | None:
        if (found := await self._find(task)) is not None:
            handle, length = found
            past = History(self._client, handle.id, handle.run_id)
            await past.read_to(length)
            # Until a retry has all of its records, the ledger's copy of them is the better one.
            return past.steps if past.job and len(past.steps) >= past.job.inherited else {}
        never_started = task.run_at is None and not await self._outlives_retention(task)
        return {} if never_started else None

    async def _look(self, handle: _Handle, past: History) -> tuple[bool, Beat | str | None]:
        """Whether the workflow is open; and its latest heartbeat, or why its run was declined."""
        async with self._unless_gone():
            found = await handle.describe()
            is_open = found.status is WorkflowExecutionStatus.RUNNING
            await past.read_to(found.history_length)
            for lease in found.raw_description.pending_activities:
                if payloads := lease.heartbeat_details.payloads:
                    [beat] = await self._client.data_converter.decode(payloads, [Beat])
                    return is_open, beat
                if lease.HasField("last_failure"):
                    return is_open, await self._why_declined(lease.last_failure)
            return is_open, None
        return False, None

    async def _why_declined(self, failure: Failure) -> str:
        error = await self._client.data_converter.decode_failure(failure)
        if isinstance(error, ApplicationError) and error.type == messages.DECLINED:
            return error.message
        return _UNREADABLE

    async def _ending(self, handle: _Handle) -> RunEnding:
        try:
            async with self._unless_gone():
                return await handle.result()
        except WorkflowFailureError as error:
            if not isinstance(error.cause, TerminatedError):
                reason = "Its workflow failed in Temporal"
                return RunEnding.quoting("failed", reason, error.cause, unconfirmed=True)
            if error.cause.message == _WITHDRAWN:
                return RunEnding("cancelled")
            if (await handle.describe()).raw_description.workflow_extended_info.reset_run_id:
                return RunEnding.after_reset()
            reason = "Its workflow was terminated in Temporal"
            return RunEnding.quoting("cancelled", reason, error.cause.message, unconfirmed=True)
        return _FORGOTTEN

    async def _cancel(self, task: TaskRecord) -> None:
        """Ask for the cancel. Only a worker can act on that, so end an idle one outright.

        A worker takes a run and then looks for a cancel. This does the two in the other order,
        so at least one of them sees the other.
        """
        handle = self._handle(task)
        async with self._unless_gone():
            await handle.cancel()
            leases = (await handle.describe()).raw_description.pending_activities
            if leases:
                waiting = leases[0].state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
                idle = waiting and leases[0].activity_type.name == messages.RUN
            else:
                idle = not await _has_handed_out(handle)
            if idle:
                await handle.terminate(reason=_WITHDRAWN)

    async def _outlives_retention(self, task: TaskRecord) -> bool:
        age = time.time() - task.created_at / 1000
        if age < _LEAST_RETENTION:
            return False
        return age >= (await self._namespace()).workflow_execution_retention_ttl.ToSeconds()

    async def _namespace(self) -> NamespaceConfig:
        request = DescribeNamespaceRequest(namespace=self._client.namespace)
        return (await self._client.workflow_service.describe_namespace(request, retry=True)).config

    @contextlib.asynccontextmanager
    async def _unless_gone(self) -> AsyncIterator[None]:
        try:
            yield
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            # This raises if the namespace is what is missing. The task may then still exist.
            await self._namespace()


async def _report(assignment: Assignment, news: Beat | str) -> None:
    """Pass on a run's latest heartbeat, or the reason why a worker has declined it."""
    if isinstance(news, str):
        await assignment.report(declined=news)
    else:
        await assignment.report(news.progress, attempt=news.attempt, started_at=news.started_at)


async def _has_handed_out(handle: _Handle) -> bool:
    async for event in handle.fetch_history_events():
        if event.HasField("activity_task_scheduled_event_attributes"):
            return True
    return False


@contextlib.asynccontextmanager
async def connect(
    address: str | None = None,
    *,
    queue: str = "creche",
    worker_timeout: float = 30,
    codec: PayloadCodec | None = None,
) -> AsyncIterator[Temporal]:
    """Give a lane for ``open_host(lanes=...)``. The server need not be up.

    The namespace, TLS and an API key come from Temporal's own settings.

    Args:
        address: ``host:port``. The default is the one in those settings.
        queue: The task queue, which the workers must name too.
        worker_timeout: A worker is dead once it has been silent for this many seconds, and
            then for as many again with the server known to be up. It also sets how often a worker
            sends a heartbeat, which Temporal Cloud bills.
        codec: Encodes, and so can encrypt, all that is stored in Temporal. The workers need it too.
    """
    queue = messages.checked_queue(queue)
    if not isinstance(worker_timeout, int | float) or not 1 <= worker_timeout < math.inf:
        raise InvalidInput(f"worker_timeout must be 1 second or more; got {worker_timeout!r}")
    async with open_bridge() as bridge:
        client = await open_client(bridge, address, codec, lazy=True)
        yield Temporal(bridge, client, queue, float(worker_timeout))
