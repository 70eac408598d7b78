"""Each action does what its button says, to the task that the operator was looking at."""

import dataclasses
import datetime
import typing

import pydantic
import trio
from playwright.sync_api import expect
from web_tools import ask, ask_all, fail, say

import creche


@dataclasses.dataclass
class Window:
    day: datetime.date
    hours: float


@dataclasses.dataclass
class Review:
    approved: bool
    channel: typing.Literal["stable", "beta"]
    build: int
    notes: str
    windows: list[Window]
    ticket: str | None = None


@creche.task(resume=True)
async def review(ctx) -> Review:
    return await ctx.wait_signal("review", Review, prompt="How should it roll out?")


@creche.task(resume=True)
async def risky(ctx) -> list[bool]:
    prompts = ("Clear the cache?", "Wipe the prod bucket?")
    return [await ctx.wait_signal("go", bool, prompt=prompt) for prompt in prompts]


def ask_and_open(console, call, asked=1, **fields):
    task = console.spawn(call)
    console.until("asked", asked)
    console.open(**fields or {"task": task.id})
    console.wait()
    return task


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_a_retry_goes_on_from_the_journal_or_from_a_chosen_step(page, console):
    ran = []

    @creche.task(resume=True)
    async def three(ctx) -> None:
        for name in "abc":
            await ctx.step(name, ran.append, name)
        raise RuntimeError("no")

    console.start(three)
    first = console.finish(three())
    console.open(task=first.id)
    console.button("Retry").click()
    console.confirm("Retry")
    expect(page.locator(".facts")).to_contain_text(f"retry of{first.id[-8:]}")
    console.until("failed", 2)
    assert ran == [*"abc"]

    console.wait()
    page.locator("button.lane", has=page.get_by_text("b", exact=True)).click()
    console.button("Retry from this step").click()
    console.confirm("Retry")
    console.until("failed", 3)
    assert ran == [*"abcbc"]


def test_a_bulk_retry_takes_the_ticked_tasks_or_those_that_it_listed(page, console):
    host = console.start()
    tasks = {label: console.finish(fail("no"), label) for label in ("A", "B", "C", "Other")}
    console.open(show="failures")
    for label in "AB":
        page.get_by_label(f"Select {label}").check()
    console.button("Retry selected").click()
    console.confirm("Retry")
    expect(page.locator(".toast")).to_contain_text("Retried 2 of 2.")
    retried = [label for label, task in tasks.items() if console.call(host.get, task.id).retried_as]
    assert retried == ["A", "B"]

    console.until("failed", 6)
    console.button("Retry all that match").click()
    expect(page.locator("dialog")).to_contain_text("Retry 4 tasks?")
    expect(page.locator("dialog")).to_contain_text("Skipping 2")
    late = console.finish(fail("no"))
    console.confirm("Retry")
    expect(page.locator(".toast")).to_contain_text("Retried 4 of 4.")
    assert console.call(host.get, late.id).retried_as is None


def test_an_action_that_comes_too_late_says_why(page, console):
    host = console.start()
    task = console.finish(fail("no"))
    console.open(task=task.id)
    console.button("Retry").click()
    console.call(host.retry, task.id)
    console.confirm("Retry")
    expect(page.locator(".toast.error")).to_contain_text("it has been retried already")


def test_an_undelivered_notice_is_listed_and_can_be_redelivered_or_dismissed(page, console):
    sent, broken = [], True

    async def send(notice):
        if broken:
            raise creche.SendFailed("the channel is gone", final=True)
        sent.append(notice.task_id)

    host = console.start(channels={"chat": send})
    chat = console.call(host.session, "chat", origin=creche.Origin("chat", "ops"))
    again, dropped = (console.call(chat.spawn, say(), label=label) for label in ("Again", "Drop"))
    console.open(view="notices")
    expect(page.get_by_role("row", name="the channel is gone")).to_have_count(2)
    broken = False
    page.get_by_role("row", name="Again").get_by_text("Redeliver").click()
    console.confirm("Redeliver")
    page.get_by_role("row", name="Drop").get_by_text("Dismiss").click()
    console.confirm("Dismiss")
    expect(page.get_by_text("No notice is waiting")).to_be_visible()
    assert (sent, console.call(host.get, dropped.id).delivery_status) == ([again.id], "dismissed")


def test_a_cron_job_is_listed_and_can_be_run_now_and_paused(page, console):
    host = console.start()
    for owner in (host.session, host.system):  # two jobs with one id
        console.call(
            console.call(owner, "ops").schedule, "digest", "0 9 1 1 *", say(), label=owner.__name__
        )
    console.open(view="jobs")
    job = page.get_by_role("row", name="system")
    expect(job).to_contain_text("0 9 1 1 *")
    job.get_by_text("Run now").click()
    console.confirm("Run now")
    console.until("succeeded")
    job.get_by_text("Pause").click()
    expect(job.locator(".badge")).to_have_text(["paused", "succeeded"])
    assert {job.label: job.paused for job in console.call(host.jobs)} == {
        "session": False,
        "system": True,
    }
    assert [task.scope_kind for task in console.call(host.list)] == ["system"]
    job.get_by_text("Unpause").click()
    expect(job.locator("[data-head='Next run']")).to_contain_text("in ")


