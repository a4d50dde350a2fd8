"""Gaussian processes beside GPyTorch, scikit-learn and TensorFlow Probability."""

import time
import warnings

import datasets
import gpytorch
import numpy as np
import torch
from harness import chosen, mean_of, report, run, tensorflow_probability, timed
from sklearn import gaussian_process as reference
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

import dubio
from dubio import kernels, metrics
from dubio.likelihoods import Normal
from dubio.nn import VariationalGaussianProcess


def fit_layer(x, y):
    model = dubio.Model(VariationalGaussianProcess(1, inducing=40), Normal("learned"))
    dubio.fit(model, x, y, steps=200, seed=0)
    return model


def rmse(found, truth):
    return float(np.sqrt(np.mean((np.asarray(found) - truth.numpy()) ** 2)))


def wavy(options):
    scores = []
    for seed in range(10):
        x, y, mean = datasets.wavy(seed)
        layer, seconds = timed(fit_layer, x, y)
        estimator = dubio.Regressor("gp").fit(x, y)
        scores.append(
            {
                'RMSE of `method="gp"`': rmse(estimator.predict(x), mean),
                "RMSE of the layer": rmse(layer.predict(x).mean, mean),
                "The layer's seconds": seconds,
            }
        )
    rows = {"Mean of ten samples": mean_of(scores), "The last sample": scores[-1]}
    peer = tensorflow_probability(options, "gp", x, y)
    rows["The last sample"] |= {"TFP's RMSE": rmse(peer["mean"], mean), "TFP's seconds": peer["s"]}
    report(rows)


class Parts:
    def build(self, size):
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=size))
        return self

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class Exact(Parts, gpytorch.models.ExactGP):
    pass


class Sparse(Parts, gpytorch.models.ApproximateGP):
    def __init__(self, points):
        values = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, values))


def gpytorch_exact(x, y):
    model = Exact(x, y, gpytorch.likelihoods.GaussianLikelihood()).build(x.shape[1]).double()
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=100, tolerance_change=1e-5, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = -evidence(model(x), y)
        loss.backward()
        return loss

    with gpytorch.settings.max_cholesky_size(10**6), torch.enable_grad():
        optimizer.step(closure)
        return float(evidence(model(x), y).detach()) * len(x)


def exact(options):
    """An RBF with a length scale for each of kin8nm's eight inputs."""
    whole, rows = datasets.standardised(datasets.uci(options.data, "kin8nm", [0])[0]), {}
    for size in chosen(["500", "2000", "4000"], options):
        x, y = (part[: int(size)] for part in whole[:2])
        model, seconds = timed(dubio.gaussian_process, x, y, kernels.RBF())
        row = rows[size] = {"Log evidence": float(model.network.log_evidence), "Seconds": seconds}
        row["GPyTorch's"], row["GPyTorch seconds"] = timed(gpytorch_exact, x, y)
        peer = reference.GaussianProcessRegressor(1.0 * RBF(np.ones(8)) + WhiteKernel(0.1))
        row["scikit-learn seconds"] = timed(peer.fit, x.numpy(), y.numpy())[1]
        row["scikit-learn's"] = peer.log_marginal_likelihood()
        for name in ("GPyTorch", "scikit-learn"):
            row[f"Speed-up over {name}"] = row.pop(f"{name} seconds") / seconds
    report(rows, "Rows", geometric=list(row)[-2:], digits=5)


def classes(options):
    split, rows = datasets.table_splits(options.data, "ionosphere")[0], {}
    split.y, split.y_test = (np.unique(y, return_inverse=True)[1] for y in (split.y, split.y_test))
    x, _, x_test, _ = datasets.standardised(split)
    for name, scales in {
        "One length scale": 1.0,
        "One for each input": np.ones(x.shape[1]),
    }.items():
        arguments = x, split.y, kernels.RBF(scales * 5, 1.0)
        ours, seconds = timed(
            dubio.gaussian_process_classifier, *arguments, inference="laplace", link="logit"
        )
        peer, peer_seconds = timed(
            reference.GaussianProcessClassifier(1.0 * RBF(scales * 5)).fit, x.numpy(), split.y
        )
        rows[name] = {
            "Log evidence": float(ours.network.log_evidence),
            "Seconds": seconds,
            "scikit-learn's": peer.log_marginal_likelihood(),
            "scikit-learn's seconds": peer_seconds,
        }
    report(rows, digits=4)
    ep, mcmc = (
        dubio.gaussian_process_classifier(x, split.y, kernels.RBF(5.0), inference=i).predict(x_test)
        for i in ("ep", "mcmc")
    )
    gaps = (ep.probs - mcmc.probs).abs()
    row = {"Mean gap in probability": float(gaps.mean()), "Largest gap": float(gaps.max())}
    row |= {"EP's log loss": metrics.nll(split.y_test, ep)}
    report({"EP and MCMC": row | {"MCMC's": metrics.nll(split.y_test, mcmc)}})


def sparse(options):
    """SVGP has 512 points and 10 epochs of batch 1,024. NLL is in the target's units."""
    split = datasets.uci(options.data, "protein", [0])[0]
    (x, y, x_test, y_test), units, rows = datasets.standardised(split), np.log(split.y.std()), {}
    for size in (len(x) // 4, len(x) // 2, len(x)):
        model, seconds = timed(dubio.gaussian_process, x[:size], y[:size], inducing=1024)
        rows[f"{size:,} rows"] = {
            "NLL": metrics.nll(y_test, model.predict(x_test)) + units,
            "Seconds": seconds,
        }
    x, y, start = x.float(), y.float(), time.perf_counter()
    peer = Sparse(x[torch.randperm(len(x))[:512]]).build(9)
    noise = gpytorch.likelihoods.GaussianLikelihood()
    elbo = gpytorch.mlls.VariationalELBO(noise, peer, len(x))
    optimizer = torch.optim.Adam(elbo.parameters(), 0.03)
    for _ in range(10):
        for batch in torch.randperm(len(x)).split(1024):
            optimizer.zero_grad()
            (-elbo(peer(x[batch]), y[batch])).backward()
            optimizer.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        nll = -noise.eval().log_marginal(y_test.float(), peer.eval()(x_test.float())).mean()
    report(rows | {"GPyTorch's SVGP": {"NLL": float(nll) + units, "Seconds": seconds}})


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")
    fit_layer(*datasets.wavy()[:2])  # Imports are not part of any timing.
    run([wavy, exact, classes, sparse])
