"""Check what was passed to ``open_host``, before anything is opened."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import attrs

from creche.actors.delivery import Send
from creche.actors.plugin_calls import CheckedTracer
from creche.model import validation
from creche.model.admission import Rate
from creche.model.enums import Runtime
from creche.model.errors import InvalidInput
from creche.model.lanes import Lane
from creche.model.plugins import Backing, Remote, Sessions, Tracer
from creche.model.settings import Settings
from creche.model.task import Origin, remote_backing
from creche.supervisors.definitions import DEFAULT_LANE, Definition
from creche.supervisors.reported.lifecycle import Lifecycle, LifecyclePlugin

K = TypeVar("K")
V = TypeVar("V")

DEFAULT_SLOTS = 1000


def _table(
    given: object, subject: str, key: Callable[[Any], K], value: Callable[[Any, str], V]
) -> dict[K, V]:
    if not isinstance(given, Mapping | None):
        raise InvalidInput(f"{subject} must be a mapping by name, not {type(given).__name__}")
    table = {key(k): value(v, f"{subject}[{k!r}]") for k, v in (given or {}).items()}
    if len(table) != len(given or {}):
        raise InvalidInput(f"two of the {subject} have the same name, spelt differently")
    return table


def _offering(plugin: V, subject: str, protocol: type, *optional: str) -> V:
    wanted = [name for name in vars(protocol) if not name.startswith("_") and name not in optional]
    if missing := [name for name in wanted if not callable(getattr(plugin, name, None))]:
        raise InvalidInput(
            f"{subject} lacks {', '.join(missing)}; subclass creche.{protocol.__name__}"
        )
    return plugin


def _send(channel: Any, subject: str) -> Send:
    send: Send = getattr(channel, "send", channel)
    if not callable(send):
        raise InvalidInput(f"{subject} must be an async function of a notice, or have one as send")
    return send


def definitions_by_name(tasks: Iterable[object]) -> dict[str, Definition[Any, ..., Any]]:
    if not isinstance(tasks, Iterable):
        raise InvalidInput("tasks must be a list of definitions, as in tasks=[research]")
    found: dict[str, Definition[Any, ..., Any]] = {}
    for definition in tasks:
        if not isinstance(definition, Definition):
            raise InvalidInput(f"tasks holds {definition!r}; decorate it with @creche.task")
        if found.setdefault(definition.name, definition) is not definition:
            raise InvalidInput(f"two tasks are named {definition.name!r}; give one another name=")
    return found


def _channels(given: object) -> dict[str, Send]:
    return _table(given, "channels", lambda name: Origin(name).channel, _send)


def _backings(given: object) -> dict[Runtime, Backing]:
    return _table(given, "backings", Runtime, lambda b, subject: _offering(b, subject, Backing))


def _sessions(given: Sessions | None) -> Sessions | None:
    return None if given is None else _offering(given, "sessions", Sessions)


def _lane(given: Any, subject: str) -> Lane | Remote:
    if hasattr(given, "follow"):
        remote: Remote = _offering(given, subject, Remote, "fetch_steps", "forget")
        return _offering(remote, subject, Backing)
    return given if isinstance(given, Lane) else Lane(validation.integer(given, subject, least=1))


def _lanes(given: object) -> dict[str, Lane | Remote]:
    named = _table(given, "lanes", lambda name: validation.name(name, "a lane's name"), _lane)
    return {DEFAULT_LANE: Lane(DEFAULT_SLOTS), **named}


def _rate(given: object, subject: str) -> Rate:
    if not isinstance(given, Rate):
        raise InvalidInput(f"{subject} must be a creche.Rate, as in Rate(50, per=60)")
    return given


def _rates(given: object) -> dict[str, Rate]:
    return _table(given, "rates", lambda name: validation.name(name, "a rate's name"), _rate)


class _Untraced(Tracer):
    pass


def checked_tracer(given: Tracer | None) -> Tracer:
    if given is None:
        return _Untraced()
    return CheckedTracer(_offering(given, "tracer", Tracer, "headers", "charged"))


def _serves(given: object) -> str | None:
    return None if given is None else validation.name(given, "serves")


def _settings(given: object) -> Settings:
    if not isinstance(given, Settings | None):
        raise InvalidInput(f"settings must be a creche.Settings, not {type(given).__name__}")
    return given or Settings()


def _lifecycle(given: LifecyclePlugin | None) -> Callable[[Lifecycle], Lifecycle]:
    def choose(default: Lifecycle) -> Lifecycle:
        chosen = given(default) if callable(given) else given or default
        return _offering(chosen, "lifecycle", Lifecycle)

    return choose


@attrs.frozen(kw_only=True)
class Configuration:
    definitions: Mapping[str, Definition[Any, ..., Any]] = attrs.field(
        converter=definitions_by_name
    )
    deps: object
    channels: Mapping[str, Send] = attrs.field(converter=_channels)
    backings: Mapping[Runtime, Backing] = attrs.field(converter=_backings)
    sessions: Sessions | None = attrs.field(converter=_sessions)
    lifecycle: Callable[[Lifecycle], Lifecycle] = attrs.field(converter=_lifecycle)
    lanes: Mapping[str, Lane | Remote] = attrs.field(converter=_lanes)
    rates: Mapping[str, Rate] = attrs.field(converter=_rates, default=None)
    tracer: Tracer = attrs.field(converter=checked_tracer)
    settings: Settings = attrs.field(converter=_settings)
    #: A visitor, such as the CLI, sweeps only when asked, and never marks a reported task lost.
    visitor: bool
    serves: str | None = attrs.field(converter=_serves)
    #: A client runs nothing, so it accepts definitions, lanes and channels that it does not have.
    client: bool = False

    def __attrs_post_init__(self) -> None:
        for definition in self.definitions.values():
            self.lane(definition.lane)

    @functools.cached_property
    def traced(self) -> bool:
        """If not, no record need be made for the tracer."""
        return not isinstance(self.tracer, _Untraced)

    @property
    def slots(self) -> dict[str, int]:
        return {name: lane.slots for name, lane in self.lanes.items() if isinstance(lane, Lane)}

    @property
    def shared(self) -> list[str]:
        return [name for name, lane in self.lanes.items() if isinstance(lane, Lane) and lane.shared]

    @property
    def remotes(self) -> dict[str, Remote]:
        return {name: lane for name, lane in self.lanes.items() if not isinstance(lane, Lane)}

    @property
    def authorities(self) -> dict[str, Backing]:
        """Every `Backing`, by the name that a record has for it."""
        remotes = [(remote_backing(lane), remote) for lane, remote in self.remotes.items()]
        return dict([*self.backings.items(), *remotes])

    def lane(self, name: object) -> str:
        lane = validation.name(name, "lane")
        if lane not in self.lanes and not self.client:
            raise InvalidInput(
                f"this host has no lane {lane!r}, only {', '.join(self.lanes)}; "
                f"pass lanes={{{lane!r}: slots}} to open_host"
            )
        return lane

    def origin(self, origin: object) -> Origin | None:
        """An origin that this host could deliver to."""
        if not isinstance(origin, Origin | None):
            raise InvalidInput(f"origin must be a creche.Origin, not {type(origin).__name__}")
        if origin is not None and origin.channel not in self.channels and not self.client:
            raise InvalidInput(
                f"this host has no channel {origin.channel!r}; "
                f"pass channels={{{origin.channel!r}: send}} to open_host"
            )
        return origin
