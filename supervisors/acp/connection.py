"""One agent process: calls to it, its requests of us, and the polite way to stop it."""

from __future__ import annotations

import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Protocol, TypeAlias

import trio
import trio_util

from creche.actors.trace_headers import trace_headers
from creche.supervisors.acp.jsonrpc import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    REQUEST_CANCELLED,
    AgentError,
    Incoming,
    Outgoing,
    Wire,
)
from creche.supervisors.acp.permissions import CANCELLED
from creche.supervisors.body.context import Context
from creche.supervisors.commands.output import Tail
from creche.supervisors.commands.pipes import Stream
from creche.supervisors.commands.process_tree import Launch, describe_exit, open_tree
from creche.supervisors.nurseries import open_plain_nursery

#: Bytes of stderr that an agent may write with nothing on stdout between.
STDERR_LIMIT = 64 * 2**20
#: The keys of ``_meta`` that the protocol keeps for the W3C trace context.
_TRACE_KEYS = ("traceparent", "tracestate", "baggage")

#: Gives the result for a permission request, from its tool call and its options.
Decide: TypeAlias = Callable[[dict[str, Any], list[object]], Awaitable[dict[str, Any]]]


class Listener(Protocol):
    def on_stdout(self) -> None: ...
    def on_stray_line(self, line: str) -> None: ...
    def on_update(self, update: dict[str, Any]) -> None: ...
    def on_cost(self, currency: str, total: object) -> None: ...


