"""Short digests of a call's inputs, by which a replay recognises the call.

Only plain data counts: scalars, containers, records, and the names of functions. A client or a
socket is the same as any other. The cost is bounded, since a conversation grows at every turn:
a large input is known by its size and by what lies at its two ends.
"""

from __future__ import annotations

import collections
import contextlib
import datetime
import decimal
import enum
import functools
import hashlib
import itertools
import json
import operator
import pathlib
import types
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from creche.model.values.allowance import LARGE
from creche.model.values.annotations import compared_fields
from creche.model.values.json_text import MAX_DEPTH, as_utf8, parse

T = TypeVar("T")

#: The most values that are looked at in one input, and the most inputs that are told apart.
_VALUES, _INPUTS = 128, 16
#: Characters, from each end of a long text.
_TEXT = 8192
#: Up to this size, the order in which a set or a dict was filled makes no difference.
_SORTED = 256
#: A tag adds up to three levels to each of a value.
_ANY_DEPTH = 4 * MAX_DEPTH
_SORTED_JSON = json.JSONEncoder(sort_keys=True)
_SCALARS = (type(None), bool, float)
_LEAVES = frozenset({str, int, *_SCALARS})
_SEQUENCES, _SETS = (list, tuple), (set, frozenset)
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_TEXTUAL = (pathlib.PurePath, uuid.UUID, decimal.Decimal, *_TIMES)
_CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, type)


def of_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def of_json(text: str) -> str:
    """The digest of stored JSON, whatever the order of its keys. It is part of a child's name."""
    data = parse(text, "a stored value", max_depth=_ANY_DEPTH)
    # One call of C would hold the GIL throughout. The pieces join to the same text.
    pieces = _SORTED_JSON.iterencode(data) if len(text) >= LARGE else [_SORTED_JSON.encode(data)]
    return of_text("".join(pieces))


def of_inputs(inputs: Sequence[object], *, item: str = "") -> str:
    """A call's digest, in the form ``item|input.input.input``, with a hash for each input.

    ``item`` is the part of the call that no edit of the code changes, and may be empty.
    """
    if len(inputs) > _INPUTS:
        inputs = (*inputs[: _INPUTS - 1], inputs[_INPUTS - 1 :])
    return f"{item}|{'.'.join(map(of_value, inputs))}"


def item_of(digest: str) -> str:
    return digest.partition("|")[0]


def inputs_of(digest: str) -> str:
    return digest.partition("|")[2]


def likeness(one: str, other: str) -> int:
    """How many inputs two calls have in common."""
    pairs = zip(inputs_of(one).split("."), inputs_of(other).split("."), strict=False)
    return sum(mine == theirs for mine, theirs in pairs)


def parts_of(digest: str) -> Iterable[tuple[int, str]]:
    return enumerate(inputs_of(digest).split("."))


def sole_owners(calls: Iterable[tuple[T, str]]) -> dict[tuple[int, str], T]:
    """The call that has each input, by place and hash, for the inputs that only one call has."""
    owners = collections.defaultdict(list)
    for call, digest in calls:
        for part in parts_of(digest):
            owners[part].append(call)
    return {part: found[0] for part, found in owners.items() if len(found) == 1}


def members_of_sets(value: object) -> list[object]:
    """The members of the sets at or near the top of a value. Their order can differ on replay."""
    if type(value) in _LEAVES:
        return []
    near: list[Any] = [value, *_parts(value)]
    near += [inner for part in near[1:] if type(part) not in _LEAVES for inner in _parts(part)]
    sets = [cls for cls in set(map(type, near)) if issubclass(cls, _SETS)]
    return [member for part in near if type(part) in sets for member in part] if sets else []


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, dict):
        return list(itertools.islice(value.values(), _INPUTS))
    if isinstance(value, _SEQUENCES):
        return value[:_INPUTS]
    cls: type = type(value)
    return [getattr(value, name, None) for name in compared_fields(cls)[:_INPUTS]]


def call_inputs(fn: Callable[..., Any], args: Sequence[object]) -> list[object]:
    """A function's name, and then its arguments or, if it is given none, what it closes over.

    Beside arguments, a closure mostly holds state that the steps themselves change.
    """
    while isinstance(fn, functools.partial):
        args = (*fn.args, *args, *(fn.keywords[name] for name in sorted(fn.keywords)))
        fn = fn.func
    inputs: list[object] = [getattr(fn, "__name__", type(fn).__name__)]
    if args:
        for arg in args:
            # As when a lambda is handed to ``trio.to_thread.run_sync``.
            wraps_call = len(args) == 1 and isinstance(arg, types.FunctionType | functools.partial)
            inputs += call_inputs(arg, ()) if wraps_call else [arg]  # type: ignore[arg-type]
    elif isinstance(fn, types.FunctionType):
        inputs += (*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values())
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that is not yet bound
                inputs.append(cell.cell_contents)
    else:
        inputs.append(getattr(fn, "__self__", fn))
    return inputs


