"""Amounts of money, tokens or anything else, by unit.

They are kept as whole numbers of 10⁻¹⁸ of a unit, so that sums are exact: three charges of 0.1 use
up a budget of 0.3. A float counts as the decimal that it prints as.
"""

from __future__ import annotations

import decimal
from collections.abc import Iterable, Mapping

from creche.model import validation
from creche.model.errors import InvalidInput

Amounts = Mapping[str, int]
#: What a user may give as an amount.
Number = float | decimal.Decimal

#: The most units that one task, or one session, can be charged in.
UNITS = 256
_UNIT_LENGTH = 100
_PLACES = 18
_ONE: int = 10**_PLACES
_MOST = 10**18
# Wide enough for any amount, whatever the host has done to the thread's own context.
_EXACT = decimal.Context(prec=2 * _PLACES + 2)


def checked(given: object, subject: str) -> dict[str, int]:
    """Amounts from a user. Units are taken in lower case, so ``USD`` cannot slip past ``usd``."""
    if not isinstance(given, Mapping):
        raise InvalidInput(
            f'{subject} must map units to amounts, as in {{"usd": 5}}; got {type(given).__name__}'
        )
    if len(given) > UNITS:
        raise InvalidInput(f"{subject} has {len(given):,} units; the limit is {UNITS}")
    amounts = {}
    for typed, number in given.items():
        unit = validation.name(typed, f"a unit of {subject}").casefold()
        if len(unit) > _UNIT_LENGTH:
            raise InvalidInput(f"a unit of {subject} is longer than {_UNIT_LENGTH} characters")
        if unit in amounts:
            raise InvalidInput(f"{subject} names the unit {unit!r} twice")
        amounts[unit] = _scaled(number, unit, subject)
    return amounts


def _scaled(number: object, unit: str, subject: str) -> int:
    if type(number) is int and 0 <= number <= _MOST:
        return number * _ONE
    if isinstance(number, bool) or not isinstance(number, int | float | decimal.Decimal):
        raise InvalidInput(f"{unit!r} in {subject} must be a number, not {type(number).__name__}")
    exact = decimal.Decimal(float.__repr__(number) if isinstance(number, float) else number)
    if not exact.is_finite() or not 0 <= exact <= _MOST:
        raise InvalidInput(f"{unit!r} in {subject} must be from 0 to 1e18; got {exact:.6g}")
    return round(exact.scaleb(_PLACES, _EXACT))


def public(amounts: Amounts) -> dict[str, float]:
    """As users get them: an ``int`` where it is whole, and otherwise the nearest ``float``."""
    return {unit: n / _ONE if n % _ONE else n // _ONE for unit, n in sorted(amounts.items())}


def in_words(amounts: Mapping[str, float]) -> str:
    """`public` amounts, as in ``1,200 tokens, 0.03 usd``."""
    return ", ".join(f"{_readable(n):,f} {unit}" for unit, n in amounts.items())


def _readable(number: float) -> decimal.Decimal:
    # A price that was worked out in floats, such as 0.1 * 3, has noise after 15 digits.
    return decimal.Decimal(number if isinstance(number, int) else f"{number:.15g}")


def plus(amounts: Amounts, more: Amounts, sign: int = 1) -> dict[str, int]:
    total = dict(amounts)
    for unit, n in more.items():
        total[unit] = total.get(unit, 0) + sign * n
    return total


def minus(amounts: Amounts, less: Amounts) -> dict[str, int]:
    """What is left, in the units of which any is."""
    return {unit: n for unit, n in plus(amounts, less, -1).items() if n > 0}


def total(parts: Iterable[Amounts]) -> dict[str, int]:
    summed: dict[str, int] = {}
    for part in parts:
        summed = plus(summed, part)
    return summed
