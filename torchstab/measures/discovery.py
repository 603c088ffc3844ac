"""Finding out before training how a step's loss can be taken, from a few examples."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstab.data.samples import Sample
from torchstab.measures.loss_capture import MULTI_CLASS, LossCall, LossCapture
from torchstab.measures.method import LossMethod, Reduction, Watch, by_group, divides
from torchstab.measures.step import Needs, StepResult
from torchstab.measures.table import Task
from torchstab.measures.tasks import Evidence, main_call, task_of

Step = Callable[[Any, LossCapture | None], StepResult | None]
"""Runs the step on a batch from the loader. It raises `StepError` for what the user's code does."""

_EXAMPLES = 8
_LEAST_BATCHES = 10
_FEW_OUTPUTS = 256
_ROUNDING, _COARSE_ROUNDING = 1e-4, 2e-2
_FIRST_LAYERS = frozenset({F.linear, F.conv1d, F.conv2d, F.conv3d})


class StepError(Exception):
    """The user's step gives no loss. The message ends a sentence about it."""


class _Inspection(LossCapture):
    """Also notes what is too slow to note at every check."""

    def __init__(self) -> None:
        super().__init__(masks=True)
        self.layer_inputs: list[Tensor] = []
        self.rounding = _ROUNDING

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value = super().__torch_function__(func, types, args, kwargs)
        if func in _FIRST_LAYERS and args and not self.layer_inputs:
            self.layer_inputs.append(args[0])
        # Half precision, and the TF32 of GPUs, round differently for each size of batch.
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        if is_float and (value.element_size() < 4 or not value.is_cpu):
            self.rounding = _COARSE_ROUNDING
        return value


def discover(step: Step, sample: Sample, needs: Needs, limit: int) -> LossMethod:
    """Compare a few examples' losses, taken alone and in one batch of at most `limit`."""
    size = min(len(sample), limit, _EXAMPLES)
    # The step is first tried unwatched, so that it is never blamed for what watching breaks.
    batch, result = _working_batch(step, sample, size, limit)
    if result.loss.numel() not in (1, len(batch)) and not sample.data.items_are_batches:
        raise StepError(f"it has shape {tuple(result.loss.shape)} for {len(batch)} examples")
    is_vector = result.loss.numel() == len(batch) > 1
    try:
        method = _compare(step, sample, LossMethod(needs, watch=Watch.CALLS), batch, _Inspection)
    except StepError:
        method = _compare(step, sample, LossMethod(needs), batch, lambda: None)
    return replace(method, reduction=Reduction.NONE, least_batches=1) if is_vector else method


