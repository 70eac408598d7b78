"""Values to JSON, by their run-time classes, with a tag wherever the annotation does not tell.

The writer walks a value and its annotation together. The first time that it meets a class at a
place, `_choose` makes a *plan*: which method writes it, with what tag, and where its parts go.
So ``(1, 2)`` is ``[1,2]`` under ``tuple[int, int]``, and a tag under ``Any``. The writer does not
ask whether a value fits its annotation. Reading it back does that.
"""

from __future__ import annotations

import functools
import json
import math
from collections import abc, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from types import NoneType
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import attrs
import cattrs
from cattrs.fns import identity
from cattrs.gen import make_dict_unstructure_fn_from_attrs

from creche.model.errors import InvalidInput
from creche.model.values import allowance, pydantic_models, tags
from creche.model.values.annotation_graph import Form, Graph, Member, Place
from creche.model.values.annotations import attributes, is_namedtuple, is_record, record_fields
from creche.model.values.class_names import class_name
from creche.model.values.compare import Views
from creche.model.values.custom_types import own_form
from creche.model.values.json_text import (
    MAX_BYTES,
    MAX_DEPTH,
    NOT_FINITE,
    SCALARS,
    TAG,
    TAG_MARK,
    TOO_BIG,
    TOO_DEEP,
    Refusal,
    built,
    explained,
    key_text,
    mismatch,
    name_of,
    parse,
    storable,
    to_json,
)
from creche.model.values.scalars import text_form

_OPEN = Graph(Any, "builtins").root
# Where `dump` writes, and where a value goes that its annotation has no member for.
_UNTYPED = Place(NoneType, ())
# Past this size a large part that is shared is walked once, or a value that doubles at each level
# would take seconds and gigabytes to reach the limit.
_REMEMBER_FROM, _LARGE = allowance.LARGE, 1024
_FIELD = len('"a":,')


@attrs.frozen
class _Plan:
    """How the values of one class are written at one place."""

    write: Callable[[Unstructurer, Any, _Plan, int], Any]
    #: The name in the tag, if it needs one.
    tag: str | None = None
    #: What turns the value into something simpler.
    simplify: Callable[[Any], Any] = identity
    #: The places of its parts, by name or index; of any other part; and of its keys.
    named: Mapping[Any, Place] = {}
    rest: Place = _OPEN
    keys: Place = _OPEN
    layout: Any = None  # a model's
    #: The least that each part adds to the text, beside its own length.
    overhead: int = 2