class AgentConnection:
    """`run` has the process, in a task that outlives the turns. Each turn calls the rest."""

    def __init__(self, ctx: Context[Any], launch: Launch, listener: Listener) -> None:
        #: The latest turn.
        self.listener = listener
        self.stderr = Tail()
        #: The agent's answer to ``initialize``.
        self.greeting: dict[str, Any] = {}
        #: Set once the session is open.
        self.session_id: str | None = None
        #: The latest request, but for those with which the connection is closed.
        self.request: Outgoing | None = None
        self._ctx = ctx
        self._launch = launch
        self._wire = Wire(self._on_notification, lambda line: self.listener.on_stray_line(line))
        self._process: trio.Process | None = None
        self._running = trio.CancelScope()
        self._started, self._closed = trio.Event(), trio.Event()
        self._is_run = False
        self._failure: Exception | None = None
        self._stderr_run = 0
        self._outstayed = False

    @property
    def is_open(self) -> bool:
        return self._process is not None and not (
            self._wire.ended.is_set() or self._closed.is_set() or self._process.poll() is not None
        )

    @property
    def in_turn(self) -> bool:
        request = self.request
        return request is not None and request.method == "session/prompt" and not request.response

    async def run(self) -> None:
        """Start the agent, and stop it once it is done with, has died, or has broken the rules."""
        self._is_run = True
        try:
            with self._running:
                async with open_tree(
                    self._ctx,
                    self._launch,
                    stdin=subprocess.PIPE,
                    on_output=self._on_output,
                    ask_first=self._take_leave,
                ) as self._process:
                    assert self._process.stdin is not None
                    self._wire.stdin = self._process.stdin
                    self._started.set()
                    await trio_util.wait_any(self._process.wait, self._wire.ended.wait)
        except Exception as error:
            self._failure = error  # it is the turn that fails
        finally:
            self._closed.set()

    async def aclose(self) -> None:
        """Stop the agent and wait for that, cancelled or not."""
        self._running.cancel()
        if self._is_run:
            with trio.CancelScope(shield=True):
                await self._closed.wait()

    def give_up(self, cause: str) -> AgentError:
        """Have the agent stopped with no farewell, and give the error to raise."""
        self._wire.fail(cause)
        return AgentError(cause)

    async def call(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """The agent's response, which has a ``result`` or an ``error``."""
        if trace := {name: value for name, value in trace_headers().items() if name in _TRACE_KEYS}:
            params = {**params, "_meta": trace}
        request = self.request = self._wire.new_request(method)

        async def send() -> None:
            await self._started.wait()
            await self._wire.call(request, params)

        # An agent may answer and exit at once, so give up only when all its output is read.
        await trio_util.wait_any(send, self._closed.wait)
        if request.response is None:
            await trio.lowlevel.checkpoint_if_cancelled()
            raise self._failure or self._wire.fault or self._how_it_ended()
        return request.response

    def _how_it_ended(self) -> AgentError:
        exit_code = self._process.returncode if self._process else None
        if exit_code is None or self._outstayed:
            return AgentError("the agent closed its output before it answered the prompt")
        return AgentError(f"the agent {describe_exit(exit_code)} before it answered the prompt")

    @asynccontextmanager
    async def serving(self, decide: Decide) -> AsyncIterator[None]:
        """Answer the agent's requests during the block. Earlier ones belong to no open turn."""
        earlier = list(self._wire.unanswered)

        async def serve_arrivals() -> None:
            async for request in self._wire.requests:
                if request in self._wire.unanswered and request not in earlier:
                    nursery.start_soon(self._serve, request, decide)

        async with open_plain_nursery() as nursery:
            for request in earlier:
                nursery.start_soon(self._answer, request, _decline)
            nursery.start_soon(serve_arrivals)
            yield
            nursery.cancel_scope.cancel()

    async def _serve(self, request: Incoming, decide: Decide) -> None:
        async def unless_withdrawn(call: dict[str, Any], options: list[object]) -> dict[str, Any]:
            with request.wanted:
                await trio.lowlevel.checkpoint_if_cancelled()
                return await decide(call, options)
            return CANCELLED

        await self._answer(request, unless_withdrawn)

    async def _answer(self, request: Incoming, decide: Decide) -> None:
        response: dict[str, Any]
        match request.method, request.params:
            case "session/request_permission", {
                "toolCall": {"toolCallId": str()} as call,
                "options": list(options),
            }:
                response = {"result": await decide(dict(call), options)}
            case "session/request_permission", _:
                response = {"error": {"code": INVALID_PARAMS, "message": "Invalid params"}}
            case _:
                response = {"error": {"code": METHOD_NOT_FOUND, "message": "Method not found"}}
        if request.wanted.cancel_called:
            response = {"error": {"code": REQUEST_CANCELLED, "message": "Request cancelled"}}
        await self._wire.answer(request, response)

    async def _take_leave(self, process: trio.Process) -> None:
        """Cancel the turn, close the session, and give the agent time to exit by itself."""
        if self._wire.fault is not None:
            return
        try:
            if self.in_turn:
                await self._wire.notify("session/cancel", {"sessionId": self.session_id})
            if self.session_id is not None:
                async with self.serving(_decline):
                    gone = process.wait, self._wire.ended.wait
                    await trio_util.wait_any(self._close_session, *gone)
            assert process.stdin is not None
            await process.stdin.aclose()
            await process.wait()
        finally:
            self._outstayed = process.poll() is None

    async def _close_session(self) -> None:
        assert self.request is not None
        await self.request.answered.wait()
        match self.greeting:
            case {"agentCapabilities": {"sessionCapabilities": {"close": dict()}}}:
                request = self._wire.new_request("session/close")
                await self._wire.call(request, {"sessionId": self.session_id})

    async def _on_output(self, stream: Stream, data: bytes) -> None:
        if stream == "stdout":
            self._stderr_run = 0
            self._wire.feed(data)
            self.listener.on_stdout()
        else:
            self.stderr.add(stream, data)
            self._stderr_run += len(data)
            if self._stderr_run > STDERR_LIMIT:
                self._wire.fail(
                    f"the agent flooded stderr with over {STDERR_LIMIT >> 20} MiB between messages"
                )

    def _on_notification(self, method: str, params: object) -> None:
        match method, params:
            case "session/update", {"sessionId": id_, "update": dict(update)}:
                self._on_update(id_, update)

    def _on_update(self, session_id: object, update: dict[str, Any]) -> None:
        if self.session_id is None:
            # A notice may come this early. A cost is an old one, of a session that is loading.
            self.listener.on_update(update)
        elif session_id == self.session_id:
            match update:
                case {"sessionUpdate": "usage_update", "cost": {"currency": str(unit)} as cost}:
                    self.listener.on_cost(unit, cost.get("amount"))
                case _:
                    self.listener.on_update(update)


async def _decline(call: dict[str, Any], options: list[object]) -> dict[str, Any]:
    return CANCELLED
