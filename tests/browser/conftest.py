import contextlib
import shutil

import anyio.from_thread
import pytest
from playwright.sync_api import expect, sync_playwright

from browser.console import COUNT_REQUESTS, Console

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def chromium():
    # The shell opens a tab for a third of the work.
    if (path := shutil.which("chromium-headless-shell") or shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def console(state):
    """Playwright needs this thread, so the host and the server have another."""
    with anyio.from_thread.start_blocking_portal("trio") as portal, contextlib.ExitStack() as stack:
        yield Console(portal, stack, state)


@pytest.fixture
def page(chromium, console):
    """A tab with a clock that a test can move. It must raise nothing and break no policy."""
    context, errors = chromium.new_context(locale="en-US"), []
    context.on("weberror", lambda raised: errors.append(raised.error.stack))
    context.on("console", lambda said: "Policy" in said.text and errors.append(said.text))
    context.clock.install()
    context.add_init_script(COUNT_REQUESTS)
    console.page = context.new_page()
    yield console.page
    context.close()
    assert not errors
