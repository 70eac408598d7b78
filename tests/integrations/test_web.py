"""The page's server, over HTTP on loopback."""

import functools
import os
import signal
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
import trio
from web_tools import TASKS, ask, fail, family, say, until_waiting

import creche
import creche.cli
from creche.integrations.web import app, create_app, serve

ROUTES = [(method, handle.__name__) for method, handle in app.handlers()]
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # to load the system's takes longer than a test


def client_of(address):
    url, token = address.strip().split("#token=")
    headers = {"authorization": f"Bearer {token}"}
    return httpx.AsyncClient(base_url=url, headers=headers, trust_env=False, verify=NO_TLS)


@creche.task
async def write_file(ctx, name: str) -> None:
    (ctx.artifacts / os.fsdecode(name.encode("latin-1"))).write_text("menu")


@pytest.fixture
async def host(state):
    async with creche.open_host(state, tasks=[*TASKS, write_file]) as host:
        yield host
        host.stop()


@pytest.fixture
async def web(host, nursery):
    async with client_of(await nursery.start(serve, host)) as client:
        yield client


async def get(web, route, **params):
    return (await web.get(f"api/{route}", params=params)).raise_for_status().json()


async def titles(web, **filters):
    return [row["title"] for row in (await get(web, "tasks", **filters))["tasks"]]


async def finish(host, call, label, session="chat"):
    return await (await host.session(session).spawn(call, label=label)).wait()


async def test_every_route_with_data_needs_the_token(web):
    right = web.headers.pop("authorization")
    for wrong in (None, "Bearer", right[:-1], right + "x", "Basic" + right[6:], b"Bearer \xe9"):
        for method, route in ROUTES:
            headers = {"authorization": wrong} if wrong else {}
            response = await web.request(method, f"api/{route}", headers=headers)
            assert (response.status_code, response.text) == (401, "The token is missing or wrong.")


async def test_only_its_own_host_and_origin_are_answered(web, host):
    task, port = await host.session("chat").spawn(ask()), web.base_url.port
    for header, value, status in [
        ("host", f"other.example:{port}", 400),
        ("host", "localhost.example", 400),
        ("origin", "http://other.example", 403),
        ("origin", f"http://127.0.0.1:{port + 1}", 403),
        ("origin", "null", 403),
    ]:
        assert (await web.get("", headers={header: value})).status_code == status
        response = await web.post("api/cancel", json={"id": task.id}, headers={header: value})
        assert response.status_code == status
    assert (await host.get(task.id)).cancel_requested_at is None
    own = {"host": f"localhost:{port}", "origin": f"http://localhost:{port}"}
    assert (await web.post("api/cancel", json={"id": task.id}, headers=own)).status_code == 200
    assert (await host.get(task.id)).status == "cancelled"


async def test_every_answer_carries_the_policy_and_only_the_pages_files_are_served(web):
    for path, status in {"": 200, "page.js": 200, "api/tasks": 200, "app.py": 404}.items():
        response = await web.get(path)
        assert response.status_code == status
        policy = response.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'; script-src 'self';")
        assert response.headers["cache-control"] == "no-store"


async def test_a_long_body_is_refused_whether_or_not_it_declares_its_length(web):
    async def chunks():
        yield b" " * 65_537

    for content in (b" " * 65_537, chunks()):
        assert (await web.post("api/answer", content=content)).status_code == 413


async def test_a_malformed_request_ends_only_its_own_connection(web):
    upgrade = {"connection": "upgrade", "upgrade": "h2c", "http2-settings": "a"}
    with pytest.raises(httpx.TransportError):
        await web.get(
            "", headers=upgrade | {"upgrade": "websocket", "sec-websocket-protocol": b"\xe9"}
        )
    assert (await web.get("", headers=upgrade)).status_code == 101
    assert await titles(web) == []


