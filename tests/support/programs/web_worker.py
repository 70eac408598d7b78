"""A host that is busy with one task until it is killed."""

import sys

import trio

import creche


@creche.task
async def busy(ctx) -> None:
    await trio.sleep_forever()


async def main():
    async with creche.open_host(sys.argv[1], tasks=[busy]) as host:
        await host.session("chat").spawn(busy(), label="Busy")
        await trio.sleep_forever()


trio.run(main)
