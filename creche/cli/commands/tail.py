"""``creche tail``."""

import json as jsons
import sys

from creche.cli.invocation import Cli, Invocation
from creche.cli.terminal import inert, warn
from creche.cli.tokens import task_named
from creche.model.chunks import Chunk
from creche.model.reports.as_json import as_json
from creche.model.task import TaskRow
from creche.storage import streams
from creche.supervisors.chunk_stream import PAGE, cursor_of
from creche.supervisors.clients.asynchronous import open_client


async def tail(
    token: str,
    /,
    *,
    after: int | None = None,
    once: bool = False,
    json: bool = False,
    cli: Cli,
) -> None:
    """Print a task's stream, and follow it until the task ends.

    Args:
        token: A task's id, short id or run id, or a session key for its newest task.
        after: Begin after the chunk with this cursor.
        once: Print what there is now, and do not wait for more.
        json: Print each chunk as one line of JSON, with its cursor.
    """
    task, cursor = cli.read(lambda db: task_named(db, token)), cursor_of(after)
    printer = _Printer(json=json)
    try:
        while page := _page(cli, task, cursor):
            printer.show(*page)
            cursor = page[-1].cursor
        if task.active and not once:
            async with open_client(cli.state_dir, environment=cli.environment) as client:
                async for chunk in (await client.handle(task.task_id)).stream(after=cursor):
                    printer.show(chunk)
    finally:
        printer.end_line()


def _page(cli: Invocation, task: TaskRow, cursor: int) -> list[Chunk]:
    return cli.read(lambda db: streams.read(db, task, cursor, 20 * PAGE))


class _Printer:
    """Text runs on as it was emitted. Any other value has a line of JSON to itself."""

    def __init__(self, *, json: bool) -> None:
        self._json = json
        self._step: str | None = None
        self._in_line = False

    def show(self, *chunks: Chunk) -> None:
        for chunk in chunks:
            if self._json:
                print(jsons.dumps(as_json(chunk)))
            else:
                self._show_text(chunk)
        sys.stdout.flush()

    def end_line(self) -> None:
        if self._in_line:
            print()
            self._in_line = False

    def _show_text(self, chunk: Chunk) -> None:
        is_text = isinstance(chunk.value, str)
        if chunk.restart or chunk.step != self._step or not is_text:
            self.end_line()
        self._step = chunk.step
        if chunk.restart:
            sys.stdout.flush()
            warn(f"The step {chunk.step} begins again.")
        text = chunk.value if is_text else f"{jsons.dumps(chunk.value, ensure_ascii=False)}\n"
        if text:
            lines = text.replace("\r\n", "\n").split("\n")
            sys.stdout.write("\n".join(map(inert, lines)))
            self._in_line = bool(lines[-1])
