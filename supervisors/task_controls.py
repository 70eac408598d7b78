"""The part of a view that watches and controls a running task: usage, budget, pause and output."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from creche.actors.asyncio_bridge.either_loop import methods_on_either_loop
from creche.actors.registry import Registry
from creche.model import amounts, validation
from creche.model.chunks import Chunk
from creche.model.task import Owner, TaskRecord, TaskRow
from creche.storage import accounts, artifacts, streams
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction
from creche.storage.tasks import controls, queries
from creche.supervisors import chunk_stream

T = TypeVar("T")


@methods_on_either_loop
class Controls:
    """Each of these raises `NotFound` for a token that names no task in view."""

    _registry: Registry
    _owner: Owner | None

    async def usage(
        self, token: str | None = None, *, descendants: bool = True
    ) -> dict[str, float]:
        """What a task has been charged, by unit, with its retries and its ``descendants``.

        With no token: all that the session has been charged or, on a host, every session.
        """

        def total(db: Source, account_id: str) -> dict[str, float]:
            return accounts.spent_in(db, [account_id]).get(account_id, {})

        if token is None:
            whose = accounts.LEDGER if self._owner is None else accounts.of_session(self._owner)
            return await self._registry.read(lambda db: total(db, whose))
        if descendants:
            return await self._about(token, lambda db, task: total(db, task.first_id))
        by_step = await self._about(token, accounts.spent_by_step)
        return amounts.public(amounts.total(by_step.values()))

    async def budget(self, token: str) -> dict[str, float]:
        """A task's own budget, which is empty if it has none. An ancestor's holds it too."""
        account = await self._about(token, lambda db, task: accounts.get(db, task.first_id))
        return amounts.public(account.budget if account else {})

    async def set_budget(self, token: str, budget: Mapping[str, amounts.Number] | None) -> None:
        """Replace the budget of a task and its descendants. What is spent already still counts.

        Steps that now have room go on. A unit that is left out has no cap, so ``None`` lifts all.

        Raises:
            Conflict: It is reported, or some of it has gone to a remote lane with no budget.
        """
        caps = amounts.checked({} if budget is None else budget, "the budget")
        await self._change(token, lambda tx, task: controls.set_budget(tx, task, caps))

    async def pause(self, token: str) -> TaskRecord:
        """Hold a task and all its descendants, present and future, at their next steps.

        Steps that are running finish, and this does not wait for them. Time limits stop. Pausing
        twice is harmless.

        Raises:
            Conflict: All of it has ended, it is reported, or some of it is in a remote lane.
        """
        return (await self._change(token, controls.pause)).public()

    async def unpause(self, token: str) -> TaskRecord:
        """Undo `pause`. A descendant that was itself paused stays so.

        Raises:
            Conflict: It is paused only because an ancestor is.
        """
        return (await self._change(token, controls.unpause)).public()

    async def chunks(
        self, token: str, *, after: int | None = None, limit: int = chunk_stream.PAGE
    ) -> list[Chunk]:
        """A page of a task's stream, without waiting. It is empty only if no more has come yet."""
        cursor, most = chunk_stream.cursor_of(after), validation.integer(limit, "limit", least=1)
        return await self._about(token, lambda db, t: streams.read(db, t, cursor, most))

    async def artifacts(self, token: str) -> Path | None:
        """The task's ``ctx.artifacts``, if it has used that."""
        ledger = self._registry.ledger
        return await self._about(token, lambda _, task: artifacts.existing(ledger, task))

    async def _about(self, token: str, query: Callable[[Source, TaskRow], T]) -> T:
        """Read something of one task."""
        token = validation.name(token, "token")
        return await self._registry.read(
            lambda db: query(db, queries.require(db, token, self._owner))
        )

    async def _change(self, token: str, change: Callable[[Transaction, TaskRow], T]) -> T:
        token = validation.name(token, "token")
        return await self._registry.commit(
            lambda tx: change(tx, queries.require(tx, token, self._owner))
        )
