"""The posterior mode of the variances under a boundary-avoiding prior.

The factor |Ψ|^½ is the Wishart prior of Chung, Gelman, Rabe-Hesketh, Liu and Dorie (2015), and for
one SD the gamma prior of shape 2 of Chung, Rabe-Hesketh, Dorie, Gelman and Liu (2013). It vanishes
wherever Ψ is singular, so the mode is never there. Alone it is improper, and with few levels has no
mode, so it multiplies the priors of the SDs. It replaces the LKJ prior.
"""

from typing import NamedTuple

import numpy as np

from convlab.arrays import Matrix, Vector
from convlab.bayes.block_precision import BlockParametrization
from convlab.bayes.icm import find_mode
from convlab.bayes.joint_model import JointModel
from convlab.bayes.target import (
    TargetDensity,
    find_mode_and_covariance,
    fit_laplace_approximation,
    linearize_at_mode,
)
from convlab.bayes.variances import VarianceParameters

CONVERGED_DISTANCE = 0.01
"""In posterior SDs. It equals the default tolerance of a classical fit, in standard errors."""
_GRADIENT_TOLERANCE = 1e-4
"""The curvature in the log SDs is about 1 or more, so this is well within `CONVERGED_DISTANCE`."""


class VarianceMode(NamedTuple):
    """The result of `find_boundary_avoiding_mode`."""

    variances: VarianceParameters
    distance: float
    """The Newton decrement: the remaining distance from the mode, in posterior SDs."""

    @property
    def problems(self) -> tuple[str, ...]:
        """A message if `distance` is not within `CONVERGED_DISTANCE`."""
        message = (
            f"The mode of the variances was not located: it is {self.distance:.2g} posterior SDs "
            f"away, above the limit of {CONVERGED_DISTANCE}."
        )
        return () if self.distance < CONVERGED_DISTANCE else (message,)


@np.errstate(all="ignore")  # A trial step that overflows has density 0.
def find_boundary_avoiding_mode(
    joint: JointModel, start: VarianceParameters, linearization_count: int
) -> VarianceMode:
    """Maximize the marginal posterior of the variances, with all effects integrated out.

    The integral is exact for a Gaussian response, and otherwise the Laplace approximation. The
    parameters are those of `fit_laplace_approximation`, whose mode starts the search.
    """
    transform = joint.variance_transform
    initial_target, proposal = fit_laplace_approximation(joint, start, linearization_count)

    def linearize_at(position: Vector) -> TargetDensity:
        blocks = BlockParametrization(joint, transform.constrain_position(position))
        return TargetDensity(linearize_at_mode(find_mode(blocks, max_sweeps=0)))

    def compute_log_density(positions: Matrix) -> Vector:
        if joint.is_gaussian:
            values = initial_target.approximate_log_marginal(positions)
        else:
            values = np.concatenate(
                [linearize_at(each).approximate_log_marginal(each[None]) for each in positions]
            )
        return values + transform.compute_boundary_avoiding_log_ratio(positions)

    position, _, distance = find_mode_and_covariance(
        compute_log_density, proposal.location, _GRADIENT_TOLERANCE, proposal.covariance
    )
    return VarianceMode(transform.constrain_position(position), distance)
