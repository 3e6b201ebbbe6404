"""The marginal likelihood of a generalized linear mixed model, by the trapezoidal rule.

The rule converges geometrically for an analytic integrand. Its grid covers the whole prior, and its
step shrinks as the SDs grow, so it needs no mode and no normal approximation to the posterior.

Each row has η = Xβ + a·v + b·u, with standard normal v and u. The inner variable v belongs to a
cluster, which is a level of `g`. The outer variable u belongs to a block of clusters: it is the
effect of `h`, or the part of a random slope that is independent of the intercept. A crossed block
has one outer variable for each of its levels of `h`.

A parameter vector holds β, the entries of the covariance's Cholesky factor, and the square root of
the dispersion if the family has one.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from experiments.exact_likelihood.densities import compute_log_density, compute_row_information
from experiments.exact_likelihood.designs import (
    FIXED_EFFECT_NAMES,
    Case,
    Parameters,
    build_fixed_matrix,
)

FIXED_COUNT = len(FIXED_EFFECT_NAMES)
# The grid's half-width in prior SDs. The prior mass beyond it is 2e-9.
HALF_WIDTH = 6.0
# The step in posterior SDs. For a normal integrand the relative error is 2·exp(-2π²/1.1²) = 2e-7.
STEP = 1.1
# Added to the information, so that the step also resolves the density's singularities in complex η.
LINK_INFORMATION = {"logit": 0.5, "probit": 0.5, "cloglog": 3.0, "log": 4.0}
# The limit on the elements of one array, which keeps memory use below about 1 GB.
MAX_ARRAY_SIZE = 15_000_000
# Keeps the negative binomial's log-gamma differences accurate at the Poisson boundary.
MIN_DISPERSION = 1e-7
# Keeps a product of three cell densities above the underflow threshold.
MIN_LOG_DENSITY = -200.0

# Maps posterior weights of (cluster, outer node) to those of (row, outer node, inner node).
type Pullback = Callable[[np.ndarray], np.ndarray]


class GridSizeError(Exception):
    """The grid that the parameters require exceeds `MAX_ARRAY_SIZE`."""


class MarginalLikelihood:
    """The deviance of `case` and its gradient. Identical rows, clusters and blocks are merged."""

    def __init__(self, case: Case) -> None:
        self.case = case
        data = case.data.sort_values(["g", "h"] if case.structure == "crossed" else "g")
        rows, row_ids = np.unique(
            np.column_stack([build_fixed_matrix(data), data["y"]]), axis=0, return_inverse=True
        )
        self.fixed_matrix, self.response = rows[:, :-1], rows[:, -1]
        self.inner_design, self.outer_design = _build_loading_designs(case, self.fixed_matrix)
        self.factor_slice = slice(FIXED_COUNT, FIXED_COUNT + self.inner_design.shape[1])
        self.has_dispersion = case.family in ("negative_binomial", "gamma")

        clusters = pd.factorize(data["g"])[0]
        if case.structure == "crossed":
            self.cell_rows, cluster_ids = np.unique(
                row_ids.reshape(clusters.max() + 1, -1), axis=0, return_inverse=True
            )
            self.outer_dimension = self.cell_rows.shape[1]
            row_counts = np.eye(len(rows))[self.cell_rows].sum(axis=1)
        else:
            self.outer_dimension = 1
            row_counts, cluster_ids = np.unique(
                _count_pairs(clusters, row_ids), axis=0, return_inverse=True
            )
        self.row_counts = csr_array(row_counts)
        block_column = {"nested": "h", "crossed": "block"}.get(case.structure, "g")
        blocks = pd.factorize(data.drop_duplicates("g")[block_column])[0]
        self.cluster_counts, self.block_counts = np.unique(
            _count_pairs(blocks, cluster_ids), axis=0, return_counts=True
        )

    def pack_parameters(self, parameters: Parameters) -> np.ndarray:
        """Return the parameter vector of `parameters`, whose covariances may be singular."""
        covariance = parameters.covariances["g"]
        factor = [np.sqrt(covariance[0, 0])]
        if self.case.structure == "slope":
            factor.append(covariance[1, 0] / factor[0] if factor[0] else 0.0)
            factor.append(np.sqrt(max(covariance[1, 1] - factor[1] ** 2, 0.0)))
        elif self.case.structure != "intercept":
            factor.append(np.sqrt(parameters.covariances["h"].item()))
        dispersion = [np.sqrt(parameters.dispersion)] if self.has_dispersion else []
        return np.r_[parameters.fixed_effects, factor, dispersion]

    def evaluate(self, vector: np.ndarray, refinement: float = 1.0) -> tuple[float, np.ndarray]:
        """Return -2 log-likelihood at the parameter `vector`, with all constants, and its gradient.

        `refinement` divides the grid's step, and multiplies its width by its square root.
        Raises `GridSizeError` if the grid is too large.
        """
        dispersion = vector[-1] ** 2 + MIN_DISPERSION if self.has_dispersion else 1.0
        inner_loadings = self.inner_design @ vector[self.factor_slice]
        outer_loadings = self.outer_design @ vector[self.factor_slice]
        inner, inner_log_weights, outer, outer_log_weights = self._build_grids(
            inner_loadings, outer_loadings, dispersion, refinement
        )
        eta = (self.fixed_matrix @ vector[:FIXED_COUNT])[:, None] + np.outer(outer_loadings, outer)
        eta = eta[:, :, None] + np.outer(inner_loadings, inner)[:, None, :]
        log_density, score, dispersion_score = compute_log_density(
            self.case.family, self.case.link, self.response[:, None, None], eta, dispersion
        )
        is_crossed = self.case.structure == "crossed"
        integrate = self._integrate_crossed_clusters if is_crossed else self._integrate_clusters
        cluster_values, pull_back = integrate(log_density, inner_log_weights)
        log_weights = reduce(np.add.outer, [outer_log_weights] * self.outer_dimension).ravel()
        block_values, posterior = _normalize(self.cluster_counts @ cluster_values + log_weights)

        # Fisher's identity: the score is the posterior mean of the complete-data score.
        weights = pull_back((self.cluster_counts.T * self.block_counts) @ posterior)
        score *= weights
        outer_score = score.sum(axis=2)
        gradient = np.r_[
            outer_score.sum(axis=1) @ self.fixed_matrix,
            (score @ inner).sum(axis=1) @ self.inner_design
            + outer_score @ outer @ self.outer_design,
            [2 * vector[-1] * np.vdot(weights, dispersion_score)] if self.has_dispersion else [],
        ]
        return -2 * float(self.block_counts @ block_values), -2 * gradient

    def _build_grids(
        self,
        inner_loadings: np.ndarray,
        outer_loadings: np.ndarray,
        dispersion: float,
        refinement: float,
    ) -> tuple[np.ndarray, ...]:
        """Return the nodes and log weights of the inner variable, then those of the outer one."""
        case = self.case
        row_information = compute_row_information(case.family, case.link, self.response, dispersion)
        inner_information = self.row_counts @ (row_information * inner_loadings**2)
        outer_information = self.row_counts @ (row_information * outer_loadings**2)
        inner_margin = LINK_INFORMATION[case.link] * np.max(inner_loadings**2)
        outer_margin = LINK_INFORMATION[case.link] * np.max(outer_loadings**2)
        if case.structure == "nested":  # integrating over v smooths the integrand in u
            outer_information /= 1 + inner_information
            outer_margin /= 1 + inner_margin
        outer_information = self.cluster_counts @ outer_information / self.outer_dimension
        inner_size = _count_nodes(inner_information.max() + inner_margin, refinement)
        outer_size = _count_nodes(outer_information.max() + outer_margin, refinement)
        array_size = max(self.row_counts.shape) * max(
            outer_size**self.outer_dimension,
            outer_size ** max(self.outer_dimension - 1, 1) * inner_size,
        )
        if array_size > MAX_ARRAY_SIZE:
            raise GridSizeError(f"The grid needs {array_size} elements, over {MAX_ARRAY_SIZE}.")
        return *_build_grid(inner_size, refinement), *_build_grid(outer_size, refinement)

    def _integrate_clusters(
        self, log_density: np.ndarray, log_weights: np.ndarray
    ) -> tuple[np.ndarray, Pullback]:
        """Return each cluster's log-likelihood at each outer node, and the pullback."""
        row_count, *grid_shape = log_density.shape
        joint = (self.row_counts @ log_density.reshape(row_count, -1)).reshape(-1, *grid_shape)
        values, posterior = _normalize(joint + log_weights)

        def pull_back(outer_weights: np.ndarray) -> np.ndarray:
            weights = (posterior * outer_weights[:, :, None]).reshape(len(posterior), -1)
            return (self.row_counts.T @ weights).reshape(log_density.shape)

        return values, pull_back

    def _integrate_crossed_clusters(
        self, log_density: np.ndarray, log_weights: np.ndarray
    ) -> tuple[np.ndarray, Pullback]:
        """As `_integrate_clusters`, on the tensor grid of a block's outer variables.

        Each cell depends on one outer variable, so the sum over inner nodes is a matrix product.
        """
        density, inner_weights = (
            np.exp(np.maximum(log_density, MIN_LOG_DENSITY)),
            np.exp(log_weights),
        )
        cells = [density[rows] for rows in self.cell_rows.T]
        cluster_count, outer_size, _ = cells[0].shape
        values = (cells[0] * inner_weights) @ reduce(_multiply_khatri_rao, cells[1:]).mT
        values = values.reshape(cluster_count, -1)

        def pull_back(outer_weights: np.ndarray) -> np.ndarray:
            ratios = (outer_weights / values).reshape(cluster_count, *[outer_size] * len(cells))
            weights = np.zeros_like(density)
            for index, rows in enumerate(self.cell_rows.T):
                others = reduce(_multiply_khatri_rao, cells[:index] + cells[index + 1 :])
                unfolded = np.moveaxis(ratios, index + 1, 1).reshape(cluster_count, outer_size, -1)
                for row, contribution in zip(rows, unfolded @ others, strict=True):
                    weights[row] += contribution
            return weights * density * inner_weights

        return np.log(values), pull_back


