"""A study's overview, its own findings, and tests of the conclusions of the 2014 study."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from convlab.study import thresholds
from convlab.study.faults import RETRYABLE_OUTCOMES
from convlab.study.observations import Observation, observe_convergence, observe_inference
from convlab.study.outcomes import (
    GRADIENTS,
    STATISTICS,
    GroundTruth,
    apply_published_rules,
    get_condition_names,
    has_columns,
    is_fit_failure,
)
from convlab.study.performance import compute_performance, has_estimates
from convlab.study.rates import ClusteredSample
from convlab.study.summaries import (
    EIGENVALUE_TOLERANCE,
    is_eigenvalue_accurate,
    list_setting_columns,
)

SMALL_ROW_COUNT, LARGE_ROW_COUNT = 10_000, 100_000
"""Small data sets have fewer rows than the first, and large ones at least the second."""
MAX_ERROR_RATE = 0.05
"""The largest error rate at which a rule or a method counts as reliable."""
_MIN_FIT_COUNT = thresholds.compute_min_bad_count(MAX_ERROR_RATE)
"""With fewer fits, an event at `MAX_ERROR_RATE` is expected less than once."""
_INCONCLUSIVE_TEXT = " That is too few to tell."
_SCALED_GRADIENT_TOLERANCE = 0.01
"""The tolerance that the 2014 study proposed."""
_EQUIVALENCE_MARGIN = 0.25
"""A claim of an increase is rejected only if an increase of this size is excluded."""
type _ClaimResult = tuple[bool | None, str, dict[str, Any]]
"""The `holds`, `evidence` and `numbers` of a `Conclusion`."""


@dataclass(frozen=True)
class Conclusion:
    """A published claim, tested for one setting. `holds` is None if it is inconclusive."""

    key: str
    claim: str
    model: str
    arithmetic: str
    holds: bool | None
    evidence: str
    numbers: dict[str, Any]
    conditions: dict[str, Any]


@dataclass(frozen=True)
class Findings:
    """A study's `overview`, the `counts` that it quotes, and what else its fits show."""

    overview: list[str]
    counts: dict[str, Any]
    conclusions: list[Conclusion]
    observations: list[Observation]


def compute_findings(
    fits: pd.DataFrame, truth: GroundTruth, performance: pd.DataFrame | None = None
) -> Findings:
    """Summarize `fits`, from `read_fits`, with `truth` labelling each fit as good or bad.

    The claims concern the effect of size, so they are tested only for a setting with both small
    and large data sets. Fits lost to a fault of the environment are not evidence. `performance` is
    the table of `compute_performance`, if it is known already.
    """
    labeled_fits = fits.assign(bad=truth.bad, good=truth.good)
    results = labeled_fits[~labeled_fits["outcome"].isin(RETRYABLE_OUTCOMES)]
    condition_names = get_condition_names(fits)
    conclusions = [
        Conclusion(
            key,
            claim,
            str(model),
            str(arithmetic),
            *evaluate_claim(subset),
            dict(zip(condition_names, levels, strict=True)),
        )
        for (model, *levels, arithmetic), subset in results.groupby(
            list_setting_columns(fits), sort=False
        )
        if (subset["rows"] < SMALL_ROW_COUNT).any() and (subset["rows"] >= LARGE_ROW_COUNT).any()
        if not subset["failed"].all()
        for key, (claim, evaluate_claim) in _CLAIMS.items()
    ]
    observations = list(observe_convergence(fits, truth))
    if has_estimates(fits):
        performance = compute_performance(fits) if performance is None else performance
        observations += observe_inference(fits, performance)
    return Findings(*_build_overview(labeled_fits, truth), conclusions, observations)


