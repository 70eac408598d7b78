"""Reading tags, which stand for what JSON and the annotation cannot tell between them.

A tag is an object such as ``{"$creche": "tuple", "value": [1, 2]}``. It names one of the types
listed here, or else a class, as ``module:Name``. Its ``value`` is what a person is shown, and
any other keys make the value exact. A dict that has the key ``$creche`` is written as a tag too.
"""

from __future__ import annotations

import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any
from zoneinfo import ZoneInfo

from creche.model.values import pydantic_models
from creche.model.values.annotations import init_keywords, is_namedtuple, record_fields
from creche.model.values.class_names import find_class
from creche.model.values.custom_types import own_form
from creche.model.values.json_text import OWN_ERRORS, TAG, OnTag, Refusal, key_text, name_of
from creche.model.values.scalars import TEXT_FORMS

Tag = dict[str, Any]


def _by_name(*classes: type) -> Mapping[str, type]:
    return {cls.__name__: cls for cls in classes}


ARRAYS = _by_name(tuple, set, frozenset, deque)
#: The value is an object, or else a list of pairs.
MAPPINGS = _by_name(dict, Counter, OrderedDict, defaultdict)
#: What a defaultdict may call.
FACTORIES = {**ARRAYS, **MAPPINGS, **_by_name(list, bool, int, float, str, bytes, Decimal)}


def strip(tag: Tag) -> Any:
    """A tag as plain JSON."""
    value = tag.get("value")
    if str(tag[TAG]) in MAPPINGS and type(value) is list:
        plain = {key_text(key): item for key, item in value}
        return plain if len(plain) == len(value) else value
    return value | tag["extra"] | value if "extra" in tag else value


def strip_but_nan(tag: Tag) -> Any:
    """Like `strip`, but NaN and the infinities stay numbers."""
    return float(tag["value"]) if tag[TAG] == "float" else strip(tag)


def comparable(tag: Tag) -> Tag:
    """A tag without its list of defaulted fields, which does not affect equality."""
    return {key: part for key, part in tag.items() if key not in ("set", "unnamed")}


class Rebuilder:
    """Turns the tags of one text into values.

    ``known`` are classes by their names in tags. Of the others, ``expected`` are tried first.
    """

    __slots__ = ("_builders", "_expected", "_known")

    def __init__(self, expected: Iterable[type], known: Mapping[str, type]) -> None:
        self._expected = expected
        self._known = known
        self._builders: dict[str, OnTag] = {}

    def rebuild(self, tag: Tag) -> Any:
        name = str(tag[TAG])
        try:
            if not (build := self._builders.get(name)):
                build = self._builders[name] = self._builder(name, tag)
            return build(tag)
        except (Refusal, RecursionError):
            raise
        except OWN_ERRORS as error:  # Its message may quote the value.
            cause = type(error).__name__
            raise Refusal(f"its {name[:200]!r} cannot be rebuilt, because of a {cause}") from None

    def _builder(self, name: str, first: Tag) -> OnTag:
        if ":" not in name:
            return functools.partial(_standard, name)
        try:
            cls = self._known.get(name) or find_class(name, self._expected)
        except Refusal:
            if (successor := pydantic_models.renamed(first, self._expected)) is None:
                raise
            cls = successor
        return _builder_of(cls)


@functools.lru_cache(maxsize=1024)
def _builder_of(cls: Any) -> OnTag:
    if form := own_form(cls):
        return lambda tag: form.load(tag["value"])
    if pydantic_models.is_model(cls):
        return pydantic_models.rebuilder(cls)
    if issubclass(cls, Enum):
        return lambda tag: cls(tag["value"])
    if is_namedtuple(cls):
        return lambda tag: cls(*tag["value"])
    return functools.partial(_record, cls, {field.name for field in record_fields(cls)})


def _standard(name: str, tag: Tag) -> Any:
    value = tag["value"]
    if form := TEXT_FORMS.get(name):
        scalar = form.read(value, form.cls)
        if "zone" in tag:
            scalar = scalar.replace(tzinfo=ZoneInfo(tag["zone"]))
        return scalar.replace(fold=1) if "fold" in tag else scalar
    if name == "float":
        return float(value)
    if name == "deque":
        return deque(value, tag.get("maxlen"))
    if name == "defaultdict":
        return defaultdict(FACTORIES[tag["factory"]] if "factory" in tag else None, value)
    return ARRAYS[name](value) if name in ARRAYS else MAPPINGS[name](dict(value))


def _record(cls: Any, names: set[str], tag: Tag) -> Any:
    fields = tag["value"]
    for name in tag.get("adapted", ()):
        fields[name] = pydantic_models.field_from_json(cls, name, fields[name])
    if fields.keys() == names and "init" not in tag:
        # Not through __init__, which may take other arguments, or convert a value twice.
        record = cls.__new__(cls)
    else:
        for name in fields.keys() - names:
            raise Refusal(f"{name_of(cls)} has no such field").under(name)
        record = cls(**{key: fields[n] for n, key in init_keywords(cls).items() if n in fields})
    for name, item in fields.items():
        object.__setattr__(record, name, item)
    if "attributes" in tag:
        vars(record).update(tag["attributes"])
    return record