def test_one_page_lists_every_question_and_each_form_outlasts_the_others(page, console):
    console.start()
    nudged = console.spawn(ask("none", 1, "<u>Ready?</u>"))
    console.until("asked")
    both = ask_and_open(console, ask_all("Name?", "Town?"), 3, view="questions")
    assert sorted(page.locator(".prompt").all_inner_texts()) == ["<u>Ready?</u>", "Name?", "Town?"]
    console.part("Town?").get_by_label("Answer").fill("typed early")
    console.button("Approve").click()
    console.part("Name?").get_by_label("Answer").fill('say "hi"')
    page.keyboard.press("Control+Enter")
    expect(page.locator(".question.closed")).to_have_count(2)
    console.part("Town?").get_by_role("button", name="Send").click()
    assert console.call(both.result) == {"Name?": 'say "hi"', "Town?": "typed early"}
    assert console.call(nudged.result) == "[None]"


def test_a_form_is_made_from_the_schema_and_puts_each_error_at_its_field(page, console):
    console.start(review)
    task = ask_and_open(console, review())

    def problem(label):
        field = page.get_by_label(label, exact=True).get_attribute("aria-describedby")
        return page.locator(f"[id='{field}']")

    page.get_by_label("Yes").check()
    page.get_by_label("build").fill("1,200")
    console.button("Send").click()
    expect(page.locator(".field > .problem")).to_have_count(3)
    expect(problem("stable")).to_have_text("Choose one.")
    expect(problem("build")).to_contain_text("Enter a whole number")
    expect(problem("notes")).to_have_text("Enter some text.")
    expect(page.get_by_label("stable")).to_be_focused()

    page.get_by_label("beta").check()
    page.get_by_label("build").fill(str(2**53 + 1))
    page.get_by_label("notes").fill("Fine")
    console.button("Add an item").click()
    page.get_by_label("day").fill("tomorrow")
    page.get_by_label("hours").fill(".5")
    console.button("Send").click()
    expect(page.get_by_label("day")).to_be_focused()
    expect(problem("day")).to_contain_text("date")
    page.get_by_label("day").fill("2030-01-31")
    page.keyboard.press("Enter")
    window = Window(datetime.date(2030, 1, 31), 0.5)
    assert console.call(task.result) == Review(True, "beta", 2**53 + 1, "Fine", [window])


class Node(pydantic.BaseModel):
    size: int = pydantic.Field(ge=1, description="In gigabytes")
    labels: dict[str, int] = {}
    child: "Node | None" = None


def test_a_form_takes_a_union_a_mapping_and_a_model_that_contains_itself(page, console):
    @creche.task(resume=True)
    async def plan(ctx) -> bool | Node:
        return await ctx.wait_signal("plan", bool | Node, prompt="This plan, or another?")

    console.start(plan)
    task = ask_and_open(console, plan())
    console.button("Another answer").click()
    expect(page.locator(".hint")).to_have_text("In gigabytes")
    page.get_by_label("size").fill("2")
    page.get_by_label("labels").fill('{"a": 1}')
    page.get_by_label("Kind of child").select_option("Node")
    page.get_by_label("size").last.fill("0")
    console.button("Send").click()
    expect(page.get_by_label("size").last).to_have_attribute("aria-invalid", "true")
    page.get_by_label("size").last.fill("1")
    console.button("Send").click()
    assert console.call(task.result) == Node(size=2, labels={"a": 1}, child=Node(size=1))


def test_text_can_have_two_lines_and_is_empty_only_on_purpose(page, console):
    console.start()
    task = ask_and_open(console, ask("text", 2))
    page.get_by_label("Answer", exact=True).press_sequentially("One\nTwo")
    console.button("Send").click()
    console.until("asked", 2)
    console.wait()
    second = page.locator(".question").nth(1)
    expect(second).to_be_visible()
    console.wait()
    second.get_by_role("button", name="Send").click()
    expect(second.get_by_role("alert")).to_have_text("Enter some text.")
    second.get_by_label("Send it empty").check()
    second.get_by_role("button", name="Send").click()
    assert console.call(task.result) == repr(["One\nTwo", ""])


