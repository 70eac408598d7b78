"""``creche mcp``."""

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO

import attrs
import trio

import creche
from creche.actors import threads
from creche.cli.app_loader import open_app
from creche.cli.invocation import Cli
from creche.cli.terminal import stop_signals
from creche.model import validation
from creche.supervisors.nurseries import open_plain_nursery

if TYPE_CHECKING:
    from mcp.server import CallNext, HandlerResult, Server, ServerRequestContext

#: Characters of one request. A longer one is read in pieces, and each is refused as malformed.
_LONGEST_LINE = 32 * 1024 * 1024
#: Seconds that a client must stay after listing the tools, for the host to open with no call.
_STAYS = 5


async def mcp(
    *,
    session: str,
    app: str | None = None,
    offer: Sequence[str] = (),
    allow_commands: bool = False,
    allow_answers: bool = False,
    cli: Cli,
) -> int:
    """Serve one session's tasks to an agent, over MCP on stdin and stdout.

    When the client goes, the host stops: resumable tasks wait for the next one, and other
    running tasks are cancelled.

    Args:
        session: The session's key. The agent sees no other session's tasks.
        app: The definitions to run, as module:attribute.
        offer: A definition that the agent may start. Repeatable. The default is all of --app.
        allow_commands: Let the agent run any program, as you. That includes creche itself.
        allow_answers: Let the model answer its tasks' questions, approvals included.
    """
    session = validation.name(session, "--session")
    stdin, stdout = _take_standard_streams()
    async with contextlib.AsyncExitStack() as stack:
        options = {} if app is None else await stack.enter_async_context(open_app(app))
        tasks = list(options.get("tasks", ()))
        offered = _chosen(tasks, offer)
        with _kept_for_good():
            from creche.integrations.mcp import command, create_server  # names a missing extra

        extras = [command] if allow_commands else []
        options = {"settings": cli.settings, **options, "tasks": tasks + extras, "serves": session}
        late_host = _LateHost(functools.partial(cli.open_host, **options), session)
        server = create_server(
            late_host.session, offer=offered + extras, allow_answers=allow_answers
        )
        server.middleware.append(late_host.notice_listing)
        with trio.open_signal_receiver(*stop_signals()) as signals:
            async with open_plain_nursery() as nursery:

                async def stop_after(work: Callable[[], Awaitable[object]]) -> None:
                    await work()
                    # This stops the host with no drain. A client allows only seconds between
                    # closing stdin and killing its server.
                    nursery.cancel_scope.cancel()

                # A directory that cannot be used is reported now, and not at the first call.
                async with creche.open_client(cli.state_dir):
                    pass
                nursery.start_soon(stop_after, lambda: anext(signals))
                nursery.start_soon(stop_after, late_host.run)
                await stop_after(lambda: _converse(server, stdin, stdout))
    return 0


@attrs.define
class _LateHost:
    """A host that opens only once the client means to use it.

    Clients start servers just to ask their version or to list their tools, and then end them. A
    host that had claimed a queued task by then would cancel it.
    """

    _open: Callable[[], contextlib.AbstractAsyncContextManager[creche.Host[Any]]]
    _key: str
    _unwanted: trio.CancelScope = attrs.field(factory=trio.CancelScope, init=False)
    _opened: trio.Event = attrs.field(factory=trio.Event, init=False)
    _session: creche.Session[Any] = attrs.field(init=False)

    async def run(self) -> None:
        with self._unwanted:
            await trio.sleep_forever()
        async with self._open() as host:
            self._session = host.session(self._key)
            self._opened.set()
            await host.keep_sweeping()  # its directory may have no other host

    async def session(self) -> creche.Session[Any]:
        self._unwanted.cancel()
        await self._opened.wait()
        return self._session

    async def notice_listing(
        self, ctx: "ServerRequestContext[Any, Any]", call_next: "CallNext"
    ) -> "HandlerResult":
        """A client that lists the tools and stays is a real one, whose tasks should go on."""
        if ctx.method == "tools/list":
            soon = trio.current_time() + _STAYS
            self._unwanted.deadline = min(self._unwanted.deadline, soon)
        return await call_next(ctx)


async def _converse(server: "Server[Any]", stdin: TextIO, stdout: TextIO) -> None:
    import anyio
    from mcp.server.stdio import stdio_server

    class Requests(anyio.AsyncFile[str]):
        async def readline(self) -> str:
            # The SDK's own read cannot be cancelled, so a signal would wait for the next request.
            read = self.wrapped.readline
            return await threads.run_abandonable(lambda: read(_LONGEST_LINE))

    try:
        async with stdio_server(Requests(stdin), anyio.wrap_file(stdout)) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
    except* BrokenPipeError:
        # If the client has gone, drop any unsent answer now. Python would try to flush it at exit.
        with contextlib.suppress(BrokenPipeError):
            stdout.close()


@contextlib.contextmanager
def _kept_for_good() -> Iterator[None]:
    """Keep the collector off what the block makes.

    Scanning the SDK's models, as they are imported and again at exit, doubles the cost of a start.
    A client waits for that, and may do so twice.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def _take_standard_streams() -> tuple[TextIO, TextIO]:
    """Keep stdin and stdout for the protocol, and send whatever else is printed to stderr.

    The SDK does this only while it serves, but a module can print as it is imported, and a task
    as it is resumed or cancelled.
    """
    requests = open(os.dup(0), encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
    replies = open(os.dup(1), "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr  # which is not block-buffered
    return requests, replies


def _chosen(
    tasks: list[creche.Definition[Any, ..., object]], names: Sequence[str]
) -> list[creche.Definition[Any, ..., object]]:
    known = {task.name: task for task in tasks}
    wanted = [name.strip() for listed in names for name in listed.split(",")]
    for name in wanted:
        if name not in known:
            choices = ", ".join(known) or "none; name them with --app"
            raise creche.InvalidInput(f"--offer {name!r} is no definition; there are {choices}")
    return [known[name] for name in wanted] or tasks
