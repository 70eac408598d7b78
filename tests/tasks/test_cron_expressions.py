"""Cron expressions: what they mean, and which are refused."""

import datetime
import itertools
import re

import pytest
import trio
from openclaw_files import edit

import creche
from creche.model.cron_times import Timetable
from creche.testing.machine.virtual_time import EPOCH


@creche.task
async def tick(ctx) -> None:
    ctx.deps.append((ctx.due_at - EPOCH) / 3_600_000)


@pytest.fixture
def schedule(open_host):
    async def call(expr, **options):
        async with open_host(tasks=[tick], deps=[]) as host:
            return await host.session("s").schedule("j", expr, tick(), **options)

    return call


def times(expr, count=70):
    """The first times of 2030, which begins on a Tuesday."""
    table, found = Timetable(expr, "UTC"), [EPOCH - 1]
    for _ in range(count):
        found.append(table.first_after(found[-1]))
    return [datetime.datetime.fromtimestamp(time / 1000, datetime.UTC) for time in found[1:]]


SAME = [
    ("58-1 0 0 * * *", "0,1,58,59 0 0 * * *"),
    ("50-10/5 * * * *", "0,5,10,50,55 * * * *"),
    ("15 22-5 * * *", "15 0-5,22,23 * * *"),
    ("0 21-6/2 * * *", "0 1,3,5,21,23 * * *"),
    ("0 9 30-2 * *", "0 9 1,2,30,31 * *"),
    ("0 9 1 nov-feb *", "0 9 1 1,2,11,12 *"),
    ("0 9 1 10-4/3 *", "0 9 1 1,4,10 *"),
    ("0 9 * * fri-mon", "0 9 * * 0,1,5,6"),
    ("0 9 * * fri-tue/2", "0 9 * * 0,2,5"),
    ("0 9 * * 7-2", "0 9 * * 0,1,2"),
    ("0 9 * * 7-0", "0 9 * * 0"),
    ("0 9 * * mon-sun", "0 9 * * *"),
    ("0 9 * * 0-7", "0 9 * * *"),
    ("0 9 * * Tues,weds,THURS,Saturdays", "0 9 * * 2,3,4,6"),
    ("0 9 1 Sept *", "0 9 1 9 *"),
    ("0, 30 9 * * mon , wed", "0,30 9 * * 1,3"),
    ("0 9 * * Mon \N{EN DASH} Fri", "0 9 * * 1-5"),
    ("00\N{NO-BREAK SPACE}09 * * *", "0 9 * * *"),
    ("/20 * * * *", "0,20,40 * * * *"),
    ("5/20 * * * *", "5,25,45 * * * *"),
    ("*/60 */24 * * *", "0 0 * * *"),
    ("0 9 * * friL", "0 9 * * 5L"),
    ("0 0 9 ? * MON#2 *", "0 9 * * 1#2"),
    ("0 0 9 ? * MON-FRI/2", "0 9 * * 1,3,5"),
    ("0 0 9 ? * 0-2", "0 9 * * sun-tue"),
    ("0 0 9 * * 2", "0 9 * * tue"),
    ("0 9 ? * 2", "0 9 * * tue"),
    ("0 0 9 15 * ?", "0 9 15 * *"),
]


@pytest.mark.parametrize(("typed", "plain"), SAME)
async def test_an_expression_means_the_same_as_its_plain_form(schedule, typed, plain):
    assert (await schedule(typed)).warning is None
    assert times(typed) == times(plain)


