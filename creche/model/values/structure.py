"""Parsed JSON to values, strictly, by their annotations.

Each place of an annotation gets a *hook*: a function that takes data and gives a value, or raises
a `Refusal`, to which each enclosing hook adds its step of the path. Tags have been replaced by
then, so a hook may also meet a value that is built already. A union keeps the members that take
that kind of JSON, and that ``Literal`` field if they have one, and tries the narrowest first.
"""

from __future__ import annotations

import inspect
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Annotated, Any, Literal

import cattrs
from cattrs.gen import make_dict_structure_fn_from_attrs

from creche.model.errors import InvalidInput
from creche.model.values import pydantic_models
from creche.model.values.annotation_graph import ARRAYS, MAPPINGS, Form, Graph, Member, Place
from creche.model.values.annotations import attributes, init_keywords, is_namedtuple
from creche.model.values.json_text import (
    KINDS,
    OWN_ERRORS,
    SCALARS,
    Refusal,
    built,
    json_kind,
    key_text,
    mismatch,
    name_of,
    parse,
    refused,
)
from creche.model.values.scalars import text_form
from creche.model.values.tags import FACTORIES
from creche.model.values.unstructure import dump, field_getter

Hook = Callable[[Any], Any]
_ALL_KINDS = frozenset(KINDS.values())


def kinds_of(members: Iterable[Member]) -> frozenset[str]:
    """The kinds of JSON that any of these members reads."""
    kinds: set[str] = set()
    for member in members:
        if member.form is Form.ANY or getattr(member.cls, "__pydantic_root_model__", False):
            return _ALL_KINDS
        if member.form is Form.CUSTOM:
            kinds |= kinds_of(member.parts[0].members)
        elif member.form is Form.CHOICE:
            kinds |= {json_kind(dump(choice, name_of(member.cls))) for choice in member.choices}
        elif member.form is Form.SCALAR:
            kinds.add(next((KINDS[c] for c in member.cls.__mro__ if c in SCALARS), "string"))
        else:
            kinds.add("array" if member.form in (Form.ARRAY, Form.TUPLE) else "object")
    return frozenset(kinds)


def as_is(place: Place) -> frozenset[type]:
    """The classes of the data that a place takes unchanged."""
    if all(member.form is Form.ANY for member in place.members):
        return frozenset(KINDS)
    return SCALARS.intersection(m.cls for m in place.members if m.form is Form.SCALAR)