def _build_loading_designs(case: Case, fixed_matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrices that map the Cholesky entries to each row's loadings a and b."""
    one, _, t = fixed_matrix.T
    zero = np.zeros_like(one)
    inner, outer = {
        "intercept": ([one], [zero]),
        "slope": ([one, t, zero], [zero, zero, t]),
    }.get(case.structure, ([one, zero], [zero, one]))
    return np.column_stack(inner), np.column_stack(outer)


def _count_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the contingency table of two arrays of indices."""
    return csr_array((np.ones(len(first)), (first, second))).toarray()


def _count_nodes(information: float, refinement: float) -> int:
    """Return the grid size for a standard normal variable with this likelihood `information`."""
    if information == 0:
        return 1
    return int(2 * HALF_WIDTH * refinement**1.5 * np.sqrt(1 + information) / STEP) + 4


def _build_grid(node_count: int, refinement: float) -> tuple[np.ndarray, np.ndarray]:
    """Return equally spaced nodes and their log weights under the standard normal density."""
    nodes = np.linspace(-1, 1, node_count) * HALF_WIDTH * np.sqrt(refinement) * (node_count > 1)
    return nodes, -(nodes**2) / 2 - np.log(np.exp(-(nodes**2) / 2).sum())


def _normalize(log_terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-sum-exp and the softmax of `log_terms` over the last axis."""
    maximum = log_terms.max(axis=-1, keepdims=True)
    terms = np.exp(np.maximum(log_terms - maximum, MIN_LOG_DENSITY))
    total = terms.sum(axis=-1, keepdims=True)
    return (maximum + np.log(total))[..., 0], terms / total


def _multiply_khatri_rao(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the column-wise Kronecker product of two stacks of matrices."""
    return (left[:, :, None] * right[:, None]).reshape(len(left), -1, left.shape[-1])