def _working_batch(
    step: Step, sample: Sample, size: int, limit: int
) -> tuple[Sequence[int], StepResult]:
    """A batch with a loss: a small one if possible, else one of the size that training uses."""
    problem = StepError("it returns None or NaN for every batch that was tried")
    for length in dict.fromkeys([size, limit]):
        count = max(len(sample) // length, 1)
        for start in range(min(count, 2 * _EXAMPLES)):
            places = [(start + count * i) % len(sample) for i in range(length)]
            try:
                result = step(sample.batch(places), None)
            except StepError as error:
                problem = error
                break
            if result is not None and result.loss.isfinite().any():
                return places, result
    raise problem


def _compare(
    step: Step,
    sample: Sample,
    method: LossMethod,
    batch: Sequence[int],
    watch: Callable[[], _Inspection | None],
) -> LossMethod:
    size = len(batch)
    copies, tried = _singles(step, sample, watch, size)
    alone = {place: result for place, result in tried.items() if result and _is_finite(result)}
    places: Sequence[int] = list(islice(cycle(alone), size))
    seen = watch()
    together = step(sample.batch(places), seen) if len(alone) > 1 or len(alone) == size else None
    if together is None or not _is_finite(together):
        places, seen = batch, watch()
        together = step(sample.batch(batch), seen) or StepResult(torch.tensor(math.nan))
    again = step(sample.read(places, seed=places[0] + 1), watch())
    is_random = again is None or not torch.allclose(again.loss, together.loss, 1e-6, 0, True)
    singles = list(islice(cycle(alone.values()), size))
    evidence = Evidence(
        together,
        len(places),
        singles,
        copies,
        is_random,
        seen.layer_inputs if seen else [],
        sample.data.items_are_batches,
    )
    method = replace(method, copies=copies, is_random=is_random, main=main_call(evidence))
    if places is not batch:
        method = _relate(method, evidence, seen.rounding if seen else _COARSE_ROUNDING)
    elif (call := method.main_call(together)) is not None:
        method = replace(method, splits=call.terms.shape[:1] == (len(places),))
    if None in tried.values() and method.reduction.is_additive:
        # Smaller batches would be skipped more often, and not at random.
        is_exact = method.splits and together.is_plain
        reduction = method.reduction if is_exact else Reduction.POOLED
        method = replace(method, reduction=reduction, least_batches=1)
    results = [*tried.values(), together if method.reduction.is_additive else None]
    calls = [call for result in results if result for call in result.calls if not call.is_reduced]
    if not all(call.counted.all() for call in calls):
        method = replace(method, watch=Watch.MASKS)
    task, outputs = task_of(evidence, method)
    if task not in (Task.TOKENS, Task.OTHER) and _may_merge(method, evidence):
        method = replace(method, watch=Watch.RESULT)
    return replace(method, task=task, outputs=outputs)


def _may_merge(method: LossMethod, evidence: Evidence) -> bool:
    """Whether the step is one loss function, on so few numbers that calling it again is cheap."""
    together = evidence.together
    return (
        together.is_plain
        and method.splits
        and method.reduction.is_additive
        and method.needs is Needs.NOTHING
        and together.calls[0].arguments["input"].numel() <= _FEW_OUTPUTS * evidence.size
    )


def _singles(
    step: Step, sample: Sample, watch: Callable[[], _Inspection | None], size: int
) -> tuple[int, dict[int, StepResult | None]]:
    """The least size of a batch that the step takes, and its results on single examples in it."""
    wanted = min(size, _EXAMPLES)
    for copies in sorted({1, min(2, size), size}):
        tried: dict[int, StepResult | None] = {}
        try:
            for place in islice(_spread(len(sample), wanted), 4 * wanted):
                tried[place] = step(sample.batch([place] * copies), watch())
                if sum(map(_is_finite, tried.values())) == wanted:
                    break
        except StepError:
            continue
        if copies > 1 or any(map(_is_finite, tried.values())):
            return copies, tried
    return min(2, size), {}


def _relate(method: LossMethod, evidence: Evidence, rounding: float) -> LossMethod:
    """Which reduction of the single examples' losses gives the batch's."""
    together, size, copies = evidence.together, evidence.size, evidence.copies
    weighted = replace(method, reduction=Reduction.WEIGHTED_MEAN)
    columns = (
        torch.stack([weighted.columns(one, 1)[:, 0] for one in evidence.singles]).cpu().double()
    )
    alone, weights = columns[:, 0], columns[:, 2]
    total, scale = float(together.loss.mean()), float(alone.abs().max())
    errors = {
        Reduction.WEIGHTED_MEAN: abs(total - float(alone @ weights / weights.sum())),
        Reduction.MEAN: abs(total - float(alone.mean())),
        Reduction.SUM: abs(total - float(alone.sum()) / copies) / size,
    }
    reduction = Reduction.WEIGHTED_MEAN
    if errors[Reduction.SUM] * size < errors[Reduction.MEAN] and size > 1:
        reduction = Reduction.SUM
    elif evidence.is_random:
        # A detector's counts of boxes belong to one of its losses, and change with the model.
        reduction = Reduction.MEAN if len(together.calls) > 1 else reduction
    elif not errors[reduction] <= 4 * errors[Reduction.MEAN] + 1e-6 * scale:
        reduction = Reduction.MEAN
    splits = _splits(method, evidence, rounding)
    is_exact, is_flat = splits and together.is_plain, bool(alone.min() == alone.max())
    if is_exact:  # Its terms are the examples' losses, even if padding makes them differ alone.
        is_summed = together.calls[0].arguments.get("reduction") == "sum"
        reduction = Reduction.SUM if is_summed and size > 1 else Reduction.WEIGHTED_MEAN
    elif errors[reduction] > rounding * scale and (is_flat or not evidence.is_random):
        slack = _COARSE_ROUNDING * scale
        is_alike = float(alone.min()) - slack <= total <= float(alone.max()) + slack
        reduction = Reduction.POOLED if is_alike else Reduction.BATCH
    least = _LEAST_BATCHES if reduction.is_additive and not is_exact else 1
    return replace(method, reduction=reduction, splits=splits, least_batches=least)


def _splits(method: LossMethod, evidence: Evidence, rounding: float) -> bool:
    """Whether the main call's terms in the batch are those of its examples, one after another."""
    call, size = method.main_call(evidence.together), evidence.size
    if call is None or not divides(call, size):
        return False
    if size == 1:
        return True
    calls = [single.calls[method.main or 0] for single in evidence.singles]
    targets = _target_sums(call, size)
    theirs = torch.cat([_target_sums(own, 1) for own in calls]) / evidence.copies
    if not _is_close(theirs, theirs[:1]) and _is_close(targets.sort().values, theirs.sort().values):
        return _is_close(targets, theirs)  # A collate function may sort its examples.
    alone = torch.stack([own.terms.where(own.counted, 0.0).sum() for own in calls])
    alone /= evidence.copies
    error = float((by_group(call.terms.where(call.counted, 0.0), size) - alone).abs().max())
    # At the start all losses are nearly equal, so judge the match by their spread: terms in
    # time-major order would pass any test of size.
    if error < 0.05 * float(alone.std()):
        return True
    is_close = error <= rounding * float(alone.abs().max())
    is_alike = evidence.is_random and alone.min() < alone.max()
    return len(call.terms) == size and bool(is_alike or is_close)


def _target_sums(call: LossCall, groups: int) -> Tensor:
    targets: Tensor = call.arguments["target"].detach()
    if targets.shape == call.counted.shape:
        targets = targets.where(call.counted, 0)
    elif call.function in MULTI_CLASS and targets.ndim > 1:
        targets = targets.argmax(1)
    if targets.numel() % groups:
        return torch.full((groups,), math.nan)
    return by_group(targets.float(), groups).cpu()


def _is_close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, atol=1e-5)


def _spread(count: int, size: int) -> list[int]:
    """All places, in an order in which each `size` of them come from all over the sample."""
    return sorted(range(count), key=lambda place: place % max(count // size, 1))


def _is_finite(result: StepResult | None) -> bool:
    return result is not None and bool(result.loss.isfinite().all())
