"""What a task keeps of its agent's session, so that a later run can go on in it."""

from __future__ import annotations

import json
from typing import Any

import attrs
import trio

from creche.model import amounts
from creche.model.amounts import Amounts
from creche.model.enums import StepStatus
from creche.model.errors import InvalidInput
from creche.model.journal import MEMO, Entry, Key
from creche.supervisors.body import charges
from creche.supervisors.body.run import Run


@attrs.frozen(kw_only=True)
class SessionState:
    """A turn is known by the idempotency key of its step, which is the same on every try."""

    #: The agent's id for the session.
    id: str | None = None
    #: The last turn whose prompt was sent in it.
    sent: str | None = None
    #: The first turn that the agent answered in it. The others rely on the agent's memory of that.
    answered: str | None = None
    #: How many times a turn has begun.
    tries: int = 0
    #: The session's cost as the agent last gave it. All of it has been charged.
    cost: Amounts = attrs.field(factory=dict)
    #: The cost from which the process that gave that began to count.
    cost_at_start: Amounts = attrs.field(factory=dict)


class StoredSession:
    """A memo in the task's journal. A step's value would not do: a cut-off turn has none."""

    def __init__(self, run: Run, step: str, key: str) -> None:
        #: The name of the step that gave it its key.
        self.step = step
        self.key = key
        self.state = SessionState(**json.loads(run.replay.memos.get(key) or "{}"))
        self._run = run
        self._saved = self.state
        self._unpaid: Amounts = {}
        # The units in which the present process has given a cost.
        self._heard: set[str] = set()
        self._saving = trio.StrictFIFOLock()

    def begin_process(self) -> None:
        self._heard.clear()

    def count_cost(self, currency: str, total: object) -> None:
        """Take the session's total so far. What it adds is charged by the next `save`.

        A total should only rise. But Claude saves its own as it exits, so after a kill it counts
        on from where the killed process began. Any other fall is taken for a count from zero.
        """
        for unit, now in _readable({currency: total}).items():
            last, began = self.state.cost.get(unit, 0), self.state.cost_at_start.get(unit, 0)
            if unit not in self._heard:
                base = began = next(known for known in (last, began, 0) if known <= now)
            elif now >= last:
                base = last
            else:
                base = began = 0
            self._heard.add(unit)
            self._unpaid = amounts.plus(self._unpaid, {unit: now - base})
            self.state = attrs.evolve(
                self.state,
                cost={**self.state.cost, unit: now},
                cost_at_start={**self.state.cost_at_start, unit: began},
            )

    def count_tokens(self, tokens: object) -> None:
        """Take the count of one turn."""
        self._unpaid = amounts.plus(self._unpaid, _readable({"tokens": tokens}))

    async def save(self, **changes: Any) -> None:
        """Commit the state together with the charge for it, so that none is lost or made twice."""
        run = self._run
        self.state = attrs.evolve(self.state, **changes)
        with trio.CancelScope(shield=True):
            async with self._saving:
                state, spent, self._unpaid = self.state, amounts.minus(self._unpaid, {}), {}
                if run.actor.ended or (state == self._saved and not spent):
                    return
                value = json.dumps(attrs.asdict(state))
                memo = Entry(Key(MEMO, self.key), StepStatus.PENDING, value=value)
                if spent and (run.task.host is None or run.task.host.carries_requests):
                    await charges.commit_charge(run, spent, run.innermost_try(), memo)
                else:
                    await run.replay.journal.write(memo)
                self._saved, run.replay.memos[self.key] = state, value


def _readable(figures: dict[str, object]) -> Amounts:
    """A figure that is no amount, or zero, says nothing."""
    try:
        return amounts.minus(amounts.checked(figures, "the agent's usage"), {})
    except InvalidInput:
        return {}
