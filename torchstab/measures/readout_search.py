"""Finding which of a step's tensors are the model's own prediction and the example's own label.

Every pair of a module's output and a possible label is put to three tests, by running the step.
The loss must pull the output towards the label. Nothing more of the model may lie between the
output and the loss. And the output must not have been computed from the label.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstab.answers.task import Task
from torchstab.data.samples import Sample
from torchstab.errors import describe
from torchstab.measures.loss_capture import REGRESSION, LossCall, LossCapture
from torchstab.measures.method import Reduction
from torchstab.measures.readout import OutdatedReadoutError, Readout, Scale, Source, is_whole
from torchstab.measures.recording import INPUT, TARGET, Origin, TensorPlace, module_at
from torchstab.measures.step import StepError
from torchstab.measures.traced import TracedBatch

_LEAST_AGREEMENT = 0.9


class PredictError(ValueError):
    """The user's `predict=` cannot be used."""


class NoPredictionError(Exception):
    """An output was found, and must not be judged. The message is a clause that says why."""


def find_readout(batch: TracedBatch) -> Readout | None:
    """The readout. Its task is `OTHER` where outputs and targets can only serve a metric."""
    found = _trained_pair(batch)
    if batch.step.sample.data.description.predict is not None:
        found = _with_predict(batch, found)
    elif found is None:
        return _for_metric(batch)
    elif _is_given_away(batch, found):
        found = _with_forward(batch, found)
    if _has_blended_labels(batch, found):
        raise NoPredictionError("the data set blends labels. Pass eval_dataset= without that")
    splits = batch.keeps_examples_apart(found)
    method = batch.step.method
    is_pooled_class = method.reduction is Reduction.POOLED and found.task.is_classifier
    is_by_example = method.reduction.is_additive or is_pooled_class or not method.has_loss
    return replace(
        found,
        task=_task(batch, found) if splits or is_by_example else Task.OTHER,
        splits=splits,
        ignores_label=not found.uses_label(batch),
        label_fields=tuple(batch.inputs(found.label.place)),
    )


def _trained_pair(batch: TracedBatch) -> Readout | None:
    """The output and the label that the step trains on. The output may depend on the label."""
    call, labels = batch.call, batch.places(Origin.BATCH)
    given, target = INPUT, TARGET
    if call is not None:
        if call.function in REGRESSION and batch.is_trained(TARGET):
            given, target = TARGET, INPUT
        if not _is_only_label(batch, call, target):
            return None
        labels = [target, *(place for place in labels if place in batch.sources(target))]
        if call.is_classifying:  # The step may have smoothed the example's own label.
            labels.sort(key=lambda place: not is_whole(batch.tensors[place]))
    pulls: dict[Readout, float] = {}
    for place in _outputs(batch):
        good = [pair.prediction.place for pair in pulls if not _is_given_away(batch, pair)]
        # An earlier or a later stage of a good output is no other head.
        if any(call or place in batch.sources(p) or p in batch.sources(place) for p in good):
            continue
        for pair in batch.pairs(place, labels):
            if confirmed := _confirmed(batch, pair, given):
                pulls[confirmed[0]] = confirmed[1]
                break
    honest = [pair for pair in pulls if not _is_given_away(batch, pair)]
    if call is not None and not honest:
        return next((p for p in batch.pairs(given, [target]) if _is_as_called(batch, p)), None)
    if len({pair.label for pair in pulls}) > 1:
        return None  # Several heads, for different labels.
    # Of several heads for one label, the main one is pulled hardest.
    strongest = max((pulls[pair] for pair in honest), default=0.0)
    return next((pair for pair in honest or pulls if pulls[pair] >= 0.9 * strongest), None)


def _outputs(batch: TracedBatch) -> list[TensorPlace]:
    """The model's own output; then its parts', those with weights first, from the last on."""
    places = [place for place in batch.places(Origin.MODULE) if batch.is_trained(place)]
    finished = {(place.name, place.call): number for number, place in enumerate(places)}

    def rank(place: TensorPlace) -> tuple[bool, bool, int]:
        weights = next(module_at(batch.step.scorer.model, place.name).parameters(), None)
        return place.name != "", weights is None, -finished[place.name, place.call]

    return sorted(places, key=rank)


