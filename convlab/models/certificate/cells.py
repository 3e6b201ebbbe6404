"""Boxes that partition the parameter space, and their coordinates."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor, Vector
from convlab.covariance.evaluation import ZERO_SINGULAR_VALUE, SpectralParameters
from convlab.models.likelihood.gaussian import GaussianEvaluation

_INITIAL_ARC_COUNT = 4
"""An arc must be shorter than π/2 to have an apex."""
_MIN_TAIL_STEP, _TAIL_GROWTH = 1.5, 0.25
"""An unbounded interval is split above its lower limit, by this step or this fraction of it."""


class Cells(NamedTuple):
    """A batch of boxes in the coordinates of `CellGeometry`. An upper limit may be infinite."""

    lower: Matrix
    upper: Matrix
    bound: Vector
    """A proven lower bound on the deviance in the box."""

    def bisect(self, axes: Indices) -> Cells:
        """Return the two parts of each cell along its entry of `axes`. They inherit its bound."""
        tail_split = self.lower + np.maximum(_MIN_TAIL_STEP, _TAIL_GROWTH * self.lower)
        split = np.where(np.isinf(self.upper), tail_split, (self.lower + self.upper) / 2)
        is_split = np.arange(self.lower.shape[1]) == axes[:, None]
        return Cells(
            np.concatenate([self.lower, np.where(is_split, split, self.lower)]),
            np.concatenate([np.where(is_split, split, self.upper), self.upper]),
            np.tile(self.bound, 2),
        )


class CellGeometry:
    """Coordinates for scalar variances and at most one 2×2 block, for the model of `minimum`.

    A variance σ² has the coordinate log(1 + σ² × rows per level). The block cI + ρvv' has the last
    three: those of c and ρ, and the angle of v.

    Attributes
    ----------
    block
        The rows of Σ for the 2×2 block, or None.
    coefficients
        For each coordinate but the angle, its row in the eigenbasis of Σ.
    rows_per_level
        For each coordinate but the angle, the scale of its variance.
    vertex_positions : (vertices, d)
        0 for a cell's lower limit, 1 for its upper limit, and 2 for the middle of the arc.
    edge_ends : (2, vertices, d)
        The vertices reached by moving one coordinate of a vertex to its lower and upper limits.
    """

    def __init__(self, minimum: GaussianEvaluation) -> None:
        likelihood = minimum.likelihood
        parametrization = likelihood.parametrization
        self.size, self.block = parametrization.size, None
        coefficients = list(range(self.size))
        if parametrization.correlated_spans:
            (self.block,) = parametrization.correlated_spans
            del coefficients[self.block]
            coefficients += [self.block.start + 1, self.block.start]
        self.coefficients = np.array(coefficients)
        level_counts = parametrization.pattern.level_counts[coefficients]
        self.rows_per_level = likelihood.observation_count / level_counts
        variances = minimum.point.singular_values[0, coefficients] ** 2
        scalar_count = self.size - 2 * (self.block is not None)
        self._scalar_minimum = np.log1p(variances * self.rows_per_level)[:scalar_count]

        shape = (2,) * self.size + (3,) * (self.block is not None)
        self.vertex_positions = np.array(list(itertools.product(*map(range, shape))))
        is_moved = np.eye(len(shape), dtype=bool)
        ends = np.stack([np.where(is_moved, end, self.vertex_positions[:, None]) for end in (0, 1)])
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        self.edge_ends: Indices = ends @ strides

    def build_initial_cells(self) -> Cells:
        """Return cells that cover the whole parameter space."""
        count = 1 if self.block is None else _INITIAL_ARC_COUNT
        lower = np.zeros((count, self.vertex_positions.shape[1]))
        upper = np.full(lower.shape, np.inf)
        if self.block is not None:
            angles = np.linspace(0, math.pi, count + 1)
            lower[:, -1], upper[:, -1] = angles[:-1], angles[1:]
        return Cells(lower, upper, np.full(count, -np.inf))

    def find_unbounded_axes(self, cells: Cells) -> Mask:
        """Return the coordinates on which a cell's tangent must not depend."""
        is_unbounded = np.isinf(cells.upper)
        if self.block is not None:
            is_unbounded[:, -3:] = is_unbounded[:, -3:].any(axis=1, keepdims=True)
        return is_unbounded

    def list_points(self, cells: Cells) -> Tensor:
        """Return (cells, vertices + 1, d): the vertices of each cell, and then its tangent's point.

        That point is the centre of a bounded cell. In an unbounded coordinate it is infinite, and
        the vertices are at the lower limit. The other scalar variances are then as near the minimum
        as the cell allows, so that neighbours share these expensive tangents.
        """
        upper = np.where(np.isinf(cells.upper), cells.lower, cells.upper)
        limits = np.stack([cells.lower, upper, (cells.lower + upper) / 2], axis=1)
        vertices = limits[:, self.vertex_positions, np.arange(limits.shape[2])]
        is_unbounded, centres = self.find_unbounded_axes(cells), limits[:, 2]
        tail = np.s_[is_unbounded.any(axis=1), : len(self._scalar_minimum)]
        centres[tail] = np.clip(self._scalar_minimum, cells.lower[tail], cells.upper[tail])
        centres[is_unbounded] = np.inf
        points = np.concatenate([vertices, centres[:, None]], axis=1)
        if self.block is not None:
            points[points[..., -2] == 0, -1] = 0  # with ρ = 0, all angles give the same Σ
        return points

    def compute_variances(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the variance, c or ρ for each of `coordinates` but the angle."""
        return np.expm1(coordinates[..., : self.size]) / self.rows_per_level

    def build_parameters(self, coordinates: Matrix) -> SpectralParameters:
        """Return the points at `coordinates`. An infinite coordinate gives an infinite variance."""
        count = len(coordinates)
        variances = np.empty((count, self.size))
        variances[:, self.coefficients] = self.compute_variances(coordinates)
        eigenvectors = np.tile(np.eye(self.size), (count, 1, 1))
        if (block := self.block) is not None:
            variances[:, block.start] += variances[:, block.start + 1]
            angles = np.nan_to_num(coordinates[:, -1], posinf=0.0)
            cos, sin = np.cos(angles), np.sin(angles)
            eigenvectors[:, block, block] = np.stack([cos, -sin, sin, cos], 1).reshape(-1, 2, 2)
        singular_values = np.maximum(np.sqrt(variances), ZERO_SINGULAR_VALUE)
        return SpectralParameters(eigenvectors, singular_values, np.empty((count, 0)))
