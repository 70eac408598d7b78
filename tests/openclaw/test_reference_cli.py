"""The CLI on an imported ledger, against what OpenClaw's own printed for the same one."""

import json
import shutil
from pathlib import Path

import pytest

import creche.cli
from creche.actors.environment import Environment

REFERENCE = Path(__file__).parents[3] / "shared/openclaw/reference"

pytestmark = pytest.mark.skipif(
    not REFERENCE.is_dir(), reason="OpenClaw's recorded outputs are not beside this checkout"
)


def recorded(name):
    return json.loads((REFERENCE / f"{name}.json").read_text())


class Then(Environment):
    def now(self):
        return recorded("meta")["nowMs"]


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    state = tmp_path_factory.mktemp("imported")
    argv = ["import-openclaw", str(REFERENCE), "--state-dir", str(state)]
    assert creche.cli.main(argv, environment=Then()) == 0
    return state


@pytest.fixture
def ask(imported, state, capsys):
    shutil.copytree(imported, state)

    def run(*argv):
        code = creche.cli.main([*argv, "--json", "--state-dir", str(state)], environment=Then())
        out, err = capsys.readouterr()
        assert bool(err) == bool(code)
        return None if code else json.loads(out, object_hook=without_extras)

    return run


def without_extras(shape):
    """Drop the keys that creche adds to these tasks and summaries."""
    if "taskId" in shape:
        shape.pop("requesterOrigin", None)
        shape.pop("history", None)
    if "byRuntime" in shape:
        shape.pop("blocked", None)
    return shape


def in_order(value):
    """Compares equal only if the keys are in the same order. An origin's have no fixed one."""
    if isinstance(value, dict):
        return [(k, v if k == "requesterOrigin" else in_order(v)) for k, v in value.items()]
    return list(map(in_order, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("list", "list"),
        ("list-filtered", "list --runtime acp --status succeeded"),
        ("show", "show bae5d0ef-8328-4eb1-ae72-da80a666cab4"),
        ("flow-list", "flow list"),
        ("flow-show", "flow show 56b9f559-526c-4be3-8b82-8b63bfcea616"),
        ("audit", "audit"),
        ("audit-filtered", "audit --severity warn --limit 3"),
    ],
)
def test_the_output_is_the_same_key_for_key(ask, name, command):
    assert in_order(ask(*command.split())) == in_order(recorded(name))


def test_every_task_and_flow_is_shown_as_it_is_stored(ask):
    shown, stored = recorded("show-all"), {t["taskId"]: t for t in recorded("list")["tasks"]}
    differing = {i: t["json"] for i, t in shown["tasks"].items() if t["json"] != stored[i]}
    # OpenClaw shows these as a sweep would leave them, though it lists them as they are.
    assert [task["status"] for task in differing.values()] == ["lost"] * 3
    assert {task_id: ask("show", task_id) for task_id in shown["tasks"]} == stored
    for flow_id, flow in shown["flows"].items():
        assert ask("flow", "show", flow_id) == flow["json"]


def test_every_token_finds_the_same_task_or_flow(ask):
    shown = recorded("show-all")
    for token, task_id in shown["taskLookups"].items():
        assert (ask("show", token) or {}).get("taskId") == task_id, token
    for token, flow_id in shown["flowLookups"].items():
        assert ask("flow", "show", token)["flowId"] == flow_id, token


@pytest.mark.parametrize("name", ["maintenance", "maintenance-apply"])
def test_maintenance_counts_the_same_but_marks_nothing_lost(ask, name):
    ours = ask("maintenance", *["--apply"] * name.endswith("apply"))["maintenance"]
    theirs = recorded(name)["maintenance"]
    assert ours["tasks"] == theirs["tasks"] | {"reconciled": 0}
    # A one-task flow goes with its task, and is not counted again.
    assert (theirs["taskFlows"]["pruned"], ours["taskFlows"]["pruned"]) == (2, 1)
    assert ours["taskFlows"]["reconciled"] == theirs["taskFlows"]["reconciled"]


def test_maintenance_leaves_the_same_tasks_and_flows(ask):
    def statuses(records, key):
        return {record[key]: record["status"] for record in records}

    before = statuses(ask("list")["tasks"], "taskId")
    ask("maintenance", "--apply")
    kept = [task["taskId"] for task in recorded("after-apply-list")["tasks"]]
    assert statuses(ask("list")["tasks"], "taskId") == {i: before[i] for i in kept}

    ours = statuses(ask("flow", "list")["flows"], "flowId")
    theirs = recorded("after-apply-flow-list")["flows"]
    # OpenClaw keeps a one-task flow after its task has gone.
    standing = [flow for flow in theirs if flow["tasks"] or flow["syncMode"] == "managed"]
    assert ours.keys() == statuses(standing, "flowId").keys()
    assert [
        (ours[f["flowId"]], f["status"]) for f in standing if ours[f["flowId"]] != f["status"]
    ] == [("running", "lost")]
