"""MCP's Tasks extension. Its task is creche's, under the same id, so it outlasts the server."""

from collections.abc import Awaitable, Callable
from typing import Any

import trio
from mcp import MCPError, Method, types
from mcp.server import Server, ServerRequestContext
from mcp.server.mcpserver import require_client_extension
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

import creche
from creche.integrations.mcp.caller import GLANCE, McpCaller
from creche.integrations.mcp.elicitation import shows_forms
from creche.integrations.mcp.replies import Json, clip, encodable, tool_result
from creche.integrations.mcp.task_views import TaskSnapshot, detail, iso_time, require

_EXTENSION = "io.modelcontextprotocol/tasks"
_POLL_MILLIS = 500

Connect = Callable[[ServerRequestContext[Any]], Awaitable[McpCaller]]


class _TaskParams(types.RequestParams):
    task_id: str


class _UpdateParams(_TaskParams):
    input_responses: types.InputResponses


def wants_tasks(request: ServerRequestContext[Any]) -> bool:
    capabilities = request.session.client_capabilities
    declared = (capabilities and capabilities.extensions) or {}
    return request.protocol_version in MODERN_PROTOCOL_VERSIONS and _EXTENSION in declared


async def created(caller: McpCaller, task: TaskSnapshot) -> Json:
    """The reply to a ``start_`` tool."""
    return {"resultType": "task"} | _summary(task, asking=bool(await _forms(caller, task)))


def add_to(server: Server[Any], connect: Connect) -> None:
    def add(
        name: str,
        params_type: type[_TaskParams],
        handler: Callable[[McpCaller, TaskSnapshot, Any], Awaitable[Json]],
    ) -> None:
        async def handle(request: ServerRequestContext[Any], params: _TaskParams) -> Any:
            if request.protocol_version not in MODERN_PROTOCOL_VERSIONS:
                # The methods of these names in 2025-11-25 have other shapes.
                raise MCPError(types.METHOD_NOT_FOUND, f"{name} needs protocol 2026-07-28")
            require_client_extension(request, _EXTENSION)
            caller = await connect(request)
            try:
                task = await TaskSnapshot.read(caller.session, params.task_id)
                # Any other token, such as the session's key, may name another task next time.
                if task.record.task_id == params.task_id:
                    return await handler(caller, task, params)
            except (creche.NotFound, creche.InvalidInput):
                pass
            raise MCPError(types.INVALID_PARAMS, clip(f"Task not found: {params.task_id}"))

        server.add_method(Method(name, params_type, types.Result, name_param="taskId"), handle)

    server.extensions[_EXTENSION] = {}
    add("tasks/get", _TaskParams, _get)
    add("tasks/update", _UpdateParams, _update)
    add("tasks/cancel", _TaskParams, _cancel)


async def _get(caller: McpCaller, task: TaskSnapshot, _: _TaskParams) -> Json:
    forms = await _forms(caller, task)
    reply = _summary(task, asking=bool(forms))
    if reply["status"] == "input_required":
        reply["inputRequests"] = {key: _on_the_wire(form) for key, form in forms.items()}
    elif reply["status"] == "completed":
        result = tool_result(await detail(caller, task), is_error=not task.record.has_result)
        reply["result"] = _on_the_wire(result)
    return reply


async def _update(caller: McpCaller, task: TaskSnapshot, params: _UpdateParams) -> Json:
    await caller.elicitor.receive(caller.session, task.questions, params.input_responses)
    return {}


async def _cancel(caller: McpCaller, task: TaskSnapshot, _: _TaskParams) -> Json:
    """Reply once the cancel is in the ledger. Cleanup may take longer than a client will wait."""
    session, task_id = caller.session, task.record.task_id

    async def until_recorded() -> None:
        while (await require(session, task_id)).cancel_requested_at is None:  # noqa: ASYNC110
            await trio.sleep(GLANCE)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        if task.record.supervised:  # otherwise the call itself is what asks the task's `Backing`
            nursery.start_soon(until_recorded)
        await session.cancel(task_id)
        nursery.cancel_scope.cancel()
    return {}


async def _forms(caller: McpCaller, task: TaskSnapshot) -> dict[str, types.ElicitRequest]:
    if not shows_forms(caller.request):  # MCP forbids asking for what a client has not declared
        return {}
    return await caller.elicitor.forms(caller.session, task.questions)


def _summary(task: TaskSnapshot, *, asking: bool) -> Json:
    record = task.record
    if record.active:
        status = "input_required" if asking else "working"
    else:
        # "failed" is only for errors of the protocol. A task that fails completes with `isError`.
        status = "cancelled" if record.status == "cancelled" else "completed"
    kept_until = None if record.active else record.cleanup_after
    return {
        "taskId": record.task_id,
        "status": status,
        "statusMessage": encodable(clip(task.headline)),
        "createdAt": iso_time(record.created_at),
        "lastUpdatedAt": iso_time(record.last_event_at or record.created_at),
        "ttlMs": None if kept_until is None else kept_until - record.created_at,
        "pollIntervalMs": _POLL_MILLIS,
    }


def _on_the_wire(message: types.ElicitRequest | types.CallToolResult) -> Json:
    return message.model_dump(by_alias=True, mode="json", exclude_none=True)
