"""Seeing the calls of torch's loss functions inside a step.

Each call is made with `reduction="none"` and reduced here, so every term is known for the price of
one pass. What the step then does with them (masks, factors, sums of several losses) is read from
the derivative of its result with respect to the terms.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchstab.isolation.torch_internals import version_of

MULTI_CLASS = (F.cross_entropy, F.nll_loss)
BINARY = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
REGRESSION = (F.huber_loss, F.l1_loss, F.mse_loss, F.smooth_l1_loss)
ARGUMENT_NAMES: dict[Any, tuple[str, ...]] = {
    function: tuple(inspect.signature(function).parameters)
    for function in (*MULTI_CLASS, *BINARY, *REGRESSION, F.poisson_nll_loss)
}
_DIVISIONS = frozenset({torch.div, Tensor.div, Tensor.__truediv__})
_MEANS = frozenset({torch.mean, Tensor.mean})
_TOTALS = _MEANS | {torch.sum, Tensor.sum}
_LOG_SOFTMAXES = frozenset({F.log_softmax, torch.log_softmax, Tensor.log_softmax})
_GATHERS = frozenset({torch.gather, Tensor.gather})
_NEGLIGIBLE = 1e-5


class Watch(Enum):
    """How much of the inside of a step is read."""

    NOTHING = auto()
    CALLS = auto()
    """Its calls of torch's loss functions."""
    MASKS = auto()
    """Also which of their terms it masks. A clamp looks like a mask, so this needs evidence."""
    EVERYTHING = auto()
    """Also how it rounds, which costs a test of every tensor."""


@dataclass
class LossCall:
    """One call of a torch loss function.

    Attributes:
        function: The function.
        arguments: Its arguments, by name.
        terms: Its result before any reduction.
        counted: Which terms are neither ignored nor masked.
        weights: What each term adds to the divisor of a weighted mean.
        is_reduced: Whether the step was given one number, and so cannot mask the terms.
        slopes: The derivative of the step's loss with respect to each term.
    """

    function: Callable[..., Tensor]
    arguments: dict[str, Any]
    terms: Tensor
    counted: Tensor
    weights: Tensor
    is_reduced: bool
    slopes: Tensor | float = 1.0

    @property
    def is_binary(self) -> bool:
        """Whether it is a binary cross-entropy."""
        return self.function in BINARY

    @property
    def is_classifying(self) -> bool:
        """Whether it is any cross-entropy."""
        return self.function in MULTI_CLASS or self.is_binary

    @property
    def has_soft_targets(self) -> bool:
        """Whether its targets are probabilities of classes that exclude each other."""
        return self.function in MULTI_CLASS and self.arguments["target"].is_floating_point()

    @property
    def factor(self) -> float:
        """What the step multiplies the mean of its terms by."""
        return float((self.weights * self.slopes).nansum())

    @property
    def parts(self) -> Tensor:
        """What each term adds to the step's loss."""
        parts = self.terms * self.slopes
        if not self.is_reduced and isinstance(self.slopes, Tensor):
            return parts.where(self.slopes != 0, 0.0)  # A masked term may be NaN.
        return parts

    def mask(self) -> None:
        """Stop counting the terms on which the step's loss does not depend."""
        used = torch.as_tensor(self.slopes) != 0
        if self.is_classifying:  # A focal loss is flat where the model is sure and right.
            used |= self.terms.abs() < _NEGLIGIBLE
        self.counted, self.weights = self.counted & used, self.weights * used


@dataclass
class StepResult:
    """A step's loss, without its graph, and what a `LossCapture` saw of how it came about.

    Attributes:
        calls: The calls of loss functions that went into it.
        divisor: What the last division or mean that gave one number divided by.
        totals: For each tensor that the step summed or averaged to one number: its rows' sums.
        is_plain: Whether the step returned one call's result as it was.
        is_precise: Whether it was seen to use neither half precision nor a GPU, with its TF32.
    """

    loss: Tensor
    calls: list[LossCall] = field(default_factory=list)
    divisor: Tensor | float | None = None
    totals: list[Tensor] = field(default_factory=list)
    is_plain: bool = False
    is_precise: bool = False


@dataclass
class _LogSoftmax:
    """The start of a cross-entropy that is written out, as in timm and transformers."""

    logits: Tensor
    dim: int
    value: Tensor
    sign: int = 1

    def arguments(self, input: Tensor, dim: int, index: Tensor, **_: Any) -> dict[str, Any] | None:
        """Those of `cross_entropy`, if this call of `gather` picks one class for each row."""
        if input is not self.value or input.ndim < 2 or dim % input.ndim != self.dim % input.ndim:
            return None
        if index.shape != input.narrow(dim, 0, 1).shape:
            return None
        logits = self.logits.movedim(dim, -1).flatten(0, -2)
        return {"input": logits, "target": index.flatten(), "reduction": "none"}


