"""A model server on loopback for real coding agents, and the settings that point each at it.

It speaks enough of the streaming APIs of OpenAI (Responses), Anthropic and Gemini. Each request
of a turn takes the next reply of `MockModel.replies`.
"""

import http.server
import json
import os
import threading
from contextlib import contextmanager, suppress

import attrs

INPUT_TOKENS, OUTPUT_TOKENS = 1000, 100


@attrs.frozen
class Tool:
    name: str
    arguments: object


@attrs.frozen
class Unfinished:
    """Text after which the stream ends with no finish reason or, with ``hangs``, never ends."""

    text: str
    hangs: bool = False


class MockModel(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: Each is text, a `Tool`, an `Unfinished` or the status of an error.
        self.replies = []
        self.requests = []
        self.closing = threading.Event()


@contextmanager
def open_mock_model():
    with MockModel() as model:
        threading.Thread(target=model.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield model
        finally:
            model.closing.set()
            model.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        speak = next((api for part, api in _APIS.items() if part in self.path), None)
        if speak is None or "count_tokens" in self.path:
            return self.send_error(404)
        reply, number = "An aside.", len(self.server.requests)
        # An agent also asks its model for titles and the like: with a schema, or with no shell.
        shells = ('"exec_command"', '"Bash"', '"run_shell_command"')
        if any(shell in body for shell in shells) and '"json_schema"' not in body:
            self.server.requests.append(body)
            reply = self.server.replies.pop(0) if self.server.replies else 400
        failed = isinstance(reply, int)
        self.send_response(reply if failed else 200)
        self.send_header("content-type", "application/json" if failed else "text/event-stream")
        self.end_headers()
        if failed:
            error = {"type": "invalid_request_error", "message": "The model is out of order."}
            return self.wfile.write(json.dumps({"error": error}).encode())
        with suppress(OSError):
            for event in speak(reply, number):
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        if getattr(reply, "hangs", False):
            self.server.closing.wait()
        return None


def _openai(reply, number):
    yield {"type": "response.created", "response": {"id": f"resp_{number}"}}
    if isinstance(reply, Tool):
        item = {"call_id": f"call_{number}", "name": reply.name}
        if isinstance(reply.arguments, str):
            item |= {"type": "custom_tool_call", "input": reply.arguments}
        else:
            item |= {"type": "function_call", "arguments": json.dumps(reply.arguments)}
    else:
        text = getattr(reply, "text", reply)
        item = {"type": "message", "role": "assistant", "id": f"msg_{number}", "content": []}
        yield {"type": "response.output_item.added", "item": item}
        yield {"type": "response.output_text.delta", "delta": text}
        item = item | {"content": [{"type": "output_text", "text": text}]}
    if not isinstance(reply, Unfinished):
        yield {"type": "response.output_item.done", "item": item}
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
        usage["total_tokens"] = INPUT_TOKENS + OUTPUT_TOKENS
        yield {"type": "response.completed", "response": {"id": f"resp_{number}", "usage": usage}}


def _anthropic(reply, number):
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "content": []}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": 0}
    message |= {"model": "claude-sonnet-4-5", "usage": usage}
    yield {"type": "message_start", "message": message}
    if isinstance(reply, Tool):
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": reply.name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}
    else:
        block = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": getattr(reply, "text", reply)}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    if not isinstance(reply, Unfinished):
        yield {"type": "content_block_stop", "index": 0}
        stop = {"stop_reason": "tool_use" if isinstance(reply, Tool) else "end_turn"}
        yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": OUTPUT_TOKENS}}
        yield {"type": "message_stop"}


def _gemini(reply, _):
    if isinstance(reply, Tool):
        part = {"functionCall": {"name": reply.name, "args": reply.arguments}}
    else:
        part = {"text": getattr(reply, "text", reply)}
    candidate = {"content": {"role": "model", "parts": [part]}}
    if isinstance(reply, Unfinished):
        yield {"candidates": [candidate]}
    else:
        usage = {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS}
        yield {"candidates": [candidate | {"finishReason": "STOP"}], "usageMetadata": usage}


_APIS = {"/responses": _openai, "/v1/messages": _anthropic, ":streamGenerateContent": _gemini}


def configure(agent, programs, home, url):
    """The command and the environment of an agent whose files are in ``home``.

    Telemetry and update checks are off. The mock is also its proxy, and refuses to be one, so
    nothing else leaves the machine either.
    """
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "NO_BROWSER": "1"}
    env |= {"HTTPS_PROXY": url, "HTTP_PROXY": url, "NO_PROXY": "127.0.0.1"}
    (settings := home / f".{agent}").mkdir(parents=True, exist_ok=True)
    if agent == "codex":
        (settings / "config.toml").write_text(f"""
            model = "gpt-5.5"
            model_provider = "mock"
            check_for_update_on_startup = false
            analytics.enabled = false
            features.plugins = false
            [model_providers.mock]
            name = "mock"
            base_url = "{url}/v1"
            requires_openai_auth = true
        """)
        return [f"{programs}/codex-acp"], env | {"OPENAI_API_KEY": "mock"}
    if agent == "claude":
        env |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "mock"}
        env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
        return [f"{programs}/claude-agent-acp"], env
    quiet = {"enableAutoUpdate": False, "enableAutoUpdateNotification": False}
    privacy = {"usageStatisticsEnabled": False}
    (settings / "settings.json").write_text(json.dumps({"general": quiet, "privacy": privacy}))
    env |= {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": "mock"}
    env |= {"GEMINI_CLI_TRUST_WORKSPACE": "true"}  # or it starts no MCP server
    return [f"{programs}/gemini", "--acp", "--model", "gemini-2.5-pro"], env
