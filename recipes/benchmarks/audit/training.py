"""One training run of a task, with studies or plainly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, TensorDataset

from torchstab import Audit, StabilityLoop, Stopping
from torchstab.recipes.benchmarks.audit.tasks import Task
from torchstab.recipes.benchmarks.data import Examples


class InMemory(TensorDataset):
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
    after_epoch: Callable[[nn.Module], None] = lambda model: None,
) -> nn.Module:
    """Train for at most the task's epochs. The same seed gives the same starting weights."""
    torch.manual_seed(seed)
    model = task.network(train.inputs, outputs)
    optimizer = (
        torch.optim.Adam(model.parameters(), task.lr, fused=True)
        if task.optimizer == "Adam"
        else torch.optim.SGD(model.parameters(), task.lr, momentum=0.9, fused=True)
    )
    if studies:
        loader = DataLoader(TensorDataset(*train), task.batch_size, shuffle=True)
    else:
        loader = DataLoader(InMemory(*train), task.batch_size, shuffle=True, collate_fn=list)
    schedules = [CosineAnnealingLR(optimizer, task.epochs * len(loader))] if task.anneal else []
    if not studies:
        for _ in range(task.epochs):
            for batch in loader:
                _step(model, optimizer, *schedules, batch)
            after_epoch(model)
        return model
    with StabilityLoop(
        model, optimizer, *schedules, loader=loader, loss=_loss, studies=studies, epochs=task.epochs
    ) as run:
        for _ in range(task.epochs):
            for batch in loader:
                run.step(_step, batch)
            after_epoch(model)
            if run.end_epoch():
                break
    return model


@torch.no_grad()
def predict(model: nn.Module, inputs: Tensor) -> Tensor:
    """The outputs in eval mode. The model is left in training mode."""
    outputs: Tensor = model.eval()(inputs)
    model.train()
    return outputs


def score(model: nn.Module, examples: Examples) -> dict[str, float]:
    """The mean loss, and the accuracy if the targets are classes."""
    outputs, targets = predict(model, examples.inputs), examples.targets
    if targets.is_floating_point():
        return {"loss": float(F.mse_loss(outputs, targets))}
    accuracy = (outputs.argmax(1) == targets).float().mean()
    return {"loss": float(F.cross_entropy(outputs, targets)), "accuracy": float(accuracy)}


def _loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    loss = F.mse_loss if batch[1].is_floating_point() else F.cross_entropy
    return loss(model(batch[0]), batch[1])


def _step(model: nn.Module, optimizer: Optimizer, *rest: Any) -> None:
    *schedules, batch = rest
    optimizer.zero_grad()
    _loss(model, batch).backward()
    optimizer.step()
    for schedule in schedules:
        schedule.step()
