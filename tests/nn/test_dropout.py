import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

import dubio
from dubio.likelihoods import Categorical, Normal


class Tagger(nn.Module):
    """Dropout only inside attention, dicts in and out, and a class for each token."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 8), nn.Linear(8, 3)
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.3, batch_first=True)

    def forward(self, input_ids, attention_mask):
        words = self.words(input_ids)
        return {
            "logits": self.head(
                self.attention(words, words, words, key_padding_mask=attention_mask == 0)[0]
            )
        }


def test_attention_dropout_ignores_the_batch_and_its_padding():
    model, ids = dubio.mc_dropout(Tagger().eval(), Categorical()), torch.randint(9, (5, 7))
    padded = model.predict(
        {"input_ids": ids, "attention_mask": (torch.arange(7) < 4).expand(5, -1)}
    )
    alone = model.predict({"input_ids": ids[2:3, :4], "attention_mask": torch.ones(1, 4)})
    assert padded.probs.shape == (5, 7, 3)
    assert (padded.epistemic > 0).all()
    torch.testing.assert_close(alone.members, padded.members[:, 2:3, :4])


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(1, 8, 1), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        return self.last(functional.dropout2d(self.first(x), 0.5, self.training))


def test_functional_dropout_keeps_pixels_and_runs_once():
    network, rows = Segmenter().eval(), []
    network.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    predictive = dubio.mc_dropout(network, Categorical()).predict(torch.randn(3, 1, 4, 5))
    torch.testing.assert_close(predictive.probs.sum(1), torch.ones(3, 4, 5))
    assert (predictive.epistemic > 0).all()
    assert rows == [2, 2, 3]  # Two trials find its dropout, and one pass makes every draw.


def test_no_dropout_is_an_error():
    with pytest.raises(ValueError, match="no dropout"):
        dubio.mc_dropout(nn.Sequential(nn.Linear(2, 2), nn.Dropout(0)), Categorical()).predict(
            torch.ones(1, 2)
        )


class Between(nn.Module):
    """`step(self, x)` runs between two linear layers."""

    def __init__(self):
        super().__init__()
        self.first, self.last, self.dropout = nn.Linear(3, 8), nn.Linear(8, 2), nn.Dropout()
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("variance", torch.ones(8))

    def forward(self, x):
        return self.last(self.step(self.first(x)))

    def step(self, x):
        return self.dropout(x)


class NormalisingParent(Between):
    def step(self, x):
        x = functional.batch_norm(x, self.mean, self.variance, training=self.training, eps=1e-12)
        return self.dropout(x)


class NormalisingAndDropping(Between):
    def step(self, x):
        x = functional.batch_norm(x, self.mean, self.variance, training=self.training, eps=1e-12)
        return functional.dropout(x, 0.5, self.training)


class StochasticDepth(Between):
    def step(self, x):
        return self.dropout(x * torch.randint(2, (len(x), 1)) if self.training else x)


class Auxiliary(Between):
    def forward(self, x):
        output = super().forward(x)
        return {"main": output, "auxiliary": output} if self.training else output


class Gated(Between):
    def step(self, x):
        return functional.dropout(x) if self.training else x


class PartlyOff(Between):
    def step(self, x):
        return torch.dropout(functional.dropout(x, 0.9, training=False), 0.5, self.training)


@pytest.mark.parametrize(
    "kind",
    [NormalisingParent, NormalisingAndDropping, StochasticDepth, Auxiliary, Gated, PartlyOff],
)
def test_dropout_is_switched_on_and_nothing_else(kind):
    network, plain, x = kind(), Between(), torch.randn(5, 3)
    plain.load_state_dict(network.state_dict())
    found, expected = (dubio.mc_dropout(n, Categorical()).outputs(x) for n in (network, plain))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(network.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_dropout_that_is_written_as_off_is_named():
    class Off(Between):
        def step(self, x):
            return functional.dropout(x, 0.5, training=False)

    with pytest.raises(ValueError, match="training=False"):
        dubio.mc_dropout(Off(), Categorical()).predict(torch.ones(2, 3))


class Recurrent(nn.Module):
    def __init__(self, kind, layout, **options):
        super().__init__()
        self.rnn = kind(2, 6, 3, dropout=0.5, batch_first=layout == "rows", **options)
        self.layout = layout

    def forward(self, x):
        x = x if self.layout == "rows" else x.transpose(0, 1)
        if self.layout == "packed":
            x = rnn.pack_padded_sequence(x, [len(x)] * x.shape[1])
        state = self.rnn(x)[1]
        return (state[0] if isinstance(state, tuple) else state)[-1]


@pytest.mark.parametrize(
    ("kind", "layout", "both"),
    [
        (nn.LSTM, "rows", False),
        (nn.LSTM, "packed", True),
        (nn.GRU, "time", True),
        (nn.RNN, "rows", False),
    ],
)
def test_recurrent_dropout_matches_a_loop_and_ignores_the_batch(kind, layout, both):
    network, x = Recurrent(kind, layout, bidirectional=both), torch.randn(4, 4, 2)
    with torch.no_grad():
        loop = network(x.repeat(2000, 1, 1)).view(2000, 4, -1)
    model = dubio.mc_dropout(network.eval(), Normal(1.0), draws=300)
    predictive = model.predict(x)
    assert predictive.epistemic.mean().item() == pytest.approx(loop.var(0).mean().item(), rel=0.15)
    torch.testing.assert_close(predictive.mean, loop.mean(0), atol=0.06, rtol=0)
    torch.testing.assert_close(model.predict(x[2:3]).members, predictive.members[:, 2:3])


def test_a_learned_scale_must_be_fitted(tmp_path):
    network, x = (
        nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.1), nn.Linear(8, 1)),
        torch.randn(999, 2),
    )
    y = network.eval()(x).detach()[:, 0] + 0.1 * torch.randn(999)
    model = dubio.mc_dropout(network, Normal("learned"), loader=[(x, y)])
    assert model.predict(x).aleatoric_std.mean() == pytest.approx(0.1, rel=0.1)
    model = dubio.mc_dropout(network, Normal("learned"))
    with pytest.raises(ValueError, match="needs data"):
        model.predict(x)
    with pytest.raises(ValueError, match="needs data"):
        model.save(tmp_path / "model")
    dubio.fit(model, x, y, steps=20)
    model.save(tmp_path / "model")
    loaded = dubio.load(tmp_path / "model", network=copy.deepcopy(network))
    assert loaded.predict(x).std.equal(model.predict(x).std)
