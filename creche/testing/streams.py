"""Holds each task's stream, as the task ends, to what its runs were seen to emit."""

from __future__ import annotations

import collections
import weakref

from creche.storage import simulation_limits as queries
from creche.storage.db.ledger import Source
from creche.supervisors.body.run import Run, Try

EMITTED_ONCE = "A replay emits nothing twice"


class Streams:
    def __init__(self) -> None:
        # By task, and then by step or `None` for the body: what each try or run has emitted.
        self._emitted: dict[str, dict[str | None, list[list[str]]]] = {}
        self._passes: weakref.WeakKeyDictionary[Run | Try, list[str]] = weakref.WeakKeyDictionary()

    def watch(self, task_id: str) -> None:
        """Its first run is about to begin."""
        self._emitted[task_id] = {}

    def emitted(self, run: Run, text: str) -> None:
        inside = run.innermost_try()
        if (steps := self._emitted.get(run.task.task_id)) is None:
            return
        if (values := self._passes.get(inside or run)) is None:
            values = self._passes[inside or run] = []
            steps.setdefault(inside.key.label if inside else None, []).append(values)
        values.append(text)

    def objection(self, db: Source, task_id: str, *, succeeded: bool) -> str | None:
        """What is wrong with the stream of a task that has just ended, if anything is."""
        if not (steps := self._emitted.pop(task_id, None)):
            return None
        read: dict[str | None, list[str]] = collections.defaultdict(list)
        for step, restart, lines in queries.chunks(db, task_id):
            if restart:
                read[step].clear()
            read[step] += lines.split("\n")
        runs = [collections.Counter(values) for values in steps.pop(None, [])]
        found, most = collections.Counter(read[None]), collections.Counter[str]()
        for run in runs:
            most |= run
        if extra := [value for value in found - most if value in most]:
            return f"has {extra[0][:60]} in its stream more often than any run emitted it"
        # A run that a crash cut off may have left nothing, so only a sole run is held to it all.
        if succeeded and len(runs) == 1 and (missing := list(runs[0] - found)):
            return f"lacks {missing[0][:60]} in its stream"
        for step, tries in steps.items():
            if not any(values[: len(read[step])] == read[step] for values in tries):
                return f"has chunks of the step {step!r} that no one try emitted"
        return None
