"""``creche import-openclaw``, on state directories that the tests make."""

import contextlib
import json
import shutil

import apsw
import pytest
import trio
from openclaw_files import (
    CHAT,
    DAY,
    NOW,
    SHARED,
    bring_in,
    edit,
    fill,
    flow,
    mirrored,
    task,
    write,
)

import creche
import creche.cli

SLACK = json.dumps({"channel": "slack", "to": "C1", "accountId": "team", "threadId": 17})
LEGACY_TASKS, LEGACY_FLOWS = "tasks/runs.sqlite", "flows/registry.sqlite"


@pytest.fixture
def home(tmp_path):
    return tmp_path / "openclaw"


@pytest.fixture
def contents(open_host):
    async def read():
        async with open_host(visitor=True) as host:
            tasks, flows = await host.list(), await host.flows()
            assert (await host.status()).summary == creche.Summary.of(tasks)
        return {t.task_id: t for t in tasks}, {f.flow_id: f for f in flows}

    return read


def fields(record, row):
    return {name: getattr(record, name) for name in row}


def files(directory):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in directory.rglob("*") if p.is_file()}


@pytest.mark.parametrize("names", [(SHARED, SHARED), (LEGACY_TASKS, LEGACY_FLOWS)])
async def test_every_field_comes_over_from_either_layout(home, state, contents, names):
    whole = task(
        "t",
        "succeeded",
        runtime="acp",
        task_kind="video",
        source_id="source",
        requester_session_key="agent:main:side",
        child_session_key="agent:coder:acp:1",
        parent_flow_id="f",
        parent_task_id="long gone",
        agent_id="coder",
        requester_agent_id="main",
        run_id="run",
        label="Résumé 🎉",
        task=" two\nlines \0 ",
        delivery_status="session_queued",
        notify_policy="state_changes",
        error="an error",
        progress_summary="half",
        terminal_summary="needs a key",
        terminal_outcome="blocked",
        tool_use_count=3,
        last_tool_name="web_search",
        detail_json='{"kind":"cron-run","usage":{"total_tokens":12}}',
    )
    managed = flow(
        "f",
        "failed",
        current_step="second",
        blocked_task_id="t",
        blocked_summary="needs a key",
        state_json='{"seen":[1]}',
        wait_json="null",
        cancel_requested_at=NOW - 1,
        ended_at=NOW,
    )
    delivery = {"task_id": "t", "requester_origin_json": SLACK, "last_notified_event_at": NOW - 7}
    layout = {name: {} for name in names}
    layout[names[0]].update(tasks=[whole], deliveries=[delivery, delivery | {"task_id": "orphan"}])
    layout[names[1]].update(flows=[managed | {"requester_origin_json": SLACK}])
    for name, tables in layout.items():
        write(home, name, **tables)

    report = bring_in(home, state)
    tasks, flows = await contents()
    assert (report.tasks, report.flows, report.refused) == (1, 1, [])
    assert (fields(tasks["t"], whole), fields(flows["f"], managed)) == (whole, managed)
    origin = creche.Origin("slack", "C1", "team", 17)
    assert tasks["t"].requester_origin == flows["f"].requester_origin == origin
    assert tasks["t"].last_notified_event_at == NOW - 7


async def test_the_oldest_files_have_their_owners_worked_out(home, state, contents):
    def without(row, *names):
        return {name: value for name, value in row.items() if name not in names}

    rows = [
        task("asked"),
        task("job", runtime="cron", requester_session_key="", source_id="backup"),
        task("nobody", requester_session_key=None),
        task("named", requester_session_key="system:mail"),
    ]
    write(home, LEGACY_TASKS, tasks=[without(row, "owner_key", "scope_kind") for row in rows])
    old = without(flow("f"), "sync_mode", "owner_key", "controller_id", "revision")
    write(home, LEGACY_FLOWS, flows=[old | {"owner_session_key": CHAT, "shape": "linear"}])
    bring_in(home, state)
    tasks, flows = await contents()
    assert {name: (*t.owner, t.requester_session_key) for name, t in tasks.items()} == {
        "asked": ("session", CHAT, CHAT),
        "job": ("system", "system:cron:backup", ""),
        "nobody": ("system", "system:cli:nobody", ""),
        "named": ("system", "system:mail", ""),
    }
    expected = {"owner_key": CHAT, "controller_id": "core/legacy-restored", "revision": 0}
    assert fields(flows["f"], expected) == expected


