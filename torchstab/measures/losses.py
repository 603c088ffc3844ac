"""Taking the user's own loss on fixed examples, without changing the model that is measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchstab.answers.task import Task
from torchstab.data.fetching import progress
from torchstab.data.samples import Sample
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.measures.discovery import TRIAL_EXAMPLES, discover, largest_batch
from torchstab.measures.method import LossMethod, Needs, Reduction
from torchstab.measures.passes import Masks, Pass
from torchstab.measures.readout import OutdatedReadoutError, Readout
from torchstab.measures.readout_search import NoPredictionError, PredictError, find_readout
from torchstab.measures.recording import TARGET, Origin
from torchstab.measures.step import Scorer, Step, StepError, enable_training_outputs, loss_in
from torchstab.measures.table import Detail, LossTable
from torchstab.measures.traced import TracedBatch
from torchstab.shadows.processes import Processes

__all__ = ["LossMeter", "Scorer"]

NOT_THE_MODELS_OUTPUT = (
    "The step computes more on the model's output before the loss. So a calibration must be given "
    "the loss function's input, and not that output. To choose what it takes, pass predict=."
)
_NOT_THE_LOSS = "your loss is not at fault: torchstab failed to copy the model or read the examples"
_NOT_FOUND = "no one output of the model is trained towards a label. If one is, pass predict="
_LARGE_BUFFER = 2**16
_MIXUP_TRIES = 32
"""Mixup may be applied to only some batches."""

Adjust = Callable[[nn.Module], None]
Scorers = Callable[[nn.Module, int], AbstractContextManager[Scorer]]
"""Opens a `Scorer` for a model. Inside, the random streams start from the given seed."""


class LossMeter:
    """Finds out before training how the loss can be taken, and then takes it.

    Args:
        scorer: Opens a `Scorer` for a model.
        processes: Those of a distributed run, which may share the work.

    Attributes:
        method: How the loss is taken.
        readout: Where the predictions and the labels are, if they were found.
        problem: Why there is no loss at all, if so, as the end of a sentence.
        least_loss: The least loss of a single example that it has met.
        has_read_predictions: Whether any table was to hold them, and so `observations` matter.
    """

    def __init__(self, scorer: Scorers, processes: Processes | None = None) -> None:
        self._scorer = scorer
        self.processes = processes or Processes()
        self.method = LossMethod()
        self.readout: Readout | None = None
        self.problem: str | None = None
        self.least_loss = math.inf
        self.has_read_predictions = False
        self._no_prediction = _NOT_FOUND
        self._inputs_note: str | None = None
        self._masks: WeakKeyDictionary[Sample, Masks] = WeakKeyDictionary()

    @property
    def per_example_problem(self) -> str | None:
        """Why an example has no loss of its own, if so, as the end of a sentence."""
        if self.problem is None and self.method.reduction is Reduction.BATCH:
            return (
                "it depends on the other examples of a batch, as a contrastive loss does, so one "
                "example has no loss of its own"
            )
        return self.problem

    @property
    def task(self) -> Task:
        """The kind of model."""
        return self.readout.task if self.readout else Task.OTHER

    @property
    def observations(self) -> list[str]:
        """Sentences for the summary: what is scored, and against what."""
        if self.readout is None or self.task is Task.OTHER:
            found = [f"No accuracy or predictions are given, since {self._no_prediction}."]
        else:
            found = [self.readout.describe()]
            # A language model's logits are only shifted on their way to the loss.
            if self.readout.prediction.place.origin is Origin.LOSS and self.task is not Task.TOKENS:
                found.append(NOT_THE_MODELS_OUTPUT)
        return found if self._inputs_note is None else [*found, self._inputs_note]

    @property
    def sums(self) -> bool:
        """Whether a batch's loss is the sum of its examples' losses, and not their mean."""
        return self.method.reduction is Reduction.SUM

    def explain(self, advice: str) -> str:
        """`per_example_problem` as the end of a message, with `advice` if it would help."""
        problem = (self.per_example_problem or "").rstrip(".")
        return f"{problem}." if problem.startswith(_NOT_THE_LOSS) else f"{problem}. {advice}"

    def calibrate(self, model: nn.Module, sample: Sample) -> None:
        """Find the method and the readout, or else the problem, from a few dozen examples."""
        self.method, self.readout, self.problem = LossMethod(has_loss=False), None, None
        errors = []
        for needs in (Needs.NOTHING, Needs.GRADIENTS, Needs.TRAINING_OUTPUTS, ~Needs.NOTHING):
            try:
                with self._session(model, needs) as scorer:
                    self._discover(Step(scorer, sample, LossMethod(needs)))
                return
            except StepError as error:
                errors.append(str(error))
            except UnsupportedSetupError as error:
                errors = [str(error)]
                break
            except (PredictError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                self.problem = f"{_NOT_THE_LOSS} ({describe(error)})"
                return
        self.problem = errors[0]
        with suppress(UnsupportedSetupError), self._session(model, Needs.NOTHING) as scorer:
            rows = range(min(len(sample), sample.batch_size, TRIAL_EXAMPLES))
            self._find_readout(Step(scorer, sample, self.method), rows)

    def tables(
        self,
        model: nn.Module,
        *samples: Sample,
        detail: Detail = Detail.NONE,
        adjust: Adjust | None = None,
        among: int = 0,
        recheck: bool = True,
    ) -> list[LossTable]:
        """Score `samples`, in the same batches and with the same random draws for every model.

        Args:
            model: It is copied, and the copy evaluated.
            samples: The examples.
            detail: What is needed besides the mean loss.
            adjust: Is applied to the copy first, for example to load stored weights.
            among: The examples of the whole table, if these will be joined to others.
            recheck: Whether to test again that the prediction is not computed from the label.
        """
        with (
            progress("torchstab: scoring", sum(map(len, samples))) as bar,
            self._session(model, self.method.needs, adjust) as scorer,
        ):
            steps = [Step(scorer, sample, self.method) for sample in samples]
            tables = [
                self._table(step, detail, among, bar.update, recheck and step is steps[0])
                for step in steps
            ]
        self.has_read_predictions |= bool(detail & (Detail.CLASSES | Detail.OUTPUTS))
        for table in tables:
            if table.batches is None and len(losses := table.losses[table.losses.isfinite()]):
                # Where each example has a floor of its own, as in Poisson's loss, a few lie far
                # below the rest. So go no further below the median than the largest is above it.
                least = losses.min().maximum(2 * losses.median() - losses.max())
                self.least_loss = min(self.least_loss, float(least))
        return tables

    def buffers(self, model: nn.Module) -> dict[str, Tensor]:
        """The running statistics, and other small buffers, with which `model` would be scored."""
        if next(model.buffers(), None) is None:
            return {}
        with self._session(model, Needs.NOTHING) as scorer:
            named = scorer.model.named_buffers()
            small = [(name, buffer) for name, buffer in named if buffer.numel() < _LARGE_BUFFER]
            return {name: buffer.to("cpu", copy=True) for name, buffer in small}

    def differentiable(
        self, model: nn.Module, sample: Sample
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Yield each example's loss with its graph, and the parameters of the copy that gave it."""
        copies = self.method.copies
        with self._session(model, self.method.needs) as scorer, torch.enable_grad():
            parameters: list[Tensor] = [p for p in scorer.model.parameters() if p.requires_grad]
            for place in range(len(sample)):
                output = scorer.loss(scorer.prepare(sample.batch([place] * copies)))
                if output is not None:
                    yield loss_in(output).mean() / (copies if self.sums else 1), parameters
            values = [parameter.detach().clone() for parameter in parameters]
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value  # The session's end has freed the copy.

    def _discover(self, plain: Step) -> None:
        """Find the method and the readout. Shuffles of rows stay undone only if they are mixup."""
        step, is_mixup, unmixing = plain, False, plain.unmixing
        with suppress(StepError):
            step, rows = discover(plain.changed(unmixes=True))
            self._find_readout(step, rows)
        readout = self.readout if step is not plain and self.task is not Task.OTHER else None
        if readout and readout.splits and unmixing.has_seen_shuffle:
            mixed = TracedBatch(step.changed(unmixes=False), rows)
            tries = (mixed.keeps_examples_apart(readout, seed) for seed in range(_MIXUP_TRIES))
            is_mixup = len(rows) < 3 or not all(tries)
        if step is plain or (unmixing.has_seen_shuffle and not is_mixup):
            step, rows = discover(plain)
            self._find_readout(step, rows)
        elif readout is None:
            step = step.changed(unmixes=False)
        is_by_example = self.readout and self.readout.splits and self.readout.label.place == TARGET
        if is_by_example and self.task is Task.TOKENS and step.method.is_random:
            # Random masks hide from `discover` that the terms, like their labels, are by example.
            step = step.changed(splits=True)
        method = replace(step.method, batch_size=largest_batch(step, rows))
        self._inputs_note = "Mixup is turned off for scoring." if is_mixup else None
        if step.sample.data.description.eval_dataset is None and step.sample.is_augmented():
            self._inputs_note = (
                "Augmented examples were scored, which are harder than new ones. Pass "
                "eval_dataset= to score them without augmentation."
            )
        elif readout and readout.splits and method.is_random and not is_mixup:
            self._inputs_note = (
                "The step or the collate function is random even in eval mode, so augmented or "
                "masked examples were scored, the same each time. To score plain ones, augment "
                "only while the model is in train mode."
            )
        self.method = method

    def _find_readout(self, step: Step, rows: Sequence[int]) -> None:
        self.readout, self._no_prediction = None, _NOT_FOUND
        self._masks.clear()
        try:
            self.readout = find_readout(TracedBatch(step, rows))
        except NoPredictionError as error:
            self._no_prediction = str(error)
        except (PredictError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The loss can be taken all the same.
            self._no_prediction = f"the step could not be followed ({describe(error)})"

    def _table(
        self,
        step: Step,
        detail: Detail,
        among: int,
        advance: Callable[[int], object],
        recheck: bool,
    ) -> LossTable:
        """One pass. If a batch does not fit the readout, find it again from that batch."""
        sample = step.sample

        def take() -> LossTable:
            masks = self._masks.setdefault(sample, {})
            return Pass(step, self.readout, masks, detail, among).table(advance, recheck)

        try:
            return take()
        except OutdatedReadoutError as error:
            size = max(min(len(sample), sample.batch_size, TRIAL_EXAMPLES), len(error.rows))
            self._find_readout(step, [*error.rows, *range(size - len(error.rows))])
        with suppress(OutdatedReadoutError):
            return take()
        self.readout, self._no_prediction = None, "they are not in the same place in each batch"
        return take()

    @contextmanager
    def _session(
        self, model: nn.Module, needs: Needs, adjust: Adjust | None = None
    ) -> Iterator[Scorer]:
        with (
            torch.set_grad_enabled(Needs.GRADIENTS in needs),
            # New shapes would make the user's compiled code recompile, and change its results.
            torch.compiler.set_stance("force_eager"),
            self._scorer(model, 0) as scorer,
        ):
            if adjust is not None:
                with torch.no_grad():
                    adjust(scorer.model)
            if Needs.TRAINING_OUTPUTS in needs:
                enable_training_outputs(scorer.model)
            yield scorer
