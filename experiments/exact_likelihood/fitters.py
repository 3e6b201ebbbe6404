"""Fit a case with convlab, lme4 or glmmTMB, and record the results in one form."""

import json
import subprocess
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import convlab
from experiments.exact_likelihood.designs import FIXED_EFFECT_NAMES, Case, Parameters


@dataclass(frozen=True)
class FitRecord:
    """One program's result for one data set.

    Attributes
    ----------
    parameters
        The estimates, or None if the program raised an exception.
    ok
        convlab's `verdict.ok`. For an R package, whether it emitted no warning.
    method
        The integration method.
    messages
        The exception, the R warnings, or the status and failed checks of a verdict that is not ok.
    cpu_seconds
        The time to fit and to reach the verdict.
    """

    parameters: Parameters | None
    ok: bool
    method: str | None
    messages: list[str]
    cpu_seconds: float


def fit_case(case: Case, **options: Any) -> convlab.Fit:
    """Return convlab's fit of `case`, passing `options` to `convlab.fit`."""
    return convlab.fit(case.formula, case.data, family=case.family, link=case.link, **options)


def record_convlab_fit(case: Case, **options: Any) -> FitRecord:
    """Fit `case` with `options`. An exception is recorded as a result of the experiment."""
    start_time = time.process_time()
    try:
        with warnings.catch_warnings(action="ignore", category=convlab.ConvergenceWarning):
            fit = fit_case(case, **options)
            ok = bool(fit.verdict.ok)
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        return FitRecord(None, False, None, [message], time.process_time() - start_time)
    cpu_seconds = time.process_time() - start_time
    parameters = Parameters(
        fit.fixef[FIXED_EFFECT_NAMES].to_numpy(),
        {matrix.index.name: matrix.to_numpy() for matrix in fit.covariances},
        fit.dispersion,
    )
    messages = [] if ok else [f"status: {fit.verdict.status}"]
    checks = fit.verdict.checks
    messages += [f"failed: {name}" for name in checks.index[checks["result"] == "failed"]]
    return FitRecord(parameters, ok, fit.integration_method, messages, cpu_seconds)


def record_r_fits(cases: list[Case]) -> tuple[dict[str, str], list[dict[str, FitRecord]]]:
    """Fit `cases` in one R process. Return the package versions, and the records by package."""
    jobs = [
        {
            "formula": case.formula,
            "family": case.family,
            "link": case.link,
            "data": case.data.to_dict("list"),
        }
        for case in cases
    ]
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "jobs.json"), Path(directory, "fits.json")
        input_path.write_text(json.dumps(jobs), encoding="utf-8")
        script_path = Path(__file__).with_name("fit.R")
        subprocess.run(["Rscript", script_path, input_path, output_path], check=True)
        output = json.loads(output_path.read_text(encoding="utf-8"))
    records = [
        {package: _parse_r_fit(result) for package, result in results.items()}
        for results in output["fits"]
    ]
    return output["versions"], records


def _parse_r_fit(result: dict[str, Any]) -> FitRecord:
    parameters = None
    if estimates := result.get("estimates"):
        parameters = Parameters(
            np.array(estimates["fixed_effects"], float),
            {factor: np.array(rows, float) for factor, rows in estimates["covariances"].items()},
            estimates["dispersion"],
        )
    messages = result["messages"]
    return FitRecord(parameters, not messages, None, messages, result["cpu_seconds"])