class Reader:
    """The hooks for one annotation. Each checks the kind of JSON, and stops at the first error."""

    def __init__(self, graph: Graph) -> None:
        self._hooks: dict[Member, Hook] = {}
        self._tried: dict[tuple[int, Place], tuple[object, Any]] = {}
        self._root = self._place(graph.root)

    def read(self, data: Any) -> Any:
        try:
            return self._root(data)
        finally:
            self._tried.clear()

    def _member(self, member: Member) -> Hook:
        if member not in self._hooks:
            # A type that contains itself meets this while its own hook is being made.
            self._hooks[member] = lambda data: self._hooks[member](data)
            self._hooks[member] = self._make(member)
        return self._hooks[member]

    def _make(self, member: Member) -> Hook:
        match member.form:
            case Form.ANY:
                return lambda data: data
            case Form.SCALAR:
                return _scalar(member.cls)
            case Form.CHOICE:
                return _choice(member)
            case Form.ARRAY | Form.TUPLE:
                return self._array(member)
            case Form.MAPPING:
                return self._mapping(member)
            case Form.TYPED_DICT:
                return self._typed_dict(member)
            case Form.RECORD:
                return self._record(member)
            case Form.MODEL:
                return _model(member)
        assert member.custom
        form, load = self._place(member.parts[0]), member.custom.load
        own = () if member.cls in KINDS else (member.cls,)
        return lambda data: data if type(data) in own else built(member.cls, data, load, form(data))

    def _part(self, key: Any, place: Place) -> Callable[[Any, Any], Any]:
        """A hook as cattrs calls it, which adds a step to the path of an error."""
        exact, hook = as_is(place), self._place(place)

        def read(data: Any, _: Any) -> Any:
            if type(data) in exact:
                return data
            try:
                return hook(data)
            except Refusal as refusal:
                raise refusal.under(key) from None

        return read

    def _record(self, member: Member) -> Hook:
        cls, names = member.cls, frozenset(member.parts)
        hooks = {name: self._part(name, place) for name, place in member.parts.items()}
        keywords = init_keywords(cls)
        late = [name for name in hooks if name not in keywords]
        fields_of = field_getter(cls)
        by_name = _positional(cls)[: len(keywords)] != list(keywords.values())
        # cattrs is given the fields with their hooks, since it cannot resolve every annotation.
        fields = {
            name: {
                "type": Annotated[Any, cattrs.override(struct_hook=hooks[name])],
                "alias": keyword,
                "kw_only": by_name,
            }
            for name, keyword in keywords.items()
        }
        from_all_fields = make_dict_structure_fn_from_attrs(
            attributes(fields),
            cls,
            cattrs.BaseConverter(detailed_validation=False),
            {variable.__name__: Any for variable in getattr(cls, "__parameters__", ())},
            _cattrs_use_linecache=False,
        )

        def from_some_fields(data: Any) -> Any:
            _check_fields(member, data)
            return cls(**{key: hooks[n](data[n], None) for n, key in keywords.items() if n in data})

        def read(data: Any) -> Any:
            if type(data) is not dict:
                if type(data) is not cls:
                    raise mismatch(member.annotation, data)
                data = fields_of(data)  # Its tag checked nothing.
            try:
                if data.keys() == names:
                    record = from_all_fields(data, cls)
                else:
                    record = from_some_fields(data)
            except (Refusal, RecursionError):
                raise
            except OWN_ERRORS as error:
                raise refused(cls, data, error) from None
            for name in late:  # cattrs would assign these, which a frozen class refuses.
                if name in data:
                    object.__setattr__(record, name, hooks[name](data[name], None))
            return record

        return read

    def _typed_dict(self, member: Member) -> Hook:
        hooks = {name: self._part(name, place) for name, place in member.parts.items()}

        def read(data: Any) -> Any:
            if type(data) is not dict:
                raise mismatch(member.annotation, data)
            if data.keys() != hooks.keys():
                _check_fields(member, data)
            return {name: hooks[name](item, None) for name, item in data.items()}

        return read

    def _items(self, place: Place) -> Callable[..., Any]:
        """Reads some items. The path of an error has the item's key, or else its index."""
        exact, hook = as_is(place), self._place(place)

        def read(items: Any, keys: Iterable[Any] = ()) -> Any:
            if exact and exact.issuperset(map(type, items)):
                return list(items)
            values: list[Any] = []
            try:
                for item in items:
                    values.append(hook(item))
            except Refusal as refusal:
                raise refusal.under(list(keys)[len(values)] if keys else len(values)) from None
            return values

        return read

    def _array(self, member: Member) -> Hook:
        annotation, cls = member.annotation, ARRAYS.get(member.cls, member.cls)
        make = (lambda values: cls(*values)) if is_namedtuple(cls) else cls
        sized = member.form is Form.TUPLE
        hooks = [self._part(index, place) for index, place in member.parts.items() if sized]
        exact = [as_is(place) for place in member.parts.values()]
        items = None if sized else self._items(member.parts[0])

        def read(data: Any) -> Any:
            if type(data) not in (list, cls):
                raise mismatch(annotation, data)
            if items:
                values = items(data)
            elif len(data) == len(exact) and all(map(operator.contains, exact, map(type, data))):
                values = data
            elif len(member.required) <= len(data) <= len(hooks):
                values = [hook(item, None) for hook, item in zip(hooks, data, strict=False)]
            else:
                raise mismatch(annotation, data, f" of length {len(data)}")
            if type(data) is deque:
                return deque(values, data.maxlen)
            return values if cls is list else built(annotation, data, make, values)

        return read

    def _mapping(self, member: Member) -> Hook:
        cls, keys, values = MAPPINGS[member.cls], member.parts[0], member.parts[1]
        key_type = name_of(keys.annotation)
        if (kinds := kinds_of(keys.members)) <= {"array", "object"}:
            raise InvalidInput(f"{key_type} cannot be stored as the key of a JSON object")
        exact_keys, key_hook, items = as_is(keys), self._place(keys), self._items(values)
        takes_text = "string" in kinds
        anything = cls is dict and all(m.form is Form.ANY for m in values.members)
        factory = values.members[0].cls if values.members[0].cls in FACTORIES.values() else None

        def read_key(key: Any) -> Any:
            if takes_text or type(key) is not str:
                try:
                    return key_hook(key)
                except Refusal:
                    pass
            try:
                data = parse(key, "a key", max_depth=0) if type(key) is str else ""
                # One spelling for each key, or "1" and " 1" would overwrite each other.
                if type(data) is not str and key_text(data) == key:
                    return key_hook(data)
            except (InvalidInput, Refusal):
                pass
            raise Refusal(f"expected {key_type} keys, got another {name_of(type(key))}")

        def read(data: Any) -> Any:
            if not isinstance(data, dict):
                raise mismatch(member.annotation, data)
            exact = exact_keys.issuperset(map(type, data))
            if exact and anything and type(data) is dict:
                return data
            pairs = zip(
                data if exact else map(read_key, data), items(data.values(), data), strict=True
            )
            mapping: dict[Any, Any] = built(member.annotation, data, dict, pairs)
            if len(mapping) != len(data):
                raise Refusal(f"expected distinct keys, got the same {key_type} twice")
            if cls is defaultdict:
                return defaultdict(getattr(data, "default_factory", factory), mapping)
            return mapping if cls is dict else cls(mapping)

        return read

    def _place(self, place: Place) -> Hook:
        if len(place.members) == 1:
            return self._member(place.members[0])
        exact, members = as_is(place), sorted(place.members, key=_precedence)
        hooks = {member: self._member(member) for member in members}
        by_class = {c: [m for m in members if kind in kinds_of([m])] for c, kind in KINDS.items()}
        field, by_literal = _discriminate(by_class[dict])
        # A value that is built already needs no conversion, if Any takes it.
        for_built = members[-1:] if place.open else members
        has_models = any(member.form is Form.MODEL for member in members)

        def first_fit(data: Any, candidates: list[Member]) -> Any:
            if has_models and type(data) is dict:  # A model may ignore keys that another takes.
                candidates = sorted(candidates, key=lambda member: _ignored(member, data))
            refusals = []
            for member in candidates:
                try:
                    return hooks[member](data)
                except Refusal as refusal:
                    refusals.append(refusal)
            deepest = max(refusals, key=lambda refusal: len(refusal.path), default=None)
            return deepest if deepest and deepest.path else mismatch(place.annotation, data)

        def read(data: Any) -> Any:
            cls = type(data)
            if cls in exact:
                return data
            candidates = by_class.get(cls, for_built)
            if by_literal and cls is dict and type(literal := data.get(field)) is str:
                candidates = by_literal.get(literal, candidates)
            if len(candidates) == 1:
                return hooks[candidates[0]](data)
            if cls is dict or cls is list:
                # Remembered, or recursive members would try each level twice per level above it.
                if (known := self._tried.get((id(data), place))) is None:
                    known = self._tried[id(data), place] = data, first_fit(data, candidates)
                result = known[1]
            else:
                result = first_fit(data, candidates)
            if isinstance(result, Refusal):
                raise Refusal(result.problem, result.path)
            return result

        return read


