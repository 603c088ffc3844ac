"""One batch whose way through the step was followed, and the experiments that can be run on it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstab.answers.task import Task
from torchstab.measures.flow import DataFlow
from torchstab.measures.loss_capture import MULTI_CLASS, REGRESSION
from torchstab.measures.readout import (
    BatchPredictions,
    OutdatedReadoutError,
    Readout,
    Scale,
    Source,
    is_one_hot,
    is_whole,
)
from torchstab.measures.recording import INPUT, Origin, Recording, TensorPlace
from torchstab.measures.step import Step, StepError

_TRAINED = "trained weights"


class TracedBatch(Recording):
    """A recording of the modules' last outputs too, which knows what each was computed from.

    Every later run gets the same random draws as the first, unless it is given a seed.
    """

    flow: DataFlow

    def __init__(self, step: Step, rows: Sequence[int]) -> None:
        model, flow = step.scorer.model, DataFlow()
        for parameter in model.parameters():
            if parameter.requires_grad:
                flow.mark(parameter, _TRAINED)
        modules = [TensorPlace(Origin.MODULE, name) for name, _ in model.named_modules()]
        with step.streams.preserved(seed=0):
            super().__init__(step, list(rows), modules, 0, flow, can_replay=True)

    def places(self, origin: Origin) -> list[TensorPlace]:
        """The recorded tensors of one origin, in the order in which they were computed."""
        return [place for place in self.tensors if place.origin is origin]

    def is_trained(self, of: TensorPlace | Tensor) -> bool:
        """Whether a tensor was computed from weights that are trained."""
        return _TRAINED in self.sources(of)

    def source(self, place: TensorPlace, class_axis: int | None) -> Source:
        """The output at `place`, with what its numbers are seen to be."""
        output, call = self.tensors[place], self.call
        is_given = place == INPUT and call is not None and call.function is F.binary_cross_entropy
        if is_given or self.flow.is_probability(output):
            return Source(place, class_axis, Scale.PROBABILITY)
        totals = output.float().logsumexp(class_axis) if class_axis else None
        is_logs = totals is not None and totals.abs().nan_to_num().max() < 0.05
        return Source(place, class_axis, Scale.LOG_PROBABILITY if is_logs else Scale.RAW)

    def pairs(self, place: TensorPlace, labels: Sequence[TensorPlace]) -> Iterator[Readout]:
        """Each way in which the output at `place` fits one of `labels` and the loss function."""
        call, output = self.call, self.tensors[place]
        is_softmax = call is not None and call.function in MULTI_CLASS
        may_classify = output.ndim > 1 and (call is None or call.is_classifying)
        for name in labels:
            label, pairs = self.tensors[name], []
            for axis in dict.fromkeys([-1, 1 - output.ndim] * may_classify):
                source, shares = self.source(place, axis), Source(name, axis)
                if label.shape != output.shape:
                    pairs += [Readout(Task.MULTI_CLASS, source, Source(name))] * is_whole(label)
                elif not is_softmax and is_one_hot(label, axis):
                    pairs.append(Readout(Task.MULTI_CLASS, source, shares, is_one_hot=True))
                elif is_softmax or (not call and (label.sum(axis) - 1).abs().max() < 1e-3):
                    pairs.append(Readout(Task.MULTI_CLASS, source, shares))
            source = self.source(place, None)
            if call.is_binary if call else is_whole(label) and label.abs().le(1).all():
                pairs.append(Readout(Task.BINARY, source, Source(name)))
            if call is None or call.function in REGRESSION:
                # Its test is the stricter one, so it goes first, except for a probability.
                position = len(pairs) if source.scale is Scale.PROBABILITY else 0
                pairs.insert(position, Readout(Task.REGRESSION, Source(place), Source(name)))
            for pair in pairs:
                with suppress(OutdatedReadoutError):
                    pair.read(self)
                    yield pair

    def has_several(self, readout: Readout) -> bool:
        """Whether an example has several predictions."""
        return readout.read(self).counted.numel() > len(self.rows)

    def read_again(
        self, readout: Readout, rows: Sequence[int], seed: int = 0
    ) -> BatchPredictions | None:
        """The predictions for other rows of the sample, if the step takes those."""
        with suppress(StepError, OutdatedReadoutError), self.step.streams.preserved(seed):
            return readout.read(Recording(self.step, rows, readout.places, seed))
        return None

    def keeps_examples_apart(self, readout: Readout, seed: int = 0) -> bool:
        """Whether swapping two examples of a batch changes their predictions and no others."""
        rows, size = self.rows, len(self.rows)
        before = _by_example(self.read_again(readout, rows, seed), size)
        if size < 2 or not before:
            return bool(before)
        spread = torch.stack([(part - part[0]).abs().amax(1) for part in before])
        # The first and the last are partners where a batch is mixed with its reverse.
        other = 1 + int(spread.sum(0)[1 : max(size - 1, 2)].argmax())
        swapped = [rows[other], *rows[1:other], rows[0], *rows[other + 1 :]]
        after = _by_example(self.read_again(readout, swapped, seed), size)
        if [part.shape for part in before] != [part.shape for part in after]:
            return False
        for old, new, difference in zip(before, after, spread[:, other], strict=True):
            change = (old - new).abs().amax(1)
            has_moved = change > 0.02 * change.max() + 1e-5 * old.abs().max()
            is_sorted = difference > 1e-3 * old.abs().max() and not has_moved.any()
            has_moved[[0, other]] = False
            if has_moved.any() or is_sorted:
                return False
        return True


def _by_example(read: BatchPredictions | None, size: int) -> list[Tensor]:
    """Outputs and targets, each cut into an equal row for each example, if they can be."""
    if read is None or any(len(part) % size or not len(part) for part in read):
        return []
    return [part.float().nan_to_num(0, 0, 0).reshape(size, -1) for part in read[:2]]
