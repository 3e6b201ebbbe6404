from pathlib import Path

import pandas as pd
import pyreadstat
import pytest

from convlab.errors import ConvlabError
from convlab.tables.read import read_table

FILES = Path(__file__).parent / "files"


@pytest.mark.parametrize("name", ["trial.rds", "several.rda"])
def test_r_files_preserve_levels_and_missing_values(name):
    frame = read_table(FILES / name, ["y", "n", "dose", "site", "ok"], ["id"])
    assert list(frame.dose.cat.categories) == ["none", "low", "high"]
    assert list(frame.id.cat.categories) == ["9", "10"]
    assert list(frame.y.dropna()) == [0.1 + 0.2, 1 / 3, -2.5]
    assert list(frame.site.dropna()) == ["Zürich", "Bern", "Genève"]
    assert list(frame.isna().sum()) == [1, 1, 1, 0, 1, 1, 1]
    assert list(frame.scaled.dropna()) == [-1, 0, 1]


def test_sheet_option_selects_r_object():
    with pytest.raises(ConvlabError, match="'other', 'trial'"):
        read_table(FILES / "several.rda", ["y"])
    assert list(read_table(FILES / "several.rda", ["y"], sheet="other")) == ["y", "z"]
    with pytest.raises(ConvlabError, match="no R object with a table"):
        read_table(FILES / "vector.rds")


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_fully_labelled_column_is_categorical(tmp_path, suffix):
    frame = pd.DataFrame({"y": [0.1, 5, None], "dose": [2, 1, 3], "g": ["007", "7", ""]})
    labels = {"dose": {1: "none", 2: "low", 3: "high"}, "y": {5: "very much"}}
    path = tmp_path / f"data.{suffix}"
    getattr(pyreadstat, f"write_{suffix}")(frame, str(path), variable_value_labels=labels)
    actual = read_table(path, ["y", "dose"], ["g"])
    assert list(actual.dose) == ["low", "none", "high"]
    assert list(actual.dose.cat.categories) == ["none", "low", "high"]
    assert list(actual.y.dropna()) == [0.1, 5]
    assert list(actual.g.dropna()) == ["007", "7"]


def test_parquet_preserves_levels_and_parses_text(tmp_path):
    frame = pd.DataFrame(
        {
            "g": ["10", "9", "9"],
            "dose": pd.Categorical(["b", "a", "b"], ["b", "a"]),
            "y": ["1.5", "NA", "2"],
            "z": ["1.5", "2", "lost"],
        }
    )
    frame.set_index("g").to_parquet(tmp_path / "data.parquet")
    actual = read_table(tmp_path / "data.parquet", ["y", "dose"], ["g"])
    assert list(actual.dose.cat.categories) == ["b", "a"]
    assert list(actual.g.cat.categories) == ["9", "10"]
    assert list(actual.y.dropna()) == [1.5, 2]
    with pytest.raises(ConvlabError, match="'z', row 3: 'lost'"):
        read_table(tmp_path / "data.parquet", ["z"])


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "rds", "dta", "sav"])
def test_corrupt_file_is_rejected(tmp_path, suffix):
    (tmp_path / f"data.{suffix}").write_text("y,g\n1,a\n")
    with pytest.raises(ConvlabError, match="cannot be read"):
        read_table(tmp_path / f"data.{suffix}")
