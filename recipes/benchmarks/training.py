"""One training run of a task, plainly or with studies beside it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LRScheduler, OneCycleLR
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from torchstab import Audit, StabilityLoop, Stopping
from torchstab.recipes.benchmarks.sources import Examples
from torchstab.recipes.benchmarks.tasks import Task


@dataclass(frozen=True)
class Objective:
    """The loss that suits the targets, and a training step on it."""

    class_weights: Tensor | None = None

    @classmethod
    def of(cls, task: Task, train: Examples) -> "Objective":
        return cls(_balancing_weights(train.targets) if task.balancing == "weights" else None)

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            return F.mse_loss(outputs, targets)
        if targets.dtype is torch.bool:
            return F.binary_cross_entropy_with_logits(outputs, targets.float())
        return F.cross_entropy(outputs, targets, self.class_weights)

    def loss(self, model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        return self(model(batch[0]), batch[1])

    def step(self, model: nn.Module, optimizer: Optimizer, *rest: Any) -> None:
        *schedulers, batch = rest
        optimizer.zero_grad()
        self.loss(model, batch).backward()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()


class _InMemory(TensorDataset):
    """Reads a batch with one indexing. Row by row, loading would cost more than training."""

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        rows = torch.tensor(indices)
        return [tensor[rows] for tensor in self.tensors]


def fit(
    task: Task,
    train: Examples,
    outputs: int,
    seed: int,
    studies: Sequence[Audit | Stopping] = (),
    *,
    after_step: Callable[[nn.Module, int, int], None] = lambda model, step, steps_in_epoch: None,
    to_end: bool = False,
) -> nn.Module:
    """Train for at most the task's epochs. The same seed gives the same starting weights.

    Args:
        after_step: Gets the model, the step's number from 0, and how many steps an epoch has.
        to_end: Train on after a study has asked for a stop.
    """
    torch.manual_seed(seed)
    model, objective = task.network(train.inputs, outputs), Objective.of(task, train)
    loader = _loader(task, train, has_studies=bool(studies))
    objects: tuple[Any, ...] = (model, *_optimization(task, model, task.epochs * len(loader)))
    options: dict[str, Any] = {"loss": objective.loss, "studies": studies, "epochs": task.epochs}
    with StabilityLoop(*objects, loader=loader, **options) if studies else nullcontext() as run:
        for epoch in range(task.epochs):
            for step, batch in enumerate(loader, epoch * len(loader)):
                if run is None:
                    objective.step(*objects, batch)
                else:
                    run.step(objective.step, batch)
                after_step(model, step, len(loader))
            if run is not None and run.end_epoch() and not to_end:
                break
    return model


@torch.no_grad()
def predict(model: nn.Module, inputs: Tensor) -> Tensor:
    """The outputs in eval mode. The model is left in training mode."""
    outputs: Tensor = model.eval()(inputs)
    model.train()
    return outputs


def _balancing_weights(labels: Tensor) -> Tensor:
    counts = labels.bincount()
    return len(labels) / (len(counts) * counts)


def _loader(task: Task, train: Examples, has_studies: bool) -> DataLoader[Any]:
    options: dict[str, Any] = {"shuffle": True}
    if task.balancing == "sampler":
        weights = _balancing_weights(train.targets)[train.targets].tolist()
        options = {"sampler": WeightedRandomSampler(weights, len(weights))}
    if has_studies:  # torchstab indexes a TensorDataset at once by itself.
        return DataLoader(TensorDataset(*train), task.batch_size, **options)
    return DataLoader(_InMemory(*train), task.batch_size, collate_fn=list, **options)


def _optimization(task: Task, model: nn.Module, steps: int) -> tuple[Any, ...]:
    """The optimizer, and its scheduler if it has one."""
    options: dict[str, Any] = {"lr": task.lr, "weight_decay": task.weight_decay, "fused": True}
    optimizer = (
        AdamW(model.parameters(), **options)
        if task.optimizer == "Adam"
        else SGD(model.parameters(), momentum=0.9, **options)
    )
    schedulers: dict[str, Callable[[], LRScheduler]] = {
        "cosine": lambda: CosineAnnealingLR(optimizer, steps),
        "one-cycle": lambda: OneCycleLR(optimizer, task.lr, steps),
        "linear": lambda: LambdaLR(optimizer, lambda k: min(k + 1, (steps - k) / 9) * 10 / steps),
    }
    return (optimizer,) if task.schedule == "constant" else (optimizer, schedulers[task.schedule]())
