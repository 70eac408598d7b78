"""What a task's body is given."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar, TypeVarTuple, Unpack, overload

import trio

from creche.actors.asyncio_bridge.either_loop import current_body, either_loop
from creche.model import amounts, validation
from creche.model.errors import InvalidInput
from creche.model.journal import CHARGE, CHILD, SIGNAL, SLEEP, STEP, TAKE
from creche.model.settings import Retry
from creche.model.values.codec import codec_for
from creche.model.values.signature import result_codec
from creche.storage import artifacts
from creche.supervisors.body import charges, children, remote_children, steps, waits
from creche.supervisors.body.emitter import Emitter
from creche.supervisors.body.run import Run
from creche.supervisors.body.runtime_support import Supervision
from creche.supervisors.definitions import Call
from creche.supervisors.handles import TaskHandle
from creche.supervisors.spawn import Spawner, SpawnOptions

if TYPE_CHECKING:
    import typing_extensions

    # A bare `Context` asks nothing of the deps. Before 3.13, only type checkers know of defaults.
    Deps_co = typing_extensions.TypeVar("Deps_co", covariant=True, default=object)
else:
    Deps_co = TypeVar("Deps_co", covariant=True)

T = TypeVar("T")
Args = TypeVarTuple("Args")


class StepOptions(TypedDict, total=False):
    #: The type of its value, in place of the return annotation of its function.
    returns: object
    #: Try it again after it raises. The count and the pause outlive a restart.
    retry: Retry | None
    #: Seconds that each try may take, after which it raises `TimeoutError`.
    timeout: float | None
    #: Call a plain function on a worker thread.
    thread: bool
    #: Never run it again once it may have had its effect. It raises `StepInterrupted` instead.
    once: bool
    #: It has no effect but other steps. Those are held in its place, and can then be unloaded.
    reentrant: bool
    #: The name of one of the host's rates. Each try waits for its turn in it.
    rate: str | None
    #: Amounts to set aside before each try, so that steps at once cannot overspend a budget.
    reserve: Mapping[str, amounts.Number] | None


class Context(Generic[Deps_co]):
    """A task's link to its host.

    Steps, spawns, sleeps and waits are journalled. When the task is resumed or retried, each gives
    or raises what it did before, in the same order. None of them fails for a passing storage
    error: they wait it out.
    """

    __slots__ = ("__weakref__", "_deps", "_run", "_spawner")

    def __init__(self, run: Run, spawner: Spawner, deps: Deps_co) -> None:
        self._run = run
        self._spawner = spawner
        self._deps = deps

    @property
    def deps(self) -> Deps_co:
        """What the host passed to ``open_host``."""
        return self._deps

    @property
    def task_id(self) -> str:
        return self._run.task.task_id

    @property
    def attempt(self) -> int:
        """1 at first, and one more after each retry or crash."""
        return self._run.task.attempt

    @property
    def remote(self) -> bool:
        """Whether it runs in a remote lane, where some calls are refused."""
        return bool(self._run.task.remote)

    @property
    def due_at(self) -> int | None:
        """For a run of a cron job, the time that it was due, in epoch milliseconds."""
        return self._run.task.due_at

    @property
    def idempotency_key(self) -> str:
        """Inside a step: a UUID that is its own, and the same on every try and replay of it."""
        return steps.idempotency_key(self._run)

    @property
    def suspending(self) -> bool:
        """Whether the body is being cancelled only to go on later, as it is unloaded or moved.

        Cleanup that is for the task's real end should do nothing then. If a task that has asked
        this is cancelled or times out while it is unloaded, it is loaded to run that cleanup.
        """
        suspending = self._run.replay.suspending
        self._run.actor.cleans_up |= suspending
        return suspending

    @property
    def artifacts(self) -> Path:
        """A private directory. Resumes and retries share it, and it goes with the task."""
        run = self._local("artifacts")
        with run.registry.ledger.explained():
            return artifacts.make(run.registry.ledger, run.actor.record)

    def begin_library_run(self) -> Callable[[], AbstractContextManager[None]]:
        """For a library whose own asyncio tasks would keep a parked task from being unloaded.

        Call this where the body enters the library, and put a block of what it gives around each
        wait that holds up the whole run. In that block, the tasks between the two places count as
        parked, as do those that the run has started and that wait for an event or a queue. In a
        trio body it does nothing.
        """
        return self._run.replay.branches.begin_library_run()

    def settling(self) -> AbstractContextManager[trio.CancelScope]:
        """A shielded scope for cleanup, which ends with the settlement grace.

        An asyncio body is cancelled only once, so there this does nothing.
        """
        if not trio.lowlevel.in_trio_task():
            return contextlib.nullcontext(trio.CancelScope())
        return self._run.actor.grace.settling()

    @either_loop
    async def progress(self, text: str) -> None:
        """Record what the task is doing, and reset its idle timeout."""
        run, said = self._run, validation.prose(text, "progress")
        # A step that is replayed is not entered, so what it reports is always new.
        replayed = run.replay.repeats and run.actor.slot.path is None
        await trio.lowlevel.checkpoint_if_cancelled()
        await run.replay.journal.progress(said, replayed=replayed)

    async def emit(self, value: object) -> None:
        """Add a value to the task's stream. It is durable by the time that its step or task is.

        A replay emits nothing twice. This waits only if the disk has fallen far behind.
        """
        run = self._local("emit")
        await self._observe(self._post_or_emit(run, value), "emit", "", run, value)

    async def _post_or_emit(self, run: Run, value: object) -> None:
        body, emitter = current_body.get(), run.emitter
        own: object = run.replay.branches
        if not (
            body is not None
            and emitter is not None
            and body is own
            and not trio.lowlevel.in_trio_task()
            and await emitter.post(body, value, run.innermost_try())
        ):
            await self._emit(run, value)

    @either_loop
    async def _emit(self, run: Run, value: object) -> None:
        if run.emitter is None:
            run.emitter = Emitter(run.registry, run.actor)
        await run.emitter.emit(value, run.innermost_try())

    @either_loop
    async def charge(self, /, **spent: amounts.Number) -> None:
        """Count what was spent, in any units, against this task and all its ancestors.

        It returns once that is durable, and is not cancelled: the money is gone either way. A
        replay charges nothing again, but a step that runs twice is charged twice.
        """
        run, checked = self._run, amounts.checked(spent, "the charge")
        if (inside := run.innermost_try()) is not None:
            await self._observe(charges.in_step(inside, checked), "spend", "", run, checked)
        else:
            spending = self._observe(charges.in_body(run, checked), "spend", "", run, checked)
            await self._observe(spending, CHARGE, "", checked)

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        **options: Unpack[StepOptions],
    ) -> T: ...
    @overload
    async def step(
        self, name: str, fn: Callable[[*Args], T], /, *args: *Args, **options: Unpack[StepOptions]
    ) -> T: ...
    @either_loop
    async def step(
        self, name: str, fn: Callable[[*Args], Any], /, *args: *Args, **options: Unpack[StepOptions]
    ) -> Any:
        """Call ``fn(*args)`` and record what it returns or raises; or replay that.

        A step that returned is recorded even if the task is being cancelled. One that a crash or
        a stop cut off runs again, unless it is ``once``. Concurrent branches may share a name if
        their inputs differ.
        """
        if not callable(fn):
            if inspect.iscoroutine(fn):
                fn.close()
            name = name if isinstance(name, str) else "name"
            raise InvalidInput(f"write ctx.step({name!r}, fn, *args), not ctx.step({name!r}, fn())")
        name = validation.name(name, "a step's name")
        if options:
            _check(options, fn)
        if "returns" in options:
            codec = codec_for(options["returns"], getattr(fn, "__module__", None) or "builtins")
        else:
            codec = result_codec(fn)
        step = steps.Step(
            self._run,
            name,
            fn,
            args,
            codec,
            retry=options.get("retry"),
            timeout=validation.time_limit(options.get("timeout"), "timeout"),
            thread=options.get("thread", False),
            once=options.get("once", False),
            reentrant=options.get("reentrant", False),
            rate=self._rate(options.get("rate")),
            reserve=self._reserve(options.get("reserve")),
        )
        return await self._observe(step.perform(), STEP, name, fn, args)

    @either_loop
    async def recall(self, prefix: str) -> list[tuple[str, Any]]:
        """The name and value of each step of earlier runs whose name begins with ``prefix``.

        It is for a framework that restores its own state, and then skips the work that led there.
        The replay no longer waits for these steps, or keeps their order. They come oldest first,
        those inside other steps too, and only if they returned. Give them ``returns=Any``.
        """
        if not isinstance(prefix, str):
            raise InvalidInput(f"prefix must be a string, not {type(prefix).__name__}")
        codec, subject = codec_for(Any), f"the value of a step whose name begins with {prefix!r}"
        recalling = self._run.replay.recall(prefix, lambda text: codec.decode(text, subject))
        return await self._observe(recalling, "recall", prefix)

    @either_loop
    async def spawn(
        self,
        call: Call[Deps_co, T] | Call[None, T],
        *,
        detach: bool = False,
        **options: Unpack[SpawnOptions],
    ) -> TaskHandle[T]:
        """Start a child, in this task's session and flow. A replay gives the same child.

        The child is silent by default. This task ends only after it, and cancels it by failing,
        timing out or being cancelled. With ``detach``, it is a task of the session like any other.
        """
        spawn = remote_children.spawn if self._run.task.remote else children.spawn
        spawning = spawn(self._run, self._spawner, call, options, detach=detach)
        return await self._observe(spawning, CHILD, "", call, options)

    @either_loop
    async def sleep(self, name: str, seconds: float) -> None:
        """Sleep by the wall clock, without a lane slot. A replay keeps the first deadline."""
        seconds = validation.duration(seconds, "seconds")
        name = validation.name(name, "name")
        await self._observe(waits.sleep(self._run, name, seconds), SLEEP, name)

    @overload
    async def wait_signal(
        self, name: str, type: type[T], *, prompt: str | None = ..., timeout: float | None = ...
    ) -> T: ...
    @overload
    async def wait_signal(
        self,
        name: str,
        type: object = ...,
        *,
        prompt: str | None = ...,
        timeout: float | None = ...,
    ) -> Any: ...
    @either_loop
    async def wait_signal(
        self, name: str, type: Any = Any, *, prompt: str | None = None, timeout: float | None = None
    ) -> Any:
        """Wait, without a lane slot, for a value of this ``type``.

        With a ``prompt`` it is a question: the prompt goes to the session as a notice, whatever
        the notify policy, and only an answer to those words is taken. Without one, it takes the
        oldest signal of this name.

        Raises:
            SignalTimeout: No signal was sent within ``timeout`` seconds of the first wait.
        """
        run, name = self._run, validation.name(name, "a signal's name")
        prompt = None if prompt is None else validation.prose(prompt, "prompt")
        limit = validation.time_limit(timeout, "timeout")
        waiting = waits.wait_signal(run, name, codec_for(type), prompt, limit)
        return await self._observe(waiting, SIGNAL, name, prompt)

    @overload
    async def take_signals(self, name: str, type: type[T]) -> list[T]: ...
    @overload
    async def take_signals(self, name: str, type: object = ...) -> list[Any]: ...
    @either_loop
    async def take_signals(self, name: str, type: Any = Any) -> list[Any]:
        """The signals of this name that have come, oldest first, without waiting for any.

        A replay gives the same ones. One that does not fit ``type`` is noted in the history.
        """
        run, name = self._run, validation.name(name, "a signal's name")
        return await self._observe(waits.take_signals(run, name, codec_for(type)), TAKE, name)

    def _rate(self, given: object) -> str | None:
        if given is None:
            return None
        known, name = self._local("step(rate=)").rates, validation.name(given, "rate")
        if name not in known:
            raise InvalidInput(
                f"this host has no rate {name!r}{', only ' if known else ''}{', '.join(known)}; "
                f"pass rates={{{name!r}: Rate(count, per=seconds)}} to open_host"
            )
        return name

    def _reserve(self, given: object) -> amounts.Amounts:
        if given is None:
            return {}
        return amounts.minus(amounts.checked(given, "the reservation"), {})

    def _observe(self, call: Awaitable[T], kind: str, name: str, *inputs: object) -> Awaitable[T]:
        return self._run.environment.observe(call, kind, name, *inputs)

    def _local(self, method: str) -> Run:
        if self._run.task.remote:
            raise InvalidInput(
                f"ctx.{method} needs the host's ledger, so it cannot be used in a remote lane; "
                "call it from a task in a local lane, and let that task spawn the remote work"
            )
        return self._run


body_context: ContextVar[Context[Any] | None] = ContextVar("creche_context", default=None)


def current_context() -> Context[Any] | None:
    """The `Context` of the task whose body or step is calling, or ``None`` outside any task.

    It is for library code that a body calls, and that cannot be passed the context. Each run
    of a body has one of its own, so a library can keep state for that run under a weak reference.
    """
    return body_context.get()


def supervision_of(ctx: Context[Any]) -> Supervision:
    """What `run_command` and `prompt_agent` need from the task that they run in."""
    return Supervision(ctx._run)


def run_of(ctx: Context[Any]) -> Run:
    """For a runtime that keeps more in the journal than its steps."""
    return ctx._run


def _check(options: StepOptions, fn: Callable[..., Any]) -> None:
    if unknown := options.keys() - StepOptions.__optional_keys__:
        raise InvalidInput(
            f"a step has no option {min(unknown)!r}; give its function keywords with "
            "functools.partial or a lambda"
        )
    if not isinstance(retry := options.get("retry"), Retry | None):
        raise InvalidInput(f"retry must be a Retry, as in retry=Retry(3); got {retry!r}")
    for flag in ("thread", "once", "reentrant"):
        if not isinstance(value := options.get(flag, False), bool):
            raise InvalidInput(f"{flag} must be True or False; got {value!r}")
    if options.get("reentrant") and any(map(options.get, ("once", "thread", "timeout"))):
        raise InvalidInput(
            "a reentrant step is begun anew after an unloading, so it cannot have once, thread "
            "or timeout; give them to the steps inside it"
        )
    if options.get("thread") and inspect.iscoroutinefunction(fn):
        raise InvalidInput("thread=True is for a plain function; an async one runs on the loop")
