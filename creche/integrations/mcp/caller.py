"""One request's way to the session, and back to the client that sent it."""

from collections.abc import Hashable, Iterable
from typing import Any

import attrs
import trio
from mcp.server import ServerRequestContext

import creche
from creche.integrations.mcp.elicitation import Elicitor
from creche.integrations.mcp.replies import clip, encodable

#: Seconds between looks at a task that is waited for. `TaskHandle.wait` returns only as it ends.
GLANCE = 0.25
# Seconds between notifications when nothing changes. A client may restart its timeout at each.
_HEARTBEAT = 10
_MOST_TOLD = 10_000


@attrs.define
class ToldOnce:
    """What the model has heard of and can do nothing about, such as a question for the person."""

    _told: set[Hashable] = attrs.Factory(set)

    def any_new(self, matters: Iterable[Hashable]) -> bool:
        """Whether any of these is news. From now on, none is."""
        current = set(matters)
        news = not current <= self._told
        if len(self._told) > _MOST_TOLD:  # at worst, the model hears of something twice
            self._told.clear()
        self._told |= current
        return news


@attrs.define
class McpCaller:
    session: creche.Session[Any]
    request: ServerRequestContext[Any]
    elicitor: Elicitor
    told: ToldOnce
    #: The operator lets the model answer questions.
    allow_answers: bool
    _reports: int = 0
    _message: str | None = None

    async def report(self, message: str) -> None:
        """Tell a client that asked for progress what is going on, if that has changed."""
        if (message := encodable(clip(message))) != self._message:
            self._message = message
            await self._notify()

    async def keep_reporting(self) -> None:
        while True:
            await trio.sleep(_HEARTBEAT)
            await self._notify()

    async def _notify(self) -> None:
        # Progress must rise with each notification, and a task has no measure of its own.
        self._reports += 1
        await self.request.session.report_progress(self._reports, message=self._message)