def _build_overview(fits: pd.DataFrame, truth: GroundTruth) -> tuple[list[str], dict[str, Any]]:
    counts: dict[str, Any] = truth.count_fits(fits)
    counts["failures"] = fits.loc[is_fit_failure(fits), "outcome"].value_counts().to_dict()
    fault_count = int(fits["outcome"].isin(RETRYABLE_OUTCOMES).sum())
    sentences = []
    if counts["failed"]:
        failure_text = _format_counts(counts["failures"])
        sentences.append(f"{counts['failed']:,} of {len(fits):,} fits failed ({failure_text}).")
    if fault_count:
        sentences.append(
            f"{fault_count:,} of {len(fits):,} fits have no result because of a fault of the "
            "environment or of convlab. Run the study again to retry them."
        )
    text = " ".join(sentences) or f"All {len(fits):,} fits returned an estimate."
    if fits["failed"].all():
        return [text], counts
    counts["bad_by_optimizer"] = fits.loc[fits["bad"], "optimizer"].value_counts().to_dict()
    text += f" A fit is bad if {truth}, and that is so for {counts['bad'] or 'none'}"
    text += f" ({_format_counts(counts['bad_by_optimizer'])})." if counts["bad"] else "."
    if counts["undefined"]:
        text += f" For {counts['undefined']:,} that error is undefined."
    lines = [text]
    if has_columns(fits, "status"):
        counts["verdicts"] = fits["status"].value_counts().to_dict()
        lines.append(
            f"The verdicts, which go by standard errors: {_format_counts(counts['verdicts'])}."
        )
        if has_columns(fits, "claims_success"):
            is_unconverged = fits["status"] == "not_converged"
            counts["silent"] = int(fits.loc[is_unconverged, "claims_success"].eq(True).sum())
            if is_unconverged.any():
                lines[-1] += f" The optimizer claimed success in {counts['silent']:,} of the fits"
                lines[-1] += " that had not converged."
    return lines, counts


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}".strip() for name, count in counts.items())


def _describe_optimizers(fits: pd.DataFrame, is_selected: pd.Series, subject: str) -> str:
    """Return a sentence that counts the selected `fits` by optimizer, or "" if there are none."""
    counts = fits.loc[is_selected[fits.index], "optimizer"].value_counts().drop("", errors="ignore")
    if len(counts) == 1:
        return f" {subject} are all by {counts.index[0]}."
    return f" {subject} are by {_format_counts(counts.to_dict())}." if len(counts) else ""


@dataclass(frozen=True)
class _Proportion:
    """`count` events in `of` fits, with 95% limits. The field names are keys in findings.json."""

    count: int
    of: int
    low: float
    high: float

    @classmethod
    def from_events(cls, fits: pd.DataFrame, event: pd.Series) -> _Proportion:
        if fits.empty:
            return cls(0, 0, 0.0, 1.0)
        events = event[fits.index].to_numpy()
        clusters = ClusteredSample(fits["cluster"].to_numpy(), np.zeros(len(fits), int))
        _, low, high = clusters.estimate_proportion(events, np.ones_like(events))
        return cls(int(events.sum()), len(fits), float(low[0]), float(high[0]))

    @property
    def is_rare(self) -> bool:
        return self.count <= MAX_ERROR_RATE * self.of

    def __str__(self) -> str:
        return f"{self.count:,} of {self.of:,}"


def _test_increase_with_size(fits: pd.DataFrame, event: pd.Series, prefix: str) -> _ClaimResult:
    """Test whether `event` is more frequent in large data sets, by disjoint 95% intervals.

    With overlapping intervals, the test is inconclusive if the proportion in large data sets is
    higher and not rare, or if its upper limit exceeds the other by `_EQUIVALENCE_MARGIN`.
    """
    small = _Proportion.from_events(fits[fits["rows"] < SMALL_ROW_COUNT], event)
    large = _Proportion.from_events(fits[fits["rows"] >= LARGE_ROW_COUNT], event)
    text = (
        f"{prefix} {large} with {LARGE_ROW_COUNT:,} rows or more, and {small} with fewer than "
        f"{SMALL_ROW_COUNT:,}."
    )
    is_large = fits["rows"] >= LARGE_ROW_COUNT
    text += _describe_optimizers(fits[is_large], event, "Those in the large data")
    holds: bool | None = bool(large.low > small.high)
    is_higher = not large.is_rare and large.count * small.of > small.count * large.of
    if not holds and (
        is_higher
        or not large.of
        or not small.of
        or large.high > small.count / small.of + _EQUIVALENCE_MARGIN
    ):
        holds, text = None, text + _INCONCLUSIVE_TEXT
    return holds, text, {"small": small, "large": large}


