import types

import apsw
import pytest


@pytest.fixture
def work(monkeypatch):
    """Counts SQLite's steps in hundreds, on every connection that is opened from now on."""
    counter = types.SimpleNamespace(steps=0)

    def count():
        counter.steps += 1
        return False

    monkeypatch.setattr(apsw, "connection_hooks", [lambda db: db.set_progress_handler(count, 100)])
    return counter
