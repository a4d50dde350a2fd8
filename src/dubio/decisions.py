"""What to do about an uncertain row: accept it, hand it to a person, or have it labelled."""

import math

import numpy as np
import torch

from dubio._base import lazy_scipy as scipy
from dubio._base.arrays import Booleans, Floats, Positions, TensorLike
from dubio._base.checks import as_array, as_matrix, as_tensor, check_finite, check_level

__all__ = ["abstention_threshold", "decide", "label_next", "risk_coverage"]

_CANDIDATES = 100  # More give a finer threshold, and more chances for a run of tests to fail.
# Each candidate that starts a run of tests, and its share of 1 - confidence. A large share passes
# more easily. Early starts find a small safe region, and late ones recover from a failed test.
_STARTS = {0: 0.2, 1: 0.6, 20: 0.1, 50: 0.1}
# Errors that the main run's first test can bear. More survive bad luck, but need more safe rows.
_BEARABLE_ERRORS = 3
_NARROW_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SPACING_ROWS = 2000  # Rows that measure how far apart picks would be. More cost memory.


def risk_coverage(doubt: TensorLike, losses: TensorLike) -> tuple[Floats, Floats]:
    """The share of rows accepted, least doubtful first, and the mean loss among them.

    `doubt` and `losses` are `[N]`. The results are two vectors of equal length.
    """
    doubt, losses = _by_doubt(doubt, losses)
    accepted = np.flatnonzero(np.diff(doubt, append=np.inf)) + 1
    return accepted / len(doubt), losses.cumsum()[accepted - 1] / accepted


def decide(probs: TensorLike, costs: TensorLike, referral_cost: float | None = None) -> Positions:
    """For probabilities `[N, K]`, the class of least expected cost, or -1 for a referral.

    `costs[true][decided]` is `[K, K]`. A row is referred if that costs less than any decision.
    """
    probs, costs = as_array(probs), as_array(costs)
    if probs.ndim != 2 or costs.shape != (probs.shape[1],) * 2:
        raise ValueError(
            "costs needs a row and a column for each class of the probabilities; got "
            f"{list(costs.shape)} for {list(probs.shape)}"
        )
    check_finite("costs", as_tensor(costs))
    check_finite("probs", as_tensor(probs))
    expected = probs @ costs
    if referral_cost is None:
        return expected.argmin(1)
    if math.isnan(referral_cost):
        raise ValueError("referral_cost must be a number, or None; got NaN")
    return np.where(referral_cost < expected.min(1), -1, expected.argmin(1))


def abstention_threshold(
    doubt: TensorLike,
    wrong: TensorLike,
    risk: float,
    *,
    confidence: float = 0.95,
    among: TensorLike | None = None,
) -> float:
    """Accept a new row if its doubt is at most this, and the error rate is at most `risk`.

    `doubt` is a score and `wrong` a boolean for each row, both `[N]`.

    That holds with probability `confidence`, if these rows are drawn like the new ones and were
    not trained on. The result is minus infinity if no threshold can be shown to be safe.
    `doubt <= threshold` accepts the same rows in the doubts' own dtype as it does in float64.

    Thresholds are tested in order by exact binomial tests (Angelopoulos et al. 2021). A test that
    passes hands its allowance on, and a few thresholds get a fresh share of it.

    `among` marks the rows of one class, such as `y == "bad"`. The promise is then that at most
    `risk` of that class is missed, which is to say accepted with a wrong answer.

    Maps `[N, ...]` give a threshold for each position's doubt, and NaN in either marks a position
    to leave out. Positions of one row that err together count as one, by an estimate from these
    rows, so the confidence is then approximate.
    """
    are_integers = not as_tensor(doubt).is_floating_point()
    doubt, wrong = as_array(doubt), as_array(wrong)
    if not np.isin(_by_doubt(doubt, wrong)[1], (0, 1)).all():
        raise ValueError("wrong must hold True or False for each row")
    check_level(risk, "risk")
    alpha = 1 - check_level(confidence, "confidence")
    if among is None:
        threshold = _bounding_errors(doubt, wrong, risk, alpha)
    else:
        threshold = _bounding_misses(
            doubt,
            wrong,
            np.asarray(among.cpu() if isinstance(among, torch.Tensor) else among),
            risk,
            alpha,
        )
    if are_integers and math.isfinite(threshold):
        return _for_integers(threshold)
    return threshold


def _bounding_misses(
    doubt: Floats, wrong: Floats, among: Booleans, risk: float, alpha: float
) -> float:
    """Misses only grow with the threshold, so one exact binomial bound serves for all of them."""
    if among.dtype != bool or among.shape != doubt.shape or doubt.ndim != 1:
        raise ValueError(
            f"among must hold True or False for each of {len(doubt)} plain rows, as y == label does"
        )
    n_rows = int(among.sum())
    n_safe = int((scipy.stats.binom.cdf(np.arange(n_rows), n_rows, risk) <= alpha).sum())
    limits = np.sort(_just_below(doubt)[among & (wrong == 1)])
    if not n_safe:
        return -math.inf
    return float(limits[n_safe - 1]) if n_safe <= len(limits) else math.inf


