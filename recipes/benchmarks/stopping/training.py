"""One Lightning fit of a task, with the weights of each of its checks."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LRScheduler, OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

from torchstab.recipes.benchmarks.data import Examples
from torchstab.recipes.benchmarks.stopping.tasks import Task

LEAST_CHECKS = 8


class Learner(L.LightningModule):
    """A task's network, with squared error for values and cross-entropy for classes."""

    def __init__(self, task: Task, inputs: Tensor, outputs: int) -> None:
        super().__init__()
        self.task = task
        self.network = task.network(inputs, outputs)

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        loss = F.mse_loss if batch[1].is_floating_point() else F.cross_entropy
        return loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        task, steps = self.task, int(self.trainer.estimated_stepping_batches)
        shared: dict[str, Any] = {"lr": task.lr, "weight_decay": task.weight_decay, "fused": True}
        optimizer = (
            torch.optim.AdamW(self.parameters(), **shared)
            if task.optimizer == "Adam"
            else torch.optim.SGD(self.parameters(), momentum=0.9, **shared)
        )
        scheduler: LRScheduler
        if task.schedule == "constant":
            return optimizer
        if task.schedule == "cosine":
            scheduler = CosineAnnealingLR(optimizer, steps)
        elif task.schedule == "one-cycle":
            scheduler = OneCycleLR(optimizer, task.lr, steps)
        else:
            scheduler = LambdaLR(optimizer, lambda k: min(k + 1, (steps - k) / 9) * 10 / steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class InMemory(TensorDataset):
    """Reads a batch with one indexing. Row by row, loading would cost more than training."""

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        rows = torch.tensor(indices)
        return [tensor[rows] for tensor in self.tensors]


class Checks(L.Callback):
    """Keeps the weights wherever torchstab would check: each epoch, and oftener in a short run.

    Attributes:
        steps: Of each check, counted from 0.
    """

    def __init__(self) -> None:
        self.steps: list[int] = []
        self._weights: list[dict[str, Tensor]] = []

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        per_epoch = math.ceil(LEAST_CHECKS / pl_module.task.epochs)
        batches = trainer.num_training_batches
        if (batch_idx + 1) * per_epoch // batches > batch_idx * per_epoch // batches:
            self.steps.append(trainer.global_step - 1)
            self._weights.append({k: v.clone() for k, v in pl_module.state_dict().items()})

    def load(self, learner: Learner, check: int) -> Learner:
        """`learner`, in eval mode and with the weights of `check`."""
        learner.load_state_dict(self._weights[check])
        return learner.eval()


class _Unstoppable(L.Trainer):
    """Trains to the last epoch, so that one fit serves every stopper that watches it."""

    should_stop = property(lambda self: False, lambda self, value: None)


def fit(
    task: Task,
    train: Examples,
    outputs: int,
    seed: int,
    callbacks: Sequence[L.Callback],
    *,
    to_end: bool = False,
) -> Learner:
    """Train for at most the task's epochs. The same seed gives the same starting weights."""
    torch.manual_seed(seed)
    learner = Learner(task, train.inputs, outputs)
    loader = DataLoader(InMemory(*train), task.batch_size, shuffle=True, collate_fn=list)
    with _quiet():
        trainer = (_Unstoppable if to_end else L.Trainer)(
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


def example_losses(outputs: Tensor, targets: Tensor, noise: float = 0.0) -> Tensor:
    """Each example's loss. With `noise`, its expectation once that share of labels is redrawn."""
    if targets.is_floating_point():
        losses = F.mse_loss(outputs, targets, reduction="none")
    else:
        losses = F.cross_entropy(outputs, targets, reduction="none", label_smoothing=noise)
    return losses.reshape(len(targets), -1).mean(1)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hundreds of fits would bury the progress bar under Lightning's advice."""
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
