import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dubio
from dubio.files.table import Table
from dubio.tabular.features.encoder import Encoder


@given(
    st.lists(
        st.tuples(
            st.none() | st.floats(-1e9, 1e9).map(lambda v: round(v, 3)),
            st.sampled_from(["a b", "c", None]),
        ),
        min_size=1,
    ),
    st.sampled_from([".", ","]),
)
def test_encoding_is_the_same_from_text_and_for_any_batch(rows, mark):
    frame = pd.DataFrame([(0.5, "c"), *rows], columns=["n", "c"])
    typed = frame.assign(
        n=[None if pd.isna(v) else f" {v:.4f}".replace(".", mark) for v in frame.n],
        c=frame.c.str.upper(),
    )
    encoder = Encoder.fit(Table(frame), [], dubio.Dialect(), {})
    expected = encoder.encode(encoder.read(Table(frame))).numpy()
    assert not np.isinf(expected).any()
    assert encoder.encode(encoder.read(Table(typed))).numpy() == pytest.approx(
        expected, nan_ok=True
    )
    assert encoder.encode(encoder.read(Table(typed[-1:]))).numpy() == pytest.approx(
        expected[-1:], nan_ok=True
    )
