from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import dubio
from dubio import storage
from dubio.likelihoods import Normal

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


def test_a_class_is_known_by_its_tag_and_not_its_name(town_model, tmp_path):
    @storage.storable("tests.ensemble")
    @dataclass
    class Ensemble:
        size: int

    storage.write(tmp_path / "own", [Ensemble(3), Ensemble])
    assert storage.read(tmp_path / "own") == [Ensemble(3), Ensemble]
    town_model.save(tmp_path / "model")
    assert type(dubio.load(tmp_path / "model").fitted_.core) is type(town_model.fitted_.core)
    for tag in ("core.ensemble", "tensor"):
        with pytest.raises(ValueError, match="is taken"):
            storage.storable(tag)(Ensemble)
    with pytest.raises(TypeError, match="needs a tag"):
        storage.storable(Ensemble)


def test_a_subclass_is_saved_as_the_class_that_it_extends(tmp_path):
    class Mine(dubio.Energy):
        pass

    Mine().save(tmp_path / "detector")
    assert type(dubio.load(tmp_path / "detector")) is dubio.Energy


def test_layers_keep_settings_that_differ():
    first, second = (nn.Sequential(Normal(1.0), Normal(1.0)) for _ in range(2))
    first[1].min_std = 0.5
    storage.ModuleState.of(first).load_into(second)
    assert [layer.min_std for layer in second] == [first[0].min_std, 0.5]


def test_a_header_too_large_to_open_is_refused_at_save(tmp_path):
    """Quotes are escaped twice on their way into the header, so each takes four bytes."""
    storage.write(path := tmp_path / "model", '"' * 24_990_000)
    with pytest.raises(ValueError, match="a file holds 100"):
        storage.write(path, '"' * 25_000_000)
    assert len(storage.read(path)) == 24_990_000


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
        (lambda header: header | {"dubio": "0"}, "not a dubio model"),
        (lambda header: header | {"dubio": "1", "tree": '{"Head": 1}'}, "not laid out"),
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
