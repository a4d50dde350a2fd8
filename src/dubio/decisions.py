"""What to do about a doubtful row: accept it, hand it to a person, or have it labelled."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dubio._base.checks import as_matrix, as_tensor, check_finite, check_level

__all__ = ["abstention_threshold", "label_next", "risk_coverage"]

Floats = NDArray[np.float64]

_CANDIDATES = 100
_FRESH_STARTS = (0, 5, 12, 25, 50)


def risk_coverage(doubt: Any, losses: Any) -> tuple[Floats, Floats]:
    """The share of rows accepted, least doubtful first, and the mean loss among them."""
    doubt, losses = _by_doubt(doubt, losses)
    accepted = np.flatnonzero(np.diff(doubt, append=np.inf)) + 1
    return accepted / len(doubt), losses.cumsum()[accepted - 1] / accepted


def abstention_threshold(doubt: Any, wrong: Any, risk: float, *, confidence: float = 0.95) -> float:
    """Accept a new row if its doubt is at most this, and the error rate is at most `risk`.

    That holds with probability `confidence`, if these rows are drawn like the new ones and were
    not trained on. The result is minus infinity if no threshold can be shown to be safe.

    Thresholds are tested in order by exact binomial tests (Angelopoulos et al. 2021). A test that
    passes hands its allowance on, and a few thresholds get a fresh share of it.
    """
    from scipy.stats import binom

    doubt, wrong = _by_doubt(doubt, wrong)
    if not np.isin(wrong, (0, 1)).all():
        raise ValueError("wrong must hold True or False for each row")
    share = (1 - check_level(confidence, "confidence")) / len(_FRESH_STARTS)
    fewest = math.ceil(math.log(share) / math.log1p(-check_level(risk, "risk")))
    ranks = np.linspace(min(fewest, len(doubt)), len(doubt), _CANDIDATES).astype(int)
    limits = np.append(np.nextafter(doubt, -np.inf), np.inf)[ranks]
    accepted = np.searchsorted(doubt, limits, side="right")
    chances = binom.cdf(np.append(0, wrong.cumsum())[accepted], accepted, risk)
    threshold, allowance = -math.inf, 0.0
    for position, (limit, chance) in enumerate(zip(limits, chances, strict=True)):
        allowance += share * (position in _FRESH_STARTS)
        threshold, allowance = (
            (limit, allowance) if allowance and chance <= allowance else (threshold, 0)
        )
    return float(threshold)


def label_next(epistemic: Any, features: Any, n: int) -> NDArray[np.intp]:
    """The positions of `n` rows to label, best first.

    Each pick is the row of most epistemic uncertainty, which then falls for the rows close to it.
    """
    worth, points = as_tensor(epistemic).double().cpu().clone(), as_matrix(features).double().cpu()
    if worth.shape != points.shape[:1] or not 0 <= n <= len(worth):
        raise ValueError(
            f"cannot pick {n} of {len(points)} rows by values of shape {list(worth.shape)}"
        )
    # Close means well inside the spacing that n evenly spread picks would have.
    some = points[:: max(len(points) // 2000, 1)]
    gaps = torch.cdist(some, some[:: max(len(some) // max(n, 1), 1)])
    reach = (
        gaps.masked_fill(gaps < 1e-6 * gaps.mean(), torch.inf).amin(1).median().nan_to_num(1, 1) / 2
    )
    picks: list[int] = []
    worth = worth.clamp(min=1e-300)
    for _ in range(n):
        picks.append(int(worth.argmax()))
        worth *= -((points - points[picks[-1]]).square().sum(1) / -(reach**2 + 1e-300)).expm1()
        worth[picks] = -1
    return np.array(picks, dtype=np.intp)


def _by_doubt(doubt: Any, losses: Any) -> tuple[Floats, Floats]:
    doubt, losses = (as_tensor(values).double().cpu() for values in (doubt, losses))
    if doubt.ndim != 1 or doubt.shape != losses.shape or not len(doubt):
        raise ValueError(
            f"each row needs one doubt and one loss; got {doubt.shape} and {losses.shape}"
        )
    check_finite("doubt", doubt)
    order = doubt.argsort(stable=True)
    return doubt[order].numpy(), losses[order].numpy()
