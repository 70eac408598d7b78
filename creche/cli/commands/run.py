"""``creche run`` and ``creche acp``: one task, in the foreground."""

import os
import re
import secrets
import select
import shlex
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Annotated

import attrs
import trio
from cyclopts import Parameter

import creche
from creche.actors import threads
from creche.cli.invocation import Cli, Invocation
from creche.cli.options import seconds
from creche.cli.terminal import heeded, say, warn
from creche.model.enums import Runtime, Scope, Status, TerminalOutcome, Word
from creche.supervisors.commands.pipes import Stream
from creche.supervisors.nurseries import open_plain_nursery

#: The system owner of the tasks that these commands start.
OWNER = "cli"
# The command has a session of its own, so the terminal sends it none of these.
_FROM_TERMINAL = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
TIMED_OUT = 124  # as timeout(1) has it
_SIGNALLED = 128


async def run(*command: str, label: str | None = None, timeout: str | None = None, cli: Cli) -> int:
    """Run a command as a task, pass its output on, and exit with its code.

    Args:
        command: The program and its arguments, after `--`. No shell reads them.
        label: A title for lists.
        timeout: Stop it after this long: seconds, or as in 90s, 5m, 2h.
    """
    _require(command)
    exit_code: int | None = None

    async def work(ctx: creche.Context[None]) -> None:
        nonlocal exit_code
        try:
            await creche.run_command(ctx, command, stdin=None, on_output=_pass_on, show_output=True)
        except creche.CommandFailed as error:
            exit_code = error.exit_code if error.exit_code > 0 else _SIGNALLED - error.exit_code
            raise
        except creche.CommandNotStarted as error:
            exit_code = error.exit_code
            warn(f"Cannot run the command: {error}")
            raise
        except BrokenPipeError:
            exit_code = _SIGNALLED + signal.SIGPIPE
            raise
        exit_code = 0

    record, stopped = await _attend(cli, Runtime.CLI, work, shlex.join(command), label, timeout)
    if stopped:
        return stopped
    if exit_code is None:
        # The task failed for some reason other than the command's exit, so say what it was.
        raise failure(record)
    return exit_code


class ToolKind(Word):
    """What an agent may ask to do, in the protocol's words, or all of it."""

    READ = "read"
    EDIT = "edit"
    DELETE = "delete"
    MOVE = "move"
    SEARCH = "search"
    EXECUTE = "execute"
    THINK = "think"
    FETCH = "fetch"
    SWITCH_MODE = "switch_mode"
    OTHER = "other"
    ALL = "all"


async def acp(
    *command: str,
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True)],
    allow: Sequence[str] = (),
    mode: str | None = None,
    label: str | None = None,
    timeout: str | None = None,
    cli: Cli,
) -> int:
    """Give an ACP agent one prompt, as a task, and print its answer.

    Args:
        command: The agent's program and the arguments that put it in ACP mode, after `--`.
        prompt: What to ask of it.
        allow: Grant its requests of this kind, such as read, edit, execute or all. Repeatable.
        mode: One of the agent's own modes, which decides what it asks about.
        label: A title for lists.
        timeout: Stop it after this long: seconds, or as in 90s, 5m, 2h.
    """
    _require(command)
    if not prompt.strip():
        raise creche.InvalidInput("--prompt must not be blank")
    allowed = {ToolKind(kind) for kinds in allow for kind in kinds.split(",")}
    answer = ""

    async def decide(request: creche.PermissionRequest) -> bool:
        if ToolKind.ALL not in allowed and request.kind not in allowed:
            warn(f"Denied, for want of --allow {request.kind}: {request.title}")
            return False
        if all(option.kind != "allow_once" for option in request.options):
            warn(f"Denied, since the agent offers no way to allow it just once: {request.title}")
            return False
        warn(f"Allowed: {request.title}")
        return True

    async def work(ctx: creche.Context[None]) -> str:
        nonlocal answer
        answer = await creche.prompt_agent(ctx, command, prompt, mode=mode, on_permission=decide)
        return answer

    record, stopped = await _attend(cli, Runtime.ACP, work, prompt, label, timeout)
    if stopped:
        return stopped
    if record.status is not Status.SUCCEEDED or record.terminal_outcome is TerminalOutcome.BLOCKED:
        raise failure(record)
    say(*answer.splitlines())
    return 0


async def _attend(
    cli: Invocation,
    runtime: Runtime,
    work: Callable[[creche.Context[None]], Awaitable[str | None]],
    description: str,
    label: str | None,
    timeout: str | None,
) -> tuple[creche.TaskRecord, int | None]:
    """Run ``work`` as a task. Gives its final record and, if it was stopped, the exit code."""
    limit = None if timeout is None else seconds(timeout, "--timeout")
    # The work needs this process's terminal, directory and variables. Under a name that no other
    # host has, no other can claim it, now or after a crash.
    definition = creche.task(name=f"{runtime}-{secrets.token_hex(8)}", runtime=runtime)(work)
    received: list[signal.Signals] = []
    interrupted = trio.Event()

    async def listen(signals: AsyncIterator[int]) -> None:
        async for number in signals:
            received.append(signal.Signals(number))
            interrupted.set()

    async def cancel_if_interrupted(handle: creche.TaskHandle[object]) -> None:
        await interrupted.wait()
        await handle.cancel(reason=f"Interrupted by {received[0].name}.")

    with trio.open_signal_receiver(signal.SIGTERM, *heeded(*_FROM_TERMINAL)) as signals:
        async with open_plain_nursery() as listening:
            listening.start_soon(listen, signals)
            async with cli.open_host(tasks=[definition]) as host, open_plain_nursery() as nursery:
                if received:
                    raise KeyboardInterrupt
                handle = await host.system(OWNER).spawn(
                    definition(), label=label, task=description, timeout=limit
                )
                nursery.start_soon(cancel_if_interrupted, handle)
                record = await handle.wait()
                nursery.cancel_scope.cancel()
            listening.cancel_scope.cancel()

    if record.status not in (Status.TIMED_OUT, Status.CANCELLED):
        return record, None
    if received:
        return record, _SIGNALLED + received[0]
    warn(f"Task {record.short_id} ended {record.status}: {record.error}")
    return record, TIMED_OUT if record.status is Status.TIMED_OUT else _SIGNALLED + signal.SIGTERM


async def _pass_on(stream: Stream, data: bytes) -> None:
    # A reader that stalls, such as a pager, must hold up neither a cancel nor the exit.
    descriptor = getattr(sys, stream).fileno()
    await threads.run_abandonable(lambda: _write_all(descriptor, data))


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # whoever shares the descriptor has made it non-blocking
            select.select([], [descriptor], [])


def _require(command: Sequence[str]) -> None:
    if not command or not command[0]:
        raise creche.InvalidInput("name the program after --")


def failure(record: creche.TaskRecord) -> creche.TaskFailed:
    """An error that says how the task ended, with the details that a session is not shown."""
    return creche.TaskFailed(attrs.evolve(record, reason=None))


def is_foreground(task: creche.TaskRecord) -> bool:
    """Whether ``creche run`` or ``acp`` started it, so that no other host has its definition."""
    named = re.fullmatch(f"{task.runtime}-[0-9a-f]{{16}}", task.definition or "")
    return task.owner == (Scope.SYSTEM, OWNER) and named is not None
