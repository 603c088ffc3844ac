"""One pass of a model over a sample, from fixed batches to a table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchstab.data.samples import Sample
from torchstab.isolation.weights import is_finite
from torchstab.measures.merging import MergedCalls
from torchstab.measures.method import LossMethod, Outputs, Reduction, Watch
from torchstab.measures.outputs import OutputCollector
from torchstab.measures.step import StepResult, run_step
from torchstab.measures.table import Detail, LossTable, Task

_ROUNDING = 1e-5


def batch_limit(sample: Sample) -> int:
    """The most examples that may be in a batch: as many as in training."""
    return 1 if sample.data.items_are_batches else sample.data.batch_size


def fixed_batches(sample: Sample, method: LossMethod) -> list[list[int]]:
    """Batches that are the same every time, and as even as the step allows."""
    size, limit = len(sample), batch_limit(sample)
    order = np.arange(size)
    # Data sets are often sorted by class, and a loss over a batch must meet the mix of training.
    if sample.data.draws.is_shuffled:
        np.random.default_rng(0).shuffle(order)
    if method.copies == limit:
        runs = np.split(order, range(limit, size, limit))
    else:
        runs = np.array_split(order, max(-(-size // limit), min(method.least_batches, size)))
    return [sorted(run.tolist()) for run in runs]


@dataclass
class _Batch:
    places: Sequence[int]
    columns: Tensor
    is_split: bool


class Pass:
    """Takes one model's losses on one sample.

    Args:
        model: The throw-away copy.
        prepare: Takes a batch from the loader to where the step expects it.
        loss: The step, or None to take only outputs.
        method: How the loss is taken.
        sample: The examples.
        detail: What is wanted.
        among: The examples of the whole table.
        advance: Is told how many more examples are done.
    """

    def __init__(
        self,
        model: nn.Module,
        prepare: Callable[[Any], Any],
        loss: Callable[[Any], Any] | None,
        method: LossMethod,
        sample: Sample,
        detail: Detail,
        among: int,
        advance: Callable[[int], object],
    ) -> None:
        self._model, self._prepare, self._loss = model, prepare, loss
        self._method, self._sample, self._advance = method, sample, advance
        if not method.task.is_classifier:
            detail &= ~Detail.CLASSES
        if method.reduction is Reduction.BATCH:
            detail &= ~Detail.OWN_LOSSES
        self._detail = detail
        self._outputs = OutputCollector(method, detail, len(sample), among)
        self._batches: dict[int, _Batch] = {}
        self._taken = 0

    def table(self) -> LossTable:
        """Run the pass."""
        method, size = self._method, len(self._sample)
        needs_own = Detail.OWN_LOSSES in self._detail
        is_told_apart = method.reduction is Reduction.NONE or (
            method.splits and method.reduction.is_additive
        )
        if needs_own and not is_told_apart:
            runs = [[place] for place in range(size)]
        else:
            runs = fixed_batches(self._sample, method)
        self._take_all(runs)
        columns, numbers, is_own = self._gathered()
        if again := self._to_repeat(columns, numbers, needs_own and not is_own):
            for number in again:
                self._outputs.discard(number)
                for place in self._batches.pop(number).places:
                    self._take([place])
            columns, numbers, is_own = self._gathered()
        losses, weights, counts = columns
        counts_in = (weights > 0) & ~losses.isnan() if self._loss else weights > 0
        return LossTable(
            self._sample.keys,
            torch.zeros(size, dtype=torch.long),
            torch.arange(size),
            losses.where(counts_in, math.nan),
            weights.where(counts_in, 0.0),
            counts.where(counts_in, 0.0),
            method.task,
            None if is_own else numbers.unique(return_inverse=True)[1],
            **self._outputs.columns(),
        )

    def _take_all(self, runs: Sequence[Sequence[int]]) -> None:
        method, loss, merged = self._method, self._loss, MergedCalls()
        merges = method.watch is Watch.RESULT
        for places in runs:
            if merges and loss is not None and len(places) >= max(method.copies, 2):
                # The step may have changed since it was first tried.
                merges = merged.add(loss, self._prepare(self._sample.batch(places)), places)
                if not merges:
                    self._take(places)
            else:
                self._take(places)
            if merged.is_full or places is runs[-1]:
                for joined, result in merged.results():
                    self._keep(joined, joined, result)
            self._advance(len(places))

    def _take(self, places: Sequence[int]) -> None:
        method = self._method
        if 1 < len(places) < method.copies and method.reduction.is_additive:
            for place in places:
                self._take([place])
            return
        members, result = self._filled(places), None
        if self._loss is not None:
            batch = self._prepare(self._sample.batch(members))
            result = run_step(self._loss, batch, method.needs, method.watch.capture())
        self._keep(places, members, result)

    def _keep(
        self, places: Sequence[int], members: Sequence[int], result: StepResult | None
    ) -> None:
        method, size = self._method, len(members)
        number, self._taken = self._taken, self._taken + 1
        if result is None:
            columns = torch.tensor([math.nan, 0, *[self._loss is None] * 2])[:, None]
            self._batches[number] = _Batch(places, columns.expand(4, len(places)), True)
        else:
            is_split = method.can_split(result, size)
            columns = method.columns(result, size)[:, : len(places)]
            if size > len(places) and method.reduction is Reduction.SUM:
                columns[0] /= size
            self._batches[number] = _Batch(places, columns, is_split)
        if not self._detail & (Detail.CLASSES | Detail.OUTPUTS):
            return
        if method.outputs is Outputs.FORWARD:
            self._forward(number, places, members)
        elif result is not None and (call := method.main_call(result)) is not None:
            self._outputs.add_call(number, places, call, size, is_split)

    def _filled(self, places: Sequence[int]) -> list[int]:
        """`places`, made up to the least size that the step takes."""
        least, others = self._method.copies, range(len(self._sample))
        if len(places) >= least:
            return list(places)
        if len(places) == 1 and self._method.reduction is not Reduction.BATCH:
            return list(places) * least
        filler = (place for place in others if place not in places)
        return list(islice(chain(places, filler, cycle(others)), least))

    def _forward(self, number: int, places: Sequence[int], members: Sequence[int]) -> None:
        inputs, targets = self._prepare(self._sample.batch(members))
        with torch.no_grad():
            outputs = self._model(inputs)
        columns = [outputs[0] if isinstance(outputs, tuple) else outputs, targets]
        columns = [torch.atleast_1d(column.detach()) for column in columns]
        self._outputs.add(number, places, columns, len(members), len(targets) == len(members))

    def _gathered(self) -> tuple[Tensor, Tensor, bool]:
        """Each example's loss, weight and count; its batch; and whether the losses are its own."""
        batches = self._batches.values()
        parts = [batch.columns for batch in batches]
        device = next((part.device for part in parts if not part.is_cpu), "cpu")
        order = torch.from_numpy(np.concatenate([batch.places for batch in batches]).argsort())
        sizes = torch.tensor([len(batch.places) for batch in batches])
        numbers = torch.tensor(list(self._batches)).repeat_interleave(sizes)[order]
        columns = torch.cat([part.to(device) for part in parts], 1).cpu().double()[:, order]
        losses, is_own = _losses(self._method.reduction, columns, numbers)
        return torch.cat([losses[None], columns[2:]]), numbers, is_own or self._loss is None

    def _to_repeat(self, columns: Tensor, numbers: Tensor, lacks_own: bool) -> list[int]:
        """The batches whose examples must be taken one by one."""
        method = self._method
        if self._loss is None or method.reduction is Reduction.BATCH:
            return []
        several = {n: batch for n, batch in self._batches.items() if len(batch.places) > 1}
        # One example's NaN spoils the rest of its batch.
        spoilt = set(numbers[columns[0].isnan() & (columns[1] > 0)].tolist())
        if method.reduction is Reduction.NONE or (spoilt and not is_finite(self._model)):
            spoilt = set()
        needs_rows = method.task not in (Task.TOKENS, Task.OTHER, Task.REGRESSION) and bool(
            self._detail & (Detail.CLASSES | Detail.OUTPUTS)
        )
        return [
            number
            for number, batch in several.items()
            if number in spoilt
            or (lacks_own and columns[1, batch.places].any())
            or (needs_rows and not batch.is_split)
        ]


