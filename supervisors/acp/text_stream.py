"""Turns the pieces of an agent's messages into chunks for its task's stream."""

import re

from creche.model.text import storable, visible

#: Characters that one try of a turn adds to the stream.
STREAM_LIMIT = 1_000_000
#: An ending that the next piece may make into hidden markup, or into a whole emoji.
_UNDECIDED = re.compile(r"(?:<{1,3}(?:\w[^<>]{0,200}>{0,2})?|[\ud800-\udbff])\Z")


def mended(text: str) -> str:
    """An agent written in JavaScript may split an emoji's surrogate pair between two pieces."""
    return storable(text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass"))


class TextStream:
    """It leaves out the markup that a result does, and puts a blank line between messages."""

    def __init__(self) -> None:
        self._room = STREAM_LIMIT
        # What readers are to have: the messages that have ended, and then the present one.
        self._shown: list[str] = []
        self._message_at = self._taken = 0
        self._restart = False
        # The end of the message, which may be hidden; and the length at which to look at it again.
        self._held = ""
        self._look_at = 0

    def add(self, piece: str) -> None:
        self._held += piece
        if len(self._held) < self._look_at:
            return
        shown = visible(self._held)
        if shown == visible(self._held + "."):  # a block is open, and hides all that follows
            self._look_at = len(self._held) * 9 // 8  # or a long block would take quadratic time
            return
        undecided = _UNDECIDED.search(shown)
        cut = undecided.start() if undecided else len(shown)
        self._held, self._look_at = shown[cut:], 0
        self._show(shown[:cut])

    def end_message(self) -> None:
        self._show(visible(self._held))
        self._held, self._look_at, self._message_at = "", 0, len(self._shown)

    def drop_message(self) -> None:
        """Readers can only be told to drop all of a turn's text, so the rest is given again."""
        self._held, self._look_at = "", 0
        if self._room < 0:
            return
        del self._shown[self._message_at :]
        if self._taken > self._message_at:
            earlier = "".join(self._shown)
            self._shown, self._taken, self._restart = [], 0, True
            self._append(earlier)
            self._message_at = len(self._shown)

    def take(self) -> tuple[str, bool]:
        """The text since the last call, and whether it replaces all before it."""
        text, restart = "".join(self._shown[self._taken :]), self._restart
        self._taken, self._restart = len(self._shown), False
        return text, restart

    def _show(self, text: str) -> None:
        begins = len(self._shown) == self._message_at
        if text := text.lstrip() if begins else text:
            self._append(("\n\n" if begins and self._shown else "") + mended(text))

    def _append(self, text: str) -> None:
        if text and self._room >= 0:
            fits = len(text) <= self._room
            self._shown.append(text if fits else f"{text[: self._room]}\n[truncated]")
            self._room -= len(text)
