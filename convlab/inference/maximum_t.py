"""The null distribution of the largest |t| in a family of comparisons: Tukey's and Dunnett's.

The tail G(x) = P(max |z| > x) for a known variance is tabulated once for each family. With finite
degrees of freedom, P(max |t| > t) is the mean of G(ts) over the ratio s of the estimated to the
true standard error, which is a one-dimensional integral of the interpolated table.
"""

import itertools
import math

import numpy as np
from numpy.polynomial import Chebyshev
from scipy import special
from scipy.interpolate import CubicSpline
from scipy.optimize.elementwise import find_root

from convlab.arrays import Matrix, Vector
from convlab.families.stirling import compute_stirling_error
from convlab.inference.distributions import compute_t_critical_value, compute_tail_probability

_KNOTS = np.concatenate([np.arange(0, 8, 1 / 128), np.arange(8, 39.1, 1 / 16)])
"""The values of x at which log G is tabulated. G underflows before the last."""
_RANGE_STEP = 1 / 8
_RANGE_NODES = np.arange(-8, 8, _RANGE_STEP)
"""The trapezoidal rule over the smallest of the means, in standard deviations."""
_TRUNCATION_ERROR = 1e-14
"""The relative part of the integral over s that lies beyond each of its limits."""
_MIN_NODE_COUNT = 48
"""The number of nodes in log s that resolves the density of s, when its df are large."""
_STEP_TIMES_LOG_SIZE = 0.4
"""G falls from 1 to 0 over an interval of log x that shrinks as 1 / log(number of comparisons)."""
_CHUNK_SIZE = 256
"""The number of p-values that are integrated together, which bounds the memory."""
_INTERPOLATION_DEGREE = 24
"""The degree of the polynomial in 1/√df for critical values. Each costs one root search."""
_QUANTILE_TOLERANCE = 1e-11
_BRACKET_MARGIN = 0.01
"""Widens the bracket of a log critical value, which can equal either of its bounds."""
_SAMPLE_COUNT = 2**18
"""The total number of quasi-random points in Dunnett's distribution."""
_MAX_POOL_ENTRIES = 2**22
"""Limits the memory and time for generating the points, in a large family."""
_COLLINEARITY_TOLERANCE = 1e-9
"""Two statistics whose correlation is this close to ±1 are the same test."""


class MaximumT:
    """The distribution of the largest of `comparison_count` correlated |t| statistics.

    `log_tail` holds log G at `_KNOTS`.
    """

    def __init__(self, log_tail: Vector, comparison_count: int) -> None:
        self._log_tail, self._comparison_count = CubicSpline(_KNOTS, log_tail), comparison_count

    def compute_p_values(self, t: Vector, df: Vector) -> Vector:
        """Return the probabilities that the maximum exceeds |`t`|, with `df` degrees of freedom."""
        t, df = np.broadcast_arrays(np.abs(t), df)
        p_values = np.exp(self._log_tail(np.minimum(t, _KNOTS[-1])))
        finite = np.flatnonzero(np.isfinite(df))
        finite = finite[np.argsort(df[finite])]  # similar df need similar numbers of nodes
        for start in range(0, len(finite), _CHUNK_SIZE):
            chunk = finite[start : start + _CHUNK_SIZE]
            p_values[chunk] = self._integrate_over_scale(t[chunk, None], df[chunk, None])
        return np.minimum(p_values, 1)

    def _integrate_over_scale(self, t: Matrix, df: Matrix) -> Vector:
        """Return the mean of G(`t` s), for `df` s² ~ χ²(`df`), by the trapezoidal rule in log s.

        G(x) is within a factor of the family size of a normal tail, so the integrand is close to
        the density of (`df` + `t`²) s² ~ χ²(`df`). Limits from that keep small p-values accurate.
        """
        shape, tail = df / 2, _TRUNCATION_ERROR / self._comparison_count
        lower, upper = (
            np.log(np.maximum(2 * invert(shape, tail), np.finfo(float).tiny) / (df + t**2)) / 2
            for invert in (special.gammaincinv, special.gammainccinv)
        )
        max_step = _STEP_TIMES_LOG_SIZE / (3 + math.log(self._comparison_count))
        node_count = max(_MIN_NODE_COUNT, math.ceil((upper - lower).max() / max_step))
        step = (upper - lower) / node_count
        log_s = lower + step * np.arange(node_count + 1)
        log_constant = np.log(df / math.pi) / 2 - compute_stirling_error(1 / shape)
        log_density = log_constant + shape * (2 * log_s - np.expm1(2 * log_s))
        log_tail = self._log_tail(np.minimum(t * np.exp(log_s), _KNOTS[-1]))
        return (step * np.exp(log_density + log_tail)).sum(axis=1)

    def compute_critical_values(self, level: float, df: Vector) -> Vector:
        """Return the `level` quantiles of the maximum, with `df` degrees of freedom."""
        alpha = 2 * compute_tail_probability(level)

        def find_log_quantiles(abscissas: Vector) -> Vector:
            with np.errstate(divide="ignore"):
                df = abscissas**-2
            unadjusted, bonferroni = (
                np.log(compute_t_critical_value(1 - alpha / count, df))
                for count in (1, self._comparison_count)
            )
            return find_root(
                lambda x, df: np.log(self.compute_p_values(np.exp(x), df) / alpha),
                (unadjusted - _BRACKET_MARGIN, bonferroni + _BRACKET_MARGIN),
                args=(df,),
                tolerances={"xatol": _QUANTILE_TOLERANCE},
            ).x

        distinct, inverse = np.unique(df**-0.5, return_inverse=True)
        if len(distinct) <= _INTERPOLATION_DEGREE:
            return np.exp(find_log_quantiles(distinct))[inverse]
        domain = distinct[0], distinct[-1] + _QUANTILE_TOLERANCE  # df may differ by rounding only
        interpolant = Chebyshev.interpolate(find_log_quantiles, _INTERPOLATION_DEGREE, domain)
        return np.exp(interpolant(distinct))[inverse]