def _losses(reduction: Reduction, columns: Tensor, numbers: Tensor) -> tuple[Tensor, bool]:
    """Each example's loss, and whether it is its own and not just its batch's mean."""
    whole, parts, weights, _ = columns
    if reduction is Reduction.NONE:
        return parts, True

    def in_batch(values: Tensor) -> Tensor:
        return numbers.bincount(values)[numbers]

    sizes = in_batch(torch.ones_like(whole))
    means = whole / in_batch(weights) if reduction is Reduction.SUM else whole
    shared = (sizes > 1) & (weights > 0) & whole.isfinite()
    if not shared.any():
        return means, not (whole.isinf() & (sizes > 1)).any()
    if not reduction.is_additive:
        return means, False
    # What the loss functions' terms leave unexplained is each example's too if it is the same in
    # every batch, as a penalty on the weights is.
    rest = whole - in_batch(parts)
    rest = rest.where(rest.abs() > _ROUNDING * whole.abs(), 0.0)
    seen = rest[shared]
    is_constant = len(numbers[shared].unique()) > 1 and bool(parts[shared].any())
    is_constant &= bool(seen.max() - seen.min() <= _ROUNDING * whole[shared].abs().max())
    if seen.any() and (reduction is Reduction.SUM or not is_constant):
        return means, False
    scale = {Reduction.SUM: 1.0, Reduction.MEAN: sizes}.get(reduction, in_batch(weights) / weights)
    return (parts * scale + rest).where(shared, means), True
