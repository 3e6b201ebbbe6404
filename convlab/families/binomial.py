"""The binomial family."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from convlab.arrays import Indices, Mask, Matrix, Vector
from convlab.families.base import (
    MAX_SMALL_COUNT,
    ONE_SEGMENT,
    CanonicalRows,
    Dispersion,
    Expansion,
    ExpectedInformation,
    Family,
    ignore_float_errors,
    replace_nan,
    sum_segments,
)
from convlab.families.kernels import expand_logit
from convlab.families.links import ComplementaryLogLog, Logit, ProbabilityLink, Probit
from convlab.families.observations import (
    Observations,
    apply_weights,
    multiply_weights,
    sum_by_code,
)
from convlab.families.row_blocks import evaluate_by_blocks
from convlab.families.stirling import LOG_TWO_PI, compute_stirling_error
from convlab.families.validation import get_response, is_count, require_valid_rows, round_counts
from convlab.formula.design import Design
from convlab.linalg.parallel import map_rows

_PROPORTION_RANGE_TOLERANCE = 1e-12
"""A computed proportion may lie outside [0, 1] by this rounding error."""
_PROPORTION_TOLERANCE = 1e-6
"""The error of a proportion stored in single precision, or with six decimals."""
_SINGLE_PRECISION_TOLERANCE = 1e-7


@dataclass(frozen=True, eq=False)
class BinomialObservations(Observations):
    """Counts of successes and failures, in whichever form the response gave them."""

    successes: Vector
    failures: Vector
    trials: Vector
    multipliers: Vector | None
    """The factor of each row's log-density: its frequency, times any weight that is not trials."""
    weighted_successes: Vector
    weighted_failures: Vector
    """The counts times `multipliers`."""
    constants: Vector
    """Each row's log binomial coefficient if `has_small_counts`, and otherwise its ℓ at μ = y."""
    constant_total: Vector
    """Σ multipliers × constants, of shape (1,) or (B, 1)."""
    has_two_columns: bool
    """Whether the response is `cbind(successes, failures)`."""
    is_binary: bool
    """Whether every row is one trial."""
    has_small_counts: bool
    """Whether the smaller count of every row is at most `MAX_SMALL_COUNT`."""

    total_fields = ("constant_total",)


