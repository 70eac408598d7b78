"""Give the current span's context to whatever passes it on: a command, a channel, a body's call."""

import re
from collections.abc import Mapping
from contextvars import ContextVar

from creche.model.errors import InvalidInput
from creche.model.plugins import Tracer

#: The tracer whose attempt or delivery the caller is inside.
current_tracer: ContextVar[Tracer | None] = ContextVar("creche_tracer", default=None)

_NAME, _VALUE = re.compile(r"[A-Za-z][\w-]*", re.ASCII), re.compile(r"[ -~]*")


def trace_headers() -> dict[str, str]:
    """The context of the current span as HTTP headers, such as ``{"traceparent": "00-..."}``.

    Call it in a body, a step or a channel. Elsewhere, or on a host with no tracer, it is empty.
    """
    # A tracer need not subclass `Tracer`, and so may lack this method.
    headers: object = getattr(current_tracer.get(), "headers", dict)()
    if isinstance(headers, Mapping) and all(map(_is_header, headers.keys(), headers.values())):
        return {name.lower(): value for name, value in headers.items()}
    raise InvalidInput("tracer.headers() must map the names of HTTP headers to printable ASCII")


def _is_header(name: object, value: object) -> bool:
    if not (isinstance(name, str) and isinstance(value, str)):
        return False
    return bool(_NAME.fullmatch(name) and _VALUE.fullmatch(value))
