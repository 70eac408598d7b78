"""JSON-RPC 2.0 with an agent, one message a line, as the Agent Client Protocol frames it."""

import itertools
import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import attrs
import trio

from creche.model.errors import CrecheError

LINE_LIMIT = 16 * 2**20
#: Requests of the agent's that may wait for an answer at once.
REQUEST_LIMIT = 64
#: Lines in a row that an agent may print that are no messages.
STRAY_LIMIT = 100

AUTH_REQUIRED = -32000
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
REQUEST_CANCELLED = -32800


class AgentError(CrecheError):
    """An agent did not see a prompt through.

    The first line names the cause. What the agent itself said follows it, and so stays
    out of the task's notice.
    """


def agent_error(cause: str, *said: object) -> AgentError:
    """An error with the ``cause`` on its first line, and the agent's own words after it."""
    return AgentError("\n".join([f"{cause}:", *(json.dumps(part)[:2000] for part in said if part)]))


@attrs.define
class Outgoing:
    """A request of ours, and the agent's response once it has come."""

    method: str
    id: int
    answered: trio.Event = attrs.Factory(trio.Event)
    response: dict[str, Any] | None = None


@attrs.frozen(eq=False)
class Incoming:
    """A request of the agent's."""

    method: str
    id: object
    params: object
    #: Cancelled when the agent withdraws it.
    wanted: trio.CancelScope = attrs.Factory(trio.CancelScope)


class Wire:
    """The client's end of a connection. It is fed the agent's output, and writes to ``stdin``."""

    stdin: trio.abc.SendStream

    def __init__(
        self, on_notification: Callable[[str, object], None], on_stray: Callable[[str], None]
    ) -> None:
        self._on_notification = on_notification
        self._on_stray = on_stray
        self._strays = 0
        self._line = bytearray()
        self._ids = itertools.count()
        self._awaited: dict[int, Outgoing] = {}
        self._writing = trio.StrictFIFOLock()
        self._arrivals, self.requests = trio.open_memory_channel[Incoming](math.inf)
        self.unanswered: list[Incoming] = []
        #: Set when nothing more will be heard, with ``fault`` if the agent broke the rules.
        self.ended = trio.Event()
        self.fault: AgentError | None = None

    def feed(self, data: bytes) -> None:
        """Take the next bytes of the agent's stdout, or ``b""`` at its end."""
        for piece in data.splitlines(keepends=True):
            if self.ended.is_set():
                return
            self._line += piece
            if len(self._line) > LINE_LIMIT:
                self.fail(f"the agent sent a line of more than {LINE_LIMIT >> 20} MiB")
            elif piece.endswith(b"\n"):
                self._end_line()
        if not data and not self.ended.is_set():
            # End first, so that `fail` ignores a last line that is cut short. That means that the
            # agent died, and not that it broke the protocol.
            self.ended.set()
            self._end_line()

    def fail(self, cause: str) -> None:
        if not self.ended.is_set():
            self.fault = AgentError(cause)
            self.ended.set()

    def _end_line(self) -> None:
        line = self._line.decode("utf-8", "replace").strip()
        self._line.clear()
        # A prompt or a terminal's control sequence has no newline, so a message may follow it.
        start = max(0, line.find("{")) if '"jsonrpc"' in line else len(line)
        if stray := line[:start]:
            self._skip(stray)
        if line[start:]:
            self._strays = 0
            self._receive(line[start:])

    def _skip(self, line: str) -> None:
        self._strays += 1
        if self._strays <= STRAY_LIMIT:
            self._on_stray(line)
        else:
            self.fail(
                f"the agent printed over {STRAY_LIMIT} lines in a row that are not JSON-RPC;"
                f" check that it is started in its ACP mode:\n{line[:500]!r}"
            )

    def _receive(self, line: str) -> None:
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            message = None
        # Each side numbers its own requests, so an id means nothing until the method is known.
        match message:
            case {"jsonrpc": "2.0", "method": str(method), "id": id_}:
                self._admit(Incoming(method, id_, message.get("params")))
            case {"jsonrpc": "2.0", "method": "$/cancel_request", "params": {"requestId": id_}}:
                for withdrawn in self.unanswered:
                    if withdrawn.id == id_:
                        withdrawn.wanted.cancel()
            case {"jsonrpc": "2.0", "method": str(method)}:
                self._on_notification(method, message.get("params"))
            case {"jsonrpc": "2.0", "id": None, "error": _}:
                self.fail(f"the agent could not read a message of ours:\n{line[:500]}")
            case {"jsonrpc": "2.0", "id": id_} if "result" in message or "error" in message:
                if isinstance(id_, int) and (request := self._awaited.pop(id_, None)):
                    request.response = message
                    request.answered.set()
            case _:
                # To skip it might lose a part of the answer, or the end of the turn.
                self.fail(f"the agent sent a message that is not valid JSON-RPC:\n{line[:500]!r}")

    def _admit(self, request: Incoming) -> None:
        if len(self.unanswered) >= REQUEST_LIMIT:
            self.fail(f"the agent has more than {REQUEST_LIMIT} requests open at once")
        else:
            self.unanswered.append(request)
            self._arrivals.send_nowait(request)

    def new_request(self, method: str) -> Outgoing:
        request = Outgoing(method, next(self._ids))
        self._awaited[request.id] = request
        return request

    async def call(self, request: Outgoing, params: dict[str, Any]) -> None:
        """Send a request and wait for its response, which may never come."""
        await self._send(id=request.id, method=request.method, params=params)
        await request.answered.wait()

    async def notify(self, method: str, params: dict[str, Any]) -> None:
        await self._send(method=method, params=params)

    async def answer(self, request: Incoming, response: dict[str, Any]) -> None:
        """Send a ``result`` or an ``error``, unless the request has had one."""
        async with self._writing:
            if request in self.unanswered:
                await self._write({"id": request.id, **response})
                self.unanswered.remove(request)

    async def _send(self, **message: object) -> None:
        async with self._writing:
            await self._write(message)

    async def _write(self, message: dict[str, Any]) -> None:
        line = json.dumps({"jsonrpc": "2.0", **message}) + "\n"
        # An agent that has closed its stdin is about to exit. Its exit code makes a better error
        # than the broken pipe would.
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await self.stdin.send_all(line.encode("ascii"))
