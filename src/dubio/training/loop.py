"""`fit`: the one training loop's options. It never asks which method it trains."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch.optim import Optimizer

from dubio import storage
from dubio._base import distributed
from dubio._base.arrays import TensorLike
from dubio._base.batches import Inputs
from dubio._base.checks import check_device
from dubio._base.output import PathLike, check_writable
from dubio._base.randomness import private_randomness
from dubio.model import Model
from dubio.nn.modes import in_mode
from dubio.training.bagging import Bags, OutOfBag
from dubio.training.data import Loaded, Rows, Source, Stream, held_out_loss, split
from dubio.training.run import History, Plan, Run, Score
from dubio.training.verdict import warn_if_worse_than_constant

Validation = str | float | tuple[Inputs, TensorLike] | Iterable[object] | Score | None

_EPOCHS, _MIN_STEPS, _MAX_STEPS = 100, 2000, 20_000  # Few rows still converge; many end in time.
_CHECKS = 100  # More find the best weights more exactly, and each costs a validation pass.
_CHECKS_PER_PATIENCE, _MIN_PATIENCE = 4, 5  # Waiting longer outlasts a plateau, and costs time.
_SAFE_WEIGHTS, _SAFE_ROWS_PER_WEIGHT = 4, 10  # Such models lose more by holding out than they gain.
_MIN_ROWS_TO_SPLIT = 10
_MIN_STEPS_TO_JUDGE = 100  # A shorter fit is a trial, or one part of a longer one.
_HELD_OUT_ROWS, _MIN_SHARE, _MAX_SHARE = 40, 0.1, 0.3  # A steady score, against rows to train on.
# Adam moves every weight by about lr, so a wide layer's output moves by far more.
_LR, _LR_WIDTH, _LR_EXPONENT, _MAX_LR = 0.01, 64, 0.75, 0.05


@torch.inference_mode(False)
def fit(
    model: Model,
    x: Inputs,
    y: TensorLike | None = None,
    *,
    weight: TensorLike | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 128,
    lr: float | None = None,
    optimizer: Optimizer | Callable[..., Optimizer] | None = None,
    validation: Validation = "auto",
    patience: int | None = None,
    checks: int | None = None,
    averaging: float = 0.0,
    n_train: int | None = None,
    time_limit: float | None = None,
    checkpoint: PathLike | None = None,
    device: torch.device | str | int | None = None,
    seed: int | None = None,
    progress: bool | None = None,
) -> History:
    """Train `model` in place, on its own device, on tensors `x` and `y` or on a DataLoader `x`.

    `x` is `[N, ...]`, and `y` has N outcomes. The result is the `History` of the losses.

    The learning rate warms up and then falls linearly to zero. If the loss blows up, training
    returns to the last stable weights with a tenth of the rate.

    Args:
        weight: One for each row.
        epochs, steps: How long to train. The default is 100 epochs, within 2,000 to 20,000 steps.
        lr: The peak learning rate. The default, at most 0.05, falls with the layers' width.
        optimizer: An optimizer, or its class. The default is Adam.
        validation: A share of the rows, a pair `(x, y)`, a DataLoader, a function from the model
            to a loss, or None. The weights that score best on it are kept. "auto" holds out 10%
            to 30% if no length is given and the model has enough weights to overfit. A regression
            ensemble on up to 10,000 rows holds each row out of 40% of its members instead.
        patience: Stop after this many checks without a better validation loss. The default is a
            quarter of them.
        checks: How many times to check. The default is once an epoch, or 100 times.
        averaging: The decay of a moving average of the weights, which is then what is kept.
        n_train: The number of rows in a loader that cannot tell; saves a pass to count them.
        time_limit: Seconds. The schedule shortens to end by then, so seeds no longer repeat.
        checkpoint: A file written at each check and removed at the end. If it exists, the same
            call resumes from it.
        device: Move the model there first.
        progress: Whether to show a bar. The default shows one on a terminal.
    """
    for name, value in {"epochs": epochs, "steps": steps, "batch_size": batch_size}.items():
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1; got {value!r}")
    distributed.join()
    if time_limit is not None and (not time_limit > 0 or distributed.world_size() > 1):
        raise ValueError("time_limit must be positive, and needs a single process")
    if device is not None:
        model.to(check_device(device))
    else:
        _gather_on_one_device(model)
    distributed.check_same_model(model, weights=False)
    frozen = _frozen_normalisers(model)
    path, saved = _checkpoint(checkpoint)
    if saved is not None:
        seed = saved["seed"]
    elif path is not None or distributed.world_size() > 1:
        seed = distributed.shared_seed(seed)
    with private_randomness(seed, model.anchor().device), in_mode(model, training=True):
        for layer in frozen:
            layer.training = False
        if y is None and weight is not None:
            raise ValueError(
                "weight needs x and y as tensors; with a loader, use a weighted sampler"
            )
        rows: Source
        if y is None:
            rows = Loaded.checked(model, x, n_train)
        else:
            rows = Rows.checked(model, x, y, weight, batch_size)
        bags = None
        if isinstance(validation, str) and validation == "auto":
            validation = None if epochs or steps else _share_to_hold_out(model, rows)
            bags = None if validation is None else Bags.for_model(model, rows)
        if bags is not None:
            rows, validation = bags.dealt(rows), None
        rows, score = _with_validation(model, rows, validation)
        stream = Stream(rows, model.anchor(), n_train)
        if model.needs_start:
            model.start(*stream.sample[:2])
        out_of_bag = None if bags is None else OutOfBag(bags, stream.sample)
        score = score if out_of_bag is None else out_of_bag.loss
        distributed.copy_from_first(model.state_dict().values())
        usual_steps = min(max(_EPOCHS * stream.n_batches, _MIN_STEPS), _MAX_STEPS)
        steps = steps or (stream.n_batches * epochs if epochs else usual_steps)
        checks = min(checks or epochs or _CHECKS, steps)
        patience = patience or max(checks // _CHECKS_PER_PATIENCE, _MIN_PATIENCE)
        plan = Plan(steps, checks, patience, averaging, time_limit, clips=optimizer is None)
        run = Run(model, _optimizer(model, optimizer, lr), stream, plan)
        model.conformal = None
        model.temperature = 1.0
        model.noise_repair = None
        if path is not None and saved is not None:
            run.resume(saved, path)
        with torch.enable_grad(), _bar(progress) as advance:
            history = run.train(score, advance, partial(run.save, path, seed))
        if out_of_bag is not None:
            model.noise_repair = out_of_bag.noise_repair(model)
        # A fit with its own clock or score answers to those.
        is_ordinary = time_limit is None and not callable(validation)
        if is_ordinary and history.steps[-1] >= _MIN_STEPS_TO_JUDGE:
            warn_if_worse_than_constant(model, stream.sample)
    if path is not None:
        path.unlink()
    return history


def _gather_on_one_device(model: Model) -> None:
    """The network may have moved since the model was built, and left the likelihood behind."""
    device = distributed.own_device(model.anchor().device)
    if device != model.anchor().device:
        model.to(device)
    model.likelihood.to(device)


def _frozen_normalisers(model: Model) -> list[torch.nn.Module]:
    """Normalisation layers that the user froze and put in evaluation mode, where they stay."""
    tracking = (m for m in model.modules() if getattr(m, "track_running_stats", False))
    trainable = {m: [p.requires_grad for p in m.parameters(recurse=False)] for m in tracking}
    return [m for m, flags in trainable.items() if flags and not any(flags) and not m.training]


def _share_to_hold_out(model: Model, rows: Source) -> float | None:
    """A model that could fit the noise is stopped early. One with a full prior needs no help."""
    weights = model.n_free_weights
    safe_weights = max(rows.n_rows // _SAFE_ROWS_PER_WEIGHT, _SAFE_WEIGHTS)
    if weights <= safe_weights:
        return None
    if rows.n_rows < _MIN_ROWS_TO_SPLIT or not rows.can_split:
        warnings.warn(
            f"{weights:,} weights train on {rows.n_rows:,} rows with none held out, so the model "
            "may be overconfident; pass validation=, or set epochs",
            stacklevel=4,
        )
        return None
    return min(max(_HELD_OUT_ROWS / rows.n_rows, _MIN_SHARE), _MAX_SHARE)


def _checkpoint(given: PathLike | None) -> tuple[Path | None, dict[str, Any] | None]:
    """This process's own file, and what it holds."""
    if given is None:
        return None, None
    path = check_writable(f"{given}.{distributed.rank()}" if distributed.rank() else given)
    saved = storage.read(path) if path.exists() else None
    if saved is not None and not (isinstance(saved, dict) and "job" in saved):
        raise ValueError(f"{path} is a saved model, not a checkpoint; name another file")
    return path, saved


