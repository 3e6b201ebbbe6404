import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from convlab.errors import ConvlabError
from convlab.tables.missing import DEFAULT_MISSING
from convlab.tables.read import read_table

CLEAN = "y,x,g\n1.5,1,007\n-2.25,2,7\n1234.5,3,10\n"
EXPECTED = {"y": [1.5, -2.25, 1234.5], "x": [1, 2, 3], "g": ["007", "7", "10"]}


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, variables="yxg", labels="g", encoding="utf-8", **options):
        (tmp_path / "data.csv").write_bytes(text.encode(encoding))
        return read_table(tmp_path / "data.csv", list(variables), list(labels), **options)

    return read_text


VARIANTS = {
    "clean": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " ,\u00a0"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": "y;x;g\n1,5;1;007\n−2,25;2;7\n1.234,5;3;10",
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands spaces": CLEAN.replace("1234.5", "1\u202f234.5"),
    "title": "Trial 4, second run\n\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("7\n", "7\n\n,,\n  \n") + ",,\n\n",
    "comment": CLEAN.replace("007\n", "007\n# recalibrated\n"),
    "footnote": CLEAN + "\nSource: the laboratory\n",
    "two files joined": CLEAN.replace("007\n", "007\ny,x,g\n"),
    "total": CLEAN + "1233.75,6,Total\n",
    "total and mean": CLEAN + "Total,6,\nMean,2,\n",
    "trailing separator": "y,x,g\n1.5,1,007,\n-2.25,2,7,\n1234.5,3,10,\n",
    "units": CLEAN.replace("g\n", "g\n(ms),days,-\n"),
    "two-line remark": 'y,x,g,remark\n1.5,1,007,"a\nb"\n-2.25,2,7,\n1234.5,3,10,\n',
    "quotes after spaces": 'y, "x", "g"\n1.5, 1, "007"\n-2.25, 2, "7"\n1234.5, 3, "10"\n',
    "write.csv": '"","y","x","g"\n"1",1.5,1,"007"\n"2",-2.25,2,"7"\n"3",1234.5,3,"10"\n',
    "write.table": '"y" "x" "g"\n"1" 1.5 1 "007"\n"2" -2.25 2 "7"\n"3" 1234.5 3 "10"\n',
}


