"""Every method on one task and seed.

A stopper does not disturb the run that it watches, so one fit to the last epoch serves all the
methods that train on all the data. Only the validation splits need fits of their own.
"""

from typing import Any, TypedDict

import lightning as L
import torch

from torchstab.callbacks import StabilityEarlyStopping
from torchstab.recipes.benchmarks.data import PROBE_SIZE, Draw, Examples, Folders
from torchstab.recipes.benchmarks.stopping.baselines import (
    DISPARITY_BATCHES,
    Choice,
    fifth_rise,
    gradient_disparity,
    least,
    split,
)
from torchstab.recipes.benchmarks.stopping.tasks import Task
from torchstab.recipes.benchmarks.stopping.training import InMemory, fit
from torchstab.rules import MinimumRule

DEFAULT = "minimum"
POOLED = "minimum, blocks=3"
SPLITS = {"10% split": 0.1, "20% split": 0.2}
REFITS = {f"{name}, refit": name for name in SPLITS}
FORWARD_COST = 1 / 3
"""Of scoring an example, where training on it costs 1."""


class Result(TypedDict):
    """The weights that a method kept. `compute` is 1 for a plain fit to the last epoch."""

    epoch: int
    loss: float
    accuracy: float | None
    compute: float


class Trial(TypedDict):
    task: str
    seed: int
    best_loss: float
    """The least test loss, over its epochs, of the model trained on all the data."""
    results: dict[str, Result]


def run_trial(task: Task, seed: int, folders: Folders) -> Trial:
    """Run every method."""
    draw = task.draw(seed, folders)
    stoppers = _stoppers(task, draw, seed)
    full = _FullRun(draw, task.batch_size, torch.Generator().manual_seed(seed))
    fit(task, draw.train, draw.outputs, seed, [*stoppers, full])
    end, anneals = task.epochs - 1, task.schedule != "constant"

    def result(scores: "_Scores", choice: Choice, cost_per_epoch: float) -> Result:
        loss, accuracy = scores.test[choice.best]
        compute = cost_per_epoch / task.size * (choice.last + 1) / task.epochs
        return Result(epoch=choice.best, loss=loss, accuracy=accuracy, compute=compute)

    results = {"never stop": result(full, Choice(end, end), task.size)}
    for refit, name in REFITS.items():
        generator = torch.Generator().manual_seed(seed)
        kept, heldout = split(draw.train.targets, SPLITS[name], task.source.gap, generator)
        run = _SplitRun(draw.test, draw.train.take(heldout), anneals)
        fit(task, draw.train.take(kept), draw.outputs, seed, [run])
        results[name] = result(run, run.choice, len(kept) + FORWARD_COST * len(heldout))
        results[refit] = result(full, Choice(run.choice.best, run.choice.best), task.size)
        results[refit]["compute"] += results[name]["compute"]

    cost: float = task.size + min(DISPARITY_BATCHES * task.batch_size, task.size)
    results["disparity, least"] = result(full, least(full.disparities, to_end=anneals), cost)
    results["disparity, fifth rise"] = result(full, fifth_rise(full.disparities), cost)

    for stopper in stoppers:
        cost = stopper.cost_per_epoch(task.size)
        if stopper.name == DEFAULT:
            losses = [loss for _, loss in stopper.history["early_stopping/heldout_loss"]]
            results["minimum, unsmoothed"] = result(full, least(losses, to_end=anneals), cost)
        results[stopper.name] = result(full, stopper.choice(end), cost)
    best_loss = min(loss for loss, _ in full.test)
    return Trial(task=task.name, seed=seed, best_loss=best_loss, results=results)


class _Stopper(StabilityEarlyStopping):
    """The public callback, with a name so that several can watch one fit."""

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(restore_best=False, **options)
        self.name = name

    @property
    def state_key(self) -> str:
        return self.name

    def choice(self, end: int) -> Choice:
        if self.best_epoch is None or any(shadow.failure for shadow in self.lanes):
            raise RuntimeError(f"{self.name} made no choice. {self.reason}")
        return Choice(self.best_epoch, end if self.stopped_epoch is None else self.stopped_epoch)

    def cost_per_epoch(self, size: int) -> float:
        if self.rule == "crossing":
            scored = size + 2 * (PROBE_SIZE if self.probe is None else len(self.probe))
        else:
            scored = 2 * sum(len(swap.indices) for swap in self.swaps)
        return (1 + len(self.swaps)) * size + FORWARD_COST * scored


def _stoppers(task: Task, draw: Draw, seed: int) -> list[_Stopper]:
    crossing = {"rule": "crossing", "loss_floor": 0.0, "seed": seed}
    return [
        _Stopper("crossing, default probes", **crossing),
        _Stopper("crossing, held-out probes", probe=InMemory(*draw.spare), **crossing),
        _Stopper(DEFAULT, gap=task.source.gap, seed=seed),
        _Stopper(POOLED, blocks=3, gap=task.source.gap, seed=seed),
    ]


class _Scores(L.Callback):
    """Records the test loss and accuracy after each epoch. No method sees them."""

    def __init__(self, test: Examples) -> None:
        self._examples = test
        self.test: list[tuple[float, float | None]] = []

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        self.test.append(pl_module.score(self._examples))


class _FullRun(_Scores):
    """Overrules every stop, and records gradient disparity."""

    def __init__(self, draw: Draw, batch_size: int, generator: torch.Generator) -> None:
        super().__init__(draw.test)
        self._train, self._batch_size, self._generator = draw.train, batch_size, generator
        self.disparities: list[float] = []

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        order = torch.randperm(len(self._train.inputs), generator=self._generator)
        batches = map(self._train.take, order.split(self._batch_size)[:DISPARITY_BATCHES])
        self.disparities.append(gradient_disparity(pl_module, list(batches)))
        trainer.should_stop = False


class _SplitRun(_Scores):
    """Stops on the validation loss. Like our rule, it lets an annealing schedule finish."""

    choice: Choice

    def __init__(self, test: Examples, validation: Examples, to_end: bool) -> None:
        super().__init__(test)
        self._validation, self._to_end = validation, to_end
        self._rule = MinimumRule()

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        self._rule.update(pl_module.score(self._validation)[0])
        self.choice = Choice(self._rule.best_check - 1, trainer.current_epoch)
        trainer.should_stop = self._rule.should_stop and not self._to_end
