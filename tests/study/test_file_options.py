"""Studies, suites and calibrations read files with the options of `read_table`."""

import json

import numpy as np
import pandas as pd
import pytest

import convlab
from convlab import ConvlabError, study
from convlab.cli import main
from convlab.study.plan import make_plan
from convlab.study.record import make_record
from convlab.study.settings import read_study
from convlab.study.suite import read_suite
from tests.study.helpers import build_plan, make_study
from tests.study.synthetic_fits import make_synthetic_fits

FORMULA = "y ~ day + (1 | town)"
OPTIONS = {"missing": [-999], "encoding": "cp1250", "date_order": "dmy"}
TOWNS = ["Łódź", "NA", "Plzeň"]


@pytest.fixture
def data_path(tmp_path):
    rows = [f"{i**2 % 7 if i else -999},01/{i + 1:02}/2021,{TOWNS[i % 3]}" for i in range(12)]
    path = tmp_path / "visits.csv"
    path.write_text("\n".join(["y,day,town", *rows]), "cp1250")
    return path


def assert_options_were_applied(table):
    assert list(table["y"].isna()) == [True] + [False] * 11
    assert list(table["day"].dt.month) == list(range(1, 13))
    assert list(table["town"][:3]) == TOWNS


@pytest.mark.parametrize("source", ["resample", "simulate"])
def test_study_applies_file_options(data_path, source):
    data = {"source": source, "table": data_path, **OPTIONS}
    table = build_plan({"data": data, "models": [{"formula": FORMULA}]}).source.template.table
    if source == "resample":
        assert_options_were_applied(table)
    else:  # a simulation's template has only the rows that the model uses
        assert list(table["day"].dt.month) == list(range(2, 13))


def test_suite_applies_file_options(data_path):
    keys = {"data": data_path.name, "formula": FORMULA, **OPTIONS}
    suite_path = data_path.with_name("suite.toml")
    suite_path.write_text(
        "[cases.file]\n"
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        + '[cases.bundled]\ndata = "sleepstudy"\nmissing = 9\n'
        + 'formula = "Reaction ~ Days + (1 | Subject)"\n'
    )
    file_case, bundled_case = read_suite(suite_path)
    assert_options_were_applied(file_case.table)
    assert bundled_case.model.design.missing_rows == 18


def test_record_stores_new_file_options_only_if_set():
    def record_data_settings(**options):
        data = {"source": "resample", "table": "Penicillin", **options}
        settings, base_directory = read_study(make_study(data=data))
        return make_record(settings, make_plan(settings, base_directory))["settings"]["data"]

    format_1_keys = {"source", "table", "group", "sheet", "decimal", "contents"}
    assert record_data_settings().keys() == format_1_keys
    assert record_data_settings(missing=[]).keys() == format_1_keys | {"missing"}


def test_missing_option_is_rejected_for_data_frame():
    data = {"source": "resample", "table": convlab.datasets.load("Penicillin"), "missing": [-9]}
    with pytest.raises(ConvlabError, match=r"data\.missing"):
        build_plan({"data": data})


@pytest.mark.parametrize("source", ["resample", "simulate"])
def test_dot_and_pi_have_same_meaning_as_in_fit(tmp_path, source):
    values = np.random.default_rng(0).normal(size=(40, 4))
    table = pd.DataFrame(values, columns=["b", "y", "unused", "a"])
    table.assign(g=np.arange(40) % 8, n=2).to_csv(tmp_path / "data.csv", index=False)
    model = {"formula": "y ~ . - unused - g + sin(pi * a) + (1 | g)", "frequencies": "n"}
    data = {"source": source, "table": tmp_path / "data.csv"}
    plan = build_plan({"data": data, "models": [model]})
    names = plan.draw_sample(100, 1).build_model(plan.models[0]).design.fixed_names
    assert list(names) == ["(Intercept)", "b", "a", "sin(pi * a)"]


def test_calibrate_command_applies_file_options(tmp_path, capsys):
    columns = ["log10size", "rep", "optimizer", "relative_error", "max_gradient"]
    fits = make_synthetic_fits().assign(relative_error=0.0, optimizer="šipka")[columns]
    fits.loc[:2, "relative_error"] = -999
    fits.to_csv(tmp_path / "fits.csv", index=False, encoding="cp852")
    arguments = [tmp_path / "fits.csv", "--missing", "-999", "--encoding", "cp852", "--json"]
    arguments += ["--only", "optimizer=šipka", "--out", tmp_path / "out"]
    assert main(["calibrate", *map(str, arguments)]) == 0
    assert json.loads(capsys.readouterr().out)["counts"]["undefined"] == 3


def test_file_options_are_rejected_for_study_directory(tmp_path):
    with pytest.raises(ConvlabError, match="encoding option is for a file"):
        study.calibrate(tmp_path, encoding="cp1250")
