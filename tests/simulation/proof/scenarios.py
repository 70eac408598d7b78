"""Short, fixed uses of each feature, for the sweeps to disturb at every point."""

import contextlib
import functools

import trio

import creche
from proof.driver import REFUSALS, Driver
from proof.scripted_tasks import call_of

SCENARIOS = {}


def scenario(use, **settings):
    """Register ``use(driver, host)``. It is run once, and then every promise is checked."""

    async def run(sim):
        driver, begun = Driver(sim, **settings), False

        async def block(host):
            nonlocal begun
            if not begun:
                begun = True
                with contextlib.suppress(*REFUSALS):
                    await use(driver, host)
            await sim.advance(15)
            sim.heal()
            await driver.check_promises(host)

        while not await driver.run_host(block):  # noqa: ASYNC110 - it is no poll
            await trio.sleep(1)
        return driver

    SCENARIOS[use.__name__] = run
    return run


unloading_scenario = functools.partial(scenario, unload_after=0.5)


@scenario
async def delivery(driver, host):
    driver.outside.chat.script = ["refuse", "lose_reply", "accept", "hang"]
    await driver.spawn(host, "ann", "plain", [["progress"]], notify="state_changes")
    await driver.spawn(host, "ann", "plain", [["block"]])
    await driver.spawn(host, "ann", "plain", [], ack_timeout=2)
    await driver.spawn(host, "gone", "plain", [])
    await driver.spawn(host, "bob", "plain", [["fail", 1]])
    with trio.move_on_after(1):
        await driver.read_inbox(host, "bob")


@scenario
async def giving_up_on_a_channel(driver, host):
    driver.outside.chat.then = "refuse"
    await driver.spawn(host, "ann", "plain", [])


@scenario
async def replay(driver, host):
    script = [["step", 0], ["progress"], ["sleep", 2], ["ask", 5], ["step", 1], ["ask", 1]]
    handle = await driver.spawn(host, "ann", "resumable", script, key="once")
    await driver.spawn(host, "ann", "resumable", script, key="once")
    await trio.sleep(3)
    await driver.signal(host, handle.id, "go")


@scenario
async def caught_errors_and_races(driver, host):
    script = [
        ["catch", [["tool", 0, 1, None]], [["tool", 0, 0, "once"]]],
        ["limit", 1, False, [["step", 5]]],
        ["race", [["work", 1], ["step", 0]], [["sleep", 2]]],
        ["tools", 2, [2, 0, None], [1, 1, None], [0, 0, None]],
    ]
    await driver.spawn(host, "bob", "resumable", script, notify="silent")


@scenario
async def retrying_after_a_failure(driver, host):
    script = [["catch", [["tool", 0, 1, None]], [["step", 0]]], ["tool", 0, 3, "retry"]]
    await driver.spawn(host, "bob", "durable", script, notify="silent")
    script = [["step", 0], ["child", "resumable", [["tool", 0, 1, None]], "wait"]]
    failed = await driver.spawn(host, "bob", "resumable", script, notify="silent")
    await failed.wait()
    await driver.retry(host, failed.id)


@unloading_scenario
async def unloading_and_waking(driver, host):
    asking = [["take_signals"], ["branches", [["ask", 9]], [["ask", 4]]], ["take_signals"]]
    script = [["sleep", 2], ["child", "resumable", asking, "wait"]]
    await driver.spawn(host, "bob", "resumable", script, notify="silent")
    await trio.sleep(3)
    for question in await host.questions():
        if question.prompt == "May I 2.0.0?":
            await driver.signal(host, question.task_id, "note")
            await driver.answer(host, question)


@unloading_scenario
async def stopping_unloaded_tasks(driver, host):
    script = [["tidy", [["sleep", 60]]]]
    await driver.spawn(host, "bob", "resumable", script, timeout=3, notify="silent")
    handles = [
        await driver.spawn(host, "bob", "resumable", each, notify="silent")
        for each in (script, [["ask", 60]])
    ]
    await trio.sleep(2)
    for handle in handles:
        await driver.cancel(host, handle.id)


