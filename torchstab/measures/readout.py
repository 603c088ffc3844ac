"""Where a step's predictions and labels are, and reading them from a batch in one form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstab.answers.task import Task
from torchstab.measures.loss_capture import LossCall, LossCapture
from torchstab.measures.recording import Recording, TensorPlace

_NUDGE = 0.01


class OutdatedReadoutError(Exception):
    """A batch does not fit what was found out from the first few examples."""

    rows: Sequence[int] = ()
    """Its examples."""


class Scale(Enum):
    """What the numbers of a model's output are."""

    RAW = auto()
    """Logits, or the values of a regression."""
    PROBABILITY = auto()
    LOG_PROBABILITY = auto()


class BatchPredictions(NamedTuple):
    """A batch's outputs and labels as torch's losses take them, and which of them count."""

    outputs: Tensor
    targets: Tensor
    counted: Tensor


@dataclass(frozen=True)
class Source:
    """A tensor of outputs or of labels.

    Attributes:
        place: Where it is.
        class_axis: Its axis of classes that exclude each other, from the end, if it has one.
        scale: What its numbers are.
    """

    place: TensorPlace
    class_axis: int | None = None
    scale: Scale = Scale.RAW

    def arrange(self, values: Tensor, shape: torch.Size) -> Tensor:
        """`values` for predictions of this `shape`, with any classes in the second axis."""
        if self.class_axis is None:
            if values.numel() == shape.numel():
                return values.reshape(shape)
        elif values.ndim >= -self.class_axis:
            classes = values.shape[self.class_axis]
            if classes > 1 and values.numel() == classes * shape.numel():
                return values.movedim(self.class_axis, -1).reshape(*shape, classes).movedim(-1, 1)
        raise OutdatedReadoutError

    def to_logits(self, values: Tensor) -> Tensor:
        """Undo a sigmoid or a softmax."""
        if self.scale is not Scale.PROBABILITY:
            return values
        if self.class_axis is None:
            return values.float().logit(1e-7)
        return values.float().clamp(min=torch.finfo().tiny).log()

    def from_logits(self, logits: Tensor) -> Tensor:
        """Apply the sigmoid or the softmax that the model ends with, if any."""
        if self.scale is Scale.RAW:
            return logits
        if self.class_axis is None:
            return logits.sigmoid()
        normalise = torch.softmax if self.scale is Scale.PROBABILITY else torch.log_softmax
        return normalise(logits, self.class_axis)


