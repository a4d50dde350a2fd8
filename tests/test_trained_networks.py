import copy

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from sklearn.covariance import EmpiricalCovariance
from torch import nn
from torch.nn import functional

import dubio
from dubio import adversarial, metrics
from dubio.likelihoods import Bernoulli, Categorical, Normal, Poisson, StudentT
from dubio.nn import CentreLoss


def in_batches(x, y, size=32):
    return list(zip(x.split(size), y.split(size), strict=True))


def linear(weights):
    network = nn.Linear(len(weights) - 1, 1).double()
    network.weight.data = torch.tensor(weights[None, :-1])
    network.bias.data = torch.tensor(weights[-1:])
    return network


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
def test_standard_errors_match_statsmodels(family):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2)) * [1, 100]
    design, rate = sm.add_constant(x, prepend=False), np.exp(x[:, 0] / 2)
    if family == "linear":
        peer = sm.OLS(y := x[:, 0] + rng.normal(size=200), design).fit()
        likelihood, expected = Normal(float(np.std(peer.resid))), peer.bse * (197 / 200) ** 0.5
    else:
        y = rng.poisson(rate) if family == "poisson" else rng.binomial(1, rate / (1 + rate))
        peer = (sm.Poisson if family == "poisson" else sm.Logit)(y, design).fit(disp=0)
        likelihood, expected = Poisson() if family == "poisson" else Bernoulli(), peer.bse
    model = dubio.Model(linear(peer.params), likelihood)
    loader = in_batches(torch.tensor(x), torch.tensor(y))
    fisher = dubio.fisher_information(model, loader)
    assert fisher.standard_errors.numpy() == pytest.approx(expected, rel=1e-5)
    if family != "linear":
        scores = peer.model.score_obs(peer.params)
        empirical = dubio.fisher_information(model, loader, kind="empirical", structure="diagonal")
        assert fisher.confidence_intervals().numpy() == pytest.approx(peer.conf_int(), rel=1e-5)
        assert empirical.matrix.diagonal().numpy() == pytest.approx((scores**2).sum(0))


@pytest.mark.parametrize(
    "likelihood", [Normal("predicted"), StudentT("predicted", df=6), Categorical()]
)
def test_information_is_the_variance_of_the_score(likelihood):
    output = torch.tensor([[0.3, -0.4]]).double()
    y = likelihood.predictive(output[None]).sample(100_000, seed=0)[:, 0]
    many = output.repeat(100_000, 1).requires_grad_()
    (scores,) = torch.autograd.grad(likelihood.log_prob(many[None], y).sum(), many)
    root = likelihood.information(output).root()[0]
    assert (root @ root.T).numpy() == pytest.approx(scores.T.cov().numpy(), rel=0.03, abs=0.03)


def test_a_singular_fisher_names_what_is_unidentified():
    x = torch.randn(50, 2).double()[:, [0, 0, 1]]
    fisher = dubio.fisher_information(dubio.Model(linear(np.ones(4)), Normal(1.0)), [(x, x[:, 0])])
    assert fisher.unidentified == ["weight[0, 0]", "weight[0, 1]"]
    assert fisher.standard_errors[2:].isfinite().all()
    with pytest.raises(ValueError, match="singular"):
        _ = fisher.covariance


def convolutional():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(64, 16),
        nn.ReLU(),
        nn.Dropout(0.3),
        nn.Linear(16, 3),
    )


def stripes(n):
    y = torch.arange(n) % 3
    return torch.eye(3).repeat_interleave(2, 1)[y, None, None] + 0.4 * torch.randn(n, 1, 6, 6), y


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model = dubio.Model(convolutional(), Categorical())
    dubio.fit(model, *stripes(300), steps=60)
    return model.network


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


def test_last_layer_laplace_is_all_weights_on_one_layer():
    network, (x, y) = nn.Linear(4, 3), (torch.randn(50, 4), torch.arange(50) % 3)
    for structure in ("full", "diagonal"):
        last, whole = (
            dubio.laplace(network, Categorical(), [(x, y)], weights=w, structure=structure)
            for w in ("last_layer", "all")
        )
        torch.testing.assert_close(
            last.outputs(x).variance, whole.outputs(x).variance, rtol=1e-3, atol=0
        )


def test_the_prior_and_noise_maximise_the_evidence():
    from sklearn.linear_model import BayesianRidge

    x = torch.randn(40, 5).double()
    y = x @ torch.randn(5).double() + torch.randn(40)
    peer = BayesianRidge(fit_intercept=False, tol=1e-9).fit(x.numpy(), y.numpy())
    network = nn.Linear(5, 1, bias=False).double()
    network.weight.data = torch.tensor(peer.coef_[None])
    model = dubio.laplace(network, Normal("learned"), [(x, y)])
    assert model.network.prior_precision.item() == pytest.approx(peer.lambda_, rel=1e-3)
    assert model.predict(x).std.numpy() == pytest.approx(
        peer.predict(x.numpy(), return_std=True)[1], rel=1e-3
    )


def test_laplace_refuses_a_network_that_ends_in_a_softmax():
    with pytest.raises(ValueError, match="softmax"):
        dubio.laplace(
            nn.Sequential(nn.Linear(2, 3), nn.Softmax(1)),
            Categorical(),
            [(torch.randn(5, 2), torch.zeros(5))],
        )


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
        self.first, self.last, self.runs = nn.Conv2d(1, 8, 1), nn.Conv2d(8, 3, 1), 0

    def forward(self, x):
        self.runs += 1
        return self.last(functional.dropout2d(self.first(x), 0.5, self.training))


