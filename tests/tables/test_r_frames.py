"""R's column classes, in the files that files/make.R writes."""

from pathlib import Path

import pandas as pd
import pytest

from convlab.errors import ConvlabError
from convlab.tables.read import read_table

FILES = Path(__file__).parent / "files"
EXPECTED = {
    "day": [day and pd.Timestamp(f"2021-{day}") for day in ("03-01", "03-02", None, "04-10")],
    "countdown": [4, 3, 2, 1],
    "time": [day and pd.Timestamp(2021, 3, day, 12) for day in (1, 2, None, 1)],
    "id": [None, 1200000000000000001, 1200000000000000002, -1],
    "dose": ["none", "high", "low", "low"],
    "score": [1.5, None, None, 4],
    "answer": ["yes", "<NA>", "no", "yes"],
    "code": ["7", None, "8", "9"],
}


@pytest.mark.parametrize("name", ["classes.rds", "workspace.RData"])
def test_column_classes_are_converted_despite_unsupported_objects(name):
    frame = read_table(FILES / name, EXPECTED).astype(object)
    assert frame.where(frame.notna(), None).to_dict("list") == EXPECTED


def test_haven_labels_retain_codes():
    levels = read_table(FILES / "classes.rds", ["dose"]).dose.cat.categories
    assert [level.code for level in levels] == [0, 5, 20]


@pytest.mark.parametrize("name", ["bytes", "tags", "calendar"])
def test_used_column_of_unsupported_type_is_rejected(name):
    with pytest.raises(ConvlabError, match=f"Column '{name}' cannot be read"):
        read_table(FILES / "classes.rds", [name])


def test_duplicate_name_is_rejected_only_if_used():
    assert list(read_table(FILES / "repeated.rds", ["y"])) == ["x...1", "y", "x...3"]
    with pytest.raises(ConvlabError, match="2 columns are named 'x'"):
        read_table(FILES / "repeated.rds", ["x"])


@pytest.mark.parametrize("name", ["secs", "mins", "hours", "days", "weeks"])
def test_difftime_is_converted_by_its_units(name):
    durations = read_table(FILES / "durations.rds", [name])[name]
    assert (durations.dropna() / pd.Timedelta(days=1)).tolist() == [0, 3.5, 14]
