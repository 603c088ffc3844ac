"""Running the user's step once, on a throw-away copy of the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchstab.data.samples import Sample
from torchstab.data.unmixing import Unmixing
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.isolation.randomness import RandomStreams
from torchstab.measures.loss_capture import LossCapture, StepResult, Watch
from torchstab.measures.method import LossMethod, Needs

_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)


@dataclass
class Scorer:
    """A throw-away copy of a model in eval mode, and the way to its loss."""

    model: nn.Module
    prepare: Callable[[Any], Any]
    """Takes a batch from the loader to where the step expects it."""
    loss: Callable[[Any], Any]
    """A prepared batch's loss: one number, one for each example, or None to skip the batch."""


class StepError(Exception):
    """The user's step gives no loss. The message ends a sentence about it."""


@dataclass
class Step:
    """The user's step, on examples of one sample, and the method by which its loss is taken."""

    scorer: Scorer
    sample: Sample
    method: LossMethod
    unmixing: Unmixing = field(default_factory=Unmixing)
    """Turns off mixup, if the method says so."""

    def changed(self, **fields: Any) -> Step:
        """The same step, with these fields of its method changed."""
        return replace(self, method=replace(self.method, **fields))

    @cached_property
    def streams(self) -> RandomStreams:
        """The random streams that it draws from."""
        model = self.scorer.model
        return RandomStreams(model, devices={parameter.device for parameter in model.parameters()})

    def batch(self, rows: Sequence[int], seed: int | None = None) -> Any:
        """A prepared batch of the sample's `rows`. A `seed` changes the collator's draws."""
        self.unmixing.begin_batch(len(rows))
        sample, unmixing = self.sample, self.unmixing if self.method.unmixes else None
        batch = sample.batch(rows, unmixing) if seed is None else sample.read(rows, seed, unmixing)
        with unmixing or nullcontext():
            return self.scorer.prepare(batch)

    def loss(self, batch: Any, capture: LossCapture | None = None) -> Tensor | None:
        """The loss of the latest `batch`, with any graph, or None if the step skips the batch."""
        try:
            with (
                torch.set_grad_enabled(Needs.GRADIENTS in self.method.needs),
                _WithoutDropout() if Needs.TRAINING_OUTPUTS in self.method.needs else nullcontext(),
                self.unmixing if self.method.unmixes else nullcontext(),
                capture or nullcontext(),
            ):
                output = self.scorer.loss(batch)
            return None if output is None else loss_in(output)
        except (UnsupportedSetupError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise StepError(f"in eval mode it fails with {describe(error)}") from error

    def run(self, batch: Any) -> StepResult | None:
        """The `loss`, with what the method watches of how it came about."""
        capture = None if self.method.watch is Watch.NOTHING else LossCapture(self.method.watch)
        if (loss := self.loss(batch, capture)) is None:
            return None
        return capture.result(loss) if capture else StepResult(loss.detach())


def enable_training_outputs(model: nn.Module) -> None:
    """Put the modules that arrange others in train mode, and leave layers in eval mode."""
    for module in model.modules():
        is_layer = next(module.children(), None) is None or any(
            kind.__module__.startswith("torch.nn.modules") and kind not in _CONTAINERS
            for kind in type(module).__mro__
        )
        if module is model or not is_layer:
            module.training = True


def loss_in(output: Any) -> Tensor:
    """The loss in what a step returned."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor):
        raise TypeError(f"it returned {type(output).__name__}, not a loss")
    return loss


class _WithoutDropout(TorchFunctionMode):
    """For code that hands `self.training` to a function, where eval mode has no layer to reach."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            kwargs = kwargs | {"training": False}
        elif func is F.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
