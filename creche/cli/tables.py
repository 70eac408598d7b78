"""Tables of one line a row, fitted to the terminal. `rich.table` is too slow for a whole ledger."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

from rich.cells import cell_len, set_cell_size

from creche.cli.terminal import plain

Columns = Mapping[str, Sequence[str | None]]

_GAP = "  "
#: The width of a table that goes to a pipe or a file, unless COLUMNS is set.
_PIPED = 200
_WIDEST = 40
#: Columns that may be wider, since their ends matter as much as their starts.
_WIDER = {"Usage": 100}
#: The width that the last column should have. Spare columns are dropped to make it.
_PROSE = 36
_PAINTED = ("Status", "Severity")
_COLOURS = {
    "running": "cyan",
    "succeeded": "green",
    **dict.fromkeys(("queued", "waiting", "blocked", "retrying", "warn"), "yellow"),
    **dict.fromkeys(("failed", "timed_out", "lost", "interrupted", "error"), "red"),
}


def show_table(columns: Columns, *, spare: Sequence[str] = ()) -> None:
    """Print a table, unless it has no rows."""
    if any(columns.values()):
        sys.stdout.write("\n".join(table(columns, spare=spare)) + "\n")


def table(columns: Columns, *, spare: Sequence[str] = ()) -> list[str]:
    """The lines of a table, from each heading's cells. The last column takes the room that is left.

    A ``spare`` column is left out if it is empty or, in the order given, to make room.
    """
    return _lines(columns, _widths_of(columns, spare), _painter())


class LongTable:
    """A table that comes in parts. `measure` them all, so that `write` can align them."""

    def __init__(self, *, spare: Sequence[str]) -> None:
        self._spare = spare
        self._widest: dict[str, list[str]] = {}

    def measure(self, part: Columns) -> None:
        for heading, column in part.items():
            cells = [*self._widest.get(heading, [""]), *map(plain, filter(None, set(column)))]
            self._widest[heading] = [max(cells, key=_width)]

    def write(self, write: Callable[[str], object], parts: Iterable[Columns]) -> None:
        if self._widest:
            widths, paint = _widths_of(self._widest, self._spare), _painter()
            for number, part in enumerate(parts):
                write("\n".join(_lines(part, widths, paint)[bool(number) :]) + "\n")


def page_size() -> int | None:
    """How many rows a terminal has room for, beside a heading, a footer and the prompt."""
    return max(10, shutil.get_terminal_size().lines - 6) if sys.stdout.isatty() else None


def _lines(
    columns: Columns, widths: Mapping[str, int], paint: Callable[[str, str], str]
) -> list[str]:
    fitted = []
    for heading, width in widths.items():
        cells = _cells(heading, columns[heading])
        laid = {cell: _fit(cell, width) for cell in set(cells)}
        if heading in _PAINTED:
            laid |= {word: paint(laid[word], _COLOURS[word]) for word in _COLOURS.keys() & laid}
        fitted.append(map(laid.__getitem__, cells))
    head, *body = map(str.rstrip, map(_GAP.join, zip(*fitted, strict=True)))
    return [paint(head, "bold"), *body]


def _cells(heading: str, column: Sequence[str | None]) -> list[str]:
    return [heading, *(plain(cell) if cell else "" for cell in column)]


def _widths_of(columns: Columns, may_drop: Sequence[str]) -> dict[str, int]:
    cells = {h: _cells(h, c) for h, c in columns.items() if h not in may_drop or any(c)}
    spare = [heading for heading in may_drop if heading in cells]
    room = shutil.get_terminal_size((_PIPED, 24)).columns
    *leading, last = cells
    wanted = {h: min(_WIDER.get(h, _WIDEST), max(map(_width, set(cells[h])))) for h in leading}
    wanted[last] = max(map(_width, set(cells[last])))
    owed = min(_PROSE, wanted[last])
    while spare and sum(wanted[h] + len(_GAP) for h in wanted if h != last) + owed > room:
        del wanted[spare.pop(0)]
    widths = {}
    for heading, width in wanted.items():
        if room > 0:
            widths[heading] = min(width, room)
        room -= width + len(_GAP)
    return widths


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _fit(text: str, width: int) -> str:
    size = _width(text)
    if size <= width:
        return text + " " * (width - size)
    return (text[: width - 1] if text.isascii() else set_cell_size(text, width - 1)) + "…"


def _painter() -> Callable[[str, str], str]:
    if not sys.stdout.isatty():
        return lambda text, _: text
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

    def paint(text: str, style: str) -> str:
        with console.capture() as captured:
            console.print(text, style=None if console.no_color else style, end="")
        return captured.get()

    return paint
