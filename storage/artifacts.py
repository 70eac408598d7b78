"""Each task's directory of files. A retry shares it, so a path in the journal stays good.

A directory cannot be deleted in a commit. So the commit that deletes its task lists it as
*discarded*, and a sweep deletes it and then the entry. A crash between the two leaves nothing.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

from creche.model.task import TaskRow
from creche.storage.db.ledger import ARTIFACTS, Ledger, Source
from creche.storage.db.transaction import Transaction


def _directory_of(ledger: Ledger, task: TaskRow) -> Path:
    return ledger.directory.absolute() / ARTIFACTS / task.first_id


def existing(ledger: Ledger, task: TaskRow) -> Path | None:
    path = _directory_of(ledger, task)
    return path if task.supervised and path.is_dir() else None


def make(ledger: Ledger, task: TaskRow) -> Path:
    path = _directory_of(ledger, task)
    for each in (path.parent, path):
        each.mkdir(mode=0o700, exist_ok=True)
    return path


def discard(tx: Transaction, names: Iterable[str]) -> None:
    for name in names:
        tx.append("INSERT INTO discarded VALUES (?) ON CONFLICT DO NOTHING", (name,))


def discarded(db: Source, after: str, limit: int) -> list[str]:
    query = "SELECT name FROM discarded WHERE name > ? ORDER BY name LIMIT ?"
    return [name for (name,) in db.execute(query, (after, limit))]


def delete(ledger: Ledger, names: Iterable[str]) -> dict[str, str]:
    """Gives those that could not be deleted, each with the reason. It blocks."""
    failures = {}
    for name in names:
        path = ledger.directory / ARTIFACTS / name
        try:
            # Another host may be deleting it too, so a file that is missing does not mean all are.
            while os.path.lexists(path):
                with contextlib.suppress(FileNotFoundError):
                    _delete(path)
        except (OSError, RecursionError) as error:
            failures[name] = f"cannot delete {path}: {error}"
    return failures


def _delete(path: Path) -> None:
    if not stat.S_ISDIR(path.lstat().st_mode):
        path.unlink()
        return
    # Tools such as Go's leave directories that are read-only.
    path.chmod(0o700)
    for parent, children, _ in os.walk(path):
        for child in (Path(parent, name) for name in children):
            if not child.is_symlink():
                child.chmod(0o700)
    shutil.rmtree(path)


def forget(tx: Transaction, names: list[str]) -> None:
    chosen = "name IN (SELECT value FROM json_each(?))"
    tx.write(f"DELETE FROM discarded WHERE {chosen}", (json.dumps(names),))
