"""Keep a host that is dead or frozen from holding up a shared lane."""

import contextlib

import trio
import trio_util

from creche.actors.registry import Registry
from creche.actors.sweeper import Sweeper
from creche.model.errors import StorageError
from creche.storage.db.transaction import Transaction

#: The seconds between looks. A host has between one and two of these to take a slot left for it.
_PATIENCE = 2


@trio.lowlevel.enable_ki_protection
async def watch_other_hosts(
    bidding: trio_util.AsyncBool, registry: Registry, sweeper: Sweeper
) -> None:
    """While this host waits for others' slots, look for their death sooner than a sweep would."""

    def look(tx: Transaction) -> None:
        tx.lanes.shared.drop_ignored(tx)
        tx.lanes.stirred = True

    while True:
        await bidding.wait_value(True)
        await trio.sleep(_PATIENCE)
        with contextlib.suppress(StorageError):  # the next look tries again
            await registry.commit(look)
            await sweeper.recover()
