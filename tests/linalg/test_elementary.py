"""The vectorized elementary functions against mpmath and NumPy."""

import mpmath
import numpy as np
import pytest
from scipy import special

from convlab.arrays import EPSILON
from convlab.linalg.elementary import compute_exp, compute_log_expit

SPECIAL_VALUES = [0.0, -0.0, 5e-324, 709.78, 709.79, 745.0, 746.0, 1e300, np.inf, np.nan]


@pytest.mark.parametrize(
    ("function", "reference"),
    [(compute_exp, mpmath.exp), (compute_log_expit, lambda x: -mpmath.log1p(mpmath.exp(-x)))],
)
def test_relative_error_is_below_three_epsilons(function, reference):
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.uniform(-limit, limit, 500) for limit in (1e-9, 1, 40, 700)])
    with mpmath.workdps(40):
        pairs = zip(values.tolist(), function(values).tolist(), strict=True)
        assert max(abs(actual / reference(x) - 1) for x, actual in pairs) < 3 * EPSILON


@pytest.mark.parametrize(
    ("function", "reference"), [(compute_exp, np.exp), (compute_log_expit, special.log_expit)]
)
def test_overflow_underflow_and_nan_match_reference(function, reference):
    values = np.outer(SPECIAL_VALUES, [1, -1]).T  # not C-contiguous
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(function(values), reference(values), rtol=1e-14, atol=1e-323)


def test_result_is_independent_of_position():
    values = np.random.default_rng(0).normal(size=37)
    assert compute_exp(values).tolist() == [compute_exp(value) for value in values]
