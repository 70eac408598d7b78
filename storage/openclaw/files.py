"""Read OpenClaw's files without touching them.

Even a read-only connection makes or writes sidecars beside a database, and an immutable one
overlooks what is still in the WAL. So SQLite is only ever shown a copy.

A file is judged by the tables that are read. Its ``user_version`` rises with a change to any of
OpenClaw's tables, so it says nothing about these.
"""

from __future__ import annotations

import contextlib
import hashlib
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import apsw

from creche.model.errors import InvalidInput, StorageError
from creche.model.openclaw_rows import TABLES, Row

_SHARED = "openclaw.sqlite"
_FILES = (f"state/{_SHARED}", _SHARED, "tasks/runs.sqlite", "flows/registry.sqlite")
_PARTS = ("", "-wal", "-journal")
_COPIES = 20


class Store(NamedTuple):
    """The rows of one file."""

    path: Path
    #: It is one of the two files that earlier releases kept.
    legacy: bool
    #: The columns that hold something and are not read, each as ``table.column``.
    unknown: list[str]
    tasks: list[Row]
    deliveries: list[Row]
    flows: list[Row]


def read(state_dir: Path) -> list[Store]:
    """Whichever of its layouts are in ``state_dir``, the present one first."""
    try:
        candidates = [state_dir, *(state_dir / name for name in _FILES)]
        stores = [_read(path) for path in candidates if path.is_file()]
    except OSError as error:
        raise StorageError(f"cannot read OpenClaw's state in {state_dir}: {error}") from error
    if not any(stores):
        raise InvalidInput(
            f"{state_dir} has no OpenClaw tasks or flows; name the directory that holds "
            f"state/{_SHARED} or tasks/runs.sqlite, which is usually ~/.openclaw"
        )
    return [store for store in stores if store]


def _read(path: Path) -> Store | None:
    with tempfile.TemporaryDirectory(prefix="creche-import-") as scratch:
        copy = Path(scratch, _SHARED)
        _copy(path.resolve(), copy)
        try:
            with contextlib.closing(apsw.Connection(str(copy))) as db:
                tables = {name: _rows(db, name, path) for name in TABLES}
        except apsw.Error as error:
            raise StorageError(f"cannot read {path}: {error}") from error
    if all(rows is None for rows in tables.values()):
        return None
    unknown = {
        f"{name}.{column}"
        for name, rows in tables.items()
        for row in rows or ()
        for column in row.keys() - {*TABLES[name].needed, *TABLES[name].optional}
        if row[column] is not None
    }
    found = (rows or [] for rows in tables.values())
    return Store(path, path.name != _SHARED, sorted(unknown), *found)


def _copy(source: Path, copy: Path) -> None:
    """Copy a database and its log as they were at one moment, though it may be in use."""
    for _ in range(_COPIES):
        for part in _PARTS:
            Path(f"{copy}{part}").unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(f"{source}{part}", f"{copy}{part}")
        if all(_digest(f"{source}{part}") == _digest(f"{copy}{part}") for part in _PARTS):
            return
    raise StorageError(f"{source} keeps changing; stop OpenClaw, and import again")


def _digest(path: str) -> bytes | None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return None


def _rows(db: apsw.Connection, table: str, path: Path) -> list[Row] | None:
    described = db.execute("SELECT name FROM pragma_table_info(?)", (table,))
    names = [name for (name,) in described if name.isidentifier()]
    if not names:
        return None
    if missing := [name for name in TABLES[table].needed if name not in names]:
        raise InvalidInput(
            f"the table {table} in {path} lacks {', '.join(missing)}; creche reads the task tables "
            "of OpenClaw up to 2026.9.6, so a later release may need a later creche"
        )
    # As bytes, because one text that is not UTF-8 would otherwise end the query.
    columns = ", ".join(
        f"""iif(typeof("{name}") = 'text', CAST("{name}" AS BLOB), "{name}")""" for name in names
    )
    return [
        dict(zip(names, map(_decoded, row), strict=True))
        for row in db.execute(f"SELECT {columns} FROM {table}")
    ]


def _decoded(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
