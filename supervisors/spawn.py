"""Spawn a task: check the call and its options, draft its record, and commit that."""

from __future__ import annotations

import copy
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypedDict

from creche.actors.registry import Registry
from creche.actors.session_cleanup import SessionCleanup
from creche.actors.timers.wall_clock import Clock
from creche.model import amounts, start_times, validation
from creche.model.enums import NotifyPolicy, Runtime
from creche.model.errors import InvalidInput
from creche.model.lanes import Lane
from creche.model.published import DEFAULTED, Published, unknown_name
from creche.model.task import Origin, Owner, TaskRow, draft
from creche.model.values.codec import dump
from creche.model.values.schema_check import require_fit
from creche.model.values.signature import same_json
from creche.storage import accounts, definitions
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction
from creche.storage.tasks.spawn import Same, spawn
from creche.supervisors.definitions import DEFAULT_LANE, Call, Definition
from creche.supervisors.handles import Handles, TaskHandle
from creche.supervisors.host_options import Configuration


class SpawnOptions(TypedDict, total=False):
    #: A title, for notices and lists.
    label: str | None
    #: What was asked for, in words, for operators. The default is the definition's name.
    task: str | None
    #: Spawning the same call under the same key again gives the same task.
    key: str | None
    #: While the session has an active task of this kind, give that one instead of a second.
    exclusive: str | None
    #: Start no sooner than this. It must have a time zone.
    at: datetime | None
    #: Start no sooner than so many seconds from now.
    delay: float | timedelta | None
    #: Start once no call has come under the ``key`` for so many seconds, with the last one's
    #: arguments.
    debounce: float | timedelta | None
    notify: NotifyPolicy | str | None
    #: In place of the definition's. ``math.inf`` lifts it.
    timeout: float | None
    #: In place of the definition's.
    lane: str | None
    #: Among queued tasks, the higher starts first.
    priority: int
    #: Hand the result to the inbox, and to the channel only if it is not acknowledged in time.
    ack_timeout: float | None
    #: The most that it may be charged, by unit, with its retries and all its descendants.
    budget: Mapping[str, amounts.Number] | None


class CallByName(NamedTuple):
    """A call by its definition's name, with its arguments as JSON from outside."""

    name: str
    arguments: object


class SpawnRequest(NamedTuple):
    """All that a transaction needs in order to spawn."""

    draft: TaskRow
    arguments: str
    same: Same
    #: ``None`` if a client spawns by name. The arguments must then be checked against the schema
    #: that a host has published: call `look_up`, and pass its result to `check`.
    definition: Definition[Any, ..., Any] | None

    def look_up(self, db: Source) -> Published | None:
        return definitions.look_up(db, self.draft.definition or "")

    def check(self, found: Published | None) -> None:
        if found is not None and found.schema is not None:
            require_fit(self.arguments, json.loads(found.schema), f"the input of {found.name}")

    def place(self, tx: Transaction) -> TaskRow:
        return spawn(tx, self.draft, self.arguments, self.same)


class Spawner:
    def __init__(
        self,
        registry: Registry,
        handles: Handles,
        session_cleanup: SessionCleanup,
        *,
        config: Configuration,
        clock: Clock,
        new_id: Callable[[], str],
        require_accepting: Callable[[], None],
    ) -> None:
        self.handles = handles
        self.new_id = new_id
        #: Raises `HostClosed` if the host is stopping or closed.
        self.require_accepting = require_accepting
        self._registry = registry
        self._session_cleanup = session_cleanup
        self._config = config
        self._clock = clock

    def checked_origin(self, origin: object) -> Origin | None:
        return self._config.origin(origin)

    async def route(self, owner: Owner, origin: object) -> Origin | None:
        """Check ``origin``, and fill in what it lacks from the session's last route."""
        return await self._session_cleanup.route(owner, self._config.origin(origin))

    async def prepare(
        self,
        call: Call[Any, Any] | CallByName,
        options: SpawnOptions,
        owner: Owner,
        origin: Origin | None,
        **ties: Any,
    ) -> SpawnRequest:
        """Check a spawn and draft its record. ``ties`` are more fields, such as its parent."""
        given = self._config, self.new_id(), self._clock.now(), call, options, owner, origin, ties
        return await self._registry.environment.convert(request_for, *given)

    def prepare_for_another_host(
        self, call: Call[Any, Any], options: SpawnOptions, owner: Owner
    ) -> SpawnRequest:
        """Check all that does not depend on which definitions and lanes that host has."""
        now = self._clock.now()
        return request_for(self._as_client, self.new_id(), now, call, options, owner, None, {})

    @functools.cached_property
    def _as_client(self) -> Configuration:
        config = copy.copy(self._config)
        object.__setattr__(config, "client", True)  # `attrs.evolve` would convert each field again
        return config

    async def submit(self, request: SpawnRequest) -> TaskHandle[Any]:
        self.require_accepting()
        if request.definition is None:
            request.check(await self._registry.read(request.look_up))
        watch = self._registry.follow(request.draft)
        record = await self._registry.commit(request.place)
        return await self.handles.of(record, watch, definition=request.definition)


