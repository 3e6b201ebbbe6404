"""Iterated conditional modes (ICM; Besag, 1986), with a joint Newton step as the fallback.

The stopping rule uses the Newton decrement. The size of a sweep's change is no criterion, since it
is small at any distance from the mode when the contraction rate is near 1.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convlab.arrays import Vector
from convlab.bayes.block_precision import BlockParametrization, BlockPrecision
from convlab.families import Expansion

STOPPING_DISTANCE = 1e-9
"""The distance from the mode at which the iteration stops, in posterior SDs."""
CONVERGED_DISTANCE = 1e-4
"""A result within this distance is converged, as rounding can keep it above `STOPPING_DISTANCE`."""
MAX_SWEEPS = 100
MAX_SWEPT_ROWS = 1_000_000
"""Limit on sweeps × observations. A joint Newton step is cheaper and has the same fixed point."""
_MAX_JOINT_STEPS = 100
_MAX_BLOCK_STEPS = 10
_MAX_HALVINGS = 40
_SMALL_DECREMENT = 1e-2
"""Below this Newton decrement, the increase in the log posterior can be lost in rounding."""
_RELATIVE_ROUNDING_ERROR = 1e-9
"""The relative decrease in the log posterior that the line search tolerates for such a step."""


class IcmState(NamedTuple):
    """An iterate (β, u), with the linear predictor and the log posterior at it."""

    beta: Vector
    spherical: Vector
    eta: Vector
    expansion: Expansion
    log_posterior: float


class NewtonStep(NamedTuple):
    """A change in (β, u), and its Newton decrement: its length in conditional SDs."""

    beta: Vector
    spherical: Vector
    decrement: float


class TraceEntry(NamedTuple):
    """The record of one iteration, whose `kind` is "start", "sweep" or "direct"."""

    kind: str
    log_posterior: float
    distance: float
    """The joint Newton decrement: the distance to the mode in posterior SDs, exact if Gaussian."""
    beta: Vector


@dataclass(frozen=True, eq=False)
class IcmResult:
    """The final iterate, the posterior precision at it, and the trace of the iteration."""

    state: IcmState
    precision: BlockPrecision
    trace: tuple[TraceEntry, ...]


def find_mode(blocks: BlockParametrization, max_sweeps: int = MAX_SWEEPS) -> IcmResult:
    """Maximize the posterior of the fixed and random effects at fixed variances.

    Parameters
    ----------
    blocks
        The model, its variances and its two blocks.
    max_sweeps
        The limit on ICM sweeps. As soon as the contraction rate predicts that it is too few, the
        iteration switches to joint Newton steps.

    Returns
    -------
    IcmResult
        The last iterate. It has converged if its distance is below `CONVERGED_DISTANCE`.
    """
    joint = blocks.joint
    max_sweeps = min(max_sweeps, math.ceil(MAX_SWEPT_ROWS / len(joint.base_eta)))
    current = _evaluate_state(
        blocks, np.zeros(joint.fixed_count), np.zeros(joint.random_count), joint.base_eta
    )
    precision = BlockPrecision(blocks, current.expansion.information)
    joint_step = _compute_joint_step(precision, current)
    trace = [TraceEntry("start", current.log_posterior, joint_step.decrement, current.beta)]
    use_sweeps = max_sweeps > 0
    for iteration in range(1, max_sweeps + _MAX_JOINT_STEPS):
        previous = current
        if use_sweeps:
            kind, current = "sweep", _run_sweep(precision, current)
        else:
            kind, current = "direct", _backtrack_step(blocks, current, joint_step)
        if not joint.is_gaussian:
            precision = BlockPrecision(blocks, current.expansion.information)
        joint_step = _compute_joint_step(precision, current)
        distance = joint_step.decrement
        has_stalled = current is previous or trace[-1].distance <= distance < CONVERGED_DISTANCE
        trace.append(TraceEntry(kind, current.log_posterior, distance, current.beta))
        if distance < STOPPING_DISTANCE or (has_stalled and not use_sweeps):
            break
        if use_sweeps:
            rate = float(precision.contraction_rates.max(initial=0))
            predicted_distance = distance * rate ** (max_sweeps - iteration)
            use_sweeps = predicted_distance < STOPPING_DISTANCE and not has_stalled
    return IcmResult(current, precision, tuple(trace))


def _run_sweep(precision: BlockPrecision, current: IcmState) -> IcmState:
    """Maximize over the group block given β, and then over β given the group block."""
    blocks = precision.blocks
    for compute_step in _compute_group_step, _compute_population_step:
        for _ in range(1 if blocks.joint.is_gaussian else _MAX_BLOCK_STEPS):
            step = compute_step(precision, current)
            current = _backtrack_step(blocks, current, step)
            if step.decrement < CONVERGED_DISTANCE:
                break
    return current


def _compute_group_step(precision: BlockPrecision, state: IcmState) -> NewtonStep:
    gradient = precision.solve_forward(state.expansion.score[None], state.spherical[None])
    (spherical,), _ = precision.solve_backward(gradient)
    return NewtonStep(np.zeros(len(state.beta)), spherical, float(np.linalg.norm(gradient)))


def _compute_population_step(precision: BlockPrecision, state: IcmState) -> NewtonStep:
    blocks = precision.blocks
    gradient = blocks.residual_design @ state.expansion.score
    gradient += blocks.centring_matrix @ state.spherical
    gradient += _compute_prior_gradient(blocks, state.beta)
    beta = precision.conditional_covariance @ gradient
    return NewtonStep(beta, -beta @ blocks.centring_matrix, math.sqrt(abs(gradient @ beta)))


def _compute_joint_step(precision: BlockPrecision, state: IcmState) -> NewtonStep:
    """Return the Newton step in (β, u), by block elimination of u."""
    blocks, score = precision.blocks, state.expansion.score
    (group_gradient,) = precision.solve_forward(score[None], state.spherical[None])
    gradient = blocks.joint.fixed_design @ score + _compute_prior_gradient(blocks, state.beta)
    gradient -= precision.off_diagonal @ group_gradient
    beta = np.linalg.solve(precision.marginal_precision, gradient)
    whitened = group_gradient - beta @ precision.off_diagonal
    (spherical,), _ = precision.solve_backward(whitened[None])
    decrement = math.sqrt(abs(gradient @ beta) + group_gradient @ group_gradient)
    return NewtonStep(beta, spherical, decrement)


def _compute_prior_gradient(blocks: BlockParametrization, beta: Vector) -> Vector:
    return blocks.joint.prior_precision @ (blocks.joint.prior_mean - beta)


def _backtrack_step(blocks: BlockParametrization, current: IcmState, step: NewtonStep) -> IcmState:
    """Halve `step` until the log posterior does not decrease. Return `current` on failure."""
    joint = blocks.joint
    eta_step = step.beta @ joint.fixed_design
    joint.random_design.add_product(blocks.apply_factor(step.spherical)[None], eta_step[None])
    threshold = current.log_posterior
    if step.decrement < _SMALL_DECREMENT:
        threshold -= _RELATIVE_ROUNDING_ERROR * (1 + abs(current.log_posterior))
    for halving_count in range(_MAX_HALVINGS):
        fraction = 0.5**halving_count
        trial = _evaluate_state(
            blocks,
            current.beta + fraction * step.beta,
            current.spherical + fraction * step.spherical,
            current.eta + fraction * eta_step,
        )
        if joint.is_gaussian or trial.log_posterior >= threshold:
            return trial
    return current


def _evaluate_state(
    blocks: BlockParametrization, beta: Vector, spherical: Vector, eta: Vector
) -> IcmState:
    joint = blocks.joint
    dispersion = float(blocks.variances.dispersion)
    expansion = joint.family.expand_log_likelihood(eta, joint.observations, dispersion)
    prior_penalty = (joint.prior_mean - beta) @ _compute_prior_gradient(blocks, beta)
    log_posterior = float(expansion.log_likelihood - (spherical @ spherical + prior_penalty) / 2)
    return IcmState(beta, spherical, eta, expansion, log_posterior)
