"""Taking the user's own loss on fixed examples, without changing the model that is measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torchstab.data.samples import Sample
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.isolation.randomness import RandomStreams
from torchstab.measures.loss_capture import LossCall, LossCapture

_CALIBRATION_EXAMPLES = 8
_MIN_BATCHES = 10


@dataclass
class Scorer:
    """A throw-away copy of a model in eval mode, and the way to its loss."""

    model: nn.Module
    prepare: Callable[[Any], Any]
    """Takes a batch from the loader to where the step expects it."""
    loss: Callable[[Any], Any]
    """A prepared batch's loss: one number, or one for each example."""
    release: Callable[[], None] = lambda: None
    """Frees the copy."""


@dataclass
class Losses:
    """The losses of a sample's examples, in its order."""

    values: Tensor
    weights: Tensor
    """The sample's loss is `values.sum() / weights.sum()`. Only class weights make these not 1."""
    batches: Tensor | None = None
    """Where each value is only its batch's mean: which batch each example was in."""
    outputs: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Predictions and targets, by batch, if they were asked for."""

    @property
    def mean(self) -> float:
        """The loss of the whole sample."""
        return float(self.values.sum() / self.weights.sum())


class LossMeter:
    """Finds out before training how the loss can be taken, and then takes it.

    Args:
        scorer: Makes a `Scorer` for a model.
        streams: The random streams that the model draws from.

    Attributes:
        problem: Why there are no losses, if so, as the end of a sentence.
        sums: Whether a batch's loss is the sum of its examples' losses, and not their mean.
    """

    def __init__(self, scorer: Any, streams: RandomStreams | None = None) -> None:
        @contextmanager
        def seeded(model: nn.Module, seed: int) -> Iterator[Scorer]:
            assert streams is not None
            with streams.preserved(seed=seed):
                made = scorer(model)
                try:
                    yield made
                finally:
                    made.release()

        self._scorer = scorer if streams is None else seeded
        self.problem: str | None = None
        self._captures = self.sums = self._needs_grad = self._is_vector = False
        self._target_first = False
        self._copies = 1  # Of an example, in the batch that gives its own loss.

    def calibrate(self, model: nn.Module, sample: Sample) -> None:
        """Compare a few examples' losses, taken alone and in one batch."""
        first_error: Exception | None = None
        # A step may take gradients (physics losses), or squeeze a batch of one out of shape.
        for self._needs_grad, self._copies in ((False, 1), (False, 2), (True, 1), (True, 2)):
            try:
                with self._session(model) as scorer:
                    self.problem = self._compare(scorer, sample)
                return
            except UnsupportedSetupError as error:
                self.problem = str(error)
                return
            except Exception as error:
                first_error = first_error or error
        assert first_error is not None
        self.problem = f"in eval mode it fails with {describe(first_error)}"

    def measure(
        self, model: nn.Module, *samples: Sample, each: bool = True, outputs: bool = False
    ) -> list[Losses]:
        """Take the losses of `samples`, with the same random draws for every model.

        Args:
            model: It is copied, and the copy evaluated.
            samples: The examples.
            each: Whether every example's own loss is needed, or only the mean.
            outputs: Whether to keep predictions and targets.
        """
        with self._session(model) as scorer:
            return [self._measure(scorer, sample, each, outputs) for sample in samples]

    def outputs(self, model: nn.Module, sample: Sample) -> list[tuple[Tensor, Tensor]]:
        """Predictions and targets from `forward` alone, for a model that gives no loss."""
        with self._session(model) as scorer:
            batches = sample.batches(_batch_size(sample))
            return [_forward(scorer, scorer.prepare(batch)) for _, batch in batches]

    def differentiable(
        self, model: nn.Module, sample: Sample
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Yield each example's loss with its graph, and the parameters of the copy that gave it."""
        with self._session(model) as scorer, torch.enable_grad():
            parameters: list[Tensor] = [p for p in scorer.model.parameters() if p.requires_grad]
            for place in range(len(sample)):
                yield self._alone(scorer, sample, place), parameters
            values = [parameter.detach().clone() for parameter in parameters]
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value  # The session's end has freed the copy.

    @contextmanager
    def _session(self, model: nn.Module, seed: int = 0) -> Iterator[Scorer]:
        with (
            torch.set_grad_enabled(self._needs_grad),
            # New shapes would make the user's compiled code recompile, and change its results.
            torch.compiler.set_stance("force_eager"),
            self._scorer(model, seed) as scorer,
        ):
            yield scorer

    def _alone(self, scorer: Scorer, sample: Sample, place: int) -> Tensor:
        loss = _loss(scorer, scorer.prepare(sample.batch([place] * self._copies))).mean()
        return loss / self._copies if self.sums else loss

    def _compare(self, scorer: Scorer, sample: Sample) -> str | None:
        self.sums = False
        size = min(len(sample), _CALIBRATION_EXAMPLES)
        if sample.data.items_are_batches or size == 1:
            self._alone(scorer, sample, 0)
            return None
        together, call = _capture(scorer, scorer.prepare(sample.batch(range(size))))
        self._is_vector = together.numel() > 1
        if self._is_vector:
            fits = together.numel() == size
            return None if fits else f"it has shape {tuple(together.shape)} for {size} examples"
        alone = torch.stack([self._alone(scorer, sample, i) for i in range(size)]).detach().double()
        again, _ = _capture(scorer, scorer.prepare(sample.read(range(size), seed=1)))
        total, is_random = float(together), not torch.equal(together, again)
        if not math.isfinite(total + float(alone.sum())):
            return "it is not finite on single examples"
        as_mean, as_sum = float(alone.mean()), float(alone.sum()) / self._copies
        self.sums = abs(total - as_sum) < abs(total - as_mean) and (
            is_random or math.isclose(total, as_sum, rel_tol=0.02)
        )
        alone = alone / self._copies if self.sums else alone
        mean = total / size if self.sums else total
        slack = 0.02 * float(alone.abs().max())
        # Class weights and padding make the batch's loss a weighted mean, still inside this range.
        in_range = float(alone.min()) - slack <= mean <= float(alone.max()) + slack
        if not in_range and (not is_random or bool(alone.min() == alone.max())):
            return (
                "it depends on the other examples of a batch, as a contrastive loss does, so one "
                "example has no loss of its own"
            )
        split = call and call.per_example(together, size)
        if call and split:
            # At the start all losses are nearly equal, so judge the match by their spread: terms
            # in time-major order would pass any test of size.
            error, spread = float((split[0] - alone).abs().max()), float(alone.std())
            one_each = call.terms.shape == (size,) or (len(call.terms) == size and is_random)
            self._captures = error < 0.05 * spread or (
                one_each and (is_random or call.is_weighted or error <= slack)
            )
        if call and call.is_symmetric:
            with torch.enable_grad():
                _, call = _capture(scorer, scorer.prepare(sample.batch(range(size))))
            self._target_first = call is not None and call.has_target_first
        return None

    def _batch_limit(self, sample: Sample, each: bool) -> int:
        if self._captures or self._is_vector:
            return _batch_size(sample)
        # The spread of batch means gives a standard error only if there are enough batches. But a
        # step that fails on one example needs a limit of 3, which leaves no example on its own.
        smallest = 1 if self._copies == 1 else 3
        return 1 if each else min(_batch_size(sample), max(len(sample) // _MIN_BATCHES, smallest))

    def _measure(self, scorer: Scorer, sample: Sample, each: bool, outputs: bool) -> Losses:
        parts: list[tuple[Tensor, float]] = []
        predictions = []
        averaged = False
        for size, batch in sample.batches(self._batch_limit(sample, each)):
            if size < self._copies:
                place = sum(len(part) for part, _ in parts)
                parts.append((self._alone(scorer, sample, place).detach().view(1), 1.0))
                continue
            batch = scorer.prepare(batch)
            if self._captures or outputs:
                loss, call = _capture(scorer, batch)
            else:
                loss, call = _loss(scorer, batch).detach(), None
            split = call.per_example(loss, size) if call and self._captures else None
            if self._is_vector:
                split = (loss.reshape(size), 1.0)
            elif split is None and each and size > 1:  # The step has changed since calibration.
                self._captures = False
                return self._measure(scorer, sample, each, outputs)
            elif split is None:
                averaged |= size > 1
                split = ((loss.mean() / (size if self.sums else 1)).expand(size), 1.0)
            parts.append(split)
            if outputs:
                predictions.append(
                    _pair(call, self._target_first) if call else _forward(scorer, batch)
                )
        sizes = torch.tensor([len(values) for values, _ in parts])
        weights = torch.tensor([weight for _, weight in parts], dtype=torch.float64)
        return Losses(
            torch.cat([values.to(parts[0][0].dtype) for values, _ in parts]).cpu().double(),
            weights.repeat_interleave(sizes),
            torch.repeat_interleave(sizes) if averaged else None,
            predictions,
        )


def _batch_size(sample: Sample) -> int:
    # Without gradients twice the training batch fits in memory, but past 64 it outgrows the cache.
    size = sample.data.batch_size
    return 1 if sample.data.items_are_batches else max(size, min(2 * size, 64), 4)


def _loss(scorer: Scorer, batch: Any) -> Tensor:
    output = scorer.loss(batch)
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor):
        raise TypeError(f"it returned {type(output).__name__}, not a loss")
    return loss


def _capture(scorer: Scorer, batch: Any) -> tuple[Tensor, LossCall | None]:
    with LossCapture() as capture:
        loss = _loss(scorer, batch)
    return loss.detach(), capture.calls[0] if len(capture.calls) == 1 else None


def _pair(call: LossCall, target_first: bool) -> tuple[Tensor, Tensor]:
    predictions, targets = call.predictions_and_targets[:: -1 if target_first else 1]
    return predictions.detach().cpu(), targets.detach().cpu()


def _forward(scorer: Scorer, batch: Any) -> tuple[Tensor, Tensor]:
    inputs, targets = batch
    return scorer.model(inputs).detach().cpu(), targets.cpu()
