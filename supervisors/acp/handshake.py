"""Takes a new agent process as far as an open session: greeting, login, session and mode."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import attrs

from creche.model.errors import InvalidInput
from creche.model.version import __version__
from creche.supervisors.acp.connection import AgentConnection
from creche.supervisors.acp.jsonrpc import AUTH_REQUIRED, AgentError, agent_error
from creche.supervisors.commands.process_tree import Launch

PROTOCOL_VERSION = 1

# No file system or terminal: the agent uses its own.
_CAPABILITIES = {
    # Without it, warnings come as the text of the agent's message.
    "session": {"notices": {}},
    # Without it, Codex ends a failed turn like any other, with the error as its message.
    "_meta": {"jetbrains": {"air": {"version": 1, "capabilities": ["sessionFailure"]}}},
}
#: For a client with that ``_meta``, Codex and Claude would also pay their model after each turn to
#: guess the user's next prompt.
NO_SUGGESTIONS = {
    "CODEX_ACP_PROMPT_SUGGESTIONS": "false",
    "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
}
#: The variables in which an agent finds its key, by the provider that its login method names.
_KEYS = {"openai": ("CODEX_API_KEY", "OPENAI_API_KEY"), "google": ("GEMINI_API_KEY",)}


def result_of(connection: AgentConnection, response: dict[str, Any]) -> dict[str, Any]:
    """The result of the latest request. Raises `AgentError` if the agent gave an error."""
    assert connection.request is not None
    match response:
        case {"error": {"code": code} as error} if code == AUTH_REQUIRED:
            raise agent_error(
                "the agent wants authentication; give it an API key in its environment,"
                " or log in with its own command first",
                error,
                connection.greeting.get("authMethods"),
            )
        case {"error": {"code": int(code)} as error}:
            method = connection.request.method
            raise agent_error(f"the agent answered {method} with error {code}", error)
        case {"result": dict() | None as result}:
            return result or {}
    raise malformed(connection)


def malformed(connection: AgentConnection) -> AgentError:
    request = connection.request
    assert request is not None
    return agent_error(f"the agent's answer to {request.method} is malformed", request.response)


@attrs.frozen(kw_only=True)
class Setup:
    """How each process of one agent is started."""

    launch: Launch
    mcp_servers: list[dict[str, Any]]
    mode: str | None
    timeout: float


class SessionLost(Exception):
    """The agent cannot go on in a session. The arguments are why, and what it said."""


@attrs.frozen
class Handshake:
    connection: AgentConnection
    setup: Setup

    async def greet(self) -> None:
        me = {"name": "creche", "version": __version__}
        greeting = await self._ask(
            "initialize",
            protocolVersion=PROTOCOL_VERSION,
            clientCapabilities=_CAPABILITIES,
            clientInfo=me,
        )
        if not isinstance(version := greeting.get("protocolVersion"), int):
            raise malformed(self.connection)
        if version != PROTOCOL_VERSION:
            raise AgentError(
                f"the agent speaks version {version} of the Agent Client Protocol,"
                f" and creche speaks version {PROTOCOL_VERSION}"
            )
        self.connection.greeting = greeting
        for server in self.setup.mcp_servers:
            if "type" in server and not self._offers("mcpCapabilities", server["type"]):
                raise InvalidInput(
                    f"mcp_servers[{server['name']!r}]: the agent takes no server of type"
                    f" {server['type']!r}; give it one with a 'command'"
                )

    async def new_session(self) -> str:
        session = result_of(self.connection, await self._open("session/new"))
        id_ = session.get("sessionId")
        if not (isinstance(id_, str) and 0 < len(id_) <= 500 and id_.isprintable()):
            raise malformed(self.connection)
        await self._enter(id_, session)
        return id_

    async def resume_session(self, id_: str) -> None:
        """Raises `SessionLost` if the agent cannot."""
        if self._offers("sessionCapabilities", "resume"):
            method = "session/resume"
        elif self._offers("loadSession"):
            method = "session/load"  # it first sends the whole conversation again
        else:
            raise SessionLost("it has neither session/resume nor session/load", None)
        response = await self._open(method, sessionId=id_)
        if "error" in response and not _wants_login(response):
            raise SessionLost(f"it answered {method} with an error", response["error"])
        await self._enter(id_, result_of(self.connection, response))

    async def _open(self, method: str, **params: object) -> dict[str, Any]:
        """Log in only once the agent asks for it, since that replaces any login that it has."""
        cwd = os.path.abspath(self.setup.launch.cwd or ".")  # noqa: ASYNC240 (reads no disk)
        place = {"cwd": cwd, "mcpServers": self.setup.mcp_servers}
        response = await self._call(method, **place, **params)
        if not _wants_login(response) or (login := next(self._logins_by_key(), None)) is None:
            return response
        method_id, provider = login
        # Gemini takes its key unasked for a new session, but not to load one. If it refuses a new
        # one too, its user has chosen another login, whose credentials this would delete.
        if provider == "google" and (
            method == "session/new" or "error" in await self._call("session/new", **place)
        ):
            return response
        await self._ask("authenticate", methodId=method_id)
        return await self._call(method, **place, **params)

    def _logins_by_key(self) -> Iterator[tuple[str, str]]:
        """The id and provider of each login method whose key is in the agent's environment."""
        for login in _listed(self.connection.greeting.get("authMethods")):
            match login:
                case {"id": str(id_), "_meta": {"api-key": {"provider": str(provider)}}}:
                    if any(map(self.setup.launch.env.get, _KEYS.get(provider, ()))):
                        yield id_, provider

    async def _enter(self, id_: str, session: dict[str, Any]) -> None:
        self.connection.session_id = id_
        if (mode := self.setup.mode) is None:
            return
        modes = dict(_modes(session))
        if mode not in modes:
            known = f"its modes are {', '.join(map(repr, modes))}" if modes else "it has no modes"
            raise InvalidInput(f"the agent has no mode {mode!r}; {known}")
        if (option := modes[mode]) is None:
            await self._ask("session/set_mode", sessionId=id_, modeId=mode)
        else:
            await self._ask("session/set_config_option", sessionId=id_, configId=option, value=mode)

    def _offers(self, *path: str) -> bool:
        found = self.connection.greeting.get("agentCapabilities")
        for name in path:
            found = found.get(name) if isinstance(found, dict) else None
        return found is True or isinstance(found, dict)

    async def _ask(self, method: str, **params: object) -> dict[str, Any]:
        return result_of(self.connection, await self._call(method, **params))

    async def _call(self, method: str, **params: object) -> dict[str, Any]:
        return await self.connection.call(method, params)


def _wants_login(response: dict[str, Any]) -> bool:
    error = response.get("error")
    return isinstance(error, dict) and error.get("code") == AUTH_REQUIRED


def _modes(session: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    """Each mode, and the config option that sets it. The last is None for ``session/set_mode``."""
    for option in _listed(session.get("configOptions")):
        match option:
            case {"category": "mode", "id": str(id_), "options": choices}:
                for group in _listed(choices):
                    for choice in _listed(group.get("options", [group])):
                        yield str(choice.get("value")), id_
    match session:
        case {"modes": {"availableModes": modes}}:
            yield from ((str(mode.get("id")), None) for mode in _listed(modes))


def _listed(items: object) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
