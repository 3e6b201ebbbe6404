"""Split Hamiltonian Monte Carlo (HMC) for the non-centred effects e, at given variances.

The target is N(e; 0, I) times an importance weight. The Hamiltonian flow of the Gaussian factor is
a rotation of (e, momentum), which is applied exactly. The gradient of the log weight enters by a
kick in the middle of each step: the rotate-kick-rotate integrator of Casas, Sanz-Serna and Shaw
(2022). Step sizes are therefore angles.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.bayes.metropolis import compute_acceptance_probability, restore_rejected_in_place
from convlab.bayes.noncentring import ConditionalGaussian, GeneralizedWorkingModel

_INTEGRATION_TIME = math.pi / 2
"""With a constant weight, a rotation by this angle gives an independent draw."""
_MIN_STEPS = 2
_MAX_STEPS = 48
_TARGET_ACCEPTANCE = 0.85
_ADAPTATION_GAIN = 0.6
"""The change in the log step size for each unit of error in the acceptance rate."""
_SHORT_STEP_PROBABILITY = 0.05
"""The probability of a much shorter step, which lets a chain leave a region of high curvature."""


class HmcState(NamedTuple):
    """The non-centred effects e of each chain, and the log importance weight at them."""

    noncentred: Matrix
    log_weight: Vector


@dataclass
class StepSizeAdapter:
    """The step size of the integrator, adapted by stochastic approximation with constant gain."""

    step_size: float = 0.5

    @property
    def step_count(self) -> int:
        """The number of steps in a trajectory."""
        return math.ceil(_INTEGRATION_TIME / self.step_size)

    def draw_jittered(self, chain_count: int, rng: np.random.Generator) -> Vector:
        """Return a randomly perturbed step size for each of `chain_count` chains."""
        jitter, uniform = rng.random((2, chain_count))
        multiplier = np.where(uniform < _SHORT_STEP_PROBABILITY, jitter / 2, 0.85 + 0.4 * jitter)
        return _INTEGRATION_TIME / self.step_count * multiplier

    def adapt(self, acceptance: Vector) -> None:
        """Update the step size from the chains' `acceptance` probabilities."""
        error = acceptance.mean() - _TARGET_ACCEPTANCE
        step_size = max(
            self.step_size * math.exp(_ADAPTATION_GAIN * error), _INTEGRATION_TIME / _MAX_STEPS
        )
        self.step_size = min(step_size, _INTEGRATION_TIME / _MIN_STEPS)


def integrate_trajectory(
    model: GeneralizedWorkingModel,
    conditional: ConditionalGaussian,
    start: HmcState,
    momentum: Matrix,
    step_sizes: Vector,
    step_count: int,
) -> tuple[HmcState, Vector]:
    """Integrate Hamilton's equations for each chain.

    Parameters
    ----------
    model, conditional
        The working model, and its Gaussian distribution at each chain's variances.
    start, momentum
        The initial point in phase space.
    step_sizes
        The angle of a step, for each chain.
    step_count
        The number of steps. With 0, the result is a rotation by half a step, which is a
        preconditioned Crank-Nicolson proposal and needs no gradient.

    Returns
    -------
    proposed : HmcState
        The end of each trajectory.
    acceptance : Vector
        Its Metropolis acceptance probability.
    """
    step_size = step_sizes[:, None]
    # Phase space is stored as e + i × momentum, so a rotation is a complex multiplication.
    half_rotation = np.exp(-0.5j * step_size)
    phase = start.noncentred + 1j * momentum
    initial_energy = _compute_gaussian_energy(phase) - start.log_weight
    phase *= half_rotation
    for step in range(1, step_count + 1):
        phase.imag += step_size * model.compute_log_weight_gradient(conditional, phase.real.copy())
        phase *= half_rotation if step == step_count else half_rotation**2
    noncentred = phase.real.copy()
    proposed = HmcState(noncentred, model.compute_log_weight(conditional, noncentred))
    log_ratio = initial_energy + proposed.log_weight - _compute_gaussian_energy(phase)
    return proposed, compute_acceptance_probability(log_ratio)


def apply_hmc_transition(
    model: GeneralizedWorkingModel,
    conditional: ConditionalGaussian,
    current: HmcState,
    adapter: StepSizeAdapter,
    rng: np.random.Generator,
) -> tuple[HmcState, Vector]:
    """Return the state one HMC transition after `current`, and the acceptance probabilities."""
    chain_count = len(current.noncentred)
    momentum = rng.standard_normal(current.noncentred.shape)
    step_sizes = adapter.draw_jittered(chain_count, rng)
    proposed, acceptance = integrate_trajectory(
        model, conditional, current, momentum, step_sizes, adapter.step_count
    )
    accepted = rng.random(chain_count) < acceptance
    return restore_rejected_in_place(accepted, proposed, current), acceptance


def _compute_gaussian_energy(phase: np.ndarray) -> Vector:
    return np.vecdot(phase, phase).real / 2
