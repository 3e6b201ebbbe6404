import numpy as np
import pytest
from scipy import stats

from convlab.study import thresholds
from convlab.study.rates import ClusteredSample


def test_roc_summaries_match_brute_force():
    rng = np.random.default_rng(1)
    bad = rng.random(300) < 0.3
    score = np.round(rng.normal(bad), 1)
    score[:5] = np.inf
    curve = thresholds.compute_roc_curve(score, bad)
    wins = stats.mannwhitneyu(score[bad], score[~bad]).statistic
    assert thresholds.compute_auc(curve) == pytest.approx(wins / (bad.sum() * (~bad).sum()))
    errors = [((score >= cut) != bad).sum() for cut in score]
    assert thresholds.count_min_errors(curve) == min(*errors, bad.sum())


def test_miss_rate_on_new_fits_is_nominal():
    rng = np.random.default_rng(2)
    bad, misses = np.arange(2039) < 39, []
    for _ in range(1500):
        threshold = thresholds.select_threshold(
            rng.normal(size=2039), np.ones(2039), bad, 0.1, scale_by_size=False
        )
        misses.append(stats.norm.cdf(threshold.value))
    assert np.mean(misses) == pytest.approx(0.1, abs=0.005)


@pytest.mark.parametrize(
    "scores", [(1e-6, 1e-2), (-3, -1), (-1, 2), (0, 5), (1, np.inf), (1, 1 + 2e-16)]
)
def test_threshold_separates_good_and_bad_scores(scores):
    score, bad = np.repeat(scores, 19).astype(float), np.arange(38) >= 19
    threshold = thresholds.select_threshold(score, np.ones(38), bad, 0.05, scale_by_size=False)
    assert (threshold.compute_flags(score, np.ones(38)) == bad).all()


def estimate_proportion(events, data_set):
    clusters = ClusteredSample(data_set, np.zeros(len(events), int))
    return [
        values[0] for values in clusters.estimate_proportion(events, np.ones(len(events), bool))
    ]


@pytest.mark.parametrize("count", [0, 1, 17, 40])
@pytest.mark.parametrize("copies", [1, 5])
def test_interval_is_clopper_pearson_on_clusters(count, copies):
    events, data_set = np.arange(40) < count, np.arange(40)
    exact = stats.binomtest(count, 40).proportion_ci()
    actual = estimate_proportion(events.repeat(copies), data_set.repeat(copies))
    assert actual == pytest.approx([count / 40, exact.low, exact.high])


def test_interval_covers_with_correlated_fits():
    rng = np.random.default_rng(3)
    data_set, covered = np.arange(40).repeat(5), 0
    for _ in range(400):
        _, low, high = estimate_proportion(
            rng.random(200) < rng.beta(0.2, 0.8, 40)[data_set], data_set
        )
        covered += low <= 0.2 <= high
    assert 0.93 <= covered / 400 < 1


def test_min_error_threshold_matches_expected_value():
    score, bad = np.array([1.0, 2, 3, 4, 9, 20]), np.array([0, 1, 0, 0, 1, 1], bool)
    assert thresholds.find_min_error_threshold(
        thresholds.compute_roc_curve(score, bad)
    ) == pytest.approx(6)
    assert np.isnan(
        thresholds.find_min_error_threshold(thresholds.compute_roc_curve(score, score == 1))
    )
