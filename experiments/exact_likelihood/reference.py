"""The minimum of the exact deviance, and the distance of estimates from it, without convlab."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.optimize import linprog, minimize

from experiments.exact_likelihood.designs import Case, Parameters, build_fixed_matrix
from experiments.exact_likelihood.gaussian import RestrictedLikelihood
from experiments.exact_likelihood.integration import FIXED_COUNT, GridSizeError, MarginalLikelihood

type Status = Literal["finite", "separation", "diverging_sd", "unresolved"]

# The search's bound on each Cholesky entry. Grids of several dimensions need a lower one.
MAX_SD = {"intercept": 200.0, "slope": 40.0, "nested": 40.0, "crossed": 40.0}
# A minimum with an SD above this is compared with its multiple at `MAX_SD`.
LARGE_SD = 8.0
# An SD of zero is a stationary point, so a search starts at least this far from it.
MIN_START_SD = 0.2
# Deviances that differ by less are equal: the difference is a distance of 0.03 standard errors.
DEVIANCE_TOLERANCE = 1e-3
# The largest gradient, in search coordinates, at a point that counts as a minimum.
GRADIENT_TOLERANCE = 0.05
# Every reported deviance is computed on a grid refined by this factor.
REFINEMENT = 1.3
# The objective's value where the grid is too large. It is finite so that line searches backtrack.
PENALTY = 1e6


@dataclass(frozen=True)
class Reference:
    """The reference's result for one data set.

    Attributes
    ----------
    status
        "finite" if a minimum was found. "separation" if a linear program proves that the fixed
        effects diverge. "diverging_sd" if the deviance at `MAX_SD` is as low as any that was found.
        "unresolved" if the search ended at a point that is not stationary.
    minimum
        The lowest deviance found, or None under separation.
    distances
        √(deviance − minimum) of each estimate. An estimate has no entry under separation, or if its
        grid is too large.
    refinement_error
        The change in the deviance at the minimum when the grid is refined.
    """

    status: Status
    minimum: float | None
    distances: dict[str, float]
    refinement_error: float = 0.0


def compute_reference(case: Case, estimates: dict[str, Parameters]) -> Reference:
    """Minimize the exact deviance of `case`, and measure the distance of each of `estimates`.

    Searches start from the truth and from the estimate with the lowest exact deviance.
    """
    if case.family == "gaussian":
        restricted = RestrictedLikelihood(case)
        deviances = {name: restricted.compute_deviance(each) for name, each in estimates.items()}
        return _build_reference("finite", restricted.find_minimum(), deviances, 0.0)
    if has_fixed_separation(case):
        return Reference("separation", None, {})

    likelihood = MarginalLikelihood(case)
    vectors = {name: likelihood.pack_parameters(each) for name, each in estimates.items()}
    deviances = {name: _compute_deviance(likelihood, each) for name, each in vectors.items()}
    starts = [likelihood.pack_parameters(case.truth)]
    if deviances:
        starts.append(vectors[min(deviances, key=deviances.__getitem__)])
    if may_have_diverging_sd(case):
        starts.append(_scale_to_sd(likelihood, starts[0], MAX_SD[case.structure] / 2))
    coarse_minimum, gradient_norm, best = min(
        (_minimize_deviance(likelihood, start) for start in starts), key=lambda result: result[0]
    )
    minimum = _compute_deviance(likelihood, best)
    refinement_error = abs(minimum - coarse_minimum)
    status: Status = "finite"
    if gradient_norm > GRADIENT_TOLERANCE or coarse_minimum >= PENALTY:
        status = "unresolved"
    if np.abs(best[likelihood.factor_slice]).max() > LARGE_SD:
        limit = _compute_deviance(
            likelihood, _scale_to_sd(likelihood, best, MAX_SD[case.structure])
        )
        if limit < minimum + DEVIANCE_TOLERANCE:
            status, minimum = "diverging_sd", min(minimum, limit)
    return _build_reference(status, minimum, deviances, refinement_error)


def has_fixed_separation(case: Case) -> bool:
    """Return whether some direction in β lowers no row's likelihood and raises at least one."""
    if case.family == "gamma":
        return False
    matrix, is_positive = build_fixed_matrix(case.data), case.data["y"].to_numpy() > 0
    signed = np.where(is_positive[:, None], matrix, -matrix)
    if case.family != "binomial":  # the mean of a positive count must not change
        signed = np.vstack([signed, -matrix[is_positive]])
    result = linprog(-signed.sum(axis=0), A_ub=-signed, b_ub=np.zeros(len(signed)), bounds=(-1, 1))
    return bool(result.fun < -1e-6)


