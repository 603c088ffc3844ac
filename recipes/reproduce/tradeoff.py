"""Figures 2 to 4 of Chen, Jin and Yu: stability against optimization error, and when to stop."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

from torchstab import bounds
from torchstab.measures import growth_exponent
from torchstab.optim import NAG, ProximalPoint
from torchstab.recipes.plain_loop import descend
from torchstab.recipes.reproduce import logistic
from torchstab.recipes.reproduce.report import COLOURS, PaperReport, log_spaced, panels, series
from torchstab.rules import CrossingRule, MinimumRule
from torchstab.stacked import StackedRun
from torchstab.swaps import Swap, draw_swaps

LR, PROBES, BLOCK_SHARE, CHECKS = 0.1, 512, 0.2, 100
METHODS: dict[str, tuple[Callable[..., Optimizer], Callable[..., bounds.Bound]]] = {
    "GD": (partial(torch.optim.SGD, lr=LR), bounds.gd_stability),
    "NAG": (partial(NAG, lr=LR, max_momentum=1), bounds.nag_stability),
}
# GD takes twenty times the steps, and so can afford fewer shadows.
SWAPS = {"GD": 3, "NAG": 30}
STABILITIES = {"stability": "on held-out probes", "swapped_example": "on the example taken out"}
Curves = dict[str, NDArray[np.float64]]


class Problem:
    """Rows of norm 1, labelled by the logistic model whose weights are all 1."""

    def __init__(self, dimension: int, examples: int, seed: int) -> None:
        self.dimension, self.examples = dimension, examples
        self._generator = torch.Generator().manual_seed(seed)
        self.train, self.probe, self.test = map(self._draw, (examples, PROBES, 10 * examples))
        block = int(BLOCK_SHARE * examples)
        self.block = self.train[:block]
        self.block_swap = Swap(range(block), range(block, 2 * block))
        spare = self._draw(max(SWAPS.values()))
        self.swaps = draw_swaps(len(spare), range(examples), replacements=spare, seed=seed)
        truth = logistic.Linear(dimension)
        nn.init.ones_(truth.weight)
        self.least_risk = _risk(truth, self.test.tensors).item()

    def least_training_loss(self) -> float:
        """The floor of the optimization error, from one huge proximal step."""
        model = logistic.Linear(self.dimension, torch.float64)
        batch = tuple(column.double() for column in self.train.tensors)
        optimizer = ProximalPoint(model.parameters(), lr=1e12, max_iter=200)
        descend(optimizer, logistic.mean_loss, model, batch)
        return logistic.mean_loss(model, batch).item()

    def _draw(self, count: int) -> TensorDataset:
        features = F.normalize(torch.randn(count, self.dimension, generator=self._generator))
        labels = torch.bernoulli(features.sum(dim=1).sigmoid(), generator=self._generator)
        return TensorDataset(features, 2 * labels - 1)


@dataclass(frozen=True)
class Outcome:
    """One run's curves, and the index into them of each rule's choice; None if it never fired."""

    problem: Problem
    method: str
    steps: NDArray[np.int64]
    curves: Curves
    stops: dict[str, int | None]

    @property
    def title(self) -> str:
        return f"{self.method}, d = {self.problem.dimension}"


def run(report: PaperReport, seed: int, quick: bool) -> None:
    """Run both methods in both dimensions, and apply both stopping rules to each run."""
    examples = 1000 if quick else 2000
    lengths = [200, 200, 200, 500] if quick else [4000, 400, 22_000, 1000]
    problems = [Problem(dimension, examples, seed) for dimension in (20, 200)]
    cases = [(problem, method) for problem in problems for method in METHODS]
    errors, error_panels = panels(2, 2, f"What makes up the test error, n = {examples:,}")
    stops, stop_panels = panels(2, 2, f"Where the rules stop, n = {examples:,}")
    for number, (problem, method) in enumerate(report.track(cases, "Training")):
        outcome = _train(problem, method, lengths[number], quick)
        for tag, values in outcome.curves.items():
            report.curve(
                f"{method}, d={problem.dimension}", f"tradeoff/{tag}", outcome.steps, values
            )
        _draw_errors(error_panels[number], outcome)
        _draw_stops(stop_panels[number], outcome)
        _judge(report, outcome)
    report.figure("tradeoff_errors", errors, error_panels[-1])
    report.figure("tradeoff_stops", stops, stop_panels[-1])


def _risk(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
    """The test loss averaged over both labels of each row, which removes the labels' noise."""
    features = batch[0]
    return F.binary_cross_entropy_with_logits(model(features), features.sum(dim=1).sigmoid())


