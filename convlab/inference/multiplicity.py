"""Adjustment of p-values and intervals for a family of simultaneous comparisons."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
import pandas as pd

from convlab.arrays import Indices, Matrix, Vector
from convlab.inference.distributions import compute_t_critical_value, compute_tail_probability

type Adjustment = Literal["tukey", "dunnett", "holm", "bonferroni", "none"]


def adjust_for_multiplicity(
    table: pd.DataFrame,
    strata: Indices,
    adjust: Adjustment,
    level: float,
    compute_covariance: Callable[[Indices], Matrix],
) -> pd.DataFrame:
    """Return the t tests `table` with p-values and intervals adjusted within each of `strata`.

    Non-estimable rows belong to no family. `compute_covariance` gives the covariance matrix of the
    rows with the given indices. Holm's method has no intervals of its own, and gets Bonferroni's.
    """
    from convlab.inference import maximum_t  # its SciPy modules would slow every import of Fit

    t, df, unadjusted = (table[name].to_numpy() for name in ("statistic", "df", "p_value"))
    tested = np.flatnonzero(~np.isnan(unadjusted))
    if adjust == "none" or not len(tested):
        return table
    families = np.split(tested, np.flatnonzero(np.diff(strata[tested])) + 1)
    p_values, critical_values = np.full((2, len(table)), np.nan)
    batches = [(len(rows), rows) for rows in families]
    if adjust in ("tukey", "bonferroni"):  # families of one size share a distribution
        sizes = np.bincount(strata[tested])[strata[tested]]
        batches = [(size, tested[sizes == size]) for size in np.unique(sizes).tolist()]
    for size, rows in batches:
        bonferroni = np.minimum(size * unadjusted[rows], 1)
        if size == 1 or adjust in ("holm", "bonferroni"):
            p_values[rows] = _step_down(unadjusted[rows]) if adjust == "holm" else bonferroni
            coverage = 1 - 2 * compute_tail_probability(level) / size
            critical_values[rows] = compute_t_critical_value(coverage, df[rows])
            continue
        if adjust == "tukey":  # for the fewest means that have this many pairs
            mean_count = math.ceil(0.5 + math.sqrt(0.25 + 2 * size))
            distribution = maximum_t.build_tukey_distribution(mean_count)
        else:
            distribution = maximum_t.build_dunnett_distribution(compute_covariance(rows))
        adjusted = distribution.compute_p_values(t[rows], df[rows])
        p_values[rows] = np.clip(adjusted, unadjusted[rows], bonferroni)
        critical_values[rows] = distribution.compute_critical_values(level, df[rows])
    estimates, half_widths = table["estimate"], critical_values * table["se"]
    return table.assign(
        p_value=p_values, lower=estimates - half_widths, upper=estimates + half_widths
    )


def _step_down(p_values: Vector) -> Vector:
    """Return Holm's adjusted `p_values`."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)]
