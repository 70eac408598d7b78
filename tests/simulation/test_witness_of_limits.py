"""The witness notices a step that passes a budget, a rate or a pause, and a charge gone wrong."""

import contextlib

import pytest
import trio

import creche
from creche.model import admission as rule
from creche.model import amounts
from creche.storage import accounts, admission
from creche.storage.rates import Rates
from creche.storage.shared_lanes import SharedLanes
from creche.storage.tasks import controls, families
from creche.testing import Simulation, Violation


@creche.task(resume=True)
async def spend(ctx, turns: int, reserve: int = 0, rate: str | None = None) -> None:
    async def turn():
        await trio.sleep(1)
        await ctx.charge(usd=1)

    for _ in range(turns):
        await ctx.step("turn", turn, reserve={"usd": reserve}, rate=rate)


@creche.task(resume=True)
async def delegate(ctx, children: int, reserve: int = 0) -> None:
    for _ in range(children):
        await ctx.spawn(spend(3, reserve))


@creche.task
async def be_refused(ctx) -> None:
    def refuse():
        raise creche.RetryAfter(30)

    await ctx.step("turn", refuse, rate="api")


@contextlib.asynccontextmanager
async def session(sim):
    limits = {
        "rates": {"api": creche.Rate(2, per=60)},
        "lanes": {"gpu": creche.Lane(1, shared=True)},
    }
    async with sim.open_host(tasks=[spend, delegate, be_refused], **limits) as host:
        yield host.session("s")


async def children_spend(sim):
    async with session(sim) as chat:
        await chat.spawn(delegate(1), budget={"usd": 2})
        await sim.advance(10)


async def children_reserve_at_once(sim):
    async with session(sim) as chat:
        await chat.spawn(delegate(3, reserve=1), budget={"usd": 2})
        await sim.advance(10)


async def crash_with_a_reservation(sim):
    for _ in range(2):
        async with session(sim) as chat:
            await chat.spawn(spend(1, reserve=1), budget={"usd": 1}, key="one")
            await sim.advance(0.5)
            sim.crash()


async def raise_the_budget(sim):
    async with session(sim) as chat:
        handle = await chat.spawn(spend(2), budget={"usd": 1})
        await sim.advance(10)
        await chat.set_budget(handle.id, {"usd": 2})
        await sim.settle()


async def use_a_rate_across_a_restart(sim):
    for _ in range(2):
        async with session(sim) as chat:
            await chat.spawn(spend(2, rate="api"))
            await sim.advance(10)


async def use_a_rate_after_a_refusal(sim):
    async with session(sim) as chat:
        for call in (be_refused(), spend(1, rate="api")):
            await (await chat.spawn(call)).wait()


async def pause_a_parent(sim):
    async with session(sim) as chat:
        handle = await chat.spawn(delegate(1))
        await sim.advance(0.5)
        await chat.pause(handle.id)
        await sim.advance(10)


async def share_a_lane(sim):
    async with session(sim) as ours, session(sim) as theirs:
        for chat in (ours, theirs):
            await chat.spawn(spend(1), lane="gpu")
        await sim.advance(10)


def inherit_nothing(tx, draft, inherit=controls.inherit):
    return draft if draft.parent_task_id else inherit(tx, draft)


def charge_twice(tx, task, charge_id, spent, *rest, charge=accounts.charge):
    charge(tx, task, charge_id, amounts.plus(spent, spent), *rest)


def forget_starts(self, name, review=Rates.review):
    self._tx.write("DELETE FROM rate_starts", ())
    self._state(name).taken = 0
    review(self, name)


FAULTS = {
    "a child is not under its parent's budget": (
        (controls, "inherit", inherit_nothing),
        children_spend,
        "No budget is exceeded.*had spent 2 usd",
    ),
    "reservations take up no room": (
        (rule, "lacks_room", rule.is_used_up),
        children_reserve_at_once,
        "No budget is exceeded.*reserved 2 usd",
    ),
    "recovery leaves a reservation": (
        (accounts, "release_all", lambda *_: None),
        crash_with_a_reservation,
        "No reservation outlives its run",
    ),
    "a charge counts twice": (
        (accounts, "charge", charge_twice),
        children_spend,
        "Each charge is counted once.*only 1 usd",
    ),
    "a higher budget wakes no step": (
        (admission, "_review_budget", lambda *_: None),
        raise_the_budget,
        "No step waits beside room",
    ),
    "a rate forgets its starts as a host opens": (
        (Rates, "review", forget_starts),
        use_a_rate_across_a_restart,
        "No rate is exceeded.*3 starts",
    ),
    "a RetryAfter does not hold its rate": (
        (Rates, "hold", lambda *_: None),
        use_a_rate_after_a_refusal,
        "No rate is exceeded.*before a RetryAfter",
    ),
    "a pause leaves out descendants": (
        (families, "active", lambda tx, task: [task]),
        pause_a_parent,
        "No step starts in a pause",
    ),
    "each host counts a shared lane alone": (
        (SharedLanes, "declare", lambda *_: None),
        share_a_lane,
        "A shared lane keeps to its count",
    ),
}


@pytest.mark.parametrize(("fault", "scenario", "complaint"), FAULTS.values(), ids=FAULTS)
def test_a_fault_in_a_limit_is_a_violation(monkeypatch, fault, scenario, complaint):
    Simulation().run(scenario)
    monkeypatch.setattr(*fault)
    with pytest.raises(Violation, match=f"^{complaint}"):
        Simulation().run(scenario)
