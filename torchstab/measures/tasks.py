"""Telling from a step's calls of loss functions what kind of model it trains."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstab.measures.loss_capture import MULTI_CLASS, REGRESSION, LossCall
from torchstab.measures.method import LossMethod, Outputs, Reduction
from torchstab.measures.step import StepResult
from torchstab.measures.table import Task


@dataclass
class Evidence:
    """What the step did with a few examples.

    Attributes:
        together: Its result on one batch.
        size: The examples in that batch.
        singles: Its results on single examples.
        copies: How often each of those was repeated.
        is_random: Whether the batch gave another loss under other random draws.
        inputs: What the model's first linear or convolutional layer was given.
        items_are_batches: Whether one item of the data set is a whole batch.
    """

    together: StepResult
    size: int
    singles: Sequence[StepResult]
    copies: int
    is_random: bool
    inputs: Sequence[Tensor]
    items_are_batches: bool


def main_call(evidence: Evidence) -> int | None:
    """The place of the call that the loss is mostly about, if the calls are always the same."""
    calls = evidence.together.calls
    functions = [call.function for call in calls]
    if not calls or any([c.function for c in s.calls] != functions for s in evidence.singles):
        return None
    total = sum(map(_size, calls))
    classifying = [call for call in calls if call.is_classifying]
    if sum(map(_size, classifying)) >= total / 4 and classifying:
        # Heads on the same targets start with the same loss, so their factors decide.
        main = max(classifying, key=lambda call: round(_factor(call), 3))
    else:
        main = max(calls, key=_size)
    return next(place for place, call in enumerate(calls) if call is main)


def task_of(evidence: Evidence, method: LossMethod) -> tuple[Task, Outputs]:
    """The kind of model, and where its outputs are."""
    call = method.main_call(evidence.together)
    if call is None:
        return Task.OTHER, Outputs.FORWARD
    if call.function in MULTI_CLASS and _is_contrastive(call, evidence, method):
        return Task.OTHER, Outputs.FORWARD
    task = _class_task(call, evidence, method) if call.is_classifying else Task.OTHER
    if call.function in REGRESSION and not _rivals(call, evidence):
        task = Task.REGRESSION
    is_known = task is not Task.OTHER or len(evidence.together.calls) == 1
    return task, Outputs.ARGUMENTS if is_known else Outputs.FORWARD


def _class_task(call: LossCall, evidence: Evidence, method: LossMethod) -> Task:
    outputs, targets = call.arguments["input"].detach(), call.arguments["target"]
    if call.function is F.nll_loss:
        totals = outputs.float().logsumexp(min(1, outputs.ndim - 1))
        if not totals.abs().nan_to_num().max() < 0.05:
            return Task.OTHER  # They are not log-probabilities.
    if (torch.as_tensor(call.slopes) < 0).any():
        return Task.OTHER  # Preferences or rewards: it also makes some targets less likely.
    if any(
        rival.arguments["input"] is call.arguments["input"] for rival in _rivals(call, evidence)
    ):
        return Task.OTHER  # Mixup: neither target is the example's label.
    if targets.is_floating_point() and any(_equal(targets, x) for x in evidence.inputs):
        return Task.OTHER  # An autoencoder.
    calls = [single.calls[method.main or 0] for single in evidence.singles]
    rows = [own.terms.numel() / evidence.copies for own in calls]
    most = max([call.terms.numel() / evidence.size, *rows])
    rivals = _rivals(call, evidence)
    if evidence.items_are_batches:
        task = Task.TOKENS
    elif most <= 1:
        task = Task.MULTI_CLASS if call.function in MULTI_CLASS else Task.BINARY
    elif call.function not in MULTI_CLASS and call.terms.shape[:-1] == (evidence.size,):
        task = Task.MULTI_LABEL if set(rows) <= {most} else Task.TOKENS
    else:
        task = Task.TOKENS
    if task is Task.TOKENS:  # A detector also classifies many boxes, and regresses on them.
        return Task.OTHER if rivals else task
    heads = sum(_factor(rival) for rival in rivals if rival.is_classifying)
    return task if heads < 0.75 * _factor(call) else Task.OTHER


def _is_contrastive(call: LossCall, evidence: Evidence, method: LossMethod) -> bool:
    """Whether the classes are the other examples of the batch."""
    calls = [single.calls[method.main or 0] for single in evidence.singles]
    if len({_classes(own) for own in (call, *calls)}) > 1:
        return True
    return method.reduction is Reduction.BATCH and not calls and _classes(call) >= evidence.size


def _rivals(main: LossCall, evidence: Evidence) -> list[LossCall]:
    """The calls on other targets than the main one's."""
    targets = main.arguments["target"]
    return [
        call
        for call in evidence.together.calls
        if call is not main and not _equal(call.arguments["target"], targets)
    ]


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and torch.equal(first.flatten(), second.flatten())


def _classes(call: LossCall) -> int:
    outputs: Tensor = call.arguments["input"]
    return outputs.shape[min(1, outputs.ndim - 1)]


def _size(call: LossCall) -> float:
    return float(call.parts.nansum().abs())


def _factor(call: LossCall) -> float:
    return float((call.weights * call.slopes).nansum())
