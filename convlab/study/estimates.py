"""The columns of a row that hold estimates, standard errors and tests."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from convlab.arrays import Vector
from convlab.convergence.rules import LME4_SINGULAR_TOLERANCE
from convlab.inference.distributions import compute_t_p_value
from convlab.inference.wald import WaldInference
from convlab.models.diagnostics.diagnose import compute_bound_distance
from convlab.models.estimate import Estimate
from convlab.study.columns import Row, prefix_keys
from convlab.study.truth import summarize_variances


def tabulate_estimates(estimate: Estimate, reported: Mapping[str, Vector]) -> Row:
    """Return each parameter's estimate, and each fixed effect's standard error and test.

    The fitter's `reported` values take precedence. convlab's default test at `estimate` supplies
    the others, as lmerTest supplies the degrees of freedom that lmer lacks. `wald_se_*` is
    convlab's uncorrected standard error, which depends on the estimate and not on the fitter.
    """
    names = estimate.model.design.fixed_names
    values = dict.fromkeys(("se", "df", "wald_se"), np.full(len(names), np.nan))
    with suppress(np.linalg.LinAlgError):  # far from an optimum the Hessian need not be finite
        values["wald_se"] = estimate.se.to_numpy()
        if not {"se", "df"} <= reported.keys():
            tests = WaldInference(estimate).compute_t_tests(np.eye(len(names)), list(names))
            values |= {name: tests[name].to_numpy() for name in ("se", "df")}
    values |= reported
    values["estimate"] = values.pop("fixef", estimate.fixef_values)
    if "p_value" not in values:
        values["p_value"] = compute_t_p_value(values["estimate"] / values["se"], values["df"])
    row = {
        f"{key}_{name}": value
        for key, column in values.items()
        for name, value in zip(names, column.tolist(), strict=True)
    }
    return row | prefix_keys("estimate_", summarize_variances(estimate))


def is_singular(estimate: Estimate) -> bool:
    """Return whether an entry of θ is within lme4's tolerance of its bound."""
    return compute_bound_distance(estimate) < LME4_SINGULAR_TOLERANCE


def tabulate_optimum(optimum: Estimate) -> Row:
    """Return the `best_*` and `optimum_*` columns."""
    row = {"deviance": optimum.deviance, "singular": is_singular(optimum)}
    row |= tabulate_estimates(optimum, {})
    return prefix_keys("best_", optimum.theta.to_dict()) | prefix_keys("optimum_", row)
