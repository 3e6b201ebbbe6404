"""The rounding intervals of printed numbers."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from convlab.arrays import Vector

_FULL_PRECISION = 12
"""Numbers with this many significant digits count as not rounded."""


def compute_half_widths(
    numbers: Sequence[Any], *, exact_zero: bool, decimals: int | None = None
) -> Vector:
    """Compute half a unit in the last printed digit of each number.

    A string shows its own precision. Floats have lost their trailing zeros, so they are assumed to
    share the largest number of decimals or of significant digits among them, whichever gives the
    wider interval. The largest float is assumed to have at least two significant digits.

    Parameters
    ----------
    numbers : sequence of float or str
        The numbers of one argument.
    exact_zero : bool
        Whether a zero without decimals is exact.
    decimals : int, optional
        The minimum number of decimals of a float. It replaces the two significant digits.

    Returns
    -------
    ndarray
        The half-widths, with 0 for an exact number.
    """
    values = [Decimal(number if isinstance(number, str) else str(number + 0)) for number in numbers]
    pairs = list(zip(numbers, values, strict=True))
    floats = [value.normalize() for number, value in pairs if value and not isinstance(number, str)]
    digit_count = max([2, *(len(value.as_tuple().digits) for value in floats)])
    min_exponent = min(map(_get_last_digit_exponent, floats), default=np.inf)
    if decimals is None:
        max_exponent = max((value.adjusted() - 1 for value in floats), default=-np.inf)
    else:
        max_exponent = -decimals

    def infer_exponent(number: Any, value: Decimal) -> float:
        if isinstance(number, str):
            is_plain_zero = not value and ("." not in number or "e" in number.lower())
            is_unrounded = len(value.as_tuple().digits) >= _FULL_PRECISION
            is_exact = is_unrounded or (is_plain_zero and exact_zero)
            return -np.inf if is_exact else _get_last_digit_exponent(value)
        if digit_count >= _FULL_PRECISION or (not value and exact_zero):
            return -np.inf
        exponent = value.adjusted() + 1 - digit_count if value else min_exponent
        return min(max(min_exponent, exponent), max_exponent)

    return 0.5 * 10.0 ** np.array([infer_exponent(*pair) for pair in pairs], dtype=float)


def _get_last_digit_exponent(value: Decimal) -> int:
    return int(value.as_tuple().exponent)
