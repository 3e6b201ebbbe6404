"""Error rates of warning rules, with confidence intervals for fits clustered by data set."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from convlab.arrays import Indices, Mask, Vector
from convlab.study.outcomes import GroundTruth, is_fit_failure

_COLUMNS = (
    *("fits", "failed", "undefined", "bad", "caught", "missed", "good", "false_alarms"),
    *(f"{rate}_{suffix}" for rate in ("miss", "false_alarm") for suffix in ("rate", "low", "high")),
)


def compute_error_rates(
    fits: pd.DataFrame, truth: GroundTruth, flags: pd.DataFrame, by: Sequence[str] = ()
) -> pd.DataFrame:
    """Return the misses and false alarms of each rule in `flags`, grouped by the columns `by`.

    Every fit is counted once, as `failed`, `bad`, `good` or `undefined`. A fit is undefined if its
    error in `truth` is, or if the rule was not applied to it.
    """
    group_indices = fits.groupby(list(by) or np.zeros(len(fits)), dropna=False).ngroup().to_numpy()
    first_rows = np.unique(group_indices, return_index=True)[1]
    labels = {name: fits[name].to_numpy()[first_rows] for name in by}
    clusters = ClusteredSample(fits["cluster"].to_numpy(), group_indices)
    failed = is_fit_failure(fits).to_numpy()
    is_bad, is_good = truth.bad.to_numpy(), truth.good.to_numpy()
    tables = []
    for rule, column in flags.items():
        flagged, passed = column.to_numpy() == 1, column.to_numpy() == 0
        bad, good = is_bad & (flagged | passed), is_good & (flagged | passed)
        masks = [np.ones_like(bad), failed, ~(failed | bad | good)]
        masks += [bad, bad & flagged, bad & passed, good, good & flagged]
        values = [
            *(np.bincount(group_indices, mask).astype(int) for mask in masks),
            *clusters.estimate_proportion(bad & passed, bad),
            *clusters.estimate_proportion(good & flagged, good),
        ]
        columns = dict(zip(_COLUMNS, values, strict=True))
        tables.append(pd.DataFrame({"rule": rule, **labels, **columns}))
    if not tables:
        return pd.DataFrame(columns=["rule", *by, *_COLUMNS])
    return pd.concat(tables, ignore_index=True)


class ClusteredSample:
    """Fits in groups numbered from 0. Within a group, the fits of one data set form a cluster."""

    def __init__(self, data_set_indices: Indices, group_indices: Indices) -> None:
        keys = group_indices * (data_set_indices.max() + 1) + data_set_indices
        _, first_rows, self._fit_clusters = np.unique(keys, return_index=True, return_inverse=True)
        self._cluster_groups = group_indices[first_rows]

    def estimate_proportion(self, events: Mask, trials: Mask) -> tuple[Vector, Vector, Vector]:
        """Return each group's proportion p of `trials` that are `events`, and its 95% limits.

        The interval is Korn and Graubard's: Clopper–Pearson at the effective number of trials
        p(1 − p)/v, where v = m/(m − 1) Σ(eventsᵢ − p trialsᵢ)² / (Σ trialsᵢ)² over m clusters.
        That number is clipped to between m and the number of trials, and is m if p is 0 or 1.
        """
        groups = self._cluster_groups
        cluster_events = np.bincount(self._fit_clusters, events)
        cluster_trials = np.bincount(self._fit_clusters, trials)
        trial_count = np.bincount(groups, cluster_trials)
        cluster_count = np.bincount(groups, cluster_trials > 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            rate = np.bincount(groups, cluster_events) / trial_count
            squares = np.bincount(groups, (cluster_events - rate[groups] * cluster_trials) ** 2)
            variance = cluster_count / (cluster_count - 1) * squares / trial_count**2
            effective_count = np.fmax(rate * (1 - rate) / variance, cluster_count)
            effective_count = np.minimum(effective_count, trial_count)
        successes, failures = rate * effective_count, (1 - rate) * effective_count
        lower = np.where(successes == 0, 0.0, betaincinv(successes, failures + 1, 0.025))
        upper = np.where(failures == 0, 1.0, betaincinv(successes + 1, failures, 0.975))
        return rate, lower, upper
