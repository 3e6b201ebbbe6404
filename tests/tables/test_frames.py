from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from convlab.errors import ConvlabError
from convlab.tables.frames import convert_to_frame


def test_dataframe_is_returned_unchanged():
    frame = pd.DataFrame({"y": [1]})
    assert convert_to_frame(frame) is frame


def test_dict_pairs_rows_by_position():
    frame = convert_to_frame(
        {"y": pd.Series([1, 2], index=[9, 3]), "x": np.array([5, 6]), "g": ("a", "b")}
    )
    assert frame.to_dict("list") == {"y": [1, 2], "x": [5, 6], "g": ["a", "b"]}


def test_arrow_preserves_level_order_and_converts_decimals():
    levels = pa.DictionaryArray.from_arrays(pa.array([1, 0], pa.uint32()), ["low", "high"])
    frame = convert_to_frame(pa.table({"g": levels, "y": [Decimal("1.5"), Decimal("0.3")]}))
    assert list(frame.g.cat.categories) == ["low", "high"]
    assert list(frame.g) == ["high", "low"]
    assert list(frame.y) == [1.5, 0.3]


def test_polars_preserves_level_order_and_nulls():
    pl = pytest.importorskip("polars")
    levels = pl.Series(["high", "low"], dtype=pl.Enum(["low", "high"]))
    frame = convert_to_frame(pl.DataFrame({"g": levels, "s": ["a", None], "y": [1.5, None]}))
    assert list(frame.g.cat.categories) == ["low", "high"]
    assert frame.isna().sum().to_dict() == {"g": 0, "s": 1, "y": 1}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[1, 2]], "not list"),
        (pd.Series([1]), "not Series"),
        ({"y": 1}, "'y' must be a sequence"),
        ({"y": np.ones((2, 2))}, "one dimension"),
        ({"y": [1, 2], "g": [1]}, "'g' has 1"),
        ({"y": pd.Series([1, 2]), "g": pd.Series([1, 2], index=[1, 0])}, "different indexes"),
    ],
)
def test_invalid_table_is_rejected(data, message):
    with pytest.raises(ConvlabError, match=message):
        convert_to_frame(data)
