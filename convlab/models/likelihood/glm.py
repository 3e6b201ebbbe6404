"""An approximate fit without random effects, from which a generalized mixed model starts."""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from convlab.arrays import Mask, Matrix, Tensor, Vector
from convlab.errors import ConvlabError
from convlab.families import Expansion, Family, Observations
from convlab.families.base import Dispersion
from convlab.formula.design import Design
from convlab.linalg.dense import compute_inner_products
from convlab.linalg.parallel import map_rows, sum_over_rows
from convlab.models.likelihood.row_vectors import RowVectors, whiten_columns
from convlab.models.likelihood.whitening import whiten_fixed_columns
from convlab.optimizers.batch import choose_members

_ITERATION_COUNT = 3
"""Enough for a starting value, and too few for separated data to make it extreme."""
_MAX_HALVINGS = 20


class GlmEstimate(NamedTuple):
    """The result of `fit_glm`."""

    fixef: Vector
    dispersion: float
    information: Vector
    """Each row's information about its η."""
    eta_unit: float
    """A change in η that alters the mean by about its own size."""


class GlmEstimates(NamedTuple):
    """The fields of `GlmEstimate`, each with a batch axis."""

    fixef: Matrix
    dispersion: Vector
    information: Matrix
    eta_unit: Vector


class _Iterate(NamedTuple):
    coefficients: Matrix
    eta: Matrix
    expansion: Expansion


def fit_glm(design: Design, family: Family, observations: Observations) -> GlmEstimate:
    """Return the result of `fit_glms` for one response."""
    fixef, dispersion, information, eta_unit = (
        each[0] for each in fit_glms(design, family, observations)
    )
    return GlmEstimate(fixef, float(dispersion), information, float(eta_unit))


@np.errstate(over="ignore")
def fit_glms(design: Design, family: Family, observations: Observations) -> GlmEstimates:
    """Take a few Newton steps with step halving, for each response in `observations`.

    They start from a constant mean. An offset can put that start far from the data, so it is then
    compared with the first iterate of IRLS from the response.
    """

    def evaluate(coefficients: Matrix, dispersion: Dispersion = 1.0) -> _Iterate:
        eta = offset + coefficients @ columns
        return _Iterate(coefficients, eta, family.expand_by_blocks(eta, observations, dispersion))

    def compute_weights(current: _Iterate, dispersion: Dispersion) -> Matrix:
        observed = current.expansion.information
        if (is_positive := observed.min(axis=1) > 0).all():
            return observed
        expected = family.compute_expected_information(current.eta, observations, dispersion)
        return choose_members(is_positive, observed, expected.information)

    offset, link = 0.0 if design.offset is None else design.offset, family.link
    basis = whiten_fixed_columns(design.fixed, None, len(design.fixed))
    columns = whiten_columns(basis, design.fixed)
    initial_eta, weights = (
        np.atleast_2d(family.compute_initial_eta(observations)),
        observations.total_weights,
    )
    weights = None if weights is None else np.broadcast_to(weights, initial_eta.shape)
    constant_eta = link.compute_eta(
        np.average(map_rows(link.compute_mean, initial_eta), 1, weights)
    )

    means = columns @ np.full(len(design.fixed), 1 / len(design.fixed))
    current = evaluate(np.outer(constant_eta - np.mean(offset), means))
    if design.offset is not None and len(columns):
        weights = family.compute_expected_information(initial_eta, observations, 1.0).information
        regressed, is_solved = _solve_normal_equations(
            columns, weights, weights * (initial_eta - offset)
        )
        trial = evaluate(regressed)
        is_better = trial.expansion.log_likelihood > current.expansion.log_likelihood
        current = choose_members(is_solved & is_better, trial, current)
    if not np.isfinite(current.expansion.log_likelihood).all():
        raise ConvlabError(
            f"No valid starting mean was found for '{design.response_name}' under the "
            f"{link.name} link. Add an intercept, or use the log link."
        )
    for _ in range(_ITERATION_COUNT if len(columns) else 0):
        weights = compute_weights(current, 1.0)
        step, is_pending = _solve_normal_equations(columns, weights, current.expansion.score)
        for halving_count in range(_MAX_HALVINGS):
            if not is_pending.any():
                break
            trial = evaluate(current.coefficients + 0.5**halving_count * step)
            is_better = trial.expansion.log_likelihood >= current.expansion.log_likelihood
            current = choose_members(is_pending & is_better, trial, current)
            is_pending &= ~is_better

    dispersion = family.estimate_dispersion(current.eta, observations)
    if (dispersion != 1).any():
        current = evaluate(current.coefficients, dispersion[:, None])
    information = compute_weights(current, dispersion[:, None])
    eta_unit = np.abs(constant_eta) if link.eta_has_units else np.ones(len(dispersion))
    return GlmEstimates(
        np.matvec(basis.inverse, current.coefficients), dispersion, information, eta_unit
    )


def _solve_normal_equations(
    columns: RowVectors, weights: Matrix, score: Matrix
) -> tuple[Matrix, Mask]:
    """Return (X'WX)⁻¹X' `score` for X' = `columns`, and whether X'WX is positive definite."""

    sums = _sum_normal_equations(columns, weights, score)
    _, solutions, failures = zip(*(dposv(each[:-1], each[-1]) for each in sums), strict=True)
    return np.array(solutions), np.array(failures) == 0


def _sum_normal_equations(columns: RowVectors, weights: Matrix, score: Matrix) -> Tensor:
    """Return (B, p + 1, p) X'WX, with X' `score` as the last row."""
    if not isinstance(columns, np.ndarray):
        gram = columns * weights[:, None] @ columns.T
        return np.concatenate([gram, score[:, None] @ columns.T], axis=1)

    def sum_rows(rows: slice) -> Tensor:
        block = columns[:, rows]
        vectors = np.concatenate([block * weights[:, None, rows], score[:, None, rows]], axis=1)
        return compute_inner_products(vectors, block[None])

    return sum_over_rows(sum_rows, columns.shape[1], width=len(columns))
