"""What a file holds of an `nn.Module`, whose code it does not hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from dubio.storage.tree import storable


@storable("module_state")
@dataclass(frozen=True, eq=False)
class ModuleState:
    """A module's tensors, and the plain numbers that shape its output.

    A layer lists the attributes that hold such numbers in `saved_settings`. Each is stored under
    its name, and under the layer's path too where layers differ. A layer that is `sized_by_data`
    takes its tensors' shapes from the file, and one with `rebuild_for(tensors)` its whole form.
    """

    tensors: dict[str, Tensor]
    settings: dict[str, float | None]

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        settings: dict[str, float | None] = {}
        for path, layer, name in _settings_of(module):
            value = getattr(layer, name)
            if settings.setdefault(name, value) != value:
                settings[f"{path}.{name}"] = value
        return cls(dict(module.state_dict()), settings)

    def load_into(self, module: nn.Module) -> None:
        """The module takes the saved dtypes. A mismatch is a RuntimeError, as in torch."""
        for path, layer in list(module.named_modules()):
            if rebuild := getattr(layer, "rebuild_for", None):
                own_names = (name for name in self.tensors if name.startswith(f"{path}."))
                rebuild({name[len(path) + 1 :]: self.tensors[name] for name in own_names})
        for path, layer, name in _settings_of(module):
            if name not in self.settings:
                raise RuntimeError(f"it has a {type(layer).__name__}, and the file has none")
            setattr(layer, name, self.settings.get(f"{path}.{name}", self.settings[name]))
        for name, own in module.state_dict(keep_vars=True).items():
            if isinstance(own, Tensor) and name in self.tensors:
                saved = self.tensors[name]
                owner = module.get_submodule(name.rpartition(".")[0])
                shape = saved.shape if getattr(owner, "sized_by_data", False) else own.shape
                own.data = own.data.new_empty(shape, dtype=saved.dtype)
        module.load_state_dict(self.tensors)


def _settings_of(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for path, layer in module.named_modules():
        for name in getattr(layer, "saved_settings", ()):
            yield path, layer, name
