"""The exact gradient as a posterior expectation (Fisher's identity), by Hamiltonian Monte Carlo.

A Gaussian q = N(m, C⁻¹) close to the posterior of the spherical effects serves twice. The dynamics
under q are a rotation, so only the non-Gaussian remainder needs small steps. And with the deviation
d = u − m and ρ = C⁻¹∇ log(posterior / q), integration by parts gives

    E[u] = m + E[ρ],    E[uu'] = mm' + C⁻¹ + E[mρ' + ρm' + dρ'],

whose Monte Carlo error vanishes as the posterior becomes Gaussian.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from convlab.arrays import Matrix, Tensor, Vector
from convlab.covariance.evaluation import ScoreTerms
from convlab.models.likelihood.expectation_propagation.cumulants import RowState
from convlab.optimizers.batch import choose_members

CHAIN_COUNT = 24
"""Independent chains, whose spread gives the Monte Carlo error with no autocorrelation estimate."""
MAX_ROW_EVALUATIONS = 100_000_000
"""The work limit: a few seconds."""
_WARMUP_DRAWS, _INITIAL_DRAWS = 20, 20
_MIN_ACCEPTANCE = 0.7
_MIN_STEP_COUNT, _MAX_STEP_COUNT = 3, 60
"""The range of leapfrog steps in a quarter turn, after which a Gaussian draw is independent."""
_WEAK_DIRECTION = 0.3
"""Below this ratio of a singular value to its natural scale, ρ is too noisy to be divided by it."""
_SEED = 0


class _Chains(NamedTuple):
    """The state of all chains."""

    position: Matrix
    """Rd, which is standard normal under q."""
    deviation: Matrix
    eta: Matrix
    score: Matrix
    information: Matrix
    force: Matrix
    """The gradient of `log_ratio` in `position`."""
    log_ratio: Vector
    """log(posterior / q), up to a constant."""


class PosteriorSampler:
    """Samples the effects' posterior, preconditioned by the row-wise approximation `state`."""

    def __init__(self, state: RowState) -> None:
        self.state, self.likelihood = state, state.approximation.likelihood
        self.symbolic, self.values = self.likelihood.random.symbolic, self.likelihood.random_values
        self.rng, self.step_count = np.random.default_rng(_SEED), _MIN_STEP_COUNT
        self.mean_eta = state.approximation.rows.mode + state.posterior.eta_change
        self.remaining_work = MAX_ROW_EVALUATIONS
        self.step_work = CHAIN_COUNT * (self.symbolic.row_count + self.symbolic.entry_count // 8)
        laplace = state.approximation.laplace
        is_weak = laplace.point.singular_values < _WEAK_DIRECTION * laplace.natural_scales
        self._is_weak = is_weak[0, : len(self.values)]

    def generate_chain_gradients(self) -> Iterator[tuple[int, Matrix]]:
        """Yield the draws so far and each chain's (chains, d) gradient, as the draws double.

        The sequence ends before it would exceed `MAX_ROW_EVALUATIONS`.
        """
        if self.likelihood.random.series and self._is_weak[:2].any():
            return  # `_replace_weak_entries` needs a covariance that is linear in Σ
        if (chains := self._warm_up()) is None:
            return
        total = np.zeros((CHAIN_COUNT, self.state.approximation.laplace.gradient.shape[1]))
        draw_count, new_draw_count = 0, _INITIAL_DRAWS
        while self._can_afford(new_draw_count):
            with np.errstate(all="ignore"):
                for _ in range(new_draw_count):
                    chains, _ = self._advance(chains)
                    total += self._estimate_gradients(chains)
            new_draw_count = draw_count = draw_count + new_draw_count
            yield draw_count, total / draw_count

    def _can_afford(self, draw_count: int) -> bool:
        return draw_count * self.step_count * self.step_work <= self.remaining_work

    @np.errstate(all="ignore")
    def _warm_up(self) -> _Chains | None:
        """Start from q, and shorten the steps until enough are accepted. None on failure."""
        if not self._can_afford(_WARMUP_DRAWS + _INITIAL_DRAWS):
            return None
        position = self.rng.standard_normal((CHAIN_COUNT, self.symbolic.column_count))
        chains, draw_count = self._evaluate(position), 0
        # A draw from q can be far up a steep wall of the likelihood, or outside the link's range.
        center = self._evaluate(np.zeros(position.shape))
        limit = center.log_ratio - position.shape[1]
        chains = choose_members(chains.log_ratio > limit, chains, center)
        while draw_count < _WARMUP_DRAWS:
            if self.step_count > _MAX_STEP_COUNT or not self._can_afford(_INITIAL_DRAWS):
                return None
            chains, acceptance = self._advance(chains)
            if acceptance < _MIN_ACCEPTANCE:
                self.step_count = math.ceil(1.2 * self.step_count)
            else:
                draw_count += 1
        return chains

    def _evaluate(self, position: Matrix) -> _Chains:
        factorization, mean = (
            self.state.posterior.factorization,
            self.state.posterior.spherical_mean,
        )
        family, observations, dispersion, *_ = self.state.approximation.rows
        deviation = factorization.substitute_backward(position[None])
        effects = self.symbolic.apply_factor(factorization.covariance_factor, deviation)[0]
        eta_change = np.zeros((len(position), len(self.mean_eta)))
        self.symbolic.add_effects(self.values, effects, eta_change)
        eta = self.mean_eta + eta_change
        log_likelihood, score, information = family.expand_log_likelihood(
            eta, observations, dispersion
        )
        # Subtracting q's terms row by row keeps the relative accuracy of ρ at a singular Σ.
        site_term = self.state.sites.precision * eta_change
        projections = self.symbolic.project_vectors(self.values, (score + site_term)[None])
        force = factorization.substitute_forward(
            projections, np.broadcast_to(-mean, deviation.shape)
        )
        log_ratio = log_likelihood + np.vecdot(site_term, eta_change) / 2 - deviation[0] @ mean
        return _Chains(position, deviation[0], eta, score, information, force[0], log_ratio)

    def _advance(self, chains: _Chains) -> tuple[_Chains, float]:
        """Make one Metropolis-adjusted draw. Return the chains and their mean acceptance rate."""
        self.remaining_work -= self.step_count * self.step_work
        momentum, trial = self.rng.standard_normal(chains.position.shape), chains
        energy = _compute_energy(chains, momentum)
        # Random step sizes avoid resonances, and let a chain leave a stiff region.
        angle = self.rng.uniform(0.5, 1.3, (CHAIN_COUNT, 1)) * np.pi / 2 / self.step_count
        cosine, sine = np.cos(angle), np.sin(angle)
        for _ in range(self.step_count):
            momentum = momentum + angle / 2 * trial.force
            position = trial.position
            trial = self._evaluate(cosine * position + sine * momentum)
            momentum = cosine * momentum - sine * position + angle / 2 * trial.force
        probability = np.fmax(np.exp(np.minimum(energy - _compute_energy(trial, momentum), 0)), 0)
        is_accepted = self.rng.random(CHAIN_COUNT) < probability
        return choose_members(is_accepted, trial, chains), float(probability.mean())

    def _estimate_gradients(self, chains: _Chains) -> Matrix:
        """Return an unbiased estimate of the gradient from each chain's current draw."""
        approximation, posterior = self.state.approximation, self.state.posterior
        factorization = posterior.factorization
        residual = factorization.substitute_backward(chains.force[None])[0]
        # C⁻¹ times the log-posterior's gradient has mean 0, so its η is a control variate.
        newton_step = (residual - chains.deviation)[None]
        effects = self.symbolic.apply_factor(factorization.covariance_factor, newton_step)[0]
        control = self.symbolic.add_effects(self.values, effects, np.zeros(chains.eta.shape))
        score = chains.score - self.state.sites.precision * control
        quadratic_term = self._estimate_quadratic_term(chains, residual)
        trace_term = np.broadcast_to(posterior.trace_term, quadratic_term.shape)
        trace_term, quadratic_term = self._replace_weak_entries(chains, trace_term, quadratic_term)
        terms = ScoreTerms(trace_term, quadratic_term, -2 * score @ self.likelihood.fixed_values.T)
        family, observations, dispersion, *_ = approximation.rows
        if family.has_dispersion:
            rows = family.compute_dispersion_derivatives(chains.eta, observations, dispersion)
            total = (
                rows.log_density.sum(axis=1) + control @ approximation.dispersion_derivatives.score
            )
            terms = approximation.append_dispersion(terms, -2 * total)
        return approximation.convert_to_gradient(terms)

    def _estimate_quadratic_term(self, chains: _Chains, residual: Matrix) -> Tensor:
        """Estimate Σ_levels E[uu'] − C⁻¹, with ρ in dρ' along the smaller singular value."""
        mean = self.state.posterior.spherical_mean[None, None]
        factor = self.state.posterior.factorization.covariance_factor
        sum_products = partial(self.likelihood.random.products.sum_spherical, factor)
        mixed = sum_products(mean, residual[:, None])
        products = sum_products(chains.deviation[:, None], residual[:, None])
        products = np.triu(products) + np.triu(products, 1).mT
        return sum_products(mean, mean) + mixed + mixed.mT + products

    def _replace_weak_entries(
        self, chains: _Chains, trace_term: Tensor, quadratic_term: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Between weak directions, use ∂deviance/∂Σ = E[Z'WZ − Σ_levels gg'], with g = Z' score."""
        if not (is_weak := self._is_weak).any():
            return trace_term, quadratic_term
        factor = self.state.posterior.factorization.covariance_factor
        loadings = factor[0].T @ self.values
        projections = self.symbolic.project_vectors(loadings, chains.score[:, None])
        is_replaced = np.outer(is_weak, is_weak)
        return (
            np.where(
                is_replaced, (loadings * chains.information[:, None]) @ loadings.T, trace_term
            ),
            np.where(
                is_replaced,
                self.symbolic.sum_level_products(projections, projections),
                quadratic_term,
            ),
        )


def _compute_energy(chains: _Chains, momentum: Matrix) -> Vector:
    squares = np.vecdot(chains.position, chains.position) + np.vecdot(momentum, momentum)
    return squares / 2 - chains.log_ratio
