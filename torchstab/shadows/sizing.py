"""Finding out, by trying it, how a training step treats a batch that lacks some rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchstab.data.edits import REPEATED_TRIAL, SHORT_TRIAL, TRIAL_REPEATS, Demand
from torchstab.data.variants import Variant
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.isolation.copying import copy_batch
from torchstab.isolation.torch_internals import ExchangeRecorder, version_of
from torchstab.shadows.processes import Processes
from torchstab.shadows.shadow import Shadow, Work

TrainOnBatch = Callable[[Shadow, Any], object]
"""Trains one shadow on one batch."""
Rehearse = Callable[[Work], None]
"""Calls a function on a throw-away shadow, in a turn of its own."""


class Sizing:
    """Whether shadows that leave rows out take the remaining ones, or a batch of the model's size.

    Attributes:
        demand: Tells the loader's workers.
        obstacle: Why batches must keep their size, as a clause. None if they need not.
    """

    def __init__(self) -> None:
        self.demand = Demand()
        self.obstacle: str | None = None
        self._averages_locally = False
        self._updates: dict[nn.Module, int] = {}
        self._missed_updates = 0

    def decide(
        self, batch: Any, variants: Mapping[int, Variant], trial: SizeTrial, processes: Processes
    ) -> None:
        """Try the step on a few rows of `batch`, if that is still to do. All processes call it."""
        if self.demand.keeps_size is not None or not all(processes.gather(SHORT_TRIAL in variants)):
            return

        def first(cause: str | None) -> str | None:
            return next(filter(None, processes.gather(cause)), None)

        short, repeated = variants[SHORT_TRIAL], variants[REPEATED_TRIAL]
        obstacle = first(short.fault and f"collating a shorter one raised {short.fault}")
        obstacle = obstacle or first(_step_obstacle(trial, batch, short.of(batch)))
        if obstacle is None and processes.count > 1:
            few, whole = trial.run([short.of(batch), batch], records_exchanges=True)
            if few.exchanged != whole.exchanged:
                obstacle = "the processes exchange rows of them"
            if (obstacle := first(obstacle)) is None:
                (uneven,) = trial.run([(short if processes.rank else repeated).of(batch)])
                growth = processes.gather(uneven.gradient / (few.gradient or math.nan))
                # A sum grows with the rows, as does one that is divided by all processes' count.
                self._averages_locally = not growth[0] > growth[1] * TRIAL_REPEATS**0.25
        self.obstacle, self.demand.keeps_size = obstacle, obstacle is not None

    def notice_skips(self, model: nn.Module, short: Sequence[nn.Module]) -> None:
        """Try the step again if it updated `model`, but not a shadow that had a short batch.

        Call it before each batch, with the shadows that get a short one: a step may begin to skip
        those at any time.
        """
        watched = (model, *short) if short else ()
        counts = {own: _updates_of(own) for own in {*watched, *self._updates}}
        changed = {own: counts[own] != count for own, count in self._updates.items()}
        if changed.get(model) and not all(changed.values()):
            self._missed_updates += 1
            # A gradient scaler skips steps too, so try ever more seldom.
            if self._missed_updates.bit_count() == 1 and self.obstacle is None:
                self.demand.keeps_size = None
        self._updates = {own: counts[own] for own in watched}

    def weights(self, variants: Mapping[int, Variant], processes: Processes) -> dict[int, float]:
        """By a shadow's position, what its gradient counts for in this process. All call it.

        DDP averages the processes' gradients. Where each is a mean over another number of rows,
        only these weights make that the mean over all the rows.
        """
        if not self._averages_locally:
            return {}
        shares = processes.gather({at: one.share for at, one in variants.items() if at >= 0})
        return {
            at: shares[processes.rank].get(at, 1) * len(shares) / sum(s.get(at, 1) for s in shares)
            for at in set().union(*shares)
        }


@dataclass
class _Outcome:
    gradient: float = 0.0
    """The norm of this process's own gradient."""
    has_gradient: bool = False
    error: Exception | None = None
    exchanged: Sequence[object] = ()

    def note(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.has_gradient = True
            self.gradient = math.hypot(self.gradient, gradient.detach().abs().float().norm())


@dataclass
class SizeTrial:
    """Trains throw-away copies of the run, to see how the step takes batches of other sizes."""

    rehearse: Rehearse
    step: TrainOnBatch

    def run(self, batches: Sequence[Any], records_exchanges: bool = False) -> list[_Outcome]:
        """Train one copy on each batch in turn, until a step raises."""
        outcomes = [_Outcome() for _ in batches]

        def train(shadow: Shadow) -> None:
            for batch, outcome in zip(batches, outcomes, strict=True):
                recorder = ExchangeRecorder()
                outcome.exchanged = recorder.shapes
                try:
                    with (
                        gradient_hooks(shadow.model, outcome.note),
                        recorder if records_exchanges else nullcontext(),
                    ):
                        self.step(shadow, copy_batch(batch))
                except Exception as error:
                    outcome.error = error
                    return

        self.rehearse(train)
        return outcomes


def _updates_of(model: nn.Module) -> int:
    trained = (own for own in model.parameters() if own.requires_grad and not is_lazy(own))
    return next(map(version_of, trained), 0)


def _step_obstacle(trial: SizeTrial, batch: Any, short: Any) -> str | None:
    try:
        # Compiling for other sizes would be slow, and could change the code that the model runs.
        with torch.compiler.set_stance("fail_on_recompile"):
            # Two in a row also fail a step that carries rows over, as a recurrent state does.
            whole, few = trial.run([batch, short])
    except UnsupportedSetupError:  # It holds a running iterator, say. Shadows were copied earlier.
        return "the run cannot be copied to try a shorter one"
    if (error := whole.error or few.error) is None:
        return "the step skips a shorter one" if whole.has_gradient > few.has_gradient else None
    if "fail_on_recompile" in str(error):
        return "the step is compiled"
    return f"trying a shorter one raised {describe(error).rstrip('.')}"


@contextmanager
def gradient_hooks(model: nn.Module, hook: Callable[[Tensor | None], Any]) -> Iterator[None]:
    """Inside, `hook` gets each gradient that reaches a weight of `model`, and may replace it."""
    with ExitStack() as stack:
        for parameter in model.parameters():
            if parameter.requires_grad and not is_lazy(parameter):
                stack.enter_context(parameter.register_hook(hook))
        yield
