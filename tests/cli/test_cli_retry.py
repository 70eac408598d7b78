"""``creche retry``, and the steps and arguments that show what there is to go on from."""

import io
import sys

import pytest
import trio
from cli_tools import for_a_second, populate

import creche

HOUR = 3_600_000


@creche.task
async def job(ctx, topic: str = "owls", *names: str) -> None:
    async def work(name: str) -> dict[str, str | None]:
        ctx.deps["ran"].append(name)
        if name == "send" and ctx.deps["down"]:
            raise OSError(f"no route for {topic[:9]}")
        return {"a_key": topic, "none": None}

    for name in names or ("fetch", "write", "send"):
        await ctx.step(name, work, name)


@creche.task
async def parent(ctx) -> None:
    await (await ctx.spawn(job())).result()


@creche.task
async def stuck(ctx, blocked: bool) -> None:
    if blocked:
        raise creche.Blocked("No budget.")
    await trio.sleep_forever()


@creche.task
async def asks(ctx) -> None:
    async with trio.open_nursery() as nursery:
        for prompt in ("A?", "B?"):
            nursery.start_soon(lambda p=prompt: ctx.wait_signal("go", bool, prompt=p))


TASKS = [job, parent, stuck, asks]


def end(cli, *calls, session="chat", **options):
    async def build(host, _):
        handles = [await host.session(session).spawn(call, **options) for call in calls]
        await trio.sleep(1)
        return [(await handle.cancel()).task_id for handle in handles]

    return populate(cli.state, build, tasks=TASKS, deps={"ran": [], "down": True})


def run_on(cli):
    """The steps that a host then runs."""
    deps = {"ran": [], "down": False}
    populate(cli.state, for_a_second, tasks=TASKS, deps=deps)
    return deps["ran"]


def matched(cli, *options):
    return [task["taskId"] for task in cli.json("retry", *options)["tasks"]]


def test_show_gives_the_arguments_and_the_steps(cli):
    [task_id] = end(cli, job("bees"))
    shape, text = cli.json("show", task_id), cli.out("show", task_id)
    assert shape["arguments"] == cli.json("arguments", task_id)
    assert shape["arguments"]["topic"] == "bees"
    assert shape["steps"] == cli.json("steps", task_id)["steps"]
    fetch, _, send = shape["steps"]
    assert (fetch["position"], fetch["value"]) == (0, {"a_key": "bees", "none": None})
    assert (send["status"], "value" in send) == ("failed", False)
    assert 'Arguments:\n  topic: "bees"\n' in text
    table = cli.out("steps", task_id).partition("\n")[2]
    assert f"Steps:\n{table}" in text
    assert table.endswith("OSError: no route for bees\n")


@pytest.mark.parametrize("command", ["show", "steps", "arguments"])
def test_a_large_value_is_clipped_and_stays_text(cli, command):
    topic = "\x1b[2J\u202e\n" + "x" * 100_000
    [task_id] = end(cli, job(topic))
    text = cli.out(command, task_id)
    assert len(text) < 10_000
    assert text.replace("\n", "").isprintable()
    assert "x" * 100_000 in cli.out(command, task_id, "--json")


@pytest.mark.parametrize(
    ("options", "ran"),
    [
        ([], ["send"]),
        (["--from-step", "write"], ["write", "send"]),
        (["--from-step", "0"], ["fetch", "write", "send"]),
    ],
)
def test_a_retry_goes_on_from_the_failure_or_from_a_step(cli, options, ran):
    [old] = end(cli, job())
    code, out, err = cli("retry", old[-8:], *options)
    new = cli.json("show", old)["retriedAs"]
    assert (code, out) == (0, f"Retried {old} as {new}.\n")
    assert "No open host can run 'job'" in err
    assert f"retryOf: {old}\n" in cli.out("show", new)
    assert run_on(cli) == ran
    assert "retried already" in cli.error("retry", old)


def test_a_step_whose_name_is_another_steps_position_must_be_told_apart(cli):
    [old] = end(cli, job("owls", "1", "2", "send"))
    assert "has no step 'nope'" in cli.error("retry", old, "--from-step", "nope")
    assert "'#1' for the position, or '#0'" in cli.error("retry", old, "--from-step", "1")
    assert cli("retry", old, "--from-step", "#1").code == 0
    assert run_on(cli) == ["2", "send"]


def test_a_bulk_retry_only_lists_until_it_is_applied_and_leaves_children_to_parents(cli):
    [top] = end(cli, parent())
    preview = cli.out("retry")
    assert preview.startswith("Matching tasks: 2 · 1 to retry · 1 to skip\n")
    assert f"left to its parent {top[-8:]}" in preview
    assert cli.json("list")["count"] == 2
    code, out, _ = cli("retry", "--apply")
    assert (code, out.splitlines()[-1]) == (0, "Retried 1 of 1.")
    assert run_on(cli) == ["send"]
    assert cli.json("list", "--status", "succeeded")["count"] == 2
    assert cli.out("retry", "--apply").count("retried already") == 2


def test_a_blocked_task_is_listed_as_blocked(cli):
    [blocked] = end(cli, stuck(True))
    [line] = [line for line in cli.out("list").splitlines() if line.startswith(blocked[-8:])]
    assert line.split()[2] == "blocked"


def test_each_filter_narrows_a_bulk_retry(cli):
    owls, blocked, cancelled = end(cli, job(), stuck(True), stuck(False))
    [bees] = end(cli, job("bees"), session="other")
    cli.clock.time += HOUR
    assert set(matched(cli)) == set(matched(cli, "--since", "2h")) == {owls, bees}
    assert matched(cli, "--status", "Blocked,cancelled") == [blocked, cancelled]
    assert matched(cli, "--session", "other") == matched(cli, "--text", "BEES route") == [bees]
    assert matched(cli, "--status", "failed,blocked", "--definition", "stuck") == [blocked]
    for none in (["--since", "5m"], ["--older-than", "2h"], ["--runtime", "cron"]):
        assert matched(cli, *none) == []


@pytest.mark.parametrize(("typed", "tasks"), [("Y\n", 2), ("\n", 1), ("", 1)])
def test_on_a_terminal_a_bulk_retry_waits_for_a_yes(cli, monkeypatch, typed, tasks):
    end(cli, job())
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    assert "Retry 1 task? [y/N]" in cli("retry").out
    assert cli.json("list")["count"] == tasks


def test_a_task_that_is_refused_in_its_turn_does_not_stop_the_rest(cli):
    for _ in range(2):
        end(cli, job(), exclusive="one")
    end(cli, job())
    code, out, err = cli("retry", "--apply")
    assert (code, out.splitlines()[-1]) == (1, "Retried 2 of 3.")
    assert "is exclusive as 'one'" in err


def test_a_command_that_ran_in_a_terminal_is_not_left_in_the_queue(cli):
    assert cli("run", "--", "false").code == 1
    assert "run the command again" in cli.error("retry", "cli")
    assert "0 to retry · 1 to skip" in cli.out("retry", "--apply")


def test_the_questions_of_a_retry_are_listed_by_ids_that_tell_them_apart(cli):
    [old] = end(cli, asks())
    cli("retry", old)

    async def answer_all(host, _):
        await trio.sleep(1)
        listed = cli.out("questions")
        for line in listed.splitlines():
            if line.startswith("answer: "):
                await host.answer(line.split()[3], True)
        await trio.sleep(1)
        return await host.get((await host.get(old)).retried_as)

    assert populate(cli.state, answer_all, tasks=TASKS).status == "succeeded"