@pytest.mark.parametrize("mode", [{}, {"sync_mode": None, "shape": "single_task"}])
async def test_a_mirrored_flow_keeps_its_id_and_goes_on_following_its_task(
    home, state, open_host, mode
):
    write(
        home,
        tasks=[task("t", runtime="acp", run_id="run", parent_flow_id="f")],
        flows=[mirrored("f", requester_origin_json=SLACK) | mode],
    )
    bring_in(home, state)
    async with open_host(visitor=True) as host:
        [before] = await host.flows()
        await host.lifecycle.fail("run", "broke")
        [after] = await host.flows()
    assert (before.flow_id, before.sync_mode, before.revision) == ("f", "task_mirrored", 3)
    assert before.requester_origin.to == "C1"
    assert (after.flow_id, after.status) == ("f", "failed")


async def test_a_mirrored_flow_that_outlived_its_task_is_kept_as_a_managed_one(
    home, state, contents
):
    stranger = task("t", owner_key="agent:other:main", parent_flow_id="f")
    done = mirrored("f", "lost", ended_at=NOW, requester_origin_json=SLACK)
    write(home, tasks=[stranger], flows=[done, mirrored("g", "succeeded", ended_at=NOW)])
    assert bring_in(home, state).refused == []
    tasks, flows = await contents()
    assert {(f.sync_mode, f.controller_id) for f in flows.values()} == {
        ("managed", "openclaw/task-mirrored")
    }
    assert (flows["f"].goal, flows["f"].status) == ("Reach f", "lost")
    assert tasks["t"].requester_origin is None


async def test_times_are_read_as_openclaw_reads_them(home, state, contents):
    early = task("early", created_at=NOW + 5, started_at=NOW + 0.5, last_event_at=NOW - 9)
    write(home, tasks=[early, task("lost", "lost", cleanup_after=NOW + 7 * DAY)])
    bring_in(home, state)
    tasks, _ = await contents()
    times = {"created_at": NOW - 9, "started_at": NOW, "last_event_at": NOW}
    assert fields(tasks["early"], times) == times
    assert tasks["lost"].cleanup_after == NOW + DAY


async def test_tasks_of_one_age_are_listed_in_the_order_of_their_ids(home, state, contents):
    write(home, tasks=[task("b"), task("c"), task("a")])
    bring_in(home, state)
    assert list((await contents())[0]) == ["c", "b", "a"]


async def test_each_bad_row_is_named_and_the_rest_are_taken(home, state, contents):
    tasks = [
        task("good", task=b"caf\xe9"),
        task("loud", notify_policy="loud", parent_flow_id="mirror"),
        task("timeless", created_at=None),
        task("late", ended_at="tomorrow"),
        task("nowhere"),
    ]
    flows = [
        flow("fine"),
        mirrored("mirror"),
        flow("ownerless", owner_key=" "),
        flow("nan", state_json="NaN"),
        flow("deep", wait_json="[" * 100_000),
        flow("lost way", requester_origin_json="{"),
    ]
    deliveries = [{"task_id": "nowhere", "requester_origin_json": '{"to": "1"}'}]
    write(home, tasks=tasks, flows=flows, deliveries=deliveries)
    refused = [line.replace(" in openclaw.sqlite", "") for line in bring_in(home, state).refused]
    assert refused == [
        "task loud: unknown notify policy 'loud'; use one of: done_only, state_changes, silent",
        "task timeless: it has no created_at",
        "task late: ended_at (epoch milliseconds) must be an int, not str",
        "the origin of task nowhere: requester_origin_json names no channel",
        "flow ownerless: owner_key must not be blank",
        "flow nan: state_json is not JSON",
        "flow deep: wait_json is not JSON",
        "the origin of flow lost way: requester_origin_json is not JSON",
        "flow mirror: it mirrors a task that was not taken",
    ]
    tasks, flows = await contents()
    assert (set(tasks), set(flows)) == ({"good", "nowhere"}, {"fine", "lost way"})
    assert tasks["good"].task == "caf\ufffd"