@dataclass(frozen=True)
class Readout:
    """How to get the model's own predictions and the examples' own labels.

    Attributes:
        task: The kind of model.
        prediction: The model's outputs.
        label: The labels.
        is_one_hot: Whether labels are rows with a single 1, which stand for its class.
        probed: The module's output whose gradient shows which predictions the step masks. None
            if the arguments of its loss function show that.
        splits: Whether a batch's predictions come example by example, each unmixed with others.
        ignores_label: Whether the prediction was seen not to be computed from the label. A
            decoder that is fed the earlier tokens of its label cannot be held to that.
        label_fields: The tensors of the batch that the labels are computed from.
    """

    task: Task
    prediction: Source
    label: Source
    is_one_hot: bool = False
    probed: Source | None = None
    splits: bool = True
    ignores_label: bool = False
    label_fields: tuple[TensorPlace, ...] = ()

    @property
    def places(self) -> set[TensorPlace]:
        """What must be recorded."""
        return {source.place for source in (self.prediction, self.label, self.probed) if source}

    def describe(self) -> str:
        """A sentence that says what is taken for the prediction and the label."""
        fields = " and ".join(sorted(map(str, self.label_fields)))
        label = f"comes from {fields}" if fields else f"is {self.label.place}"
        rule = " Each label names one class, so the top class is judged." * self.is_one_hot
        return f"The prediction is {self.prediction.place}, and the label {label}.{rule}"

    def read(self, recording: Recording) -> BatchPredictions:
        """The predictions of a batch. Masks that only `probed` shows are not applied."""
        tensors = recording.tensors
        if not {self.prediction.place, self.label.place} <= tensors.keys():
            raise OutdatedReadoutError
        outputs, targets = (tensors[each.place].detach() for each in (self.prediction, self.label))
        targets = targets.to(outputs.device)  # The step itself may be what moves the batch.
        if self.task is Task.OTHER:
            outputs, targets = torch.atleast_1d(outputs, targets)
            return BatchPredictions(outputs, targets, torch.ones_like(targets, dtype=torch.bool))
        targets = self._arranged(torch.atleast_1d(targets))
        is_soft = self.label.class_axis is not None and not self.is_one_hot
        finite = targets.isfinite().all(1) if is_soft else targets.isfinite()
        outputs = self.prediction.to_logits(self.prediction.arrange(outputs, finite.shape))
        counted = finite & _counted_by(recording.call, finite)
        if self.prediction.class_axis is None:
            if self.task.is_classifier and recording.call is None:
                targets = targets.clamp(min=0)  # A hinge loss has -1 for no.
            return BatchPredictions(outputs, targets, counted)
        if recording.call is not None and recording.call.function is F.nll_loss:
            outputs = outputs.log_softmax(1)  # As the step's loss gets them, and so a metric.
        if not is_soft:
            counted &= (targets >= 0) & (targets < outputs.shape[1])
            targets = targets * counted
        return BatchPredictions(outputs, targets, counted)

    def probe(
        self,
        recording: Recording,
        read: BatchPredictions,
        sign: int = 1,
        capture: LossCapture | None = None,
    ) -> tuple[Tensor, Tensor, float]:
        """Run the step again, with values at which no loss is flat for the `probed` output.

        Those are unsure of every class, or just beside every target.

        Args:
            recording: Of a batch that can be replayed.
            read: Its predictions.
            sign: Which way the values are nudged.
            capture: Is shown the run.

        Returns:
            The loss's gradient, which predictions the loss acts on, and the share of those that it
            pulls towards their label.
        """
        probed, targets = self.probed, read.targets
        if probed is None or (output := recording.tensors.get(probed.place)) is None:
            raise OutdatedReadoutError
        if self.task is Task.REGRESSION:
            values = probed.arrange(targets.nan_to_num(0, 0, 0).float(), output.shape)
            values = values + sign * _NUDGE * (values.abs() + values.abs().mean() + _NUDGE)
        else:
            noise = torch.arange(output.numel(), device=output.device).float().sin()
            # A step may divide logits by their norm, or take them for cosines.
            level = 0.0 if probed.class_axis is None else 0.3
            values = probed.from_logits(level + sign * _NUDGE * noise.view(output.shape))
        whole = recording.gradient_at(probed.place, values, capture)
        gradient = probed.arrange(whole, read.counted.shape)
        is_pulled = gradient.abs() > 0
        if probed.class_axis is not None:
            labels = targets.argmax(1) if targets.is_floating_point() else targets
            is_pulled, agrees = is_pulled.any(1), gradient.argmin(1) == labels
        elif self.task is Task.REGRESSION:
            agrees = gradient * sign > 0
        else:
            agrees = (gradient < 0) == (targets > 0.5)
        counted = read.counted & is_pulled
        return whole, counted, float(agrees[counted].float().mean())

    def uses_label(self, recording: Recording) -> bool:
        """Whether the prediction was computed from the label.

        That cannot be told, and is denied, where the label is a part of a larger tensor of the
        batch, such as a table's last column.
        """
        tensors, label = recording.tensors, self.label.place
        fields = recording.inputs(label)
        if any(tensors[field].numel() > tensors[label].numel() for field in fields):
            return False
        sources = fields or recording.python_values(label)
        return bool(sources) and sources <= recording.sources(self.prediction.place)

    def _arranged(self, targets: Tensor) -> Tensor:
        if (axis := self.label.class_axis) is not None:
            if targets.ndim < max(-axis, 2):
                raise OutdatedReadoutError
            targets = targets.movedim(axis, 1)
            if self.is_one_hot and not is_one_hot(targets, 1):
                raise OutdatedReadoutError
            return targets.long().argmax(1) if self.is_one_hot else targets
        if self.prediction.class_axis is not None:
            return (targets.flatten() if targets.numel() == len(targets) else targets).long()
        return targets if targets.is_floating_point() else targets.float()


def is_whole(labels: Tensor) -> bool:
    """Whether `labels` are whole numbers, where they are known."""
    return not labels.is_floating_point() or bool((labels.nan_to_num() % 1 == 0).all())


def is_one_hot(labels: Tensor, axis: int) -> bool:
    """Whether `labels` are 0 but for a single 1 along `axis`."""
    return bool(((labels == 0) | (labels == 1)).all() & (labels.sum(axis) == 1).all())


def _counted_by(call: LossCall | None, like: Tensor) -> Tensor | bool:
    """What the loss function itself leaves out, if its terms are laid out `like` the labels."""
    if call is None or call.counted.squeeze().shape != like.squeeze().shape:
        return True
    counted = call.counted & (call.weights != 0)
    if call.is_binary and (weight := call.arguments.get("weight")) is not None:
        counted = counted & (weight != 0)
    return counted.reshape(like.shape)
