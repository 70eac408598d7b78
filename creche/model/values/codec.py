"""Values to and from JSON text, strictly, by their annotations. Start here.

To store a value, `Codec.encode` takes three steps:

1. It writes the value by its run-time class (``unstructure``). Where the annotation does not tell
   what the value is, as ``Any`` does not, the text has a *tag* that does (``tags``).
2. It reads that back by the annotation (``structure``), as a replay will.
3. It compares the two (``compare``), and refuses a value that would come back as something else.
   That is needless where the first two have only copied it, as they do plain JSON under ``Any``.

So only reading has rules about what fits. Both directions follow one graph of the annotation
(``annotation_graph``), and so do schemas (``json_schema``).

Stored text is valid JSON, and may be placed in a larger text as it is. Parsing it and writing
it again turns its tags into plain objects, which is what keeps them out of JSON from outside.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Generic, TypeVar

from creche.model.errors import InvalidInput
from creche.model.values import allowance, pydantic_models, tags
from creche.model.values.annotation_graph import Graph
from creche.model.values.annotations import hashable
from creche.model.values.class_names import by_name
from creche.model.values.compare import compare
from creche.model.values.json_schema import Schema, Schemas
from creche.model.values.json_text import (
    MAX_BYTES,
    MAX_DEPTH,
    SCALARS,
    TAG_MARK,
    Refusal,
    explained,
    json_kind,
    parse,
    replace_tags,
    storable,
)
from creche.model.values.structure import Reader, as_is, kinds_of
from creche.model.values.unstructure import Unstructurer, dump

__all__ = ["MAX_BYTES", "MAX_DEPTH", "dump", "json_kind"]  # beside what is defined here

T = TypeVar("T")


class Codec(Generic[T]):
    """Converts between JSON text and the values of one annotation.

    Every failure is an `InvalidInput`, which begins with the ``subject`` it was given, such as
    "the result of research". ``module`` names where forward references are looked up.
    """

    def __init__(self, annotation: Any, module: str = "builtins") -> None:
        graph = Graph(annotation, module)
        self._reader = Reader(graph)
        self.place = graph.root
        #: The kinds of JSON, as `json_kind` names them, that can be decoded.
        self.kinds = kinds_of(self.place.members)
        #: The classes that the annotation names, which a tag may mean wherever they are defined.
        self.classes: set[type] = set()
        for member in graph.members:
            pydantic_models.classes_in(member.cls, self.classes)
        self._by_name = by_name(self.classes)
        self._models = set(filter(pydantic_models.is_model, self.classes))
        # Scalars of these classes are stored as they are, so they need no reading back.
        self._as_is = SCALARS & as_is(self.place)

    def encode(self, value: T, subject: str) -> str:
        """Compact JSON that is valid UTF-8, and that `decode` turns into an equal value."""
        return self.round_trip(value, subject)[0]

    def round_trip(self, value: T, subject: str) -> tuple[str, T]:
        """The text that `encode` gives, and the value that `decode` makes of it."""
        plain: Any = value
        cls = type(plain)
        if cls in self._as_is:
            if cls is str:
                allowance.spend(len(plain))
                return storable(plain, subject), value
            if plain is None or -1e300 < plain < 1e300:
                return storable(plain, subject), value
        try:
            writer = Unstructurer(subject, self._models)
            data, text = writer.write(value, self.place)
            rebuild = tags.Rebuilder(self.classes, writer.classes).rebuild
            if writer.shared:
                data = parse(text, subject, on_tag=rebuild)
            elif writer.tagged:
                data = replace_tags(data, rebuild)
            back = self._reader.read(data)
            if not (writer.verbatim and back is data):
                compare(value, back, writer.views)
        except (Refusal, RecursionError) as error:
            raise explained(error, subject) from None
        return text, back

    def decode(self, text: str, subject: str) -> T:
        """The value in text that `encode` or `dump` gave. Text from outside needs `dump` first."""
        rebuilder = tags.Rebuilder(self.classes, self._by_name)
        return self.convert(parse(text, subject, on_tag=rebuilder.rebuild), subject)

    def receive(self, text: str, subject: str) -> tuple[str, T]:
        """Read what a sender stored with its own types. Also gives the text to `decode` on replay.

        The sender did not know this annotation. If it does not take the sender's types, as
        ``list[int]`` does not take a tuple, it is given the value as plain JSON.
        """
        if TAG_MARK in text:
            with contextlib.suppress(InvalidInput):
                return text, self.decode(text, subject)
            text = codec_for(Any).encode(parse(text, subject, on_tag=tags.strip_but_nan), subject)
        return text, self.decode(text, subject)

    def convert(self, data: Any, subject: str) -> T:
        """Like `decode`, for what `parse` gave. The value may share parts with ``data``."""
        try:
            value: T = data if type(data) in self._as_is else self._reader.read(data)
        except (Refusal, RecursionError) as error:
            raise explained(error, subject) from None
        return value

    def schema(self) -> Schema:
        """A self-contained JSON Schema of what `dump` gives for the values that are read."""
        return self._schema

    @functools.cached_property
    def _schema(self) -> Schema:
        schemas = Schemas()
        return schemas.document(schemas.of(self.place))


def plain_json(text: str) -> Any:
    """Stored text, a call's arguments included, as plain JSON data. No class is looked for."""
    return parse(text, "a stored value", max_depth=MAX_DEPTH + 1, on_tag=tags.strip)


def plain_text(text: str) -> str:
    """Like `plain_json`, as text."""
    return storable(plain_json(text), "a stored value") if TAG_MARK in text else text


@functools.lru_cache(maxsize=512)
def _cached_codec(annotation: Any, spelling: str, module: str) -> Codec[Any]:
    return Codec(annotation, module)


def codec_for(annotation: Any, module: str = "builtins") -> Codec[Any]:
    """The codec for an annotation, from a bounded cache."""
    if not hashable(annotation):  # Annotated's extras may be anything.
        return Codec(annotation, module)
    # Annotations that are spelled differently can be equal, as 1 and True are.
    spelling = "" if isinstance(annotation, type) else repr(annotation)
    return _cached_codec(annotation, spelling, module)


def is_storable(value: object) -> bool:
    """Whether a step with no annotation could return ``value``."""
    try:
        codec_for(Any).encode(value, "the value")
    except InvalidInput:
        return False
    return True
