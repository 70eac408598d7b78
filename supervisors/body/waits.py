"""``ctx.sleep``, ``ctx.wait_signal`` and ``ctx.take_signals``.

The entry of an open wait holds its id and its deadline, so a replay comes back to the same wait.
"""

from __future__ import annotations

import json
from typing import Generic, TypeVar

import attrs
import trio

from creche.actors.run.slots import Waiter
from creche.model.enums import StepStatus, Waiting
from creche.model.errors import InvalidInput, SignalTimeout
from creche.model.journal import SIGNAL, SLEEP, TAKE, Entry
from creche.model.validation import millis
from creche.model.values import digest as digests
from creche.model.values.codec import Codec
from creche.model.waits import Wait
from creche.storage import journal_entries, signals, waits
from creche.storage.db.transaction import Transaction
from creche.storage.signals import Signal
from creche.supervisors.body import remote_waits
from creche.supervisors.body.replay import BodyCall
from creche.supervisors.body.run import Run

T = TypeVar("T")


def _open(run: Run, call: BodyCall, seconds: float | None) -> bool:
    """Give a wait an id and a deadline, unless an earlier run did. True if the entry is new."""
    now, kept = run.clock.now(), json.loads(call.entry.value or "{}")
    if "until" in kept:
        return False
    until = None if seconds is None else now + millis(seconds)
    value = json.dumps({"id": kept.get("id") or run.new_id(), "until": until})
    call.entry = call.entry._replace(status=StepStatus.RUNNING, value=value, started_at=now)
    return True


def _wait_of(entry: Entry, on: Waiting, name: str, prompt: str | None = None) -> Wait:
    kept = json.loads(entry.value or "")
    return Wait(id=kept["id"], on=on, name=name, deadline=kept.get("until"), prompt=prompt)


def _takes(codec: Codec[T]) -> str:
    return json.dumps({"kinds": sorted(codec.kinds), "schema": codec.schema()})


async def sleep(run: Run, name: str, seconds: float) -> None:
    # Its length tells apart only branches. In a loop it may be drawn at random.
    replay = run.replay
    call = await replay.begin(
        SLEEP, name, digests.of_inputs([] if replay.branches.caller_is_alone else [seconds])
    )
    if call.is_recorded:
        return await replay.repeat(call, lambda _: None)
    try:
        is_new = _open(run, call, seconds)
        await sleep_until(run, Waiting.SLEEP, name, call.entry, is_new=is_new)
    except trio.Cancelled as error:
        await replay.fail(call, error)
        raise
    return await replay.finish(call, StepStatus.SUCCEEDED, call.entry.value)


async def sleep_until(
    run: Run, on: Waiting, name: str, entry: Entry, *, is_new: bool = False
) -> None:
    """Park until the deadline in ``entry``. If that ``is_new``, it is written as the task parks."""
    wait, clock = _wait_of(entry, on, name), run.clock
    until = wait.deadline or 0

    async def write_and_sleep() -> None:
        if is_new:
            await run.replay.journal.write(entry)
        await clock.sleep_until(until)

    if is_new or clock.now() < until:
        await run.actor.slot.park(Waiter(wait), write_and_sleep)
    else:
        run.actor.slot.forget(wait)
        await run.checkpoint()


def close_unmet_signals(run: Run, prefix: str) -> None:
    """Close the waits for signals that an earlier run left open under ``prefix``."""
    for entry in run.replay.unmet(SIGNAL):
        if entry.value and entry.key.name.startswith(prefix):
            run.actor.slot.forget(_wait_of(entry, Waiting.SIGNAL, ""))


async def wait_signal(
    run: Run, name: str, codec: Codec[T], prompt: str | None, timeout: float | None
) -> T:
    replay, words = run.replay, digests.of_text(prompt or "")
    # An answer belongs to its prompt. Branches start in any order, so there it is in the name too.
    label = name if replay.branches.caller_is_root or not replay.repeats else f"{name}:{words}"
    call = await replay.begin(SIGNAL, label, f"|{words}", may_guess=False)
    subject = f"the signal {name!r}"
    if not call.is_recorded:
        is_new = _open(run, call, timeout)
        wait = _wait_of(call.entry, Waiting.SIGNAL, name, prompt)
        if run.task.remote:
            takes = _takes(codec)
            received = await remote_waits.receive(run, call, wait, codec, takes, is_new=is_new)
        else:
            received = await _SignalWait(run, call, wait, codec, is_new).receive()
    elif call.entry.status is StepStatus.SUCCEEDED:
        received = [await replay.repeat(call, lambda text: codec.decode(text, subject))]
    else:
        received = await replay.repeat(call, lambda _: [])
    if not received:
        raise replay.blame(call, SignalTimeout(f"no signal {name!r} came in time"))
    return run.note_sets(received[0])


