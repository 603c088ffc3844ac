"""What makes a study a Lightning callback."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, ClassVar, SupportsIndex, cast, get_type_hints

from lightning.pytorch import LightningModule, Trainer

from torchstab.callbacks.lightning.copies import Lineage, share_results
from torchstab.callbacks.lightning.engine import Engine
from torchstab.callbacks.lightning.internals import LiveTrainer
from torchstab.callbacks.lightning.namespaces import DualCallback
from torchstab.errors import UnsupportedSetupError, require_count
from torchstab.isolation.walk import Sealed
from torchstab.shadows.original import State
from torchstab.studies.study import Study

_OWN_ARGUMENTS = """
    mirror: Your callbacks that change training, as instances, classes or class names. Each
        shadow gets its own copy of them. Lightning's own are mirrored without asking.
    loader: With several training loaders, the position of the one to swap examples in.
"""


class StudyCallback(DualCallback, Sealed):
    """Holds a study, takes its arguments, and shows its attributes as its own.

    All of a trainer's stability callbacks share one engine, which the first of them runs.
    """

    _study_class: ClassVar[type[Study]]

    def __init__(
        self, *args: Any, mirror: Sequence[Any] = (), loader: int = 0, **kwargs: Any
    ) -> None:
        self.study = self._study_class(*args, **kwargs)
        self.study.name = type(self).__name__
        self.mirror = list(mirror) if isinstance(mirror, list | tuple) else [mirror]
        self.loader = require_count("loader", loader, 0)
        self.was_loaded = False
        self._lineage = Lineage(self.study)
        self._engine: Engine | None = None
        self._stage = "fit"

    def __init_subclass__(cls, study: type[Study] | None = None) -> None:
        """Give the class its study's signature and documentation, for `help` and LightningCLI."""
        if study is None:
            return

        def init(self: StudyCallback, *args: Any, **kwargs: Any) -> None:
            StudyCallback.__init__(self, *args, **kwargs)

        own = [p for p in _parameters(StudyCallback) if p.kind is p.KEYWORD_ONLY]
        parameters = [*_parameters(study), *own]
        init.__name__ = "__init__"
        vars(init)["__signature__"] = inspect.Signature(parameters)
        init.__annotations__ = {p.name: p.annotation for p in parameters[1:]}
        cls._study_class, cls.__init__ = study, init  # type: ignore[method-assign]
        _, heading, rest = (inspect.getdoc(study) or "").partition("Args:\n")
        arguments, _, sections = rest.partition("\n\n")
        introduction = inspect.cleandoc(cls.__doc__ or "")
        cls.__doc__ = f"{introduction}\n\n{heading}{arguments}{_OWN_ARGUMENTS}\n{sections}"

    def __getattr__(self, name: str) -> Any:
        if name == "on_init_end":  # The first hook that Hugging Face's Trainer asks for.
            return self._refuse_other_trainer
        if name.startswith("__") or "study" not in vars(self):
            raise AttributeError(name)
        return getattr(self.study, name)

    def __setattr__(self, name: str, value: object) -> None:
        study = vars(self).get("study")
        is_studys = study is not None and not name.startswith("_") and name in vars(study)
        object.__setattr__(study if is_studys else self, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        # A spawned worker can reach the trainer through a DataModule, and needs no shadows.
        if self._engine is not None and get_spawning_popen() is not None:
            return DualCallback, ()
        return super().__reduce_ex__(protocol)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for name in dir(self.study) if name[0] != "_")]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Tap the training loader before Lightning first iterates it."""
        self._stage, self.was_loaded = stage, False
        group = _group(trainer)
        if stage == "fit" and group[0] is self:
            engine = Engine(trainer, group)
            for callback in group:
                callback._engine = engine

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Follow the training loop from here. A `Tuner` has finished its trial runs by now."""
        if self._engine is not None and _group(trainer)[0] is self:
            self._engine.follow()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Clean up, once the other callbacks have saved what they want to."""
        if self._engine is not None:
            self._engine.close_after_exception_hooks(lambda: self._close(trainer, exception))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Take every patch off."""
        self._close(trainer, None)

    def state_dict(self) -> State:
        """The study's state, with the shadows brought into step with the model."""
        return self.study.state_dict(self._engine is None or self._engine.catch_up())

    def load_state_dict(self, state_dict: State) -> None:
        """Resume. Testing an earlier checkpoint leaves a finished run's readings as they are."""
        if self._stage == "fit" or not self.study.history:
            self.study.load_state_dict(state_dict)
            self.was_loaded = True

    def _close(self, trainer: Trainer, error: BaseException | None) -> None:
        if (engine := self._engine) is None:
            return
        group = _group(trainer) or [self]
        try:
            engine.close(error)
        finally:
            for callback in (self, *group):
                callback._engine = None
        share_results(trainer, [callback._lineage for callback in group])

    def _refuse_other_trainer(self, *args: object, **kwargs: object) -> None:
        raise UnsupportedSetupError(
            f"{type(self).__name__} is a callback for Lightning. For Hugging Face's Trainer, leave "
            f"it out and call attach(trainer, {self._study_class.__name__}()), with attach from "
            f"torchstab.callbacks.huggingface."
        )


def _group(trainer: Trainer) -> list[StudyCallback]:
    callbacks = cast(LiveTrainer, trainer).callbacks
    return [each for each in callbacks if isinstance(each, StudyCallback)]


def _parameters(cls: type[Any]) -> list[inspect.Parameter]:
    hints = get_type_hints(cls.__init__)
    parameters = inspect.signature(cls.__init__).parameters.values()
    return [p.replace(annotation=hints.get(p.name, p.empty)) for p in parameters]