@pytest.mark.parametrize("variables", ["yxg", ""])
@pytest.mark.parametrize("variant", VARIANTS)
def test_formatting_variants_give_same_table(read_text, variant, variables):
    frame = read_text(VARIANTS[variant], variables, "g" if variables else "")
    assert frame[["y", "x", "g"]].to_dict("list") == EXPECTED
    assert list(frame.g.cat.categories) == ["007", "7", "10"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("word", ["é", "Größe", "°C", "µg", "€5", "ÀÉÎÕÜ", "“Œuf”", "±"])
def test_short_files_are_decoded_in_default_encodings(read_text, encoding, word):
    assert list(read_text(f"y,g\n1,{word}\n", "yg", encoding=encoding).g) == [word]
    assert list(read_text(f"{word},g\n1,a\n", [word], encoding=encoding)) == [word, "g"]


def test_numbers_are_correctly_rounded(read_text):
    rng = np.random.default_rng(1)
    values = rng.normal(size=3000) * 10.0 ** rng.integers(-300, 300, 3000)
    texts = [f"{value:.{rng.integers(1, 25)}e}" for value in values]
    for mark in ".,":
        frame = read_text("y;g\n" + "".join(f"{text.replace('.', mark)};a\n" for text in texts))
        assert list(frame.y) == [float(text) for text in texts]


@pytest.mark.parametrize(
    "missing", ["", "NA", "n/a", "NaN", "NULL", ".", "#N/A", "-", "?", " na ", "#DIV/0!"]
)
def test_missing_values(read_text, missing):
    frame = read_text(f"y,g\n1.5,1\n{missing},2\n2,{missing}\n")
    assert frame.isna().to_dict("list") == {"y": [False, True, False], "g": [False, False, True]}
    assert frame.y.dtype == float


def test_placeholders_in_text_column_are_levels(read_text):
    assert list(read_text("x,g\nNone,-\nNa,+\n-,+\n").x) == ["None", "Na", "-"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\ny,g\n1,a\n\n2,a\nabout 3,b\n", "'y', line 7: 'about 3' is not a number"),
        ("y,g\n" + "1.5,a\n" * 2000 + "<0.1,b\n", "line 2002: '<0.1'"),
        ("y,g\n" + "1,a\n" * 2000 + "0x10,b\n", "line 2002: '0x10'"),
        ("y,g\n1,a\n2,a\n" + "lost,b\n" * 9, "line 4: 'lost' .8 more"),
        ("y,g\n" + "".join(f"{i} ms,a\n" for i in range(9)), "line 2: '0 ms'.*unit"),
        ("y;g\n1,234;a\n2,345;b\n", "line 2: '1,234'.*decimal option"),
        ("y;g\n1.234;a\n2.345;b\n", "line 2: '1.234'.*decimal option"),
        ("y\tg\n987\ta\n1.234\tb\n", "line 3: '1.234'.*decimal option"),
        ('y,g\n987,a\n"1,234",b\n', "line 3: '1,234'.*decimal option"),
        ("y;g\n1.234;a\n2.345;a\n2,5;b\n", "line 4: '2,5'"),
        ("y;g\n1.5;a\n2.5;a\n2,5;b\n", "line 4: '2,5'"),
        ("y,x,g\n1,2,a\n1,5,2,a\n3,4,b\n", "Line 3 has 4 cells"),
        ("y,x,g\n1,5,2,a\n1,7,2,a\n", "Line 2 has 4 cells"),
        ("y,g\n12,5,a\n17,25,b\n", "Line 2 has 3 cells"),
        ("y,g\nlost,1\n2,1\n3,2\n", "line 2: 'lost'"),
        ("y,x,g\n1,2,a\n3,4\n", "Line 3 has 2 cells"),
        ("g,y\na,1\nb", "Line 3 has 1 cell "),
        ('y,g\n1,"a\n2,b\n3,c\n', "Line 2 opens a quote"),
        ('y,g\n1,a\n2,"b\n3,c"\n4,d\n', "Line 3 opens a quote"),
        ("y,g\n1,a\n2,b\n9,Total\n", "line 4: 'Total' looks like a summary"),
        ('y,g\nno,"a\nyes,b\n', "Line 2 opens a quote"),
        ("y x g z\n1 2 a 5\n3   b 6\n", "Line 3 has 3 cells"),
        ("body mass y x g z\n1 2 3 a 5\n2 3 4 b 6\n", "Line 2 has 5 cells"),
        ("y x g\n1.5 2 site 1\n2.5 3 site 2\n", "Line 2 has 4 cells"),
        ("y,y,g\n1,2,a\n", "2 columns are named 'y'"),
        ("y,g\n", "no rows"),
        ("", "empty"),
        ("\0\1\2", "no rows"),
    ],
    ids=lambda value: repr(value[:25]),
)
def test_error_locates_invalid_cell_or_line(read_text, text, message):
    with pytest.raises(ConvlabError, match=message):
        read_text(text)


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("y;g\n1,234;a\n", ",", 1.234),
        ("y;g\n1,234;a\n", ".", 1234),
        ("y;g\n1.234;a\n", ",", 1234),
        ("y;x\n1,234;0,5\n", None, 1.234),
        ("y;x\n1.234;0.5\n", None, 1.234),
        ("y,g\n1.234,a\n", None, 1.234),
        ("y\tg\n1.234\ta\n", None, 1.234),
        ("y;g\n1.234;a\n1.234.567;b\n", None, 1234),
    ],
)
def test_decimal_mark_is_resolved_from_context(read_text, text, decimal, expected):
    assert read_text(text, decimal=decimal).y.iloc[0] == expected


def test_invalid_cells_in_unused_columns_are_ignored(read_text):
    frame = read_text("y,z,z,g\n1,2,3,a\n2,oops,4,b\n", "yg")
    assert list(frame["z...2"]) == ["2", "oops"]


def test_short_record_must_include_all_used_columns(read_text):
    text = "y,x,g,remark\n1.5,1,007\n-2.25,2,7,late\n1234.5,3,10\n"
    assert read_text(text)[["y", "x", "g"]].to_dict("list") == EXPECTED
    with pytest.raises(ConvlabError, match="Line 2 has 3 cells"):
        read_text(text, "", "")


def test_open_ended_ordinal_scale_is_factor(read_text):
    assert list(read_text("y,x\n1,0\n2,1\n3,2\n4,3+\n").x) == ["0", "1", "2", "3+"]
    with pytest.raises(ConvlabError, match="line 22: '20"):
        read_text("y,x\n" + "".join(f"1,{i}\n" for i in range(20)) + "1,20+\n")


