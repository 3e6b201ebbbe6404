import json
from pathlib import Path

import pytest

from convlab.cli import main

EXPORTS = Path(__file__).parents[1] / "interop" / "exports"
SITKA_EXPORT = str(EXPORTS / "lmer_sitka.json")
SLEEP_ARGUMENTS = ["sleepstudy", "Reaction ~ Days + (Days | Subject)"]


def test_r_script_prints_the_path_of_the_exporter(capsys):
    assert main(["r-script"]) == 0
    assert "convlab_export <-" in Path(capsys.readouterr().out.strip()).read_text()
    assert main(["r-script", "--package"]) == 0
    assert "Package: convlab" in Path(capsys.readouterr().out.strip(), "DESCRIPTION").read_text()


def test_check_export_prints_verdict_and_restart_code_and_writes_plot(capsys, tmp_path):
    assert main(["check", SITKA_EXPORT, "--plot", str(tmp_path / "slices.png")]) == 1
    assert "fit <- convlab_restart(fit, list(start" in capsys.readouterr().out
    assert (tmp_path / "slices.png").read_bytes().startswith(b"\x89PNG")
    assert main(["check", SITKA_EXPORT, "--json"]) == 1
    verdict = json.loads(capsys.readouterr().out)
    assert verdict["status"] == "not_converged"
    assert verdict["start"]["theta"] == list(verdict["witness"].values())


@pytest.mark.parametrize(
    ("options", "exit_code"),
    [
        ("--sd 24.7 5.9 --corr 0.07 --sigma 25.6", 0),
        ("--sd 24.7 5.9 --corr -0.07 --sigma 25.6", 1),
        ("--sd Subject.Days=5.9 Subject.(Intercept)=24.7 Residual=25.6 --corr Subject=0.07", 0),
        ("--theta 0.97,0.02,0.23", 0),
        ("--theta 0.9700,0.0200,0.2300", 1),
        ("--theta 0.97,0.02,0.23 --ml", 1),
        ("--theta 0.97,0.02,0.23 --fixef -251.4 10.5", 1),
        ("--theta 0.97,0.02,0.23 --fixef -251.4,10.5", 1),
        ("--theta 0.97,0.02,0.23 --fixef −251.4 10.5", 1),
        ("--theta 0.97 Subject.Days=0.23", 2),
        ("--theta 0.97,0.02,0.23 --plot slices.txt", 2),
        ("", 2),
    ],
)
def test_printed_estimates_keep_their_typed_precision(options, exit_code):
    assert main(["check", *SLEEP_ARGUMENTS, *options.split()]) == exit_code


def test_check_export_rejects_model_options(capsys):
    assert main(["check", SITKA_EXPORT, "--ml"]) == 2
    assert "holds its own" in capsys.readouterr().err
