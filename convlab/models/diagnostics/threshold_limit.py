"""Separation within levels: a binary likelihood whose supremum is a noiseless threshold model.

Multiply β and Λ by t. As t → ∞ the likelihood tends to the probability, over b, that the sign of
Xβ + Zb predicts every trial. That limit is positive only if some b separates the data. This is
not sufficient: small levels are often separable by chance, and the likelihood then has a finite
maximum above the limit. Nor does the Laplace deviance decide, since it has spurious minima at huge
SDs in both cases. So separation is only the reason to examine the accurate likelihood, which must
keep rising along such a ray.
"""

from itertools import chain

import numpy as np

from convlab.arrays import Mask
from convlab.formula.design import Design
from convlab.formula.sparsity import iterate_columns
from convlab.models.likelihood.expectation_propagation.likelihood import (
    ExpectationPropagationLikelihood,
)
from convlab.models.likelihood.laplace import LaplaceEvaluation
from convlab.models.likelihood.nested_quadrature.likelihood import AccurateQuadratureLikelihood
from convlab.models.likelihood.nested_quadrature.nesting import supports_accurate_quadrature
from convlab.optimizers.batch import expand_mask, select_members, take_members
from convlab.optimizers.solver import SolverSettings, minimize

_RAY_MULTIPLIER = 1.25
_MIN_RAY_INCREASE = 1e-4
"""At a finite maximum, multiplying β and Λ by `_RAY_MULTIPLIER` adds at least this to the deviance,
unless the standard error of the log of their scale exceeds 20."""
_SETTINGS = SolverSettings(max_steps=100, function_tolerance=1e-7)
_MAX_LISTED_COLUMNS = 6


def has_threshold_supremum(end: LaplaceEvaluation, is_converged: Mask, is_tested: Mask) -> Mask:
    """Test whether the accurate likelihood rises towards the threshold limit.

    Parameters
    ----------
    end, is_converged
        The end of a minimization under any integration method. Only a member whose modes separate
        the data costs any further evaluation.
    is_tested
        The members to test. The result is false for the others.

    Returns
    -------
    Mask
    """
    likelihood = end.likelihood
    if not (is_candidate := is_tested & end.is_separated).any():
        return is_candidate
    if isinstance(likelihood, AccurateQuadratureLikelihood | ExpectationPropagationLikelihood):
        candidates = select_members((end, is_converged), is_candidate)
        return expand_mask(is_candidate, _is_rising_along_ray(*candidates))
    for term in likelihood.design.terms:  # an effect for each trial separates any data
        is_candidate &= ~likelihood.family.has_single_trial_levels(end.observations, term.codes)
    if not is_candidate.any():
        return is_candidate

    is_nested = supports_accurate_quadrature(likelihood.design)
    method = AccurateQuadratureLikelihood if is_nested else ExpectationPropagationLikelihood
    accurate, indices = method(likelihood), end.response_indices[is_candidate]
    points = take_members(accurate.build_default_start(), 0 * indices, 1)
    start: LaplaceEvaluation = accurate.evaluate_responses(points, indices)
    if not (is_finite := np.isfinite(start.value)).any():
        return expand_mask(is_candidate, is_finite)
    refitted = minimize(accurate, select_members(start, is_finite), _SETTINGS)
    is_rising = has_threshold_supremum(
        refitted.evaluation, refitted.is_converged, is_finite[is_finite]
    )
    return expand_mask(expand_mask(is_candidate, is_finite), is_rising)


def _is_rising_along_ray(evaluation: LaplaceEvaluation, is_converged: Mask) -> Mask:
    """Return whether each separated member of an accurate `evaluation` is short of a maximum.

    The solver also stops where the likelihood has levelled out, and where the integral reaches its
    work limit, so a converged member is compared with a point further along its ray.
    """
    is_rising = ~is_converged
    if is_converged.any():
        end = select_members(evaluation, is_converged)
        point = end.point._replace(
            singular_values=_RAY_MULTIPLIER * end.point.singular_values,
            unconstrained=_RAY_MULTIPLIER * end.point.unconstrained,
        )
        increase = end.likelihood.evaluate(point, end).value - end.value
        is_rising[is_converged] = np.isinf(increase) | (increase < _MIN_RAY_INCREASE)
    return is_rising


def describe_threshold_limit(design: Design) -> str:
    """Return the cause for a verdict, naming the columns of `design` that vary within levels."""
    finest = max(design.terms, key=lambda term: len(term.levels))
    first_rows = np.unique(finest.codes, return_index=True)[1][finest.codes]
    columns = chain(
        zip(design.fixed_names, iterate_columns(design.fixed), strict=True),
        *(zip(term.columns, term.values.T, strict=True) for term in design.terms),
    )
    names = list({name: None for name, values in columns if (values != values[first_rows]).any()})
    if len(names) > _MAX_LISTED_COLUMNS:
        names[_MAX_LISTED_COLUMNS:] = ["..."]
    groups = " and ".join(dict.fromkeys(f"'{term.group}'" for term in design.terms))
    subject = f"together with {', '.join(names)}, " * bool(names)
    return (
        f"The data are separated within levels: {subject}the random effects of {groups} predict "
        f"'{design.response_name}' without error. The likelihood keeps rising as the fixed effects "
        "and SDs grow in proportion, so there is no finite estimate. A prior gives one: see "
        "convlab.bayes, or `convlab bayes`."
    )
