"""The routes: the page's files, which hold no data, and the JSON that they ask for."""

import json
import time
from collections.abc import Awaitable, Callable, Sequence
from importlib import resources
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

import creche
from creche.integrations.web import (
    actions,
    auth,
    ledger_pages,
    output,
    task_list,
    task_page,
    values,
)
from creche.integrations.web.audits import Audits
from creche.integrations.web.parameters import Parameters
from creche.integrations.web.rows import Json

Handler = Callable[[creche.Host[Any], Parameters], Awaitable[Json | Response]]

_READS: Sequence[Handler] = (
    ledger_pages.capacity,
    ledger_pages.flows,
    ledger_pages.jobs,
    ledger_pages.notices,
    ledger_pages.overview,
    ledger_pages.questions,
    ledger_pages.throughput,
    output.file,
    output.files,
    output.stream,
    output.whole_stream,
    task_list.retryable,
    task_list.tasks,
    task_page.descendants,
    task_page.family,
    task_page.history,
    task_page.steps,
    task_page.task,
    values.value,
    values.whole_value,
)
_ACTIONS: Sequence[Handler] = (
    actions.answer,
    actions.cancel,
    actions.cancel_flow,
    actions.dismiss,
    actions.pause,
    actions.pause_job,
    actions.recover,
    actions.redeliver,
    actions.retry,
    actions.retry_many,
    actions.run_job,
    actions.set_budget,
    actions.unpause,
    actions.unpause_job,
)

_MAX_BODY = 64 * 1024
_MEDIA = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_STATUS = {creche.InvalidInput: 400, creche.NotFound: 404, creche.Conflict: 409}


def create_app(
    host: creche.Host[Any],
    *,
    token: str,
    allowed_hosts: Sequence[str] = ("127.0.0.1", "localhost", "[::1]"),
) -> ASGIApp:
    """An ASGI app to mount at any path, and to serve on the loop that opened ``host``.

    Whoever has ``token`` can see and control every session's tasks. ``allowed_hosts`` are
    the names, without ports, by which a browser may reach it.
    """
    if isinstance(allowed_hosts, str):
        raise creche.InvalidInput(f"allowed_hosts must be a list, such as [{allowed_hosts!r}]")

    def route(handle: Handler, method: str) -> Route:
        async def endpoint(request: Request) -> Response:
            if method == "POST":
                given = Parameters.of_body(await request.body())
            else:
                given = Parameters(request.query_params)
            began = time.time_ns()
            answer = await handle(host, given)
            if isinstance(answer, Response):
                return answer
            # Ages are worked out from the server's time, since the browser's clock may be wrong.
            # What is read is at least this new, and what is done was done by then.
            answer["now"] = (time.time_ns() if method == "POST" else began) // 1_000_000
            return Response(json.dumps(answer), media_type="application/json")

        return Route(f"/{handle.__name__}", endpoint, methods=[method])

    api = [route(handle, method) for method, handle in handlers()]
    app = Starlette(
        routes=[
            *_files(),
            Mount("/api", routes=api, middleware=[Middleware(auth.bearing(token))]),
        ],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts, www_redirect=False)],
        exception_handlers={creche.CrecheError: _refuse, ClientDisconnect: _refuse},
        max_body_size=_MAX_BODY,
    )
    return auth.confined(app)


def handlers() -> list[tuple[str, Handler]]:
    """Those of one app, each with its method. Each is served at ``api/`` and its own name."""
    audits = Audits()
    reads, acts = (*_READS, audits.audit), (*_ACTIONS, audits.run_audit)
    return [*(("GET", read) for read in reads), *(("POST", act) for act in acts)]


def _files() -> list[Route]:
    return [
        Route(
            "/" + file.name.removesuffix("index.html"),
            Response(file.read_bytes(), media_type=media),
            methods=["GET"],
        )
        for file in resources.files("creche.integrations.web").joinpath("static").iterdir()
        if (media := _MEDIA.get(file.name.rpartition(".")[2]))
    ]


async def _refuse(request: Request, error: Exception) -> Response:
    status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 503)
    return PlainTextResponse(str(error).encode(errors="replace"), status)
