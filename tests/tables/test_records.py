import csv
import io
import random

import pytest

from convlab.tables.records import parse_records


def parse_with_standard_library(text, separator):
    """Return the starting line and the trimmed cells of each nonempty record."""
    lines = io.StringIO(text)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    records, line_number = [], 1
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            records.append((line_number, cells))
        line_number = reader.line_num + 1
    return records


@pytest.mark.parametrize("separator", ",\t| ")
def test_records_match_standard_library(separator):
    rng = random.Random(1)
    tokens = ["a", "é1", '"', '""', '"b c"', " ", "\n", "\n", separator, separator, separator]
    for _ in range(150):
        text = "".join(rng.choices(tokens, k=rng.randint(1, 40)))
        records = parse_records(text, separator, typical_width=rng.randint(1, 3))
        records = records.select(records.nonempty_counts > 0)
        rows = records.get_rows()
        expected = parse_with_standard_library(text, separator)
        assert list(zip(records.line_numbers, rows, strict=True)) == expected, repr(text)
        assert records.get_column(1).to_pylist() == [[*row, ""][1] for row in rows]
        assert list(records.nonempty_counts) == [sum(map(bool, row)) for row in rows]


def test_irregular_records_keep_their_order_in_a_long_file():
    lines = [f"{index},x" + ",y" * (index % 50_000 == 7) for index in range(150_000)]
    records = parse_records("\n".join(lines), ",", typical_width=2)
    assert records.get_column(0).to_pylist() == list(map(str, range(150_000)))
    assert list(records.line_numbers[records.widths == 3]) == [8, 50_008, 100_008]
