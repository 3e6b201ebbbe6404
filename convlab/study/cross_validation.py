"""Thresholds for one statistic, tested on replicates or on whole models that were left out."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from convlab.arrays import Indices, Mask
from convlab.study import thresholds
from convlab.study.outcomes import STATISTICS
from convlab.study.thresholds import Threshold

MAX_FOLDS = 20


def is_flagged_below_threshold(statistic: str) -> bool:
    """Return whether low values of `statistic` indicate a bad fit, as they do for eigenvalues."""
    return statistic.startswith("min_eig")


def assign_folds(fits: pd.DataFrame) -> Indices:
    """Return the fold of each of `fits`. A fold consists of whole replicates."""
    return pd.factorize(fits["rep"], sort=True)[0] % MAX_FOLDS


def describe_shortfall(is_bad: Mask, folds: Indices, miss_rate: float) -> str | None:
    """Return the reason why no threshold can be cross-validated, or None if one can."""
    required_count = thresholds.compute_min_bad_count(miss_rate)
    bad_count = int(is_bad.sum())
    training_count = bad_count - np.bincount(folds[is_bad]).max(initial=0)
    if bad_count >= required_count and len(np.unique(folds)) < 2:
        return "There is only one replicate, so none can be held out to test a threshold."
    if training_count < required_count:
        message = (
            f"Too few bad fits to calibrate. A miss rate of {100 * miss_rate:.3g}% takes "
            f"{required_count}, and there {'is' if bad_count == 1 else 'are'} {bad_count}"
        )
        if bad_count >= required_count:
            message += f", or {training_count} once some are held out"
        message += ". Add replicates, or lower the tolerance"
        if training_count:
            min_miss_rate = math.ceil(100 / (training_count + 1)) / 100
            message += f", or allow a miss rate of {min_miss_rate:g}"
        return message + "."
    if is_bad.all():
        return "There are no good fits, so the false alarm rate cannot be estimated."
    return None


class CalibratedRule(NamedTuple):
    """A row of `Calibration.thresholds`."""

    rule: str
    statistic: str
    by_size: bool
    flag_when: str
    threshold: float
    power: float


class StatisticSample:
    """The `values` of the statistic `name` on `fits`, each of which is known to be good or bad."""

    def __init__(
        self, name: str, values: pd.Series, fits: pd.DataFrame, is_bad: pd.Series, miss_rate: float
    ) -> None:
        self.name, self.fits, self.miss_rate = name, fits, miss_rate
        self.is_bad, self.folds = is_bad[fits.index].to_numpy(), assign_folds(fits)
        self.row_counts = fits["rows"].fillna(1.0).to_numpy()
        self.sign = -1 if is_flagged_below_threshold(name) else 1
        self.scores = thresholds.convert_to_scores(self.sign * values[fits.index])
        self.shortfall = describe_shortfall(self.is_bad, self.folds, miss_rate)
        has_several_sizes = fits["rows"].notna().all() and fits["log10size"].nunique() > 1
        self._size_scalings = (False, True) if has_several_sizes else (False,)

    def cross_validate(self) -> Iterator[tuple[CalibratedRule, pd.Series]]:
        """Yield each rule selected on all fits, and each fit's flag with its fold held out."""
        data = self.scores, self.row_counts, self.is_bad
        for by_size in () if self.shortfall else self._size_scalings:
            threshold = thresholds.select_threshold(*data, self.miss_rate, by_size)
            flags = thresholds.compute_held_out_flags(*data, self.folds, self.miss_rate, by_size)
            yield self._describe_rule(threshold, by_size), pd.Series(flags, self.fits.index, float)

    def validate_across(self, column: str) -> Iterator[tuple[Hashable, CalibratedRule, pd.Series]]:
        """Yield each value of `column`, a rule selected without its fits, and those fits' flags.

        A value is omitted if the other fits include too few bad ones, or no good one.
        """
        required_count = thresholds.compute_min_bad_count(self.miss_rate)
        codes, values = pd.factorize(self.fits[column], use_na_sentinel=False)
        for code, value in enumerate(values):
            test, train = codes == code, codes != code
            if not required_count <= self.is_bad[train].sum() < train.sum():
                continue
            data = self.scores[train], self.row_counts[train], self.is_bad[train]
            for by_size in self._size_scalings:
                threshold = thresholds.select_threshold(*data, self.miss_rate, by_size)
                flags = threshold.compute_flags(self.scores[test], self.row_counts[test])
                rule = self._describe_rule(threshold, by_size)
                yield value, rule, pd.Series(flags, self.fits.index[test], float)

    def compute_roc_curve(self) -> tuple[pd.DataFrame, tuple[str, float, int, float]]:
        """Return the ROC curve and a row of `Calibration.separation`. Both classes must occur."""
        curve = thresholds.compute_roc_curve(self.scores, self.is_bad)
        best_threshold = self.sign * thresholds.find_min_error_threshold(curve)
        auc, error_count = thresholds.compute_auc(curve), thresholds.count_min_errors(curve)
        curve = curve.assign(threshold=self.sign * curve["threshold"], statistic=self.name)
        return curve, (self.name, auc, error_count, best_threshold)

    def _describe_rule(self, threshold: Threshold, by_size: bool) -> CalibratedRule:
        rule = STATISTICS.get(self.name, self.name) + (", by size" if by_size else "")
        side, value = "above" if self.sign > 0 else "below", self.sign * threshold.value
        return CalibratedRule(rule, self.name, by_size, side, value, threshold.power)
