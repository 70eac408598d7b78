"""Tasks that follow a script, and a record of their real effects, which outlives any crash."""

import asyncio
import collections
import contextlib
import functools
import itertools
import json
import math
import zlib

import trio

import creche
from creche.testing import ScriptedBacking, ScriptedChannel


class BodyError(Exception):
    """What a body raises on purpose, outside any step."""


class ToolError(Exception):
    """What a step raises on purpose. No two have the same number."""


#: What a script catches.
CAUGHT_ERRORS = (
    ToolError,
    TimeoutError,
    creche.StepInterrupted,
    creche.TaskFailed,
    trio.TooSlowError,
    creche.RetryAfter,
)


class Outside:
    """What really happened. It is every host's ``deps``."""

    def __init__(self, sim):
        self.sim = sim
        #: Each task as last committed, pruned or not.
        self.committed = sim._world.witness.rows
        #: By host, the tasks that are in a step in its lane of one slot.
        self.in_narrow_lane = collections.defaultdict(list)
        self.chat = ScriptedChannel()
        self.backing = ScriptedBacking()
        self.remote = SlowRemote()
        #: What a body saw go wrong. An exception there would only fail its task.
        self.complaints = []
        self.serial = itertools.count()
        #: By task and place in its script, what a journalled call first gave.
        self.given = {}
        self.returned = set()
        #: The run ids that the backing has ever called gone.
        self.were_gone = set()
        self.jumps = []
        self.body_errors = collections.Counter()
        #: By idempotency key: how often a step has raised, and those that must not run again.
        self.refusals = collections.Counter()
        self.spent = set()
        #: The tasks whose cleanup for a real end has run.
        self.tidied = set()
        #: By task, the places in its script at which the body has charged a fee.
        self.fees = collections.defaultdict(set)
        #: The lane of one slot is counted over all hosts.
        self.shares_lane = False
        #: By task: the time before which its callers said that it must not begin, and when it did.
        self.not_before = {}
        self.began = {}
        #: By a task's first try, what its runs have written among its artifacts.
        self.files = collections.defaultdict(set)

    def put_off(self, task_id, until):
        self.not_before[task_id] = max(until, self.not_before.get(task_id, 0))
        self.check_start(task_id)

    def check_start(self, task_id):
        early = self.began.get(task_id, math.inf) < self.not_before.get(task_id, 0)
        self.expect(not early or self.jumps, f"{task_id} began early")

    def first_of(self, task_id):
        """The task that this one continues, through any number of retries."""
        while (earlier := self.committed[task_id].retry_of) is not None:
            task_id = earlier
        return task_id

    def expect(self, holds, complaint):
        if not holds:
            self.complaints.append(complaint)

    def same_again(self, place, value):
        first = self.given.setdefault(place, value)
        self.expect(first == value, f"{place} gave {first}, and then {value} on a replay")


class SlowRemote(creche.Remote):
    """Runs each task for 20 s."""

    def __init__(self):
        self.ends = {}
        self.stopped = set()

    async def start(self, assignment):
        await trio.lowlevel.checkpoint()
        self.ends.setdefault(assignment.task.task_id, trio.current_time() + 20)

    async def follow(self, assignment):
        task_id = assignment.task.task_id
        await assignment.report("working")
        await trio.sleep_until(self.ends[task_id])
        if task_id in self.stopped:
            return creche.Outcome("cancelled")
        return creche.Outcome("succeeded", summary=task_id, result=json.dumps(task_id))

    async def cancel(self, task):
        await trio.lowlevel.checkpoint()
        self.stopped.add(task.task_id)


