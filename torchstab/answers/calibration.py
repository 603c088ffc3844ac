"""Saying how sure a model is: calibrated probabilities, sets, thresholds and intervals."""

from __future__ import annotations

import json
import math
import os
import posixpath
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from fsspec.core import url_to_fs
from numpy.typing import NDArray
from torch import Tensor

from torchstab.answers.layers import LastLayer, rescale
from torchstab.answers.predictions import Predictions, two_classes
from torchstab.answers.quantiles import Quantiles
from torchstab.answers.scaling import fit_scaling
from torchstab.answers.task import Task

FORMAT, FORMAT_VERSION = "torchstab.Calibration", 1
FILE_NAME = "calibration.json"
_FITTED_LOGITS = 2**23

Array = TypeVar("Array", Tensor, NDArray[Any])


@dataclass(frozen=True)
class Calibration:
    """Turns a trained model's outputs into statements that hold on new data.

    Get one from `calibration()` of an audit or a stopping rule. It is fitted to predictions for
    examples that were held out, and holds only plain numbers. Its methods take the outputs of your
    own model. They give tensors for a tensor, on its device, and arrays for anything else.

    Coverage holds on average, for data like the training data, and with groups for a new group. It
    rests on the stability of training, as that of the K-fold jackknife does (Barber, Candès, Ramdas
    and Tibshirani, "Predictive inference with the jackknife+", 2021).

    Attributes:
        task: The kind of model.
        temperature: A classifier's calibrated logits are `logits / temperature + bias`.
        bias: One for each logit. Empty for a language model, which gets a temperature alone.
    """

    task: Task
    temperature: float = 1.0
    bias: list[float] = field(default_factory=list, repr=False)
    is_sigmoid: bool = field(default=False, repr=False)
    of_probabilities: bool = field(default=False, repr=False)
    has_groups: bool = field(default=False, repr=False)
    overall: Quantiles | None = field(default=None, repr=False)
    """Of the log loss of an example's label, or of its worst label."""
    separate: list[Quantiles] = field(default_factory=list, repr=False)
    """The same for each class, or for the no and the yes of each label; or each output's error."""

    @classmethod
    def of(
        cls, task: Task, heldout: Predictions | None, temperature: float | None, bias: bool = True
    ) -> Calibration | None:
        """From held-out predictions; or where they were too many to keep, from a temperature."""
        if heldout is not None:
            return cls.fit(heldout, bias) if heldout.counted.any() else None
        return None if temperature is None else cls(task, temperature)

    @classmethod
    def fit(cls, heldout: Predictions, bias: bool = True) -> Calibration:
        """From predictions of models that did not train on their examples."""
        units, has_groups = heldout.row_units, len(heldout.units.unique()) < len(heldout.units)
        if heldout.task is Task.REGRESSION:
            errors = (heldout.outputs - heldout.targets).abs().where(heldout.counted, math.nan)
            separate = [Quantiles.of(each, units) for each in errors.reshape(len(units), -1).T]
            return cls(heldout.task, has_groups=has_groups, separate=separate)
        logits, labels = heldout.questions()
        scaling = fit_scaling(logits, labels, bias, _FITTED_LOGITS)
        shifts = scaling.bias.diff()[:, 0] if heldout.is_sigmoid else scaling.bias[0]
        kind = heldout.is_sigmoid, heldout.of_probabilities, has_groups
        found = cls(heldout.task, scaling.temperature, shifts.tolist(), *kind)
        if heldout.task is Task.TOKENS:
            return found
        losses = scaling.log_losses(logits, labels)
        separate = [
            Quantiles.of(own[given == label], units[given == label])
            for own, given in zip(losses.T, labels.T, strict=True)
            for label in range(heldout.classes)
        ]
        if heldout.task is Task.MULTI_LABEL:
            losses = losses.where(labels > 0, 0.0)
        worst = losses.amax(1).where((labels >= 0).any(1), math.nan)
        return replace(found, overall=Quantiles.of(worst, units), separate=separate)

    def probabilities(self, logits: Array, dim: int | None = None) -> Array:
        """Calibrated probabilities, for the classes' shares in the training set.

        A binary model gets two columns, and a multi-label one a column for each label.

        Args:
            logits: The model's outputs.
            dim: A token model's axis of classes. By default the last, or 1 for pictures.
        """
        outputs = _tensor(logits)
        if self.task is Task.TOKENS and not self.is_sigmoid:
            dim = self._class_axis(outputs) if dim is None else dim
            found = self._log_probabilities(outputs.movedim(dim, -1)).movedim(-1, dim)
        else:
            found = self._log_probabilities(outputs)
        return _like(logits, found.exp())

    def sets(self, logits: Array, coverage: float = 0.9, per_class: bool = False) -> Array:
        """Examples x classes: True for the classes that cannot be ruled out.

        A set holds its example's class, or all of its labels, with probability `coverage`. To
        abstain where the model is unsure, answer only where a set has exactly one class.

        Args:
            logits: The model's outputs.
            coverage: The share of new examples whose set must be right.
            per_class: Hold that share for each class, and not only over all. A rare class needs it.
        """
        if self.overall is None:
            raise self._refusal("sets", "classifiers of whole examples")
        found = self._log_probabilities(_tensor(logits))
        if per_class:
            limits = [self._limit(c, 1, "coverage", coverage) for c in range(found.shape[-1])]
        else:
            limits = [self.overall.at(coverage, "coverage", self._draws)]
        # A NaN rules nothing out.
        return _like(logits, ~(-found > found.new_tensor(limits)))

    def threshold(
        self, *, sensitivity: float | None = None, specificity: float | None = None
    ) -> float | list[float]:
        """The calibrated probability from which to answer yes. Give one of the arguments.

        Compare it with `probabilities(logits)[:, 1]`. A multi-label model gets one for each label.

        Args:
            sensitivity: The share of new positives that must reach it.
            specificity: The share of new negatives that must stay below it.
        """
        if (sensitivity is None) == (specificity is None):
            raise ValueError("Give threshold either sensitivity= or specificity=.")
        is_multi_label = self.task is Task.MULTI_LABEL
        if self.overall is None or not (is_multi_label or len(self.separate) == 2):
            raise self._refusal("threshold", "binary and multi-label classifiers")

        def of(label: int) -> float:
            if sensitivity is not None:
                limit = self._limit(label if is_multi_label else 1, 1, "sensitivity", sensitivity)
                return math.exp(-limit)
            assert specificity is not None
            return -math.expm1(-self._limit(label, 0, "specificity", specificity))

        return [of(label) for label in range(len(self.bias))] if is_multi_label else of(0)

    def intervals(self, outputs: Array, coverage: float = 0.9) -> tuple[Array, Array]:
        """The ends of an interval around each value, which holds its target with that probability.

        They have the shape of `outputs`. Each of several outputs is covered by itself.
        """
        if self.task is not Task.REGRESSION:
            raise self._refusal("intervals", "regression")
        values = _tensor(outputs)
        reach = values.new_tensor([q.at(coverage, "coverage", self._draws) for q in self.separate])
        if len(reach) > 1:
            shapes = (values.shape[start:] for start in reversed(range(values.ndim)))
            shape = next((each for each in shapes if each.numel() == len(reach)), None)
            if shape is None:
                raise self._mismatch(values, len(reach))
            reach = reach.view(shape)
        return _like(outputs, values - reach), _like(outputs, values + reach)

    def fold_into(self, layer: LastLayer) -> Calibration:
        """Change the model's last layer so that the model itself gives calibrated logits.

        Args:
            layer: The `nn.Linear` or convolution whose outputs are the logits.

        Returns:
            The calibration of the changed model. Use it from now on, for sets and thresholds.
        """
        if not self.task.is_classifier:
            raise self._refusal("fold_into", "classifiers")
        rescale(layer, self.temperature, self.bias)
        return replace(self, temperature=1.0, bias=[0.0] * len(self.bias))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, which `from_dict` takes."""
        header = {"format": FORMAT, "format_version": FORMAT_VERSION}
        return header | asdict(self) | {"task": self.task.value}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Calibration:
        """The calibration that gave `values`."""
        if not isinstance(values, Mapping) or values.get("format") != FORMAT:
            raise ValueError("This is not a calibration that torchstab wrote.")
        if (version := values.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"This calibration has format {version!r}, but this torchstab reads format "
                f"{FORMAT_VERSION}. Upgrade torchstab."
            )
        try:
            found = cls(
                Task(values["task"]),
                float(values["temperature"]),
                [float(each) for each in values["bias"]],
                is_sigmoid=_flag(values["is_sigmoid"]),
                of_probabilities=_flag(values["of_probabilities"]),
                has_groups=_flag(values["has_groups"]),
                overall=None if values["overall"] is None else Quantiles(**values["overall"]),
                separate=[Quantiles(**each) for each in values["separate"]],
            )
            found._require_consistent()
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"This calibration is damaged ({error!r}).") from error
        return found

    def to_json(self) -> str:
        """The text that `save` writes."""
        return json.dumps(self.to_dict(), allow_nan=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, to a path or a URL. The file holds no input and names no example."""
        text = self.to_json()
        files, own = url_to_fs(os.fspath(path))
        files.makedirs(posixpath.dirname(own), exist_ok=True)
        files.write_text(own, text, encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Calibration:
        """Read a file that `save`, or a run, wrote."""
        files, own = url_to_fs(os.fspath(path))
        try:
            return cls.from_dict(json.loads(files.read_text(own, encoding="utf-8")))
        except ValueError as error:
            raise ValueError(f"{path} cannot be read as a calibration: {error}") from error

    @property
    def _draws(self) -> str:
        return "groups" if self.has_groups else "examples"

    def _log_probabilities(self, outputs: Tensor) -> Tensor:
        """With the classes, or the labels, on the last axis."""
        if not self.task.is_classifier:
            raise self._refusal("probabilities", "classifiers")
        if self.task is Task.BINARY and outputs.shape[-1:] != (1,) and outputs.ndim < 2:
            outputs = outputs[..., None]
        is_free = not self.bias or (self.task is Task.TOKENS and self.is_sigmoid)
        if not is_free and outputs.shape[-1:] != (len(self.bias),):
            raise self._mismatch(outputs, len(self.bias))
        logits = self._logits_of(outputs) if self.of_probabilities else outputs
        logits = logits / self.temperature + logits.new_tensor(self.bias or 0.0)
        if not self.is_sigmoid:
            return logits.log_softmax(-1)
        both = two_classes(logits).log_softmax(-1)
        return both.reshape(-1, 2) if self.task is Task.BINARY else both[..., 1]

    def _logits_of(self, chances: Tensor) -> Tensor:
        if ((chances < 0) | (chances > 1)).any():
            raise ValueError("This model gives probabilities. Pass those, and not logits.")
        tiny = torch.finfo(torch.float32).tiny
        return chances.logit(1e-7) if self.is_sigmoid else chances.clamp(min=tiny).log()

    def _class_axis(self, outputs: Tensor) -> int:
        likeliest = (1, -1) if outputs.ndim > 3 else (-1, 1)[: outputs.ndim]
        return next((d for d in likeliest if len(self.bias) in (0, outputs.shape[d])), -1)

    def _limit(self, column: int, answer: int, wanted: str, level: float) -> float:
        """The log loss that a share `level` of a class stays within, or of a label's no or yes."""
        if self.task is not Task.MULTI_LABEL:
            return self.separate[column].at(level, wanted, f"{self._draws} of class {column}")
        draws = f"{self._draws} {'with' if answer else 'without'} label {column}"
        return self.separate[2 * column + answer].at(level, wanted, draws)

    def _refusal(self, method: str, models: str) -> ValueError:
        return ValueError(f"{method}() is for {models}. This model's task is {self.task.value}.")

    def _mismatch(self, outputs: Tensor, size: int) -> ValueError:
        return ValueError(
            f"This calibration is for a model with {size:,} output(s) for each prediction; got "
            f"the shape {tuple(outputs.shape)}."
        )

    def _require_consistent(self) -> None:
        if not (0 < self.temperature < math.inf and np.isfinite(self.bias).all()):
            raise ValueError("the temperature or a bias is out of range")
        if self.task is Task.REGRESSION:
            is_whole = bool(self.separate)
        else:
            classes = len(self.bias) * (2 if self.is_sigmoid else 1)
            is_whole = len(self.separate) == classes and (self.overall is None) == (classes == 0)
        if not (is_whole or self.task is Task.TOKENS):
            raise ValueError("the scores of a class or an output are missing")


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{value!r} is neither true nor false")
    return value


def _tensor(values: Any) -> Tensor:
    found = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    return found.to(torch.promote_types(found.dtype, torch.float32))


def _like(given: Array, result: Tensor) -> Array:
    return result if isinstance(given, Tensor) else result.numpy()
