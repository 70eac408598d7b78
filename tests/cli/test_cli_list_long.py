"""``creche list`` and ``creche flow list`` on a ledger of many tasks."""

import contextlib
import json
import os
import sys
import threading
import tracemalloc

import apsw
import pytest
import trio
from cli_ledger import rows
from cli_tools import populate, process

import creche

LISTS = [("list",), ("flow", "list")]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("creche.cli.streaming.BATCH", 7)


def add(cli, count, text="word " * 400):
    """So many more tasks, each in a one-task flow, and a managed flow for every tenth."""

    @creche.task
    async def write(ctx) -> str:
        return text

    async def build(host, _):
        async with trio.open_nursery() as nursery:
            for number in range(count):
                nursery.start_soon(host.session("chat").spawn, write())
                if number % 10 == 9:
                    nursery.start_soon(host.session("chat").create_flow, "goal")
        await trio.sleep(1)

    populate(cli.state, build, tasks=[write])


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    return lambda: monkeypatch.setattr(sys.stdout, "isatty", lambda: True)


@pytest.mark.parametrize("count", [0, 7, 20])
@pytest.mark.parametrize("command", LISTS)
def test_streamed_json_is_one_document_in_ascii(cli, command, count):
    add(cli, count, 'é 漢 👨 \x7f \x9b \u202e "\n  ]\n}')
    text = cli.out(*command, "--json")
    shape = json.loads(text)
    assert text == json.dumps(shape, indent=2) + "\n"
    assert shape["count"] == len(shape.get("flows") or shape.get("tasks", [])) >= count


def test_a_flows_state_may_hold_an_integer_of_any_size(cli):
    populate(cli.state, lambda host, _: host.session("chat").create_flow("goal", state=2**70))
    assert str(2**70) in cli.out("flow", "list", "--json")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_an_output_that_cannot_be_written_is_not_blamed_on_the_ledger(cli):
    add(cli, 20)
    with open("/dev/full", "w") as full, process(cli.state, "list", "--json", stdout=full) as child:
        error = child.stderr.read().decode()
        assert (child.wait(), "No space left" in error, "ledger" in error) == (1, True, False)


def test_a_column_that_only_an_old_task_needs_is_kept_and_aligned(cli):
    def report(host, _):
        return host.lifecycle.create_queued(runtime="cli", task="old", run_id="r" * 30)

    populate(cli.state, report)
    add(cli, 20, "text")
    head, *lines = cli.out("list").splitlines()[2:]
    assert len(lines) == 21
    assert sum("r" * 30 in line for line in lines) == 1
    assert {line[head.index("Summary") :] for line in lines} == {"write: text", "old"}


@pytest.mark.parametrize(("command", "total"), [(LISTS[0], 40), (LISTS[1], 44)])
def test_a_terminal_gets_a_page_and_the_way_to_more(cli, terminal, command, total):
    add(cli, 40)
    assert len(rows(cli.out(*command))) == total
    terminal()
    page = cli.out(*command)
    assert len(rows(page)) == 18
    assert page.splitlines()[-1].startswith("These are the newest 18. For more, add --limit")
    assert len(rows(cli.out(*command, "--limit", "99"))) == cli.json(*command)["count"] == total


@pytest.mark.parametrize("command", LISTS)
def test_a_list_that_fits_the_page_has_no_footer(cli, terminal, command):
    add(cli, 18 if command == ("list",) else 17)
    terminal()
    page = cli.out(*command)
    assert (len(rows(page)), "For more" in page) == (18, False)


def test_a_page_counts_all_the_tasks_that_match(cli, ids, terminal):
    add(cli, 30)
    terminal()
    assert cli.out("list").startswith("Background tasks: 34\nTask pressure: 0 queued · 2 running")
    assert cli.out("list", "--status", "succeeded").startswith("Background tasks: 31\n")


@contextlib.contextmanager
def sqlite_steps(monkeypatch):
    steps = []
    with monkeypatch.context() as patch:
        hook = [lambda db: db.set_progress_handler(lambda: steps.append(1), 10)]
        patch.setattr(apsw, "connection_hooks", hook)
        yield steps


def test_costs_follow_what_is_printed_and_memory_follows_nothing(cli, terminal, monkeypatch):
    def measure(*argv):
        with (
            sqlite_steps(monkeypatch) as steps,
            open(os.devnull, "w") as nowhere,
            contextlib.redirect_stdout(nowhere),
        ):
            if "page" in argv:
                terminal()
            cli(*(word for word in argv if word != "page"))
        return len(steps)

    def peak(*argv):
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            tracemalloc.start()
            try:
                assert cli(*argv).code == 0
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    whole = [(*command, *form) for command in LISTS for form in ([], ["--json"])]
    pages = [(*command, "page") for command in LISTS]
    steps, peaks = [], []
    for count in (40, 360):
        add(cli, count)
        steps.append({argv: measure(*argv) for argv in whole + pages})
        peaks.append({argv: peak(*argv) for argv in whole})
    assert [argv for argv in whole if not 0 < steps[1][argv] < 12 * steps[0][argv]] == []
    assert [argv for argv in pages if not 0 < steps[1][argv] < 1.5 * steps[0][argv]] == []
    assert [argv for argv in whole if peaks[1][argv] > 1.5 * peaks[0][argv]] == []


def test_a_reader_that_stalls_does_not_keep_a_snapshot_open(cli, monkeypatch):
    add(cli, 100)
    expected, read = cli.out("list", "--json"), []
    monkeypatch.setattr("creche.cli.streaming._PATIENCE", 0)
    reading, writing = os.pipe()

    def pager():
        with open(reading) as pipe, contextlib.closing(apsw.Connection(ledger)) as db:
            first = pipe.read(1)
            db.set_busy_timeout(30_000)
            db.execute("UPDATE tasks SET label = 'later'")
            db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)  # it waits for every snapshot
            read.append(first + pipe.read())

    ledger, thread = str(cli.state / "ledger.sqlite"), threading.Thread(target=pager)
    thread.start()
    with open(writing, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert cli("list", "--json").code == 0
    thread.join()
    assert read == [expected]
