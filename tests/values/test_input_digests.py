"""What the digest of a call's inputs tells apart, and what it does not."""

import collections
import dataclasses
import enum
import json
import threading
from datetime import date

import pydantic
import pytest

from creche.model.values.allowance import LARGE
from creche.model.values.digest import members_of_sets, of_json, of_text, of_value


class Side(enum.Enum):
    LEFT = 1


@dataclasses.dataclass
class Call:
    name: str
    input: object = None
    cache: object = dataclasses.field(default=None, compare=False)


class Text(pydantic.BaseModel):
    text: str


def conversation(turns, last="done"):
    messages = [{"role": "user", "content": [Call(f"tool {n}", {"n": n})]} for n in range(turns)]
    return [*messages, {"role": "assistant", "content": [Text(text=last)]}]


def test_different_inputs_have_different_digests():
    values = [
        *(None, "None", True, "True", 1, 1.0, "1", "0x1", 10**5000, b"1", "", "\udc80", "\udc81"),
        *([], {}, set(), [[]], [None], ["a", "b"], ["ab"], [["a"], "b"], {"a": "b"}, {"a", "b"}),
        *({1: 2, "a": 3}, Side.LEFT, "LEFT", date(2020, 1, 2), Call("a"), Call("a", 1), len),
        *("x" * 20_000, "x" * 20_001, "x" * 20_000 + "y", "y" + "x" * 20_000),
        *(conversation(100), conversation(101), conversation(100, "other")),
    ]
    assert len(set(map(of_value, values))) == len(values)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({"a": 1, 2: 2}, {2: 2, "a": 1}),
        ({"a": 1}, collections.OrderedDict(a=1)),
        ({0, 8}, {8, 0}),
        ([1, 2], (1, 2)),
        (Call("a", threading.Lock(), 1), Call("a", object(), 2)),
    ],
)
def test_order_and_what_is_not_data_make_no_difference(one, other):
    assert of_value(one) == of_value(other)


def test_a_digest_looks_at_a_bounded_part_of_its_input():
    looks = []

    class Counted(list):
        def __len__(self):
            looks.append(self)
            return super().__len__()

    endless = Counted()
    endless += [endless] * 1000
    of_value(endless)
    assert 0 < len(looks) < 1000


def test_the_members_of_sets_near_the_top_are_found():
    value = Call("a", {"ids": {1}, "deep": [{2}]}, cache={3})
    assert (members_of_sets(value), members_of_sets({4}), members_of_sets("a")) == ([1], [4], [])


@pytest.mark.parametrize("count", [1, LARGE // 10])
def test_json_has_the_digest_that_the_names_of_stored_children_hold(count):
    data = {"b": [{"ü": 1e-7, "a": None}] * count, "a": 10**30}
    assert of_json(json.dumps(data)) == of_text(json.dumps(data, sort_keys=True))
