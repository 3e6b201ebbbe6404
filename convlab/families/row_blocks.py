"""Evaluation of a family's row-wise methods in cache-sized blocks of rows, on several threads."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import numpy as np

from convlab.arrays import Vector
from convlab.families.observations import Observations
from convlab.linalg.parallel import MIN_SPLIT_ROW_COUNT, map_tasks


def map_row_blocks[Result](
    function: Callable[..., Result], eta: Vector, observations: Observations, dispersion: Any
) -> list[Result]:
    """Call `function` with each block's slice, and its `eta`, `observations` and `dispersion`."""

    def evaluate_block(block: tuple[slice, Observations]) -> Result:
        rows, own = block
        own_dispersion = dispersion[rows] if np.ndim(dispersion) == 1 else dispersion
        return function(rows, eta[..., rows], own, own_dispersion)

    return map_tasks(evaluate_block, observations.row_blocks)


def evaluate_by_blocks[Method: Callable[..., Any]](
    output_count: int = 1,
) -> Callable[[Method], Method]:
    """Decorate a method of `eta`, `observations` and `dispersion` that uses no table or total.

    It must return an array of the shape of `eta`, or a tuple of `output_count` of them.
    """

    def decorate(method: Method) -> Method:
        @wraps(method)
        def evaluate(family: Any, eta: Vector, observations: Observations, dispersion: Any) -> Any:
            if eta.shape[-1] < MIN_SPLIT_ROW_COUNT:
                return method(family, eta, observations, dispersion)
            out = np.empty((output_count, *eta.shape))

            def fill_block(rows: slice, *arguments: Any) -> None:
                out[..., rows] = method(family, *arguments)

            map_row_blocks(fill_block, eta, observations, dispersion)
            return out[0] if output_count == 1 else tuple(out)

        return cast(Method, evaluate)

    return decorate
