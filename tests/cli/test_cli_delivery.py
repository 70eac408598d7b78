"""``creche undelivered``, ``creche redeliver`` and ``creche dismiss``, and the sync client's."""

import pytest
from cli_tools import for_a_second, populate
from delivery_tools import DOWN, TASKS, run
from doubles import DIRECT, MAIN, Chat

import creche


@pytest.fixture
def refused(state):
    async def build(host, _):
        return [await run(host.session(MAIN, origin=DIRECT)) for _ in range(3)]

    return populate(state, build, tasks=TASKS, channels={"chat": Chat(DOWN)})


def test_undelivered_gives_the_cause_and_the_next_try(cli, refused):
    row = " ".join(cli.out("undelivered").splitlines()[2].split())
    assert row.startswith(f"{refused[0][-8:]} terminal chat:1001 1 in ")
    assert row.endswith("its last try failed: ConnectionError: the service is down")


def test_undelivered_says_how_to_get_the_next_page(cli, refused):
    cursor = cli.json("undelivered", "--limit", 2)["next"]
    assert cli.out("undelivered", "--limit", 2).endswith(f"creche undelivered --after {cursor}\n")
    last = cli.json("undelivered", "--after", cursor)
    assert ([each["taskId"] for each in last["notices"]], "next" in last) == (refused[2:], False)


def test_the_next_host_sends_what_was_redelivered_and_not_what_was_dismissed(cli, refused):
    assert cli.out("dismiss", *refused).count("Dismissed the final notice") == 3
    assert "Queued the final notice" in cli.out("redeliver", refused[1][-8:])
    chat = Chat()
    populate(cli.state, for_a_second, channels={"chat": chat})
    assert [notice.task_id for notice in chat.sent] == [refused[1]]


def test_a_mistyped_token_changes_nothing(cli, refused):
    assert "Task not found" in cli.error("dismiss", refused[0], "nonsense")
    assert "name the tasks" in cli.error("dismiss")
    assert cli.json("undelivered")["count"] == 3


def test_a_task_that_is_refused_does_not_stop_the_rest(cli, ids):
    code, out, err = cli("dismiss", "quiet", "done")
    assert (code, out) == (1, f"Dismissed the final notice of {ids.done}.\n")
    assert "still running" in err


def test_a_sync_client_lists_dismisses_and_redelivers(state, refused):
    with creche.Client(state) as client:
        assert client.dismiss(refused[0]).delivery_status == "dismissed"
        assert client.session(MAIN).redeliver(refused[1]).delivery_status == "pending"
        assert [each.task_id for each in client.undelivered()] == [refused[2], refused[1]]
