"""Shadows whose batches differ in size between two processes. The DDP jobs run these checks."""

import lightning as L
import torch
import torch.nn.functional as F

from tests.callbacks.projects import Linear, Project, X, Y, shuffled
from tests.shadows.test_sizing import REMAINING, LeavingCallback, Scored


class Sums(Linear):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], reduction="sum") / 4


class GathersRows(Scored):
    def loss(self, batch):
        return super().loss(batch) + self.all_gather(self(batch[0]), sync_grads=True).mean() ** 2


class Halves(L.LightningDataModule):
    """Each process gets every other row of each eight."""

    def __init__(self, data):
        super().__init__()
        self.data = data

    def train_dataloader(self):
        sampler = torch.utils.data.DistributedSampler(self.data, shuffle=False)
        return shuffled(self.data, sampler=sampler, shuffle=None)


def in_one_process(loss, accumulate):
    torch.manual_seed(0)
    model = Linear()
    optimizer = model.configure_optimizers()
    for _ in range(3):
        for number, rows in enumerate(REMAINING, 1):
            (loss(model(X[rows]), Y[rows]) / accumulate).backward()
            if number % accumulate == 0 or number == len(REMAINING):
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


def assert_lightning_trains_on_the_remaining_examples(**layout):
    def shadow(module, accumulate=1):
        study = LeavingCallback()
        Project(module, loaders=Halves).fit(study, accumulate_grad_batches=accumulate, **layout)
        return study

    def summed(logits, labels):
        return F.cross_entropy(logits, labels, reduction="sum") / 8

    for module, loss, accumulate in ((Linear, F.cross_entropy, 2), (Sums, summed, 1)):
        weights = shadow(module, accumulate).shadows[0].state_dict()
        torch.testing.assert_close(weights, in_one_process(loss, accumulate))
    assert "exchange rows" in shadow(GathersRows).summary()
