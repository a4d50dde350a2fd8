"""What regression and classification have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self

import torch
from torch import Tensor
from typing_extensions import TypeVar

from dubio._base.arrays import Booleans, Floats, Labels, Positions, TensorLike
from dubio._base.checks import as_tensor
from dubio._base.grid import Grid

if TYPE_CHECKING:
    import pandas as pd

# What results come back as: tensors on the PyTorch side, and arrays from the estimators.
Values = TypeVar("Values", Tensor, Floats, default=Tensor)
Selection = int | slice | list[int] | list[bool] | Tensor | Positions | Booleans
# Values in one pass: enough to hide Python's overhead, few enough to stay in cache.
CHUNK = 1 << 17


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Predictive(ABC, Generic[Values]):
    """S opinions about each of N rows, mixed into one distribution.

    Sums run in float64. Results come back as tensors of `dtype`, or as arrays if it is None.
    `is_forecast` marks the rows of a dated table that are later than its training rows.
    `is_merged` says that one opinion stands for many, and keeps only how far they disagreed.
    """

    dtype: torch.dtype | None = torch.float64
    is_forecast: Tensor | None = None
    is_merged: bool = False

    @property
    def members(self) -> Values:
        """Each opinion's mean or class probabilities, `[S, N, ...]`."""
        if self.is_merged:
            raise ValueError(
                "this prediction keeps only how far its opinions disagreed, to spare memory; "
                "for opinions about a few maps, use model.sample_functions(x, n)"
            )
        return self._export(self._members)

    @property
    @abstractmethod
    def _members(self) -> Tensor: ...

    @property
    @abstractmethod
    def n_opinions(self) -> int: ...

    @property
    @abstractmethod
    def is_map(self) -> bool:
        """Whether a row has an outcome at each of many positions, such as pixels or tokens."""

    @abstractmethod
    def observed(self, y: TensorLike) -> "tuple[Predictive[Values], TensorLike]":
        """A plain row for each position or label that has an outcome, and those outcomes."""

    @abstractmethod
    def merged(self) -> Self:
        """As one opinion, with the same mean or probabilities and the same two uncertainties."""

    @abstractmethod
    def arranged(self, grid: Grid) -> Self:
        """As maps, from a prediction that has a row for each of the grid's positions."""

    @property
    def weights(self) -> Values:
        """Each opinion's weight, `[S]`. They sum to one, and differ only in a pool of members."""
        return self._export(self.exact_weights())

    def exact_weights(self) -> Tensor:
        """`weights`, in float64."""
        equal = torch.full([self.n_opinions], 1 / self.n_opinions, dtype=torch.float64)
        return equal if self._weights is None else self._weights

    @property
    def _weights(self) -> Tensor | None:
        return None

    @property
    @abstractmethod
    def aleatoric(self) -> Values:
        """Noise, which more rows will not remove, `[N, ...]`."""

    @property
    @abstractmethod
    def epistemic(self) -> Values:
        """Uncertainty about the model, which more rows will remove, `[N, ...]`."""

    @property
    def total(self) -> Values:
        """The sum of `aleatoric` and `epistemic`, `[N, ...]`: a variance, or nats for classes."""
        return self.aleatoric + self.epistemic

    @abstractmethod
    def log_prob(self, y: TensorLike) -> Values:
        """The log density or log probability of each row's outcome, `[N]`.

        For a map, or for several labels, it is the sum of each position's or label's own.
        """

    @abstractmethod
    def sample(self, n: int, *, seed: int | None = None) -> Values | Labels:
        """`n` outcomes for each row, `[n, N, ...]`. Rows are drawn independently.

        So they are not for sums over rows, whose errors are partly shared. For those, use an
        estimator's `predict_total`, or a model's `sample_functions`.
        """

    def to_frame(self) -> "pd.DataFrame":
        """Each row's mean and standard deviations, or its class probabilities and uncertainties.

        Values with more than one entry a row get a numbered column for each.
        """
        import pandas as pd

        parts = []
        for name, values in self._columns().items():
            part = pd.DataFrame(values.reshape(-1, math.prod(values.shape[1:])))
            several = part.shape[1] > 1
            parts.append(part.add_prefix(f"{name}_") if several else part.set_axis([name], axis=1))
        return pd.concat(parts, axis=1)

    @abstractmethod
    def _columns(self) -> dict[str, Floats]: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _take(self, rows: slice | Tensor) -> Self: ...

    def _marks_at(self, rows: slice | Tensor, *names: str) -> dict[str, Any]:
        """These optional fields, and `is_forecast`, which have one entry for each row."""
        marks = {name: getattr(self, name) for name in (*names, "is_forecast")}
        return {name: values[rows] for name, values in marks.items() if values is not None}

    def __getitem__(self, rows: Selection) -> Self:
        """Rows chosen by position, slice or mask. The row axis stays, even for one row."""
        if isinstance(rows, slice) and (rows.step or 1) > 0:
            return self._take(rows)
        positions = torch.arange(len(self)).numpy()
        chosen = positions[rows.cpu().numpy() if isinstance(rows, Tensor) else rows]
        return self._take(as_tensor(chosen).reshape(-1))

    def __iter__(self) -> Iterator[Self]:
        return (self[row : row + 1] for row in range(len(self)))

    @abstractmethod
    def as_arrays(self) -> "Predictive[Floats]":
        """The same distribution, answering in NumPy arrays."""

    @abstractmethod
    def as_tensors(self) -> "Predictive[Tensor]":
        """The same distribution, answering in float64 tensors."""

    def _answering_in(self, dtype: torch.dtype | None) -> Any:
        if dtype == self.dtype:
            return self
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), dtype=dtype)  # Unlike `replace`, this keeps what is cached.
        return twin

    def _typical(self, *names: str) -> str:
        """For `repr`: the mean of each of these over the first rows."""
        some = self[: 1 if self.is_map else 1000].as_tensors()
        return "".join(
            f", {name}~{getattr(some, name).nanmean():.3g}" for name in names if len(some)
        )

    def _export(self, values: Tensor) -> Any:
        # Always a copy: a caller who edits the result must not edit a cached one.
        if self.dtype is None:
            return values.detach().cpu().numpy().copy()
        return values.to(self.dtype if values.is_floating_point() else values.dtype, copy=True)