def of_value(value: object) -> str:
    """Hash a value breadth first, so that one large part does not crowd out the small ones.

    Each value in the queue is replaced by what it says of itself, and those inside it join the
    end. Short text and ``None`` stand for themselves, and nothing else is spelled as they are.
    """
    queue: list[Any] = [value]
    for index, part in enumerate(queue):
        cls: type = type(part)
        if (cls is str and len(part) <= _TEXT) or part is None:
            continue
        most = (_VALUES - len(queue)) // 2
        try:
            queue[index], inside = _opener(cls)(part, most)
            queue += inside
        except Exception:  # A value's own code may raise, and a thread may change it meanwhile.
            queue[index] = 0
    return hashlib.sha256(as_utf8(queue)).hexdigest()[:10]


#: Gives what a value says of itself, and up to so many of the values inside it.
_Opener = Callable[[Any, int], tuple[object, Sequence[object]]]


@functools.lru_cache(maxsize=1024)
def _opener(cls: type) -> _Opener:
    if cls is dict:
        return _open_dict
    for bases, opener in _OPENERS:
        if issubclass(cls, bases):
            return opener
    names = compared_fields(cls)
    get = operator.attrgetter(*names) if len(names) > 1 else None

    def open_record(value: Any, most: int) -> tuple[object, Sequence[object]]:
        try:
            if get and len(names) <= most:
                return 0, get(value)
        except AttributeError:
            pass
        return 0, [getattr(value, name, None) for name in names[:most]]

    return open_record


def _open_text(value: Any, most: int) -> tuple[object, Sequence[object]]:
    text = str.__str__(value)
    return text if len(text) <= _TEXT else (len(text), text[:_TEXT], text[-_TEXT:]), ()


def _open_dict(value: Any, most: int) -> tuple[object, Sequence[object]]:
    try:
        keys: Sequence[Any] = sorted(value) if len(value) <= _SORTED else _in_order(value)
    except TypeError:
        keys = _in_order(value)
    if 2 * len(keys) > most:
        keys = _ends(keys, most // 2)
    return -1 - len(value), [*keys, *map(value.__getitem__, keys)]


def _open_set(value: Any, most: int) -> tuple[object, Sequence[object]]:
    small = len(value) <= _SORTED and all(isinstance(part, str | int) for part in value)
    return ("set", len(value)), _ends(_in_order(value), most) if small else ()


def _says(word: Callable[[Any], object]) -> _Opener:
    return lambda value, _: ([word(value)], ())


_OPENERS: Sequence[tuple[Any, _Opener]] = (
    (str, _open_text),
    (_SEQUENCES, lambda value, most: (1 + len(value), _ends(value, most))),
    (_SCALARS, _says(repr)),
    (enum.Enum, _says(operator.attrgetter("name"))),
    (int, _says(hex)),
    ((bytes, bytearray), _says(lambda it: (len(it), it[:_TEXT].hex(), it[-_TEXT:].hex()))),
    (_TEXTUAL, _says(str)),
    (dict, lambda value, most: _open_dict(dict(itertools.islice(value.items(), _SORTED)), most)),
    (_SETS, _open_set),
    (_CALLABLES, _says(operator.attrgetter("__name__"))),
    (functools.partial, lambda it, most: (["partial"], [it.func, it.args, it.keywords][:most])),
)


def _in_order(values: Iterable[Any]) -> list[Any]:
    some = list(itertools.islice(values, _SORTED))
    with contextlib.suppress(TypeError):
        return sorted(some)
    return sorted(some, key=lambda part: repr(part) if isinstance(part, str | int) else "")


def _ends(values: Sequence[Any], most: int) -> Sequence[Any]:
    """Few, unless they are plain, so as to leave room to look inside them. The last come first."""
    if most > 6 and values and not isinstance(values[-1], (str, int, float)):
        most = 6
    if len(values) <= most:
        return values[::-1]
    return [*values[len(values) - most // 2 :][::-1], *values[: most // 2]]
