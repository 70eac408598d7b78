"""An agent that behaves as well or as badly as it is told to.

Its argument is a JSON object from a method to the Python code that handles it, with the
names below at hand. It starts a child, and writes both pids to the file ``pids``. It adds
each line that it reads to the file ``received``. It is started some 200 times, so it imports
little.
"""

import json
import os
import signal
import sys
import time


def receive():
    line = sys.stdin.readline()
    with open("received", "a") as file:
        file.write(line)
    return json.loads(line) if line else sys.exit()


def write(name, text):
    with open(name, "w") as file:
        file.write(text)


def first_time(name):
    """Whether no agent has called this in this folder, with this name."""
    seen = os.path.exists(name)
    write(name, "")
    return not seen


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def reply(**result):
    send(id=request["id"], result=result)


def refuse(code, message):
    send(id=request["id"], error={"code": code, "message": message})


def update(kind, /, session=None, **fields):
    session = session or request["params"].get("sessionId")
    params = {"sessionId": session, "update": {"sessionUpdate": kind, **fields}}
    send(method="session/update", params=params)


def say(text, **fields):
    update("agent_message_chunk", content={"type": "text", "text": text}, **fields)


def cost(amount, currency="USD"):
    update("usage_update", used=500, size=1000, cost={"amount": amount, "currency": currency})


def use_tool(result):
    update("tool_call", toolCallId="t", title="Searching")
    content = [{"type": "content", "content": {"type": "text", "text": result}}]
    update("tool_call_update", toolCallId="t", status="completed", content=content)


def ask(method, **params):
    """Make a request under the id of the client's own, and return the response."""
    send(id=request["id"], method=method, params=params)
    return receive()


def request_permission(id_, *kinds, **call):
    options = [{"optionId": kind, "name": kind, "kind": kind} for kind in kinds]
    params = {"toolCall": {"toolCallId": "t", **call}, "options": options}
    send(id=id_, method="session/request_permission", params=params)


def decision():
    return receive()["result"]["outcome"].get("optionId", "cancelled")


def ask_permission(*kinds, **call):
    request_permission(request["id"], *kinds, **call)
    return decision()


def wait_for(name):
    """Until the test opens this named pipe."""
    with open(name) as pipe:
        pipe.read()


def end(reason="end_turn"):
    reply(stopReason=reason)


def hang():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(60)


# Nothing but its parentage ties this child to the agent, as with an agent's own tool servers.
untraceable = bool(os.environ.get("UNTRACEABLE"))
child = os.posix_spawnp(
    "sleep",
    ["sleep", "60"],
    {} if untraceable else os.environ,
    file_actions=[(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)],
    setsid=untraceable,
)
write("pids", f"{os.getpid()} {child}")

script = {"initialize": "reply(protocolVersion=1)", "session/new": "reply(sessionId='s')"}
script |= json.loads(sys.argv[1])
while True:
    request = receive()
    text = request.get("params", {}).get("prompt", [{}])[0].get("text")
    exec(script.get(request.get("method"), ""))
