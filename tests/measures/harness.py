"""A meter on a plain model and a loss function, with no trainer."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchstab.data.description import DataDescription
from torchstab.data.samples import Sample
from torchstab.data.training import TrainingData
from torchstab.measures import discovery
from torchstab.measures.losses import LossMeter, Scorer
from torchstab.measures.table import Detail


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


X = torch.randn(45, 6, generator=seeded())
Y = torch.randint(3, (45,), generator=seeded(1))


def mlp(outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, outputs)).eval()


class Metered:
    """`step(model, batch)` on a data set, which is by default `X` and `Y`.

    It is scored in batches of the training size, as a large model is, unless `is_small`.
    """

    def __init__(
        self, step, model=None, data=(X, Y), batch_size=8, predict=None, is_small=False, **loader
    ):
        self.model = mlp() if model is None else model
        self.batches = []
        dataset = TensorDataset(*data) if isinstance(data, tuple) else data

        @contextmanager
        def scorer(model, seed):
            own = copy.deepcopy(model).eval()

            def loss(batch):
                self.batches.append(batch)
                return step(own, batch)

            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                yield Scorer(own, lambda batch: batch, loss)

        loader = DataLoader(dataset, batch_size, **{"shuffle": True} | loader)
        self.data = TrainingData(loader, description=DataDescription(predict=predict))
        self.sample = Sample(self.data, dataset, self.data.candidates)
        self.meter = LossMeter(scorer)
        with mock.patch.object(discovery, "_LARGE_BATCH_BYTES", 2**24 * is_small):
            self.meter.calibrate(self.model, Sample(self.data, dataset, self.data.spread(64)))
        self.tried = self.batches.copy()

    def table(self, detail=Detail.NONE, **options):
        self.batches.clear()
        return self.meter.tables(self.model, self.sample, detail=detail, **options)[0]
