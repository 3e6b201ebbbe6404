"""The protocols through which the trust-region solver and the verdict see a function.

Every array has a leading batch axis of length B (see `batch`). Two local vector spaces are attached
to each point:

- *Coordinates* (d of them) are those in which derivatives are reported. They are scaled so that the
  objective is roughly quadratic over a unit change.
- *Steps* are the variables of the trust-region subproblem. Every step leads to a feasible point, so
  a constrained domain needs no bounds. For an unconstrained function, steps equal coordinates.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from convlab.arrays import Indices, Mask, Matrix, Tensor, Vector
from convlab.optimizers.batch import BatchRecord

MIN_DIFFERENCE_STEP, MAX_DIFFERENCE_STEP = 1e-6, 1e-2
"""Limits of the finite-difference step. A shorter step gains no accuracy that a result needs, and a
longer one leaves the range in which the objective is quadratic."""
_HESSIAN_SAFETY_FACTOR, LOCATION_SAFETY_FACTOR = 10, 4
"""These turn order-of-magnitude error estimates into the bounds `hessian_error` and
`location_error`. They are chosen empirically, not derived."""


class Evaluation(BatchRecord):
    """An objective's values and derivatives at a batch of points.

    Attributes
    ----------
    point
        The points, as a batch of any type that the parametrization accepts.
    value : (B,)
        On the deviance scale, −2 log-likelihood. It is infinite where the objective is undefined,
        and the derivatives of such a member must not be requested.
    value_error : (B,)
        Approximate bound on the rounding error of `value`.
    gradient_error : (B,)
        Approximate bound on the rounding error of `gradient`, relative to the Hessian's scale.
    """

    point: Any
    value: Vector
    value_error: Vector
    gradient_error: Vector

    def __len__(self) -> int:
        return len(self.value)

    @property
    def gradient(self) -> Matrix:
        """(B, d) gradient in coordinates."""
        raise TypeError(f"{type(self).__name__} defines no gradient.")

    @property
    def difference_step(self) -> Vector:
        """(B,) forward-difference step that balances rounding error against truncation error.

        It is also the relative error of the resulting Hessian.
        """
        step = np.maximum(np.sqrt(self.gradient_error), MIN_DIFFERENCE_STEP)
        return np.minimum(step, MAX_DIFFERENCE_STEP)

    @property
    def hessian_error(self) -> Matrix:
        """(B, d) or (B, 1) bound on the error in the diagonal of a finite-difference Hessian."""
        return _HESSIAN_SAFETY_FACTOR * self.difference_step[:, None]

    @property
    def location_error(self) -> Vector:
        """(B,) distance, in standard errors, by which the gradient's error can move a minimum."""
        return LOCATION_SAFETY_FACTOR * self.gradient_error

    @property
    def has_diverged(self) -> Mask:
        """(B,) whether the point is so extreme that the objective counts as unbounded below."""
        return np.zeros(len(self), bool)

    @property
    def is_on_plateau(self) -> Mask:
        """(B,) whether the objective is flat here because a parameter tends to a limit.

        In a mixed model, the residual variance tends to zero.
        """
        return np.zeros(len(self), bool)


class QuadraticModel(NamedTuple):
    """The second-order Taylor model g'x + x'Hx/2 of an objective's change after a step x."""

    gradient: Matrix
    hessian: Tensor


class PredictedBlock(NamedTuple):
    """A prediction of a large diagonal block of one member's Hessian."""

    indices: Indices
    """The block's coordinates, which are linear in the parameters."""
    matrix: Matrix
    """The prediction, which is nearly diagonal."""
    move_point: Callable[[Vector], Any]
    """Returns the member's point after a change in those coordinates."""
    tolerance: float
    """The relative error that may remain in the block."""


