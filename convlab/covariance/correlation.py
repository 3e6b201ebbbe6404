"""Families of correlation matrices, each with parameters that range over a box.

Every point of the box gives a positive semidefinite matrix, and its faces give the singular ones.
Leading axes of `parameters` are batch axes in every method.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor, Vector

_COMPLEX_STEP = 1e-40
"""The imaginary part of f(x + ih) / h is f′(x) to rounding error, as nothing is subtracted."""
_DIFFERENCE_STEP = 1e-6
"""The step of the central difference that gives second derivatives from exact first ones."""
_SINGULAR_PIVOT = 1e-13
"""A conditional variance below this is rounding error of a zero."""
_GRID_DENSITY, _COARSE_GRID_SIZE = 16, 25
"""The angles in a search: a number for each lag, whose cosine they must resolve, or a fixed one."""
_MIXING_WEIGHT = 1e-6
"""The weight with which another matrix is mixed into a singular one, to find a way off its face."""
_ALTERNATIVE_COUNT, _MIXING_SWEEPS = 200, 30


def differentiate_analytic(function: Callable[[Matrix], Tensor], x: Matrix) -> Tensor:
    """Return the exact derivatives of `function` in the last axis of `x`, by complex steps.

    The axis of the derivatives follows the leading axes of `x`.
    """
    steps = 1j * _COMPLEX_STEP * np.eye(x.shape[-1])
    return function(x[..., None, :] + steps).imag / _COMPLEX_STEP


def differentiate_twice(function: Callable[[Matrix], Tensor], x: Matrix) -> Tensor:
    """Return the second derivatives of an analytic `function`, to about ten digits."""
    steps, center = _DIFFERENCE_STEP * np.eye(x.shape[-1]), x[..., None, :]
    above, below = differentiate_analytic(function, np.stack([center + steps, center - steps]))
    return (above - below) / (2 * _DIFFERENCE_STEP)


def compute_semidefinite_cholesky(matrix: Tensor) -> Tensor:
    """Return the lower Cholesky factor of a correlation `matrix`, with 0 for a singular pivot."""
    factor = np.zeros(matrix.shape)
    for j in range(matrix.shape[-1]):
        column = matrix[..., j:, j] - np.matvec(factor[..., j:, :j], factor[..., j, :j])
        pivot = np.where(column[..., :1] > _SINGULAR_PIVOT, column[..., :1], np.inf)
        factor[..., j:, j] = column / np.sqrt(pivot)
    return factor


class Correlation(ABC):
    """A family of `size` × `size` correlation matrices R. Zero parameters give the identity.

    Attributes
    ----------
    rows, columns
        For each parameter, the entry of R that reports it.
    lower_bounds, upper_bounds
        The box of the parameters.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.rows, self.columns = self._list_reported_entries()
        self.parameter_count = len(self.rows)
        self.lower_bounds: Vector = np.full(self.parameter_count, -1.0)
        self.upper_bounds: Vector = np.ones(self.parameter_count)

    @cached_property
    def half_widths(self) -> Vector:
        """Half the range of each parameter."""
        return (self.upper_bounds - self.lower_bounds) / 2

    def clip_parameters(self, parameters: Matrix) -> Matrix:
        """Return the nearest parameters in the box."""
        return np.minimum(np.maximum(parameters, self.lower_bounds), self.upper_bounds)

    def convert_to_angles(self, parameters: Matrix) -> Matrix:
        """Return angles from 0, at an upper bound, to π, at a lower one."""
        above, below = self.upper_bounds - parameters, parameters - self.lower_bounds
        return 2 * np.arctan2(np.sqrt(above), np.sqrt(below))

    def convert_from_angles(self, angles: Matrix) -> Matrix:
        """Return the parameters for any real `angles`."""
        return self.upper_bounds - 2 * self.half_widths * np.sin(angles / 2) ** 2

    @abstractmethod
    def _list_reported_entries(self) -> tuple[Indices, Indices]:
        """Return `rows` and `columns`."""

    @abstractmethod
    def name_parameters(self, labels: Sequence[str]) -> list[str]:
        """Return a name for each parameter, given the `labels` of the rows of R."""

    @abstractmethod
    def build_matrix(self, parameters: Matrix) -> Tensor:
        """Return R. `parameters` may be complex."""

    @abstractmethod
    def extract_parameters(self, matrix: Tensor) -> Matrix:
        """Return the parameters of a `matrix` in the family, or of one close to any other."""

    def build_factor(self, parameters: Matrix) -> Tensor:
        """Return the lower Cholesky factor of R."""
        return compute_semidefinite_cholesky(self.build_matrix(parameters))

    def differentiate_matrix(self, parameters: Matrix) -> Tensor:
        """Return ∂R/∂parameters, as (..., parameters, size, size)."""
        return differentiate_analytic(self.build_matrix, parameters)

    def approximate_derivatives(self, parameters: Matrix) -> Tensor:
        """Return matrices of about the size of ∂R/∂parameters, which stay finite on the bounds."""
        return self.differentiate_matrix(parameters)

    def span_tangents(self, parameters: Matrix) -> Tensor:
        """Return matrices that span the changes in R, and do so on the bounds too."""
        return self.approximate_derivatives(parameters)

    def compute_traces(self, parameters: Matrix, gradient: Tensor) -> Vector:
        """Return tr(`gradient` R). `parameters` may be complex."""
        return (self.build_matrix(parameters) * gradient).sum(axis=(-2, -1))

    def compute_curvature(self, parameters: Matrix, gradient: Tensor) -> Tensor:
        """Return the Hessian of tr(`gradient` R) in the parameters."""
        weights = gradient[..., None, None, :, :]
        return differentiate_twice(lambda x: self.compute_traces(x, weights), parameters)

    def differentiate_in_angles(self, angles: Matrix) -> Tensor:
        """Return ∂R/∂angles."""
        slopes = -self.half_widths * np.sin(angles)
        return self.differentiate_matrix(self.convert_from_angles(angles)) * slopes[..., None, None]

    def compute_angle_curvature(self, angles: Matrix, gradient: Tensor) -> Tensor:
        """Return the Hessian of tr(`gradient` R) in the angles."""
        weights = gradient[..., None, None, :, :]
        return differentiate_twice(
            lambda x: self.compute_traces(self.convert_from_angles(x), weights), angles
        )

    @abstractmethod
    def list_extreme_parameters(self, gradient: Matrix, is_coarse: bool = False) -> Matrix:
        """Return rows of parameters, among which tr(`gradient` R) has nearly its minimum."""

    def list_alternatives(self, parameters: Vector, is_known: Mask) -> Matrix:
        """Return rows of parameters that may give the same correlations among those `is_known`."""
        grid = self.list_extreme_parameters(np.eye(self.size), is_coarse=True)
        return np.vstack([self.clip_parameters(-parameters), grid])

    def orient_singular_matrix(self, parameters: Vector, gradient: Matrix) -> Vector:
        """Return parameters of the same R, from which tr(`gradient` R) falls if it can."""
        return parameters

    @abstractmethod
    def describe_boundary(self, parameters: Vector, subject: str) -> list[str]:
        """Return phrases for `parameters` that equal a bound, in the matrix for `subject`."""


