"""The sentences of a paragraph for a paper's methods section."""

from collections.abc import Iterator

import numpy as np

from convlab.inference.separation_limit import SeparationLimit
from convlab.inference.small_sample.few_series import has_few_series
from convlab.inference.wald import DfMethod
from convlab.models.diagnostics.verdict import Verdict
from convlab.models.estimate import Estimate
from convlab.models.model import Model
from convlab.report.grouping import describe_dropped_data, format_count
from convlab.report.summary_sections import describe_criterion, describe_grouping, is_linear
from convlab.report.variance_table import describe_lags
from convlab.version import __version__

INTERVAL_NAMES: dict[str | None, str] = {
    "auto": "confidence",
    "wald": "Wald",
    "profile": "profile-likelihood",
    "bootstrap": "parametric-bootstrap",
}
"""The display name of each method of `Fit.confint`."""


def describe_estimation(estimate: Estimate, optimizer: str) -> Iterator[str]:
    """Yield text, in the past tense, on the model, the `optimizer` and the data of `estimate`."""
    model, family = estimate.model, estimate.model.family
    details = f"({family.name} family, {family.link.name} link)".replace("_", " ")
    model_class = (
        "linear mixed model" if is_linear(model) else f"generalized linear mixed model {details}"
    )
    if not model.design.terms:
        model_class = "linear model"
    yield f"We fitted the {model_class} {model.design.formula.strip()}"
    if model.design.residual:
        yield f"with the residual covariance {model.design.residual.text}"
    yield f"by {describe_criterion(model)} with convlab {__version__} ({optimizer} optimizer)."
    if model.solver == "iterative":
        yield (
            "The log-determinant and its gradient were estimated by conjugate gradients and "
            "stochastic Lanczos quadrature with fixed probes."
        )
    yield f"There were {' '.join(describe_grouping(estimate))}"
    for sentence in describe_dropped_data(model.design):
        yield f"We {sentence[0].lower()}{sentence[1:]}"
    yield from describe_lags(model.design)


def describe_tests(model: Model, df_method: DfMethod) -> str:
    """Return a noun phrase for the tests of the coefficients of `model` under `df_method`."""
    if df_method == "asymptotic":
        return "Wald z tests without a small-sample correction"
    if has_few_series(model.design):
        author = "Kenward and Roger" if df_method == "kenward-roger" else "Satterthwaite"
        return (
            f"t tests on {author}'s degrees of freedom, of at least 1, with squared errors "
            "averaged over the variance parameters because the series are few"
        )
    if df_method == "kenward-roger":
        refit = "" if model.reml else ", from a refit by REML"
        return f"t tests with Kenward and Roger's standard errors and degrees of freedom{refit}"
    correction = ", with standard errors corrected for the bias of the ML variances"
    return "t tests on Satterthwaite's degrees of freedom" + correction * (not is_linear(model))


def describe_default_intervals(model: Model) -> str:
    """Return a sentence on how the intervals of the method "auto" were computed for `model`."""
    criterion = "REML criterion" if model.reml else "likelihood"
    correction = "" if is_linear(model) else ", with a REML-like correction"
    return (
        "The intervals of the fixed effects invert their tests. The others are profiles of the "
        f"{criterion}{correction}."
    )


def describe_separation_limit(limit: SeparationLimit) -> str:
    """Return sentences on the source of the results for a fit with separated rows."""
    is_estimable = limit.is_estimable(np.eye(len(limit.model.design.fixed_names)))
    names = np.array(limit.model.design.fixed_names)[~is_estimable]
    return (
        f"There is no finite estimate of {', '.join(names)}. The other estimates, tests and "
        f"intervals are their limits, which come from the fit by "
        f"{describe_criterion(limit.optimum.model)} without the "
        f"{format_count(limit.separated_row_count, 'separated row')}."
    )


def describe_convergence(verdict: Verdict) -> str:
    """Return a sentence, in the past tense, on the status of `verdict`."""
    distance_bound = max(verdict.tolerance, verdict.accuracy)
    converged = (
        "The exact gradient and curvature showed the estimates to be within "
        f"{distance_bound:.2g} standard errors of a local optimum"
    )
    sentence = {
        "converged": f"{converged}.",
        "boundary": f"{converged}, at which {'; '.join(verdict.singular)}.",
        "not_converged": "The fit did not converge: the estimates were about "
        f"{verdict.distance:.2g} standard errors from the optimum.",
        "unidentified": f"The data did not identify {', '.join(verdict.trade_offs)}.",
        "no_optimum": "The likelihood had no maximum, so there are no estimates to report.",
    }[verdict.status]
    others = verdict.checks.drop("optimizer")
    return " ".join([sentence, *others["detail"][others["result"] == "failed"]])


def describe_replicates(count_by_status: dict[str, int]) -> str:
    """Return a sentence on the number of bootstrap refits, and on those that were excluded."""
    total = sum(count_by_status.values())
    excluded = [
        f"{count:,} {status.replace('_', ' ')}"
        for status, count in count_by_status.items()
        if status not in ("converged", "boundary")
    ]
    if not excluded:
        return f"All {total:,} bootstrap refits converged."
    return f"Of {total:,} bootstrap refits, these were left out: {', '.join(excluded)}."
