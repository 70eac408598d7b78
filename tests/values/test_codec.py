from __future__ import annotations

import dataclasses
import enum
import functools
import gc
import json
import sys
import typing
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict
from uuid import UUID

import apsw
import attrs
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from creche.model.errors import InvalidInput
from creche.model.values.codec import MAX_BYTES, MAX_DEPTH, Codec, codec_for, dump, json_kind
from creche.model.values.signature import Signature, result_codec

T = typing.TypeVar("T")
UserId = NewType("UserId", int)
Tree = int | list["Tree"]


class Colour(enum.StrEnum):
    RED = "red"


class Level(enum.IntEnum):
    LOW = 1


class Corner(enum.Enum):
    ORIGIN = (0, 0)


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@attrs.frozen
class Point:
    x: int
    y: int = 0


@attrs.frozen
class Point3(Point):
    z: int = 0


@attrs.frozen
class Abscissa:
    x: int
    y: int = 0
    unit: str = "m"


@attrs.define
class Account:
    _token: str = attrs.field(validator=attrs.validators.in_(["good"]))
    uses: int = attrs.field(init=False, default=0)


@dataclasses.dataclass
class Node:
    next: typing.Self | None = None


@dataclasses.dataclass
class Box(Generic[T]):
    item: T
    more: list[Box[T]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class PointBox(Box[Point]):
    pass


@attrs.frozen
class Add:
    left: Add | Mul | int
    op: Literal["add"] = "add"


@attrs.frozen
class Mul:
    left: Add | Mul | int
    op: Literal["mul"] = "mul"


class Page(TypedDict):
    url: str
    seen: NotRequired[date]


class Tagged(TypedDict, Generic[T]):
    tag: T


class Pair(NamedTuple):
    name: str
    at: Point = Point(0)


def nested(depth, wrap=lambda inner: [inner], value=1):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, 'a"\\\0\udc80\\\ud800 😀'),
        (int, -(10**400)),
        (float, 1e308),
        (float, 2**53 + 1),
        (bool, False),
        (None, None),
        (float | int, 1),
        (int | bool | None, True),
        (Literal[1, True, "a"], True),
        (Literal[Colour.RED, b"x"], Colour.RED),
        (Colour, Colour.RED),
        (Level | None, Level.LOW),
        (Corner, Corner.ORIGIN),
        (Access, Access.READ | Access.WRITE),
        (list[int] | list[str], ["a"]),
        (tuple[int, str], (1, "a")),
        (tuple[()], ()),
        (tuple[int, ...], (1, 2)),
        (tuple, (1, "a")),
        (typing.Tuple, (1, "a")),  # noqa: UP006
        (set[Point], {Point(1), Point(2)}),
        (frozenset[tuple[int, int]], frozenset({(1, 2)})),
        (Sequence[Point], [Point(1)]),
        (Mapping[str, float], {"a": 1.5}),
        (dict[int, str], {-1: "a"}),
        (dict[Level, bytes], {Level.LOW: b"\xff\0"}),
        (dict[UUID, Decimal], {UUID(int=1): Decimal("1.10")}),
        (OrderedDict[str, int], OrderedDict(b=1, a=2)),
        (list, [1, {"a": None}]),
        (dict, {"a": [1]}),
        (Page, {"url": "u"}),
        (Page, {"seen": date(2020, 1, 2), "url": "u"}),
        (Tagged[Path], {"tag": Path("a/b")}),
        (Pair, Pair("a", Point(1))),
        (Account, Account("good")),
        (Node, Node(Node())),
        (Box[Point], Box(Point(1), [Box(Point(2))])),
        (Box, Box("plain")),
        (PointBox, PointBox(Point(1))),
        (Point | Point3, Point3(1, 2, 3)),
        (Abscissa | Point | dict[str, int], Point(1, 2)),
        (Add | Mul, Mul(Add(1))),
        (list[UserId], [1]),
        (list[Annotated[int, []]], [1]),
        (datetime, datetime(2020, 1, 2, 3, tzinfo=UTC)),
        (datetime | date, date(2020, 1, 2)),
        (datetime | date, datetime(2020, 1, 2)),
        (object, {"a": [1.5, True]}),
        (T, "a"),
    ],
    ids=lambda part: type(part).__name__,
)
def test_a_value_comes_back_from_sqlite_equal_and_of_its_class(annotation, value):
    codec = codec_for(annotation)
    text = codec.encode(value, "it")
    db = apsw.Connection(":memory:")
    ((stored, valid),) = db.execute("SELECT ?1, json_valid(?1)", (text,))
    db.close()
    back = codec.decode(stored, "it")
    assert (valid, back, type(back)) == (1, value, type(value))
    assert json_kind(text) in codec.kinds
    assert dump(value, "it") == text


@settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(-1e308, 1e308) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=10,
    )
)
def test_plain_json_is_read_exactly_by_the_standard_library(value):
    text = codec_for(Any).encode(value, "it")
    released = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    assert repr(json.loads(text)) == repr(value)
    assert {repr(codec_for(Any).decode(it, "it")) for it in (text, released)} == {repr(value)}


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (str, None, "expected str, got None"),
        (bool, "false", "expected bool, got str"),
        (bool, 1, "expected bool, got int"),
        (int, 1.9, "expected int, got float"),
        (int, True, "expected int, got bool"),
        (float, True, "expected float, got bool"),
        (None, 0, "expected None, got int"),
        (int | None, "secret", "expected int | None, got str"),
        (list[str], "secret", "expected list[str], got str"),
        (Sequence[str], "secret", "got str"),
        (Literal[1], True, "expected Literal[1], got bool"),
        (Level, True, "expected Level, got bool"),
        (Level, 1.0, "expected Level, got float"),
        (Colour, "secret", "expected Colour, got str"),
        (UUID, "secret", "expected UUID, got str"),
        (Decimal, "NaN", "expected Decimal, got str"),
        (bytes, "secret!", "expected bytes, got str"),
        (tuple[int, int], [1], "of length 1"),
        (dict[int, int], {"secret": 1}, "expected int keys"),
        (dict[int, int], {" 1": 1}, "expected int keys"),
        (Page, {}, "$.url: expected str, got nothing"),
        (Page, {"url": "u", "extra": "secret"}, "$.extra: Page has no such field"),
        (Account, {"_token": "secret"}, "refuses with ValueError"),
        (list[Point | None], [None, {"x": "secret"}], "$[1].x: expected int, got str"),
        (set[Any], [[1]], "refuses with TypeError"),
    ],
)
def test_a_wrong_value_is_refused_both_ways_without_being_shown(annotation, value, message):
    codec = Codec(annotation)
    for attempt in (
        lambda: codec.encode(value, "it"),
        lambda: codec.decode(json.dumps(value), "it"),
    ):
        with pytest.raises(InvalidInput, match=r"^it") as caught:
            attempt()
        assert message in str(caught.value)
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Point, Point3(1, 2, 3), r"\$\.z: Point has no such field"),
        (Point, {"x": 1}, "expected Point, got dict"),
        (Box[Point], PointBox(Point(1)), "expected Box, got PointBox"),
        (str, Path("a"), "expected str, got PosixPath"),
        (str | Path, Path("a"), "read back"),
        (datetime, date(2020, 1, 2), "expected datetime, got date"),
        (list[int], (1,), "expected list, got tuple"),
        (list[int] | tuple[int, ...], (1,), "expected list, got tuple"),
        (tuple[int, ...], [1], "expected tuple, got list"),
        (dict[int, int], {"1": 1}, "expected int keys, got str"),
        (dict[str, int], {1: 1}, "expected str keys, got int"),
        (dict[int | str, int], {1: 1, "1": 2}, "distinct keys"),
        (Any, {"a": [range(1)]}, r"\$\.a\[0\]: .* got range"),
        (Any, object(), "got object"),
        (list[int], [10**5000], "digits"),
        (str, "\ud83d" + "\ude00", "surrogate pair"),
    ],
    ids=lambda part: type(part).__name__,
)
def test_a_value_that_would_come_back_changed_is_refused(annotation, value, message):
    with pytest.raises(InvalidInput, match=message):
        Codec(annotation).encode(value, "it")


def test_a_tuple_may_stand_for_a_list_where_the_annotation_allows_both():
    codec = Codec(Sequence[Sequence[int]])
    assert codec.decode(codec.encode(((1,), [2]), "it"), "it") == [[1], [2]]


def test_a_class_that_compares_by_identity_keeps_all_of_its_fields():
    @dataclasses.dataclass(eq=False)
    class Local:
        others: list[Local]
        uses: int = dataclasses.field(init=False, default=0)

    value = Local([Local([])])
    value.uses = 3
    back = Codec(Local).decode(Codec(Local).encode(value, "it"), "it")
    assert (back.uses, type(back.others[0])) == (3, Local)


def test_equal_sets_have_one_encoding():
    assert list({0, 8}) != list({8, 0})
    assert dump({0, 8}, "it") == dump({8, 0}, "it") == "[0,8]"


