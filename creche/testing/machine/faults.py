"""The ways in which storage fails, and when each is to strike."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable

import apsw
import attrs
import trio

from creche.model.enums import Word


class Fault(Word):
    #: A statement finds the ledger locked, and its busy timeout runs out.
    BUSY = "busy"
    #: A statement that writes, or a write to a file, finds the disk full.
    FULL = "full"
    #: A statement, a read or a write meets an I/O error.
    IO = "io"
    #: A sync fails. The commit seems to be rolled back, but a crash may bring it to light.
    SYNC = "sync"
    #: A commit is durable and visible, and is reported to have failed.
    LANDED = "landed"


_ERRORS: dict[Fault, Callable[[], apsw.Error]] = {
    Fault.BUSY: lambda: apsw.BusyError("database is locked"),
    Fault.FULL: lambda: apsw.FullError("database or disk is full"),
}


@attrs.define
class _Outage:
    skip: int
    seconds: float
    ends: float | None = None


class Faults:
    def __init__(self, note: Callable[[str], None]) -> None:
        #: How many operations each fault could have struck so far.
        self.chances: collections.Counter[Fault] = collections.Counter()
        self._outages: dict[Fault, _Outage] = {}
        self.last_struck = -math.inf
        self._note = note
        self._last = ""

    def plan(self, fault: Fault, *, skip: int, seconds: float) -> None:
        self._outages[fault] = _Outage(skip, seconds)
        self._last = ""

    def clear(self) -> None:
        self._outages.clear()

    @property
    def lasting(self) -> bool:
        """Whether a fault has begun, and is not yet over."""
        return any(trio.current_time() < (outage.ends or 0) for outage in self._outages.values())

    def strike(self, operation: str, *faults: Fault) -> None:
        """Raise SQLite's own error if one of ``faults`` is due."""
        # The pages of one write, or the rows of one statement, are one operation.
        if operation == self._last:
            return
        self._last = ""
        for fault in faults:
            self.chances[fault] += 1
            if (outage := self._outages.get(fault)) is None:
                continue
            if outage.skip:
                outage.skip -= 1
                continue
            now = trio.current_time()
            if outage.ends is None:
                outage.ends = now + outage.seconds
                lasting = f", for {outage.seconds:g} s" if 0 < outage.seconds < math.inf else ""
                self._note(f"fault: {fault} at {' '.join(operation.split())[:60]}{lasting}")
            elif now >= outage.ends:
                del self._outages[fault]
                continue
            self.last_struck = now
            raise _ERRORS.get(fault, lambda: apsw.IOError("disk I/O error"))()
        self._last = operation
