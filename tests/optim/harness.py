"""Small models and loops that the optimizer tests share."""

from functools import partial

import torch
from torch import nn

from torchstab.optim import NAG, SGLD, HeavyBall, ProximalPoint

OPTIMIZERS = {
    "NAG": partial(NAG, lr=0.05),
    "HeavyBall": partial(HeavyBall, lr=0.05),
    "SGLD": partial(SGLD, lr=0.05, temperature=1e-4),
    "ProximalPoint": partial(ProximalPoint, lr=0.3, max_iter=3, averaging="linear"),
}


def network(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).to(dtype)


def regression(rows=32, dtype=torch.float32, seed=0):
    inputs = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return inputs.to(dtype), inputs[:, :1].sub(inputs[:, 1:2]).to(dtype)


def closure_of(optimizer, loss_function):
    def closure():
        optimizer.zero_grad()
        loss = loss_function()
        loss.backward()
        return loss

    return closure


def train(model, optimizer, steps, scheduler=None, data=None):
    """Take full-batch steps, and return their losses."""
    first = next(model.parameters())
    inputs, targets = (t.to(first.device) for t in data or regression(dtype=first.dtype))
    closure = closure_of(optimizer, lambda: nn.functional.mse_loss(model(inputs), targets))
    losses = []
    for _ in range(steps):
        losses.append(optimizer.step(closure).item())
        if scheduler:
            scheduler.step()
    return losses


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def solution(model, optimizer):
    with optimizer.solution():
        return weights(model)
