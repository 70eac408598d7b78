"""Have a release of format 1 write host.sql: a killed host's ledger, with all but journals in it.

Run it as `write.py` is run.
"""

import logging
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import old_tasks as old
import trio
from write import dump

import creche
from creche.testing import ScriptedChannel, Simulation


@creche.task(name="endless", lane="narrow")
async def endless(ctx) -> None:
    await trio.sleep_forever()


async def schedule(host):
    for key in ("s", "t"):
        await host.session(key).schedule("hourly", "0 * * * *", old.errand(key), missed="all")
    await host.system("ops").schedule("nightly", "0 3 * * *", old.errand("ops"), tz="Asia/Tokyo")


async def notify(host):
    for name, channel in [("inbox", None), ("delivered", "up"), ("refused", "down")]:
        chat = host.session(name, origin=channel and creche.Origin(channel, "Room"))
        await (await chat.spawn(old.errand(name), label=name, notify="state_changes")).wait()
    chat = host.session("given up", origin=creche.Origin("gone", "1"))
    await (await chat.spawn(old.errand("given up"), label="given up")).wait()
    chat = host.session("in flight", origin=creche.Origin("slow", "1"))
    await (await chat.spawn(old.errand("in flight"), label="in flight")).wait()


async def report(host):
    flow = await host.session("r").create_flow("Review", state={"round": 1})
    given = {"runtime": "acp", "task": "Review", "owner_key": "r"}
    await host.lifecycle.create_queued(run_id="queued", **given)
    await host.lifecycle.create_running(run_id="running", parent_flow_id=flow.id, **given)
    await host.lifecycle.progress("running", "half way")
    await flow.set_waiting({"for": "running"})


async def queue(host):
    chat = host.session("q")
    await chat.spawn(endless(), label="endless")
    await chat.spawn(old.errand("keyed"), lane="narrow", label="keyed", key="k")
    await chat.spawn(old.errand("urgent"), lane="narrow", label="urgent", priority=1)


async def gone(notice):
    raise creche.SendFailed("no such room", final=True)


async def scenario(sim):
    replies = {"up": "accept", "down": "refuse", "slow": "hang"}
    channels = {name: ScriptedChannel([], then=reply) for name, reply in replies.items()}
    async with sim.open_host(
        tasks=[old.errand, endless],
        deps=old.World("old"),
        lanes={"narrow": 1},
        channels=channels | {"gone": gone},
    ) as host:
        await schedule(host)
        await sim.advance(old.HOUR)
        for part in (notify, report, queue):
            await part(host)
        await sim.advance(5)
        os.kill(os.getpid(), signal.SIGKILL)


def write(state):
    logging.disable()  # the channels fail on purpose
    Simulation(state_dir=state, check=False).run(scenario)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state:
        process = multiprocessing.Process(target=write, args=(state,))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        lines = [*dump(Path(state, "ledger.sqlite")), ""]
        assert "PRAGMA user_version = 1;" in lines, "this is not a release of format 1"
        Path(__file__).with_name("host.sql").write_text("\n".join(lines))
