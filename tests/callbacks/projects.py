"""A small Lightning project, and the means to run it on swapped data without torchstab."""

import random
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.optim import lightning_harness
from torchstab.callbacks import verification
from torchstab.data.training import TrainingData

SIZE = 24
_generator = torch.Generator().manual_seed(0)
X = torch.randn(400, 6, generator=_generator)
Y = (X[:, :3] + torch.randn(400, 3, generator=_generator)).argmax(1)
SPARE = range(100, 140)


class Points(Dataset):
    """Example i is row `rows[i]`, so a swap is an edit of `rows`."""

    def __init__(self, rows=range(SIZE)):
        self.rows = list(rows)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.example(self.rows[index])

    def example(self, row):
        return X[row].clone(), Y[row]


class Augmented(Points):
    def example(self, row):
        noise = torch.randn(6) + float(np.random.normal()) + random.gauss(0, 1)
        return X[row] + 0.1 * noise, Y[row]


def swapped_rows(swap, size=SIZE):
    rows = list(range(size))
    for old, new in swap.pairs.items():
        rows[old] = new if swap.source is None else SPARE[new]
    return rows


class Steps:
    """The module, less its base class, which differs between Lightning's two packages."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)
        )

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True, batch_size=4)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Net(Steps, L.LightningModule):
    pass


class Validated(Net):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch))


class Linear(Net):
    """No randomness and no buffers, for closed-form expectations."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(6, 3)


def shuffled(data, **options):
    return DataLoader(data, **{"batch_size": 4, "shuffle": True} | options)


def with_validation(data):
    return shuffled(data), DataLoader(Augmented(range(200, 208)), batch_size=4, shuffle=True)


QUIET = lightning_harness.QUIET | {"max_epochs": 3, "log_every_n_steps": 2}


def seed_all(seed=0):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


class OwnBatches(verification._OnChangedData):
    def __init__(self, change, project):
        super().__init__(change, None, project.options.get("loader", 0), project.keeps_size)
        self.example_key = project.options.get("example_key")

    def setup(self, trainer, module, stage):
        self.batches = trainer.overfit_batches or None
        super().setup(trainer, module, stage)

    def _apply(self, loader, demand):
        self._data = self._data or TrainingData(loader, self.example_key, batches=self.batches)
        super()._apply(loader, demand)


@dataclass
class Project:
    module: Callable = Net
    dataset: Callable = Points
    loaders: Callable = shuffled
    callbacks: Callable = list
    trainer: dict | Callable = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    """For both stability callbacks."""
    package: object = L
    has_source: bool = True
    keeps_size: bool = False
    """Whether its step needs batches of one size."""

    def fit(self, *added, rows=range(SIZE), without=None, ckpt_path=None, seed=0, **overrides):
        """With `without`, a `LeaveOut`, train on the batches that its shadow gets."""
        added = [*added, OwnBatches(without, self)] if without else added
        seed_all(seed)
        module, data = self.module(), self.loaders(self.dataset(rows))
        settings = self.trainer() if callable(self.trainer) else self.trainer
        callbacks = [*added[:1], *self.callbacks(), *added[1:]]
        trainer = self.package.Trainer(callbacks=callbacks, **QUIET | settings | overrides)
        trainer.fit(module, *data if isinstance(data, tuple) else [data], ckpt_path=ckpt_path)
        return trainer


def fit(*callbacks, module=Net, **options):
    return Project(module).fit(*callbacks, **options)


def assert_same_weights(actual, expected):
    actual, expected = (m if isinstance(m, dict) else m.state_dict() for m in (actual, expected))
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def last(callback, tag):
    return callback.history[tag][-1][1]


def losses(module, rows, **options):
    with torch.no_grad():
        return F.cross_entropy(module.eval()(X[rows]), Y[rows], reduction="none", **options)


def distance(first, second):
    others = dict(second.named_parameters())
    squares = [
        (p.double() - others[n].double()).square().sum() for n, p in first.named_parameters()
    ]
    return float(sum(squares).detach().sqrt())


@contextmanager
def shared_by_all(value):
    """Put `value` at `torch.shared_by_all`. Shadows get no copy of another package's globals."""
    torch.shared_by_all = value
    try:
        yield value
    finally:
        del torch.shared_by_all


def next_draws():
    return torch.rand(1).item(), np.random.normal(), random.random()
