import functools
import gc

import pytest

import creche
from creche.testing.machine.virtual_time import VirtualEnvironment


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
