"""The same fit under Lightning, Hugging Face's Trainer and a plain loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from torchstab import Audit, Monitor, Stopping
from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping, StabilityMonitor
from torchstab.recipes.benchmarks.harness import import_extra
from torchstab.recipes.benchmarks.overhead.cases import BATCH_SIZE, Examples
from torchstab.recipes.plain_loop import train_in_loop

FOLDS = 5
STUDIES: dict[str, list[tuple[type, type, dict[str, Any]]]] = {
    "audit": [(Audit, StabilityAudit, {"folds": FOLDS})],
    # The rule is checked as usual, but never ends the run before the plain fit's last epoch.
    "stopping": [(Stopping, StabilityEarlyStopping, {"patience": 1000})],
    "monitor": [(Monitor, StabilityMonitor, {"swaps": 1})],
}
"""Each study's class, its Lightning callback, and their arguments."""
STUDIES["both"] = STUDIES["stopping"] + STUDIES["audit"]
_LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Fit:
    """What to train. With `validation`, it is scored after each epoch, as in a run by hand."""

    network: nn.Module
    data: Examples
    epochs: int
    device: str
    folder: str
    study: str | None = None
    validation: Examples | None = None

    def studies(self, as_callbacks: bool = False) -> list[Any]:
        """New instances of the studies."""
        kinds = STUDIES[self.study] if self.study else []
        return [(callback if as_callbacks else cls)(**options) for cls, callback, options in kinds]


def _loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], _LEARNING_RATE)


class _Module(L.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        loss = _loss(self.network, batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        self.log("val_loss", _loss(self.network, batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return _optimizer(self)


def _under_lightning(fit: Fit) -> None:
    trainer = L.Trainer(
        accelerator=fit.device,
        devices=1,
        max_epochs=fit.epochs,
        callbacks=fit.studies(as_callbacks=True),
        default_root_dir=fit.folder,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    validation = fit.validation and DataLoader(fit.validation, BATCH_SIZE)
    trainer.fit(_Module(fit.network), DataLoader(fit.data, BATCH_SIZE, shuffle=True), validation)


class _WithLoss(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.network(pixel_values)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def _collate(examples: list[tuple[Tensor, ...]]) -> dict[str, Tensor]:
    return dict(zip(("pixel_values", "labels"), default_collate(examples), strict=True))


def _under_hugging_face(fit: Fit) -> None:
    transformers = import_extra("transformers")
    from torchstab.callbacks.huggingface import attach

    arguments = transformers.TrainingArguments(
        fit.folder,
        num_train_epochs=fit.epochs,
        learning_rate=_LEARNING_RATE,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        eval_strategy="epoch" if fit.validation else "no",
        save_strategy="no",
        report_to="tensorboard",
        use_cpu=fit.device == "cpu",
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    model = _WithLoss(fit.network)
    trainer = transformers.Trainer(model, arguments, _collate, fit.data, fit.validation)
    trainer.remove_callback(transformers.PrinterCallback)
    if fit.study:
        attach(trainer, *fit.studies())
    trainer.train()


def _in_a_loop(fit: Fit) -> None:
    model, device = fit.network.to(fit.device), fit.device

    def loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        return _loss(model, [tensor.to(device) for tensor in batch])

    def validate(model: nn.Module, step: int, steps_in_epoch: int) -> None:
        if fit.validation and (step + 1) % steps_in_epoch == 0:
            with torch.no_grad():
                model.eval()
                sum(float(loss(model, batch)) for batch in DataLoader(fit.validation, BATCH_SIZE))
                model.train()

    objects, loader = (model, _optimizer(model)), DataLoader(fit.data, BATCH_SIZE, shuffle=True)
    train_in_loop(objects, loader, loss, fit.epochs, fit.studies(), validate, logdir=fit.folder)


TRAINERS: dict[str, Callable[[Fit], None]] = {
    "lightning": _under_lightning,
    "attach": _under_hugging_face,
    "loop": _in_a_loop,
}
