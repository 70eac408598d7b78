import contextlib
import functools
import json

import jsonschema
import pytest
from temporal_tools import Cluster, Server, hide_settings, needs_temporal


@pytest.fixture(scope="session", autouse=True)
def each_schema_checked_once():
    """Each MCP client checks the tools' schemas anew, which is half the cost of a short test."""
    validator = jsonschema.Draft202012Validator
    check = validator.check_schema
    once = functools.cache(lambda text: check(json.loads(text)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(validator, "check_schema", lambda schema: once(json.dumps(schema)))
        yield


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
