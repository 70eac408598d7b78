"""A stand-in for the Messages API on loopback, for the examples to talk to without a key."""

import contextlib
import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import anthropic

#: Seconds that each word takes; and before a subagent's reply, to leave time to type a command.
WORD_PAUSE, SUBAGENT_PAUSE = 0.03, 3.0

Json = dict[str, Any]


class Response(NamedTuple):
    status: int
    body: Json
    headers: tuple[tuple[str, str], ...] = ()


def reply(request: Json, *blocks: Json, stop_reason: str | None = None) -> Response:
    calls = any(block["type"] == "tool_use" for block in blocks)
    read, written = (len(json.dumps(it)) // 4 for it in (request["messages"], blocks))
    message = {
        "id": f"msg_{len(request['messages'])}",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": blocks,
        "stop_reason": stop_reason or ("tool_use" if calls else "end_turn"),
        "usage": {"input_tokens": read, "output_tokens": written},
    }
    return Response(200, message)


def refusal(status: int, kind: str, *headers: tuple[str, str]) -> Response:
    return Response(status, {"type": "error", "error": {"type": kind, "message": kind}}, headers)


def say(text: str) -> Json:
    return {"type": "text", "text": text}


# The script for agent_host.py.


def chat(request: Json) -> Response:
    if "tools" in request:
        return reply(request, as_assistant(request["messages"]))
    time.sleep(SUBAGENT_PAUSE)
    subject = request["messages"][0]["content"].splitlines()[0].partition(": ")[2]
    response = reply(request, say(f"Much is written about {subject}."))
    response.body["usage"]["output_tokens"] = request["max_tokens"] * 9 // 10
    return response


def as_assistant(messages: list[Json]) -> Json:
    last = messages[-1]["content"]
    if not isinstance(last, str):
        if messages[-2]["content"][-1]["name"] != "task_events":
            return say("I have started on that.")
        event = last[0]["content"]
        if "budget" in event:
            return say("That needs a larger /budget.")
        if event.startswith("Background task waiting"):
            return say("That needs your /approve or /deny.")
        return say(f"News for you: {event.partition('. ')[2] or event}")
    verb, _, rest = last.partition(" ")
    if rest and (parameter := {"research": "topic", "publish": "text"}.get(verb.lower())):
        call = {"id": f"toolu_{len(messages)}", "name": verb.lower(), "input": {parameter: rest}}
        return {"type": "tool_use", **call}
    if verb.lower() == "recap":
        said = [m["content"] for m in messages if isinstance(m["content"], str)]
        return say(f"You have said: {'; '.join(said)}.")
    return say('I know only "research TOPIC", "publish TEXT" and "recap".')


# The script for agent_loop.py.

MODULES = """
    abc argparse ast base64 bdb bisect bz2 calendar cmd code codecs codeop colorsys compileall
    configparser contextlib copy copyreg csv dataclasses decimal difflib dis doctest enum filecmp
    fileinput fnmatch fractions ftplib functools getopt getpass gettext glob graphlib gzip hashlib
    heapq hmac
""".split()  # noqa: SIM905


class Survey:
    """Counts two modules a turn, and at every third turn also one that does not exist.

    Args:
        on_request: Given each request's turn and model, before it is answered.
        report: Given a line for each answer.
    """

    TURNS = len(MODULES) // 2 + 1
    #: The turn whose first request gets a 429, and the one that only a fallback model answers.
    LIMITED, OVERLOADED = 5, 9
    RETRY_AFTER = 1

    def __init__(self, on_request: Callable[[int, str], None], report: Callable[[str], None]):
        self._on_request, self._report = on_request, report
        self._has_limited = False
        self._usual_model: str | None = None

    def __call__(self, request: Json) -> Response:
        turn, model = len(request["messages"]) // 2 + 1, request["model"]
        self._on_request(turn, model)
        self._usual_model = self._usual_model or model
        if turn == self.LIMITED and not self._has_limited:
            self._has_limited = True
            said = f"429, retry after {self.RETRY_AFTER} s"
            response = refusal(429, "rate_limit_error", ("Retry-After", str(self.RETRY_AFTER)))
        elif turn == self.OVERLOADED and model == self._usual_model:
            said, response = "529, overloaded", refusal(529, "overloaded_error")
        elif turn == self.TURNS:
            said, response = "sums up", reply(request, say(sum_up(request["messages"])))
        else:
            modules = MODULES[2 * turn - 2 : 2 * turn] + [f"nosuch{turn}"] * (turn % 3 == 0)
            said = f"counts {', '.join(modules)}"
            response = reply(request, say(f"{model} {said}."), *map(count, modules))
        self._report(f"turn {turn:2}  {model}: {said}")
        return response


def count(module: str) -> Json:
    call = {"id": f"toolu_{module}", "name": "count_lines", "input": {"module": module}}
    return {"type": "tool_use", **call}


def sum_up(messages: list[Json]) -> str:
    results = [result for message in messages[2::2] for result in message["content"]]
    lines = [int(result["content"]) for result in results if not result.get("is_error")]
    return f"{sum(lines)} lines in {len(lines)} modules; {len(results) - len(lines)} not found."


# The server.


def events_of(message: Json) -> Iterator[tuple[str, Json]]:
    begun = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    yield "message_start", {"message": message | begun}
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty, words = say(""), re.findall(r"\s*\S+", block["text"])
            deltas = [{"type": "text_delta", "text": word} for word in words]
        else:
            empty = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        yield "content_block_start", {"index": index, "content_block": empty}
        for delta in deltas:
            time.sleep(WORD_PAUSE)
            yield "content_block_delta", {"index": index, "delta": delta}
        yield "content_block_stop", {"index": index}
    ended = {"stop_reason": message["stop_reason"]}
    yield "message_delta", {"delta": ended, "usage": message["usage"]}
    yield "message_stop", {}


@contextlib.contextmanager
def serving(script: Callable[[Json], Response]) -> Iterator[str]:
    """Serve for the length of the block, and give the server's URL."""

    class Messages(BaseHTTPRequestHandler):
        def handle(self) -> None:
            # A caller that is cancelled leaves half a request, or nobody to answer.
            with contextlib.suppress(ConnectionError, json.JSONDecodeError):
                super().handle()

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            response = script(request)
            streamed = request.get("stream") and response.status == 200
            kind = "text/event-stream" if streamed else "application/json"
            self.send_response(response.status)
            for header in (("Content-Type", kind), *response.headers):
                self.send_header(*header)
            self.end_headers()
            if not streamed:
                self.wfile.write(json.dumps(response.body).encode())
                return
            for name, fields in events_of(response.body):
                data = json.dumps({"type": name, **fields})
                self.wfile.write(f"event: {name}\ndata: {data}\n\n".encode())

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Messages) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def client_of(url: str) -> anthropic.AsyncAnthropic:
    """A client that talks to this server alone, through no proxy."""
    http_client = anthropic.DefaultAsyncHttpxClient(trust_env=False)
    return anthropic.AsyncAnthropic(api_key="scripted", base_url=url, http_client=http_client)
