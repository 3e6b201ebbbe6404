"""The target density of the Markov chains, and the Laplace approximation that initializes them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.bayes.block_precision import BlockParametrization
from convlab.bayes.crank_nicolson import CrankNicolsonProposal
from convlab.bayes.draws import compute_batch_sizes
from convlab.bayes.icm import IcmResult, find_mode
from convlab.bayes.joint_model import JointModel
from convlab.bayes.noncentring import ConditionalGaussian, GeneralizedWorkingModel, WorkingModel
from convlab.bayes.variances import VarianceParameters

_GRADIENT_STEP = 2e-3
_HESSIAN_STEP = 10 * _GRADIENT_STEP
"""Finite-difference steps in the positions. They affect the proposal only, not the target."""
_GRADIENT_TOLERANCE = 0.1
"""The mode need only be approximate, since warm-up refits the proposal."""
_MIN_CURVATURE = 0.25
"""Limits the proposal's SD to 2 along a direction in which the density is flat."""
_BOUNDARY_OFFSET = 0.1
"""The fraction of a level's sampling variance that moves a starting variance away from zero."""


class ChainState(NamedTuple):
    """The state (φ, e) of each chain, with its cached factorization and density."""

    positions: Matrix
    """The unconstrained variance parameters φ."""
    conditional: ConditionalGaussian
    log_marginal: Vector
    """log p(φ) + log p̃(y | φ)."""
    noncentred: Matrix
    log_weight: Vector

    @property
    def log_density(self) -> Vector:
        """The log posterior, without the term log N(e; 0, I)."""
        return self.log_marginal + self.log_weight


class TargetDensity:
    """The posterior of (φ, e) under `working_model`, or of e alone given `fixed_variances`."""

    def __init__(
        self, working_model: WorkingModel, fixed_variances: VarianceParameters | None = None
    ) -> None:
        self.working_model, self.fixed_variances = working_model, fixed_variances
        self.joint = working_model.joint

    def evaluate(self, positions: Matrix, noncentred: Matrix) -> ChainState:
        """Return the state of chains at φ = `positions` and e = `noncentred`."""
        chain_count, transform = len(noncentred), self.joint.variance_transform
        if self.fixed_variances is None:
            variances = transform.constrain(positions)
            log_prior = transform.compute_log_prior(positions)
        else:
            variances, log_prior = self.fixed_variances.to_batch(chain_count), np.zeros(chain_count)
        conditional = self.working_model.condition_on(variances)
        log_weight = self.working_model.compute_log_weight(conditional, noncentred)
        log_marginal = log_prior + conditional.log_marginal_likelihood
        return ChainState(positions, conditional, log_marginal, noncentred, log_weight)

    def approximate_log_marginal(self, positions: Matrix) -> Vector:
        """Return the Laplace approximation to log p(φ | y) at `positions`: the density at e = 0."""
        model = self.working_model
        boundaries = np.cumsum(compute_batch_sizes(len(positions), model.evaluation_cost))[:-1]
        return np.concatenate(
            [
                self.evaluate(batch, np.zeros((len(batch), model.dimension))).log_density
                for batch in np.split(positions, boundaries)
            ]
        )


def linearize_at_mode(mode: IcmResult) -> GeneralizedWorkingModel:
    """Return the working model from the second-order expansion of the log-likelihood at `mode`."""
    blocks, (_, score, information) = mode.precision.blocks, mode.state.expansion
    eta_change, scale = mode.state.eta - blocks.joint.base_eta, blocks.sigma**2
    return GeneralizedWorkingModel(blocks.joint, eta_change, scale * score, scale * information)


def fit_laplace_approximation(
    joint: JointModel, start: VarianceParameters, linearization_count: int
) -> tuple[TargetDensity, CrankNicolsonProposal]:
    """Approximate the marginal posterior of the variances at its mode.

    Parameters
    ----------
    joint
        The model.
    start
        The variances from which to search. They may be singular.
    linearization_count
        How many times to build a working model and maximize, each from the previous maximum.

    Returns
    -------
    target : TargetDensity
        The posterior under the last working model.
    proposal : CrankNicolsonProposal
        A proposal with the mode as its location and the inverse Hessian as its covariance.

    Raises
    ------
    ConvlabError
        If the prior is too narrow for an accurate marginal likelihood.
    """
    joint.require_accurate_marginal_likelihood()
    transform, observation_count = joint.variance_transform, joint.likelihood.observation_count
    scale = float(start.dispersion) if joint.is_gaussian else 1.0
    ridge = np.diag(
        _BOUNDARY_OFFSET * scale * joint.random.pattern.level_counts / observation_count
    )
    ridge += 1e-12 * np.diag((start.factor**2).sum(axis=1))  # Survives rounding at any scale.
    dispersion = float(start.dispersion) or observation_count**-0.5
    position = transform.unconstrain(start.factor @ start.factor.T + ridge, dispersion)
    for _ in range(linearization_count):
        variances = transform.constrain_position(position)
        if joint.is_gaussian:
            model = WorkingModel(joint, joint.get_gaussian_cross_products(variances))
        else:
            mode = find_mode(BlockParametrization(joint, variances), max_sweeps=0)
            model = linearize_at_mode(mode)
        target = TargetDensity(model)
        position, covariance, _ = find_mode_and_covariance(
            target.approximate_log_marginal, position, _GRADIENT_TOLERANCE
        )
    return target, CrankNicolsonProposal(position, covariance)


def find_mode_and_covariance(
    log_density: Callable[[Matrix], Vector],
    start: Vector,
    gradient_tolerance: float,
    initial_covariance: Matrix | None = None,
) -> tuple[Vector, Matrix, float]:
    """Maximize the batched `log_density` by BFGS, with `initial_covariance` as inverse Hessian.

    Returns the mode, the regularized covariance, and the Newton decrement under that covariance.
    """
    from scipy.optimize import minimize

    size = len(start)
    stencil = _GRADIENT_STEP * np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])

    def compute_loss_and_gradient(position: Vector) -> tuple[float, Vector]:
        losses = -log_density(position + stencil)
        if not np.isfinite(losses).all():
            return math.inf, np.zeros(size)
        return losses[0], (losses[1 : size + 1] - losses[size + 1 :]) / (2 * _GRADIENT_STEP)

    options = {"gtol": gradient_tolerance, "hess_inv0": initial_covariance}
    result = minimize(compute_loss_and_gradient, start, jac=True, method="BFGS", options=options)
    perturbed = result.x + _HESSIAN_STEP * np.eye(size)
    gradients = np.array([compute_loss_and_gradient(position)[1] for position in perturbed])
    hessian = (gradients - result.jac) / _HESSIAN_STEP
    eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2)
    curvatures = np.maximum(np.abs(eigenvalues), _MIN_CURVATURE)
    factor = eigenvectors / np.sqrt(curvatures)
    decrement = np.linalg.norm(result.jac @ factor) if math.isfinite(result.fun) else math.inf
    return result.x, factor @ factor.T, float(decrement)
