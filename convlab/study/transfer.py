"""How well thresholds transfer to a model, a study or a condition that was left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from convlab.study.cross_validation import CalibratedRule, StatisticSample
from convlab.study.outcomes import GroundTruth
from convlab.study.rates import compute_error_rates


@dataclass(frozen=True, eq=False, repr=False)
class Transfer:
    """Error rates when the fits with each value of a column get a threshold from all other fits.

    If those others have too few bad fits for a threshold, the fits left out count as `undefined`.
    """

    rates: pd.DataFrame
    """A row for each rule and `left_out` value: the `threshold` and `power`, counts and rates."""
    totals: pd.DataFrame
    """A row for each rule: the counts and rates over all values."""

    def to_dict(self) -> dict[str, Any]:
        """Return both tables as lists of rows."""
        tables = {"rates": self.rates, "totals": self.totals}
        return {name: table.reset_index().to_dict("records") for name, table in tables.items()}


def evaluate_transfer(
    samples: Sequence[StatisticSample], fits: pd.DataFrame, truth: GroundTruth, column: str
) -> Transfer:
    """Leave out each value of `column` in turn, for the statistic of each of `samples`."""
    flags, rows = pd.DataFrame(index=fits.index), []
    for sample in samples:
        for value, rule, left_out_flags in sample.validate_across(column):
            if rule.rule not in flags:
                flags[rule.rule] = np.nan
            flags.loc[left_out_flags.index, rule.rule] = left_out_flags
            rows.append((value, *rule))
    keys = ["rule", "left_out"]
    rules = pd.DataFrame(rows, columns=["left_out", *CalibratedRule._fields])
    rates = compute_error_rates(fits.assign(left_out=fits[column]), truth, flags, ["left_out"])
    rates = rules[[*keys, "flag_when", "threshold", "power"]].merge(rates, "right", keys)
    totals = compute_error_rates(fits, truth, flags)
    return Transfer(rates.set_index(keys), totals.set_index("rule"))
