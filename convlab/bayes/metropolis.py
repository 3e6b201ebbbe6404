"""The Metropolis accept-reject step, for a batch of chains."""

import numpy as np

from convlab.arrays import Indices, Mask, Vector


def compute_acceptance_probability(log_ratio: Vector) -> Vector:
    """Return min(1, exp `log_ratio`), or 0 where `log_ratio` is NaN."""
    return np.fmax(np.exp(np.minimum(log_ratio, 0)), 0)


def restore_rejected_in_place[State: tuple](
    accepted: Mask, proposed: State, current: State
) -> State:
    """Copy the chains that are not `accepted` from `current` into `proposed`, and return that.

    The states are nested tuples of arrays with a leading chain axis. They can hold Cholesky
    factors, so only the rejected rows are copied. A field that both states share is skipped.
    """
    _copy_rows((~accepted).nonzero()[0], current, proposed)
    return proposed


def _copy_rows(indices: Indices, source: tuple, destination: tuple) -> None:
    for source_field, destination_field in zip(source, destination, strict=True):
        if isinstance(destination_field, tuple):
            _copy_rows(indices, source_field, destination_field)
        elif destination_field is not source_field:
            destination_field[indices] = source_field.take(indices, axis=0)