def _train(problem: Problem, method: str, length: int, quick: bool) -> Outcome:
    optimizer, bound = METHODS[method]
    model = logistic.Linear(problem.dimension)
    single = problem.swaps[: 2 if quick else SWAPS[method]]
    taken_out = problem.train[[swap.indices[0] for swap in single]]
    # The crossing rule reads the first shadow, and the minimum rule the last.
    swaps = [*single, problem.block_swap]
    run = StackedRun(model, logistic.mean_loss, problem.train, swaps, optimizer)
    floor, every = problem.least_training_loss(), length // (CHECKS // 4 if quick else CHECKS)
    steps = np.union1d(log_spaced(length, 30), np.arange(every, length + 1, every))
    rows = []
    for taken, step in zip([0, *steps], steps, strict=False):
        for _ in range(step - taken):
            run.step()
        probe = run.evaluate(logistic.example_losses, problem.probe.tensors)
        changes = (probe[1:-1] - probe[0]).abs().amax(dim=1)
        own = run.evaluate(logistic.example_losses, taken_out)
        main = run.model()
        training_loss = logistic.mean_loss(main, problem.train.tensors).item()
        rows.append(
            {
                "training_loss": training_loss,
                "optimization_error": training_loss - floor,
                "stability": changes.mean().item(),
                "first_swap_stability": changes[0].item(),
                "swapped_example": (own[1:-1] - own[0]).diagonal().mean().item(),
                "heldout_loss": run.evaluate(logistic.mean_loss, problem.block)[-1].item(),
                "test_loss": _risk(main, problem.test.tensors).item(),
                "stability_bound": bound(
                    LR, step, examples=problem.examples, lipschitz=1, smoothness=0.25
                ).value,
            }
        )
    curves = {tag: np.array([row[tag] for row in rows]) for tag in rows[0]}
    return Outcome(problem, method, steps, curves, _apply_rules(curves, steps % every == 0))


def _apply_rules(curves: Curves, is_check: NDArray[np.bool_]) -> dict[str, int | None]:
    crossing, minimum = CrossingRule(), MinimumRule()
    checks = np.flatnonzero(is_check)
    for index in checks:
        if not crossing.should_stop:
            stability, error = curves["first_swap_stability"], curves["optimization_error"]
            crossing.update(stability[index], error[index])
        if not minimum.should_stop:
            minimum.update(curves["heldout_loss"][index])
    rules = {"crossing": crossing, "minimum": minimum}
    return {
        name: int(checks[rule.best_check - 1]) if rule.should_stop else None
        for name, rule in rules.items()
    }


def _draw_errors(panel: Axes, outcome: Outcome) -> None:
    steps, curves, problem = outcome.steps, outcome.curves, outcome.problem
    excess = curves["test_loss"] - problem.least_risk
    panel.plot(steps, excess, label="test loss above the true model's", **series(1))
    panel.plot(steps, curves["optimization_error"], label="optimization error", **series(0))
    for number, (tag, label) in enumerate(STABILITIES.items(), 2):
        panel.plot(steps, curves[tag], label=f"stability, {label}", **series(number))
    panel.plot(steps, curves["stability_bound"], ":", color=COLOURS[2], label="stability bound")
    baseline = math.sqrt(problem.dimension / problem.examples)
    panel.axhline(baseline, color="black", linestyle="--", linewidth=1, label="sqrt(d/n)")
    panel.set(title=outcome.title, xscale="log", yscale="log", ylim=(1e-5, 3))
    panel.set(xlabel="step", ylabel="loss")


