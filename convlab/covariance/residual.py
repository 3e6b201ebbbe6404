"""The parameters of a residual covariance R = D C D, with SDs D and a correlation matrix C.

They have three forms, each with leading batch axes:

- *Parameters* are the SDs, one for all levels or one for each, and then those of the `Correlation`.
  The deviance is differentiated in these. Their common scale is arbitrary, as σ² is profiled out.
- *θ*, which users and bounded optimizers see, omits the first SD and is relative to it. So σ is the
  residual SD of the first level.
- *Unconstrained* values are what the solver moves. Every one gives valid parameters, and a bound is
  reached at a finite value, where the curvature has the sign of the gradient in the parameter.
"""

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor, Vector
from convlab.covariance.correlation import Autoregression, StationaryCorrelation, build_correlation
from convlab.errors import ConvlabError
from convlab.formula.design import ResidualTerm

MAX_RESIDUAL_PARAMETERS = 500
"""A Hessian takes one gradient for each parameter. `us` reaches this limit at 31 levels."""
MAX_TOEPLITZ_LAG = 100
"""The time for a Hessian grows with the fourth power of the longest lag."""
_MIN_SD, _MIN_BOUND_DISTANCE = 1e-7, 1e-9
"""An SD, where the largest is about 1, and a correlation stay this far from their bounds. R is then
regular, and the gradient keeps seven digits where only the fixed effects keep the deviance finite.
"""


