"""The handler that puts an agent's requests for permission to a person."""

import trio

from creche.actors.asyncio_bridge.either_loop import either_loop
from creche.model import validation
from creche.model.errors import InvalidInput, SignalTimeout
from creche.supervisors.acp.permissions import PermissionOption, PermissionRequest, first_option
from creche.supervisors.body.context import current_context


@either_loop
async def ask_permission(
    request: PermissionRequest, *, timeout: float | None = None
) -> bool | PermissionOption:
    """An ``on_permission`` that asks the task's session a yes-or-no question, with the whole call.

    The question's name is ``permission``. No answer within ``timeout`` seconds is a no.
    """
    limit = validation.time_limit(timeout, "timeout")
    if (ctx := current_context()) is None or not isinstance(request, PermissionRequest):
        raise InvalidInput("pass ask_permission to an agent, as on_permission=ask_permission")
    if (allow := first_option(request, "allow_once", "allow_always")) is None:
        return False
    words = "Allow this once?" if allow.kind == "allow_once" else "Allow this, and always?"
    # A large diff takes long to work out.
    call = await trio.to_thread.run_sync(request.describe, abandon_on_cancel=True)
    try:
        allowed = await ctx.wait_signal(
            "permission", bool, prompt=f"{words}\n{call}", timeout=limit
        )
    except SignalTimeout:
        return False
    return allow if allowed else False
