"""Two problems with a known least risk, and one pass of the proximal point method over them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from torchstab.optim import ProximalLR, ProximalPoint
from torchstab.recipes.plain_loop import descend

DIMENSION, POPULATION = 10, 2048
Batch = tuple[Tensor, Tensor]


class Risk(ABC):
    """A linear model with half of its true weights zero, on rows drawn from a fixed population.

    Independent trials run side by side, as rows of one weight matrix. Their inner problems are
    separate, so one optimizer solves them all.

    Attributes:
        curvature: The risk's least curvature at its minimum: Yuan and Li's lambda.
    """

    name: str
    l1: float
    curvature: float

    def __init__(self, trials: int, seed: int) -> None:
        self.trials = trials
        self.generator = torch.Generator().manual_seed(seed)
        drawn = torch.randn(POPULATION, DIMENSION, generator=self.generator, dtype=torch.float64)
        # With a covariance of exactly I, Lasso's least risk has a closed form.
        self._rows = torch.linalg.qr(drawn).Q.contiguous() * POPULATION**0.5
        self.truth = (torch.arange(DIMENSION) < DIMENSION // 2).double() * 0.6

    @abstractmethod
    def losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Each example's loss, without the L1 penalty."""

    @abstractmethod
    def _expected_targets(self, scores: Tensor) -> Tensor: ...

    @abstractmethod
    def _draw_targets(self, expected: Tensor) -> Tensor: ...

    def population(self) -> Batch:
        """One trial's batch whose loss is the risk itself, up to a constant."""
        return self._rows[None], self._expected_targets(self._rows @ self.truth)[None]

    def draw(self, examples: int, noise: float = 1) -> Batch:
        """Fresh examples for each trial. `noise` scales how far targets lie from their mean."""
        rows = self._rows[
            torch.randint(POPULATION, (self.trials, examples), generator=self.generator)
        ]
        expected = self._expected_targets(rows @ self.truth)
        return rows, expected.lerp(self._draw_targets(expected), noise)

    def total_loss(self, weights: Tensor, batch: Batch) -> Tensor:
        """The sum over the trials of the batch's mean loss."""
        features, targets = batch
        return self.losses((weights[:, None] @ features.mT)[:, 0], targets).mean(dim=1).sum()

    @torch.no_grad()
    def excess(self, weights: Tensor) -> float:
        """The penalized risk above its minimum, as a mean over the trials."""
        both = torch.cat([weights, F.softshrink(self.truth, self.l1)[None]])
        targets = self.population()[1].expand(len(both), -1)
        risks = self.losses(both @ self._rows.T, targets).mean(dim=1) + self.l1 * both.abs().sum(1)
        return float(risks[:-1].mean() - risks[-1])


class Lasso(Risk):
    """Least squares with Gaussian noise and an L1 penalty."""

    name, l1, curvature = "Lasso", 0.01, 1.0

    def losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        return (scores - targets).square() / 2

    def _expected_targets(self, scores: Tensor) -> Tensor:
        return scores

    def _draw_targets(self, expected: Tensor) -> Tensor:
        return torch.normal(expected, 1.0, generator=self.generator)


class Logistic(Risk):
    """Logistic regression with no penalty."""

    name, l1 = "logistic", 0.0

    def __init__(self, trials: int, seed: int) -> None:
        super().__init__(trials, seed)
        chance = self.population()[1][0]
        hessian = self._rows.T * chance * (1 - chance) @ self._rows / POPULATION
        self.curvature = float(torch.linalg.eigvalsh(hessian)[0])

    def losses(self, scores: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(scores, targets, reduction="none")

    def _expected_targets(self, scores: Tensor) -> Tensor:
        return scores.sigmoid()

    def _draw_targets(self, expected: Tensor) -> Tensor:
        return torch.bernoulli(expected, generator=self.generator)


def split(data: Batch, batches: Iterable[Sequence[int]]) -> list[Batch]:
    """Cut each trial's examples into the batches that a sampler gives."""
    return [(data[0][:, batch], data[1][:, batch]) for batch in batches]


def proximal_pass(
    risk: Risk, batches: Sequence[Batch], lr: float | None = None, **options: Any
) -> NDArray[np.float64]:
    """The excess risk after each batch, with steps `lr/t` and the linearly weighted average.

    The default `lr` is `1/(lambda rho)` for rho = 1/2.
    """
    weights = torch.zeros(len(batches[0][0]), DIMENSION, dtype=torch.float64, requires_grad=True)
    optimizer = ProximalPoint(
        [weights], lr or 2 / risk.curvature, l1=risk.l1, averaging="linear", **options
    )
    schedule, excess = ProximalLR(optimizer), []
    for batch in batches:
        descend(optimizer, risk.total_loss, weights, batch)
        schedule.step()
        with optimizer.solution():
            excess.append(risk.excess(weights))
    return np.array(excess)


def sgd_pass(risk: Risk, batches: Sequence[Batch], lr: float) -> float:
    """The final excess risk of SGD, with the same schedule and the same average."""
    weights = torch.zeros(risk.trials, DIMENSION, dtype=torch.float64, requires_grad=True)
    optimizer, average = torch.optim.SGD([weights], lr), torch.zeros_like(weights)
    schedule = ProximalLR(optimizer)
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        (risk.total_loss(weights, batch) + risk.l1 * weights.abs().sum()).backward()
        optimizer.step()
        schedule.step()
        average.lerp_(weights.detach(), 2 / (step + 1))
    return risk.excess(average)
