import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import dubio
from dubio import likelihoods, plots


def test_plots_draw_the_numbers_given():
    x, axes = torch.tensor([2.0, 0.0, 1.0]), Figure().subplots(4)
    predictive = likelihoods.Normal(1.0).predictive(torch.stack([x - 1, x + 1])[..., None])
    assert plots.bands(x, predictive, ax=axes[0]).lines[0].get_ydata().tolist() == [0, 1, 2]
    assert plots.draws(x, predictive.members, ax=axes[1]).lines[1].get_ydata().tolist() == [1, 2, 3]
    heights = [bar.get_height() for bar in plots.pit(x + 9, predictive, ax=axes[2]).patches[:10]]
    assert heights == pytest.approx([0] * 9 + [10], abs=1e-9)
    line = plots.history(dubio.History([1, 2], [3.0, 2.0], [4.0, 5.0], 1), ax=axes[3]).lines[1]
    assert np.array_equal(line.get_ydata(), [4, 5])
    assert predictive.to_frame()["epistemic_std"].tolist() == [1, 1, 1]
    assert "mean~1" in repr(predictive)
