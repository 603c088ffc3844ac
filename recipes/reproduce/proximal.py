"""Yuan and Li's claims about the minibatch proximal point method, on Lasso and logistic loss."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from torch.utils.data import BatchSampler

from torchstab.measures import growth_exponent
from torchstab.optim import TwoPhaseBatchSampler
from torchstab.recipes.reproduce import without_replacement
from torchstab.recipes.reproduce.report import PaperReport, panels, series
from torchstab.recipes.reproduce.risks import (
    Batch,
    Lasso,
    Logistic,
    Risk,
    proximal_pass,
    sgd_pass,
    split,
)

BATCH = 32


@dataclass(frozen=True)
class Section:
    """One claim's share of a problem: its panel, and its rows of the table."""

    report: PaperReport
    risk: Risk
    panel: Axes
    steps: int

    def batches(self, size: int = BATCH, noise: float = 1) -> list[Batch]:
        return [self.risk.draw(size, noise) for _ in range(self.steps)]

    def plot(self, tag: str, label: str, x: ArrayLike, excess: ArrayLike) -> None:
        """Draw a curve, and log it against x, or against its place if x is not whole."""
        x, excess = np.asarray(x), np.asarray(excess)
        number = sum(line.get_marker() != "None" for line in self.panel.lines)
        self.panel.plot(x, excess, label=label, **series(number, sparse=len(x) > 12))
        steps = x if x.dtype.kind == "i" else range(len(x))
        run = f"{self.risk.name}, {label}".replace("/", " over ")
        self.report.curve(run, f"excess_risk/{tag}", steps, excess)

    def guide(self, label: str, x: ArrayLike, y: ArrayLike) -> None:
        self.panel.plot(x, y, "--", color="black", linewidth=1, label=label)

    def claim(self, quantity: str, claimed: str, measured: str, agrees: Any) -> None:
        self.report.claim(f"{self.risk.name}: {quantity}", claimed, measured, bool(agrees))

    def claim_slope(self, quantity: str, claimed: float, x: ArrayLike, y: ArrayLike) -> None:
        self.report.claim_near(f"{self.risk.name}: {quantity}", claimed, _slope(x, y), 0.25)


def run(report: PaperReport, seed: int, quick: bool) -> None:
    """Test each claim on both problems."""
    trials, steps = (2, 6) if quick else (32, 64)
    claims = (_bias, _variance, _noise, _two_phases, _inexact_steps, _step_sizes)
    for risk in (Lasso(trials, seed), Logistic(trials, seed)):
        figure, axes = panels(2, 3, f"ProximalPoint on {risk.name} loss: mean of {trials} trials")
        for claim, panel in zip(report.track(claims, risk.name), axes, strict=True):
            panel.set(xscale="log", yscale="log", ylabel="excess risk")
            claim(Section(report, risk, panel, steps))
            panel.xaxis.set_minor_formatter("")
            panel.legend(fontsize=9)
        report.figure(f"proximal_{risk.name.lower()}", figure)
    without_replacement.run(report, seed, quick)


def _slope(x: ArrayLike, y: ArrayLike) -> float:
    return growth_exponent(np.asarray(x).tolist(), np.asarray(y).tolist())


