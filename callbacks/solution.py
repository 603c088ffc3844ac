"""Validating, saving and keeping an optimizer's output instead of its training point."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from torchstab.callbacks.lightning.namespaces import DualCallback
from torchstab.isolation.patches import Patches
from torchstab.optim import SolutionOptimizer


class UseSolution(DualCallback):
    """Make validation, checkpoints and the fitted model use `optimizer.solution()`.

    That is NAG's iterate, or ProximalPoint's average. Training takes the same path as without
    the callback. A checkpoint's weights are the solution and its optimizer state holds the
    training point, so a resume is exact, with or without this callback.

    Buffers, such as BatchNorm's statistics, stay those of the training run. A fit that ends in
    an exception leaves the training point in the model.
    """

    def __init__(self) -> None:
        self._patches = Patches()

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
        # No callback hook runs for a checkpoint of weights alone. Wrapping just these two lets
        # other callbacks save their state at the training point, where a resume will find them.
        for name in ("lightning_module_state_dict", "optimizer_state"):
            self._patches.wrap(trainer.strategy, name, partial(_at_solution, trainer))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Validate the solution."""
        if trainer.state.fn == "fit":
            hold_solutions(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Go back to the training point."""
        if trainer.state.fn == "fit":
            _release(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Leave the solution in the model."""
        hold_solutions(trainer)
        self._patches.undo()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Stop at the training point, and clean up once any last checkpoint has been saved."""

        def clean_up(on_exception: Callable[[BaseException], None], error: BaseException) -> None:
            self._patches.undo()
            on_exception(error)

        if trainer.state.fn == "fit":
            _release(trainer)
            self._patches.wrap(trainer.strategy, "on_exception", clean_up)


def _optimizers(trainer: Trainer) -> list[SolutionOptimizer]:
    return [each for each in trainer.optimizers if isinstance(each, SolutionOptimizer)]


def hold_solutions(trainer: Trainer) -> None:
    """Put each optimizer's output in the parameters."""
    for optimizer in _optimizers(trainer):
        optimizer.hold_solution()


def _release(trainer: Trainer) -> None:
    for optimizer in _optimizers(trainer):
        optimizer.release_solution(keep_edits=True)


def _at_solution(trainer: Trainer, get_state: Callable[..., Any], *args: Any) -> Any:
    with ExitStack() as stack:
        for optimizer in _optimizers(trainer):
            stack.enter_context(optimizer.solution())
        # A state refers to live tensors, which change back when the block ends.
        return deepcopy(get_state(*args))
