"""A random workload: two hosts and a visitor come and go, while the machine fails under them."""

import contextlib
import datetime
import functools
import math
import random

import trio
import trio_util

import creche
from creche.testing import Fault, Reply, Simulation
from creche.testing.machine.world import Crash
from proof.driver import LIVENESS, ORIGINS, REFUSALS, Driver
from proof.scripted_tasks import KINDS, call_of

#: How long things go wrong for, in seconds.
LENGTHS = (3, 4, 4, 6, 8, 12, 25)
# Few and round, so that things often happen at the same instant.
DURATIONS = (0, 0, 0, 1, 1, 2, 5, 10, 25)
VERBS = {
    "work": 4,
    "progress": 2,
    "step": 4,
    "sleep": 2,
    "ask": 2,
    "child": 4,
    "fan": 1,
    "branches": 1,
    "fail": 2,
    "block": 0.3,
    "slow_cleanup": 1.5,
    "shield": 0.7,
    "tool": 3,
    "tools": 1.5,
    "catch": 2,
    "limit": 2,
    "race": 2,
    "nest": 1,
    "tidy": 1.5,
    "listen": 0.7,
    "take_signals": 0.7,
    "paid": 4,
    "fee": 1,
    "say": 1,
    "write_file": 1,
}
#: What may go where the body's path depends on how it ends: all that leaves it to the journal.
JOURNALLED = {"step", "sleep", "ask", "child", "tool", "tools", "catch", "limit", "race", "listen"}
JOURNALLED |= {"paid", "fee"}
NESTING = {"child", "fan", "branches", "catch", "limit", "race", "nest", "tidy"}
CALLS = {
    "spawn": 12,
    "cancel": 4,
    "signal": 2,
    "answer": 4,
    "retry": 3,
    "wait": 2,
    "flow": 2,
    "control_flow": 2,
    "report": 2,
    "follow_up": 2,
    "use_cancel_handle": 1,
    "schedule": 0.5,
    "read_inbox": 1,
    "follow_events": 0.3,
    "reset": 0.4,
    "set_notify": 0.5,
    "maintain": 0.5,
    "check_isolation": 0.5,
    "hold": 1.5,
    "set_budget": 1,
    "follow_stream": 0.7,
    "control_job": 0.5,
    "control_notice": 0.7,
    "purge": 0.15,
    "settle": 1,
}
VISITS = {"cancel": 4, "signal": 2, "answer": 2, "maintain": 1, "reset": 0.3, "set_notify": 0.5}
CLIENT_CALLS = {"spawn": 6, "cancel": 2, "answer": 2, "hold": 2, "set_budget": 1, "retry": 1}
DISTURBANCES = {
    "fault": 6,
    "crash_at_commit": 3,
    "cut_power": 0.5,
    "jump": 1,
    "slow": 1,
    "flaky": 2,
}


def run(seed, scale=1):
    sim = Simulation(seed=seed, patience=3 * LIVENESS)
    return sim.run(lambda sim: RandomWorkload(sim, scale).run())


