"""The branch-and-bound loop, its budget and its result."""

import math
from dataclasses import dataclass

import numpy as np

from convlab.errors import ConvlabError
from convlab.models.certificate.bounds import NO_AXIS, CellBounds, bound_cells
from convlab.models.certificate.cells import CellGeometry, Cells
from convlab.models.certificate.coverage import explain_missing_coverage
from convlab.models.certificate.points import PointCache, estimate_limit_weight, estimate_point_cost
from convlab.models.likelihood.gaussian import GaussianEvaluation
from convlab.models.multistart import MIN_DEVIANCE_DIFFERENCE
from convlab.optimizers.batch import concatenate_batches, select_members, take_members
from convlab.optimizers.solver import SolverResult, minimize

MAX_CERTIFIED_GAP = 1e-3
"""The gap in deviance below which a minimum counts as global: 0.03 standard errors."""
_TARGET_GAP = 1e-4
"""The gap at which a cell is no longer split."""
_BUDGET_SECONDS = 2.0
"""The nominal duration of the default budget, under the cost model of `level_information`."""
_MIN_BUDGET, _MIN_LIMIT_COUNT = 40, 2
"""However large the model, the budget has this many evaluations and tangents at infinite variances.
That is a few fits' work, and usually enough for one variance."""
_MIN_ROUND_SIZE = 256
"""Each round splits the lower half of the open cells, or this many if that is more."""


@dataclass(frozen=True, eq=False)
class Certificate:
    """What branch and bound proved about the global minimum of a deviance.

    Attributes
    ----------
    lower_bound
        No point of the parameter space has a lower deviance. It is −inf if nothing is proven.
    upper_bound
        The lowest deviance that was found: that of `best`, or else of the given minimum.
    best
        The result of minimizing from the lowest point seen, as a batch of one. It is None if no
        point is lower than the given minimum.
    evaluation_count
        The part of the budget that was used. The local minimizations for `best` are not counted.
    failure_reason
        Why the gap did not close, as a clause without a final stop, or None if it did.
    """

    lower_bound: float
    upper_bound: float
    best: SolverResult[GaussianEvaluation] | None
    evaluation_count: int
    failure_reason: str | None

    @property
    def is_closed(self) -> bool:
        """Whether `upper_bound` is provably within `MAX_CERTIFIED_GAP` of the global minimum."""
        return self.failure_reason is None


def choose_evaluation_budget(evaluation: GaussianEvaluation) -> int:
    """Return the default `max_evaluations`: the work of two seconds, or of a few fits if more.

    Parameters
    ----------
    evaluation : GaussianEvaluation
        Any evaluation of the model. The budget depends only on the model's dimensions.

    Returns
    -------
    int
    """
    smallest = _MIN_BUDGET + _MIN_LIMIT_COUNT * estimate_limit_weight(evaluation)
    return max(round(_BUDGET_SECONDS / estimate_point_cost(evaluation)), smallest)


def certify_minimum(
    evaluation: GaussianEvaluation, max_evaluations: int | None = None
) -> Certificate:
    """Prove a lower bound on the deviance over the whole parameter space.

    Parameters
    ----------
    evaluation : GaussianEvaluation
        A local minimum, as a batch of one.
    max_evaluations : int, optional
        The budget, by default `choose_evaluation_budget`. A tangent at an infinite variance reads
        the rows, and counts as several evaluations.

    Returns
    -------
    Certificate
        Its bound is valid even if the budget ran out.

    Raises
    ------
    ConvlabError
        If `explain_missing_coverage` gives a reason for the model.
    """
    if (reason := explain_missing_coverage(evaluation.likelihood)) is not None:
        raise ConvlabError(f"The global optimum cannot be certified: {reason}.")
    if max_evaluations is None:
        max_evaluations = choose_evaluation_budget(evaluation)
    search = _BranchAndBound(evaluation, max_evaluations)
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        lower_bound, reason = search.run()
    upper_bound = float(search.incumbent.value[0])
    lower_bound = min(lower_bound, upper_bound)
    return Certificate(
        lower_bound,
        upper_bound,
        search.best,
        search.cache.evaluation_count,
        None if upper_bound - lower_bound < MAX_CERTIFIED_GAP else reason,
    )


class _BranchAndBound:
    """The state of one search: the evaluated points and the lowest minimum."""

    def __init__(self, minimum: GaussianEvaluation, max_evaluations: int) -> None:
        self.geometry, self.max_evaluations = CellGeometry(minimum), max_evaluations
        self.cache = PointCache(minimum, self.geometry)
        self.incumbent = minimum
        self.best: SolverResult[GaussianEvaluation] | None = None

    def run(self) -> tuple[float, str]:
        """Return the lower bound, and the reason to report if the gap is not closed."""
        exhausted = f"the budget of {self.max_evaluations:,} evaluations ran out"
        if (pending := self.bound(self.geometry.build_initial_cells())) is None:
            return -math.inf, exhausted
        if np.isinf(pending.cells.bound).any():
            return -math.inf, (
                "no bound holds as the residual variance tends to zero, because the fixed and "
                "random effects can reproduce the response or have nearly dependent columns"
            )
        closed_bound, reason = math.inf, "rounding error in the deviance is too large"
        while True:
            target = min(self.incumbent.value[0] - _TARGET_GAP, closed_bound)
            is_open = pending.cells.bound + pending.rounding_error < target
            is_final = is_open & (pending.split_axis == NO_AXIS)
            if np.isinf(pending.cells.upper[is_final]).any():
                reason = "the bound stays below the minimum as a variance tends to infinity"
            is_open &= ~is_final
            closed_bound = float(pending.cells.bound[~is_open].min(initial=closed_bound))
            if not is_open.any():
                return closed_bound, reason
            pending = select_members(pending, is_open)
            if (refined := self.split_lowest(pending)) is None:
                return min(closed_bound, float(pending.cells.bound.min())), exhausted
            pending = refined

    def split_lowest(self, pending: CellBounds) -> CellBounds | None:
        """Split the cells with the lowest bounds. Return None if the budget allows no split."""
        order = np.argsort(pending.cells.bound, kind="stable")
        count = min(max(_MIN_ROUND_SIZE, len(order) // 2), len(order))
        while count:
            parents = take_members(pending, order[:count], len(order))
            if (children := self.bound(parents.cells.bisect(parents.split_axis))) is not None:
                others = take_members(pending, order[count:], len(order))
                return concatenate_batches([children, others])
            count //= 4
        return None

    def bound(self, cells: Cells) -> CellBounds | None:
        """Bound `cells` and update the incumbent. Return None if that would exceed the budget."""
        indices = self.cache.look_up(self.geometry.list_points(cells), self.max_evaluations)
        if indices is None:
            return None
        lowest, incumbent = self.cache.lowest, self.incumbent
        resolution = MIN_DEVIANCE_DIFFERENCE + incumbent.value_error[0] + lowest.value_error[0]
        if lowest.value[0] < incumbent.value[0] - resolution:
            self.best = minimize(lowest.likelihood, lowest)
            self.incumbent = self.best.evaluation
        return bound_cells(cells, indices, self.cache)
