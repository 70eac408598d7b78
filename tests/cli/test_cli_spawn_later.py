"""``creche spawn --at``, ``--delay`` and ``--debounce``. The command's clock is at 2030-01-01."""

import datetime
import json
import time

import pytest


def spawned(cli, *argv):
    return json.loads(cli("spawn", "write", *argv, "--json").out)


@pytest.mark.parametrize(
    ("typed", "utc"),
    [
        ("2030-06-01T09:00Z", "2030-06-01 09:00"),
        ("2030-06-01t09:00:30.250+02:00", "2030-06-01 07:00:30.250"),
        (" 2030-06-01 9:00 -0330 ", "2030-06-01 12:30"),
        ("2030-06-01 09:00 europe/oslo", "2030-06-01 07:00"),
        ("2030-06-01 at 12am America/New_York", "2030-06-01 04:00"),
        ("2030-06-01 09:00 America/New_York", "2030-06-01 13:00"),
        ("Tomorrow 5:30 PM UTC+1", "2030-01-02 16:30"),
        ("today 23:00 Asia/Tokyo", "2030-01-01 14:00"),
        ("10:00 Asia/Tokyo", "2030-01-01 01:00"),
        ("08:00 Asia/Tokyo", "2030-01-01 23:00"),
    ],
)
def test_a_time_is_read_as_people_type_it(cli, typed, utc):
    expected = datetime.datetime.fromisoformat(f"{utc}Z").timestamp() * 1000
    assert spawned(cli, "--at", typed)["startAt"] == expected


def test_local_is_this_machines_zone(cli):
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", "JST-9")
            time.tzset()
            assert spawned(cli, "--at", "10am local")["startAt"] == cli.clock.time + 3_600_000
    finally:
        time.tzset()


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("90", 90), ("500ms", 0.5), ("1h30m", 5400), ("2 Days", 172_800), ("1 hr 5 min", 3900)],
)
def test_a_duration_is_read_as_people_type_it(cli, typed, seconds):
    assert spawned(cli, "--key", "k", "--debounce", typed)["debounce"] == seconds


@pytest.mark.parametrize(
    ("argv", "error"),
    [
        (["--at", "2030-06-01 09:00"], "has no time zone"),
        (["--at", "9pm"], "has no time zone"),
        (["--at", "2030-06-01"], "takes a time and a zone"),
        (["--at", "01/06/2030 09:00 UTC"], "takes a time and a zone"),
        (["--at", "09:00 EST"], "unknown time zone 'EST'"),
        (["--at", "09:00 Europe/Olso"], "unknown time zone"),
        (["--at", "2030-02-30 09:00 UTC"], "no real time"),
        (["--at", "13pm UTC"], "no real time"),
        (["--at", "2030-03-31 02:30 Europe/Oslo"], "is skipped"),
        (["--at", "2030-10-27 02:30 Europe/Oslo"], "comes twice"),
        (["--delay", "1 month"], "--delay takes a time"),
        (["--delay", "1h30"], "--delay takes a time"),
        (["--debounce", "5"], "needs a key"),
    ],
)
def test_a_bad_time_is_refused_with_its_cause(cli, argv, error):
    assert error in cli.error("spawn", "write", *argv)


def test_a_burst_from_the_command_keeps_the_last_arguments(cli):
    burst = ("--key", "k", "--debounce", "1h")
    first, last = (spawned(cli, json.dumps({"n": n}), *burst)["taskId"] for n in (1, 2))
    assert (first, json.loads(cli.out("arguments", last, "--json"))) == (last, {"n": 2})


@pytest.mark.parametrize(("late", "said"), [(-120_000, "starts in 2m"), (1, "due to start")])
def test_every_view_explains_a_later_start(cli, late, said):
    task = spawned(cli, "--delay", "1h", "--session", "me")
    cli.clock.time = task["startAt"] + late
    views = [["list"], ["watch"], ["status"], ["flow", "show", "me"], ["show", "me"]]
    assert [view for view in views if said not in cli.out(*view)] == []
