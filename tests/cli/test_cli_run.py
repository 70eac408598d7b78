"""``creche run`` and ``creche acp``."""

import contextlib
import fcntl
import itertools
import json
import os
import signal
import sys
import threading

import apsw
import pytest
import trio
from cli_tools import Creche, populate, process
from process_tools import AGENTS, survivors

import creche
from creche.cli import main

FAMILY = ["sh", "-c", "sleep 60 & echo $$ $! > pids; echo ready; wait"]


@pytest.fixture
def cli(state, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Creche(state, capfd)


def test_a_command_keeps_its_streams_and_its_exit_code(cli):
    script = "echo out; echo err >&2; exit 3"
    assert cli("run", "--label", "Build", "--", "sh", "-c", script) == (3, "out\n", "err\n")
    [task] = cli.json("list")["tasks"]
    assert (task["runtime"], task["status"], task["label"]) == ("cli", "failed", "Build")
    assert task["task"] == f"sh -c '{script}'"
    timeline = cli.out("show", "cli").partition("Timeline:")[2]
    assert "exited with code 3" in timeline
    assert "      out\n" in timeline
    assert "Traceback" not in timeline


def test_all_that_follows_the_dashes_is_the_commands_own(cli):
    words = ["--help", "--state-dir", "x", "--", "--version", "", "[1]", "$HOME", "@file"]
    assert cli.out("run", "--", "printf", "%s|", *words) == "|".join(words) + "|"
    assert cli.json("show", "cli")["status"] == "succeeded"


def test_a_program_that_cannot_start_gives_the_shells_codes(cli, tmp_path):
    code, _, err = cli("run", "--", "./absent\x1b[2J")
    assert code == 127
    assert "not found" in err
    assert "\x1b" not in err
    (tmp_path / "data").touch()
    assert cli("run", "--", "./data").code == 126


def test_a_command_killed_by_a_signal_gives_128_plus_its_number(cli):
    assert cli("run", "--", "sh", "-c", "kill -KILL $$").code == 137


def test_a_timeout_stops_the_command_and_gives_124(cli):
    code, _, err = cli("run", "--timeout", "0.05", "--", "sleep", "60")
    assert (code, cli.json("show", "cli")["status"]) == (124, "timed_out")
    assert "Timed out" in err


@pytest.mark.parametrize(("typed", "seconds"), [("90", 90), (" 1.5M ", 90), ("2 h", 7200)])
def test_a_timeout_may_have_a_unit(cli, typed, seconds):
    cli.out("run", "--timeout", typed, "--", "true")
    assert cli.json("show", "cli")["timeout"] == seconds


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["run"], "name the program"),
        (["run", "--", ""], "name the program"),
        (["run", "ls", "-l"], "after --"),
        (["run", "echo", "--timeout", "5"], "after --"),
        (["run", "git", "checkout", "--", "notes"], "after --"),
        (["acp", "--prompt", "x", "--allow", "read", "edit", "--", "true"], "after --"),
        *((["run", f"--timeout={bad}", "--", "true"], "--timeout") for bad in ("0", "-1", "nan")),
        (["acp", "--prompt", " ", "--", "true"], "blank"),
        (["acp", "--prompt", "x", "--allow", "sudo", "--", "true"], "read, edit"),
    ],
)
def test_bad_input_starts_nothing(cli, argv, cause):
    assert cause in cli.error(*argv)
    assert not cli.state.exists()


def test_bytes_pass_through_from_stdin_and_in_arguments(state):
    data = bytes(range(256)) * 4096
    with process(state, "run", "--", "sh", "-c", 'cat; printf %s "$0" >&2', b"\xff") as run:
        assert run.communicate(data) == (data, b"\xff")
    assert run.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_whole_tree(cli, tmp_path, number):
    before = signal.signal(number, lambda *_: None)  # the tests may have been told to ignore it
    script = "sleep 60 & echo $$ $! > pids; kill -$0 $PPID; wait"
    try:
        assert cli("run", "--", "sh", "-c", script, int(number)) == (128 + number, "", "")
    finally:
        signal.signal(number, before)
    assert not survivors(tmp_path)
    task = cli.json("show", "cli")
    assert (task["status"], task["error"]) == ("cancelled", f"Interrupted by {number.name}.")


def test_a_hangup_that_the_caller_ignores_stays_ignored(cli):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        cli.out("run", "--", "sh", "-c", "kill -HUP $PPID; sleep 0.1")
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_cancel_from_elsewhere_stops_a_run_whose_reader_has_stalled(cli, tmp_path):
    script = "echo $$ > pids; exec yes"
    with process(cli.state, "run", "--", "sh", "-c", script) as run:
        run.stdout.read(1)
        task_id = cli.json("show", "cli")["taskId"]
        # Another run beside it runs its own command, and no other.
        assert cli.out("run", "--", "echo", "mine") == "mine\n"
        assert cli.out("cancel", task_id, "--reason", "Enough") == f"Cancelled {task_id} (cli).\n"
        assert not survivors(tmp_path)
        assert run.wait() == 143
        assert run.stderr.read().endswith(b"ended cancelled: Enough\n")


def test_a_killed_run_is_named_and_then_cleared_up_after(cli, tmp_path):
    with process(cli.state, "run", "--", *FAMILY) as run:
        run.stdout.readline()
        run.kill()
        run.wait()
        for command in (["list"], ["show", "cli"], ["watch"], ["audit"]):
            assert "its host died" in cli.out(*command)
        cli.clock.time = cli.json("show", "cli")["createdAt"] + 3_600_000
        preview = cli.json("maintenance")
        assert survivors(tmp_path)
        applied = cli.json("maintenance", "--apply")
    assert not survivors(tmp_path)
    assert preview["maintenance"] == applied["maintenance"]
    assert applied["maintenance"]["tasks"]["reconciled"] == 1
    assert applied["diagnostics"]["staleRunningTasks"][0]["reason"] == "holder_dead"
    assert cli.json("show", "cli")["status"] == "lost"


