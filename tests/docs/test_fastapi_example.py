"""The FastAPI example's events, from a real server and a real worker."""

import contextlib
import os
import runpy
import socket
import subprocess
import sys

import httpx
from cli_tools import process
from process_tools import TESTS

EXAMPLES = TESTS.with_name("examples")
follow = runpy.run_path(str(EXAMPLES / "fastapi_reader.py"))["follow"]


def test_a_reader_gets_each_word_once_though_server_and_worker_are_killed(state):
    env = os.environ | {"CRECHE_STATE_DIR": str(state)}

    def worker(seconds):
        argv = ("serve", "--app", "fastapi_app:report")
        return process(state, *argv, cwd=EXAMPLES, env=env | {"SECONDS_PER_SECTION": seconds})

    @contextlib.contextmanager
    def web_until_killed(fd):
        argv = [sys.executable, "-m", "uvicorn", "fastapi_app:app", "--fd", str(fd)]
        with subprocess.Popen(argv, cwd=EXAMPLES, env=env, pass_fds=[fd]) as web:
            try:
                yield
            finally:
                web.kill()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=address, timeout=60, trust_env=False) as http:
            with worker("3600") as first, web_until_killed(listener.fileno()):
                assert first.stderr.readline()
                url = f"/reports/{http.put('/reports/bees').json()['id']}/events"
                reader = follow(url, http)
                assert next(reader) == ["history"]
                first.kill()
            with worker("0"), web_until_killed(listener.fileno()):
                seen = list(reader)
                assert http.get("/reports/nosuch/events").status_code == 404
                assert http.put("/reports/%20").status_code == 422
                assert http.get(url, headers={"Last-Event-ID": "x"}).status_code == 422
    # The first of these is the restarted step's; the word before the kill is not sent again.
    assert seen[:3] == [["history"], ["history of"], ["history of bees"]]
    assert seen[8:] == [["history of bees", "habits of bees", "future of bees"]]
