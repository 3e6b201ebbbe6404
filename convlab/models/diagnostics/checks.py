"""The four checks of a verdict, each with its result and the measurement behind it."""

import math

import numpy as np

from convlab.convergence.checks import NO_OPTIMUM, Check, check_optimizer
from convlab.convergence.coefficients import MAX_STANDARD_ERROR_CHANGE
from convlab.convergence.formatting import format_distance, format_rounded
from convlab.models.diagnostics.findings import MAX_INTEGRATION_ERROR, Findings

METHOD_NAMES = {
    "laplace": "the Laplace approximation",
    "quadrature": "adaptive quadrature",
    "expectation_propagation": "expectation propagation",
}
_MIN_REPORTED_UNCERTAINTY = 0.05
"""A distance whose own uncertainty exceeds both it and this is reported as an upper bound."""


def check_global_optimum(findings: Findings) -> Check:
    """Check that no other optimum is lower. It passes only with a proof."""
    optimum, certificate = findings.optimum, findings.certificate
    if optimum is None:
        return NO_OPTIMUM
    if better := findings.better_optimum:
        gap = optimum.deviance - better.deviance
        return Check(
            "failed", f"There is a better optimum elsewhere, with a deviance lower by {gap:.3g}."
        )
    if gap := findings.threshold_gap:
        return Check(
            "failed",
            "The data are separated within levels, and the deviance is lower by "
            f"{gap:.3g} where the fixed effects and an SD grow without bound.",
        )
    sentences = []
    if certificate is not None:
        gap = optimum.deviance - certificate.lower_bound
        gap_text = format_rounded(max(gap, optimum.deviance_error))
        proof = f"That optimum is proven to be within {gap_text} of the lowest deviance."
        if certificate.is_closed:
            return Check("passed", proof)
        sentences += [f"There is no proof: {certificate.failure_reason}."] + [
            proof
        ] * math.isfinite(gap)
    if findings.starts:
        other_count = len(findings.other_optima)
        found = "no other optimum" if not other_count else "no better optimum"
        sentences.append(
            f"{findings.starts} further start{'s' * (findings.starts > 1)} found {found}."
        )
    return Check("not_checked", " ".join(sentences) or "No proof or further start was requested.")


def check_approximation(findings: Findings) -> Check:
    """Check that the optimum of the criterion is near that of the exact likelihood."""
    model = findings.shared_model
    if model.family.is_linear:
        return Check("passed", "The likelihood is exact.")
    if findings.optimum is None:
        return NO_OPTIMUM
    if findings.trade_offs:
        return Check("not_checked", "The optimum is not unique.")
    method = METHOD_NAMES[model.integration_method]
    if isinstance(model.quadrature, int) and model.quadrature > 1:
        method = f"quadrature with {model.quadrature} points"
    subject, (distance, uncertainty) = method[0].upper() + method[1:], findings.integration_error
    if math.isnan(distance):
        return Check("failed", f"The exact likelihood could not be computed to confirm {method}.")
    if math.isinf(distance):
        return Check("failed", f"{subject} has an optimum here that the exact likelihood lacks.")
    is_accurate = distance <= MAX_INTEGRATION_ERROR
    if is_accurate and distance + uncertainty > 2 * MAX_INTEGRATION_ERROR:
        bound = format_rounded(distance + uncertainty)
        return Check(
            "failed",
            f"The error of {method} could not be shown to be below {bound} standard errors.",
        )
    if is_accurate and uncertainty > max(distance, _MIN_REPORTED_UNCERTAINTY):
        bound = format_rounded(distance + uncertainty)
        return Check(
            "passed", f"{subject} moves the optimum by at most about {bound} standard errors."
        )
    qualifier = "roughly " * (uncertainty > 0 and distance > MAX_INTEGRATION_ERROR)
    text = f"{subject} moves the optimum by {qualifier}{format_distance(distance)} standard errors"
    if abs(distance - MAX_INTEGRATION_ERROR) < uncertainty:
        text += f", give or take {format_rounded(uncertainty)}"
    return Check("passed" if is_accurate else "failed", f"{text}.")


def check_standard_errors(findings: Findings) -> Check:
    """Check that the standard errors at the estimate exist, and are those of the optimum."""
    if findings.optimum is None:
        return NO_OPTIMUM
    if not findings.has_own_standard_errors:
        return Check("not_checked", "The other program's standard errors were not supplied.")
    names = findings.shared_model.design.fixed_names
    if not names:
        return Check("not_checked", "The model has no fixed effects.")
    variances = findings.estimate.fixef_covariance.diagonal()
    if not (is_defined := np.isfinite(variances) & (variances > 0)).all():
        name = names[int(is_defined.argmin())]
        return Check("failed", f"The Hessian gives {name} no standard error.")
    optimum, estimate = findings.optimum, findings.estimate
    if optimum is estimate or optimum.evaluation is estimate.evaluation:
        return Check("passed", "They come from the exact curvature at the optimum.")
    changes = np.abs(np.sqrt(variances / findings.optimum.fixef_covariance.diagonal()) - 1)
    index = int(changes.argmax())
    if changes[index] <= MAX_STANDARD_ERROR_CHANGE:
        return Check(
            "passed", f"They are within {max(changes[index], 1e-3):.1%} of those at the optimum."
        )
    return Check(
        "failed", f"That of {names[index]} is {changes[index]:.0%} from its value at the optimum."
    )


def run_checks(findings: Findings) -> dict[str, Check]:
    """Return every check, under the name of its row in `Verdict.checks`."""
    return {
        "optimizer": check_optimizer(findings),
        "global_optimum": check_global_optimum(findings),
        "approximation": check_approximation(findings),
        "standard_errors": check_standard_errors(findings),
    }
