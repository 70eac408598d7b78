"""Turns MCP servers, as an ``mcpServers`` file lists them, into the protocol's own form."""

import os
import shutil
from collections.abc import Mapping
from typing import Any

from creche.model.errors import InvalidInput
from creche.supervisors.commands.process_tree import Launch

_FIELDS = {
    "stdio": {"type", "command", "args", "env"},
    "http": {"type", "url", "headers"},
    "sse": {"type", "url", "headers"},
}


def check_servers(servers: object, launch: Launch) -> list[dict[str, Any]]:
    if servers is None:
        return []
    if not isinstance(servers, Mapping):
        raise InvalidInput(
            "mcp_servers must map names to servers, as in {'docs': {'command': 'docs-server'}},"
            f" and not be a {type(servers).__name__}"
        )
    checked = []
    for name, server in servers.items():
        try:
            checked.append(_check(name, server, launch))
        except InvalidInput as error:
            raise InvalidInput(f"mcp_servers[{name!r}]: {error}") from None
    return checked


def _check(name: object, server: object, launch: Launch) -> dict[str, Any]:
    if not isinstance(name, str) or not name:
        raise InvalidInput("a server's name must be a str, and not empty")
    if not isinstance(server, Mapping) or not server.keys() & {"command", "url"}:
        raise InvalidInput("a server is a mapping, with a 'command' or a 'url'")
    kind = server.get("type", "stdio" if "command" in server else "http")
    if not isinstance(kind, str) or kind not in _FIELDS:
        raise InvalidInput(f"its type must be 'stdio', 'http' or 'sse'; got {kind!r}")
    if unknown := server.keys() - _FIELDS[kind]:
        raise InvalidInput(f"a server of type {kind!r} has no {min(map(repr, unknown))}")
    if kind != "stdio":
        if not isinstance(url := server["url"], str) or "://" not in url:
            raise InvalidInput("its url must be a whole one, as in 'https://example.com/mcp'")
        return {"type": kind, "name": name, "url": url, "headers": _pairs(server, "headers")}
    if not isinstance(args := server.get("args", []), list | tuple):
        raise InvalidInput("its args must be a list of words")
    program, *args = Launch.check([server["command"], *args], None, {}).argv
    command = _locate(program, launch)
    return {"name": name, "command": command, "args": args, "env": _pairs(server, "env")}


def _locate(program: str, launch: Launch) -> str:
    """The protocol wants an absolute path. One that is not found is left for the agent to name."""
    if os.sep in program:
        return os.path.abspath(os.path.join(launch.cwd or "", program))
    found = shutil.which(program, path=launch.env.get("PATH", os.defpath))
    return os.path.abspath(found) if found else program


def _pairs(server: Mapping[str, object], field: str) -> list[dict[str, str]]:
    pairs = server.get(field, {})
    if not isinstance(pairs, Mapping) or not all(
        isinstance(part, str) for pair in pairs.items() for part in pair
    ):
        raise InvalidInput(f"its {field} must map names to values, each a str")
    return [{"name": name, "value": value} for name, value in pairs.items()]
