import contextlib

import pytest
from temporal_tools import Cluster, Server, hide_settings, needs_temporal


@pytest.fixture
def no_temporal_settings(monkeypatch, tmp_path):
    hide_settings(monkeypatch, tmp_path)


@pytest.fixture(scope="session")
def temporal_server():
    if needs_temporal.args[0]:
        pytest.skip(needs_temporal.kwargs["reason"])
    server = Server()
    server.start()
    yield server
    server.kill()


@pytest.fixture
def cluster(temporal_server, no_temporal_settings, tmp_path):
    with contextlib.closing(Cluster(temporal_server, tmp_path)) as cluster:
        yield cluster
