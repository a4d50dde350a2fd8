"""Maps of uncertainty from a small U-Net on blood cells, and several labels a row."""

import resource
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from harness import fastest, mean_of, report, run, timed
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

import dubio
from dubio import metrics
from dubio.likelihoods import Categorical

SEEDS = (0, 1, 2)
STEPS = 750  # Twenty passes over the training images.


def block(n_in, n_out):
    def layer(width):
        return nn.Conv2d(width, n_out, 3, padding=1), nn.BatchNorm2d(n_out), nn.ReLU()

    return nn.Sequential(*layer(n_in), *layer(n_out))


class UNet(nn.Module):
    def __init__(self, width=16, n_classes=3):
        super().__init__()
        self.down = nn.ModuleList([block(3, width), block(width, 2 * width)])
        self.middle = nn.Sequential(block(2 * width, 4 * width), nn.Dropout2d(0.2))
        self.up = nn.ModuleList([block(6 * width, 2 * width), block(3 * width, width)])
        self.head = nn.Conv2d(width, n_classes, 1)

    def forward(self, x):
        skipped = []
        for layers in self.down:
            skipped.append(layers(x))
            x = functional.max_pool2d(skipped[-1], 2)
        x = self.middle(x)
        for layers in self.up:
            x = layers(torch.cat([functional.interpolate(x, scale_factor=2), skipped.pop()], 1))
        return self.head(x)


def cells(data, name):
    arrays = np.load(data / f"images/{name}.npz")
    images = torch.tensor(arrays["x"]).permute(0, 3, 1, 2).contiguous() / 255
    return images, torch.tensor(arrays["mask"]).long()


