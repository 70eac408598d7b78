"""``ctx.wait_signal`` and ``ctx.take_signals`` on a remote worker.

The call's id is journalled before the host hears of it, so a replay comes back to the same wait
and the same reply. An id is never used again once its reply has been refused or withdrawn: the
entry gets a new one first, and says what became of the old.
"""

from __future__ import annotations

import json
from typing import TypeVar

import trio

from creche.actors.run.slots import Waiter
from creche.model.enums import StepStatus
from creche.model.errors import InvalidInput
from creche.model.journal import SIGNAL, TAKE, Entry
from creche.model.values.codec import Codec
from creche.model.waits import Wait
from creche.supervisors.body.host_link import HostLink
from creche.supervisors.body.remote_journal import LinkJournal
from creche.supervisors.body.replay import BodyCall
from creche.supervisors.body.run import Run

T = TypeVar("T")


def host_of(run: Run, method: str) -> HostLink:
    host = run.task.host
    assert host is not None
    host.require(method)
    return host


def journal_of(run: Run) -> LinkJournal:
    assert isinstance(run.replay.journal, LinkJournal)
    return run.replay.journal


async def announce(run: Run, call: BodyCall, **kept: object) -> None:
    """Journal that the call has begun, with an id of its own."""
    value = json.dumps({"id": run.new_id(), **kept})
    call.entry = call.entry._replace(status=StepStatus.RUNNING, value=value)
    await run.replay.journal.write(call.entry)


async def receive(
    run: Run, call: BodyCall, wait: Wait, codec: Codec[T], takes: str, *, is_new: bool
) -> list[T]:
    """The one value or, at the deadline, none. A wait that is cancelled has taken no signal."""
    host, replay, name = host_of(run, "wait_signal"), run.replay, wait.name
    replay.give_up_place(call)  # only the host can tell that it is over
    if heir := host.heirs.get(wait.id):
        call.entry = _passed_on(call.entry, heir)
    if is_new:
        await replay.journal.write(call.entry)
        await _withdraw_unmet(run, host)
    try:
        while heard := await _listen(host, call, wait, takes):
            try:
                text, value = codec.receive(heard[0], f"the signal {name!r}")
            except InvalidInput as error:
                kept = json.loads(call.entry.value or "")
                await announce(run, call, until=kept["until"], rejected=[kept["id"], str(error)])
            else:
                await replay.finish(call, StepStatus.SUCCEEDED, text)
                return [value]
    except trio.Cancelled as error:
        await replay.fail(call, error, commit=lambda entry: _withdraw(run, host, entry))
        raise
    await replay.finish(call, StepStatus.FAILED, None, error="SignalTimeout")
    return []


async def _listen(host: HostLink, call: BodyCall, wait: Wait, takes: str) -> list[str]:
    kept = json.loads(call.entry.value or "")

    async def ask() -> list[str]:
        return await host.request(  # type: ignore[no-any-return]
            "listen",
            kept["id"],
            id=kept["id"],
            name=wait.name,
            prompt=wait.prompt,
            until=wait.deadline,
            takes=takes,
            alone=not call.branched,
            rejected=kept.get("rejected"),
        )

    heard = await host.park(Waiter(wait), ask)
    await trio.lowlevel.checkpoint_if_cancelled()
    return heard


async def _withdraw(run: Run, host: HostLink, entry: Entry) -> Entry:
    old = _id_of(entry)
    heir = host.heirs[old] = run.new_id()
    entry = _passed_on(entry, heir)
    with run.actor.grace.settling():
        await run.replay.journal.write(entry)
        await host.withdraw(old, heir)
    return entry


async def _withdraw_unmet(run: Run, host: HostLink) -> None:
    """This run may have gone another way than the last. If not, it asks them again."""
    for entry in run.replay.unmet(SIGNAL):
        if entry.value and _id_of(entry) not in host.heirs:
            await _withdraw(run, host, entry)


async def take_signals(run: Run, name: str, codec: Codec[T]) -> list[T]:
    host, replay, subject = host_of(run, "take_signals"), run.replay, f"the signal {name!r}"

    def read(stored: str) -> list[T]:
        return [codec.decode(text, subject) for text in json.loads(stored)]

    call = await replay.begin(TAKE, name, "|")
    if call.is_recorded:
        return await replay.repeat(call, read)
    if call.entry.value is None:
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
        except trio.Cancelled as error:
            await replay.fail(call, error)
            raise
        await announce(run, call)
    call_id, fitting = _id_of(call.entry), []
    for number, text in enumerate(await host.insist("take", call_id, id=call_id, name=name)):
        try:
            fitting.append(codec.receive(text, subject)[0])
        except InvalidInput as error:
            key = f"{call_id}/{number}"
            with run.actor.grace.settling():
                await host.post("note", key, id=key, kind="signal_rejected", detail=str(error))
    await replay.finish(call, StepStatus.SUCCEEDED, json.dumps(fitting))
    return read(call.entry.value or "")


def _passed_on(entry: Entry, heir: str) -> Entry:
    kept = json.loads(entry.value or "")
    return entry._replace(value=json.dumps(kept | {"id": heir, "withdrawn": kept["id"]}))


def _id_of(entry: Entry) -> str:
    return str(json.loads(entry.value or "")["id"])
