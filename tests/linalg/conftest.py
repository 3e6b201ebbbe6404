"""Designs that reach every storage layout, each with its dense equivalent."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.linalg import block_diag

from convlab.linalg.precision import DOUBLE, EXTENDED
from convlab.linalg.symbolic import SymbolicFactorization


def draw_crossed(rng, row_count, *level_counts):
    return [rng.permutation(np.arange(row_count) % count) for count in level_counts]


def draw_nested(rng):
    leaf = rng.permutation(np.arange(900) % 300)
    return [leaf, leaf // 3, leaf // 30]


def draw_banded(rng):
    leaf = np.arange(1200) % 400
    neighbor = (leaf // 2 + rng.integers(0, 6, 1200)) % 200
    return [leaf, rng.permutation(200)[neighbor], rng.integers(0, 3, 1200)]


def draw_clustered(rng):
    leaf = np.arange(1500) % 100
    return [leaf, leaf % 4 * 25 + rng.integers(0, 25, 1500), rng.integers(0, 12, 1500)]


DESIGNS = {
    "one factor": (lambda rng: draw_crossed(rng, 900, 270), [2]),
    "wide leaves": (lambda rng: draw_crossed(rng, 90, 9, 4), [7, 1]),
    "nested": (draw_nested, [1, 2, 1]),
    "full crossing": (lambda rng: draw_crossed(rng, 900, 20, 16), [2, 2]),
    "partial crossing": (lambda rng: draw_crossed(rng, 700, 50, 40, 5), [2, 2, 3]),
    "sparse crossing": (draw_banded, [1, 1, 2]),
    "clustered crossing": (draw_clustered, [2, 2, 2]),
}


@dataclass
class System:
    """A design in sparse form, and `dense_z`, the same Z as a dense matrix."""

    symbolic: SymbolicFactorization
    values: np.ndarray
    dense_z: np.ndarray

    def draw_factors(self, rng, batch_size):
        sizes = [each.coefficient_count for each in self.symbolic.groupings]
        return np.array(
            [block_diag(*(rng.normal(size=(k, k)) for k in sizes)) for _ in range(batch_size)]
        )

    def expand_factor(self, factor):
        """Return the q × q matrix Λ for a k × k `factor`."""
        blocks = [
            np.kron(factor[each.coefficients, each.coefficients], np.eye(each.level_count))
            for each in self.symbolic.groupings
        ]
        return block_diag(*blocks)

    def extract_level_blocks(self, matrix):
        """Return the levels' diagonal blocks of a q × q `matrix`, for each grouping factor."""
        indices = [each.view_by_level(np.arange(len(matrix))) for each in self.symbolic.groupings]
        return [matrix[each[:, :, None], each[:, None, :]] for each in indices]

    def sum_level_blocks(self, matrix):
        return block_diag(*(each.sum(axis=0) for each in self.extract_level_blocks(matrix)))


def build_system(codes, sizes, rng):
    codes = [np.unique(each, return_inverse=True)[1] for each in codes]
    factors = [("g", each, each.max() + 1, k) for each, k in zip(codes, sizes, strict=True)]
    symbolic = SymbolicFactorization(factors)
    values = rng.normal(size=(sum(sizes), symbolic.row_count))
    dense_z = np.zeros((symbolic.row_count, symbolic.column_count))
    for each in symbolic.groupings:
        each.view_by_level(dense_z)[np.arange(len(dense_z)), each.codes] = values[
            each.coefficients
        ].T
    return System(symbolic, values, dense_z)


@pytest.fixture(params=DESIGNS, scope="session")
def system(request):
    rng = np.random.default_rng(1)
    draw_codes, sizes = DESIGNS[request.param]
    return build_system(draw_codes(rng), sizes, rng)


@pytest.fixture(name="build_system")
def provide_build_system():
    return build_system


@pytest.fixture(params=[DOUBLE, EXTENDED], ids=["double", "extended"])
def precision(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(2)
