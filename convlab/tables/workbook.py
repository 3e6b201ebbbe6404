"""Reader for Excel and OpenDocument workbooks."""

import datetime
import io
import re

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum

from convlab.tables import layout
from convlab.tables.grid import Grid
from convlab.tables.request import ReadRequest
from convlab.tables.strings import trim_whitespace


def read_excel(content: bytes, request: ReadRequest) -> pd.DataFrame:
    """Return the table on the requested sheet of the Excel workbook in `content`."""
    return _read_workbook(content, request, load_merged_cells=True)


def read_open_document(content: bytes, request: ReadRequest) -> pd.DataFrame:
    """Return the table on the requested sheet of the OpenDocument workbook in `content`."""
    # calamine does not report the merged cells of this format.
    return _read_workbook(content, request, load_merged_cells=False)


def _read_workbook(content: bytes, request: ReadRequest, load_merged_cells: bool) -> pd.DataFrame:
    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    titles = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    sheets, header_indices, headings = {}, {}, {}
    for title in [request.sheet] if request.sheet in titles else titles:
        sheet = book.get_sheet_by_name(title, load_merged_cells=load_merged_cells)
        first_rows = sheet.to_python(skip_empty_area=False, nrows=layout.MAX_HEADER_ROW)
        first_text = [[_format_cell(cell) for cell in row] for row in first_rows]
        if (index := layout.find_header_row(first_text, request)) is not None:
            sheets[title], header_indices[title], headings[title] = sheet, index, first_text[index]
    # A sheet with a single column, such as notes, is a candidate only if there is no other.
    tables = {title: row for title, row in headings.items() if layout.count_nonempty(row) > 1}
    title = request.select_table(tables or headings, "sheet")
    first_row = header_indices[title] + 1
    rows = _read_rows(sheets[title], first_row, load_merged_cells)
    names = [request.resolve_heading(cell) for cell in headings[title]]
    columns = []
    for index, name in enumerate(names):
        mark = None if name in request.labels else request.decimal or "."
        text = pa.array([_format_cell(row[index], mark) for row in rows], pa.large_string())
        columns.append(trim_whitespace(text))
    grid = Grid(
        names,
        columns,
        first_row + 1 + np.arange(len(rows)),
        lambda row, column: f"cell {_format_column_letters(column)}{row} of sheet {title!r}",
        request.missing,
    )
    return layout.convert_grid(grid, request)


def _read_rows(sheet: CalamineSheet, first_row: int, fill_merged_cells: bool) -> list[list]:
    """Return the rows from `first_row` on, with a vertically merged cell repeated in each."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in (fill_merged_cells and sheet.merged_cell_ranges) or ():
        if top >= first_row:
            for row in rows[top + 1 : bottom + 1]:
                if left < len(row):
                    row[left] = rows[top][left]
    return rows[first_row:]


def _format_cell(cell: object, decimal_mark: str | None = None) -> str:
    """Format `cell` as text. With `decimal_mark`, a number parses back to the same double."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, datetime.time) and decimal_mark is not None:
        cell = datetime.datetime.combine(datetime.date.min, cell) - datetime.datetime.min
    if isinstance(cell, datetime.timedelta):
        cell = cell / datetime.timedelta(days=1)
    if not isinstance(cell, float):
        return str(cell)
    text = repr(cell).removesuffix(".0")
    if decimal_mark is None:
        return text
    # A fourth decimal prevents the point in 1.234 from being parsed as a thousands separator.
    return re.sub(r"(\.\d{3})$", r"\g<1>0", text).replace(".", decimal_mark)


def _format_column_letters(index: int) -> str:
    prefix = _format_column_letters(index // 26 - 1) if index >= 26 else ""
    return prefix + chr(ord("A") + index % 26)
