"""Every way to stop, on one task and seed.

A stopping rule does not disturb the run that it watches, so one fit to the last epoch serves all
the methods that train on all the data. One more serves those that use a validation split.
"""

import copy
import math
from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from torchstab import Stopping, tags
from torchstab.recipes.benchmarks.harness import Figures
from torchstab.recipes.benchmarks.sources import Examples, Folders
from torchstab.recipes.benchmarks.stopping import baselines
from torchstab.recipes.benchmarks.stopping.baselines import (
    DISPARITY_BATCHES,
    Choice,
    example_losses,
)
from torchstab.recipes.benchmarks.tasks import Draw, Task, fit, predict

NEVER = "never stop"
SPLIT = "split, EarlyStopping"
REFIT = "split, refit"
SAME_RULE = "split, same rule"
DEFAULT = "default"
SPLIT_SHARE = 0.2
LEAST_CHECKS = 8
FORWARD_COST = 1 / 3
"""Of scoring an example, where training on it costs 1."""


class CheckedFit:
    """A fit to the last epoch, with a copy of the model from wherever torchstab would check.

    Attributes:
        steps: The step of each check.
        models: The model at each check.
    """

    def __init__(
        self, task: Task, draw: Draw, train: Examples, seed: int, rules: Sequence[Stopping] = ()
    ) -> None:
        self.task, self.draw = task, draw
        self.steps: list[int] = []
        self.models: list[nn.Module] = []
        fit(task, train, draw.outputs, seed, rules, after_step=self._keep, to_end=True)

    @cached_property
    def least_test_loss(self) -> float:
        return min(self.test_loss(predict(model, self.draw.test.inputs)) for model in self.models)

    def test_loss(self, outputs: Tensor) -> float:
        """On test labels that are as noisy as the training labels."""
        return float(example_losses(outputs, self.draw.test.targets, self.task.noise_share).mean())

    def _keep(self, model: nn.Module, step: int, steps_in_epoch: int) -> None:
        per_epoch = math.ceil(LEAST_CHECKS / self.task.epochs)
        if (step + 1) * per_epoch // steps_in_epoch > step * per_epoch // steps_in_epoch:
            self.steps.append(step)
            self.models.append(copy.deepcopy(model))


def run_trial(task: Task, seed: int, folders: Folders) -> Figures:
    """Run the main methods, and under every second seed of a short task the other rules too."""
    draw, every_rule = task.draw(seed, folders), seed % 2 == 0 and task.seed_share == 1
    stopping = partial(Stopping, restore_best=False, seed=seed)
    rules = {DEFAULT: stopping(gap=draw.gap)}
    if every_rule:
        rules["blocks=3"] = stopping(blocks=3)
        rules['metric="loss"'] = stopping(metric="loss")
        rules["crossing"] = stopping("crossing", loss_floor=0, probe=TensorDataset(*draw.spare))
    full = CheckedFit(task, draw, draw.train, seed, list(rules.values()))
    end = len(full.steps) - 1
    figures = {NEVER: _figures(full, full, Choice(end, end), task.size)} | _splits(full, seed)
    for method, rule in rules.items():
        if rule.best_step is None:
            raise RuntimeError(f"{method} made no choice on {task.name}. {rule.reason}")
        last_step = rule.history[tags.STABILITY][-1][0]
        choice = Choice(full.steps.index(rule.best_step), full.steps.index(last_step))
        left_out = sum(len(swap.indices) for swap in rule.swaps)
        trained, scored = (1 + len(rule.swaps)) * task.size - left_out, left_out + 256
        if rule.rule == "crossing":
            scored = task.size + 2 * len(draw.spare.inputs)
        figures[method] = _figures(full, full, choice, trained, scored, rule.temperature)
    if every_rule:
        trained = task.size + min(DISPARITY_BATCHES * task.batch_size, task.size)
        choice = baselines.fifth_rise(_disparities(full, seed))
        figures["disparity"] = _figures(full, full, choice, trained)
    return figures


def _figures(
    run: CheckedFit,
    full: CheckedFit,
    choice: Choice,
    trained: int,
    scored: int = 0,
    temperature: float = 1.0,
) -> dict[str, float]:
    """Of the weights that `choice` keeps from `run`, beside the best of the fit on all the data.

    `trained` examples go through a model in each epoch, and `scored` ones at each check.
    """
    task, (inputs, targets) = run.task, run.draw.test
    outputs = predict(run.models[choice.best], inputs)
    hits = (
        math.nan if targets.is_floating_point() else (outputs.argmax(1) == targets).float().mean()
    )
    per_check = trained * task.epochs / len(run.steps) + FORWARD_COST * scored
    return {
        "accuracy %": 100 * float(hits),
        "excess %": 100 * (run.test_loss(outputs / temperature) / full.least_test_loss - 1),
        "plain excess %": 100 * (run.test_loss(outputs) / full.least_test_loss - 1),
        "compute": per_check * (choice.last + 1) / (task.size * task.epochs),
    }


def _splits(full: CheckedFit, seed: int) -> Figures:
    task, draw, generator = full.task, full.draw, torch.Generator().manual_seed(seed)
    kept, heldout = baselines.split(draw.train.targets, SPLIT_SHARE, draw.gap, generator)
    run = CheckedFit(task, draw, draw.train.take(kept), seed)
    inputs, targets = draw.train.take(heldout)
    temperatures, plain, calibrated = [], [], []
    for model in run.models:
        outputs = predict(model, inputs)
        temperatures.append(baselines.best_temperature(outputs, targets))
        plain.append(float(example_losses(outputs, targets).mean()))
        calibrated.append(example_losses(outputs / temperatures[-1], targets))

    usual = baselines.early_stopping(plain)
    same = baselines.within_noise(calibrated, draw.gap, to_end=task.schedule != "constant")
    refit = Choice(usual.best, usual.best)
    figures = {
        SPLIT: _figures(run, full, usual, len(kept), len(heldout), temperatures[usual.best]),
        REFIT: _figures(full, full, refit, task.size, 0, temperatures[usual.best]),
        SAME_RULE: _figures(run, full, same, len(kept), len(heldout), temperatures[same.best]),
    }
    figures[REFIT]["compute"] += figures[SPLIT]["compute"]
    return figures


def _disparities(run: CheckedFit, seed: int) -> list[float]:
    generator, train, found = torch.Generator().manual_seed(seed), run.draw.train, []
    for model in run.models:
        rows = torch.randperm(len(train.inputs), generator=generator).split(run.task.batch_size)
        batches = list(map(train.take, rows[:DISPARITY_BATCHES]))
        found.append(baselines.gradient_disparity(model.eval(), batches))
    return found
