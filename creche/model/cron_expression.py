"""Read a cron expression as people type it, into the plain form that cronsim takes.

Some expressions can be read, but would not run when their author thinks. Such an `Expression` has
a ``problem``. It cannot be scheduled, but a job that a ledger already has goes on firing.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from creche.model.errors import InvalidInput

_SHORTHANDS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_SHAPE = "five (minute, hour, day-of-month, month, day-of-week), or six with seconds first"
_TERM = re.compile(r"(?:\*|(?P<first>\w+)(?:-(?P<last>\w+))?)(?:/(?P<step>[0-9]+))?", re.ASCII)
_NTH_WEEKDAY = re.compile(r"(?P<day>\w+)(?P<nth>#0*[1-5]|l)", re.ASCII)
_MONTH_LENGTHS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


class _Field(NamedTuple):
    name: str
    low: int
    high: int
    #: How many values pass before it comes round. The week has eight numbers for seven days.
    cycle: int
    takes: str
    #: The names of its values, from the lowest.
    names: Sequence[str] = ()

    def value(self, word: str) -> int:
        if word.isdecimal() and self.low <= int(word) <= self.high:
            return int(word)
        for number, name in enumerate(self.names, self.low):
            # As in "thu", "thurs", "thursday" and "thursdays"; and "weds".
            if len(word) >= 3 and (f"{name}s".startswith(word) or word == f"{name[:3]}s"):
                return number
        raise ValueError(word)

    def span(self, first: int, last: int) -> list[int]:
        """The values from one to another, going round the end if need be."""
        if first <= last:
            return list(range(first, last + 1))
        steps = range((last - first) % self.cycle + 1)
        return [(first - self.low + step) % self.cycle + self.low for step in steps]


_MONTHS = "january february march april may june july august september october november december"
_DAYS = "sunday monday tuesday wednesday thursday friday saturday"
_FIELDS = _SECOND, _MINUTE, _HOUR, _DAY, _MONTH, _WEEKDAY = (
    _Field("second", 0, 59, 60, "0-59"),
    _Field("minute", 0, 59, 60, "0-59"),
    _Field("hour", 0, 23, 24, "0-23"),
    _Field("day-of-month", 1, 31, 31, "1-31 in a month that has the day, L or LW"),
    _Field("month", 1, 12, 12, "1-12 or JAN-DEC", _MONTHS.split()),
    _Field("day-of-week", 0, 7, 7, "0-7 or SUN-SAT, or as in MON#2 and FRIL", _DAYS.split()),
)


class Expression(NamedTuple):
    seconds: Sequence[int]
    #: The other five fields, for cronsim.
    minutes: str
    #: It names times of day, and not a rhythm: neither its minute nor its hour begins with a star.
    fixed: bool
    #: How it misleads, and what to write instead.
    problem: str | None


class _Term(NamedTuple):
    """One item of a field's list."""

    typed: str
    #: As cronsim reads it.
    plain: str
    values: Sequence[int] = ()
    step: int = 1


@functools.lru_cache(maxsize=1024)  # each read of a job's row reads its expression
def parse(expr: str) -> Expression:
    """Raises `InvalidInput` if it has no meaning at all."""
    typed = _split(expr)
    six = (["0", *typed] if len(typed) == 5 else typed)[:6]
    dialect = _other_dialect(typed)
    terms = {}
    for field, text in zip(_FIELDS, six, strict=True):
        try:
            terms[field.name] = [_term(field, item) for item in text.split(",")]
        except ValueError:
            raise _refusal(expr, dialect or _bad(field, text)) from None
    plain = [",".join(term.plain for term in each) for each in terms.values()]
    _, minute, hour, day, _, weekday = plain
    if (day[0] == "*" or weekday[0] == "*") and _too_late(terms[_DAY.name], terms[_MONTH.name]):
        raise _refusal(expr, _bad(_DAY, six[3]))
    problem = dialect or next(_idle_steps(typed, list(terms.values())), None)
    return Expression(
        seconds=sorted({second for term in terms[_SECOND.name] for second in term.values}),
        minutes=" ".join(plain[1:]),
        fixed=minute[0] != "*" and hour[0] != "*",
        problem=problem and str(_refusal(expr, problem)),
    )


def _refusal(expr: str, why: str) -> InvalidInput:
    return InvalidInput(f"the cron expression {expr!r} {why}")


def _bad(field: _Field, text: str) -> str:
    return f"has a bad {field.name} field; it takes {field.takes}, and got {text!r}"


