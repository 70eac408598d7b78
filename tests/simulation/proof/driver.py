"""Calls hosts, remembers what they acknowledged, and checks the promises after a run.

The simulation's own witness checks each commit. What is here needs to know the workload.
"""

import collections
import contextlib
import logging
import logging.handlers
import sys
import threading

import psutil
import trio

import creche
from creche.storage.db.ledger import ARTIFACTS
from creche.storage.simulation_queries import whole_rows
from proof.scripted_tasks import CAUGHT_ERRORS, KINDS, BodyError, Outside, call_of

ORIGINS = {"ann": creche.Origin("chat", "ann"), "bob": None, "gone": creche.Origin("chat", "gone")}
SETTINGS = {
    "settlement_grace": 10,
    "gone_grace": 45,
    "silence_grace": 90,
    "send_timeout": 5,
    "send_attempts": 4,
}
#: What a call may raise while faults and other callers get in its way.
REFUSALS = (creche.StorageError, creche.HostClosed, creche.Conflict, creche.NotFound)
#: Once faults have stopped, all work must end within so many seconds.
LIVENESS = 3600
_OWN_ERRORS = (
    *(error.__name__ for error in (BodyError, *CAUGHT_ERRORS)),
    "is being stopped",
    "has ended or moved on",
    "as reported",
    "is in the remote lane",
)
_OVERSLEPT = """
    SELECT task_id FROM tasks AS t WHERE status = 'running' AND holder IS NULL AND NOT remote
    AND definition IS NOT NULL AND verdict IS NULL AND waiting_on NOT IN ('lane', 'backoff')
    AND NOT (waiting_on = 'pause' AND paused_at IS NOT NULL AND cancel_requested_at IS NULL)
    AND (cancel_requested_at IS NOT NULL
        OR NOT EXISTS (SELECT 1 FROM waits WHERE task_id = t.task_id AND state = 'open')
        OR EXISTS (SELECT 1 FROM waits WHERE task_id = t.task_id
            AND (state = 'over' OR state = 'open' AND deadline < ?)))
"""
_HOLDING = """
    SELECT task_id FROM tasks WHERE pause_root OR paused_at NOT NULL AND ended_at IS NULL
    OR coalesce(first_try, task_id) IN (
        SELECT address FROM waits WHERE kind = 'budget' AND state = 'open')
"""


class Sessions(creche.Sessions):
    async def exists(self, key):
        return key != "gone"


