"""Numerical tests of whether one model is nested in another, and whether on its boundary."""

from typing import Literal

import numpy as np

from convlab.arrays import Matrix, Tensor, Vector
from convlab.formula.rank import iterate_row_chunks
from convlab.formula.sparsity import are_matrices_equal
from convlab.models.likelihood.residual.likelihood import ResidualLikelihood
from convlab.models.model import Model

type Nesting = Literal["interior", "boundary"]
_PROBE_COUNT = 4
"""The number of random vectors on which two covariance matrices are compared."""
_RELATIVE_TOLERANCE = 1e-6
"""A least-squares fit with a smaller relative residual is exact up to rounding error."""
_SPARSE_PROBE_SIZE = 300
"""The rows of a sparse probe that are drawn at random, and the most that are added for levels."""
_MAX_BOUND_FRACTION = 0.8
"""A step covers at most this share of the way to a bound, on which some tangents vanish."""
_MAX_ITERATIONS, _STEP_TOLERANCE = 60, 1e-11
"""Where the solution has a zero SD, each iteration only halves that SD."""
_ROUNDING_ERROR = 1e-14
"""The relative error of a least-squares solution, per unit of condition number."""


def classify_nesting(reduced: Model, full: Model) -> Nesting | None:
    """Return where `reduced` lies in the parameter space of `full`, or None if it is not nested.

    The test uses the model matrices, not term names, so it detects that `(1|a) + (1|a:b)` is nested
    in `(0 + b|a)`. A generic covariance of `reduced` is expressed in the parameters of `full`, by
    least squares on products with random vectors. A singular Σ in `full` means "boundary".
    """
    distribution = reduced.family.distribution_name
    loses_dispersion = full.family.zero_dispersion_distribution == distribution
    has_same_distribution = full.family.distribution_name == distribution
    if reduced.family.link != full.family.link or not (has_same_distribution or loses_dispersion):
        return None
    if not _contains_mean_structure(full, reduced):
        return None
    probes = _build_probes(reduced, full)
    has_residual = any(model.design.residual for model in (reduced, full))
    inner, outer = (_CovarianceImages(model, probes, has_residual) for model in (reduced, full))
    nestings = {
        _locate_covariance(outer, inner.compute_images(parameters, is_whole=True)[0])
        for parameters in inner.list_generic_parameters()
    }
    if None in nestings:
        return None
    return "boundary" if loses_dispersion or "boundary" in nestings else "interior"


def _build_probes(*models: Model) -> Matrix:
    """Return random vectors. With a residual covariance they are sparse, as R may be huge."""
    rng, row_count = np.random.default_rng(0), len(models[0].design.fixed)
    probes = rng.standard_normal((_PROBE_COUNT, row_count))
    residuals = [model.design.residual for model in models if model.design.residual]
    is_used = rng.random(row_count) * row_count < (_SPARSE_PROBE_SIZE if residuals else np.inf)
    for term in residuals:
        is_used[np.unique(term.codes, return_index=True)[1][:_SPARSE_PROBE_SIZE]] = True
    return probes * is_used


