"""A Temporal development server on loopback, with hosts and workers for it."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
import uuid

import pytest
import trio
from process_tools import PROGRAMS
from programs import temporal_app as app

import creche
from creche.integrations import temporal

needs_temporal = pytest.mark.skipif(
    not shutil.which("temporal"), reason="needs `temporal` on PATH: conda-forge's temporalio-cli"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, *options):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._options = options

    def start(self):
        argv = ["temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
        # By default a deletion waits, for up to a minute, until the server has caught up.
        argv += "--dynamic-config-value", "history.transferProcessorEnsureCloseBeforeDelete=false"
        self._process = subprocess.Popen(
            [*argv, "--port", str(self.port), *self._options],
            env=os.environ | {"GOGC": "400"},  # it collects garbage less often
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        assert any(self.address in line or "localhost" in line for line in self._process.stdout)

    def kill(self):
        with self._process:
            self._process.kill()

    def run(self, *argv):
        argv = ["temporal", *argv, "--address", self.address]
        return subprocess.run(argv, check=True, capture_output=True, text=True).stdout

    async def until(self, event, task_id, *options):
        show = "workflow", "show", "--workflow-id", f"creche-{task_id}", *options
        while True:
            with contextlib.suppress(subprocess.CalledProcessError):  # it has yet to be started
                if event in await trio.to_thread.run_sync(self.run, *show):
                    return
            await trio.sleep(0.2)

    async def until_gone(self, task_id):
        show = "workflow", "show", "--workflow-id", f"creche-{task_id}"
        while True:
            try:
                await trio.to_thread.run_sync(self.run, *show)
            except subprocess.CalledProcessError as error:
                assert "not found" in error.stderr  # noqa: PT017 - it ends the wait
                return
            await trio.sleep(0.2)


def hide_settings(monkeypatch, folder):
    """Keep a developer's own Temporal settings, and so their servers, out of the tests."""
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)
    (folder / "temporal.toml").touch()
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(folder / "temporal.toml"))


class Cluster:
    """A task queue of a test's own, and the hosts and workers on it."""

    def __init__(self, server, folder):
        self.server = server
        self.path = folder
        self.folder = str(folder)
        self.queue = uuid.uuid4().hex
        self.processes = {}

    def lane(self, worker_timeout=5, codec=None):
        return temporal.connect(
            self.server.address, queue=self.queue, worker_timeout=worker_timeout, codec=codec
        )

    @contextlib.asynccontextmanager
    async def host(self, tasks=app.TASKS, worker_timeout=5, codec=None, **options):
        with trio.fail_after(240):
            async with (
                self.lane(worker_timeout, codec) as far,
                creche.open_host(
                    self.path / "state", tasks=tasks, lanes={"far": far}, **options
                ) as host,
            ):
                yield host

    @contextlib.asynccontextmanager
    async def worker(self, tasks=app.TASKS, tracer=None, **options):
        async with (
            creche.open_runner(
                self.path / "worker", tasks=tasks, deps="deps", tracer=tracer
            ) as runner,
            trio.open_nursery() as nursery,
        ):
            serve = functools.partial(temporal.serve, queue=self.queue, **options)
            await nursery.start(serve, runner, self.server.address)
            yield runner
            nursery.cancel_scope.cancel()

    def launch(self, *argv):
        process = subprocess.Popen([sys.executable, *map(str, argv)], cwd=PROGRAMS)
        self.processes[process.pid] = process
        return process

    def launch_worker(self, *options):
        return self.launch(
            *("-m", "creche", "worker", "--state-dir", self.path / "workers"),
            *("--app", "temporal_app:app", "--temporal", self.server.address),
            *("--queue", self.queue, *options),
        )

    def noted(self, event):
        """The pid of the process that noted ``event``, for each time that one did."""
        log = self.path / "log"
        lines = log.read_text().splitlines() if log.exists() else []
        return [int(line.split()[1]) for line in lines if line.split()[0] == event]

    async def until(self, event, times=1):
        with trio.fail_after(60):
            while len(self.noted(event)) < times:  # noqa: ASYNC110 - another process writes it
                await trio.sleep(0.02)

    def open_gate(self):
        (self.path / "go").touch()

    def signal(self, number):
        for process in self.processes.values():
            process.send_signal(number)

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()


async def asked(host, prompt):
    """Wait until a task asks this, and give the question."""
    async for _ in host.events(after=0):
        for task in await host.list(status="running"):
            for question in await host.questions(task.task_id):
                if question.prompt == prompt:
                    return question
    raise AssertionError


async def waiting(host, *handles):
    """Wait until the ledger has progress from each task."""
    left = {handle.id for handle in handles}
    async for event in host.events():
        if event.kind == "progress":
            left.discard(event.task_id)
        if not left:
            return
