"""Tasks that are begun by a release of format 1, and finished by this one."""

import contextlib
import dataclasses
import datetime
import decimal
import enum
import pathlib
import uuid
from typing import Literal, NamedTuple, TypedDict

import attrs
import trio

import creche

HOUR, DAY = 3600, 86_400
TASKS = []
AGAIN = creche.Retry(2, backoff=DAY, jitter=0)


class World:
    """Each value says which release made it, so a result shows what was run again."""

    def __init__(self, release):
        self.release, self.calls = release, []

    def do(self, what: str) -> str:
        self.calls.append(what)
        return f"{what} ({self.release})"

    def fail(self, what: str) -> str:
        raise OSError(what)

    def fail_if_old(self, what: str) -> str:
        return self.fail(what) if self.release == "old" else self.do(what)

    def fail_once(self, what: str) -> str:
        first, value = what not in self.calls, self.do(what)
        return self.fail(what) if first else value


def task(**options):
    def define(fn):
        TASKS.append(creche.task(resume=True, name=fn.__name__, **options)(fn))
        return TASKS[-1]

    return define


async def pause(ctx):
    """Where a task is parked when the old host goes. The sleep has it unloaded and replayed."""
    await ctx.wait_signal("go")
    await ctx.sleep("rest", HOUR)


async def ask(ctx, prompt, timeout=None):
    try:
        return await ctx.wait_signal("OK", bool, prompt=prompt, timeout=timeout)
    except creche.SignalTimeout:
        return "no answer"


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: float


class Page(TypedDict):
    title: str
    seen: datetime.date


@attrs.frozen
class Author:
    name: str


@dataclasses.dataclass
class Everything:
    scalars: tuple[None, bool, int, float, str]
    colours: set[Colour]
    frozen: frozenset[int]
    by_number: dict[int, list[Point]]
    either: list[Author | int | None]
    word: Literal["a", "b"]
    page: Page
    path: pathlib.Path
    id: uuid.UUID
    price: decimal.Decimal
    moments: tuple[datetime.datetime, ...]
    time: datetime.time
    raw: bytes


NOON = datetime.datetime(2030, 1, 1, 12)
EVERYTHING = Everything(
    (None, True, 2**70, 0.1, "caf\xe9 '\"\0\U0001f989"),
    {Colour.RED},
    frozenset({1}),
    {7: [Point(1, 2.5)]},
    [Author("a"), 3, None],
    "b",
    Page(title="t", seen=NOON.date()),
    pathlib.Path("a/b.txt"),
    uuid.UUID(int=5),
    decimal.Decimal("1.10"),
    (NOON, NOON.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=2)))),
    NOON.time(),
    b"\0\xff",
)
PLAIN = [None, [], "[]", {"$type": "tuple", "$value": [1], "$": 1, "__class__": "x"}, 2**70, 1.0]


@task()
async def values(ctx, given: Everything) -> tuple[list[Everything], list]:
    def typed() -> Everything:
        ctx.deps.do("typed")
        return EVERYTHING

    def plain(value):
        ctx.deps.do("plain")
        return value

    made = await ctx.step("typed", typed)
    untyped = [await ctx.step("plain", plain, value) for value in PLAIN]
    sent = await ctx.wait_signal("typed", Everything)
    untyped += [await ctx.wait_signal("plain") for _ in PLAIN]
    await pause(ctx)
    return [given, made, sent], untyped


@task()
async def caught(ctx) -> list[str]:
    world, got = ctx.deps, []
    for fn, what in [(world.fail, "hole"), (world.fail_once, "flaky"), (world.do, "sound")]:
        for _ in range(2):
            with contextlib.suppress(OSError):
                got.append(await ctx.step("fetch", fn, what))
                break
    await pause(ctx)
    got.append(await ctx.step("fetch", world.do, "last"))
    await ctx.sleep("again", HOUR)
    return got


@task()
async def nested(ctx) -> list[str]:
    async def chapter(number: int) -> list[str]:
        pages = [await ctx.step("page", ctx.deps.do, f"page {number}a")]
        if number == 2:
            await pause(ctx)
        return [*pages, await ctx.step("page", ctx.deps.do, f"page {number}b")]

    return [page for number in (1, 2, 3) for page in await ctx.step("chapter", chapter, number)]


