"""P-values and critical values. Infinite degrees of freedom give the normal or χ² limit."""

import math
from collections.abc import Collection
from numbers import Real

import numpy as np
from scipy import special

from convlab.arrays import Vector
from convlab.errors import ConvlabError


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `ConvlabError` if `value`, of the option `name`, is not in `choices`."""
    if value not in tuple(choices):
        raise ConvlabError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}.")


def compute_tail_probability(level: float) -> float:
    """Return the probability in each tail of an equal-tailed interval with coverage `level`."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ConvlabError(f"level is a probability such as 0.95, not {level!r}.")
    return (1 - level) / 2


def compute_normal_critical_value(level: float) -> float:
    """Return the two-sided normal critical value for the confidence `level`."""
    return -float(special.ndtri(compute_tail_probability(level)))


def compute_t_critical_value(level: float, df: Vector | float) -> Vector:
    """Return the two-sided critical values of t with `df` degrees of freedom for `level`."""
    return np.where(
        np.isinf(df),
        compute_normal_critical_value(level),
        -special.stdtrit(df, compute_tail_probability(level)),
    )


def compute_t_p_value(statistic: Vector, df: Vector) -> Vector:
    """Return the two-sided p-values of the t `statistic` with `df` degrees of freedom."""
    lower_tail = -np.abs(statistic)
    return 2 * np.where(np.isinf(df), special.ndtr(lower_tail), special.stdtr(df, lower_tail))


def compute_f_p_value(statistic: float, numerator_df: float, df: float) -> float:
    """Return the upper-tail p-value of F, or of χ² / `numerator_df` if `df` is infinite."""
    if math.isinf(df):
        return float(special.chdtrc(numerator_df, numerator_df * statistic))
    return float(special.fdtrc(numerator_df, df, statistic))