def test_dose_labels_and_booleans_are_parsed(read_text):
    frame = read_text("y,x\nTRUE,10 mg\nfalse,20 mg\n")
    assert frame.to_dict("list") == {"y": [True, False], "x": ["10 mg", "20 mg"]}


def test_labels_are_normalized(read_text):
    assert list(read_text("y,g\n1,e\u0301\n2,é\n").g.cat.categories) == ["é"]
    assert set(read_text("y,x\n1,low dose\n2,low\u00a0dose\n").x) == {"low dose"}
    assert list(read_text("y,g\n1,10.0\n2,9.0\n3,9\n").g) == ["10", "9", "9"]
    assert list(read_text("y,g\n1,1.1\n2,1.10\n").g) == ["1.1", "1.10"]


def test_header_is_found_with_misspelled_variables(read_text):
    assert list(read_text("A title\n" + CLEAN, ["Y", "group"], "")) == ["y", "x", "g"]


def test_source_resolves_to_file_or_dataset(tmp_path):
    assert len(read_table("SleepStudy")) == 180
    (tmp_path / "trial.csv").touch()
    with pytest.raises(ConvlabError, match=r"Did you mean .*trial\.csv"):
        read_table(tmp_path / "trail.csv")
    with pytest.raises(ConvlabError, match="directory"):
        read_table(tmp_path)


def test_pandas_csv_round_trip(read_text):
    rng = np.random.default_rng(2)
    words = ["a,b", 'say "x"', "two\nlines", "#1", "=1+1", "<b>"]
    frame = pd.DataFrame({"x": rng.choice(words, 200), "y": rng.normal(size=200)})
    for separator in ",;\t":
        assert read_text(frame.to_csv(sep=separator))[["x", "y"]].to_dict("list") == frame.to_dict(
            "list"
        )


def test_text_reader_imports_no_other_reader(tmp_path):
    (tmp_path / "data.csv").write_text(CLEAN)
    script = (
        "import sys; from convlab.tables.read import read_table; read_table(sys.argv[1]); "
        "print(*{'rdata', 'pyreadstat', 'python_calamine', 'pyarrow.parquet'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "data.csv"])
    assert output.strip() == b""


@pytest.mark.parametrize("separator", " ,\t")
@pytest.mark.parametrize("mark", ["#", "# "])
def test_hash_prefix_is_removed_from_header(read_text, mark, separator):
    frame = read_text(mark + CLEAN.replace("\n", ",9\n").replace(",", separator))
    assert frame[["y", "x", "g"]].to_dict("list") == EXPECTED


@pytest.mark.parametrize("spelling", DEFAULT_MISSING)
def test_each_default_spelling_is_missing(tmp_path, spelling):
    (tmp_path / "gap.csv").write_text(f"y,g\n1,a\n2,{spelling}\n3,b\n")
    assert read_table(tmp_path / "gap.csv")["g"].isna().tolist() == [False, True, False]


@pytest.mark.parametrize("cell", ["0x10", "1_0", "1d3", "2.5f"])
def test_invalid_number_after_the_sample_is_rejected(read_text, cell):
    with pytest.raises(ConvlabError, match=f"line 2002: '{cell}'"):
        read_text("y,g\n" + "1.5,a\n" * 2000 + f"{cell},b\n")


@pytest.mark.parametrize(("encoding", "message"), [(None, "line 2.*mixes"), ("utf-8", "line 3")])
@pytest.mark.parametrize("label", ["Zürich", "Città", "€5"])
def test_mixed_encodings_in_used_column_are_rejected(tmp_path, encoding, message, label):
    path = tmp_path / "data.csv"
    path.write_bytes(f"y,g\n1,{label}\n".encode() + f"2,{label}\n".encode("cp1252"))
    with pytest.raises(ConvlabError, match=f"'g', {message}"):
        read_table(path, ["y"], ["g"], encoding=encoding)


@pytest.mark.parametrize("byte", [b"\xe9", b"\x81"])
@pytest.mark.parametrize(("label", "encoding"), [("Bern", None), ("Zürich", "utf-8")])
def test_invalid_byte_in_unused_column_is_ignored(tmp_path, byte, label, encoding):
    path = tmp_path / "data.csv"
    path.write_bytes(f"y,g,note\n1,{label},".encode() + byte + b"\n")
    assert list(read_table(path, ["y"], ["g"], encoding=encoding).g) == [label]
