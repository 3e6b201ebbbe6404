import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import convlab
from convlab import ConvlabError, study
from convlab.cli import main
from convlab.optimizers import Bobyqa

PROJECT_SUITE = Path(__file__).parents[2] / "experiments" / "agreement" / "suite.toml"
SLEEP = convlab.datasets.load("sleepstudy")
FORMULA = "Reaction ~ Days + (Days | Subject)"
SUITE = f"""
optimizers = ["newton", "bobyqa"]
starts = 0
runs = 2

[cases.slopes]
data = "sleep.csv"
formula = "{FORMULA}"
"""


@pytest.fixture(scope="module")
def recorded_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("suite")
    SLEEP.to_csv(directory / "sleep.csv", index=False)
    (directory / "suite.toml").write_text(SUITE)
    assert study.run_suite(directory / "suite.toml", update=True).recorded
    return directory


@pytest.fixture
def suite(recorded_directory, tmp_path):
    return shutil.copytree(recorded_directory, tmp_path, dirs_exist_ok=True) / "suite.toml"


def get_baseline_path(suite):
    return suite.with_suffix(".baseline.json")


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_project_suite_has_no_regression(tmp_path):
    (tmp_path / "suite.toml").write_text(f"runs = 2\n{PROJECT_SUITE.read_text()}")
    study.assert_no_regression(tmp_path / "suite.toml", baseline=get_baseline_path(PROJECT_SUITE))


def test_loose_tolerance_fails_project_suite(tmp_path):
    loose = '{name = "bobyqa", function_tolerance = 1e-2}'
    quick_cases, _ = PROJECT_SUITE.read_text().split("[cases.poisson]")
    path = tmp_path / "loose.toml"
    path.write_text(f"runs = 2\noptimizers = [{loose}]\n{quick_cases}")
    result = study.run_suite(path, baseline=get_baseline_path(PROJECT_SUITE))
    regressions = [
        difference for difference in result.regressions if "bobyqa" in difference.subject
    ]
    assert {"slopes", "binomial"} <= {difference.case for difference in regressions}
    for difference in regressions:
        assert re.match("bobyqa .* now falls short by .* standard errors", difference.text)


def test_rounding_is_not_a_regression(suite):
    rng = np.random.default_rng(5)
    for _ in range(3):
        perturbed = SLEEP.assign(Reaction=SLEEP["Reaction"] * rng.normal(1, 1e-13, len(SLEEP)))
        perturbed.sample(frac=1, random_state=rng).to_csv(suite.parent / "sleep.csv", index=False)
        assert study.run_suite(suite).differences == ()


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            "suite.toml",
            '"bobyqa"',
            '{name = "bobyqa", function_tolerance = 0, relative_x_tolerance = 0, x_tolerance = 0}',
            r"bobyqa took at most \d+ evaluations, and now takes \d+",
        ),
        ("suite.toml", ', "bobyqa"', "", "bobyqa is not in the suite"),
        ("suite.toml", '"bobyqa"', '"bobyqa", "nlminb"', "nlminb is not in the baseline"),
        ("suite.toml", "slopes", "renamed", "(?s)not in the baseline.*not in the suite"),
        ("suite.toml", "Days | ", "1 | ", "the parameters were"),
        ("suite.toml", "formula", "reml = false\nformula", "was 1743.628272, and is now 1751"),
        ("sleep.csv", "249.56", "259.56", "the data, the model or the likelihood has changed"),
        ("sleep.csv", "249.56", "NA", "had 180 rows, and now have 179"),
        ("suite.baseline.json", '"converged"', '"boundary"', "was boundary, and is now converged"),
    ],
)
def test_changes_are_reported_and_baseline_is_unchanged(suite, file, old, new, message):
    replace_in_file(suite.parent / file, old, new)
    original_content = get_baseline_path(suite).read_bytes()
    with pytest.raises(AssertionError, match=message):
        study.assert_no_regression(suite)
    assert get_baseline_path(suite).read_bytes() == original_content


def test_lost_optimum_is_a_regression_and_better_optimum_is_not(tmp_path, monkeypatch):
    rows = [f"{group},{y}" for group in "ab" for y in [-1, 1] * 20]
    (tmp_path / "two.csv").write_text("\n".join(["g,y", *rows, "c,4", "d,-4"]))
    path = tmp_path / "two.toml"
    case = '[cases.two]\ndata = "two.csv"\nformula = "y ~ 1 + (1 | g)"\nreml = false'
    path.write_text(f'optimizers = ["bobyqa"]\nstarts = 0\nruns = 2\n{case}')
    study.run_suite(path, update=True)
    with monkeypatch.context() as patch:
        patch.setattr(Bobyqa, "minimize", lambda *_: convlab.optimizers.Outcome(np.zeros(1)))
        assert "REGRESSION  the optimum is lost" in str(study.run_suite(path))
        study.run_suite(path, update=True)
    assert "note        there is a better optimum" in str(study.run_suite(path))


