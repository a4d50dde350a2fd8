import copy

import pytest
import torch
from helpers import convolutional, in_batches, stripes

import dubio
from dubio.likelihoods import Categorical

WRAPPERS = {
    "dropout": lambda network, loader: dubio.mc_dropout(network, Categorical()),
    "laplace": lambda network, loader: dubio.laplace(network, Categorical(), loader),
    **{
        f"{weights} {structure}": lambda network, loader, w=weights, s=structure: dubio.laplace(
            network, Categorical(), loader, weights=w, structure=s
        )
        for weights in ("last_layer", "all")
        for structure in ("kron", "diagonal")
    },
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_touch_nothing_ignore_the_batch_and_load_whole(name, trained, tmp_path):
    (x, y), before = stripes(100), copy.deepcopy(trained.state_dict())
    trained.train()[5].eval()
    model = WRAPPERS[name](trained, in_batches(x, y)).calibrate(in_batches(x, y), temperature=True)
    predictive = model.predict(x, batch_size=40)
    with pytest.raises(RuntimeError):
        model.predict(torch.ones(2, 7))
    model.save(tmp_path / "model")
    loaded = dubio.load(tmp_path / "model", network=convolutional())
    assert [layer.training for layer in trained] == [True] * 5 + [False, True, True]
    assert all(before[key].equal(value) for key, value in trained.state_dict().items())
    assert all(parameter.grad is None for parameter in trained.parameters())
    assert predictive.epistemic.mean() > 0
    torch.testing.assert_close(
        model.predict(x[77:78]).probs, predictive.probs[77:78], atol=1e-4, rtol=0
    )
    assert loaded.predict(x, batch_size=40).probs.equal(predictive.probs)
    assert loaded.predict_set(x).equal(model.predict_set(x))