def test_a_run_starts_in_the_commit_that_makes_it_so_no_kill_can_leave_it_queued(cli, monkeypatch):
    cli.out("run", "--", "true")

    @creche.task(name=cli.json("show", "cli")["definition"], runtime="cli")
    async def earlier(ctx: creche.Context[None]) -> None:
        await trio.sleep_forever()

    async def leave_one_queued(host, _):
        await host.system("cli").spawn(earlier())
        return (await host.system("cli").spawn(earlier(), priority=9)).id

    settings = creche.Settings(session_slots=1)
    left = populate(cli.state, leave_one_queued, tasks=[earlier], settings=settings)
    ticks, spawn = itertools.count(cli.clock.time + 1000), creche.Session.spawn

    async def spawn_behind_a_commit(*args, **options):
        """Another process's commit makes a host look at its queue before it starts anything."""
        with contextlib.closing(apsw.Connection(str(cli.state / "ledger.sqlite"))) as db:
            db.set_busy_timeout(30_000)
            db.execute("UPDATE hosts SET seen_at = seen_at + 1")
        return await spawn(*args, **options)

    monkeypatch.setattr(creche.Session, "spawn", spawn_behind_a_commit)
    monkeypatch.setattr(cli.clock, "now", lambda: next(ticks))  # no two commits share a time
    assert cli.out("run", "--", "echo", "once") == "once\n"
    created, started, *_ = cli.json("show", "cli")["history"]
    assert (started["kind"], started["at"]) == ("started", created["at"])
    assert cli.json("show", left)["status"] == "queued"


def test_a_variable_with_no_name_does_not_keep_a_command_from_running(cli, monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, "": "as from `env =x`"})
    assert cli.out("run", "--", "echo", "hi") == "hi\n"


def test_a_failure_that_is_not_the_commands_own_is_named(cli):
    assert "holds a NUL" in cli.error("run", "--", "echo", "\0")


@pytest.fixture
def piped(state, monkeypatch):
    """Run the command with its stdout on a descriptor."""

    def run(descriptor, *argv):
        with open(descriptor, "w") as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            return main(["--state-dir", str(state), "run", "--", *argv])

    return run


def test_a_reader_that_leaves_stops_the_command_quietly(piped, capfd):
    reader, writer = os.pipe()
    os.close(reader)
    assert piped(writer, "yes") == 141
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_timeout_keeps_its_exit_code_though_nobody_reads_stderr(state, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    argv = ["run", "--timeout", "0.01", "--", "sleep", "60"]
    variables = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with open(writer, "w") as unread, process(state, *argv, stderr=unread, env=variables) as run:
        assert run.wait() == 124


def test_a_closed_stdout_is_no_failure(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        assert cli("run", "--", "echo", "hi") == (0, "", "")
        os.close(sys.stdout.fileno())


def test_no_output_is_lost_to_a_non_blocking_pipe(piped):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETFL, os.O_NONBLOCK)
    got = []
    with open(reader, "rb") as stream:
        thread = threading.Thread(target=lambda: got.append(stream.read()))
        thread.start()
        assert piped(writer, "head", "-c", "3000000", "/dev/zero") == 0
        thread.join()
    assert got == [bytes(3_000_000)]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_fails_the_run(piped, capfd):
    assert piped("/dev/full", "echo", "hi") == 1
    assert "No space left" in capfd.readouterr().err


def agent(on_prompt):
    script = json.dumps({"session/prompt": on_prompt})
    return ["--", sys.executable, AGENTS / "scripted_agent.py", script]


def test_an_agents_answer_is_printed_as_text(cli, tmp_path):
    echo = "say(request['params']['prompt'][0]['text']); end()"
    out = cli.out("acp", "--prompt", "- one\n\ttwo \x1b[2J", *agent(echo))
    assert out == "- one\n\ttwo \\x1b[2J\n"
    assert cli.json("show", "cli")["runtime"] == "acp"
    assert not survivors(tmp_path)


@pytest.mark.parametrize(
    ("allow", "offered", "answer", "told"),
    [
        ([], "allow_once", "reject_once", "Denied, for want of --allow other"),
        (["--allow", "read"], "allow_once", "reject_once", "Denied"),
        (["--allow", "read, Other"], "allow_once", "allow_once", "Allowed"),
        (["--allow", "all"], "allow_always", "reject_once", "just once"),
    ],
)
def test_an_agent_is_allowed_only_what_is_named(cli, allow, offered, answer, told):
    ask = f"say(ask_permission({offered!r}, 'reject_once')); end()"
    code, out, err = cli("acp", "--prompt", "Go", *allow, *agent(ask))
    assert (code, out) == (0, f"{answer}\n")
    assert told in err


def test_an_agents_mode_is_passed_on(cli):
    assert "no mode 'plan'" in cli.error("acp", "--prompt", "Go", "--mode", "plan", *agent("end()"))


def test_an_agent_that_refuses_or_is_missing_or_slow_is_no_success(cli):
    assert "refused" in cli.error("acp", "--prompt", "Go", *agent("end('refusal')"))
    assert "not found" in cli.error("acp", "--prompt", "Go", "--", "./absent")
    silent = ["--", "sh", "-c", "cat > /dev/null"]
    assert cli("acp", "--prompt", "Go", "--timeout", "0.05", *silent).code == 124