def build_tukey_distribution(mean_count: int) -> MaximumT:
    """Return the distribution for all pairs of k = `mean_count` independent means.

    The maximum is their range w divided by √2. Given that the smallest mean is z, the range
    exceeds w with probability 1 − (1 − Q(z + w) / Q(z))^(k − 1), where Q is the normal upper tail.
    """
    width = math.sqrt(2) * _KNOTS[1:, None]
    z = _RANGE_NODES - width / 2
    log_above = special.log_ndtr(-z)
    beyond = np.exp(special.log_ndtr(-z - width) - log_above)
    exceedance = -np.expm1(special.xlog1py(mean_count - 1, -beyond))
    log_integrand = (mean_count - 1) * log_above - z**2 / 2 + np.log(exceedance)
    log_constant = math.log(mean_count * _RANGE_STEP / math.sqrt(2 * math.pi))
    log_tail = log_constant + special.logsumexp(log_integrand, axis=1)
    return MaximumT(np.r_[0, log_tail], math.comb(mean_count, 2))


def build_dunnett_distribution(covariance: Matrix) -> MaximumT:
    """Return the distribution for comparisons with any `covariance`, which may be singular.

    Given the residuals of the other statistics on zᵢ, |zᵢ| is the largest when zᵢ exceeds a
    threshold c, or by symmetry lies below its opposite. So G(x) = 2 Σᵢ E Q(max(x, c)), where Q is
    the normal upper tail. The mean is over fixed Sobol points, so the result is reproducible, and
    its relative error vanishes in the tail.
    """
    from scipy.stats import qmc

    sd = np.sqrt(covariance.diagonal())
    correlation = covariance / np.outer(sd, sd)
    is_distinct = ~np.tril(np.abs(correlation) > 1 - _COLLINEARITY_TOLERANCE, -1).any(axis=1)
    correlation = correlation[np.ix_(is_distinct, is_distinct)]
    count = len(correlation)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    factor = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)))[:, ::-1]
    # The statistics take turns over one pool of points, whose size is a power of 2.
    shift = (count - 1).bit_length()
    point_count, pool_size = _SAMPLE_COUNT >> shift, min(_SAMPLE_COUNT, _MAX_POOL_ENTRIES >> shift)
    pool = special.ndtri(qmc.Sobol(count, bits=52, rng=0).random(pool_size)) @ factor.T
    blocks = itertools.cycle(pool.reshape(-1, point_count, count))
    thresholds = np.empty((count, point_count))
    for i, (row, z) in enumerate(zip(correlation, blocks, strict=False)):
        residuals, rho = np.delete(z - z[:, [i]] * row, i, axis=1), np.delete(row, i)
        bounds = np.maximum(residuals / (1 - rho), -residuals / (1 + rho))
        thresholds[i] = bounds.max(axis=1, initial=0)
    ordered = np.sort(thresholds, axis=None)
    below_counts = np.searchsorted(ordered, _KNOTS, side="right")
    tail_sums = np.r_[np.cumsum(special.ndtr(-ordered[::-1]))[::-1], 0]
    with np.errstate(divide="ignore"):
        log_sums = np.logaddexp(
            np.log(below_counts) + special.log_ndtr(-_KNOTS), np.log(tail_sums[below_counts])
        )
    return MaximumT(np.minimum(log_sums + math.log(2 / point_count), 0), count)
