"""What the codec needs to know about classes and annotations."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar, get_args, get_origin

import attrs

from creche.model.errors import InvalidInput


def is_record(cls: Any) -> bool:
    """Whether ``cls`` is an attrs class or a dataclass."""
    return isinstance(cls, type) and (attrs.has(cls) or dataclasses.is_dataclass(cls))


def record_fields(cls: type) -> tuple[Any, ...]:
    return attrs.fields(cls) if attrs.has(cls) else dataclasses.fields(cls)


@functools.lru_cache(maxsize=1024)
def compared_fields(cls: type) -> tuple[str, ...]:
    """The fields that count when two records or pydantic models are compared."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls) if field.compare)
    if attrs.has(cls):
        return tuple(field.name for field in attrs.fields(cls) if field.eq)
    return tuple(getattr(cls, "__pydantic_fields__", ()))


def is_namedtuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def init_keywords(cls: type) -> dict[str, str]:
    """For each field that a record's ``__init__`` takes, the keyword that it takes it by."""
    aliases = getattr(cls, "__pydantic_fields__", {})
    return {
        field.name: getattr(aliases.get(field.name, field), "alias", None) or field.name
        for field in record_fields(cls)
        if field.init
    }


def init_takes_fields(cls: type) -> bool:
    try:
        inspect.signature(cls.__init__).bind(cls, **dict.fromkeys(init_keywords(cls).values()))  # type: ignore[misc]
    except TypeError:
        return False
    return True


def attributes(options: Mapping[str, Mapping[str, Any]]) -> list[Any]:
    """What cattrs generates a hook from, given the options of ``attrs.field`` for each name."""
    fields = {name: attrs.field(**given) for name, given in options.items()}
    return list(attrs.fields(attrs.make_class("Fields", fields, init=False, repr=False, eq=False)))


def resolve(annotation: Any, module: dict[str, Any], local: Mapping[str, Any]) -> Any:
    """Evaluate an annotation's forward references."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, module, local, include_extras=True)["it"]
    except Exception as error:  # An annotation is any expression at all.
        raise InvalidInput(
            f"the annotation {annotation!r} cannot be resolved ({error}); define or import"
            " its names at the top level of the module, outside `if TYPE_CHECKING`"
        ) from None


def globals_of(module: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


def substitute(annotation: Any, bound: Mapping[Any, Any]) -> Any:
    if isinstance(annotation, TypeVar):
        return bound.get(annotation, Any)
    if get_origin(annotation) and (parameters := getattr(annotation, "__parameters__", ())):
        return annotation[tuple(bound.get(parameter, Any) for parameter in parameters)]
    return annotation


def _replace_self(annotation: Any, owner: Any) -> Any:
    if annotation is typing.Self:
        return owner
    args = tuple(_replace_self(arg, owner) for arg in get_args(annotation))
    if args == get_args(annotation):
        return annotation
    origin: Any = typing.Union if is_union(annotation) else get_origin(annotation)
    return origin[args if len(args) > 1 else args[0]]


def _bindings_of(annotation: Any) -> dict[Any, dict[Any, Any]]:
    """What the type variables stand for in a class, and in each of its generic bases."""
    cls = get_origin(annotation) or annotation
    bound = dict(zip(getattr(cls, "__parameters__", ()), get_args(annotation), strict=False))
    found = {cls: bound}
    for base in getattr(cls, "__dict__", {}).get("__orig_bases__", getattr(cls, "__bases__", ())):
        if get_origin(base) is not Generic:
            found |= _bindings_of(substitute(base, bound))
    return found


def hashable(annotation: Any) -> bool:
    try:
        hash(annotation)
    except TypeError:
        return False
    return True


def is_union(annotation: Any) -> bool:
    return get_origin(annotation) in (typing.Union, types.UnionType)


def is_typeddict(cls: Any) -> bool:
    # typing.is_typeddict does not know typing_extensions' TypedDict.
    return isinstance(cls, type) and hasattr(cls, "__required_keys__")


def own_annotations(cls: Any) -> Mapping[str, Any]:
    """The annotations in a class's own body, with the types given to ``attrs.field``."""
    if not isinstance(cls, type):
        return {}
    own = attrs.fields(cls) if "__attrs_attrs__" in vars(cls) else ()
    return {f.name: f.type for f in own if f.type and not f.inherited} | inspect.get_annotations(
        cls
    )


def has_default(field: Any) -> bool:
    if isinstance(field, dataclasses.Field):
        return not (field.default is field.default_factory is dataclasses.MISSING)
    return field.default is not attrs.NOTHING


def is_required(typeddict: Any, name: str) -> bool:
    # __required_keys__ does not see a qualifier in an annotation that is still a string.
    source = getattr(own_annotations(typeddict)[name], "__forward_arg__", "")
    if qualifier := re.search(r"(Not)?Required\[", source):
        return not qualifier[1]
    return name in typeddict.__required_keys__


def field_hints(annotation: Any, names: Iterable[str]) -> Iterator[tuple[str, Any, str]]:
    """The name, annotation and module of each field, resolved where it was written."""
    cls = get_origin(annotation) or annotation
    bindings = _bindings_of(annotation)
    # A TypedDict copies its bases' annotations, so there the oldest owner wrote it.
    lineage = (*reversed(bindings), cls) if is_typeddict(cls) else cls.__mro__
    for name in names:
        owner = next((base for base in lineage if name in own_annotations(base)), cls)
        module = globals_of(owner.__module__)
        local = {
            **{k: v for k, v in vars(owner).items() if isinstance(v, type) and k not in module},
            **{p.__name__: p for p in getattr(owner, "__type_params__", ())},
            owner.__name__: owner,
        }
        written = own_annotations(cls if is_typeddict(cls) else owner).get(name, Any)
        try:
            hint = substitute(resolve(written, module, local), bindings.get(owner, {}))
        except InvalidInput:  # Its names are local, or under TYPE_CHECKING.
            hint = Any
        yield name, _replace_self(hint, annotation), owner.__module__
