"""Iterated one-dimensional quadrature over the tree of levels.

Each node of a level's integral needs the integrals of the level's children, so the algorithm is
recursive. Every step handles K nodes of each of I integrals at once, as arrays of shape (K, I).
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from convlab.arrays import Indices, Matrix, Tensor, Vector
from convlab.linalg.parallel import map_tasks
from convlab.models.likelihood.nested_quadrature import kernels
from convlab.models.likelihood.nested_quadrature.integrals import Integrals, build_integrals
from convlab.models.likelihood.nested_quadrature.integrand import Integrand
from convlab.models.likelihood.nested_quadrature.moments import Derivatives, NodeSums, sum_weighted

_CHUNK_VALUES = 120_000
"""Integrals are processed in chunks of about this many nodes × rows. Smaller ones would add to the
interpreter's share of the time, and larger ones would leave the cache."""
_OUTER_SIZE_FACTOR = 4
"""Outermost chunks, which are the threads' tasks, are this much smaller if they have inner axes."""
_MIN_WORK_LIMIT, _MAX_PASSES = 3_000_000, (2_000, 30_000, 200_000)
"""In one chunk, a member may take the larger of this many row evaluations, and of this many passes
over its rows for 1, 2 and 3 axes."""
LOG_SQRT_TWO_PI = 0.5 * np.log(2 * np.pi)


class _NodeValues(NamedTuple):
    """The log-likelihood, with the inner axes integrated out, at (K, I) nodes."""

    log_likelihood: Matrix
    axis_scores: Tensor
    """(D, K, I) its derivatives along the axes."""
    sum_derivatives: Callable[[Matrix], Matrix]
    """Maps (K, I) weights to the weighted sum of the packed `Derivatives`."""


