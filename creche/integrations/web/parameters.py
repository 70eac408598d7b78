"""What a request names: the fields of its query or of its body, all of them text."""

import json
import re
from collections.abc import Mapping

import creche


class Parameters:
    def __init__(self, fields: Mapping[str, str]) -> None:
        self._fields = fields

    @classmethod
    def of_body(cls, body: bytes) -> "Parameters":
        fields = parsed(body, "the body")
        if not isinstance(fields, dict) or not all(isinstance(v, str) for v in fields.values()):
            raise creche.InvalidInput("the body must be an object of strings")
        return cls(fields)

    def __getitem__(self, name: str) -> str:
        if (text := self.get(name)) is None:
            raise creche.InvalidInput(f"{name} is required")
        return text

    def get(self, name: str) -> str | None:
        return self._fields.get(name, "").strip() or None

    def number(self, name: str) -> int | None:
        text = self.get(name)
        if text is not None and not re.fullmatch(r"[0-9]{1,18}", text):
            raise creche.InvalidInput(f"{name} must be a whole number; got {text[:40]!r}")
        return None if text is None else int(text)

    def words(self, name: str, most: int) -> list[str]:
        words = (self.get(name) or "").split()
        if len(words) > most:
            raise creche.InvalidInput(f"{name} has {len(words):,} items; the limit is {most:,}")
        return words


def parsed(text: str | bytes, subject: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise creche.InvalidInput(f"{subject} is not valid JSON: {error}") from error