def _confirmed(
    batch: TracedBatch, pair: Readout, given: TensorPlace
) -> tuple[Readout, float] | None:
    """If the step trains the output of `pair` on its label: the readout, and how hard it pulls.

    `given` is the argument in which the main loss function, if any, gets the prediction.
    """
    call, read, place = batch.call, pair.read(batch), pair.prediction.place
    call_shows_masks = False
    if call is not None:
        argument, has_same_inputs = batch.tensors[given], batch.inputs(place) == batch.inputs(given)
        is_called = has_same_inputs and pair.label.place.origin is Origin.LOSS
        call_shows_masks = is_called and call.is_reduced
        if call_shows_masks and _is_same(read.outputs, argument) and _is_as_called(batch, pair):
            return pair, 1.0
        is_cut = pair.prediction.class_axis and argument.shape[1:2] != read.outputs.shape[1:2]
        if is_cut or place not in batch.sources(given):
            return None
    elif batch.step.method.reduction is Reduction.BATCH and not batch.has_several(pair):
        return None  # A loss that ranks the examples of a batch, as Cox's does, predicts no label.
    probing, masks = replace(pair, probed=pair.prediction), []
    for sign in (1, -1):
        capture = LossCapture() if call else None
        try:
            gradient, counted, agreement = probing.probe(batch, read, sign, capture)
        except StepError:
            return None
        if call and call.arguments.get("label_smoothing") and counted.any():
            agreement = 1.0  # Smoothing can pull harder towards a class of great weight.
        if not (agreement >= _LEAST_AGREEMENT and _is_whole_model(batch, pair, gradient, capture)):
            return None
        masks.append(counted)
    # A step that trains only on its hardest predictions leaves out other ones in each run.
    is_steady = torch.equal(*masks)
    if pair.task is Task.REGRESSION and not (masks[0] & masks[1]).any():
        return None  # A hinge pulls from one side only.
    needs_probe = is_steady and not call_shows_masks
    return probing if needs_probe else pair, float(gradient.nan_to_num().norm())


def _is_whole_model(
    batch: TracedBatch, pair: Readout, gradient: Tensor, capture: LossCapture | None
) -> bool:
    """From a probe: whether only labels and constants join the output on its way to the loss."""
    if pair.task is Task.REGRESSION:
        return True  # The loss is least where the output itself equals the label.
    output, label = pair.prediction, pair.label.place
    if output.class_axis is not None and output.scale is Scale.RAW:
        is_used = gradient.movedim(output.class_axis, 0).flatten(1).any(1)
        if not is_used.all():
            return False  # The step cuts off some of the classes.
    if capture and capture.calls:
        arguments = (call.arguments["input"] for call in capture.calls)
        labels = batch.inputs(TARGET)
        return any(not batch.is_trained(a) and batch.inputs(a) <= labels for a in arguments)
    # An attention mask may enter both the model and the loss.
    features = {p for p in batch.inputs(output.place) if batch.tensors[p].is_floating_point()}
    joined = batch.inputs(gradient)
    return label in joined and not (features - {label}) & joined and not batch.is_trained(gradient)


