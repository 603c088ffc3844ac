"""Yuan and Li's claim that visiting fixed batches in random order improves worst-case stability."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import BatchSampler, TensorDataset

from torchstab import bounds
from torchstab.optim import FixedBatchSampler, ProximalLR, ProximalPoint
from torchstab.recipes.reproduce.logistic import Linear
from torchstab.recipes.reproduce.report import COLOURS, PaperReport, panels, series
from torchstab.recipes.reproduce.risks import DIMENSION, Lasso, Logistic, Risk
from torchstab.stacked import StackedRun
from torchstab.swaps import Swap

BATCH, LR = 8, 4.0


def run(report: PaperReport, seed: int, quick: bool) -> None:
    """Replace one example in each batch in turn, under a fixed order and under random ones."""
    count, orders = (4, 2) if quick else (16, 32)
    indices, places = range(count * BATCH), np.arange(1, count + 1)
    figure, axes = panels(1, 2, f"One pass over {count} fixed batches, with steps {LR:g}/t", 4.4)
    risks = [Lasso(1, seed), Logistic(1, seed)]
    for risk, panel in zip(report.track(risks, "Without replacement"), axes, strict=True):
        features, targets = (column[0] for column in risk.draw(len(indices)))
        features = F.normalize(features)
        data = TensorDataset(features, targets)
        mirrored = TensorDataset(-features, targets)
        swaps = [Swap(index, index, mirrored) for index in indices]
        shuffled = FixedBatchSampler(indices, BATCH, generator=risk.generator)
        measure = partial(_worst_distance_by_batch, risk, data, swaps)
        fixed = measure([BatchSampler(indices, BATCH, drop_last=False)])
        mixed = measure([shuffled] * orders)
        curves = {"fixed order": fixed, f"random order, mean of {orders}": mixed}
        for number, (label, distances) in enumerate(curves.items()):
            panel.plot(places, distances, label=label, **series(number, sparse=False))
            report.curve(f"{risk.name}, {label}", "stability/by_batch", places, distances)
        ratio = mixed.max() / fixed.max()
        quantity = f"{risk.name}: worst distance, random order / fixed"
        report.claim(quantity, "below 1", f"{ratio:.2f}", ratio < 1)
        # Least squares has no Lipschitz constant, and so no such bound.
        if isinstance(risk, Logistic):
            limits = np.array(
                [[_bound(count, [s]), _bound(count, None)] for s in places.tolist()]
            ).T
            for number, label in enumerate(("bound, fixed order", "bound, random order")):
                panel.plot(places, limits[number], ":", color=COLOURS[number], label=label)
            share = (np.stack([fixed, mixed]) / limits).max()
            report.claim(f"{risk.name}: distance / bound", "at most 1", f"{share:.2f}", share <= 1)
        panel.set(title=risk.name, ylim=(0, None), xlabel="batch that holds the replaced example")
        panel.set_ylabel("largest parameter distance")
        panel.locator_params(axis="x", integer=True)
    report.figure("proximal_stability", figure, axes[-1])


def _bound(count: int, seen_at: list[int] | None) -> float | None:
    return bounds.proximal_stability(
        LR / np.arange(1.0, count + 1),
        count,
        examples=count * BATCH,
        lipschitz=1,
        averaging="linear",
        batch_size=BATCH,
        seen_at=seen_at,
    ).distance


def _worst_distance_by_batch(
    risk: Risk, data: TensorDataset, swaps: list[Swap], orders: Iterable[Iterable[list[int]]]
) -> np.ndarray:
    """Each example's mean distance over the orders, and then the largest in each batch."""

    def loss(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
        return risk.losses(model(batch[0]), batch[1]).mean()

    build = partial(ProximalPoint, lr=LR, l1=risk.l1, averaging="linear", tol=1e-12)
    distances = []
    for order in orders:
        run = StackedRun(Linear(DIMENSION, torch.float64), loss, data, swaps, build)
        assert isinstance(run.optimizer, ProximalPoint)
        schedule = ProximalLR(run.optimizer)
        for batch in order:
            run.step(batch)
            schedule.step()
        with run.optimizer.solution():
            distances.append(run.distances())
    return torch.stack(distances).mean(dim=0).view(-1, BATCH).amax(dim=1).numpy()
