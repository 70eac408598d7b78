"""Puts an agent's tool call into words, leaving out nothing that it would act on."""

import difflib
import json
from collections.abc import Iterator
from typing import Any


def describe_call(call: dict[str, Any]) -> str:
    return "\n".join(map(_escaped, _lines(call)))


def name_call(call: dict[str, Any]) -> str:
    """Its title and the paths that the title leaves out, on one line."""
    title = _title(call)
    paths = ", ".join(path for path in _paths(call) if path not in title)
    return _escaped(f"{title} ({paths})" if paths else title)


def _lines(call: dict[str, Any]) -> Iterator[str]:
    yield f"{call.get('kind') or 'other'}: {_title(call)}"
    for path in _paths(call):
        yield f"path: {path}"
    match call.get("rawInput"):
        case dict(fields):
            for name, value in fields.items():
                yield f"{name}: {_plain(value)}"
        case None:
            pass
        case value:
            yield f"input: {_plain(value)}"
    for item in _items(call, "content"):
        match item:
            case {"type": "diff", "path": str(), "newText": str(), **rest} if isinstance(
                rest.get("oldText"), str | None
            ):
                yield from _diff(item)
            case {"type": "content", "content": {"type": "text", "text": str(text)}}:
                yield from (f"> {line}" for line in text.split("\n"))
            case {"type": "terminal"}:
                pass  # where the output will go
            case _:
                yield f"content: {_plain(item)}"


def _diff(item: dict[str, Any]) -> Iterator[str]:
    path, old, new = item["path"], item.get("oldText"), item["newText"]
    match item:
        case {"_meta": {"kind": "delete"}}:
            yield f"deletes: {path}"
    yield f"--- {'/dev/null' if old is None else path}"
    yield f"+++ {path}"
    yield from list(difflib.unified_diff(_split(old), _split(new), lineterm=""))[2:]


def _split(text: str | None) -> list[str]:
    # Not splitlines(), which would hide a carriage return or a form feed.
    return text.removesuffix("\n").split("\n") if text else []


def _title(call: dict[str, Any]) -> str:
    return str(call.get("title") or "an unnamed tool call")


def _paths(call: dict[str, Any]) -> list[str]:
    named = (*_items(call, "locations"), *_items(call, "content"))
    paths = (item.get("path") for item in named if isinstance(item, dict))
    return list(dict.fromkeys(path for path in paths if isinstance(path, str)))


def _items(call: dict[str, Any], field: str) -> list[Any]:
    return items if isinstance(items := call.get(field), list) else []


def _plain(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _escaped(line: str) -> str:
    """Spell out what could start a line, redraw a terminal, or turn the text around."""
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in line)
