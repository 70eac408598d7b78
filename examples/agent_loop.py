"""An agent loop on the anthropic SDK, which is killed half way and goes on where it was.

    python examples/agent_loop.py

Each call of the model and of a tool is a step. After the kill the loop runs again from the top,
and the journal gives it what it had before: replies as the SDK's own objects, and errors as their
own classes. So it builds the same messages, and pays for no finished call twice.

It needs `pip install anthropic`. A scripted model on this machine answers, so it needs no key.
"""

import subprocess
import sys
import sysconfig
import tempfile

import anthropic
import trio
from anthropic.types import Message, MessageParam, ToolParam, ToolResultBlockParam, ToolUseBlock
from scripted_model import Survey, client_of, serving

import creche

Context = creche.Context[anthropic.AsyncAnthropic]

MODEL, FALLBACK = "claude-sonnet-5-6", "claude-haiku-4-5"
RETRY = creche.Retry(5, on=anthropic.APIConnectionError)  # and on RetryAfter, as always


@creche.task(resume=True)
async def agent(ctx: Context, question: str) -> str:
    messages: list[MessageParam] = [{"role": "user", "content": question}]
    while True:
        try:
            reply = await ctx.step("model", ask, ctx.deps, MODEL, messages, retry=RETRY)
        except (anthropic.APIError, creche.RetryAfter):
            reply = await ctx.step("fallback", ask, ctx.deps, FALLBACK, messages, retry=RETRY)
        messages.append({"role": "assistant", "content": reply.content})
        match reply.stop_reason:
            case "end_turn" | "stop_sequence":
                return "".join(block.text for block in reply.content if block.type == "text")
            case "tool_use":
                results = await use_tools(ctx, [b for b in reply.content if b.type == "tool_use"])
                messages.append({"role": "user", "content": results})
            case "pause_turn":
                pass  # it goes on from its own reply
            case reason:
                # refusal, max_tokens, model_context_window_exceeded or schema_enforcement_failed
                raise creche.Failure(f"The model gave no whole answer: {reason}.")


async def ask(client: anthropic.AsyncAnthropic, model: str, said: list[MessageParam]) -> Message:
    try:
        return await client.messages.create(
            model=model, max_tokens=4096, tools=SPECS, messages=said
        )
    except anthropic.RateLimitError as error:
        raise creche.RetryAfter(error.response.headers.get("retry-after", 10)) from error


async def use_tools(ctx: Context, calls: list[ToolUseBlock]) -> list[ToolResultBlockParam]:
    async def use(call: ToolUseBlock, result: ToolResultBlockParam) -> None:
        try:
            result["content"] = await ctx.step("tool", run_tool, call)
        except Exception as error:  # the model sees it, and can try something else
            result.update({"content": f"{type(error).__name__}: {error}", "is_error": True})

    results = [ToolResultBlockParam(type="tool_result", tool_use_id=call.id) for call in calls]
    async with trio.open_nursery() as nursery:
        for call, result in zip(calls, results, strict=True):
            nursery.start_soon(use, call, result)
    return results


async def run_tool(call: ToolUseBlock) -> str:
    return await TOOLS[call.name](**call.input)


async def count_lines(module: object) -> str:
    path = trio.Path(sysconfig.get_path("stdlib"), f"{module}.py")
    if not str(module).isidentifier() or not await path.exists():
        raise LookupError(f"there is no module {module!r}")
    return str((await path.read_bytes()).count(b"\n"))


TOOLS = {"count_lines": count_lines}
SPECS = [
    ToolParam(
        name="count_lines",
        description="Count the lines of a module in Python's standard library.",
        input_schema={"type": "object", "properties": {"module": {"type": "string"}}},
    )
]


async def serve(state_dir: str, url: str) -> None:
    """The host. It is the same program before the kill and after it."""
    client = client_of(url).with_options(max_retries=0)  # a step's pause outlives a restart
    async with client, creche.open_host(state_dir, tasks=[agent], deps=client) as host:
        # The second time, the key finds the task that is already there.
        handle = await host.session("me").spawn(agent("How long is the library?"), key="survey")
        print(f"  result: {await handle.result()}", flush=True)


def main(state_dir: str) -> None:
    """Start a host, kill it while it waits for the model's 13th reply, and start another."""
    first: subprocess.Popen[bytes] | None = None

    def on_request(turn: int, model: str) -> None:
        if turn == 13 and first is not None and first.poll() is None:
            first.kill()
            print(f"  turn {turn:2}  {model}: kill -9 {first.pid}", flush=True)
            raise ConnectionResetError

    with serving(Survey(on_request, report=lambda line: print(f"  {line}", flush=True))) as url:
        host = [sys.executable, __file__, state_dir, url]
        print("first host", flush=True)
        with subprocess.Popen(host) as first:
            first.wait()
        print("second host", flush=True)
        subprocess.run(host, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        trio.run(serve, sys.argv[1], sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(scratch)
