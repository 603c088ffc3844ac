"""Every method on one task and seed.

A stopper does not disturb the run that it watches, so one fit to the last epoch serves all the
methods that train on all the data. One more serves those that use a validation split.
"""

from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from torchstab import tags
from torchstab.callbacks import StabilityEarlyStopping
from torchstab.recipes.benchmarks.data import Draw, Examples, Folders
from torchstab.recipes.benchmarks.stopping import baselines
from torchstab.recipes.benchmarks.stopping.baselines import DISPARITY_BATCHES, Choice
from torchstab.recipes.benchmarks.stopping.tasks import Task
from torchstab.recipes.benchmarks.stopping.training import Checks, InMemory, example_losses, fit

NEVER = "never stop"
SPLIT = "split, EarlyStopping"
REFIT = "split, refit"
SAME_RULE = "split, same rule"
SMOOTHED = "MinimumRule"
DEFAULT = "default"
SPLIT_SHARE = 0.2
FORWARD_COST = 1 / 3
"""Of scoring an example, where training on it costs 1."""


class Result(TypedDict):
    """The weights that a method kept. `compute` is 1 for a plain fit to the last epoch."""

    check: int
    loss: float
    """After the method's own temperature."""
    plain_loss: float
    accuracy: float | None
    compute: float


class Trial(TypedDict):
    task: str
    seed: int
    best_loss: float
    """The least plain test loss, over its checks, of the model trained on all the data."""
    results: dict[str, Result]


def run_trial(task: Task, seed: int, folders: Folders, variants: bool = False) -> Trial:
    """Run the main methods, and with `variants` the other rules too."""
    draw = task.draw(seed, folders)
    stoppers = _stoppers(task, draw, seed, variants)
    full = _Fit(task, draw, draw.train, seed, stoppers)
    end, anneals = len(full.steps) - 1, task.schedule != "constant"
    results = {NEVER: full.result(Choice(end, end), task.size)}
    results |= _split_results(task, draw, seed, full)

    for stopper in stoppers:
        choice, cost = stopper.choice(full.steps), stopper.cost(task.size)
        results[stopper.method] = full.result(choice, *cost, temperature=stopper.temperature)
    history = stoppers[0].history
    readings = ([value for _, value in history[tag]] for tag in (tags.HELDOUT_LOSS, tags.STABILITY))
    choice = baselines.smoothed(*readings, to_end=anneals)
    choice = Choice(*(full.steps.index(history[tags.HELDOUT_LOSS][i][0]) for i in choice))
    temperature = dict(history.get(tags.TEMPERATURE, ())).get(full.steps[choice.best], 1.0)
    results[SMOOTHED] = full.result(choice, *stoppers[0].cost(task.size), temperature=temperature)

    if variants:
        trained = task.size + min(DISPARITY_BATCHES * task.batch_size, task.size)
        results["disparity"] = full.result(baselines.fifth_rise(full.disparities(seed)), trained)
    best_loss = min(full.loss(full.outputs(check, draw.test)) for check in range(end + 1))
    return Trial(task=task.name, seed=seed, best_loss=best_loss, results=results)


