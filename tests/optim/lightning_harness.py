"""A small LightningModule and a quiet Trainer."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.optim.harness import network, regression

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def loader(**options):
    return DataLoader(TensorDataset(*regression()), **(options or {"batch_size": 8}))


class RegressionSteps:
    def training_step(self, batch, batch_idx):
        loss = torch.nn.functional.mse_loss(self.network(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def train_dataloader(self):
        return loader()


class Regressor(RegressionSteps, pl.LightningModule):
    def __init__(self, build=None):
        super().__init__()
        self.network = network()
        self.build = build

    def configure_optimizers(self):
        return self.build(self.parameters())


def fit(module, data=None, ckpt_path=None, **options):
    trainer = pl.Trainer(**{**QUIET, "max_epochs": 1, **options})
    trainer.fit(module, data, ckpt_path=ckpt_path, weights_only=True)
    return trainer
