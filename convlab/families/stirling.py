"""The error of Stirling's formula: the remainder of log Γ once its large terms are subtracted.

Log-densities are written as a saturated term minus half a deviance, as in C. Loader, "Fast and
accurate computation of binomial probabilities" (2000). The functions take z = 1/x, so x may be
infinite.
"""

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy import special

from convlab.arrays import Vector

LOG_TWO_PI = float(np.log(2 * np.pi))

_SERIES_LIMIT = 0.1
"""Below this z, nine terms of the asymptotic series are accurate to double precision."""
_ORDERS = np.arange(2, 20, 2)
_DERIVATIVE_COEFFICIENTS = special.bernoulli(_ORDERS[-1])[_ORDERS] / _ORDERS
_COEFFICIENTS = _DERIVATIVE_COEFFICIENTS / (_ORDERS - 1)


def compute_stirling_error(z: Vector | float) -> Vector:
    """Compute δ(z) = log Γ(x) - (x - ½) log x + x - ½ log 2π = z/12 - z³/360 + …, at x = 1/z."""
    x, series_z = 1 / np.maximum(z, _SERIES_LIMIT), np.minimum(z, _SERIES_LIMIT)
    direct = special.gammaln(x) - (x - 0.5) * np.log(x) + x - LOG_TWO_PI / 2
    return np.where(z < _SERIES_LIMIT, series_z * polyval(series_z**2, _COEFFICIENTS), direct)


def compute_stirling_error_derivative(z: Vector | float) -> Vector:
    """Compute dδ/dz."""
    x, series_z = 1 / np.maximum(z, _SERIES_LIMIT), np.minimum(z, _SERIES_LIMIT)
    direct = x * (x * (np.log(x) - special.digamma(x)) - 0.5)
    return np.where(z < _SERIES_LIMIT, polyval(series_z**2, _DERIVATIVE_COEFFICIENTS), direct)