async def test_rows_that_were_mended_are_taken_by_the_next_import(home, state, contents):
    path = write(home, tasks=[task("t", parent_flow_id="f")], flows=[mirrored("f", "busy")])
    assert len(bring_in(home, state).refused) == 1
    edit(path, "UPDATE flow_runs SET status = 'running'")
    assert bring_in(home, state).refused == []
    assert (await contents())[1]["f"].sync_mode == "task_mirrored"


async def test_the_present_layout_wins_where_the_two_disagree(home, state, contents):
    write(home, tasks=[task("same"), task("differs", "failed")])
    write(home, LEGACY_TASKS, tasks=[task("same"), task("differs"), task("old")])
    [refusal] = bring_in(home, state).refused
    assert refusal.startswith("task differs in runs.sqlite: a different row has the same id")
    tasks, _ = await contents()
    assert (len(tasks), tasks["differs"].status) == (3, "failed")


async def test_a_repeated_import_changes_nothing(home, state, open_host, contents):
    rows = [task("t", run_id="run", parent_flow_id="m"), task("u", "failed")]
    write(home, tasks=rows, flows=[mirrored("m"), flow("f")])
    bring_in(home, state)
    async with open_host(visitor=True) as host:
        await host.lifecycle.complete("run")
        await (await host.flow("f")).cancel()
    before = await contents()
    report = bring_in(home, state)
    assert (report.tasks, report.flows, report.present, report.refused) == (0, 0, 4, [])
    assert await contents() == before


async def test_a_repeated_import_follows_openclaw_only_where_the_ledger_has_nothing_to_lose(
    home, state, open_host, contents
):
    write(home, tasks=[task("idle", ago=9), task("used", ago=9)], flows=[flow("f", ago=9)])
    bring_in(home, state)
    async with open_host(visitor=True) as host:
        await host.cancel("used")
    write(home, tasks=[task("idle", "failed"), task("used", "failed")], flows=[flow("f", "failed")])
    refused = bring_in(home, state).refused
    assert [line.partition(":")[0] for line in refused] == ["flow f", "task used"]
    tasks, flows = await contents()
    assert (tasks["idle"].status, tasks["used"].status) == ("failed", "cancelled")
    assert flows["f"].status == "running"


async def test_a_repeated_import_does_not_revive_what_has_been_pruned(
    home, state, open_host, contents
):
    rows = [task("t", ago=DAY, parent_flow_id="m")]
    write(home, tasks=rows, flows=[mirrored("m"), flow("f", "failed", ago=8 * DAY)])
    bring_in(home, state)
    async with open_host(settings=creche.Settings(lost_retention=1)) as host:
        await host.ack(await anext(host.inbox()))
        await trio.sleep(120)
    assert bring_in(home, state).present == 3
    write(home, flows=[mirrored("m")])  # OpenClaw has pruned the task too
    assert bring_in(home, state).present == 1
    assert await contents() == ({}, {})


async def test_no_old_notice_is_sent_however_long_a_host_runs(home, state, open_host):
    ended = ("succeeded", "failed", "timed_out", "cancelled", "lost")
    rows = [
        task(f"{status} {delivery}", status, delivery_status=delivery, runtime="acp")
        for status in ended
        for delivery in creche.DeliveryStatus
    ]
    rows += [task("unstamped", "failed", cleanup_after=None), task("live", run_id="run")]
    origins = [{"task_id": row["task_id"], "requester_origin_json": SLACK} for row in rows]
    write(home, tasks=rows, deliveries=origins)
    bring_in(home, state)
    sent = []

    async def send(notice):
        sent.append((notice.task_id, notice.status))

    async with open_host(channels={"slack": send}) as host:
        await trio.sleep(120)
        await host.lifecycle.complete("run")
        await trio.sleep(3600)
        assert await host.notices() == []
    assert sent == [("live", "succeeded")]


async def test_work_that_an_open_host_can_vouch_for_is_never_lost_for_its_silence(
    home, state, open_host
):
    class Vouching(creche.Backing):
        async def check(self, record):
            return creche.Alive()

    write(home, tasks=[task("t", ago=DAY)])
    async with open_host(backings={"cli": Vouching()}):
        await trio.sleep(1)
        bring_in(home, state)
    async with open_host() as host:
        await trio.sleep(3600)
        assert (await host.get("t")).status == "running"


