import csv

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import mechx

NUMBERS = st.floats(-1e300, 1e300)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.data(), arrays(np.float64, array_shapes(max_dims=3, min_side=0, max_side=3), elements=NUMBERS))
def test_json_keeps_everything(tmp_path_factory, data, values):
    labels, *axes = (data.draw(st.lists(st.text(), min_size=n, max_size=n)) for n in values.shape)
    scores = mechx.Scores(
        values, labels, "test", data.draw(st.text()), axes=axes, errors=abs(values), info={"a": [1.5]}
    )
    path = tmp_path_factory.mktemp("scores") / "s.json"
    scores.save(path)
    loaded = mechx.load(path)
    assert np.array_equal(loaded.values, values) and np.array_equal(loaded.errors, abs(values))
    assert (loaded.labels, loaded.axes, loaded.model, loaded.a) == (labels, axes, scores.model, [1.5])


def test_top_and_frames():
    scores = mechx.Scores([[1, -5], [3, 2]], ["a0", "a1"], "test", axes=[["h0", "h1"]], cell="{}.{}")
    assert scores.top(2) == [("a1.h0", 3), ("a1.h1", 2)] and scores.top(1, by="magnitude") == [("a0.h1", -5)]
    assert scores.to_frame().values.tolist()[1] == ["a0", "h1", -5]


def test_csv_holds_no_formula(tmp_path):
    mechx.Scores([-1, 2, 3], ["=1+1", " @x", 'a,"b"'], "test").save(tmp_path / "s.csv")
    with (tmp_path / "s.csv").open(newline="") as file:
        assert list(csv.reader(file))[1:] == [["'=1+1", "-1.0"], ["' @x", "2.0"], ['a,"b"', "3.0"]]


def test_nan_is_an_error_that_names_the_method():
    with pytest.raises(mechx.MechxError, match="NaN or infinity in the result of test"):
        mechx.Scores([float("nan")], ["a"], "test")
