"""The choice of the most accurate integration method that a design allows."""

import math

from convlab.models.likelihood.expectation_propagation.likelihood import (
    ExpectationPropagationLikelihood,
)
from convlab.models.likelihood.laplace import LaplaceLikelihood
from convlab.models.likelihood.nested_quadrature import (
    AccurateQuadratureLikelihood,
    is_quadrature_within_budget,
)

type AccurateLikelihood = AccurateQuadratureLikelihood | ExpectationPropagationLikelihood

_MAX_STEPS = 60
"""An accurate evaluation is expensive, and a search that needs more steps is usually diverging."""


def convert_to_laplace(likelihood: LaplaceLikelihood) -> LaplaceLikelihood:
    """Return the Laplace approximation with observed information, sharing all state."""
    if type(likelihood) is LaplaceLikelihood and not likelihood.uses_expected_information:
        return likelihood
    laplace = object.__new__(LaplaceLikelihood)
    vars(laplace).update(vars(likelihood), uses_expected_information=False, max_steps=math.inf)
    return laplace


def build_accurate_likelihood(
    likelihood: LaplaceLikelihood, allows_quadrature: bool = True
) -> AccurateLikelihood:
    """Return quadrature for one factor or nested factors, and otherwise expectation propagation.

    A point means the same in the result as in `likelihood`.
    """
    laplace = convert_to_laplace(likelihood)
    uses_quadrature = allows_quadrature and is_quadrature_within_budget(laplace)
    method = AccurateQuadratureLikelihood if uses_quadrature else ExpectationPropagationLikelihood
    accurate = method(laplace)
    accurate.max_steps = _MAX_STEPS
    return accurate
