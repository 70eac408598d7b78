"""The SDK's runner, resumed with the answer to a question each time that it stops for approval."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
from typing import Any, Self

import agents

import creche
from creche.integrations._model_steps import Reserve, StepLimits
from creche.integrations.openai_agents import steps

Input = str | list[agents.TResponseInputItem]

#: Options that the SDK's run state holds. They are not passed again after an approval, or they
#: would overwrite the values that the run has reached.
_IN_THE_STATE = ("context", "previous_response_id", "conversation_id")


class Runner:
    """Use it in a task's body in place of ``agents.Runner``, whose options it takes.

    ``name`` tells apart runs that begin at once with the same agent and input. Each model's step
    is charged, and has this ``rate`` and ``reserve``. With ``emit``, the text of a streamed run
    goes to the task's stream.
    """

    @staticmethod
    async def run(
        starting_agent: agents.Agent[Any],
        input: Input,
        *,
        name: str = "",
        rate: str | None = None,
        reserve: Reserve | None = None,
        **options: Any,
    ) -> agents.RunResult:
        run = _SdkRun(starting_agent, input, name, options, StepLimits(rate=rate, reserve=reserve))
        async with contextlib.aclosing(run):
            while True:
                with steps.within(run.scope):
                    result = await agents.Runner.run(starting_agent, run.input, **run.options)
                if not result.interruptions:
                    return result
                await run.ask_approval(result)

    @staticmethod
    def run_streamed(
        starting_agent: agents.Agent[Any],
        input: Input,
        *,
        name: str = "",
        rate: str | None = None,
        reserve: Reserve | None = None,
        emit: bool = True,
        **options: Any,
    ) -> StreamedRun:
        limits = StepLimits(rate=rate, reserve=reserve)
        return StreamedRun(_SdkRun(starting_agent, input, name, options, limits, emit=emit))


class StreamedRun:
    """The SDK's ``RunResultStreaming``, with a stream of events that goes on after an approval."""

    def __init__(self, run: _SdkRun) -> None:
        self._run = run
        self._result = run.stream()
        self._events: Any = self._result.stream_events()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result, name)

    def stream_events(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> agents.StreamEvent:
        while (event := await anext(self._events, None)) is None:
            if not self._result.interruptions:
                await self._run.aclose()
                raise StopAsyncIteration
            await self._run.ask_approval(self._result)
            self._result = self._run.stream()
            self._events = self._result.stream_events()
        return event  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        await self._events.aclose()
        await self._run.aclose()


class _SdkRun:
    def __init__(
        self,
        agent: agents.Agent[Any],
        input: Input,
        name: str,
        options: dict[str, Any],
        limits: StepLimits,
        *,
        emit: bool = False,
    ) -> None:
        if (ctx := creche.current_context()) is None:
            raise creche.InvalidInput(
                "this Runner is for a task's body, whose journal it uses; elsewhere use the SDK's"
            )
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise creche.InvalidInput('the SDK needs asyncio; use @task(loop="asyncio")') from None
        config = options.get("run_config") or {}
        self._owns_provider = isinstance(config, dict) and "model_provider" not in config
        config = agents.RunConfig(**config) if isinstance(config, dict) else config
        steps.prepare(agent)
        steps.prepare_config(config)
        steps.prepare_session(options.get("session"))
        # A step's own digest looks only at the ends of a long input.
        whole = json.dumps(input, default=lambda _: None, sort_keys=True)
        asked = hashlib.sha256(whole.encode()).hexdigest()
        told = agent.instructions if isinstance(agent.instructions, str) else None
        session = getattr(options.get("session"), "session_id", None)
        self.scope = steps.begin(
            ctx, name, agent.name, asked, told, session, limits=limits, emit=emit
        )
        self.agent = agent
        self.input: Input | agents.RunState[Any] = input
        self.options = {**options, "run_config": config}

    async def aclose(self) -> None:
        """The SDK closes only a provider that it has made itself."""
        if self._owns_provider:
            await self.options["run_config"].model_provider.aclose()

    def stream(self) -> agents.RunResultStreaming:
        with steps.within(self.scope):
            return agents.Runner.run_streamed(self.agent, self.input, **self.options)

    async def ask_approval(self, result: agents.RunResult | agents.RunResultStreaming) -> None:
        """Ask about all the calls that wait, at once, and get ready to go on."""
        state, calls = result.to_state(), result.interruptions
        for call, answer in zip(calls, await asyncio.gather(*map(self._ask, calls)), strict=True):
            if answer:
                state.approve(call)
            else:
                state.reject(call)
        self.input = state
        self.options = {k: v for k, v in self.options.items() if k not in _IN_THE_STATE}

    async def _ask(self, call: agents.ToolApprovalItem) -> bool:
        tool = call.qualified_name or call.name
        prompt = f"Allow {call.agent.name} to call {tool} with {call.arguments or 'no arguments'}?"
        # Calls that read alike are still two questions, which a replay must not swap.
        name = await self.scope.named("approve", call.call_id)
        return await self.scope.ctx.wait_signal(name, bool, prompt=prompt)
