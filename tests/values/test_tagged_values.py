"""Values that carry their own types, and the limits on what a stored name can make a host do."""

import dataclasses
import enum
import functools
import importlib
import json
import math
import os
import subprocess
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypedDict
from typing import NotRequired as _NotRequired
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

import creche
from creche.model.values.allowance import LARGE
from creche.model.values.codec import MAX_DEPTH, codec_for, dump, plain_json
from creche.model.values.signature import Signature, result_codec

if TYPE_CHECKING:
    from fractions import Fraction as Hidden

BERLIN = ZoneInfo("Europe/Berlin")
ANY = codec_for(Any)


class Mode(enum.StrEnum):
    FAST = "fast"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Span(NamedTuple):
    start: int
    end: Any


class Options(TypedDict):
    when: date
    more: Any


@dataclasses.dataclass(frozen=True)
class Result:
    content: Any


@attrs.frozen(cache_hash=True)
class Key:
    _name: str


@attrs.define
class Doubled:
    n: int = attrs.field(converter=lambda n: 2 * n)


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __repr__(self):
        return f"Money({self.cents})"

    def __creche_dump__(self):
        return {"cents": self.cents}

    @classmethod
    def __creche_load__(cls, data):
        return cls(data["cents"])


Ratio = Annotated[Fraction, creche.StoredAs(str, dump=str, load=Fraction)]


def tag(name, value):
    """Stored text, as whoever can write to a ledger could make it."""
    return f'{{"\\u0024creche":{json.dumps(name)},"value":{json.dumps(value)}}}'


def comes_back(annotation, value):
    codec = codec_for(annotation)
    text, first = codec.round_trip(value, "it")
    replayed = codec.decode(text, "it")
    assert repr(first) == repr(replayed) == repr(value)
    json.dumps(plain_json(text), allow_nan=False)
    return replayed


CARRIED = [
    *(b"\xff\0", bytearray(b"a"), (1, [2, (True,)]), {1, 2}, frozenset({(1, b"a")})),
    *(deque([1], 3), Counter("aab"), Counter([(1, 2)]), OrderedDict(b=1, a=2)),
    *(defaultdict(list, a=[1]), {1: "a", "1": "b", None: 0}, {Mode.FAST: 1}),
    *(math.nan, -math.inf, Decimal("1.10"), Decimal("NaN"), 1e-7, -0.0, 10**30),
    *(UUID(int=1), Path("a/b"), PureWindowsPath("c:/a"), date(2020, 1, 2), time(1, 2)),
    *(timedelta(0), timedelta(days=-1, microseconds=1), timedelta.max, timedelta.min),
    *(datetime(2020, 1, 2, tzinfo=UTC), datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=BERLIN)),
    *(Mode.FAST, Access.READ | Access.WRITE, Span(1, (2,)), Result(Result(b"a")), Doubled(1)),
    *({Key("a")}, Money(5), "\udc80", {"$creche": "tuple", "value": [1]}, tag("tuple", [])),
]


@pytest.mark.parametrize("value", CARRIED, ids=lambda value: type(value).__name__)
def test_a_value_keeps_its_type_wherever_the_annotation_is_any(value):
    comes_back(Any, value)
    comes_back(Result, Result(value))
    comes_back(list[dict[str, Any]], [{"a": value, "b": (value,)}])
    comes_back(Options | None, {"when": date(2020, 1, 2), "more": value})


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (timedelta, timedelta(days=2, seconds=3.5)),
        (dict[str, float], {"a": math.nan, "b": math.inf}),
        (float | str, math.inf),
        (float | str, "Infinity"),
        (Counter[str], Counter("aab")),
        (deque[int], deque([1], 3)),
        (set[tuple[int, float]], {(1, math.nan)}),
        (defaultdict[str, list[date]], defaultdict(list, a=[date(2020, 1, 2)])),
        (defaultdict[int, int], defaultdict(int, {1: 2})),
        (datetime | None, datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=BERLIN)),
        (time, time(9, tzinfo=BERLIN)),
        (dict[datetime, int], {datetime(2027, 1, 1, tzinfo=BERLIN): 1}),
        (dict[str, str], {"$creche": "set"}),
        (list[Ratio | None], [Fraction(1, 3), None]),
        (dict[str, Money], {"a": Money(5)}),
    ],
    ids=lambda part: type(part).__name__,
)
def test_an_annotated_value_keeps_what_json_has_no_room_for(annotation, value):
    comes_back(annotation, value)


keys = st.sampled_from(["$creche", "value", "extra", 1, (), b""])
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
@given(
    st.recursive(
        leaves | st.timedeltas() | st.just("tuple"),
        lambda inner: (
            st.lists(inner) | st.tuples(inner) | st.dictionaries(keys, inner) | inner.map(Result)
        ),
        max_leaves=8,
    )
)
def test_any_nesting_comes_back_exactly(value):
    comes_back(Any, value)


def test_a_value_is_shown_without_its_tags():
    value = Result({"at": datetime(2027, 1, 1, tzinfo=BERLIN), "n": (math.nan, {1: b"a"})})
    assert plain_json(ANY.encode(value, "it")) == {
        "content": {"at": "2027-01-01T00:00:00+01:00", "n": ["NaN", {"1": "YQ=="}]}
    }


