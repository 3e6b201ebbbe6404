"""Orthonormalization of a few short vectors. NumPy's QR has ten times the overhead."""

import math

import numpy as np

from convlab.arrays import Matrix, Tensor
from convlab.linalg.jit import jit_no_alloc
from convlab.linalg.vector_ops import add_multiple, dot


def orthonormalize_rows(vectors: Tensor) -> Tensor:
    """Return Q' of the QR decomposition of each of the (B, m, n) `vectors`, transposed; m ≤ n.

    The first j rows of the result span the first j vectors. They are orthonormal even if the
    vectors are linearly dependent. An entry that is not finite counts as zero.
    """
    basis = np.zeros(vectors.shape)
    _run_householder(np.where(np.isfinite(vectors), vectors, 0.0), basis)
    return basis


@jit_no_alloc
def _run_householder(vectors: Tensor, bases: Tensor) -> None:
    """Row j of `vectors` becomes the v of the reflection I − vv', from its entry j onwards."""
    for member in range(len(vectors)):
        rows: Matrix = vectors[member]
        for j in range(len(rows)):
            reflector = rows[j, j:]
            norm = math.sqrt(dot(reflector, reflector))
            scale = 1 / math.sqrt(norm * (norm + abs(reflector[0]))) if norm > 0 else 0.0
            reflector[0] += norm if reflector[0] >= 0 else -norm
            for n in range(len(reflector)):
                reflector[n] *= scale
            for i in range(j + 1, len(rows)):
                add_multiple(rows[i, j:], -dot(reflector, rows[i, j:]), reflector)
        for i in range(len(rows)):
            row = bases[member, i]
            row[i] = 1.0
            for j in range(i, -1, -1):
                add_multiple(row[j:], -dot(rows[j, j:], row[j:]), rows[j, j:])