class RandomWorkload:
    def __init__(self, sim, scale):
        self.sim = sim
        self.random = chance = random.Random(sim.seed)
        self.pick = chance.choice
        brief = {"retention": 20, "lost_retention": 20} if chance.random() < 0.2 else {}
        self.driver = Driver(
            sim,
            slots=self.pick([1, 2, 3, 100]),
            shared=self.pick([True, False]),
            rate=self.pick([1, 2, 5]),
            session_slots=self.pick([None, None, 1, 2]),
            settlement_grace=self.pick([0, 3, 10, 10]),
            sweep_interval=self.pick([20, 60, 60]),
            max_crashes=self.pick([2, 5]),
            unload_after=self.pick([0.1, 0.1, 1, 60]),
            **brief,
        )
        self.outside = self.driver.outside
        # Each run leaves out some of what could happen, so that the rest happens more often.
        self.verbs, self.calls, self.disturbances = map(self.some_of, (VERBS, CALLS, DISTURBANCES))
        self.kinds = self.some_of({"resumable": 3} | {k: 1 for k in KINDS if k != "resumable"})
        self.length = self.pick(LENGTHS) * scale
        self.budgets = self.pick([[None], [None, None, None, 2, 5]])
        if sim.seed % 3 == 0:
            self.favour_replay()
        elif sim.seed % 6 == 1:
            self.favour_limits()
        self.faults_over = trio.Event()
        self.checked = trio.Event()
        self.retired = set()
        self.idle = trio_util.AsyncValue(0)

    def favour_replay(self):
        """Few tasks, which are all replayed again and again."""
        self.length *= 3
        self.kinds = self.some_of({"resumable": 3, "durable": 2, "retried": 1, "asyncio": 1})
        self.calls = {"spawn": 3, "answer": 6, "retry": 3, "signal": 1, "cancel": 0.5}
        self.verbs = {
            v: w for v, w in self.verbs.items() if v not in ("work", "slow_cleanup", "shield")
        }
        self.verbs |= self.some_of({"race": 4, "tools": 3, "ask": 3, "catch": 3, "limit": 3})
        self.disturbances = self.some_of({"crash_at_commit": 6, "fault": 2, "slow": 2, "jump": 0.5})

    def favour_limits(self):
        """Families that spend, under budgets, a rate and pauses that come and go."""
        self.budgets = [None, 2, 3, 5]
        self.kinds = self.some_of({"resumable": 3, "narrow": 2, "asyncio": 1, "plain": 1})
        self.calls = {"spawn": 5, "settle": 2}
        self.calls |= self.some_of({"set_budget": 2, "hold": 3, "cancel": 1, "retry": 1})
        self.verbs = self.some_of(
            {"paid": 9, "branches": 3, "child": 2, "limit": 2, "race": 2, "tidy": 1, "fee": 1}
        )

    def some_of(self, weights):
        first = next(iter(weights))
        return {k: w for k, w in weights.items() if k == first or self.random.random() < 0.65}

    def draw(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    async def pause(self, *choices):
        await trio.sleep(self.pick(choices))
        for _ in range(self.pick([0, 0, self.random.randrange(20)])):
            await trio.lowlevel.checkpoint()

    async def run(self):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.supervise, True)
            nursery.start_soon(self.supervise, False)
            nursery.start_soon(self.visit)
            with trio.move_on_after(self.length):
                while True:
                    await self.pause(0, 0, 1, 1, 2, 5)
                    getattr(self, self.draw(self.disturbances))()
            self.sim.heal()
            self.faults_over.set()
            # A host that is closing waits for its work, and so do some callers.
            while self.idle.value < 3:
                with trio.move_on_after(20) as patience:
                    await self.idle.wait_value(3)
                if patience.cancelled_caught:
                    await self.driver.run_client(self.driver.release)
        assert self.checked.is_set(), "the last host failed, with no fault to blame"
        return self.sim.timeline

    # Hosts.

    async def supervise(self, checks):
        """Start a host again whenever it ends. The last stays, so no restart hides a stuck task."""
        while checks not in self.retired:
            with trio.CancelScope() as interrupt:
                await self.driver.run_host(functools.partial(self.serve, checks, interrupt))
            await self.pause(0, 1, 1, 5)

    async def serve(self, checks, interrupt, host):
        ending = self.pick(["crash", "crash", "stop", "drain", "leave", "interrupt", None, None])
        async with trio.open_nursery() as callers:
            with trio.move_on_after(self.pick([1, 2, 3, 5, 10]) if ending else math.inf):
                while not self.faults_over.is_set():
                    callers.start_soon(self.call, host, self.draw(self.calls))
                    await self.pause(0, 0, 1, 1, 2, 5)
            await self.pause(0)
            if not self.faults_over.is_set():
                if ending == "leave":
                    callers.cancel_scope.cancel()
                    return
                {
                    "crash": lambda: self.sim.crash(host),
                    "stop": host.stop,
                    "drain": lambda: host.stop(drain=5),
                    "interrupt": interrupt.cancel,
                }[ending]()
                await trio.sleep_forever()
            await self.driver.wind_down(host)
            callers.cancel_scope.deadline = trio.current_time() + LIVENESS
        assert not callers.cancel_scope.cancelled_caught, "a call never returned"
        self.idle.value += 1
        self.retired.add(checks)
        if checks:
            await self.idle.wait_value(lambda hosts: hosts >= 3)
            await self.driver.check_promises(host)
            self.checked.set()
        elif ending == "crash":
            self.sim.crash(host)  # for good, so that only a sweep can recover its work
        await self.checked.wait()

    async def visit(self):
        async def one_call(host):
            await self.call(host, self.draw(VISITS))

        async def client_calls(client):
            with trio.move_on_after(5):
                await self.call(client, self.draw(CLIENT_CALLS))

        while True:
            await self.pause(3, 12, 25)
            if self.faults_over.is_set():
                break
            if self.random.random() < 0.5:
                await self.driver.run_host(one_call, visitor=True)
            else:
                await self.driver.run_client(client_calls)
        self.idle.value += 1

    # Disturbances.

    def fault(self):
        skip = self.pick([0, 1, 2, self.random.randrange(40)])
        self.sim.fail(self.pick(list(Fault)), skip=skip, seconds=self.pick([0, 0, 0, 1, 4, 15]))

    def crash_at_commit(self):
        world = self.sim._world
        soon = world.transactions + self.random.randint(1, 12)
        world.crashes.add(Crash(soon, self.random.random() < 0.5, self.random.random() < 0.3))

    def cut_power(self):
        self.sim.cut_power()

    def jump(self):
        self.driver.jump(self.pick([-100, -10, 10, 100, 8 * 3600, 2 * 86_400]))

    def slow(self):
        self.sim.slow_disk(self.pick([0, 0.01, 0.5, 2]))

    def flaky(self):
        replies = self.random.choices(list(Reply), k=self.random.randint(1, 6))
        self.pick([self.outside.chat, self.outside.chat, self.outside.backing]).script += replies

    # Scripts.

    def script(self, depth=0):
        return [self.line(depth, self.verbs) for _ in range(self.random.randint(0, 4 - depth))]

    def journalled(self, depth):
        verbs = {"step": 1} | {verb: w for verb, w in self.verbs.items() if verb in JOURNALLED}
        return [self.line(depth, verbs) for _ in range(self.random.randint(1, 2))]

    def tool(self):
        how = self.pick([None, None, "once", "retry", "timeout"])
        return [self.pick([0, 0, 1, 2, 5]), self.pick([0, 0, 1, 1, 2]), how]

    def limits(self):
        """Options of a spawn."""
        usd, delay = self.pick(self.budgets), self.pick([0] * 8 + [1, 5])
        return ({"budget": {"usd": usd}} if usd else {}) | ({"delay": delay} if delay else {})

    def line(self, depth, verbs):
        verb, seconds = self.draw(verbs), self.pick(DURATIONS)
        if verb in NESTING and depth == 2:
            verb = "step"
        if verb == "tool":
            return [verb, *self.tool()]
        if verb == "paid":
            cost, how = (
                self.pick([0.1, 1, 1, 2]),
                self.pick([None, None, "once", "refused", "nested"]),
            )
            reserve = self.pick([0, cost, cost, 2])
            return [verb, self.pick([0, 0, 1, 2]), cost, reserve, self.pick([None, "api"]), how]
        if verb == "tools":
            return [verb, self.pick([1, 2, 3]), self.tool(), self.tool(), self.tool()]
        if verb == "catch":
            return [verb, [*self.journalled(depth + 1), ["tool", *self.tool()]], self.journalled(2)]
        if verb == "limit":
            return [verb, seconds, self.random.random() < 0.3, self.journalled(depth + 1)]
        if verb == "race":
            # A replay has to wait for a branch that sleeps on its way to its first call.
            lead = [["work", self.pick([0, 1])]] * (depth == 0)
            return [verb, lead + self.journalled(depth + 1), self.journalled(2)]
        if verb in ("nest", "tidy"):
            return [verb, self.journalled(depth + 1)]
        if verb == "child":
            then = self.pick(["wait", "wait", "leave", "detach", "cancel", "give_up"])
            return [verb, self.draw(self.kinds), self.script(depth + 1), then, self.limits()]
        if verb == "fan":
            scripts = [self.script(2) for _ in range(3)]
            return [verb, self.draw(self.kinds), scripts, self.pick(["gather", "first"])]
        if verb == "branches":
            return [verb, self.script(depth + 1), self.script(2)]
        others = {
            "progress": [],
            "block": [],
            "fee": [],
            "say": [],
            "write_file": [],
            "take_signals": [],
            "ask": [seconds, self.pick([0, 0, 1])],
            "fail": [self.pick([1, 1, 5])],
            "slow_cleanup": [seconds, self.pick(DURATIONS)],
        }
        return [verb, *others.get(verb, [seconds])]

    # Calls.

    async def call(self, host, name):
        # Some callers give up, at any point of their call.
        async with trio.open_nursery() as nursery:

            async def give_up():
                await self.pause(0, 0, 1)
                nursery.cancel_scope.cancel()

            if self.random.random() < 0.1:
                nursery.start_soon(give_up)
            with contextlib.suppress(*REFUSALS):
                await getattr(self, name)(host, self.pick(list(ORIGINS)))

    def some_task(self):
        """Mostly a recent one, children too."""
        known = list(self.outside.committed)
        return self.pick(known[-self.pick([2, 6, 100]) :] or ["nothing"])

    async def spawn(self, host, key, flow=None):
        options = {
            "notify": self.pick([None, None, "state_changes", "silent"]),
            "timeout": self.pick([None, None, None, 2, 10]),
            "priority": self.pick([0, 0, 1]),
            "ack_timeout": self.pick([None, None, None, 5]),
        }
        kind, script = self.draw(self.kinds), self.script()
        if (twin := self.random.random()) < 0.1:
            kind, script, options["key"] = "resumable", [["step", 2]], self.pick("ab")
        elif twin < 0.2:
            options["exclusive"] = "one"
        elif twin < 0.27:
            kind, options["key"], options["debounce"] = "resumable", "burst", 2
        elif twin < 0.3:
            options["at"] = datetime.datetime.fromtimestamp(self.sim.now() / 1000 + 2, datetime.UTC)
        else:
            options |= self.limits()
        handle = await self.driver.spawn(host, key, kind, script, flow=flow, **options)
        if self.random.random() < 0.3:
            with contextlib.suppress(creche.TaskFailed):
                assert await handle.result() == handle.id

    async def cancel(self, host, _):
        await self.driver.cancel(host, self.some_task())

    async def signal(self, host, _):
        with contextlib.suppress(creche.InvalidInput):  # a reported task takes none
            await self.driver.signal(host, self.some_task(), self.pick(["go", "note"]))

    async def answer(self, host, _):
        """Sometimes late or twice, and sometimes by name, as a person may."""
        for question in (await host.questions())[-3:]:
            await self.pause(0, 0, 0, 2)
            for _ in range(self.pick([0, 1, 1, 2])):
                if question.prompt and self.random.random() < 0.7:
                    await self.driver.answer(host, question)
                else:
                    await self.driver.signal(host, question.task_id, question.name)

    async def retry(self, host, _):
        rows = self.outside.committed.values()
        ended = [r.task_id for r in rows if r.status not in ("queued", "running", "succeeded")]
        task_id = self.pick([*ended[-3:], self.some_task()])
        steps = await host.steps(task_id) if self.random.random() < 0.2 else []
        await self.driver.retry(host, task_id, self.pick(steps).position if steps else None)

    async def wait(self, host, _):
        assert not (await (await host.handle(self.some_task())).wait()).active

    async def flow(self, host, key):
        flow = await self.driver.session(host, key).create_flow("a goal")
        self.driver.flows[flow.id] = key
        for _ in range(2):
            await self.spawn(host, key, flow)

    async def control_flow(self, host, _):
        flow = await host.flow(self.pick([*self.driver.flows, self.some_task()]))
        how = self.pick(["cancel", "retry", "retry", "finish", "set_waiting", "resume"])
        await getattr(flow, how)()

    async def report(self, host, key):
        parent = self.driver.promised.get(task := self.some_task()) == key and task
        await self.driver.report(
            host, key, self.pick(["acp", "acp", "subagent"]), parent_task_id=parent or None
        )

    async def follow_up(self, host, _):
        run_id = self.pick(list(self.driver.runs) or ["nothing"])
        match self.pick(["progress", "complete", "fail", "gone", "alive", "unknown"]):
            case "progress":
                await host.lifecycle.progress(run_id, "going on")
            case "complete":
                await host.lifecycle.complete(run_id)
            case "fail":
                await host.lifecycle.fail(run_id, "as reported")
            case "gone":
                self.outside.were_gone.add(run_id)
                self.outside.backing.runs[run_id] = creche.Gone(tombstoned=self.pick([True, False]))
            case finding if not self.faults_over.is_set():
                alive = finding == "alive"
                self.outside.backing.runs[run_id] = creche.Alive() if alive else OSError()

    async def use_cancel_handle(self, host, key):
        run_id = await self.driver.report(host, key, "cron")
        async with host.cancel_handle(run_id) as handle:
            try:
                await trio.sleep(self.pick(DURATIONS))
                await host.lifecycle.complete(run_id)
            finally:
                with handle.settling():
                    await trio.sleep(self.pick(DURATIONS))

    async def schedule(self, host, key):
        await self.driver.session(host, key).schedule(
            "job",
            "*/20 * * * * *",
            call_of(self.draw(self.kinds), self.script(2)),
            notify="done_only",
            missed=self.pick(["once", "skip"]),
            overlap=self.pick([True, False]),
        )

    async def control_job(self, host, key):
        chat = self.driver.session(host, key)
        how = self.pick([chat.pause_job, chat.unpause_job, chat.run_job])
        if isinstance(run := await how("job"), creche.TaskHandle):
            self.driver.acknowledged(run.id, key)

    async def hold(self, host, _):
        await self.driver.pause(host, task_id := self.some_task())
        if self.random.random() < 0.8:
            await self.pause(0, 0, 1, 2, 5)
            await host.unpause(task_id)

    async def set_budget(self, host, _):
        usd = self.pick([None, 0, 2, 4, 8])
        await host.set_budget(self.some_task(), None if usd is None else {"usd": usd})

    async def follow_stream(self, host, _):
        await self.driver.follow_stream(host, self.some_task())

    async def control_notice(self, host, _):
        await self.pick([self.driver.redeliver, self.driver.dismiss])(host, self.some_task())

    async def purge(self, host, key):
        await self.driver.purge(host, key)

    async def settle(self, *_):
        """Give the witness a quiet moment."""
        await self.sim.settle()

    async def read_inbox(self, host, key):
        with trio.move_on_after(20):
            await self.driver.read_inbox(host, key)

    async def follow_events(self, host, _):
        cursor = 0
        with trio.move_on_after(10):
            async for event in host.events():
                assert event.cursor > cursor
                cursor = event.cursor

    async def reset(self, host, key):
        await self.driver.reset(host, key)

    async def set_notify(self, host, _):
        policy = self.pick(list(creche.NotifyPolicy))
        await self.driver.set_notify(host, self.some_task(), policy)

    async def maintain(self, host, _):
        await host.maintenance(apply=self.pick([True, False]))
        await host.audit()

    async def check_isolation(self, host, key):
        await self.driver.check_isolation(host, key)
