"""Read an answer as a person types it, by the JSON Schema of its question.

This only chooses a JSON value. Whether that fits is for ``answer`` to say.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from creche.model.errors import InvalidInput
from creche.model.text import clip
from creche.model.values.json_text import parse
from creche.model.waits import Question

_TRUTH = {
    **dict.fromkeys(("yes", "y", "true"), True),
    **dict.fromkeys(("no", "n", "false"), False),
}
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_HINTS = {
    "boolean": "yes|no",
    "integer": "INTEGER",
    "number": "NUMBER",
    "string": "TEXT",
    "array": "JSON-ARRAY",
    "object": "JSON-OBJECT",
    "null": "null",
}
_ANY = frozenset(_HINTS) - {"integer"}


class _Takes(NamedTuple):
    #: The values of its enums and literals.
    choices: list[Any]
    #: The JSON types of which it takes other values too.
    kinds: set[str]


def answer_hint(question: Question) -> str:
    """What to type, as in ``yes|no``."""
    choices, kinds = _takes(question)
    if not choices and kinds == {"null"}:
        return "yes"
    if kinds >= _ANY:
        return "yes|no|TEXT|JSON"
    return clip(
        "|".join([*map(_spelling, choices), *(_HINTS[k] for k in _HINTS if k in kinds)]), 200
    )


def parse_answer(typed: str, question: Question) -> object:
    """The value that a person means by ``typed``. Raises `InvalidInput` if there is none."""
    choices, kinds = _takes(question)
    word = typed.strip()
    folded = word.casefold()
    exact = [choice for choice in choices if _spelling(choice) == word]
    if found := exact or [c for c in choices if _spelling(c).casefold() == folded]:
        if len(found) > 1:
            rivals = " or ".join(map(json.dumps, found))
            raise InvalidInput(f"the answer could be {rivals}; type the one that you mean")
        return found[0]
    takes_text = "string" in kinds
    if folded in _TRUTH:
        truth = _TRUTH[folded]
        if "boolean" in kinds or any(choice is truth for choice in choices):
            return truth
        if truth and kinds == {"null"} and not choices:  # it waits only to be told to go on
            return None
    if "null" in kinds and (word == "null" or (not takes_text and folded in ("null", "none"))):
        return None
    # If the question takes text too, only strict JSON is a number: "007" and "+44" stay text.
    if kinds & {"integer", "number"} and (_JSON_NUMBER if takes_text else _NUMBER).fullmatch(word):
        number = Decimal(word)
        whole = number == number.to_integral_value()
        as_integer = word.lstrip("+-").isdigit() or (whole and "number" not in kinds)
        if not as_integer and math.isinf(number):
            raise InvalidInput("the answer is too large a number")
        return int(number) if as_integer else float(number)
    # Quotes are needed only to say "this is text" where it could be something else.
    opens = {"{": "object", "[": "array", '"': "string"}.get(word[:1])
    if opens in kinds and not kinds <= {"string", "null"}:
        return parse(word, "the answer")
    if takes_text:
        return typed
    raise InvalidInput(f"question {question.short_id} takes {answer_hint(question)}")


def _spelling(choice: object) -> str:
    return choice if isinstance(choice, str) else json.dumps(choice)


def _takes(question: Question) -> _Takes:
    choices: dict[str, Any] = {}
    kinds: set[str] = set()
    for branch in _branches(question.schema, question.schema, set()):
        if "enum" in branch or "const" in branch:
            values = branch["enum"] if "enum" in branch else [branch["const"]]
            choices.update((json.dumps(value), value) for value in values)
        else:
            named = branch.get("type", question.kinds)
            kinds.update([named] if isinstance(named, str) else named)
    return _Takes([*choices.values()], kinds)


def _branches(
    schema: Mapping[str, Any], root: Mapping[str, Any], followed: set[str]
) -> Iterator[Mapping[str, Any]]:
    """The alternatives of a schema, through its unions and references."""
    if (reference := schema.get("$ref")) is not None:
        if reference not in followed:
            followed.add(reference)
            target = root.get("$defs", {}).get(reference.rpartition("/")[2], {})
            yield from _branches(target, root, followed)
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        for member in members:
            yield from _branches(member, root, followed)
    else:
        yield schema