def _test_threshold_strictness(fits: pd.DataFrame) -> _ClaimResult:
    flags = apply_published_rules(fits)
    if "2014 rule" not in flags:
        return None, "The table lacks the 2014 rule's statistics.", {}
    return _test_increase_with_size(
        fits[fits["good"]], flags["2014 rule"] == 1, "Of good fits, the 2014 rule flags"
    )


def _is_nlminb(fits: pd.DataFrame) -> pd.Series:
    return fits["optimizer"].str.contains("nlminb", case=False)


def _test_nlminb_failures(fits: pd.DataFrame) -> _ClaimResult:
    if not _is_nlminb(fits).any():
        return None, "No such optimizer ran.", {}
    is_wrong = fits["bad"] | fits["failed"]
    holds, text, numbers = _test_increase_with_size(
        fits[_is_nlminb(fits)], is_wrong, "Its fits are bad or fail in"
    )
    others = _Proportion.from_events(
        fits[~_is_nlminb(fits) & (fits["rows"] >= LARGE_ROW_COUNT)], is_wrong
    )
    text += f" For the other optimizers it is {others} in the large data." if others.of else ""
    return holds, text, numbers | {"others_large": others}


def _test_scaled_tolerance(fits: pd.DataFrame) -> _ClaimResult:
    others = fits[~_is_nlminb(fits) & (fits["bad"] | fits["good"])]
    if not has_columns(others, "max_scaled_gradient"):
        return None, "There are no scaled gradients from other optimizers.", {}
    passed = others["max_scaled_gradient"] <= _SCALED_GRADIENT_TOLERANCE
    alarms = _Proportion.from_events(others[others["good"]], ~passed)
    missed = _Proportion.from_events(others[others["bad"]], passed)
    text = f"Among the other optimizers, that tolerance flags {alarms} good fits"
    text += f" and misses {missed} bad ones." if missed.of else ", and there is no bad one to miss."
    text += _describe_optimizers(others, others["good"] & ~passed, "The false alarms")
    text += _describe_optimizers(others, others["bad"] & passed, "The misses")
    numbers = {"false_alarms": alarms, "missed": missed}
    if (large_count := (others["rows"] >= LARGE_ROW_COUNT).sum()) < _MIN_FIT_COUNT:
        return (
            None,
            f"{text} Large data sets give {large_count} of them.{_INCONCLUSIVE_TEXT}",
            numbers,
        )
    if not alarms.is_rare or missed.low > MAX_ERROR_RATE:
        return False, text, numbers
    if min(alarms.of, missed.of) < _MIN_FIT_COUNT:
        return None, f"{text} The claim takes {_MIN_FIT_COUNT} fits of each kind to test.", numbers
    return missed.is_rare, text, numbers


