"""``open_client``, and the `AsyncClient` that it gives."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any, final

from creche.actors.environment import Environment
from creche.model.plugins import Tracer
from creche.model.reports.audit import Finding
from creche.model.reports.status import StatusReport
from creche.model.task import Origin, TaskEvent
from creche.supervisors.clients.supervision_tree import ClientTree, configuration, settings_in
from creche.supervisors.host import Host, directory_of, opened
from creche.supervisors.ledger_view import LedgerView
from creche.supervisors.session import Session


@final
class AsyncClient(LedgerView[Any]):
    """Every session's tasks, for a process that runs none. Its methods are those of `Host`."""

    def __init__(self, host: Host[Any]) -> None:
        super().__init__(host._parts, None)
        self._host = host

    def session(self, key: str, *, origin: Origin | None = None) -> Session[Any]:
        return self._host.session(key, origin=origin)

    def system(self, owner: str, *, origin: Origin | None = None) -> Session[Any]:
        return self._host.system(owner, origin=origin)

    def events(self, *, after: int | None = None) -> AsyncIterator[TaskEvent]:
        return self._host.events(after=after)

    async def audit(self) -> list[Finding]:
        return await self._host.audit()

    async def status(self) -> StatusReport:
        return await self._host.status()

    def __repr__(self) -> str:
        return f"<AsyncClient on {self._registry.ledger.directory}>"


@contextlib.asynccontextmanager
async def open_client(
    state_dir: str | os.PathLike[str],
    *,
    tracer: Tracer | None = None,
    environment: Environment | None = None,
) -> AsyncIterator[AsyncClient]:
    """Open the ledger in ``state_dir``, to give work to its hosts and to follow it.

    No host need be open. Leaving the block waits for nothing, and cancels no task.

    Raises:
        StorageError: The ledger cannot be opened, or proves damaged.
    """
    directory, machine = directory_of(state_dir), environment or Environment()
    settings = await machine.run(lambda: settings_in(directory, machine))
    async with opened(ClientTree, directory, configuration(tracer, settings), machine) as host:
        yield AsyncClient(host)