def test_equal_sets_of_tagged_values_have_one_encoding():
    assert list({0, 8}) != list({8, 0})
    assert ANY.encode([{0, 8, b"a"}], "it") == ANY.encode([{8, b"a", 0}], "it")


def test_tags_do_not_count_towards_the_depth():
    deepest = functools.reduce(lambda inner, _: {1: inner}, range(MAX_DEPTH), None)
    comes_back(Any, deepest)
    with pytest.raises(creche.InvalidInput, match="deeper than 100"):
        ANY.encode((deepest,), "it")


def test_the_parts_of_a_large_value_are_not_shared_on_its_first_run():
    part = ["x" * 1000]
    _, back = ANY.round_trip([part] * 1000, "it")
    assert back[-1] == part
    assert back[-1] is not back[-2]


def test_a_defaultdict_is_refused_only_where_its_factory_is_promised():
    ones = defaultdict(lambda: 1, a=2)
    assert ANY.round_trip(ones, "it") == ('{"a":2}', {"a": 2})
    with pytest.raises(creche.InvalidInput, match="factory cannot be stored"):
        codec_for(defaultdict[str, int]).encode(ones, "it")


@dataclasses.dataclass
class Guarded:
    items: list

    def __post_init__(self):
        self.lock = threading.Lock()
        self.uses = 0
        for item in self.items:
            item.parent = self


def test_attributes_that_are_not_fields_are_kept_or_made_anew():
    value = Guarded([Guarded([]), Guarded([])])
    value.uses = 3
    back = comes_back(Any, value)
    assert (back.uses, back.lock.locked(), back.items[1].parent) == (3, False, back)


def test_a_hook_that_loses_something_is_refused():
    lossy = Annotated[Fraction, creche.StoredAs(str, dump=str, load=lambda _: Fraction(0))]
    with pytest.raises(creche.InvalidInput, match=r"\$\[0\]: .* unequal"):
        codec_for(list[lossy]).encode([Fraction(1, 3)], "it")


@pytest.mark.parametrize(
    ("annotation", "data", "value"),
    [
        (Ratio, "1/3", Fraction(1, 3)),
        (timedelta, "P1WT1H30M", timedelta(weeks=1, minutes=90)),
        (defaultdict[str, list[int]], {"a": [1]}, defaultdict(list, a=[1])),
        (Access, 3, Access.READ | Access.WRITE),
    ],
)
def test_json_from_outside_fits_the_schema_and_is_read(annotation, data, value):
    codec = codec_for(annotation)
    Draft202012Validator(codec.schema()).validate(data)
    assert repr(codec.decode(dump(data, "it"), "it")) == repr(value)


def test_a_dict_of_format_1_that_looks_like_a_tag_stays_a_dict():
    text = '{"$creche":"tuple","value":[1]}'
    assert ANY.decode(text, "it") == plain_json(text) == {"$creche": "tuple", "value": [1]}


def test_json_from_outside_cannot_hold_a_tag():
    @creche.task
    async def echo(ctx, value, other=None): ...

    outside = json.loads(ANY.encode(Result(b"a"), "it"))
    assert ANY.decode(dump(outside, "it"), "it") == outside
    call = echo.from_json({"value": outside})
    stored = echo.signature.encode(call.args, {"other": (1,)})
    assert echo.signature.decode(stored) == ((outside, (1,)), {})


def test_a_call_is_the_same_as_the_one_that_format_1_stored():
    signature = Signature(lambda ctx, a: None, "body")
    pair, group = (signature.encode((value,), {}) for value in ((1, 2), {1, 2}))
    assert signature.same('{"a":[1,2]}', pair)
    assert not signature.same(group, pair)


