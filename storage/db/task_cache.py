"""The tasks and accounts that a writer keeps in memory from one transaction to the next.

It saves reading a row again for each change to it. Without the tasks that the host holds, a no-op
task takes about 7% more CPU. Without the runs, the benchmark of reported tasks takes about 20%
more. The writer clears it whenever another process has committed.
"""

import collections

from creche.model.admission import Account
from creche.model.task import TaskRow

#: The most reported runs that are remembered. One that is forgotten costs a query.
_RUNS = 4096
_ACCOUNTS = 4096


class TaskCache:
    def __init__(self) -> None:
        #: The tasks that this host holds, and the active ones of `runs`.
        self.tasks: dict[str, TaskRow] = {}
        #: The ids of each run's reported tasks, oldest first.
        self.runs: collections.OrderedDict[str, tuple[str, ...]] = collections.OrderedDict()
        #: Those that were used lately. ``None`` for one that does not exist.
        self.accounts: dict[str, Account | None] = {}

    def clear(self) -> None:
        self.accounts.clear()
        self.tasks.clear()
        self.runs.clear()

    def trim(self, host: str, touched: set[str]) -> None:
        """Of the tasks that a transaction ``touched``, drop those unlikely to be needed again."""
        tasks, runs = self.tasks, self.runs
        if len(self.accounts) > _ACCOUNTS:
            self.accounts.clear()
        while len(runs) > _RUNS:
            touched.update(runs.popitem(last=False)[1])
        for task_id in touched:
            record = tasks.get(task_id)
            if record is None or record.holder == host:
                continue
            if record.ended_at is not None or task_id not in runs.get(record.run_id or "", ()):
                del tasks[task_id]