def _bias(section: Section) -> None:
    """With the whole population as each batch, only the term from the starting point is left."""
    steps, late = np.arange(1, section.steps + 1), slice(section.steps // 4, None)
    batches = [section.risk.population()] * section.steps
    for rho in (0.5, 0.25):
        excess = proximal_pass(section.risk, batches, 1 / (section.risk.curvature * rho))
        section.plot("bias", f"rho = {rho}", steps, excess)
        slope, quantity = _slope(steps[late], excess[late]), f"slope in T, no sampling, rho = {rho}"
        section.claim(quantity, "-2 or steeper", f"{slope:.2f}", slope <= -2)
    section.guide("slope -2", steps, 1 / steps**2)
    section.panel.set(title="No sampling: the $1/T^2$ term", xlabel="steps T")


def _variance(section: Section) -> None:
    steps, sizes, last = np.arange(1, section.steps + 1), (16, 64, 256), []
    for size in sizes:
        excess = proximal_pass(section.risk, section.batches(size))
        section.plot("variance", f"batch {size}", steps, excess)
        last.append(excess[-1])
        if size == sizes[0]:
            late = slice(section.steps // 4, None)
            section.claim_slope(f"slope in T, batch {size}", -1, steps[late], excess[late])
    section.guide("slope -1", steps, 2.5 * last[0] * section.steps / steps)
    section.claim_slope("slope in batch size", -1, sizes, last)
    section.panel.set(title="Fresh batches: the 1/(batch T) term", xlabel="steps T")


def _noise(section: Section) -> None:
    steps, levels, last = np.arange(1, section.steps + 1), (1, 0.5, 0.25), []
    for noise in levels:
        excess = proximal_pass(section.risk, section.batches(noise=noise))
        section.plot("noise", f"noise x {noise}", steps, excess)
        last.append(excess[-1])
    section.claim_slope("slope in the noise's variance", 1, np.square(levels), last)
    section.panel.set(title="Less noise, less risk", xlabel="steps T")


def _two_phases(section: Section) -> None:
    """Three large batches. One phase has a fixed rho, or the paper's `sqrt(T/(batch lambda))`."""
    risk, count = section.risk, 3
    sizes = section.steps * np.array([2, 8, 32])
    results: dict[str, list[float]] = {}
    for size in sizes.tolist():
        indices, data = range(count * size), risk.draw(count * size)
        whole = split(data, BatchSampler(indices, size, drop_last=False))
        sampler = TwoPhaseBatchSampler(indices, size, min(size, BATCH))
        rho = min(0.5, math.sqrt(count / (size * risk.curvature)))
        passes = {
            "one phase, rho = 1/2": proximal_pass(risk, whole),
            "one phase, tuned rho": proximal_pass(risk, whole, 1 / (risk.curvature * rho)),
            "two phases": proximal_pass(
                risk, split(data, sampler), restart_after=sampler.first_phase_steps
            ),
        }
        for label, excess in passes.items():
            results.setdefault(label, []).append(excess[-1])
    two = results["two phases"]
    for label, last in results.items():
        section.plot("two_phases", label, sizes, last)
        if last is not two:
            ratio = two[-1] / last[-1]
            section.claim(f"risk of two phases / {label}", "below 1", f"{ratio:.2f}", ratio < 1)
    section.claim_slope("two phases' slope in batch size", -1, sizes, two)
    section.panel.set(title=f"Only {count} large batches", xlabel="batch size")
    section.panel.set_xticks(sizes, map(str, sizes))


def _inexact_steps(section: Section) -> None:
    steps, batches = np.arange(1, section.steps + 1), section.batches()
    variants: dict[str, dict[str, Any]] = {
        "exact": {},
        "inner error 0.5/t\N{SUPERSCRIPT THREE}": {
            "tol": (0.5 * section.risk.trials / steps**3).tolist()
        },
        "one inner iteration": {"max_iter": 1},
    }
    last = []
    for label, options in variants.items():
        excess = proximal_pass(section.risk, batches, **options)
        section.plot("inexact", label, steps, excess)
        last.append(excess[-1])
    name, shrinking, single = section.risk.name, last[1] / last[0], last[2] / last[0]
    section.report.claim_near(f"{name}: risk / exact, shrinking inner error", 1, shrinking, 0.2)
    section.report.claim(f"{name}: risk / exact, one inner iteration", "", f"{single:.2f}")
    section.panel.set(title="Inexact inner solves", xlabel="steps T")


def _step_sizes(section: Section) -> None:
    rates, batches = np.logspace(-2, 3, 11 if section.steps > 10 else 3), section.batches(2 * BATCH)
    results = {
        "ProximalPoint": np.array([proximal_pass(section.risk, batches, lr)[-1] for lr in rates]),
        "SGD": np.array([sgd_pass(section.risk, batches, lr) for lr in rates]),
    }
    best = min(np.nanmin(excess) for excess in results.values())
    for label, excess in results.items():
        section.plot("step_sizes", label, rates, np.fmin(excess, 1e6))
    section.guide("10 x the best", rates, np.full_like(rates, 10 * best))
    proximal, sgd = (rates[excess <= 10 * best] for excess in results.values())
    section.claim(
        "lr within 10x of the best risk, against SGD",
        "a wider range",
        f"{_span(proximal)}, against {_span(sgd)}",
        len(proximal) > len(sgd),
    )
    section.panel.set(title="Which step sizes work", xlabel="lr at the first step")
    section.panel.set_ylim(best / 3, 100)


def _span(rates: np.ndarray) -> str:
    return f"{rates.min().round(2):g} to {rates.max().round(2):g}" if len(rates) else "none"
