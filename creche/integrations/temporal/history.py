"""A workflow's history: its signals are the task's journal, its requests and the host's replies.

Temporal Cloud bills no read of a history, so both sides follow it to hear of each other at once.
"""

import asyncio
import json
import uuid

from temporalio.api.common.v1 import Payloads, WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import (
    GetWorkflowExecutionHistoryRequest,
    SignalWorkflowExecutionRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from creche import InvalidInput
from creche.integrations.temporal import messages
from creche.integrations.temporal.messages import Job, Message

# A signal's first argument is this number, and its second is the message. A worker of the first
# release expects one argument, so it fails before it runs anything, and Temporal offers the work to
# another.
_FORMAT = 2
#: The arguments of a signal that records nothing, and only keeps those old workers away.
NO_RECORD = (_FORMAT, Message(-1, "", ""))
#: Seconds between two reads of a history that is followed, so that a burst of steps shares one.
REST = 0.05


class History:
    """What the history of one execution says, as far as it has been read."""

    def __init__(self, client: Client, workflow_id: str, run_id: str | None) -> None:
        #: While this is set, `job` and `steps` are filled in. Following needs neither.
        self.reads_journal = True
        #: A task that was cancelled before its start has none.
        self.job: Job | None = None
        #: The records copied from the task that this one retries, and those of each run. A record
        #: or a request is left out if it arrived after its run was given up.
        self.steps: dict[str, str] = {}
        #: The requests that have no reply yet, and the first reply to each of the others.
        self.requests: dict[str, str] = {}
        self.replies: dict[str, str] = {}
        #: The signals and their bytes. Those that were left out count against the limits too.
        self.signals = self.size = 0
        #: The id of the latest lease.
        self.lease: str | None = None
        self.cancel_requested = self.closed = False
        self._client = client
        self._execution = WorkflowExecution(workflow_id=workflow_id, run_id=run_id or "")
        self._length = 0
        self._page = b""
        self._reading = asyncio.Lock()

    async def read_to(self, length: int) -> None:
        """Read until ``length`` events have been seen. The history must have that many."""
        while self._length < length and not self.closed:
            await self.read_on()

    async def read_on(self) -> None:
        """Read the next events. If there are none yet, wait for some, for about 20 s."""
        page = self._page
        async with self._reading:
            if self.closed or page != self._page:  # another caller has read them
                return
            request = GetWorkflowExecutionHistoryRequest(
                namespace=self._client.namespace,
                execution=self._execution,
                next_page_token=page,
                wait_new_event=True,
                skip_archival=True,
            )
            service = self._client.workflow_service
            found = await service.get_workflow_execution_history(request, retry=True)
            # Decode first: if that fails, the same page is read again.
            events = [(event, await self._decode(event)) for event in found.history.events]
            for event, said in events:
                self._take(event, said)
            self._page = found.next_page_token
            self.closed = not self._page

    async def _decode(self, event: HistoryEvent) -> Job | Message | None:
        decode = self._client.data_converter.decode
        signal, said = event.workflow_execution_signaled_event_attributes, None
        if self.reads_journal and event.HasField("workflow_execution_started_event_attributes"):
            started = event.workflow_execution_started_event_attributes
            [said] = await decode(started.input.payloads, [Job | None])  # type: ignore[list-item]
        elif signal.signal_name in (messages.REQUEST, messages.REPLY) or (
            self.reads_journal and signal.signal_name == messages.STEP
        ):
            [said] = await decode(signal.input.payloads[-1:], [Message])
        return said

    def _take(self, event: HistoryEvent, said: Job | Message | None) -> None:
        self._length = event.event_id
        signal = event.workflow_execution_signaled_event_attributes
        self.signals += bool(signal.signal_name)
        self.size += signal.input.ByteSize()
        if event.HasField("activity_task_scheduled_event_attributes"):
            self.lease = event.activity_task_scheduled_event_attributes.activity_id
        elif event.HasField("workflow_execution_cancel_requested_event_attributes"):
            self.cancel_requested = True
        elif isinstance(said, Job):
            self.job = said
        elif said is not None:
            self._take_message(signal.signal_name, said)

    def _take_message(self, name: str, message: Message) -> None:
        present = messages.parse_lease(self.lease)[0] if self.lease else messages.HOST
        if name == messages.REPLY:
            self.requests.pop(message.key, None)
            self.replies.setdefault(message.key, message.value)
        elif message.run == present and name == messages.STEP:
            self.steps[message.key] = message.value
        elif message.run == present and message.key not in self.replies:
            self.requests.setdefault(message.key, message.value)


async def append(
    client: Client, workflow_id: str, run_id: str | None, signal: str, message: Message
) -> None:
    """Add a message. The server drops a repeat, which would otherwise use up the history."""
    identity = json.dumps([workflow_id, signal, message.run, message.key])
    request = SignalWorkflowExecutionRequest(
        namespace=client.namespace,
        workflow_execution=WorkflowExecution(workflow_id=workflow_id, run_id=run_id or ""),
        signal_name=signal,
        input=Payloads(payloads=await client.data_converter.encode([_FORMAT, message])),
        identity=client.identity,
        request_id=str(uuid.uuid5(uuid.NAMESPACE_URL, identity)),
    )
    try:
        await client.workflow_service.signal_workflow_execution(request, retry=True)
    except RPCError as error:
        if error.status is RPCStatusCode.INVALID_ARGUMENT:  # a server with lower limits
            raise InvalidInput(f"Temporal refused to store it: {error.message}") from error
        raise
