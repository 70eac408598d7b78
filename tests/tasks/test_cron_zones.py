"""Cron's times around the shifts of every zone, against a walk through each minute."""

import datetime
import random
import zoneinfo

import pytest

from creche.model.cron_times import Timetable

MINUTE, HOUR, DAY = 60, 3600, 86_400


def offset(zone, time):
    return int(datetime.datetime.fromtimestamp(time, zone).utcoffset().total_seconds())


def shifts(zone, year):
    """The minutes of a year at which the zone's offset changes."""
    start = int(datetime.datetime(year, 1, 1, tzinfo=datetime.UTC).timestamp())
    for low in range(start, start + 366 * DAY, 14 * DAY):
        high = low + 14 * DAY
        if offset(zone, low) != offset(zone, high):
            while high - low > 1:
                middle = (low + high) // 2
                same = offset(zone, middle) == offset(zone, low)
                low, high = (middle, high) if same else (low, middle)
            yield high


def random_field(chance, size):
    """A field as it is typed, and the values that it means."""
    first, step = chance.randrange(size), chance.choice([2, 3, 4, 6])
    length = chance.randrange(step, size)
    ring = [(first + n) % size for n in range(length + 1)]
    near_the_shift = chance.sample([0, 1, 2, 3, 23] if size == 24 else [0, 15, 30, 45, 59], 2)
    return chance.choice(
        [
            ("*", range(size)),
            (f"*/{step}", range(0, size, step)),
            (f"{first}-{ring[-1]}/{step}", ring[::step]),
            (f"{near_the_shift[0]}", near_the_shift[:1]),
            (",".join(map(str, near_the_shift)), near_the_shift),
        ]
    )


def walk(readings, matches, fixed):
    """The minutes at which a job runs, by the manual's rules."""
    reached = readings[0][1]
    for time, reading in readings[1:]:
        # A time of day is due when the clock first reaches or passes it.
        passed = range(reached + MINUTE, reading + 1, MINUTE) if fixed else [reading]
        reached = max(reached, reading)
        if any(map(matches, passed)):
            yield time


def check(name, shift, chance, jobs):
    zone = zoneinfo.ZoneInfo(name)
    start, end = shift - 26 * HOUR, shift + 26 * HOUR
    readings = [(time, time + offset(zone, time)) for time in range(start, end + 1, MINUTE)]
    for _ in range(jobs):
        (minute, minutes), (hour, hours) = random_field(chance, 60), random_field(chance, 24)
        today = (shift + offset(zone, shift)) // DAY + chance.choice([-1, 0, 0])
        day, second = chance.choice(["*", "*", (today + 4) % 7]), chance.choice([0, 0, 59])

        def matches(reading, minutes=minutes, hours=hours, day=day):
            on_the_day = day in ("*", (reading // DAY + 4) % 7)  # the epoch is a Thursday
            return on_the_day and reading // HOUR % 24 in hours and reading // 60 % 60 in minutes

        expr = f"{second} {minute} {hour} * * {day}"
        table = Timetable(expr, name)
        wanted = [(t + second) * 1000 for t in walk(readings, matches, "*" not in minute + hour)]
        moments = [(shift + chance.randrange(-3 * HOUR, 3 * HOUR)) * 1000 for _ in range(6)]
        nearest = sorted(wanted, key=lambda time: abs(time - shift * 1000))[:4]
        for moment in [*moments, *nearest, *(time - 1 for time in nearest)]:
            found = table.first_after(moment)
            following = next((time for time in wanted if time > moment), None)
            assert found == following or (following is None and found > end * 1000), (expr, moment)
        if past := [time for time in wanted if time <= moments[0]]:
            assert table.latest(past[0], moments[0]) == past[-1], (expr, moments[0])


@pytest.mark.parametrize(
    ("name", "year"),
    [
        ("Australia/Lord_Howe", 2030),  # half an hour
        ("Antarctica/Troll", 2030),  # two hours
        ("Pacific/Chatham", 2030),  # at a quarter to three
        ("America/Havana", 2022),  # at midnight
        ("America/Santiago", 2022),  # back into the day before
        ("America/St_Johns", 2010),  # at a minute past midnight
        ("Asia/Kathmandu", 1985),  # a quarter of an hour
        ("Pacific/Apia", 2011),  # a whole day
    ],
)
def test_times_are_right_around_an_odd_shift(name, year):
    found = list(shifts(zoneinfo.ZoneInfo(name), year))
    assert found
    for shift in found:
        check(name, shift, random.Random(shift), jobs=12)


def test_times_are_right_around_each_kind_of_shift_that_any_zone_has_in_a_year():
    kinds = {}
    for name in sorted(zoneinfo.available_timezones()):
        zone = zoneinfo.ZoneInfo(name)
        for shift in shifts(zone, 2030):
            before, after = offset(zone, shift - 1), offset(zone, shift)
            kinds[(shift + before) % DAY, after - before, before % HOUR] = name, shift
    assert len(kinds) > 10
    for name, shift in kinds.values():
        check(name, shift, random.Random(shift), jobs=3)


def test_the_latest_missed_time_is_found_without_visiting_a_month_of_seconds(monkeypatch):
    table, looks = Timetable("* * * * jan *", "UTC"), []
    first_after = table.first_after
    monkeypatch.setattr(table, "first_after", lambda at: looks.append(at) or first_after(at))
    assert table.latest(0, 300 * DAY * 1000) == (31 * DAY - 1) * 1000
    assert len(looks) < 50
