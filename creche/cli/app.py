"""The table of commands, and what they share: the state directory, errors and exit codes."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, CycloptsError, Parameter

from creche.cli.invocation import Invocation, state_directory
from creche.cli.terminal import give_up_on, warn
from creche.model.errors import CrecheError, InvalidInput

if TYPE_CHECKING:
    from creche.actors.environment import Environment

#: Each is imported only when it runs. ``flow list`` is ``list`` in the group ``flow``.
COMMANDS = {
    "run": ("run:run", "Run a command as a task."),
    "acp": ("run:acp", "Give an ACP agent one prompt, as a task."),
    "spawn": ("spawn:spawn", "Queue a task by name, for a host to run."),
    "list": ("list_tasks:list_tasks", "List tasks. This is the default command."),
    "show": ("show_task:show", "Show one task: its waits, arguments, steps and timeline."),
    "steps": ("steps:steps", "List a task's steps, with what each gave or raised."),
    "arguments": ("steps:arguments", "Show what a task was called with."),
    "tail": ("tail:tail", "Follow a task's stream."),
    "watch": ("watch:watch", "Show a live tree of flows and tasks."),
    "status": ("audit:status", "Count the tasks."),
    "cancel": ("control:cancel", "Cancel a task and its descendants."),
    "pause": ("control:pause", "Hold a task and its descendants at their next steps."),
    "unpause": ("control:unpause", "Let a paused task go on."),
    "usage": ("budgets:usage", "Show what a task, a session or all have been charged."),
    "budget": ("budgets:budget", "Show or change a task's budget."),
    "rates": ("budgets:rates", "List the rates, and how many steps wait for each."),
    "notify": ("control:notify", "Change what a task announces."),
    "undelivered": ("delivery:undelivered", "List the notices that have not arrived, and why."),
    "redeliver": ("delivery:redeliver", "Send a task's final notice again."),
    "dismiss": ("delivery:dismiss", "Drop a task's undelivered notice."),
    "retry": ("retry:retry", "Go on with a failed task, or with all that match."),
    "questions": ("questions:questions", "List the open questions."),
    "answer": ("questions:answer", "Answer a question, such as an approval."),
    "signal": ("control:signal", "Send a signal to a task by name."),
    "flow list": ("flow:list_flows", "List flows."),
    "flow show": ("flow:show_flow", "Show one flow and its tasks."),
    "flow cancel": ("control:cancel_flow", "Cancel a flow and all its tasks."),
    "cron list": ("cron:list_jobs", "List cron jobs, with the next and the last run of each."),
    "cron pause": ("cron:pause", "Keep a cron job from firing."),
    "cron unpause": ("cron:unpause", "Let a paused cron job go on."),
    "cron run": ("cron:run", "Run a cron job now."),
    "audit": ("audit:audit", "List what is wrong with tasks and flows."),
    "maintenance": ("maintenance:maintenance", "Count what a sweep would do, or do it."),
    "purge": ("control:purge", "Stop and delete all that a session has."),
    "backup": ("maintenance:backup", "Copy the ledger to one file."),
    "import-openclaw": ("import_openclaw:import_openclaw", "Bring in OpenClaw's tasks and flows."),
    "serve": ("serve:serve", "Run the tasks that clients spawn."),
    "web": ("web:web", "Serve the dashboard on this machine."),
    "mcp": ("mcp:mcp", "Serve one session's tasks to an agent, over MCP."),
    "worker": ("worker:worker", "Run tasks as a Temporal worker."),
}
_WRAPPERS = {"run": "run -- ls -l", "acp": 'acp --prompt "Hello" -- my-agent --acp'}
_GROUPS = {"flow": "List, show and cancel flows.", "cron": "List, pause and run cron jobs."}


def main(argv: Sequence[str] | None = None, *, environment: Environment | None = None) -> int:
    """Run one command, and return its exit code. A test can pass ``environment`` for its clock."""
    _prepare_streams()
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "help":
        argv = [*argv[1:], "--help"]
    try:
        with _warnings_on_stderr():
            code = _application(environment).meta(argv)
            sys.stdout.flush()
    except (CrecheError, CycloptsError) as error:
        warn(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        give_up_on(sys.stdout)
        if isinstance(error, BrokenPipeError):
            # The reader closed the pipe, as `head` does. That is no error.
            return 0
        warn(str(error))
        return 1
    return int(code or 0)


def _application(environment: Environment | None) -> App:
    app = App(
        name="creche",
        help="Run, inspect and steer durable background tasks.",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        print_error=False,
        exit_on_error=False,
        suppress_keyboard_interrupt=False,
    )
    for place, (words, (function, summary)) in enumerate(COMMANDS.items()):
        group, _, name = words.rpartition(" ")
        if group and group not in app:
            app.command(App(name=group, help=_GROUPS[group], sort_key=place))
        parent = app[group] if group else app
        parent.command(f"creche.cli.commands.{function}", name=name, help=summary, sort_key=place)

    @app.meta.default
    def dispatch(
        *tokens: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)],
        state_dir: Annotated[str | None, Parameter(env_var="CRECHE_STATE_DIR")] = None,
    ) -> object:
        """Run, inspect and steer durable background tasks.

        Args:
            state_dir: The ledger's directory. The default is in your state folder.
        """
        tokens = _command_first(tokens)
        example = _WRAPPERS.get(tokens[0])
        # Guessing would let creche take an option, or a `--`, that was meant for the program.
        misplaced = InvalidInput(f"name the program after --, as in: creche {example}")
        if example and "--" not in tokens:
            raise misplaced
        command, bound, unparsed = app.parse_args(tokens)
        if example and bound.args != tokens[tokens.index("--") + 1 :]:
            raise misplaced
        if "cli" in unparsed:
            bound.arguments["cli"] = Invocation(state_directory(state_dir), environment)
        if not inspect.iscoroutinefunction(command):
            return command(*bound.args, **bound.kwargs)
        import trio

        return trio.run(lambda: command(*bound.args, **bound.kwargs))

    return app


def _command_first(tokens: Sequence[str]) -> tuple[str, ...]:
    """Put the command, which is ``list`` if none is named, ahead of any options before it."""
    words: list[str] = []
    options: list[str] = []
    rest = list(tokens)
    while rest and rest[0] != "--" and (not words or words[-1] in _GROUPS):
        if not rest[0].startswith("-"):
            words.append(rest.pop(0).lower())
            continue
        taken = 2 if len(rest) > 1 and _is_value(rest[0], rest[1], words) else 1
        options, rest = options + rest[:taken], rest[taken:]
    return (*(words or ["list"]), *options, *rest)


def _is_value(option: str, following: str, group: Sequence[str]) -> bool:
    """Whether a word belongs to the option before it, as in ``--runtime cron``, or is a command.

    The option's own declaration decides: that of ``list``, or of a command that the word names.
    """
    if "=" in option or following.startswith("--"):
        return False
    begun = [*group, following.lower()]
    for name in ("list", *(name for name in COMMANDS if name.split()[: len(begun)] == begun)):
        command = pkgutil.resolve_name(f"creche.cli.commands.{COMMANDS[name][0]}")
        if declared := inspect.signature(command).parameters.get(option[2:].replace("-", "_")):
            return not isinstance(declared.default, bool)
    return True


def _prepare_streams() -> None:
    # Open /dev/null for any standard stream that is closed. In this order each gets its usual
    # descriptor, which trio would otherwise take for something else.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode, closefd=False))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = record.exc_info and record.exc_info[1]
        warn(record.getMessage() + (f": {cause!r}" if cause else ""))


@contextlib.contextmanager
def _warnings_on_stderr() -> Iterator[None]:
    """A warning may quote a task, so it too must reach the terminal as plain text."""
    logger, handler = logging.getLogger("creche"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
