"""Pass the trace context to a process, in the variables that OpenTelemetry specifies."""

import os
from collections.abc import Mapping

from creche.actors.trace_headers import trace_headers

_W3C = ("TRACEPARENT", "TRACESTATE")


def with_trace(env: Mapping[str, str]) -> dict[str, str]:
    """``env`` with the current span's context, unless the caller has put one of its own there."""
    ours = {name.upper().replace("-", "_"): value for name, value in trace_headers().items()}
    if not ours or any(name in env and env[name] != os.environ.get(name) for name in ours):
        return dict(env)
    # What the host itself inherited is of another trace, so none of it may stay beside ours.
    return {name: value for name, value in env.items() if name not in _W3C} | ours
