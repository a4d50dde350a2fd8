import numpy as np
import pytest
import torch
from scipy import signal, stats

from dubio.inference.samplers import Point, diagnose, hamiltonian


def r_hat_of_the_paper(draws):
    """Equations 1 to 4, 14 and 15 of Vehtari et al. (2021), for `[draws, chains]`."""
    n = len(draws) // 2
    split = np.hstack([draws[:n], draws[-n:]])

    def of_ranks(values):
        ranks = stats.rankdata(values).reshape(values.shape)
        z = stats.norm.ppf((ranks - 3 / 8) / (values.size + 1 / 4))
        between = n * z.mean(0).var(ddof=1)
        within = z.var(0, ddof=1).mean()
        return np.sqrt(((n - 1) / n * within + between / n) / within)

    return max(of_ranks(split), of_ranks(abs(split - np.median(split))))


def test_r_hat_finds_chains_that_are_too_narrow():
    """The values are ArviZ's. R-hat would be 1.69 if no wide draw fell among the narrow ones."""
    draws = np.random.default_rng(0).normal(size=(1000, 8)) * np.repeat([1, 0.01], 4)
    r_hat, size = diagnose(torch.tensor(draws))
    assert r_hat.item() == pytest.approx(1.659148)
    assert size.item() == pytest.approx(7775.16, rel=1e-3)


@pytest.mark.parametrize("length", [100, 101])
def test_r_hat_follows_the_paper_with_heavy_tails_and_ties(length):
    rng = np.random.default_rng(0)
    shape = (length, 4)
    quantities = [
        rng.normal(size=shape),
        rng.standard_cauchy(shape) + np.array([0, 0, 0, 3]),
        rng.normal(size=shape) * [1, 1, 1, 5],
        rng.poisson([1, 1, 1, 2], shape),
    ]
    r_hat, _ = diagnose(torch.tensor(np.stack(quantities, -1)))
    assert r_hat.tolist() == pytest.approx([r_hat_of_the_paper(own) for own in quantities])


def test_the_effective_size_is_that_of_the_ranks():
    """An autoregression with coefficient a is worth (1 - a) / (1 + a) of its draws."""
    noise = np.random.default_rng(0).normal(size=(4000, 8))
    draws = torch.tensor(signal.lfilter([1], [1, -0.6], noise, axis=0))
    size = diagnose(draws)[1].item()
    assert size == pytest.approx(32_000 * 0.4 / 1.6, rel=0.1)
    assert diagnose((5 * draws).exp())[1].item() == pytest.approx(size)


def test_constant_chains_agree_only_if_they_are_equal():
    r_hat, size = diagnose(torch.full((50, 4), 0.1))
    assert (r_hat.item(), size.item()) == (1, 200)
    r_hat, size = diagnose(torch.arange(4.0).expand(50, 4))
    assert r_hat > 100
    assert size < 10


def test_a_draw_that_is_not_a_number_never_passes():
    draws = torch.randn(50, 4)
    draws[3, 1] = torch.nan
    assert diagnose(draws)[0].isnan()


def test_hmc_mixes_in_the_size_of_a_draw_too():
    def standard_normal(position):
        return Point(position, position.square().sum(1) / 2, position)

    draws = hamiltonian(standard_normal, torch.randn(8, 4), draws=100, warmup=150, max_leaps=32)
    assert draws.var().item() == pytest.approx(1, abs=0.1)
    assert diagnose(draws)[0].max() < 1.03
    assert diagnose(draws.square())[1].min() > 300
