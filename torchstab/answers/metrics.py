"""Any metric of a model's predictions, with a jackknife for its error.

A metric is a black box, so the rest is found by running it on predictions that are made up: a
constant for its baseline, right and wrong ones for its limits, and one mistake for its step.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchstab.answers.baselines import constant_outputs
from torchstab.answers.estimates import Scores
from torchstab.answers.intervals import Measurement, tail_allowance
from torchstab.answers.predictions import Predictions, class_name
from torchstab.answers.signatures import Call, Metrics, Score, choose_call, members, name_of
from torchstab.answers.task import Task

JACKKNIFE_GROUPS = 20
_CERTAIN = 30.0
"""A logit whose probability rounds to 1."""


def measure(
    metrics: Metrics,
    heldout: Predictions,
    trained: Predictions | None = None,
    class_names: Sequence[str] | None = None,
    alone: str | None = None,
) -> dict[str, Measurement]:
    """Each number that `metrics` give, by its key. One for each class is as "recall/benign".

    Args:
        metrics: A torchmetrics metric, a MetricCollection, a function, or a dict of these.
        heldout: The shadows' predictions.
        trained: The model's, for examples that it trained on.
        class_names: By default, their numbers.
        alone: The key of a metric that is given alone and gives one number. By default its name.
    """
    found = {}
    for key, metric in members(metrics).items():
        name, runner = name_of(metric), _Runner(metric, heldout)
        for (path, index), measurement in runner.measurements(trained).items():
            parts = [key, *path] if key else [*path] or [name.lower()]
            if index is not None:
                parts.append(class_name(index, class_names))
            own = "/".join(parts)
            if key or path or index is not None:
                found[f"metric/{own}" if own in ("loss", "gap") else own] = measurement
            else:
                found[alone or own] = replace(measurement, title=name)
    return found


def jackknife(metric: Score, predictions: Predictions) -> Scores:
    """Pseudo-values of a metric of one number: their mean is it, and their spread gives its error.

    Predictions for the same examples are divided alike, so their scores can be paired.
    """
    runner = _Runner(metric, predictions)
    if len(runner.entries) != 1:
        raise ValueError(f"it gives {len(runner.entries)} numbers, and not one")
    return runner.pseudo_values()[0]


Entry = tuple[tuple[str, ...], int | None]
"""A number in a metric's result: the keys of the dicts that it is in, and its class or output."""


