"""One Lightning fit of a task."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

from torchstab.recipes.benchmarks.data import Examples
from torchstab.recipes.benchmarks.stopping.tasks import Task


class Learner(L.LightningModule):
    """A task's network, with squared error for values and cross-entropy for classes."""

    def __init__(self, task: Task, inputs: Tensor, outputs: int) -> None:
        super().__init__()
        self.task = task
        self.network = task.network(inputs, outputs)

    def per_example_loss(self, batch: Sequence[Tensor]) -> Tensor:
        return _losses(self.network(batch[0]), batch[1])

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        return self.per_example_loss(batch).mean()

    @torch.no_grad()
    def score(self, examples: Examples) -> tuple[float, float | None]:
        """Return the mean loss, and the accuracy if the targets are classes."""
        outputs, targets = self.network(examples.inputs), examples.targets
        loss = float(_losses(outputs, targets).mean())
        if targets.is_floating_point():
            return loss, None
        return loss, float((outputs.argmax(1) == targets).float().mean())

    def configure_optimizers(self) -> Any:
        task, steps = self.task, int(self.trainer.estimated_stepping_batches)
        optimizer = (
            torch.optim.Adam(self.parameters(), task.lr, fused=True)
            if task.optimizer == "Adam"
            else torch.optim.SGD(self.parameters(), task.lr, momentum=0.9, fused=True)
        )
        if task.schedule == "constant":
            return optimizer
        scheduler = (
            CosineAnnealingLR(optimizer, steps)
            if task.schedule == "cosine"
            else OneCycleLR(optimizer, task.lr, steps)
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class InMemory(TensorDataset):
    """Reads a batch with one indexing. Row by row, loading would cost more than training."""

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        rows = torch.tensor(indices)
        return [tensor[rows] for tensor in self.tensors]


def fit(
    task: Task, train: Examples, outputs: int, seed: int, callbacks: Sequence[L.Callback]
) -> Learner:
    """Train for at most the task's epochs. The same seed gives the same starting weights."""
    torch.manual_seed(seed)
    learner = Learner(task, train.inputs, outputs)
    loader = DataLoader(InMemory(*train), task.batch_size, shuffle=True, collate_fn=list)
    with _quiet():
        trainer = L.Trainer(
            accelerator="cpu",
            max_epochs=task.epochs,
            callbacks=list(callbacks),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(learner, loader)
    return learner


def _losses(outputs: Tensor, targets: Tensor) -> Tensor:
    loss = F.mse_loss if targets.is_floating_point() else F.cross_entropy
    return loss(outputs, targets, reduction="none").reshape(len(targets), -1).mean(1)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hundreds of fits would bury the progress bar under Lightning's advice."""
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
