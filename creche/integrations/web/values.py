"""A task's arguments, its result or a step's value: as lines to read, or whole to download."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from creche import Conflict, Host, InvalidInput, NotFound
from creche.integrations.web.parameters import Parameters
from creche.integrations.web.rows import Json

_LINES, _CHARACTERS = 2000, 200_000


class ValueLine(NamedTuple):
    depth: int
    #: The name of a field, or the place of an item.
    key: str | int | None
    #: ``string``, ``literal``, or ``group`` for the head of an object or an array.
    kind: str
    text: str


async def value(host: Host[Any], given: Parameters) -> Json:
    """Numbers go as text, since a browser would round a large integer."""
    lines: list[ValueLine] = []
    room = _CHARACTERS
    for line in _lines(await _named(host, given)):
        if len(lines) == _LINES or room <= 0:
            return {"lines": lines, "cut": True}
        lines.append(line._replace(text=line.text[:room]))
        room -= len(line.text) + len(str(line.key))
    return {"lines": lines, "cut": room < 0}


async def whole_value(host: Host[Any], given: Parameters) -> Response:
    text = await run_in_threadpool(json.dumps, await _named(host, given), ensure_ascii=False)
    return Response(text.encode(errors="backslashreplace"), media_type="application/json")


async def _named(host: Host[Any], given: Parameters) -> object:
    task_id = given["id"]
    match given["of"]:
        case "arguments":
            return await host.arguments(task_id)
        case "result":
            if (task := await host.get(task_id)) and not task.has_result:
                raise Conflict(f"task {task.short_id} has no result")
            return await (await host.handle(task_id)).result_json()
        case "step":
            for step in await host.steps(task_id, start=given.number("position") or 0, limit=1):
                return step.value
            raise NotFound("the task has no such step")
    raise InvalidInput("of must be arguments, result or step")


def _lines(value: object, key: str | int | None = None, depth: int = 0) -> Iterator[ValueLine]:
    if isinstance(value, str) and value:
        yield ValueLine(depth, key, "string", value)
    elif isinstance(value, dict | list) and value:
        if key is not None:
            yield ValueLine(depth, key, "group", "")
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _lines(part, name, depth + (key is not None))
    else:
        yield ValueLine(depth, key, "literal", json.dumps(value))
