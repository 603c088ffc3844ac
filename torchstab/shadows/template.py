"""The one copy of a module whose code runs for a whole stack.

Only parameters and buffers are stacked. Whatever else differs between the stacked models is taken
out of the template, so that a step that reads it fails, and does not read the first model's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric, MetricCollection

from torchstab.isolation.fingerprint import outline
from torchstab.shadows.stack import NotStackableError

_STACKED_OR_SKIPPED = {
    *("_parameters", "_buffers", "_modules"),
    *("_trainer", "_metric_attributes", "log"),  # What ties a LightningModule to its trainer.
}
_TORCHS_OWN = (vars(nn.Module()).keys() | _STACKED_OR_SKIPPED) - {"training"}
_DEPTH = 6

MetricCall = tuple[str, tuple[Any, ...], dict[str, Any]]
"""The path of a torchmetrics metric in the module, and the arguments of one update."""


class Template:
    """Prepares `module`, a throw-away copy of the first of `models`.

    Attributes:
        metric_calls: The updates that the last step asked for. `vmap` cannot run torchmetrics, so
            each model makes its own afterwards.
    """

    def __init__(self, module: nn.Module, models: Sequence[nn.Module]) -> None:
        self.module = module
        self.metric_calls: list[MetricCall] = []
        self._attributes: list[dict[str, object]] = []
        metrics: list[str] = []
        for path, part in module.named_modules():
            if any(path.startswith(f"{metric}.") for metric in metrics):
                continue
            if isinstance(part, Metric | MetricCollection):
                metrics.append(path)
                self._defer(path, part)
            else:
                _hide_differences(part, [model.get_submodule(path) for model in models])
                self._attributes.append(vars(part))
        self._before = self._outlines()

    def require_unchanged(self) -> None:
        """Raise if a step has left anything on the module, which the models would then lack."""
        for before, after in zip(self._before, self._outlines(), strict=True):
            if before != after:
                name = next(name for name in after | before if before.get(name) != after.get(name))
                raise NotStackableError(f"the step changes {name}")

    def _outlines(self) -> list[dict[str, object]]:
        return [
            {name: outline(attributes[name]) for name in attributes.keys() - _TORCHS_OWN}
            for attributes in self._attributes
        ]

    def _defer(self, path: str, metric: nn.Module) -> None:
        def update(*args: Any, **kwargs: Any) -> Hidden:
            self.metric_calls.append((path, args, kwargs))
            return Hidden(f"the value of {path}")

        for part in metric.modules():
            vars(part).update(dict.fromkeys(("forward", "update", "compute"), Hidden(path)))
        vars(metric).update(forward=update, update=update, reset=Hidden(path))


class Hidden:
    """Can be passed around, as to `self.log`, but not used."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the step uses {self._name}, which each of them has its own of")

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotStackableError(f"the step uses {self._name}, which each of them has its own of")

    def __eq__(self, other: object) -> bool:
        return other is self or self._refuse()

    __hash__ = object.__hash__
    __bool__ = __call__ = __float__ = __iter__ = __len__ = __getitem__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __lt__ = __gt__ = _refuse


def _hide_differences(part: nn.Module, originals: Sequence[nn.Module]) -> None:
    first, *others = map(vars, originals)
    for name in set(first).union(*others) - _STACKED_OR_SKIPPED:
        values = [own.get(name) for own in (first, *others)]
        if all(_is_same(values[0], value, _DEPTH) for value in values[1:]):
            continue
        # Neither `is None` nor torch's own checks can be made to fail.
        if any(value is None for value in values) or name in vars(nn.Module()):
            raise NotStackableError(f"they differ in {name}")
        vars(part)[name] = Hidden(name)


def _is_same(first: Any, second: Any, depth: int) -> bool:
    """Whether two models' values are equal. What cannot be shown to be so is not."""
    if first is second:
        return True
    if type(first) is not type(second) or depth == 0:
        return False
    if isinstance(first, nn.Module | nn.Parameter | Optimizer):
        return True  # Each model's own, and compared where the model lists it.
    if isinstance(first, Tensor):
        return first.layout is torch.strided and torch.equal(first, second)
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    if (parts := _parts(first)) is None:
        return (first == second) is True
    others = _parts(second) or []
    pairs = zip(parts, others, strict=False)
    return len(parts) == len(others) and all(_is_same(a, b, depth - 1) for a, b in pairs)


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, *cells]
    constructor: object = type(value).__new__
    is_plain = hasattr(value, "__dict__") and constructor is object.__new__
    return [*vars(value).keys(), *vars(value).values()] if is_plain else None
