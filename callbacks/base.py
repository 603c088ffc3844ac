"""What makes a study a Lightning callback."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchstab.callbacks.lightning import spawn
from torchstab.callbacks.lightning.engine import Engine
from torchstab.callbacks.lightning.namespaces import DualCallback
from torchstab.errors import require_count
from torchstab.studies.study import Study

Mirrored = Sequence[Any]


class ShadowCallback(Study, DualCallback):
    """All of a trainer's shadow callbacks share one engine, which the first of them runs."""

    _engine: Engine | None = None
    _evaluating = False
    was_loaded = False
    _RESULTS: tuple[str, ...]

    def _init_callback(self, mirror: Mirrored, loader: int) -> None:
        require_count("loader", loader, 0)
        self.mirror = list(mirror) if isinstance(mirror, list | tuple) else [mirror]
        self.loader = loader
        self.address = spawn.register(self)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Tap the training loader before Lightning first iterates it."""
        self._evaluating, self.was_loaded = stage != "fit", False
        group = [callback for callback in trainer.callbacks if isinstance(callback, ShadowCallback)]
        if stage == "fit" and group[0] is self:
            self._engine = Engine(trainer, group)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Follow the training loop from here. A `Tuner` has finished its trial runs by now."""
        if self._engine is not None:
            self._engine.follow()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Clean up, once the other callbacks have saved what they want to."""
        if self._engine is not None:
            self._engine.after_exception_hooks(self._close)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Take every patch off."""
        self._close()

    def state_dict(self) -> dict[str, Any]:
        """The study's state, with the shadows brought level with the main model."""
        leader = self.companions[0]
        engine = leader._engine if isinstance(leader, ShadowCallback) else None
        if engine is not None and not engine.catch_up():
            return super().state_dict() | {"checksum": None}
        return super().state_dict()

    def results(self, with_models: bool) -> dict[str, Any]:
        """The attributes that a finished fit has set, for the process that spawned this one."""
        found = {name: vars(self)[name] for name in self._RESULTS}
        lanes = self.lanes if with_models else [shadow.without_model() for shadow in self.lanes]
        return found | {"lanes": lanes, "history": self.history, "_saved": self._saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume. Testing an earlier checkpoint leaves a finished run's readings as they are."""
        if not (self._evaluating and self.history):
            super().load_state_dict(state_dict)
            self.was_loaded = True

    def _close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()
