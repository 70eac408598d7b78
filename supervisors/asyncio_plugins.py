"""The plugins of an asyncio host, wrapped so that its actors can call them under trio."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import trio

from creche.actors.asyncio_bridge.bridge import Bridge
from creche.model.enums import Loop
from creche.model.plugins import Assignment, Backing, Channel, Remote, Sessions
from creche.supervisors.reported.lifecycle import Lifecycle


class _Plugin:
    """The async methods of ``protocol`` run on the application's loop. All else is left as is."""

    def __init__(self, plugin: object, protocol: type, bridge: Bridge) -> None:
        self._plugin = plugin
        self._protocol = protocol
        self._bridge = bridge

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._plugin, name)
        if callable(found) and inspect.iscoroutinefunction(getattr(self._protocol, name, None)):
            return functools.partial(self._call, found)
        return found

    async def _call(self, method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        if not trio.lowlevel.in_trio_task():  # the application calls its own lifecycle
            return await method(*args, **kwargs)
        call = functools.partial(method, *map(self._for_asyncio, args), **kwargs)
        return await self._bridge.to_asyncio(call)

    def _for_asyncio(self, argument: object) -> object:
        if not isinstance(argument, Assignment):
            return argument

        async def call(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return await self._bridge.to_trio(functools.partial(method, *args, **kwargs))

        report, serve = (functools.partial(call, it) for it in (argument.report, argument.serve))
        return attrs.evolve(argument, report=report, serve=serve)


def for_trio(options: Mapping[str, Any], bridge: Bridge) -> dict[str, Any]:
    """The options of ``open_host``, with plugins wrapped. It leaves invalid ones to be refused."""

    def wrapped(plugin: Any, protocol: type) -> object:
        if plugin is None or getattr(plugin, "loop", None) == Loop.TRIO:
            return plugin
        if protocol is Remote and not hasattr(plugin, "follow"):
            return plugin  # a number of slots
        if protocol is Channel and not hasattr(plugin, "send"):
            return functools.partial(bridge.to_asyncio, plugin) if callable(plugin) else plugin
        return _Plugin(plugin, protocol, bridge)

    changed = {**options, "sessions": wrapped(options.get("sessions"), Sessions)}
    if (given := options.get("lifecycle")) is not None:
        changed["lifecycle"] = lambda default: wrapped(
            given(default) if callable(given) else given, Lifecycle
        )
    for name, protocol in {"channels": Channel, "backings": Backing, "lanes": Remote}.items():
        if isinstance(table := options.get(name), Mapping):
            changed[name] = {key: wrapped(plugin, protocol) for key, plugin in table.items()}
    return changed
