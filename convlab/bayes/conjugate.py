"""Conjugate sampling for a Gaussian response at fixed variances: exact, or by two-block Gibbs."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.bayes.block_precision import BlockPrecision
from convlab.bayes.draws import Guarantee, IndependentSampler, compute_batch_sizes
from convlab.bayes.icm import IcmResult
from convlab.errors import ConvlabError

MAX_SWEEPS = 2000
"""Limit on the Gibbs sweeps for each draw. Exact sampling is always available instead."""


def build_exact_sampler(mode: IcmResult) -> IndependentSampler:
    """Sample by composition: β from its marginal N(`mode`, S⁻¹), then b given β."""
    guarantee = Guarantee("exact", "The draws are independent, from the posterior itself.", 0.0)
    generate_batches = partial(_generate_batches, mode, None)
    return IndependentSampler("exact", generate_batches, mode.precision.blocks.variances, guarantee)


def build_gibbs_sampler(mode: IcmResult, tolerance: float) -> IndependentSampler:
    """Take each draw from the end of a separate Gibbs chain that starts at the posterior mean.

    A final draw of the random effects given β extends the bound for β to the joint distribution.

    Parameters
    ----------
    mode
        The posterior mode, which is the mean, and the precision.
    tolerance
        The maximum total-variation distance of a draw from the posterior.

    Returns
    -------
    IndependentSampler
        It runs the shortest chains that meet `tolerance`.

    Raises
    ------
    ConvlabError
        If that takes more than `MAX_SWEEPS` sweeps.
    """
    rates = mode.precision.contraction_rates
    sweep_count = 1 + bisect_left(
        range(1, MAX_SWEEPS + 1), True, key=lambda n: bound_total_variation(rates, n) <= tolerance
    )
    if sweep_count > MAX_SWEEPS:
        raise ConvlabError(
            f"The Gibbs sampler has a contraction rate of {rates.max():.6g}, and would need more "
            f"than {MAX_SWEEPS:,} sweeps for each draw. Use method='exact'."
        )
    bound = bound_total_variation(rates, sweep_count)
    statement = (
        f"The draws are independent. Each ends its own chain of {sweep_count} Gibbs "
        f"sweep{'s' * (sweep_count > 1)}, within {bound:.2g} of the posterior in total variation."
    )
    guarantee = Guarantee("proven bound", statement, bound, sweep_count)
    generate_batches = partial(_generate_batches, mode, sweep_count)
    return IndependentSampler("gibbs", generate_batches, mode.precision.blocks.variances, guarantee)


def bound_total_variation(rates: Vector, sweep_count: int) -> float:
    """Return Pinsker's bound ½√Σ(rᵢ − 1 − ln rᵢ) on a chain's distance from the posterior.

    After l = `sweep_count` sweeps from the mean, β is Gaussian. Its variance along eigenvector i
    is rᵢ = 1 − aᵢ^(2l) times the posterior's, where aᵢ are the contraction `rates`.
    """
    deficit = rates ** (2 * sweep_count)
    with np.errstate(divide="ignore"):
        twice_kl_divergence = np.maximum(-deficit - np.log1p(-deficit), deficit**2 / 2).sum()
    # The second term is the leading order of the first, for when `deficit**2` underflows to 0.
    return float(max(np.sqrt(twice_kl_divergence) / 2, deficit.max(initial=0) / 8**0.5))


def run_gibbs_chains(
    precision: BlockPrecision, sweep_count: int, chain_count: int, rng: np.random.Generator
) -> Matrix:
    """Return β − mean after `sweep_count` sweeps of `chain_count` chains that start at the mean.

    In deviations from the mean, the full conditionals under `precision` are t | β ~ N(−B'β, I) and
    β | t ~ N(−P₁₁⁻¹Bt, P₁₁⁻¹). Only the sufficient statistic Bt ~ N(−BB'β, BB') is drawn, so the
    cost of a sweep does not depend on the number of groups.
    """
    information, covariance = precision.missing_information, precision.conditional_covariance
    deviations = np.zeros((chain_count, len(information)))
    for _ in range(sweep_count):
        statistic = _draw_normal(information, chain_count, rng) - deviations @ information
        deviations = _draw_normal(covariance, chain_count, rng) - statistic @ covariance
    return deviations


def _draw_normal(covariance: Matrix, draw_count: int, rng: np.random.Generator) -> Matrix:
    """Return rows from N(0, `covariance`), which may be singular."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    factor = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    return rng.standard_normal((draw_count, len(factor))) @ factor.T


def _generate_batches(
    mode: IcmResult, sweep_count: int | None, draw_count: int, rng: np.random.Generator
) -> Iterator[tuple[Matrix, Matrix]]:
    """Yield β after `sweep_count` Gibbs sweeps, or exactly if that is None, and b given β."""
    precision = mode.precision
    if sweep_count is None:
        deviations = _draw_normal(np.linalg.inv(precision.marginal_precision), draw_count, rng)
    else:
        deviations = run_gibbs_chains(precision, sweep_count, draw_count, rng)
    mean_effects = precision.blocks.apply_factor(mode.state.spherical)
    boundaries = np.cumsum(compute_batch_sizes(draw_count, len(mean_effects)))[:-1]
    for batch in np.split(deviations, boundaries):
        normal = rng.standard_normal((len(batch), len(mean_effects)))
        _, effects = precision.solve_backward(normal - batch @ precision.off_diagonal)
        yield mode.state.beta + batch, mean_effects + effects
