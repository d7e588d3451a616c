import math
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from fastcmv._data.numbers import as_floats

nan = math.nan
MASKED = np.ma.array([1, 99, 3], mask=[0, 1, 0])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (3, 3.0),
        (np.ma.masked, nan),
        ([1, None, Decimal(3)], [1, nan, 3]),
        ([1, pd.NA, 3], [1, nan, 3]),
        (MASKED, [1, nan, 3]),
        (list(MASKED), [1, nan, 3]),
        ([MASKED, [4, 5, 6]], [[1, nan, 3], [4, 5, 6]]),
        (np.arange(6, dtype=">f4").reshape(2, 3).T[::2], [[0, 3], [2, 5]]),
        *[(pd.Series([1, None], dtype=d), [1, nan]) for d in ("Int8", "Float32", "boolean", "O")],
        (pd.Series([1, None, 3], dtype="category"), [1, nan, 3]),
        (pd.DataFrame({"a": [True], "b": pd.array([None], "Int64")}), [[1, nan]]),
    ],
)
def test_containers(value, expected):
    floats = as_floats(value, "y")
    np.testing.assert_array_equal(floats, np.array(expected, float), strict=True)
    assert type(floats) is np.ndarray and floats.flags.c_contiguous


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, "2"], "y must.*row 1: text"),
        (pd.DataFrame({"a": [1], "site": ["x"]}), "column 'site' of y.*text"),
        (np.array([1j]), "complex"),
        (np.array([1], "M8[ns]"), "dates"),
        (np.array([1], "m8[ns]"), "durations"),
        (pd.Series(pd.date_range("2020", periods=2, tz="UTC")), "dates"),
        ([[1, 2], [3]], "different lengths"),
        ({"a": 1}, "a dict"),
    ],
)
def test_refusals(value, message):
    with pytest.raises(ValueError, match=message):
        as_floats(value, "y")