@dataclass(frozen=True)
class Binomial(Family[BinomialObservations]):
    """s successes and f failures: ℓ = s log μ + f log(1 - μ) + log C(s + f, s).

    Whole weights on a one-column response are numbers of trials. Other weights multiply ℓ, as in
    R. For large counts the terms of ℓ cancel, so it is computed as its value at μ = y minus half
    the deviance.
    """

    link: ProbabilityLink

    name = distribution_name = "binomial"
    links = (Logit(), Probit(), ComplementaryLogLog())
    is_discrete = True
    mean_is_probability = True
    eta_prior_scale = 2.5
    example_responses = (0.0, 1.0)

    def build_observations(
        self, design: Design, responses: Matrix | None = None
    ) -> BinomialObservations:
        response, has_two_columns = get_response(design, responses), design.response.ndim == 2
        row_weights = design.weights if self.weights_multiply_log_likelihood(design) else None
        if has_two_columns:
            successes, trials = _read_count_columns(response, design)
        elif design.weights is None or row_weights is not None:
            successes, trials = _read_binary_response(response, design)
        else:
            successes, trials = _read_proportions(response, round_counts(design.weights), design)
        failures = trials - successes
        is_binary = bool((trials == 1).all())
        has_small_counts = is_binary or np.minimum(successes, failures).max() <= MAX_SMALL_COUNT
        if is_binary:
            constants = np.zeros(trials.shape)
        else:
            constants = _compute_constants(successes, failures, has_small_counts)
        multipliers = multiply_weights(row_weights, design.frequencies)
        return BinomialObservations(
            y=successes if is_binary else successes / np.maximum(trials, 1),
            weights=multiply_weights(None if is_binary else trials, row_weights),
            frequencies=design.frequencies,
            successes=successes,
            failures=failures,
            trials=trials,
            multipliers=multipliers,
            weighted_successes=apply_weights(successes, multipliers),
            weighted_failures=apply_weights(failures, multipliers),
            constants=constants,
            constant_total=apply_weights(constants, multipliers).sum(axis=-1, keepdims=True),
            has_two_columns=has_two_columns,
            is_binary=is_binary,
            has_small_counts=bool(has_small_counts),
        )

    def get_simulation_weights(self, observations: BinomialObservations) -> Vector:
        return observations.trials

    def build_simulation_observations(
        self, design: Design, weights: Vector
    ) -> BinomialObservations:
        rule = (
            "The weights of new binomial rows are their numbers of trials, and must be whole "
            "numbers from 1 up"
        )
        require_valid_rows(_is_trial_count(weights), replace(design, rows=None), rule, weights)
        return super().build_simulation_observations(design, weights)

    def weights_multiply_log_likelihood(self, design: Design) -> bool:
        if design.response.ndim == 2:
            return True
        return design.weights is not None and not _is_trial_count(design.weights).all()

    def compute_initial_eta(self, observations: BinomialObservations) -> Vector:
        return map_rows(
            lambda s, m: self.link.compute_eta((s + 0.5) / (m + 1)),
            observations.successes,
            observations.trials,
        )

    def compute_log_density(
        self, eta: Vector, observations: BinomialObservations, dispersion: Dispersion
    ) -> Vector:
        log_density = self.compute_log_kernel(eta, observations, dispersion)
        if not observations.is_binary:
            log_density += apply_weights(observations.constants, observations.multipliers)
        return log_density

    @evaluate_by_blocks()
    @ignore_float_errors
    def compute_log_kernel(
        self, eta: Vector, observations: BinomialObservations, dispersion: Dispersion
    ) -> Vector:
        link = self.link
        if observations.is_binary and link.is_symmetric:
            log_kernel = link.compute_log_success((2 * observations.y - 1) * eta)
        elif observations.has_small_counts:
            log_kernel = observations.successes * link.compute_log_success(eta)
            log_kernel += observations.failures * link.compute_log_failure(eta)
        else:
            half_deviance = self.compute_half_deviance(eta, observations, dispersion)
            log_kernel = -observations.trials * half_deviance
        return replace_nan(apply_weights(log_kernel, observations.multipliers))

    def expand_log_likelihood(
        self, eta: Vector, observations: BinomialObservations, dispersion: Dispersion
    ) -> Expansion:
        totals, *derivatives = self.expand_log_kernel(eta, observations, dispersion, ONE_SEGMENT)
        return Expansion((totals + observations.constant_total)[..., 0], *derivatives)

    @ignore_float_errors
    def expand_log_kernel(
        self,
        eta: Vector,
        observations: BinomialObservations,
        dispersion: Dispersion,
        starts: Indices,
    ) -> Expansion:
        link = self.link
        successes, failures = observations.weighted_successes, observations.weighted_failures
        if link.is_canonical:
            totals, score, information = expand_logit(eta, successes, failures, starts)
            if observations.has_small_counts:
                return Expansion(replace_nan(totals), score, information)
        elif observations.is_binary and link.is_symmetric:
            outcome = link.differentiate_log_success((2 * observations.y - 1) * eta)
            score = (successes - failures) * outcome.score
            information = apply_weights(outcome.information, observations.multipliers)
        else:
            success = link.differentiate_log_success(eta)
            failure = link.differentiate_log_failure(eta)
            score = successes * success.score + failures * failure.score
            information = successes * success.information + failures * failure.information
        log_kernel = self.compute_log_kernel(eta, observations, dispersion)
        return Expansion(sum_segments(log_kernel, starts), score, information)

    def has_canonical_rows(self, observations: BinomialObservations) -> bool:
        return self.link.is_canonical and observations.has_small_counts

    def build_canonical_rows(self, observations: BinomialObservations) -> CanonicalRows:
        """Count the rarer outcome of each row, so that the two terms do not cancel."""
        successes, failures = observations.weighted_successes, observations.weighted_failures
        signs = np.where(successes > failures, -1.0, 1.0)
        return CanonicalRows(True, signs, np.minimum(successes, failures), successes + failures)

    @ignore_float_errors
    def compute_information_derivative(
        self,
        eta: Vector,
        observations: BinomialObservations,
        dispersion: Dispersion,
        expansion: Expansion | None = None,
    ) -> Vector:
        if expansion is not None and self.link.is_canonical:
            counts = observations.weighted_successes, observations.weighted_failures
            return map_rows(_differentiate_logit_information, *expansion[1:], *counts)
        success = self.link.differentiate_log_success(eta)
        failure = self.link.differentiate_log_failure(eta)
        return (
            observations.weighted_successes * success.information_derivative
            + observations.weighted_failures * failure.information_derivative
        )

    @ignore_float_errors
    def compute_expected_information(
        self, eta: Vector, observations: BinomialObservations, dispersion: Dispersion
    ) -> ExpectedInformation:
        success = self.link.differentiate_log_success(eta)
        failure = self.link.differentiate_log_failure(eta)
        derivative = success.information * failure.score + success.score * failure.information
        return ExpectedInformation(
            apply_weights(-success.score * failure.score, observations.total_weights),
            apply_weights(derivative, observations.total_weights),
            np.zeros_like(derivative),
        )

    def compute_variance(self, mean: Vector, dispersion: Dispersion) -> Vector:
        return mean * (1 - mean)

    @ignore_float_errors
    def compute_half_deviance(
        self, eta: Vector, observations: BinomialObservations, dispersion: Dispersion
    ) -> Vector:
        """Compute p log(p/μ) + q log(q/(1 - μ)), for the observed proportions p and q = 1 - p.

        Near μ = p both logarithms are taken from one μ - p, so that its rounding error cancels.
        """
        p, q = observations.y, observations.failures / np.maximum(observations.trials, 1)
        log_success = self.link.compute_log_success(eta)
        log_failure = self.link.compute_log_failure(eta)
        direct = -special.entr(p) - p * log_success - special.entr(q) - q * log_failure
        difference = np.where(p < q, np.exp(log_success) - p, q - np.exp(log_failure))
        local = -p * np.log1p(difference / p) - q * np.log1p(-difference / q)
        return np.where(2 * np.abs(difference) < np.minimum(p, q), local, direct)

    def simulate_responses(
        self,
        eta: Vector,
        observations: BinomialObservations,
        dispersion: Dispersion,
        rng: np.random.Generator,
    ) -> Vector | Matrix:
        trials = observations.trials
        successes = rng.binomial(trials.astype(np.int64), self.link.compute_mean(eta))
        if observations.has_two_columns:
            return np.stack([successes, trials - successes], axis=-1)
        return successes / trials

    def compute_separation_signs(self, observations: BinomialObservations) -> Vector:
        return (observations.failures == 0) * 1.0 - (observations.successes == 0)

    def describe_separated_rows(self, design: Design, sign: int) -> str:
        if design.response_levels:
            return f"{design.response_name} is always {design.response_levels[sign > 0]!r}"
        return "every trial is a success" if sign > 0 else "every trial is a failure"

    def count_level_trials(self, observations: BinomialObservations, codes: Indices) -> Vector:
        # A multiplier below 1 reduces a row's influence, but the row is still a separate trial.
        multipliers = observations.multipliers
        repeat_counts = None if multipliers is None else np.maximum(multipliers, 1)
        trials = apply_weights(observations.trials, repeat_counts)
        return sum_by_code(codes, trials, int(codes.max()) + 1)


