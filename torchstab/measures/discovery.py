"""Finding out before training how a step's loss can be taken, from a few examples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice, product

import torch
from torch import Tensor

from torchstab.measures.flow import DataFlow
from torchstab.measures.loss_capture import MULTI_CLASS, LossCall, StepResult, Watch
from torchstab.measures.method import LossMethod, Reduction, WrittenMean, by_group, divides
from torchstab.measures.recording import fields_of
from torchstab.measures.step import Step, StepError

TRIAL_EXAMPLES = 8
_LEAST_BATCHES = 10
_LARGE_BATCH, _LARGE_BATCH_BYTES = 1024, 2**24
_ROUNDING, _COARSE_ROUNDING = 1e-4, 2e-2
"""Half precision, and the TF32 of GPUs, round differently for each size of batch."""


@dataclass
class _Trial:
    """The step's results on a batch of `size` examples, and on each of them alone."""

    together: StepResult
    size: int
    singles: Sequence[StepResult]


def discover(step: Step) -> tuple[Step, Sequence[int]]:
    """The step with its method, and the few examples that showed it, alone and in one batch."""
    # The step is first tried unwatched, so that it is never blamed for what watching breaks.
    rows, result = _working_batch(step)
    if result.loss.numel() not in (1, len(rows)) and not step.sample.data.items_are_batches:
        raise StepError(f"it has shape {tuple(result.loss.shape)} for {len(rows)} examples")
    try:
        method, rows = _compare(step.changed(watch=Watch.EVERYTHING), rows)
    except StepError:
        method, rows = _compare(step, rows)
    if result.loss.numel() == len(rows) > 1:
        method = replace(method, reduction=Reduction.NONE, least_batches=1)
    return replace(step, method=method), rows


