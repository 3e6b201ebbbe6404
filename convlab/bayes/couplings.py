"""Independent draws for non-Gaussian families at fixed variances, bounded by L-lag couplings.

Two copies of a chain, one L sweeps ahead, share their random numbers until they meet. If they meet
when the lagging copy has made τ sweeps, the distribution after t sweeps is within
E[max(0, ⌈(τ − t)/L⌉)] of the posterior in total variation (Biswas, Jacob and Vanetti, 2019).
"""

import copy
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.special import gammaincinv

from convlab.arrays import Mask, Matrix, Vector
from convlab.bayes.draws import (
    Guarantee,
    IndependentSampler,
    ProgressCallback,
    compute_batch_sizes,
)
from convlab.bayes.hmc import HmcState, apply_hmc_transition, integrate_trajectory
from convlab.bayes.icm import IcmResult
from convlab.bayes.metropolis import restore_rejected_in_place
from convlab.bayes.metropolis_within_gibbs import MetropolisWithinGibbs
from convlab.bayes.noncentring import GeneralizedWorkingModel
from convlab.bayes.target import TargetDensity, linearize_at_mode
from convlab.bayes.variances import VarianceParameters
from convlab.errors import ConvlabError

MAX_SWEEPS = 200
MAX_WORK = 5_000_000
"""Budget for the chain of one draw, in array elements processed."""
MIN_EVALUATIONS = 200
"""Likelihood evaluations that the chain of one draw is allowed even beyond `MAX_WORK`."""
MAX_PAIRS = 20_000
CONFIDENCE = 0.95
_PAIRS_TIMES_TOLERANCE = 8
"""With 8/tolerance pairs, the confidence limit meets the tolerance if up to 3 pairs meet late."""
_PILOT_CHAINS = 8
_PILOT_ITERATIONS = 50
_PILOT_LAG = 4
_MAX_PCN_ANGLE = 0.5
_PCN_LOG_RATIO_SD = 0.15
"""Target SD of the log Metropolis ratio of a pCN step, so that both copies usually accept."""