def _optimizer(
    model: Model, given: Optimizer | Callable[..., Optimizer] | None, lr: float | None
) -> Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("the model has no parameters to train; a GP is fitted when it is built")
    if given is None:
        # A flat parameter, such as a posterior's scales, says nothing about a layer's width.
        matrices = [parameter for parameter in parameters if parameter.ndim > 1]
        widest = max(max(parameter.shape, default=1) for parameter in matrices or parameters)
        rate = min(_LR * (_LR_WIDTH / widest) ** _LR_EXPONENT, _MAX_LR) if lr is None else lr
        return torch.optim.Adam(parameters, rate, betas=(0.9, 0.99), fused=True)
    if not isinstance(given, Optimizer):
        return given(parameters) if lr is None else given(parameters, lr=lr)
    if lr is not None:
        raise ValueError("pass lr or an optimizer that already has one, not both")
    held = {parameter for group in given.param_groups for parameter in group["params"]}
    if held.isdisjoint(parameters):
        raise ValueError("the optimizer holds other parameters: build it on model.parameters()")
    return given


def _with_validation(model: Model, rows: Source, given: Validation) -> tuple[Source, Score | None]:
    if given is None or callable(given):
        return rows, given
    if isinstance(given, float):
        rows, held_out = split(rows, given)
    elif isinstance(given, tuple):
        x, y = given
        held_out = Rows.checked(model, x, y, None, 1)
    else:
        held_out = Loaded.checked(model, given)
    return rows, partial(held_out_loss, held_out)


@contextmanager
def _bar(shown: bool | None) -> Iterator[Callable[[float], None]]:
    console = Console(stderr=True)
    if shown is None:
        shown = console.is_terminal and distributed.rank() == 0
    if not shown:
        yield lambda _: None
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task("Training", total=1)
        yield lambda done: bar.update(task, completed=done)
