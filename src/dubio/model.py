"""A network and a likelihood: the thing that is trained, predicts, and is saved."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from typing import Any, Self

import torch
from torch import Tensor, nn

from dubio import batches, storage
from dubio.batches import Inputs
from dubio.checks import as_tensor, check_finite
from dubio.conformal import Conformal, Side
from dubio.likelihoods import Likelihood
from dubio.nn import Stacked, stack
from dubio.nn.modes import in_mode
from dubio.predictive import Predictive
from dubio.randomness import new_generator, private_randomness


class Model(nn.Module):
    """Reads a network's output, `[N, P]` or stacked `[S, N, P]`, through a likelihood."""

    def __init__(self, network: nn.Module, likelihood: Likelihood) -> None:
        super().__init__()
        if not isinstance(likelihood, Likelihood):
            raise TypeError(
                "likelihood must come from dubio.likelihoods, such as Normal('predicted') or "
                f"Categorical(); got {likelihood!r}"
            )
        self.network, self.likelihood = network, likelihood
        self.conformal: Conformal | None = None
        self._stacked = any(isinstance(layer, Stacked) for layer in network.modules())

    def forward(self, x: Inputs) -> Tensor:
        """Each opinion's raw output, `[S, N, P]`."""
        output: Tensor = self.network(x)
        output = output if self._stacked else output[None]
        return output[..., None] if output.ndim == 2 else output

    def loss(self, x: Inputs, y: Tensor, n_train: int, weight: Tensor | None = None) -> Tensor:
        """The batch's mean negative log-likelihood, summed over members.

        `n_train` counts the rows of the whole training set, which a prior is weighed against.
        `weight` is `[N]`, or `[N, S]` to give each member its own rows.
        """
        if n_train < 1:
            raise ValueError(f"n_train is the number of training rows; got {n_train!r}")
        losses = self.likelihood.loss(self(x), y)
        if weight is not None:
            losses = losses * weight.reshape(len(weight), -1).T
        return losses.mean(1).sum()

    def outputs(self, x: Inputs, batch_size: int = 1024) -> Tensor:
        """`forward` in evaluation mode, a batch at a time."""
        anchor = self.anchor()
        with torch.no_grad(), in_mode(self, training=False):
            parts = [self(batches.moved(part, anchor)) for part in batches.chunks(x, batch_size)]
        return torch.cat(parts, 1)

    def predict(self, x: Inputs, *, batch_size: int = 1024) -> Predictive:
        """The distribution of each row's outcome. `x` may be a DataLoader."""
        output = self.outputs(x, batch_size)
        check_finite("the network's output (look for NaN in x)", output.transpose(0, 1))
        return self.likelihood.predictive(output)

    def sample_functions(self, x: Inputs, n: int, *, seed: int | None = None) -> Tensor:
        """`n` joint draws of the mean or of the class probabilities, `[n, N, ...]`."""
        members: Tensor = self.predict(x).members
        return members[torch.randint(len(members), (n,), generator=new_generator(seed))]

    def calibrate(self, x: Inputs, y: Any = None) -> Self:
        """Score rows that training never saw, for `predict_interval` and `predict_set`."""
        if y is None:
            parts = [(self.outputs(inputs), y) for inputs, y in batches.pairs(x)]
            output, y = torch.cat([p[0] for p in parts], 1), torch.cat([p[1] for p in parts])
            check_finite("the network's output (look for NaN in x)", output.transpose(0, 1))
            self.conformal = Conformal.fit(self.likelihood.predictive(output), y)
        else:
            self.conformal = Conformal.fit(self.predict(x), as_tensor(y))
        return self

    def predict_interval(self, x: Inputs, level: float = 0.9, *, side: Side = "both") -> Tensor:
        """`[N, 2]` or `[N, D, 2]`. Covers a new row's outcome with probability `level` or more."""
        conformal, predictive = self._calibrated(), self.predict(x)
        return conformal.interval(predictive, level, side).to(predictive.dtype)

    def predict_set(self, x: Inputs, level: float = 0.9) -> Tensor:
        """`[N, K]` booleans. Holds a new row's class with probability `level` or more."""
        return self._calibrated().label_set(self.predict(x), level)

    def _calibrated(self) -> Conformal:
        if self.conformal is None:
            raise RuntimeError(
                "the model is not calibrated since it was last trained: "
                "call calibrate(x, y) on rows that training never saw"
            )
        return self.conformal

    def anchor(self) -> Tensor:
        """A tensor with the device and dtype that inputs need."""
        floats = (t for t in chain(self.parameters(), self.buffers()) if t.is_floating_point())
        return next(floats, torch.empty(0))

    def save(self, path: storage.PathLike) -> None:
        """Write weights, likelihood and calibration. `dubio.load` needs the architecture again."""
        members = getattr(self.network, "members", None) if self._stacked else None
        likelihood = type(self.likelihood).__name__, self.likelihood.options
        storage.write(
            path, SavedModel(dict(self.state_dict()), *likelihood, members, self.conformal)
        )


@storage.storable
@dataclass(frozen=True)
class SavedModel:
    """`members` is the size of an ensemble that `dubio.ensemble` built."""

    state: dict[str, Tensor]
    likelihood: str
    options: dict[str, Any]
    members: int | None
    conformal: Conformal | None


def ensemble(
    networks: Callable[[], nn.Module] | Sequence[nn.Module],
    likelihood: Likelihood,
    *,
    members: int = 10,
    seed: int | None = None,
) -> Model:
    """A deep ensemble (Lakshminarayanan et al. 2017), from a list of networks or their factory.

    A factory is called `members` times. The networks are copied, so yours stay as they are.
    """
    if isinstance(networks, nn.Module) and not isinstance(networks, nn.ModuleList):
        raise TypeError(
            "copies of one network would agree on everything: pass a function that builds a new "
            "network, or a list of networks"
        )
    if callable(networks) and not isinstance(networks, nn.ModuleList):
        with private_randomness(seed):
            networks = [networks() for _ in range(members)]
    built = list(networks)
    if len(built) < 2:
        raise ValueError(f"an ensemble needs at least 2 members; got {len(built)}")
    if any(_same(a.state_dict(), b.state_dict()) for a, b in combinations(built, 2)):
        raise ValueError(
            "two members have identical weights, so they would understate epistemic uncertainty; "
            "build each one afresh, with no fixed seed inside the factory"
        )
    return Model(stack(built), likelihood)


def _same(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[k].equal(second[k]) for k in first)