@pytest.mark.parametrize(
    "annotation",
    [Callable[[], int], list[complex], Box[range], dict[Point, int], "Missing", [int], list[[]], 3],
)
def test_an_annotation_that_json_cannot_hold_is_refused(annotation):
    with pytest.raises(InvalidInput, match=r"cannot be (stored|resolved)"):
        codec_for(annotation)


@pytest.mark.parametrize(
    "text", ["", "{", "1 2", "1e999", "NaN", "[Infinity]", "9" * 5000], ids=len
)
def test_text_that_is_not_json_is_refused(text):
    with pytest.raises(InvalidInput, match=r"not valid JSON|finite"):
        Codec(Any).decode(text, "it")


def test_a_codec_names_the_json_kinds_that_its_annotation_accepts():
    assert Codec(Point | Literal["a", 1] | None).kinds == {"object", "string", "number", "null"}
    assert Codec(Pair).kinds == {"array"}
    assert len(Codec(Any).kinds) == 6
    assert [json_kind(text) for text in (" true", "-1", "\n[]")] == ["boolean", "number", "array"]


def test_the_cache_tells_apart_annotations_that_look_alike():
    assert codec_for(list[int]) is codec_for(list[int])
    assert codec_for(Literal[1]).kinds != codec_for(Literal[True]).kinds


def test_the_size_limit_counts_utf8_bytes():
    codec = Codec(str)
    largest = "😀" * (MAX_BYTES // 4 - 1) + "ab"
    assert codec.decode(codec.encode(largest, "it"), "it") == largest
    with pytest.raises(InvalidInput, match="16 MiB"):
        codec.encode(largest + "c", "it")
    with pytest.raises(InvalidInput, match="16 MiB"):
        codec.decode(f'"{largest}c"', "it")


@pytest.mark.parametrize(
    ("annotation", "wrap", "leaf"),
    [(Any, lambda x: [x], 1), (Tree, lambda x: [x], 1), (Node, Node, None), (Add | Mul, Mul, 1)],
)
def test_depth_stops_at_the_limit(annotation, wrap, leaf):
    codec = Codec(annotation, __name__)
    deepest = nested(MAX_DEPTH, wrap, leaf)
    text = codec.encode(deepest, "it")
    assert codec.decode(text, "it") == deepest
    with pytest.raises(InvalidInput, match="deeper than 100"):
        codec.encode(wrap(deepest), "it")
    for too_deep in (f"[{text}]", "[" * 100_000):
        with pytest.raises(InvalidInput, match="deeper than 100"):
            codec.decode(too_deep, "it")


def test_cycles_and_doubling_references_are_refused():
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(InvalidInput, match="contains itself"):
        dump(cycle, "it")
    with pytest.raises(InvalidInput, match="16 MiB"):
        Codec(Any).encode(nested(90, lambda inner: [inner, inner]), "it")


def test_a_mistake_deep_in_a_recursive_union_is_found():
    with pytest.raises(InvalidInput, match=r"\.left: expected .*, got str"):
        Codec(Add | Mul).encode(nested(90, Mul, "x"), "it")


async def body(ctx: Unresolvable, a: int, /, b: Point = Point(0), c=1, *, d: float = 1.0) -> Pair:  # noqa: F821
    return Pair("a")


async def variadic(ctx, a: int = 0, /, b: int = 1, *rest: Point, **named: date): ...


def test_arguments_are_stored_by_name_however_they_are_passed():
    signature = Signature(body, "body")
    text = '{"a":1,"b":{"x":2,"y":0},"d":0.5}'
    assert signature.encode((1, Point(2)), {"d": 0.5}) == text
    assert signature.encode((1,), {"d": 0.5, "b": Point(2)}) == text
    assert signature.decode(text) == ((1, Point(2)), {"d": 0.5})
    assert signature.decode('{"a":1,"c":2}') == ((1,), {"c": 2})
    assert signature.result.decode('["a"]', "it") == Pair("a")


def test_variadic_arguments_come_back():
    signature = Signature(variadic, "variadic")
    call = (1, 2, Point(3)), {"a": date(2020, 1, 2), "rest": date(2020, 1, 3)}
    assert signature.decode(signature.encode(*call)) == call
    assert signature.encode((), {}) == "{}"
    assert signature.decode('{"b":5,"rest":[{"x":1}]}') == ((0, 5, Point(1)), {})


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "missing"),
        ((), {"a": 1}, "positional.only"),
        ((1, Point(1), 2, 3), {}, "too many"),
        ((1, Point(1)), {"b": Point(1)}, "multiple values"),
        ((1,), {"e": 1}, "unexpected"),
        (("1",), {}, "argument 'a' of body: expected int, got str"),
    ],
)
def test_a_wrong_call_is_refused(args, kwargs, message):
    with pytest.raises(InvalidInput, match=message):
        Signature(body, "body").encode(args, kwargs)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}", "'a' of body is required"),
        ('{"a":1,"old":2}', "no parameter for the stored 'old'"),
        ('{"a":1,"b":{"x":null}}', r"'b' of body at \$\.x"),
        ("[]", "expected dict"),
    ],
)
def test_stored_arguments_that_no_longer_fit_name_the_cause(text, message):
    with pytest.raises(InvalidInput, match=message):
        Signature(body, "body").decode(text)


