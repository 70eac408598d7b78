"""A step's place among trio's worker threads, taken before the step is admitted.

Otherwise it could be admitted and then queue for a thread, and so start in a pause, or at the same
moment as the steps that its rate had admitted before it.
"""

import math

import trio


class ThreadPlace:
    """A token of trio's default limiter. `trio.to_thread.run_sync` takes this as its limiter."""

    def __init__(self, timeout: float | None) -> None:
        self._limiter = trio.to_thread.current_default_thread_limiter()
        self._timeout = timeout or math.inf
        self._held = self._in_use = False

    async def take(self) -> None:
        """After the step's timeout it goes on without one, so that the step can time out."""
        with trio.move_on_after(self._timeout):
            await self._acquire()

    def give_back(self) -> None:
        """A thread that is running keeps the place until it returns."""
        if self._held and not self._in_use:
            self._held = False
            self._limiter.release_on_behalf_of(self)

    async def acquire_on_behalf_of(self, _: object) -> None:
        await self._acquire()
        self._in_use = True

    def release_on_behalf_of(self, _: object) -> None:
        self._in_use = False
        self.give_back()

    async def _acquire(self) -> None:
        if not self._held:
            await self._limiter.acquire_on_behalf_of(self)
            self._held = True
