"""The rows of tasks' streams. One row has the chunks that one step emitted between two commits."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from creche.model.chunks import Batch, Chunk
from creche.model.errors import Conflict
from creche.model.task import TaskRow
from creche.model.values.codec import plain_json
from creche.storage.db.ledger import Source
from creche.storage.db.transaction import Transaction

# A commit that was wrongly reported to have failed is made again.
_PUT = """
    INSERT INTO chunks (task_id, cursor, step, restart, lines) VALUES (?, ?, ?, ?, ?)
    ON CONFLICT DO NOTHING
"""
#: A page of chunks ends once it has about this many characters.
_PAGE = 4 * 1024 * 1024


class Emitted(NamedTuple):
    """What earlier runs have left in a stream."""

    steps: set[str]
    #: How often the body itself emitted each value, by its hash.
    by_body: collections.Counter[int]


def first_cursor(claims: int) -> int:
    """Each run has cursors of its own, so that it can number its chunks without a read."""
    return max(0, claims - 1) << 32 | 1


def append(tx: Transaction, task_id: str, claims: int, batches: Sequence[Batch]) -> None:
    task = tx.task(task_id)
    if task is not None and task.holder == tx.host and task.claims == claims:
        for first, step, restart, values in batches:
            tx.append(_PUT, (task_id, first + len(values) - 1, step, restart, "\n".join(values)))
        tx.changes.streams.setdefault(task_id, []).extend(batches)


def read(db: Source, task: TaskRow, after: int, limit: int) -> list[Chunk]:
    # An empty stream would pass for a command or an agent that has said nothing.
    if task.remote:
        raise Conflict(
            f"task {task.short_id} has gone to the remote lane {task.lane!r}, where it has no "
            "stream; follow its progress and steps, or run it in a local lane"
        )
    return list(itertools.islice(_chunks(db, task.task_id, after), limit))


def chunks_in(batch: Batch, after: int) -> Iterator[Chunk]:
    first, step, restart, values = batch
    for place in range(max(0, after + 1 - first), len(values)):
        yield Chunk(plain_json(values[place]), first + place, step, restart and not place)


def _chunks(db: Source, task_id: str, after: int) -> Iterator[Chunk]:
    query = """
        SELECT cursor, step, restart, lines FROM chunks
        WHERE task_id = ? AND cursor > ? ORDER BY cursor
    """
    room = _PAGE
    for last, step, restart, lines in db.execute(query, (task_id, after)):
        values = lines.split("\n")
        yield from chunks_in(Batch(last - len(values) + 1, step, bool(restart), values), after)
        if (room := room - len(lines)) <= 0:
            return


def emitted(db: Source, task_id: str) -> Emitted:
    found = Emitted(set(), collections.Counter())
    query = "SELECT step, iif(step IS NULL, lines, NULL) FROM chunks WHERE task_id = ?"
    for step, lines in db.execute(query, (task_id,)):
        if step is None:
            found.by_body.update(map(hash, lines.split("\n")))
        else:
            found.steps.add(step)
    return found