class LossCapture(TorchFunctionMode):
    """Records the loss functions that are called inside it. It turns gradients on at the first."""

    def __init__(self, watch: Watch = Watch.CALLS) -> None:
        super().__init__()
        self._masks, self._is_precise = watch is not Watch.CALLS, watch is Watch.EVERYTHING
        self._calls: list[tuple[LossCall, Tensor, int]] = []
        self._divisor: Tensor | float | None = None
        self._totals: list[Tensor] = []
        self._softmax: _LogSoftmax | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in ARGUMENT_NAMES:
            arguments = dict(zip(ARGUMENT_NAMES[func], args, strict=False)) | kwargs
            # These differ among themselves in how `weight` enters their mean.
            if func not in REGRESSION or arguments.get("weight") is None:
                return self._record(func, arguments)
        if func is F.multilabel_soft_margin_loss and kwargs.get("reduction") == "mean":
            arguments = {"input": args[0], "target": args[1].float(), "weight": kwargs["weight"]}
            return self._record(F.binary_cross_entropy_with_logits, arguments)
        value = func(*args, **kwargs)
        if self._is_precise and isinstance(value, Tensor) and value.is_floating_point():
            self._is_precise = value.element_size() >= 4 and value.is_cpu
        softmax = self._softmax
        if func in _LOG_SOFTMAXES and (dim := kwargs.get("dim", args[-1])) is not None:
            self._softmax = _LogSoftmax(args[0], dim, value)
        elif softmax and func is Tensor.neg and args[0] is softmax.value:
            softmax.value, softmax.sign = value, -softmax.sign
        elif softmax and func in _GATHERS and (found := softmax.arguments(*args, **kwargs)):
            return -softmax.sign * self._record(F.cross_entropy, found).view_as(value).to(value)
        if func in _TOTALS and args and value.ndim == 0:
            rows = torch.atleast_1d(args[0].detach())
            self._totals.append(rows.flatten(1).sum(1) if rows.ndim > 1 else rows.clone())
        if func in _MEANS and args and value.ndim == 0 and args[0].numel() > 1:
            self._divisor = args[0].numel()
        is_division = func in _DIVISIONS and len(args) == 2 and value.ndim == 0
        # A Python number may be a count, or only a constant factor on a mean.
        if is_division and (isinstance(args[1], Tensor) or self._divisor is None):
            self._divisor = args[1]
        return value

    @property
    def calls(self) -> list[LossCall]:
        """All the calls so far."""
        return [call for call, *_ in self._calls]

    def result(self, loss: Tensor) -> StepResult:
        """What was seen on the way to the step's `loss`. Each call gets its slopes."""
        calls = self.calls
        used = [c for c, value, at in self._calls if loss is value and version_of(loss) == at]
        is_plain = bool(used)
        if calls and loss.requires_grad and not is_plain:
            terms = [call.terms for call in calls]
            found = torch.autograd.grad(loss, terms, torch.ones_like(loss), allow_unused=True)
            for call, slopes in zip(calls, found, strict=True):
                if slopes is not None:
                    call.slopes = slopes
                    used.append(call)
        for call in used:
            call.terms = call.terms.detach()
            if self._masks and not (is_plain or call.is_reduced):
                call.mask()
        seen = self._divisor, self._totals, is_plain, self._is_precise
        return StepResult(loss.detach(), used, *seen)

    def _record(self, function: Any, arguments: dict[str, Any]) -> Tensor:
        reduction = arguments.get("reduction", "mean")
        if arguments.pop("size_average", None) is False:
            reduction = "sum"
        if arguments.pop("reduce", None) is False:
            reduction = "none"
        arguments["reduction"] = reduction
        terms: Tensor = function(**arguments | {"reduction": "none"})
        terms = terms.to(torch.promote_types(terms.dtype, torch.float32))
        counted, weights = _counted(function, arguments, terms)
        call = LossCall(function, arguments, terms, counted, weights, reduction != "none")
        if reduction == "mean":
            call.slopes = weights.sum().reciprocal()
        torch.set_grad_enabled(True)
        terms.requires_grad_()
        value = terms.clone() if reduction == "none" else terms.sum() * call.slopes
        self._calls.append((call, value, version_of(value)))
        return value


def _counted(function: Any, arguments: dict[str, Any], terms: Tensor) -> tuple[Tensor, Tensor]:
    target = arguments["target"]
    if function not in MULTI_CLASS or target.is_floating_point():
        return torch.ones_like(terms, dtype=torch.bool), torch.ones_like(terms)
    counted = (target != arguments.get("ignore_index", -100)).view_as(terms)
    weight = arguments.get("weight")
    if weight is None:
        return counted, counted.to(terms.dtype)
    return counted, weight.to(terms.dtype)[target.view_as(terms).long() * counted] * counted
