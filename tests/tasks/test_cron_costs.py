"""The work of scheduling and firing a job does not grow with the number of jobs."""

import itertools
import zoneinfo

import apsw
import trio

import creche


@creche.task
async def digest(ctx, seconds: float = 0) -> None:
    await trio.sleep(seconds)


async def test_scheduling_does_not_list_the_zones_again(open_host, monkeypatch):
    async with open_host(tasks=[digest]) as host:
        await host.session("s").schedule("j", "@daily", digest(), tz="Europe/Paris")
        monkeypatch.delattr(zoneinfo, "available_timezones")
        job = await host.session("s").schedule("j", "@daily", digest(), tz="asia/tokyo")
    assert job.tz == "Asia/Tokyo"


async def test_the_work_of_a_job_does_not_grow_with_the_jobs_that_share_its_id(
    open_host, monkeypatch
):
    steps = itertools.count()

    def watch(db):
        db.set_progress_handler(lambda: next(steps) < 0, 1)

    async def measure(host, job_id, count):
        chats = [host.session(f"{job_id}{n}") for n in range(count)]
        marks = [next(steps)]
        for n, chat in enumerate(chats):
            # The runs end one by one, the last to be scheduled first.
            job = await chat.schedule(job_id, "@hourly", digest(10 + (count - n) / 10))
        marks.append(next(steps))
        await trio.sleep(3600 - trio.current_time() % 3600 + 1)
        marks.append(next(steps))
        for chat in chats:
            assert await chat.get(f"cron:{job_id}:{job.next_at}")
        marks.append(next(steps))
        await trio.sleep(60)
        marks.append(next(steps))
        for chat in chats:
            await chat.pause_job(job_id)
        marks.append(next(steps))
        each = [(after - before) / count for before, after in itertools.pairwise(marks)]
        return dict(zip(("schedule", "fire", "get", "end", "pause"), each, strict=True))

    monkeypatch.setattr(apsw, "connection_hooks", [watch])
    settings = creche.Settings(sweep_interval=86_400)
    async with open_host(tasks=[digest], settings=settings) as host:
        small, large = await measure(host, "few", 20), await measure(host, "many", 200)
    assert min(small.values()) > 10
    assert {work: cost for work, cost in large.items() if cost > 1.2 * small[work]} == {}
