"""Figure 1 of Chen, Jin and Yu: how fast each method's parameter distance grows."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.utils.data import TensorDataset

from torchstab import bounds
from torchstab.measures import growth_exponent
from torchstab.optim import NAG, SGLD, HeavyBall, PowerDecayLR, ProximalPoint
from torchstab.recipes.datasets.breast_cancer import load_breast_cancer
from torchstab.recipes.reproduce import logistic
from torchstab.recipes.reproduce.report import COLOURS, PaperReport, log_spaced, panels, series
from torchstab.stacked import StackedRun
from torchstab.swaps import draw_swaps

EXAMPLES, SWAPS, LR, MOMENTUM, CONDITION_NUMBER = 500, 50, 0.1, 0.8, 100
FIT_FROM, FIT_TO = 20, 200


@dataclass(frozen=True)
class Method:
    """An optimizer with step sizes `lr t^-decay`, its bound, and the slope that theory gives it."""

    label: str
    optimizer: Callable[..., Optimizer]
    bound: Callable[..., bounds.Bound]
    slope: float
    decay: float = 0
    lr: float = LR
    curvature: dict[str, float] = field(default_factory=dict)
    """The bound's constants, where weight decay makes them differ from the plain loss's."""


def _proximal_bound(*arguments: Any, smoothness: float, **constants: Any) -> bounds.Bound:
    return bounds.proximal_stability(*arguments, **constants)


FULL_BATCH = (
    Method("GD", SGD, bounds.gd_stability, 1),
    Method("NAG", partial(NAG, max_momentum=1), bounds.nag_stability, 2),
    Method(
        "HeavyBall",
        partial(HeavyBall, momentum=MOMENTUM),
        partial(bounds.heavy_ball_stability, momentum=MOMENTUM),
        1,
    ),
    Method("GD, lr t^-0.3", SGD, bounds.gd_stability, 0.7, decay=0.3),
    Method("GD, lr t^-0.5", SGD, bounds.gd_stability, 0.5, decay=0.5),
    Method("ProximalPoint", ProximalPoint, _proximal_bound, 1),
)
ONE_EXAMPLE = (
    Method("SGD", SGD, bounds.sgd_stability, 1),
    Method("SGD, lr t^-0.5", SGD, bounds.sgd_stability, 0.5, decay=0.5),
    Method(
        "SGLD, lr t^-0.5",
        partial(SGLD, temperature=1 / EXAMPLES, seed=0),
        bounds.sgd_stability,
        0.5,
        decay=0.5,
    ),
)


class Experiment:
    """500 biopsies to train on, and 50 swaps with some of the other 199."""

    def __init__(self, seed: int) -> None:
        scores, malignant = load_breast_cancer()
        features = torch.cat([scores, torch.ones(len(scores), 1)], dim=1)
        features /= torch.linalg.matrix_norm(features, ord=2)
        self.generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(features), generator=self.generator)
        self.train, self.spare = (
            TensorDataset(features[rows], 2 * malignant[rows] - 1) for rows in order.split(EXAMPLES)
        )
        self.swaps = draw_swaps(SWAPS, range(EXAMPLES), replacements=self.spare, seed=seed)
        self.constants = logistic.constants(features)
        self.model = logistic.Linear(features.shape[1])

    def distances(self, method: Method, batches: Sequence[Tensor | None]) -> Tensor:
        """Each swap's distance after each batch, from one stacked run."""
        build = partial(method.optimizer, lr=method.lr)
        run = StackedRun(self.model, logistic.mean_loss, self.train, self.swaps, build)
        schedule = PowerDecayLR(run.optimizer, method.decay)
        rows = []
        for batch in batches:
            run.step(batch)
            schedule.step()
            # The bounds are expectations, in which a swap not yet met counts as 0.
            rows.append(run.distances().where(run.hits > 0, 0))
        return torch.stack(rows)

    def distances_over_orders(self, method: Method, steps: int, orders: int) -> Tensor:
        """One column: the mean over swaps and over batch orders, with one example per step.

        The orders are evenly spaced rotations of one shuffle. Together they meet each example
        about equally often, which takes most of the noise out of the mean.
        """
        shuffle = torch.randperm(EXAMPLES, generator=self.generator)
        shifts = range(0, EXAMPLES, EXAMPLES // orders)
        runs = [self.distances(method, shuffle.roll(shift)[:steps].split(1)) for shift in shifts]
        return torch.cat(runs, dim=1).mean(dim=1, keepdim=True)

    def bound(self, method: Method, steps: NDArray[np.int64]) -> NDArray[np.float64]:
        """The method's bound on the distance, after each of these steps."""
        rates = method.lr * np.arange(1.0, steps[-1] + 1) ** -method.decay
        constants = {"examples": EXAMPLES, **self.constants, **method.curvature}
        return np.array([method.bound(rates, step, **constants).distance for step in steps])

    def separate_distances(self, steps: int) -> Tensor:
        """What `distances` gives for GD, from one ordinary training loop for each model."""
        data = [self.train.tensors]
        for swap in self.swaps:
            ((old, new),) = swap.pairs.items()
            data.append(tuple(column.clone() for column in self.train.tensors))
            for column, value in zip(data[-1], self.spare[new], strict=True):
                column[int(old)] = value
        paths = torch.empty(steps, len(data), self.model.weight.numel())
        for number, batch in enumerate(data):
            model = logistic.Linear(paths.shape[2])
            optimizer = SGD(model.parameters(), LR)
            schedule = PowerDecayLR(optimizer, 0)
            for step in range(steps):
                optimizer.zero_grad()
                logistic.mean_loss(model, batch).backward()
                optimizer.step()
                schedule.step()
                paths[step, number] = model.weight.detach()
        return (paths[:, 1:] - paths[:, :1]).square().sum(dim=2).sqrt()


def run(report: PaperReport, seed: int, quick: bool) -> None:
    """Measure every curve, and compare its slope and its height with the theory."""
    experiment = Experiment(seed)
    steps, stochastic_steps, orders = (FIT_TO, 30, 2) if quick else (1000, 300, 25)
    figure, (full, stochastic, plateau) = panels(
        1, 3, "Logistic regression on breast cancer data: mean of 50 swaps", 5.6
    )
    shares = []
    for panel, methods, title in (
        (full, FULL_BATCH, "Full batches"),
        (stochastic, ONE_EXAMPLE, f"One example per step, mean of {orders} orders"),
    ):
        panel.set_title(title)
        for number, method in enumerate(report.track(methods, title)):
            if panel is full:
                distances = experiment.distances(method, [None] * steps)
            else:
                distances = experiment.distances_over_orders(method, stochastic_steps, orders)
            fitted = distances.mean(dim=1)[FIT_FROM - 1 : FIT_TO].tolist()
            slope = growth_exponent(range(FIT_FROM, FIT_FROM + len(fitted)), fitted)
            report.claim_near(f"slope, {method.label}", method.slope, slope, 0.15)
            label = re.sub(r"t\^(\S+)", r"$t^{\1}$", method.label) + f": slope {slope:.2f}"
            shares.append(_draw(report, experiment, panel, number, method, distances, label))
    shares += _draw_plateaus(report, experiment, plateau, steps)
    report.claim(
        "largest distance / its bound", "at most 1", f"{max(shares):.2f}", max(shares) <= 1
    )
    for panel in (full, stochastic, plateau):
        panel.set(xscale="log", yscale="log", xlabel="step", ylabel="parameter distance")
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), frameon=False, fontsize=9)
    report.figure("growth", figure)
    _compare_speed(report, experiment, 5 if quick else 200)


