import torch
from torch import nn

import dubio
from dubio.likelihoods import Normal
from dubio.nn.roles import StartsFromData


def test_any_layer_with_a_kl_method_is_penalised():
    class Own(nn.Linear):
        def kl(self):
            return torch.tensor(30.0)

    own, plain, x = Own(1, 1), nn.Linear(1, 1), torch.randn(5, 1)
    plain.load_state_dict(own.state_dict())
    penalised, free = (dubio.Model(layer, Normal(1.0)).loss(x, x, 10) for layer in (own, plain))
    torch.testing.assert_close(penalised, free + 3)


class Constant(StartsFromData):
    def __init__(self, size):
        super().__init__()
        self.output = nn.Parameter(torch.zeros(size))

    def forward(self, x):
        return self.output.expand(len(x), -1)

    def start(self, x, y):
        self.output[0] = y.mean()
        return y.std(0)

    def start_scales(self, raw, noise):
        self.output[1:] = raw


def test_a_layer_that_starts_from_data_starts_the_noise_too():
    x, y = torch.zeros(50, 1), 7 + 3 * torch.randn(50)
    for size, scale in [(1, "learned"), (2, "predicted")]:
        model = dubio.Model(Constant(size), Normal(scale))
        model.start(x, y)
        predictive = model.predict(x[:1])
        torch.testing.assert_close(predictive.mean[0], y.mean())
        torch.testing.assert_close(predictive.std[0], y.std(), atol=1e-4, rtol=0)
