"""Fork a host of examples/agent_loop.py for each line of input, so the SDK is imported once.

A line is a JSON list: the state directory, the model's URL, and a module that the tool hangs on.
Each host prints its pid, its calls of the tool and its result. Then comes its exit status.
"""

import functools
import gc
import json
import os
import sys
from pathlib import Path

import anyio
import trio

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))
import agent_loop


async def count_lines(hangs_on, module):
    print(f"tool {module}", flush=True)
    if module == hangs_on:
        await trio.sleep_forever()
    return await agent_loop.count_lines(module)


def warm_up():
    """The packages import most of their code, and build their schemas, at the first use."""
    assert agent_loop.creche.open_host
    anyio.run(anyio.sleep, 0, backend="trio")
    agent_loop.Message.model_rebuild()
    client = agent_loop.client_of("http://127.0.0.1")  # which reads every root certificate
    assert client.messages
    agent_loop.client_of = lambda url: client.with_options(base_url=url)
    gc.collect()
    gc.freeze()


warm_up()
for line in sys.stdin:
    if pid := os.fork():
        print(f"exit {os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])}", flush=True)
        continue
    state, url, hangs_on = json.loads(line)
    print(os.getpid(), flush=True)
    agent_loop.TOOLS["count_lines"] = functools.partial(count_lines, hangs_on)
    trio.run(agent_loop.serve, state, url)
    os._exit(0)