@pytest.mark.parametrize(
    ("expr", "dates"),
    [
        ("0 9 13 * fri", "01-04 01-11 01-13 01-18"),
        ("0 9 */2 * fri", "01-11 01-25 02-01 02-15"),
        ("0 9 1-31/2 * fri", "01-01 01-03 01-04 01-05"),
        ("0 9 30 feb mon", "02-04 02-11 02-18 02-25"),
        ("0 9 LW * *", "01-31 02-28 03-29 04-30"),
        ("0 9 * * mon#2,friL", "01-14 01-25 02-11 02-22"),
    ],
)
def test_the_day_fields_combine_as_the_manual_says(expr, dates):
    assert [f"{time:%m-%d}" for time in times(expr, 4)] == dates.split()


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        ("*/90 * * * * *", "too large for its second field"),
        ("*/61 * * * *", "too large for its minute field.*ctx.sleep"),
        ("30/45 * * * *", "'30/45' is one value"),
        ("0 */36 * * *", "too large for its hour field"),
        ("0 8,9-17/12 * * *", "'9-17/12' is one value"),
        ("0 0 */45 * *", "too large for its day-of-month field"),
        ("0 0 L/2 * *", "too large for its day-of-month field"),
        ("0 0 1 */18 *", "too large for its month field"),
        ("0 0 * * */14", "too large for its day-of-week field"),
        ("0 0 9 ? * 2", "day 2 is Monday in Quartz, and Tuesday in cron; .* MON or TUE"),
        ("0 0 9 ? * 2-6", "ambiguous"),
        ("0 0 9 ? * 6L", "Friday in Quartz"),
        ("0 0 9 ? * sun,7#3", "Saturday in Quartz, and Sunday"),
        ("0 0 9 * * 2 *", "ambiguous"),
        ("0 0 9 ? * MON 2031", "takes no year"),
        ("0 12 * * ? *", "AWS"),
        ("0 9 ? * MON-FRI *", "AWS"),
        ("? 9 * * *", r"\? outside its day fields"),
        ("CRON_TZ=Asia/Tokyo 0 9 * * *", "pass that as tz="),
        ("0 9 25-5/2 * *", "bad day-of-month field"),
        ("0 9 15W * *", "bad day-of-month field.*got '15w'"),
        ("0 9 * * mon#6", "bad day-of-week field"),
        ("0 9 * * tu", "bad day-of-week field"),
        ("0 9 * * * /bin/backup", "bad day-of-week field"),
        ("*/0 * * * *", "bad minute field"),
        ("H * * * *", "bad minute field"),
        ("1,,2 * * * *", "bad minute field"),
        ("\N{SUPERSCRIPT TWO} * * * *", "bad minute field"),
        ("0 9-24 * * *", "bad hour field"),
        ("0 9 */31 * mon#5", "never comes due"),
    ],
)
async def test_a_misleading_or_bad_expression_is_refused(schedule, expr, message):
    with pytest.raises(creche.InvalidInput, match=message):
        await schedule(expr)


@pytest.mark.parametrize(
    ("expr", "seconds"),
    [
        ("*/90 * * * *", 5400),
        ("*/120 * * * *", 7200),
        ("0 */80 * * * *", 4800),
        ("*/90 * * * * *", 90),
    ],
)
async def test_the_jobs_offered_for_a_large_step_run_at_that_step(schedule, expr, seconds):
    with pytest.raises(creche.InvalidInput) as refused:
        await schedule(expr)
    offered = re.findall("'(.*?)'", str(refused.value).rpartition(";")[2])
    for job in offered:
        await schedule(job)
    together = sorted(time for job in offered for time in times(job))
    assert {(b - a).total_seconds() for a, b in itertools.pairwise(together)} == {seconds}


@pytest.mark.parametrize(("typed", "meant"), [("tokyo", "Tokyo"), ("Asia/Tokio", "Tokyo")])
async def test_a_zone_that_is_nearly_right_is_refused_with_its_name(schedule, typed, meant):
    with pytest.raises(creche.InvalidInput, match=f"such as 'Asia/{meant}'"):
        await schedule("@daily", tz=typed)


@pytest.mark.parametrize(
    ("expr", "hours"),
    [("*/90 * * * *", [1, 2, 3]), ("0 0 1,2 ? * 2", [1, 2]), ("0 0 * * ? *", [1, 2, 3])],
)
async def test_a_stored_job_that_would_be_refused_fires_as_before_with_one_warning(
    schedule, open_host, state, caplog, expr, hours
):
    await schedule("@hourly")
    edit(state / "ledger.sqlite", f"UPDATE jobs SET expr = '{expr}'")
    fired = []
    async with open_host(tasks=[tick], deps=fired) as host:
        await trio.sleep(3 * 3600 + 1)
        [job] = await host.jobs()
    assert fired == hours
    assert expr in job.warning
    assert caplog.messages == [f"the cron job 'j' still fires, but {job.warning}"]
