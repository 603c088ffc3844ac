"""Small runs in `StabilityLoop`, which cost a fraction of a Lightning fit."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchstab import StabilityLoop


def points(size=120, seed=0, noise=0.7):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 10, generator=generator)
    return x, (x[:, 0] + noise * torch.randn(size, generator=generator) > 0).long()


def mlp(inputs=10, outputs=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def squared_error(model, batch):
    return F.mse_loss(model(batch[0])[:, 0], batch[1])


def train(
    studies,
    model,
    data=None,
    loss=cross_entropy,
    epochs=30,
    lr=0.02,
    schedule=None,
    after_epoch=lambda model, epoch: None,
):
    """Train in batches of 60, in order. Return the model's weights after each epoch."""

    def step(model, optimizer, *rest):
        optimizer.zero_grad()
        loss(model, rest[-1]).backward()
        optimizer.step()

    def end_epoch(model, optimizer, *schedulers):
        for scheduler in schedulers:
            scheduler.step()
        after_epoch(model, epoch)

    loader = DataLoader(TensorDataset(*data or points()), 60)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    objects = [optimizer, schedule(optimizer)] if schedule else [optimizer]
    weights = []
    with StabilityLoop(
        model, *objects, loader=loader, loss=loss, studies=studies, epochs=epochs
    ) as loop:
        for epoch in range(epochs):  # noqa: B007
            for batch in loader:
                loop.step(step, batch)
            loop.apply(end_epoch)
            loop.end_epoch()
            weights.append(copy.deepcopy(model.state_dict()))
            if loop.should_stop:
                break
    return weights


def values(study, name):
    return [value for _, value in study.history[f"early_stopping/{name}"]]
