"""Every later release must read these format 1 files completely. Never regenerate them."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest

import convlab
from convlab.study.baseline import read_baseline
from convlab.study.plan import make_plan
from convlab.study.record import make_record
from convlab.study.settings import read_study

STORED = Path(__file__).with_name("format_1")


def test_study_directory_loads_all_columns():
    stored_fits = pd.read_csv(STORED / "study/fits.csv")
    fits = convlab.study.load(STORED / "study")
    assert len(fits) == len(stored_fits) == 12
    for name, column in stored_fits.items():
        pd.testing.assert_series_equal(
            fits[name].dropna(), column.dropna(), check_dtype=False, rtol=1e-12, atol=0
        )
    counts = convlab.study.calibrate(STORED / "study").counts
    assert counts == {"fits": 12, "bad": 4, "good": 2, "failed": 6, "undefined": 0}


def test_study_from_other_version_is_not_resumed(tmp_path):
    assert read_study(STORED / "study.toml")[0].sizes == [2, 1000]
    directory = shutil.copytree(STORED / "study", tmp_path / "study")
    record = json.loads((directory / "study.json").read_bytes())
    record["versions"]["convlab"] = "0.0"
    record["settings"]["data"]["contents"] = "0"  # A layout's digest differs between versions.
    (directory / "study.json").write_text(json.dumps(record))
    with pytest.raises(convlab.ConvlabError, match="made by other code") as error:
        convlab.study.run(STORED / "study.toml", directory, replicates=3)
    assert "a different study" not in str(error.value)
    assert convlab.study.load(directory).equals(convlab.study.load(STORED / "study"))


def test_study_with_matching_versions_resumes(tmp_path):
    directory = shutil.copytree(STORED / "study", tmp_path / "study")
    record = json.loads((directory / "study.json").read_bytes())
    study, base_directory = read_study(STORED / "study.toml")
    current_record = make_record(study, make_plan(study, base_directory))
    # These two entries identify the code, as the optimizers' default settings belong to it.
    record["versions"] = current_record["versions"]
    record["settings"]["optimizers"] = current_record["settings"]["optimizers"]
    (directory / "study.json").write_text(json.dumps(record))
    fits = convlab.study.run(
        STORED / "study.toml", directory, replicates=3, workers=1, report=False
    )
    assert fits["rep"].value_counts().to_dict() == {1: 6, 2: 6, 3: 6}
    assert (
        (directory / "journal.jsonl")
        .read_bytes()
        .startswith((STORED / "study/journal.jsonl").read_bytes())
    )


def test_baseline_loads_and_its_optima_are_reproduced():
    path = STORED / "suite.baseline.json"
    records = {name: asdict(record) for name, record in read_baseline(path).items()}
    for record in records.values():
        for fields in record["optimizers"].values():
            for added_name in ("gradients", "runs", "events", "deterministic"):
                del fields[added_name]
    assert records == json.loads(path.read_bytes())["cases"]
    result = convlab.study.run_suite(STORED / "suite.toml")
    assert not result.recorded and list(result.comparisons) == ["slopes", "singular"]
    assert "gradient counts, bounds, warnings and reports of failure were not" in str(result)
    assert [change for change in result.differences if change.subject[0] != "optimizer"] == []
