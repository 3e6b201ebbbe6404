"""`--quadrature` and `--certify`, and the exit code after a failed check."""

import json

import pytest

from convlab.cli import main
from tests.api.binary_data import PAIRS_FORMULA, simulate_pairs
from tests.models.unbalanced import simulate_unbalanced

DYESTUFF = ["Dyestuff", "Yield ~ 1 + (1 | Batch)"]
COMMANDS = {
    "fit": [],
    "check": ["--theta", "1"],
    "agree": ["--optimizer", "newton", "--starts", "0"],
    "bayes": ["--no-simulate"],
}


@pytest.fixture
def pairs_arguments(tmp_path):
    simulate_pairs().to_csv(tmp_path / "pairs.csv", index=False)
    return [str(tmp_path / "pairs.csv"), PAIRS_FORMULA, "--family", "binomial"]


def run_command(capsys, *arguments):
    """Return the exit code and the parsed JSON output."""
    exit_code = main([*arguments, "--json"])
    return exit_code, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("options", "method", "expected_exit_code"),
    [
        ("", "quadrature", 0),
        ("--quadrature auto", "quadrature", 0),
        ("--quadrature accurate", "quadrature", 0),
        ("--quadrature 15", "quadrature", 0),
        ("--quadrature expectation_propagation", "expectation_propagation", 0),
        ("--quadrature 1", "laplace", 1),
        ("--optimizer lbfgsb", "laplace", 1),
    ],
)
def test_fit_exits_1_if_approximation_fails(
    capsys, pairs_arguments, options, method, expected_exit_code
):
    exit_code, result = run_command(capsys, "fit", *pairs_arguments, *options.split())
    assert (exit_code, result["integration_method"]) == (expected_exit_code, method)
    assert result["verdict"]["status"] == "converged"
    assert (result["verdict"]["checks"]["approximation"]["result"] == "failed") == bool(exit_code)


@pytest.mark.parametrize("quadrature", ["1", "15", "accurate"])
def test_check_agree_and_bayes_use_given_criterion(capsys, pairs_arguments, quadrature):
    arguments = [*pairs_arguments, "--quadrature", quadrature]
    expected_exit_code, fit = run_command(capsys, "fit", *arguments)
    (theta,) = fit["theta"].values()
    exit_code, verdict = run_command(capsys, "check", *arguments, "--theta", str(theta))
    assert (exit_code, verdict["status"]) == (expected_exit_code, "converged")
    exit_code, agreement = run_command(capsys, "agree", *arguments, *COMMANDS["agree"])
    assert exit_code == 0 and agreement["optima"][0]["deviance"] == pytest.approx(fit["deviance"])
    exit_code, mode = run_command(capsys, "bayes", *arguments, *COMMANDS["bayes"])
    assert exit_code == 0
    assert mode["variances"]["g.(Intercept)"] == pytest.approx(theta**2, rel=1e-4)


def test_bayes_defaults_to_auto(capsys, pairs_arguments):
    default, automatic, laplace = (
        run_command(capsys, "bayes", *pairs_arguments, "--no-simulate", *options)
        for options in ([], ["--quadrature", "auto"], ["--quadrature", "1"])
    )
    assert default == automatic != laplace


@pytest.mark.parametrize("command", ["check", "agree"])
def test_auto_is_rejected_where_criterion_is_fixed(capsys, pairs_arguments, command):
    assert main([command, *pairs_arguments, *COMMANDS[command], "--quadrature", "auto"]) == 2
    assert "in fit only" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["0", "-3", "2.5", "best", "", "100000"])
@pytest.mark.parametrize("command", COMMANDS)
def test_invalid_quadrature_exits_2(capsys, pairs_arguments, command, value):
    assert main([command, *pairs_arguments, *COMMANDS[command], f"--quadrature={value}"]) == 2
    assert "quadrature" in capsys.readouterr().err.lower()


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], "passed"), (["--certify"], "passed"), (["--no-certify"], "not_checked")],
)
@pytest.mark.parametrize("command", [["fit", *DYESTUFF], ["check", *DYESTUFF, "--theta", "0.848"]])
def test_commands_certify_by_default(capsys, command, options, expected):
    exit_code, result = run_command(capsys, *command, *options)
    verdict = result.get("verdict", result)
    assert exit_code == 0 and verdict["checks"]["global_optimum"]["result"] == expected
    assert (verdict["deviance_lower_bound"] is None) == (expected == "not_checked")


@pytest.mark.parametrize(
    ("command", "option"),
    [("fit", "--certify=maybe"), ("agree", "--certify"), ("bayes", "--certify")],
)
def test_invalid_certify_exits_2(capsys, command, option):
    assert main([command, *DYESTUFF, option]) == 2
    assert "--certify" in capsys.readouterr().err


def test_check_exits_1_at_local_optimum(capsys, tmp_path):
    simulate_unbalanced(seed=8).to_csv(tmp_path / "data.csv", index=False)
    command = ["check", str(tmp_path / "data.csv"), "y ~ 1 + (1 | g)", "--theta", "0.0000"]
    assert main(command) == 1
    assert "Global optimum: failed" in capsys.readouterr().out
    assert main([*command, "--no-certify"]) == 0
