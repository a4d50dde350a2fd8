import pytest
import torch
from torch import nn
from torch.nn import functional

import dubio
from dubio.likelihoods import Categorical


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