def _split(expr: str) -> list[str]:
    text = expr.lower()
    if text.startswith("@") and text not in _SHORTHANDS:
        raise InvalidInput(f"unknown cron shorthand {expr!r}; use one of: {', '.join(_SHORTHANDS)}")
    if text.startswith(("tz=", "cron_tz=")):
        raise _refusal(expr, "names a zone; pass that as tz=")
    # No field begins or ends with a comma or a dash, so a space beside one parts no fields.
    text = re.sub(r"[\u2010-\u2014\u2212]", "-", " ".join(_SHORTHANDS.get(text, text).split()))
    fields = re.sub(r" ?([,-]) ?", r"\1", text).split()
    if len(fields) == 7 and fields[6] != "*":
        raise _refusal(expr, f"has 7 fields, and a job takes no year; it needs {_SHAPE}")
    if len(fields) not in (5, 6, 7):
        raise _refusal(expr, f"has {len(fields)} fields; it needs {_SHAPE}")
    return fields


def _term(field: _Field, typed: str) -> _Term:
    """Raises `ValueError` if the field does not take it."""
    text = "*" if typed == "?" else re.sub(r"^/", "*/", typed)
    if field is _WEEKDAY and (nth := _NTH_WEEKDAY.fullmatch(text)):
        return _Term(typed, f"{field.value(nth['day'])}{nth['nth']}")
    if (parts := _TERM.fullmatch(text)) is None or (step := int(parts["step"] or 1)) == 0:
        raise ValueError(typed)
    first, last = parts["first"], parts["last"]
    if field is _DAY and first in ("l", "lw") and last is None:
        return _Term(typed, first, (), step)
    if first is None:
        # It keeps its star, which decides how the day fields combine.
        return _Term(typed, text, field.span(field.low, field.high)[::step], step)
    start = field.value(first)
    end = field.value(last) if last else field.high if parts["step"] else start
    if field is _DAY and start > end and step > 1:
        raise ValueError(typed)  # where it lands would depend on the month's length
    values = field.span(start, end)[::step]
    return _Term(typed, ",".join(map(str, values)), values, step)


def _too_late(days: Sequence[_Term], months: Sequence[_Term]) -> bool:
    """Whether none of the months has any of the days."""
    longest = max(_MONTH_LENGTHS[month - 1] for term in months for month in term.values)
    return min(min(term.values, default=1) for term in days) > longest


def _other_dialect(typed: Sequence[str]) -> str | None:
    """A question mark or a year shows that it may be written for a scheduler that differs."""
    six = ["0", *typed] if len(typed) == 5 else typed
    if len(typed) == 6 and "?" in (typed[2], typed[4]):
        return (
            "looks like one of AWS, which ends with a year, but six fields begin with seconds "
            "here; drop the year, and give any day of the week by name"
        )
    if "?" in (*six[:3], six[4]):
        return "has a ? outside its day fields; write * or a number"
    numbers = [int(day) for day in re.findall(r"(?<![#/0-9])[0-9]+", six[5])]
    quartz = len(typed) == 7 or (len(typed) == 6 and six[3] == "?")
    if quartz and numbers and all(1 <= number <= 7 for number in numbers):
        theirs, ours = _WEEKDAY.names[numbers[0] - 1], _WEEKDAY.names[numbers[0] % 7]
        return (
            f"is ambiguous: day {numbers[0]} is {theirs.title()} in Quartz, and {ours.title()} in "
            f"cron; write days by name, such as {theirs[:3].upper()} or {ours[:3].upper()}"
        )
    return None


def _idle_steps(typed: Sequence[str], terms: Sequence[Sequence[_Term]]) -> Iterator[str]:
    """The steps that are never taken, because a field starts afresh each time round."""
    for field, each in zip(_FIELDS, terms, strict=True):
        for term in each:
            if len(term.values) <= 1 and term.step not in (1, field.cycle):
                yield (
                    f"has a step that is too large for its {field.name} field: {term.typed!r} is "
                    f"one value, since a step does not carry over; {_instead(typed, field, term)}"
                )


def _instead(typed: Sequence[str], field: _Field, term: _Term) -> str:
    """The jobs that do run at every step, where those are few."""
    place = _FIELDS.index(field) - (len(typed) == 5)
    if field in (_SECOND, _MINUTE) and typed[place : place + 2] == [f"*/{term.step}", "*"]:
        above = _MINUTE if field is _SECOND else _HOUR
        period = math.lcm(term.step, 60) // 60
        starts = [divmod(start, 60) for start in range(0, period * 60, term.step)]
        if above.cycle % period == 0 and len(starts) <= 4:
            pairs = [
                f"{small} {f'{large}-{above.high}' if large else '*'}" for large, small in starts
            ]
            jobs = [[*typed[:place], f"{pair}/{period}", *typed[place + 2 :]] for pair in pairs]
            lead = "write" if len(jobs) == 1 else "schedule a job for each of"
            return f"{lead} {' and '.join(repr(' '.join(job)) for job in jobs)}"
    return "list the times, or for any other interval loop over ctx.sleep in a resumable task"
