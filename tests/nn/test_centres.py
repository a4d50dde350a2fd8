from helpers import stripes
from torch import nn

import dubio
from dubio.likelihoods import Categorical
from dubio.nn import CentreLoss


def test_centre_loss_tightens_classes():
    (x, y), spreads = stripes(300), []
    for strength in (0.0, 1.0):
        network = nn.Sequential(
            nn.Flatten(), nn.Linear(36, 4), CentreLoss(4, 3, strength=strength), nn.Linear(4, 3)
        )
        dubio.fit(dubio.Model(network, Categorical()), x, y, steps=200)
        features = network[:2](x).detach()
        spreads.append(features[y == 0].var(0).sum())
    assert spreads[1] < spreads[0] / 3
