"""Fitting and testing the reductions of a model, and choosing one of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from convlab.inference.likelihood_ratio import Candidate, build_comparison_table
from convlab.inference.separation_limit import find_separation_limit
from convlab.inference.simplification.reductions import Reduction, list_reductions
from convlab.inference.simplification.terms import FormulaTerm, read_formula_terms
from convlab.inference.wald import DfMethod, WaldInference
from convlab.models.default_fit import FitSettings, fit_model
from convlab.models.diagnostics.verdict import Verdict, assess_estimate
from convlab.models.model import Model
from convlab.models.newton import Newton

SELECTION_LEVEL = 0.2
"""The default level of the tests that reject a reduction (Matuschek et al., 2017)."""


class LikelihoodRatioTest(NamedTuple):
    """The test of a reduction against the model that it was made from."""

    statistic: float = math.nan
    df: float = math.nan
    p_value: float = math.nan
    test: str = ""


@dataclass(frozen=True, eq=False)
class Step:
    """One fitted model of the search."""

    formula: str
    terms: tuple[FormulaTerm, ...]
    candidate: Candidate
    parent_index: int | None = None
    dropped: str = ""
    test: LikelihoodRatioTest = LikelihoodRatioTest()  # noqa: RUF009 - it is immutable
    is_accepted: bool = True

    @cached_property
    def verdict(self) -> Verdict:
        """The verdict on the fit or, if some rows are separated, on the fit to the others."""
        limit = self.candidate.limit
        return limit.verdict if limit else self.candidate.verdict

    def test_coefficients(self, df: DfMethod) -> pd.DataFrame:
        """Return the estimate, se, df and p_value of each fixed effect; NaN without an optimum."""
        verdict, limit = self.candidate
        names, columns = list(verdict.estimate.fixef.index), ["estimate", "se", "df", "p_value"]
        if self.verdict.optimum is None:
            return pd.DataFrame(math.nan, names, columns)
        wald = WaldInference(verdict.estimate, df, limit)
        return wald.compute_t_tests(np.eye(len(names)), names)[columns]


def search_reductions(verdict: Verdict, level: float, advance: Callable[[], object]) -> list[Step]:
    """Eliminate backwards from the model of `verdict`, and return every model that was fitted.

    Each reduction is tested against the last accepted model, and is accepted if its p-value exceeds
    `level`. One that was rejected is not tried again. `advance` is called after each fit.
    """
    model, settings = verdict.estimate.model, FitSettings(verdict.tolerance)
    fixed_part, terms = read_formula_terms(model.design)
    if verdict.better_optimum or verdict.status == "not_converged":
        optimum = verdict.better_optimum or verdict.optimum
        verdict = assess_estimate(optimum or verdict.estimate, verdict.tolerance)
    original = Candidate(verdict, find_separation_limit(verdict, settings))
    steps, parent_index = [Step(_format_formula(fixed_part, terms), terms, original)], 0
    while True:
        parent, rejected = steps[parent_index], {s.dropped for s in steps if not s.is_accepted}
        for reduction in list_reductions(parent.terms, parent.candidate.verdict):
            if reduction.description in rejected:
                continue
            formula = _format_formula(fixed_part, reduction.terms)
            candidate = _fit_terms(model, formula, reduction.terms, settings)
            step = Step(formula, reduction.terms, candidate, parent_index, reduction.description)
            steps.append(_test_step(step, parent, reduction, level))
            advance()
            if steps[-1].is_accepted:
                parent_index = len(steps) - 1
                break
        else:
            return steps


def choose_step(steps: Sequence[Step]) -> int:
    """Return the index of the largest accepted model that is not singular, or else the smallest.

    Every further reduction would remove a variance that the data support in part, and so would
    raise the type I error of the fixed effects.
    """
    accepted = [index for index, step in enumerate(steps) if step.is_accepted]
    regular, singular = (
        [index for index in accepted if steps[index].verdict.status == status]
        for status in ("converged", "boundary")
    )
    return regular[0] if regular else (singular or accepted)[-1]


def _format_formula(fixed_part: str, terms: Sequence[FormulaTerm]) -> str:
    return " + ".join([fixed_part, *(term.format() for term in terms)])


def _fit_terms(
    model: Model, formula: str, terms: Sequence[FormulaTerm], settings: FitSettings
) -> Candidate:
    """Fit `model` with the random `terms`, on the same rows and by the same criterion."""
    random_terms = tuple(each.term for each in terms)
    design = replace(model.design, formula=formula, terms=random_terms, encoder=None)
    verdict = fit_model(model.with_design(design), Newton(), settings)[1]
    return Candidate(verdict, find_separation_limit(verdict, settings))


def _test_step(step: Step, parent: Step, reduction: Reduction, level: float) -> Step:
    """Return `step` with its test against `parent`, and with the decision."""
    if step.verdict.optimum is None or parent.verdict.optimum is None:
        # A model without an optimum cannot be used, so it is reduced further.
        is_accepted = parent.verdict.optimum is None
        return replace(step, test=LikelihoodRatioTest(test="no optimum"), is_accepted=is_accepted)
    table = build_comparison_table({0: step.candidate, 1: parent.candidate}, small_sample=False)
    test = LikelihoodRatioTest(*table.loc[1, list(LikelihoodRatioTest._fields)])
    if math.isnan(test.statistic):  # the dropped parameters were redundant, so there is no test
        increase = step.verdict.optimum.deviance - parent.verdict.optimum.deviance
        test = test._replace(statistic=max(increase, 0.0))
    changes_nothing = test.statistic <= step.verdict.tolerance**2
    is_accepted = changes_nothing or (test.p_value > level and not reduction.drops_intercept)
    return replace(step, test=test, is_accepted=bool(is_accepted))