def _test_richardson_benefit(fits: pd.DataFrame) -> _ClaimResult:
    large = fits[(fits["rows"] >= LARGE_ROW_COUNT) & ~fits["failed"]]
    eigenvalue_columns = ("min_eig_fd", "min_eig_richardson", "min_eig_exact")
    if not has_columns(large, *eigenvalue_columns, "seconds_fit", "seconds_richardson"):
        return None, "The table lacks the eigenvalues or their timings.", {}
    fd_errors, richardson_errors = (
        _Proportion.from_events(large, ~is_eigenvalue_accurate(large, method))
        for method in ("fd", "richardson")
    )
    time_ratio = float((large["seconds_richardson"] / large["seconds_fit"]).median())
    text = (
        f"With {LARGE_ROW_COUNT:,} rows or more, the smallest eigenvalue is off by over "
        f"{EIGENVALUE_TOLERANCE:.0%} in {fd_errors} fits by finite differences and in "
        f"{richardson_errors} by Richardson extrapolation, which takes a median {time_ratio:.0%} "
        "of the fit's time."
    )
    text += " That more than doubles the cost." if time_ratio > 1 else ""
    numbers = {
        "fd_wrong": fd_errors,
        "richardson_wrong": richardson_errors,
        "time_ratio": time_ratio,
    }
    if len(large) < _MIN_FIT_COUNT:
        return None, text + _INCONCLUSIVE_TEXT, numbers
    return richardson_errors.is_rare and not fd_errors.is_rare and time_ratio <= 1, text, numbers


def _find_misjudged_fits(statistic: pd.Series, is_bad: np.ndarray) -> pd.Series:
    """Return which fits are misses or false alarms at the threshold that has the fewest of them."""
    scores = thresholds.convert_to_scores(statistic)
    curve = thresholds.compute_roc_curve(scores, is_bad)
    threshold = curve["threshold"].iloc[(curve["false_alarms"] - curve["caught"]).argmin()]
    return pd.Series((scores >= threshold) != is_bad, statistic.index)  # NaN flags no fit


def _test_gradient_separability(fits: pd.DataFrame) -> _ClaimResult:
    labeled_fits = fits[fits["bad"] | fits["good"]]
    if not any(has_columns(labeled_fits, name) for name in GRADIENTS):
        return None, "The table lacks the gradients.", {}
    if labeled_fits["bad"].nunique() < 2:
        kind = "bad" if labeled_fits["bad"].any() else "good"
        return None, f"All {len(labeled_fits):,} fits are {kind}, so none need separating.", {}
    bad = labeled_fits["bad"].to_numpy()
    misjudged = {
        name: _find_misjudged_fits(labeled_fits[name], bad)
        for name in (*GRADIENTS, "newton_decrement", "exact_step", "one_step_distance")
        if has_columns(labeled_fits, name)
        if name in GRADIENTS or labeled_fits[name].notna().all()
    }
    error_counts = {name: int(mask.sum()) for name, mask in misjudged.items()}
    count_text = ", ".join(
        f"{STATISTICS[name].lower()} {count:,}" for name, count in error_counts.items()
    )
    text = (
        f"Of {len(labeled_fits):,} fits, {bad.sum():,} of them bad, the threshold that is best in "
        f"hindsight misjudges: {count_text.replace('newton', 'Newton')}."
    )
    text += _describe_optimizers(labeled_fits, labeled_fits["bad"], "The bad fits")
    best = min((name for name in GRADIENTS if name in misjudged), key=error_counts.__getitem__)
    subject = f"The errors of the {STATISTICS[best].lower()}"
    text += _describe_optimizers(labeled_fits, misjudged[best], subject)
    holds: bool | None = all(error_counts.get(name, 1) > 0 for name in GRADIENTS)
    if not holds and bad.sum() < _MIN_FIT_COUNT:
        holds, text = None, text + " So few bad fits can be separated by chance."
    return (
        holds,
        text,
        {"fits": len(labeled_fits), "bad": int(bad.sum()), "misjudged": error_counts},
    )


_CLAIMS: dict[str, tuple[str, Callable[[pd.DataFrame], _ClaimResult]]] = {
    "too_strict": ("The thresholds are too strict for large data", _test_threshold_strictness),
    "nlminb": ("nlminb-like fits go wrong at large sizes", _test_nlminb_failures),
    "tolerance": ("Without them a scaled tolerance of 0.01 would do", _test_scaled_tolerance),
    "richardson": ("Richardson is worth its share of the fit time", _test_richardson_benefit),
    "no_threshold": ("No gradient threshold separates the bad fits", _test_gradient_separability),
}
