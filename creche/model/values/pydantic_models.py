"""pydantic's models. Nothing here imports pydantic before the program has.

A model is stored as its state, and put together again without validation. Only that is exact:
SDKs build replies that their own models would refuse, validators may change a value twice, and
pydantic's JSON drops a subclass's fields. JSON from outside is validated, as the model says.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from creche.model.values.json_text import OWN_ERRORS, Refusal, built, name_of, to_json


def is_model(cls: Any) -> bool:
    main = sys.modules.get("pydantic.main")
    return isinstance(cls, type) and getattr(main, "BaseModel", None) in cls.__mro__


def is_pydantics(cls: type) -> bool:
    """Whether it is a pydantic model, or a dataclass that follows pydantic's rules."""
    return hasattr(cls, "__pydantic_fields__") or (
        dataclasses.is_dataclass(cls) and cls.__module__.startswith("pydantic_")
    )


def origin_of(cls: Any) -> Any:
    """``Page`` for the model ``Page[int]``, and any other class itself."""
    return (is_model(cls) and cls.__pydantic_generic_metadata__["origin"]) or cls


class Layout(NamedTuple):
    #: For each field, its key in JSON.
    keys: Mapping[str, str]
    #: For each key, its field.
    names: Mapping[str, str]
    #: The keys that the model leaves out when it is shown.
    excluded: tuple[str, ...]
    fields: frozenset[str]
    #: Its fields are not simply shown by name: it has aliases, exclusions or a root.
    reshaped: bool
    takes_extras: bool


@functools.lru_cache(maxsize=1024)
def layout_of(cls: Any) -> Layout:
    if not cls.__pydantic_complete__:  # SDKs defer this until they first make an instance.
        cls.model_rebuild(raise_errors=False)
    fields = cls.model_fields
    keys = {name: field.alias or name for name, field in fields.items()}
    if len(set(keys.values())) < len(keys):  # One field's alias is another's name.
        keys = {name: name for name in fields}
    excluded = tuple(keys[name] for name, field in fields.items() if field.exclude)
    return Layout(
        keys,
        {key: name for name, key in keys.items()},
        excluded,
        frozenset(fields),
        bool(excluded or cls.__pydantic_root_model__ or list(keys) != list(keys.values())),
        cls.model_config.get("extra") == "allow",
    )


def classes_in(annotation: Any, seen: set[type]) -> None:
    """Add the classes that a model's fields name, at any depth."""
    if isinstance(annotation, type) and annotation not in seen:
        seen |= {annotation, origin_of(annotation)}
        for field in getattr(annotation, "__pydantic_fields__", {}).values():
            classes_in(field.annotation, seen)
    for argument in get_args(annotation):
        classes_in(argument, seen)


@functools.lru_cache(maxsize=256)
def _adapter(cls: Any, name: str | None = None) -> Any:
    """pydantic's own codec for a class, or for one of its fields."""
    from pydantic import TypeAdapter

    if name is None:
        return TypeAdapter(cls)
    field = cls.__pydantic_fields__[name]
    parts = (field.annotation, *field.metadata)
    annotation: Any = Annotated[parts] if field.metadata else field.annotation
    return TypeAdapter(annotation)


def fields_without_json(cls: Any) -> Iterator[tuple[str, Any]]:
    """The required fields whose class pydantic cannot write, or writes as asterisks."""
    from pydantic import PydanticUserError, SecretBytes, SecretStr

    for name, field in cls.model_fields.items() if is_model(cls) else ():
        kind = get_origin(field.annotation) or field.annotation
        if field.is_required() and kind in (SecretStr, SecretBytes, Callable):
            yield name, field.annotation
        elif field.is_required() and cls.model_config.get("arbitrary_types_allowed"):
            try:
                _adapter(cls, name)
            except PydanticUserError:
                yield name, field.annotation


def field_as_json(cls: Any, name: str, value: object) -> str | None:
    """pydantic's JSON for a field of a type that only it knows, as a URL is, if that is exact."""
    if not hasattr(cls, "__pydantic_fields__"):
        return None
    with contextlib.suppress(*OWN_ERRORS):
        adapter = _adapter(cls, name)
        text: str = adapter.dump_json(value, warnings=False).decode()
        if adapter.validate_json(text) == value:
            return text
    return None


def field_from_json(cls: Any, name: str, data: Any) -> Any:
    return _adapter(cls, name).validate_json(to_json(data))


def validate(cls: Any, data: Any) -> Any:
    from pydantic import ValidationError

    def attempt() -> Any:
        try:
            return _adapter(cls).validate_json(to_json(data))
        except ValidationError as error:
            first = error.errors()[0]  # Its message may quote the value.
        refusal = Refusal(f"{name_of(cls)} refuses it with the error {first['type']!r}")
        raise functools.reduce(Refusal.under, reversed(first["loc"]), refusal)

    return built(cls, data, attempt)


