"""Links, the keyboard, small screens and text of any kind work as they do on other pages."""

import re

import pytest
from playwright.sync_api import expect
from web_tools import ask, fail, make_a_finding, say

from browser.console import TOKEN

PHONE = {"width": 390, "height": 844}
#: The elements that scroll sideways, or that reach past the right edge of the window.
TOO_WIDE = """() => [...document.querySelectorAll("html, main, .scroll, .card, header, .value")]
    .filter((e) => e.scrollWidth > e.clientWidth + 1
        || e.getBoundingClientRect().right > innerWidth)
    .map((e) => e.className || e.tagName)"""


def test_a_link_survives_entering_the_token(page, console):
    console.start()
    task = console.finish(say(), "Linked")
    page.goto(f"{console.url}#task={task.id}")
    page.get_by_label("Enter the token").fill("not the right token")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The server refused that token.")
    page.get_by_label("Enter the token").fill(f" {TOKEN} ")
    page.keyboard.press("Enter")
    expect(page.locator(".title h2")).to_have_text("Linked")


def test_a_link_opens_in_a_new_tab_with_the_token_in_no_address_or_lasting_store(page, console):
    console.start()
    console.finish(say(), "Linked")
    console.open()
    with page.context.expect_page() as opening:
        console.row("Linked").click(modifiers=["ControlOrMeta"])
    tab = opening.value
    expect(tab.locator(".title h2")).to_have_text("Linked")
    assert "token" not in page.url + tab.url + tab.content()
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    assert tab.evaluate("() => opener") is None


def test_filters_are_in_the_address_and_the_title_names_the_task(page, console):
    console.start()
    console.finish(fail("no"), "Nightly backup")
    console.finish(fail("no"), "Index")
    console.finish(say(), "Weekly backup")
    console.open()
    page.get_by_label("Status", exact=True).select_option("failures")
    page.get_by_label("Runtime").select_option("subagent")
    page.get_by_label("Search").fill("BACKUP")
    expect(page.locator("a.task .name")).to_have_text(["Nightly backup"])
    console.row("Nightly backup").click()
    expect(page).to_have_url(re.compile(r"#show=failures&runtime=subagent&q=BACKUP&task="))
    page.reload()
    expect(page).to_have_title("Nightly backup · creche")
    expect(page.get_by_label("Search")).to_have_value("BACKUP")
    expect(page.locator("a.task")).to_have_count(1)
    page.go_back()
    expect(page).to_have_title("Tasks · creche")


def test_approve_is_a_few_keys_from_its_row(page, console):
    console.start()
    for _ in range(5):
        console.finish(say())
    task = console.spawn(ask(), "Deploy")
    console.finish(say(), "Newest")
    console.until("waiting")
    console.open()
    console.row("Newest").focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(console.button("Approve")).to_be_visible()
    console.wait()
    for _ in range(4):
        if not console.button("Approve").evaluate("button => button.matches(':focus')"):
            page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".outcome")).to_contain_text("Approved")
    assert console.call(task.result) == "[True]"
    page.keyboard.press("Escape")
    expect(console.row("Deploy")).to_be_focused()


def test_a_new_task_takes_neither_the_focus_nor_a_click(page, console):
    console.start()
    console.finish(say(), "Mine")
    console.open()
    console.freeze()
    console.row("Mine").focus()
    console.finish(say(), "Second")
    console.wait()
    expect(page.locator("a.task .name")).to_have_text(["Second", "Mine"])
    expect(console.row("Mine")).to_be_focused()

    console.row("Mine").hover()
    page.mouse.down()
    console.finish(say(), "Third")
    console.wait(5)
    expect(page.locator(".fresh")).to_have_text("1 new task")
    page.mouse.up()
    expect(page.locator(".title h2")).to_have_text("Mine")
    console.wait(5)
    expect(page.locator("a.task .name")).to_have_text(["Third", "Second", "Mine"])


def test_a_row_that_is_held_in_place_stays_true(page, console):
    console.start()
    task = console.spawn(ask(), "Deploy")
    console.until("waiting")
    console.open(show="active")
    console.freeze()
    console.row("Deploy").hover()
    console.call(task.cancel)
    console.wait(2)
    expect(console.row("Deploy").locator(".badge")).to_have_text("cancelled")


def test_on_a_phone_the_chosen_task_fills_the_screen_and_its_field_is_wide(page, console):
    console.start()
    console.spawn(ask("text"), "Reply")
    console.until("waiting")
    page.set_viewport_size(PHONE)
    console.open()
    console.row("Reply").click()
    expect(page.locator(".title h2")).to_be_in_viewport(ratio=1)
    expect(console.button("Send")).to_be_in_viewport(ratio=1)
    assert page.get_by_label("Answer", exact=True).bounding_box()["width"] > 300
    page.locator("a.back").click()
    expect(console.row("Reply")).to_be_in_viewport()


@pytest.mark.parametrize("size", [PHONE, {"width": 1280, "height": 800}], ids=["phone", "desktop"])
def test_a_long_url_makes_nothing_scroll_sideways(page, console, size):
    url = "https://example.com/" + "a" * 170
    console.call(make_a_finding, console.start(), url)
    console.spawn(ask("text", 1, url), url)
    task = console.finish(fail(url), url, task=url)
    page.set_viewport_size(size)
    tabs = [{"task": task.id, "tab": tab} for tab in ("run", "flow", "history")]
    for fields in [{}, *tabs, {"view": "questions"}, {"view": "audit"}]:
        console.open(**fields)
        expect(page.locator("main")).to_contain_text(url)
        assert page.evaluate(TOO_WIDE) == [], fields


def test_markup_and_control_characters_are_shown_and_change_nothing_around_them(page, console):
    typed = '<img src=x onerror="alert(1)"><u>a\u202eb\u2067c\x1b[2Jd\U000e0041'
    shown = '<img src=x onerror="alert(1)"><u>a⟨U+202E⟩b⟨U+2067⟩c⟨U+001B⟩[2Jd⟨U+E0041⟩'
    console.start()
    console.open(task=console.finish(fail(typed), typed).id)
    expect(page.locator(".title h2")).to_have_text(shown)
    expect(page.locator(".cause")).to_have_text(f"RuntimeError: {shown}")
    expect(page).to_have_title(f"{shown} · creche")
    expect(page.locator("img, u")).to_have_count(0)
    assert not set(page.content()) & set("\u202e\u2067\x1b")


def test_right_to_left_text_is_laid_out_from_the_right(page, console):
    console.start()
    task = console.spawn(ask("bool", 1, "להמשיך?"), "مرحبا بالعالم!")
    console.until("waiting")
    console.open(task=task.id)
    for selector in ("a.task .name", "a.task .note", ".title h2", ".prompt"):
        expect(page.locator(selector)).to_have_css("direction", "rtl")
    expect(page.locator(".title .badge")).to_have_css("direction", "ltr")


def test_the_page_is_light_or_dark_as_the_browser_prefers(page, console):
    console.start()
    console.open()
    for scheme, colour in (("light", "rgb(245, 246, 248)"), ("dark", "rgb(14, 16, 20)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