class ScriptRun:
    """One run of a script: a list of ``[verb, *arguments]``, each a method here."""

    nap = staticmethod(trio.sleep)
    semaphore = trio.Semaphore

    def __init__(self, ctx):
        self.ctx = ctx
        self.outside = ctx.deps
        self.row = ctx.deps.committed[ctx.task_id]

    def same_unless_retried(self, name, value):
        # Nothing is recorded of a run that is being stopped, and `nest` retries what is inside it.
        retried = self.row.retry_of or "/" in name or self.ctx._run.actor.stopping
        if self.row.title in ("resumable", "narrow", "asyncio") and not retried:
            self.outside.same_again((self.ctx.task_id, name), value)

    async def together(self, *branches, race=False):
        async def run(branch):
            await branch()
            if race:
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for branch in branches:
                nursery.start_soon(run, branch)

    async def within(self, seconds, fails, fn):
        """Gives whether the time ran out."""
        with (trio.fail_after if fails else trio.move_on_after)(seconds) as scope:
            await fn()
        return scope.cancelled_caught

    async def run_script(self, script, prefix=""):
        for number, (verb, *arguments) in enumerate(script):
            await getattr(self, verb)(f"{prefix}{number}", *arguments)

    async def work(self, _, seconds):
        await self.nap(seconds)

    async def progress(self, name):
        await self.ctx.progress(f"at {name}")

    async def step(self, name, seconds):
        place = self.ctx.task_id, name

        async def effect(_) -> int:
            self.outside.expect(place not in self.outside.given, f"the step {place} ran twice")
            host = None if self.outside.shares_lane else self.row.holder
            lane = self.outside.in_narrow_lane[host] if self.row.title == "narrow" else []
            lane.append(self.ctx.task_id)
            try:
                self.outside.expect(len(set(lane)) == 1, f"{lane} share one slot")
                await self.nap(seconds)
            finally:
                lane.remove(self.ctx.task_id)
            return next(self.outside.serial)

        # With no argument, its inputs would be its closure, whose task id changes in a retry.
        self.outside.same_again(place, await self.ctx.step(name, effect, name))

    async def paid(self, name, seconds, cost, reserve, rate, how):
        """A step that streams and is charged, as a model's turn is."""
        ctx, outside = self.ctx, self.outside

        async def effect(name) -> int:
            await ctx.emit(next(outside.serial))
            if how == "nested":
                await self.paid(f"{name}/inner", 0, cost, reserve, None, None)
            await self.nap(seconds)
            await ctx.charge(usd=cost, tokens=7)
            await ctx.emit(next(outside.serial))
            if how == "refused" and not outside.refusals[key := ctx.idempotency_key]:
                outside.refusals[key] += 1
                raise creche.RetryAfter(2)
            return next(outside.serial)

        options = {"once": {"once": True}, "refused": {"retry": creche.Retry(2)}}.get(how, {})
        value = await ctx.step(name, effect, name, reserve={"usd": reserve}, rate=rate, **options)
        self.same_unless_retried(name, value)

    async def fee(self, name):
        """A charge by the body itself. The second unit tells it from the body's others."""
        self.outside.fees[self.ctx.task_id].add(name)
        await self.ctx.charge(fees=1, place=zlib.crc32(name.encode()))

    async def say(self, name):
        await self.ctx.emit(name)

    async def write_file(self, name):
        """The files of earlier runs and tries must still be there, and no others."""
        written = self.outside.files[self.outside.first_of(self.ctx.task_id)]
        found = {path.read_text() for path in self.ctx.artifacts.iterdir()}
        pruned = self.ctx._run.actor.ended
        self.outside.expect(found == written or pruned, f"{self.row} has {found}, not {written}")
        (self.ctx.artifacts / name.replace("/", " ")).write_text(name)
        written.add(name)

    async def sleep(self, name, seconds):
        now = self.outside.sim.now
        place = self.outside.first_of(self.ctx.task_id), name, "deadline"
        until = self.outside.given.setdefault(place, now() + seconds * 1000)
        await self.ctx.sleep(name, seconds)
        on_time = now() >= until or any(jump < 0 for jump in self.outside.jumps)
        self.outside.expect(on_time, f"{self.ctx.task_id} woke early")

    async def ask(self, name, timeout, reminders=0):
        """An answer that is sent by id ends with the prompt that it is for."""
        value, prompt = None, f"May I {name}?"
        for _ in range(1 + reminders):
            with contextlib.suppress(creche.SignalTimeout):
                value = await self.ctx.wait_signal("go", str, prompt=prompt, timeout=timeout)
                meant = value.partition(" ")[2]
                self.outside.expect(meant in ("", prompt), f"{prompt} was answered with {value}")
                self.took(name, value)
                break
        self.same_unless_retried(name, value)

    async def listen(self, name, timeout):
        value = None
        with contextlib.suppress(creche.SignalTimeout):
            value = await self.ctx.wait_signal(_queue_of(name), str, timeout=timeout)
            self.took("a queue", value)
        self.same_unless_retried(name, value)

    async def take_signals(self, name):
        values = await self.ctx.take_signals(_queue_of(name), str)
        for value in values:
            self.took("a queue", value)
        self.same_unless_retried(name, values)

    def took(self, name, value):
        self.outside.same_again(("signal", value), (self.outside.first_of(self.ctx.task_id), name))

    async def tool(self, name, seconds, refusals, how):
        """A step that raises so many times before it gives a value."""
        await self._use(name, name, seconds, refusals, how)

    async def _use(self, step, name, seconds, refusals, how):
        outside, keys = self.outside, []

        async def effect(name) -> tuple[str, int]:
            keys.append(key := self.ctx.idempotency_key)
            outside.same_again((self.ctx.task_id, name, "key"), key)
            outside.same_again(("key", key), name)
            outside.expect(key not in outside.spent, f"the step {name} of {self.row} ran twice")
            outside.spent.update([key] * (how == "once"))
            await self.nap(seconds)
            if outside.refusals[key] < refusals:
                outside.refusals[key] += 1
                outside.spent.discard(key)
                raise ToolError(next(outside.serial))
            return name, next(outside.serial)

        options = {
            "once": {"once": True},
            "retry": {"retry": creche.Retry(2)},
            "timeout": {"timeout": 1.5},
        }
        value = await self.ctx.step(step, effect, name, **options.get(how, {}))
        outside.spent.update(keys)
        outside.expect(value[0] == name, f"{self.ctx.task_id} {name} was given {value}")
        self.same_unless_retried(name, value)

    async def tools(self, name, at_once, *calls):
        """Branches that share a step's name, and a step that is given their order of ending."""
        ended, semaphore = [], self.semaphore(at_once)

        async def use(item, *call):
            async with semaphore:
                try:
                    await self._use(name, item, *call)
                except CAUGHT_ERRORS as error:
                    item = f"{item}: {error}"
            ended.append(item)

        await self.together(
            *(functools.partial(use, f"{name}.{n}", *call) for n, call in enumerate(calls))
        )
        if at_once < len(calls):
            ended.sort()  # a replay cannot keep their order if others get the semaphore first
        self.same_unless_retried(name, ended)
        await self.ctx.step(f"{name} sum", len, ended)

    async def catch(self, name, script, fallback):
        caught = None
        try:
            await self.run_script(script, f"{name}-")
        except* CAUGHT_ERRORS as errors:
            caught = sorted(map(str, _leaves(errors)))
        self.same_unless_retried(name, caught)
        if caught:
            await self.run_script(fallback, f"{name}-else-")

    async def limit(self, name, seconds, fails, script):
        ran_out = await self.within(seconds, fails, lambda: self.run_script(script, f"{name}-"))
        self.same_unless_retried(name, ran_out)

    async def race(self, name, *scripts):
        finishers = []

        async def run(number):
            await self.run_script(scripts[number], f"{name}.{number}.")
            finishers.append(number)

        await self.together(*(functools.partial(run, n) for n in range(len(scripts))), race=True)
        self.same_unless_retried(name, finishers[:1])

    async def nest(self, name, script):
        """Run a script inside a step."""
        await self.ctx.step(name, self.run_script, script, f"{name}/", retry=creche.Retry(2))

    async def tidy(self, name, script):
        """Run a script, and then a step of cleanup unless the task is only suspended."""
        try:
            await self.run_script(script, f"{name}-")
        finally:
            if not self.ctx.suspending:
                with self.ctx.settling():
                    await self.ctx.step(f"{name} tidy", self.outside.tidied.add, self.ctx.task_id)

    async def child(self, name, kind, script, then, options=None):
        call = call_of(kind, [["mark", name], *script])
        handle = await self.ctx.spawn(call, detach=then == "detach", **options or {})
        self.same_unless_retried(name, handle.id)
        if then == "wait":
            self.outside.expect(
                await handle.result() == handle.id, f"{handle} gave another's result"
            )
        elif then == "cancel":
            self.outside.expect(not (await handle.cancel()).active, f"{handle} outlived a cancel")
        elif then == "give_up":
            await self.within(2, False, handle.wait)

    async def fan(self, name, kind, scripts, how):
        handles = [
            await self.ctx.spawn(call_of(kind, [["mark", f"{name}.{number}"], *script]))
            for number, script in enumerate(scripts)
        ]
        if how == "gather":
            results = await creche.gather(handles)
            self.outside.expect(results == [h.id for h in handles], "gather mixed up its results")
        else:
            self.same_unless_retried(name, (await creche.wait_first(handles)).id)

    async def mark(self, _, __):
        """Tells apart children that are otherwise alike."""

    async def branches(self, name, *scripts):
        await self.together(
            *(functools.partial(self.run_script, s, f"{name}.{n}.") for n, s in enumerate(scripts))
        )

    async def fail(self, _, times):
        if self.outside.body_errors[self.ctx.task_id] < times:
            self.outside.body_errors[self.ctx.task_id] += 1
            raise BodyError

    async def block(self, _):
        raise creche.Blocked("It needs a key.")

    async def slow_cleanup(self, _, seconds, cleanup):
        """Work, and then clean up for a while, cancelled or not."""
        try:
            await self.nap(seconds)
        finally:
            with self.ctx.settling():
                await self.nap(cleanup)

    async def shield(self, _, seconds):
        with trio.CancelScope(shield=True):
            await trio.sleep(seconds)