def average(values: Tensor, weights: Tensor | None) -> Tensor:
    """Over the opinions on the first axis. With no `weights`, they are equal."""
    return values.mean(0) if weights is None else (values * leading(weights, values)).sum(0)


def log_average(logs: Tensor, weights: Tensor | None) -> Tensor:
    """`average`, from logs to its log."""
    if weights is None:
        return logs.logsumexp(0) - math.log(len(logs))
    return (logs + leading(weights.log(), logs)).logsumexp(0)


def leading(values: Tensor, like: Tensor) -> Tensor:
    """`[S]`, to broadcast along the first axis of `like`."""
    return values.to(like).reshape(-1, *(1,) * (like.ndim - 1))


def without_lone_axis(values: Tensor) -> Tensor:
    """`squeeze(-1)`, which in an exported graph would fail on a longer axis."""
    return values[..., 0] if values.shape[-1] == 1 else values


def widened(values: Tensor) -> Tensor:
    """In float64, which Apple's GPUs lack."""
    return (values.cpu() if values.is_mps else values).double()


def pick(weights: Tensor, n: int, generator: torch.Generator) -> Tensor:
    """`n` indices into the last axis of `weights`, drawn in proportion to it: `[..., n]`."""
    edges = weights.cumsum(-1).contiguous()
    uniform = edges.new_empty(*edges.shape[:-1], n).uniform_(generator=generator)
    return torch.searchsorted(edges, uniform * edges[..., -1:], right=True)
