"""The settlement grace: how long cancelled work has to clean up, kept with cancel scopes."""

import contextlib
import math
from collections.abc import Iterator

import trio

# Cleanup that the end of the grace cuts off has this long to unwind, or to finish a KILL.
_UNWIND = 1.0


class Grace:
    """A scope for some work, and shielded scopes for its cleanup that all end together."""

    __slots__ = ("_cleanups", "_seconds", "ends", "scope")

    def __init__(self, seconds: float) -> None:
        self.scope = trio.CancelScope()
        #: On trio's clock.
        self.ends = math.inf
        self._seconds = seconds
        self._cleanups: set[trio.CancelScope] | None = None

    @property
    def in_cleanup(self) -> bool:
        """Some of the work is inside `settling`."""
        return bool(self._cleanups)

    def begin(self, reason: str = "cancelled") -> None:
        """Cancel the work, and start the time for its cleanup."""
        self.ends = min(self.ends, trio.current_time() + self._seconds)
        self.scope.cancel(reason)
        for cleanup in self._cleanups or ():
            cleanup.deadline = self.ends

    @contextlib.contextmanager
    def settling(self) -> Iterator[trio.CancelScope]:
        if self._cleanups is None:
            self._cleanups = set()
        with trio.CancelScope(shield=True, deadline=self.ends) as scope:
            self._cleanups.add(scope)
            try:
                yield scope
            finally:
                self._cleanups.remove(scope)

    async def wait_spent(self) -> None:
        """Wait for the end of the grace, and for any cleanup that it cuts off to unwind."""
        await trio.sleep_until(self.ends)
        # With no grace at all, even work that stops promptly needs a moment to do so.
        if self._cleanups is not None or not self._seconds:
            await trio.sleep(_UNWIND)
