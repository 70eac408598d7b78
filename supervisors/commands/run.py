"""The ``cli`` runtime: running a command inside a task."""

import re
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from creche.actors.asyncio_bridge.either_loop import call_user, either_loop
from creche.model.errors import CrecheError, InvalidInput
from creche.supervisors.body.context import Context, supervision_of
from creche.supervisors.commands.output import OutputEmitter, ProgressReporter, Tail, latest
from creche.supervisors.commands.pipes import OnOutput, Stream
from creche.supervisors.commands.process_tree import (
    Launch,
    Stdin,
    StrPath,
    describe_exit,
    open_tree,
)

#: A control sequence, with which a program colours or redraws a terminal's line.
_STYLING = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


@attrs.frozen
class CommandResult:
    """How a command ended."""

    exit_code: int
    #: The end of stdout and stderr together. A first line says so if some is missing.
    output: str


class CommandFailed(CrecheError):
    """A command's exit code was not zero. It is ``-N`` if signal N killed the command."""

    def __init__(self, exit_code: int, output: str) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code
        self.output = output
        if output.strip():
            # A note reaches the task's history, and stays out of its notice.
            self.add_note(output)

    def __str__(self) -> str:
        return f"the command {describe_exit(self.exit_code)}"


@either_loop
async def run_command(
    ctx: Context[Any],
    argv: Sequence[StrPath],
    *,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    stdin: Stdin = subprocess.DEVNULL,
    on_output: OnOutput | None = None,
    show_output: bool = False,
    emit: bool = True,
) -> CommandResult:
    """Run a command, with no shell, and report how much it has printed as progress.

    However the call ends, the command and all that it started are stopped first: TERM,
    then KILL after ``Settings.kill_grace``. If the host dies, the next host stops them.

    Args:
        argv: The program and its arguments.
        cwd: The working directory; by default the host's.
        env: The whole environment, as in ``subprocess``; by default the host's.
        stdin: An open file or descriptor, or None for the host's own. Empty by default.
        on_output: Awaited with ``"stdout"`` or ``"stderr"`` and each chunk of bytes, one call
            at a time. While it is slow the command waits; if it raises, the command is stopped.
        show_output: Report the last line of the output instead. The task's session sees progress,
            so this is for a command that prints no secret.
        emit: Add the output to the task's stream, and so to the ledger. A task in a remote lane
            has no stream.

    Raises:
        CommandFailed: The exit code was not zero.
        CommandNotStarted: The program is missing or cannot be run, or ``cwd`` is unusable.
        InvalidInput: An argument is of the wrong kind. Nothing was started.
    """
    launch = Launch.check(argv, cwd, env)
    if not (stdin is None or stdin == subprocess.DEVNULL or _is_file(stdin)):
        raise InvalidInput("stdin must be an open file, a file descriptor, or None to inherit it")
    for name, flag in (("show_output", show_output), ("emit", emit)):
        if not isinstance(flag, bool):
            raise InvalidInput(f"{name} must be True or False; got {flag!r}")
    supervision, tail = supervision_of(ctx), Tail()
    emitter, emit = OutputEmitter(ctx, tail), emit and supervision.has_stream
    progress = ProgressReporter(
        ctx, lambda: _last_line(str(tail)) if show_output else _amount(tail.size)
    )

    async def take(stream: Stream, data: bytes) -> None:
        text = tail.add(stream, data)
        if emit:
            emitter.add(text)
        progress.changed()
        if data and on_output is not None:
            await call_user(on_output, stream, data)

    async with (
        supervision.working(),
        progress.reporting(),
        emitter.reporting(),
        open_tree(ctx, launch, stdin=stdin, on_output=take) as process,
    ):
        exit_code = await process.wait()
    if exit_code != 0:
        raise CommandFailed(exit_code, str(tail))
    return CommandResult(exit_code, str(tail))


def _is_file(stdin: object) -> bool:
    return stdin >= 0 if isinstance(stdin, int) else hasattr(stdin, "fileno")


def _amount(size: int) -> str:
    return f"{size:,} byte{'s' if size > 1 else ''} of output" if size else ""


def _last_line(text: str) -> str:
    # splitlines() also splits at the carriage returns with which a progress bar redraws itself.
    lines = _STYLING.sub("", text).splitlines()
    return next(filter(None, map(latest, reversed(lines))), "")
