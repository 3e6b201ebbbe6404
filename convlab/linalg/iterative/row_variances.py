"""The quadratic forms z'ΛC⁻¹Λ'z of rows z of Z, each to a given relative error.

Where levels are linked only through a long chain, the blocks of C⁻¹ are far larger than a row's
form, which their errors then dominate. The probes' replicates show which rows those are. They are
solved for, unless they are so many that more probes cost less.
"""

import numpy as np

from convlab.arrays import Indices, Matrix, Vector
from convlab.linalg.iterative.deflation import find_deflation_bases
from convlab.linalg.iterative.estimation import InverseEstimator
from convlab.linalg.iterative.lanes import LANE_COUNT
from convlab.linalg.iterative.probes import REPLICATE_COUNT, Probes
from convlab.linalg.iterative.solver import IterativeFactorization

_MAX_RELATIVE_ERROR = 0.02
"""The standard error of a variance. The worst of many standard deviations is then off by 4%."""
_PROBE_COUNTS = (120, 960)
"""The further numbers of probes that are tried."""
_SOLVES_PER_PROBE = 16
"""Rows that may be solved for, for each probe. The next number of probes would cost as much."""


def estimate_row_variances(
    factorization: IterativeFactorization, values: Matrix, first_row: int = 0
) -> Vector:
    """Return the forms for the rows from `first_row` on, for a `factorization` of one matrix.

    `values` are the nonzero entries of all rows of its pattern, as coefficients × rows.
    """
    pattern, (member,) = factorization.symbolic, factorization.members
    bases, fit_count = find_deflation_bases(member.system, member.probes), member.probes.count

    def compute_forms(panels: Vector) -> Vector:
        return pattern.compute_quadratic_forms(values, panels[None])[0, first_row:]

    for count in fit_count, *(each for each in _PROBE_COUNTS if each > fit_count):
        estimator = InverseEstimator(member.system, Probes(pattern, bases, count, True))
        variances = compute_forms(estimator.compute_covariance())
        replicates = [compute_forms(panels) for _, panels in estimator.generate_replicates(True)]
        errors = np.std(replicates, axis=0, ddof=1) / REPLICATE_COUNT**0.5
        rows = np.flatnonzero(errors > _MAX_RELATIVE_ERROR * variances)
        rows = rows[np.argsort(variances[rows] / errors[rows])]
        keys = [each.codes[first_row + rows] for each in pattern.groupings]
        _, firsts, inverse = np.unique(
            np.vstack([*keys, values[:, first_row + rows]]), True, True, axis=1
        )
        if len(firsts) <= _SOLVES_PER_PROBE * count:
            break
    worst = np.argsort(firsts)[: _SOLVES_PER_PROBE * count]
    distinct = variances[rows[firsts]]
    for start in range(0, len(worst), LANE_COUNT):
        chunk = worst[start : start + LANE_COUNT]
        distinct[chunk] = _solve_rows(factorization, values, first_row + rows[firsts[chunk]])
    variances[rows] = distinct[inverse]
    return variances


def _solve_rows(factorization: IterativeFactorization, values: Matrix, rows: Indices) -> Vector:
    """Return the forms for `rows`, by conjugate gradients."""
    pattern = factorization.symbolic
    vectors = np.zeros((len(rows), pattern.column_count))
    for grouping in pattern.groupings:
        by_level = grouping.view_by_level(vectors)
        by_level[np.arange(len(rows)), grouping.codes[rows]] = values[grouping.coefficients, rows].T
    return np.vecdot(vectors, factorization.solve(vectors[None]).effects[0])
