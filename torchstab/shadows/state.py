"""The parts of one run that its training depends on: the user's run, or a shadow's copy of it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torchmetrics import Metric

from torchstab.isolation.copying import Forker, is_shared
from torchstab.isolation.equality import are_equal
from torchstab.isolation.fingerprint import BOOKKEEPING, Fingerprint, fingerprint, outline
from torchstab.isolation.stand_ins import is_output
from torchstab.isolation.walk import BULK, SCALARS, Found, Parts, attributes_of, items_of, walk

_DEPTH = 3


@dataclass(frozen=True)
class TrainingState:
    """Refers to the live objects. Two runs' states use the same names for the same parts.

    Attributes:
        modules: The model, or a container of it and of other modules that training uses.
        others: More objects by name, such as a trainer, each with the attributes that count.
    """

    modules: nn.Module
    optimizers: Sequence[Optimizer]
    others: Mapping[str, tuple[object, Iterable[str]]] = field(default_factory=dict)

    def fingerprint(self, gradients: bool = False, metrics: bool = False) -> Fingerprint:
        """A summary to compare with a later one of the same run, by `changes`."""
        summary = fingerprint(self.modules, self.optimizers, gradients=gradients, metrics=metrics)
        summary["the optimizers"] = [*map(id, self.optimizers)]
        return summary | {
            name: outline(vars(owner).get(key)) for name, owner, key in self._of_others()
        }

    def weights(self) -> dict[str, Tensor]:
        """The parameters and buffers."""
        named = (*self.modules.named_parameters(), *self.modules.named_buffers())
        return {name: tensor for name, tensor in named if not is_lazy(tensor)}

    def settings(self) -> dict[str, object]:
        """Which weights are trained, and each optimizer's hyperparameters."""
        settings: dict[str, object] = {
            f"{name}.requires_grad": parameter.requires_grad
            for name, parameter in self.modules.named_parameters()
        }
        for number, optimizer in enumerate(self.optimizers):
            for place, group in enumerate(optimizer.param_groups):
                prefix = f"optimizers[{number}].param_groups[{place}]."
                settings |= {
                    prefix + k: _plain_values(v) for k, v in group.items() if k != "params"
                }
        return settings

    def optimizer_states(self) -> list[object]:
        """What the optimizers remember of each parameter."""
        return [
            _plain_values(optimizer.state.get(parameter))
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        ]

    def attributes(self) -> dict[str, tuple[object, str]]:
        """Every other attribute, as its owner and its name there. Training may not read it."""
        found = {name: (owner, key) for name, owner, key in self._of_others()}
        for path, module in self.modules.named_modules():
            if Metric not in type(module).__mro__:
                prefix = f"{path}." if path else ""
                found |= {prefix + key: (module, key) for key in vars(module).keys() - BOOKKEEPING}
        return found

    def arrays(self, names: Collection[str]) -> dict[str, list[Any]]:
        """The tensors and arrays in those of `names` that are weights or attributes."""
        found: dict[str, Any] = {name: t for name, t in self.weights().items() if name in names}
        found |= {
            n: vars(owner).get(k) for n, (owner, k) in self.attributes().items() if n in names
        }
        return {
            name: [leaf for leaf in _plain_values(value) if isinstance(leaf, Tensor | np.ndarray)]
            for name, value in found.items()
        }

    def differing_attributes(self, other: TrainingState) -> set[str]:
        """The names of the `attributes` whose numbers, strings or tensors differ in `other`."""
        ours, theirs = self._attribute_values(), other._attribute_values()
        names = ours.keys() | theirs.keys()
        return {name for name in names if not are_equal(ours.get(name, []), theirs.get(name, []))}

    def take_attributes(self, names: Iterable[str], source: TrainingState, forker: Forker) -> None:
        """Give these `attributes` copies of the values that they have in `source`."""
        for theirs, ours in zip(source.modules.modules(), self.modules.modules(), strict=False):
            forker.substitute(theirs, ours)
        own, sources = self.attributes(), source.attributes()
        for name in own.keys() & set(names):
            owner, key = own[name]
            if name in sources and key in vars(sources[name][0]):
                vars(owner)[key] = forker(vars(sources[name][0])[key])
            else:
                vars(owner).pop(key, None)

    def _of_others(self) -> Iterator[tuple[str, object, str]]:
        for prefix, (owner, keys) in self.others.items():
            yield from ((f"{prefix}.{key}", owner, key) for key in keys)

    def _attribute_values(self) -> dict[str, list[object]]:
        known: dict[int, list[object]] = {}  # Every layer may refer to one configuration.
        values = {}
        for name, (owner, key) in self.attributes().items():
            if id(value := vars(owner).get(key)) not in known:
                known[id(value)] = _plain_values(value)
            values[name] = known[id(value)]
        return values


def _plain_values(value: Any) -> list[object]:
    """The numbers, strings and tensors in `value`: what a copy of it must have too."""
    if type(value) in SCALARS:
        return [] if value is None else [value]
    leaves = (Tensor, np.ndarray, np.generic, int, float, str)

    def parts(found: Found) -> Parts:
        item = found.value
        is_closed = found.is_a(*leaves, nn.Module, Optimizer) or callable(item)
        if found.depth == _DEPTH or is_closed or is_output(item) or is_shared(item):
            return ()
        attributes = (part for part in attributes_of(item).items() if part[0] not in BOOKKEEPING)
        return [*items_of(item, BULK), *attributes]

    return [found.value for found in walk([value], parts) if found.is_a(*leaves)]
