"""``creche watch``: a tree of what is going on. A frame reads about as many rows as it shows."""

from __future__ import annotations

import collections
import contextlib
import queue
import shutil
import signal
import sys
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from creche.cli import formatting
from creche.cli.invocation import Cli, Invocation
from creche.cli.tables import table
from creche.cli.terminal import plain
from creche.model.enums import ACTIVE, Status
from creche.model.flows import FlowRecord
from creche.model.ids import SHORT
from creche.model.reports.board import span
from creche.model.validation import millis
from creche.storage import flows, reports
from creche.storage.db.ledger import Source
from creche.storage.hosts import settings_left
from creche.storage.tasks import list_lines
from creche.storage.tasks.list_filters import Filter
from creche.storage.tasks.list_lines import TaskLine

_PERIOD = 0.5
#: The lines of a frame that are not rows: the headline, the headings and the count left out.
_CHROME = 3
#: The most ancestors that are looked up for one task.
_DEPTH = 8


class _TreeNode(NamedTuple):
    id: str
    parent: str | None
    subject: TaskLine | FlowRecord


def watch(*, once: bool = False, cli: Cli) -> None:
    """Show a live tree of flows and tasks, until Ctrl-C.

    Args:
        once: Print one frame and exit, as it does where the output is no terminal.
    """

    def frame() -> list[str]:
        return cli.read(lambda db: _frame(db, cli, shutil.get_terminal_size().lines))

    if once or not sys.stdout.isatty() or Console().is_dumb_terminal:
        print("\n".join(frame()))
        return
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        # Exit only between frames, or the terminal could be left on its alternate screen.
        for number in (signal.SIGINT, signal.SIGTERM):
            before = signal.signal(number, lambda received, _: signals.put(received))
            stack.callback(signal.signal, number, before)
        live = stack.enter_context(Live(screen=True, auto_refresh=False))
        while True:
            lines = (Text.from_ansi(line, no_wrap=True) for line in frame())
            live.update(Group(*lines), refresh=True)
            with contextlib.suppress(queue.Empty):
                signals.get(timeout=_PERIOD)
                return


def _frame(db: Source, cli: Invocation, height: int) -> list[str]:
    now, summary = cli.now(), reports.summary(db)
    headline = f"{formatting.pressure(summary)} · {summary.total} tracked"
    nodes = _choose(db, now, room=max(1, height - _CHROME))
    if not nodes:
        return [headline, "Nothing is active, and nothing has just ended."]
    tasks = [node.subject for node in nodes.values() if isinstance(node.subject, TaskLine)]
    gists = formatting.gists(db, cli, tasks)

    def describe(subject: TaskLine | FlowRecord) -> str:
        if isinstance(subject, TaskLine):
            return gists[subject.task_id]
        news = subject.blocked_summary or subject.current_step
        return f"{subject.goal}: {news}" if news else subject.goal

    drawn = list(_branches(nodes))
    subjects = [node.subject for _, node in drawn]
    lines = table(
        {
            "Id": [node.id[-SHORT:] for _, node in drawn],
            "Kind": [s.runtime if isinstance(s, TaskLine) else "flow" for s in subjects],
            "Status": [getattr(s, "terminal_outcome", None) or s.status for s in subjects],
            "Age": [span(now - subject.created_at) for subject in subjects],
            "Task": [guide + plain(describe(node.subject)) for guide, node in drawn],
        },
        spare=("Kind",),
    )
    hidden = summary.active - sum(task.status in ACTIVE for task in tasks)
    return [headline, *lines, *([f"+{hidden} more active"] if hidden > 0 else [])]


def _choose(db: Source, now: int, room: int) -> dict[str, _TreeNode]:
    """The tasks and flows that fit, each with its ancestors. Running work comes first."""
    nodes: dict[str, _TreeNode] = {}

    def lineage(subject: TaskLine | FlowRecord) -> Iterator[_TreeNode]:
        for _ in range(_DEPTH):
            if isinstance(subject, FlowRecord):
                yield _TreeNode(subject.flow_id, None, subject)
                return
            # A one-task flow says nothing that its task does not, so only managed ones are drawn.
            above = list_lines.by_id(db, subject.parent_task_id or "") or flows.managed(
                db, subject.parent_flow_id or ""
            )
            yield _TreeNode(subject.task_id, above and _id_of(above), subject)
            if above is None:
                return
            subject = above

    def candidates() -> Iterator[TaskLine | FlowRecord | None]:
        for status in (Status.RUNNING, Status.QUEUED):
            yield from list_lines.listing(db, Filter(status=status), room)
        yield from (flows.managed(db, flow_id) for flow_id in list_lines.open_flows(db, limit=room))
        yield from list_lines.just_ended(
            db, since=now - millis(settings_left(db).recent), limit=room
        )

    for subject in filter(None, candidates()):
        if len(nodes) == room:
            break
        new = {node.id: node for node in lineage(subject) if node.id not in nodes}
        nodes.update(list(new.items())[: room - len(nodes)])
    return nodes


def _id_of(subject: TaskLine | FlowRecord) -> str:
    return subject.task_id if isinstance(subject, TaskLine) else subject.flow_id


def _branches(nodes: dict[str, _TreeNode]) -> Iterator[tuple[str, _TreeNode]]:
    """Each node with the tree lines that are drawn before it. Siblings are in order of age."""
    children = collections.defaultdict(list)
    for node in sorted(nodes.values(), key=lambda node: (node.subject.created_at, node.id)):
        children[node.parent if node.parent in nodes else None].append(node)

    def below(parent: _TreeNode, indent: str) -> Iterator[tuple[str, _TreeNode]]:
        for node in children[parent.id]:
            last = node is children[parent.id][-1]
            yield indent + ("└─ " if last else "├─ "), node
            yield from below(node, indent + ("   " if last else "│  "))

    for root in children[None]:
        yield "", root
        yield from below(root, "")