def _bounding_errors(doubt: Floats, wrong: Floats, risk: float, alpha: float) -> float:
    worth = 1 / _design_effect(doubt, wrong, risk, alpha) if doubt.ndim > 1 else 1.0
    doubt, wrong = _by_doubt(doubt, wrong)

    def fewest_rows(errors: int, share: float) -> float:
        """The fewest that pass a test at this share of alpha, with so many errors among them."""
        return min(
            (scipy.stats.nbinom.isf(share * alpha, errors + 1, risk) + errors + 1) / worth,
            len(doubt),
        )

    main_run = np.linspace(fewest_rows(_BEARABLE_ERRORS, _STARTS[1]), len(doubt), _CANDIDATES)
    ranks = np.append(fewest_rows(0, _STARTS[0]), main_run).astype(int)
    limits = np.append(_just_below(doubt), np.inf)[ranks]
    accepted = np.searchsorted(doubt, limits, side="right")
    errors = np.append(0, wrong.cumsum())[accepted]
    p_values = scipy.stats.binom.cdf(np.round(errors * worth), np.floor(accepted * worth), risk)
    threshold = -math.inf
    allowance = 0.0
    for position, (limit, p_value) in enumerate(zip(limits, p_values, strict=True)):
        allowance += alpha * _STARTS.get(position, 0)
        if allowance and p_value <= allowance:
            threshold = max(threshold, limit)
        else:
            allowance = 0.0
    return float(threshold)


def _design_effect(doubt: Floats, wrong: Floats, risk: float, alpha: float) -> float:
    """How many positions are worth one independent row, near the threshold that has this risk."""
    shares, risks = risk_coverage(doubt, wrong)
    counted = ~np.isnan(doubt + wrong)
    share = shares[np.append(0, np.flatnonzero(risks <= risk))[-1]]
    accepted = (counted & (doubt <= np.quantile(doubt[counted], share))).reshape(len(doubt), -1)
    sizes = accepted.sum(1)
    errors = np.where(accepted, wrong.reshape(accepted.shape), 0).sum(1)
    rate, n_rows = errors.sum() / sizes.sum(), np.count_nonzero(sizes)
    if n_rows < 2:
        return float(sizes.sum())
    if not 0 < rate < 1:
        return float(sizes.mean())
    observed = np.square(errors - rate * sizes).sum()
    # The spread is itself an estimate, which the rare bad rows would have raised.
    observed *= n_rows / scipy.stats.chi2.ppf(alpha, n_rows - 1)
    return max(float(observed / (sizes.sum() * rate * (1 - rate))), 1.0)


def _for_integers(limit: float) -> float:
    """The same limit, safe from torch, which compares integers with a float in float32."""
    whole = math.floor(limit)
    halves_are_exact = abs(whole) < 1 / torch.finfo(torch.float32).eps
    return min(limit, whole + 0.5) if halves_are_exact else whole


def _just_below(doubt: Floats) -> Floats:
    """For each doubt, a limit that rejects it and accepts all smaller ones.

    A comparison rounds the limit to the doubts' dtype. So the limit lies a whole step below, in
    every dtype that can tell these doubts apart.
    """
    distinct, positions = np.unique(doubt, return_inverse=True)
    limits = np.nextafter(distinct, -np.inf)
    for dtype in _NARROW_DTYPES:
        rounded = torch.from_numpy(distinct).to(dtype)
        if rounded.isfinite().all() and (rounded[1:] > rounded[:-1]).all():
            below = rounded.nextafter(torch.full_like(rounded, -math.inf))
            limits = np.minimum(limits, as_array(below))
    smaller = np.append(-np.inf, distinct[:-1])
    return np.maximum(limits, smaller)[positions]


def label_next(epistemic: TensorLike, features: TensorLike, n: int) -> Positions:
    """The positions of `n` rows to label, best first.

    `epistemic` is `[N]`, and `features` is `[N, inputs]`.

    Each pick is the row of most epistemic uncertainty, which then falls for the rows close to it.
    """
    worth = as_tensor(epistemic).double().cpu().clamp(min=1e-300)
    points = as_matrix(features).double().cpu()
    if worth.shape != points.shape[:1] or not 0 <= n <= len(worth):
        shape = list(worth.shape)
        raise ValueError(f"cannot pick {n} of {len(points)} rows by values of shape {shape}")
    # Close means well inside the spacing that n evenly spread picks would have.
    some = points[:: max(len(points) // _SPACING_ROWS, 1)]
    gaps = torch.cdist(some, some[:: max(len(some) // max(n, 1), 1)])
    spacing = gaps.masked_fill(gaps < 1e-6 * gaps.mean(), torch.inf).amin(1).median()
    radius = spacing.nan_to_num(1, 1) / 2
    picks: list[int] = []
    for _ in range(n):
        picks.append(int(worth.argmax()))
        worth *= -((points - points[picks[-1]]).square().sum(1) / -(radius**2 + 1e-300)).expm1()
        worth[picks] = -1
    return np.array(picks, dtype=np.intp)


def _by_doubt(doubt: TensorLike, losses: TensorLike) -> tuple[Floats, Floats]:
    doubt, losses = as_array(doubt), as_array(losses)
    if doubt.ndim > 1 and doubt.shape == losses.shape:
        counted = ~np.isnan(doubt + losses)
        doubt, losses = doubt[counted], losses[counted]
    if doubt.ndim != 1 or doubt.shape != losses.shape or not len(doubt):
        shapes = f"{list(doubt.shape)} and {list(losses.shape)}"
        raise ValueError(f"each row needs one doubt and one loss; got {shapes}")
    check_finite("doubt", as_tensor(doubt))
    order = doubt.argsort(kind="stable")
    return doubt[order], losses[order]
