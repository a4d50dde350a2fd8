"""The public tables and their standard splits. docs/benchmarks.md names the sources."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

UCI = {
    "boston": "bostonHousing",
    "concrete": "concrete",
    "energy": "energy",
    "yacht": "yacht",
    "wine": "wine-quality-red",
    "kin8nm": "kin8nm",
    "naval": "naval-propulsion-plant",
    "power": "power-plant",
    "protein": "protein-tertiary-structure",
}
LARGE_UCI = ("kin8nm", "naval", "power", "protein")
REGRESSION = {
    "diamonds": "price",
    "california_housing": "median_house_value",
    "abalone": "rings",
    "auto_mpg": "mpg",
    "penguins": "body_mass_g",
}
# CatBoost's published baseline leaves these out, so they count toward coverage alone.
ONE_INPUT = {"mcycle": "accel", "co2": "co2"}
CLASSIFICATION = {
    "adult": "income",
    "german_credit": "class",
    "heart_cleveland": "disease",
    "titanic": "Survived",
    "ionosphere": "class",
    "letter": "letter",
    "glass": "Type",
}
BUSINESS_NUMBERS = {
    "deliveries": "time_to_delivery",
    "car_prices": "Price",
    "DoctorVisits": "visits",
    "rwm1984": "docvis",
    "gpa2": "colgpa",
    "GrinnellHouses": "SalePrice",
    "Star": "tmathssk",
    "Workinghours": "hours",
    "RainIbk": "rain",
    "nycflights": "arr_delay",
    "RecreationDemand": "trips",
    "charity": "gift",
}
BUSINESS_CLASSES = {
    "wa_churn": "churn",
    "lending_club": "Class",
    "taxi": "tip",
    "spam7": "yesno",
    "Caravan": "Purchase",
    "HealthInsurance": "insurance",
    "nassCDS": "dead",
    "Chile": "vote",
    "HI": "whi",
    "resume": "received_callback",
    "Arrests": "released",
    "bfi": "education",
}


@dataclass
class Split:
    X: pd.DataFrame
    y: np.ndarray
    X_test: pd.DataFrame
    y_test: np.ndarray

    @classmethod
    def at(cls, X, y, test):
        train = np.setdiff1d(np.arange(len(X)), test)
        return cls(X.iloc[train], y[train], X.iloc[test], y[test])

    def validation(self):
        """The training rows alone, a quarter of them standing in for the test rows."""
        order = np.random.RandomState(1).permutation(len(self.y))
        return self.at(self.X, self.y, order[: len(order) // 4])


def uci(data: Path, name: str, splits):
    folder = data / "uci" / UCI[name] / "data"
    table = np.loadtxt(folder / "data.txt")

    def index(file):
        return np.loadtxt(folder / f"index_{file}.txt").astype(int)

    X = pd.DataFrame(table[:, index("features")]).add_prefix("x")
    return [Split.at(X, table[:, index("target")], index(f"test_{split}")) for split in splits]


def table(data: Path, name: str):
    target = (REGRESSION | ONE_INPUT | CLASSIFICATION)[name]
    X = pd.read_csv(data / "tables" / f"{name}.csv").dropna(subset=target)
    return X.drop(columns=target), X[target].to_numpy()


def table_splits(data: Path, name: str):
    X, y = table(data, name)
    orders = (
        np.random.RandomState(s).permutation(len(X)) for s in range(3 if len(X) < 2000 else 1)
    )
    return [Split.at(X, y, order[int(0.8 * len(X)) :]) for order in orders]


def business(data: Path, name: str):
    """A quarter of the rows are for testing."""
    target = (BUSINESS_NUMBERS | BUSINESS_CLASSES)[name]
    X = pd.read_csv(data / "business" / f"{name}.csv.gz").dropna(subset=target)
    order = np.random.RandomState(0).permutation(len(X))
    return Split.at(X.drop(columns=target), X[target].to_numpy(), order[int(0.75 * len(X)) :])


def wavy(seed=0):
    """x `[150, 1]`, y and the true mean."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-20, 60, 150)
    mean, std = 0.125 * x * (1 + np.sin(x)) + 5, 3 * (0.25 + ((x + 20) / 80) ** 2)
    return tuple(
        torch.tensor(v, dtype=torch.float32) for v in (x[:, None], rng.normal(mean, std), mean)
    )


def standardised(split):
    """x, y, test x and test y, as float64 tensors on the training rows' scale."""
    pairs = [(split.X.to_numpy(float), split.X_test.to_numpy(float)), (split.y, split.y_test)]
    (x, x_test), (y, y_test) = (
        [torch.tensor((v - a.mean(0)) / (a.std(0) + 1e-12)) for v in (a, b)] for a, b in pairs
    )
    return x, y, x_test, y_test


def untuned(rows, columns, classes=0, test_rows=4000, seed=0):
    """A generated table on which no default was chosen.

    Columns are correlated, and a third are skewed and a third whole numbers. The outcome adds up
    steps, which suit trees, and ridges and products, which suit networks.
    """
    rng, total = np.random.default_rng(seed), rows + test_rows
    used = rng.permutation(columns)[: min(columns, 30)]
    picks, cuts = rng.choice(used, (3, 6, 2)), rng.normal(0, 0.6, (6, 2))
    weights, loadings = rng.normal(size=(18, max(classes, 1))), rng.normal(0, 0.3, (3, columns))
    z = rng.normal(size=(total, columns)) + rng.normal(size=(total, 3)) @ loadings
    steps, ridges, products = (z[:, pairs] for pairs in picks)
    terms = np.c_[(steps > cuts).prod(2), np.tanh(ridges.sum(2)), np.sin(products).prod(2)]
    signal = (terms - terms.mean(0)) / terms.std(0) @ weights / np.linalg.norm(weights, axis=0)
    if classes:
        y = (3 * signal + rng.gumbel(size=signal.shape)).argmax(1)
    else:
        y = rng.normal(signal[:, 0], 0.3 * np.exp(z[:, used[0]] / 4))
    z[:, 1::3], z[:, 2::3] = np.exp(z[:, 1::3] / 2), np.round(4 * z[:, 2::3])
    return Split.at(pd.DataFrame(z.round(4)).add_prefix("x"), y, np.arange(rows, total))