def _model(member: Member) -> Hook:
    origin, kinds = pydantic_models.origin_of(member.cls), kinds_of([member])

    def read(data: Any) -> Any:
        if isinstance(data, origin):
            return data
        if KINDS.get(type(data)) not in kinds:
            raise mismatch(member.annotation, data)
        return pydantic_models.validate(member.annotation, data)

    return read


def _positional(cls: type) -> list[str]:
    parameters = inspect.signature(cls).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def _check_fields(member: Member, data: dict[Any, Any]) -> None:
    for name in data:
        if name not in member.parts:
            raise Refusal(f"{name_of(member.cls)} has no such field").under(name)
    for name in member.required:
        if name not in data:
            wanted = name_of(member.parts[name].annotation)
            raise Refusal(f"expected {wanted}, got nothing").under(name)


def _precedence(member: Member) -> tuple[bool, bool, int, str]:
    """The narrowest first. Equal unions list their members in any order, so that cannot decide."""
    fields = getattr(member.cls, "__attrs_attrs__", getattr(member.cls, "__dataclass_fields__", ()))
    form = member.form
    return form is Form.ANY, form is Form.MAPPING, len(fields), name_of(member.annotation)


def _ignored(member: Member, data: dict[str, Any]) -> int:
    if pydantic_models.is_model(member.cls):
        return len(data.keys() - pydantic_models.layout_of(member.cls).names.keys())
    if member.form is Form.MODEL:
        return len(data.keys() - member.cls.__dataclass_fields__.keys())
    return 0 if member.form in (Form.RECORD, Form.TYPED_DICT) else len(data)