async def test_rows_still_in_a_live_wal_are_read_and_no_file_is_touched(home, state, contents):
    (home / "state").mkdir(parents=True)
    with contextlib.closing(apsw.Connection(str(home / SHARED))) as db:
        db.pragma("journal_mode", "wal")
        fill(db, tasks=[task("t")])
        before = files(home)
        assert before[home / f"{SHARED}-wal"][0]
        bring_in(home, state)
        assert files(home) == before
    assert list((await contents())[0]) == ["t"]


def test_a_read_only_directory_is_enough_and_gains_no_sidecar(home, state):
    path = write(home, tasks=[task("t")])
    before = files(home)
    path.chmod(0o400)
    path.parent.chmod(0o500)
    try:
        assert bring_in(home, state).tasks == 1
    finally:
        path.parent.chmod(0o700)
    assert files(home) == before


@pytest.mark.parametrize("writes", [1, 1000])
def test_a_copy_that_a_write_overtook_is_never_used(home, state, monkeypatch, writes):
    path, copy, done = write(home, tasks=[task("t")]), shutil.copyfile, []

    def copy_then_write(source, target):
        copy(source, target)
        if len(done) < writes:
            done.append(source)
            edit(path, f"UPDATE task_runs SET task_id = '{len(done)}', status = 'unheard of'")

    monkeypatch.setattr(shutil, "copyfile", copy_then_write)
    if writes == 1:
        assert bring_in(home, state).refused[0].startswith("task 1 ")
    else:
        with pytest.raises(creche.StorageError, match="keeps changing; stop OpenClaw"):
            bring_in(home, state)


@pytest.mark.parametrize("given", ["~/openclaw", "~/openclaw/state/", f"~/openclaw/{SHARED}"])
def test_the_command_takes_the_directory_or_the_file(home, state, monkeypatch, capsys, given):
    monkeypatch.setenv("HOME", str(home.parent))
    write(home, tasks=[task("t"), task("u")], flows=[flow("f")])
    assert creche.cli.main(["import-openclaw", given, "--state-dir", str(state)]) == 0
    assert capsys.readouterr() == (
        f"Imported into {state}: tasks 2, flows 1, already there 0\n",
        "",
    )


def test_the_command_names_a_bad_row_as_plain_text_and_exits_1(home, state, capsys):
    write(home, tasks=[task("\x1b[2J", "odd"), task("good")])
    assert creche.cli.main(["import-openclaw", str(home), "--state-dir", str(state)]) == 1
    out, err = capsys.readouterr()
    assert "tasks 1," in out
    assert err.startswith(r"Not imported: task \x1b[2J in openclaw.sqlite: unknown status 'odd'")


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda path: path.unlink(), "has no OpenClaw tasks or flows"),
        (lambda path: edit(path, "DROP TABLE task_runs"), "has no OpenClaw tasks or flows"),
        (lambda path: path.write_bytes(b"not SQLite" * 99), "cannot read"),
        (lambda path: path.with_name(f"{path.name}-wal").mkdir(), "cannot read"),
        (lambda path: edit(path, "ALTER TABLE task_runs RENAME status TO state"), "lacks status"),
    ],
)
def test_a_source_that_cannot_be_read_leaves_no_ledger(home, state, capsys, spoil, complaint):
    spoil(write(home, tasks=[task("t")]))
    assert creche.cli.main(["import-openclaw", str(home), "--state-dir", str(state)]) == 1
    assert complaint in capsys.readouterr().err
    assert not state.exists()


def test_a_blank_source_is_not_taken_for_the_working_directory(state, capsys):
    assert creche.cli.main(["import-openclaw", "", "--state-dir", str(state)]) == 1
    assert "name OpenClaw's state directory" in capsys.readouterr().err


async def test_an_error_comes_over_with_its_urls_masked(home, state, contents):
    write(home, tasks=[task("t", "failed", error="401 for https://localhost/v1?key=sk-live-123")])
    bring_in(home, state)
    tasks, _ = await contents()
    assert tasks["t"].error == "401 for https://localhost/v1?key=***"


@pytest.mark.parametrize("version", [18, 999])
def test_a_database_is_judged_by_its_task_tables_and_not_by_its_version(home, state, version):
    edit(write(home, tasks=[task("t")]), f"PRAGMA user_version = {version}; CREATE TABLE other (a)")
    report = bring_in(home, state)
    assert (report.tasks, report.refused) == (1, [])


