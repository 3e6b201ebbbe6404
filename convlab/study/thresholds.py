"""Threshold selection and ROC analysis for a score that is high for suspect fits."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from convlab.arrays import Indices, Mask, Vector

_CANDIDATE_POWERS = sorted(np.arange(-20, 21) / 10, key=abs)
"""The exponents of the row count, in an order that resolves ties towards zero."""
_ROUNDING_MARGIN = 1e-9
"""Prevents rounding error in an integer-valued expression from changing its floor or ceiling."""


@dataclass(frozen=True)
class Threshold:
    """The rule that flags a fit whose score exceeds `value` × row count^`power`."""

    value: float
    power: float = 0.0

    def compute_flags(self, scores: Vector, row_counts: Vector) -> Mask:
        return scores / row_counts**self.power > self.value


def compute_min_bad_count(miss_rate: float) -> int:
    """Return ⌈1/`miss_rate` − 1⌉, the fewest bad fits from which a threshold attains that rate."""
    return math.ceil(1 / miss_rate - 1 - _ROUNDING_MARGIN)


def select_threshold(
    scores: Vector, row_counts: Vector, is_bad: Mask, miss_rate: float, scale_by_size: bool
) -> Threshold:
    """Return the split-conformal threshold whose expected miss rate is at most α = `miss_rate`.

    By exchangeability, a new bad fit scores below the k-th lowest of m bad fits with probability
    k/(m + 1), so k = ⌊α(m + 1)⌋. The threshold lies midway between that score and the next lower
    score of a good fit. With `scale_by_size`, the power of `row_counts` minimizes false alarms.
    """
    rank = math.floor(miss_rate * (is_bad.sum() + 1) + _ROUNDING_MARGIN) - 1
    sizes, size_indices = np.unique(row_counts, return_inverse=True)
    bad_scores, bad_size_indices = scores[is_bad], size_indices[is_bad]
    good_scores, good_size_indices = scores[~is_bad], size_indices[~is_bad]

    def evaluate_power(power: float) -> tuple[int, Threshold]:
        scale = sizes**power
        upper = np.partition(bad_scores / scale[bad_size_indices], rank)[rank]
        scaled_good_scores = good_scores / scale[good_size_indices]
        passing_scores = scaled_good_scores[scaled_good_scores < upper]
        value = _compute_midpoint(passing_scores.max(initial=-np.inf), upper)
        return len(good_scores) - len(passing_scores), Threshold(value, float(power))

    candidates = map(evaluate_power, _CANDIDATE_POWERS if scale_by_size else [0.0])
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _compute_midpoint(lower: float, upper: float) -> float:
    """Return a value in [lower, upper): the geometric mean if defined, as scores span decades."""
    max_value = math.nextafter(upper, -math.inf)
    if math.isinf(lower) or math.isinf(upper):
        return max_value if math.isinf(lower) else float(lower)
    if lower > 0 or upper < 0:
        return min(math.copysign(math.sqrt(abs(lower)) * math.sqrt(abs(upper)), upper), max_value)
    return min(float(lower + upper) / 2, max_value)


def compute_held_out_flags(
    scores: Vector,
    row_counts: Vector,
    is_bad: Mask,
    folds: Indices,
    miss_rate: float,
    scale_by_size: bool,
) -> Mask:
    """Cross-validate `select_threshold`: flag each fit by the threshold from the other `folds`."""
    flags = np.zeros(len(scores), bool)
    for fold in np.unique(folds):
        test, train = folds == fold, folds != fold
        threshold = select_threshold(
            scores[train], row_counts[train], is_bad[train], miss_rate, scale_by_size
        )
        flags[test] = threshold.compute_flags(scores[test], row_counts[test])
    return flags


def compute_roc_curve(scores: Vector, is_bad: Mask) -> pd.DataFrame:
    """Return the counts `caught` and `false_alarms` when scores ≥ each `threshold` are flagged.

    The first row flags nothing, and its threshold is NaN.
    """
    values, value_indices = np.unique(-scores, return_inverse=True)
    caught, false_alarms = (
        np.r_[0, np.bincount(value_indices[mask], minlength=len(values)).cumsum()]
        for mask in (is_bad, ~is_bad)
    )
    return pd.DataFrame(
        {"threshold": np.r_[np.nan, -values], "caught": caught, "false_alarms": false_alarms}
    )


def compute_auc(curve: pd.DataFrame) -> float:
    """Return the area under `curve`: P(a bad fit outscores a good one), with ties counting half."""
    caught, false_alarms = curve["caught"].to_numpy(), curve["false_alarms"].to_numpy()
    return float(np.trapezoid(caught, false_alarms) / (caught[-1] * false_alarms[-1]))


def count_min_errors(curve: pd.DataFrame) -> int:
    """Return the minimum of misses plus false alarms over the ROC `curve`."""
    return int((curve["caught"].max() - curve["caught"] + curve["false_alarms"]).min())


def find_min_error_threshold(curve: pd.DataFrame) -> float:
    """Return the threshold that attains `count_min_errors`; NaN if it flags no fit or every fit."""
    index = int(np.argmin(curve["false_alarms"] - curve["caught"]))
    if not 0 < index < len(curve) - 1:
        return math.nan
    scores = curve["threshold"].to_numpy()
    return _compute_midpoint(scores[index + 1], scores[index])


def convert_to_scores(statistic: pd.Series) -> Vector:
    """Return `statistic` as an array in which a missing value is infinite, so always flagged."""
    return statistic.fillna(np.inf).to_numpy(float)