def test_a_class_that_is_defined_in_a_function_comes_back():
    def make():
        @dataclasses.dataclass
        class Local:
            n: int

        return Local

    older, newer = make(), make()
    assert type(ANY.round_trip(older(1), "it")[1]) is older
    assert ANY.decode(ANY.encode(newer(1), "it"), "it") == newer(1)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A package that is not imported yet. Each of its modules notes that it has run."""
    record = "import dataclasses\n@dataclasses.dataclass\nclass Reply:\n    n: int\n"
    lazy = "ran = []\ndef __getattr__(name):\n    ran.append(name)\n    raise AttributeError(name)"
    note = "import lazy_sdk\nlazy_sdk.ran.append(__name__)\n"
    (tmp_path / "lazy_sdk").mkdir()
    for name, source in (
        ("__init__", lazy),
        ("types", note + record),
        ("__main__", note + record),
        ("script", note),
    ):
        (tmp_path / "lazy_sdk" / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield "lazy_sdk"
    for name in [name for name in sys.modules if name.startswith("lazy_sdk")]:
        del sys.modules[name]


def test_a_package_is_never_imported_for_a_stored_name(package):
    with pytest.raises(creche.InvalidInput, match="import the module before the host opens"):
        ANY.decode(tag("lazy_sdk.types:Reply", {"n": 1}), "it")
    assert package not in sys.modules


def test_a_class_is_found_in_a_submodule_that_its_package_loads_lazily(package):
    importlib.import_module(package)
    assert ANY.decode(tag("lazy_sdk.types:Reply", {"n": 1}), "it").n == 1


@pytest.mark.parametrize(
    "name",
    [
        *("lazy_sdk:Reply", "lazy_sdk.__main__:Reply", "lazy_sdk.script:Reply"),
        *("lazy_sdk:__getattr__", "lazy_sdk:ran.append", "builtins:list", "list", ":"),
    ],
)
def test_a_stored_name_runs_nothing_but_a_record(package, name):
    ran = importlib.import_module(package).ran
    with pytest.raises(creche.InvalidInput):
        ANY.decode(tag(name, {}), "it")
    assert ran == []


def test_a_record_may_gain_a_field_with_a_default_but_not_lose_one():
    assert ANY.decode(tag("creche.model.settings:Retry", {"attempts": 2}), "it") == creche.Retry(2)
    with pytest.raises(creche.InvalidInput, match=r"\.old: Result has no such field"):
        ANY.decode(tag(f"{__name__}:Result", {"content": 1, "old": 2}), "it")


PROGRAM = """
import dataclasses, sys, typing
from creche.model.values.codec import codec_for
@dataclasses.dataclass
class Note:
    n: int
codec = codec_for(typing.Any)
if __name__ == "__main__":
    print(codec.encode(Note(1), "it"))
    assert "pydantic" not in sys.modules
"""


def test_a_class_of_the_program_is_found_where_the_program_is_imported(tmp_path):
    (tmp_path / "app.py").write_text(PROGRAM)
    env = os.environ | {"PYTHONPATH": str(Path(creche.__file__).parents[1])}
    run = functools.partial(subprocess.check_output, cwd=tmp_path, env=env, text=True)
    text = run([sys.executable, "app.py"])
    run([sys.executable, "-c", f"import app; assert app.codec.decode({text!r}, '') == app.Note(1)"])


def test_a_step_whose_annotation_is_out_of_reach_carries_its_own_types():
    def step() -> "list[Hidden]": ...

    assert result_codec(step) is codec_for(Any, __name__)


def test_a_step_is_typed_by_the_members_of_its_union_that_can_be_stored():
    def either() -> Result | Iterator[Result]: ...

    def neither() -> Iterator[Result] | None: ...

    assert result_codec(either).round_trip(Result(1), "it") == ('{"content":1}', Result(1))
    with pytest.raises(creche.InvalidInput, match=r"result of neither: .* cannot be stored"):
        result_codec(neither)


def test_a_value_still_reads_once_its_step_is_given_an_annotation():
    value = {1: (Result(b"a"), Mode.FAST, Path("a"), {date(2020, 1, 2)})}
    annotation = dict[int, tuple[Result, Mode, Path, set[date]]]
    assert codec_for(annotation).decode(ANY.encode(value, "it"), "it") == value


def test_a_record_that_its_fields_cannot_rebuild_is_refused_as_an_annotation():
    @dataclasses.dataclass
    class Salted:
        digest: str
        salt: dataclasses.InitVar[str]

    with pytest.raises(creche.InvalidInput, match="__init__ takes other arguments"):
        codec_for(Salted)
    comes_back(Any, Salted("a", "b"))


def test_a_stored_text_cannot_change_a_member_of_an_enum():
    text = tag(f"{__name__}:Mode", "fast")[:-1] + ',"attributes":{"_value_":"slow"}}'
    assert ANY.decode(text, "it").value == "fast"


def test_a_duration_with_endless_digits_is_refused():
    with pytest.raises(creche.InvalidInput, match="refuses with ValueError"):
        codec_for(timedelta).decode(f'"P{"9" * 100_000}D"', "it")


def test_a_key_is_optional_under_another_name_for_not_required():
    class Detail(TypedDict):
        url: "_NotRequired[str]"

    comes_back(Detail, {})


def test_a_parent_is_not_walked_again_for_each_child_that_points_to_it():
    class Counted(Money):
        dumps = 0

        def __creche_dump__(self):
            Counted.dumps += 1
            return super().__creche_dump__()

    def dumps_with(children):
        Counted.dumps = 0
        ANY.encode(Guarded([Counted(1), *(Guarded([]) for _ in range(children))]), "it")
        return Counted.dumps

    assert dumps_with(20) == dumps_with(2)


@pytest.mark.parametrize("odd", [None, "\udc80", 10**30, {"$creche": 1}, math.inf])
def test_large_text_is_read_in_pieces_just_as_small_text_is(odd):
    rows = [Result((f"{n:0100}", odd)) for n in range(LARGE // 100)]
    comes_back(Any, {"rows": Result(rows), "text": "[" * LARGE, "none": []})


def test_two_classes_of_one_name_are_not_mixed_up_in_a_value():
    one, other = (pydantic.create_model("Twin", n=(int, ...)) for _ in range(2))
    with pytest.raises(creche.InvalidInput, match=r"\$\[1\]: .*would be read back as"):
        ANY.encode([one(n=1), other(n=1)], "it")
