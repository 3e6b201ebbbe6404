"""A fast reader for delimited text in which every line below the header is an observation.

Arrow converts the columns of plain decimals while it parses, on all cores. The other columns are
dictionary-encoded, so that type inference and validation see each distinct cell once. The result
is that of `layout.convert_grid`, which must take over if any row might need to be dropped.
"""

from collections.abc import Callable
from functools import cache
from multiprocessing.pool import ThreadPool

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from convlab.tables import layout
from convlab.tables.dates import COMPACT_DATE
from convlab.tables.grid import Grid
from convlab.tables.missing import get_missing_spellings, mask_missing_text
from convlab.tables.numbers import DecimalContext, find_plain_decimal_mark
from convlab.tables.request import ReadRequest
from convlab.tables.strings import (
    SAMPLE_SIZE,
    WHITESPACE,
    TextColumn,
    all_match,
    any_true,
    has_only_digits,
    trim_whitespace,
)
from convlab.tables.summaries import find_keyword_rows

_TYPE_SAMPLE_SIZE = 100
"""The rows that select the columns to parse as doubles. The choice affects only the speed."""
_MIN_BLOCK_SIZE, _BLOCK_SIZE_PER_COLUMN = 1 << 20, 1 << 14
"""In bytes. A block should fit in the cache, but each has a fixed cost for every column."""
_IRREGULAR_CELL = r'[\r\n]|^ +"'
"""A cell that spans lines, or that has padding before its quote."""


def read_regular_columns(
    body: memoryview,
    names: list[str],
    first_line: int,
    parse_head: Callable[[int], Grid],
    request: ReadRequest,
) -> tuple[list[TextColumn | pd.Series], DecimalContext] | None:
    """Parse `body` into columns, or return None if one of its lines may not be an observation.

    Parameters
    ----------
    body
        The UTF-8 lines below the header.
    names, first_line
        The headings, and the line number at which `body` starts.
    parse_head
        Returns the grid of the given number of leading lines of `body`.
    request
        The variables and the reading options.

    Returns
    -------
    columns : list
        A series for each column of plain decimals, and the text of each other column.
    context : DecimalContext
        The evidence for the file's decimal mark.
    """
    head = parse_head(_TYPE_SAMPLE_SIZE)
    is_aligned = head.names == names and head.line_numbers[:1].tolist() == [first_line]
    if not is_aligned or layout.drop_annotation_rows(head) is not head:
        return None
    infer_marks = cache(lambda: layout.infer_file_marks(parse_head(SAMPLE_SIZE), request))
    context = DecimalContext(request.decimal, head.separator, infer_marks)
    samples = map(head.get_column, range(len(names)))
    marks = [_find_decimal_mark(sample, context, request) for sample in samples]
    mark = "," if "," in marks else "."
    types = {
        str(i): pa.float64() if each == mark else pa.large_string() for i, each in enumerate(marks)
    }
    block_size = max(_MIN_BLOCK_SIZE, _BLOCK_SIZE_PER_COLUMN * len(types))
    try:
        table = csv.read_csv(
            pa.py_buffer(body),
            csv.ReadOptions(column_names=list(types), block_size=block_size),
            csv.ParseOptions(delimiter=head.separator, ignore_empty_lines=False),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=types,
                null_values=get_missing_spellings(request.missing),
                decimal_point=mark,
            ),
        )
    except pa.ArrowInvalid:
        return None
    if _has_empty_row(table):
        return None

    def convert_column(name: str, cells: pa.ChunkedArray) -> TextColumn | pd.Series | None:
        if cells.type == pa.float64():
            return pd.Series(np.require(cells.to_numpy(), requirements="W"), copy=False)
        return _encode_text(name, cells, first_line, request)

    # Unlike an executor, this pool also works after the main thread has returned.
    with ThreadPool(pa.cpu_count()) as pool:
        converted = pool.starmap(convert_column, zip(names, table.columns, strict=True))
        columns = [column for column in converted if column is not None]
    return (columns, context) if len(columns) == len(types) else None


def _find_decimal_mark(
    sample: TextColumn, context: DecimalContext, request: ReadRequest
) -> str | None:
    """Return the mark with which Arrow can parse the column of `sample`, or None if it cannot."""
    may_be_dates = request.date_order == "ymd" and all_match(sample.text, COMPACT_DATE)
    if sample.name in request.labels or may_be_dates:
        return None
    return find_plain_decimal_mark(sample.text, context)


def _has_empty_row(table: pa.Table) -> bool:
    """Return whether a row may have no text. Among doubles, `NA` also counts as empty."""
    is_empty = pa.scalar(True)
    for cells in sorted(table.columns, key=lambda cells: cells.type != pa.float64()):
        is_text = cells.type != pa.float64()
        is_blank = pc.equal(pc.utf8_trim(cells, WHITESPACE), "") if is_text else cells.is_null()
        if not any_true(is_empty := pc.and_(is_empty, is_blank)):
            return False
    return True


def _encode_text(
    name: str, cells: pa.ChunkedArray, first_line: int, request: ReadRequest
) -> TextColumn | None:
    """Return `cells` as a column, or None if a cell may belong to a row that is no observation."""
    sample = cells[:SAMPLE_SIZE].combine_chunks()
    # Encoding costs more than it saves for row numbers and other integers that rarely repeat.
    if (
        name not in request.labels
        and has_only_digits(sample)
        and 2 * len(sample.unique()) > len(sample)
    ):
        distinct, codes = cells.combine_chunks(), None
    else:
        chunks = cells.dictionary_encode().chunks
        distinct = chunks[0].dictionary
        codes = np.concatenate([chunk.indices for chunk in chunks])
    text = trim_whitespace(distinct)
    if (name and any_true(pc.equal(text, name))) or find_keyword_rows(text):
        return None
    if not has_only_digits(distinct) and (
        any_true(pc.match_substring_regex(distinct, _IRREGULAR_CELL))
        or any_true(pc.match_substring_regex(text, layout.COMMENT_START))
    ):
        return None
    text = mask_missing_text(text, request.missing)
    source = cells if codes is not None and text.equals(distinct) else None
    return TextColumn(name, text, lambda row: f"line {first_line + row}", codes, source)
