import numpy as np
import pandas as pd
import pytest

from fastcmv._data.inputs import Inputs


def test_shapes_keep_their_order():
    inputs = Inputs.of({"z": 1, "a": ([0, 1], np.ones((2, 3))), "m": (1, 2), "s": pd.Series([1])})
    assert list(inputs.shapes.items()) == [("z", ()), ("a", (3,)), ("m", ()), ("s", ())]
    assert Inputs.of(inputs) is inputs
    assert Inputs.of(None) is Inputs.of({}) is None


def test_inputs_are_copied():
    values = np.ones(2)
    inputs = Inputs.of({"u": values})
    values[:] = 5
    assert inputs.by_name["u"].values.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, 2], "without names"),
        (pd.Series([1]), "without names"),
        (pd.DataFrame([[1]]), "name of its own"),
        (pd.DataFrame([[1, 2]], columns=["u", "u"]), "name of its own"),
        ({"u": [1, None]}, r"inputs\['u'\] is missing or infinite in row 1"),
        ({"u": []}, "empty"),
        ({"u": ([0, 1], [1])}, "2 times"),
        ({"u": "high"}, "text"),
    ],
)
def test_refusals(value, message):
    with pytest.raises(ValueError, match=message):
        Inputs.of(value)
