"""The likelihood of a model with nested grouping factors, by error-controlled quadrature.

With nested factors the integral over the random effects is an iterated one. It has an *axis* for
each coefficient of each factor, and one one-dimensional integral for each level on that axis.

- `nesting` finds the axes and the tree of levels.
- `integrand` evaluates the rows, and derives each level's location and scale from the Laplace fit.
- `integrals` gives each one-dimensional integral its centre and its range.
- `kernels` sums over nodes and rows.
- `moments` turns those sums into an integral, its derivatives and its error.
- `integrator` is the recursion over the axes, and `trapezoid` chooses its nodes.
- `grid` and `grid_kernels` are a faster path, for one factor and a canonical link.
- `likelihood` presents the result as a `Likelihood`.
"""

from convlab.models.likelihood.nested_quadrature.likelihood import (
    AccurateQuadratureLikelihood,
    is_quadrature_within_budget,
)
from convlab.models.likelihood.nested_quadrature.nesting import supports_accurate_quadrature

__all__ = [
    "AccurateQuadratureLikelihood",
    "is_quadrature_within_budget",
    "supports_accurate_quadrature",
]
