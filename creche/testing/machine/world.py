"""All that the hosts of one simulated run share."""

from __future__ import annotations

import contextlib
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import outcome
import trio

from creche.testing.invariants import LIVE, Witness
from creche.testing.machine import asyncio_threads, trio_threads
from creche.testing.machine.asyncio_loop import VirtualLoop
from creche.testing.machine.disk import Disk
from creche.testing.machine.faults import Fault, Faults
from creche.testing.machine.threads import Threads
from creche.testing.machine.timeline import Timeline
from creche.testing.machine.virtual_time import VirtualEnvironment
from creche.testing.trio_internals import scopes_around

if TYPE_CHECKING:
    from creche.testing.machine.process import Process

#: So many storage operations with no time passing are taken for a loop that never ends.
_SPIN = 50_000
#: Seconds after a fault by which every actor has tried again.
_RECOVERY = 2


class Crash(NamedTuple):
    """A crash that is planned for the run's nth transaction."""

    transaction: int
    after: bool
    power: bool


class World:
    def __init__(self, directory: Path, seed: int, patience: float, thread_patience: float) -> None:
        self.clock = VirtualEnvironment()
        self.disk = Disk(directory)
        # With the seed alone, a second run on one ledger would draw the ids of the first.
        past = self.disk.past()
        self.random = random.Random(f"{seed} {past}")
        self._seed = f"module {seed} {past}"
        self.threads = Threads(thread_patience, self.give_up)
        self.timeline = Timeline()
        self.witness = Witness(self.timeline, self.clock.now)
        self.faults = Faults(self.timeline.note)
        #: Around the whole scenario. It is cancelled when the run is given up on.
        self.scope = trio.CancelScope()
        self.deadline = trio.CancelScope(relative_deadline=patience)
        #: The hosts that are open, or opening or closing.
        self.processes: list[Process] = []
        self.hosts_opened = 0
        #: The ids of the hosts that have crashed or closed.
        self.departed: set[str] = set()
        #: The most seconds that an operation on storage takes.
        self.latency = 0.0
        #: Set and replaced at each commit.
        self.changed = trio.Event()
        self.crashes: set[Crash] = set()
        self.transactions = 0
        #: The transactions that wrote something.
        self.commits: list[int] = []
        self._exposure: tuple[list[int], Counter[Fault]] | None = None
        self._spin = (0.0, 0)
        self._slow_until = -math.inf
        self._replacements = contextlib.ExitStack()
        self._has_asyncio = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the run. Threads take turns, and the `random` module follows the seed."""
        before = random.getstate()
        random.seed(self._seed)
        try:
            with trio_threads.take_turns(self.threads, self._caller_is_dead), self._replacements:
                yield
        finally:
            self.threads.close()
            random.setstate(before)

    def new_loop(self, is_dead: Callable[[], bool]) -> VirtualLoop:
        if not self._has_asyncio:  # a run with no asyncio body needs nothing of anyio
            try:
                self._replacements.enter_context(asyncio_threads.take_turns(self.threads))
            except RuntimeError as error:
                # Or only the task would fail, which a scenario need not notice.
                self._replacements.callback(outcome.Error(error).unwrap)
                raise
            self._has_asyncio = True
        return VirtualLoop(self.threads, is_dead)

    def _caller_is_dead(self) -> Callable[[], bool]:
        scopes = list(scopes_around(trio.lowlevel.current_task()))
        hosts = [process for process in self.processes if process.scope in scopes]
        return lambda: any(process.dead for process in hosts)

    def announce_commit(self) -> None:
        self.commits.append(self.transactions)
        self.changed.set()
        self.changed = trio.Event()

    def crash(self, victims: list[Process], *, power: bool = False) -> None:
        for process in list(self.processes):
            if power or any(process.is_within(victim) for victim in victims):
                process.kill()
        if power:
            self.timeline.note("the power is cut")
            self.disk.lose_power()

    def dawdling(self, seconds: float) -> float:
        """Note that an operation on storage takes so long."""
        self._slow_until = max(self._slow_until, trio.current_time() + seconds)
        return seconds

    def check_quiet(self) -> None:
        """Nothing can run until time passes. Have the witness look, unless a fault may be why."""
        hosts = [process for process in self.processes if not process.dead and process.serving]
        disturbed = max(self._slow_until, self.faults.last_struck) + _RECOVERY
        if hosts and len(hosts) == len(self.processes) and trio.current_time() > disturbed:
            hosts[0].inspect(lambda db: self.witness.quiet(db, self.departed))

    def heal(self) -> tuple[list[int], Counter[Fault]]:
        """End all faults. Gives the commits and chances of a fault before the first healing."""
        self._exposure = self._exposure or (list(self.commits), self.faults.chances.copy())
        self.faults.clear()
        self.crashes.clear()
        self.latency = 0
        return self._exposure

    def tick(self) -> None:
        """Count an operation on storage."""
        (then, count), now = self._spin, trio.current_time()
        self._spin = now, count + 1 if now == then else 0
        if count == _SPIN:
            self.give_up(
                f"{_SPIN} operations on storage went by with no time passing; if that is no "
                "endless loop, let some pass now and then, as with trio.sleep(1)"
            )

    def give_up(self, why: str) -> None:
        self.witness.broken(LIVE, why)
        self.crash(self.processes)
        self.scope.cancel()
