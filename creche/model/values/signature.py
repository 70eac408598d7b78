"""The arguments and results of functions, as JSON, by the functions' annotations."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from inspect import Parameter
from types import FunctionType, GenericAlias, MethodType
from typing import Any, get_args, get_origin

import attrs

from creche.model.errors import InvalidInput
from creche.model.values import tags
from creche.model.values.annotations import is_record, is_union, resolve
from creche.model.values.class_names import by_name
from creche.model.values.codec import Codec, codec_for, dump, plain_json
from creche.model.values.json_schema import Schema, Schemas, object_of
from creche.model.values.json_text import MAX_DEPTH, TAG_MARK, OnTag, check_size, parse

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)

# Weak on both sides: a codec holds its classes, whose methods may hold the function.
# codec_for's bounded cache keeps the codecs in use alive.
_result_codecs: weakref.WeakKeyDictionary[Any, weakref.ref[Codec[Any]]] = (
    weakref.WeakKeyDictionary()
)


def _underlying(fn: Any) -> Any:
    """The function, class or builtin whose annotations describe a call of ``fn``."""
    while True:
        if isinstance(fn, MethodType):
            fn = fn.__func__
        elif isinstance(fn, functools.partial):
            fn = fn.func
        elif isinstance(fn, FunctionType | type):
            return fn
        elif hasattr(fn, "__wrapped__"):
            fn = inspect.unwrap(fn)
        elif callable(fn) and isinstance(type(fn).__call__, FunctionType):
            return type(fn).__call__
        else:
            return fn


def _type_parameters(function: FunctionType) -> Iterator[Any]:
    """Those of ``class Store[T]`` around a method, outermost first, and then its own."""
    names: Mapping[str, Any] = function.__globals__
    for name in function.__qualname__.split(".")[:-1]:
        yield from getattr(names.get(name), "__type_params__", ())
        names = getattr(names.get(name), "__dict__", {})
    yield from getattr(function, "__type_params__", ())


def _resolve(annotation: Any, function: Any) -> Any:
    if annotation is Parameter.empty:
        return Any
    function = _underlying(inspect.unwrap(function))
    if not isinstance(function, FunctionType):
        return annotation
    local = {parameter.__name__: parameter for parameter in _type_parameters(function)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            local[name] = cell.cell_contents
    return resolve(annotation, function.__globals__, local)


def _awaited(annotation: Any) -> Any:
    if is_union(annotation):
        return functools.reduce(operator.or_, map(_awaited, get_args(annotation)))
    if (get_origin(annotation) or annotation) in (Awaitable, Coroutine):
        return (get_args(annotation) or (Any,))[-1]
    return annotation


def result_codec(fn: Callable[..., Any]) -> Codec[Any]:
    """The codec for what calling ``fn`` gives, once awaited.

    With no annotation, or one whose names are out of reach, the value carries its own types.
    """
    function = _underlying(fn)
    if not isinstance(function, FunctionType):
        return codec_for(function if is_record(function) else Any)
    if "return" not in function.__annotations__:
        return codec_for(Any)
    cached = _result_codecs.get(function)
    if cached and (codec := cached()):
        return codec
    try:
        annotation = _awaited(_resolve(function.__annotations__["return"], function))
    except InvalidInput:
        annotation = Any
    try:
        codec = codec_for(annotation, function.__module__)
    except InvalidInput as error:
        raise InvalidInput(f"the result of {function.__name__}: {error}") from None
    _result_codecs[function] = weakref.ref(codec)
    return codec


def _equal(a: Any, b: Any) -> bool:
    """Whether plain data is equal, where ``True`` is not 1."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(item, b[key]) for key, item in a.items())
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b)


def same_json(a: str, b: str) -> bool:
    """Like `Signature.same` where the function is not at hand, so that no default is known."""
    return a == b or _equal(plain_json(a), plain_json(b))


@attrs.frozen
class _Slot:
    """How one parameter is stored."""

    parameter: Parameter
    codec: Codec[Any]
    subject: str
    prefix: str  # its name, as the start of a member of a JSON object


