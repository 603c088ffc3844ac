"""What a test set and the planted wrong labels say of any method's answers."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, classification

from torchstab.recipes.benchmarks.harness import import_extra
from torchstab.recipes.benchmarks.tasks import Draw, TaskLoss

FOLDS = 5
COVERAGES = (0.9, 0.95)


def metrics(draw: Draw) -> dict[str, Metric]:
    """What is estimated besides the loss and the accuracy: of a rare class, or over all classes."""
    if not draw.has_labels:
        return {}
    options: dict[str, Any] = {"task": "multiclass", "num_classes": draw.outputs}
    if draw.train.targets.dtype is torch.bool:
        options = {"task": "multilabel", "num_labels": draw.outputs}
    average: Any = "none" if draw.outputs == 2 else "macro"
    found: dict[str, Any] = {
        "AUROC": classification.AUROC(**options),
        "F1": classification.F1Score(**options, average=average),
        "recall": classification.Recall(**options, average=average),
    }
    return found


def figures_of(
    outputs: Tensor, targets: Tensor, objective: TaskLoss, draw: Draw
) -> dict[str, float]:
    """The loss and each metric of `outputs`. Of two classes, F1 and recall are the second's."""
    found = {"loss": objective(outputs, targets)}
    if targets.dtype is torch.long:
        found["accuracy"] = (outputs.argmax(1) == targets).float().mean()
    for name, metric in metrics(draw).items():
        metric.update(outputs, targets.long())
        found[name] = metric.compute().flatten()[-1]
    return {name: float(value) for name, value in found.items()}


def judge_flags(draw: Draw, scores: Any = None, flags: Any = None) -> dict[str, float]:
    """How well a method's label scores, lowest for the worst, and its flags find wrong labels."""
    if not draw.is_wrong.any():
        return {} if flags is None else {"clean labels flagged": float(flags.mean())}
    sklearn, is_wrong, found = import_extra("sklearn.metrics"), draw.is_wrong.numpy(), {}
    if scores is not None:
        found["average precision"] = float(sklearn.average_precision_score(is_wrong, -scores))
    if flags is not None:
        found["F1 of the flags"] = float(sklearn.f1_score(is_wrong, flags))
    return found


def judge_coverage(answers: Any, targets: Tensor, coverage: float) -> dict[str, float]:
    """How often `answers` hold the truth, and how large they are.

    For classes they are sets, examples x classes. For values they are intervals, (low, high).
    """
    if targets.is_floating_point():
        low, high = answers
        held, sizes = (low <= targets) & (targets <= high), high - low
    else:
        held, sizes = answers[torch.arange(len(targets)), targets], answers.sum(1)
    found = {f"{coverage:.0%} held": held, f"{coverage:.0%} size": sizes}
    return {name: float(values.double().mean()) for name, values in found.items()}
