import functools
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

import creche
from creche.testing.machine.virtual_time import VirtualEnvironment

STARTUP = str(Path(__file__).parent / "support" / "startup")
MEMORY = "/dev/shm"


def pytest_configure():
    """Set up the environment that xdist's workers and the tests' programs inherit."""
    if STARTUP not in (path := os.environ.get("PYTHONPATH", "")):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [path, STARTUP]))
    # Each commit is synced, which takes no time in memory. Only simulated tests cut the power.
    if "TMPDIR" not in os.environ and can_hold_the_tests(MEMORY):
        os.environ["TMPDIR"] = tempfile.tempdir = MEMORY


def can_hold_the_tests(folder):
    """A container's is often small, or may not hold programs."""
    return (
        os.access(folder, os.W_OK)
        and not os.statvfs(folder).f_flag & os.ST_NOEXEC
        and shutil.disk_usage(folder).free > 2**31
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the collector off the frameworks that the tests import, a million objects."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    """Temporal's tests go first, so that one worker has them all and starts the only server.

    They also wait a lot, which at the end of a run would leave the machine idle.
    """
    items.sort(key=lambda item: not item.path.name.startswith("test_temporal"))


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
async def machine(virtual_time):
    return VirtualEnvironment()


@pytest.fixture
def open_host(state, machine):
    """``creche.open_host`` on this test's directory, on virtual time."""
    return functools.partial(creche.open_host, state, environment=machine)


@pytest.fixture(autouse=True)
def no_terminal_size(monkeypatch):
    """A shell or xdist may have set these, and the command's tables follow them."""
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.delenv("LINES", raising=False)