class Driver:
    """Opens the hosts of one simulated run, and makes every call on them."""

    def __init__(self, sim, *, slots=3, shared=False, rate=2, **settings):
        self.sim = sim
        self.outside = Outside(sim)
        self.settings = creche.Settings(**SETTINGS | settings)
        self.slots = slots
        self.outside.shares_lane = shared
        self.rate = creche.Rate(rate, per=3)
        self._began = sim.now()
        #: The session of each task whose creation was acknowledged.
        self.promised = {}
        self.keys = {}
        self.flows = {}
        self.runs = {}
        #: Tasks whose notices a caller gave up, and sessions that did so with a reset.
        self.silenced = set()
        #: Tasks whose notices were sent again, and sessions whose purge was begun.
        self.redelivered = set()
        self.purged = set()
        self.read = []
        #: A host died, or failed to commit its last outcomes.
        self.host_failed = False
        self._committed = self.outside.committed

    async def run_host(self, block, *, visitor=False):
        """Open a host for ``block(host)``. Gives whether the block came to its end."""
        outside, finished, closed = self.outside, False, False
        options = {"settings": self.settings, "visitor": visitor}
        if not visitor:
            narrow = creche.Lane(1, shared=outside.shares_lane)
            options |= {
                "tasks": KINDS.values(),
                "deps": outside,
                "channels": {"chat": outside.chat},
                "backings": {"acp": outside.backing},
                "sessions": Sessions(),
                "lanes": {"default": self.slots, "narrow": narrow, "remote": outside.remote},
                "rates": {"api": self.rate},
            }
        with contextlib.suppress(creche.StorageError):
            async with self.sim.open_host(**options) as host:
                await block(host)
                finished = True
            closed = True
        self.host_failed |= not closed
        return finished

    async def run_client(self, block):
        with contextlib.suppress(creche.StorageError):
            async with self.sim.open_client() as client:
                await block(client)

    def jump(self, seconds):
        self.outside.jumps.append(seconds)
        self.sim.jump(seconds)

    def session(self, host, key):
        return host.session(key, origin=ORIGINS[key])

    def acknowledged(self, task_id, key):
        assert task_id in self._committed, f"{task_id} was acknowledged before it was committed"
        self.promised[task_id] = key

    async def spawn(self, host, key, kind, script, /, *, flow=None, **options):
        called = self.sim.now()
        handle = await (flow or self.session(host, key)).spawn(call_of(kind, script), **options)
        self.acknowledged(handle.id, key)
        wait = options.get("delay") or options.get("debounce") or 0
        start = options["at"].timestamp() * 1000 if "at" in options else called + wait * 1000
        if wait or "at" in options:
            self.outside.put_off(handle.id, round(start))
        if "key" in options and not options.keys() & {"exclusive", "debounce"}:
            first = self.keys.setdefault((key, options["key"]), handle.id)
            assert first == handle.id or await host.get(first) is None, "one key gave two tasks"
        return handle

    async def cancel(self, view, task_id):
        result = await view.cancel(task_id)
        if result.cancelled:
            assert self._committed[task_id].status == "cancelled"
        elif result.found and result.task.active:
            assert result.task.cancel_refusal, f"a cancel left {result.task} active for no reason"

    async def signal(self, view, task_id, name):
        await view.signal(task_id, name, str(next(self.outside.serial)))

    async def answer(self, view, question):
        await view.answer(question.id, f"{next(self.outside.serial)} {question.prompt}")

    async def retry(self, host, task_id, from_step=None):
        handle = await host.retry(task_id, from_step=from_step)
        self.acknowledged(handle.id, handle._watch.record.owner_key)
        if from_step is None:
            old, new = [await host.steps(each) for each in (task_id, handle.id)]
            kept = [(step.name, step.value) for step in new]
            lost = [s for s in old if s.status == "succeeded" and (s.name, s.value) not in kept]
            assert not lost, f"a retry of {task_id} lost {lost}"
        return handle

    async def reset(self, host, key):
        self.silenced.add(key)
        earlier = {task_id for task_id, owner in self.promised.items() if owner == key}
        await host.session(key).reset()
        heard = {notice.task_id for notice in await host.session(key).notices()}
        assert not heard & earlier - self.silenced, (
            f"{key} heard of {heard & earlier} after its reset"
        )

    async def purge(self, host, key):
        self.silenced.add(key)
        self.purged.add(key)
        earlier = {task_id for task_id, owner in self.promised.items() if owner == key}
        await host.session(key).purge()
        left = earlier & {task.task_id for task in await host.list()}
        assert not left, f"a purge left {left}"
        files = {
            task_id for task_id in earlier if (self.sim.state_dir / ARTIFACTS / task_id).exists()
        }
        assert not files, f"a purge left the files of {files}"

    async def pause(self, view, task_id):
        record = await view.pause(task_id)
        assert record.paused or not record.active, f"{record} was not paused"

    async def redeliver(self, view, task_id):
        self.redelivered.add(task_id)
        await view.redeliver(task_id)

    async def dismiss(self, view, task_id):
        self.silenced.add(task_id)
        await view.dismiss(task_id)

    async def follow_stream(self, view, task_id):
        """A reader that follows a stream to its end gets what one that comes later does."""
        followed = [chunk async for chunk in (await view.handle(task_id)).stream()]
        assert followed == await view.chunks(task_id), f"a reader of {task_id} got {followed}"

    async def release(self, view):
        """Undo the pauses, and lift the budgets that steps wait for."""
        for (task_id,) in await view._registry.read(lambda db: db.execute(_HOLDING).fetchall()):
            with contextlib.suppress(creche.Conflict, creche.NotFound):
                await view.set_budget(task_id, None)
                await view.unpause(task_id)

    async def set_notify(self, host, task_id, policy):
        self.silenced.add(task_id)
        await host.set_notify(task_id, policy)

    async def report(self, host, key, runtime, **fields):
        """Create a reported task, and give its run id."""
        run_id = f"run {next(self.outside.serial)}"
        self.runs[run_id] = runtime
        task = await host.lifecycle.create_running(
            runtime=runtime,
            task="reported",
            run_id=run_id,
            owner_key=key,
            requester_origin=ORIGINS[key],
            **fields,
        )
        self.acknowledged(task.task_id, key)
        return run_id

    async def read_inbox(self, host, key):
        chat = host.session(key)
        async for notice in chat.inbox():
            assert notice.session_key == key, f"{key} was handed {notice}"
            self.read.append(notice)
            await chat.ack(notice)

    async def check_isolation(self, host, key):
        """Try all that a session can do on a task of another's."""
        chat = host.session(key)
        assert {task.owner_key for task in await chat.list()} <= {key}
        assert {flow.owner_key for flow in await chat.flows()} <= {key}
        assert {notice.session_key for notice in await chat.notices()} <= {key}
        for task_id in [task for task, owner in self.promised.items() if owner != key][-1:]:
            assert await chat.get(task_id) is None, f"{key} sees {task_id}"
            assert await chat.get(task_id[-8:]) is None, f"{key} sees {task_id}"
            assert not (await chat.cancel(task_id)).found
            for attempt in (
                chat.history,
                chat.handle,
                chat.flow,
                chat.retry,
                chat.steps,
                chat.questions,
                lambda t: chat.signal(t, "go", "0"),
            ):
                with contextlib.suppress(creche.NotFound):
                    await attempt(task_id)
                    raise AssertionError(f"{key} reached {task_id} with {attempt}")

    async def wind_down(self, host):
        """End what would go on for ever. Faults have stopped."""
        outside = self.outside
        outside.chat.script, outside.chat.then = [], "accept"
        outside.backing.script, outside.backing.then = [], "accept"
        for job in await host.jobs():
            await host.session(job.owner_key).unschedule(job.job_id)
        for run_id in self.runs:
            if not isinstance(outside.backing.runs.get(run_id), creche.Gone):
                outside.backing.runs[run_id] = creche.Outcome("succeeded")
        outside.were_gone.update(outside.backing.cancelled)

    async def check_promises(self, host):
        """With no more faults, calls or restarts, see all work end and every promise kept."""
        await self.wind_down(host)
        pause, began = 2, trio.current_time()
        dead = set(self.sim._world.departed)
        while True:
            for notice in await host.notices():
                self.read.append(notice)
                await host.ack(notice)
            await self.sim.settle()
            stats, present = host.statistics(), await host._registry.read(whole_rows)
            if (elapsed := trio.current_time() - began) > 2:  # an actor's longest backoff is 1 s
                self._check_nothing_idles(host, present, stats)
                await self.release(host)
            if elapsed > 2 * self.settings.sweep_interval:
                assert not [task for task in present if task.holder in dead], "a sweep left zombies"
            stuck = [task for task in present if task.active or task.unreceived]
            busy = stats.tasks_held, stats.sends_under_way, *stats.slots_used.values()
            if not stuck and not any(busy):
                break
            assert elapsed < LIVENESS, f"still not over: {list(map(vars, stuck))} {stats}"
            await trio.sleep(pause := pause * 1.5)
        self._check_ended_run(present)
        await self._check_usage(host, present)
        counted = (await host.status()).summary.total
        assert counted == len(present) or counted == len(await host.list())
        for flow in await host.flows():
            assert flow.cancel_requested_at is None or flow.closed, f"{flow} is stuck in its cancel"

    async def _check_usage(self, host, tasks):
        """However often a body was replayed, each of its own charges counts once."""
        for task in tasks:
            places = self.outside.fees.get(task.task_id)
            if places and task.resume and not (task.retry_of or task.retried_as):
                with contextlib.suppress(creche.NotFound):
                    fees = (await host.usage(task.task_id, descendants=False)).get("fees", 0)
                    inside_step = any("/" in place for place in places)
                    assert fees <= len(places) or inside_step, f"{fees} fees for {places}"
        if self.outside.fees and not self.purged:
            by_session = [(await host.session(key).usage()).get("fees", 0) for key in ORIGINS]
            assert sum(by_session) == (await host.usage()).get("fees", 0)

    def _check_nothing_idles(self, host, tasks, stats):
        """A lost wake-up would otherwise be hidden by the next sweep."""
        # After a jump of the clock, a host notices only at its next look.
        bindings = (0 if self.outside.jumps else self.sim.now(),)
        process = next(p for p in self.sim._world.processes if p.host_id == stats.host_id)
        asleep = process.inspect(lambda db: db.execute(_OVERSLEPT, bindings).fetchall())
        assert not asleep, f"still unloaded, with no wait to stay for: {asleep}"
        for task in tasks:
            if task.waiting_on == "lane" and task.holder in (None, stats.host_id):
                full = stats.slots_used[task.lane] == (1 if task.lane == "narrow" else self.slots)
                # Another host may have the one slot.
                full |= task.lane == "narrow" and any(
                    self.outside.shares_lane
                    and t.lane == "narrow"
                    and t.holder
                    and not t.waiting_on
                    for t in tasks
                )
                assert full or self.settings.session_slots, f"idle beside a free slot: {vars(task)}"
            if task.wake_at and task.holder in (None, stats.host_id) and not self.outside.jumps:
                # A run that is stopped stays parked through its grace.
                stopping = task.cancel_requested_at is not None or (
                    task.timeout is not None
                    and task.run_at is not None
                    and task.run_at + task.timeout * 1000 - task.time_used <= task.wake_at
                )
                assert task.wake_at >= self.sim.now() or stopping, f"overslept: {vars(task)}"

    def _check_ended_run(self, tasks):
        outside, settings = self.outside, self.settings
        assert not outside.complaints, outside.complaints
        # The clock goes back by less than a day in all.
        if (self.sim.now() - self._began) / 1000 + 86_400 < settings.retention:
            gone = self.promised.keys() - {task.task_id for task in tasks}
            gone = {task_id for task_id in gone if self.promised[task_id] not in self.purged}
            missing = {task_id for task_id in gone if self._committed[task_id].status != "lost"}
            assert not missing, f"acknowledged and gone: {missing}"
        notices = {}
        for notice in [*outside.chat.received, *self.read]:
            first = notices.setdefault(notice.key, notice)
            assert first == notice, f"one key for both {first} and {notice}"
            assert self.promised.get(notice.task_id, notice.session_key) == notice.session_key
        assert all(notice.origin == ORIGINS[notice.session_key] for notice in outside.chat.received)
        ended = set()
        for notice in outside.chat.received:
            # The budget of a task that has ended still holds its detached children.
            outlives = notice.kind == "budget" and notice.status not in ("queued", "running")
            in_time = notice.kind == "terminal" or outlives or notice.task_id not in ended
            assert in_time, f"too late: {notice}"
            ended.update([notice.task_id] * (notice.kind == "terminal"))
        told = collections.Counter(
            (notice.task_id, notice.status)
            for notice in notices.values()
            if notice.kind == "terminal"
        )
        twice = {task_id for (task_id, _), times in told.items() if times > 1} - self.redelivered
        assert not twice, f"announced under two keys: {twice}"
        for task_id, key in self.promised.items():
            row = self._committed[task_id]
            if not (row.notify_policy == "silent" or {task_id, key} & self.silenced):
                assert told[task_id, row.status], f"nobody was told of {row}"
        firings = [(task.owner_key, task.run_id) for task in tasks if task.runtime == "cron"]
        assert len(firings) == len(set(firings)), "a cron time fired twice"
        for task in tasks:
            self._check_ended_task(task)

    def _check_ended_task(self, task):
        outside, whole = self.outside, vars(task)
        assert not task.open_children, whole
        assert task.created_at <= (task.started_at or task.created_at) <= task.ended_at, whole
        if task.supervised:
            assert task.failures <= 2, whole
            if task.status == "succeeded" and task.terminal_outcome != "blocked":
                assert task.task_id in outside.returned, f"a false success: {whole}"
            elif task.status == "failed":
                # `BodyError` is never recorded, so a replay may lack what cut off a branch.
                raised = outside.first_of(task.task_id) in map(
                    outside.first_of, +outside.body_errors
                )
                diverged = raised and "nothing cuts it off now" in task.error
                assert diverged or any(own in task.error for own in _OWN_ERRORS), whole
            elif task.status == "lost" and "too long to resume" not in task.error:
                crashed = self.host_failed or any("crashes" in line for line in self.sim.timeline)
                assert crashed, f"lost, although no host died: {whole}"
        elif task.remote:
            if task.budgeted and task.status == "failed":
                assert "no budget can hold" in task.error, whole
                assert task.task_id not in outside.remote.ends, f"past its budget: {whole}"
            else:
                assert task.status in ("succeeded", "cancelled", "timed_out"), whole
            if task.status == "cancelled" and task.task_id in outside.remote.ends:
                assert task.stop_unconfirmed or task.task_id in outside.remote.stopped, whole
        elif task.runtime == "acp":
            if task.status == "lost":
                assert task.run_id in outside.were_gone, f"lost while alive: {whole}"
            elif task.status == "cancelled" and not task.stop_unconfirmed:
                assert task.run_id in outside.backing.cancelled, f"never stopped: {whole}"


@contextlib.contextmanager
def nothing_left_behind():
    """Check that no thread, file or process outlives the runs in the block.

    Nor may a host lose an actor. It would raise the fault that caused that, as a host that could
    not open does, and be started again with no harm seen.
    """
    me = psutil.Process()

    def count_open():
        return threading.active_count(), me.num_fds()

    before, errors = count_open(), logging.handlers.BufferingHandler(sys.maxsize)
    logging.getLogger("creche").addHandler(errors)
    logging.disable(logging.WARNING)  # each fault is rightly warned of
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        logging.getLogger("creche").removeHandler(errors)
    said = "\n".join(map(errors.format, errors.buffer))
    assert "has lost an actor" not in said, said
    after = count_open()
    assert all(now <= then for now, then in zip(after, before, strict=True)), (before, after)
