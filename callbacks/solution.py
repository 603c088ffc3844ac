"""Validating, saving and keeping an optimizer's output instead of its training point."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from torchstab.callbacks.namespaces import DualCallback
from torchstab.optim import SolutionOptimizer


class UseSolution(DualCallback):
    """Make validation, checkpoints and the fitted model use `optimizer.solution()`.

    That is NAG's iterate, or ProximalPoint's average. Training takes the same path as without
    the callback. A checkpoint's weights are the solution and its optimizer state holds the
    training point, so a resume is exact, with or without this callback.

    Buffers, such as BatchNorm's statistics, stay those of the training run.
    """

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse a fit that has no solution to use."""
        if not _optimizers(trainer):
            names = ", ".join(type(optimizer).__name__ for optimizer in trainer.optimizers)
            raise ValueError(
                f"UseSolution needs an optimizer from torchstab.optim, and this fit has {names}. "
                "Use NAG or ProximalPoint, or remove the callback."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Have checkpoints saved from the solution."""
        # An optimizer kept from an earlier fit still holds its solution.
        _release(trainer)
        # No callback hook runs for a checkpoint of weights alone, so saving itself is wrapped.
        vars(trainer)["save_checkpoint"] = partial(_save_solution, trainer, trainer.save_checkpoint)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Validate the solution."""
        if trainer.state.fn == "fit":
            _hold(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Go back to the training point."""
        if trainer.state.fn == "fit":
            _release(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Leave the solution in the model."""
        _finish(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Leave the solution in the model of an interrupted fit too."""
        if trainer.state.fn == "fit":
            _finish(trainer)


def _optimizers(trainer: Trainer) -> list[SolutionOptimizer]:
    return [each for each in trainer.optimizers if isinstance(each, SolutionOptimizer)]


def _hold(trainer: Trainer) -> None:
    for optimizer in _optimizers(trainer):
        optimizer.hold_solution()


def _release(trainer: Trainer) -> None:
    for optimizer in _optimizers(trainer):
        optimizer.release_solution(keep_edits=True)


def _save_solution(trainer: Trainer, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with ExitStack() as stack:
        for optimizer in _optimizers(trainer):
            stack.enter_context(optimizer.solution())
        save(*args, **kwargs)


def _finish(trainer: Trainer) -> None:
    _hold(trainer)
    wrapper = vars(trainer).get("save_checkpoint")
    if isinstance(wrapper, partial) and wrapper.func is _save_solution:
        del trainer.save_checkpoint
        wrapped = wrapper.args[1]
        if wrapped != trainer.save_checkpoint:
            vars(trainer)["save_checkpoint"] = wrapped