def largest_batch(step: Step, rows: Sequence[int]) -> int:
    """How many examples to score at once. For a small model, calls cost more than arithmetic.

    It is more than in training only if that takes little memory, pads no example, and is seen to
    give the same loss.
    """
    method = step.method
    if not method.tells_examples_apart or method.is_random or len(set(rows)) < 4:
        return 0
    step, flow = step.changed(watch=Watch.NOTHING), DataFlow()
    with suppress(StepError):
        alone = [fields_of(step.batch([row] * method.copies)).values() for row in rows]
        with flow:
            few = step.run(step.batch(rows))
        repeats = min(_LARGE_BATCH_BYTES // max(flow.bytes_written, 1), _LARGE_BATCH // len(rows))
        is_padded = len({tuple(tensor.shape for tensor in own) for own in alone}) > 1
        if few is None or is_padded or repeats * len(rows) <= step.sample.batch_size:
            return 0
        many = step.run(step.batch(sorted([*rows] * repeats), seed=0))
        expected = few.loss.mean() * (repeats if method.reduction is Reduction.SUM else 1)
        if many is not None and many.loss.mean().isclose(expected, rtol=_COARSE_ROUNDING / 10):
            return repeats * len(rows)
    return 0


def _working_batch(step: Step) -> tuple[Sequence[int], StepResult]:
    """A batch with a loss: a small one if possible, else one of the size that training uses."""
    problem = StepError("it returns None or NaN for every batch that was tried")
    examples, limit = len(step.sample), step.sample.batch_size
    masked = None  # A loss of 0 may only mean that all its examples are masked.
    for length in dict.fromkeys([min(examples, limit, TRIAL_EXAMPLES), limit]):
        count = max(examples // length, 1)
        for start in range(min(count, 2 * TRIAL_EXAMPLES)):
            rows = [(start + count * i) % examples for i in range(length)]
            try:
                result = step.run(step.batch(rows))
            except StepError as error:
                problem = error
                break
            if result is not None and result.loss.isfinite().any():
                if result.loss.any():
                    return rows, result
                masked = masked or (rows, result)
        if masked is not None:
            return masked
    raise problem


def _compare(step: Step, batch: Sequence[int]) -> tuple[LossMethod, Sequence[int]]:
    size = len(batch)
    copies, tried = _singles(step, batch)
    alone = {row: result for row, result in tried.items() if result and _is_finite(result)}
    rows: Sequence[int] = list(islice(cycle(alone), size))
    together = step.run(step.batch(rows)) if len(alone) > 1 or len(alone) == size else None
    if together is None or not _is_finite(together):
        rows = batch
        together = step.run(step.batch(batch)) or StepResult(torch.tensor(math.nan))
    again = step.run(step.batch(rows, seed=rows[0] + 1))
    is_random = again is None or not torch.allclose(again.loss, together.loss, 1e-6, 0, True)
    trial = _Trial(together, size, list(islice(cycle(alone.values()), size)))
    method = replace(step.method, copies=copies, is_random=is_random, main=_main_call(trial))
    if rows is not batch:
        method = _relate(method, trial)
    elif (call := method.main_call(together)) is not None:
        method = replace(method, splits=call.terms.shape[:1] == (size,))
    if None in tried.values() and method.reduction.is_additive:
        # Smaller batches would be skipped more often, and not at random.
        is_exact = method.splits and together.is_plain
        reduction = method.reduction if is_exact else Reduction.POOLED
        method = replace(method, reduction=reduction, least_batches=1)
    results = [*tried.values(), together if method.reduction.is_additive else None]
    calls = [call for result in results if result for call in result.calls if not call.is_reduced]
    if method.watch is Watch.EVERYTHING:
        has_masks = not all(call.counted.all() for call in calls)
        method = replace(method, watch=Watch.MASKS if has_masks else Watch.CALLS)
    return method, rows


def _singles(step: Step, batch: Sequence[int]) -> tuple[int, dict[int, StepResult | None]]:
    """The least size of a batch that the step takes, and its results on single examples in it."""
    size, wanted = len(batch), min(len(batch), TRIAL_EXAMPLES)
    count = len(step.sample)  # Each `wanted` rows in this order come from all over the sample.
    spread = sorted(range(count), key=lambda row: row % max(count // wanted, 1))
    rows = dict.fromkeys([*batch[:wanted], *spread])
    for copies in sorted({1, min(2, size), size}):
        tried: dict[int, StepResult | None] = {}
        try:
            for row in islice(rows, 4 * wanted):
                tried[row] = step.run(step.batch([row] * copies))
                if sum(map(_is_finite, tried.values())) == wanted:
                    break
        except StepError:
            continue
        if any(tried.values()) if copies > 1 else any(map(_is_finite, tried.values())):
            return copies, tried
    return min(2, size), {}


def _main_call(trial: _Trial) -> int | None:
    """The number of the call that the loss is mostly about, if the calls are always the same."""
    calls = trial.together.calls
    functions = [call.function for call in calls]
    if not calls or any([c.function for c in s.calls] != functions for s in trial.singles):
        return None
    sizes = [float(call.parts.nansum().abs()) for call in calls]
    classifying = [number for number, call in enumerate(calls) if call.is_classifying]
    if classifying and sum(sizes[number] for number in classifying) >= sum(sizes) / 4:
        # Heads on the same targets start with the same loss, so their factors decide.
        return max(classifying, key=lambda number: round(calls[number].factor, 3))
    return sizes.index(max(sizes))


def _relate(method: LossMethod, trial: _Trial) -> LossMethod:
    """Which reduction of the single examples' losses gives the batch's."""
    together, size, copies = trial.together, trial.size, method.copies
    rounding = _ROUNDING if together.is_precise else _COARSE_ROUNDING
    weighted = replace(method, reduction=Reduction.WEIGHTED_MEAN)
    columns = torch.stack([weighted.columns(one, 1)[:, 0] for one in trial.singles]).cpu().double()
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
    elif method.is_random:
        # A detector's counts of boxes belong to one of its losses, and change with the model.
        reduction = Reduction.MEAN if len(together.calls) > 1 else reduction
    elif not errors[reduction] <= 4 * errors[Reduction.MEAN] + 1e-6 * scale:
        reduction = Reduction.MEAN
    splits = _splits(method, trial, rounding)
    is_exact, is_flat = splits and together.is_plain, bool(alone.min() == alone.max())
    if is_exact:  # Its terms are the examples' losses, even if padding makes them differ alone.
        is_summed = together.calls[0].arguments.get("reduction") == "sum"
        reduction = Reduction.SUM if is_summed and size > 1 else Reduction.WEIGHTED_MEAN
    elif errors[reduction] > rounding * scale and (is_flat or not method.is_random):
        slack = _COARSE_ROUNDING * scale
        is_alike = float(alone.min()) - slack <= total <= float(alone.max()) + slack
        reduction = Reduction.POOLED if is_alike else Reduction.BATCH
    may_be_written = not is_exact and reduction is not Reduction.SUM and size > 2
    if may_be_written and (written := _written(trial, alone)):
        return replace(weighted, splits=splits, written=written)
    least = _LEAST_BATCHES if reduction.is_additive and not is_exact else 1
    return replace(method, reduction=reduction, splits=splits, least_batches=least)


def _written(trial: _Trial, alone: Tensor) -> WrittenMean | None:
    """Among the sums that the step takes, the one whose terms match the losses `alone`."""
    together, places = trial.together, range(len(trial.together.totals))
    divisor = float(together.divisor or math.nan)
    weights = [p for p in places if math.isclose(together.totals[p].sum(), divisor, rel_tol=1e-4)]
    for pair in product(reversed(places), [*weights, None]):
        if (found := WrittenMean(*pair).split(together, trial.size)) is None:
            continue
        parts, shares = (column.cpu().double() for column in found)
        factor = float(together.loss.mean() / parts.sum())
        own = factor * parts * shares.sum() / shares
        if (own - alone).abs().max() < 0.05 * alone.std().clamp(max=alone.abs().max()):
            return WrittenMean(*pair, factor)
    return None


def _splits(method: LossMethod, trial: _Trial, rounding: float) -> bool:
    """Whether the main call's terms in the batch are those of its examples, one after another."""
    call, size = method.main_call(trial.together), trial.size
    if call is None or not divides(call, size):
        return False
    if size == 1:
        return True
    calls = [single.calls[method.main or 0] for single in trial.singles]
    targets = _target_sums(call, size)
    theirs = torch.cat([_target_sums(own, 1) for own in calls]) / method.copies
    if not _is_close(theirs, theirs[:1]) and _is_close(targets.sort().values, theirs.sort().values):
        return _is_close(targets, theirs)  # A collate function may sort its examples.
    alone = torch.stack([own.terms.where(own.counted, 0.0).sum() for own in calls])
    alone /= method.copies
    error = float((by_group(call.terms.where(call.counted, 0.0), size) - alone).abs().max())
    # At the start all losses are nearly equal, so judge the match by their spread: terms in
    # time-major order would pass any test of size.
    if error < 0.05 * float(alone.std()):
        return True
    is_close = error <= rounding * float(alone.abs().max())
    is_alike = method.is_random and alone.min() < alone.max()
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


def _is_finite(result: StepResult | None) -> bool:
    return result is not None and bool(result.loss.isfinite().all())