class Signature:
    """Stores the arguments of a task's body, ``async def fn(ctx, ...)``, by parameter name.

    Annotations are resolved at first use, so they may name classes defined after the body.
    """

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._fn = fn
        self._name = name
        self._subject = f"the input of {name}"
        signature = inspect.signature(fn)
        parameters = list(signature.parameters.values())
        if not parameters or parameters[0].kind not in _POSITIONAL:
            raise InvalidInput(
                f"{name} must take the context as its first parameter: `async def {name}(ctx, ...)`"
            )
        del parameters[0]
        self._signature = signature.replace(parameters=parameters)
        self._positional = [p.name for p in parameters if p.kind in _POSITIONAL]
        self._keywords = {
            p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        self._required = {
            p.name
            for p in parameters
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }

    @functools.cached_property
    def result(self) -> Codec[Any]:
        """The codec for what the body returns."""
        return result_codec(self._fn)

    @functools.cached_property
    def _slots(self) -> Mapping[str, _Slot]:
        function = _underlying(self._fn)
        slots = {}
        for name, parameter in self._signature.parameters.items():
            subject = f"argument {name!r} of {self._name}"
            try:
                annotation = _resolve(parameter.annotation, function)
                if parameter.kind is Parameter.VAR_POSITIONAL:
                    annotation = GenericAlias(tuple, (annotation, ...))
                elif parameter.kind is Parameter.VAR_KEYWORD:
                    annotation = GenericAlias(dict, (str, annotation))
                codec = codec_for(annotation, function.__module__)
            except InvalidInput as error:
                raise InvalidInput(f"{subject}: {error}") from None
            slots[name] = _Slot(parameter, codec, subject, f"{dump(name, subject)}:")
        return slots

    @functools.cached_property
    def _classes(self) -> tuple[list[type], dict[str, type]]:
        classes = [cls for slot in self._slots.values() for cls in slot.codec.classes]
        return classes, by_name(classes)

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        # inspect's own bind is slow, so it is kept for variadic calls and for mistakes.
        given = dict(zip(self._positional, args, strict=False), **kwargs)
        if (
            len(given) == len(args) + len(kwargs)
            and self._keywords.issuperset(kwargs)
            and given.keys() >= self._required
        ):
            return given
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidInput(f"{self._name} was called wrongly: {error}") from None

    def encode(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
        """A JSON object of the arguments that were given, in the order of the parameters."""
        given = self._bind(args, kwargs)
        text = ""
        for name, slot in self._slots.items():
            if name in given:
                text += f",{slot.prefix}{slot.codec.encode(given[name], slot.subject)}"
        text = f"{{{text[1:]}}}"
        check_size(text, self._subject)
        return text

    def _parse(self, text: str, on_tag: OnTag | None = None) -> dict[str, Any]:
        if text == "{}":
            return {}
        # Each argument may be as deep as any other value.
        data = parse(text, self._subject, max_depth=MAX_DEPTH + 1, on_tag=on_tag)
        if not isinstance(data, dict):
            raise InvalidInput(f"{self._subject}: expected dict, got {type(data).__name__}")
        return data

    def decode(self, text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The ``args`` and ``kwargs`` that repeat a stored call, after the context."""
        data = self._parse(text, tags.Rebuilder(*self._classes).rebuild)
        for name in data:
            if name not in self._slots:
                raise InvalidInput(f"{self._name} has no parameter for the stored {name!r}")
        return self._arrange(data, "stored")

    def convert(self, arguments: Mapping[str, object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Like `decode`, for parsed JSON that comes from outside, as a model's tool call does."""
        data = self._parse(dump(arguments, self._subject))
        for name in data:
            if name not in self._slots:
                known = ", ".join(self._slots) or "none"
                raise InvalidInput(f"{self._name} has no parameter {name[:40]!r}; it takes {known}")
        return self._arrange(data, "given")

    def _arrange(
        self, data: Mapping[str, Any], source: str
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        slots = self._slots
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        skipped: list[str] = []  # positional parameters since the first that was not given
        for name, slot in slots.items():
            kind = slot.parameter.kind
            if name not in data:
                if name in self._required:
                    raise InvalidInput(f"{slot.subject} is required, but was not {source}")
                skipped.append(name)
                continue
            value = slot.codec.convert(data[name], slot.subject)
            if kind is Parameter.VAR_KEYWORD:
                if clash := value.keys() & self._keywords:
                    raise InvalidInput(f"{slot.subject} holds {min(clash)!r}, now a parameter")
                kwargs |= value
            elif name in self._keywords and (skipped or kind is Parameter.KEYWORD_ONLY):
                kwargs[name] = value
                skipped.append(name)
            else:
                if skipped:
                    args += [kwargs.pop(gap, slots[gap].parameter.default) for gap in skipped]
                    skipped.clear()
                args += value if kind is Parameter.VAR_POSITIONAL else [value]
        return tuple(args), kwargs

    def schema(self) -> Schema:
        """The JSON Schema of what `convert` takes. Defaults are left out: one may be a secret."""
        schemas = Schemas()
        properties = {name: schemas.of(slot.codec.place) for name, slot in self._slots.items()}
        required = [name for name in properties if name in self._required]
        return schemas.document(object_of(properties, required))

    def same(self, a: str, b: str) -> bool:
        """Whether two encodings mean the same call, with defaults filled in."""
        if a == b:
            return True
        # A call of format 1 has no tags, though the same call may have some now.
        on_tag = tags.comparable if TAG_MARK in a and TAG_MARK in b else tags.strip
        defaults = {}
        for name, slot in self._slots.items():
            # No argument can equal a default that cannot be stored, or Parameter.empty.
            with contextlib.suppress(InvalidInput):
                text = slot.codec.encode(slot.parameter.default, slot.subject)
                defaults[name] = parse(text, slot.subject, on_tag=on_tag)
        return _equal(defaults | self._parse(a, on_tag), defaults | self._parse(b, on_tag))
