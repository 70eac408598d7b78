"""``creche worker``."""

import trio

from creche.cli.app_loader import open_tasks, resolve, stop_on_signals
from creche.cli.invocation import Cli
from creche.cli.terminal import stop_signals
from creche.model import validation
from creche.supervisors.nurseries import open_plain_nursery
from creche.supervisors.remote_runner import open_runner


async def worker(
    *,
    app: str,
    temporal: str | None = None,
    queue: str = "creche",
    slots: int = 100,
    codec: str | None = None,
    drain: float = 0,
    cli: Cli,
) -> None:
    """Run the tasks that hosts send to Temporal, until interrupted.

    The namespace, TLS and an API key come from Temporal's own settings.

    Args:
        app: The tasks and their deps, as module:attribute.
        temporal: The server, as host:port. The default is the one in Temporal's settings.
        queue: The task queue that the hosts name.
        slots: The most tasks to run at once.
        codec: The payload codec that the hosts have, as module:attribute.
        drain: Seconds that running tasks get to finish after a signal. A second signal ends them.
    """
    from creche.integrations.temporal import serve

    validation.time_limit(drain, "--drain")
    payload_codec = None if codec is None else resolve(codec, "--codec")

    async with open_tasks(app) as options:
        with trio.open_signal_receiver(*stop_signals()) as signals:
            async with (
                # The worker has a ledger of its own, apart from that of any host on this machine.
                open_runner(
                    cli.state_dir / "worker",
                    tasks=options["tasks"],
                    deps=options.get("deps"),
                    settings=options.get("settings"),
                    tracer=options.get("tracer"),
                    environment=cli.environment,
                ) as runner,
                open_plain_nursery() as nursery,
            ):
                nursery.start_soon(stop_on_signals, signals, runner.stop, drain)
                await serve(runner, temporal, queue=queue, slots=slots, codec=payload_codec)
                nursery.cancel_scope.cancel()
