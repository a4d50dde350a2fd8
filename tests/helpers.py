"""Data and networks that several test files use."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn


def houses(n, seed=0):
    """A mixed table whose noise grows with area."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "id": np.arange(n) + 1000 * seed,
            "area": rng.uniform(30, 200, n).round(1),
            "town": rng.choice(["Ash", "Birch", "Cedar"], n),
            "garden": rng.random(n) < 0.5,
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 600, n), "D"),
        }
    )
    premium = table.town.map({"Ash": 0, "Birch": 40, "Cedar": 90}).astype(float) + 25 * table.garden
    price = 2 * table.area + premium + 0.1 * table.area * rng.normal(size=n)
    return table, price.round(2).rename("price")


def check_against(predictive, reference, tolerance):
    y = reference.ppf(0.7)
    density = reference.logpdf if hasattr(reference.dist, "pdf") else reference.logpmf
    assert predictive.log_prob(y) == pytest.approx(density(y), abs=1e-5)
    assert predictive.mean == pytest.approx(reference.mean(), rel=1e-5)
    assert predictive.aleatoric == pytest.approx(reference.var(), rel=1e-4)
    assert predictive.cdf(y) == pytest.approx(reference.cdf(y), abs=tolerance)
    assert predictive.quantile(0.7) == pytest.approx(y, abs=10 * tolerance)
    assert np.mean(predictive.sample(5000, seed=0) <= y) == pytest.approx(
        reference.cdf(y), abs=0.03
    )


def in_batches(x, y, size=32):
    return list(zip(x.split(size), y.split(size), strict=True))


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


def shop_sales(n_days, n_shops=4, seed=0):
    """A daily panel that grows, with a weekend peak and a level that wanders in each shop."""
    rng = np.random.default_rng(seed)
    day, shop = np.divmod(np.arange(n_days * n_shops), n_shops)
    dates = pd.Timestamp("2023-01-02") + pd.to_timedelta(day, "D")
    table = pd.DataFrame({"date": dates, "shop": np.array(list("abcdefgh"))[shop]})
    table["offer"] = rng.uniform(0, 1, len(day)).round(2)
    wander = rng.normal(0, 0.15, (n_days, n_shops)).cumsum(0).ravel()
    mean = 50 + 10 * shop + 0.1 * day + 8 * (day % 7 > 4) + 12 * table.offer + wander
    return table, (mean + rng.normal(0, 2, len(day))).round(2).rename("sales")
