"""Freeze a value as text, so that the witness can compare it with another in a later run."""

from __future__ import annotations

import datetime
import decimal
import enum
import functools
import hashlib
import pathlib
import uuid
from typing import Any

from creche.model.values.annotations import compared_fields
from creche.supervisors.definitions import Call

#: Characters of a snapshot that are kept as they are. A hash stands for the rest.
_SHOWN = 60
_DEPTH = 30
_PLAIN = (
    str,
    bytes,
    bytearray,
    float,
    type(None),
    enum.Enum,
    pathlib.PurePath,
    uuid.UUID,
    decimal.Decimal,
    datetime.date,
    datetime.time,
    datetime.timedelta,
)


def snapshot(value: object) -> str:
    """All of its plain data. Anything else, such as a client, is the same as any other."""
    try:
        text = _text(value, {})
    except Exception:  # a value's own code may raise
        return "?"
    if len(text) <= _SHOWN:
        return text
    whole = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return f"{text[:_SHOWN]}… ({whole[:12]})"


def _text(value: Any, around: dict[int, None]) -> str:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, int):
        return repr(value) if value.bit_length() < 1000 else hex(value)
    if id(value) in around or len(around) == _DEPTH:
        return "…"
    inner = functools.partial(_text, around={**around, id(value): None})
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inner, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(inner, value)))}}}"
    if isinstance(value, dict):
        return f"{{{', '.join(sorted(f'{inner(k)}: {inner(v)}' for k, v in value.items()))}}}"
    if isinstance(value, Call):
        return value.definition.name + inner([value.args, dict(value.kwargs)])
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    cls: type = type(value)
    fields = compared_fields(cls)
    return inner({name: getattr(value, name, None) for name in fields}) if fields else "?"
