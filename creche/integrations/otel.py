"""OpenTelemetry spans for attempts, steps and deliveries.

Spans leave the machine, so they hold ids, usage and the names in the code, and nothing that a task
was given or gave: no argument, result, label, session key or exception message.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from fractions import Fraction
from typing import final

import trio

import creche
from creche.integrations._extras import requires

with requires("otel"):
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

__all__ = ["OpenTelemetryTracer"]

# Not the global propagator, which would also store baggage, whatever that holds.
_W3C = TraceContextTextMapPropagator()
_HEADERS = ("traceparent", "tracestate")
#: The attempt and the steps that the running code is in, each with its usage so far.
_open: ContextVar[tuple[tuple[trace.Span, dict[str, Fraction]], ...]] = ContextVar(
    "creche_spans", default=()
)


@final
class OpenTelemetryTracer(creche.Tracer):
    """For ``open_host(tracer=...)``. With no ``provider``, it uses OpenTelemetry's global one."""

    def __init__(self, provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("creche", tracer_provider=provider)

    def capture(self) -> str | None:
        headers = self.headers()
        return " ".join(headers[name] for name in _HEADERS if name in headers) or None

    def headers(self) -> Mapping[str, str]:
        headers: dict[str, str] = {}
        _W3C.inject(headers)
        return headers

    def attempt(self, task: creche.TaskRecord, /) -> AbstractContextManager[object]:
        attributes = _identity(task) | {"creche.task.attempt": task.attempt}
        name = f"attempt {task.definition}"
        return self._span(name, trace.SpanKind.CONSUMER, _spawner(task), attributes)

    def step(self, task: creche.TaskRecord, name: str, /) -> AbstractContextManager[object]:
        return self._span(f"step {name}", trace.SpanKind.INTERNAL, None, _identity(task))

    def charged(self, task: creche.TaskRecord, spent: Mapping[str, float], /) -> None:
        for span, usage in _open.get():
            if span.is_recording():
                for unit, amount in spent.items():
                    # As in the ledger, a float counts as the decimal that it prints as.
                    total = usage[unit] = usage.get(unit, 0) + Fraction(str(amount))
                    span.set_attribute(f"creche.usage.{unit}", float(total))

    def delivery(
        self, task: creche.TaskRecord, notice: creche.Notice, /
    ) -> AbstractContextManager[object]:
        assert notice.origin is not None
        attributes = _identity(task) | {
            "creche.notice.key": notice.key,
            "creche.notice.kind": notice.kind.value,
        }
        name = f"deliver {notice.origin.channel}"
        return self._span(name, trace.SpanKind.PRODUCER, _spawner(task), attributes)

    @contextlib.contextmanager
    def _span(
        self,
        name: str,
        kind: trace.SpanKind,
        parent: Context | None,
        attributes: Mapping[str, str | int],
    ) -> Iterator[None]:
        # Left to itself, the SDK would record an exception's message and traceback.
        with self._tracer.start_as_current_span(
            name, parent, kind, attributes, record_exception=False, set_status_on_exception=False
        ) as span:
            # Only a step, which has no parent of its own, counts towards the spans around it.
            outer = _open.get()
            _open.set((*(outer if parent is None else ()), (span, {})))
            try:
                yield
            except BaseException as error:
                outcome, error_type = _ending(error)
                span.set_attribute("creche.outcome", outcome)
                if error_type is not None:
                    span.set_attribute("error.type", error_type)
                    span.set_status(trace.StatusCode.ERROR)
                raise
            finally:
                _open.set(outer)
            span.set_attribute("creche.outcome", "succeeded")


def _spawner(task: creche.TaskRecord) -> Context:
    """The trace context that `capture` stored at the spawn, or an empty one for a new trace."""
    values = (task.trace or "").split(" ", 1)
    return _W3C.extract(dict(zip(_HEADERS, values, strict=False)), Context())


def _identity(task: creche.TaskRecord) -> dict[str, str | int]:
    known = {
        "creche.task.id": task.task_id,
        "creche.task.definition": task.definition,
        "creche.task.runtime": task.runtime.value,
        "creche.task.lane": task.lane,
        "creche.task.parent_id": task.parent_task_id,
        "creche.flow.id": task.parent_flow_id,
    }
    return {name: value for name, value in known.items() if value is not None}


def _ending(error: BaseException) -> tuple[str, str | None]:
    """The outcome of a span that ``error`` ended and, if that is a fault, the error's type."""
    while isinstance(error, BaseExceptionGroup):
        faults = error.split(trio.Cancelled)[1]
        error = (faults or error).exceptions[0]
    if isinstance(error, creche.Blocked):
        return "blocked", None
    if not isinstance(error, trio.Cancelled):
        cls = type(error)
        return "failed", f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    if error.source == "deadline" or error.reason == "timed_out":
        return "timed_out", "TimeoutError"
    return "host_stopped" if error.reason == "host_stopped" else "cancelled", None
