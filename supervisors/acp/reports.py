"""Passes on what an agent says during a turn: as progress, stream, history and cost."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio

from creche.model import text
from creche.supervisors.acp.connection import AgentConnection
from creche.supervisors.acp.stored_session import StoredSession
from creche.supervisors.acp.transcript import Transcript
from creche.supervisors.body.context import Context, run_of
from creche.supervisors.commands.output import ProgressReporter
from creche.supervisors.nurseries import open_plain_nursery

#: The most notes of one kind that a turn adds to the history, and the most characters of each.
NOTE_LIMIT, NOTE_LENGTH = 20, 1000


def failure_in(message: dict[str, Any]) -> dict[str, Any] | None:
    """The warning or error in an update or a result, as Codex and Claude attach it."""
    match message:
        case {"_meta": {"jetbrains": {"air": {"sessionFailure": dict(failure)}}}}:
            return failure
    return None


class Reports:
    """A connection's `Listener`. It cannot wait, so `reporting` does the writing."""

    def __init__(self, ctx: Context[Any], stored: StoredSession) -> None:
        self.transcript = Transcript()
        self._ctx = ctx
        self._stored = stored
        self._progress = ProgressReporter(ctx, self.transcript.progress)
        self._connection: AgentConnection | None = None
        self._notes: list[tuple[str, str]] = []
        self._noted: dict[str, int] = {}
        self._changed = trio.Event()

    def note(self, kind: str, detail: str) -> None:
        count = self._noted[kind] = self._noted.get(kind, 0) + 1
        if count <= NOTE_LIMIT:
            self._notes.append((kind, text.storable(text.clip(text.masked(detail), NOTE_LENGTH))))
            self._changed.set()

    def on_stdout(self) -> None:
        if self._connection is not None:
            self._progress.changed()

    def on_stray_line(self, line: str) -> None:
        self.note("agent_output", line)

    def on_update(self, update: dict[str, Any]) -> None:
        if notice := update if update.get("sessionUpdate") == "notice" else failure_in(update):
            parts = (notice.get(name) for name in ("severity", "title", "description", "details"))
            self.note("agent_notice", ": ".join(part for part in parts if isinstance(part, str)))
        elif self._connection is not None and self._connection.in_turn:
            self.transcript.add(update)
        self._changed.set()

    def on_cost(self, currency: str, total: object) -> None:
        self._stored.count_cost(currency, total)
        self._changed.set()

    @asynccontextmanager
    async def reporting(self, connection: AgentConnection) -> AsyncIterator[None]:
        """Report during the block, and once more however it ends."""
        self._connection, connection.listener = connection, self
        try:
            async with self._progress.reporting(), open_plain_nursery() as nursery:
                nursery.start_soon(self._write_changes)
                yield
                nursery.cancel_scope.cancel()
        finally:
            self._connection = None
            self.transcript.stream.end_message()
            await self._write()

    async def _write_changes(self) -> None:
        while True:
            await self._changed.wait()
            self._changed = trio.Event()
            await self._write()

    async def _write(self) -> None:
        run = run_of(self._ctx)
        await self._stored.save()
        with self._ctx.settling():
            while self._notes:
                await run.replay.journal.note(*self._notes.pop(0))
            said, restart = self.transcript.stream.take()
            if restart and (turn := run.innermost_try()) is not None:
                turn.has_emitted = False  # so the next chunk tells readers to start over
            if (said or restart) and not run.task.remote:
                await self._ctx.emit(said)
