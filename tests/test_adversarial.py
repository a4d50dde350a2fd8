import torch
from torch import nn

from dubio import adversarial


def test_fgsm_on_a_linear_model_is_the_worst_case():
    network, x = nn.Linear(5, 1), torch.randn(8, 5)
    expected = x - 0.1 * network.weight.detach().sign()
    for attack in (adversarial.fgsm, adversarial.pgd):
        torch.testing.assert_close(attack(network, x, torch.ones(8), 0.1), expected)