def test_a_second_click_cannot_hit_the_next_question(page, console):
    host = console.start(risky)
    task = ask_and_open(console, risky())
    console.freeze()
    spot = centre(console.button("Approve"))
    page.mouse.click(*spot)
    console.until("asked", 2)
    expect(page.locator(".outcome").first).to_have_text("Approved. Answered.")
    console.wait(1)
    wipe = console.part("Wipe the prod bucket?")
    expect(wipe).to_contain_text("new question")
    assert centre(console.button("Approve").first) == spot
    page.mouse.click(*spot)
    page.mouse.click(*centre(wipe.get_by_text("Approve")))  # even a click on it comes too soon
    console.wait()
    wipe.get_by_text("Reject").click()
    assert console.call(task.result) == [True, False]
    assert len(console.call(host.history, task.id, kinds="answered")) == 2


def test_a_click_meant_for_a_question_that_another_operator_answered_goes_nowhere(page, console):
    host = console.start(risky)
    task = ask_and_open(console, risky(), view="questions")
    console.freeze()
    spot = centre(console.button("Approve"))
    page.mouse.move(*spot)
    console.call(host.answer, console.call(host.question, task.id).id, False)
    console.until("asked", 2)
    console.wait(5)
    wipe = console.part("Wipe the prod bucket?")
    expect(wipe).to_contain_text("new question")
    expect(page.locator(".closed")).to_contain_text("someone answered it")
    for _ in range(4):  # the old card stays for as long as the pointer is on it
        console.wait(5)
    page.mouse.click(*spot)
    page.mouse.move(0, 0)
    console.wait(1)
    expect(page.locator(".closed")).to_have_count(0)
    page.mouse.click(*spot)  # the next has just moved up into its place
    console.wait()
    wipe.get_by_text("Reject").click()
    assert console.call(task.result) == [False, False]


def test_an_answer_that_loses_a_race_says_so(page, console):
    host = console.start(risky)
    task = ask_and_open(console, risky())
    console.stalled = "/api/answer"
    console.button("Approve").click()
    console.call(host.answer, console.call(host.question, task.id).id, False)
    console.release()
    expect(page.locator(".outcome").first).to_contain_text("Your answer was not taken")


def test_a_child_shows_its_cost_against_the_budget_that_holds_it_and_raises_it(page, console):
    @creche.task(resume=True)
    async def spender(ctx) -> None:
        async def call():
            await ctx.charge(usd=0.3, tokens=1200)

        for _ in range(2):
            await ctx.step("call", call)

    @creche.task(resume=True)
    async def boss(ctx) -> None:
        await ctx.spawn(spender(), label="Child")

    host = console.start(spender, boss)
    root = console.spawn(boss(), "Boss", budget={"usd": 0.3, "tokens": 5000})
    console.open()
    expect(console.row("Child").locator(".badge")).to_have_text("out of budget")
    console.row("Child").click()
    expect(page.locator(".step .cost > span")).to_have_text(["1,200 tokens", "0.3 usd"])
    over = page.locator(".account", has_text="Under the budget of Boss")
    expect(over.locator(".meter")).to_have_text(["1,200 of 5,000 tokens", "0.3 of 0.3 usd"])
    console.link("Flow").click()
    expect(page.locator("a.lane .cost > span")).to_have_text(["1,200 tokens", "0.3 usd"] * 2)

    page.locator(".callout").get_by_text("Change the budget").click()
    for typed in ("lots", " 1,000.10"):
        page.locator("dialog").get_by_label("usd").fill(typed)
        console.confirm("Save")
    assert console.call(root.wait).status == "succeeded"
    assert console.call(host.budget, root.id) == {"tokens": 5000, "usd": 1000.1}


def test_a_pause_holds_a_task_at_its_next_step_until_it_is_undone(page, console):
    finish = trio.Event()

    @creche.task(resume=True)
    async def two(ctx) -> None:
        await ctx.step("first", finish.wait)
        await ctx.step("second", int)

    host = console.start(two)
    task = console.spawn(two())
    console.open(task=task.id)
    console.button("Pause").click()
    expect(page.locator(".title .badge")).to_have_text("pausing")
    console.call(finish.set)
    expect(page.locator(".title .badge")).to_have_text("paused")
    assert [step.name for step in console.call(host.steps, task.id)] == ["first"]
    console.button("Unpause").click()
    assert console.call(task.wait).status == "succeeded"


@dataclasses.dataclass
class Even:
    number: int

    def __post_init__(self):
        if self.number % 2:
            raise ValueError("it is odd")


def test_a_question_whose_answer_is_refused_after_loading_can_be_answered_again(page, console):
    @creche.task(resume=True)
    async def pick(ctx) -> Even:
        return await ctx.wait_signal("pick", Even, prompt="Which?")

    console.start(pick, settings=creche.Settings(unload_after=0.01))
    task = ask_and_open(console, pick())
    console.until("unloaded")
    page.get_by_label("number").fill("3")
    console.button("Send").click()
    console.until("signal_rejected")
    expect(page.locator(".outcome")).to_contain_text("It is open again")
    console.wait()
    page.get_by_label("number").fill("4")
    console.button("Send").click()
    assert console.call(task.result) == Even(4)
