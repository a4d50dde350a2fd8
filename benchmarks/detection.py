"""Which score tells strange inputs from usual ones, on four trained networks.

The peer is pytorch-ood, installed with `--no-deps`.
"""

import sys
from functools import partial
from importlib.util import find_spec
from unittest import mock

import pandas as pd
import torch
from harness import chosen, mean_of, report, run
from torch import nn
from trained import SETTINGS, fashion, fashion_images, train, two_convolutions

import dubio
from dubio import adversarial, metrics
from dubio.likelihoods import Categorical


def last_linear(network):
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]


@torch.no_grad()
def last_features(network, x):
    found = []
    with last_linear(network).register_forward_pre_hook(lambda _, inputs: found.append(inputs[0])):
        for rows in x.split(256):
            network(rows)
    return torch.cat(found)


def dubio_scores(network, loader):
    """Each score with its defaults, and the published forms of the Mahalanobis distance."""
    features = last_features(network, torch.cat([x for x, _ in loader]))
    labels = torch.cat([y for _, y in loader])

    def of_last_layer(**options):
        detector = dubio.Mahalanobis(**options).fit(features, labels)
        return lambda x: detector.score(last_features(network, x))

    laplace = dubio.laplace(network, Categorical(), loader)
    return {
        "Detector": dubio.Detector(network).fit(loader).score,
        "Mahalanobis": dubio.Mahalanobis(network).fit(loader).score,
        "relative=False": dubio.Mahalanobis(network, relative=False).fit(loader).score,
        "relative=True": dubio.Mahalanobis(network, relative=True).fit(loader).score,
        "normalise=True": dubio.Mahalanobis(network, normalise=True).fit(loader).score,
        "last layer, plain": of_last_layer(),
        "last layer, relative": of_last_layer(relative=True),
        "last layer, normalised": of_last_layer(normalise=True),
        "last layer, both, shrinkage 0.1": of_last_layer(
            relative=True, normalise=True, shrinkage=0.1
        ),
        "NearestNeighbours": dubio.NearestNeighbours(network).fit(loader).score,
        "Energy": dubio.Energy(network).score,
        "MaxSoftmax": dubio.MaxSoftmax(network).score,
        "laplace, epistemic": lambda x: torch.cat(
            [laplace.predict(rows).epistemic for rows in x.split(500)]
        ),
        "sharpness": partial(dubio.sharpness, dubio.Model(network, Categorical())),
    }


def peer_scores(network, x, y):
    """pytorch-ood's defaults. ViM has none for its dimension, which is half the features here."""
    if "torchvision" not in sys.modules and find_spec("torchvision") is None:
        # Its data sets import torchvision, which these detectors never use.
        parts = "datasets datasets.utils models models.resnet transforms transforms.functional"
        names = ["torchvision", *(f"torchvision.{part}" for part in parts.split())]
        stubs = {name: mock.MagicMock(VisionDataset=object, ResNet=object) for name in names}
    else:
        stubs = {}
    sys.modules.update(stubs)
    from pytorch_ood.detector import KNN, Mahalanobis, ViM

    for name in stubs:
        del sys.modules[name]
    head = last_linear(network)
    features = last_features(network, x)
    peers = [Mahalanobis(None), KNN(None), ViM(None, head.in_features // 2, head.weight, head.bias)]

    def score(peer, rows):
        return peer.predict_features(last_features(network, rows))

    return {
        f"pytorch-ood {type(peer).__name__}": partial(score, peer.fit_features(features, y))
        for peer in peers
    }


def compare(options, parts):
    columns = {}
    for name in chosen(SETTINGS, options):
        setting = SETTINGS[name](options.data)
        usual, strange = parts(setting)
        scores = dubio_scores(setting.network, setting.loader())
        scores |= peer_scores(setting.network, *setting.train)
        columns[name] = {
            label: metrics.auroc(score(usual), score(strange)) for label, score in scores.items()
        }
    table = pd.DataFrame(columns)
    report(table.assign(Mean=table.mean(axis=1)).to_dict("index"), "Score")


def test(options):
    """AUROC on the test parts, which played no part in choosing the defaults."""
    compare(options, lambda setting: (setting.test[0], setting.strange_test))


def validation(options):
    """AUROC on the parts that defaults are chosen on."""
    compare(options, lambda setting: (setting.validation[0], setting.strange_validation))


def attacks(options):
    """AUROC of changed Fashion-MNIST images against 1,000 test images, over three networks."""
    setting = fashion(options.data)
    x, y = fashion_images("t10k", 1000)
    runs = []
    for seed in range(3):
        torch.manual_seed(seed)
        network = train(two_convolutions(), *setting.train, epochs=3, lr=0.005)
        strange = {
            "digits": setting.strange_test,
            "noise 0.2": (x + 0.2 * torch.randn_like(x)).clamp(0, 1),
            "FGSM 0.1": adversarial.fgsm(network, x, y, 0.1, limits=(0, 1)),
            "PGD 0.1": adversarial.pgd(network, x, y, 0.1, limits=(0, 1)),
        }
        dropout = dubio.mc_dropout(network, Categorical())
        scores = dubio_scores(network, setting.loader())
        scores["mc_dropout, epistemic"] = lambda x, model=dropout: model.predict(x).epistemic
        runs.append({label: aurocs(score, x, strange) for label, score in scores.items()})
    report({label: mean_of([own[label] for own in runs]) for label in runs[0]})


def aurocs(score, usual, strange):
    usual_scores = score(usual)
    return {kind: metrics.auroc(usual_scores, score(x)) for kind, x in strange.items()}


if __name__ == "__main__":
    run([test, validation, attacks])