def test_an_unknown_column_is_named_once_if_it_holds_anything(home, state):
    write(home, tasks=[task("t", mood="calm", unused=None), task("u", mood="keen")])
    report = bring_in(home, state)
    named = "the column task_runs.mood in openclaw.sqlite: creche does not know it"
    assert (report.tasks, report.refused) == (2, [named])


async def test_the_newer_fields_can_be_read_from_the_record_and_the_command(
    home, state, contents, capsys
):
    process = {"host": "box", "pid": 42, "start_identity": 0}
    row = task("t", "succeeded", delivery_status="dismissed", detail_json='{"generation":2}')
    row |= {f"execution_owner_{name}": value for name, value in process.items()}
    write(home, tasks=[row | {"tool_use_count": 2, "last_tool_name": "read"}])
    assert bring_in(home, state).refused == []
    record = (await contents())[0]["t"]
    expected = {
        "deliveryStatus": "dismissed",
        "toolUseCount": 2,
        "lastToolName": "read",
        "executionOwner": {"host": "box", "pid": 42, "startIdentity": 0},
        "detail": {"generation": 2},
    }
    assert (record.execution_owner, record.detail) == (
        expected["executionOwner"],
        {"generation": 2},
    )
    creche.cli.main(["show", "t", "--json", "--state-dir", str(state)])
    shown = json.loads(capsys.readouterr().out)
    assert {key: shown[key] for key in expected} == expected
    creche.cli.main(["show", "t", "--state-dir", str(state)])
    assert "toolUseCount: 2\nlastToolName: read\n" in capsys.readouterr().out


async def test_the_errors_in_a_detail_are_masked_and_its_other_urls_are_kept(home, state, contents):
    def detail(url):
        errors = {"error": url, "deliveryError": url, "diagnostics": {"entries": [url, 1]}}
        return errors | {"summary": "https://localhost/report?page=2"}

    write(home, tasks=[task("t", detail_json=json.dumps(detail("https://localhost/?key=sk-1")))])
    bring_in(home, state)
    assert (await contents())[0]["t"].detail == detail("https://localhost/?key=***")


@pytest.mark.parametrize("detail", ["{", "[" * 700 + "]" * 700])
async def test_a_task_comes_without_a_detail_that_cannot_be_read(home, state, contents, detail):
    write(home, tasks=[task("t", detail_json=detail)])
    [refusal] = bring_in(home, state).refused
    assert refusal.startswith("the detail of task t")
    assert (await contents())[0]["t"].detail is None


async def test_an_ended_task_with_no_end_time_ended_at_its_last_event(home, state, contents):
    write(home, tasks=[task("t", "failed", ago=5, ended_at=None)])
    bring_in(home, state)
    assert (await contents())[0]["t"].ended_at == NOW - 5


async def test_a_run_id_with_spaces_around_it_can_be_looked_up(home, state, open_host):
    write(home, tasks=[task("t", run_id=" run ")])
    bring_in(home, state)
    async with open_host(visitor=True) as host:
        assert (await host.get("run")).task_id == "t"


async def test_an_imported_run_goes_on_counting_the_tools_that_it_starts(home, state, open_host):
    write(home, tasks=[task("t", run_id="run", tool_use_count=2, last_tool_name="read")])
    bring_in(home, state)
    async with open_host(visitor=True) as host:
        for phase, name in [("start", " exec "), ("result", "read"), ("start", " "), ("start", 7)]:
            event = {"stream": "tool", "data": {"phase": phase, "name": name}}
            await host.lifecycle.agent_event("run", event)
        record = await host.get("run")
    assert (record.tool_use_count, record.last_tool_name) == (3, "exec")


@pytest.mark.parametrize("delivery", ["dismissed", "failed", "pending"])
async def test_an_imported_tasks_notice_is_sent_if_it_is_asked_for(
    home, state, open_host, delivery
):
    row = task("t", "succeeded", delivery_status=delivery, terminal_summary="The report.")
    write(home, tasks=[row], deliveries=[{"task_id": "t", "requester_origin_json": SLACK}])
    bring_in(home, state)
    sent = []

    async def send(notice):
        sent.append(notice.text)

    async with open_host(channels={"slack": send}) as host:
        await host.redeliver("t")
        await trio.sleep(1)
        assert (await host.get("t")).delivery_status == "delivered"
    assert [text.endswith("The report.") for text in sent] == [True]
