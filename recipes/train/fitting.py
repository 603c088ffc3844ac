"""The Lightning side: an ordinary module, and a fit with both callbacks."""

from __future__ import annotations

from dataclasses import asdict

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchstab.callbacks import StabilityEarlyStopping, StabilityMonitor
from torchstab.recipes.train.classifier import ImageClassifier
from torchstab.recipes.train.images import Examples, ImageSet, SeededEpochs
from torchstab.recipes.train.runs import EpochCheckpoint, Run
from torchstab.recipes.train.settings import Settings

_AUXILIARY_WEIGHT = 0.3


class Learner(L.LightningModule):
    """Trains a network on cross-entropy."""

    def __init__(self, network: nn.Module, settings: Settings) -> None:
        super().__init__()
        self.network = network
        self.settings = settings

    def on_train_epoch_start(self) -> None:
        # Checkpoints hold no random state, so dropout and augmentation start anew in each epoch.
        seed = np.random.SeedSequence([self.settings.seed, self.current_epoch])
        torch.manual_seed(seed.generate_state(1)[0])

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        output = self.network(images)
        logits, *auxiliary = output if isinstance(output, tuple) else [output]
        loss = F.cross_entropy(logits, labels)
        self.log("train_loss", loss, prog_bar=True)
        for guess in auxiliary:
            loss = loss + _AUXILIARY_WEIGHT * F.cross_entropy(guess, labels)
        return loss

    def per_example_loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """What the callbacks measure. In eval mode there are no auxiliary outputs."""
        return F.cross_entropy(self.network(batch[0]), batch[1], reduction="none")

    def configure_optimizers(self) -> Optimizer:
        return self.settings.make_optimizer(self.parameters())


def fit(
    classifier: ImageClassifier,
    data: ImageSet,
    settings: Settings,
    run: Run,
    epochs: int,
    workers: int,
) -> tuple[StabilityMonitor, StabilityEarlyStopping]:
    """Train, leave the best weights in the classifier, and return the callbacks."""
    monitor = StabilityMonitor(settings.swaps, chaos_floor=settings.chaos_floor, seed=settings.seed)
    stopping = StabilityEarlyStopping(
        settings.rule,
        patience=settings.patience,
        loss_floor=settings.loss_floor,
        seed=settings.seed,
        groups=[image.group for image in data.images] if settings.group_subfolders else None,
        stratify=[image.label for image in data.images] if settings.rule == "minimum" else None,
        eval_dataset=Examples(data, classifier.preprocessing),
    )
    logger = TensorBoardLogger(run.folder, name="", version="", default_hp_metric=False)
    learner = Learner(classifier.network, settings)
    learner.save_hyperparameters(asdict(settings) | {"lr": settings.learning_rate})
    examples = Examples(data, classifier.preprocessing, settings.augment)
    L.Trainer(
        accelerator=_device(),
        devices=1,
        callbacks=[monitor, stopping, EpochCheckpoint(run.checkpoint)],
        logger=logger,
        max_epochs=epochs,
        log_every_n_steps=int(np.clip(len(examples) // settings.batch_size // 4, 1, 50)),
        reload_dataloaders_every_n_epochs=1,
        enable_model_summary=False,
    ).fit(
        learner,
        datamodule=SeededEpochs(examples, settings.batch_size, workers, settings.seed),
        ckpt_path=run.resumes,
        weights_only=True,
    )
    return monitor, stopping


@torch.no_grad()
def evaluate(
    classifier: ImageClassifier, data: ImageSet, batch_size: int, workers: int
) -> tuple[float, float]:
    """Loss and accuracy."""
    network = classifier.network.eval().to(_device())
    loader = DataLoader(Examples(data, classifier.preprocessing), batch_size, num_workers=workers)
    logits = torch.cat([network(images.to(_device())).cpu() for images, _ in loader])
    labels = torch.tensor([image.label for image in data.images])
    accuracy = (logits.argmax(1) == labels).double().mean()
    return float(F.cross_entropy(logits, labels)), float(accuracy)


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
