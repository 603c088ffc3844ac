"""The plain PyTorch loop of the experiments and benchmarks, with or without studies beside it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchstab import Audit, Monitor, StabilityLoop, Stopping

Loss = Callable[[nn.Module, Any], Tensor]
"""Takes a model and a batch, and returns the batch's loss or each example's."""
AfterStep = Callable[[nn.Module, int, int], bool | None]
"""Takes the model, the step's number from 0, and an epoch's steps. Returns True to end training."""


def train_in_loop(
    objects: Sequence[Any],
    loader: DataLoader[Any],
    loss: Loss,
    epochs: int,
    studies: Sequence[Audit | Monitor | Stopping],
    after_step: AfterStep | None = None,
    *,
    to_end: bool = False,
    logdir: str | None = None,
) -> None:
    """Train `objects`: a model, its optimizer, and any schedulers that step with it.

    With `to_end`, training goes on after a study has asked for a stop.
    """
    step, steps_in_epoch = partial(_step, loss), len(loader)
    options: dict[str, Any] = {"loss": loss, "studies": studies, "epochs": epochs, "logdir": logdir}
    with StabilityLoop(*objects, loader=loader, **options) if studies else nullcontext() as run:
        for epoch in range(epochs):
            for number, batch in enumerate(loader, epoch * steps_in_epoch):
                if run is None:
                    step(*objects, batch)
                else:
                    run.step(step, batch)
                is_done = after_step is not None and after_step(objects[0], number, steps_in_epoch)
                if is_done and (number + 1) % steps_in_epoch:  # A whole epoch still gets its check.
                    return
            should_stop = run is not None and run.end_epoch()
            if is_done or (should_stop and not to_end):
                return


def descend(optimizer: Optimizer, loss: Callable[..., Tensor], *arguments: Any) -> None:
    """Take one step on the mean of `loss(*arguments)`. ProximalPoint computes it many times."""

    def closure() -> Tensor:
        optimizer.zero_grad()
        losses = loss(*arguments)
        mean = losses.mean() if losses.ndim else losses
        mean.backward()
        return mean

    optimizer.step(closure)  # type: ignore[arg-type]


def _step(loss: Loss, model: nn.Module, optimizer: Optimizer, *rest: Any) -> None:
    *schedulers, batch = rest
    descend(optimizer, loss, model, batch)
    for scheduler in schedulers:
        scheduler.step()