@attrs.define(eq=False)
class _SignalWait(Generic[T]):
    run: Run
    call: BodyCall
    wait: Wait
    codec: Codec[T]
    #: Its entry is yet to be written.
    is_new: bool
    _signal: Signal | None = None
    _asleep: trio.CancelScope | None = None

    async def receive(self) -> list[T]:
        """The one value or, at the deadline, none. A wait that is cancelled has taken no signal."""
        try:
            signal, received = await self._until_one_fits()
            await trio.lowlevel.checkpoint_if_cancelled()
        except trio.Cancelled as error:
            await self.run.replay.fail(self.call, error, commit=self._close)
            raise
        self._signal = signal
        if signal is None:
            status, value, error_text = StepStatus.FAILED, None, "SignalTimeout"
        else:
            status, value, error_text = StepStatus.SUCCEEDED, signal.value, None
        await self.run.replay.finish(self.call, status, value, error=error_text, commit=self._close)
        return received

    async def _until_one_fits(self) -> tuple[Signal | None, list[T]]:
        slot, note = self.run.actor.slot, ""
        while True:
            self._signal, heard = None, None
            if self.run.actor.record.signals:  # one may be there already, and then it need not park
                heard = await slot.attend(self._listen, note)
            if heard in (None, True):
                waiter = Waiter(
                    self.wait, self._is_ready, deliver=self._deliver, check=self._decode
                )
                heard = await slot.park(waiter, self._wait, note)
            if not isinstance(heard, Signal):
                return None, []
            try:
                text, value = await self.run.environment.convert(self._decode, heard.value)
                return heard._replace(value=text), [value]
            except InvalidInput as error:
                await _reject(self.run, heard, str(error))
                note = f"(The last answer did not fit: {error})"

    async def _wait(self, note: str) -> Signal | bool:
        """Its signal, or False once the deadline has passed."""
        registry = self.run.registry
        while (heard := await registry.retry_storage(self._listen, note)) is True:
            registry.catch_up()  # a closing host may now find the task dormant
            if self._signal is None:
                self.run.replay.give_up_place(self.call)
                with (
                    self.run.clock.move_on_at(self.wait.deadline),
                    trio.CancelScope() as self._asleep,
                ):
                    await trio.sleep_forever()
                self._asleep = None
            if self._signal is not None:
                return self._signal
        return heard

    def _decode(self, text: str) -> tuple[str, T]:
        return self.codec.receive(text, f"the signal {self.wait.name!r}")

    def _is_ready(self) -> bool:
        return self._asleep is None or self._signal is not None

    def _deliver(self, signal: Signal) -> None:
        self._signal = signal
        if self._asleep is not None:
            self._asleep.cancel()

    async def _listen(self, note: str) -> Signal | bool:
        run, wait, alone = self.run, self.wait, not self.call.branched
        takes = _takes(self.codec)
        entry = self.call.entry if self.is_new else None
        # This run may have gone another way than the last. If not, it asks them again.
        unmet = (
            [_wait_of(e, wait.on, "").id for e in run.replay.unmet(SIGNAL) if e.value]
            if entry
            else []
        )

        def listen(tx: Transaction) -> Signal | bool:
            task = tx.held(run.task.task_id)
            if entry is not None:
                waits.close(tx, task.task_id, unmet)
                about = wait.name if wait.prompt is None else f"{wait.name}: {wait.prompt}"
                if journal_entries.get(tx, task.task_id, entry.key) != entry:
                    task = journal_entries.record(tx, task, entry, about)
            return signals.listen(tx, task, wait, takes, alone=alone, note=note)

        heard = await run.registry.commit(listen)
        self.is_new = False
        return heard

    async def _close(self, entry: Entry) -> Entry:
        wait, taken = self.wait, [self._signal] if entry.status is StepStatus.SUCCEEDED else []

        def close(tx: Transaction) -> None:
            task = journal_entries.record(tx, tx.held(self.run.task.task_id), entry, wait.name)
            signals.take(tx, [signal for signal in taken if signal])
            waits.close(tx, task.task_id, [wait.id])
            if wait.prompt is None and not taken:
                signals.pass_on(tx, task, wait.name or "")

        await self.run.actor.slot.attend(self.run.registry.commit, close)
        return entry


async def _reject(run: Run, signal: Signal, why: str) -> None:
    await run.actor.slot.attend(
        run.registry.commit,
        lambda tx: signals.reject(tx, tx.held(run.task.task_id), signal, why),
    )


async def take_signals(run: Run, name: str, codec: Codec[T]) -> list[T]:
    if run.task.remote:
        return await remote_waits.take_signals(run, name, codec)
    replay, subject, task_id = run.replay, f"the signal {name!r}", run.task.task_id
    slot, registry, convert = run.actor.slot, run.registry, run.environment.convert

    def read(stored: str) -> list[T]:
        return [codec.decode(text, subject) for text in json.loads(stored)]

    call = await replay.begin(TAKE, name, "|")
    if call.is_recorded:
        return await replay.repeat(call, read)
    fitting: dict[Signal, str] = {}
    try:
        await trio.lowlevel.checkpoint_if_cancelled()
        for signal in await slot.attend(
            registry.read, lambda db: signals.queued(db, task_id, name)
        ):
            try:
                fitting[signal], _ = await convert(codec.receive, signal.value, subject)
            except InvalidInput as error:
                await _reject(run, signal, str(error))
    except trio.Cancelled as error:
        await replay.fail(call, error)
        raise

    async def commit(entry: Entry) -> Entry:
        def take(tx: Transaction) -> Entry:
            task = tx.held(task_id)
            # This may be a second try, after a commit that was wrongly reported to have failed.
            if (
                stored := journal_entries.get(tx, task_id, entry.key)
            ) and stored.position == entry.position:
                return stored
            taken = signals.take_queued(tx, list(fitting))
            texts = [text for signal, text in fitting.items() if signal.seq in taken]
            stored = entry._replace(value=json.dumps(texts))
            journal_entries.record(tx, task, stored)
            return stored

        stored = await slot.attend(registry.commit, take)
        values.extend(await convert(read, stored.value or ""))  # before its turn comes
        return stored

    values: list[T] = []
    await replay.finish(call, StepStatus.SUCCEEDED, None, commit=commit)
    return values