def call_of(what: Call[Any, Any] | str, arguments: object) -> Call[Any, Any] | CallByName:
    if isinstance(what, str):
        return CallByName(
            validation.name(what, "a task's name"), {} if arguments is None else arguments
        )
    if arguments is not None:
        raise InvalidInput("arguments go inside the call, as in spawn(research(topic))")
    return what


def request_for(
    config: Configuration,
    task_id: str,
    now: int,
    call: Call[Any, Any] | CallByName,
    options: SpawnOptions,
    owner: Owner,
    origin: Origin | None,
    ties: Mapping[str, Any],
) -> SpawnRequest:
    """Like `Spawner.prepare`, on any thread."""
    if isinstance(call, CallByName) and config.client:
        definition, arguments = None, dump(_by_name(call), f"the input of {call.name}")
        same = functools.partial(same_json, arguments)
        due = [name for name in DEFAULTED if options.get(name) is None]
        fields: dict[str, Any] = {
            "definition": call.name,
            "runtime": Runtime.SUBAGENT,
            "lane": DEFAULT_LANE,
            "defaults_due": " ".join(["runtime", "resume", *due]),
        }
    else:
        call = _registered(config, call)
        definition, signature = call.definition, call.definition.signature
        signature.result  # noqa: B018 - refuses a result type that can't be stored, before any work
        arguments = signature.encode(call.args, call.kwargs)
        same = functools.partial(signature.same, arguments)
        fields = {
            "definition": definition.name,
            "runtime": definition.runtime,
            "lane": definition.lane,
            "resume": definition.resume,
            "timeout": definition.timeout,
        }
    fields.update({"notify": None, "task": fields["definition"]}, **ties)
    for name, value in options.items():
        if name not in _OPTIONS:
            raise TypeError(f"spawn has no option {name!r}; it takes {', '.join(_OPTIONS)}")
        if value is not None:
            fields[name] = _OPTIONS[name](value, name)
    if "at" in fields or "delay" in fields or "debounce" in fields:
        fields = start_times.with_start(fields, now)
    if "lane" in options:
        config.lane(fields["lane"])
    if not isinstance(lane := config.lanes.get(fields["lane"]), Lane | None):
        lane.admit(arguments)
    record = draft(
        task_id=task_id,
        owner=owner,
        now=now,
        requester_origin=origin,
        trace=config.tracer.capture(),
        **fields,
    )
    return SpawnRequest(record, arguments, same, definition)


def published(definition: Definition[Any, ..., Any]) -> Published:
    try:
        schema = json.dumps(definition.input_schema())
    except Exception:
        # An annotated class may raise anything here. The error is reported when the task is
        # spawned.
        schema = None
    return Published(
        definition.name,
        definition.runtime,
        definition.resume,
        definition.timeout,
        definition.lane,
        schema,
    )


def _by_name(call: CallByName) -> Mapping[str, object]:
    if not isinstance(call.arguments, Mapping):
        raise InvalidInput(
            f"the arguments of {call.name} must be a JSON object, by name, "
            f"not {type(call.arguments).__name__}"
        )
    return dict(call.arguments)


def _registered(config: Configuration, call: object) -> Call[Any, Any]:
    """``call``, if it is of a registered definition. A client accepts any definition."""
    if isinstance(call, CallByName):
        if call.name not in config.definitions:
            raise unknown_name(call.name, config.definitions)
        return config.definitions[call.name].from_json(_by_name(call))
    if not isinstance(call, Call):
        if isinstance(call, Definition):
            raise InvalidInput(f"pass a call, as in {call.name}(...), not the definition itself")
        if inspect.iscoroutine(call):
            call.close()
            raise InvalidInput(f"{call.__name__} is no task yet; decorate it with @creche.task")
        raise InvalidInput(f"expected a call of a @creche.task, not {type(call).__name__}")
    definition: Definition[Any, ..., Any] = call.definition
    if not config.client and config.definitions.get(definition.name) is not definition:
        raise InvalidInput(
            f"the task {definition.name!r} is not registered; add it to open_host(tasks=[...])"
        )
    return call


_OPTIONS: dict[str, Any] = {
    "label": validation.label,
    "task": validation.prose,
    "key": validation.name,
    "exclusive": validation.name,
    "at": start_times.moment,
    "delay": start_times.pause,
    "debounce": start_times.pause,
    "notify": lambda value, _: NotifyPolicy(value),
    "timeout": validation.time_limit,
    "lane": validation.name,
    "priority": validation.integer,
    "ack_timeout": validation.time_limit,
    "budget": lambda value, _: accounts.to_text(amounts.checked(value, "the budget")),
}