@task()
async def branches(ctx) -> dict[str, list[str | bool]]:
    got = {}

    async def branch(verb):
        plan = await ctx.step(f"plan {verb}", ctx.deps.do, f"plan {verb}")
        answer = await ask(ctx, f"{verb}?")
        got[verb] = [plan, answer, await ctx.step(f"do {verb}", ctx.deps.do, verb)]

    async with trio.open_nursery() as nursery:
        for verb in ("list", "read", "drop"):
            nursery.start_soon(branch, verb)
    return got


@task()
async def twins(ctx) -> None:
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(ask, ctx, "Both?")


@task()
async def child(ctx, what: str, waits: float = 0) -> str:
    value = await ctx.step("work", ctx.deps.do, what)
    await ctx.sleep("wait", waits)
    return value


@task()
async def frail_child(ctx, what: str) -> str:
    return await ctx.step("work", ctx.deps.fail_if_old, what)


@task()
async def parent(ctx) -> list[str]:
    children = [
        await ctx.spawn(child("quick")),
        await ctx.spawn(child("slow", DAY)),
        await ctx.spawn(child("keyed"), key="one"),
        await ctx.spawn(child("keyed"), key="two"),
    ]
    return [*await creche.gather(children), *[handle.id for handle in children]]


@task()
async def returned(ctx) -> str:
    await ctx.spawn(child("outlasts", DAY))
    return ctx.deps.do("return")


@task()
async def sleeper(ctx) -> str:
    for seconds in (10, 10, 2 * DAY):
        await ctx.sleep("nap", seconds)
    return await ctx.step("wake", ctx.deps.do, "wake")


@task()
async def questions(ctx) -> list[str | bool]:
    return [await ask(ctx, "First?"), await ask(ctx, "Second?", 10), await ask(ctx, "Third?")]


@task()
async def question(ctx, prompt: str, timeout: float | None = None) -> str | bool:
    return await ask(ctx, prompt, timeout)


@task()
async def reminded(ctx) -> list[str | bool]:
    got = [await ask(ctx, "Well?", 10), await ask(ctx, "Well?", 10)]
    await pause(ctx)
    return got


@task()
async def reworded(ctx) -> str | bool:
    return await ask(ctx, "Purge staging?" if ctx.deps.release == "old" else "Purge production?")


@task()
async def early(ctx) -> list[int | str | bool]:
    await pause(ctx)
    return [await ctx.wait_signal("n"), await ctx.wait_signal("n"), await ask(ctx, "Early?")]


@task(retry=AGAIN)
async def backoff(ctx) -> list[str | bool]:
    got = [await ctx.step("first", ctx.deps.do, "before backoff"), await ask(ctx, "Extra?", 10)]
    got.append(await ctx.step("second", ctx.deps.do, "without extra"))
    return [*got, await (await ctx.spawn(frail_child("frail"))).result()]


@task(retry=AGAIN)
async def unanswered(ctx) -> bool:
    with contextlib.suppress(OSError):
        await ctx.step("hole", ctx.deps.fail, "hole")
    return await ctx.wait_signal("OK", bool, prompt="Anyone?", timeout=10)


@task(retry=creche.Retry(2, backoff=1))
async def second_attempt(ctx) -> list[str]:
    got = [await ctx.step("first", ctx.deps.do, "first attempt")]
    got.append(await ctx.step("second", ctx.deps.fail_once, "second attempt"))
    try:
        await (await ctx.spawn(frail_child("given up"))).result()
    except creche.TaskFailed:
        got.append("did without")
    await pause(ctx)
    return got


@task()
async def failed(ctx) -> list[str | bool]:
    await ctx.sleep("nap", 10)
    got = [await ctx.step("draft", ctx.deps.do, "draft"), await ask(ctx, "Send?")]
    got.append(await (await ctx.spawn(child("helper"))).result())
    got.append(await ctx.step("sign", ctx.deps.do, "sign"))
    return [*got, await ctx.step("send", ctx.deps.fail_if_old, "send")]


@task()
async def in_flow(ctx) -> str:
    value = await ctx.step("deploy", ctx.deps.fail_once, "deploy")
    await pause(ctx)
    return value


@task()
async def chatty(ctx) -> None:
    for said in ("reading", "writing", "reading"):
        await ctx.progress(said)
    await pause(ctx)
    await ctx.progress("reading")


@task(retry=AGAIN)
async def cut_off(ctx) -> bool:
    """Its question is answered while it has no slot, and then another branch fails."""
    got = []

    async def wait():
        got.append(await ask(ctx, "In time?"))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait)
        if ctx.deps.release == "old":
            await trio.sleep(30)
            raise OSError("the other branch")
    return got[0]


@task()
async def errand(ctx, what: str) -> str:
    return ctx.deps.do(what)
