"""``wait_for_task``: report progress, and put questions to the person, until there is news."""

import itertools
from collections.abc import Hashable

import trio
from mcp import MCPError, types
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

import creche
from creche.integrations.mcp.caller import GLANCE, McpCaller
from creche.integrations.mcp.elicitation import shows_forms
from creche.integrations.mcp.replies import BATCH, Json
from creche.integrations.mcp.task_views import TaskSnapshot, detail

# Rounds of forms in one call. The SDKs' clients fail a call that takes more than 10.
_ROUNDS = 5


async def wait_for_task(
    caller: McpCaller, token: str, seconds: float, *, ask_again: bool
) -> Json | types.InputRequiredResult:
    session, elicitor, request = caller.session, caller.elicitor, caller.request
    handle = await session.handle(token)
    task = await TaskSnapshot.read(session, handle.id)
    # Since 2026-07-28 a server sends no requests. It replies with its forms, and the client
    # repeats the call with the responses.
    repeats_call = request.protocol_version in MODERN_PROTOCOL_VERSIONS
    params = types.CallToolRequestParams.model_validate(request.params)
    rounds = len(params.request_state or "")  # one stroke for each
    elicits = shows_forms(request) and (repeats_call or request.session.can_send_request)
    elicits = elicits and not caller.allow_answers
    if elicits and params.input_responses:
        await elicitor.receive(session, task.questions, params.input_responses)
        task = await TaskSnapshot.read(session, handle.id)
    if ask_again and not rounds:
        elicitor.ask_again(task.questions)
    deadline = trio.current_time() + seconds
    while task.record.active:
        await caller.report(task.headline)
        forms = await elicitor.forms(session, task.questions) if elicits else {}
        if forms:
            if rounds >= _ROUNDS:
                break
            rounds += 1
            if repeats_call:
                return types.InputRequiredResult(
                    input_requests=dict(itertools.islice(forms.items(), BATCH)),
                    request_state="|" * rounds,
                )
            await _elicit(caller, handle.id, *next(iter(forms.items())))
        elif await _needs_the_model(caller, task) or trio.current_time() >= deadline:
            break
        else:
            with trio.move_on_at(min(deadline, trio.current_time() + GLANCE)):
                await handle.wait()
        task = await TaskSnapshot.read(session, handle.id)
    return await detail(caller, task)


async def _needs_the_model(caller: McpCaller, task: TaskSnapshot) -> bool:
    """The model hears once of what only the user can settle, and may then wait for them."""
    task_id = task.record.task_id
    matters: list[Hashable] = [question.id for question in task.questions]
    if task.held_by is creche.Waiting.PAUSE:
        matters.append((task_id, task.record.paused_at))
    elif task.held_by is creche.Waiting.BUDGET:
        matters.append((task_id, *(await caller.session.budget(task_id)).items()))
    return caller.told.any_new(matters) or any(
        caller.allow_answers or question.prompt is None for question in task.questions
    )


async def _elicit(caller: McpCaller, task_id: str, key: str, form: types.ElicitRequest) -> None:
    """Show a form until the person responds, or its question closes some other way."""
    response: types.ElicitResult | None = None

    async def show() -> None:
        nonlocal response
        assert isinstance(form.params, types.ElicitRequestFormParams)
        try:
            response = await caller.request.session.elicit_form(
                form.params.message, form.params.requested_schema, caller.request.request_id
            )
        except (MCPError, ValidationError):  # the client could not show it
            response = types.ElicitResult(action="cancel")
        nursery.cancel_scope.cancel()

    async def questions() -> list[creche.Question]:
        return (await TaskSnapshot.read(caller.session, task_id)).questions

    async with trio.open_nursery() as nursery:
        nursery.start_soon(show)
        while key in await caller.elicitor.forms(caller.session, await questions()):  # noqa: ASYNC110
            await trio.sleep(GLANCE)
        nursery.cancel_scope.cancel()
    if response is not None:
        await caller.elicitor.receive(caller.session, await questions(), {key: response})
