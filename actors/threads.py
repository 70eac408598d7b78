"""Run blocking calls on threads, even while the system refuses to start one.

A single command can use up the process limit, which counts threads too. The host must then go on
committing, and must be able to find and stop that command. So each open host keeps one spare
thread, and a call for which no thread can be started waits its turn on a spare.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import outcome
import trio

from creche.model.errors import StorageError

T = TypeVar("T")

_PATIENCE = 0.002
_MOST_PATIENCE = 0.032
_LOAN = 0.001
_RETRY = 0.05


class _Spares:
    """The spare threads of all the hosts in one `trio.run`."""

    def __init__(self) -> None:
        self.count = 0
        #: ``None`` ends the thread that takes it.
        self.calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def serve(self) -> None:
        while (call := self.calls.get()) is not None:
            call()
            del call  # or its result would be kept until the next shortage


_SPARES = trio.lowlevel.RunVar[_Spares | None]("creche.spare_threads", default=None)


@contextlib.contextmanager
def keep_spare() -> Iterator[None]:
    """Keep a thread for `run` to fall back on."""
    spares = _SPARES.get() or _Spares()
    _SPARES.set(spares)
    try:
        threading.Thread(target=spares.serve, name="creche-spare", daemon=True).start()
    except RuntimeError as error:
        raise StorageError(
            f"a host needs a thread to use its ledger ({error}); "
            "end some processes, or raise the process limit"
        ) from error
    spares.count += 1
    try:
        yield
    finally:
        spares.count -= 1
        spares.calls.put(None)


class ThreadJob(Generic[T]):
    """A call on a thread. It counts against no limiter, which a host's own threads could fill."""

    result: outcome.Outcome[T]

    def __init__(self, blocking: Callable[[], T]) -> None:
        self.done = trio.Event()
        self.finished = threading.Lock()
        self.finished.acquire()
        self._blocking = blocking
        self._token = trio.lowlevel.current_trio_token()

    def start(self) -> None:
        """Start on a thread of its own. Raises `RuntimeError` if the system has none to give."""
        trio.lowlevel.start_thread_soon(self._blocking, self._deliver)

    def run_here(self) -> None:
        self._deliver(outcome.capture(self._blocking))

    def _deliver(self, result: outcome.Outcome[T]) -> None:
        self.result = result
        self.finished.release()
        with contextlib.suppress(trio.RunFinishedError):  # it was abandoned
            self._token.run_sync_soon(self.done.set)


async def run(blocking: Callable[[], T]) -> T:
    """Run ``blocking`` off the loop, to its end. Cancellation does not cut the wait short."""
    job, patience = ThreadJob(blocking), _PATIENCE
    try:
        job.start()
    except RuntimeError:
        if (spares := _SPARES.get()) is None or not spares.count:
            raise
        spares.calls.put(job.run_here)
    while not job.done.is_set():
        with trio.CancelScope(shield=True, relative_deadline=patience):
            await job.done.wait()
        # A busy loop drops the GIL at every poll for I/O and takes it straight back, so
        # Python never sees a thread as starved. Stand still for a moment in its favour.
        if trio.lowlevel.current_statistics().tasks_runnable:
            before = time.process_time()
            job.finished.acquire(timeout=_LOAN)
            # A thread that made little use of it is waiting for the disk or for another process's
            # lock, and the loop must not. So the next loan comes later each time.
            starved = time.process_time() - before > _LOAN / 2
            patience = _LOAN if starved else min(2 * patience, _MOST_PATIENCE)
    return job.result.unwrap()


async def run_abandonable(blocking: Callable[[], T]) -> T:
    """For a call that may never return. It takes no spare, and a cancel leaves it running."""
    await trio.lowlevel.checkpoint_if_cancelled()
    job = ThreadJob(blocking)
    while True:
        with contextlib.suppress(RuntimeError):
            job.start()
            break
        await trio.sleep(_RETRY)
    await job.done.wait()
    return job.result.unwrap()