class StationaryCorrelation(Correlation):
    """A correlation that depends only on the lag |i − j|, so R itself is never required."""

    def _list_reported_entries(self) -> tuple[Indices, Indices]:
        return np.arange(1, min(self.size, 2)), np.zeros(min(self.size, 2) - 1, dtype=int)

    def name_parameters(self, labels: Sequence[str]) -> list[str]:
        return ["rho"] * self.parameter_count

    @abstractmethod
    def compute_autocorrelations(self, parameters: Matrix) -> Matrix:
        """Return the correlations at the lags 0 to `size` − 1. `parameters` may be complex."""

    def differentiate_autocorrelations(self, parameters: Matrix) -> Tensor:
        """Return their derivatives, as (..., parameters, size)."""
        return differentiate_analytic(self.compute_autocorrelations, parameters)

    @cached_property
    def lags(self) -> Indices:
        """(size, size) |i − j|."""
        return np.abs(np.arange(self.size)[:, None] - np.arange(self.size))

    @cached_property
    def _lag_order(self) -> tuple[Indices, Indices]:
        """The flat indices of R in order of lag, and the position at which each lag starts."""
        order = np.argsort(self.lags, axis=None)
        return order, np.searchsorted(self.lags.ravel()[order], np.arange(self.size))

    def sum_by_lag(self, matrix: Tensor) -> Matrix:
        """Return the sum of the entries of `matrix` at each lag."""
        order, starts = self._lag_order
        return np.add.reduceat(matrix.reshape(*matrix.shape[:-2], -1)[..., order], starts, axis=-1)

    def build_matrix(self, parameters: Matrix) -> Tensor:
        return self.compute_autocorrelations(parameters)[..., self.lags]

    def differentiate_matrix(self, parameters: Matrix) -> Tensor:
        return self.differentiate_autocorrelations(parameters)[..., self.lags]

    def compute_traces(self, parameters: Matrix, gradient: Tensor) -> Vector:
        return (self.compute_autocorrelations(parameters) * self.sum_by_lag(gradient)).sum(axis=-1)

    def _build_angle_grid(self, is_coarse: bool) -> Matrix:
        count = _COARSE_GRID_SIZE if is_coarse else _GRID_DENSITY * self.size + 1
        return np.linspace(0, np.pi, count)[:, None]

    def list_extreme_parameters(self, gradient: Matrix, is_coarse: bool = False) -> Matrix:
        return self.clip_parameters(self.convert_from_angles(self._build_angle_grid(is_coarse)))

    def describe_boundary(self, parameters: Vector, subject: str) -> list[str]:
        is_bound = (parameters <= self.lower_bounds) | (parameters >= self.upper_bounds)
        return [
            f"the correlation for {subject} is {rho:+.3g}"
            + ("" if abs(rho) == 1 else f", the least possible among {self.size} variables")
            for rho in parameters[is_bound]
        ]


