"""The tilted distribution of a region, by quadrature, and the site update that matches its moments.

The tilted density is q × likelihood / site, where q is the Gaussian posterior. Integrating in that
form, with nodes placed by q, needs no cavity distribution. So an improper cavity does no harm, and
the nodes follow a likelihood that is much narrower or wider than the cavity.

Under q, a hub is b = mean + Lt and a row has η = mean + slope't + SD × x, where the vector t and
the scalar x are independent and standard normal.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from convlab.arrays import Matrix, Tensor, Vector
from convlab.families import Family, Observations
from convlab.linalg.elementary import compute_exp
from convlab.models.likelihood.expectation_propagation.regions import Hub, Sites
from convlab.optimizers.batch import split_range

NODE_COUNTS = (5, 7, 10, 14, 20, 29, 41, 57, 81, 115, 161, 229, 325)
"""The sizes of the rules. The error of each is roughly that of the last to the power 1.4."""
_MAX_HERMITE_NODES = 20
"""Larger Gauss–Hermite rules spend their nodes on the tails, and resolve a step in the likelihood
more slowly than the trapezoidal rule does."""
_TRAPEZOID_LIMIT, _TRAPEZOID_STRETCH = 7.0, 3.0
"""The nodes are 3 sinh(y/3) for |y| ≤ 7. They reach 15 SDs, enough for an exponential tail."""
_MAX_PRODUCT_RADIUS = 11.0
"""Nodes of a product rule that are farther out than this are dropped."""
_CHUNK_SIZE = 30_000
"""Log-densities computed at once. The temporary arrays then stay in the cache."""


@cache
def build_rule(node_count: int) -> tuple[Vector, Vector]:
    """Return nodes and weights for the standard normal density, with an exact mass and variance."""
    if node_count <= _MAX_HERMITE_NODES:
        nodes, weights = special.roots_hermitenorm(node_count)
    else:
        grid = np.linspace(-_TRAPEZOID_LIMIT, _TRAPEZOID_LIMIT, node_count) / _TRAPEZOID_STRETCH
        nodes = _TRAPEZOID_STRETCH * np.sinh(grid)
        weights = np.cosh(grid) * np.exp(-(nodes**2) / 2)
    weights = weights / weights.sum()
    return nodes / np.sqrt(weights @ nodes**2), weights


@cache
def build_product_rule(node_count: int, dimension: int) -> tuple[Matrix, Vector]:
    """Return (nodes, `dimension`) nodes and their weights, with `node_count` along each axis."""
    nodes, weights = build_rule(node_count)
    indices = np.indices((node_count,) * dimension).reshape(dimension, -1).T
    is_kept = (np.linalg.norm(nodes[indices], axis=1) <= _MAX_PRODUCT_RADIUS) | (dimension == 1)
    return nodes[indices[is_kept]], weights[indices[is_kept]].prod(axis=1)


def factorize_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Cholesky factors L of (h, h, levels) `blocks` and L⁻¹; NaN where indefinite."""
    factor, inverse = np.zeros((2, *blocks.shape))
    for j in range(len(blocks)):
        column = blocks[j:, j] - (factor[j:] * factor[j]).sum(axis=1)
        factor[j:, j] = column / np.sqrt(column[0])
        inverse[j] = -(factor[j, :, None] * inverse).sum(axis=0)
        inverse[j, j] = 1.0
        inverse[j] /= factor[j, j]
    return factor, inverse


def multiply_blocks(blocks: Tensor, vectors: Matrix) -> Matrix:
    """Multiply (h, h, m) `blocks` by the corresponding (h, m) `vectors`."""
    return (blocks * vectors).sum(axis=1)


class RowLikelihood(NamedTuple):
    """The likelihood of each row for one response, as a function of η − `mode`."""

    family: Family
    observations: Observations
    dispersion: float
    mode: Vector
    mode_log_kernel: Vector


class Marginals(NamedTuple):
    """The Gaussian q on one region, measured from the modes. Without a hub, h is 0."""

    mean: Vector
    sd: Vector
    """The SD of η given the hub."""
    slope: Matrix
    """(h, n) the coefficients of t in η."""
    hub_mean: Matrix = np.empty(0)
    hub_factor: Tensor = np.empty(0)
    """(h, h, levels) L."""
    hub_inverse_factor: Tensor = np.empty(0)


class TiltedMoments(NamedTuple):
    """The result of matching moments on one region."""

    log_normalizer: Vector
    """log E_q[likelihood / site] for each star or row, less the log-densities at the modes."""
    update: Sites
    """The natural parameters of the moment-matched Gaussian, minus those of q."""


