"""Keep the end of a process's output, and pass it on at a limited rate."""

import abc
import codecs
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio

from creche.model.errors import Conflict
from creche.model.text import one_line
from creche.supervisors.body.context import Context, supervision_of
from creche.supervisors.nurseries import open_plain_nursery

#: Characters of output that are kept.
TAIL_LIMIT = 65536
#: The least time between two reports, each of which is a commit.
PROGRESS_INTERVAL = 1.0
PROGRESS_LIMIT = 300
#: Characters of one command's output that go to its task's stream as they come.
STREAM_LIMIT = 1_000_000
#: The least time between two chunks. Each may cost a commit.
STREAM_INTERVAL = 0.05

_STREAM_IS_FULL = "\n[the stream is full; the end of the output follows when the command ends]\n"
#: The start of a control sequence, whose end may be in the next read.
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,64})?\Z")


def latest(text: str) -> str:
    """The end of a growing text, as one short line."""
    line = one_line(text)
    return line if len(line) <= PROGRESS_LIMIT else "…" + line[1 - PROGRESS_LIMIT :]


class Tail:
    """The end of what some byte streams have carried, as text, in order of arrival."""

    def __init__(self) -> None:
        #: The bytes that have come, kept or not.
        self.size = 0
        self._text = ""
        self._dropped = 0
        self._decoders: dict[str, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")(errors="replace")
        )

    def add(self, stream: str, data: bytes) -> str:
        """Take the next bytes of a stream, or ``b""`` at its end. Gives the text they complete."""
        self.size += len(data)
        new = self._decoders[stream].decode(data, final=not data)
        text = self._text + new
        self._text = text[-TAIL_LIMIT:]
        self._dropped += len(text) - len(self._text)
        return new

    def last(self, count: int) -> str:
        """The last ``count`` characters, or as many of them as are kept."""
        return self._text[max(0, len(self._text) - count) :]

    def __str__(self) -> str:
        if self._dropped:
            return f"[truncated: {self._dropped} earlier characters]\n{self._text}"
        return self._text


class _Reporter(abc.ABC):
    """Reports a change at once, and then at most once in each ``interval``."""

    def __init__(self, ctx: Context[Any], interval: float) -> None:
        self._ctx = ctx
        self._interval = interval
        self._changed = trio.Event()

    @asynccontextmanager
    async def reporting(self) -> AsyncIterator[None]:
        """Report during the block, and once more however it ends."""
        try:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._report_changes)
                yield
                nursery.cancel_scope.cancel()
        finally:
            with self._ctx.settling():
                await self._report(last=True)

    async def _report_changes(self) -> None:
        while True:
            await self._changed.wait()
            self._changed = trio.Event()
            await self._report(last=False)
            await trio.sleep(self._interval)

    @abc.abstractmethod
    async def _report(self, *, last: bool) -> None: ...


class ProgressReporter(_Reporter):
    """Reports a changing text as progress."""

    def __init__(self, ctx: Context[Any], describe: Callable[[], str]) -> None:
        super().__init__(ctx, PROGRESS_INTERVAL)
        self._describe = describe
        self._reported = ""

    def changed(self) -> None:
        """Reset the idle timeout, and ask for a report. The text is made only when that is due."""
        supervision_of(self._ctx).touch()
        self._changed.set()

    async def _report(self, *, last: bool) -> None:
        text = self._describe()
        if text and text != self._reported:
            await self._ctx.progress(text)
            self._reported = text


class OutputEmitter(_Reporter):
    """Emits the start of a command's output as it comes, and its `Tail` once it is over."""

    def __init__(self, ctx: Context[Any], tail: Tail) -> None:
        super().__init__(ctx, STREAM_INTERVAL)
        self._tail = tail
        self._waiting = ""
        #: Below zero, it counts the characters that did not fit.
        self._room = STREAM_LIMIT

    def add(self, text: str) -> None:
        if text and self._room >= 0:
            fits = len(text) <= self._room
            self._waiting += text if fits else text[: self._room] + _STREAM_IS_FULL
            self._changed.set()
        self._room -= len(text)

    async def _report(self, *, last: bool) -> None:
        text = self._waiting + self._ending() if last else _UNFINISHED.sub("", self._waiting)
        if text:
            with suppress(Conflict):  # the task was given up on, and has ended without its body
                await self._ctx.emit(text)
            # Only now: an emit that was cancelled has added nothing.
            self._waiting = self._waiting[len(text) :]

    def _ending(self) -> str:
        over = max(0, -self._room)
        end = self._tail.last(over)
        return f"[truncated: {over - len(end)} characters]\n{end}" if over > len(end) else end