def _compute_constants(successes: Vector, failures: Vector, has_small_counts: bool) -> Vector:
    """Compute `BinomialObservations.constants`."""
    trials = successes + failures
    if trials.max() <= MAX_SMALL_COUNT:
        log_factorials = special.gammaln(np.arange(1, trials.max() + 2))
        s, f = successes.astype(int), failures.astype(int)
        return log_factorials[s + f] - (log_factorials[s] + log_factorials[f])
    constants = np.zeros_like(trials)
    is_mixed = (successes > 0) & (failures > 0)
    s, f, n = successes[is_mixed], failures[is_mixed], trials[is_mixed]
    constants[is_mixed] = (
        compute_stirling_error(1 / n)
        - compute_stirling_error(1 / s)
        - compute_stirling_error(1 / f)
        - 0.5 * (LOG_TWO_PI + np.log(s * f / n))
    )
    if has_small_counts:
        constants[is_mixed] += s * np.log1p(f / s) + f * np.log1p(s / f)
    return constants


def _is_trial_count(weights: Vector) -> Mask:
    return is_count(weights) & (weights > 0.5)


def _read_count_columns(response: Matrix, design: Design) -> tuple[Vector, Vector]:
    """Return successes and trials. The trials have no batch axis if all members share them."""
    successes, failures = response[..., 0], response[..., 1]
    rule = f"The successes and failures in {design.response_name!r} must be whole numbers from 0 up"
    require_valid_rows(is_count(successes) & is_count(failures), design, rule, successes, failures)
    successes = round_counts(successes)
    trials = successes + round_counts(failures)
    return successes, trials[0] if trials.ndim == 2 and (trials == trials[0]).all() else trials


