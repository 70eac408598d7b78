"""What a host publishes of a definition, so that a client can spawn it by name."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from typing import Any, NamedTuple

from creche.model.enums import NotifyPolicy, Runtime
from creche.model.errors import InvalidInput
from creche.model.task import TaskRow, draft

#: The spawn options whose defaults depend on the definition.
DEFAULTED = ("notify", "timeout", "lane")


class Published(NamedTuple):
    name: str
    runtime: Runtime
    resume: bool
    timeout: float | None
    lane: str
    #: The JSON Schema of its arguments, as text, unless they have none.
    schema: str | None

    def defaults_for(self, task: TaskRow) -> dict[str, Any]:
        """The fields of a task that was spawned by name, as a call would have set them."""
        due = (task.defaults_due or "").split()
        fields: dict[str, Any] = {
            "runtime": self.runtime if "runtime" in due else task.runtime,
            "resume": self.resume,
            "defaults_due": None,
            **{name: getattr(self, name) for name in ("timeout", "lane") if name in due},
        }
        usual = draft(task_id="", owner=task.owner, runtime=self.runtime, notify=None, now=0)
        if task.heads_flow and not usual.heads_flow:
            fields.update(heads_flow=False, parent_flow_id=None)
        if "notify" in due and task.notify_policy is NotifyPolicy.DONE_ONLY:
            fields["notify_policy"] = usual.notify_policy
        return fields


def unknown_name(name: str, known: Collection[str]) -> InvalidInput:
    by_folded = {other.casefold(): other for other in known}
    if near := difflib.get_close_matches(name.casefold(), by_folded, n=1):
        return InvalidInput(f"no task is named {name!r}; did you mean {by_folded[near[0]]!r}?")
    some = ", ".join(sorted(known)[:20]) or "none"
    return InvalidInput(
        f"no task is named {name!r}; there are {some}. A new one has a name once a host that "
        "has it is open"
    )
