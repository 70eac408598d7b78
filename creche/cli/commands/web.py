"""``creche web``."""

import functools
import signal

import trio

from creche.cli.invocation import Cli
from creche.model.errors import NotFound
from creche.storage.db import read_only
from creche.supervisors.nurseries import open_plain_nursery


async def web(*, port: int = 0, cli: Cli) -> int:
    """Serve the dashboard on this machine, until interrupted.

    Args:
        port: The port on 127.0.0.1, or 0 for any free one.
    """
    from creche.integrations.web import serve

    if not read_only.exists(cli.ledger):
        # Opening a host would make one, and the page would show a mistyped path as no tasks.
        raise NotFound(
            f"there is no ledger in {cli.ledger.directory}; give --state-dir the directory that "
            "your host opens"
        )
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with cli.open_host() as host, open_plain_nursery() as nursery:
            address = await nursery.start(functools.partial(serve, host, port=port))
            print(address, flush=True)
            received = await anext(signals)
            nursery.cancel_scope.cancel()
    return 128 + received
