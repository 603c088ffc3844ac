"""Finding which of a step's tensors are the model's own prediction and the example's own label.

Every pair of a module's output and a possible label is put to three tests, by running the step.
The loss must pull the output towards the label. Nothing more of the model may lie between the
output and the loss. And the output must not have been computed from the label.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstab.answers.task import Task
from torchstab.errors import describe
from torchstab.measures.flow import DataFlow, PythonValues
from torchstab.measures.loss_capture import MULTI_CLASS, REGRESSION, LossCall, LossCapture
from torchstab.measures.method import LossMethod, Reduction
from torchstab.measures.readout import (
    BatchPredictions,
    OutdatedReadoutError,
    Readout,
    Scale,
    Source,
    batch_sources,
    is_one_hot,
)
from torchstab.measures.recording import (
    INPUT,
    TARGET,
    Origin,
    Place,
    Recording,
    call_directly,
    gradient_at,
    record,
)
from torchstab.measures.step import Step, StepError

_TRAINED = "trained weights"
_LEAST_AGREEMENT = 0.9


class PredictError(ValueError):
    """The user's `predict=` cannot be used."""


class ReadoutSearch:
    """Runs the step on a few examples, and tries its tensors as predictions and labels.

    Args:
        step: The step.
        method: How its loss is taken. None if it has none, and only `predict=` can serve.
        rows: The examples, of the step's sample.

    Attributes:
        uses_label: After `find`: whether it refused an output that is computed from the label.
    """

    def __init__(self, step: Step, method: LossMethod | None, rows: Sequence[int]) -> None:
        self._step, self._method, self._rows = step, method, list(rows)
        self._flow, self.uses_label = DataFlow(), False
        model = step.scorer.model
        for parameter in model.parameters():
            if parameter.requires_grad:
                self._flow.mark(parameter, _TRAINED)
        modules = [Place(Origin.MODULE, name) for name, _ in model.named_modules()]
        self._seen = self._record(rows, modules, 0, self._flow)
        self._tensors, self._call = self._seen.tensors, self._seen.call

    def find(self) -> Readout | None:
        """The readout. Its task is `OTHER` where outputs and targets can only serve a metric."""
        found = self._in_step()
        if self._step.sample.data.description.predict is not None:
            found = self._by_predict(found)
        elif found is not None and self._is_given_away(found):
            found = self._by_forward(found)
            self.uses_label = found is None
        elif found is None:
            return self._for_metric()
        if found is None:
            return None
        splits = self.keeps_examples_apart(found)
        reduction = self._method.reduction if self._method else Reduction.MEAN
        is_pooled_class = reduction is Reduction.POOLED and found.task.is_classifier
        can_go_alone = reduction.is_additive or is_pooled_class
        task = self._task(found) if splits or can_go_alone else Task.OTHER
        ignores_label = not found.uses_label(self._seen, self._flow)
        fields = tuple(batch_sources(self._flow, self._tensors[found.label.place]))
        found = replace(found, task=task, splits=splits)
        return replace(found, ignores_label=ignores_label, label_fields=fields)

    def keeps_examples_apart(self, readout: Readout, seed: int = 0) -> bool:
        """Whether swapping two examples of a batch changes their predictions and no others."""
        rows, size = self._rows, len(self._rows)
        before = self._by_example(readout, rows, seed)
        if size < 2 or before is None:
            return before is not None
        spread = torch.stack([(part - part[0]).abs().amax(1) for part in before])
        # The first and the last are partners where a batch is mixed with its reverse.
        other = 1 + int(spread.sum(0)[1 : max(size - 1, 2)].argmax())
        swapped = [rows[other], *rows[1:other], rows[0], *rows[other + 1 :]]
        if (after := self._by_example(readout, swapped, seed)) is None:
            return False
        for old, new, difference in zip(before, after, spread[:, other], strict=True):
            if old.shape != new.shape:
                return False
            change = (old - new).abs().amax(1)
            has_moved = change > 0.02 * change.max() + 1e-5 * old.abs().max()
            is_stuck = difference > 1e-3 * old.abs().max() and not has_moved.any()
            has_moved[[0, other]] = False
            if has_moved.any() or is_stuck:
                return False
        return True

    def _in_step(self) -> Readout | None:
        """The pair that the step trains on. Its output may yet be computed from the label."""
        call, flow, tensors = self._call, self._flow, self._tensors
        modules = [place for place in tensors if place.origin is Origin.MODULE]
        modules = [place for place in modules if _TRAINED in flow.sources(tensors[place])]
        latest = {place[:3]: number for number, place in enumerate(modules)}
        # The model's own output comes first, and then those of its parts, from the last on.
        modules.sort(key=lambda place: (place.name != "", -latest[place[:3]], place.index))
        given, target = INPUT, TARGET
        if call is not None and call.function in REGRESSION and self._is_trained(TARGET):
            given, target = target, given
        labels = [place for place in tensors if place.origin is Origin.BATCH]
        if call is not None:
            if self._is_trained(target) or not self._is_about_labels(call, target):
                return None
            labels = [target, *(p for p in labels if p in flow.sources(tensors[target]))]
            if call.is_classifying:  # A step may have smoothed the example's own label.
                labels.sort(key=lambda place: not _is_whole(tensors[place]))
        found: dict[Readout, float] = {}
        for place in modules:
            if not any(self._is_outranked(place, other) for other in found):
                tried = (self._confirmed(pair, given) for pair in self._pairs(place, labels))
                found |= next(filter(None, tried), {})
        if call is not None and all(map(self._is_given_away, found)):
            pairs = (pair for pair in self._pairs(given, [target]) if self._fits_call(pair))
            return next(pairs, None)
        if len({pair.label for pair in found}) > 1:
            return None  # Several heads, for different labels.
        # Of several heads for one label, the main one is pulled hardest.
        strongest = max(found.values(), default=0.0)
        found = {pair: pull for pair, pull in found.items() if pull > 0.9 * strongest} | found
        return min(found, key=self._is_given_away, default=None)

    def _pairs(self, place: Place, labels: Sequence[Place]) -> Iterator[Readout]:
        """Each way in which the shapes of the output at `place` and of one of `labels` fit."""
        call, output = self._call, self._tensors[place]
        axes = list(dict.fromkeys([-1, 1 - output.ndim])) if output.ndim > 1 else []
        plain = Source(place, None, self._scale(place, None))
        for name in labels:
            label, pairs = self._tensors[name], []
            for axis in axes if call is None or call.is_classifying else ():
                source = Source(place, axis, self._scale(place, axis))
                if label.shape != output.shape:
                    if _is_whole(label):
                        pairs.append(Readout(Task.MULTI_CLASS, source, Source(name)))
                elif call is not None and call.function in MULTI_CLASS:
                    pairs.append(Readout(Task.MULTI_CLASS, source, Source(name, axis)))
                elif is_one_hot(label, axis):
                    pairs.append(Readout(Task.MULTI_CLASS, source, Source(name, axis), True))
                elif call is None and (label.sum(axis) - 1).abs().max() < 1e-3:
                    pairs.append(Readout(Task.MULTI_CLASS, source, Source(name, axis)))
            if call.is_binary if call else _is_whole(label) and label.abs().max() <= 1:
                pairs.append(Readout(Task.BINARY, plain, Source(name)))
            if call is None or call.function in REGRESSION:
                regression = Readout(Task.REGRESSION, Source(place), Source(name))
                pairs.insert(len(pairs) if plain.scale is Scale.PROBABILITY else 0, regression)
            for pair in pairs:
                with suppress(OutdatedReadoutError):
                    pair.read(self._seen)
                    yield pair

    def _confirmed(self, pair: Readout, given: Place) -> dict[Readout, float]:
        """`pair` with the strength of the loss's pull on it, if the step does train the one on the
        other. `given` is the argument in which the loss function gets the prediction."""
        call, flow, tensors = self._call, self._flow, self._tensors
        read, place = pair.read(self._seen), pair.prediction.place
        shows_masks = False
        if call is not None:
            own_inputs = batch_sources(flow, tensors[place]) == batch_sources(flow, tensors[given])
            shows_masks = own_inputs and call.is_reduced and pair.label.place.origin is Origin.LOSS
            if shows_masks and _is_same(read.outputs, tensors[given]) and self._fits_call(pair):
                return {pair: 1.0}
            width = (
                tensors[given].shape[1:2] if pair.prediction.class_axis else read.outputs.shape[1:2]
            )
            if place not in flow.sources(tensors[given]) or width != read.outputs.shape[1:2]:
                return {}
        elif self._method and self._method.reduction is Reduction.BATCH and not self._is_many(read):
            return {}  # A loss that ranks the examples of a batch, as Cox's, predicts no label.
        probing, masks = replace(pair, probed=pair.prediction), []
        for sign in (1, -1):
            capture = LossCapture() if call else None
            values = probing.probe_values(self._seen, read.targets, sign)
            try:
                with self._step.streams.preserved(seed=0):
                    batch = self._step.batch(self._rows, seed=0)
                    gradient = gradient_at(self._step, batch, place, values, capture, flow)
            except StepError:
                return {}
            counted, agreement = probing.pulls(gradient, read, sign)
            masks.append(counted)
            if not agreement >= _LEAST_AGREEMENT or not self._is_whole_model(
                pair, gradient, capture
            ):
                return {}
        # A step that trains only on its hardest predictions masks other ones in each run.
        is_probed = not shows_masks and torch.equal(*masks)
        return {probing if is_probed else pair: float(gradient.nan_to_num().norm())}

    def _is_whole_model(self, pair: Readout, gradient: Tensor, capture: LossCapture | None) -> bool:
        """Whether nothing but labels and constants joins the output on its way to the loss."""
        flow, tensors = self._flow, self._tensors
        if pair.task is Task.REGRESSION:
            return True  # The loss is least where the output equals the label.
        axis = pair.prediction.class_axis
        is_logits = axis is not None and pair.prediction.scale is Scale.RAW
        if is_logits and not gradient.movedim(axis or 0, 0).flatten(1).any(1).all():
            return False  # The step cuts off some of the classes.
        if capture is None or self._call is None:
            inputs = batch_sources(flow, tensors[pair.prediction.place]) - {pair.label.place}
            others = {_TRAINED, *(place for place in inputs if tensors[place].is_floating_point())}
            sources = flow.sources(gradient)
            return pair.label.place in sources and not others & sources
        labels = batch_sources(flow, tensors[TARGET])
        inputs_of_calls = [call.arguments["input"] for call in capture.calls]
        return any(
            _TRAINED not in flow.sources(given) and batch_sources(flow, given) <= labels
            for given in inputs_of_calls
        )

    def _is_outranked(self, place: Place, found: Readout) -> bool:
        """Whether the output at `place` is only an earlier or a later stage of a good one."""
        other, sources = found.prediction.place, self._flow.sources
        is_related = place in sources(self._tensors[other]) or other in sources(
            self._tensors[place]
        )
        return (is_related or self._call is not None) and not self._is_given_away(found)

    def _is_about_labels(self, main: LossCall, target: Place) -> bool:
        """Whether the main loss function has the step's one set of labels for its target."""
        flow, labels = self._flow, self._tensors[target]
        is_made = any(isinstance(source, PythonValues) for source in flow.sources(labels))
        is_rewarded = bool((torch.as_tensor(main.slopes) < 0).any())
        if is_rewarded or not (is_made or batch_sources(flow, labels)):
            return False
        assert self._seen.result is not None
        rivals = [
            call
            for call in self._seen.result.calls
            if batch_sources(flow, theirs := call.arguments["target"])
            and _TRAINED not in flow.sources(theirs)
            and call is not main
            and not _is_same(theirs.flatten(), labels.flatten())
        ]
        if not main.is_classifying or main.terms.numel() > len(self._rows) * self._width(main):
            return not rivals  # A detector also classifies many boxes, and regresses on them.
        heads = [call for call in rivals if call.is_classifying and not call.has_soft_targets]
        is_shared = any(call.arguments["input"] is main.arguments["input"] for call in heads)
        if heads and (is_shared or main.has_soft_targets):
            return False
        return sum(call.factor for call in heads) < 0.75 * main.factor

    def _width(self, call: LossCall) -> int:
        """The most terms that a classifier of whole examples can have for each."""
        return call.terms.shape[1] if call.is_binary and call.terms.ndim == 2 else 1

    def _fits_call(self, pair: Readout) -> bool:
        """Whether `pair` is laid out as the loss function's own arguments are."""
        call = self._call
        assert call is not None
        outputs = pair.read(self._seen).outputs
        if call.function is F.nll_loss:
            return pair.prediction.scale is Scale.LOG_PROBABILITY
        is_classwise = pair.prediction.class_axis is not None and not pair.is_one_hot
        return not is_classwise or _is_same(outputs, call.arguments["input"])

    def _is_given_away(self, pair: Readout) -> bool:
        """Whether the prediction is computed from its label, and not as a decoder's may be."""
        if not pair.uses_label(self._seen, self._flow):
            return False
        return pair.task is Task.BINARY or not self._is_many(pair.read(self._seen))

    def _by_forward(self, pair: Readout) -> Readout | None:
        """`pair` with the model's output for the inputs alone, if that is of the same kind."""
        sources = batch_sources(self._flow, self._tensors[pair.prediction.place])
        inputs = sources - batch_sources(self._flow, self._tensors[pair.label.place])
        if len(inputs) != 1:
            return None
        with suppress(Exception):  # The model may need the label, or have no `forward`.
            plain = self._with_prediction(pair, Place(Origin.FORWARD, inputs.pop().name))
            both = torch.stack([each.read(self._seen).outputs.flatten() for each in (pair, plain)])
            return plain if both.float().corrcoef()[0, 1] > 0.5 else None
        return None

    def _by_predict(self, pair: Readout | None) -> Readout:
        place = Place(Origin.PREDICT)
        try:
            output = self._call_directly(place)
        except Exception as error:
            raise PredictError(
                f"predict= fails on a training batch ({describe(error)}). It is given the model "
                f"and the batch as your step gets it, and must return logits or values."
            ) from error
        found = None
        with suppress(OutdatedReadoutError):
            found = pair and self._with_prediction(pair, place)
        is_rescaled = pair and pair.task is Task.REGRESSION
        is_rescaled = is_rescaled and not _is_same(output, self._tensors[pair.prediction.place])
        if found is None or is_rescaled:  # Then the label is as the batch has it.
            inputs = batch_sources(self._flow, output)
            labels = [p for p in self._tensors if p.origin is Origin.BATCH and p not in inputs]
            pairs = list(self._pairs(place, labels))
            is_whole = len(pairs) > 1 and _is_whole(self._tensors[pairs[0].label.place])
            if len({each.label.place for each in pairs}) == 1:
                found = replace(pairs[is_whole], probed=found and found.probed)
        if found is None or not output.is_floating_point():
            raise PredictError(
                f"predict= returns a {output.dtype} tensor of shape {tuple(output.shape)} for "
                f"{len(self._rows)} examples, which fits no one label of the batch. It must return "
                f"a logit for each class, or a value for each target."
            )
        if self._is_given_away(found):
            raise PredictError(
                f"What predict= returns is computed from the label ({found.label.place}). It must "
                f"predict from the inputs alone, as the model will on new data."
            )
        return found

    def _with_prediction(self, pair: Readout, place: Place) -> Readout:
        """`pair` with the output of a direct call in the place of the step's."""
        output, axis = self._call_directly(place), pair.prediction.class_axis
        if axis is not None:
            classes = pair.read(self._seen).outputs.shape[1]
            fits = [each for each in (axis, -1, 1 - output.ndim) if -output.ndim <= each < 0]
            axis = next((each for each in fits if output.shape[each] == classes), -output.ndim - 1)
        scale = Scale.RAW if pair.task is Task.REGRESSION else self._scale(place, axis)
        found = replace(pair, prediction=Source(place, axis, scale))
        found.read(self._seen)
        return found

    def _for_metric(self) -> Readout | None:
        """Whatever outputs and targets there are: a lone loss function's, or a pair's."""
        result, second = self._seen.result, Place(Origin.BATCH, (1,))
        if result is not None and self._call is not None and len(result.calls) == 1:
            found = Readout(Task.OTHER, Source(INPUT), Source(TARGET))
            return None if self._is_given_away(found) else found
        if second not in self._tensors:
            return None
        return Readout(Task.OTHER, Source(Place(Origin.FORWARD, (0,))), Source(second))

    def _task(self, pair: Readout) -> Task:
        read, tensors = pair.read(self._seen), self._tensors
        inputs = batch_sources(self._flow, tensors[pair.prediction.place])
        labels = tensors[pair.label.place].flatten()
        if labels.is_floating_point() and any(
            _is_same(labels, tensors[p].flatten()) for p in inputs
        ):
            return Task.OTHER  # An autoencoder.
        if pair.task is Task.REGRESSION:
            return pair.task
        if self._step.sample.data.items_are_batches:
            return Task.TOKENS
        copies = self._method.copies if self._method else 1
        reads = [read]
        for row in self._rows[:4]:
            with suppress(StepError, OutdatedReadoutError):
                reads.append(self._read(pair, [row] * copies))
        is_many = self._is_many(read) or any(len(each.counted) > copies for each in reads[1:])
        is_ragged = len({each.outputs.shape[1:] for each in reads}) > 1
        if pair.task is Task.MULTI_CLASS:
            # Where the number of classes varies, they are the other examples, or options.
            return Task.TOKENS if is_many else Task.OTHER if is_ragged else pair.task
        is_table = read.counted.shape[:-1] == (len(self._rows),) and not is_ragged
        return pair.task if not is_many else Task.MULTI_LABEL if is_table else Task.TOKENS

    def _scale(self, place: Place, axis: int | None) -> Scale:
        output, call = self._tensors[place], self._call
        is_given = place == INPUT and call is not None and call.function is F.binary_cross_entropy
        if is_given or self._flow.is_probability(output):
            return Scale.PROBABILITY
        has_classes = axis is not None and output.ndim >= -axis
        if has_classes and output.float().logsumexp(axis).abs().nan_to_num().max() < 0.05:
            return Scale.LOG_PROBABILITY
        return Scale.RAW

    def _is_trained(self, place: Place) -> bool:
        return _TRAINED in self._flow.sources(self._tensors[place])

    def _is_many(self, read: BatchPredictions) -> bool:
        """Whether an example has several predictions."""
        return read.counted.numel() > len(self._rows)

    def _call_directly(self, place: Place) -> Tensor:
        with self._step.streams.preserved(seed=0):
            batch = self._step.batch(self._rows, seed=0)
            self._tensors[place] = call_directly(self._step, batch, place, self._flow)
        return self._tensors[place]

    def _record(
        self,
        rows: Sequence[int],
        places: Collection[Place],
        seed: int,
        flow: DataFlow | None = None,
    ) -> Recording:
        """Each run with the same `seed` gets the same random draws."""
        with self._step.streams.preserved(seed):
            return record(self._step, rows, self._method, places, seed, flow)

    def _read(self, readout: Readout, rows: Sequence[int], seed: int = 0) -> BatchPredictions:
        return readout.read(self._record(rows, readout.places, seed))

    def _by_example(self, readout: Readout, rows: Sequence[int], seed: int) -> list[Tensor] | None:
        """Outputs and targets, each cut into an equal row for each example, if they can be."""
        try:
            outputs, targets, _ = self._read(readout, rows, seed)
        except (StepError, OutdatedReadoutError):
            return None
        if len(targets) % len(rows) or len(outputs) % len(rows) or not len(targets):
            return None
        return [
            part.float().nan_to_num(0, 0, 0).reshape(len(rows), -1) for part in (outputs, targets)
        ]


def _is_whole(labels: Tensor) -> bool:
    return not labels.is_floating_point() or bool((labels.nan_to_num() % 1 == 0).all())


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.float().allclose(second.float(), 0, 0, True)
