import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import dubio


def messages(n, seed):
    """Each of four topics has a hundred words of its own, so no few words tell them apart."""
    rng = np.random.default_rng(seed)
    topics = rng.integers(0, 4, n)
    words = np.c_[
        100 * topics[:, None] + rng.integers(0, 100, (n, 4)), rng.integers(0, 400, (n, 2))
    ]
    return [" ".join(f"w{word}" for word in row) for row in words], topics


def test_a_text_column_is_read_by_all_its_words(tmp_path):
    (texts, y), (new, new_y) = messages(700, 0), messages(300, 1)
    dubio.Classifier().fit(pd.DataFrame({"text": texts}), y).save(tmp_path / "model")
    model = dubio.load(tmp_path / "model")
    assert model.score({"text": new}, new_y) > 0.95
    assert model.predict_proba({"text": new[7]}) == pytest.approx(
        model.predict_proba({"text": new})[7:8]
    )
    assert len(model.predict_frame(pd.DataFrame({"text": []}))) == 0


def test_a_pipeline_may_hand_over_a_wide_sparse_matrix():
    (texts, y), (new, new_y) = messages(700, 0), messages(300, 1)
    rng = np.random.default_rng(0)
    y, new_y = rng.normal(y, 0.2), rng.normal(new_y, 0.2)
    pipeline = make_pipeline(TfidfVectorizer(), dubio.Regressor()).fit(texts, y)
    assert pipeline.score(new, new_y) > 0.7
    lower, upper = pipeline[-1].predict_interval(pipeline[:-1].transform(new)).T
    assert 0.85 < np.mean((lower <= new_y) & (new_y <= upper)) < 0.98
    assert pipeline[-1].n_features_in_ == 400