class ResidualStructure:
    """The covariance matrices that `term` allows.

    Attributes
    ----------
    sd_count, parameter_count
        The number of SDs, and that of all parameters.
    theta_names, lower_bounds, upper_bounds
        Those of θ.
    margins
        For each parameter, its least distance from a bound.

    Raises
    ------
    ConvlabError
        If there are more than `MAX_RESIDUAL_PARAMETERS` parameters.
    """

    def __init__(self, term: ResidualTerm) -> None:
        self.term, level_count = term, len(term.levels)
        size = level_count if term.positions is None else term.max_lag + 1
        _validate_size(term)
        self.correlation, is_homogeneous = build_correlation(term.structure, size)
        correlation = self.correlation
        self.sd_count = 1 if is_homogeneous else level_count
        self.parameter_count = self.sd_count + correlation.parameter_count
        self.is_correlated = correlation.parameter_count > 0
        names = [] if is_homogeneous else list(term.levels)[1:]
        names += correlation.name_parameters(term.levels)
        self.theta_names = tuple(f"Residual.{name}" for name in names)
        self._lower = np.append(np.zeros(self.sd_count), correlation.lower_bounds)
        self._upper = np.append(np.full(self.sd_count, np.inf), correlation.upper_bounds)
        self.lower_bounds, self.upper_bounds = self._lower[1:], self._upper[1:]
        self.is_sd = np.arange(self.parameter_count) < self.sd_count
        self.margins = np.where(self.is_sd, _MIN_SD, _MIN_BOUND_DISTANCE)
        self._centre = (correlation.lower_bounds + correlation.upper_bounds) / 2
        self._radius = correlation.upper_bounds - self._centre - _MIN_BOUND_DISTANCE

    def validate_row_counts(self, row_counts: np.ndarray) -> None:
        """Raise ConvlabError if most SDs have one row, as for a covariate, given their counts."""
        single_count, term = np.count_nonzero(row_counts == 1), self.term
        if 2 * single_count > self.sd_count:
            raise ConvlabError(
                f"residual={term.text!r} has a variance for each value of '{term.variable}', and "
                f"{single_count:,} of those {self.sd_count:,} values occur in only one row. Group "
                "them into a few levels, or give known relative variances as weights."
            )

    def split(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the entries of `parameters` for the SDs, and those for the correlation."""
        return parameters[..., : self.sd_count], parameters[..., self.sd_count :]

    def locate_sds(self, level_codes: Indices) -> Indices:
        """Return the index among the parameters of the SD of each of `level_codes`."""
        return level_codes if self.sd_count > 1 else np.zeros(level_codes.shape, np.intp)

    def constrain(self, unconstrained: Matrix) -> Matrix:
        """Return the parameters.

        The deviance is linear in an SD near zero if the levels are correlated, and otherwise in the
        variance. Whichever it is, that is the square of the unconstrained value.
        """
        roots, angles = self.split(unconstrained)
        sds = roots**2 + _MIN_SD if self.is_correlated else np.hypot(roots, _MIN_SD)
        return np.concatenate([sds, self._centre + self._radius * np.sin(angles)], axis=-1)

    def unconstrain(self, parameters: Matrix) -> Matrix:
        """Return the unconstrained values of the nearest valid `parameters`."""
        sds, correlations = self.split(parameters)
        squares = sds - _MIN_SD if self.is_correlated else sds**2 - _MIN_SD**2
        sines = np.clip((correlations - self._centre) / self._radius, -1, 1)
        return np.concatenate([np.sqrt(np.maximum(squares, 0)), np.arcsin(sines)], axis=-1)

    def differentiate_constraint(self, unconstrained: Matrix) -> tuple[Matrix, Matrix]:
        """Return each parameter's derivative, and the curvature that a unit gradient in it causes.

        That curvature is the part of the Hessian that the information lacks, and all of it on the
        boundary.
        """
        roots, angles = self.split(unconstrained)
        slopes, curvatures = 2 * roots, np.full(roots.shape, 2.0)
        if not self.is_correlated:
            curvatures = 1 / np.hypot(roots, _MIN_SD)
            slopes = roots * curvatures
        return (
            np.concatenate([slopes, self._radius * np.cos(angles)], axis=-1),
            np.concatenate([curvatures, -self._radius * np.sin(angles)], axis=-1),
        )

    def extract_theta(self, parameters: Matrix) -> Matrix:
        """Return θ."""
        return (parameters / np.where(self.is_sd, parameters[..., :1], 1.0))[..., 1:]

    def build_parameters(self, theta: Matrix) -> Matrix:
        """Return the parameters for `theta`, in which the first SD is 1."""
        return np.concatenate([np.ones((*theta.shape[:-1], 1)), theta], axis=-1)

    def compute_bound_offsets(self, parameters: Matrix) -> Matrix:
        """Return each parameter minus its nearer bound."""
        below, above = parameters - self._lower, parameters - self._upper
        return np.where(below < -above, below, above)

    def compute_correlations(self, parameters: Matrix, rows: Indices, columns: Indices) -> Matrix:
        """Return the entries of C for the pairs of levels `rows` and `columns`.

        A toep structure has none for a lag that is longer than any within a subject: those are NaN.
        """
        correlation, own = self.correlation, self.split(parameters)[1]
        if not isinstance(correlation, StationaryCorrelation):
            return correlation.build_matrix(own)[..., rows, columns]
        lags = self._compute_lags(rows, columns)
        if isinstance(correlation, Autoregression):
            return own.reshape(own.shape[:-1] + (1,) * lags.ndim) ** lags
        correlations = correlation.compute_autocorrelations(own).take(lags, axis=-1, mode="clip")
        return (
            correlations
            if self.term.positions is None
            else np.where(lags < correlation.size, correlations, np.nan)
        )

    def _compute_lags(self, rows: Indices, columns: Indices) -> Indices:
        if self.term.positions is None:
            return (rows != columns).astype(np.intp)
        return np.abs(self.term.positions[rows] - self.term.positions[columns])

    def compute_entries(self, parameters: Matrix, rows: Indices, columns: Indices) -> Matrix:
        """Return the entries of R for the pairs of levels `rows` and `columns`."""
        scales = parameters[..., self.locate_sds(rows)] * parameters[..., self.locate_sds(columns)]
        return scales * self.compute_correlations(parameters, rows, columns)

    def differentiate_entries(self, parameters: Matrix, rows: Indices, columns: Indices) -> Tensor:
        """Return the derivatives of `compute_entries`, as (B, parameters, pairs)."""
        correlation, own = self.correlation, self.split(parameters)[1]
        left, right, pairs = self.locate_sds(rows), self.locate_sds(columns), np.arange(len(rows))
        correlations = self.compute_correlations(parameters, rows, columns)
        jacobian = np.zeros((len(parameters), self.parameter_count, len(rows)))
        jacobian[:, left, pairs] = correlations * parameters[:, right]
        jacobian[:, right, pairs] += correlations * parameters[:, left]
        if not self.is_correlated:
            return jacobian
        if isinstance(correlation, StationaryCorrelation):
            lags = self._compute_lags(rows, columns)
            slopes = correlation.differentiate_autocorrelations(own)[..., lags]
        else:
            slopes = correlation.differentiate_matrix(own)[..., rows, columns]
        jacobian[:, self.sd_count :] = (
            slopes * (parameters[:, left] * parameters[:, right])[:, None]
        )
        return jacobian

    def compute_natural_values(self, theta: Matrix, sigma: Vector | float) -> Matrix:
        """Return the values under `theta_names`: SDs in the data's units, and correlations."""
        parameters, correlation = self.build_parameters(theta), self.correlation
        sds, own = self.split(parameters)
        if isinstance(correlation, StationaryCorrelation):
            correlations = correlation.compute_autocorrelations(own)[..., correlation.rows]
        else:
            correlations = correlation.build_matrix(own)[..., correlation.rows, correlation.columns]
        return np.concatenate([sds[..., 1:] * np.asarray(sigma)[..., None], correlations], axis=-1)

    def describe_boundary(self, parameters: Vector, is_on_bound: Mask) -> list[str]:
        """Return phrases for the `parameters` of one member that count as `is_on_bound`."""
        term, (is_zero, _) = self.term, self.split(is_on_bound)
        phrases = [
            f"the residual variance for {term.variable} {term.levels[int(index)]} is zero"
            for index in np.flatnonzero(is_zero)
        ]
        is_lower = self.compute_bound_offsets(parameters) >= 0
        bounds = np.where(is_lower, self._lower, self._upper)
        own = self.split(np.where(is_on_bound, bounds, parameters))[1]
        return phrases + self.correlation.describe_boundary(own, f"the residuals of {term.group}")


def _validate_size(term: ResidualTerm) -> None:
    """Refuse a `term` whose parameters are too many, before any array of their size is made."""
    level_count, name = len(term.levels), term.structure
    if name.endswith("toep") and term.max_lag > MAX_TOEPLITZ_LAG:
        raise ConvlabError(
            f"residual={term.text!r} has a correlation for each of {term.max_lag:,} lags, and the "
            f"limit is {MAX_TOEPLITZ_LAG}. For a long series use ar1, which has no limit. For "
            f"unevenly spaced visits, write factor({term.variable}) to put them one lag apart."
        )
    count = 1 if name.startswith("hom") or name == "ar1" else level_count
    count += level_count * (level_count - 1) // 2 * name.endswith("us")
    if count > MAX_RESIDUAL_PARAMETERS:
        raise ConvlabError(
            f"residual={term.text!r} has {count:,} variances and correlations for the "
            f"{level_count:,} levels of '{term.variable}', and the limit is "
            f"{MAX_RESIDUAL_PARAMETERS}. Use ar1, or cs with hom = TRUE, which have two."
        )
