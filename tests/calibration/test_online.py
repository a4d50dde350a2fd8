import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dubio.calibration.online.components import Component, Components
from dubio.calibration.online.drift import Drift
from dubio.calibration.online.errors import Answers, Errors, Loading
from dubio.calibration.online.levels import Levels
from dubio.calibration.online.seen import SeenRows
from dubio.calibration.online.thresholds import TrackedThresholds, tracked_levels
from dubio.calibration.online.variances import fit_variances
from dubio.calibration.overlap import RowSketch, row_hashes

COMPONENTS = [
    Component(3.0),
    Component(50.0, Loading.SIZE, smooth=True),
    Component(40.0, period=7.0),
]


def errors_at(times, outcomes, series=None):
    ones = torch.ones(1, len(times), dtype=torch.float64)
    loadings = torch.stack([ones, 1.5 + times.sin() * ones, ones, ones], -1)
    series = times * 0 if series is None else series
    return Errors(Answers(times, series, ones * 0, ones, ones * 0, loadings), outcomes[None], False)


def covariance(times, series):
    gaps, size = (times[:, None] - times).abs(), 1.5 + times.sin()
    matern = (1 + gaps / 50) * (-gaps / 50).exp() * size[:, None] * size
    wave = (-gaps / 40).exp() * (math.tau * gaps / 7).cos()
    return ((-gaps / 3).exp() + matern + wave) * (series[:, None] == series)


@pytest.mark.parametrize("n_series", [1, 3])
@pytest.mark.parametrize("batch", [1, 7, 60])
def test_the_filter_is_the_gaussian_process(n_series, batch):
    times = (60 * torch.rand(70, dtype=torch.float64)).sort().values
    series, y = (torch.arange(70) % n_series).double(), torch.randn(70, dtype=torch.float64)
    stds = torch.ones(1, 1, 3, dtype=torch.float64)
    levels = Levels.unknown(Components.of(COMPONENTS), stds, 0, by_series=n_series > 1)
    drift = Drift.start([levels], stds[0, :, 0], torch.tensor([[0.0], [-99], [-99]]))
    y = y / 3  # Too small to be taken for an outlier or a jump.
    errors = errors_at(times, y, series)
    for first in range(0, 60, batch):
        drift = drift.learned(errors[first : min(first + batch, 60)])
    reading = drift.levels[0].read(errors[60:].answers)
    prior = covariance(times, series)
    gain = torch.linalg.solve(prior[:60, :60] + torch.eye(60), prior[:60, 60:]).T
    assert reading.mean[0, 0] == pytest.approx(gain @ y[:60], abs=1e-6)
    variance = (prior[60:, 60:] - gain @ prior[:60, 60:]).diagonal()
    assert reading.variance[0, 0] == pytest.approx(variance, abs=1e-6)


def test_variances_are_recovered():
    times = torch.arange(1500.0).double()
    level = torch.linalg.cholesky(4 * (-(times[:, None] - times).abs() / 8).exp())
    y = level @ torch.randn(1500).double() + 0.7 * torch.randn(1500)
    tried = [Component(8.0), Component(1e4), Component(3e3, smooth=True)]
    noise, (variances, _) = fit_variances(errors_at(times, y), tried, [])
    assert float(noise) == pytest.approx(0.49, rel=0.3)
    assert float(variances[0, 0]) == pytest.approx(4, rel=0.25)


@given(st.lists(st.floats(0.05, 3), min_size=1, max_size=6), st.sampled_from([1, 10]))
def test_coverage_is_right_in_the_long_run_whatever_the_scores(spreads, batch):
    levels, rng = tracked_levels()[[49, 79, 89, 99]], np.random.default_rng(0)
    start = torch.ones(4, 1).double()
    tracked = TrackedThresholds(levels, start, start, start[0] * -9, start[0] * 0)
    total, n_steps = 0, 240
    for step in range(n_steps):
        scores = torch.tensor(rng.uniform(0, spreads[step * len(spreads) // n_steps], batch))
        missed = (scores > tracked.in_use).sum(1, keepdim=True).double()
        assert (tracked.in_use.diff(dim=0) >= 0).all()
        tracked, total = tracked.learned(missed, torch.tensor([float(batch)])), total + missed
    # The thresholds stay within about three units, and each miss moves them by a twentieth or more.
    allowed = 3 / (0.05 * batch**0.5) / n_steps
    assert total[:, 0] / (n_steps * batch) == pytest.approx(1 - levels, abs=allowed / 2)


def test_rows_are_known_again_after_their_hashes_are_gone():
    hashes = np.random.default_rng(0).integers(2**63, size=50_100, dtype=np.uint64)
    times = torch.arange(50_100.0).double()
    is_new = torch.ones(50_000, dtype=torch.bool)
    seen = SeenRows.none().with_rows(hashes[:50_000], times[:50_000], is_new)
    assert len(seen.hashes) == len(SeenRows.none().hashes)
    found = seen.are_new(hashes, times, may_repeat=False)
    assert found[:50_000].sum() <= 1
    assert found[50_000:].all()


def test_no_new_row_or_small_batch_is_taken_for_training_rows():
    hashes = row_hashes(torch.randn(60_000, 3))
    sketch = RowSketch.fit(hashes[:10_000])
    for size in (1, 48):
        batches = hashes[10_000:58_000].reshape(-1, size)[:5000]
        assert not any(sketch.training_share(own, often=True) for own in batches)
    assert sketch.training_share(hashes[:200], often=True) > 0.7
