"""Holds each step that starts to the pauses, budgets and rates over it, and lanes to their counts.

From the ledger it takes what was asked for: who is paused by name, each budget, each rate's
figures, and who is whose child. It counts for itself what has started, what is reserved and what
has been charged.

A step starts a little after the commit that admits it, and others may spend or start in between.
So it is judged by how things stood when it *asked*, and by the highest budget since. Time is
counted in *versions*, of which each commit makes one.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple, Protocol, TypeVar

import attrs

from creche.model import amounts, outcomes
from creche.model.amounts import Amounts
from creche.model.ids import SHORT
from creche.model.settings import RetryAfter
from creche.model.validation import millis
from creche.storage import simulation_limits as queries
from creche.storage.db.ledger import Source
from creche.storage.simulation_limits import HeldStep, Standing
from creche.storage.simulation_queries import Change, Row
from creche.supervisors.body.run import Run, Try
from creche.testing.charges import Charge, Charges, in_words
from creche.testing.replays import is_repeat

T = TypeVar("T")

BUDGET = "No budget is exceeded"
RATE = "No rate is exceeded"
PAUSE = "No step starts in a pause"
SHARED = "A shared lane keeps to its count"
RESERVED = "No reservation outlives its run"
NOT_EARLY = "Nothing starts before its time"
NOT_HELD = "No step waits beside room"

#: Milliseconds for which a rate must have had room, before a step that waits for it is a fault.
_ALARM = 1000


class Observed(Protocol):
    """A host, as the witness knows it."""

    #: The latest version that it has been told of.
    heard: int

    @property
    def dead(self) -> bool: ...

    def inspect(self, look: Callable[[Source], T]) -> T: ...


class _Asked(NamedTuple):
    """How things stood as a step asked to start."""

    version: int
    now: int
    #: Its place among all the requests and starts of the run.
    order: int
    spent: Mapping[str, Amounts]


@attrs.define(eq=False)
class _Running:
    this: Try
    host: Observed
    line: Sequence[str]
    asked: _Asked
    order: int
    #: What it has reserved and not begun to spend.
    left: Amounts


_asked: ContextVar[_Asked] = ContextVar("creche_witnessed_request")
_charge: ContextVar[Charge | None] = ContextVar("creche_witnessed_charge", default=None)


class Limits:
    def __init__(self, now: Callable[[], int], broken: Callable[[str, str, str], None]) -> None:
        self.version = 0
        self.charges = Charges(broken)
        #: For each open host, the counts that it gave its shared lanes.
        self.shared: dict[Observed, Mapping[str, int]] = {}
        self._now = now
        self._broken = broken
        self._orders = itertools.count()
        self._tasks: dict[str, Standing] = {}
        self._in_slots: dict[str | None, set[str]] = collections.defaultdict(set)
        # By account: the version since which it is paused; and each budget with its first version.
        self._paused: dict[str, int] = {}
        self._budgets: dict[str, list[tuple[int, Amounts]]] = {}
        self._reserving: dict[Try, _Running] = {}
        # By rate and figures, when each step that has started had asked to.
        self._starts: dict[str, tuple[tuple[int, int], list[int]]] = {}
        # By rate and host, the order and the end of the last hold that a `RetryAfter` began there.
        self._holds: dict[tuple[str, Observed], tuple[int, int]] = {}
        # The latest that the wall clock has been, and the order of its last jump.
        self._latest = 0
        self._jumped = -1

    def jumping(self) -> None:
        self._latest, self._jumped = max(self._latest, self._now()), next(self._orders)
        self._starts.clear()
        self._holds.clear()

    # Commits.

    def committed(
        self, db: Source, rows: Mapping[str, Row], changes: Mapping[str, Sequence[Change]]
    ) -> None:
        self.version += 1
        self.charges.committed(db)
        if self._paused or any(c.kind == "paused" for some in changes.values() for c in some):
            roots = queries.paused_by_name(db)
            self._paused = {root: self._paused.get(root, self.version) for root in roots}
        entered = {}
        for task_id, row in rows.items():
            before, task = self._tasks.get(task_id), queries.standing(db, task_id)
            self._tasks[task_id] = task
            self._note_budget(task)
            moved = before is not None and before.claims != task.claims
            if task.reservations and (row.holder is None or moved):
                self._broken(RESERVED, f"is {row.status}, and has an old reservation", task_id)
            if before is not None:
                self._in_slots[before.lane].discard(task_id)
            if task.in_slot:
                self._in_slots[task.lane].add(task_id)
                if before is None or moved or not before.in_slot:
                    entered[task.lane or ""] = task_id
        for lane, task_id in entered.items():
            counts = [
                lanes[lane] for h, lanes in self.shared.items() if lane in lanes and not h.dead
            ]
            if counts and (used := len(self._in_slots[lane])) > min(counts):
                self._broken(SHARED, f"makes {used} in {lane!r}, which has {min(counts)}", task_id)

    def _note_budget(self, task: Standing) -> None:
        if task.budget or task.account in self._budgets:
            history, caps = self._budgets.setdefault(task.account, [(0, {})]), task.budget
            if history[-1][1] != queries.parsed(caps):
                history.append((self.version, queries.parsed(caps)))

    # Bodies.

    def is_first_run(self, task_id: str) -> bool:
        return self._tasks[task_id].claims == 1

    def body_begins(self, task_id: str) -> None:
        start_at = (task := self._tasks.get(task_id)) and task.start_at
        if start_at and (early := start_at - max(self._latest, self._now())) > 0:
            self._broken(NOT_EARLY, f"began {early} ms early", task_id)

    def asking(self, host: Observed, task_id: str | None, version: int) -> None:
        """The caller's step is about to be admitted, by what is known as of ``version``."""
        line = []
        if self._budgets and task_id is not None:
            line = host.inspect(lambda db: queries.lineage(db, task_id))
        spent = {account: self.charges.at_least(account) for account in line}
        _asked.set(_Asked(version, self._now(), next(self._orders), spent))

    @contextlib.contextmanager
    def step(self, host: Observed, this: Try) -> Iterator[None]:
        """Around each call of a step's function."""
        task_id, asked, line = this.run.task.task_id, _asked.get(), []
        if self._paused or self._budgets or this.reserve:
            line = host.inspect(lambda db: queries.lineage(db, task_id))
        step = _Running(this, host, line, asked, next(self._orders), this.reserve)
        cleanup, name = this.run.actor.stopping is not None, this.key.name
        for account in line:
            whose = f"task {account[-SHORT:]}"
            if not cleanup and self._paused.get(account, host.heard + 1) <= host.heard:
                self._broken(PAUSE, f"ran the step {name!r} while {whose} was paused", task_id)
            if (this.reserve or not cleanup) and (short := self._lacks(step, account)):
                self._broken(BUDGET, f"ran the step {name!r}, though {whose} {short}", task_id)
        if this.rate is not None and asked.order > self._jumped:
            self._count_start(step, this.rate)
            since, until = self._holds.get((this.rate, host), (0, 0))
            if since < asked.order and (early := until - self._now()) > 0:
                self._broken(RATE, f"ran the step {name!r} {early} ms before a RetryAfter", task_id)
        if this.reserve:
            self._reserving[this] = step
        try:
            yield
        except BaseException as error:
            if this.rate is not None and isinstance(
                cause := outcomes.first_cause(error), RetryAfter
            ):
                self._holds[this.rate, host] = (
                    next(self._orders),
                    self._now() + millis(cause.seconds),
                )
            raise
        finally:
            self._reserving.pop(this, None)

    def _lacks(self, step: _Running, account: str) -> str | None:
        """What the account's budget had no room for, if the step should have waited."""
        if account not in self._budgets:
            return None
        around = set(step.this.outers())
        # A step inside one that has reserved draws on that reservation.
        others = [
            other
            for other in self._reserving.values()
            if account in other.line
            and not (other.this in around or other.host.dead or other.this.run.actor.ended)
            and not any(outer.reserve for outer in other.this.outers())
        ]
        earlier = [other for other in others if other.order < step.asked.order]
        for unit in self._budgets[account][-1][1]:
            # Of those that reserve at once, the last to be admitted had to allow for all the rest.
            rivals = [other for other in others if unit in other.this.reserve]
            alone = unit not in step.this.reserve or any(outer.reserve for outer in around)
            group = [step] if alone else [step, *rivals]
            fits = self._fits(step, earlier, account, unit) and (
                alone or any(self._fits(last, group, account, unit) for last in group)
            )
            if not fits:
                spent = in_words(self.charges.at_least(account))
                reserved = in_words(amounts.total(other.left for other in others))
                budget = in_words(self._budgets[account][-1][1])
                return f"had spent {spent} and reserved {reserved}, of {budget}"
        return None

    def _fits(self, step: _Running, beside: Sequence[_Running], account: str, unit: str) -> bool:
        history = self._budgets[account]
        first = max(n for n, (version, _) in enumerate(history) if version <= step.asked.version)
        caps = [budget.get(unit) for _, budget in history[first:]]
        taken = step.asked.spent.get(account, {}).get(unit, 0)
        taken += sum(other.left.get(unit, 0) for other in beside if other is not step)
        return any(cap is None or taken + step.this.reserve.get(unit, 1) <= cap for cap in caps)

    def _count_start(self, step: _Running, rate: str) -> None:
        """A start counts from when it was asked for, which is as early as it can be dated."""
        figures = count, per = step.host.inspect(lambda db: queries.rate_figures(db, rate))
        known, starts = self._starts.get(rate, (figures, []))
        if known != figures:
            # Those that have asked already may have been admitted under the old figures.
            self._jumped = next(self._orders)
            del self._starts[rate]
            return
        now = self._now()
        starts = [at for at in (*starts, step.asked.now) if at > now - per]
        self._starts[rate] = figures, starts
        if len(starts) > count:
            how = f"made {len(starts)} starts of {rate!r} in {per / 1000:g} s, which allows {count}"
            self._broken(RATE, how, step.this.run.task.task_id)

    async def charge(self, call: Awaitable[T], host: Observed, run: Run, spent: Amounts) -> T:
        task, inside = run.actor.claim, run.innermost_try()
        task_id, session = task.task_id, f"{task.scope_kind}:{task.owner_key}"
        if host.dead:
            return await call
        for this in (inside, *inside.outers()) if inside else ():
            if step := self._reserving.get(this):
                step.left = amounts.minus(step.left, spent)
        new = inside is not None or (task.claims == 1 and not task.retry_of)
        due = {} if inside is None and is_repeat() else spent
        charge = host.inspect(lambda db: self.charges.begin(db, task_id, session, due, new))
        _charge.set(charge)
        result = await call
        if not host.dead:
            host.inspect(lambda db: self.charges.returned(db, charge, session))
        return result

    def charged(self) -> None:
        """The host says that the caller's charge was no replay."""
        if (charge := _charge.get()) is not None:
            charge.is_new = True

    # Once all is quiet.

    def quiet(self, db: Source) -> None:
        """Every task's holder is alive, and no host has anything to do until time passes."""
        held, reserved = queries.held_steps(db), queries.reservations(db)
        for task_id in {task for task, _ in reserved} - {
            t.run.task.task_id for t in self._reserving
        }:
            self._broken(RESERVED, "has a reservation, and no step that made one", task_id)
        for account in () if reserved else queries.accounts_with_reservations(db):
            self._broken(RESERVED, "has an amount set aside, for no step", account)
        # A step that has been woken has the room that it was offered, until it has a slot.
        judged = {step.address for step in held if step.woken}
        for step in held:
            if step.woken or (step.kind == "budget" and step.address in judged):
                continue
            if self._has_room(db, step, [amount for _, amount in reserved], judged):
                self._broken(
                    NOT_HELD, f"waits for a {step.kind} that would let it go", step.task_id
                )

    def _has_room(
        self, db: Source, step: HeldStep, reserved: Collection[Amounts], judged: set[str]
    ) -> bool:
        if step.kind == "pause":
            return not queries.is_marked_paused(db, step.task_id)
        if step.kind == "rate":
            return self._jumped < 0 and queries.rate_had_room(
                db, step.address, self._now() - _ALARM
            )
        caps, spent = self._budgets[step.address][-1][1], queries.spent(db, step.address)

        def fits(taken: Amounts) -> bool:
            return all(taken.get(u, 0) + step.reserve.get(u, 1) <= cap for u, cap in caps.items())

        if fits(spent):
            judged.add(step.address)  # the steps behind it wait their turn
        return fits(amounts.total([spent, *reserved]))