class Integrator(ABC):
    """Integrates `integrand` by a rule that subclasses define.

    Attributes
    ----------
    remaining_work
        Each member's allowance of row evaluations, beyond which a rule does not refine its nodes.
        Every chunk of outermost levels has its own, so chunks are independent of each other.
    """

    tolerance = 0.0

    def __init__(self, integrand: Integrand) -> None:
        self.integrand, self.remaining_work = integrand, np.zeros(integrand.member_count)

    @np.errstate(all="ignore")
    def integrate_members(self) -> tuple[Vector, Derivatives]:
        """Return the log-likelihood and its derivatives, with members on the last axis."""
        integrand = self.integrand
        log_likelihood, packed = (
            each.reshape(*each.shape[:-1], integrand.member_count, -1)
            for each in self._integrate_levels(np.arange(len(integrand.levels[0].modes)))
        )
        first, stop = integrand.axis_count, len(integrand.directions)
        fixed = integrand.compute_fixed_scores(packed[first:stop])
        log_likelihood, packed = log_likelihood.sum(axis=-1), packed.sum(axis=-1)
        packed = np.concatenate([packed[:first], fixed, packed[stop:]])
        derivatives = Derivatives.unpack(packed, integrand.axis_count)
        derivatives.score[-1] += integrand.dispersion_constants
        return log_likelihood + integrand.log_constants, derivatives

    def _integrate_levels(self, levels: Indices) -> tuple[Vector, Matrix]:
        """Return the log-likelihoods of the outermost `levels`, and their packed `Derivatives`."""
        outer_deviations, tolerances = (
            np.empty((0, len(levels))),
            np.full(len(levels), self.tolerance),
        )
        return self._integrate(
            build_integrals(self.integrand, levels, outer_deviations, tolerances)
        )

    @abstractmethod
    def _apply_rule(self, integrals: Integrals) -> tuple[NodeSums, Vector]:
        """Return the sums over all nodes of `integrals`, and their relative errors."""

    @abstractmethod
    def _predict_node_counts(self, integrals: Integrals) -> Indices:
        """Return the expected number of nodes of each of `integrals`."""

    def _integrate(self, integrals: Integrals) -> tuple[Vector, Matrix]:
        """Return the logs of `integrals`, and their packed `Derivatives`."""
        node_counts = self._predict_node_counts(integrals)
        sizes = node_counts * self.integrand.levels[integrals.axis].rows.counts[integrals.levels]
        if integrals.axis == 0 and self.integrand.axis_count > 1:
            sizes = sizes * _OUTER_SIZE_FACTOR
        if sizes.sum() <= _CHUNK_VALUES:
            return self._integrate_chunk(integrals)
        # The integrals of a chunk get the same number of nodes, so similar ones go together.
        order = np.argsort(node_counts, kind="stable")
        starts = np.flatnonzero(np.diff(sizes[order].cumsum() // _CHUNK_VALUES)) + 1
        tasks = [integrals.select(each) for each in np.split(order, starts)]
        # The chunks of an inner axis share `remaining_work`, so their order matters.
        chunks = (map if integrals.axis else map_tasks)(self._integrate_chunk, tasks)
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        log_values, packed = (np.concatenate(each, axis=-1) for each in zip(*chunks, strict=True))
        return log_values[inverse], packed.take(inverse, axis=1)

    def _integrate_chunk(self, integrals: Integrals) -> tuple[Vector, Matrix]:
        axis, integrator = integrals.axis, self
        if axis == 0:
            integrator, levels = copy.copy(self), self.integrand.levels[0]
            rows = levels.members[integrals.levels], levels.rows.counts[integrals.levels]
            pass_limit = _MAX_PASSES[self.integrand.axis_count - 1]
            integrator.remaining_work = np.maximum(pass_limit * np.bincount(*rows), _MIN_WORK_LIMIT)
        sums, errors = integrator._apply_rule(integrals)
        log_values, derivatives = sums.marginalize(axis, integrals.velocities)
        description = self.integrand.nesting.axes[axis]
        if description.coefficient == description.grouping.coefficient_count - 1:
            own = slice(axis, axis + description.grouping.coefficient_count)
            score, information = derivatives.score[own], derivatives.information[own, own]
            derivatives.covariance_gradient[own, own] = information - score[:, None] * score
        return log_values, derivatives._replace(error=derivatives.error + errors).pack()

    def _sum_gauss_hermite(self, integrals: Integrals, point_count: int) -> NodeSums:
        """Apply the adaptive Gauss–Hermite rule with `point_count` points."""
        abscissas, log_weights = build_gauss_hermite_rule(point_count)
        sds = integrals.sds
        return self._sum_nodes(integrals, abscissas * sds, log_weights + np.log(sds))[0]

    def _sum_nodes(
        self,
        integrals: Integrals,
        offsets: Matrix,
        log_weights: Matrix,
        inner_tolerances: Matrix | None = None,
    ) -> tuple[NodeSums, Matrix]:
        """Return the sums over nodes at (K, I) `offsets` from the centres, and the terms' logs.

        `inner_tolerances` apply to the children at each node, and default to those of `integrals`.
        """
        axis, is_bounded = integrals.axis, len(integrals.bounds) > 0
        if is_bounded:
            deviations, log_jacobians, jacobian_scores = integrals.map_offsets(offsets)
            log_weights = log_weights + log_jacobians
        else:
            deviations = integrals.centers + offsets
        if axis == self.integrand.axis_count - 1:
            values = self._evaluate_rows(integrals, deviations)
        else:
            tolerances = integrals.tolerances if inner_tolerances is None else inner_tolerances
            values = self._integrate_children(integrals, deviations, tolerances)
        effects = self.integrand.levels[axis].modes[integrals.levels] + deviations
        log_terms = values.log_likelihood - effects**2 / 2 + (log_weights - LOG_SQRT_TWO_PI)
        log_scale, weights = kernels.compute_relative_weights(log_terms)

        effect_scores = offset_scores = values.axis_scores[axis] - effects
        if is_bounded:
            offset_scores = effect_scores * np.exp(log_jacobians) + jacobian_scores
        scores = offset_scores, effect_scores, values.axis_scores
        moments = kernels.sum_moments(weights, offsets, *scores, integrals.velocities)
        return NodeSums(log_scale, moments, values.sum_derivatives(weights)), log_terms

    def _integrate_children(
        self, integrals: Integrals, deviations: Matrix, tolerances: Matrix
    ) -> _NodeValues:
        """Evaluate the nodes at (K, I) `deviations` from the modes, on an outer axis."""
        node_count, levels = len(deviations), self.integrand.levels[integrals.axis]
        children = levels.children.select(np.tile(integrals.levels, node_count))
        outer = np.vstack([np.tile(integrals.outer_deviations, node_count), deviations.ravel()])
        tolerances = np.broadcast_to(tolerances, deviations.shape).ravel()
        outer, tolerances = map(children.repeat_for_children, (outer, tolerances))
        inner = build_integrals(self.integrand, children.indices, outer, tolerances)
        log_likelihood, packed = (
            children.sum_by_parent(each).reshape(*each.shape[:-1], *deviations.shape)
            for each in self._integrate(inner)
        )
        scores = packed[: self.integrand.axis_count]
        return _NodeValues(log_likelihood, scores, lambda weights: sum_weighted(packed, weights))

    def _evaluate_rows(self, integrals: Integrals, deviations: Matrix) -> _NodeValues:
        """Evaluate the nodes at (K, I) `deviations` from the modes, on the innermost axis."""
        integrand, family, levels = self.integrand, self.integrand.family, self.integrand.levels[-1]
        rows = levels.rows.select(integrals.levels)
        members = levels.members[integrals.levels]
        row_counts = np.bincount(members, rows.counts, len(self.remaining_work))
        self.remaining_work -= len(deviations) * row_counts
        directions = integrand.directions.take(rows.indices, axis=1)
        loadings = directions[: integrand.axis_count]
        outer_terms = loadings[:-1] * rows.repeat_for_children(integrals.outer_deviations)
        owners = np.arange(len(rows.counts)).repeat(rows.counts)
        eta = integrand.eta[rows.indices] + outer_terms.sum(axis=0)
        eta = kernels.compute_node_predictors(eta, loadings[-1], deviations, owners)
        arguments = eta, *integrand.select_rows(rows.indices)
        log_likelihood, score, information = family.expand_log_kernel(*arguments, rows.starts)

        def sum_derivatives(weights: Matrix) -> Matrix:
            sum_over_nodes = partial(kernels.sum_over_nodes, weights=weights, owners=owners)
            scores = directions * sum_over_nodes(score)
            if family.has_dispersion:
                dispersion_score = family.compute_kernel_dispersion_score(*arguments)
                scores = np.vstack([scores, sum_over_nodes(dispersion_score)])
            products = loadings[:, None] * (loadings * sum_over_nodes(information))
            products = rows.sum_by_parent(products)
            errors = weights.sum(axis=0) * integrand.rounding_errors[integrals.levels]
            gradient = np.zeros(products.shape)
            return Derivatives(rows.sum_by_parent(scores), products, gradient, errors).pack()

        axis_scores = kernels.sum_by_integral(loadings, score, rows.starts)
        return _NodeValues(log_likelihood, axis_scores, sum_derivatives)


@cache
def build_gauss_hermite_rule(point_count: int) -> tuple[Matrix, Matrix]:
    """Return columns of abscissas, and of log weights for an integrand that includes the kernel."""
    abscissas, weights = hermegauss(point_count)
    return abscissas[:, None], (np.log(weights) + abscissas**2 / 2)[:, None]


class GaussHermiteIntegrator(Integrator):
    """Adaptive Gauss–Hermite quadrature with `point_count` points on every axis."""

    def __init__(self, integrand: Integrand, point_count: int) -> None:
        super().__init__(integrand)
        self.point_count = point_count

    def _predict_node_counts(self, integrals: Integrals) -> Indices:
        return np.full(len(integrals.levels), self.point_count)

    def _apply_rule(self, integrals: Integrals) -> tuple[NodeSums, Vector]:
        sums = self._sum_gauss_hermite(integrals, self.point_count)
        return sums, np.linalg.norm(sums.compute_residuals(integrals), axis=0)