class Unstructurer:
    """Turns one value into JSON, and stops as soon as it must be past a limit."""

    def __init__(self, subject: str, named: Collection[type] = ()) -> None:
        self._subject = subject
        self._named = named  # the models that the annotation names
        self._size = 0  # never more than the text will take
        self._in_attribute = False
        # Each value is held here, so that its id is not reused.
        self._seen: dict[tuple[int, int, Place], tuple[object, Any, int]] = {}
        self._unstorable: dict[int, object] = {}
        #: The class that each name in a tag stands for.
        self.classes: dict[str, type] = {}
        self.views: Views = {}
        #: Whether the data has a tag, and whether it has one part in two places.
        self.tagged = self.shared = False
        #: Whether the value was all plain JSON and the states of models, which are only copied.
        self.verbatim = True

    def write(self, value: object, place: Place) -> tuple[Any, str]:
        """The data, which shares no container with the value, and its text."""
        data = self._write(value, place, 0)
        self._check_size()
        return data, storable(data, self._subject, tagged=self.tagged)

    def _check_size(self) -> None:
        allowance.spend(self._size)
        if self._size > MAX_BYTES:
            raise InvalidInput(f"{self._subject} {TOO_BIG}")

    def _write(self, value: Any, place: Place, depth: int) -> Any:
        plan = place.plans.get(type(value)) or _plan(place, type(value))
        if self._size < _REMEMBER_FROM:
            return plan.write(self, value, plan, depth)
        if seen := self._seen.get((id(value), depth, place)):
            self._size += seen[2]
            self.shared = True
            self._check_size()
            return seen[1]
        before = self._size
        data = plan.write(self, value, plan, depth)
        if self._size - before > _LARGE:
            self._check_size()
            self._seen[id(value), depth, place] = value, data, self._size - before
        return data

    def _fill(self, data: Any, pairs: Iterable[tuple[Any, Any]], plan: _Plan, depth: int) -> None:
        """Write the items of a fresh list or dict in place."""
        if depth >= MAX_DEPTH:
            raise InvalidInput(f"{self._subject} {TOO_DEEP}, or contains itself")
        self._size += plan.overhead * len(data)
        if self._size >= _REMEMBER_FROM:
            self._check_size()
        size = 0
        for key, item in pairs:
            # Most of the time goes here, so the common scalars take no call.
            if (cls := type(item)) is str:
                size += len(item)
            elif item is not None and (cls not in SCALARS or not -1e18 < item < 1e18):
                place = plan.named.get(key, plan.rest)
                try:
                    if (inner := place.plans.get(cls)) and self._size < _REMEMBER_FROM:
                        data[key] = inner.write(self, item, inner, depth + 1)
                    else:
                        data[key] = self._write(item, place, depth + 1)
                except Refusal as refusal:
                    raise refusal.under(key) from None
        self._size += size

    def _tag(self, name: str, value: Any, **more: Any) -> Any:
        self.tagged = True
        return {TAG: name, "value": value, **more}

    def _named_tag(self, cls: type, plan: _Plan, data: Any) -> Any:
        if plan.tag is None:
            return data
        self._size += len(plan.tag)
        if self.classes.setdefault(plan.tag, cls) is not cls:
            self.verbatim = False  # Two classes have one name.
        self.tagged = True
        return {TAG: plan.tag, "value": data}

    def _scalar(self, value: Any, plan: _Plan, depth: int) -> Any:
        self.verbatim &= plan.simplify is identity
        value = plan.simplify(value)
        if type(value) is str:
            self._size += len(value)
        elif type(value) is int:
            try:
                self._size += len(repr(value)) - 1
            except ValueError:
                raise Refusal("got an int with more digits than Python will read") from None
        elif type(value) is float and not math.isfinite(value):
            return self._tag("float", to_json(value))
        return value

    def _text(self, value: Any, plan: _Plan, depth: int) -> Any:
        text, self.verbatim = plan.simplify(value), False
        self._size += len(text)
        if type(value) is datetime or type(value) is time:
            more: dict[str, Any] = {"fold": 1} if value.fold else {}
            if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
                more["zone"] = value.tzinfo.key
            if more:
                return self._tag(type(value).__name__, text, **more)
        elif isinstance(value, Decimal) and not value.is_finite():
            return self._tag("Decimal", text)
        return self._tag(plan.tag, text) if plan.tag else text

    def _simplified(self, value: Any, plan: _Plan, depth: int) -> Any:
        """An enum's value, or what a program's own hook gives."""
        self.views[id(value)] = value, plan.simplify
        self.verbatim = False
        data = self._write(built(type(value), value, plan.simplify, value), plan.rest, depth)
        return self._named_tag(type(value), plan, data)

    def _list(self, value: Any, plan: _Plan, depth: int) -> Any:
        data = list(value)
        self._fill(data, enumerate(data), plan, depth)
        return data

    def _array(self, value: Any, plan: _Plan, depth: int) -> Any:
        data = self._list(value, plan, depth)
        self.verbatim = False
        if isinstance(value, set | frozenset):
            data.sort(key=to_json)
        if plan.simplify is list:
            self.views[id(value)] = value, list
        if isinstance(value, deque) and value.maxlen is not None:
            return self._tag("deque", data, maxlen=value.maxlen)
        return self._named_tag(type(value), plan, data)

    def _dict(self, value: Any, plan: _Plan, depth: int) -> Any:
        data = dict(value)
        self._fill(data, data.items(), plan, depth)
        for key in data:
            if type(key) is not str or key == TAG:
                return self._other_keys(data, plan, depth)
            self._size += len(key)
        return data

    def _other_keys(self, data: dict[Any, Any], plan: _Plan, depth: int) -> Any:
        self.verbatim = False
        keys = [self._write(key, plan.keys, depth + 1) for key in data]
        if plan.keys.open or TAG in keys or dict in map(type, keys):
            return self._tag("dict", list(map(list, zip(keys, data.values(), strict=True))))
        for key, written in zip(data, keys, strict=True):
            if type(written) not in SCALARS:
                raise Refusal(f"expected keys that can be stored as text, got {name_of(type(key))}")
        texts = list(map(key_text, keys))
        if len(set(texts)) != len(texts):
            raise Refusal("expected distinct keys, got two that are the same as JSON")
        return dict(zip(texts, data.values(), strict=True))

    def _mapping(self, value: Any, plan: _Plan, depth: int) -> Any:
        data, self.verbatim = self._dict(value, plan, depth), False
        if plan.tag != "defaultdict" or value.default_factory is None:
            return self._tag(plan.tag, data) if plan.tag else data
        if value.default_factory in tags.FACTORIES.values():
            return self._tag(plan.tag, data, factory=value.default_factory.__name__)
        if plan.simplify is dict:
            return data
        raise Refusal(
            "got a defaultdict whose factory cannot be stored; use a built-in class such as list"
            " or int, or annotate it as a dict"
        )

    def _record(self, value: Any, plan: _Plan, depth: int) -> Any:
        self.verbatim = False
        try:
            data = plan.simplify(value)
        except AttributeError:
            raise mismatch(type(value), value, " with a field that is not set") from None
        if not plan.tag:
            self._fill(data, data.items(), plan, depth)
            return data
        tag = self._state(type(value), data, plan, depth)
        if not (state := getattr(value, "__dict__", {})).keys() <= data.keys():
            self._attributes(tag, "attributes", _others(type(value), state, data), depth)
        if hasattr(value, "_attrs_cached_hash"):  # Only __init__ makes room for it.
            tag["init"] = True
        return tag

    def _state(self, cls: type, fields: dict[str, Any], plan: _Plan, depth: int) -> tags.Tag:
        """The tag of a record or a model. pydantic writes the fields that only it knows how to."""
        tag: tags.Tag = self._named_tag(cls, plan, fields)
        pairs = iter(fields.items())
        while True:
            try:
                self._fill(fields, pairs, plan, depth)
                return tag
            except Refusal as refusal:  # The iterator goes on from the next field.
                name = refusal.key
                if (text := pydantic_models.field_as_json(cls, name, fields[name])) is None:
                    raise
                fields[name] = self._write(json.loads(text), _OPEN, depth + 1)
                tag.setdefault("adapted", []).append(name)

    def _attributes(self, tag: tags.Tag, key: str, state: Mapping[str, Any], depth: int) -> None:
        """Keep what is not a field. If it cannot be stored, the class's own code makes it anew."""
        nested, self._in_attribute = self._in_attribute, True
        kept = {}
        for name, item in state.items():
            size = self._size
            try:
                if id(item) in self._unstorable:
                    raise Refusal("cannot be stored")
                kept[name] = self._write(item, _OPEN, depth + 1)
            except (Refusal, InvalidInput):
                if nested:  # Going on from here could walk a cycle by every path.
                    raise
                self._unstorable[id(item)] = item  # Many parts may have it, as they do a parent.
                self._size, tag["init"] = size, True
        self._in_attribute = nested
        if kept:
            tag[key] = kept

    def _model(self, value: Any, plan: _Plan, depth: int) -> Any:
        cls, layout, state = type(value), plan.layout, value.__dict__
        if only_fields := state.keys() == layout.fields:
            fields = state.copy()
        elif state.keys() > layout.fields:
            fields = {name: state[name] for name in layout.keys}
        else:
            raise mismatch(cls, value, " with a field that is not set")
        tag = self._state(cls, fields, plan, depth)
        if self._named and cls not in self._named:
            tag["unnamed"] = True
        if (given := value.__pydantic_fields_set__) != layout.fields:
            tag["set"] = sorted(given)
        if layout.reshaped:
            pydantic_models.reshape(cls, tag)
        if value.__pydantic_extra__:
            tag["extra"] = self._write(value.__pydantic_extra__, _OPEN, depth)
        if value.__pydantic_private__:
            self._attributes(tag, "private", value.__pydantic_private__, depth)
        if not only_fields:
            self._attributes(tag, "attributes", _others(cls, state, layout.keys), depth)
        return tag