def renamed(tag: dict[str, Any], named: Iterable[type]) -> type | None:
    """Of the models that an annotation names, the only one that a stored state fits."""
    state = tag["value"] | tag.get("excluded", {}) if type(tag["value"]) is dict else {}

    def fits(cls: Any) -> bool:
        fields = {key: cls.model_fields[name] for key, name in layout_of(cls).names.items()}
        return state.keys() <= fields.keys() and all(
            not field.is_required()
            if key not in state
            else get_origin(field.annotation) is not Literal
            or state[key] in get_args(field.annotation)
            for key, field in fields.items()
        )

    # Page[int] is named with Page, and is the better of the two.
    ordered = sorted(filter(is_model, named), key=lambda cls: cls is not origin_of(cls))
    found = {origin_of(cls): cls for cls in ordered if fits(cls)}
    return found.popitem()[1] if len(found) == 1 and state and "unnamed" not in tag else None


def reshape(cls: Any, tag: dict[str, Any]) -> None:
    """Make a tag's value what the model shows of itself."""
    layout, fields = layout_of(cls), tag["value"]
    tag["value"] = {layout.keys[name]: item for name, item in fields.items()}
    if layout.excluded:
        tag["excluded"] = {key: tag["value"].pop(key) for key in layout.excluded}
    if cls.__pydantic_root_model__:
        tag["value"] = fields["root"]


def _fields_in(cls: Any, tag: dict[str, Any]) -> dict[str, Any]:
    """Undo `reshape`."""
    if cls.__pydantic_root_model__:
        return {"root": tag["value"]}
    names, shown = layout_of(cls).names, tag["value"] | tag.get("excluded", {})
    declared = {name: shown.pop(key) for key, name in names.items() if key in shown}
    return {**declared, **shown}


def rebuilder(cls: Any) -> Callable[[dict[str, Any]], Any]:
    """Makes the model whose state a tag holds. Its class may have gained fields since."""
    _, _, _, names, reshaped, takes_extras = layout_of(cls)
    is_root, has_private = cls.__pydantic_root_model__, bool(cls.__private_attributes__)
    # A model may be frozen, or validate what is assigned, so its slots are set directly.
    slots = vars(sys.modules["pydantic.main"].BaseModel)
    set_fields, set_given, set_extra, set_private = (
        slots[f"__{name}__"].__set__
        for name in ("dict", "pydantic_fields_set", "pydantic_extra", "pydantic_private")
    )

    def rebuild(tag: dict[str, Any]) -> Any:
        fields = _fields_in(cls, tag) if reshaped or "excluded" in tag else tag["value"]
        if "adapted" in tag:
            fields |= {name: field_from_json(cls, name, fields[name]) for name in tag["adapted"]}
        given, extra = set(tag.get("set", fields)), tag.get("extra", {})
        if fields.keys() != names or "init" in tag or is_root:
            model = _construct(cls, fields, extra)
            private = model.__pydantic_private__
        else:
            set_fields(model := object.__new__(cls), fields)
            private = {} if has_private else None
        set_given(model, given)
        if "private" in tag:
            private = (private or {}) | tag["private"]
        if not is_root:
            set_private(model, private)
            set_extra(model, extra if takes_extras else extra or None)
        elif private is not None:  # Its class hides the slot.
            object.__setattr__(model, "__pydantic_private__", private)
        if "attributes" in tag:
            vars(model).update(tag["attributes"])
        return model

    return rebuild


def _construct(cls: Any, fields: dict[str, Any], extra: dict[str, Any]) -> Any:
    """A model with its defaults and private attributes. A field may now be an extra, or was one."""
    layout = layout_of(cls)
    for name in fields.keys() - layout.keys.keys():
        if not layout.takes_extras:
            raise Refusal(f"{name_of(cls)} has no such field").under(name)
        extra[name] = fields.pop(name)
    for name in (extra.keys() & layout.keys.keys()) - fields.keys():
        fields[name] = extra.pop(name)
    model = cls.model_construct(**fields)
    vars(model).update(fields)
    for name in layout.keys.keys() - vars(model).keys():
        raise Refusal(f"{name_of(cls)} needs this field, which was not stored").under(name)
    return model


def json_schema(cls: Any, prefix: str) -> dict[str, Any]:
    """pydantic's schema of a model. Its references are to ``prefix`` and a name in ``$defs``."""
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def default_schema(self, schema: Any) -> Any:  # A default may be a secret.
            return self.generate_inner(schema["schema"])

        def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Any:
            return {}

    try:
        template = f"#/$defs/{prefix}{{model}}"
        return dict(_adapter(cls).json_schema(ref_template=template, schema_generator=Generator))
    except Exception:  # The model's own hooks take part. Validation has the last word.
        return {}
