import statistics

import numpy as np
import pandas as pd
import pytest

from convlab import ConvlabError
from convlab.study.consensus import consensus_error, select_panel

PUBLISHED_PANEL = ["nlminb", "Nelder_Mead", "bobyqa"]


def compute_reference_errors(fits, members):
    for _, fit in fits.iterrows():
        other_fits = fits[(fits.rep == fit.rep) & (fits.optimizer != fit.optimizer)]
        errors = []
        for name in ("theta_a", "theta_b"):
            others = other_fits.loc[other_fits.optimizer.isin(members), name].tolist()
            mean = statistics.mean(others)
            agreed = statistics.stdev(others) / abs(mean) < 0.01
            errors.append(abs(1 - fit[name] / mean) if agreed else np.nan)
        yield np.mean(errors)


@pytest.mark.parametrize("members", [None, ["newton", "nlminb", "bobyqa"]])
def test_error_matches_definition_in_any_row_order(members):
    rng = np.random.default_rng(1)
    fits = pd.DataFrame(
        {"rep": np.repeat(range(20), 4), "optimizer": [*PUBLISHED_PANEL, "newton"] * 20}
    )
    fits[["theta_a", "theta_b"]] = [2.0, -3.0] * rng.normal(1, 0.008, (80, 2))
    fits = fits.sample(frac=1, random_state=0)
    errors = consensus_error(fits, ["rep"], members)
    assert errors.index.equals(fits.index)
    assert 10 < errors.isna().sum() < 70
    np.testing.assert_allclose(
        errors, list(compute_reference_errors(fits, members or PUBLISHED_PANEL)), rtol=1e-10
    )


@pytest.mark.parametrize(
    ("theta", "expected"),
    [
        ([2.0, 2.0, 3.0], [np.nan, np.nan, 0.5]),
        ([2.0, 2.0, np.nan], [np.nan] * 3),
        ([0.0, 0.0, 0.0], [np.nan] * 3),
    ],
)
def test_error_requires_two_other_agreeing_optimizers(theta, expected):
    fits = pd.DataFrame(
        {"optimizer": PUBLISHED_PANEL, "theta_a": theta, "theta_of_another_model": np.nan}
    )
    np.testing.assert_array_equal(consensus_error(fits, []), expected)


def test_default_panel_falls_back_to_all_optimizers():
    assert select_panel(["newton", *PUBLISHED_PANEL]) == PUBLISHED_PANEL
    assert select_panel(["newton", "lbfgsb", "bobyqa"]) == ["newton", "lbfgsb", "bobyqa"]


def test_invalid_table_is_rejected():
    fits = pd.DataFrame(
        {"optimizer": PUBLISHED_PANEL * 2, "rep": np.repeat([1, 2], 3), "theta_a": 1.0}
    )
    with pytest.raises(ConvlabError, match="'nlminb' has several fits"):
        consensus_error(fits, [])
    with pytest.raises(ConvlabError, match="no column 'size'"):
        consensus_error(fits, ["size"])
    with pytest.raises(ConvlabError, match="no fits by 'newton'"):
        consensus_error(fits, ["rep"], ["newton"])
