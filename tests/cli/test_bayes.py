import json

import pytest

from convlab.cli import main

SLEEP_COMMAND = ["bayes", "sleepstudy", "Reaction ~ Days + (Days | Subject)"]


def test_no_simulate_prints_point_estimate(capsys):
    assert main([*SLEEP_COMMAND, "--no-simulate", "--prior-weight", "0.01", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["kind"] == "exact posterior mean"
    assert result["fixef"]["Days"] == pytest.approx(10.362613)


def test_draws_print_the_prior_the_point_estimate_and_the_guarantee(capsys):
    options = ["--variances", "fixed", "--method", "gibbs", "--seed", "1", "--prior-sd", "Days=2.5"]
    assert main([*SLEEP_COMMAND, *options]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("Prior on", "2.500", "ICM value", "proven bound"))


def test_unmet_guarantee_exits_1(capsys):
    assert main([*SLEEP_COMMAND, "--draws", "40", "--seed", "1", "--json"]) == 1
    assert not json.loads(capsys.readouterr().out)["guarantee"]["ok"]


@pytest.mark.parametrize(
    "options",
    [
        ["--prior-weight", "2"],
        ["--prior-sd", "Days=wide"],
        ["--no-simulate", "--variances", "sampled"],
    ],
)
def test_bad_input_exits_2(options, capsys):
    assert main([*SLEEP_COMMAND, *options]) == 2
    assert capsys.readouterr().err.startswith("Error:")


def test_recalibrated_variances_reproduce_lmebayes(capsys):
    formula = "Reaction ~ I(Days - 4.5) + (I(Days - 4.5) || Subject)"
    options = ["--no-simulate", "--prior-weight", "0.01", "--variances", "recalibrated"]
    assert main(["bayes", "sleepstudy", formula, *options, "--json"]) == 0
    slope = json.loads(capsys.readouterr().out)["fixef"]["I(Days - 4.5)"]
    assert slope == pytest.approx(10.3748, abs=5e-5)


def test_means_and_comparisons_agree(capsys):
    command = ["bayes", "cake", "angle ~ recipe + (1 | recipe:replicate)", "--seed", "1"]
    options = ["--variances", "boundary-avoiding", "--means", "recipe", "--pairwise", "recipe"]
    assert main([*command, *options, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    (a, b, _), difference = result["marginal_means"]["rows"], result["pairwise"]["rows"][0]
    assert difference["label"] == "A - B"
    assert difference["mean"] == pytest.approx(a["mean"] - b["mean"])
