"""JSON text within the limits, and the errors that say where a value is wrong."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any, TypeVar

import msgspec

from creche.model.errors import InvalidInput
from creche.model.validation import MAX_BYTES as MAX_BYTES
from creche.model.values import allowance

T = TypeVar("T")
OnTag = Callable[[dict[str, Any]], Any]

MAX_DEPTH = 100


#: The key of a tag: an object that stands for a value which JSON has no type for.
TAG = "$creche"
# Tags count only in text that spells the key with this needless escape. No encoder writes it,
# and parsing loses it, so neither a value of format 1 nor JSON from outside can hold a tag.
TAG_MARK = '{"\\u0024creche":'
_MARKING = f'{{"{TAG}":'.encode(), TAG_MARK.encode()

KINDS: Mapping[type, str] = {
    NoneType: "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
CONTAINERS = frozenset({list, dict})
SCALARS = frozenset({NoneType, bool, int, float, str})
_OPENERS = {"n": "null", "t": "boolean", "f": "boolean", '"': "string", "[": "array", "{": "object"}

TOO_BIG = f"is larger than {MAX_BYTES >> 20} MiB as JSON; keep it in a file and pass the path"
TOO_DEEP = f"is nested deeper than {MAX_DEPTH} levels"
NOT_FINITE = "expected a finite number, got one that is NaN or infinite"
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")

#: What a class's own code may refuse a value with. A validator may call ``sys.exit``.
OWN_ERRORS = (Exception, SystemExit)


class Refusal(Exception):
    """What is wrong, and where. It never holds a value, which may be a secret."""

    def __init__(self, problem: str, path: str = "", key: Any = None) -> None:
        self.problem = problem
        self.path = path
        #: The first step of the path.
        self.key = key

    def under(self, key: object) -> Refusal:
        if isinstance(key, str):
            step = f".{key}" if key.isidentifier() and len(key) <= 40 else f"[{key[:40]!r}]"
        else:
            step = f"[{key}]" if type(key) is int else f"[a {name_of(type(key))}]"
        return Refusal(self.problem, step + self.path, key)


def explained(error: Refusal | RecursionError, subject: str) -> InvalidInput:
    if isinstance(error, RecursionError):
        return InvalidInput(f"{subject} {TOO_DEEP}, or than the stack has room for")
    return InvalidInput(f"{subject}{error.path and ' at $'}{error.path}: {error.problem}")


def name_of(annotation: Any) -> str:
    if annotation is NoneType:
        return "None"
    if isinstance(annotation, type):
        return annotation.__name__
    return re.sub(r"(?<![\w'])(?:(?:\w+|<locals>)\.)+(?=\w)", "", repr(annotation))


def mismatch(annotation: Any, value: object, detail: str = "") -> Refusal:
    return Refusal(f"expected {name_of(annotation)}, got {name_of(type(value))}{detail}")


def refused(annotation: Any, data: object, error: BaseException) -> Refusal:
    """For an error from a class's own code, whose message may quote the value."""
    return mismatch(annotation, data, f" that it refuses with {type(error).__name__}")


def built(annotation: Any, data: object, make: Callable[..., T], *args: Any) -> T:
    """Call a class's own code on data that it may refuse."""
    try:
        return make(*args)
    except (Refusal, RecursionError):
        raise
    except OWN_ERRORS as error:
        raise refused(annotation, data, error) from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise Refusal(NOT_FINITE)
    return number


to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
# The hook is Python, so that a thread which parses much gives up the GIL between objects.
_from_any_json = json.JSONDecoder(
    object_hook=lambda found: found, parse_float=_finite, parse_constant=_finite
).decode
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode
_decode_top = msgspec.json.Decoder(list[msgspec.Raw] | dict[str, msgspec.Raw]).decode


def key_text(key: Any) -> str:
    """A key as a JSON object holds it."""
    return str(key) if type(key) is str or type(key) is int else to_json(key)


def check_size(text: str, subject: str) -> None:
    """Refuse JSON text that takes more than ``MAX_BYTES`` as UTF-8."""
    if len(text) > MAX_BYTES // 4 and (
        len(text) > MAX_BYTES
        or (not text.isascii() and len(text.encode(errors="surrogatepass")) > MAX_BYTES)
    ):
        raise InvalidInput(f"{subject} {TOO_BIG}")