class Independence(StationaryCorrelation):
    """R = I, with no parameter."""

    def _list_reported_entries(self) -> tuple[Indices, Indices]:
        return np.arange(0), np.arange(0)

    def compute_autocorrelations(self, parameters: Matrix) -> Matrix:
        return np.zeros((*parameters.shape[:-1], 1), parameters.dtype) + np.eye(1, self.size)[0]

    def extract_parameters(self, matrix: Tensor) -> Matrix:
        return np.empty((*matrix.shape[:-2], 0))


class _PowerCorrelation(StationaryCorrelation):
    """The correlations ρ^e, for an exponent e at each lag, whose derivatives have closed forms."""

    @property
    @abstractmethod
    def _exponents(self) -> Indices:
        """e for the lags 0 to `size` − 1."""

    def _differentiate_powers(self, parameters: Matrix, order: int) -> Matrix:
        exponents = self._exponents
        coefficients = exponents if order == 1 else exponents * (exponents - 1)
        return coefficients * parameters ** np.maximum(exponents - order, 0)

    def differentiate_autocorrelations(self, parameters: Matrix) -> Tensor:
        return self._differentiate_powers(parameters, 1)[..., None, :]

    def compute_angle_curvature(self, angles: Matrix, gradient: Tensor) -> Tensor:
        parameters, radius = self.convert_from_angles(angles), self.half_widths
        second = self._differentiate_powers(parameters, 2) * (radius * np.sin(angles)) ** 2
        second -= self._differentiate_powers(parameters, 1) * radius * np.cos(angles)
        return np.vecdot(second, self.sum_by_lag(gradient))[..., None, None]


