"""The hosts of a ledger, and the queues of their lanes."""

from __future__ import annotations

from typing import final

import attrs


@final
@attrs.frozen(kw_only=True)
class HostReport:
    """A host that is open, or that died and has yet to be cleared up after."""

    host_id: str
    pid: int
    #: It holds its lock file.
    alive: bool
    #: When it opened or, while it has held tasks, last swept. In epoch milliseconds.
    seen_at: int
    #: The names of what it can run. A tool such as ``creche web`` has no definitions.
    definitions: tuple[str, ...]
    lanes: tuple[str, ...]
    #: The tasks in its memory: working, parked or settling.
    tasks_held: int


@final
@attrs.frozen(kw_only=True)
class LaneReport:
    """One lane, over all hosts."""

    name: str
    #: The ids of the live hosts that run tasks in it.
    hosts: tuple[str, ...]
    #: Their slots in all or, if it is ``shared``, their common limit. A remote lane has none.
    slots: int
    shared: bool
    #: The tasks that have a slot on a live host.
    working: int
    #: The tasks that wait for a slot, and when the oldest of them was spawned.
    queued: int
    oldest_created_at: int | None
