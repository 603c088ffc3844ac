"""One task under one seed with the audit, whose answers a test set then judges.

The audit is told the groups where there are any, and nothing else about the data.
"""

from contextlib import suppress

import torch
from torch import Tensor, nn

from torchstab import Audit, Calibration, Stopping, compare
from torchstab.recipes.benchmarks.audit import truth
from torchstab.recipes.benchmarks.harness import Figures
from torchstab.recipes.benchmarks.sources import Folders
from torchstab.recipes.benchmarks.tasks import Draw, Task, TaskLoss, fit, predict

AUDIT, STOPPED = "audit", "audit, after a stop"
OTHER_SEED = 100_000
COMPARED_SEEDS = 4
"""One seed in this many trains a second time, for `compare`."""
_NEVER = 10**6
"""As `every_n_steps`, it leaves only the check of the last weights."""


def run_audit(task: Task, seed: int, folders: Folders) -> Figures:
    """Judge the flags, and where no label was changed the estimates and the calibration too."""
    draw = task.draw(seed, folders)
    audit = Audit(truth.FOLDS, groups=draw.groups)
    model = fit(task, draw.train, draw.outputs, seed, [audit])
    figures, table = {}, audit.examples()
    if draw.has_labels:
        # An audit that judges no labels has found none.
        table = table.reindex(columns=["label_score", "is_label_issue"])
        scores, flags = table["label_score"].fillna(1.0), table["is_label_issue"].eq(True)
        figures = truth.judge_flags(draw, scores.to_numpy(float), flags.to_numpy())
    if task.noise == "clean":
        figures |= _answers(task, draw, audit, model)
    if task.noise == "clean" and seed % COMPARED_SEEDS == 0:
        again = Audit(truth.FOLDS, groups=draw.groups, every_n_steps=_NEVER)
        fit(task, draw.train, draw.outputs, seed + OTHER_SEED, [again])
        for by in ("gap", "loss"):
            found = compare({"one": audit, "other": again}, by=by)
            figures[f"told apart by {by}"] = float((found["low"] * found["high"] > 0).any())
    return {AUDIT: figures}


def run_last_check(task: Task, seed: int, folders: Folders) -> Figures:
    """The estimates and calibration of `run_audit` at less cost: only flags need earlier checks."""
    draw = task.draw(seed, folders)
    audit = Audit(truth.FOLDS, groups=draw.groups, every_n_steps=_NEVER)
    model = fit(task, draw.train, draw.outputs, seed, [audit])
    return {AUDIT: _answers(task, draw, audit, model)}


def run_stopped_audit(task: Task, seed: int, folders: Folders) -> Figures:
    """Judge the estimates and the calibration in a run whose stop the same folds choose."""
    draw = task.draw(seed, folders)
    audit = Audit(truth.FOLDS, groups=draw.groups)
    model = fit(task, draw.train, draw.outputs, seed, [audit, Stopping()])
    return {STOPPED: _answers(task, draw, audit, model)}


def _answers(task: Task, draw: Draw, audit: Audit, model: nn.Module) -> dict[str, float]:
    outputs, targets = predict(model, draw.test.inputs), draw.test.targets
    estimates = audit.estimates(truth.metrics(draw) or None)
    figures: dict[str, float] = {}
    objective = TaskLoss.of(task, draw.train)
    for name, test in truth.figures_of(outputs, targets, objective, draw).items():
        found = estimates.get(name) or estimates[f"{name}/1"]
        figures |= {
            f"{name} test": test,
            f"{name} estimate": found.value,
            f"{name} covered": float(found.low <= test <= found.high),
            f"{name} width": found.high - found.low,
        }
    if targets.is_floating_point() or targets.ndim == 1:
        figures |= _calibrated(audit.calibration(), outputs, targets)
    return figures


def _calibrated(calibration: Calibration, outputs: Tensor, targets: Tensor) -> dict[str, float]:
    figures: dict[str, float] = {}
    answer = calibration.intervals if targets.is_floating_point() else calibration.sets
    for coverage in truth.COVERAGES:
        with suppress(ValueError):  # It refuses a coverage that the examples are too few for.
            figures |= truth.judge_coverage(answer(outputs, coverage), targets, coverage)
    if targets.is_floating_point() or outputs.shape[1] != 2:
        return figures
    risks, is_positive = calibration.probabilities(outputs)[:, 1], targets == 1
    figures["risk minus prevalence"] = float(risks.mean() - is_positive.float().mean())
    with suppress(ValueError):
        sets = calibration.sets(outputs, 0.9, per_class=True)
        is_found = risks >= torch.tensor(calibration.threshold(sensitivity=0.9))
        held, found = torch.stack([sets[:, 1], is_found])[:, is_positive].float().mean(1).tolist()
        figures |= {"rare class held": held, "sensitivity": found}
    return figures
