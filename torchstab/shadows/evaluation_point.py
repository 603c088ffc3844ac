"""Optimizers that train at one point, and are meant to be evaluated at another."""

from collections.abc import Iterable

from torch.optim import Optimizer


def with_second_iterate(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Those that follow schedule-free's convention: `train()` to step, `eval()` to be used."""
    return [
        optimizer
        for optimizer in optimizers
        if all(callable(getattr(type(optimizer), mode, None)) for mode in ("train", "eval"))
    ]


def move_to_evaluation_point(optimizers: Iterable[Optimizer]) -> None:
    """Put each second iterate in the parameters. A later `eval()` then changes nothing."""
    for optimizer in with_second_iterate(optimizers):
        optimizer.eval()  # type: ignore[attr-defined]
