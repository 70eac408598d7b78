"""Run hosts on virtual time and a simulated machine, and crash them."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, TypeVar, Unpack, final

import trio

from creche.model import validation
from creche.model.errors import CrecheError, InvalidInput
from creche.supervisors.clients.asynchronous import AsyncClient, open_client
from creche.supervisors.definitions import Definition
from creche.supervisors.host import Host, HostOptions, open_host
from creche.supervisors.nurseries import open_plain_nursery
from creche.testing.invariants import LIVE, Violation
from creche.testing.machine.faults import Fault
from creche.testing.machine.process import Border, Process
from creche.testing.machine.threads import Killed
from creche.testing.machine.world import World
from creche.testing.trio_internals import run_seeded

T = TypeVar("T")

Scenario = Callable[["Simulation"], Awaitable[T]]


@final
class Simulation:
    """The production actors and real SQLite, on virtual time. One seed gives one run.

    Args:
        state_dir: Where the ledger is. By default each run has a temporary directory.
        patience: The virtual seconds, beyond those of `advance`, after which a run has hung.
        thread_patience: The real seconds after which a worker thread has hung.
        check: Whether a broken promise fails the run. Turn it off to tamper with the ledger.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        state_dir: str | os.PathLike[str] | None = None,
        patience: float = 2 * 86_400,
        thread_patience: float = 30,
        check: bool = True,
    ) -> None:
        self.seed = validation.integer(seed, "seed")
        self.patience = validation.duration(patience, "patience")
        self.thread_patience = validation.duration(thread_patience, "thread_patience")
        self.check = check
        self._state_dir = state_dir
        self._latest: World | None = None
        self._running = False

    def run(self, scenario: Scenario[T]) -> T:
        """Call ``scenario(sim)`` in a trio run of its own, and give what it returns.

        Whatever it raises comes out with a note of the seed and the timeline.

        Raises:
            Violation: A promise was broken, or the run hung.
        """
        if self._running:
            raise InvalidInput("this simulation is running already; make another")
        with contextlib.ExitStack() as cleanup:
            directory = self._state_dir or cleanup.enter_context(tempfile.TemporaryDirectory())
            self._running = True
            try:
                main = functools.partial(self._main, scenario, Path(directory))
                return run_seeded(main, seed=self.seed)
            except BaseException as error:
                if self._latest is not None:
                    timeline = self._latest.timeline.excerpt()
                    error.add_note(f"Simulation(seed={self.seed}) went like this:\n{timeline}")
                raise
            finally:
                self._running = False

    @property
    def state_dir(self) -> Path:
        return self._world.disk.directory

    @property
    def timeline(self) -> list[str]:
        """What has happened in this run or the last, a line for each event."""
        return [] if self._latest is None else self._latest.timeline.lines()

    def now(self) -> int:
        """The wall clock, in epoch milliseconds. It starts at 2030-01-01T00:00:00Z."""
        return self._world.clock.now()

    @contextlib.asynccontextmanager
    async def open_host(
        self,
        *,
        tasks: Iterable[Definition[Any, ..., object]] = (),
        deps: object = None,
        **options: Unpack[HostOptions],
    ) -> AsyncIterator[Host[Any]]:
        """Like `creche.open_host`. A crash ends the block quietly, in no time.

        A host that crashes while it is opening is started again.
        """
        tasks, tracer, lanes = list(tasks), options.get("tracer"), options.get("lanes")

        @contextlib.asynccontextmanager
        async def open_on(process: Process) -> AsyncIterator[Host[Any]]:
            world, dead = self._world, set(self._world.departed)
            given = options | {"environment": process, "tracer": Border(process, world, tracer)}
            async with open_host(self.state_dir, tasks=tasks, deps=deps, **given) as host:
                await trio.lowlevel.checkpoint_if_cancelled()
                process.inspect(functools.partial(world.witness.recovered, dead=dead))
                with process.serve(visitor=options.get("visitor", False), lanes=lanes or {}):
                    yield host

        async with self._in_process("host", open_on) as host:
            yield host

    def open_client(self) -> AbstractAsyncContextManager[AsyncClient]:
        """Like `creche.open_client`, in a process of its own that crashes as a host's does."""
        return self._in_process("client", lambda p: open_client(self.state_dir, environment=p))

    @contextlib.asynccontextmanager
    async def _in_process(
        self, role: str, open_on: Callable[[Process], AbstractAsyncContextManager[T]]
    ) -> AsyncIterator[T]:
        world, opened = self._world, False
        while not opened:
            world.disk.format()
            process = Process(world, role)
            raised: BaseException | None = None
            try:
                with process.scope:
                    async with open_on(process) as view:
                        await trio.lowlevel.checkpoint_if_cancelled()
                        opened = True
                        process.note("is open")
                        try:
                            yield view
                        except BaseException as error:
                            raised = error
                            raise
            except BaseException as error:
                if not process.dead or isinstance(error, KeyboardInterrupt):
                    raise
            finally:
                process.close()
            # A crash must not hide the failure of a test, but nothing else of it matters.
            if process.dead and raised is not None and _is_the_blocks_own(raised):
                raise raised
            await trio.lowlevel.checkpoint_if_cancelled()

    async def advance(self, seconds: float) -> None:
        """Let both clocks run on, and then `settle`."""
        seconds = validation.duration(seconds, "seconds")
        self._world.deadline.deadline += seconds
        await trio.sleep(seconds)
        await self.settle()

    async def settle(self) -> None:
        """Wait until nothing can run without time passing."""
        await self._world.threads.settle()
        self._world.check_quiet()

    def jump(self, seconds: float) -> None:
        """Set the wall clock forward or back while trio's stands still, as in a laptop's sleep."""
        self._world.timeline.note(f"the wall clock jumps by {seconds:+g} s")
        self._world.witness.limits.jumping()
        self._world.clock.jump(seconds)

    def crash(self, host: Host[Any] | None = None) -> None:
        """Kill every open host, or this one and any that were opened inside its block.

        As with SIGKILL, nothing more is written or sent. The block goes on to its next ``await``.
        """
        world = self._world
        host_id = host and host.statistics().host_id
        victims = [p for p in world.processes if host is None or p.host_id == host_id]
        if not victims:
            raise InvalidInput("there is no such open host; crash one inside its block")
        world.crash(victims)

    def cut_power(self) -> None:
        """Kill every open host, and undo each write that was not synced."""
        self._world.crash([], power=True)

    def fail(self, fault: Fault | str, *, skip: int = 0, seconds: float = 0) -> None:
        """Fail the next operation on storage that ``fault`` can strike, after ``skip`` of them.

        From then on they all fail for ``seconds``. With ``math.inf``, that is until `heal`.
        """
        lasting = validation.time_limit(seconds, "seconds")
        self._world.faults.plan(
            Fault(fault),
            skip=validation.integer(skip, "skip", least=0),
            seconds=float("inf") if lasting is None else lasting,
        )

    def slow_disk(self, seconds: float) -> None:
        """Have each operation on storage take up to ``seconds``, and news travel by polling."""
        self._world.latency = validation.duration(seconds, "seconds")

    def heal(self) -> None:
        """End every fault. A sweep injects none after this call."""
        world = self._world
        world.timeline.note("all faults end")
        world.heal()

    @property
    def _world(self) -> World:
        if not self._running or self._latest is None:
            raise InvalidInput("this simulation is not running; use it inside run(scenario)")
        return self._latest

    async def _main(self, scenario: Scenario[T], directory: Path) -> T:
        world = self._latest = World(directory, self.seed, self.patience, self.thread_patience)

        async def lose_patience(task_status: trio.TaskStatus[None]) -> None:
            with world.deadline:
                task_status.started()
                await trio.sleep_forever()
            world.give_up(
                f"the scenario is still waiting after {self.patience:g} s; if it should wait so "
                "long, use sim.advance or raise the simulation's patience"
            )

        try:
            with world.running(), world.scope:
                async with open_plain_nursery() as nursery:
                    await nursery.start(lose_patience)
                    result = await scenario(self)
                    nursery.cancel_scope.cancel()
        finally:
            # A broken promise comes first, since it may be why the scenario failed.
            broken = [v for v in world.witness.violations if self.check or v.startswith(LIVE)]
            if broken:
                raise Violation(broken[0])
        return result


def _is_the_blocks_own(error: BaseException) -> bool:
    """Whether it is more than what a host's death causes in the code that uses it."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_the_blocks_own, error.exceptions))
    return not isinstance(error, trio.Cancelled | Killed | CrecheError)
