"""OpenTelemetry's own SDK, exporting to memory."""

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from creche.integrations.otel import OpenTelemetryTracer


class Telemetry:
    """One process's SDK."""

    def __init__(self):
        self.exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = OpenTelemetryTracer(provider)
        self.span = provider.get_tracer("test").start_as_current_span

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def endings(self, name):
        return [
            (s.attributes["creche.outcome"], s.status.status_code, s.attributes.get("error.type"))
            for s in self.named(name)
        ]


def ids_of(span):
    return span.context.trace_id, span.context.span_id


def parent_in(traceparent):
    return tuple(int(part, 16) for part in traceparent.split("-")[1:3])
