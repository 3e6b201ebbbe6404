"""A small-sample reference distribution for the likelihood-ratio test of fixed effects.

In a linear model with n rows and ν residual degrees of freedom, the statistic for q constraints is
exactly n log(1 + qF/ν), where F has the F(q, ν) distribution. Here ν is Satterthwaite's for the
constraints, and n/ν is the factor by which maximum likelihood underestimates their variance. That
is exact for the effects within one stratum of a balanced design, and tends to χ² as ν grows.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from convlab.arrays import Matrix
from convlab.inference.distributions import compute_f_p_value
from convlab.inference.wald import WaldInference

_NOMINAL_LEVEL, _MAX_ACTUAL_LEVEL = 0.05, 0.06
"""The χ² test, which other software reports, is kept if its level is within this bound."""


class FCalibration(NamedTuple):
    """The q, ν and n of the reference distribution."""

    numerator_df: int
    df: float
    effective_count: float

    def compute_p_value(self, statistic: float) -> float:
        """Return the probability that the likelihood-ratio statistic exceeds `statistic`."""
        f = self.df / self.numerator_df * float(special.expm1(statistic / self.effective_count))
        return compute_f_p_value(f, self.numerator_df, self.df)


def find_f_calibration(
    hypothesis: Matrix, corrected: WaldInference, uncorrected: WaldInference
) -> FCalibration | None:
    """Return the calibration for the constraints `hypothesis`, or None to use χ².

    `uncorrected` has the maximum-likelihood covariance of β̂, and `corrected` the small-sample one.
    The result is None if χ² is accurate, or if the constraints involve separated coefficients.
    """
    numerator_df, df, *_ = corrected.compute_f_test(hypothesis)
    if not math.isfinite(df):
        return None
    covariances = (wald.compute_covariance(hypothesis) for wald in (uncorrected, corrected))
    variance_ratio = float(np.trace(np.linalg.solve(*covariances))) / numerator_df
    calibration = FCalibration(numerator_df, df, df * max(variance_ratio, 1))
    actual_level = calibration.compute_p_value(special.chdtri(numerator_df, _NOMINAL_LEVEL))
    return calibration if actual_level > _MAX_ACTUAL_LEVEL else None