class _Fit:
    """A fit to the last epoch. No method sees the test examples."""

    def __init__(
        self, task: Task, draw: Draw, train: Examples, seed: int, stoppers: Sequence[Any] = ()
    ) -> None:
        self._task, self._draw, self._checks = task, draw, Checks()
        callbacks = [*stoppers, self._checks]
        self._learner = fit(task, train, draw.outputs, seed, callbacks, to_end=True)
        self.steps = self._checks.steps

    @torch.no_grad()
    def outputs(self, check: int, examples: Examples) -> Tensor:
        outputs: Tensor = self._checks.load(self._learner, check).network(examples.inputs)
        return outputs

    def loss(self, outputs: Tensor) -> float:
        """On test labels that are as noisy as the training labels."""
        return float(example_losses(outputs, self._draw.test.targets, self._draw.noise).mean())

    def result(
        self, choice: Choice, trained: float, scored: float = 0, temperature: float = 1.0
    ) -> Result:
        """`trained` examples go through a model in each epoch, and `scored` ones at each check."""
        task, targets = self._task, self._draw.test.targets
        outputs = self.outputs(choice.best, self._draw.test)
        hits = None if targets.is_floating_point() else outputs.argmax(1) == targets
        per_check = trained * task.epochs / len(self.steps) + FORWARD_COST * scored
        return Result(
            check=choice.best,
            loss=self.loss(outputs / temperature),
            plain_loss=self.loss(outputs),
            accuracy=None if hits is None else float(hits.float().mean()),
            compute=per_check * (choice.last + 1) / (task.size * task.epochs),
        )

    def disparities(self, seed: int) -> list[float]:
        generator, train, found = torch.Generator().manual_seed(seed), self._draw.train, []
        for check in range(len(self.steps)):
            order = torch.randperm(len(train.inputs), generator=generator)
            batches = list(map(train.take, order.split(self._task.batch_size)[:DISPARITY_BATCHES]))
            learner = self._checks.load(self._learner, check)
            found.append(baselines.gradient_disparity(learner, batches))
        return found


def _split_results(task: Task, draw: Draw, seed: int, full: _Fit) -> dict[str, Result]:
    generator = torch.Generator().manual_seed(seed)
    kept, heldout = baselines.split(draw.train.targets, SPLIT_SHARE, task.source.gap, generator)
    run, validation = _Fit(task, draw, draw.train.take(kept), seed), draw.train.take(heldout)
    temperatures, plain, calibrated = [], [], []
    for check in range(len(run.steps)):
        outputs = run.outputs(check, validation)
        temperatures.append(baselines.best_temperature(outputs, validation.targets))
        plain.append(float(example_losses(outputs, validation.targets).mean()))
        calibrated.append(example_losses(outputs / temperatures[-1], validation.targets))

    usual = baselines.early_stopping(plain)
    same = baselines.within_noise(calibrated, task.source.gap, to_end=task.schedule != "constant")
    results = {
        SPLIT: run.result(usual, len(kept), len(heldout), temperatures[usual.best]),
        REFIT: full.result(Choice(usual.best, usual.best), task.size, 0, temperatures[usual.best]),
        SAME_RULE: run.result(same, len(kept), len(heldout), temperatures[same.best]),
    }
    results[REFIT]["compute"] += results[SPLIT]["compute"]
    return results


class _Stopper(StabilityEarlyStopping):
    """The public callback, with a name so that several can watch one fit."""

    def __init__(self, method: str, **options: Any) -> None:
        super().__init__(restore_best=False, **options)
        self.method = method

    @property
    def state_key(self) -> str:
        return self.method

    def choice(self, steps: Sequence[int]) -> Choice:
        if self.best_step is None or self.group.failure:
            raise RuntimeError(f"{self.method} made no choice. {self.reason}")
        return Choice(steps.index(self.best_step), steps.index(self.history[tags.STABILITY][-1][0]))

    def cost(self, size: int) -> tuple[int, int]:
        """The examples that are trained on in an epoch, and those that are scored at a check."""
        block = sum(len(swap.indices) for swap in self.swaps)
        scored = size + 2 * len(self.probe) if self.rule == "crossing" else block + min(block, 256)
        return (1 + len(self.swaps)) * size, scored


def _stoppers(task: Task, draw: Draw, seed: int, variants: bool) -> list[_Stopper]:
    common = {"gap": task.source.gap, "seed": seed}
    others = [
        _Stopper("blocks=3", blocks=3, **common),
        _Stopper('metric="loss"', metric="loss", **common),
        _Stopper("crossing", rule="crossing", loss_floor=0, probe=InMemory(*draw.spare), seed=seed),
    ]
    return [_Stopper(DEFAULT, **common), *(others if variants else ())]
