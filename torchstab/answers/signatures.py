"""Calling a user's metric with the arguments that its library's convention expects."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from torchstab.answers.predictions import Predictions, two_classes
from torchstab.answers.task import Task

Score = Metric | Callable[..., Any]
Metrics = Score | MetricCollection | Mapping[str, Score]
Call = Callable[[Predictions], Any]

_IGNORED = -100


class EvalPrediction(NamedTuple):
    """What the `compute_metrics` of Hugging Face's Trainer is given."""

    predictions: NDArray[Any]
    label_ids: NDArray[Any]


def members(metrics: Metrics) -> dict[str, Score]:
    """The metrics by their keys. One that was given alone has the key ""."""
    named: Any = metrics if isinstance(metrics, Mapping | MetricCollection) else {"": metrics}
    found: dict[str, Score] = {}
    for key, metric in named.items():
        if isinstance(metric, Mapping | MetricCollection):
            found |= {f"{key}/{inner}": each for inner, each in members(metric).items()}
        elif callable(metric) and not inspect.isclass(metric):
            found[str(key)] = metric
        else:
            raise TypeError(
                f"A metric must be a torchmetrics Metric, a MetricCollection, a function, or a "
                f"dict of these; got {metric!r}."
            )
    return found


def name_of(metric: Score) -> str:
    """What a metric is called: "AUROC" for a BinaryAUROC, or a function's own name."""
    metric = _unwrapped(metric)
    name: str = getattr(metric, "__name__", type(metric).__name__)
    for task in ("Binary", "Multiclass", "Multilabel"):
        name = name.removeprefix(task)
    return name if name.isidentifier() else "metric"


def choose_call(metric: Score, predictions: Predictions) -> tuple[Call, Any]:
    """The first way of calling `metric` that it accepts, and what it then returns."""
    errors = []
    for call in _calls(metric, predictions.task):
        try:
            return call, call(predictions)
        except (ValueError, RuntimeError, TypeError) as error:
            errors.append(error)
    raise errors[0]


def _calls(metric: Score, task: Task) -> list[Call]:
    if isinstance(metric, Metric):
        compute = _own_copy(metric)
        if not (task.is_classifier and _library(metric) == "torchmetrics.classification"):
            return [lambda p: compute(*_as_for_the_loss(p))]
        return [lambda p: compute(*_as_for_torchmetrics(p, type(metric).__name__))]
    names, is_sklearns = _required_arguments(metric), _library(metric).startswith("sklearn.")
    if len(names) == 1 and not is_sklearns:
        return [lambda p: metric(_as_for_the_trainer(p))]
    if not is_sklearns and names[:1] != ["y_true"]:
        return [lambda p: metric(*_as_for_the_loss(p))]
    if not task.is_classifier:
        return [lambda p: metric(*(each.numpy() for each in _as_for_the_loss(p)[::-1]))]
    calls: list[Call] = [
        lambda p: metric(_labels(p).numpy(), _probabilities(p).numpy()),
        lambda p: metric(_labels(p).numpy(), _squeezed(p, _counted(p).predicted).numpy()),
    ]
    # scikit-learn's own functions refuse probabilities where they need classes. Others may not.
    return calls[::-1] if not is_sklearns and names[1] == "y_pred" else calls


def _own_copy(metric: Metric) -> Callable[[Tensor, Tensor], Any]:
    own = metric.clone().cpu()
    own.sync_on_compute = False  # Every process has all the examples.

    def compute(outputs: Tensor, targets: Tensor) -> Any:
        own.reset()
        own._to_sync = False
        own.update(outputs, targets)
        return own.compute()

    return compute


def _as_for_the_loss(p: Predictions) -> tuple[Tensor, Tensor]:
    p = _counted(p)
    outputs = p.outputs.sigmoid() if p.loss_takes_probabilities else p.outputs.clone()
    targets = p.targets.clone()  # A metric may write to its arguments.
    if p.task.is_classifier and p.is_sigmoid and torch.equal(targets, targets.round()):
        targets = targets.long()
    if p.counted.shape == outputs.shape and not p.counted.all():  # Only some of a row's targets.
        return outputs[p.counted], targets[p.counted]
    return outputs, targets


def _as_for_torchmetrics(p: Predictions, name: str) -> tuple[Tensor, Tensor]:
    """Probabilities and labels: torchmetrics mistakes logits within 0 and 1 for probabilities."""
    p = _counted(p)
    if p.is_sigmoid and name.startswith("Multiclass"):
        return p.probabilities(), _labels(p)
    if p.is_sigmoid:
        return p.outputs.sigmoid(), p.labels.where(p.counted, _IGNORED)
    if name.startswith("Multilabel"):  # One class for each example, under a sigmoid loss.
        return p.outputs.sigmoid(), F.one_hot(p.labels, p.classes).movedim(-1, 1)
    if name.startswith("Binary") and p.classes != 2:
        raise ValueError(f"{name} is for two classes, and this model has {p.classes}")
    chances = p.outputs.softmax(1)
    return chances[:, 1] if name.startswith("Binary") else chances, p.labels


def _as_for_the_trainer(p: Predictions) -> EvalPrediction:
    if p.task is not Task.TOKENS:
        outputs, targets = _as_for_the_loss(p)
        return EvalPrediction(outputs.numpy(), _squeezed(p, targets).numpy())
    if p.counted.ndim > 2:  # Pictures, which keep their classes on axis 1.
        return EvalPrediction(p.outputs.numpy().copy(), p.labels.where(p.counted, _IGNORED).numpy())
    p = p.flat()
    present = p.rows.unique()
    outputs, labels = p.padded(p.outputs, 0.0)[present], p.padded(p.labels, _IGNORED)[present]
    return EvalPrediction(outputs.numpy(), labels.numpy())


def _counted(p: Predictions) -> Predictions:
    """Without padding, and without the rows that have no target."""
    if p.counted.all():
        return p
    return p.flat() if p.task is Task.TOKENS else p.take(p.counted.reshape(len(p.rows), -1).any(1))


def _labels(p: Predictions) -> Tensor:
    return _squeezed(p, _counted(p).labels)


def _probabilities(p: Predictions) -> Tensor:
    """The probability of each class or label. With two classes, only that of the second."""
    p = _counted(p).flat()
    found = (two_classes(p.outputs) if p.is_sigmoid else p.outputs).double().softmax(-1)
    return _squeezed(p, found[..., 1]) if p.classes == 2 else found


def _squeezed(p: Predictions, values: Tensor) -> Tensor:
    """One axis, unless an example has several targets."""
    return values.flatten() if p.task is Task.TOKENS or values[0].numel() == 1 else values


def _unwrapped(metric: Score) -> Score:
    return _unwrapped(metric.func) if isinstance(metric, partial) else metric


def _library(metric: Score) -> str:
    return ".".join(str(getattr(_unwrapped(metric), "__module__", "")).split(".")[:2])


def _required_arguments(metric: Score) -> list[str]:
    try:
        parameters = inspect.signature(metric).parameters.values()
    except ValueError:  # Compiled code.
        return []
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [p.name for p in parameters if p.kind in positional and p.default is p.empty]
