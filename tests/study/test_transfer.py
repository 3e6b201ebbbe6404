"""Calibration on several studies, by condition, and with a model left out."""

import json

import numpy as np
import pandas as pd
import pytest

from convlab import ConvlabError
from convlab.cli import main
from convlab.study import calibrate


def make_fits(model, scale, bad_count=25):
    """Return 100 fits, with a gradient of `scale` if good and 100 × `scale` if bad."""
    is_bad = np.arange(100) < bad_count
    distance = np.where(is_bad, 0.1, 0.001)
    columns = {"distance": distance, "max_gradient": 1000 * scale * distance}
    return pd.DataFrame({"model": model, "rep": np.arange(100), **columns}).assign(
        newton_decrement=distance
    )


STUDIES = [make_fits("a", 1), make_fits("b", 2), make_fits("c", 1e4)]
ERRORS = ["missed", "false_alarms"]


def test_threshold_is_chosen_without_the_model_left_out():
    result = calibrate(STUDIES)
    assert list(result.transfers) == ["model"]  # the studies give the same partition
    transfer = result.transfers["model"]
    left_out = transfer.rates.loc["Absolute gradient", "c"]
    assert left_out["threshold"] == pytest.approx((2 * 100) ** 0.5)
    assert left_out[ERRORS].tolist() == [0, 75]
    assert transfer.rates.loc[("Absolute gradient", "a"), "threshold"] == pytest.approx(20)
    assert transfer.totals.loc["Newton decrement", ["bad", *ERRORS]].tolist() == [75, 0, 0]
    assert result.fits["cluster"].nunique() == 300


def test_studies_of_one_model_are_left_out_in_turn():
    result = calibrate([each.assign(model="same") for each in STUDIES])
    assert (
        result.transfers["study"].rates.loc[("Absolute gradient", "table 3"), "false_alarms"] == 75
    )


def test_model_with_all_bad_fits_is_reported_as_untested():
    result = calibrate([STUDIES[0], make_fits("b", 1, bad_count=3)])
    totals = result.transfers["model"].totals.loc["Absolute gradient"]
    assert totals[["bad", "good", "undefined"]].tolist() == [3, 97, 100]
    assert "Transfer by model is not tested on a:" in str(result)


def test_statistic_of_one_model_is_reported_as_untested():
    result = calibrate([STUDIES[0], STUDIES[1].drop(columns="newton_decrement")])
    assert "Newton decrement" in result.thresholds.index
    assert list(result.transfers["model"].totals.index) == ["Absolute gradient"]
    assert "Newton decrement is not tested for transfer by model" in " ".join(str(result).split())


def test_statistic_that_was_not_computed_flags_nothing():
    second = STUDIES[1].drop(columns="max_gradient")
    second.loc[90:, "newton_decrement"] = np.nan
    rates = calibrate([STUDIES[0], second]).rates()
    assert rates.loc["Absolute gradient", ["undefined", *ERRORS]].tolist() == [100, 0, 0]
    assert rates.loc["Newton decrement", ["undefined", *ERRORS]].tolist() == [10, 0, 0]


def test_statistic_with_too_few_bad_fits_gets_a_note():
    result = calibrate([STUDIES[0].drop(columns="max_gradient"), make_fits("b", 1, bad_count=3)])
    assert list(result.thresholds.index) == ["Newton decrement"]
    assert result.notes[0].startswith("Absolute gradient is known for only 100")


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([STUDIES[0], STUDIES[1].assign(relative_error=0)], {}, "define a bad fit differently"),
        ([STUDIES[0], STUDIES[1][:0]], {}, "table 2.*no rows"),
        ([], {}, "is empty"),
        (["fits.csv", "./fits.csv"], {}, "given twice"),
        (STUDIES, {"leave_out": "modle"}, "Did you mean 'model'"),
        (STUDIES[:1], {"leave_out": "model"}, "no value can be left out"),
    ],
)
def test_invalid_pooling_is_rejected(sources, options, message):
    with pytest.raises(ConvlabError, match=message):
        calibrate(sources, **options)


def test_rates_are_split_by_conditions(tmp_path):
    fits = pd.concat([STUDIES[0].assign(shift=0), make_fits("a", 1e4).assign(shift=200)])
    fits.attrs["conditions"] = ["shift"]
    result = calibrate(fits.drop(columns="newton_decrement"), leave_out="shift")
    assert result.breakdowns == ["shift"]
    assert result.transfers["shift"].rates.loc["Absolute gradient"][ERRORS].to_numpy().tolist() == [
        [25, 0],
        [0, 75],
    ]
    result.write(tmp_path)
    table = pd.read_csv(tmp_path / "rates_by_condition.csv", index_col=["rule", "shift"])
    assert table.loc["Absolute gradient", "false_alarms"].to_dict() == {0: 0, 200: 75}
    assert {"rates_by_condition.png", "transfer.png"} <= {path.name for path in tmp_path.iterdir()}


def test_command_pools_several_sources(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, fits in zip("abc", STUDIES, strict=True):
        (tmp_path / name).mkdir()
        fits.drop(columns="newton_decrement").to_csv(f"{name}/fits.csv", index=False)
    assert main(["calibrate", "a", "b", "c/fits.csv", "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert {row["study"] for row in output["rates_by_study"]} == {"a", "b", "c/fits.csv"}
    table = pd.read_csv("pooled-calibration/transfer.csv")
    assert table["false_alarms"].tolist() == [0, 0, 75]
    assert output["transfers"]["model"]["totals"][0]["false_alarms"] == 75