def _others(cls: type, state: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """An instance's attributes, less its fields and what is only cached."""
    return {
        name: item
        for name, item in state.items()
        if name not in fields
        and not name.startswith(("__", "_attrs_"))
        and not isinstance(getattr(cls, name, None), functools.cached_property)
    }


@functools.lru_cache(maxsize=1024)
def field_getter(cls: type) -> Callable[[Any], dict[str, Any]]:
    as_it_is = Annotated[Any, cattrs.override(unstruct_hook=identity)]
    fields = {f.name: {"type": as_it_is, "alias": f.name} for f in record_fields(cls)}
    return make_dict_unstructure_fn_from_attrs(
        attributes(fields), cls, cattrs.BaseConverter(), _cattrs_use_linecache=False
    )


def _merged(places: list[Place]) -> Place:
    """The place of a part that several members of a union may have."""
    if len(places) > 1:
        return Place(NoneType, (member for place in places for member in place.members))
    return places[0] if places else _UNTYPED


def _parts(place: Place, members: list[Member]) -> dict[str, Any]:
    """Where the parts of a value go, if these members may read it."""
    if place.open:
        return {}
    named: dict[Any, list[Place]] = defaultdict(list)
    rest, keys = [], []
    for member in members:
        if member.form is Form.MAPPING:
            keys.append(member.parts[0])
            rest.append(member.parts[1])
        elif member.form is Form.ARRAY:
            rest.append(member.parts[0])
        else:
            for name, part in member.parts.items():
                named[name].append(part)
    return {
        "named": {name: _merged(places + rest) for name, places in named.items()},
        "rest": _merged(rest),
        "keys": _merged(keys),
    }


def _plan(place: Place, cls: type) -> _Plan:
    if len(place.plans) > 500:  # A program may make classes without end.
        place.plans.clear()
    plan = place.plans[cls] = _choose(place, cls)
    return plan


def _choose(place: Place, cls: Any) -> _Plan:
    def members(*forms: Form) -> list[Member]:
        return [member for member in place.members if member.form in forms]

    def standard(table: Mapping[str, type]) -> str | None:
        names = (base.__name__ for base in cls.__mro__ if base in table.values())
        return next(names, None) if place.open else None

    tag = class_name(cls) if place.open else None
    inner = _OPEN if place.open else _UNTYPED
    for member in members(Form.CUSTOM):
        assert member.custom
        if not isinstance(member.cls, type) or issubclass(cls, member.cls):
            return _Plan(Unstructurer._simplified, None, member.custom.dump, rest=member.parts[0])
    if custom := own_form(cls):
        return _Plan(Unstructurer._simplified, tag, custom.dump, rest=inner)
    if issubclass(cls, Enum):
        return _Plan(Unstructurer._simplified, tag, lambda choice: choice.value, rest=inner)
    if cls in SCALARS:
        return _Plan(Unstructurer._scalar)
    for base, simplify in ((str, str.__str__), (int, int), (float, float)):
        if issubclass(cls, base):
            return _Plan(Unstructurer._scalar, None, simplify)
    if form := text_form(cls):
        return _Plan(Unstructurer._text, form.cls.__name__ if place.open else None, form.write)
    if pydantic_models.is_model(cls):
        layout = pydantic_models.layout_of(cls)
        return _Plan(Unstructurer._model, class_name(cls), layout=layout, overhead=_FIELD)
    if is_record(cls):
        if pydantic_models.is_pydantics(cls):
            return _Plan(Unstructurer._record, class_name(cls), field_getter(cls), overhead=_FIELD)
        parts = _parts(place, [member for member in members(Form.RECORD) if member.cls is cls])
        return _Plan(Unstructurer._record, tag, field_getter(cls), overhead=_FIELD, **parts)
    if issubclass(cls, list | tuple | set | frozenset | deque):
        arrays = members(Form.ARRAY, Form.TUPLE)
        if cls is list:
            return _Plan(Unstructurer._list, **_parts(place, arrays))
        # Where the annotation allows both, a tuple may come back as a list.
        abstract = any(m.cls in (abc.Sequence, abc.Collection, abc.Iterable) for m in arrays)
        view: Any = list if abstract and issubclass(cls, tuple) else identity
        name = tag if is_namedtuple(cls) else standard(tags.ARRAYS)
        return _Plan(Unstructurer._array, name, view, **_parts(place, arrays))
    if issubclass(cls, Mapping):
        mappings = members(Form.MAPPING, Form.TYPED_DICT)
        parts, name = _parts(place, mappings), standard(tags.MAPPINGS)
        if issubclass(cls, defaultdict) and any(m.cls is defaultdict for m in mappings):
            return _Plan(Unstructurer._mapping, "defaultdict", **parts)
        if cls is dict:
            return _Plan(Unstructurer._dict, **parts)
        return _Plan(Unstructurer._mapping, None if name == "dict" else name, dict, **parts)
    raise Refusal(f"expected a value that can be stored as JSON, got {name_of(cls)}")


def dump(value: object, subject: str) -> str:
    """A value as plain JSON, with no tags. It cannot name a class, whoever made it."""
    try:
        text = Unstructurer(subject).write(value, _UNTYPED)[1]
    except (Refusal, RecursionError) as error:
        raise explained(error, subject) from None
    if TAG_MARK not in text:
        return text
    return storable(parse(text, subject, on_tag=_finite_and_plain), subject)


def _finite_and_plain(tag: tags.Tag) -> Any:
    if tag[TAG] in ("float", "Decimal"):
        raise Refusal(NOT_FINITE)
    return tags.strip(tag)
