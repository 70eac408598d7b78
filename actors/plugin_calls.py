"""Call code that a host plugged in, without letting it fail or hang an actor."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import trio

from creche.actors.logs import log_raise
from creche.actors.trace_headers import current_tracer
from creche.model import validation
from creche.model.errors import InvalidInput
from creche.model.notices import Notice
from creche.model.outcomes import first_cause
from creche.model.plugins import Tracer
from creche.model.task import TaskRecord

T = TypeVar("T")

logger = logging.getLogger("creche")


def is_for_the_host(error: BaseException) -> bool:
    """Whether ``error`` must be raised on, and not be taken as a failure of the plugin.

    All others are the plugin's own, even `SystemExit` or asyncio's ``CancelledError``.
    """
    return isinstance(first_cause(error), trio.Cancelled | KeyboardInterrupt | GeneratorExit)


async def call_plugin(name: str, hook: Callable[[], Awaitable[T]], limit: float) -> T | None:
    """Give the hook's answer. If it raises, or takes over ``limit`` s, warn and give None."""
    try:
        with trio.move_on_after(limit):
            return await hook()
        logger.warning("%s gave no answer in %g s", name, limit)
    except BaseException as error:
        if is_for_the_host(error):
            raise
        log_raise(name, error)
    return None


class CheckedTracer(Tracer):
    """A host's `Tracer`, wrapped so that a fault in it fails only the call that is traced."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def capture(self) -> str | None:
        trace = self._tracer.capture()
        return None if trace is None else validation.prose(trace, "what tracer.capture() returns")

    def attempt(self, task: TaskRecord, /) -> AbstractContextManager[object]:
        return _Span(self._tracer, self._tracer.attempt(task), "attempt")

    def step(self, task: TaskRecord, name: str, /) -> AbstractContextManager[object]:
        return _Span(self._tracer, self._tracer.step(task, name), "step")

    def charged(self, task: TaskRecord, spent: Mapping[str, float], /) -> None:
        # The charge stands, so a fault here must not make the step run and spend again.
        try:
            if hasattr(self._tracer, "charged"):
                self._tracer.charged(task, spent)
        except Exception as error:
            log_raise("tracer.charged", error)

    def delivery(self, task: TaskRecord, notice: Notice, /) -> AbstractContextManager[object]:
        return _Span(self._tracer, self._tracer.delivery(task, notice), "delivery")


class _Span:
    """A tracer's context manager, which sees each exception but cannot suppress one."""

    def __init__(self, tracer: Tracer, span: AbstractContextManager[object], hook: str) -> None:
        if not isinstance(span, AbstractContextManager):
            raise InvalidInput(
                f"tracer.{hook}() must return a context manager, not {type(span).__name__}"
            )
        self._tracer = tracer
        self._span = span

    def __enter__(self) -> object:
        entered = self._span.__enter__()
        self._outer = current_tracer.get()
        current_tracer.set(self._tracer)
        return entered

    def __exit__(self, *raised: Any) -> None:
        current_tracer.set(self._outer)
        self._span.__exit__(*raised)
