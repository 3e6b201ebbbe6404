"""Variance parameters that the data cannot distinguish, whatever their values."""

import numpy as np

from convlab.arrays import Mask, Matrix, Tensor, Vector
from convlab.models.likelihood.base import Likelihood, LikelihoodEvaluation
from convlab.models.likelihood.row_vectors import RowVectors, whiten_columns
from convlab.optimizers.batch import expand_mask, select_members
from convlab.optimizers.objective import QuadraticModel

_MAX_FLAT_CURVATURE, _MAX_FLAT_INFORMATION = 1e-2, 1e-4
"""Eigenvalues of the Hessian and of the average information, per level, that suggest a ridge. An
identified variance has about 1."""
_NULL_SPACE_TOLERANCE = 1e-12
"""Eigenvalues of the normalized Gram matrix below this are zero but for rounding."""


def find_ridge_parameters(
    optimum: LikelihoodEvaluation, model: QuadraticModel
) -> list[tuple[str, ...]]:
    """Return, for each member, the variances and covariances that change along a ridge.

    A flat Hessian only triggers the search. The ridge itself is found from the design, free of the
    Hessian's error, as a change in the parameters that leaves the covariance of the data unchanged.
    """
    likelihood = optimum.likelihood
    ridges = _find_single_trial_intercepts(optimum)
    if (is_flat := _is_flat(optimum, model)).any():
        names = _name_changed_parameters(likelihood, _compute_null_space(likelihood))
        for member in np.flatnonzero(is_flat):
            ridges[member] = ridges[member] or names
    return ridges


def _find_single_trial_intercepts(optimum: LikelihoodEvaluation) -> list[tuple[str, ...]]:
    """Return intercepts with one binary trial a level, whose variance only rescales η.

    The Laplace approximation does not show that ridge, and has a meaningless minimum on it.
    """
    likelihood, names = optimum.likelihood, [tuple[str, ...]()] * len(optimum)
    observations = likelihood.observations.select(optimum.response_indices)
    for layout in likelihood.random.terms:
        if "(Intercept)" in layout.term.columns:
            is_single = likelihood.family.has_single_trial_levels(observations, layout.term.codes)
            for member in np.flatnonzero(is_single & np.ones(len(optimum), bool)):
                names[member] += (f"{layout.name}.(Intercept)",)
    return names


def _is_flat(optimum: LikelihoodEvaluation, model: QuadraticModel) -> Mask:
    """Return whether the Hessian and the information both nearly vanish along a change in Σ."""
    random, error = optimum.likelihood.random, 30 * optimum.difference_step

    def compute_min_eigenvalue(matrices: Tensor, level_counts: Vector) -> Vector:
        size, scales = len(level_counts), level_counts**-0.5
        return np.linalg.eigvalsh(matrices[:, :size, :size] * scales[:, None] * scales)[:, 0]

    rows, _, level_counts = random.pattern
    curvature = compute_min_eigenvalue(model.hessian, level_counts[random.theta_rows])
    is_flat = curvature <= _MAX_FLAT_CURVATURE + error
    if not is_flat.any() or random.parametrization.is_constrained:
        return is_flat
    matrices = optimum.likelihood.compute_information(select_members(optimum, is_flat))
    information = compute_min_eigenvalue(matrices, level_counts[rows])
    return expand_mask(is_flat, information <= _MAX_FLAT_INFORMATION + error[is_flat])


def _compute_null_space(likelihood: Likelihood) -> Matrix:
    """Return rows x for which M (Σ_k x_k Z E_k Z' + x_residual I) M = 0.

    E_k is the tangent of Σ for the k-th entry of θ, at a point in general position, and M projects
    out X under REML. The matrices are compared through their products with a few random vectors.
    """
    random, design = likelihood.random, likelihood.design
    has_residual, weights = likelihood.family.is_linear, likelihood.observations.total_weights
    root_weights = np.ones(len(design.fixed)) if weights is None else np.sqrt(weights)
    values = random.compute_values() * root_weights
    tangents = random.build_tangents(theta := random.generic_theta)
    fixed: RowVectors = np.empty((0, len(root_weights)))
    if likelihood.is_restricted:
        fixed = whiten_columns(likelihood.fixed_basis, design.fixed)
        fixed *= root_weights / likelihood.observation_count**0.5

    count, rng = len(tangents) + has_residual, np.random.default_rng(0)
    gram, squared_norms = np.zeros((count, count)), np.zeros(count)
    for _ in range(min(len(values), len(tangents)) + 1):
        probe = rng.normal(size=len(root_weights))
        images = random.apply_covariance_changes(values, theta, tangents, probe)
        squared_norms += np.append(np.vecdot(images, images), [len(probe)] * has_residual)
        probe -= fixed @ probe @ fixed
        images = np.vstack(
            [
                random.apply_covariance_changes(values, theta, tangents, probe),
                *[probe] * has_residual,
            ]
        )
        images -= images @ fixed.T @ fixed
        gram += images @ images.T
    if has_residual and likelihood.observation_count > len(root_weights):
        gram[-1, -1] += squared_norms[-1]  # repeated rows identify the residual variance
    largest = squared_norms.max()
    scales = np.where(squared_norms > 1e-20 * largest, squared_norms, largest) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(gram * (scales[:, None] * scales))
    null_space = eigenvectors[:, eigenvalues < _NULL_SPACE_TOLERANCE].T
    return np.where(np.abs(null_space) > _NULL_SPACE_TOLERANCE**0.5, null_space, 0) * scales


def _name_changed_parameters(likelihood: Likelihood, null_space: Matrix) -> tuple[str, ...]:
    """Return the names of the parameters, in the units of the data, that `null_space` changes."""
    random = likelihood.random
    tangents = random.build_tangents(random.generic_theta)
    reported, count = (random.theta_rows, random.theta_columns), len(tangents)
    spans = zip(random.terms, random.parametrization.parameter_spans, strict=True)
    constrained = [own for layout, own in spans if not layout.structure.has_free_entries]
    # The data's columns are scaled to unit mean square, so that their entries are comparable.
    to_data = np.linalg.norm(random.whitening, axis=0)[:, None] * random.unwhitening
    is_changed = np.zeros(len(random.theta_names) + likelihood.family.is_linear, bool)
    for vector in null_space:
        change = np.tensordot(vector[:count], tangents, 1)
        entries = (to_data @ change @ to_data.T)[reported]
        rounding_error = 1e-7 * (np.abs(to_data) @ np.abs(change) @ np.abs(to_data).T)[reported]
        is_moved = np.append(np.abs(entries) > rounding_error, vector[count:] != 0)
        for own in constrained:
            is_moved[own] = vector[own] != 0
        is_changed |= is_moved
    names = (*random.theta_names, "Residual")
    return tuple(names[index] for index in np.flatnonzero(is_changed))
