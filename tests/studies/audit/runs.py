"""Small tasks of every kind, trained with an audit or plainly."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchstab import StabilityLoop

SIZE = 90
WRONG = [4, 30, 59, 77]
_generator = torch.Generator().manual_seed(0)
CLASSES = torch.arange(SIZE) % 3
X = 3 * F.one_hot(CLASSES, 6) + 0.5 * torch.randn(SIZE, 6, generator=_generator)
IS_WRONG = torch.isin(torch.arange(SIZE), torch.tensor(WRONG))


def mlp(outputs):
    return lambda: nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, outputs))


@dataclass
class Kind:
    targets: torch.Tensor
    network: Callable
    terms: Callable
    """The loss function, which takes `reduction`."""
    inputs: torch.Tensor = X
    lr: float = 0.03

    def loss(self, model, batch):
        return self.terms(model(batch[0]), batch[1])

    def step(self, model, optimizer, batch):
        optimizer.zero_grad()
        self.loss(model, batch).backward()
        optimizer.step()

    @torch.no_grad()
    def each(self, model):
        """Each example's loss, taken alone."""
        batches = zip(self.inputs.split(1), self.targets.split(1), strict=True)
        return torch.stack([self.loss(model, batch) for batch in batches]).double()

    def loader(self, rows=slice(None)):
        return DataLoader(TensorDataset(self.inputs[rows], self.targets[rows]), 30, shuffle=True)

    def start(self, seed=0):
        torch.manual_seed(seed)
        model = self.network()
        return model, torch.optim.Adam(model.parameters(), self.lr)

    def train(self, *studies, epochs=4, seed=0, loader=None, **options):
        """With no studies, the run does not touch torchstab."""
        model, optimizer = self.start(seed)
        loader = self.loader() if loader is None else loader
        options |= {"loader": loader, "loss": self.loss, "studies": studies}
        with StabilityLoop(model, optimizer, **options) if studies else nullcontext() as run:
            for _ in range(epochs):
                for batch in loader:
                    run.step(self.step, batch) if run else self.step(model, optimizer, batch)
                if run and run.end_epoch():
                    break
        return model

    def train_without(self, swap, **options):
        def remaining(rows):
            kept = [row for row in rows if row not in swap.indices]
            return self.inputs[kept], self.targets[kept]

        loader = DataLoader(range(len(self.inputs)), 30, shuffle=True, collate_fn=remaining)
        return self.train(loader=loader, **options)


def _counting():
    """Sequences that count up, of several lengths. The wrong ones count down."""
    steps = torch.where(IS_WRONG, -1, 1)[:, None] * torch.arange(7)
    tokens = (torch.arange(SIZE)[:, None] + steps) % 100
    lengths = 3 + torch.arange(SIZE)[:, None] % 4
    return tokens[:, :-1], (tokens[:, 1:] % 10).where(torch.arange(6) < lengths, -100)


class LastDigit(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens % 10)


def _next_token(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


_marks = F.one_hot(CLASSES).float() + F.one_hot((CLASSES + 1) % 3)
_marks[IS_WRONG, 0] = 1 - _marks[IS_WRONG, 0]
_tokens, _next = _counting()
BINARY_LOSS = F.binary_cross_entropy_with_logits
MULTI_CLASS = Kind((CLASSES + IS_WRONG) % 3, mlp(3), F.cross_entropy)
KINDS = {
    "multi-class": MULTI_CLASS,
    "binary": Kind(((CLASSES == 0) ^ IS_WRONG).float()[:, None], mlp(1), BINARY_LOSS),
    "multi-label": Kind(_marks, mlp(3), BINARY_LOSS),
    "regression": Kind((X[:, 0] - X[:, 1] + 9 * IS_WRONG)[:, None], mlp(1), F.mse_loss),
    "language model": Kind(_next, lambda: LastDigit(10, 10), _next_token, _tokens, 0.3),
}
