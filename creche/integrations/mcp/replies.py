"""What a tool gives back: bounded JSON with its schema, or a refusal."""

import json
from typing import Any

from mcp import types

Json = dict[str, Any]

#: Characters of a result in one reply, and of any other text.
PAGE, EXCERPT = 20_000, 2_000
#: Notices, questions, or events of a history, in one reply.
BATCH = 20

TEXT: Json = {"type": "string"}
FLAG: Json = {"type": "boolean"}
COUNT: Json = {"type": "integer"}
#: Any JSON. With no type in its schema, some clients send a value as a string.
ANY_VALUE: Json = {
    "anyOf": [
        *({"type": kind} for kind in ("string", "number", "boolean", "object", "null")),
        {"type": "array", "items": {}},
    ]
}


def object_of(always: Json, sometimes: Json | None = None) -> Json:
    """The schema of an object that has these fields and no others."""
    return {
        "type": "object",
        "properties": always | (sometimes or {}),
        "required": list(always),
        "additionalProperties": False,
    }


def list_of(items: Json) -> Json:
    return {"type": "array", "items": items}


def tool_result(reply: Json, *, is_error: bool = False) -> types.CallToolResult:
    text = encodable(json.dumps(reply, ensure_ascii=False))
    content: list[types.ContentBlock] = [types.TextContent(text=text)]
    return types.CallToolResult(
        content=content, structured_content=json.loads(text), is_error=is_error
    )


def refusal(reason: str) -> types.CallToolResult:
    content: list[types.ContentBlock] = [types.TextContent(text=encodable(clip(reason)))]
    return types.CallToolResult(content=content, is_error=True)


def encodable(text: str) -> str:
    """A result may hold a lone surrogate, at which the SDK's writer would end the connection."""
    return text.encode(errors="replace").decode()


def clip(text: str, limit: int = EXCERPT) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
