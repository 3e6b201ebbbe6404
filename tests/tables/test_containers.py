"""Values have the same meaning in every file format and in-memory table."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest

import convlab
from convlab.cli import main
from convlab.formula.build import build_design
from convlab.tables.frames import convert_to_frame

IDENTIFIERS = [None, 2**60 + 1, 2**60 + 2, -(2**60) - 3]
TABLE = pd.DataFrame({"y": [0.5, 1.5, -999, 4], "g": ["NA", "DE", "NA", "FR"]})


def get_group_levels(data):
    return list(build_design("y ~ (1 | g)", convert_to_frame(data)).terms[0].levels)


@pytest.mark.parametrize(
    "data",
    [
        pa.table({"g": IDENTIFIERS, "y": [1] * 4}),
        pa.table({"g": [value and Decimal(value) for value in IDENTIFIERS], "y": [1] * 4}),
        pl.DataFrame({"g": IDENTIFIERS, "y": [1] * 4}),
        pl.DataFrame({"g": pl.Series(IDENTIFIERS, dtype=pl.Int128), "y": [1] * 4}),
        {"g": IDENTIFIERS, "y": [1] * 4},
        {"g": (np.nan, *IDENTIFIERS[1:]), "y": [1] * 4},
        {"g": pa.array(IDENTIFIERS), "y": [1] * 4},
        {"g": pl.Series(IDENTIFIERS), "y": [1] * 4},
        {"g": np.ma.masked_equal([0, *IDENTIFIERS[1:]], 0), "y": [1] * 4},
    ],
)
def test_large_identifiers_with_missing_value_stay_distinct(data):
    assert get_group_levels(data) == [str(value) for value in sorted(IDENTIFIERS[1:])]


@pytest.mark.parametrize("formula", [None, "y ~ (1 | g)"])
@pytest.mark.parametrize("writer", ["csv", "parquet", "ipc"])
def test_large_identifiers_in_files_stay_distinct(tmp_path, writer, formula):
    path = tmp_path / f"data.{writer}"
    getattr(pl.DataFrame({"g": IDENTIFIERS, "y": [1] * 4}), f"write_{writer}")(path)
    levels = get_group_levels(convlab.read_table(path, formula))
    assert levels == [str(value) for value in sorted(IDENTIFIERS[1:])]


def test_identifiers_rounded_to_doubles_are_rejected(tmp_path):
    table = pd.DataFrame({"g": np.array(IDENTIFIERS, float), "y": 1})
    with pytest.raises(convlab.ConvlabError, match="can merge"):
        get_group_levels(table)
    for extension in ("csv", "parquet"):
        getattr(table, f"to_{extension}")(tmp_path / f"data.{extension}")
        with pytest.raises(convlab.ConvlabError, match="can merge"):
            convlab.read_table(tmp_path / f"data.{extension}", "y ~ (1 | g)")


def test_polars_enum_is_unordered_and_nested_columns_are_ignored(tmp_path):
    arm = pl.Series(["low", "high"] * 2, dtype=pl.Enum(["low", "high"]))
    table = pl.from_pandas(TABLE).with_columns(
        arm=arm, tags=pl.Series([["a"]] * 4), record=pl.Series([{"a": "b"}] * 4)
    )
    table.write_parquet(tmp_path / "data.parquet")
    table.write_ipc(tmp_path / "data.feather")
    with_objects = table.with_columns(handle=pl.Series([object()] * 4, dtype=pl.Object))
    for data in (convert_to_frame(with_objects), *map(convlab.read_table, tmp_path.iterdir())):
        assert build_design("y ~ arm + (1 | g)", data).fixed_names[1:] == ("armhigh",)
        with pytest.raises(convlab.ConvlabError, match="'tags' holds neither"):
            build_design("y ~ tags + (1 | g)", data)


@pytest.mark.parametrize("extension", ["sav", "dta"])
def test_labelled_column_is_factor_with_numeric_codes(tmp_path, extension):
    doses = np.array([20, 0, 5, 5])
    labels = {"dose": {0: "none", 5: "low", 20: "high"}}
    path = tmp_path / f"data.{extension}"
    write = getattr(pyreadstat, f"write_{extension}")
    write(TABLE.assign(dose=doses), path, variable_value_labels=labels)
    table = convlab.read_table(path).merge(pd.DataFrame({"g": ["NA", "DE", "FR"]}))
    for term, expected in {
        "as.numeric(dose)": doses,
        "log1p(dose)": np.log1p(doses),
        "I(dose == 5)": doses == 5,
        "I(dose == 'low')": doses == 5,
        "I(dose %in% c(0, 20))": doses != 5,
        "as.numeric(factor(dose))": [3, 1, 2, 2],
        "dose": doses == 5,
    }.items():
        np.testing.assert_allclose(
            build_design(f"y ~ {term} + (1 | g)", table).fixed[:, 1], expected
        )
    assert build_design("dose ~ (1 | g)", table).response.tolist() == doses.tolist()
    encoder = build_design("y ~ as.numeric(dose) + (1 | g)", table).encoder
    for value in ("high", 20):
        assert encoder.build_full_matrix(pd.DataFrame({"dose": [value]}))[0, 1] == 20


def test_user_missing_values_in_spss_and_stata(tmp_path):
    table = pd.DataFrame({"y": [1.0, 99, -5, 2], "g": ["a", "b", "X", "b"]})
    ranges = {"y": [99, {"lo": -9, "hi": -1}], "g": ["X"]}
    pyreadstat.write_sav(table, tmp_path / "data.sav", missing_ranges=ranges)
    stata = table.assign(y=[1.0, "a", "b", 2.0], g=["a", "b", "", "b"])
    pyreadstat.write_dta(stata, tmp_path / "data.dta", missing_user_values={"y": ["a", "b"]})
    for path in tmp_path.iterdir():
        actual = convlab.read_table(path, "y ~ (1 | g)")
        assert (list(actual.y.dropna()), list(actual.g.dropna())) == ([1, 2], ["a", "b", "b"])


@pytest.mark.parametrize("extension", ["gz", "bz2", "xz", "zip", "zst"])
def test_compressed_text(tmp_path, extension):
    path = tmp_path / f"data.csv.{extension}"
    if extension == "zst":
        path.write_bytes(pa.compress(TABLE.to_csv(index=False).encode(), "zstd", asbytes=True))
    else:
        TABLE.to_csv(path, index=False)
    assert convlab.read_table(path, missing=[]).to_dict("list") == TABLE.to_dict("list")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(convlab.ConvlabError, match="cannot be read"):
        convlab.read_table(path)


@pytest.mark.parametrize("extension", ["csv", "parquet", "feather"])
@pytest.mark.parametrize("missing", [-999, "-999", ["-999", "?"]])
def test_missing_option_replaces_default_spellings(tmp_path, extension, missing):
    path = tmp_path / f"data.{extension}"
    getattr(TABLE, f"to_{extension}")(path)
    actual = convlab.read_table(path, "y ~ (1 | g)", missing=missing)
    assert (list(actual.y.dropna()), list(actual.g)) == ([0.5, 1.5, 4], list(TABLE.g))


@pytest.mark.parametrize(
    ("encoding", "label"), [("cp1250", "Łódź"), ("shift_jis", "東京"), ("utf-16-le", "Київ")]
)
def test_encoding_option(tmp_path, encoding, label):
    (tmp_path / "data.csv").write_text(f"y,g\n1,{label}\n", encoding=encoding)
    assert list(convlab.read_table(tmp_path / "data.csv", encoding=encoding).g) == [label]
    with pytest.raises(convlab.ConvlabError, match=r"is not valid ascii|no rows"):
        convlab.read_table(tmp_path / "data.csv", encoding="ascii" if label != "Київ" else "utf-32")


@pytest.mark.parametrize("option", ["encoding", "date_order", "decimal"])
def test_invalid_option_is_rejected(option):
    with pytest.raises(convlab.ConvlabError, match=f"{option}.* not 'other'"):
        convlab.read_table("sleepstudy", **{option: "other"})


def test_dot_reads_and_validates_every_column(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("Title\n\ny,pi,g\n1,0.5,007\n2,0.7,7\n4,0.8,x\n")
    table = convlab.read_table(path, "y ~ . - g + (1 | g)")
    assert (list(table.g), list(table.pi)) == (["007", "7", "x"], [0.5, 0.7, 0.8])
    path.write_text(path.read_text().replace("0.7", "lost"))
    for formula in ("y ~ . - g + (1 | g)", "y ~ pi + (1 | g)"):
        with pytest.raises(convlab.ConvlabError, match="line 5: 'lost'"):
            convlab.read_table(path, formula)


def test_command_line_passes_file_options(tmp_path, capsys):
    rows = [f"{y},0{1 + y % 4}/01/2021,{['NA', 'Łódź', 'DE'][y % 3]}" for y in [*range(12), -999]]
    (tmp_path / "data.csv").write_text("\n".join(["y,day,g", *rows]), encoding="cp1250")
    options = ["--missing", "-999", "--encoding", "cp1250", "--date-order", "dmy", "--json"]
    main(["fit", str(tmp_path / "data.csv"), "y ~ day + (1 | g)", *options])
    assert json.loads(capsys.readouterr().out)["dropped"]["missing_rows"] == 1


def test_json_is_rejected_by_name(tmp_path):
    TABLE.to_json(tmp_path / "data.json")
    with pytest.raises(convlab.ConvlabError, match="JSON is not a supported format"):
        convlab.read_table(tmp_path / "data.json")