class _CovarianceImages:
    """The products of the covariance of `model` with `probes`, as a function of its parameters.

    The parameters are the random terms' θ and, if `has_residual`, the residual's SDs and
    correlation parameters. Those that are `is_free` stand for entries of Σ, in which it is linear.
    """

    def __init__(self, model: Model, probes: Matrix, has_residual: bool) -> None:
        likelihood, self.probes, self.has_residual = model.likelihood, probes, has_residual
        self.random, self.design = likelihood.random, model.design
        self.residual = likelihood.structure if isinstance(likelihood, ResidualLikelihood) else None
        self.theta_count = count = len(self.random.theta_names)
        bounds = np.array([likelihood.lower_bounds, likelihood.upper_bounds])
        self.bounds = bounds[:, :count]
        if has_residual:
            self.bounds = np.insert(bounds, count, [0.0, np.inf], axis=1)
        self.is_free = np.zeros(self.bounds.shape[1], bool)
        for t, own in zip(
            self.random.terms, self.random.parametrization.parameter_spans, strict=True
        ):
            self.is_free[own] = t.structure.has_free_entries

    def list_generic_parameters(self) -> list[Vector]:
        """Return parameters in general position, with correlations of either sign."""
        (lower, upper), rng = self.bounds, np.random.default_rng(1)
        own = rng.uniform(0.2, 0.5, len(lower)) + np.isinf(upper)
        parameters = np.append(self.random.generic_theta, own[self.theta_count :])
        if np.isinf(upper).all():
            return [parameters]
        return [np.where(np.isinf(upper), parameters, x) for x in (own, own * np.fmax(lower, -1))]

    def list_covariances(self, parameters: Vector, is_whole: bool = False) -> Tensor:
        """Return the whitened Σ, without its free entries unless `is_whole`, and its tangents."""
        theta, is_free = parameters[: self.theta_count], self.is_free[: self.theta_count]
        factor = self.random.build_whitened_factor(theta if is_whole else theta * ~is_free)
        return np.concatenate([[factor @ factor.T], self.random.build_tangents(theta)])

    def compute_images(self, parameters: Vector, is_whole: bool = False) -> Matrix:
        """Return the products, as in `list_covariances`, and then their derivatives, as rows."""
        random, count = self.random, self.theta_count
        images = np.zeros((1 + len(parameters), *self.probes.shape))
        if random.terms:
            values, changes = random.compute_values(), self.list_covariances(parameters, is_whole)
            for index, probe in enumerate(self.probes):
                images[: 1 + count, index] = random.apply_covariance_changes(
                    values, parameters[:count], changes, probe
                )
        if self.has_residual:
            own = self._compute_residual_images(parameters[None, count:])
            images[0] += own[0]
            images[1 + count :] = own[1:]
        return images.reshape(len(images), -1)

    def _compute_residual_images(self, parameters: Matrix) -> Tensor:
        weights, structure = self.design.weights, self.residual
        scales = np.ones(self.probes.shape[1]) if weights is None else weights**-0.5
        if structure is None:
            return np.multiply.outer(
                [parameters.item() ** 2, 2 * parameters.item()], self.probes * scales**2
            )
        images, term = np.zeros((1 + parameters.size, *self.probes.shape)), structure.term
        used = np.flatnonzero(self.probes[0])
        rows = columns = used
        if structure.is_correlated:
            rows, indices = np.nonzero(term.group_codes[:, None] == term.group_codes[used])
            columns = used[indices]
        arguments = parameters, term.codes[rows], term.codes[columns]
        entries = np.vstack(
            [structure.compute_entries(*arguments), *structure.differentiate_entries(*arguments)]
        )
        products = entries[:, None] * (scales[rows] * (self.probes * scales)[:, columns])
        np.add.at(images.T, rows, products.T)
        return images


def _locate_covariance(full: _CovarianceImages, target: Vector) -> Nesting | None:
    """Return where the covariance whose products are `target` lies in the space of `full`.

    Gauss–Newton steps solve for the parameters. One step is exact for the entries of a free Σ.
    """
    is_free, parameters = full.is_free, full.list_generic_parameters()[0]
    for _ in range(_MAX_ITERATIONS):
        images, covariances = full.compute_images(parameters), full.list_covariances(parameters)
        basis, residual = images[1:], target - images[0]
        step, _, rank, singular_values = np.linalg.lstsq(basis.T, residual)
        change = np.clip(step, *_MAX_BOUND_FRACTION * (full.bounds - parameters)) * ~is_free
        parameters = parameters + change
        if np.linalg.norm(change @ basis) < _STEP_TOLERANCE * np.linalg.norm(target):
            break
    entries = np.where(is_free, step, 0.0)
    if np.linalg.norm(entries @ basis - residual) > _RELATIVE_TOLERANCE * np.linalg.norm(target):
        return None
    matrix = covariances[0] + np.tensordot(entries[: full.theta_count], covariances[1:], 1)
    eigenvalues = np.linalg.eigvalsh(matrix)
    smallest, largest = eigenvalues.min(initial=np.inf), eigenvalues.max(initial=full.has_residual)
    if smallest < -_RELATIVE_TOLERANCE * largest:
        return None
    # `(year || g)` is nested in `(year | g)` with a nearly singular Σ, so use a tight threshold.
    condition_number = singular_values[0] / singular_values[rank - 1] if is_free.all() else np.inf
    zero_threshold = min(_ROUNDING_ERROR * condition_number, _RELATIVE_TOLERANCE) * largest
    return "boundary" if smallest < zero_threshold else "interior"


