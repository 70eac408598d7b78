"""A host whose tasks each hold a lock on the file ``gpu``, and fail if another has it."""

import fcntl
import sys
from pathlib import Path

import trio

import creche

LANES = {"gpu": creche.Lane(1, shared=True)}


async def use_gpu(ctx: creche.Context[Path], forever: bool) -> None:
    with (ctx.deps / "gpu").open("w") as gpu:
        fcntl.flock(gpu, fcntl.LOCK_EX | fcntl.LOCK_NB)
        await ctx.progress("working")
        if forever:
            await trio.sleep_forever()


old, new = (creche.task(name=name, lane="gpu")(use_gpu) for name in ("old", "new"))


async def main(state, release):
    tasks = [{"old": old, "new": new}[release]]
    async with creche.open_host(state, tasks=tasks, deps=Path(state), lanes=LANES):
        print("open", flush=True)
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