@dataclass(frozen=True, eq=False)
class TiltedDistribution:
    """The tilted distribution of a region, with the sizes of its quadrature rules for x and t."""

    rows: RowLikelihood
    hub: Hub | None
    sites: Sites
    marginals: Marginals
    row_node_count: int
    hub_node_count: int

    @property
    def node_count(self) -> int:
        """The number of log-densities that are computed for each row."""
        if self.hub is None:
            return self.row_node_count
        weights = build_product_rule(self.hub_node_count, len(self.hub.indices))[1]
        return self.row_node_count * len(weights)

    def match_moments(self) -> TiltedMoments:
        """Return the normalizers, and the change in the sites that equates the moments with q's."""
        if self.hub is not None:
            return self._match_star_moments(self.hub)
        log_normalizer, (first, second) = self.compute_row_moments(2)
        return self.match_row_moments(log_normalizer, first, second)

    def compute_row_moments(self, order: int) -> tuple[Vector, Matrix]:
        """Return the log-normalizers and the moments of x up to `order`, if there is no hub."""
        log_normalizer, moments = self._integrate_rows(np.zeros((1, 0)), order, False)
        return log_normalizer[0], moments[:, 0]

    def match_row_moments(
        self, log_normalizer: Vector, first: Vector, second: Vector
    ) -> TiltedMoments:
        """Convert the `first` and `second` moments of x to a site update, if there is no hub."""
        mean, sd, variance = self.marginals.mean, self.marginals.sd, second - first**2
        precision = (1 / variance - 1) / sd**2
        update = Sites(first / (variance * sd) + precision * mean, precision)
        return TiltedMoments(log_normalizer, update)

    def compute_dispersion_score(self) -> float:
        """Return the tilted expectation of the log-kernel's derivative in the dispersion."""
        if self.hub is None:
            return float(self._integrate_rows(np.zeros((1, 0)), 0, True)[1].sum())
        return float(self._integrate_stars(self.hub, 0, True)[2].sum())

    def _match_star_moments(self, hub: Hub) -> TiltedMoments:
        """Write the matched Gaussian as t ~ N(t_mean, t_variance) and a regression of x on t."""
        log_normalizer, t_moments, (x_mean, x_square, *products) = self._integrate_stars(
            hub, 2, False
        )
        codes, size = hub.codes, len(hub.indices)
        t_mean = t_moments[:size]
        t_covariance = t_moments[size:].reshape(size, size, -1) - t_mean[:, None] * t_mean
        root = factorize_blocks(t_covariance)[1]
        t_precision = np.einsum("kij,klj->ilj", root, root)
        covariance = np.array(products) - x_mean * t_mean[:, codes]
        coefficient = multiply_blocks(t_precision[..., codes], covariance)
        intercept = x_mean - (coefficient * t_mean[:, codes]).sum(axis=0)
        variance = x_square - x_mean**2 - (coefficient * covariance).sum(axis=0)

        # The same regression of η on b, both measured from their means under q.
        mean, sd, slope, hub_mean, _, inverse = self.marginals
        transposed = inverse.swapaxes(0, 1)
        old_slope, slope_change = (
            multiply_blocks(transposed[..., codes], each) for each in (slope, coefficient * sd)
        )
        new_slope, new_precision = old_slope + slope_change, 1 / (variance * sd**2)
        shift, precision = intercept * sd * new_precision, (1 / variance - 1) / sd**2
        coupling = -(old_slope * precision + slope_change * new_precision)
        row_terms = (
            slope_change[:, None] * new_slope * new_precision - old_slope[:, None] * coupling
        )
        t_change = t_precision - np.eye(size)[..., None]
        level_precision = np.einsum("kij,klj,lmj->imj", inverse, t_change, inverse)
        level_precision += hub.sum_by_level(row_terms)
        level_shift = multiply_blocks(transposed, multiply_blocks(t_precision, t_mean))
        level_shift += hub.sum_by_level(coupling * mean - new_slope * shift)

        # Sites are measured from the modes instead.
        level_shift += multiply_blocks(level_precision, hub_mean)
        shift += precision * mean + (coupling * hub_mean[:, codes]).sum(axis=0)
        update = Sites(shift, precision, coupling, level_shift, level_precision)
        return TiltedMoments(log_normalizer, update)

    def _compute_hub_values(self, t: Matrix) -> Tensor:
        """Return the (T, h, levels) values of b at the (T, h) nodes `t`."""
        return self.marginals.hub_mean + np.tensordot(t, self.marginals.hub_factor, (1, 1))

    def _integrate_stars(
        self, hub: Hub, order: int, with_score: bool
    ) -> tuple[Vector, Matrix, Matrix]:
        """Integrate over t in chunks of nodes, rescaling the sums by the largest weight so far.

        Returns each level's log-normalizer, its E[t] followed by the entries of E[tt'], and each
        row's expectations of the results of `_integrate_rows`, then E[xt] if `order` is positive.
        """
        sites, codes, size = self.sites, hub.codes, len(hub.indices)
        nodes, weights = build_product_rule(self.hub_node_count, size)
        squares = (nodes[:, :, None] * nodes[:, None]).reshape(len(nodes), -1)
        monomials = np.column_stack([np.ones(len(nodes)), nodes, squares])
        log_scale = np.full(hub.grouping.level_count, np.finfo(float).min)
        level_sums = np.zeros((monomials.shape[1], len(log_scale)))
        row_sums = np.zeros((order + with_score + size * (order > 0), len(codes)))
        for chunk in split_range(len(nodes), max(_CHUNK_SIZE // len(codes) // 4, 1)):
            t, b = nodes[chunk], self._compute_hub_values(nodes[chunk])
            row_log_normalizer, moments = self._integrate_rows(t, order, with_score)
            log_weights = hub.sum_by_level(row_log_normalizer) + np.log(weights[chunk, None])
            weighted = (sites.level_precision * b[:, None]).sum(axis=2)
            log_weights -= (b * (sites.level_shift - weighted / 2)).sum(axis=1)
            previous, log_scale = log_scale, np.maximum(log_scale, log_weights.max(axis=0))
            rescaling, level_weights = np.exp(previous - log_scale), np.exp(log_weights - log_scale)
            level_sums = level_sums * rescaling + monomials[chunk].T @ level_weights
            moments *= level_weights[:, codes]
            row_sums *= rescaling[codes]
            row_sums[: len(moments)] += moments.sum(axis=1)
            if order:
                row_sums[-size:] += t.T @ moments[0]
        total = level_sums[0]
        return log_scale + np.log(total), level_sums[1:] / total, row_sums / total[codes]

    def _integrate_rows(self, t: Matrix, order: int, with_score: bool) -> tuple[Matrix, Tensor]:
        """Integrate over x, at each of the (T, h) nodes `t`.

        Returns the (T, n) log-normalizers, and the conditional expectations of x, ..., x^`order`
        and, if `with_score`, of the log-kernel's derivative in the dispersion.
        """
        (family, observations, dispersion, mode, mode_log_kernel), sites = self.rows, self.sites
        center, sd = self.marginals.mean + t @ self.marginals.slope, self.marginals.sd
        shift = sites.shift
        if self.hub is not None:
            b = self._compute_hub_values(t)[..., self.hub.codes]
            shift = shift - (sites.coupling * b).sum(axis=1)
        # The site at the center is factored out, which leaves a polynomial in x with no constant.
        center_log_site = center * (shift - sites.precision * center / 2)
        constant = -mode_log_kernel - center_log_site
        linear, quadratic = (sites.precision * center - shift) * sd, sites.precision * sd**2 / 2
        center_eta, sums = mode + center, np.zeros((1 + order + with_score, *center.shape))
        for x, weights in self._generate_row_nodes(center_eta):
            eta = center_eta + sd * x
            ratio = family.compute_log_kernel(eta, observations, dispersion)
            ratio += (linear + quadratic * x) * x
            ratio += constant
            ratio = compute_exp(ratio)
            if x[0].size == 1:
                powers = weights.ravel() * x.ravel() ** np.arange(order + 1)[:, None]
                sums[: order + 1] += np.tensordot(powers, ratio, 1)
            else:
                sums[: order + 1] += [(weights * ratio * x**k).sum(0) for k in range(order + 1)]
            if with_score:
                score = family.compute_kernel_dispersion_score(eta, observations, dispersion)
                sums[-1] += np.where(ratio > 0, weights * ratio * score, 0).sum(axis=0)
        return np.log(sums[0]), sums[1:] / np.maximum(sums[0], np.finfo(float).tiny)

    def _generate_row_nodes(self, center_eta: Matrix) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield chunks of the nodes and weights for x, with the node on the first axis.

        If the link needs η > 0, the nodes are mapped to the quantiles of the truncated normal
        distribution. The integrand is then smooth even where the likelihood jumps at η = 0.
        """
        nodes, weights = (each[:, None, None] for each in build_rule(self.row_node_count))
        log_mass = None
        if self.rows.family.requires_positive_eta:
            log_mass = special.log_ndtr(center_eta / self.marginals.sd)
        for chunk in split_range(len(nodes), max(_CHUNK_SIZE // center_eta.size, 1)):
            if log_mass is None:
                yield nodes[chunk], weights[chunk]
            else:
                x = -special.ndtri_exp(log_mass + special.log_ndtr(-nodes[chunk]))
                yield x, weights[chunk] * np.exp(log_mass)
