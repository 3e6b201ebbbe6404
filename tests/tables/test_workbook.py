from datetime import timedelta
from zipfile import ZipFile

import pytest

from convlab.errors import ConvlabError
from convlab.tables.read import read_table

XMLNS = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
STYLES = '<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="20"/></cellXfs></styleSheet>'
"""Style 1 is the built-in format h:mm."""
TABLE = [["y", "g"], [1.234, "007"], [2.345, 7]]


def format_cell(value, reference):
    if value is None:
        return ""
    if isinstance(value, timedelta):
        return f'<c r="{reference}" s="1"><v>{value / timedelta(days=1)}</v></c>'
    if isinstance(value, str):
        return f'<c r="{reference}" t="inlineStr"><is><t>{value}</t></is></c>'
    return f'<c r="{reference}"><v>{value!r}</v></c>'


def format_relationships(kind, targets):
    links = "".join(
        f'<Relationship Id="r{i}" Type="{RELATIONSHIPS}/{kind}" Target="{target}"/>'
        for i, target in enumerate(targets)
    )
    return f"<Relationships>{links}</Relationships>"


@pytest.fixture
def write_workbook(tmp_path):
    def write(merge=None, **sheets):
        with ZipFile(tmp_path / "book.xlsx", "w") as archive:
            sheet_elements = "".join(
                f'<sheet name="{n}" r:id="r{i}"/>' for i, n in enumerate(sheets)
            )
            archive.writestr(
                "xl/workbook.xml",
                f'<workbook {XMLNS} xmlns:r="{RELATIONSHIPS}">'
                f"<sheets>{sheet_elements}</sheets></workbook>",
            )
            archive.writestr("xl/styles.xml", STYLES)
            parts = [f"worksheets/{name}.xml" for name in sheets]
            archive.writestr(
                "_rels/.rels", format_relationships("officeDocument", ["xl/workbook.xml"])
            )
            archive.writestr("xl/_rels/workbook.xml.rels", format_relationships("worksheet", parts))
            for part, rows in zip(parts, sheets.values(), strict=True):
                data = "".join(
                    f'<row r="{r}">'
                    + "".join(format_cell(value, f"{'ABCD'[c]}{r}") for c, value in enumerate(row))
                    + "</row>"
                    for r, row in enumerate(rows, 1)
                )
                merged = f'<mergeCells><mergeCell ref="{merge}"/></mergeCells>' if merge else ""
                archive.writestr(
                    f"xl/{part}",
                    f"<worksheet {XMLNS}><sheetData>{data}</sheetData>{merged}</worksheet>",
                )
        return tmp_path / "book.xlsx"

    return write


@pytest.mark.parametrize("decimal", [None, ".", ","])
def test_sheet_and_header_are_located(write_workbook, decimal):
    offset = [["Trial"], [], *([None, *row] for row in TABLE)]
    path = write_workbook(Notes=[["Read me"]], Empty=[], Data=offset)
    frame = read_table(path, ["y"], ["g"], decimal=decimal)
    assert frame.to_dict("list") == {"y": [1.234, 2.345], "g": ["007", "7"]}


def test_ambiguous_sheet_requires_sheet_option(write_workbook):
    path = write_workbook(First=TABLE, Second=TABLE[:2])
    with pytest.raises(ConvlabError, match="'First', 'Second'"):
        read_table(path, ["y", "g"])
    with pytest.raises(ConvlabError, match="no sheet 'Third'"):
        read_table(path, ["y", "g"], sheet="Third")
    assert len(read_table(path, ["y", "g"], sheet="Second")) == 1


def test_error_reports_cell_reference(write_workbook):
    with pytest.raises(ConvlabError, match="cell B4 of sheet 'Data': 'lost'"):
        read_table(write_workbook(Data=[[], ["g", "y"], ["a", 1], ["b", "lost"]]), ["y", "g"])


def test_merged_cell_is_repeated_in_each_row(write_workbook):
    path = write_workbook(
        merge="A2:A3", Data=[["g", "y"], ["a", 0.1 + 0.2], [None, 1e-7], ["b", 3]]
    )
    assert read_table(path).to_dict("list") == {"g": ["a", "a", "b"], "y": [0.1 + 0.2, 1e-7, 3]}


def test_times_of_day_are_fractions_of_a_day(write_workbook):
    rows = [["time", "g"], [timedelta(hours=6), "a"], [timedelta(hours=18), "b"]]
    assert read_table(write_workbook(data=rows), ["time"]).time.tolist() == [0.25, 0.75]
    assert read_table(write_workbook(data=rows), [], ["time"]).time.iloc[0] == "06:00:00"
    rows.append([timedelta(hours=30), "c"])  # the format makes this a date in 1900
    with pytest.raises(ConvlabError, match="cell A4"):
        read_table(write_workbook(data=rows), ["time"])
