"""Print a list of any length from one snapshot of the ledger, in bounded memory."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import select
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, TypeVar

from creche.cli.terminal import json_text

T = TypeVar("T")
Write = Callable[[str], object]

#: How many rows are in memory at once.
BATCH = 200
#: The seconds in all for which a slow reader may keep a snapshot open.
_PATIENCE = 5.0


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, BATCH)):
        yield batch


class _Unwritten(Exception):
    """Carries an `OSError` of the output past the ledger, which would take it for its own."""


class _Output:
    """Stdout, for as long as its reader keeps up.

    An open snapshot keeps the hosts' WAL from being truncated, and a pager may stop reading for
    hours. So once stdout has been full for long enough, the rest goes to a nameless temporary file.
    """

    def __init__(self) -> None:
        self.rest: IO[str] | None = None
        self._patience = _PATIENCE
        self._may_block = _may_block()

    def write(self, text: str) -> None:
        try:
            if self._may_block and self.rest is None:
                text = text[self._send(text) :]
            (self.rest or sys.stdout).write(text)
        except OSError as error:
            raise _Unwritten from error

    def _send(self, text: str) -> int:
        """Print what stdout takes in time, and give its length."""
        # A pipe that has any room has room for PIPE_BUF bytes.
        step = select.PIPE_BUF // (1 if text.isascii() else 4)
        for sent in range(0, len(text), step):
            began = time.monotonic()
            if not select.select([], [sys.stdout], [], max(0, self._patience))[1]:
                import tempfile  # slow to import, and seldom needed

                self.rest = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115
                return sent
            self._patience -= time.monotonic() - began
            sys.stdout.write(text[sent : sent + step])
            sys.stdout.flush()
        return len(text)


@contextlib.contextmanager
def output() -> Iterator[Write]:
    """A way to print while a snapshot is open inside the block."""
    out = _Output()
    try:
        yield out.write
        if out.rest is not None:
            out.rest.seek(0)
            shutil.copyfileobj(out.rest, sys.stdout)
    except _Unwritten as unwritten:
        raise unwritten.__cause__ or unwritten from None
    finally:
        if out.rest is not None:
            out.rest.close()


def write_json(write: Write, head: Mapping[str, object], key: str, items: Iterable[object]) -> None:
    """What `say_json` prints for ``head`` with ``items`` as a list under one more ``key``."""
    opening, closing = f"{{\n  {json.dumps(key)}: [", "\n  ]\n}"
    write(json_text({**head, key: []}).removesuffix("]\n}"))
    separator = ""
    for batch in batches(items):
        write(separator + json_text({key: batch}).removeprefix(opening).removesuffix(closing))
        separator = ","
    write(f"{closing}\n" if separator else "]\n}\n")


def _may_block() -> bool:
    try:
        mode = os.fstat(sys.stdout.fileno()).st_mode
    except (OSError, ValueError):  # it is no file of the system's
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or sys.stdout.isatty()
