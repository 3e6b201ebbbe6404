import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import convlab
from convlab.formula.build import build_design

FORMULA = "y ~ day + (1 | g)"
DATES = [datetime.datetime(2021, 9, 1) + datetime.timedelta(days) for days in (0, 3, 17, 45, 200)]


@pytest.fixture
def read_days(tmp_path):
    def read_days(cells, **options):
        table = pd.DataFrame({"y": 1.5, "day": cells, "g": np.arange(len(cells)) % 2})
        table.to_csv(tmp_path / "data.csv", index=False)
        table = convlab.read_table(tmp_path / "data.csv", FORMULA, **options)
        return build_design(FORMULA, table).encoder.build_full_matrix(table.dropna())[:, 1].tolist()

    return read_days


def count_days(*dates):
    return [(date - datetime.datetime(1970, 1, 1)) / datetime.timedelta(1) for date in dates]


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y年%m月%d日", "%d.%m.%Y", "%d. %m. %Y", "%m/%d/%Y"),
        *("%m/%d/%y", "%d-%b-%y", "%d%b%Y", "%d %B %Y", "%b %d, %Y", "%A, %B %d, %Y"),
    ],
)
def test_date_formats_are_read_as_days(read_days, date_format):
    cells = [date.strftime(date_format) for date in DATES]
    assert read_days([*cells, "", "NA", "-"]) == count_days(*DATES)


@pytest.mark.parametrize(
    "time_format",
    ["%Y-%m-%d 18:00", "%Y-%m-%dT20:00:00+02:00", "%m/%d/%Y 6:00 PM", "%d%b%Y:18:00:00.000"],
)
def test_times_are_fractions_of_a_utc_day(read_days, time_format):
    actual = read_days([date.strftime(time_format) for date in DATES])
    assert actual == [day + 0.75 for day in count_days(*DATES)]


@pytest.mark.parametrize(
    ("order", "expected"), [("dmy", (2003, 2, 1)), ("mdy", (2003, 1, 2)), ("ymd", (2001, 2, 3))]
)
def test_date_order_resolves_ambiguity(read_days, order, expected):
    days = read_days(["01/02/03", "04/05/06"], date_order=order)
    assert days[:1] == count_days(datetime.datetime(*expected))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/01/2021", "01/02/2021"], "line 3: .* 2021-02-01 or 2021-01-02.*date_order"),
        (["21/03/01", "21/03/25"], "2001-03-21 or 2021-03-01"),
        (["18-06-15", "19-06-15", "20-06-15"], "2015-06-18 or 2018-06-15"),
        (["25/03/21", "26/03/21"], "2021-03-25 or 2025-03-21"),
        (["13/01/2021", "14/01/2021", "01/15/2021"], "line 4: '01/15/2021' is not a date"),
        (["2021-01-03", "13/03/2021"], "line 3: .* another format"),
        (["2021-02-28", "2021-02-30"], "line 3: '2021-02-30' is not a date"),
        (["2021-02-27", "2021-02-28", "unknown"], "line 4: 'unknown' is not a date"),
        (["1. März 2021", "2. Mai 2021"], "line 2: .* is not a date"),
        (["03/25/55", "03/25/75"], "line 2: .* century"),
    ],
)
def test_ambiguous_or_invalid_dates_are_rejected(read_days, cells, message):
    with pytest.raises(convlab.ConvlabError, match=message):
        read_days(cells)


def test_ambiguous_dates_are_valid_as_labels_or_unused(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("y,day,g\n1,01/02/2021,a\n2,01/03/2021,b\n3,01/03/2021,b\n")
    for formula in ("y ~ (1 | day)", "y ~ factor(day) + (1 | g)", "y ~ (1 | g)", None):
        assert convlab.read_table(path, formula).day.iloc[0] == "01/02/2021"
    with pytest.raises(convlab.ConvlabError, match="date_order"):
        build_design(FORMULA, convlab.read_table(path))


def test_text_dates_in_memory_and_parquet_are_days(tmp_path):
    table = pd.DataFrame({"y": 1.0, "day": [f"{date:%d.%m.%Y}" for date in DATES], "g": [*"aabbb"]})
    table.to_parquet(tmp_path / "data.parquet")
    for data in (table, convlab.read_table(tmp_path / "data.parquet", FORMULA)):
        design = build_design(FORMULA, data)
        assert design.fixed[:, 1].tolist() == count_days(*DATES)
        assert design.encoder.build_full_matrix(pd.DataFrame({"day": ["1970-01-05"]}))[0, 1] == 4


@pytest.fixture(params=["csv", "parquet", "dta"])
def write_table(request, tmp_path):
    def write_table(cells):
        table = pd.DataFrame({"y": 1.5, "day": list(cells) * 2, "g": np.repeat([0, 1], len(cells))})
        path = tmp_path / f"data.{request.param}"
        writers = {"csv": table.to_csv, "parquet": table.to_parquet, "dta": table.to_stata}
        writers[request.param](path)
        return path, table

    return write_table


@pytest.mark.parametrize("date_count", [2, 5])
@pytest.mark.parametrize("convert", [int, float, str])
def test_compact_dates_need_date_order_in_every_format(write_table, convert, date_count):
    dates = DATES[:date_count]
    path, frame = write_table([convert(f"{date:%Y%m%d}") for date in dates])
    for table in (frame, convlab.read_table(path, FORMULA)):
        for term in ("day", "scale(day)"):
            with pytest.raises(convlab.ConvlabError, match=r"YYYYMMDD.*date_order"):
                build_design(f"y ~ {term} + (1 | g)", table)
        assert build_design("y ~ as.numeric(day) + (1 | g)", table).fixed[0, 1] == 20210901
        assert build_design("y ~ factor(day) + (1 | g)", table).fixed.shape[1] == date_count
    table = convlab.read_table(path, FORMULA, date_order="ymd")
    assert build_design(FORMULA, table).fixed[:date_count, 1].tolist() == count_days(*dates)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["March 2021", "April 2021"], "without a day"),
        (["Mar-21", "Apr-21"], "without a day"),
        (["1-Mar", "15-Apr"], "without a day"),
        (["2021-03", "2021-04"], "without a day"),
        (["03/2021", "11/2021"], "without a day"),
        (["1 janv. 21", "2 févr. 21"], "not English"),
        (["0 days", "1 days"], "durations"),
        (["0 days 12:00:00", "1 day, 2:00:00"], "durations"),
        (["09:30", "14:30:00"], "times of day"),
        (["10%", "12.5 %"], "percentages"),
        (["$10", "$1,200.50"], "money"),
    ],
)
def test_quantities_in_text_need_explicit_factor(write_table, cells, message):
    path, frame = write_table(cells)
    for table in (frame, convlab.read_table(path, FORMULA)):
        with pytest.raises(convlab.ConvlabError, match=rf"{message}.*factor\(day\)"):
            build_design(FORMULA, table)
        assert build_design("y ~ factor(day) + (1 | g)", table).fixed.shape[1] == 2


def test_dictionary_encoded_dates_need_explicit_factor():
    days = pa.array(["2021-03-01", "2021-03-05"] * 2).dictionary_encode()
    table = pa.table({"y": [1.0, 2, 4, 8], "day": days, "g": [*"aabb"]}).to_pandas()
    with pytest.raises(convlab.ConvlabError, match="dictionary-encoded column of dates"):
        build_design(FORMULA, table)
    assert build_design("y ~ factor(day) + (1 | g)", table).fixed[:, 1].tolist() == [0, 1, 0, 1]
