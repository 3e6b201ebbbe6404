"""One draw of the linear predictor from its distribution given the data.

If the model is right, the data are an independent sample given such a draw, just as they are given
the true effects (Waagepetersen, 2006). That is not so given the conditional modes, which follow the
data too closely. A Gaussian approximation would not do either: with few counts in each level its
error grows with the number of rows, and so causes false alarms.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from convlab.arrays import Indices, Vector
from convlab.covariance.evaluation import ZERO_SINGULAR_VALUE
from convlab.formula.rank import reduce_rows_by_qr
from convlab.models.estimate import Estimate

_SWEEP_COUNT = 40
"""A tuned scalar Metropolis step has an autocorrelation of about 0.65, so this many forget the
start even where two effects are strongly correlated."""
_STEP_SCALE = 2.4
"""The most efficient SD of a scalar random-walk proposal, in SDs of the target."""


class _Coordinate(NamedTuple):
    """One principal component of a random term, whose scores are standard normal a priori."""

    column: Vector
    """The change in each row's η for a unit change in its level's score."""
    codes: Indices
    scores: Vector
    step_sizes: Vector


def draw_linear_predictor(estimate: Estimate, rng: np.random.Generator) -> Vector:
    """Draw the fixed effects by their normal approximation, then the random ones by Metropolis.

    The levels of one factor are independent given the other factors, so they are updated together.
    """
    family, observations = estimate.model.family, estimate.model.likelihood.observations

    def compute_log_density(eta: Vector) -> Vector:
        return family.compute_log_kernel(eta, observations, estimate.dispersion)

    eta = estimate.linear_predictor
    expected = family.compute_expected_information(eta, observations, estimate.dispersion)
    shifted = eta + _draw_fixed_shift(estimate, expected.information, rng)
    if np.isfinite(compute_log_density(shifted)).all():  # it may leave the range of the link
        eta = shifted
    log_density = compute_log_density(eta)
    coordinates = list(_list_coordinates(estimate, expected.information))
    for column, codes, scores, step_sizes in coordinates * _SWEEP_COUNT:
        steps = step_sizes * rng.standard_normal(len(scores))
        trial = eta + column * steps[codes]
        trial_log_density = compute_log_density(trial)
        log_ratios = np.bincount(codes, trial_log_density - log_density)
        log_ratios -= steps * (scores + steps / 2)
        is_accepted = log_ratios > -rng.standard_exponential(len(scores))
        scores += steps * is_accepted
        row_mask = is_accepted[codes]
        eta = np.where(row_mask, trial, eta)
        log_density = np.where(row_mask, trial_log_density, log_density)
    return eta


def _draw_fixed_shift(estimate: Estimate, information: Vector, rng: np.random.Generator) -> Vector:
    """Return X(β − β̂) for a draw of β given the conditional modes."""
    model = estimate.model
    fixed, inverse = model.design.fixed, model.likelihood.fixed_basis.inverse
    root = np.linalg.qr(reduce_rows_by_qr(fixed, information) @ inverse, mode="r")
    return fixed @ (inverse @ solve_triangular(root, rng.standard_normal(len(root))))


def _list_coordinates(estimate: Estimate, information: Vector) -> Iterator[_Coordinate]:
    """Yield the components that have variance, with their scores at the conditional modes."""
    random = estimate.model.likelihood.random
    factor = estimate.sigma * random.build_whitened_factor(estimate.theta_values)
    for layout in random.terms:
        term = layout.term
        axes, sds, _ = np.linalg.svd(factor[layout.span, layout.span])
        modes = layout.grouping.view_by_level(estimate.evaluation.effects[0])[:, layout.level_span]
        for axis, sd in zip(axes.T, sds, strict=True):
            if sd > ZERO_SINGULAR_VALUE * estimate.sigma:
                column = term.values @ (layout.whitening.column_transform @ axis * sd)
                precisions = 1 + np.bincount(term.codes, information * column**2)
                yield _Coordinate(
                    column, term.codes, modes @ axis / sd, _STEP_SCALE / np.sqrt(precisions)
                )