class Parametrization[E: Evaluation](Protocol):
    """The geometry of an objective's domain: how to move, and how to compare derivatives."""

    def apply_step(self, evaluation: E, step: Matrix) -> Any:
        """Return the points that `step` leads to from those of `evaluation` (a retraction)."""

    def pull_back(self, evaluation: E, hessian: Tensor) -> QuadraticModel:
        """Return the quadratic model in steps, given the `hessian` in coordinates."""

    def perturb_coordinate(self, evaluation: E, coordinate: Indices, size: Vector) -> Any:
        """Return feasible points displaced by about `size` along one `coordinate` for each member.

        Other coordinates may change too, provided that the displacement is proportional to `size`
        and that the displacements for different coordinates are linearly independent.
        """

    def compute_displacement(self, origin: E, target: E) -> Matrix:
        """Return the points of `target` in the coordinates of `origin`."""

    def transport_gradient(self, source: E, target: E) -> Matrix:
        """Return the gradient of `source` in the coordinates of `target`."""

    def build_transport(self, source: E, target: E) -> Tensor:
        """Return the matrix T of `transport_gradient`. A Hessian H is transported as THT'."""

    def is_near_boundary(self, evaluation: E) -> Mask:
        """Return whether the last digits of a minimum decide if it lies on the boundary."""
        return np.zeros(len(evaluation), bool)

    def describe_boundary(self, evaluation: E) -> list[tuple[str, ...]]:
        """Return, for each member, a phrase for each way in which it lies on the boundary."""
        return [()] * len(evaluation)


class Objective[E: Evaluation](Protocol):
    """A function to minimize. Only `parametrization` and `evaluate` are required.

    Attributes
    ----------
    max_batch_size
        The largest number of points that callers should evaluate at once.
    has_exact_hessian
        Whether `approximate_hessian` is exact, so that no finite differences are needed.
    max_steps
        A limit on `SolverSettings.max_steps`, for objectives whose evaluations are expensive.
    max_radius
        The largest trust-region radius.
    max_secant_distance
        After a longer move, in coordinates, the Hessian is initialized again instead of updated.
    tolerance_factor
        Multiplies the solver's function tolerance, for objectives whose evaluations are expensive.
    refreshes_after_short_step
        Whether to compute the exact Hessian as soon as steps are short enough for it to stay valid.
        That saves evaluations if the approximation makes the last steps converge slowly.
    has_flat_bounds
        Whether both the slope and the curvature in steps can vanish on a bound that is no minimum.
        The verdict then also tries finite steps.
    has_flat_valleys
        Whether the curvature can be far below `Evaluation.hessian_error` on the way to a minimum.
        The solver then reduces that margin for as long as it makes the steps too short.
    """

    parametrization: Parametrization[E]
    max_batch_size: int = 1000
    has_exact_hessian: bool = False
    max_steps: float = math.inf
    max_radius: float = math.inf
    max_secant_distance: float = 0.5
    tolerance_factor: float = 1.0
    refreshes_after_short_step: bool = False
    has_flat_bounds: bool = False
    has_flat_valleys: bool = False

    def evaluate(self, points: Any, warm_start: E | None = None) -> E:
        """Evaluate a batch of `points`.

        `warm_start` holds an earlier evaluation for each member. An objective may use it to save
        work, and to tell which of several problems each member belongs to.
        """

    def can_predict_block(self, free_count: int) -> bool:
        """Return whether `predict_block` saves work when `free_count` coordinates are needed."""
        return False

    def predict_block(self, evaluation: E) -> PredictedBlock:
        """Predict a block of the Hessian of a batch of one, if `can_predict_block`."""
        raise TypeError(f"{type(self).__name__} predicts no block of its Hessian.")

    def approximate_hessian(self, evaluation: E) -> Tensor | None:
        """Return a cheap (B, d, d) approximation to the Hessian, or None if there is none."""
        return None

    def can_bound_hessian(self, evaluation: E) -> Mask:
        """Return whether `bound_hessian` is tight enough to confirm a minimum."""
        return np.zeros(len(evaluation), bool)

    def bound_hessian(self, evaluation: E, approximation: Tensor) -> Tensor:
        """Return L such that H − L is positive semidefinite, for the exact Hessian H.

        `approximation` is the result of `approximate_hessian` at `evaluation`.
        """
        return np.full(approximation.shape, -np.inf)

    def search_plateau(self, evaluation: E) -> E:
        """Return the best of some distant points, for members with `is_on_plateau`."""
        return evaluation
