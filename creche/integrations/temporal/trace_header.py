"""Put a task's trace context on its workflow, in the header where Temporal's own SDKs keep it."""

import re
from typing import Any

from temporalio.client import Interceptor, OutboundInterceptor, StartWorkflowInput, WorkflowHandle
from temporalio.converter import PayloadConverter

from creche.integrations.temporal.messages import Job

_HEADER = "_tracer-data"
# No codec sees a header, so it gets only the ids of a W3C context, and not what else a tracer kept.
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}\b")


class TraceHeader(Interceptor):
    def intercept_client(self, next: OutboundInterceptor) -> OutboundInterceptor:
        return _Outbound(next)


class _Outbound(OutboundInterceptor):
    async def start_workflow(self, input: StartWorkflowInput) -> WorkflowHandle[Any, Any]:
        job = input.args[0] if input.args else None
        if isinstance(job, Job) and (found := _TRACEPARENT.match(job.trace or "")):
            [carrier] = PayloadConverter.default.to_payloads([{"traceparent": found[0]}])
            input.headers = {**input.headers, _HEADER: carrier}
        return await super().start_workflow(input)