def _draw(
    report: PaperReport,
    experiment: Experiment,
    panel: Axes,
    number: int,
    method: Method,
    distances: Tensor,
    label: str,
) -> float:
    """Plot and log a curve with its bound. Return the largest share of it that a column takes."""
    steps = log_spaced(len(distances))
    mean, bound = distances.mean(dim=1).numpy()[steps - 1], experiment.bound(method, steps)
    panel.plot(steps, np.where(mean > 0, mean, np.nan), label=label, **series(number))
    # More than two bounds would hide the curves. TensorBoard gets them all.
    if number < 2:
        name = label.split(":")[0]
        panel.plot(steps, bound, ":", color=COLOURS[number], label=f"bound for {name}")
    report.curve(method.label, "stability/parameter_distance", steps, mean)
    report.curve(method.label, "stability/distance_bound", steps, bound)
    return float((distances.amax(dim=1).numpy()[steps - 1] / bound).max())


def _draw_plateaus(
    report: PaperReport, experiment: Experiment, panel: Axes, steps: int
) -> list[float]:
    """With weight decay the distance levels off, and NAG gets there sooner."""
    decay = experiment.constants["smoothness"] / (CONDITION_NUMBER - 1)
    smoothness = decay * CONDITION_NUMBER
    curvature = {"smoothness": smoothness, "strong_convexity": decay}
    with_decay = partial(Method, slope=0, lr=1 / smoothness, curvature=curvature)
    nag = partial(NAG, weight_decay=decay, condition_number=CONDITION_NUMBER)
    methods = [
        with_decay("GD, weight decay", partial(SGD, weight_decay=decay), bounds.gd_stability),
        with_decay("NAG, weight decay", nag, bounds.nag_stability),
    ]
    panel.set_title(f"Strongly convex, condition number {CONDITION_NUMBER}")
    shares, settled = [], []
    for number, method in enumerate(report.track(methods, "Strongly convex")):
        distances = experiment.distances(method, [None] * steps)
        mean = distances.mean(dim=1)
        slope = growth_exponent(range(steps // 2 + 1, steps + 1), mean[steps // 2 :].tolist())
        report.claim_near(f"late slope, {method.label}", method.slope, abs(slope), 0.05)
        settled.append(int((mean >= 0.9 * mean[-1]).int().argmax()) + 1)
        shares.append(_draw(report, experiment, panel, number, method, distances, method.label))
    report.claim(
        "steps to 90% of the plateau, GD : NAG",
        "NAG sooner",
        f"{settled[0]} : {settled[1]}",
        settled[1] < settled[0],
    )
    return shares


def _compare_speed(report: PaperReport, experiment: Experiment, steps: int) -> None:
    started = time.process_time()
    stacked = experiment.distances(FULL_BATCH[0], [None] * steps)
    between = time.process_time()
    separate = experiment.separate_distances(steps)
    speedup = (time.process_time() - between) / (between - started)
    gap = float((stacked - separate).abs().max() / separate.max())
    report.claim("stacked run against 51 loops: speed", "10x", f"{speedup:.0f}x", speedup >= 10)
    report.claim("stacked run against 51 loops: gap", "rounding", f"{gap:.0e}", gap < 1e-3)
