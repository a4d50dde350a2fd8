import json

import numpy as np
import pytest
import saved_models
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

import dubio
from dubio import storage

SAVED = saved_models.FOLDER
leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(
    st.recursive(
        leaves,
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(leaves, inner),
        max_leaves=8,
    )
)
def test_values_round_trip(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("round") / "file"
    storage.write(path, value)
    assert repr(storage.read(path)) == repr(value)


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("*/*.dubio")), ids=lambda p: f"{p.parent.name}-{p.stem}"
)
def test_every_format_still_opens(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    answers = dubio.load(path).predict_frame(dubio.read_table(path.parent / "rows.csv"))
    for name, values in expected.items():
        exact = isinstance(values[0], str)
        assert answers[name].tolist() == (values if exact else pytest.approx(values, 1e-5, 1e-9))


@pytest.mark.parametrize("name", saved_models.NAMES)
def test_a_saved_model_gives_the_same_answers(name):
    path = SAVED / "1" / f"{name}.dubio"
    found = saved_models.answers(saved_models.load(path), path)
    for key, values in json.loads(path.with_suffix(".json").read_text()).items():
        exact = isinstance(values[0], str)
        assert found[key] == (values if exact else pytest.approx(values, 1e-5, 1e-6)), key


def test_each_format_has_saved_models():
    assert sorted(int(folder.name) for folder in SAVED.glob("[0-9]*")) == list(
        range(1, storage.FORMAT_VERSION + 1)
    )


def test_altered_files_are_refused_or_unchanged(town_model, tmp_path):
    town_model.save(path := tmp_path / "model")
    original, rng = path.read_bytes(), np.random.default_rng(0)
    header = int.from_bytes(original[:8], "little")
    for trial in range(300):
        altered = bytearray(original[: rng.integers(len(original))] if trial % 5 == 0 else original)
        altered[rng.integers(min(len(altered), header if trial % 2 else len(altered)))] ^= (
            rng.integers(1, 256)
        )
        path.write_bytes(altered)
        try:
            dubio.load(path).save(path)
        except ValueError:
            continue
        assert storage.read(path).fitted.conformal.scores.equal(town_model.fitted_.conformal.scores)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header | {"dubio": "99"}, "upgrade dubio"),
        (lambda header: {}, "not a dubio model"),
        (lambda header: header | {"tree": '{"eval": ["1"]}'}, "not laid out"),
        (lambda header: header | {"tree": "[" * 100_000}, "not laid out"),
        (
            lambda header: (
                header
                | {"tree": header["tree"].replace('"members", 10]', '"members", 9999999999]')}
            ),
            "not laid out",
        ),
    ],
)
def test_forged_files_are_refused(change, message, town_model, tmp_path):
    town_model.save(path := tmp_path / "model")
    with safe_open(path, "pt") as file:
        names = file.keys()
        header = change(file.metadata())
        tensors = {name: file.get_tensor(name).clone() for name in names}
    save_file(
        tensors, path, header | {"sha256": storage.file._digest(header.get("tree", ""), tensors)}
    )
    with pytest.raises(ValueError, match=message):
        dubio.load(path)


def test_a_pickle_is_not_opened(tmp_path):
    torch.save({"a": 1}, tmp_path / "model")
    with pytest.raises(ValueError, match="not a dubio model"):
        dubio.load(tmp_path / "model")
