"""A question as an elicitation form, and the filled form as its answer.

A form is flat, and its fields are booleans, numbers, texts and choices. A question that takes a
record gets a field for each of the record's, and any other gets one. What no field can hold is
typed as text, and read as ``creche answer`` reads it.
"""

import json
from collections.abc import Mapping
from typing import Any

import attrs

import creche
from creche.integrations.mcp.replies import Json

#: The name of the field of a question that takes no record.
_ONLY = "answer"
_KINDS = ("array", "boolean", "null", "number", "object", "string")
_BOUNDS = ("minimum", "maximum", "minLength", "maxLength")
_FORMATS = ("email", "uri", "date", "date-time")


@attrs.frozen
class _FormField:
    schema: Json
    #: What to read its text by. ``None`` if the client gives the value itself.
    typed_as: creche.Question | None
    #: The answer must have it, if only as null.
    needed: bool
    nullable: bool


class QuestionForm:
    def __init__(self, question: creche.Question) -> None:
        self._question = question
        schema, nullable = self._unwrap(question.schema)
        self._is_record = bool(schema.get("properties")) and not nullable
        if self._is_record:
            needed = schema.get("required", ())
            self._fields = {
                name: self._field(name, part, needed=name in needed)
                for name, part in schema["properties"].items()
            }
        elif schema.get("type") == "null":  # it waits only to be told to go on
            self._fields = {}
        else:
            self._fields = {_ONLY: self._field("Answer", question.schema, needed=True)}

    def schema(self) -> Json:
        fields = self._fields
        return {
            "type": "object",
            "properties": {name: field.schema for name, field in fields.items()},
            "required": [name for name, f in fields.items() if f.needed and not f.nullable],
        }

    def read(self, content: Mapping[str, object]) -> object:
        """The answer. Raises `InvalidInput`, though whether it fits is for ``answer`` to say."""
        values: Json = {}
        for name, field in self._fields.items():
            given = content.get(name)
            # A client may send a text field that was left alone as "".
            if given is None or given == "":
                if field.needed and not field.nullable:
                    raise creche.InvalidInput(f"the field {name!r} was left empty")
                if field.needed:
                    values[name] = None
            elif field.typed_as is not None and isinstance(given, str):
                values[name] = creche.parse_answer(given, field.typed_as)
            elif field.schema["type"] == "integer" and isinstance(given, float):
                values[name] = int(given) if given.is_integer() else given
            else:
                values[name] = given
        return values if self._is_record else values.get(_ONLY)

    def _field(self, name: str, whole: Any, *, needed: bool) -> _FormField:
        schema, nullable = self._unwrap(whole)
        kind = schema.get("type")
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        items = self._unwrap(schema.get("items"))[0].get("enum")
        defined = {"$defs": self._question.schema.get("$defs", {})}
        part = attrs.evolve(self._question, schema=schema | defined, kinds=_KINDS)
        shown: Json = {"title": name} | {k: schema[k] for k in ("description",) if k in schema}
        typed_as = None
        if choices:
            spelled = [c if isinstance(c, str) else json.dumps(c) for c in choices]
            shown |= {"type": "string", "enum": spelled}
            typed_as = None if spelled == choices else part
        elif kind in ("boolean", "integer", "number", "string"):
            shown |= {"type": kind} | {k: schema[k] for k in _BOUNDS if k in schema}
            if schema.get("format") in _FORMATS:
                shown["format"] = schema["format"]
        elif kind == "array" and items and all(isinstance(item, str) for item in items):
            shown |= {"type": "array", "items": {"type": "string", "enum": items}}
        else:
            hint = f"{shown.get('description', '')} Type {creche.answer_hint(part)}"
            shown |= {"type": "string", "description": hint.strip()}
            typed_as = part
        return _FormField(shown, typed_as, needed, nullable)

    def _unwrap(self, whole: Any) -> tuple[Json, bool]:
        """A schema without its reference or its "or null", and whether it had the latter."""
        schema = dict(whole) if isinstance(whole, Mapping) else {}
        members = schema.get("anyOf", ())
        others = [member for member in members if member != {"type": "null"}]
        if nullable := len(others) < len(members):
            del schema["anyOf"]
            schema = (others[0] if len(others) == 1 else {"anyOf": others}) | schema
        if (reference := schema.pop("$ref", None)) is not None:
            defined = self._question.schema.get("$defs", {})
            schema = defined.get(reference.rpartition("/")[2], {}) | schema
        return schema, nullable