def _discriminate(members: list[Member]) -> tuple[str | None, dict[str, list[Member]]]:
    """A field that is a Literal in several members, and the members that take each string."""
    literals: dict[str, dict[Member, list[Any]]] = defaultdict(dict)
    for member in members:
        if member.form in (Form.RECORD, Form.TYPED_DICT):
            for name, place in member.parts.items():
                if all(m.form is Form.CHOICE and m.cls is Literal for m in place.members):
                    choices = [choice for m in place.members for choice in m.choices]
                    if all(type(choice) is str for choice in choices):
                        literals[name][member] = choices
    if not literals:
        return None, {}
    field, taken = max(literals.items(), key=lambda item: len(item[1]))
    words = {word for choices in taken.values() for word in choices}
    return field, {word: [m for m in members if word in taken.get(m, [word])] for word in words}


def _choice(member: Member) -> Hook:
    cls = member.cls
    by_text = {dump(choice, name_of(member.annotation)): choice for choice in member.choices}
    # With the class in the key, since True and 1.0 are equal to 1.
    forms = ((parse(text, "a choice"), choice) for text, choice in by_text.items())
    known = {(type(data), data): choice for data, choice in forms if type(data) in SCALARS}

    def read(data: Any) -> Any:
        if type(data) in SCALARS and (key := (type(data), data)) in known:
            return known[key]
        if cls is Literal:
            if any(type(data) is type(choice) and data == choice for choice in member.choices):
                return data
            raise mismatch(member.annotation, data, " that is none of these")
        try:
            choice = cls(data)  # Flags combine, and _missing_ may take more.
        except OWN_ERRORS:  # Its value may be stored as another type, as a tuple is.
            choice = by_text.get(dump(data, name_of(cls)))
        if choice is None or (type(data) in (bool, float, int) and not _fits(data, choice)):
            raise mismatch(cls, data, " that is none of its values")
        return choice

    return read


def _fits(number: float, choice: Enum) -> bool:
    if isinstance(number, bool) or isinstance(choice.value, bool):
        return number is choice.value
    return isinstance(number, int) or isinstance(choice.value, float)


def _scalar(cls: Any) -> Hook:
    form = text_form(cls)

    def read(data: Any) -> Any:
        if type(data) is str and form:
            value = built(cls, data, form.read, data, cls)
            if not isinstance(value, Decimal) or value.is_finite():
                return value
        elif type(data) is cls or (isinstance(data, PurePath) and isinstance(data, cls)):
            return data
        elif type(data) is int and issubclass(cls, float):
            return cls(data) if abs(data) <= 2**53 else data  # A larger one would be rounded.
        elif type(data) in SCALARS and issubclass(cls, type(data)) and cls is not bool:
            return built(cls, data, cls, data)
        raise mismatch(cls, data)

    return read
