"""What the page says is so, or is marked as old."""

import subprocess
import sys

import trio
from playwright.sync_api import expect
from process_tools import PROGRAMS
from web_tools import TASKS, ask, blocked, family, make_a_finding, say

import creche
from creche.integrations.web import audits


def test_a_killed_hosts_tasks_are_marked_and_stop_growing_until_they_are_recovered(page, console):
    host = console.start(tasks=[], visitor=True)
    with subprocess.Popen([sys.executable, PROGRAMS / "web_worker.py", console.state]) as worker:
        try:
            console.until("started")
            console.open(view="hosts")
            shown = console.part("Hosts").get_by_role("row", name=f"pid {worker.pid}")
            expect(shown).to_contain_text("open")
        finally:
            worker.kill()
    console.wait()
    expect(shown).to_contain_text("dead")
    expect(page.locator(".banner")).to_contain_text(f"A host has died (pid {worker.pid})")

    console.link("its 1 task").click()
    expect(page.locator(".tile", has_text="running").locator("b")).to_have_text("0")
    expect(console.row("Busy").locator(".badge")).to_have_text("host died")
    console.row("Busy").click()
    console.link("Flow").click()
    [task] = console.call(host.list)
    expect(page.locator("a.lane .time")).to_have_text(f"{task.seen_at - task.created_at}ms")

    console.button("Recover").click()
    console.confirm("Recover")
    expect(page.locator(".title .badge")).to_have_text("lost")
    expect(page.locator(".banner")).to_have_count(0)


def test_an_answer_given_with_no_host_open_says_that_it_is_saved(page, console):
    async def leave_a_question():
        async with creche.open_host(console.state, tasks=TASKS) as host:
            await host.session("chat").spawn(ask())

    console.call(leave_a_question)
    console.start(tasks=[], visitor=True)
    console.open(view="questions")
    expect(page.locator(".banner")).to_contain_text("No open host runs tasks")
    console.wait()
    console.button("Approve").click()
    expect(page.locator(".outcome")).to_contain_text("The answer is saved")


def test_a_server_that_stops_answering_is_never_live_and_is_back_at_once(page, console):
    console.start()
    console.open()
    console.freeze()
    console.stalled = "/api/"
    status, banner = page.locator(".connection"), page.locator(".banner")
    console.wait(5)
    console.wait(5)
    expect(status).to_have_text("no answer")
    expect(banner).to_contain_text("What you see is from 1")
    expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
    console.wait(10)
    expect(banner).to_contain_text("Cannot reach the server")

    console.release()
    console.finish(say(), "Meanwhile")
    console.wait(1)
    expect(status).to_have_text("live")
    expect(console.row("Meanwhile")).to_be_visible()
    expect(page.get_by_text("Cannot reach")).to_have_count(0)


def test_the_rest_after_a_slow_answer_is_five_seconds_at_most(page, console):
    console.start()
    console.open()
    console.freeze()
    console.stalled = "/api/tasks"
    with page.expect_request("**/api/tasks?*show=queued"):
        page.get_by_label("Status", exact=True).select_option("queued")
    console.wait(9)
    console.release()
    expect(page.get_by_text("No tasks match.")).to_be_visible()
    with page.expect_request("**/api/tasks?*show=queued"):
        console.wait(5)


def test_the_audit_of_a_large_ledger_is_kept_until_asked_for_and_dated(page, console, monkeypatch):
    monkeypatch.setattr(audits, "_SMALL_LEDGER", 0)
    host = console.start()
    console.call(make_a_finding, host, "Stray")
    console.open(view="audit")
    console.button("Run the audit").click()
    expect(console.link("all 1")).to_be_visible()
    console.call(host.lifecycle.set_delivery_status, "r", "delivered")
    with page.expect_response("**/api/audit?*code=delivery_failed"):
        console.link("delivery_failed 1").click()
    expect(page.get_by_role("row", name="Stray")).to_be_visible()

    console.freeze()
    console.stalled = "/api/audit"
    console.wait(600)
    expect(page.locator(".sheet-head .old")).to_contain_text("As of 10m")
    console.release()
    console.button("Run it again").click()
    expect(page.get_by_text("The audit found nothing wrong.")).to_be_visible()


def test_nothing_of_the_last_task_stays_while_the_next_loads(page, console):
    console.start()
    first, second = (
        console.spawn(ask("text", 1, "Long\n" * 99), "First"),
        console.finish(say(), "B"),
    )
    console.until("waiting")
    console.open(task=first.id)
    pane = page.locator(".pane")
    assert pane.evaluate("pane => (pane.scrollTop = 300, pane.scrollTop)") == 300
    console.stalled = second.id
    console.row("B").click()
    expect(pane).to_have_text("‹ TasksLoading…")  # noqa: RUF001
    console.release()
    expect(pane.locator("h2")).to_have_text("B")
    assert pane.evaluate("pane => pane.scrollTop") == 0


def test_a_task_that_asks_in_one_branch_while_another_works_is_asking_everywhere(page, console):
    @creche.task
    async def both(ctx) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            await ctx.wait_signal("go", prompt="Go on?")

    console.start(both)
    task = console.spawn(both())
    console.until("asked")
    console.open(task=task.id, tab="flow")
    expect(page.locator("main .badge")).to_have_text(["asking"] * 3)


def test_blocked_tasks_are_counted_and_filtered_apart_from_succeeded_ones(page, console):
    console.start()
    console.finish(say(), "Done")
    console.finish(blocked(), "Stuck")
    console.open()
    for tile, title in (("blocked 1", "Stuck"), ("succeeded 1", "Done")):
        console.link(tile).click()
        expect(page.locator("a.task .name")).to_have_text([title])


def test_a_system_parent_and_a_cron_run_show_their_children(page, console):
    host = console.start()
    own = console.call(host.system, "upkeep")
    console.call(own.schedule, "nightly", "0 3 * * *", family(2))
    parents = [console.call(own.spawn, family(2)), console.call(own.run_job, "nightly")]
    console.until("waiting", 6)
    for parent in parents:
        console.open(task=parent.id, tab="flow")
        expect(page.locator("a.lane").first).to_have_attribute(
            "href", f"#task={parent.id}&tab=flow"
        )
        expect(page.locator("a.lane .name").nth(2)).to_have_text("1.1")
        expect(page.locator("a.lane .label").nth(2)).to_have_css("padding-left", "14px")


def test_the_cancel_dialog_says_which_children_go_and_which_stay(page, console):
    @creche.task
    async def mixed(ctx) -> None:
        await ctx.spawn(family(1), label="Attached")
        await ctx.spawn(family(), label="Detached", detach=True)
        await ctx.sleep("nap", 3600)

    host = console.start(mixed)
    task = console.spawn(mixed(), "Root")
    console.until("waiting", 4)
    console.open(task=task.id)
    console.button("Cancel").click()
    expect(page.locator("dialog")).to_contain_text("2 descendants will be cancelled with it")
    expect(page.locator("dialog")).to_contain_text("1 detached descendant will go on")
    console.confirm("Go back")
    assert console.call(host.get, task.id).cancel_requested_at is None
    console.button("Cancel").click()
    console.confirm("Cancel the task")
    expect(page.locator(".title .badge")).to_have_text("cancelled")
    assert [record.label for record in console.call(host.list, status="running")] == ["Detached"]


def test_the_page_names_its_state_directory(page, console):
    console.start()
    console.open()
    expect(page.locator("header")).to_contain_text(str(console.state))
