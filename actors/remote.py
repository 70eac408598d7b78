"""Hands the tasks of remote lanes to their `Remote`, and follows each one to its end.

A remote task's journal is its `Remote`'s while it is active, and is brought into the ledger as it
ends. From then on it can be read and retried with no connection.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import attrs
import trio

from creche.actors.plugin_calls import call_plugin, is_for_the_host
from creche.actors.registry import Registry
from creche.actors.task import Policy
from creche.model import outcomes, reported, text, validation
from creche.model.enums import Status
from creche.model.errors import Conflict, CrecheError, InvalidInput, StorageError
from creche.model.journal import Entry, from_link, in_order, to_link
from creche.model.plugins import Assignment, Remote
from creche.model.settings import Settings, backoff
from creche.model.task import Outcome, Owner, TaskRow
from creche.storage import journal_entries, remote
from creche.storage.db.transaction import Transaction
from creche.storage.tasks import payloads, queries

logger = logging.getLogger("creche")

#: The most journals that one sweep tries to fetch.
_FETCHES = 50


class RemoteFollower:
    def __init__(
        self,
        registry: Registry,
        remotes: Mapping[str, Remote],
        plugin_calls: trio.Nursery,
        *,
        policies: Mapping[str, Policy],
        settings: Settings,
    ) -> None:
        self._registry = registry
        self._remotes = remotes
        self._plugin_calls = plugin_calls
        self._policies = policies
        self._settings = settings
        self._following: dict[str, trio.CancelScope] = {}
        # Tasks whose `Remote` has said that their stop will never be confirmed.
        self._in_doubt: set[str] = set()
        # Ended tasks whose journals are yet to be fetched. The first sweep adds earlier hosts'.
        self._unfetched: dict[str, None] = {}
        self._has_swept = self._halted = False

    def connect(self, serve: Callable[..., Coroutine[Any, Any, str]]) -> None:
        """``serve`` replies to a task's requests. It is made later, since it needs the spawner."""
        self._serve = serve

    def changed(self, record: TaskRow) -> None:
        if not record.active:
            if scope := self._following.get(record.task_id):
                scope.cancel()
        elif (
            record.lane in self._remotes
            and record.definition in self._policies
            and record.verdict is None  # or else it only waits for its children
            and record.task_id not in self._following
        ):
            scope = self._following[record.task_id] = trio.CancelScope()
            if self._halted:
                scope.cancel()
            self._plugin_calls.start_soon(self._see_to_its_end, record, scope)

    async def sweep(self) -> None:
        """Take up what earlier hosts left: work to follow, cancels to send, journals to fetch."""
        if not self._remotes:
            return
        active, unconfirmed = await self._registry.read(remote.unfinished)
        # The host may have closed or failed during the read, and then has no nursery to follow in.
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._halted:
            return
        for record in active:
            self.changed(record)
        self._in_doubt &= {record.task_id for record in unconfirmed}
        # Outside the nursery, which would wrap a `StorageError` so that the sweeper missed it.
        if not self._has_swept:
            self._unfetched |= dict.fromkeys(await self._registry.read(remote.unfetched))
            self._has_swept = True
        async with trio.open_nursery() as nursery:
            for record in unconfirmed:
                if record.lane in self._remotes and record.task_id not in self._in_doubt:
                    nursery.start_soon(self._confirm_stop, record)
            for task_id in list(itertools.islice(self._unfetched, _FETCHES)):
                nursery.start_soon(self._fetch_late, task_id)

    async def journal_of(self, record: TaskRow) -> list[Entry] | None:
        """A task's entries in order, if its `Remote` has later ones than the ledger."""
        if not await self._can_fetch(record):
            return None
        limit = self._settings.send_timeout
        try:
            with trio.fail_after(limit):
                fetched = await self._fetch(record)
        except Exception as error:
            raise CrecheError(
                f"the steps of task {record.short_id} are in the lane {record.lane!r}, which is "
                f"out of reach ({type(error).__name__}); try again later"
            ) from error
        return fetched or None  # a retry that is yet to be handed over has only what it inherited

    async def fetch_if_ended(self, record: TaskRow) -> None:
        """Try to bring a task's journal into the ledger, unless it is there."""
        if (record.active and record.verdict is None) or not await self._can_fetch(record):
            return
        fetched = await self._try_to_fetch(record)

        def keep(tx: Transaction) -> None:
            if not payloads.is_at_hand(tx, record):  # a later copy may have overtaken this one
                remote.keep_journal(tx, record.task_id, fetched)

        if fetched is not None:
            await self._registry.commit(keep)

    async def forget(self, owner: Owner) -> None:
        """Have the lanes delete what they keep of an owner's tasks, or raise `Conflict`."""
        for record in await self._registry.read(lambda db: remote.owned_by(db, owner)):
            where = f"task {record.short_id} is also kept in the lane {record.lane!r}"
            if (lane := self._remotes.get(record.lane or "")) is None:
                raise Conflict(f"{where}, so purge it from a host that has that lane")
            # A `Remote` need not be a subclass, and so may lack the method.
            forget = getattr(lane, "forget", None) or functools.partial(Remote.forget, lane)
            try:
                with trio.fail_after(self._settings.send_timeout):
                    await forget(record.public())
            except Conflict as error:
                raise Conflict(f"{where}, and {error}") from error
            except Exception as error:
                why = f"which is out of reach ({type(error).__name__}); purge again later"
                raise Conflict(f"{where}, {why}") from error

    def halt(self) -> None:
        """Stop following. The work goes on, and the next host takes it up."""
        self._halted = True
        for scope in self._following.values():
            scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def _see_to_its_end(self, record: TaskRow, scope: trio.CancelScope) -> None:
        assignment, task_id = None, record.task_id
        try:
            # Outside the scope, so that a host which spawns and leaves still hands the work over.
            try:
                with trio.move_on_after(self._settings.send_timeout):
                    assignment = await self._hand_over(record)
            except BaseException as error:
                if is_for_the_host(error):
                    raise
            with contextlib.suppress(StorageError):  # the host is failing with it
                with scope:
                    return await self._collect(record, await self._follow(record, assignment))
                await self._fetch_late(task_id)  # a cancel or another host may have ended it
        finally:
            del self._following[task_id]

    async def _collect(self, record: TaskRow, outcome: Outcome) -> None:
        """End the task in the commit that brings its journal, which a retry may need at once."""
        task_id = record.task_id
        latest = await self._registry.read(lambda db: queries.find(db, task_id, None))
        fetched = await self._try_to_fetch(latest or record)

        def collect(tx: Transaction) -> None:
            if fetched is not None:
                remote.keep_journal(tx, task_id, fetched)
            remote.collect(tx, task_id, outcome)

        await self._registry.commit_retrying(collect)

    async def _can_fetch(self, record: TaskRow) -> bool:
        return (
            record.remote
            and record.lane in self._remotes
            and not await self._registry.read(lambda db: payloads.is_at_hand(db, record))
        )

    async def _fetch(self, record: TaskRow) -> list[Entry] | None:
        # A `Remote` need not be a subclass, and so may lack the method.
        fetch = getattr(self._remotes[record.lane or ""], "fetch_steps", None)
        steps = None if fetch is None else await fetch(record.public())
        return None if steps is None else in_order(from_link(steps))

    async def _try_to_fetch(self, record: TaskRow) -> list[Entry] | None:
        """If its lane is out of reach, a later sweep tries again."""

        async def fetch() -> list[Entry] | None:
            fetched = await self._fetch(record)
            self._unfetched.pop(record.task_id, None)
            return fetched

        self._unfetched[record.task_id] = None
        name = f"the fetch_steps of the lane {record.lane!r}"
        return await call_plugin(name, fetch, self._settings.send_timeout)

    @trio.lowlevel.enable_ki_protection
    async def _fetch_late(self, task_id: str) -> None:
        with contextlib.suppress(StorageError):  # the next host finds it
            self._unfetched.pop(task_id, None)
            if record := await self._registry.read(lambda db: queries.find(db, task_id, None)):
                await self.fetch_if_ended(record)

    async def _follow(self, record: TaskRow, assignment: Assignment | None) -> Outcome:
        assert record.lane is not None
        failures = 0
        while True:
            try:
                try:
                    assignment = assignment or await self._hand_over(record)
                except InvalidInput as error:
                    return _refused(error)
                if assignment is None:
                    # Only the cancel can say what became of a start that may be on its way.
                    await trio.sleep_forever()
                return _checked(await self._remotes[record.lane].follow(assignment))
            except BaseException as error:
                if is_for_the_host(error):
                    raise
                failures += 1
                if failures == 1:
                    logger.warning(
                        "task %s is out of reach in the lane %r (%s), and will be tried again",
                        *(record.short_id, record.lane, type(error).__name__),
                    )
            await trio.sleep(backoff(failures, 0.5, 30))

    async def _hand_over(self, seen: TaskRow) -> Assignment | None:
        """Start the work, unless that has been done. ``None`` if a cancel came first."""
        assert seen.lane is not None
        assert seen.definition is not None
        task_id = seen.task_id
        record, arguments = await self._registry.commit(
            lambda tx: (tx.task(task_id), payloads.arguments_of(tx, task_id))
        )
        if record is None or (record.run_at is None and record.cancel_requested_at is not None):
            return None
        assignment = Assignment(
            task=record.public(),
            arguments=arguments,
            retry=self._policies[seen.definition].retry,
            max_crashes=self._settings.max_crashes,
            report=functools.partial(self._report, task_id),
            budgeted=record.budgeted,
            serve=functools.partial(self._serve, task_id),
        )
        if record.run_at is None:
            if record.budgeted and not getattr(self._remotes[seen.lane], "holds_budgets", False):
                raise InvalidInput(f"no budget can hold a task in the lane {seen.lane!r}")
            await self._remotes[seen.lane].start(
                attrs.evolve(assignment, steps=await self._inherited(record))
            )
            await self._registry.commit(lambda tx: remote.handed_over(tx, task_id))
        return assignment

    async def _inherited(self, record: TaskRow) -> dict[str, str]:
        if record.retry_of is None:
            return {}
        return await self._registry.read(
            lambda db: {
                key: value for key, value, _ in to_link(journal_entries.whole(db, record.task_id))
            }
        )

    async def _report(
        self,
        task_id: str,
        progress: str | None = None,
        *,
        attempt: int = 1,
        started_at: int | None = None,
        declined: str | None = None,
    ) -> None:
        if declined is not None:
            why = reported.checked_error(declined, "declined")
            return await self._registry.commit_retrying(lambda tx: remote.decline(tx, task_id, why))
        said = None if progress is None else validation.prose(progress, "progress")
        attempt = validation.integer(attempt, "attempt", least=1)
        since = validation.moment(started_at, "started_at")
        return await self._registry.commit_retrying(
            lambda tx: remote.report(tx, task_id, said, attempt, since)
        )

    @trio.lowlevel.enable_ki_protection
    async def _confirm_stop(self, record: TaskRow) -> None:
        async def cancel() -> Outcome:
            assert record.lane is not None
            answer = await self._remotes[record.lane].cancel(record.public())
            return Outcome(record.status) if answer is None else _checked(answer)

        name = f"the cancel of the lane {record.lane!r}"
        outcome = await call_plugin(name, cancel, self._settings.hook_timeout)
        if outcome is None:
            return
        # It may have recorded more steps since the ledger ended it.
        fetched = await self._try_to_fetch(record)

        def confirm(tx: Transaction) -> None:
            if fetched is not None or not outcome.unconfirmed:
                remote.keep_journal(tx, record.task_id, fetched)
            if not outcome.unconfirmed:
                remote.confirm_stop(tx, record.task_id, outcome)

        with contextlib.suppress(StorageError):  # it is left for the next sweep
            await self._registry.commit(confirm)
            if outcome.unconfirmed:
                self._in_doubt.add(record.task_id)


def _refused(error: InvalidInput) -> Outcome:
    """The message may quote what the lane's server said, so it is for operators alone."""
    said = text.masked(outcomes.text_of(error) or "")
    return Outcome(
        Status.FAILED, error=f"Its lane refused it: {said}", reason="Its lane refused it."
    )


def _checked(outcome: object) -> Outcome:
    if not isinstance(outcome, Outcome):
        raise InvalidInput(f"expected an Outcome, not {type(outcome).__name__}")
    result = None if outcome.result is None else validation.prose(outcome.result, "result")
    return attrs.evolve(reported.checked_outcome(outcome), result=result)
