"""A web process that hands its work to a worker. Kill either, start it again, and the work ends.

In this directory, in two terminals::

    export CRECHE_STATE_DIR=state
    creche serve --app fastapi_app:report
    uvicorn fastapi_app:app

Then ``curl -X PUT localhost:8000/reports/bees`` gives an id, and
``curl localhost:8000/reports/ID`` waits for the report. To watch it being written::

    python fastapi_reader.py http://localhost:8000/reports/ID/events
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent

import creche
import creche.aio

SECONDS_PER_SECTION = float(os.environ.get("SECONDS_PER_SECTION", "2"))


async def write_section(ctx: creche.Context[None], topic: str, heading: str) -> str:
    print(f"writing {heading}", flush=True)
    words = (heading, " of", f" {topic}")  # these stand for a model's streamed reply
    for word in words:
        await ctx.emit(word)
        await asyncio.sleep(SECONDS_PER_SECTION / len(words))
    return "".join(words)


@creche.task(resume=True, loop="asyncio")
async def report(ctx: creche.Context[None], topic: str) -> list[str]:
    headings = ("history", "habits", "future")
    return [await ctx.step(heading, write_section, ctx, topic, heading) for heading in headings]


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with creche.aio.open_client(os.environ.get("CRECHE_STATE_DIR", "state")) as client:
        app.state.reports = client.system("reports")
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(creche.InvalidInput)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    """A topic or an id that is blank or too long is the caller's mistake."""
    return JSONResponse({"detail": str(error)}, status_code=422)


@app.put("/reports/{topic}", status_code=202)
async def start(topic: str) -> dict[str, str]:
    # With a key, a request that is repeated after a crash finds the same task.
    handle = await app.state.reports.spawn(report(topic), key=topic)
    return {"id": handle.id}


async def find(task_id: str) -> creche.TaskHandle[Any]:
    try:
        handle: creche.TaskHandle[Any] = await app.state.reports.handle(task_id)
    except creche.NotFound:
        raise HTTPException(404, "There is no such report.") from None
    return handle


Report = Annotated[creche.TaskHandle[Any], Depends(find)]


@app.get("/reports/{task_id}")
async def result(handle: Report) -> dict[str, Any]:
    try:
        return {"sections": await handle.result_json()}
    except creche.TaskFailed as error:
        raise HTTPException(500, str(error)) from None


@app.get("/reports/{task_id}/events", response_class=EventSourceResponse)
async def events(
    handle: Report, last_event_id: Annotated[int, Header(ge=0, lt=2**63)] = 0
) -> AsyncIterator[ServerSentEvent]:
    """A reader that reconnects sends the last id that it had, and gets just what came after."""
    async for chunk in handle.stream(after=last_event_id):
        data = {"step": chunk.step, "restart": chunk.restart, "text": chunk.value}
        yield ServerSentEvent(id=str(chunk.cursor), data=data)
    # Without this, a reader could not tell the end from a broken connection.
    yield ServerSentEvent(event="end", data={"status": (await handle.wait()).status})
