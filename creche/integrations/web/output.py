"""A task's stream, and its files."""

import contextlib
import itertools
import json
import os
import stat
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, unquote_to_bytes

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse

import creche
from creche import Host, NotFound
from creche.integrations.web import rows
from creche.integrations.web.parameters import Parameters
from creche.integrations.web.rows import Json

_CHUNKS = 5000
_BLOCK = 2**20


async def stream(host: Host[Any], given: Parameters) -> Json:
    """The chunks after a cursor, with neighbours of one step joined into a passage."""
    task, after = await host.get(given["id"]), given.number("after")
    remote = task is not None and task.remote
    chunks = [] if remote else await host.chunks(given["id"], after=after, limit=_CHUNKS)
    passages: list[Json] = []
    for chunk in chunks:
        if chunk.restart or not passages or passages[-1]["step"] != chunk.step:
            passages.append({"step": chunk.step, "restart": chunk.restart, "parts": []})
        value = chunk.value
        text = value if isinstance(value, str) else f"{json.dumps(value, ensure_ascii=False)}\n"
        passages[-1]["parts"].append(text)
    for passage in passages:
        passage["text"] = "".join(passage.pop("parts"))
    # The page asks again at once if more may be there already.
    full = len(chunks) == _CHUNKS or sum(len(each["text"]) for each in passages) > _BLOCK // 10
    ended = task is None or not task.active
    return {
        "passages": passages,
        "cursor": str(chunks[-1].cursor if chunks else after or 0),
        "again": bool(chunks) and (ended or full),
    }


async def whole_stream(host: Host[Any], given: Parameters) -> Response:
    """One chunk on each line, as JSON."""
    task_id = given["id"]
    first = await host.chunks(task_id, limit=_CHUNKS)

    async def lines(chunks: list[creche.Chunk]) -> AsyncIterator[str]:
        while chunks:
            yield "".join(f"{json.dumps(creche.as_json(chunk))}\n" for chunk in chunks)
            chunks = await host.chunks(task_id, after=chunks[-1].cursor, limit=_CHUNKS)

    return StreamingResponse(lines(first), media_type="application/jsonl")


async def files(host: Host[Any], given: Parameters) -> Json:
    start, folder = given.number("start") or 0, await host.artifacts(given["id"])
    page = itertools.islice(_walk(folder) if folder else (), start, start + rows.PAGE + 1)
    found = await run_in_threadpool(lambda: list(page))
    return {"files": found[: rows.PAGE], "more": len(found) > rows.PAGE}


async def file(host: Host[Any], given: Parameters) -> Response:
    """Always as bytes to save: a task's HTML must never be shown as a page of this origin."""
    folder = await host.artifacts(given["id"])
    opened = await run_in_threadpool(_open, folder, given.get("path") or "")

    def blocks() -> Iterator[bytes]:
        with opened:
            yield from iter(lambda: opened.read(_BLOCK), b"")

    headers = {"content-disposition": "attachment"}
    return StreamingResponse(blocks(), media_type="application/octet-stream", headers=headers)


def _walk(folder: Path) -> Iterator[Json]:
    """Regular files by name. A link is passed over, since it may lead out of the folder."""
    for parent, children, names in () if folder.is_symlink() else os.walk(folder):
        children.sort()
        for path in (Path(parent, name) for name in sorted(names)):
            with contextlib.suppress(FileNotFoundError):  # the task may be at work
                if stat.S_ISREG((facts := path.lstat()).st_mode):
                    # A name need not be UTF-8, so the page asks for a file by its quoted bytes.
                    raw = os.fsencode(path.relative_to(folder))
                    name = raw.decode(errors="backslashreplace")
                    yield {"name": name, "path": quote(raw), "size": facts.st_size}


def _open(folder: Path | None, path: str) -> BinaryIO:
    """Each part is opened from the last and as no link, since the task may be changing them."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    parts = unquote_to_bytes(path).split(b"/")
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
        if folder is not None and b".." not in parts:
            last = None
            for part in (os.fsencode(folder), *parts):
                stack.callback(os.close, last := os.open(part, flags, dir_fd=last))
            if last is not None and stat.S_ISREG(os.fstat(last).st_mode):
                return os.fdopen(os.dup(last), "rb")
    raise NotFound(f"the task has no file {path!r} that can be read")