def test_functional_dropout_keeps_pixels_and_runs_once():
    model = dubio.mc_dropout(Segmenter().eval(), Categorical())
    predictive = model.predict(torch.randn(2, 1, 4, 5))
    torch.testing.assert_close(predictive.probs.sum(1), torch.ones(2, 4, 5))
    assert (predictive.epistemic > 0).all()
    assert model.network.network.runs == 1


def test_no_dropout_is_an_error():
    with pytest.raises(ValueError, match="no dropout"):
        dubio.mc_dropout(nn.Sequential(nn.Linear(2, 2), nn.Dropout(0)), Categorical()).predict(
            torch.ones(1, 2)
        )


def test_mahalanobis_matches_scikit_learn():
    y = torch.arange(600) % 2
    x = (torch.randn(600, 3) @ torch.randn(3, 3) + 5 * y[:, None]).double() + 1e6
    means = torch.stack([x[y == k].mean(0) for k in (0, 1)])
    shared = EmpiricalCovariance(assume_centered=True).fit((x - means[y]).numpy())
    expected = np.min([shared.mahalanobis((x - mean).numpy()) for mean in means], 0)
    background = EmpiricalCovariance().fit(x.numpy()).mahalanobis(x.numpy())
    for relative in (False, True):
        scores = dubio.Mahalanobis(shrinkage=0, relative=relative).fit(x.numpy(), y).score(x)
        assert scores.numpy() == pytest.approx(expected - relative * background, abs=0.02)


def test_mahalanobis_with_dead_and_copied_features():
    x = torch.randn(40, 128)
    x[:, :9], x[:, 10] = 0, x[:, 11]
    detector, moved = dubio.Mahalanobis().fit(x), x.clone()
    moved[:, 0] = 15
    assert detector.score(moved).min() > detector.score(x).max()


@pytest.mark.parametrize(
    "build",
    [
        dubio.Mahalanobis,
        lambda network: dubio.Mahalanobis(network, layers=["2", "5"], perturbation=0.002),
        lambda network: dubio.NearestNeighbours(network, normalise=False, max_rows=100),
        dubio.Energy,
        dubio.MaxSoftmax,
    ],
)
def test_detectors_hold_their_false_alarm_rate_and_load(build, trained, tmp_path):
    detector = build(trained).fit(in_batches(*stripes(300))).calibrate(stripes(1500)[0], 0.1)
    detector.save(tmp_path / "detector")
    loaded, usual = dubio.load(tmp_path / "detector", network=trained), stripes(1500)[0]
    assert loaded.flag(usual).float().mean().item() == pytest.approx(0.1, abs=0.035)
    assert metrics.auroc(loaded.score(usual), loaded.score(torch.randn(200, 1, 6, 6))) > 0.8


def test_detection_metrics():
    assert metrics.auroc([0, 2], [1, 3]) == 0.75
    assert metrics.false_alarm_rate(np.arange(100), np.arange(50, 150)) == 0.45


def test_fgsm_on_a_linear_model_is_the_worst_case():
    network, x = nn.Linear(5, 1), torch.randn(8, 5)
    expected = x - 0.1 * network.weight.detach().sign()
    for attack in (adversarial.fgsm, adversarial.pgd):
        torch.testing.assert_close(attack(network, x, torch.ones(8), 0.1), expected)


def test_sharpness_of_a_line():
    model = dubio.Model(nn.Linear(3, 1, bias=False), Normal(1.0))
    x = torch.randn(6, 3)
    y = torch.randn(6)
    error, reach = (model.predict(x).mean - y).abs(), 0.1 * x.norm(dim=1)
    torch.testing.assert_close(dubio.sharpness(model, x, y, rho=0.1), error * reach + reach**2 / 2)
    torch.testing.assert_close(dubio.sharpness(model, x, rho=0.1), reach + reach**2 / 2)
    overall = dubio.sharpness(model, x[:1], y[:1], overall=True)
    torch.testing.assert_close(overall, dubio.sharpness(model, x, y)[0])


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


@pytest.mark.parametrize("kind", [Normal, StudentT])
def test_laplace_finds_each_targets_noise(kind):
    network, x = nn.Linear(3, 2), torch.randn(2000, 3)
    y = network(x).detach() + torch.randn(2000, 2) * torch.tensor([0.1, 5.0])
    noise = dubio.laplace(network, kind("learned"), [(x, y)]).predict(x).aleatoric_std[0]
    assert noise.tolist() == pytest.approx([0.1, 5], rel=0.06 if kind is Normal else 0.25)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.head = nn.LSTM(2, 3, batch_first=True), nn.Linear(3, 1)

    def forward(self, x):
        return self.head(self.memory(x)[0][:, -1])


def test_all_of_a_recurrent_networks_weights_add_doubt():
    network, x, y = Recurrent(), torch.randn(10, 4, 2), torch.randn(10)
    last, whole = (
        dubio.laplace(network, Normal(1.0), [(x, y)], weights=w, prior_precision=1).predict(x)
        for w in ("last_layer", "all")
    )
    assert (whole.epistemic >= last.epistemic).all()


def test_laplace_over_all_weights_keeps_the_row_axis_of_no_rows():
    x, y = torch.randn(20, 2), torch.arange(20) % 3
    model = dubio.laplace(nn.Linear(2, 3), Categorical(), [(x, y)], weights="all")
    assert model.predict(x[:0]).probs.shape == (0, 3)