def as_utf8(data: Any) -> bytes:
    """Plain data, with no NaN or infinity, as compact JSON."""
    try:
        return _encode(data)
    except UnicodeEncodeError:  # Only surrogates fail, and Python escapes them just as JSON does.
        return to_json(data).encode(errors="backslashreplace")


def storable(data: Any, subject: str, *, tagged: bool = False) -> str:
    """Plain data as JSON text that can be stored. If it is ``tagged``, its tags are marked."""
    try:
        encoded = _encode(data)
    except UnicodeEncodeError:
        if _SURROGATE_PAIR.search(to_json(data)):
            raise InvalidInput(
                f"{subject} has a str with both halves of a surrogate pair, which JSON"
                " would join; decode it from UTF-16 first"
            ) from None
        encoded = as_utf8(data)
    if tagged:
        encoded = encoded.replace(*_MARKING)
    if len(encoded) > MAX_BYTES:
        raise InvalidInput(f"{subject} {TOO_BIG}")
    return encoded.decode()


def _in_pieces(text: Any, on_tag: OnTag | None, depth: int = MAX_DEPTH) -> Any:
    """Parse large text a piece at a time, since one call of C holds the GIL until it returns."""
    if len(text) < allowance.LARGE or not depth or memoryview(text)[0] not in b"[{":
        return _replaced(_decode(text), on_tag)
    pieces: Any = _decode_top(text)
    is_object = type(pieces) is dict
    for key, piece in pieces.items() if is_object else enumerate(pieces):
        pieces[key] = _in_pieces(piece, on_tag, depth - 1)
    return on_tag(pieces) if on_tag and is_object and TAG in pieces else pieces


def _from_json(text: str, on_tag: OnTag | None) -> Any:
    try:
        return _in_pieces(text if len(text) < allowance.LARGE else text.encode(), on_tag)
    except (UnicodeEncodeError, msgspec.DecodeError):  # Python reads a lone surrogate.
        return _replaced(_from_any_json(text), on_tag)


def _replaced(data: Any, on_tag: OnTag | None) -> Any:
    return replace_tags(data, on_tag) if on_tag and type(data) in CONTAINERS else data


def replace_tags(data: Any, on_tag: OnTag) -> Any:
    """Replace each tag in a list or a dict, in place and innermost first."""
    if type(data) is list:
        for index, part in enumerate(data):
            if type(part) in CONTAINERS:
                data[index] = replace_tags(part, on_tag)
        return data
    is_tag = TAG in data
    for key, part in data.items():
        # Most models have a "set", which holds only names.
        if type(part) in CONTAINERS and not (is_tag and key == "set"):
            data[key] = replace_tags(part, on_tag)
    return on_tag(data) if is_tag else data


def parse(
    text: str,
    subject: str,
    *,
    max_depth: int = MAX_DEPTH,
    on_tag: OnTag | None = None,
) -> Any:
    """The data in JSON text, within the limits. ``on_tag`` replaces each tag."""
    allowance.spend(len(text))
    check_size(text, subject)
    try:
        if on_tag and TAG_MARK in text:  # The writer has checked its depth, less the tags.
            return _from_json(text, on_tag)
        data = _from_json(text, None)
    except (Refusal, RecursionError) as error:
        raise explained(error, subject) from None
    except ValueError as error:
        raise InvalidInput(f"{subject} is not valid JSON: {error}") from None
    if type(data) not in CONTAINERS or text.count("[") + text.count("{") <= max_depth:
        return data
    level = [data]
    for _ in range(max_depth):
        level = [
            item
            for outer in level
            for item in (outer.values() if type(outer) is dict else outer)
            if type(item) in CONTAINERS
        ]
        if not level:
            return data
    raise InvalidInput(f"{subject} {TOO_DEEP}")


def json_kind(text: str) -> str:
    """Which of the kinds in ``Codec.kinds`` valid JSON text holds."""
    return _OPENERS.get(text.lstrip()[:1], "number")