def _draw_stops(panel: Axes, outcome: Outcome) -> None:
    steps, curves = outcome.steps, outcome.curves
    panel.plot(steps, curves["test_loss"], label="test loss", linewidth=2.5, **series(1))
    panel.plot(steps, curves["heldout_loss"], label="block shadow's held-out loss", **series(0))
    # Training loss is optimization error plus a constant, and is on the test loss's scale.
    for number, (tag, label) in enumerate(STABILITIES.items(), 2):
        total = curves["training_loss"] + curves[tag]
        panel.plot(
            steps, total, "--", label=f"training loss + stability, {label}", **series(number)
        )
    for (rule, index), style in zip(outcome.stops.items(), (":", "-."), strict=True):
        step = math.nan if index is None else steps[index]
        panel.axvline(step, color="black", linestyle=style, linewidth=1.2, label=f"{rule} rule")
    panel.locator_params(axis="x", nbins=5)
    panel.set(title=outcome.title, xlabel="step", ylabel="loss")


def _judge(report: PaperReport, outcome: Outcome) -> None:
    steps, curves, problem, title = outcome.steps, outcome.curves, outcome.problem, outcome.title
    test, stability = curves["test_loss"], curves["stability"]
    method: Literal["gd", "nag"] = "nag" if outcome.method == "NAG" else "gd"
    early = (steps >= 10) & (steps <= 50)
    slope = growth_exponent(steps[early].tolist(), stability[early].tolist())
    # NAG's slope nears 2 only slowly, so the fair comparison is with a loss that never curves.
    limit, unbent = bounds.convex_rates(method).exponent, _slope_on_a_linear_loss(outcome, early)
    claimed = f"tends to {limit:g}; {unbent:.2f} on a linear loss"
    report.claim(f"{title}: stability's slope", claimed, f"{slope:.2f}", abs(slope - unbent) < 0.1)
    share = (stability / curves["stability_bound"]).max()
    report.claim(f"{title}: stability / bound", "at most 1", f"{share:.3f}", share <= 1)
    baseline = math.sqrt(problem.dimension / problem.examples)
    report.claim(
        f"{title}: largest stability",
        f"below sqrt(d/n) = {baseline:.2f}",
        f"{stability.max():.3f}",
        stability.max() < baseline,
    )
    overfits = problem.dimension == 200 and method == "nag"
    report.claim(
        f"{title}: least and last test loss",
        "rises again" if overfits else "",
        f"{test.min():.3f} (step {steps[test.argmin()]}), {test[-1]:.3f}",
        test[-1] > test.min() + 0.01 if overfits else None,
    )
    choices = {f"{rule} rule": index for rule, index in outcome.stops.items()}
    for tag, label in STABILITIES.items() if overfits else ():
        choices[f"least sum, {label}"] = int((curves[tag] + curves["training_loss"]).argmin())
    for choice, index in choices.items():
        claimed = "within 0.005 of the least"
        if index is None:
            report.claim(f"{title}: {choice}", claimed, f"had not fired by step {steps[-1]}")
        else:
            excess = test[index] - test.min()
            measured = f"step {steps[index]}, {excess:.4f} above"
            report.claim(f"{title}: {choice}", claimed, measured, excess <= 0.005)
    time = bounds.stopping_time(
        method,
        LR,
        examples=problem.examples,
        lipschitz=1,
        diameter=math.sqrt(problem.dimension),
        smoothness=0.25,
    ).value
    if time <= steps[-1]:
        measured = f"step {time:.0f}, {np.interp(time, steps, test) - test.min():.4f} above"
        report.claim(f"{title}: where the bounds cross", "", measured)


def _slope_on_a_linear_loss(outcome: Outcome, fitted: NDArray[np.bool_]) -> float:
    position = torch.zeros(1)
    position.grad = -torch.ones(1)
    optimizer, steps = METHODS[outcome.method][0]([position]), outcome.steps[fitted]
    path = []
    for _ in range(steps[-1]):
        optimizer.step()
        path.append(position.item())
    return growth_exponent(steps.tolist(), [path[step - 1] for step in steps])