def trained(options, seed):
    """A network, with 150 images that trained it, 75 to calibrate on and 75 to test on."""
    torch.manual_seed(seed)
    x, y = cells(options.data, "wbc1")
    parts = [(x[rows], y[rows]) for rows in torch.randperm(len(x)).split([150, 75, 75])]
    network = UNet().to(options.device)
    cache = Path(tempfile.gettempdir(), f"dubio-unet-{seed}.pt")
    if not cache.exists():
        x, y = (own.to(options.device) for own in parts[0])
        optimizer = torch.optim.Adam(network.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS)
        for _ in range(STEPS):
            rows = torch.randint(len(x), [4])
            optimizer.zero_grad()
            functional.cross_entropy(network(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
        torch.save(network.state_dict(), cache)
    network.load_state_dict(torch.load(cache, map_location=options.device))
    return network.eval(), *parts


def batches_of(x, y=None, size=16):
    return DataLoader(TensorDataset(x) if y is None else TensorDataset(x, y), batch_size=size)


def quality(options):
    """Trained on wbc1, whose last 75 images are the test. wbc2 has another stain and microscope."""
    strange = cells(options.data, "wbc2")[0]
    found = []
    for seed in SEEDS:
        network, training, held_out, (x, y) = trained(options, seed)
        x, y = held_out if options.validation else (x, y)
        model = dubio.laplace(network, Categorical(), batches_of(*training))
        beliefs = {"plain": dubio.Model(network, Categorical()).predict(x)}
        beliefs["laplace"] = model.predict(x)
        model.calibrate(batches_of(*held_out), temperature=True)
        belief = beliefs["temperature"] = model.predict(x)
        scores = {f"NLL, {name}": metrics.nll(y, own) for name, own in beliefs.items()}
        for name, own in beliefs.items():
            scores[f"calibration error, {name}"] = metrics.calibration_error(y, own)
        wrong = belief.likeliest.cpu() != y
        scores["wrong pixels"] = float(wrong.double().mean())
        scores["AUROC of wrong pixels"] = metrics.auroc(belief.total[~wrong], belief.total[wrong])
        ratio = model.predict(strange).epistemic.mean() / belief.epistemic.mean()
        scores["epistemic, wbc2 over wbc1"] = float(ratio)
        for kind in (dubio.Detector, dubio.Mahalanobis, dubio.MaxSoftmax, dubio.Energy):
            detector = kind(network).fit(batches_of(*training))
            scores[f"AUROC of {kind.__name__} for wbc2"] = metrics.auroc(
                detector.score(x), detector.score(strange)
            )
        found.append(scores)
    report({name: {f"Seed {seed}": found[seed][name] for seed in SEEDS} for name in found[0]})


def missed_shares(sets, y):
    """For each class, the mean share of its pixels that an image's sets leave out."""
    is_class = functional.one_hot(y, sets.shape[1]).movedim(-1, 1).bool()
    return ((is_class & ~sets).sum((2, 3)) / is_class.sum((2, 3))).nanmean(0).numpy()


def mapie_sets(probs, y, new_probs, level):
    """One controller for each class, by conformal risk control."""
    from mapie.risk_control import SemanticSegmentationController

    sets = []
    for label in range(probs.shape[1]):
        controller = SemanticSegmentationController(
            lambda own: own, risk="recall", method="crc", target_level=level
        )
        controller.calibrate(probs[:, label, None].numpy(), (y == label)[:, None].numpy())
        sets.append(new_probs[:, label] > float(np.ravel(controller.best_predict_param)[0]))
    return torch.stack(sets, 1)


def guarantee(options):
    """The 150 unseen images are split in halves 200 times. MAPIE is slow, and takes 20."""
    network, _, *unseen = trained(options, 0)
    x, y = (torch.cat(parts) for parts in zip(*unseen, strict=True))
    with torch.no_grad():
        logits = torch.cat([network(part.to(options.device)).cpu() for part in x.split(16)])
    probs, model = logits.softmax(1), dubio.Model(nn.Identity(), Categorical())
    found = defaultdict(list)
    for split in range(200):
        known, new = torch.randperm(len(y)).chunk(2)
        _, seconds = timed(model.calibrate, logits[known], y[known])
        sets = {
            f"dubio {level}": model.predict_set(logits[new], level) for level in (0.8, 0.9, 0.95)
        }
        times = dict.fromkeys(sets, seconds)
        if split < 20:
            name = "MAPIE 0.9, first 20"
            sets[name], times[name] = timed(mapie_sets, probs[known], y[known], probs[new], 0.9)
            sets["dubio 0.9, first 20"], times["dubio 0.9, first 20"] = sets["dubio 0.9"], seconds
        for name, own in sets.items():
            missed = dict(
                zip(("background", "cytoplasm", "nucleus"), missed_shares(own, y[new]), strict=True)
            )
            found[name].append(
                missed | {"Classes in a set": metrics.width(own), "Seconds": times[name]}
            )
    report({name: mean_of(scores) for name, scores in found.items()})


def passes(options):
    """The time for 75 images' probabilities and both uncertainties, in plain forward passes."""
    network, training, _, (x, _) = trained(options, 0)
    x = x.to(options.device)

    @torch.no_grad()
    def forward():
        return [network(part).sum().item() for part in x.split(8)]

    def maps_of(model):
        belief = model.predict(x)
        return belief.probs.cpu(), belief.aleatoric.cpu(), belief.epistemic.cpu()

    one_pass = fastest(forward)
    laplace, seconds = timed(dubio.laplace, network, Categorical(), batches_of(*training))
    detector = dubio.Detector(network).fit(batches_of(*training))
    works = {
        "laplace": lambda: maps_of(laplace),
        "30 dropout draws": lambda: maps_of(dubio.mc_dropout(network, Categorical())),
        "Detector.score": lambda: detector.score(x).cpu(),
        "Detector.score_map": lambda: detector.score_map(x).cpu(),
    }
    found = {name: fastest(work, 2) / one_pass for name, work in works.items()}
    found["fitting laplace"] = seconds / (2 * one_pass)
    report({name: {"Passes": value} for name, value in found.items()}, "Work")


class Blocks(Dataset):
    """Images of 256 x 256 whose colour, under noise, tells 20 classes apart."""

    def __init__(self, n_images):
        self.n_images = n_images
        self.colours = torch.randn(20, 3)

    def __len__(self):
        return self.n_images

    def __getitem__(self, _):
        y = torch.randint(20, (8, 8)).repeat_interleave(32, 0).repeat_interleave(32, 1)
        return self.colours[y].movedim(-1, 0) + 0.3 * torch.randn(3, 256, 256), y


def memory(options):
    """Run it alone, since the peak is the whole process's."""
    network = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 20, 1))
    model = dubio.laplace(network.to(options.device), Categorical(), DataLoader(Blocks(32), 16))
    _, seconds = timed(model.calibrate, DataLoader(Blocks(1000), 16), temperature=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    report({"1,000 images": {"Seconds": seconds, "GB": peak}})


if __name__ == "__main__":
    run([memory, quality, guarantee, passes])
