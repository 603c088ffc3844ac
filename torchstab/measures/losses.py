"""Taking the user's own loss on fixed examples, without changing the model that is measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchstab.data.fetching import progress
from torchstab.data.samples import Sample
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.measures.discovery import StepError, discover
from torchstab.measures.loss_capture import LossCapture
from torchstab.measures.method import LossMethod, Outputs, Reduction
from torchstab.measures.passes import Pass, batch_limit
from torchstab.measures.step import Needs, StepResult, enable_training_outputs, loss_in, run_step
from torchstab.measures.table import Detail, LossTable, Task

_NOT_THE_LOSS = "your loss is not at fault: torchstab failed to copy the model or read the examples"

Adjust = Callable[[nn.Module], None]


@dataclass
class Scorer:
    """A throw-away copy of a model in eval mode, and the way to its loss."""

    model: nn.Module
    prepare: Callable[[Any], Any]
    """Takes a batch from the loader to where the step expects it."""
    loss: Callable[[Any], Any]
    """A prepared batch's loss: one number, one for each example, or None to skip the batch."""


Scorers = Callable[[nn.Module, int], AbstractContextManager[Scorer]]
"""Opens a `Scorer` for a model. Inside, the random streams start from the given seed."""


class LossMeter:
    """Finds out before training how the loss can be taken, and then takes it.

    Args:
        scorer: Opens a `Scorer` for a model.

    Attributes:
        method: How the loss is taken.
        problem: Why there is no loss at all, if so, as the end of a sentence.
        least_loss: The least loss of a single example that it has met.
    """

    def __init__(self, scorer: Scorers) -> None:
        self._scorer = scorer
        self.method = LossMethod()
        self.problem: str | None = None
        self.least_loss = math.inf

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
        return self.method.task

    @property
    def sums(self) -> bool:
        """Whether a batch's loss is the sum of its examples' losses, and not their mean."""
        return self.method.reduction is Reduction.SUM

    def explain(self, advice: str) -> str:
        """`per_example_problem` as the end of a message, with `advice` if it would help."""
        problem = (self.per_example_problem or "").rstrip(".")
        return f"{problem}." if problem.startswith(_NOT_THE_LOSS) else f"{problem}. {advice}"

    def calibrate(self, model: nn.Module, sample: Sample) -> None:
        """Find the method, or else the problem, from a few dozen examples."""
        self.method, self.problem = LossMethod(), None
        errors = []
        for needs in (Needs.NOTHING, Needs.GRADIENTS, Needs.TRAINING_OUTPUTS, ~Needs.NOTHING):
            try:
                with self._session(model, needs) as scorer:
                    step = partial(_try_step, scorer, needs)
                    method = discover(step, sample, needs, batch_limit(sample))
                    self.method = _with_argument_order(method, scorer, sample)
                return
            except StepError as error:
                errors.append(str(error))
            except UnsupportedSetupError as error:
                self.problem = str(error)
                return
            except Exception as error:
                self.problem = f"{_NOT_THE_LOSS} ({describe(error)})"
                return
        self.problem = errors[0]

    def tables(
        self,
        model: nn.Module,
        *samples: Sample,
        detail: Detail = Detail.NONE,
        adjust: Adjust | None = None,
        among: int = 0,
    ) -> list[LossTable]:
        """Score `samples`, in the same batches and with the same random draws for every model.

        Args:
            model: It is copied, and the copy evaluated.
            samples: The examples.
            detail: What is needed besides the mean loss.
            adjust: Is applied to the copy first, for example to load stored weights.
            among: The examples of the whole table, if these will be joined to others.
        """
        with (
            progress("torchstab: scoring", sum(map(len, samples))) as bar,
            self._session(model, self.method.needs, adjust) as scorer,
        ):
            loss = scorer.loss if self.problem is None else None
            start = partial(Pass, scorer.model, scorer.prepare, loss, self.method)
            tables = [start(s, detail, max(among, len(s)), bar.update).table() for s in samples]
        for table in tables:
            if table.batches is None and len(losses := table.losses[table.losses.isfinite()]):
                self.least_loss = min(self.least_loss, float(losses.min()))
        return tables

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


def _try_step(
    scorer: Scorer, needs: Needs, batch: Any, capture: LossCapture | None
) -> StepResult | None:
    try:
        return run_step(scorer.loss, scorer.prepare(batch), needs, capture)
    except UnsupportedSetupError:
        raise
    except Exception as error:
        raise StepError(f"in eval mode it fails with {describe(error)}") from error


def _with_argument_order(method: LossMethod, scorer: Scorer, sample: Sample) -> LossMethod:
    """A symmetric loss may be given the targets first, which only gradients can show."""
    if method.task is not Task.REGRESSION:
        return method
    batch = sample.batch(range(min(len(sample), batch_limit(sample), max(method.copies, 2))))
    try:
        result = _try_step(scorer, method.needs | Needs.GRADIENTS, batch, LossCapture())
    except StepError:
        return method
    call = result and method.main_call(result)
    if call and call.arguments["target"].requires_grad > call.arguments["input"].requires_grad:
        return replace(method, outputs=Outputs.REVERSED_ARGUMENTS)
    return method
