"""A run's ``timeout`` and ``idle_timeout``, kept with one alarm."""

import math
from collections.abc import Callable

import trio

from creche.actors.run.slots import LaneSlot
from creche.actors.timers.alarm_heap import Alarm, Alarms
from creche.model.end_of_run import Stop
from creche.model.enums import Status
from creche.model.task import Outcome, TaskRow


class TimeLimits:
    """Calls ``stop`` when the first of the two limits is reached.

    Progress does not move the alarm, since it may come thousands of times a second. The alarm
    rings at the old deadline, finds a later one, and is set again.
    """

    __slots__ = ("_alarm", "_alarms", "_began", "_idle", "_paused_at", "_stop", "_total")

    def __init__(
        self,
        alarms: Alarms,
        record: TaskRow,
        idle: tuple[float, LaneSlot] | None,
        stop: Callable[[Stop], None],
    ) -> None:
        """``idle`` is the idle timeout, with the slot that knows when there last was progress."""
        self._alarms = alarms
        self._idle = idle
        self._stop = stop
        self._began = trio.current_time()
        self._total = (math.inf, "")
        if record.timeout is not None:
            left = record.timeout - record.time_used / 1000
            self._total = (self._began + left, f"Timed out after {record.timeout:g} s.")
        self._alarm: Alarm | None = None
        self._paused_at = self._began if record.paused else None
        self.reset()

    def set_paused(self, paused: bool) -> None:
        """Neither limit runs while the task is paused, and the idle one then starts afresh."""
        now = trio.current_time()
        if self._paused_at is not None:
            deadline, message = self._total
            self._began, self._total = now, (deadline + now - self._paused_at, message)
        self._paused_at = now if paused else None
        self.reset()

    def reset(self) -> None:
        """Set the alarm again, as when the run has parked or has its slot back."""
        self.cancel()
        self._alarm = self._alarms.set(self._next_limit()[0], self._ring)

    def cancel(self) -> None:
        self._alarms.unset(self._alarm)

    def _ring(self) -> None:
        deadline, message = self._next_limit()
        if trio.current_time() < deadline:
            self.reset()
        else:
            self._stop(Stop(Outcome(Status.TIMED_OUT, error=message), TimeoutError(message)))

    def _next_limit(self) -> tuple[float, str]:
        """The earlier deadline, and the error to give at it."""
        if self._paused_at is not None:
            return math.inf, ""
        if self._idle is None:
            return self._total
        seconds, slot = self._idle
        if slot.resting:
            return self._total
        deadline = max(self._began, slot.touched) + seconds
        return min(self._total, (deadline, f"Timed out after {seconds:g} s with no progress."))