async def test_a_bad_request_is_told_what_is_wrong(web):
    for content, words in [
        (b"{", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[" * 60_000, "not valid JSON"),
        (b"[]", "object of strings"),
        (b'{"id": 7}', "object of strings"),
        (b'{"id": " "}', "id is required"),
        (b'{"id": "\\ud800"}', "token"),
    ]:
        response = await web.post("api/cancel", content=content)
        assert (response.status_code, words in response.text) == (400, True)
    assert "unknown status 'odd'" in (await web.get("api/tasks?show=odd")).text
    assert "unknown runtime 'odd'" in (await web.get("api/tasks?runtime=odd")).text
    assert (await web.get("api/task?id=none")).status_code == 404
    assert (await web.post("api/cancel", json={"id": "none"})).status_code == 404
    assert (await web.get("api/cancel")).status_code == 405


async def test_no_route_fails_on_a_missing_or_odd_parameter(web, host):
    task = await finish(host, fail("no"), "Index")
    names = ["id", "start", "before", "after", "of", "path", "range", "show", "scope", "budget"]
    for method, route in ROUTES:
        for value in (None, task.task_id, "-1", "9" * 18, "\0é"):
            given = {} if value is None else dict.fromkeys(names, value)
            sent = {"params": given} if method == "GET" else {"json": given}
            response = await web.request(method, f"api/{route}", **sent)
            assert response.status_code in (200, 400, 404, 409), (route, value)


async def test_a_long_summary_makes_no_long_row(web, host):
    await finish(host, say("x" * 99_999), "Long")
    assert len((await web.get("api/tasks")).content) < 1000


async def test_a_reported_task_has_a_page_with_its_summary_as_its_result(web, host):
    await host.lifecycle.create_running(runtime="cron", task="Tick", run_id="r")
    assert (await web.get("api/value?id=r&of=result")).status_code == 409
    await host.lifecycle.complete("r", terminal_summary="Tock")
    assert (await get(web, "value", id="r", of="result"))["lines"] == [[0, None, "string", "Tock"]]
    assert [row["title"] for row in (await get(web, "family", id="r"))["tasks"]] == ["Tick"]


async def test_only_the_regular_files_inside_a_tasks_folder_are_served(state, nursery, tmp_path):
    (outside := tmp_path / "outside.txt").write_text("private")

    @creche.task
    async def write(ctx) -> None:
        (ctx.artifacts / "page.html").write_text("<p>")
        (ctx.artifacts / "link").symlink_to(outside)
        os.mkfifo(ctx.artifacts / "pipe")
        (ctx.artifacts / "up").symlink_to(tmp_path)

    async with (
        creche.open_host(state, tasks=[write]) as host,
        client_of(await nursery.start(serve, host)) as web,
    ):
        task_id = (await finish(host, write(), "Write")).task_id
        assert (await get(web, "files", id=task_id))["files"] == [
            {"name": "page.html", "path": "page.html", "size": 3}
        ]
        page = await web.get("api/file", params={"id": task_id, "path": "page.html"})
        assert (page.text, page.headers["content-type"]) == ("<p>", "application/octet-stream")
        for path in ("link", "pipe", "up/outside.txt", "../../ledger.sqlite", str(outside), ""):
            response = await web.get("api/file", params={"id": task_id, "path": path})
            assert response.status_code == 404, path

        folder = await host.artifacts(task_id)
        folder.rename(tmp_path / "moved")
        folder.symlink_to(tmp_path)
        assert (await get(web, "files", id=task_id))["files"] == []
        response = await web.get("api/file", params={"id": task_id, "path": "outside.txt"})
        assert response.status_code == 404


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
async def test_a_file_whose_name_is_not_utf_8_can_be_downloaded(web, host):
    task = await finish(host, write_file("50%25 caf\xe9"), "Write")
    [listed] = (await get(web, "files", id=task.task_id))["files"]
    response = await web.get("api/file", params={"id": task.task_id, "path": listed["path"]})
    assert (listed["name"], response.text) == ("50%25 caf\\xe9", "menu")


async def test_a_search_for_an_id_gives_that_task_unless_a_filter_leaves_it_out(web, host):
    task = await finish(host, say(), "Wanted")
    await finish(host, say(task.short_id), "Mentions it")
    assert await titles(web, q=task.short_id) == await titles(web, q=task.task_id) == ["Wanted"]
    assert await titles(web, q=task.short_id, show="failures") == []


async def test_a_search_takes_any_case_and_no_wildcards_and_keeps_to_its_session(host):
    labels = ["Café ÜBER Straße", "ΟΔΟΣ", "50% a_b", "x*y? [z]"]
    for label in labels:
        await finish(host, say("x" * 999 + " needle"), label)
    for text, places in {
        "über CAFÉ straße": [0],
        "οδος": [1],
        "%": [2],
        "_": [2],
        "*": [3],
        "y? [Z]": [3],
        "caf?": [],
        "NEEDLE": [3, 2, 1, 0],
        " ": [3, 2, 1, 0],
    }.items():
        assert [task.label for task in await host.list(text=text)] == [labels[n] for n in places]
    assert await host.session("other").list(text="needle") == []
    with pytest.raises(creche.InvalidInput, match="101 words; the limit is 100"):
        await host.list(text="a " * 101)


async def test_a_second_click_does_not_answer_the_next_question(web, host):
    task = await host.session("chat").spawn(ask(times=2))
    await until_waiting(host)
    [question] = (await get(web, "task", id=task.id))["questions"]
    answer = {"question": question["id"], "task": task.id, "value": "true"}
    assert (await web.post("api/answer", json=answer | {"value": "7"})).status_code == 400
    assert [(await web.post("api/answer", json=answer)).status_code for _ in "12"] == [200, 409]
    await until_waiting(host, 2)
    await host.answer((await host.question(task.id)).id, False)
    assert await task.result() == "[True, False]"
    answered = [event.detail for event in await host.history(task.id) if event.kind == "answered"]
    assert answered[0].endswith("through the web page: true")


async def test_cancel_takes_the_descendants_and_says_when_it_is_too_late(web, host):
    task = await host.session("chat").spawn(family(2))
    await until_waiting(host, 3)
    assert (await web.post("api/cancel", json={"id": task.id})).status_code == 200
    assert [record.status for record in await host.list()] == ["cancelled"] * 3
    assert (await web.post("api/cancel", json={"id": task.id})).status_code == 409


async def test_a_weak_token_is_refused(host):
    for token in ("", "short", "sixteen with spaces", None):
        with pytest.raises(creche.InvalidInput, match="token_urlsafe"):
            create_app(host, token=token)


async def test_allowed_hosts_must_be_a_list(host):
    with pytest.raises(creche.InvalidInput, match="must be a list"):
        create_app(host, token="x" * 16, allowed_hosts="example.com")


def test_the_command_refuses_a_directory_with_no_ledger_and_makes_none(state, capsys):
    assert creche.cli.main(["web", "--state-dir", str(state)]) == 1
    assert f"there is no ledger in {state}" in capsys.readouterr().err
    assert not state.exists()


def test_the_command_names_a_port_that_it_cannot_use(state, capsys):
    with creche.Client(state) as client:
        client.list()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port, words in [(taken.getsockname()[1], "already in use"), (65536, "0 to 65535")]:
            assert creche.cli.main(["web", "--port", str(port), "--state-dir", str(state)]) == 1
            out, err = capsys.readouterr()
            assert (out, words in err) == ("", True)


async def test_the_command_answers_a_task_while_no_host_runs_it_and_ends_at_ctrl_c(state, nursery):
    async with creche.open_host(state, tasks=TASKS) as host:
        task = await host.session("chat").spawn(ask(), label="Deploy")

    command = [sys.executable, "-m", "creche", "web", "--state-dir", state]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = await nursery.start(
        functools.partial(trio.run_process, command, check=False, **pipes)
    )
    address = b""
    async for chunk in process.stdout:
        if (address := address + chunk).endswith(b"\n"):
            break
    async with process.stdout, client_of(address.decode()) as web:
        assert web.base_url.host == "127.0.0.1"
        [question] = (await get(web, "questions"))["questions"]
        answer = {"question": question["id"], "task": task.id, "value": "true"}
        assert (await web.post("api/answer", json=answer)).status_code == 200
        assert (await get(web, "questions"))["questions"] == []
        process.send_signal(signal.SIGINT)
        assert (await process.wait(), await process.stdout.receive_some()) == (130, b"")

    async with creche.open_host(state, tasks=TASKS) as host:
        assert await (await host.handle(task.id)).result() == "[True]"


def test_the_web_extras_are_optional_and_a_missing_one_names_its_install_command():
    program = """
import sys, creche
assert not {"starlette", "hypercorn", "httpx", "standardwebhooks"} & sys.modules.keys()
sys.modules["starlette"] = sys.modules["httpx"] = None
for name in ("web", "webhook"):
    try:
        __import__(f"creche.integrations.{name}")
    except ImportError as error:
        print(isinstance(error, creche.CrecheError), str(error).partition("run: ")[2])
"""
    out = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert out == 'True pip install ".[web]"\nTrue pip install ".[webhook]"\n'