class CoupledKernel:
    """A Markov kernel for the effects at fixed `variances`, tuned by `pilot`, and its coupling.

    A sweep is an HMC transition followed by a preconditioned Crank-Nicolson (pCN) transition. Both
    preserve the posterior. HMC with common random numbers contracts two copies, and a maximal
    coupling of the Gaussian pCN proposals lets them meet exactly (Heng and Jacob, 2019).
    """

    def __init__(self, pilot: MetropolisWithinGibbs, variances: VarianceParameters) -> None:
        assert isinstance(pilot.target.working_model, GeneralizedWorkingModel)
        self.model, self.step_size, self.rng = (
            pilot.target.working_model,
            pilot.step_size,
            pilot.rng,
        )
        self.conditional = self.model.condition_on(variances.to_batch())
        self._fallback_state = pilot.state.noncentred[0], pilot.state.log_weight[0]
        # A rotation changes the log weight by about its angle times the SD of the log weight.
        log_weight_sd = pilot.state.log_weight.std() + 1e-9
        self._pcn_angle = min(_MAX_PCN_ANGLE, _PCN_LOG_RATIO_SD / log_weight_sd)
        evaluation_budget = max(MAX_WORK // self.model.evaluation_cost, MIN_EVALUATIONS)
        self.sweep_budget = min(evaluation_budget // (self.step_size.step_count + 2), MAX_SWEEPS)
        """The maximum length of the chain of one draw."""

    def draw_initial_states(self, chain_count: int) -> HmcState:
        """Draw from the working model, with a pilot state for draws outside the link's range."""
        noncentred = self.rng.standard_normal((chain_count, self.model.dimension))
        log_weight = self.model.compute_log_weight(self.conditional, noncentred)
        is_invalid = ~np.isfinite(log_weight)
        noncentred[is_invalid], log_weight[is_invalid] = self._fallback_state
        return HmcState(noncentred, log_weight)

    def run_chains(self, chain_count: int, sweep_count: int) -> HmcState:
        """Return the states of `chain_count` independent chains after `sweep_count` sweeps."""
        state = self.draw_initial_states(chain_count)
        for _ in range(sweep_count):
            state, _ = apply_hmc_transition(
                self.model, self.conditional, state, self.step_size, self.rng
            )
            state, _ = self._apply_pcn(state, *self._draw_variates(chain_count))
        return state

    def apply_coupled_sweep(
        self, first: HmcState, second: HmcState
    ) -> tuple[HmcState, HmcState, Mask]:
        """Return `first` and `second` after one coupled sweep, and a mask of the pairs that met."""
        pair_count, step_count = len(first.noncentred), self.step_size.step_count
        momentum, uniform = self._draw_variates(pair_count)
        step_sizes = self.step_size.draw_jittered(pair_count, self.rng)
        first, _ = self._apply_hmc(first, momentum, uniform, step_sizes, step_count)
        second, _ = self._apply_hmc(second, momentum, uniform, step_sizes, step_count)

        momentum, uniform = self._draw_variates(pair_count)
        shift = (first.noncentred - second.noncentred) / math.tan(self._pcn_angle)
        coupled_momentum, proposals_equal = draw_reflection_coupling(momentum, shift, self.rng)
        first, first_accepted = self._apply_pcn(first, momentum, uniform)
        second, second_accepted = self._apply_pcn(second, coupled_momentum, uniform)
        return first, second, proposals_equal & first_accepted & second_accepted

    def sample_meeting_times(self, pair_count: int, lag: int) -> Vector:
        """Return τ for `pair_count` pairs with L = `lag`.

        τ is infinite for a pair that has not met after `MAX_SWEEPS` sweeps, or when the mean number
        of sweeps over all pairs reaches `sweep_budget`.
        """
        leading, lagging = self.run_chains(pair_count, lag), self.draw_initial_states(pair_count)
        times: list[float] = []
        for sweep in range(1, MAX_SWEEPS + 1):
            leading, lagging, has_met = self.apply_coupled_sweep(leading, lagging)
            times += [sweep] * int(has_met.sum())
            total_sweeps = sum(times) + sweep * (pair_count - len(times))
            if has_met.all() or total_sweeps >= pair_count * self.sweep_budget:
                break
            leading, lagging = (
                HmcState(*(field[~has_met] for field in state)) for state in (leading, lagging)
            )
        return np.array(times + [math.inf] * (pair_count - len(times)))

    def _draw_variates(self, count: int) -> tuple[Matrix, Vector]:
        """Return momenta, and uniform variates for the Metropolis test."""
        return self.rng.standard_normal((count, self.model.dimension)), self.rng.random(count)

    def _apply_pcn(
        self, state: HmcState, momentum: Matrix, uniform: Vector
    ) -> tuple[HmcState, Mask]:
        step_sizes = np.full(len(uniform), 2 * self._pcn_angle)
        return self._apply_hmc(state, momentum, uniform, step_sizes, step_count=0)

    def _apply_hmc(
        self,
        state: HmcState,
        momentum: Matrix,
        uniform: Vector,
        step_sizes: Vector,
        step_count: int,
    ) -> tuple[HmcState, Mask]:
        proposed, probability = integrate_trajectory(
            self.model, self.conditional, state, momentum, step_sizes, step_count
        )
        accepted = uniform < probability
        return restore_rejected_in_place(accepted, proposed, state), accepted


def draw_reflection_coupling(
    normal: Matrix, shift: Matrix, rng: np.random.Generator
) -> tuple[Matrix, Mask]:
    """Draw from the reflection-maximal coupling of Bou-Rabee, Eberle and Zimmer (2020).

    Parameters
    ----------
    normal
        Standard normal rows.
    shift
        A vector for each row.
    rng
        The source of random numbers.

    Returns
    -------
    coupled : Matrix
        Standard normal rows that equal `normal` + `shift` with maximal probability, and otherwise
        are the reflection of `normal` in the hyperplane orthogonal to `shift`.
    is_shifted : Mask
        The rows that equal `normal` + `shift`.
    """
    inner_product, squared_norm = np.vecdot(normal, shift), np.vecdot(shift, shift)
    is_shifted = rng.standard_exponential(len(normal)) > inner_product + squared_norm / 2
    multiplier = np.where(is_shifted, 1.0, -2 * inner_product / np.maximum(squared_norm, 1e-300))
    return normal + multiplier[:, None] * shift, is_shifted


def estimate_total_variation_bound(meeting_times: Vector, lag: int, sweep_count: int) -> float:
    """Return an upper confidence limit for E[max(0, ⌈(τ − t)/L⌉)], treating its sum as Poisson.

    `meeting_times` is a sample of τ, `lag` is L and `sweep_count` is t.
    """
    total = np.maximum(np.ceil((meeting_times - sweep_count) / lag), 0).sum()
    if total == math.inf:
        return 1.0
    return min(gammaincinv(total + 1, CONFIDENCE) / len(meeting_times), 1.0)


def build_replicate_sampler(
    mode: IcmResult,
    tolerance: float,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
) -> IndependentSampler:
    """Take each draw from the end of a separate chain, with its length set by meeting times.

    Parameters
    ----------
    mode
        The posterior mode at the fixed variances, where the pilot run starts.
    tolerance
        The maximum total-variation distance of a draw from the posterior.
    rng, report_progress
        The source of random numbers, and the callback for each stage.

    Returns
    -------
    IndependentSampler
        Its guarantee has a shortfall if the estimated bound exceeds `tolerance`.

    Raises
    ------
    ConvlabError
        If a pair of pilot chains does not meet within the budget.
    """
    joint, variances = mode.precision.blocks.joint, mode.precision.blocks.variances
    target = TargetDensity(linearize_at_mode(mode), variances)
    pilot = MetropolisWithinGibbs(target, None, _PILOT_CHAINS, rng)
    pilot.warm_up(report_progress)
    beta_sum = np.zeros(joint.fixed_count)
    for iteration in range(1, _PILOT_ITERATIONS + 1):
        pilot.advance_chains()
        beta_sum += pilot.compute_effects()[0].mean(axis=0)
        report_progress("Pilot", iteration, _PILOT_ITERATIONS)

    kernel = CoupledKernel(pilot, variances)
    lag, pair_cost = _choose_lag(kernel), 2 * kernel.model.evaluation_cost
    pair_count = min(math.ceil(_PAIRS_TIMES_TOLERANCE / tolerance), MAX_PAIRS)
    times = np.empty(0)
    for size in compute_batch_sizes(pair_count, pair_cost):
        times = np.append(times, kernel.sample_meeting_times(size, lag))
        report_progress("Coupling", len(times), pair_count)
    max_length = int(min(times.max(), kernel.sweep_budget))
    sufficient_lengths = (
        length
        for length in range(1, max_length)
        if estimate_total_variation_bound(times, lag, length) <= tolerance
    )
    sweep_count = next(sufficient_lengths, max_length)

    guarantee = _build_guarantee(times, lag, sweep_count, tolerance)
    pilot_mean = joint.unwhiten_fixef(beta_sum / _PILOT_ITERATIONS)
    generate_batches = partial(_generate_batches, kernel, sweep_count)
    return IndependentSampler("replicates", generate_batches, variances, guarantee, pilot_mean)


def _generate_batches(
    kernel: CoupledKernel, sweep_count: int, draw_count: int, rng: np.random.Generator
) -> Iterator[tuple[Matrix, Matrix]]:
    """Yield β and b from the ends of `draw_count` chains of `sweep_count` sweeps."""
    kernel = copy.copy(kernel)
    kernel.rng = rng
    for size in compute_batch_sizes(draw_count, 2 * kernel.model.evaluation_cost):
        state = kernel.run_chains(size, sweep_count)
        yield kernel.conditional.cholesky.transform_to_effects(state.noncentred)


def _choose_lag(kernel: CoupledKernel) -> int:
    """Return the longest of a few meeting times: the bound is tight for a lag of about that."""
    times = kernel.sample_meeting_times(_PILOT_CHAINS, _PILOT_LAG)
    if np.isinf(times).any():
        raise ConvlabError(
            "At fixed variances these chains mix too slowly for a bound: coupled pairs had not "
            f"met within the limit of {kernel.sweep_budget} sweeps for each draw. Use "
            "variances='sampled', whose chains are assessed by R-hat and effective sample size."
        )
    return int(min(times.max(), kernel.sweep_budget))


def _build_guarantee(
    meeting_times: Vector, lag: int, sweep_count: int, tolerance: float
) -> Guarantee:
    bound = float(estimate_total_variation_bound(meeting_times, lag, sweep_count))
    statement = (
        f"The draws are independent. Each ends its own chain of {sweep_count} sweeps, within "
        f"{bound:.2g} of the posterior in total variation: a {CONFIDENCE:.0%} upper limit from "
        f"{len(meeting_times):,} pairs of coupled chains."
    )
    shortfall = f"The estimated bound, {bound:.2g}, exceeds the tolerance of {tolerance:g}."
    if censored_count := int(np.isinf(meeting_times).sum()):
        shortfall += f" {censored_count} pairs had not met at the limit on sweeps."
    shortfalls = (shortfall,) * (bound > tolerance)
    return Guarantee("estimated bound", statement, bound, sweep_count, shortfalls)