class AsyncioScriptRun(ScriptRun):
    nap = staticmethod(asyncio.sleep)
    semaphore = asyncio.Semaphore

    async def together(self, *branches, race=False):
        async def run(branch):
            await branch()
            for task in tasks if race else ():
                task.cancel()

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run(branch)) for branch in branches]

    async def within(self, seconds, fails, fn):
        try:
            async with asyncio.timeout(seconds) as limit:
                await fn()
        except TimeoutError:
            if fails or not limit.expired():
                raise
            return True
        return False

    async def shield(self, _, seconds):
        await asyncio.shield(asyncio.sleep(seconds))


def _queue_of(name):
    """Branches that took from one queue could swap what they took."""
    return f"note {name}" if "." in name else "note"


def _leaves(error):
    return [leaf for each in getattr(error, "exceptions", ()) for leaf in _leaves(each)] or [error]


async def scripted(ctx: creche.Context[Outside], script: str) -> str:
    ctx.deps.began.setdefault(ctx.task_id, ctx.deps.sim.now())
    ctx.deps.check_start(ctx.task_id)
    run = ScriptRun if trio.lowlevel.in_trio_task() else AsyncioScriptRun
    await run(ctx).run_script(json.loads(script))
    ctx.deps.returned.add(ctx.task_id)
    return ctx.task_id


KINDS = {
    name: creche.task(name=name, **options)(scripted)
    for name, options in {
        "plain": {},
        "resumable": {"resume": True},
        "retried": {"retry": creche.Retry(3)},
        "durable": {"resume": True, "retry": creche.Retry(3), "timeout": 40},
        "watched": {"idle_timeout": 8, "lane": "narrow"},
        "narrow": {"resume": True, "lane": "narrow"},
        "remote": {"lane": "remote"},
        "asyncio": {"resume": True, "loop": "asyncio"},
    }.items()
}


def call_of(kind, script):
    return KINDS[kind](json.dumps(script))
