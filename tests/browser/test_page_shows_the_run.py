"""What a task was given, did and gave can all be read, however much there is."""

import json
import re
from pathlib import Path

import pytest
import trio
from playwright.sync_api import expect
from web_tools import ask, ask_all, fail, family, say

import creche


@creche.task(resume=True)
async def agent(ctx, topic: str, seed: int) -> dict:
    outcomes = iter([ConnectionError("busy"), None])

    def flaky():
        if error := next(outcomes):
            raise error
        return {"title": "Tides", "pages": [3, 4]}

    await ctx.step("search", flaky, retry=creche.Retry(2, backoff=0.02, jitter=0))
    with pytest.raises(ZeroDivisionError):
        await ctx.step("rank", lambda: 1 / 0)
    return {"report": "One\nTwo", "score": 0.5}


@creche.task(resume=True)
async def chatty(ctx, steps: int, reports: int) -> None:
    async with trio.open_nursery() as nursery:
        for n in range(steps):
            nursery.start_soon(ctx.step, f"step {n}", int, n)
    for n in range(reports):
        await ctx.progress(f"report {n}")


def test_a_run_shows_its_request_arguments_steps_and_result(page, console):
    console.start(agent)
    task = console.finish(agent("tides", 2**53 + 1), "Research", task="Find out\nabout tides")
    console.open(task=task.id)
    assert console.part("Request").locator(".value").inner_text() == "Find out\nabout tides"
    expect(console.part("Arguments").locator(".entry")).to_have_text(
        ["topictides", f"seed{2**53 + 1}"]
    )
    assert console.part("Result").locator(".prose").all_inner_texts() == ["One\nTwo", "0.5"]

    search, rank = console.part("Steps").locator(".step").all()
    expect(search).to_contain_text("2 tries")
    expect(rank).to_contain_text("ZeroDivisionError")
    first, second = (step.locator(".work").bounding_box() for step in (search, rank))
    assert first["x"] + first["width"] <= second["x"] + 1
    search.get_by_role("button").click()
    expect(search.locator(".entry")).to_have_text(["titleTides", "pages", "[0]3", "[1]4"])


def test_the_step_that_a_task_is_stuck_in_is_shown(page, console):
    @creche.task
    async def stuck(ctx) -> None:
        await ctx.step("call the model", trio.sleep_forever)

    console.start(stuck)
    task = console.spawn(stuck())
    console.open(task=task.id)
    badge = console.part("Steps").locator(".step .badge")
    expect(badge).to_have_text("running")
    console.call(task.cancel)
    expect(badge).to_have_text("cut off")


def test_a_value_too_long_to_show_can_be_downloaded_whole(page, console):
    console.start()
    console.open(task=console.finish(say("word " * 50_000)).id)
    with page.expect_download() as saving:
        console.part("Result").get_by_role("button", name="Download all").click()
    assert json.loads(Path(saving.value.path()).read_text()) == "word " * 50_000


def test_each_answer_is_shown_with_what_was_asked(page, console):
    host = console.start()
    task = console.spawn(ask_all("Name?", "Town?"))
    console.until("asked", 2)
    for question in console.call(host.questions):
        console.call(host.answer, question.id, {"Name?": "Ada", "Town?": "Bath"}[question.prompt])
    console.call(task.wait)
    console.open(task=task.id)
    talk = console.part("Asked and answered")
    expect(talk.locator(".asked")).to_have_count(2)
    first = talk.locator(".answered").first.inner_text()
    assert re.search(r'"Name\?", through the API: "Ada"|"Town\?", through the API: "Bath"', first)


def test_a_failure_leads_with_its_cause_and_shows_only_the_users_frames(page, console):
    console.start()
    console.open(task=console.finish(fail("disk on fire")).id)
    cause, traceback = page.locator(".callout > *").all_inner_texts()
    assert cause == "RuntimeError: disk on fire"
    assert [
        line for line in traceback.splitlines() if 'File "' in line and "in fail" not in line
    ] == []
    assert "raise RuntimeError(text)" in traceback


def test_the_list_reaches_its_oldest_task(page, console):
    @creche.task
    async def many(ctx) -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(104):
                nursery.start_soon(ctx.spawn, say())

    console.start(many)
    console.finish(many(), "Oldest")
    console.open()
    seen = set()
    for size in (50, 50, 5):
        expect(page.locator("a.task")).to_have_count(size)
        seen |= set(page.locator("a.task .id").all_inner_texts())
        if size == 50:
            with page.expect_response("**/api/tasks?after=*"):
                console.link("Older").click()
    expect(page.locator("a.task .name").last).to_have_text("Oldest")
    assert len(seen) == 105


def test_every_step_and_event_can_be_reached_and_progress_pushes_none_out(page, console):
    console.start(chatty)
    console.open(task=console.finish(chatty(105, 60)).id)
    steps = console.part("Steps")
    expect(steps.locator(".pager")).to_contain_text("56–105 of 105")  # noqa: RUF001
    console.link("First").click()
    expect(steps.locator(".pager")).to_contain_text("1–50 of 105")  # noqa: RUF001

    console.link("History").click()
    expect(page.locator(".event.step")).to_have_count(49)
    for _ in range(2):
        with page.expect_response("**/api/history?*before=*"):
            console.link("Earlier").click()
    expect(page.locator(".event").first).to_contain_text("created")
    page.get_by_label("Show progress").check()
    expect(page.locator(".event.progress")).to_have_count(49)


