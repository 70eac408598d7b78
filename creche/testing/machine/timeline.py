"""What happened in a run, in words."""

import trio

_SHOWN = 200


class Timeline:
    def __init__(self) -> None:
        self._entries: list[tuple[float, str, str]] = []

    def note(self, what: str, who: str = "") -> None:
        self._entries.append((trio.current_time(), who, what))

    def lines(self) -> list[str]:
        return [f"{at:12.3f}  {who:7} {what}" for at, who, what in self._entries]

    def excerpt(self) -> str:
        lines = self.lines()
        if len(lines) > _SHOWN:
            lines[:-_SHOWN] = [f"... {len(lines) - _SHOWN} earlier lines are in sim.timeline"]
        return "\n".join(lines)
