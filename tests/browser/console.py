"""A host with its page mounted under a path of another app, and what an operator does to it."""

import functools

import trio
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount
from web_tools import TASKS, serving

import creche
from creche.integrations.web import create_app

TOKEN = "a+token/of=sixteen"
PREFIX = "/admin/tasks"
#: Counts the requests whose answers have not yet come whole.
COUNT_REQUESTS = """{
    const send = fetch;
    window.unanswered = 0;
    window.fetch = async (...given) => {
        unanswered++;
        try {
            const response = await send(...given);
            await response.clone().arrayBuffer();
            return response;
        } finally {
            unanswered--;
        }
    };
}"""


class Console:
    def __init__(self, portal, stack, state):
        self.portal, self.stack, self.state = portal, stack, state
        self.host = self.page = self.url = None
        #: The server gives no answer to a request whose address has this text, until `release`.
        self.stalled = None
        self._released = trio.Event()
        self._frozen = False

    def start(self, *tasks, **options):
        """Open a host that runs the shared tasks and these, and serve its page."""

        async def keep_open(*, task_status):
            async with creche.open_host(
                self.state, **{"tasks": [*TASKS, *tasks]} | options
            ) as host:
                task_status.started(host)
                await trio.sleep_forever()

        async def stalling(scope, receive, send):
            address = f"{scope.get('path')}?{scope.get('query_string', b'').decode()}"
            if self.stalled is not None and self.stalled in address:
                await self._released.wait()
            await app(scope, receive, send)

        closed, self.host = self.portal.start_task(keep_open)
        self.stack.callback(closed.result)
        self.stack.callback(self.portal.call, self.host.stop)
        app = Starlette(routes=[Mount(PREFIX, create_app(self.host, token=TOKEN))])
        server = self.portal.wrap_async_context_manager(serving(stalling))
        self.url = f"{self.stack.enter_context(server)}{PREFIX}/"
        self.stack.callback(self.release)
        return self.host

    def release(self):
        self.stalled, released, self._released = None, self._released, trio.Event()
        self.portal.call(released.set)

    def call(self, fn, *args, **options):
        return self.portal.call(functools.partial(fn, *args, **options))

    def spawn(self, call, label=None, **options):
        return self.call(lambda: self.host.session("chat").spawn(call, label=label, **options))

    def finish(self, call, label=None, **options):
        task = self.spawn(call, label, **options)
        self.call(task.wait)
        return task

    def until(self, kind, count=1):
        """Until the ledger has so many events of this kind."""

        async def watch(left):
            async for event in self.host.events():
                if not (left := left - (event.kind == kind)):
                    return

        self.call(watch, count)

    def open(self, **fields):
        """Load the page with its token, and these fields in its address."""
        fragment = "".join(f"&{name}={value}" for name, value in fields.items())
        self.page.goto(f"{self.url}#token={TOKEN}{fragment}")
        expect(self.page.locator(".connection")).to_have_text("live")
        self.settle()

    def settle(self):
        self.page.wait_for_function("() => !document.querySelector('.loading')")

    def wait(self, seconds=2):
        """Move the browser's clock on, so that the page polls and a new question takes answers."""
        self._hear_answers()
        self.page.clock.fast_forward(int(seconds * 1000))
        self._hear_answers()

    def _hear_answers(self):
        # An answer that came after a jump would seem slow, and earn a rest that never ends.
        if self._frozen and self.stalled is None:
            self.page.wait_for_function("() => unanswered === 0")

    def freeze(self):
        """From now on, the browser's time passes only in `wait`."""
        self.page.clock.pause_at(self.page.evaluate("() => Date.now()") / 1000 + 30)
        self._frozen = True
        self.wait(5)  # every feed is asked again, and its answer takes no time

    def row(self, title):
        return self.page.locator("a.task", has=self.page.get_by_text(title, exact=True))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def part(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def confirm(self, name):
        self.page.locator("dialog").get_by_role("button", name=name, exact=True).click()