class CompoundSymmetry(_PowerCorrelation):
    """One correlation ρ for all pairs, from −1/(size − 1) to 1."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.lower_bounds /= max(size - 1, 1)

    @cached_property
    def _exponents(self) -> Indices:
        return np.minimum(np.arange(self.size), 1)

    def compute_autocorrelations(self, parameters: Matrix) -> Matrix:
        return np.where(self._exponents, parameters, 1.0)

    def extract_parameters(self, matrix: Tensor) -> Matrix:
        mean = (matrix.sum(axis=(-2, -1)) / self.size - 1) / (self.size - 1)
        return self.clip_parameters(mean[..., None])


class Autoregression(_PowerCorrelation):
    """The correlation ρ^lag of a first-order autoregression."""

    @cached_property
    def _exponents(self) -> Indices:
        return np.arange(self.size)

    def compute_autocorrelations(self, parameters: Matrix) -> Matrix:
        return np.where(self._exponents, parameters, 1.0).cumprod(axis=-1)

    def extract_parameters(self, matrix: Tensor) -> Matrix:
        total = matrix.diagonal(1, -2, -1).sum(axis=-1, keepdims=True)
        return self.clip_parameters(total / (self.size - 1))

    def build_factor(self, parameters: Matrix) -> Tensor:
        innovation_sd = np.sqrt(np.maximum((1 - parameters) * (1 + parameters), 0.0))
        indices = np.arange(self.size)
        sds = np.where(indices == 0, 1.0, innovation_sd)
        return self.build_matrix(parameters) * sds[..., None, :] * (indices[:, None] >= indices)


class Toeplitz(StationaryCorrelation):
    """A correlation for each lag. The parameters are the partial autocorrelations."""

    def _list_reported_entries(self) -> tuple[Indices, Indices]:
        return np.arange(1, self.size), np.zeros(self.size - 1, dtype=int)

    def name_parameters(self, labels: Sequence[str]) -> list[str]:
        return [f"pacf{lag}" for lag in self.rows]

    def compute_autocorrelations(self, parameters: Matrix) -> Matrix:
        return self._run_durbin_levinson(parameters, is_partial=True)[1]

    def extract_parameters(self, matrix: Tensor) -> Matrix:
        means = self.sum_by_lag(matrix)[..., 1:] / (2 * (self.size - self.rows))
        return self._run_durbin_levinson(means, is_partial=False)[0]

    def span_tangents(self, parameters: Matrix) -> Tensor:
        indicators = (self.lags == self.rows[:, None, None]).astype(float)
        return np.broadcast_to(indicators, (*parameters.shape, self.size, self.size))

    def list_extreme_parameters(self, gradient: Matrix, is_coarse: bool = False) -> Matrix:
        """Every Toeplitz matrix is a mixture of those with the correlations cos(ω × lag)."""
        frequencies = self._build_angle_grid(is_coarse=False)[:: 2 if is_coarse else 1, 0]
        parameters = np.zeros((len(frequencies), self.parameter_count))
        parameters[:, 0], parameters[:, 1:2] = np.cos(frequencies), -1.0
        return parameters

    def list_alternatives(self, parameters: Vector, is_known: Mask) -> Matrix:
        """Perturb the correlations at the lags that separate no two known variables."""
        is_free = ~np.isin(self.rows, self.lags[is_known][:, is_known])
        shape = _ALTERNATIVE_COUNT if is_free.any() else 0, self.parameter_count
        sizes = np.geomspace(2, 0.02, shape[0])[:, None] * is_free
        changes = sizes * np.random.default_rng(0).uniform(-1, 1, shape)
        correlations = self.compute_autocorrelations(parameters)[1:] + changes
        return self._run_durbin_levinson(correlations, is_partial=False)[0]

    def orient_singular_matrix(self, parameters: Vector, gradient: Matrix) -> Vector:
        """The partial autocorrelations after one of ±1 select the frequency that gains weight."""
        is_bound = np.abs(parameters[:-1]) >= 1
        if not is_bound.any():
            return parameters
        waves = np.cos(self._build_angle_grid(is_coarse=False) * self.rows)
        changes = waves - (own := self.compute_autocorrelations(parameters)[1:])
        slopes = changes @ self.sum_by_lag(gradient)[1:]
        mixture = own + _MIXING_WEIGHT * changes[slopes.argmin()]
        mixed = self._run_durbin_levinson(mixture, is_partial=False)[0]
        is_changed = (np.arange(len(parameters)) > is_bound.argmax()) & (slopes.min() < 0)
        return np.where(is_changed, mixed, parameters)

    def _run_durbin_levinson(self, given: Matrix, is_partial: bool) -> tuple[Matrix, Matrix]:
        """Return the partial autocorrelations and the autocorrelations, `given` either."""
        partials, coefficients = np.zeros((2, *given.shape), given.dtype)
        correlations = np.ones((*given.shape[:-1], self.size), given.dtype)
        variance = np.ones(given.shape[:-1], given.dtype)
        for j in range(self.size - 1):
            previous, partial = coefficients[..., :j], given[..., j]
            predicted = (previous * correlations[..., j:0:-1]).sum(axis=-1)
            if not is_partial:
                divisor = np.where(variance > _SINGULAR_PIVOT, variance, np.inf)
                partial = np.clip((partial - predicted) / divisor, -1.0, 1.0)
            correlations[..., j + 1] = predicted + partial * variance
            previous -= partial[..., None] * previous[..., ::-1]
            partials[..., j] = coefficients[..., j] = partial
            variance = variance * (1 - partial) * (1 + partial)
        return partials, correlations

    def describe_boundary(self, parameters: Vector, subject: str) -> list[str]:
        return [
            f"the Toeplitz correlation matrix for {subject} has rank {lag} (its partial "
            f"autocorrelation at lag {lag} is {parameters[lag - 1]:+.0f})"
            for lag in self.rows[np.abs(parameters) >= 1][:1]
        ]


class GeneralCorrelation(Correlation):
    """Any correlation matrix.

    The parameter of entry (i, j) is the partial correlation of variables i and j given those
    before j. The entries are in the order of the lower triangle, by columns.
    """

    def _list_reported_entries(self) -> tuple[Indices, Indices]:
        columns, rows = np.triu_indices(self.size, 1)
        return rows, columns

    def name_parameters(self, labels: Sequence[str]) -> list[str]:
        return [f"{labels[i]}.{labels[j]}" for i, j in zip(self.rows, self.columns, strict=True)]

    def build_factor(self, parameters: Matrix) -> Tensor:
        return self._build_spherical_factor(parameters, np.sqrt(1 - parameters**2))

    def _build_spherical_factor(self, cosines: Matrix, sines: Matrix) -> Tensor:
        """Return the Cholesky factor, whose rows are unit vectors in spherical coordinates."""
        shape = (*cosines.shape[:-1], self.size, self.size)
        leading, remainders = np.zeros(shape, cosines.dtype), np.ones(shape, cosines.dtype)
        leading[..., self.rows, self.columns] = cosines
        remainders[..., self.rows, self.columns + 1] = sines
        return (leading + np.eye(self.size)) * np.cumprod(remainders, axis=-1)

    def build_matrix(self, parameters: Matrix) -> Tensor:
        factor = self.build_factor(parameters)
        return factor @ factor.mT

    def _build_matrix_from_angles(self, angles: Matrix) -> Tensor:
        """Negative sines are kept, so that R is smooth in the angles."""
        factor = self._build_spherical_factor(np.cos(angles), np.sin(angles))
        return factor @ factor.mT

    def convert_from_angles(self, angles: Matrix) -> Matrix:
        return self.extract_parameters(self._build_matrix_from_angles(angles))

    def differentiate_matrix(self, parameters: Matrix) -> Tensor:
        """The derivative can be infinite on a bound, so it is taken just inside."""
        return super().differentiate_matrix(parameters * (1 - _SINGULAR_PIVOT))

    def approximate_derivatives(self, parameters: Matrix) -> Tensor:
        entries = np.zeros((*parameters.shape, self.size, self.size))
        entries[..., np.arange(self.parameter_count), self.rows, self.columns] = 1.0
        return entries + entries.mT

    def differentiate_in_angles(self, angles: Matrix) -> Tensor:
        return differentiate_analytic(self._build_matrix_from_angles, angles)

    def compute_angle_curvature(self, angles: Matrix, gradient: Tensor) -> Tensor:
        weights = gradient[..., None, None, :, :]
        return differentiate_twice(
            lambda x: (self._build_matrix_from_angles(x) * weights).sum(axis=(-2, -1)), angles
        )

    def list_extreme_parameters(self, gradient: Matrix, is_coarse: bool = False) -> Matrix:
        """Minimize over each unit row of a square root in turn, which solves the convex problem."""
        rows = np.random.default_rng(0).normal(size=gradient.shape)
        couplings = gradient - np.diag(gradient.diagonal())
        for index in np.tile(np.arange(self.size), _MIXING_SWEEPS):
            row = 1e-100 * rows[index] - couplings[index] @ rows
            rows[index] = row / np.linalg.norm(row)
        return self.extract_parameters(rows @ rows.T)[None]

    def orient_singular_matrix(self, parameters: Vector, gradient: Matrix) -> Vector:
        """All rows that can raise the rank do so in one new column, so that they interact."""
        is_bound = np.zeros((self.size, self.size + 1), bool)
        is_bound[self.rows, self.columns + 1] = np.abs(parameters) >= 1
        return np.where(is_bound.cumsum(axis=1)[self.rows, self.columns], 1.0, parameters)

    def extract_parameters(self, matrix: Tensor) -> Matrix:
        factor = compute_semidefinite_cholesky(matrix)
        remainders = np.hypot.accumulate(factor[..., ::-1], axis=-1)[..., ::-1]
        partials = np.divide(factor, remainders, out=np.zeros(factor.shape), where=remainders != 0)
        return np.clip(partials[..., self.rows, self.columns], -1.0, 1.0)

    def describe_boundary(self, parameters: Vector, subject: str) -> list[str]:
        rank = self.size - len(set(self.rows[np.abs(parameters) >= 1]))
        phrase = f"the {self.size}×{self.size} correlation matrix for {subject} has rank {rank}"
        return [phrase] if rank < self.size else []


CORRELATIONS: dict[str, tuple[type[Correlation], bool]] = {
    "us": (GeneralCorrelation, False),
    "homus": (GeneralCorrelation, True),
    "diag": (Independence, False),
    "homdiag": (Independence, True),
    "cs": (CompoundSymmetry, False),
    "homcs": (CompoundSymmetry, True),
    "hetar1": (Autoregression, False),
    "ar1": (Autoregression, True),
    "toep": (Toeplitz, False),
    "homtoep": (Toeplitz, True),
}
"""For the name of each structure, its correlation and whether its variances are equal."""


def build_correlation(name: str, size: int) -> tuple[Correlation, bool]:
    """Return the correlation of the structure `name`, and whether its variances are equal."""
    kind, is_homogeneous = CORRELATIONS[name]
    return (kind if size > 1 else Independence)(size), is_homogeneous
