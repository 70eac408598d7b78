"""Make steps of the calls that an agent makes of its model, its tools and its session.

An agent that is a tool is held in a closure, and the SDK treats models and tools by their classes,
so copies and proxies would not do. The objects' own methods are wrapped in place, once. Outside a
run of `Runner`, and inside one of its steps, a wrapper only calls what it wraps.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Unpack

import agents
from agents.sandbox import SandboxAgent

import creche
from creche.integrations._model_steps import (
    StepLimits,
    charge_tokens,
    emit_text,
    note_no_usage,
    price_of,
)


class StepScope(NamedTuple):
    ctx: creche.Context[Any]
    #: The value of the run's first step, which is the same in a replay even if its input is not.
    tag: asyncio.Task[str]
    #: Gives a context manager to put around a wait or a step, so the task can be unloaded there.
    held_up: Callable[[], contextlib.AbstractContextManager[None]]
    #: For the steps of its models.
    limits: StepLimits
    emit: bool
    #: The calls of the agent tools that it is inside.
    path: tuple[str, ...] = ()

    async def named(self, name: str, *parts: object) -> str:
        """With this run's tag in its name, a call is never given the outcome of another run's."""
        which = repr([await asyncio.shield(self.tag), self.path, parts])
        return f"{name} [{hashlib.sha256(which.encode()).hexdigest()[:12]}]"


def begin(ctx: creche.Context[Any], *inputs: object, limits: StepLimits, emit: bool) -> StepScope:
    """``inputs`` tell the run apart from others in a replay."""
    held_up = ctx.begin_library_run()
    tag = asyncio.create_task(ctx.step("run", _new_tag, *inputs))
    return StepScope(ctx, tag, held_up, limits, emit)


def _new_tag(*_: object) -> str:
    return uuid.uuid4().hex


_scope: ContextVar[StepScope | None] = ContextVar("creche_openai_agents", default=None)

_WRAPPED = "_creche_wrapped"
#: The attribute in which a stream's error keeps the events that came before it. The SDK looks at
#: those to decide on a retry.
_EVENTS = "events_before"
#: Where the SDK keeps a model's decision on an event.
_CONTROL = "_agents_control"
#: Where the SDK keeps the usage of a reply that failed or was cut short.
_FAILED_USAGE = "_terminal_usage"
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "error")
_NOT_RECORDED = (agents.ComputerTool, agents.ApplyPatchTool, agents.LocalShellTool)


@contextlib.contextmanager
def within(scope: StepScope | None) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def prepare(agent: agents.Agent[Any]) -> None:
    """Its tools and handoffs are prepared at each turn, since they can change during a run."""
    if isinstance(agent, SandboxAgent):
        raise creche.InvalidInput(
            f"the agent {agent.name!r} has a sandbox, which a replay cannot give back; "
            "run it with the SDK's own Runner, inside a step"
        )
    _prepare_model(agent.model)
    _wrap(agent, "get_all_tools", functools.partial(_get_all_tools, agent))


def prepare_config(config: agents.RunConfig) -> None:
    _prepare_model(config.model)
    if not _is_wrapped(get_model := config.model_provider.get_model):
        wrapper = functools.wraps(get_model)(lambda *a, **k: _prepare_model(get_model(*a, **k)))
        _install(config.model_provider, "get_model", wrapper)


def prepare_session(session: object) -> None:
    if hasattr(session, "run_compaction"):
        raise creche.InvalidInput(
            "a replay would compact this session again; pass the session that it wraps"
        )
    if session is not None:
        in_memory = str(getattr(session, "db_path", None)) == ":memory:"
        for method in ("get_items", "add_items", "pop_item", "clear_session"):
            around = functools.partial(_call_session, method)
            if in_memory and method != "get_items":
                around = functools.partial(_change_in_memory, method, set())
            _wrap(session, method, around)


def _prepare_model(model: Any) -> Any:
    if isinstance(model, agents.Model):
        _wrap(model, "get_response", functools.partial(_call_model, model))
        if not _is_wrapped(stream := model.stream_response):

            @functools.wraps(stream)
            def stream_response(*args: Any, **options: Any) -> AsyncIterator[Any]:
                if (scope := _scope.get()) is None:
                    return stream(*args, **options)
                return _stream_model(model, scope, stream, *args, **options)

            _install(model, "stream_response", stream_response)
    return model


def _prepare_tool(tool: Any) -> None:
    if isinstance(tool, agents.FunctionTool | agents.CustomTool):
        # This is inside the SDK's handling of errors, so a step records the error itself.
        owner: object = tool.on_invoke_tool
        name = "_invoke_tool_impl"
        if not hasattr(owner, name):
            owner, name = tool, "on_invoke_tool"
        if (agent := getattr(tool, "_agent_instance", None)) is None:
            return _wrap(owner, name, functools.partial(_call_tool, tool.name))
        prepare(agent)
        held = inspect.getclosurevars(inspect.unwrap(getattr(owner, name))).nonlocals
        prepare_session(held.get("session"))
        if config := tool._resolve_agent_tool_run_config(None):  # type: ignore[union-attr,misc]
            prepare_config(config)
        return _wrap(owner, name, _call_agent)
    if isinstance(tool, _NOT_RECORDED) or (isinstance(tool, agents.ShellTool) and tool.executor):
        raise creche.InvalidInput(
            f"a replay would repeat the calls of a {type(tool).__name__}; "
            "give the agent a function tool that does its work"
        )
    return None


def _is_wrapped(fn: object) -> bool:
    return getattr(fn, _WRAPPED, None) is fn


def _install(owner: object, name: str, wrapper: object) -> None:
    setattr(wrapper, _WRAPPED, wrapper)
    object.__setattr__(owner, name, wrapper)


def _wrap(owner: object, name: str, around: Callable[..., Awaitable[Any]]) -> None:
    """In a run, a call of the method becomes ``around(scope, method, *args, **options)``."""
    if _is_wrapped(inner := getattr(owner, name)):
        return

    @functools.wraps(inner)
    async def wrapper(*args: Any, **options: Any) -> Any:
        if (scope := _scope.get()) is None:
            return await _awaited(inner(*args, **options))
        return await around(scope, inner, *args, **options)

    _install(owner, name, wrapper)


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def _step(
    scope: StepScope,
    name: str,
    call: Callable[[], Any],
    *inputs: object,
    **limits: Unpack[StepLimits],
) -> Any:
    async def run(*_: object) -> Any:
        with within(None):
            return await _awaited(call())

    with scope.held_up():
        return await scope.ctx.step(await scope.named(name), run, *inputs, **limits)


async def _get_all_tools(
    agent: Any, scope: StepScope, inner: Any, *args: Any, **options: Any
) -> Any:
    for handoff in agent.handoffs:
        if isinstance(handoff, agents.Handoff):
            _wrap(handoff, "on_invoke_handoff", _hand_off)
        else:
            prepare(handoff)
    tools = await inner(*args, **options)
    for tool in tools:
        _prepare_tool(tool)
    return tools


async def _hand_off(scope: StepScope, inner: Any, *args: Any, **options: Any) -> Any:
    prepare(agent := await inner(*args, **options))
    return agent


async def _call_session(
    method: str, scope: StepScope, inner: Any, *args: Any, **options: Any
) -> Any:
    return await _step(scope, f"session {method}", lambda: inner(*args, **options))


async def _change_in_memory(
    method: str, made: set[str], scope: StepScope, inner: Any, *args: Any, **options: Any
) -> Any:
    """Such a session is empty after a restart, so a replay makes the changes that it lacks."""

    async def change(which: str) -> tuple[str, Any]:
        value = await inner(*args, **options)
        made.add(which)
        return which, value

    which, value = await _step(scope, f"session {method}", lambda: change(_new_tag()))
    if which not in made:
        with within(None):
            await change(which)
    return value


async def _call_tool(name: str, scope: StepScope, inner: Any, context: Any, arguments: str) -> Any:
    async def call() -> Any:
        # The tool has had its effect, so it must not seem to fail. The model gets text in any case.
        value = await _awaited(inner(context, arguments))
        return value if isinstance(value, str) or creche.is_storable(value) else str(value)

    # A tool that is annotated to take a plain `RunContextWrapper` is given no name and no id.
    name, call_id = getattr(context, "tool_name", name), getattr(context, "tool_call_id", None)
    return await _step(scope, f"tool {name}", call, call_id, arguments)


async def _call_agent(scope: StepScope, inner: Any, context: Any, arguments: str) -> Any:
    """Call an agent that is a tool, outside any step.

    Its own run is then replayed call by call, so its usage is counted and it can ask for approval.
    """
    with within(scope._replace(path=(*scope.path, context.tool_call_id))):
        return await inner(context, arguments)


def _request(
    system_instructions: object, input: object, model_settings: Any, *_: object, **__: object
) -> tuple[list[object], agents.ModelSettings]:
    """What a model is asked, and with which settings."""
    return [system_instructions, input], model_settings


async def _call_model(
    model: agents.Model, scope: StepScope, inner: Any, *args: Any, **options: Any
) -> Any:
    request, settings = _request(*args, **options)

    async def call() -> Any:
        try:
            response = await inner(*args, **options)
        except Exception as error:
            await _charge(model, settings, scope, getattr(error, _FAILED_USAGE, None))
            raise
        await _charge(model, settings, scope, response.usage, replied=True)
        return response

    return await _step(scope, "model", call, *request, **scope.limits)


async def _charge(
    model: agents.Model,
    settings: agents.ModelSettings,
    scope: StepScope,
    used: Any,
    *,
    replied: bool = False,
) -> None:
    if used is not None and (used.total_tokens or used.input_tokens or used.output_tokens):
        counts, cache = (used.input_tokens, used.output_tokens), used.input_tokens_details
        usd = price_of(
            getattr(model, "model", None),
            *counts,
            url=getattr(getattr(model, "_client", model), "base_url", None),
            tier=(settings.extra_args or {}).get("service_tier"),
            cache_read=getattr(cache, "cached_tokens", None),
            cache_write=getattr(cache, "cache_write_tokens", None),
        )
        await charge_tokens(scope.ctx, *counts, total=used.total_tokens, usd=usd)
    elif replied:
        await note_no_usage(scope.ctx, getattr(model, "model", None))


async def _stream_model(
    model: agents.Model, scope: StepScope, inner: Any, *args: Any, **options: Any
) -> AsyncIterator[Any]:
    """Give the events as they come, but the last only once all are committed."""
    live: asyncio.Queue[Any] = asyncio.Queue()
    given = 0
    request, settings = _request(*args, **options)
    if settings.include_usage is None:
        # Unless it is asked to, a provider other than OpenAI streams no usage.
        settings = dataclasses.replace(settings, include_usage=True)

    async def read() -> list[Any]:
        events, ending, used = [], False, None
        if "model_settings" in options:
            stream = inner(*args, **options | {"model_settings": settings})
        else:
            stream = inner(*request, settings, *args[3:], **options)
        try:
            async for event in stream:
                events.append((event, getattr(event, _CONTROL, None)))
                if not (ending := ending or event.type in _LAST_EVENTS):
                    live.put_nowait(event)
                if event.type == "response.output_text.delta" and scope.emit:
                    await emit_text(scope.ctx, event.delta)
                elif event.type in _LAST_EVENTS and hasattr(event, "response"):
                    used = event.response.usage
                    await _charge(model, settings, scope, used, replied=True)
        except Exception as error:
            if used is None:
                used = getattr(error, _FAILED_USAGE, None)
                await _charge(model, settings, scope, used, replied=bool(events))
            setattr(error, _EVENTS, events)
            raise
        finally:
            if hasattr(stream, "aclose"):
                await stream.aclose()
        return events

    step = asyncio.create_task(_step(scope, "model stream", read, *request, **scope.limits))
    step.add_done_callback(lambda _: live.put_nowait(None))
    try:
        while (event := await live.get()) is not None:
            given += 1
            yield event
    finally:
        step.cancel()
        await asyncio.gather(step, return_exceptions=True)
    error = step.exception()
    for event, control in (getattr(error, _EVENTS, []) if error else step.result())[given:]:
        if control is not None:
            object.__setattr__(event, _CONTROL, control)
        yield event
    if error:
        raise error
