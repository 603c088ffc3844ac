"""The bound that applies to a run in progress, or the reason why none does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer

from torchstab import tags
from torchstab.bounds.bound import require_counts, require_positive
from torchstab.bounds.constants import ExampleLosses, estimate_constants, largest_gradient_norm
from torchstab.bounds.running import RunningBound, method_of

_FORMAT = 1


@dataclass
class _Problem:
    """The constants in use, and the first assumption about the run found not to hold."""

    lipschitz: float
    smoothness: float | None
    obstacle: str | None = None
    quadratic: bool = False
    checked: bool = False


class LiveBound:
    """Follows an optimizer's learning rates, and gives its stability bound at each step.

    Where the assumptions hold, the readings are `stability/distance_bound` and
    `stability/loss_bound`. Elsewhere, as for any network, the same formula is only a yardstick,
    and is named `stability/convex_reference`. All assume that the training loss is a mean over
    batches that are drawn at random, or over all the examples.

    Args:
        lipschitz: The largest gradient norm of one example's loss, or "estimate".
        smoothness: The greatest curvature of one example's loss. None estimates it.
        convex: Whether each example's loss is convex in the trainable parameters. None takes it
            to be where they are those of one `nn.Linear`. Either way it is checked on a sample.
    """

    def __init__(
        self,
        lipschitz: float | Literal["estimate"],
        smoothness: float | None = None,
        convex: bool | None = None,
    ) -> None:
        if isinstance(lipschitz, str):
            if lipschitz != "estimate":
                raise ValueError(f"lipschitz must be a number or 'estimate'; got {lipschitz!r}.")
        else:
            require_positive(lipschitz=lipschitz)
        if smoothness is not None:
            require_positive(smoothness=smoothness)
        if convex is not None and not isinstance(convex, bool):
            raise ValueError(f"convex must be True, False or None; got {convex!r}.")
        self._lipschitz = None if isinstance(lipschitz, str) else float(lipschitz)
        self._smoothness = None if smoothness is None else float(smoothness)
        self._convex = convex
        self._problem: _Problem | None = None
        self._running: RunningBound | None = None
        self._optimizer: Optimizer | None = None
        self._resuming = False
        self._absence = "training has not begun"
        self._swapped_share = 0.0
        self._full_batch = False

    def begin(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        *,
        examples: int,
        batch_size: int,
        example_losses: ExampleLosses | None,
        swapped: int = 1,
        obstacle: str | None = None,
    ) -> None:
        """Find the constants and check the assumptions, or keep those just loaded.

        Args:
            model: The model about to be trained.
            optimizers: Its optimizers. There is a bound only where there is one.
            examples: The size of the training set.
            batch_size: The examples per optimizer step.
            example_losses: See `ExampleLosses`. None where one example's loss cannot be taken.
            swapped: The most examples that one shadow has replaced.
            obstacle: What else the caller knows to void the bounds, as a clause such as
                "gradients are clipped".
        """
        require_counts(examples=examples, batch_size=batch_size, swapped=swapped)
        self._swapped_share, self._full_batch = swapped / examples, batch_size >= examples
        resuming, self._resuming = self._resuming, False
        method = method_of(optimizers[0]) if len(optimizers) == 1 else None
        if method is None:
            self._problem = self._running = self._optimizer = None
            names = " with ".join(
                type(each).__name__ + " with maximize=True" * bool(each.defaults.get("maximize"))
                for each in optimizers
            )
            self._absence = f"the theory does not cover {names or 'a run with no optimizer'}"
            return
        self._optimizer = optimizers[0]
        if not (resuming and self._problem and self._running):
            self._problem = self._examine(model, example_losses, method != "proximal point")
            self._running = RunningBound(method)
        if method in ("NAG", "heavy ball") and not self._full_batch:
            obstacle = obstacle or f"the bound for {method} is known only for full batches"
        self._problem.obstacle = self._problem.obstacle or obstacle

    def step(self, optimizer: Optimizer) -> None:
        """Count the step that the optimizer is about to take."""
        if self._problem is None or self._running is None:
            return
        self._optimizer = optimizer
        if self._problem.obstacle is None:
            self._problem.obstacle = self._running.obstacle(optimizer, self._problem.smoothness)
        self._running.advance(optimizer)

    def readings(self) -> dict[str, float]:
        """The values after the latest step, by tag."""
        if self._problem is None or self._running is None or self._optimizer is None:
            return {}
        lipschitz = self._problem.lipschitz
        distance = self._running.distance(self._optimizer, lipschitz * self._swapped_share)
        if not math.isfinite(distance):
            return {}
        if self._problem.obstacle:
            return {tags.CONVEX_REFERENCE: distance}
        return {tags.DISTANCE_BOUND: distance, tags.LOSS_BOUND: lipschitz * distance}

    @property
    def note(self) -> str:
        """Which bound is logged, how far to trust it and where its constants came from."""
        problem, running = self._problem, self._running
        if problem is None or running is None:
            return f"No bound is logged, because {self._absence}."
        constants = f"Lipschitz constant {problem.lipschitz:.3g} ({_origin(self._lipschitz)})"
        if problem.obstacle:
            return (
                f"No bound is known to hold, because {problem.obstacle}. The convex reference is "
                f"only what the formula for {running.method} gives, with {constants}."
            )
        status = "proved"
        if running.method in ("NAG", "heavy ball") and not problem.quadratic:
            status = "conjectured (proved only for quadratic losses)"
        if not self._full_batch:
            status += ", on average over batch orders,"
        if running.method == "proximal point":
            constants += " and the main run's inner errors"
        else:
            constants += f" and smoothness {problem.smoothness:.3g} ({_origin(self._smoothness)})"
        convexity = "was checked on a sample" if problem.checked else "is taken on trust"
        return (
            f"The bound for {running.method} is {status} for a mean of convex losses; convexity "
            f"{convexity}. It uses {constants}."
        )

    def state_dict(self) -> dict[str, Any]:
        """The constants and the sums so far, as plain values."""
        return {
            "format": _FORMAT,
            "problem": self._problem and asdict(self._problem),
            "running": self._running and asdict(self._running),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state. Call `begin` afterwards."""
        if state.get("format") != _FORMAT:
            raise ValueError(
                f"The saved bound has format {state.get('format')!r}, and this torchstab reads "
                f"format {_FORMAT}. Resume with the version that wrote it."
            )
        self._problem = state["problem"] and _Problem(**state["problem"])
        self._running = state["running"] and RunningBound(**state["running"])
        self._resuming = True

    def _examine(
        self, model: nn.Module, example_losses: ExampleLosses | None, needs_smoothness: bool
    ) -> _Problem:
        obstacle = _structural_obstacle(model, self._convex, can_check=example_losses is not None)
        if example_losses is None:
            if self._lipschitz is None:
                raise ValueError(
                    "lipschitz='estimate' needs the loss of one example, which this run cannot "
                    "give. Define per_example_loss(batch), or pass a number as lipschitz=."
                )
            return _Problem(self._lipschitz, self._smoothness, obstacle)
        if obstacle:
            lipschitz = self._lipschitz or largest_gradient_norm(example_losses)
            return _Problem(lipschitz, self._smoothness, obstacle)

        found = estimate_constants(example_losses)
        smoothness = self._smoothness or found.smoothness
        lipschitz = self._lipschitz or found.lipschitz
        if not found.convex:
            obstacle = "the loss is not convex in the trainable parameters"
        elif lipschitz == math.inf:
            obstacle = (
                "gradients grow without limit away from the start (pass as lipschitz= the largest "
                "that training meets)"
            )
        elif _exceeds(found.lipschitz_at_start, lipschitz):
            obstacle = f"an example's gradient has norm {found.lipschitz_at_start:.3g}"
        elif needs_smoothness and found.smoothness == math.inf:
            obstacle = "the loss is not smooth"
        elif needs_smoothness and _exceeds(found.smoothness, smoothness):
            obstacle = f"an example's loss has curvature {found.smoothness:.3g}, above smoothness="
        if lipschitz == math.inf:
            lipschitz = found.lipschitz_at_start
        return _Problem(lipschitz, smoothness, obstacle, found.quadratic, checked=True)


def _structural_obstacle(model: nn.Module, convex: bool | None, can_check: bool) -> str | None:
    if convex is False:
        return "the loss is not convex"
    trained = [
        module
        for module in model.modules()
        if any(parameter.requires_grad for parameter in module.parameters(recurse=False))
    ]
    if not (convex and can_check) and len(trained) > 1:
        return "a network's loss is not convex"
    if not convex and not (can_check and all(isinstance(each, nn.Linear) for each in trained)):
        return "the loss is not known to be convex (if it is, pass convex=True)"
    # The constants are taken in eval mode, one example at a time.
    for module in model.modules():
        if isinstance(module, _BatchNorm) and module.training:
            return "batch normalization ties an example's loss to the rest of its batch"
        if isinstance(module, _DropoutNd) and module.training and module.p:
            return "dropout changes the loss's constants from step to step"
    return None


def _exceeds(found: float, given: float) -> bool:
    """With room for the rounding of the measurement."""
    return found > 1.01 * given


def _origin(given: float | None) -> str:
    return "given" if given else "estimated from a sample, so it may be low"
