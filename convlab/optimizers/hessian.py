"""The Hessian of an objective, from finite differences of its exact gradient."""

from typing import Any

import numpy as np

from convlab.arrays import Indices, Matrix, Tensor, Vector
from convlab.optimizers.batch import select_members, split_range, take_members
from convlab.optimizers.objective import Evaluation, Objective
from convlab.optimizers.predicted_hessian import correct_prediction

type Stencil = tuple[tuple[int, float], ...]
"""Multiples of the step, each with the weight of the gradient's change there."""


def _build_central_stencil(*weights: float) -> Stencil:
    return tuple((sign * k, sign * w) for k, w in enumerate(weights, 1) for sign in (1, -1))


FORWARD: Stencil = ((1, 1.0),)
FORWARD_SECOND_ORDER: Stencil = ((1, 2.0), (2, -0.5))
"""One-sided, so it can be used on the boundary of the domain."""
CENTRAL = _build_central_stencil(1 / 2)
CENTRAL_EIGHTH_ORDER = _build_central_stencil(4 / 5, -1 / 5, 4 / 105, -1 / 280)


def compute_hessian[E: Evaluation](
    objective: Objective[E],
    evaluation: E,
    free_indices: Indices | None = None,
    stencil: Stencil = FORWARD,
    step: Vector | None = None,
) -> Tensor:
    """Compute the Hessian in coordinates, by formula if there is one, or else by differences.

    Parameters
    ----------
    objective, evaluation
        The function, and its finite evaluation at a batch of points.
    free_indices
        The coordinates to differentiate, by default all. Other entries are unspecified.
    stencil, step
        The difference formula, and its (B,) step, by default `evaluation.difference_step`.

    Returns
    -------
    (B, d, d) array
        A member is NaN if the objective is undefined on both sides along some coordinate.
    """
    if objective.has_exact_hessian:
        exact = objective.approximate_hessian(evaluation)
        assert exact is not None
        return exact
    member_count, dimension = evaluation.gradient.shape
    free = np.arange(dimension) if free_indices is None else free_indices
    step = evaluation.difference_step if step is None else step
    if objective.can_predict_block(len(free)):
        matrices = [
            _correct_predicted_block(
                objective, take_members(evaluation, np.array([index]), member_count), stencil, size
            )
            for index, size in enumerate(step)
        ]
        if all(matrix is not None for matrix in matrices):
            return np.array(matrices)
    members, coordinates = np.arange(member_count).repeat(len(free)), np.tile(free, member_count)
    sizes = step[members]

    differences = _compute_differences(objective, evaluation, members, coordinates, sizes, stencil)
    if (failed := np.isnan(differences).any(axis=(0, 2))).any():
        reversed_probes = members[failed], coordinates[failed], -sizes[failed]
        differences[:, failed] = _compute_differences(
            objective, evaluation, *reversed_probes, stencil
        )
    displacements, changes = differences[..., free].reshape(2, member_count, len(free), len(free))
    failed = ~np.isfinite(changes).all(axis=(1, 2))
    displacements[failed], changes[failed] = np.eye(len(free)), 0.0

    # Each probe gives one secant equation, displacement' H = change'.
    solution = np.linalg.solve(displacements, changes)
    hessian = np.zeros((member_count, dimension, dimension))
    hessian[:, free[:, None], free] = (solution + solution.mT) / 2
    hessian[failed] = np.nan
    return hessian


def _correct_predicted_block[E: Evaluation](
    objective: Objective[E], origin: E, stencil: Stencil, size: float
) -> Matrix | None:
    """Return the Hessian of a batch of one from `predict_block`; None if a probe is undefined."""
    block, dimension = objective.predict_block(origin), origin.gradient.shape[1]
    others = np.delete(np.arange(dimension), block.indices)
    probes = np.zeros(len(others), int), others, np.full(len(others), size)
    displacements, changes = _compute_differences(objective, origin, *probes, stencil)

    def multiply(direction: Vector) -> Vector:
        differences = (
            weight
            * _probe_gradient(objective, origin, block.move_point(multiple * size * direction))
            for multiple, weight in stencil
        )
        return np.sum(list(differences), axis=0)[1, 0, block.indices] / size

    # A product's own error is about `difference_step`, so no smaller one can be confirmed.
    tolerance = max(block.tolerance, origin.difference_step[0])
    if (
        np.isnan(changes).any()
        or (corrected := correct_prediction(block.matrix, multiply, tolerance)) is None
    ):
        return None
    hessian = np.zeros((dimension, dimension))
    hessian[others] = np.linalg.solve(displacements[:, others], changes)
    hessian[np.ix_(block.indices, others)] = hessian[np.ix_(others, block.indices)].T
    hessian[np.ix_(block.indices, block.indices)] = corrected
    return (hessian + hessian.T) / 2


def _compute_differences[E: Evaluation](
    objective: Objective[E],
    evaluation: E,
    members: Indices,
    coordinates: Indices,
    sizes: Vector,
    stencil: Stencil,
) -> Tensor:
    """Return the (2, probes, d) weighted displacements and gradient changes; NaN if undefined."""
    differences = np.zeros((2, len(members), evaluation.gradient.shape[1]))
    origin = evaluation
    origin_members: Indices = np.arange(len(evaluation))
    for chunk in split_range(len(members), objective.max_batch_size):
        if not np.array_equal(members[chunk], origin_members):  # the copies can be large
            origin_members = members[chunk]
            origin = take_members(evaluation, origin_members, len(evaluation))
        for multiple, weight in stencil:
            points = objective.parametrization.perturb_coordinate(
                origin, coordinates[chunk], multiple * sizes[chunk]
            )
            probe = _probe_gradient(objective, origin, points)
            differences[:, chunk] += weight * probe
    return differences


def _probe_gradient[E: Evaluation](objective: Objective[E], origin: E, points: Any) -> Tensor:
    """Return the displacement and the gradient change from each member to its point in `points`."""
    parametrization = objective.parametrization
    probe = objective.evaluate(points, origin)
    result, is_finite = np.full((2, *origin.gradient.shape), np.nan), np.isfinite(probe.value)
    if is_finite.any():
        origin, probe = select_members((origin, probe), is_finite)
        result[0, is_finite] = parametrization.compute_displacement(origin, probe)
        result[1, is_finite] = parametrization.transport_gradient(probe, origin) - origin.gradient
    return result
