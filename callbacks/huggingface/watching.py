"""Summaries that show whether a callback or an evaluation changed something."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from types import FunctionType

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from transformers import PreTrainedTokenizerBase, Trainer

from torchstab.callbacks.huggingface import internals
from torchstab.callbacks.huggingface.internals import LiveTrainer
from torchstab.callbacks.huggingface.support import is_built_in
from torchstab.isolation.code import is_framework, names_in
from torchstab.isolation.fingerprint import Fingerprint, fingerprint, outline
from torchstab.isolation.walk import reachable

_NOT_ENTERED = (Trainer, nn.Module, Optimizer, Dataset, DataLoader, PreTrainedTokenizerBase)


def training_state(trainer: LiveTrainer, gradients: bool = False) -> Fingerprint:
    """All that the next steps could depend on, and that a shadow has its own copy of."""
    optimizers = internals.optimizer_layers(trainer)[-1:]
    kind: type = type(trainer)
    names = ("args", "label_smoother", "lr_scheduler", *_names_of_subclass(kind))
    parts = {name: vars(trainer).get(name) for name in names}
    modules = nn.ModuleDict({"model": trainer.model})
    for name, part in parts.items():
        if isinstance(part, nn.Module):  # A teacher, or a loss with weights.
            modules[f"the trainer's {name}"] = part
    summary = fingerprint(modules, optimizers, gradients=gradients)
    summary |= {f"trainer.{name}": outline(part) for name, part in parts.items()}
    summary["the optimizer"] = id(trainer.optimizer)
    summary["what compute_loss_func uses"] = memory_of(trainer.compute_loss_func)
    # Each step begins with `model.train()`.
    return {name: v for name, v in summary.items() if name.rpartition(".")[2] != "training"}


def has_own_training_code(trainer: LiveTrainer) -> bool:
    """Whether a step runs any code of the user's, which could read variables outside it."""
    classes = {type(part) for part in (trainer, *trainer.model.modules())}
    return trainer.compute_loss_func is not None or not all(
        is_framework(cls.__module__) for cls in classes
    )


def memory_of(code: object) -> str:
    """Something that changes with the attributes and variables of a callback or a function."""
    parts = reachable(code, skip=_NOT_ENTERED)
    return repr([outline(_own_values(part), depth=1) for part in parts])


def holds_weights(callback: object, model: nn.Module) -> bool:
    """Whether it has tensors of its own, whose changes `memory_of` can miss."""
    models = {id(part) for part in reachable(model)}
    parts = reachable(callback, skip=(Trainer, Optimizer, Dataset, DataLoader))
    return any(isinstance(part, Tensor) and id(part) not in models for part in parts)


def _own_values(part: object) -> object:
    if not isinstance(part, FunctionType):
        return part if isinstance(part, Tensor | dict | list) else getattr(part, "__dict__", None)
    values = []
    for cell in part.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            values.append(cell.cell_contents)
    return values


@cache
def _names_of_subclass(cls: type) -> frozenset[str]:
    """The names that a subclass's methods use, and that the Trainer itself does not know."""
    names: dict[bool, set[str]] = {True: set(), False: set()}
    for base in cls.__mro__:
        for member in vars(base).values():
            function = member.fget if isinstance(member, property) else member
            if code := getattr(getattr(function, "__wrapped__", function), "__code__", None):
                names[is_built_in(base)].update(names_in(code))
    return frozenset(names[False] - names[True])