def test_a_wide_flow_shows_its_failure_on_the_first_page_and_the_rest_on_later_ones(page, console):
    @creche.task
    async def wide(ctx) -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(310):
                nursery.start_soon(ctx.spawn, say())
        await ctx.spawn(fail("no"), label="The one")

    console.start(wide)
    console.open(task=console.finish(wide()).id, tab="flow")
    expect(page.locator("a.lane.failed .name")).to_have_text(["The one"])
    fiftieth = page.locator("a.lane").nth(49).get_attribute("href").split("&")[0][6:]
    console.link("Later").click()
    expect(page.locator("a.lane")).to_have_count(52)
    expect(page.locator(f"a.lane[href*='task={fiftieth}']")).to_have_count(0)
    console.link("List and filter these").click()
    page.get_by_label("Status", exact=True).select_option("failures")
    expect(page.locator("a.task .name")).to_have_text(["The one"])


def test_a_long_wait_leaves_the_work_of_a_flow_its_room_on_the_axis(page, console):
    def a_day_later(route):
        answer = route.fetch().json()
        route.fulfill(json=answer | {"now": answer["now"] + 86_400_000})

    console.start()
    task = console.spawn(family(1))
    console.until("waiting", 2)
    page.route("**/api/family?*", a_day_later)
    console.open(task=task.id, tab="flow")
    expect(page.locator("a.lane .time")).to_have_text(["1d", "1d"])
    expect(page.locator(".axis")).not_to_contain_text("h")
    page.unroute_all(behavior="ignoreErrors")


def test_a_managed_flow_is_listed_and_can_be_cancelled(page, console):
    host = console.start()
    flow = console.call(console.call(host.session, "chat").create_flow, "Move the wiki")
    console.call(flow.spawn, family(), label="Export")
    console.open(view="flows")
    console.link("Move the wiki").click()
    expect(page.locator("a.lane .name")).to_have_text(["Export"])
    console.button("Cancel").click()
    console.confirm("Cancel the flow")
    expect(page.locator(".title .badge")).to_have_text("cancelled")


def test_a_lane_shows_its_queue_and_links_to_it(page, console):
    @creche.task(lane="gpu")
    async def train(ctx) -> None:
        await trio.sleep_forever()

    console.start(train, lanes={"gpu": creche.Lane(1, shared=True)})
    for label in "ABC":
        console.spawn(train(), label)
    console.open(view="hosts")
    lane = console.part("Lanes").get_by_role("row", name="gpu shared by all hosts")
    expect(lane.locator("[data-head=Working]")).to_have_text("1 of 1")
    lane.locator("[data-head=Queued]").get_by_text("2").click()
    expect(console.row("C")).to_contain_text('waiting for a slot in lane "gpu"')


def test_the_chart_shows_throughput_and_failures(page, console):
    console.start()
    for call in (say(), say(), say(), fail("no")):
        console.finish(call)
    console.spawn(ask())
    console.open()
    expect(page.locator("figcaption")).to_contain_text("4 ended · 1 failed")
    console.link("7d").click()
    expect(page.locator(".column")).to_have_count(56)
    heights = {
        name: sum(bar.bounding_box()["height"] for bar in page.locator(f".column .{name}").all())
        for name in ("succeeded", "failures")
    }
    assert heights["succeeded"] == pytest.approx(3 * heights["failures"], abs=1)


def test_the_stream_is_live_and_drops_what_a_failed_try_had_said(page, console):
    go_on = trio.Event()

    @creche.task(resume=True)
    async def talk(ctx) -> None:
        async def model():
            if not go_on.is_set():
                await ctx.emit("Low ")
                await ctx.emit("tide")
                await go_on.wait()
                raise ConnectionError
            await ctx.emit("High tide\nat noon")

        await ctx.emit({"phase": 1})
        await ctx.step("model", model, retry=creche.Retry(2, backoff=0))

    console.start(talk)
    console.open(task=console.spawn(talk()).id)
    passages = console.part("Stream").locator(".prose")
    expect(passages).to_have_text(['{"phase": 1}', "Low tide"])
    console.call(go_on.set)
    expect(passages).to_have_text(['{"phase": 1}', "High tide\nat noon"])


def test_a_long_stream_shows_its_end_and_can_be_downloaded_whole(page, console):
    @creche.task
    async def flood(ctx) -> None:
        for n in range(6000):
            await ctx.emit(f"{n:49}\n")

    console.start(flood)
    console.open(task=console.finish(flood()).id)
    expect(console.part("Stream")).to_contain_text("5999 This is only its end.")
    with page.expect_download() as saving:
        console.button("Download all").click()
    lines = Path(saving.value.path()).read_text().splitlines()
    assert [int(json.loads(line)["value"]) for line in lines] == list(range(6000))


def test_a_tasks_files_are_listed_and_can_be_downloaded(page, console):
    @creche.task
    async def write(ctx) -> None:
        (ctx.artifacts / "site").mkdir()
        (ctx.artifacts / "site" / "é 1.html").write_text("<h1>Tides</h1>")

    console.start(write)
    console.open(task=console.finish(write()).id)
    expect(console.part("Files").locator("li")).to_have_text(["site/é 1.html14 BDownload"])
    with page.expect_download() as saving:
        console.button("Download site/é 1.html").click()
    assert Path(saving.value.path()).read_text() == "<h1>Tides</h1>"


def test_a_rate_shows_its_limit_and_who_waits_for_it(page, console):
    @creche.task(resume=True)
    async def call(ctx) -> None:
        for _ in range(3):
            await ctx.step("call", int, rate="api")

    console.start(call, rates={"api": creche.Rate(2, per=3600)})
    console.spawn(call(), "Caller")
    console.open()
    expect(console.row("Caller")).to_contain_text('waiting for its turn in the rate "api"')
    console.open(view="hosts")
    expect(console.part("Rates").locator("td")).to_have_text(["api", "2 in 1h", "2", "1", "no"])