@scenario
async def retries_and_limits(driver, host):
    await driver.spawn(host, "bob", "retried", [["step", 0], ["fail", 1]])
    await driver.spawn(host, "bob", "durable", [["work", 3]], timeout=1)
    await driver.spawn(host, "bob", "watched", [["slow_cleanup", 20, 1]])


@scenario
async def children(driver, host):
    scripts = [[["work", 1]], [["step", 1]]]
    script = [["fan", "narrow", scripts, "gather"], ["child", "plain", [["work", 9]], "cancel"]]
    await driver.spawn(host, "ann", "narrow", script)
    script = [["child", "resumable", [["work", 2]], "leave"], ["child", "plain", [], "detach"]]
    await driver.spawn(host, "bob", "plain", script)


@scenario
async def cancelling_a_tree(driver, host):
    leaves = [["child", "resumable", [["slow_cleanup", 60, 2]], "leave"], ["shield", 13]]
    root = await driver.spawn(host, "ann", "resumable", [["child", "plain", leaves, "wait"]])
    await trio.sleep(1)
    await driver.cancel(host, root.id)


@scenario
async def flows(driver, host):
    flow = await driver.session(host, "ann").create_flow("a goal")
    await (await driver.spawn(host, "ann", "plain", [["block"]], flow=flow)).wait()
    await flow.set_waiting(blocked_summary="It needs a key.")
    await flow.retry()
    await driver.spawn(host, "ann", "resumable", [["slow_cleanup", 60, 1]], flow=flow)
    await flow.cancel()


@scenario
async def sessions(driver, host):
    await driver.spawn(host, "bob", "plain", [["work", 3]], exclusive="one")
    await driver.spawn(host, "ann", "resumable", [["ask", 30]])
    await driver.check_isolation(host, "bob")
    await driver.reset(host, "ann")


@scenario
async def reported(driver, host):
    done, gone, stopped = [await driver.report(host, "ann", "acp") for _ in range(3)]
    await driver.report(host, "bob", "subagent")
    driver.outside.were_gone.add(gone)
    driver.outside.backing.runs[gone] = creche.Gone(tombstoned=True)
    await host.lifecycle.complete(done)
    await host.lifecycle.fail(done, "as reported")
    await driver.cancel(host, (await host.get(stopped)).task_id)
    await host.maintenance(apply=True)


@scenario
async def cron(driver, host):
    call = call_of("plain", [["work", 1]])
    await driver.session(host, "ann").schedule("job", "*/10 * * * * *", call, notify="done_only")
    async with host.cancel_handle(run_id := await driver.report(host, "bob", "cron")):
        await trio.sleep(1)
        await host.lifecycle.complete(run_id)


@scenario
async def remote_lane(driver, host):
    await driver.spawn(host, "ann", "resumable", [["child", "remote", [], "wait"]])
    handle = await driver.spawn(host, "bob", "remote", [])
    await trio.sleep(1)
    await driver.cancel(host, handle.id)


@scenario
async def stopping(driver, host):
    await driver.spawn(host, "ann", "narrow", [["step", 1], ["slow_cleanup", 4, 1]])
    await driver.spawn(host, "ann", "narrow", [])
    await driver.spawn(host, "ann", "plain", [["slow_cleanup", 60, 1]])
    host.stop(drain=2)
    await trio.sleep_forever()


@scenario
async def two_hosts(driver, host):
    ours = await driver.spawn(host, "ann", "plain", [["slow_cleanup", 60, 1]])

    async def theirs(other):
        await driver.spawn(other, "bob", "resumable", [["step", 1], ["sleep", 3]])
        await driver.cancel(other, ours.id)

    await driver.run_host(theirs)


async def die_at_work(driver, host):
    await driver.spawn(host, "ann", "resumable", [["step", 0], ["work", 5]])
    await driver.spawn(host, "bob", "plain", [["work", 5]])
    driver.sim.crash(host)