class _Runner:
    """Runs one metric on predictions and on variations of them."""

    def __init__(self, metric: Score, predictions: Predictions) -> None:
        self._p = predictions
        self._call: Call = lambda _: math.nan  # A model that went NaN has no figure.
        result: Any = math.nan
        if predictions.counted.any():
            self._call, result = choose_call(metric, predictions)
        found = dict(self._numbers(result, predictions))
        if not found:
            raise ValueError(f"it must give numbers; got {result!r}")
        self.entries = list(found)
        self._values = torch.tensor(list(found.values()), dtype=torch.float64)

    def pseudo_values(self) -> list[Scores]:
        """For each entry, from the metric without each of at most 20 groups of units in turn."""
        groups = _groups(self._p.units)[self._p.rows]
        without = torch.full((JACKKNIFE_GROUPS, len(self.entries)), math.nan, dtype=torch.float64)
        for group in groups.unique():
            without[group] = self._run(self._p.take(groups != group))
        without[0] = without[0].where(without.isfinite().any(0), self._values)
        known = without.isfinite()
        values = self._values + (known.sum(0) - 1) * (
            without.where(known, math.nan).nanmean(0) - without
        )
        units = torch.arange(JACKKNIFE_GROUPS)
        return [
            Scores(v.clone(), k.double(), units) for v, k in zip(values.T, known.T, strict=True)
        ]

    def measurements(self, trained: Predictions | None) -> dict[Entry, Measurement]:
        """Each entry, with all that can be found out about it."""
        columns = {} if trained is None else {"trained": self._run(trained)}
        if self._p.task is not Task.OTHER and self._p.counted.any():
            columns["baseline"] = self._with(constant_outputs(self._p))
            columns |= self._of_classes() if self._p.task.is_classifier else self._of_values()
        found = {}
        for place, scores in enumerate(self.pseudo_values()):
            known: dict[str, Any] = {name: float(each[place]) for name, each in columns.items()}
            found[self.entries[place]] = Measurement(scores, is_by_example=False, **known)
        return found

    def _of_classes(self) -> dict[str, Tensor]:
        p, labels = self._p, self._p.labels
        wrong = (labels + 1) % p.classes
        best, worst = (_round(self._with(_logits(p, each, _CERTAIN))) for each in (labels, wrong))
        is_inside = (best - self._values) * (worst - self._values) <= 1e-6
        is_known = worst.isnan() | (is_inside & (best != worst))
        best, worst = best.where(is_known, math.nan), worst.where(is_known, math.nan)

        leads = p.outputs.abs() if p.is_sigmoid else p.outputs.amax(1) - p.outputs.median(1).values
        usual = float(leads[p.counted].median().nan_to_num(1).clamp(min=1))

        def effect(chosen: Tensor) -> Tensor:
            chosen = chosen if p.is_sigmoid else chosen.unsqueeze(1)
            right, mistaken = (
                self._with(_logits(p, each, usual).where(chosen, p.outputs))
                for each in (labels, wrong)
            )
            return (right - mistaken).abs().nan_to_num()

        rarest, of_each_class = map(effect, _one_unit_of_each_class(p))
        by_class = torch.tensor([index is not None for _, index in self.entries]) | (rarest == 0)
        return {"best": best, "worst": worst, "step": of_each_class.where(by_class, rarest)}

    def _of_values(self) -> dict[str, Tensor]:
        p = self._p
        right = p.targets.to(p.outputs).where(p.counted, p.outputs)
        errors = (right - p.outputs).square().reshape(len(right), -1).sum(1).nan_to_num()
        errors = p.row_units.bincount(errors)
        worst = (p.row_units == errors.argmax()).nonzero()[:, 0]
        step = self._run(p.take(torch.cat([torch.arange(len(right)), worst]))) - self._values
        step *= tail_allowance(errors)
        best = _round(self._with(right))
        # A signed error, such as a bias, passes through its best value.
        above, below = (self._with(right + sign * (p.outputs - right)) - best for sign in (1, -1))
        return {"best": best.where(above * below > 0, math.nan), "step": step.abs().nan_to_num()}

    def _with(self, outputs: Tensor) -> Tensor:
        return self._run(replace(self._p, outputs=outputs))

    def _run(self, predictions: Predictions) -> Tensor:
        """The entries' values, or NaN where a variation lacks a class, or is otherwise refused."""
        try:
            with warnings.catch_warnings(action="ignore"):
                found = dict(self._numbers(self._call(predictions), predictions))
        except Exception:
            found = {}
        return torch.tensor([found.get(e, math.nan) for e in self.entries], dtype=torch.float64)

    def _numbers(
        self, result: Any, p: Predictions, path: tuple[str, ...] = ()
    ) -> Iterator[tuple[Entry, float]]:
        if isinstance(result, Mapping):
            for key, inner in result.items():
                if not isinstance(inner, str):
                    yield from self._numbers(inner, p, (*path, str(key)))
            return
        values = torch.as_tensor(result, dtype=torch.float64).squeeze()
        if values.ndim == 0:
            yield (path, None), float(values)
            return
        indices = list(range(p.classes if p.task is Task.TOKENS else p.outputs[0].numel()))
        if p.task.is_classifier and p.task is not Task.MULTI_LABEL and len(values) != len(indices):
            # scikit-learn lists only the classes that occur.
            indices = torch.cat([p.labels[p.counted], p.predicted[p.counted]]).unique().tolist()
        if values.shape != (len(indices),):
            raise ValueError(
                f"it must give one number, or one for each class or output; got the shape "
                f"{tuple(values.shape)}"
            )
        yield from zip(((path, index) for index in indices), values.tolist(), strict=True)


def _groups(units: Tensor) -> Tensor:
    """A group for each example: random, since labels often come in cycles, and whole for a unit."""
    own = units.unique(return_inverse=True)[1]
    order = torch.randperm(int(own.max()) + 1, generator=torch.Generator().manual_seed(0))
    return order[own] % JACKKNIFE_GROUPS


def _logits(p: Predictions, classes: Tensor, margin: float) -> Tensor:
    """Outputs that choose `classes`."""
    if p.is_sigmoid:
        return (margin * (2 * classes - 1)).to(p.outputs)
    return torch.zeros_like(p.outputs).scatter_(1, classes.clamp(min=0).unsqueeze(1), margin)


def _one_unit_of_each_class(p: Predictions) -> tuple[Tensor, Tensor]:
    """Masks of the predictions for one class in one unit: for the rarest class, and for each."""
    labels = p.labels
    if p.task is Task.MULTI_LABEL:
        labels = labels + 2 * torch.arange(labels.shape[-1])
    labels = labels.where(p.counted, -1) + 1
    units = p.row_units.view(-1, *[1] * (labels.ndim - 1)).expand_as(labels)
    sizes = labels[p.counted].bincount()
    first = torch.zeros_like(sizes).scatter_reduce_(
        0, labels[p.counted], units[p.counted], "amin", include_self=False
    )
    chosen = p.counted & (units == first[labels])
    return chosen & (labels == sizes.where(sizes > 0, sizes.sum() + 1).argmin()), chosen


def _round(limits: Tensor) -> Tensor:
    """A limit that holds for any sample is a whole number, such as 0 or 1. Others become NaN."""
    return limits.round().where((limits - limits.round()).abs() < 1e-5, math.nan)
