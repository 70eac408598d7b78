"""One try of a turn: open the session if need be, send the prompt, and judge how it ended."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio

from creche.actors.asyncio_bridge.either_loop import call_user
from creche.model import text
from creche.model.errors import Blocked
from creche.supervisors.acp.connection import AgentConnection
from creche.supervisors.acp.handshake import Handshake, SessionLost, Setup, malformed, result_of
from creche.supervisors.acp.jsonrpc import AgentError, agent_error
from creche.supervisors.acp.permissions import (
    OnPermission,
    chosen_option,
    parse_request,
    render_option,
)
from creche.supervisors.acp.reports import Reports, failure_in
from creche.supervisors.acp.stored_session import StoredSession
from creche.supervisors.acp.tool_calls import name_call
from creche.supervisors.body import waits
from creche.supervisors.body.context import Context, run_of, supervision_of

#: Follows the prompt of a turn that is taken up again. The prompt itself is sent once more, since
#: an agent that was killed may not have saved it.
GO_ON = (
    "\n\n(You were given this request before, and stopped before you had finished."
    " Check what is already done, do not repeat it, and carry on from there.)"
)

#: The stop reasons with which an agent gives up, and what the task's summary says of each.
_UNFINISHED = {
    "refusal": "The agent refused to continue.",
    "max_tokens": "The agent reached its token limit before it finished.",
    "max_turn_requests": "The agent reached its limit of model requests before it finished.",
}
#: What each category of a failed turn is put down to.
_FAILURES = {
    "access": "it was refused access",
    "connection": "it lost its connection",
    "limit": "it reached a limit",
    "request": "its request was refused",
    "service": "its service failed",
}


class AgentTurn:
    """Make it, and run it, inside the turn's step."""

    def __init__(
        self,
        ctx: Context[Any],
        setup: Setup,
        stored: StoredSession,
        on_permission: OnPermission | None,
    ) -> None:
        self.reports = Reports(ctx, stored)
        self._ctx = ctx
        self._setup = setup
        self._stored = stored
        self._on_permission = on_permission
        self._key = ctx.idempotency_key
        self._asking = trio.StrictFIFOLock()
        self._denied: str | None = None

    async def run(self, connection: AgentConnection, prompt: str) -> str:
        try:
            return await self._converse(connection, prompt)
        except AgentError as error:
            if log := str(connection.stderr).strip():
                error.add_note(f"The agent's stderr:\n{log}")
            raise

    async def _converse(self, connection: AgentConnection, prompt: str) -> str:
        response, earlier = None, connection.request
        with trio.CancelScope() as ending:
            async with self.reports.reporting(connection):
                try:
                    async with self._afresh(), connection.serving(self._decide):
                        if connection.session_id is None:
                            await self._start(connection)
                        response = await self._send(connection, prompt)
                        ending.shield = True  # a turn that has ended is recorded, come what may
                finally:
                    if response is None:
                        await connection.aclose()
                    # The answer to a turn that was cancelled has a count too.
                    if (last := connection.request) is not None and last is not earlier:
                        match last.response:
                            case {"result": {"usage": {"totalTokens": tokens}}}:
                                self._stored.count_tokens(tokens)
            return await self._conclude(connection, result_of(connection, response))
        raise AssertionError("nothing cancels this scope")

    @asynccontextmanager
    async def _afresh(self) -> AsyncIterator[None]:
        """Give this try its own names in the journal.

        An agent that goes on makes requests of its own. However alike they look, nothing that
        ``on_permission`` was told in an earlier try may answer them.
        """
        run, state = run_of(self._ctx), self._stored.state
        step = run.actor.slot.path or ""
        run.replay.pass_over(step)
        waits.close_unmet_signals(run, step)
        await self._stored.save(tries=state.tries + 1)
        work = await run.actor.slot.begin_work(f"{step}try#{state.tries}/")
        try:
            yield
        finally:
            run.actor.slot.end_work(work)

    async def _start(self, connection: AgentConnection) -> None:
        handshake, timeout = Handshake(connection, self._setup), self._setup.timeout
        self._stored.begin_process()
        with trio.move_on_after(timeout) as startup:
            await handshake.greet()
            if not await self._resume(handshake):
                id_ = await handshake.new_session()
                await self._stored.save(id=id_, sent=None, answered=None, cost={}, cost_at_start={})
        if startup.cancelled_caught:
            assert connection.request is not None
            raise connection.give_up(
                f"the agent did not answer {connection.request.method} within {timeout:g} s;"
                " check that it is started in its ACP mode, or raise startup_timeout"
            )
        await supervision_of(self._ctx).set_child_session(f"acp:{connection.session_id}")

    async def _resume(self, handshake: Handshake) -> bool:
        """Go on in the stored session. False if there is none, or a new one will do."""
        state = self._stored.state
        if state.id is None:
            return False
        try:
            await handshake.resume_session(state.id)
        except SessionLost as lost:
            why, said = lost.args
            if state.answered not in (None, self._key):
                raise agent_error(
                    f"the agent cannot go on in the session that has its earlier turns, as {why};"
                    f" to start again, `retry` the task with from_step={self._stored.step!r}",
                    said,
                ) from None
            self.reports.note("agent_restarted", f"{state.id} is left, as {why}")
            return False
        self.reports.note("agent_resumed", state.id)
        return True

    async def _send(self, connection: AgentConnection, prompt: str) -> dict[str, Any]:
        state = self._stored.state
        await self._stored.save(sent=self._key)
        content = [{"type": "text", "text": prompt + GO_ON if state.sent == self._key else prompt}]
        return await connection.call("session/prompt", {"sessionId": state.id, "prompt": content})

    async def _decide(self, call: dict[str, Any], options: list[object]) -> dict[str, Any]:
        request = parse_request(self.reports.transcript.whole_call(call), options)
        decision: object = False
        if self._on_permission is not None:
            async with self._asking:
                decision = await call_user(self._on_permission, request)
        chosen = chosen_option(request, decision)
        if chosen is None or chosen.kind.startswith("reject"):
            self._denied = text.clip(name_call(request.tool_call), 500)
            self.reports.note("agent_denied", self._denied)
        return render_option(chosen)

    async def _conclude(self, connection: AgentConnection, result: dict[str, Any]) -> str:
        if not isinstance(reason := result.get("stopReason"), str):
            raise malformed(connection)
        if (failure := failure_in(result)) and failure.get("severity") != "warning":
            why = _FAILURES.get(str(failure.get("category")), "of an error")
            raise agent_error(
                f"the agent's turn failed because {why}",
                text.reworded(str(failure.get("title", ""))),
                failure.get("details"),
            )
        if self._stored.state.answered is None:
            await self._stored.save(answered=self._key)
        said = self.reports.transcript.summary()
        if reason == "end_turn":
            return said
        if reason in _UNFINISHED:
            raise Blocked(f"{_UNFINISHED[reason]} {said}".rstrip())
        if reason != "cancelled":
            raise agent_error("the agent stopped for a reason that is not known", reason)
        if self._denied is None:
            raise AgentError("the agent cancelled the turn without being asked to")
        raise Blocked(f"The agent stopped when it was denied: {self._denied}. {said}".rstrip())
