"""A workflow of steps, a loop, children, a sleep and an approval, in hosts that really die."""

import collections
import signal
import subprocess
import sys

import pytest
import trio
from programs import durable_host

STEPS = ["plan", "turn 0", "turn 1", "turn 2", "child 0", "child 1", "child 2", "child 3", "pay"]
STAGES = [
    "in plan",
    "after plan",
    "in turn 1",
    "after spawn 1",
    "in child 0",
    "after child 2",
    "after gather",
    "asleep",
    "prompted",
    "approved",
    "in pay",
    "after pay",
]


@pytest.mark.parametrize("stages", [STAGES[0::3], STAGES[1::3], STAGES[2::3]], ids=", ".join)
def test_a_workflow_killed_at_any_stage_ends_right_and_repeats_no_recorded_step(
    state, tmp_path, stages
):
    log = tmp_path / "steps"
    for stage in stages:
        argv = [sys.executable, durable_host.__file__, state, log, stage]
        assert subprocess.run(argv, timeout=60).returncode == -signal.SIGKILL, stage
    result, tasks, notices = trio.run(durable_host.main, state, log)

    assert result == [100, 10, 11, 12, 0, 1, 4, 9, 42]
    assert sorted((task.definition, task.status) for task in tasks) == [
        *[("square", "succeeded")] * 4,
        ("workflow", "succeeded"),
    ]
    assert [notice.kind for notice in notices] == ["terminal"]
    # Only a step that was killed before it could return has run again.
    runs = collections.Counter(log.read_text().splitlines())
    assert runs == {step: 1 + (f"in {step}" in stages) for step in STEPS}
