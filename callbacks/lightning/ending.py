"""The last word on the weights: early stopping over other callbacks, the module over both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torchstab.callbacks.lightning.namespaces import overrides
from torchstab.isolation.patches import Patches
from torchstab.isolation.weights import copy_weights, load_weights
from torchstab.studies.study import Study


class Ending:
    """The module's own last hooks see the restored weights, and what they change is kept."""

    def __init__(self, trainer: Any, studies: Sequence[Study], patches: Patches) -> None:
        self._trainer = trainer
        self._studies = studies
        self._patches = patches
        self._has_restored = False

    def before_train_end(self) -> None:
        """Restore for callbacks that save the model, and again after those that overwrite it."""
        self.restore()
        self._after_callbacks("on_train_end", self.restore)

    def after_train_end(self) -> None:
        """Keep the weights as they are through the callbacks' `on_fit_end`."""
        model, callbacks = self._trainer.lightning_module, self._trainer.callbacks
        if self._has_restored and any(overrides(callback, "on_fit_end") for callback in callbacks):
            weights = copy_weights(model)
            self._after_callbacks("on_fit_end", lambda: load_weights(model, weights))

    def restore(self) -> None:
        """Let each study conclude."""
        for study in self._studies:
            self._has_restored |= study.conclude(self._trainer.lightning_module)

    def _after_callbacks(self, hook: str, action: Callable[[], None]) -> None:
        def call(last: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            last(*args, **kwargs)
            action()

        self._patches.wrap(self._trainer.callbacks[-1], hook, call)
