"""A fast way for the commonest step, which returns the result of one torch loss function.

With a small model, telling a batch's terms apart costs more than the step does. So the arguments
of many batches are joined, and told apart at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchstab.isolation.torch_internals import version_of
from torchstab.measures.loss_capture import ARGUMENT_NAMES, LossCapture
from torchstab.measures.step import Needs, StepResult, loss_in, run_step

_JOINED = ("input", "target")
_MOST_NUMBERS = 2**20


@dataclass
class _Call:
    places: Sequence[int]
    function: Callable[..., Tensor]
    arguments: dict[str, Any]

    def is_like(self, other: _Call) -> bool:
        theirs = other.arguments
        return self.function is other.function and all(
            _is_same(name, value, theirs.get(name)) for name, value in self.arguments.items()
        )


class MergedCalls(TorchFunctionMode):
    """Holds the loss functions' arguments of steps that were run, until `results` is read."""

    def __init__(self) -> None:
        super().__init__()
        self._runs: list[list[_Call]] = []
        self._numbers = 0
        self._last: tuple[Any, ...] = (None,)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value = func(*args, **(kwargs or {}))
        if func in ARGUMENT_NAMES:
            self._last = value, version_of(value), func, args, kwargs or {}
        return value

    @property
    def is_full(self) -> bool:
        """Whether it is time to read `results`."""
        return self._numbers > _MOST_NUMBERS

    def add(self, loss_of: Callable[[Any], Any], batch: Any, places: Sequence[int]) -> bool:
        """Run the step, and hold its call. False if it did more than return that call's result."""
        with self:
            output = loss_of(batch)
        if output is None or loss_in(output) is not self._last[0]:
            return False
        value, version, function, args, kwargs = self._last
        arguments = dict(zip(ARGUMENT_NAMES[function], args, strict=False)) | kwargs
        if version_of(value) != version or arguments["input"].shape[:1] != (len(places),):
            return False
        call = _Call(places, function, arguments)
        if not (self._runs and call.is_like(self._runs[-1][0])):
            self._runs.append([])
        self._runs[-1].append(call)
        self._numbers += arguments["input"].numel()
        return True

    def results(self) -> Iterator[tuple[list[int], StepResult]]:
        """The examples that are held, as few large batches, each with the step's result on it."""
        runs, self._runs, self._numbers = self._runs, [], 0
        for run in runs:
            places, result = _result(run)
            if result.loss.isnan().any():  # Keep the batches that a NaN spoils small.
                yield from (_result([call]) for call in run)
            else:
                yield places, result


def _result(calls: Sequence[_Call]) -> tuple[list[int], StepResult]:
    arguments = dict(calls[0].arguments)
    for name in _JOINED:
        arguments[name] = torch.cat([call.arguments[name] for call in calls])
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
            arguments[name] = value.float()  # As autocast would.
    result = run_step(lambda _: calls[0].function(**arguments), None, Needs.NOTHING, LossCapture())
    assert result is not None
    return [place for call in calls for place in call.places], result


def _is_same(name: str, ours: Any, theirs: Any) -> bool:
    if name in _JOINED:
        return bool(ours.shape[1:] == theirs.shape[1:])
    return ours is theirs if isinstance(ours, Tensor) else bool(ours == theirs)
