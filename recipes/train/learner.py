"""An ordinary LightningModule, whose BatchNorm statistics suit its weights at each epoch's end."""

import math
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from torchstab.recipes.optimizers import OPTIMIZERS

Batch = tuple[Tensor, Tensor]

_AUXILIARY_WEIGHT = 0.3
_IMAGES_FOR_STATISTICS = 256
_FRAGILE = ("alexnet", "convnext", "maxvit", "squeezenet", "swin", "vgg", "vit")
"""With large layers that no BatchNorm follows, these collapse at the others' rate."""


class Learner(L.LightningModule):
    """Trains a network on cross-entropy.

    BatchNorm's running averages trail the weights by up to thousands of steps, which is all of a
    short run. So each epoch ends by taking them afresh, from its own last batches: a shadow's
    statistics, too, then owe nothing to the images that it is scored on.
    """

    def __init__(self, network: nn.Module, architecture: str, settings: SimpleNamespace) -> None:
        super().__init__()
        self.network = network
        self.architecture = architecture
        self.settings = settings  # `Options.settings`. Checkpoints hold them under this name.
        self._last_batches: list[Tensor] = []

    def on_train_start(self) -> None:
        """Show the settings in TensorBoard's HParams, which opens with the first five."""
        settings = vars(self.settings)
        first = {"model": self.architecture, "lr": learning_rate(self.architecture, self.settings)}
        first |= {name: settings[name] for name in ("optimizer", "batch_size", "seed")}
        rest = {k: v for k, v in settings.items() if k not in first and v is not None}
        for logger in self.loggers:
            logger.log_hyperparams(first | rest, {"final/train_loss": math.nan})

    def on_train_epoch_start(self) -> None:
        # Checkpoints hold no random state, so dropout and augmentation start anew in each epoch.
        seed = np.random.SeedSequence([self.settings.seed, self.current_epoch])
        torch.manual_seed(seed.generate_state(1)[0])

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        batches_left = self.trainer.num_training_batches - batch_idx - 1
        if batches_left * self.settings.batch_size < _IMAGES_FOR_STATISTICS:
            self._last_batches.append(batch[0].cpu())

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        output = self.network(images)
        logits, *auxiliary = output if isinstance(output, tuple) else [output]
        loss = F.cross_entropy(logits, labels)
        self.log("train_loss", loss, prog_bar=True)
        for guess in auxiliary:
            loss = loss + _AUXILIARY_WEIGHT * F.cross_entropy(guess, labels)
        return loss

    def optimizer_step(self, epoch: int, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        """The statistics are taken here, as checks and checkpoints come before any later hook."""
        super().optimizer_step(epoch, batch_idx, *args, **kwargs)
        if batch_idx + 1 == self.trainer.num_training_batches:
            batches, self._last_batches = self._last_batches, []
            take_statistics(self.network, (images.to(self.device) for images in batches))

    def per_example_loss(self, batch: Batch) -> Tensor:
        """What the callbacks measure. In eval mode there are no auxiliary outputs."""
        return F.cross_entropy(self.network(batch[0]), batch[1], reduction="none")

    def configure_optimizers(self) -> Optimizer:
        settings, build = self.settings, OPTIMIZERS[self.settings.optimizer].build
        sgld = {} if settings.temperature is None else {"temperature": settings.temperature}
        lr = learning_rate(self.architecture, settings)
        return build(self.parameters(), lr=lr, weight_decay=settings.weight_decay, **sgld)


def learning_rate(architecture: str, settings: SimpleNamespace) -> float:
    """The given rate, or the optimizer's: a tenth of it to fine-tune, or for a fragile network."""
    is_gentle = settings.weights is not None or architecture.startswith(_FRAGILE)
    return settings.lr or OPTIMIZERS[settings.optimizer].lr / (10 if is_gentle else 1)


@torch.no_grad()
def take_statistics(network: nn.Module, batches: Iterable[Tensor]) -> None:
    """Set BatchNorm's statistics to their means over `batches`.

    Unlike `torch.optim.swa_utils.update_bn`, it turns dropout and stochastic depth off, as
    prediction does, and gives a smaller batch less weight.
    """
    momenta = {
        each: each.momentum for each in network.modules() if isinstance(each, nn.BatchNorm2d)
    }
    if not momenta:
        return
    network.eval()
    seen = 0
    for images in batches:
        seen += len(images)
        for layer in momenta:
            layer.train().momentum = len(images) / seen
        network(images)
    for layer, momentum in momenta.items():
        layer.momentum = momentum
    network.train()
