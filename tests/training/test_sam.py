import pytest
import torch
from helpers import convolutional, stripes
from torch import nn

import dubio
from dubio.likelihoods import Categorical


def test_sam_steps_by_the_uphill_gradient():
    weight = nn.Parameter(torch.tensor([3.0, 4.0]))
    dubio.SAM(torch.optim.SGD([weight], lr=0.1), rho=1).step(
        lambda: (weight.square().sum() / 2).backward()
    )
    assert weight.tolist() == pytest.approx([3 - 0.36, 4 - 0.48])


def test_sam_updates_batch_norm_once_a_step():
    model = dubio.Model(convolutional(), Categorical())
    dubio.fit(
        model, *stripes(60), steps=7, optimizer=dubio.SAM(torch.optim.Adam(model.parameters()))
    )
    assert model.network[1].num_batches_tracked == 7