def _is_only_label(batch: TracedBatch, main: LossCall, target: TensorPlace) -> bool:
    """Whether the main loss function's target is a label, and no other call has one to rival it."""
    labels, result = batch.tensors[target], batch.result
    is_from_data = batch.inputs(target) or batch.python_values(target)
    is_rewarded = bool((torch.as_tensor(main.slopes) < 0).any())
    if is_rewarded or batch.is_trained(labels) or not is_from_data:
        return False
    rivals = [
        call
        for call in (result.calls if result else ())
        if call is not main
        and batch.inputs(theirs := call.arguments["target"])
        and not batch.is_trained(theirs)
        and not _is_same(theirs.flatten(), labels.flatten())
    ]
    width = main.terms.shape[1] if main.is_binary and main.terms.ndim == 2 else 1
    if not main.is_classifying or main.terms.numel() > len(batch.rows) * width:
        return not rivals  # A detector also classifies many boxes, and regresses on them.
    heads = [call for call in rivals if call.is_classifying and not call.has_soft_targets]
    is_shared = any(call.arguments["input"] is main.arguments["input"] for call in heads)
    if heads and (is_shared or main.has_soft_targets):
        return False
    return sum(call.factor for call in heads) < 0.75 * main.factor


def _is_as_called(batch: TracedBatch, pair: Readout) -> bool:
    """Whether `pair` has its classes where the loss function has them, and as it needs them."""
    assert batch.call is not None
    if batch.call.function is F.nll_loss and pair.prediction.scale is not Scale.LOG_PROBABILITY:
        return False
    is_softmax = pair.prediction.class_axis is not None and not pair.is_one_hot
    return not is_softmax or _is_same(pair.read(batch).outputs, batch.tensors[INPUT], 0.05)


def _is_given_away(batch: TracedBatch, pair: Readout) -> bool:
    """Whether the output is computed from its label, and not as a decoder's is."""
    if not pair.uses_label(batch):
        return False
    output, labels = pair.prediction.place, batch.inputs(pair.label.place)
    # A decoder takes its label in at the start, and a margin at the end.
    size = batch.tensors[output].numel()
    outputs = (batch.tensors[place] for place in batch.places(Origin.MODULE))
    hidden = (each for each in outputs if each.ndim > 1 and each.numel() != size)
    is_input = batch.inputs(output) <= labels or any(labels & batch.inputs(h) for h in hidden)
    return not (is_input and batch.has_several(pair))


def _has_blended_labels(batch: TracedBatch, pair: Readout) -> bool:
    """Whether the data set gives an example other shares of classes each time, as mixup does."""
    sample, size = batch.step.sample, len(batch.rows)
    has_shares = pair.label.class_axis is not None or pair.task is Task.BINARY
    if not has_shares or sample.data.description.eval_dataset or not sample.is_augmented():
        return False
    # An example's random draws go by its row.
    twice = Sample(sample.data, sample.dataset, [sample.keys[row] for row in batch.rows] * 2)
    step = replace(batch.step, sample=twice)
    versions = (TracedBatch(step, range(at, at + size)) for at in (0, size))
    first, second = (each.tensors[pair.label.place] for each in versions)
    is_soft = first.ndim <= 2 and not (is_whole(first) and is_whole(second))
    return is_soft and not _is_same(first, second)


def _with_forward(batch: TracedBatch, pair: Readout) -> Readout:
    """`pair` with `model(input)` as its prediction, if that is much like the step's output."""
    with suppress(Exception):  # The model may need the label, or have no `forward`.
        (only,) = batch.inputs(pair.prediction.place) - batch.inputs(pair.label.place)
        with batch.replayed() as again:
            batch.call_outside_step(place := TensorPlace(Origin.FORWARD, only.name), again)
        plain = _with_output(batch, pair, place)
        both = torch.stack([each.read(batch).outputs.flatten() for each in (pair, plain)])
        if both.float().corrcoef()[0, 1] > 0.5:
            return plain
    raise NoPredictionError(
        "the output that the step trains is computed from the label. Pass predict=, a function of "
        "the model and a batch that returns the output for new data"
    )


