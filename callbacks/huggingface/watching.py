"""The parts of a Trainer that its next steps could depend on."""

from __future__ import annotations

from functools import cache

from torch import nn

from torchstab.callbacks.huggingface import internals
from torchstab.callbacks.huggingface.internals import LiveTrainer, is_built_in
from torchstab.isolation.code import is_framework
from torchstab.isolation.fingerprint import Fingerprint
from torchstab.shadows.mirroring import memory_of
from torchstab.shadows.state import TrainingState


def state_of(trainer: LiveTrainer) -> TrainingState:
    """The model, the optimizer, the settings, and any attributes that a subclass added."""
    kind: type = type(trainer)
    added = sorted(vars(trainer).keys() - _built_in_names(kind))
    names = ["args", "label_smoother", "lr_scheduler", *added]
    modules = nn.ModuleDict({"model": trainer.model})
    for name in names:
        if isinstance(part := vars(trainer).get(name), nn.Module):  # A teacher, or a loss.
            modules[f"the trainer's {name}"] = part
    optimizers = internals.optimizer_layers(trainer)[-1:]
    return TrainingState(modules, optimizers, {"trainer": (trainer, names)})


def fingerprint_of(trainer: LiveTrainer, gradients: bool = False) -> Fingerprint:
    """A summary that shows whether a callback or an evaluation changed something."""
    summary = state_of(trainer).fingerprint(gradients)
    summary["what compute_loss_func uses"] = memory_of(trainer.compute_loss_func, internals.OPAQUE)
    # Each step begins with `model.train()`.
    return {name: v for name, v in summary.items() if name.rpartition(".")[2] != "training"}


def has_own_training_code(trainer: LiveTrainer) -> bool:
    """Whether a step runs any code of the user's, which could read variables outside it."""
    classes = {type(part) for part in (trainer, *trainer.model.modules())}
    return trainer.compute_loss_func is not None or not all(
        is_framework(cls.__module__) for cls in classes
    )


@cache
def _built_in_names(cls: type) -> frozenset[str]:
    """The methods of transformers' own classes, and every attribute that those use."""
    names: set[str] = set()
    for base in filter(is_built_in, cls.__mro__):
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
            names.update([name], () if code is None else code.co_names)
    return frozenset(names)
