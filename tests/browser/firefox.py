"""Drives a stock Firefox over WebDriver BiDi. Playwright needs its own build, or a newer one."""

import contextlib
import itertools
import json
import re
import subprocess

from websockets.sync.client import connect

#: Resolves to the centre of the first element that matches and has this text, once there is one.
FIND = """(selector, text) => new Promise((resolve, reject) => {
    const look = () => {
        const all = [...document.querySelectorAll(selector)];
        const found = all.find((element) => element.textContent.includes(text));
        if (!found) return;
        observer.disconnect();
        found.scrollIntoView({ block: "nearest" });
        const { x, y, width, height } = found.getBoundingClientRect();
        resolve(JSON.stringify([Math.round(x + width / 2), Math.round(y + height / 2)]));
    };
    const observer = new MutationObserver(look);
    const changes = { subtree: true, childList: true, attributes: true, characterData: true };
    observer.observe(document, changes);
    setTimeout(() => reject(`no ${selector} has ${text}: ${document.body.innerText}`), 30000);
    look();
})"""


class Firefox:
    def __init__(self, socket):
        self._socket, self._ids = socket, itertools.count()
        self._send("session.new", capabilities={})
        self._tab = self._send("browsingContext.getTree")["contexts"][0]["context"]

    def _send(self, method, **params):
        number = next(self._ids)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (reply := json.loads(self._socket.recv(60))).get("id") != number:
            pass
        assert reply["type"] == "success", reply
        return reply["result"]

    def go(self, url):
        self._send("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def find(self, selector, text=""):
        found = self._send(
            "script.callFunction",
            functionDeclaration=FIND,
            arguments=[{"type": "string", "value": value} for value in (selector, text)],
            target={"context": self._tab},
            awaitPromise=True,
        )
        assert found["type"] == "success", found["exceptionDetails"]["text"]
        return json.loads(found["result"]["value"])

    def click(self, selector, text=""):
        x, y = self.find(f"{selector}:not([aria-disabled])", text)
        presses = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._perform("pointer", [{"type": "pointerMove", "x": x, "y": y}, *presses])

    def type(self, text):
        keys = text.replace("\n", "\ue007")
        self._perform(
            "key", [{"type": way, "value": key} for key in keys for way in ("keyDown", "keyUp")]
        )

    def _perform(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self._send("input.performActions", context=self._tab, actions=[source])


@contextlib.contextmanager
def open_firefox(program, profile):
    profile.mkdir()
    command = [
        program,
        "--headless",
        "--profile",
        profile,
        "--remote-debugging-port=0",
        "about:blank",
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    ) as process:
        try:
            lines = (re.search(r"ws://127\.0\.0\.1:\d+", line) for line in process.stderr)
            with connect(f"{next(filter(None, lines))[0]}/session", proxy=None) as socket:
                yield Firefox(socket)
        finally:
            process.kill()
