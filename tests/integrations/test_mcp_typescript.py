"""``creche mcp`` over stdio, with the TypeScript SDK's client."""

import json
import shutil
import subprocess
import sys

import pytest
from mcp_tools import arguments
from process_tools import PROGRAMS

import creche

CLIENT = PROGRAMS.parent / "mcp_client"
ORDER = {"size": "large", "count": 2, "day": "2030-01-02", "extras": ["milk"]}
FILLED = ORDER | {"prices": '{"tea": 1.5}'}
ANSWER = ORDER | {"prices": {"tea": 1.5}, "note": None}

pytestmark = pytest.mark.skipif(
    not (shutil.which("node") and (CLIENT / "node_modules").exists()),
    reason="needs Node.js and the TypeScript MCP client, which `make mcp-client` installs",
)


def run(scenario, mode, state):
    server = [sys.executable, *arguments(state, app="mcp_orders:tasks")]
    argv = ["node", CLIENT / "scenarios.mjs", scenario, mode, json.dumps(FILLED), *server]
    ran = subprocess.run(argv, cwd=PROGRAMS, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def test_a_task_of_the_extension_fails_is_cancelled_or_is_answered_after_a_restart(state):
    seen = run("tasks", "auto", state)
    assert seen["extensions"] == {"io.modelcontextprotocol/tasks": {}}
    failed = seen["failed"]
    assert (failed["status"], failed["result"]["isError"]) == ("completed", True)
    assert failed["result"]["structuredContent"]["error"] == "Out of beans."
    assert seen["cancelled"]["status"] == "cancelled"
    [form] = seen["asking"]["inputRequests"].values()
    assert (seen["asking"]["status"], form["method"]) == ("input_required", "elicitation/create")
    assert seen["done"]["result"]["structuredContent"]["result"] == ANSWER


@pytest.fixture(scope="module", params=["legacy", "auto"])
def seen(request, tmp_path_factory):
    """What a client without the extension saw, on a ledger that had one task queued."""
    state = tmp_path_factory.mktemp("mcp") / "state"
    with creche.Client(state) as client:
        client.session("me").spawn("endless", {})
    return run("tools", request.param, state)


def test_a_wait_reports_progress_and_shows_the_person_a_form(seen):
    assert seen["done"]["result"] == ANSWER
    assert [form.splitlines()[0] for form in seen["forms"]] == ["What will it be?"]
    assert "waiting for an answer: What will it be?" in seen["progress"]


def test_a_server_that_negotiation_throws_away_cancels_no_queued_task(seen):
    assert [task["status"] for task in seen["tasks"]] == ["succeeded", "running"]
