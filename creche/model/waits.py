"""What a task waits for. A wait is a row of its own, and one with a prompt is a question."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, final

import attrs

from creche.model.enums import Waiting
from creche.model.ids import SHORT


@final
@attrs.frozen(kw_only=True)
class Wait:
    """One open wait of a task: for a time, a signal, other tasks, or leave to start a step."""

    id: str
    on: Waiting
    #: The name of the sleep, signal, step or rate; or the short id of the one task that it is
    #: for, or whose budget it is.
    name: str | None = None
    #: When it ends by itself, in epoch milliseconds.
    deadline: int | None = None
    prompt: str | None = None


@final
@attrs.frozen(kw_only=True)
class Question:
    """One wait for a signal, which nothing has answered yet."""

    #: Pass this to ``answer``, and the value can answer no other wait.
    id: str
    task_id: str
    #: The signal's name.
    name: str
    prompt: str | None
    #: The JSON types that the value may have, such as ``boolean`` or ``object``.
    kinds: tuple[str, ...]
    #: The JSON Schema that the value must fit.
    schema: Mapping[str, Any] = attrs.field(hash=False)
    #: When it was asked, and when it times out, in epoch milliseconds.
    asked_at: int
    deadline: int | None

    @property
    def short_id(self) -> str:
        return self.id[-SHORT:]
