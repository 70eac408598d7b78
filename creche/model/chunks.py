"""A task's stream: what it has emitted, in order."""

from __future__ import annotations

from typing import Any, NamedTuple, final

import attrs


@final
@attrs.frozen
class Chunk:
    """One value that a task has emitted."""

    #: As plain JSON.
    value: Any
    #: Pass this as ``after`` to get the chunks that follow. Cursors rise, with gaps.
    cursor: int
    #: The step that emitted it, such as ``"model#2"``; or ``None``, for the body itself.
    step: str | None = None
    #: That step was cut off or failed, and has begun again: drop its earlier chunks.
    restart: bool = False


class Batch(NamedTuple):
    """The chunks that one step emitted between two commits."""

    #: That of its first chunk. The others follow with no gap.
    cursor: int
    step: str | None
    #: Of its first chunk.
    restart: bool
    #: Compact JSON, which has no line break.
    values: list[str]
