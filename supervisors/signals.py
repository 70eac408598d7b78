"""Send a signal or an answer, once it is known to fit the wait that it is for."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from creche.actors.dispatcher import Dispatcher
from creche.actors.environment import Environment
from creche.actors.registry import Registry
from creche.actors.timers.wall_clock import Clock
from creche.model import validation
from creche.model.errors import Conflict
from creche.model.task import Owner, TaskRow
from creche.model.values.codec import codec_for, dump, plain_text
from creche.model.values.digest import of_json
from creche.model.values.schema_check import require_fit
from creche.model.waits import Question
from creche.storage import signals
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction
from creche.storage.tasks import queries

#: The default of ``via``.
FROM_CODE = "the API"


class _Address(NamedTuple):
    task: TaskRow
    name: str
    #: ``None`` if the value answers no question, and joins the queue of signals of that name.
    wait: Question | None
    may_answer: bool = True


#: Finds the task and wait that a value would go to at the given time. It gives ``None`` if the
#: value has been sent already under the same key.
_Resolve = Callable[[Source, int], _Address | None]


def _stored(value: object, subject: str, via: str) -> str:
    """``value`` as JSON that records its types, since only the receiver knows the annotation."""
    if via != FROM_CODE:  # Someone typed it, and Python's JSON parser takes NaN and 1e999.
        dump(value, subject)
    return codec_for(Any).encode(value, subject)


def _fingerprint(name: str, text: str) -> str:
    return of_json(f"[{json.dumps(name.casefold())},{plain_text(text)}]")


class SignalSender:
    def __init__(
        self, registry: Registry, dispatcher: Dispatcher, clock: Clock, environment: Environment
    ) -> None:
        self._registry = registry
        self._dispatcher = dispatcher
        self._clock = clock
        self._environment = environment

    async def answer(self, owner: Owner | None, question_id: str, value: object, via: str) -> None:
        question_id = validation.name(question_id, "question_id")

        def resolve(db: Source, now: int) -> _Address:
            question = signals.by_id(db, now, question_id, owner)
            return _Address(queries.require(db, question.task_id), question.name, question)

        text = await self._environment.convert(_stored, value, "the answer", via)
        await self._environment.observe(
            self._send(resolve, text, via, None), "send", text, question_id
        )

    async def signal(
        self,
        owner: Owner | None,
        token: str,
        name: str,
        value: object,
        answering: str | None,
        key: str | None,
        via: str,
        *,
        may_answer: bool,
    ) -> None:
        token, name = validation.name(token, "token"), validation.name(name, "a signal's name")
        wait_id = None if answering is None else validation.name(answering, "answering")
        text = await self._environment.convert(_stored, value, f"the signal {name!r}", via)
        once = None
        if key is not None:
            fingerprint = await self._environment.convert(_fingerprint, name, text)
            once = validation.name(key, "key"), fingerprint

        def resolve(db: Source, now: int) -> _Address | None:
            task = queries.signalled(db, now, token, name, owner)
            # A session's key can stand for a different task each time, so a repeat is looked for in
            # the whole session.
            if once is not None and signals.is_repeat(
                db, task, *once, in_session=token == task.owner_key
            ):
                return None
            wait = signals.addressee(db, now, task, name, wait_id)
            if not may_answer and wait is not None and wait.prompt is not None:
                raise Conflict(
                    f"task {task.short_id} asks a question under the name {name!r}, and this "
                    "sender may not answer it; leave it for a person"
                )
            return _Address(task, name, wait, may_answer)

        await self._environment.observe(self._send(resolve, text, via, once), "send", text, wait_id)

    async def _send(
        self, resolve: _Resolve, text: str, via: str, once: tuple[str, str] | None
    ) -> None:
        via = validation.name(via, "via")

        def check(db: Source) -> _Address | None:
            address = resolve(db, self._clock.now())
            if address is not None and address.wait is not None:
                require_fit(text, address.wait.schema, f"the signal {address.name!r}")
            return address

        def send(tx: Transaction) -> bool:
            if (address := resolve(tx, tx.now)) is None:
                return True
            if address.wait is not None and address.wait != checked:
                return False  # it is for a wait that has begun since the check
            task, name, wait, may_answer = address
            signals.send(tx, task, name, text, wait, via, may_answer=may_answer)
            if once is not None:
                signals.keep_key(tx, task, *once)
            return True

        while (found := await self._registry.read(check)) is not None:
            if (checked := found.wait) is not None:
                # If the task is running on this host, check against the real annotation too. It may
                # have validators that the JSON Schema lacks.
                actor = self._dispatcher.actors.get(checked.task_id)
                if (waiter := actor and actor.slot.waiters.get(checked.id)) and waiter.check:
                    await self._environment.convert(waiter.check, text)
            if await self._registry.commit(send):
                break