def _contains_mean_structure(full: Model, reduced: Model) -> bool:
    """Return whether every offset + Xβ of `reduced` is also a linear predictor of `full`."""
    inverse = reduced.likelihood.fixed_basis.inverse
    # A random combination of columns is in a subspace only if all of them are.
    combinations = inverse @ np.random.default_rng(0).normal(size=(len(inverse), 2))
    offset_difference = _get_offset(reduced) - _get_offset(full)
    residuals = target = np.column_stack([reduced.design.fixed @ combinations, offset_difference])
    for _ in range(2):  # The second pass corrects for rounding error in the whitening.
        coefficients = full.likelihood.fixed_basis.inverse @ _project_on_fixed(full, residuals)
        residuals = residuals - full.design.fixed @ coefficients
    tolerances = _RELATIVE_TOLERANCE * np.linalg.norm(target, axis=0)
    return bool((np.linalg.norm(residuals, axis=0) <= tolerances).all())


def _sum_fixed_products(model: Model, vectors: Matrix, rows: slice = slice(None)) -> Matrix:
    """Return X'W `vectors` for `rows`, where the whitened X is orthogonal under W."""
    weights = model.likelihood.observations.total_weights
    return model.design.fixed[rows].T @ (
        vectors if weights is None else weights[rows, None] * vectors
    )


def _project_on_fixed(model: Model, vectors: Matrix) -> Matrix:
    """Regress `vectors` on the whitened X, without a copy of X."""
    fixed, inverse = model.design.fixed, model.likelihood.fixed_basis.inverse
    # All whitened columns have the same weighted sum of squares.
    products = inverse.T @ _sum_fixed_products(model, np.hstack([fixed @ inverse[:, :1], vectors]))
    return products[:, 1:] / products[0, 0] if len(inverse) else vectors[:0]


def build_constraints(reduced: Model, full: Model) -> Matrix:
    """Return L such that fixing Lβ restricts the fixed effects of `full` to those of `reduced`."""
    inverse = full.likelihood.fixed_basis.inverse
    fixed, basis = reduced.design.fixed, reduced.likelihood.fixed_basis.inverse
    embedding = np.zeros((len(inverse), len(basis)))
    for rows in iterate_row_chunks(full.design.fixed):
        embedding += _sum_fixed_products(full, fixed[rows] @ basis, rows)
    complement = np.linalg.qr(inverse.T @ embedding, mode="complete").Q[:, len(basis) :]
    return np.linalg.solve(inverse.T, complement).T


def are_reml_comparable(first: Model, second: Model) -> bool:
    """Return whether both models use REML with identical fixed-effects matrices and offsets.

    Equal column spans are not sufficient: a change of contrasts shifts the REML criterion.
    """
    return (
        first.reml
        and second.reml
        and are_matrices_equal(first.design.fixed, second.design.fixed)
        and np.array_equal(_get_offset(first), _get_offset(second))
    )


def _get_offset(model: Model) -> Vector:
    """Return the offset of `model`, or zeros if it has none."""
    design = model.design
    return np.zeros(len(design.fixed)) if design.offset is None else design.offset
