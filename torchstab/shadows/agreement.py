"""Whether a copy that took the model's step on the model's data came out as the model did."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from torchstab.isolation.equality import are_equal
from torchstab.shadows.state import TrainingState

# A difference of this many times the measured noise is still noise.
_NOISE_MARGIN = 10
# Shares of a norm that one step's rounding can account for, even if none was measured.
_WEIGHT_NOISE = 1e-5
_GRADIENT_NOISE = 1e-3
_COARSE_NOISE = 3e-2


class Agreement:
    """Tells a copy that trains otherwise than the model from kernels that do not repeat.

    Training amplifies any difference, so this compares runs that were equal one step ago. How far
    two copies part in that step is the noise, whatever the precision and the optimizer.

    Args:
        may_vary: Whether the kernels can round differently from one call to the next.

    Attributes:
        noise: The largest distance in one step that was put down to the kernels.
    """

    def __init__(self, may_vary: bool) -> None:
        self.may_vary = may_vary
        self.noise = 0.0
        self._measured = 0.0

    @torch.no_grad()
    def fault(
        self, model: TrainingState, copy: TrainingState, twin: TrainingState | None = None
    ) -> str | None:
        """The name of a part in which `copy` differs from `model` by more than noise, if any.

        Args:
            model: The user's run.
            copy: Was equal to it before their last step.
            twin: A second such copy, to measure the noise with.
        """
        ours, theirs = model.weights(), copy.weights()
        shapes = ({name: t.shape for name, t in each.items()} for each in (ours, theirs))
        unlike = _differing(*shapes) or _differing(model.settings(), copy.settings())
        apart = _differing(ours, theirs)
        if not self.may_vary:
            is_same = are_equal(model.optimizer_states(), copy.optimizer_states())
            return next(iter(apart + unlike), None if is_same else "the optimizer's state")
        if twin is not None:
            twins = twin.weights()
            self._measured = max(
                self._measured, _distance(theirs, twins, _differing(theirs, twins))
            )
            # A setting that an optimizer adapts to the gradients is as noisy as they are.
            noisy = _differing(copy.settings(), twin.settings())
            unlike = [name for name in unlike if name not in noisy]
        if unlike or not apart:
            return next(iter(unlike), None)
        distance = _distance(ours, theirs, apart)
        if not distance <= _NOISE_MARGIN * self._measured:
            # Rounding is rare in a small model, so the twins may happen to agree.
            names = [name for name, tensor in ours.items() if tensor.requires_grad or name in apart]
            pairs = [(ours[name], theirs[name]) for name in names]
            groups = (group for each in model.optimizers for group in each.param_groups)
            rate = max((float(group.get("lr") or 0) for group in groups), default=0.0)
            is_coarse = self.noise > 0 or self._measured > 0 or not pairs[0][0].is_cpu
            if not _is_rounding(pairs, rate, is_coarse):
                return max(apart, key=lambda name: _distance(ours, theirs, [name]))
        self.noise = max(self.noise, distance)
        return None


@torch.no_grad()
def distance_between(first: TrainingState, second: TrainingState) -> float:
    """The Euclidean distance between two runs' trainable weights."""
    ours, theirs = first.weights(), second.weights()
    return _distance(ours, theirs, [n for n in ours if ours[n].requires_grad and n in theirs])


def kernels_may_vary(weights: Sequence[Tensor]) -> bool:
    """Whether two runs with `weights` on the same data may part by rounding."""
    if torch.are_deterministic_algorithms_enabled() and not (
        torch.is_deterministic_algorithms_warn_only_enabled()
    ):
        return False
    # A few threaded CPU kernels, such as index_put with accumulation, also add in any order.
    return torch.get_num_threads() > 1 or not all(tensor.is_cpu for tensor in weights)


def _is_rounding(pairs: Sequence[tuple[Tensor, Tensor]], rate: float, is_coarse: bool) -> bool:
    """Whether one step's rounding explains how `pairs` of weights differ.

    Args:
        pairs: Each weight as the two runs have it, with its gradient if they still hold that.
        rate: The largest learning rate.
        is_coarse: Whether to allow for 16 bits.
    """
    noise = _COARSE_NOISE if is_coarse else _GRADIENT_NOISE
    unexplained, gradients, gradient_errors = [], [], []
    for ours, theirs in pairs:
        difference = _difference(ours, theirs)
        if ours.grad is not None and theirs.grad is not None:
            gradients.append(ours.grad.to_dense())
            gradient_errors.append(gradients[-1] - theirs.grad.to_dense())
            # Adam makes a whole step of a gradient that is itself noise.
            difference *= gradient_errors[-1].abs() <= _GRADIENT_NOISE * gradients[-1].abs()
        unexplained.append(difference)
    steps = [torch.finfo(ours.dtype).eps for ours, _ in pairs if ours.is_floating_point()]
    # Without gradients, their noise can only be allowed for.
    share = max([_WEIGHT_NOISE if gradients else noise / 10, *steps])
    if (error := _norm(gradient_errors)) > noise * _norm(gradients):
        return False
    # Plain gradient descent passes the error on, and Nesterov's momentum nearly doubles it.
    passed_on = 2 * rate * error if math.isfinite(error) else 0.0
    return _norm(unexplained) <= share * _norm(ours for ours, _ in pairs) + passed_on


def _difference(first: Tensor, second: Tensor) -> Tensor:
    return first != second if first.dtype is torch.bool else first - second


def _differing(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    return [
        name for name in {**first, **second} if not are_equal(first.get(name), second.get(name))
    ]


def _distance(first: Mapping[str, Tensor], second: Mapping[str, Tensor], names: list[str]) -> float:
    return _norm(_difference(first[name], second[name]) for name in names)


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(
        *(
            float((tensor.abs() if tensor.is_complex() else tensor).float().norm())
            for tensor in tensors
        )
    )
