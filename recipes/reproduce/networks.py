"""Beyond the convex theory: six optimizers on a small CNN, measured by `StabilityLoop`."""

from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray
from torch import nn

from torchstab import Monitor
from torchstab.recipes.reproduce.fashion import Training, images
from torchstab.recipes.reproduce.report import COLOURS, PaperReport, panels, series
from torchstab.tags import CHAOS_FLOOR, DISTANCE

# The momentum methods take a tenth of SGD's step size, which they then multiply by about ten.
RATES = {
    "SGD": 0.1,
    "NAG": 0.01,
    "HeavyBall": 0.01,
    "SGLD": 0.1,
    "ProximalPoint": 0.1,
    "Adam": 2e-3,
}
LAYERS = ("conv1", "conv2", "hidden", "output")
BATCH = 32
TRAINING_LOSS = "training_loss"
ByOptimizer = dict[str, dict[str, NDArray[np.float64]]]
"""For each optimizer, each tag's value at the end of each epoch."""


def run(report: PaperReport, seed: int, quick: bool) -> None:
    """Train with each optimizer at its step size and at half of it."""
    examples, epochs, swaps = (BATCH, 2, 1) if quick else (768, 8, 2)
    ends = [epoch * examples // BATCH for epoch in range(1, epochs + 1)]
    training = Training(_network, images("train", examples), BATCH, epochs, seed, examples // BATCH)
    probe = images("test", min(examples, 128))
    full: ByOptimizer = {}
    halved: ByOptimizer = {}
    cases = [(name, share) for name in RATES for share in (1, 0.5)]
    for name, share in report.track(cases, "Training"):
        monitor = Monitor(swaps, probe=probe, chaos_floor=share == 1, seed=seed)
        losses = training.run(name, RATES[name] * share, monitor)
        curves = {
            tag: np.array([dict(points).get(end - 1, np.nan) for end in ends])
            for tag, points in monitor.history.items()
        }
        curves[TRAINING_LOSS] = np.array(losses)
        (full if share == 1 else halved)[name] = curves
        for tag, values in curves.items():
            report.curve(f"{name}, lr {RATES[name] * share:g}", tag, ends, values)
    _judge(report, full, halved)
    title = f"A small CNN on {examples:,} Fashion-MNIST images, {swaps} swaps"
    _overview(report, title, full, halved)
    _chaos(report, title, full, halved)


def _network() -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(1, 8, 4, stride=2),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(8, 16, 3, stride=2),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        hidden=nn.Linear(16 * 6 * 6, 32),
        relu3=nn.ReLU(),
        output=nn.Linear(32, 10),
    )
    return nn.Sequential(layers)


def _judge(report: PaperReport, full: ByOptimizer, halved: ByOptimizer) -> None:
    for name, curves in full.items():
        distance, loss = curves[DISTANCE], curves[TRAINING_LOSS]
        report.claim(
            f"{name}: first to last epoch",
            "loss falls, distance grows",
            f"{loss[0]:.2f} to {loss[-1]:.2f}, {distance[0]:.2g} to {distance[-1]:.2g}",
            loss[-1] < loss[0] and distance[-1] > distance[0],
        )
        ratio = halved[name][DISTANCE][-1] / distance[-1]
        report.claim(
            f"{name}: distance at half the lr / full", "below 1", f"{ratio:.2f}", ratio < 1
        )
        floor = curves[CHAOS_FLOOR][-1] / distance[-1]
        report.claim(f"{name}: chaos floor / distance", "", f"{floor:.2g}")


def _overview(report: PaperReport, title: str, full: ByOptimizer, halved: ByOptimizer) -> None:
    figure, (tradeoff, layers, halving) = panels(1, 3, title, 4.3)
    for number, (name, curves) in enumerate(full.items()):
        style = series(number, sparse=False)
        tradeoff.plot(curves[TRAINING_LOSS], curves[DISTANCE], label=name, **style)
        layers.plot(LAYERS, [curves[f"stability_layers/{layer}"][-1] for layer in LAYERS], **style)
        halving.plot(["half", "full"], [halved[name][DISTANCE][-1], curves[DISTANCE][-1]], **style)
    tradeoff.set(title="Stability against optimization error", yscale="log")
    tradeoff.set(xlabel="training loss (one point per epoch)", ylabel="parameter distance")
    tradeoff.invert_xaxis()
    layers.set(title="Distance by layer, last epoch", xlabel="layer", ylabel="normalized distance")
    halving.set(title="Halving the step size", xlabel="step size", ylabel="last parameter distance")
    halving.margins(x=0.2)
    for panel in (layers, halving):
        panel.set_ylim(bottom=0)
    report.figure("networks_overview", figure, tradeoff, len(full))


def _chaos(report: PaperReport, title: str, full: ByOptimizer, halved: ByOptimizer) -> None:
    figure, axes = panels(2, 3, title, 2.8)
    for panel, (name, curves) in zip(axes, full.items(), strict=True):
        epochs = np.arange(1, len(curves[DISTANCE]) + 1)
        panel.plot(epochs, curves[DISTANCE], label="one example replaced", **series(0))
        panel.plot(epochs, halved[name][DISTANCE], label="the same, at half the lr", **series(1))
        panel.plot(
            epochs, curves[CHAOS_FLOOR], "--", color=COLOURS[-1], label="chaos floor: rounding only"
        )
        panel.set(title=name, yscale="log", xlabel="epoch", ylabel="parameter distance")
        panel.sharey(axes[0])
    axes[0].autoscale()
    report.figure("networks_chaos", figure, axes[0], 3)