def test_user_optimizer_is_compared_with_get_baseline_path(suite):
    code = "from convlab.optimizers import Nlminb\ndef own(p): return Nlminb().minimize(p)\n"
    (suite.parent / "mine.py").write_text(code)
    replace_in_file(suite, '"bobyqa"', '"mine:own"')
    assert study.run_suite(suite, update=True).comparisons["slopes"].reached == ["newton", "own"]
    replace_in_file(suite.parent / "mine.py", "Nlminb()", "(1 / 0)")
    assert "REGRESSION  own now fails with ZeroDivisionError" in str(study.run_suite(suite))


def test_missing_baseline_fails_and_is_not_recorded(suite):
    get_baseline_path(suite).unlink()
    with pytest.raises(AssertionError, match="no baseline"):
        study.assert_no_regression(suite)
    result = study.run_suite(suite)
    assert (result.ok, result.recorded) == (False, False)
    assert main(["agree", str(suite)]) == 1
    assert not get_baseline_path(suite).exists()
    assert main(["agree", str(suite), "--update"]) == 0
    assert main(["agree", str(suite)]) == 0
    assert main(["agree", str(suite), "--baseline", str(suite.parent / "typo.json")]) == 1


def test_case_without_any_fit_never_passes(suite):
    (suite.parent / "mine.py").write_text("def divide(problem): return 1 / 0")
    replace_in_file(suite, '"newton", "bobyqa"', '"mine:divide"')
    study.run_suite(suite, update=True)
    with pytest.raises(AssertionError, match="every optimizer failed"):
        study.assert_no_regression(suite)


def test_environment_fault_is_not_recorded_in_baseline(suite):
    (suite.parent / "mine.py").write_text("def allocate(problem): raise MemoryError")
    replace_in_file(suite, '"bobyqa"', '"mine:allocate"')
    original_content = get_baseline_path(suite).read_bytes()
    with pytest.raises(MemoryError):
        study.run_suite(suite, update=True)
    assert get_baseline_path(suite).read_bytes() == original_content


@pytest.mark.parametrize("name", ["suite.toml", "sleep.csv"])
def test_input_file_is_not_overwritten_as_baseline(suite, name):
    path = suite.parent / name
    original_content = path.read_bytes()
    assert main(["agree", str(suite), "--baseline", str(path), "--update"]) == 2
    assert path.read_bytes() == original_content


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 2', '"format": 3', "in format 3"),
        ('"runs": 6', '"runs": 0', "damaged"),
        ('"error": 0', '"error": 7', "damaged"),
        ('"gradients": 0', '"gradients": NaN', "damaged"),
        ("{", "<<<", "damaged"),
        ("rows", "r", "dam"),
    ],
)
def test_invalid_baseline_is_not_overwritten(suite, old, new, message):
    replace_in_file(get_baseline_path(suite), old, new)
    with pytest.raises(ConvlabError, match=message):
        study.run_suite(suite, update=True)
    assert new in get_baseline_path(suite).read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("starts", "strats", "strats"),
        ("starts = 0", "new_key = 1\nformat = 2", "in format 2.*later convlab"),
        ("formula", "format = 1\nformula", "slopes.*Unknown key `format`"),
        ("starts = 0", "starts = -1", "starts"),
        ("runs = 2", "runs = 1", "runs"),
        ("starts = 0", "evaluation_slack = nan", "evaluation_slack"),
        ("formula", "famly = 'poisson'\nformula", "famly"),
        ("formula", "reml = 'no'\nformula", "reml"),
        ("formula", "# formula", "formula"),
        ('"bobyqa"', '{name = "bobyqa", x_tol = 1}', "x_tol"),
        ("Days |", "Dys |", "slopes.*Dys"),
        ("sleep.csv", "slep.csv", "slep.csv"),
        ("[cases.slopes]", "[cases.slopes", "line 6"),
    ],
)
def test_invalid_suite_is_rejected(suite, old, new, message):
    replace_in_file(suite, old, new)
    with pytest.raises(ConvlabError, match=message):
        study.run_suite(suite)


def test_command_exit_code_reflects_regressions(suite, capsys):
    assert main(["agree", str(suite)]) == 0
    replace_in_file(suite, '"bobyqa"', '{name = "bobyqa", function_tolerance = 1}')
    assert main(["agree", str(suite)]) == 1
    assert "REGRESSION  bobyqa reached the optimum, and now falls" in capsys.readouterr().out
    assert main(["agree", str(suite), "--update"]) == 0
    capsys.readouterr()
    assert main(["agree", str(suite), "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert (output["ok"], output["cases"]["slopes"]["reached"]) == (True, ["newton"])


def test_command_compares_optimizers_on_one_model(capsys):
    options = ["--optimizer", "newton", "--optimizer", "nlminb"]
    assert main(["agree", "sleepstudy", FORMULA, "--ml", "--json", *options]) == 0
    output = json.loads(capsys.readouterr().out)
    assert output["reached"] == ["newton", "nlminb"]
    assert output["optima"][0]["deviance"] == pytest.approx(1751.9393, abs=1e-4)  # lme4's


@pytest.mark.parametrize(
    "arguments",
    [
        ["sleepstudy"],
        ["sleepstudy", FORMULA, "--update"],
        [str(PROJECT_SUITE), "--ml"],
        ["no.toml"],
    ],
)
def test_command_rejects_inapplicable_options(arguments):
    assert main(["agree", *arguments]) == 2
