"""What all commands share: options, help, errors and safe output."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import apsw
import pytest
from cli_ledger import DAY, rows
from cli_tools import populate, process

from creche.cli import main
from creche.cli.app import COMMANDS

READING = ["list", "status", "audit", "maintenance", "flow list", "cron list", "watch"]
READING += ["questions", "answer", "retry", "retry --apply"]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_state_directory_comes_from_the_option_then_the_variable_then_the_user(
    tmp_path, monkeypatch, capsys
):
    def used(*argv):
        assert main(argv) == 0
        return Path(capsys.readouterr().out.partition("State directory: ")[2].strip())

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.delenv("CRECHE_STATE_DIR", raising=False)
    assert used("status").is_relative_to(tmp_path)
    monkeypatch.setenv("CRECHE_STATE_DIR", "~/variable")
    assert used("status") == tmp_path / "variable"
    assert used("--state-dir", "~/a", "status") == tmp_path / "a"
    assert used("status", "--state-dir=~/b") == tmp_path / "b"
    assert main(["status", "--state-dir", " "]) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--json status", "status --json"),
        ("--json show chat", "show chat --json"),
        ("--json flow list", "flow list --json"),
        ("flow --json list", "flow list --json"),
        ("--status running --json --limit=1 list", "list --status running --limit 1 --json"),
        ("--runtime acp", "list --runtime acp"),
        ("--json --apply retry", "retry --apply --json"),
        ("--session list retry", "retry --session list"),
        ("--once watch", "watch --once"),
        ("Flow LIST", "flow list"),
    ],
)
def test_options_may_come_before_their_command(cli, ids, typed, meant):
    assert cli.out(*typed.split()) == cli.out(*meant.split())


def test_the_help_command_prints_the_same_as_the_help_option(cli, capsys):
    assert main(["help", "flow", "show"]) == 0
    assert capsys.readouterr().out == cli.out("flow", "show", "--help")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_is_in_the_manual(cli, command):
    assert f"Usage: creche {command}" in cli.out(*command.split(), "--help")
    assert f"creche {command}" in (Path(__file__).parents[2] / "docs/cli.md").read_text()


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("lst", '"list"'),
        ("--json lst", '"list"'),
        ("list --colour", "--colour"),
        ("list --status nonsense", "queued, running, succeeded"),
        ("list --runtime shell", "subagent, acp, cli, cron"),
        ("list --limit many", "--limit"),
        ("audit --limit 0", "--limit must be a positive integer"),
        ("audit --limit -1", "--limit must be a positive integer"),
        ("audit --severity fatal", "warn, error"),
        ("audit --code odd", "stale_queued"),
        ("flow list --status timed_out", "waiting, blocked"),
        ("notify x loud", "done_only, state_changes, silent"),
        ("signal x go yes", "not JSON"),
        pytest.param("signal x go " + "[" * 1_000_000, "nested too deeply", id="deep"),
        ("show", "TOKEN"),
        ("show 01a2ce07", "A short id is the last eight characters."),
        ("backup -", "name the file"),
        ("mcp --session=", "--session"),
        *((f"{verb} x", "Task not found: x.") for verb in ("show", "cancel", "retry")),
        *((f"{verb} x", "Task not found: x.") for verb in ("steps", "arguments", "questions")),
        ("answer x yes", "Question not found: x."),
        ("retry x --status lost", "not both"),
        ("retry --from-step 1", "needs the token"),
        ("retry --status running", "failed, timed_out, lost, cancelled, blocked"),
        ("retry --since soon", "--since takes a time"),
        ("retry --session= --apply", "--session"),
        *((f"flow {verb} x", "Flow not found: x.") for verb in ("show", "cancel")),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_one_line_that_names_the_cause_and_creates_nothing(cli, argv, cause):
    assert cause in cli.error(*argv.split())
    assert not cli.state.exists()


@pytest.mark.parametrize("command", [*READING, "maintenance --apply"])
def test_a_missing_ledger_is_read_as_empty(cli, command):
    assert " 0" in " " + cli.out(*command.split())
    assert not cli.state.exists()


@pytest.mark.parametrize("command", [*READING, "maintenance --apply"])
def test_a_damaged_ledger_is_an_error_and_is_left_untouched(cli, command):
    cli.state.mkdir()
    for content, cause in [(b"", "damaged"), (b"no database" * 100, "not a creche ledger")]:
        (cli.state / "ledger.sqlite").write_bytes(content)
        assert cause in cli.error(*command.split())
        assert snapshot(cli.state) == {cli.state / "ledger.sqlite": content}


def test_a_state_directory_that_is_a_file_is_not_taken_for_empty(cli):
    cli.state.touch()
    assert "is a file; name the directory" in cli.error("list")
    cli.state /= "below"
    assert "Not a directory" in cli.error("list")


def test_a_command_that_reads_changes_no_file(cli, ids):
    cli.clock.time += 40 * DAY
    before = snapshot(cli.state)
    for command in [*READING, "show done", "flow show team"]:
        cli.out(*command.split())
    assert snapshot(cli.state) == before


def test_a_closed_pipe_on_stdout_is_no_error(state, ids):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed, process(state, "list", stdout=closed) as listing:
        assert (listing.stderr.read(), listing.wait()) == (b"", 0)


def test_a_missing_extra_fails_only_the_command_that_needs_it(state):
    script = """if True:
        import sys
        extras = "anyio httpx hypercorn mcp opentelemetry pydantic starlette temporalio"
        class Absent:
            def find_spec(name, *_):
                if name in extras.split():
                    raise ModuleNotFoundError(name, name=name)
        sys.meta_path.insert(0, Absent)
        from creche.cli import main
        print([main(argv) for argv in (["--help"], ["lst"], ["web"])])
    """
    variables = os.environ | {"CRECHE_STATE_DIR": str(state)}
    ran = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True)
    assert ran.stdout.endswith(b"[0, 1, 1]\n")
    assert ran.stderr.endswith(b'pip install ".[web]"\n')


def test_a_listing_starts_without_the_libraries_that_run_tasks(state):
    script = "import sys; from creche.cli import main; main(['list']); print(*sys.modules)"
    variables = os.environ | {"CRECHE_STATE_DIR": str(state)}
    loaded = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert {"apsw", "asyncio", "cattrs", "msgspec", "trio"} & set(loaded.split()) == {"apsw"}


def test_output_that_cannot_be_written_is_an_error(cli, monkeypatch):
    if not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert "No space left" in cli.error("list")


def test_markup_and_escape_codes_in_a_tasks_text_are_printed_literally(cli):
    text = "[bold]a[/] :smile: \x1b]0;b\x07 \x9b2J \u202e\u2066 c\r\nstatus: forged"

    async def build(host, _):
        key = {"run_id": text.replace("\r\n", ""), "owner_key": "chat"}
        await host.lifecycle.create_running(runtime="acp", task=text, label=text, **key)
        await host.lifecycle.progress(key["run_id"], text)
        await host.lifecycle.fail(key["run_id"], text)

    populate(cli.state, build)
    commands = ["list", "show chat", "flow list", "flow show chat", "status", "watch"]
    shown = [cli.out(*command.split()) for command in commands] + [cli.error("show", text)]
    for out in shown:
        assert r"[bold]a[/] :smile: \x1b]0;b\x07 \x9b2J \u202e\u2066 c" in out
        assert out.replace("\n", "").isprintable()
        assert "\nstatus: forged" not in out
    assert cli.out("list", "--json").isascii()
    assert cli.json("show", "chat")["task"] == text


def test_a_row_that_cannot_be_read_is_reported_and_hides_no_other(cli, ids):
    with contextlib.closing(apsw.Connection(str(cli.state / "ledger.sqlite"))) as db:
        db.execute("UPDATE tasks SET requester_origin = 'x' WHERE run_id = 'late'")
        db.pragma("ignore_check_constraints", True)
        db.execute("UPDATE tasks SET status = 'odd' WHERE run_id = 'quiet'")
    code, out, err = cli("list", "--json")
    assert (code, out.count('"taskId"')) == (0, 2)
    assert ids.late in err
    code, out, err = cli("list")
    assert (code, len(rows(out))) == (0, 2)
    assert ids.quiet in err
