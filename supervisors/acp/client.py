"""The ``acp`` runtime: prompts to an agent, over version 1 of the Agent Client Protocol.

A session begins with a step that gives it a key, under which the journal keeps the agent's id for
it. Each turn is a step too, so one that has ended is replayed and never sent again. The process
is started only by a turn that really runs, and that has it resume the stored session, if any.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypedDict, Unpack, final

import attrs
import trio

from creche.actors.asyncio_bridge.either_loop import either_loop
from creche.model import validation
from creche.model.errors import Conflict, InvalidInput
from creche.supervisors.acp.connection import AgentConnection
from creche.supervisors.acp.handshake import NO_SUGGESTIONS, Setup
from creche.supervisors.acp.mcp_servers import check_servers
from creche.supervisors.acp.permissions import OnPermission
from creche.supervisors.acp.stored_session import StoredSession
from creche.supervisors.acp.turn import AgentTurn
from creche.supervisors.body.context import Context, run_of
from creche.supervisors.commands.process_tree import Launch, StrPath
from creche.supervisors.nurseries import open_plain_nursery


class AgentOptions(TypedDict, total=False):
    #: The working directory of the agent and of its session; by default the host's.
    cwd: StrPath | None
    #: The whole environment, as in ``subprocess``; by default the host's.
    env: Mapping[str, str] | None
    #: The id of one of the agent's modes, such as ``"read-only"``.
    mode: str | None
    #: By name, each with a ``command``, ``args`` and ``env``, or with a ``url`` and ``headers``.
    mcp_servers: Mapping[str, Mapping[str, Any]] | None
    #: Awaited with each `PermissionRequest`, one at a time. It returns True to allow once, False
    #: to deny, or one of ``request.options``. Without it, every request is denied.
    on_permission: OnPermission | None
    #: Seconds in which the agent must have opened the session; 60 by default.
    startup_timeout: float | None
    #: The name of each turn's step; ``"agent"`` by default.
    name: str


async def prompt_agent(
    ctx: Context[Any], command: Sequence[StrPath], prompt: str, **options: Unpack[AgentOptions]
) -> str:
    """Give an agent one prompt in a session of its own. See `open_agent` and `Agent.prompt`."""
    async with _open(ctx, command, options, about=_check_prompt(prompt)) as agent:
        return await agent.prompt(prompt)


def open_agent(
    ctx: Context[Any], command: Sequence[StrPath], **options: Unpack[AgentOptions]
) -> AbstractAsyncContextManager[Agent]:
    """A session with the agent that ``command`` starts in its ACP mode.

    The agent starts at the first prompt that is not replayed. However the block ends, its turn is
    cancelled, its session closed, and it is stopped with all that it started.

    Raises:
        InvalidInput: An argument is of the wrong kind. Nothing was started.
    """
    return _open(ctx, command, options, about=None)


@final
class Agent:
    """One session with an agent, from `open_agent`."""

    def __init__(
        self,
        ctx: Context[Any],
        name: str,
        setup: Setup,
        stored: StoredSession,
        on_permission: OnPermission | None,
    ) -> None:
        self._ctx = ctx
        self._name = name
        self._setup = setup
        self._stored = stored
        self._on_permission = on_permission
        self._connection: AgentConnection | None = None
        self._to_run, self._connections = trio.open_memory_channel[AgentConnection](0)
        self._busy = self._closed = False

    async def prompt(self, text: str) -> str:
        """Take one turn, as a step, and return the agent's last visible text.

        If it said nothing, the text is its last tool result. A turn that a crash, a stop or an
        error cut off is taken up again in the same session, by a resume or a retry of the task.

        Raises:
            Blocked: The agent refused, reached a limit of its own, or stopped at a denial.
            AgentError: Its turn failed, or it broke the protocol, hung at the start or died.
            CommandNotStarted: The program is missing or cannot be run, or ``cwd`` is unusable.
            InvalidInput: The text is blank, or the agent lacks the mode or a kind of MCP server.
            Conflict: Another turn is under way, or the block of `open_agent` has ended.
        """
        text = _check_prompt(text)
        if self._closed:
            raise Conflict("the agent is closed; prompt it inside the block of open_agent")
        if self._busy:
            raise Conflict("the agent is in a turn; await that first, or open a second agent")
        self._busy = True
        try:
            # The key tells this turn from one of another session with the same text.
            key = self._stored.key
            return await self._ctx.step(self._name, self._take_turn, key, text, returns=str)
        finally:
            self._busy = False

    @either_loop
    async def _take_turn(self, key: str, text: str) -> str:
        turn = AgentTurn(self._ctx, self._setup, self._stored, self._on_permission)
        if self._connection is None or not self._connection.is_open:
            if self._connection is not None:
                await self._connection.aclose()
            connection = AgentConnection(self._ctx, self._setup.launch, turn.reports)
            try:
                await self._to_run.send(connection)
            except trio.BrokenResourceError:
                raise Conflict(
                    "the agent was stopped as its block was cancelled; to prompt one in cleanup,"
                    " open it inside ctx.settling()"
                ) from None
            self._connection = connection
        return await turn.run(self._connection, text)

    @either_loop
    async def _run_connections(self) -> None:
        with self._connections:
            async for connection in self._connections:
                try:
                    await connection.run()
                finally:
                    await self._stored.save()  # it may have reported a cost since its last turn


@asynccontextmanager
async def _open(
    ctx: Context[Any], command: Sequence[StrPath], options: AgentOptions, *, about: str | None
) -> AsyncIterator[Agent]:
    """``about`` is one more input, by which a replay tells concurrent sessions apart."""
    setup = _check_options(command, options)
    name = validation.name(options.get("name", "agent"), "name")

    def new_key(*inputs: object) -> str:
        return ctx.idempotency_key

    run, step = run_of(ctx), f"{name} session"
    key = await ctx.step(step, new_key, setup.launch.argv, setup.launch.cwd, about)
    stored = StoredSession(run, (run.actor.slot.path or "") + step, key)
    agent = Agent(ctx, name, setup, stored, options.get("on_permission"))
    async with _alongside(agent._run_connections):
        try:
            yield agent
        finally:
            agent._closed = True


@asynccontextmanager
async def _alongside(fn: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Run ``fn`` as a branch of the body until the block ends, on whichever loop the body is."""
    if trio.lowlevel.in_trio_task():
        async with open_plain_nursery() as nursery:
            nursery.start_soon(fn)
            yield
            nursery.cancel_scope.cancel()
        return
    import asyncio  # it is slow to import

    task = asyncio.create_task(fn())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


def _check_prompt(prompt: object) -> str:
    prompt = validation.prose(prompt, "the prompt")
    if not prompt.strip():
        raise InvalidInput("the prompt must not be blank")
    return prompt


def _check_options(command: Sequence[StrPath], options: AgentOptions) -> Setup:
    if unknown := options.keys() - AgentOptions.__optional_keys__:
        known = ", ".join(sorted(AgentOptions.__optional_keys__))
        raise InvalidInput(f"an agent has no option {min(unknown)!r}; its options are {known}")
    if (handler := options.get("on_permission")) is not None and not callable(handler):
        raise InvalidInput("on_permission must be an async function, such as creche.ask_permission")
    launch = Launch.check(command, options.get("cwd"), options.get("env"))
    timeout = validation.time_limit(options.get("startup_timeout", 60), "startup_timeout")
    return Setup(
        launch=attrs.evolve(launch, env=NO_SUGGESTIONS | launch.env),
        mcp_servers=check_servers(options.get("mcp_servers"), launch),
        mode=validation.optional_name(options.get("mode"), "mode"),
        timeout=math.inf if timeout is None else timeout,
    )