def test_arguments_share_one_size_limit_and_each_has_the_full_depth():
    signature = Signature(lambda ctx, a, b=None: None, "two")
    call = (nested(MAX_DEPTH),), {}
    assert signature.decode(signature.encode(*call)) == call
    with pytest.raises(InvalidInput, match="16 MiB"):
        signature.encode(("x" * (MAX_BYTES // 2),) * 2, {})


def test_the_same_call_ignores_order_and_defaults_but_not_types():
    same = Signature(body, "body").same
    assert same('{"a":1}', '{"d":1,"c":1,"b":{"y":0,"x":0},"a":1}')
    assert not same('{"a":1}', '{"a":1,"c":true}')
    assert not same('{"a":1,"c":[1]}', '{"a":1,"c":[1,2]}')


def test_a_body_must_take_the_context():
    with pytest.raises(InvalidInput, match="first parameter"):
        Signature(lambda: None, "bare")


def test_annotations_are_resolved_at_first_use_from_the_closure():
    async def echo(ctx, item: Later) -> list[Later]:
        return [Later(item.n)]

    signature = Signature(echo, "echo")
    with pytest.raises(InvalidInput, match=r"'item' of echo: .*'Later' cannot be resolved"):
        signature.encode((1,), {})

    @attrs.frozen
    class Later:
        n: int

    assert signature.decode(signature.encode((Later(1),), {})) == ((Later(1),), {})
    assert signature.result.decode('[{"n":1}]', "it") == [Later(1)]


class Client:
    async def fetch(self, url: Unresolvable) -> Point: ...  # noqa: F821

    def __call__(self) -> Awaitable[Point]: ...

    def start(self) -> Coroutine[Any, Any, Point] | None: ...

    @functools.wraps(fetch)
    def wrapped(self): ...


@pytest.mark.parametrize(
    "fn",
    [
        Client().fetch,
        Client(),
        Client().start,
        Client().wrapped,
        functools.partial(Client().fetch, "url"),
        functools.cache(Client.fetch),
        Point,
    ],
)
def test_a_step_is_typed_by_its_return_annotation(fn):
    assert result_codec(fn).decode('{"x":1}', "it") == Point(1)


@pytest.mark.parametrize("fn", [lambda: 1, len, dict, "".join])
def test_a_step_with_no_annotation_may_give_anything(fn):
    assert result_codec(fn) is codec_for(Any)


def test_typing_a_step_keeps_nothing_alive():
    def use(client):
        def step() -> Point:
            return client

        assert result_codec(step) is result_codec(client.fetch) is result_codec(client)
        return weakref.ref(client), weakref.ref(step)

    references = use(Client())
    gc.collect()
    assert [reference() for reference in references] == [None, None]


NEW_SYNTAX = """
from __future__ import annotations
type Pair[T] = tuple[T, T]
type Tree = dict[str, Tree] | int
class Outer:
    class Store[T]:
        async def get[K](self) -> tuple[T, K, Pair[Tree]]: ...
"""


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is new in Python 3.12")
def test_postponed_annotations_may_name_aliases_and_the_type_parameters_of_a_class():
    names = {"__name__": __name__}
    exec(NEW_SYNTAX, names)
    codec = result_codec(names["Outer"].Store().get)
    assert codec.decode('[1, "k", [{"a": 2}, 3]]', "it") == (1, "k", ({"a": 2}, 3))
    with pytest.raises(InvalidInput, match="got str"):
        codec.decode('[1, "k", ["a", 3]]', "it")


class Name(str):
    pass


class Count(int):
    pass


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(Name, Name("a")), (Count, Count(1)), (typing.LiteralString, "a"), (typing.Final[int], 1)],
)
def test_a_subclass_or_a_wrapping_of_a_scalar_comes_back(annotation, value):
    codec = codec_for(annotation)
    back = codec.decode(codec.encode(value, "it"), "it")
    assert (back, type(back)) == (value, type(value))


def test_keys_that_would_collide_are_refused():
    with pytest.raises(InvalidInput, match="distinct keys"):
        codec_for(dict[float, int]).decode('{"1": 1, "1.0": 2}', "it")
