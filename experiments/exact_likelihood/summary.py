"""Summarize the distances of each program's estimates from the exact optimum."""

import re
from collections import Counter
from dataclasses import dataclass
from statistics import median
from typing import Any

from experiments.exact_likelihood.fitters import FitRecord
from experiments.exact_likelihood.reference import Reference

# Distances in standard errors: the target for a fit, and the limit for one that is called ok.
ACCURATE_DISTANCE = 0.3
WRONG_DISTANCE = 1.0
WORST_CASE_COUNT = 5
MAX_MESSAGE_LENGTH = 100


@dataclass(frozen=True)
class Trial:
    """The fits of `simulate_case(design, seed)` by fitter, and the reference's result."""

    design: str
    seed: int
    fits: dict[str, FitRecord]
    reference: Reference
    reference_cpu_seconds: float


def summarize_trials(trials: list[Trial]) -> dict[str, Any]:
    """Return the reference's statuses and accuracy, and a summary for each fitter."""
    errors = [each.reference.refinement_error for each in trials if _has_maximum(each)]
    return {
        "data_sets": len(trials),
        "reference": {
            "statuses": Counter(trial.reference.status for trial in trials),
            "unresolved": [
                {"design": trial.design, "seed": trial.seed}
                for trial in trials
                if trial.reference.status == "unresolved"
            ],
            "worst_refinement_error": max(errors, default=None),
            "cpu_seconds": round(sum(trial.reference_cpu_seconds for trial in trials), 2),
        },
        "fitters": {
            fitter: summarize_fitter([trial for trial in trials if fitter in trial.fits], fitter)
            for fitter in dict.fromkeys(fitter for trial in trials for fitter in trial.fits)
        },
    }


def summarize_fitter(trials: list[Trial], fitter: str) -> dict[str, Any]:
    """Return the accuracy of `fitter`, with data sets that have no finite maximum counted apart.

    An exception, or an estimate whose distance could not be computed, counts as inaccurate. An
    unresolved data set is included, and its distances are lower bounds.
    """
    included = [trial for trial in trials if _has_maximum(trial)]
    excluded = [trial for trial in trials if not _has_maximum(trial)]
    records = [trial.fits[fitter] for trial in included]
    measured = [trial for trial in included if fitter in trial.reference.distances]
    measured.sort(key=lambda trial: trial.reference.distances[fitter], reverse=True)
    distances = [trial.reference.distances[fitter] for trial in measured]
    accurate_count = sum(distance <= ACCURATE_DISTANCE for distance in distances)
    ok_and_wrong = [
        trial
        for trial, distance in zip(measured, distances, strict=True)
        if trial.fits[fitter].ok and distance > WRONG_DISTANCE
    ]
    unmeasured = [trial for trial in included if fitter not in trial.reference.distances]
    exceptions = [trial for trial in unmeasured if trial.fits[fitter].parameters is None]
    ok_without_maximum = [trial for trial in excluded if trial.fits[fitter].ok]

    def describe_cases(selected: list[Trial]) -> list[dict[str, Any]]:
        return [_describe_case(trial, fitter) for trial in selected[:WORST_CASE_COUNT]]

    return {
        "fits": len(included),
        "share_within_0.3": accurate_count / len(included) if included else None,
        "median_distance": median(distances) if distances else None,
        "worst_distance": max(distances, default=None),
        "ok_and_over_1": len(ok_and_wrong),
        "not_ok": sum(not record.ok for record in records),
        "exceptions": len(exceptions),
        "unmeasured": len(unmeasured) - len(exceptions),
        "ok_and_unmeasured": sum(trial.fits[fitter].ok for trial in unmeasured),
        "methods": Counter(record.method for record in records if record.method),
        "messages": Counter(_mask_numbers(text) for each in records for text in each.messages),
        "cpu_seconds": round(sum(trial.fits[fitter].cpu_seconds for trial in trials), 2),
        "worst_cases": describe_cases(measured),
        "ok_and_over_1_cases": describe_cases(ok_and_wrong),
        "unmeasured_or_exception_cases": describe_cases(unmeasured),
        "no_finite_maximum": {
            "fits": len(excluded),
            "ok": len(ok_without_maximum),
            "ok_cases": describe_cases(ok_without_maximum),
            "messages": Counter(
                _mask_numbers(text) for trial in excluded for text in trial.fits[fitter].messages
            ),
        },
    }


def _has_maximum(trial: Trial) -> bool:
    return trial.reference.status in ("finite", "unresolved")


def _describe_case(trial: Trial, fitter: str) -> dict[str, Any]:
    return {
        "design": trial.design,
        "seed": trial.seed,
        "reference": trial.reference.status,
        "distance": trial.reference.distances.get(fitter),
        "ok": trial.fits[fitter].ok,
        "method": trial.fits[fitter].method,
    }


def _mask_numbers(message: str) -> str:
    """Return the start of `message` with # for each number, so that similar messages are equal."""
    return re.sub(r"\b\d[\d.e+-]*", "#", " ".join(message.split()))[:MAX_MESSAGE_LENGTH]
