"""Four trained networks, each with usual and strange inputs. Slow steps are kept in `build/`.

Each setting has validation rows, on which defaults are chosen, and test rows, which are reported.
"""

import gzip
import json
import os
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
KEPT = Path(os.environ.get("DUBIO_BENCHMARK_CACHE", Path(__file__).parent.parent / "build"))


@dataclass
class Setting:
    """`train`, `validation` and `test` are pairs (x, y). The strange inputs have no labels."""

    network: nn.Module
    train: tuple
    validation: tuple
    test: tuple
    strange_validation: torch.Tensor
    strange_test: torch.Tensor

    def loader(self):
        return list(zip(*(part.split(256) for part in self.train), strict=True))


def kept(function):
    @wraps(function)
    def cached(*arguments):
        path = KEPT / f"{function.__name__}.pt"
        if not path.exists():
            KEPT.mkdir(exist_ok=True)
            torch.save(function(*arguments), path)
        return torch.load(path)

    return cached


def train(network, x, y, epochs, lr, augment=lambda x: x):
    """As most people do: AdamW, with no help from dubio."""
    optimizer = torch.optim.AdamW(network.parameters(), lr)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(128)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=len(batches))
    for rows in batches:
        optimizer.zero_grad()
        functional.cross_entropy(network(augment(x[rows])), y[rows]).backward()
        optimizer.step()
        schedule.step()
    network.zero_grad()
    return network.eval()


@torch.no_grad()
def forward_pass(network, loader):
    for x, _ in loader:
        network(x)


def linear_head(x, y, epochs):
    torch.manual_seed(0)
    return train(nn.Linear(x.shape[1], int(y.max()) + 1), x, y, epochs, 0.01)


@kept
@torch.no_grad()
def clinc_embeddings(data):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, encoder = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    parts = json.loads(gzip.decompress((data / "text" / "clinc150.json.gz").read_bytes()))
    intents = sorted(
        {intent for _, intent in parts["train"]} | {"oos"}, key=lambda i: (i == "oos", i)
    )

    def embedded(rows):
        tokens = tokenizer([text for text, _ in rows], padding=True, return_tensors="pt")
        mask = tokens["attention_mask"][..., None]
        return (encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)

    return {
        part: (
            torch.cat([embedded(rows[start : start + 50]) for start in range(0, len(rows), 50)]),
            torch.tensor([intents.index(intent) for _, intent in rows]),
        )
        for part, rows in parts.items()
    }


def clinc(data):
    """A linear head on MiniLM's embeddings of 150 intents, against out-of-scope queries."""
    parts = clinc_embeddings(data)
    strange = torch.cat([parts["oos_train"][0], parts["oos_val"][0]]), parts["oos_test"][0]
    head = linear_head(*parts["train"], epochs=15)
    return Setting(head, parts["train"], parts["val"], parts["test"], *strange)


@cache
def cifar(data):
    """CIFAR-10's images, with a tenth of the training ones for validation; and CIFAR-100's."""

    def read(name):
        stored = np.load(data / "images" / f"{name}.npz")
        order = torch.randperm(len(stored["y"]), generator=torch.Generator().manual_seed(0))
        x = torch.tensor(stored["x"]).permute(0, 3, 1, 2) / 64 - 1.8
        return x[order], torch.tensor(stored["y"]).long()[order]

    (x, y), (strange, kinds) = read("cifar10_train_10k"), read("cifar100_test_2k")
    chosen = kinds % 3 == 0  # Validation and test share no strange class.
    usual = (x[1000:], y[1000:]), (x[:1000], y[:1000]), read("cifar10_test_2k")
    return *usual, strange[chosen], strange[~chosen]


class Residual(nn.Module):
    def __init__(self, n_in, n_out, stride):
        super().__init__()
        self.first = convolution(n_in, n_out, stride)
        self.second = convolution(n_out, n_out)
        self.shortcut = nn.Identity() if stride == 1 else convolution(n_in, n_out, stride, 1)

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def convolution(n_in, n_out, stride=1, size=3):
    layer = nn.Conv2d(n_in, n_out, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(n_out))


def resnet():
    blocks = [Residual(16, 32, 2), Residual(32, 64, 2), Residual(64, 128, 2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)]
    network = nn.Sequential(convolution(3, 16), nn.ReLU(), *blocks, *head)
    return network.to(memory_format=torch.channels_last)


@kept
def resnet_weights(data):
    def augment(x):
        x = x.roll(torch.randint(-3, 4, (2,)).tolist(), (2, 3))
        return torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x, x.flip(3))

    torch.manual_seed(0)
    return train(resnet(), *cifar(data)[0], 14, 0.005, augment).state_dict()


def small_resnet(data):
    """Trained on CIFAR-10, against CIFAR-100."""
    network = resnet()
    network.load_state_dict(resnet_weights(data))
    return Setting(network.eval(), *cifar(data))


@kept
@torch.no_grad()
def resnet50_features(data):
    from transformers import AutoModel

    encoder = AutoModel.from_pretrained("microsoft/resnet-50")

    def features(x):
        larger = (functional.interpolate(rows, size=64, mode="bilinear") for rows in x.split(100))
        return torch.cat([encoder(rows).pooler_output.flatten(1) for rows in larger])

    *usual, strange_validation, strange_test = cifar(data)
    labelled = [(features(x), y) for x, y in usual]
    return *labelled, features(strange_validation), features(strange_test)


def resnet50(data):
    """A linear head on ImageNet features of CIFAR-10 at 64 pixels, against CIFAR-100."""
    parts = resnet50_features(data)
    return Setting(linear_head(*parts[0], epochs=5), *parts)


@cache
def fashion_images(part, size):
    def read(kind, skip):
        stored = gzip.decompress(next(FASHION.glob(f"{part}-{kind}*")).read_bytes())
        return torch.tensor(np.frombuffer(stored, np.uint8, offset=skip))

    return read("images", 16).view(-1, 1, 28, 28)[:size] / 255, read("labels", 8)[:size].long()


def two_convolutions():
    first = [nn.Conv2d(1, 16, 3), nn.MaxPool2d(2), nn.ReLU()]
    second = [nn.Conv2d(16, 32, 3), nn.MaxPool2d(2), nn.ReLU()]
    head = [nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)]
    return nn.Sequential(*first, *second, *head).to(memory_format=torch.channels_last)


@kept
def fashion_weights():
    torch.manual_seed(0)
    return train(two_convolutions(), *fashion_images("train", 20_000), 3, 0.005).state_dict()


def fashion(data):
    """Two convolutions trained on 20,000 Fashion-MNIST images, against MNIST digits."""
    network = two_convolutions()
    network.load_state_dict(fashion_weights())
    x, y = fashion_images("train", 22_000)
    pixels = np.loadtxt(data / "images" / "mnist_5k.csv.gz", delimiter=",")[:, :-1]
    digits = torch.tensor(pixels).float().view(-1, 1, 28, 28) / 255
    usual = (x[:20_000], y[:20_000]), (x[20_000:], y[20_000:]), fashion_images("t10k", 10_000)
    return Setting(network.eval(), *usual, digits[1::5], digits[::5])


SETTINGS = {setting.__name__: setting for setting in (clinc, small_resnet, resnet50, fashion)}
