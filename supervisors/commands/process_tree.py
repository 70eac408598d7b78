"""The one way to start a process for a task: tracked in the ledger, and always stopped."""

from __future__ import annotations

import errno
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import IO, Any, TypeAlias

import attrs
import trio

from creche.actors.processes.scan import MARKERS_VARIABLE, off_loop
from creche.actors.processes.stop import stop_trees
from creche.model.errors import CrecheError, InvalidInput
from creche.model.processes import ProcessTree
from creche.storage.process_identity import birth_of
from creche.supervisors.body.context import Context, supervision_of
from creche.supervisors.commands.pipes import OnOutput, Pipes
from creche.supervisors.commands.trace_variables import with_trace
from creche.supervisors.nurseries import open_plain_nursery

StrPath: TypeAlias = str | os.PathLike[str]
Stdin: TypeAlias = int | IO[Any] | None


class CommandNotStarted(CrecheError):
    """A program could not be started.

    ``exit_code`` is what a shell would give: 127 if the program is missing, else 126.
    """

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message, exit_code)
        self.exit_code = exit_code

    def __str__(self) -> str:
        return str(self.args[0])


def describe_exit(exit_code: int) -> str:
    """Complete the sentence "The process ..."."""
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    try:
        return f"was killed by {signal.Signals(-exit_code).name}"
    except ValueError:
        return f"was killed by signal {-exit_code}"


@attrs.frozen
class Launch:
    """What to run, checked before anything is written or started."""

    argv: list[str]
    cwd: str | None
    env: dict[str, str]

    @classmethod
    def check(
        cls, argv: Sequence[StrPath], cwd: StrPath | None, env: Mapping[str, str] | None
    ) -> Launch:
        if isinstance(argv, str | bytes) or not isinstance(argv, Sequence):
            raise InvalidInput(
                f"a command is a list of words, such as ['ls', '-l'], not a {type(argv).__name__};"
                " split a string with shlex.split(), or give it to a shell as ['sh', '-c', text]"
            )
        words = [_os_text(word, f"word {n} of the command") for n, word in enumerate(argv, 1)]
        if not words or not words[0]:
            raise InvalidInput("the command is empty: its first word must name a program")
        if not isinstance(env, Mapping | None):
            raise InvalidInput(f"env must map names to values, and not be a {type(env).__name__}")
        if env is None:
            # A process can inherit a variable with no name, but cannot pass it on.
            env = {name: value for name, value in os.environ.items() if name}
        variables = {}
        for name, value in env.items():
            if not _os_text(name, "a name in env") or "=" in name:
                raise InvalidInput("a name in env is empty or holds '='")
            variables[name] = _os_text(value, f"env[{name!r}]")
        return cls(words, None if cwd is None else _os_text(cwd, "cwd"), variables)

    async def start(self, marker: str, stdin: Stdin) -> trio.Process:
        # If this host is itself a task's command, that task must still find what we start.
        markers = [*os.environ.get(MARKERS_VARIABLE, "").split(), marker]
        try:
            return await trio.lowlevel.open_process(
                self.argv,
                cwd=self.cwd,
                env={**with_trace(self.env), MARKERS_VARIABLE: " ".join(markers)},
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise self._explain(error) from error
        except RuntimeError as error:  # trio starts it from a thread, and the system had none
            raise self._explain(OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))) from error

    def _explain(self, error: OSError) -> CommandNotStarted:
        # Paths go on a second line, since the first line is sent to the session in a notice.
        if self.cwd is not None and error.filename == self.cwd:
            cause = f"the working directory cannot be entered ({error.strerror})"
            return CommandNotStarted(f"{cause}:\n{self.cwd!r}", 126)
        if isinstance(error, FileNotFoundError):
            return CommandNotStarted(f"the program was not found:\n{self.argv[0]!r}", 127)
        cause = f"the program cannot be run ({error.strerror})"
        return CommandNotStarted(f"{cause}:\n{self.argv[0]!r}", 126)


def _os_text(value: object, what: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise InvalidInput(f"{what} must be a str or a path, not {type(text).__name__}")
    with suppress(UnicodeEncodeError):
        if b"\0" not in os.fsencode(text):
            return text
    raise InvalidInput(f"{what} holds a NUL or a lone surrogate, which no program can be given")


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_tree(
    ctx: Context[Any],
    launch: Launch,
    *,
    stdin: Stdin,
    on_output: OnOutput,
    ask_first: Callable[[trio.Process], Awaitable[None]] | None = None,
) -> AsyncIterator[trio.Process]:
    """Start a process, and stop it with all its descendants however the block ends.

    Leave the block as soon as the process has exited. ``on_output`` gets the output in
    order, one call at a time, and ``b""`` at the end of each stream. It goes on being called
    while the tree is stopping, cancelled or not. ``ask_first`` may use half of the time
    until KILL to end the process politely.
    """
    supervision = supervision_of(ctx)
    tree = ProcessTree(supervision.new_marker())
    stopped = True

    async def stop(process: trio.Process, pipes: Pipes) -> bool:
        kill_at = supervision.kill_at()

        async def ask() -> None:
            assert ask_first is not None
            with trio.move_on_at((trio.current_time() + kill_at) / 2):
                await ask_first(process)

        try:
            gone = await stop_trees(
                [tree], kill_at=kill_at, watched=True, ask_first=ask if ask_first else None
            )
        finally:
            # Also after an error: the readers of the pipes are shielded, and only this ends them.
            pipes_ended = await _release(process, pipes)
        # A pipe that is still open is held by a descendant that could not be found.
        return gone and pipes_ended

    try:
        # Commit the marker before the process starts, so that the next host can find the process
        # after a crash at any point.
        await supervision.track(tree)
        process = await launch.start(tree.marker, stdin)
        stopped = False
        tree = attrs.evolve(tree, pid=process.pid)
        async with open_plain_nursery() as nursery:
            pipes = Pipes(nursery, process, on_output)
            try:
                tree = attrs.evolve(tree, birth=await off_loop(lambda: birth_of(process.pid)))
                await supervision.track(tree)
                yield process
            finally:
                # If the task was cancelled, this may run a moment past its grace, to confirm that
                # KILL worked.
                with ctx.settling(), trio.CancelScope(shield=True):
                    stopped = await stop(process, pipes)
    finally:
        with trio.CancelScope(shield=True):
            await supervision.untrack(tree, stopped=stopped)


async def _release(process: trio.Process, pipes: Pipes) -> bool:
    """Kill the process's group if it still runs, and close its pipes. Gives whether they ended."""
    # `poll` reaps a process that has exited. Until then, its pid can name no other group.
    if process.poll() is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    if process.stdin is not None:
        await process.stdin.aclose()
    return await pipes.finish()