@scenario
async def a_neighbour_dies(driver, _):
    await driver.run_host(functools.partial(die_at_work, driver))
    await trio.sleep(driver.settings.sweep_interval)


@scenario
async def two_hosts_recover_at_once(driver, host):
    async def sweep(sweeping):
        with contextlib.suppress(*REFUSALS):
            await sweeping.maintenance(apply=True)

    async def rival(other):
        await driver.run_host(functools.partial(die_at_work, driver))
        await driver.sim.settle()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(sweep, host)
            nursery.start_soon(sweep, other)

    await driver.run_host(rival)


@scenario
async def pruning(driver, host):
    await (await driver.spawn(host, "ann", "plain", [["child", "plain", [], "wait"]])).wait()
    await driver.spawn(host, "bob", "plain", [])
    await trio.sleep(1)
    driver.jump(8 * 86_400)
    host.stop()
    await trio.sleep_forever()


def paid(seconds=1, reserve=1, rate=None, how=None):
    return ["paid", seconds, 1, reserve, rate, how]


@unloading_scenario
async def budgets(driver, host):
    script = [["fee"], ["child", "resumable", [paid()], "detach"], ["branches", [paid()], [paid()]]]
    root = await driver.spawn(host, "bob", "resumable", script, budget={"usd": 2}, notify="silent")
    await driver.sim.advance(4)
    await host.set_budget(root.id, {"usd": 3})


@unloading_scenario
async def rates(driver, host):
    script = [["branches", [paid(0, 0, "api", "refused")], [paid(0, 0, "api")]]]
    await driver.spawn(host, "bob", "resumable", script, notify="silent")
    await driver.spawn(host, "ann", "resumable", [paid(0, 0, "api")], notify="silent")


@unloading_scenario
async def pausing(driver, host):
    script = [["child", "resumable", [["step", 1], ["step", 0]], "wait"]]
    root = await driver.spawn(host, "bob", "resumable", script, timeout=30, notify="silent")
    await trio.sleep(0.5)
    await driver.pause(host, root.id)
    await driver.sim.advance(3)
    await host.unpause(root.id)


@unloading_scenario
async def streaming_from_asyncio(driver, host):
    script = [["say"], ["fee"], paid(), ["sleep", 1], ["say"]]
    handle = await driver.spawn(host, "bob", "asyncio", script, notify="silent")
    await driver.follow_stream(host, handle.id)


@scenario
async def a_client_starts_work_later(driver, _):
    async def spawn(client):
        await driver.spawn(client, "bob", "resumable", [], delay=2, notify="silent")
        for _ in range(2):
            await driver.spawn(client, "bob", "resumable", [], key="burst", debounce=1)

    await driver.run_client(spawn)


@functools.partial(scenario, shared=True)
async def a_shared_lane(driver, host):
    async def theirs(other):
        await (await driver.spawn(other, "bob", "narrow", [["step", 1]], notify="silent")).wait()

    await driver.spawn(host, "bob", "narrow", [["step", 1]], notify="silent")
    await driver.run_host(theirs)


@scenario
async def redelivering_and_running_a_job_now(driver, host):
    chat = driver.session(host, "ann")
    await chat.schedule("job", "*/5 * * * * *", call_of("plain", []), notify="done_only")
    await chat.pause_job("job")
    driver.acknowledged((run := await chat.run_job("job")).id, "ann")
    await driver.sim.advance(6)
    assert len(await chat.list()) == 1, "a job fired in its pause"
    await driver.redeliver(host, run.id)
    await driver.dismiss(host, run.id)


@scenario
async def purging(driver, host):
    await driver.spawn(host, "bob", "resumable", [["write_file"], ["fee"], ["say"], ["ask", 60]])
    await driver.spawn(host, "ann", "plain", [["fee"]], notify="silent")
    await trio.sleep(1)
    await driver.purge(host, "bob")