def _read_binary_response(y: Vector, design: Design) -> tuple[Vector, Vector]:
    """Return successes and trials, for a response whose weights are not numbers of trials."""
    subject = f"The binomial response {design.response_name!r}"
    is_binary = is_count(y) & (y < 1.5)
    if design.weights is None:
        rule = (
            f"{subject} must be 0 or 1; write counts as cbind(successes, failures), or give "
            "proportions their numbers of trials as weights"
        )
        require_valid_rows(is_binary, design, rule, y)
    elif not is_binary.all():
        rule = (
            f"{subject} is not always 0 or 1, so its weights are numbers of trials and must be "
            "whole; to multiply a row's log-likelihood by any positive weight, write the response "
            "as cbind(successes, failures)"
        )
        require_valid_rows(_is_trial_count(design.weights), design, rule, design.weights)
    return round_counts(y), np.ones(y.shape[-1])


def _read_proportions(y: Vector, trials: Vector, design: Design) -> tuple[Vector, Vector]:
    """Return successes and trials, for proportions of `trials`."""
    subject = f"The binomial response {design.response_name!r}"
    is_in_range = np.abs(y - 0.5) < 0.5 + _PROPORTION_RANGE_TOLERANCE
    require_valid_rows(is_in_range, design, f"{subject} must lie between 0 and 1", y)
    rule = f"{subject} times its weight, the number of trials, must be a whole number"
    require_valid_rows(_is_rounded_ratio(y, trials), design, rule, y, trials)
    return round_counts(y * trials), trials


def _is_rounded_ratio(y: Vector, trials: Vector) -> Mask:
    """Test which proportions are a count over `trials`, rounded to two or more decimals."""
    error = np.abs(np.rint(y * trials) / trials - y)
    is_valid = error < _PROPORTION_TOLERANCE
    for decimals in () if is_valid.all() else range(2, 6):
        is_rounded = np.abs(np.round(y, decimals) - y) < _SINGLE_PRECISION_TOLERANCE
        is_valid |= is_rounded & (error < 0.501 * 10.0**-decimals)
    return is_valid


def _differentiate_logit_information(
    score: Vector, information: Vector, successes: Vector, failures: Vector
) -> Vector:
    """Return W(1 − 2μ), with μ from the score, which is s − (s + f)μ."""
    totals = np.maximum(successes + failures, np.finfo(float).tiny)
    return information * (1 - 2 * (successes - score) / totals)