def may_have_diverging_sd(case: Case) -> bool:
    """Return whether some β ranks every event above every non-event of the same cluster.

    For random intercepts of one or nested factors, the likelihood otherwise tends to zero as an SD
    grows. The result is False for other models, whose divergence is left to the ordinary searches.
    """
    if case.family != "binomial" or case.structure not in ("intercept", "nested"):
        return False
    data = case.data
    pairs = data[data["y"] == 1].merge(data[data["y"] == 0], on="g", suffixes=("_event", ""))
    differences = pairs[["x_event", "t_event"]].to_numpy() - pairs[["x", "t"]].to_numpy()
    if pairs.empty:
        return True
    return linprog(
        [0, 0], A_ub=-differences, b_ub=-np.ones(len(pairs)), bounds=(None, None)
    ).success


def _build_reference(
    status: Status, minimum: float, deviances: dict[str, float], refinement_error: float
) -> Reference:
    """Return the result. An estimate below `minimum` shows that the search failed."""
    lowest = float(min([minimum, *deviances.values()]))
    if status == "finite" and lowest < minimum - DEVIANCE_TOLERANCE:
        status = "unresolved"
    distances = {
        name: float(np.sqrt(deviance - lowest))
        for name, deviance in deviances.items()
        if np.isfinite(deviance)
    }
    return Reference(status, lowest, distances, refinement_error)


def _compute_deviance(likelihood: MarginalLikelihood, vector: np.ndarray) -> float:
    """Return the deviance on the refined grid, else on the standard one, else inf if too large."""
    for refinement in (REFINEMENT, 1.0):
        try:
            return likelihood.evaluate(vector, refinement)[0]
        except GridSizeError:
            continue
    return np.inf


def _scale_to_sd(likelihood: MarginalLikelihood, vector: np.ndarray, sd: float) -> np.ndarray:
    """Return `vector` with η rescaled so that the largest Cholesky entry is `sd`."""
    scaled = vector.copy()
    scaled[: likelihood.factor_slice.stop] *= sd / np.abs(vector[likelihood.factor_slice]).max()
    return scaled


def _minimize_deviance(
    likelihood: MarginalLikelihood, start: np.ndarray
) -> tuple[float, float, np.ndarray]:
    """Return the deviance, gradient max-norm and parameter vector that L-BFGS-B reaches.

    The search coordinates are asinh of the Cholesky entries λ, and β/√(1 + |λ|²/3). The latter are
    approximately the marginal coefficients, which are nearly uncorrelated with λ.
    """
    factor_slice, max_sd = likelihood.factor_slice, MAX_SD[likelihood.case.structure]

    def compute_scale(factor: np.ndarray) -> float:
        return np.sqrt(1 + factor @ factor / 3)

    def convert_to_vector(point: np.ndarray) -> np.ndarray:
        vector = point.copy()
        vector[factor_slice] = np.sinh(point[factor_slice])
        vector[:FIXED_COUNT] *= compute_scale(vector[factor_slice])
        return vector

    def evaluate_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        vector = convert_to_vector(point)
        try:
            value, gradient = likelihood.evaluate(vector)
        except GridSizeError:
            return PENALTY, np.zeros_like(point)
        scale = compute_scale(vector[factor_slice])
        scale_gradient = gradient[:FIXED_COUNT] @ point[:FIXED_COUNT]
        gradient[factor_slice] += scale_gradient * vector[factor_slice] / (3 * scale)
        gradient[factor_slice] *= np.cosh(point[factor_slice])
        gradient[:FIXED_COUNT] *= scale
        return value, gradient

    point = start.copy()
    point[FIXED_COUNT:] = np.copysign(np.maximum(np.abs(point), MIN_START_SD), point)[FIXED_COUNT:]
    point[:FIXED_COUNT] /= compute_scale(point[factor_slice])
    point[factor_slice] = np.arcsinh(point[factor_slice])
    bounds = np.full((len(point), 2), [-np.inf, np.inf])
    bounds[factor_slice] = np.arcsinh([-max_sd, max_sd])
    options = {"gtol": 3e-3, "ftol": 1e-10, "maxcor": 20, "maxfun": 150}
    result = minimize(
        evaluate_objective, point, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return result.fun, np.abs(result.jac).max(), convert_to_vector(result.x)
