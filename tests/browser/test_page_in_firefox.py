"""The main paths, in a second browser."""

import shutil

import pytest
from web_tools import ask, fail, family

from browser.console import TOKEN
from browser.firefox import open_firefox

FIREFOX = shutil.which("firefox")


@pytest.mark.skipif(FIREFOX is None, reason="firefox is not on PATH")
def test_an_operator_logs_in_answers_reads_retries_and_cancels(console, tmp_path):
    host = console.start()
    asker, root = console.spawn(ask("text"), "Reply"), console.spawn(family(2), "Root")
    failed = console.finish(fail("disk on fire"), "Index")
    console.until("waiting", 4)
    with open_firefox(FIREFOX, tmp_path / "profile") as firefox:
        firefox.go(f"{console.url}#task={asker.id}")
        firefox.click("#token")
        firefox.type(f"{TOKEN}\n")
        firefox.find(".facts")
        firefox.click("textarea")
        firefox.type("One\nTwo")
        firefox.click("button", "Send")
        assert console.call(asker.result) == repr(["One\nTwo"])

        firefox.click("a.task", "Root")
        firefox.click(".pane .tabs a", "Flow")
        firefox.find("a.lane", "1.1")
        firefox.click("button", "Cancel")
        firefox.click("dialog button", "Cancel the task")
        assert console.call(root.wait).status == "cancelled"

        firefox.click(".tile", "failed")
        firefox.find(".tile[aria-current]", "failed")
        firefox.click("a.task", "Index")
        firefox.find(".cause", "RuntimeError: disk on fire")
        firefox.click(".pane button", "Retry")
        firefox.click("dialog button", "Retry")
        firefox.find(".toast", "Retried as")
        assert console.call(host.get, failed.id).retried_as is not None
