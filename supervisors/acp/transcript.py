"""Keeps an agent's last message and its current tool call, from the updates that it sends."""

import io
from typing import Any

from creche.model.text import one_line, visible
from creche.supervisors.acp.text_stream import TextStream, mended
from creche.supervisors.commands.output import PROGRESS_LIMIT, latest

#: Characters of one message or tool result that are kept.
TEXT_LIMIT = 1_000_000
#: Tool calls under way that are remembered, for the permission requests that name them.
_OPEN_CALLS = 64


class Transcript:
    """Follows ``session/update``. A kind or shape that it does not know is ignored."""

    def __init__(self) -> None:
        self.stream = TextStream()
        self._message = io.StringIO()
        self._message_id: object = None
        self._earlier_message = ""
        self._tool_result = ""
        self._activity = ""
        self._open_calls: dict[str, dict[str, Any]] = {}

    def add(self, update: dict[str, Any]) -> None:
        match update:
            case {"sessionUpdate": "agent_message_chunk", "content": {"text": str(text)}}:
                if (message_id := update.get("messageId")) not in (None, self._message_id):
                    self._end_message()
                    self._message_id = message_id
                match update:
                    case {"_meta": {"reset": True}}:  # Gemini sends the message again
                        self._message = io.StringIO()
                        self.stream.drop_message()
                # Keep one character more than the limit, to know later that the text was cut.
                self._message.write(kept := text[: TEXT_LIMIT + 1 - self._message.tell()])
                self.stream.add(kept)
                self._activity = ""
            case {"sessionUpdate": "tool_call", "toolCallId": str()}:
                self._end_message()
                self._follow(update)
            case {"sessionUpdate": "tool_call_update", "toolCallId": str()}:
                self._follow(update)

    def whole_call(self, update: dict[str, Any]) -> dict[str, Any]:
        """A tool call's fields, of which an update carries only those that changed."""
        changed = {name: value for name, value in update.items() if value is not None}
        changed.pop("sessionUpdate", None)
        return self._open_calls.get(update["toolCallId"], {}) | changed

    def _follow(self, update: dict[str, Any]) -> None:
        call = self.whole_call(update)
        self._open_calls.pop(call["toolCallId"], None)
        if call.get("status") not in ("completed", "failed"):
            self._open_calls[call["toolCallId"]] = call
            if len(self._open_calls) > _OPEN_CALLS:
                del self._open_calls[next(iter(self._open_calls))]
        if isinstance(title := call.get("title"), str):
            self._activity = title[:PROGRESS_LIMIT]
        self._tool_result = _clean(_result_of(update)) or self._tool_result

    def _end_message(self) -> None:
        self._earlier_message = self._last_message()
        self._message = io.StringIO()
        self.stream.end_message()

    def _last_message(self) -> str:
        return _clean(self._message.getvalue()) or self._earlier_message

    def summary(self) -> str:
        """The last visible message, else the last tool result."""
        return self._last_message() or self._tool_result

    def progress(self) -> str:
        """The end of the last message, and the tool in use since."""
        text = latest(self._last_message())
        activity = one_line(_clean(self._activity))
        return f"{text} [{activity}]" if text and activity else text or activity


def _result_of(call: dict[str, Any]) -> str:
    texts = []
    if isinstance(content := call.get("content"), list):
        for item in content:
            match item:
                case {"type": "content", "content": {"text": str(text)}}:
                    texts.append(text)
    if not texts and isinstance(raw := call.get("rawOutput"), str):
        return raw
    return "\n".join(texts)


def _clean(text: str) -> str:
    shown = visible(mended(text[:TEXT_LIMIT])).strip()
    return f"{shown}\n[truncated]" if shown and len(text) > TEXT_LIMIT else shown