def _with_predict(batch: TracedBatch, pair: Readout | None) -> Readout:
    """Pair what `predict=` returns with the label of `pair`, or else with the one that fits."""
    place, found = TensorPlace(Origin.PREDICT), None
    try:
        with batch.replayed() as again:
            output = batch.call_outside_step(place, again)
    except Exception as error:
        raise PredictError(
            f"predict= fails on a training batch ({describe(error)}). It is given the model and "
            f"the batch as your step gets it, and must return logits or values."
        ) from error
    has_other_units = False
    if pair is not None:
        is_own = _is_same(output.flatten(), batch.tensors[pair.prediction.place].flatten())
        has_other_units = pair.task is Task.REGRESSION and not is_own
        with suppress(OutdatedReadoutError):
            found = _with_output(batch, pair, place)
    if found is None or has_other_units:
        labels = [p for p in batch.places(Origin.BATCH) if p not in batch.inputs(output)]
        pairs = sorted(batch.pairs(place, labels), key=lambda each: each.task is Task.REGRESSION)
        if len({each.label.place for each in pairs}) == 1:
            found = replace(pairs[-has_other_units], probed=found.probed if found else None)
    if found is None or not output.is_floating_point():
        raise PredictError(
            f"predict= returns a {output.dtype} tensor of shape {tuple(output.shape)} for "
            f"{len(batch.rows)} examples, which fits no one label of the batch. It must return a "
            f"logit for each class, or a value for each target."
        )
    if _is_given_away(batch, found):
        raise PredictError(
            "What predict= returns is computed from the label. It must predict from the inputs "
            "alone, as the model will on new data."
        )
    return found


def _with_output(batch: TracedBatch, pair: Readout, place: TensorPlace) -> Readout:
    """`pair` with another output of the same size, whose classes may be on another axis."""
    shape, axis = batch.tensors[place].shape, pair.prediction.class_axis
    if axis is not None:
        axes = [each for each in (axis, -1, 1 - len(shape)) if -len(shape) <= each < 0]
        axis = next((a for a in axes if shape[a] == pair.read(batch).outputs.shape[1]), None)
        if axis is None:
            raise OutdatedReadoutError
    source = Source(place) if pair.task is Task.REGRESSION else batch.source(place, axis)
    found = replace(pair, prediction=source)
    found.read(batch)  # It raises if the sizes differ.
    return found


def _for_metric(batch: TracedBatch) -> Readout | None:
    """Outputs and targets for a metric: the only loss function's, or model(x) and y of (x, y)."""
    result, second = batch.result, TensorPlace(Origin.BATCH, (1,))
    if result is not None and batch.call is not None and len(result.calls) == 1:
        found = Readout(Task.OTHER, Source(INPUT), Source(TARGET))
        return None if _is_given_away(batch, found) else found
    found = Readout(Task.OTHER, Source(TensorPlace(Origin.FORWARD, (0,))), Source(second))
    return found if second in batch.tensors else None


def _task(batch: TracedBatch, pair: Readout) -> Task:
    """The kind of model, from how many predictions an example has, alone and in a batch."""
    labels = batch.tensors[pair.label.place].flatten()
    inputs = (batch.tensors[place].flatten() for place in batch.inputs(pair.prediction.place))
    if labels.is_floating_point() and any(_is_same(labels, each) for each in inputs):
        return Task.OTHER  # An autoencoder.
    if pair.task is Task.REGRESSION:
        return pair.task
    copies, together = batch.step.method.copies, pair.read(batch)
    alone = [read for row in batch.rows[:4] if (read := batch.read_again(pair, [row] * copies))]
    has_several = batch.has_several(pair) or any(len(read.counted) > copies for read in alone)
    is_ragged = len({read.outputs.shape[1:] for read in (together, *alone)}) > 1
    if batch.step.sample.data.items_are_batches:
        return Task.TOKENS
    if not has_several:  # Where the number of classes varies, they are other examples, or options.
        return Task.OTHER if is_ragged and pair.task is Task.MULTI_CLASS else pair.task
    is_table = together.outputs.shape[:-1] == (len(batch.rows),) and not is_ragged
    return Task.MULTI_LABEL if pair.task is Task.BINARY and is_table else Task.TOKENS


def _is_same(first: Tensor, second: Tensor, tolerance: float = 0.0) -> bool:
    if first.shape != second.shape:
        return False
    return first.float().allclose(second.float().to(first.device), 0, tolerance, equal_nan=True)
